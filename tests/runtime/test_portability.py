"""What tex chooses on other systems and in other environments, which are pretended here."""

import ctypes
import importlib.metadata
import platform
import shutil
import struct
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tex
from tests.support import ROOT
from tests.support.installed_jobs import check_doubles, doubling
from tests.support.installing import run
from tests.support.running import refused
from tex.base import cpuinfo
from tex.base.extras import install_line
from tex.runtime.backends.cuda import devices
from tex.runtime.devices import streams
from tex.runtime.devices.views import view_of
from tex.runtime.toolchain import cache, linking as toolchain
from tex.target.instruction_sets import host_instruction_set
from tex.tune.committed import records_file


@pytest.fixture
def move_to(monkeypatch):
    def forget():
        for function in (cpuinfo._description, cpuinfo.features, cpuinfo.cache_bytes):
            function.cache_clear()

    def move(system, machine=None):
        monkeypatch.setattr(platform, "system", lambda: system)
        if machine:
            monkeypatch.setattr(platform, "machine", lambda: machine)
        forget()

    yield move
    forget()


@pytest.mark.parametrize(
    ("system", "for_cache", "for_records"),
    [
        ("Linux", ".cache/tex", ".local/share/tex"),
        ("FreeBSD", ".cache/tex", ".local/share/tex"),
        ("Darwin", "Library/Caches/tex", "Library/Application Support/tex"),
        ("Windows", "AppData/Local/tex/cache", "AppData/Local/tex"),
    ],
)
def test_files_go_where_the_system_keeps_them(system, for_cache, for_records, move_to, monkeypatch, tmp_path):
    def places():
        return [str(x.parent.relative_to(tmp_path)) for x in (cache.directory(), records_file())]

    for name in ("TEX_CACHE_DIR", "TEX_RECORDS", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    move_to(system)
    assert places() == [for_cache, for_records]
    for folder in (existing := [".cache/tex", ".local/share/tex"]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    assert places() == existing
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    assert places() == ["XDG_CACHE_HOME/tex", "XDG_DATA_HOME/tex"]


def test_a_mac_is_asked_about_its_processor(move_to, monkeypatch):
    values = {"machdep.cpu.brand_string": b"Apple M2\0", "hw.perflevel0.cpusperl2": struct.pack("i", 4)}
    values |= {"hw.perflevel0.l2cachesize": struct.pack("i", 16 << 20), "hw.l2cachesize": struct.pack("q", 256 << 10)}
    monkeypatch.setattr(cpuinfo, "_sysctl", lambda key: values.get(key, b""))
    move_to("Darwin", "arm64")
    assert (cpuinfo.name(), cpuinfo.cache_bytes(2), host_instruction_set().name) == ("Apple M2", 4 << 20, "neon")
    for has, wanted in ((0, "sse"), (1, "avx2")):
        values = dict.fromkeys(["hw.optional.avx2_0", "hw.optional.fma"], struct.pack("i", has))
        values["hw.l2cachesize"] = struct.pack("q", 256 << 10)
        move_to("Darwin", "x86_64")
        assert (cpuinfo.cache_bytes(2), host_instruction_set().name) == (256 << 10, wanted)


def test_on_a_mac_what_needs_elf_is_refused(move_to, monkeypatch, tmp_path):
    doubling("c").export_library(tmp_path / "twice.so")
    on_gpu = doubling("cuda")
    move_to("Darwin")
    with refused("bad-file", "another operating system"):
        tex.runtime.load_module(tmp_path / "twice.so")
    monkeypatch.setenv("TEX_CUDA", "emulate")
    monkeypatch.setenv("TEX_CUDA_RACES", "1")
    with refused("not-supported", "cannot look for races on Darwin"):
        check_doubles(on_gpu, tex.cuda())


AS_ON_WINDOWS = """
import ctypes, os, platform, signal, sys, numpy, sympy, islpy, pytest, asyncio
platform.system, platform.machine = lambda: "Windows", lambda: "AMD64"
del os.register_at_fork, os.fork, os.sched_getaffinity, os.killpg, os.RTLD_NOW, signal.SIGKILL
ctypes.PyDLL = None
sys.modules.update(pyopencl=None, wgpu=None)  # whose builds here are for Linux
from tests.support.installed_jobs import *
from tests.support.running import refused

inputs, C = product()
assert "for " in str(tex.lower(te.create_schedule(C.op), [*inputs, C]))
assert "parallel_for" in (module := doubling("c")).get_source()
assert "__syncthreads" in (on_gpu := doubling("cuda")).imported_modules[0].get_source()
for attempt in (
    lambda: check_doubles(module, tex.cpu()),
    lambda: check_doubles(on_gpu, tex.cuda()),
    lambda: check_product(tex.jit(inputs, C)),
    lambda: module.export_library("twice.dll"),
):
    with refused("not-supported", "(?s)run code on Windows.*WSL"):
        attempt()
assert not main(["source", "b[I] = a[I] + 1", "-i", "a=float32[4]", "-b", "c-cuda"])
assert not main(["doctor"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it takes away what Linux has")
@pytest.mark.thorough
def test_on_windows_source_is_generated_and_running_it_is_refused(tmp_path):
    settings = {"PYTHONPATH": ROOT, "TEX_CUDA": "emulate", "TEX_CACHE_DIR": tmp_path}
    printed = run(sys.executable, "-c", AS_ON_WINDOWS, cwd=tmp_path, **settings)
    assert "__global__" in printed
    assert "use WSL" in printed


def test_a_compiler_that_only_offers_to_be_installed_is_passed_over(move_to, monkeypatch, tmp_path):
    real = shutil.which("cc")
    (tmp_path / "cc").write_text("#!/bin/sh\necho no developer tools were found >&2; exit 1")
    (tmp_path / "cc").chmod(0o755)
    for name in ("CC", "TEX_CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "find_zig", lambda: None)
    move_to("Darwin")
    with refused("missing-compiler", r"(?s)no developer tools.*pip install .*\[cc\].*xcode-select --install"):
        toolchain.find_compiler()
    (tmp_path / "clang").symlink_to(real)
    assert toolchain.find_compiler().command == (str(tmp_path / "clang"),)


def test_the_install_line_never_asks_an_index_for_tex(monkeypatch, tmp_path):
    installed = [SimpleNamespace(read_text=lambda name: "pip\n")]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: installed)
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    monkeypatch.setattr(shutil, "which", lambda name: str(Path(sysconfig.get_path("scripts"), name)))
    assert install_line("onnx") == 'pip install "tex-compiler[onnx]"'
    monkeypatch.setattr(shutil, "which", lambda name: str(tmp_path / name))  # another environment's
    assert install_line("onnx") == '"/my tools/python" -m pip install "tex-compiler[onnx]"'
    installed.clear()
    assert install_line("onnx") == f'"/my tools/python" -m pip install "{Path(tex.__file__).parents[1]}[onnx]"'


def test_an_array_of_cudas_protocol_is_on_the_gpu_that_has_its_memory(monkeypatch):
    def attribute(result, which, address):
        ctypes.cast(result, ctypes.POINTER(ctypes.c_int))[0] = address.value >> 12
        return which != 9

    monkeypatch.setenv("TEX_CUDA", "gpu")
    monkeypatch.setattr(devices, "_survey", lambda: (4, ""))
    monkeypatch.setattr(devices.libcuda, "function", {"cuPointerGetAttribute": attribute}.get)
    interface = {"data": (0x3000, False), "shape": (2,), "typestr": np.dtype("float32").str}
    assert view_of(SimpleNamespace(__cuda_array_interface__=interface)).device == tex.cuda(3)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_library_is_asked_for_its_stream_once_a_call(monkeypatch, library):
    asked = []
    torchs = SimpleNamespace(_cuda_getCurrentRawStream=lambda index: asked.append(index) or 7)
    cupys = SimpleNamespace(get_current_stream=lambda index: asked.append(index) or SimpleNamespace(ptr=7))
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(_C=torchs, cuda=cupys))
    tensor = type("Tensor", (), {"__module__": library})
    assert streams.owners_streams(streams.finder_for(tensor(), 2) for _ in range(3)) == [7]
    assert asked == [2]

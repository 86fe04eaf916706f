"""What tex would compile on another system does compile and link for it, with zig. Only Arm Linux is run, in QEMU.

`TEX_TEST_WHOLE_MATRIX=1` adds Intel Macs, and links what is otherwise only compiled for Windows.
"""

import platform
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

import tex
from tests.support.installed_jobs import doubling, numbers
from tests.support.installing import IS_WHOLE, program, run, uv
from tests.support.running import refused
from tex import te
from tex.cli.main import main
from tex.contrib import cc
from tex.runtime.backends.cuda import whole_files
from tex.runtime.backends.cuda.emulator import device as emulator
from tex.runtime.backends.cuda.emulator.source import as_cpp, machine_source
from tex.runtime.toolchain.binaries import is_object
from tex.runtime.toolchain.checksums import check_whole
from tex.runtime.toolchain.linking import find_compiler

pytestmark = pytest.mark.install

MACS = [("arm64", "aarch64-macos"), *[("x86_64", "x86_64-macos")] * IS_WHOLE]


@pytest.fixture(scope="module")
def zig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zig")
    run(uv(), "pip", "install", "--python", sys.executable, "--target", folder, "ziglang")
    return folder / "ziglang" / "zig"


@pytest.fixture
def move_to(zig, monkeypatch):
    """From then on tex takes this for the machine, and compiles for it."""

    def move(system, machine, triple):
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setenv("TEX_CC", f"{zig} cc -target {triple}")
        monkeypatch.setenv("TEX_CXX", f"{zig} c++ -target {triple}")

    return move


def unloaded(build):
    """Windows loads no code, so what is built as if there can be for any machine."""
    with mock.patch("platform.system", return_value="Windows"):
        return build()


def emulated_source():
    kernels = unloaded(lambda: doubling("cuda")).imported_modules[0]
    assert kernels.kernels[0].has_barrier
    return as_cpp(kernels.get_source(), kernels.kernels, emulator.Emulator.limits, 80), kernels.kernels[0].name


WHOLE_FILE = """
#include <cuda_runtime.h>
#include <cmath>
__global__ void grow(float *x) { x[threadIdx.x] = expf(x[threadIdx.x]) + rsqrtf(2); }
extern "C" int Grow(float *x) { grow<<<1, 32>>>(x); return cudaGetLastError(); }
"""


@pytest.mark.parametrize(("machine", "triple"), MACS)
def test_for_macos_a_model_and_the_emulator_link(move_to, machine, triple, tmp_path):
    move_to("Darwin", machine, triple)
    A, W = te.placeholder((24, 40)), te.placeholder((24, 40))
    model = unloaded(tex.Graph([A], [A * W], {W: numbers(24, 40)}).compile)
    model.export_library(library := tmp_path / "model.dylib")
    content = library.read_bytes()
    assert content.startswith(b"\xcf\xfa\xed\xfe")
    assert bytes(library) + b"\0" in content  # its install name
    assert numbers(24, 40).tobytes() in content
    check_whole(content, library)
    library.write_bytes(content.replace(b"must have shape", b"must have shapf"))
    with refused("bad-file", "damaged"):
        tex.runtime.load_module(library)
    library.write_bytes(content[:-1])
    with refused("bad-file", "its end is missing"):
        tex.runtime.load_module(library)
    unloaded(lambda: doubling("c")).save(tmp_path / "twice.o")
    assert is_object((tmp_path / "twice.o").read_bytes())
    assert not is_object(content)

    assert find_compiler().shared_library(machine_source(), ["-O2", "-pthread"]).suffix == ".dylib"
    assert find_compiler("c++").shared_library(emulated_source()[0], emulator._FLAGS).suffix == ".dylib"
    with mock.patch("ctypes.CDLL") as load, mock.patch.object(whole_files, "launch_services", tuple):
        whole_files.load_cuda_file(WHOLE_FILE, tmp_path, emulator.Emulator())
    assert load.call_args[0][0].endswith(".dylib")

    B = te.compute((4,), lambda i: tex.tir.call_extern("float32", "nowhere", A[i, 0]))
    with refused("unknown-name", "calls nowhere, which nothing defines"):
        tex.build(te.create_schedule(B.op), [A, B])


ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
ON_ARM = """
#include <stdio.h>
#include "twice.h"
int tex_parallel_for(tex_task task, const void *closure, int64_t extent);
void KERNEL(tex_block *block, tex_dim3 thread);
int main(void) {
  float a[77], b[77], c[77];
  for (int i = 0; i < 77; ++i) a[i] = i;
  const float *args[] = {a, c};
  tex_set_threads(3);
  if (tex_twice(a, b)) return 1;
  const tex_dim3 grid = {5, 1, 1}, block = {16, 1, 1};
  if (tex_launch(tex_parallel_for, KERNEL, 1, &grid, &block, 0, (char *)args, 0)) return 2;
  for (int i = 0; i < 77; ++i) printf("%g %g ", b[i], c[i]);
}
"""


def test_on_arm_linux_a_library_and_the_emulator_run(move_to, tmp_path):
    qemu = program("qemu-aarch64", "Debian's package is qemu-user")
    if not ARM_LIBRARIES.is_dir():
        pytest.skip("there is no C library for Arm (Debian's is libc6-arm64-cross)")
    move_to("Linux", "aarch64", "aarch64-linux-gnu")
    module, (source, name) = unloaded(lambda: doubling("c")), emulated_source()
    assert re.search(r"f(mul|add)\s+v\d+\.4s", module.get_source("asm"))
    module.save(tmp_path / "twice.o")
    module.save(tmp_path / "twice.h")
    (tmp_path / "main.c").write_text(machine_source() + ON_ARM.replace("KERNEL", f"tex_run_{name}"))
    kernel = find_compiler("c++").object_file(source, emulator._FLAGS)
    cc.create_executable(tmp_path / "main", [tmp_path / "main.c", tmp_path / "twice.o", kernel])
    assert list(map(float, run(qemu, "-L", ARM_LIBRARIES.parent, tmp_path / "main").split())) == [
        2 * i for i in range(77) for _ in range(2)
    ]


def test_for_windows_the_generated_source_compiles(move_to, zig, tmp_path, capsys):
    move_to("Windows", "AMD64", "x86_64-windows-gnu")
    assert (
        main(
            ["source", "c[I, J] +=! a[I, K] * b[K, J]", "-i", "a=float32[99, 99]", "-i", "b=float32[99, 99]", "-b", "c"]
        )
        == 0
    )
    for name, source in {"listed": capsys.readouterr().out, "built": doubling("c").get_source()}.items():
        (tmp_path / f"{name}.c").write_text(source)
        flags = ["-target", "x86_64-windows-gnu", "-mcpu=x86_64_v4", "-O2", "-shared" if IS_WHOLE else "-c"]
        run(zig, "cc", *flags, f"{name}.c", "-o", name, cwd=tmp_path)
        assert (tmp_path / name).read_bytes()[:2] == (b"MZ" if IS_WHOLE else b"\x64\x86")

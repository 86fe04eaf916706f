"""The families of instructions that a kernel names decide what it is compiled for."""

import pickle

import pytest

import tex
from tex.runtime.backends.cuda import compiler
from tex.runtime.devices.backend import KernelInfo
from tex.runtime.devices.device_module import DeviceModule

pytestmark = pytest.mark.skipif(not compiler.available(), reason="there is no CUDA compiler")


def kernels(arch, *instructions):
    body = 'asm volatile("wgmma.fence.sync.aligned;");' * ("wgmma" in instructions)
    info = KernelInfo("k", (), False, False, instructions=instructions)
    return DeviceModule("cuda", f'extern "C" __global__ void k() {{ {body} }}', [info], arch)


@pytest.mark.parametrize(
    ("arch", "instructions", "compiled_for"),
    [
        ("", ["mma"], "sm_80"),
        ("", ["tma"], "sm_90"),
        ("", ["wgmma"], "sm_90a"),
        ("sm_90", ["mma"], "sm_90"),
        ("sm_90", ["wgmma", "tma"], "sm_90a"),
        ("sm_100f", ["mma", "tma"], "sm_100f"),
    ],
)
def test_ptx_and_reports_are_for_an_architecture_that_has_the_instructions(arch, instructions, compiled_for):
    code = kernels(arch, *instructions)
    assert f".target {compiled_for}\n" in code.get_source("ptx")
    code.reporter = lambda arch, sizes: [f"sm_{arch}"]
    assert code.report() == [compiled_for]


@pytest.mark.parametrize(("arch", "family"), [("sm_70", "mma"), ("sm_89", "tma"), ("sm_100", "wgmma")])
def test_an_architecture_that_lacks_them_is_refused(arch, family):
    with pytest.raises(tex.TexError, match=f"(?s)k uses {family} .*-arch={arch}"):
        kernels(arch, family).get_source("ptx")


@pytest.mark.parametrize("suffix", ["cu", "ptx"])
def test_files_and_copies_keep_the_families(tmp_path, suffix):
    code = kernels("sm_90", "wgmma")
    code.save(path := tmp_path / f"kernels.{suffix}")
    for copy in tex.runtime.load_module(path), pickle.loads(pickle.dumps(code)):
        assert copy.kernels == code.kernels
        assert ".target sm_90a" in copy.get_source("ptx")

"""Each generation of driver and GPU, against the stand-in, with whichever of CUDA 12 and 13 is installed.

As a script it takes the driver's version, the GPU's architecture, and what should come of them: "works", or words of
the refusal. tests/manual/test_install.py runs it beside each set of wheels.
"""

import os
import sys
from unittest import mock

import numpy as np
import pytest

import tex
from tests.support import stand_in_driver
from tests.support.running import refused
from tests.support.stand_in_driver import calls, needs_x86_linux, play, run_alone
from tex import te, topi
from tex.runtime.backends.cuda import compiler, toolkits

pytestmark = [pytest.mark.thorough, needs_x86_linux]


def product(target, schedule=topi.cuda.schedule_matmul_tensorcore):
    X, W = te.placeholder((64, 64), "float16", "X"), te.placeholder((64, 64), "float16", "W")
    Y = topi.nn.matmul(X, W, out_dtype="float32")
    return tex.build(schedule(Y), [X, W, Y], target)


def run_and_time(func):
    arrays = [tex.nd.array(np.ones((64, 64), x), tex.cuda()) for x in ("float16", "float16", "float32")]
    assert func.time_evaluator(func.entry_name, tex.cuda(), number=3)(*arrays).mean == pytest.approx(0.002)
    assert len(calls("cuLaunchKernel")) == 4


@pytest.mark.parametrize(
    ("version", "arch", "outcome"),
    [
        (13000, 75, "works"),
        (12040, 75, r"driver is too old.*release 580.*\[cuda12\]"),
        (13000, 70, r"sm_70 is too old.*\[cuda12\]"),
        (11080, 75, "driver is too old.*release 525"),
    ],
)
def test_cuda_13_works_or_says_what_to_install(version, arch, outcome):
    if toolkits.fitting_extra() != "cuda" or any(x.major == 12 for x in compiler._nvrtcs()):
        pytest.skip("CUDA 12 is installed here")
    run_alone(__name__, str(version), str(arch), outcome)


def test_the_letter_of_an_architecture_reaches_the_compiler():
    func = product("cuda -arch=sm_90a")
    assert ".target sm_90a" in func.imported_modules[0].get_source("ptx")
    assert [func.report(arch)[0].arch for arch in (None, "sm_100f")] == ["sm_90a", "sm_100f"]
    run_alone(__name__, "13000", "90", "works")


def scene(driver):
    os.environ["TEX_CUDA"] = "auto"  # which must not take the emulator in place of a refusal
    schedule = topi.cuda.schedule_matmul_tensorcore if int(sys.argv[2]) >= 75 else topi.cuda.schedule_matmul
    func, outcome = product("cuda -arch=sm_90a", schedule), sys.argv[3]
    if outcome == "works":
        with mock.patch.object(compiler, "cubin", wraps=compiler.cubin) as cubin:
            run_and_time(func)
        assert cubin.call_args.args[1] == sys.argv[2].replace("90", "90a")
    else:
        with refused("device-unavailable", f"(?s){outcome}") as refusal:
            run_and_time(func)
        print(refusal.value)


if __name__ == "__main__":
    stand_in_driver.version = int(sys.argv[1])
    stand_in_driver.ATTRIBUTES[75], stand_in_driver.ATTRIBUTES[76] = divmod(int(sys.argv[2]), 10)
    # A toolkit on this machine would make up for what the wheels lack.
    with mock.patch.object(toolkits, "_in_toolkits", return_value=[]), mock.patch.object(compiler, "nvcc_path", str):
        play([scene])

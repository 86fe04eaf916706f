"""Real PyCUDA beside tex, against the stand-in: its contexts, its streams and its `GPUArray`.

PyPI has only its source, which needs a toolkit. So `TEX_TEST_PYCUDA` may name another Python that has it, such as one
from conda-forge. That must be of this one's version, as it borrows the other packages from here.
"""

import os
import sys
import sysconfig
from importlib.util import find_spec

import numpy as np
import pytest

import tex
from tests.runtime.cuda.test_launch_path import two_kernels
from tests.runtime.cuda.test_memory import doubling
from tests.support import ROOT
from tests.support.running import numbers, refused
from tests.support.stand_in_driver import calls, needs_x86_linux, play, run_alone


def gpuarrays_are_arguments(driver):
    import pycuda.autoprimaryctx
    from pycuda import gpuarray

    func, a, c = driver.emulate(two_kernels()), gpuarray.to_gpu(numbers(100)), gpuarray.to_gpu(numbers(120))
    for factor in 2.5, 3.0:
        func(a, factor, c[20:])
        np.testing.assert_array_equal(c.get(), [*numbers(120)[:20], *factor * numbers(100)[::-1]])
    assert pycuda.driver.Context.get_current() == pycuda.autoprimaryctx.context
    assert driver.thread.contexts == [driver.CONTEXT]
    with refused("argument-mismatch", "contiguous"):
        func(a[::2], 2.5, c[:50])
    np.testing.assert_array_equal(tex.nd.from_dlpack(a).numpy(), numbers(100))
    tex.nd.from_dlpack(c).copyfrom(numbers(120))
    np.testing.assert_array_equal(c.get(), numbers(120))


def jit_takes_gpuarrays_and_pycuda_takes_its_results(driver):
    from pycuda import gpuarray

    doubled, a = doubling(driver), gpuarray.to_gpu(numbers(100))
    for _ in range(2):
        result = doubled(a)
        theirs = gpuarray.GPUArray(result.shape, "float32", gpudata=result.__cuda_array_interface__["data"][0])
        np.testing.assert_array_equal(theirs.get(), 2 * numbers(100))
        assert doubled(result, out=theirs) is theirs
        np.testing.assert_array_equal(result.numpy(), 4 * numbers(100))


def a_call_runs_on_a_stream_of_pycudas(driver):
    from pycuda import driver as pycuda, gpuarray

    func, stream = driver.emulate(two_kernels()), pycuda.Stream()
    a, c = gpuarray.to_gpu(numbers(100)), gpuarray.empty(100, "float32")
    tex.cuda().set_raw_stream(stream.handle)
    func(a, 2.0, c)
    tex.cuda().set_raw_stream(None)
    assert [args[8] for args in calls("cuLaunchKernel")] == [stream.handle] * 2
    stream.synchronize()
    np.testing.assert_array_equal(c.get(), 2 * numbers(100)[::-1])


def an_array_of_autoinits_kind_of_context_is_refused(driver):
    from pycuda import gpuarray

    a, c = gpuarray.to_gpu(numbers(100)), gpuarray.empty(100, "float32")
    driver.other_contexts[a.ptr] = 0xC1
    with refused("argument-mismatch", "autoprimaryctx"):
        two_kernels()(a, 1.0, c)
    tex.cuda().sync()  # before PyCUDA frees them, as it does not wait


SCENES = [
    gpuarrays_are_arguments,
    jit_takes_gpuarrays_and_pycuda_takes_its_results,
    a_call_runs_on_a_stream_of_pycudas,
    an_array_of_autoinits_kind_of_context_is_refused,
]


@needs_x86_linux
def test_against_a_stand_in_driver():
    if not (python := os.environ.get("TEX_TEST_PYCUDA") or (find_spec("pycuda") and sys.executable)):
        pytest.skip("PyCUDA is not installed, and TEX_TEST_PYCUDA names no Python that has it")
    packages = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])
    run_alone(__name__, python=python, PYTHONPATH=packages)


if __name__ == "__main__":
    play(SCENES, for_pycuda=True)

"""The path to a real GPU, through cuda-bindings, against a stand-in for the driver."""

import gc
import os
import platform
import struct
import subprocess
import sys
import types

import numpy as np
import pytest
from running import numbers, refused

import tex
from tex import te, topi


def two_kernels():
    n, factor = te.var("n"), te.var("factor", "float32")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] * factor, name="B")
    C = te.compute((n,), lambda i: B[n - 1 - i], name="C")
    s = te.create_schedule(C.op)
    for stage in (s[B], s[C]):
        block, thread = stage.split(stage.op.axis[0], 64)
        stage.bind(block, te.thread_axis("blockIdx.x"))
        stage.bind(thread, te.thread_axis("threadIdx.x"))
    return tex.build(s, [A, factor, C], "cuda")


def calls(driver, name):
    return [args for called, *args in driver.log if called == name]


def launches_have_their_context_sizes_and_arguments(driver):
    func, device = two_kernels(), tex.cuda()
    assert (device.device_name, device.compute_version, device.multi_processor_count) == ("Stand-in", "8.0", 108)
    a, c, seen = tex.nd.array(numbers(100), device), tex.nd.empty((100,), device=device), []
    np.testing.assert_array_equal(a.numpy(), numbers(100))
    driver.on_launch = lambda table: seen.append([driver.at(driver.at(table + 8 * n).value).value for n in range(3)])
    func(a, 2.5, c)
    assert [args[1:9] for args in calls(driver, "cuLaunchKernel")] == [[2, 1, 1, 64, 1, 1, 0, 0]] * 2
    (source, scratch, factor), (result, same_scratch, n) = seen
    assert (source, result, same_scratch, n) == (a._view.address, c._view.address, scratch, 100)
    assert struct.pack("Q", factor)[:4] == struct.pack("f", 2.5)
    assert func.time_evaluator(func.entry_name, device, number=3)(a, 2.5, c).mean == pytest.approx(0.002)
    assert len(calls(driver, "cuEventCreate")) == len(calls(driver, "cuEventDestroy")) == 2
    assert (len(calls(driver, "cuModuleLoadData")), len(calls(driver, "cuMemAlloc"))) == (1, 3)

    driver.failures["cuLaunchKernel"] = 700
    with refused("device-unavailable", "launch .*CUDA_ERROR_ILLEGAL_ADDRESS|cannot launch"):
        func(a, 2.5, c)
    with refused("out-of-memory"):
        tex.nd.empty((1 << 30,), device=device)
    del func, a, c
    gc.collect()
    assert (len(calls(driver, "cuModuleUnload")), list(driver.memory), driver.contexts) == (1, [scratch], [])


def calls_follow_the_stream(driver):
    func, device = two_kernels(), tex.cuda()
    a, c = tex.nd.array(numbers(100), device), tex.nd.empty((100,), device=device)
    assert a.__dlpack_device__() == (2, 0)
    members = {"__module__": "torch", "__dlpack__": lambda _, **options: a.__dlpack__(**options)}
    tensor, current = type("Tensor", (), members)(), types.SimpleNamespace(cuda_stream=0x77)
    sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(current_stream=lambda _: current))
    assert tex.nd.from_dlpack(tensor)._view[:5] == a._view[:5]
    func(tensor, 1.0, c)
    device.set_raw_stream(own := device.create_raw_stream())
    func(tensor, 1.0, c)
    device.sync(own)
    device.free_raw_stream(own)
    func(a, 1.0, c)
    assert [args[8] for args in calls(driver, "cuLaunchKernel")] == [0x77, 0x77, own, own, 0, 0]
    assert len(calls(driver, "cuMemAlloc")) == 2 + 2  # each new stream has scratch memory of its own

    def waits_in(action):
        del driver.log[:]
        action()
        return [name for name, *_ in driver.log if "Current" not in name][:1] == ["cuCtxSynchronize"]

    assert waits_in(c.numpy)
    tensor = tex.nd.from_dlpack(tensor)
    assert [waits_in(lambda x=x: func(x, 1.0, c)) for x in (a, tensor, tensor, a)] == [False, True, False, True]
    func(tensor, 1.0, c)
    assert waits_in(lambda: c.__cuda_array_interface__)


def the_libraries_take_over(driver):
    a, b, x, w = numbers(5, 3), numbers(7, 5), numbers(2, 4, 6, 7), numbers(6, 2, 3, 3)
    A, B, X, W = (te.placeholder(array.shape) for array in (a, b, x, w))
    with tex.target.Target("cuda -libs=cublas,cudnn"):
        C, Y = topi.matmul(A, B, True, True), topi.conv2d_nchw(X, W, (2, 1), (1, 0), groups=2)
        product = tex.build(topi.cuda.schedule_matmul(C), [A, B, C])
        convolution = tex.build(topi.cuda.schedule_conv2d_nchw(Y), [X, W, Y])
    wanted = a.T @ b.T, topi.testing.conv2d_nchw_python(x, w, (2, 1), (1, 0), groups=2)
    for func, inputs, want in zip((product, convolution), ((a, b), (x, w)), wanted, strict=True):
        arrays = [tex.nd.array(array, tex.cuda()) for array in (*inputs, np.zeros_like(want))]
        func(*arrays)
        np.testing.assert_array_equal(arrays[-1].numpy(), want)
    assert not calls(driver, "cuLaunchKernel")


SCENES = [launches_have_their_context_sizes_and_arguments, calls_follow_the_stream, the_libraries_take_over]


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the stand-in is for x86 Linux")
def test_against_a_stand_in_driver(tmp_path):
    pytest.importorskip("cuda.bindings")
    library = str(tmp_path / "libcuda.so.1")
    settings = {"TEX_CUDA": "gpu", "TEX_CUDA_DRIVER": "bindings", "TEX_CUBLAS": library, "TEX_CUDNN": library}
    done = subprocess.run(
        [sys.executable, __file__, tmp_path], env=os.environ | settings, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setenv("TEX_CUBLAS", "no such file")
    A = te.placeholder((4, 4))
    with tex.target.Target("cuda -libs=cublas"), pytest.warns(tex.TexWarning, match="pip install nvidia-cublas"):
        assert isinstance(topi.matmul(A, A).op, te.ComputeOp)


if __name__ == "__main__":
    import stand_in_driver

    stand_in_driver.install(sys.argv[1])
    for scene in SCENES:
        scene(stand_in_driver)
        gc.collect()
        del stand_in_driver.log[:]
        stand_in_driver.on_launch = None

"""The path to a real GPU, against a stand-in for the driver."""

import dataclasses
import gc
import os
import re
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tex
from tests.support.running import numbers, refused
from tests.support.stand_in_driver import calls, needs_x86_linux, play, run_alone
from tex import te, topi
from tex.runtime.devices.views import relabelled
from tex.runtime.libraries import nvidia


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


def in_use(driver):
    """List the blocks that tex has allocated, and not put aside for later."""
    return set(driver.memory).difference(*tex.cuda().backend.pool.spares.values())


def on_stream(array, stream):
    """As another library would lend it."""
    interface = array.__cuda_array_interface__ | {"stream": stream}
    return types.SimpleNamespace(__cuda_array_interface__=interface, owner=array)


def is_refused_after_a_fork(use=lambda: tex.nd.empty((1,), device=tex.cuda())):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            with refused("device-unavailable", "forked"):
                use()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def a_fork_is_named_once_the_driver_has_started(driver):
    assert tex.cuda().exist
    assert not calls("cuDevicePrimaryCtxRetain")
    assert is_refused_after_a_fork()
    tex.cuda().sync()
    assert is_refused_after_a_fork()


def launches_have_their_context_sizes_and_arguments(driver):
    func, device = two_kernels(), tex.cuda()
    assert (device.device_name, device.compute_version, device.multi_processor_count) == ("Stand-in", "8.0", 108)
    a, c = tex.nd.array(numbers(100), device), tex.nd.empty((100,), device=device)
    np.testing.assert_array_equal(a.numpy(), numbers(100))
    driver.signatures += "QQfi", "QQi"
    func(a, 2.5, c)
    assert [args[1:9] for args in calls("cuLaunchKernel")] == [[2, 1, 1, 64, 1, 1, 0, 0]] * 2
    scratch = driver.launches[0][1]
    assert driver.launches == [(a._view.address, scratch, 2.5, 100), (c._view.address, scratch, 100)]
    assert func.time_evaluator(func.entry_name, device, number=3)(a, 2.5, c).mean == pytest.approx(0.002)
    assert len(calls("cuEventCreate")) == len(calls("cuEventDestroy")) == 2
    assert (len(calls("cuModuleLoadData")), len(calls("cuMemAlloc"))) == (1, 3)

    driver.failures["cuLaunchKernel"] = 700
    with refused("device-unavailable", "(?si)cannot launch.*illegal"):
        func(a, 2.5, c)
    with refused("out-of-memory"):
        tex.nd.empty((1 << 30,), device=device)
    del func, a, c
    gc.collect()
    assert (len(calls("cuModuleUnload")), in_use(driver), driver.thread.contexts) == (1, set(), [])


def scalars_of_each_size_arrive(driver):
    scalars = [te.var(dtype, dtype) for dtype in ("int8", "float64", "float16", "int64", "int16")]
    B = te.compute((1,), lambda i: sum(x.astype("float64") for x in scalars), name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    b = tex.nd.empty((1,), "float64", tex.cuda())
    driver.signatures.append("Qbdeqh")
    tex.build(s, [B, *scalars], "cuda")(b, -3, 0.1, 1.5, 1 << 40, -300)
    assert driver.launches == [(b._view.address, -3, 0.1, 1.5, 1 << 40, -300)]


def copies_keep_each_dtype_and_rank(driver):
    for dtype in ("bool", "int8", "float16", "uint64"):
        for array in (np.ones((), dtype), abs(numbers(3, 4)).astype(dtype).T, np.ones((0, 2), dtype)):
            np.testing.assert_array_equal(tex.nd.array(array, tex.cuda()).numpy(), array, strict=True)


def much_shared_memory_is_asked_for(driver):
    A = te.placeholder((size := 40 << 10,), name="A")
    k = te.reduce_axis((0, size))
    B = te.compute((1,), lambda i: te.sum(A[k], axis=k), name="B")
    s = te.create_schedule(B.op)
    s[s.cache_read(A, "shared.dyn", [B])].compute_at(s[B], B.op.axis[0])
    s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.x"))
    tex.build(s, [A, B], "cuda")(*(tex.nd.empty((n,), device=tex.cuda()) for n in (size, 1)))
    assert [args[7] for args in calls("cuLaunchKernel")] == [4 * size]


def instructions_that_the_gpu_lacks_are_refused(driver):
    a, c = (tex.nd.empty((100,), device=tex.cuda()) for _ in range(2))
    for family in "wgmma", "tma":
        (code,) = (func := two_kernels()).imported_modules
        code.kernels = tuple(dataclasses.replace(x, instructions=("mma", family)) for x in code.kernels)
        with refused("bad-target", rf"(?s)uses {family} .*Stand-in \(sm_80\).*-arch=sm_80"):
            func(a, 1.0, c)
    assert not calls("cuModuleLoadData")


def any_thread_may_call_and_free(driver):
    def make():
        func, a, c = two_kernels(), *(tex.nd.array(numbers(100), tex.cuda()) for _ in range(2))
        func(a, 1.0, c)
        assert not driver.thread.contexts
        return [func, a, c]

    before = in_use(driver)
    with ThreadPoolExecutor(1) as pool:
        theirs, ours = pool.submit(make).result(), make()
        pool.submit(lambda: (ours.clear(), gc.collect())).result()
    theirs.clear()
    gc.collect()
    assert (in_use(driver), len(calls("cuModuleUnload"))) == (before, 2)


def a_failed_timing_leaves_no_event(driver):
    def time():
        driver.failures["cuEventSynchronize"] = 700
        with refused("device-unavailable", "cannot time") as failure:
            tex.cuda().backend.time(lambda: None)
        return failure  # whose traceback outlives the thread

    with ThreadPoolExecutor(1) as pool:
        failure = pool.submit(time).result()
    assert (failure.type, len(calls("cuEventDestroy"))) == (tex.errors.DeviceError, 2)


def a_copy_waits_for_the_stream_that_an_array_names(driver):
    lent = tex.nd.from_dlpack(on_stream(tex.nd.array(numbers(4), tex.cuda()), 0x55))
    driver.queued.add(0x55)
    np.testing.assert_array_equal(lent.numpy(), numbers(4))


def an_array_of_another_context_is_refused(driver):
    a = tex.nd.array(numbers(4), tex.cuda())
    driver.other_contexts[a._view.address] = 0xC1
    with refused("argument-mismatch", "autoprimaryctx"):
        two_kernels()(on_stream(a, None), 1.0, a)
    driver.other_contexts.clear()


def an_upload_has_arrived_when_it_returns(driver):
    a = tex.nd.array(numbers(4), tex.cuda())
    assert (a.shape, driver.queued) == ((4,), set())


def a_producer_is_told_the_stream_and_may_have_managed_memory(driver):
    func, device, named = two_kernels(), tex.cuda(), []
    a, c = tex.nd.array(numbers(100), device), tex.nd.empty((100,), device=device)

    class Managed:
        def __dlpack_device__(self):
            return 13, 0

        def __dlpack__(self, stream=None):
            named.append(stream)
            return relabelled(a.__dlpack__(stream=-1), types.SimpleNamespace(device_type=13, device_id=0), a.dtype)

    driver.signatures += "QQfi", "QQi"
    func(Managed(), 1.0, c)
    assert driver.launches[0][0] == a._view.address
    torch = driver.Torch(0)
    torch.current_device = 1
    for stream in (None, 0x66, 0, 2):
        device.set_raw_stream(stream)
        for lender in (Managed(), torch.tensor(a)):
            np.testing.assert_array_equal(tex.nd.from_dlpack(lender).numpy(), numbers(100))
    device.set_raw_stream(None)
    assert (named, torch.named_streams, torch.current_device) == ([1, 1, 0x66, 1, 2], [-1, 0x66, 1, -1], 1)


def calls_follow_the_stream(driver):
    func, device = two_kernels(), tex.cuda()
    a, c = tex.nd.array(numbers(100), device), tex.nd.empty((100,), device=device)
    assert a.__dlpack_device__() == (2, 0)
    tensor = driver.Torch(0x77).tensor(a)
    assert tex.nd.from_dlpack(tensor)._view[:5] == a._view[:5]
    driver.signatures += ["QQfi", "QQi"] * 2
    func(tensor, 1.0, c)
    device.set_raw_stream(own := device.create_raw_stream())
    func(tensor, 1.0, c)
    device.sync(own)
    device.free_raw_stream(own)
    func(a, 1.0, c)
    assert [args[8] for args in calls("cuLaunchKernel")] == [0x77, 0x77, own, own, 0, 0]
    assert driver.destroyed == {own}
    assert driver.launches[0][1] != driver.launches[2][1]  # each stream has scratch memory of its own

    def waits_in(action):
        del driver.log[:]
        action()
        return [name for name, *_ in driver.log if not re.search("Current|Captur", name)][:1] == ["cuCtxSynchronize"]

    assert waits_in(c.numpy)
    tensor = tex.nd.from_dlpack(tensor)
    waits = [waits_in(lambda x=x: func(x, 1.0, c)) for x in (a, tensor, tensor, a)]
    assert waits == [False, True, False, True]
    func(tensor, 1.0, c)
    assert waits_in(lambda: c.__cuda_array_interface__)


def a_freed_stream_is_not_used_again(driver):
    func, device = two_kernels(), tex.cuda()
    device.set_raw_stream(own := device.create_raw_stream())
    timer = func.time_evaluator(func.entry_name, device, number=1)
    timer(tex.nd.empty((1,), device=device), 1.0, tex.nd.empty((1,), device=device))
    device.free_raw_stream(own)
    timer(nothing := tex.nd.empty((0,), device=device), 1.0, nothing)  # which launches no kernel
    assert [stream for _, stream in calls("cuEventRecord")] == [own, own, 0, 0]


def the_libraries_take_over(driver):
    driver.workspace_sizes[1] = 1000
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
    assert not calls("cuLaunchKernel")

    operands = [on_stream(tex.nd.empty(shape, device=tex.cuda()), 0x77) for shape in (a.shape, b.shape, (3, 7))]
    product.time_evaluator(product.entry_name, tex.cuda(), number=1)(*operands)
    assert calls("cublasSetStream_v2")[-1][1] == 0x77


def cudnn_falls_back_to_an_algorithm_that_can_run(driver):
    x, w, y = (tex.nd.array(numbers(1, 1, 1, 1), tex.cuda()) for _ in range(3))
    driver.workspace_sizes = {6: None, 4: 1 << 31, 2: 64}
    nvidia.conv2d(x, w, y, 1, 0, 0, 1, 1, 1, 1)
    assert [args[7] for args in calls("cudnnConvolutionForward")] == [2]
    driver.workspace_sizes = {}
    with refused("device-unavailable", "CUDNN_STATUS_NOT_SUPPORTED"):
        nvidia.conv2d(x, w, y, 1, 0, 0, 1, 1, 1, 1)


def the_libraries_name_what_is_wrong(driver):
    a, c = (tex.nd.array(numbers(4, 4), tex.cuda()) for _ in range(2))
    for status, kind, words in (3, "out-of-memory", "ALLOC_FAILED"), (15, "device-unavailable", "NOT_SUPPORTED"):
        driver.failures["cublasGemmEx"] = status
        with refused(kind, f"cublasGemmEx.*CUBLAS_STATUS_{words}"):
            nvidia.matmul(a, a, c)
    transposed = on_stream(a, None)
    transposed.__cuda_array_interface__["strides"] = 4, 16
    with pytest.raises(tex.TexError, match="contiguous"):
        nvidia.matmul(tex.nd.from_dlpack(transposed), a, c)


SCENES = [  # They share a process, so the order matters: a device stays open, and remembers that streams are in use.
    a_fork_is_named_once_the_driver_has_started,
    launches_have_their_context_sizes_and_arguments,
    scalars_of_each_size_arrive,
    copies_keep_each_dtype_and_rank,
    much_shared_memory_is_asked_for,
    instructions_that_the_gpu_lacks_are_refused,
    any_thread_may_call_and_free,
    a_failed_timing_leaves_no_event,
    a_copy_waits_for_the_stream_that_an_array_names,
    an_array_of_another_context_is_refused,
    an_upload_has_arrived_when_it_returns,
    a_producer_is_told_the_stream_and_may_have_managed_memory,
    calls_follow_the_stream,
    a_freed_stream_is_not_used_again,
    the_libraries_take_over,
    cudnn_falls_back_to_an_algorithm_that_can_run,
    the_libraries_name_what_is_wrong,
]


@needs_x86_linux
def test_against_a_stand_in_driver():
    run_alone(__name__)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setenv("TEX_CUBLAS", "no such file")
    A = te.placeholder((4, 4))
    with tex.target.Target("cuda -libs=cublas"), pytest.warns(tex.TexWarning, match="pip install nvidia-cublas"):
        assert isinstance(topi.matmul(A, A).op, te.ComputeOp)


if __name__ == "__main__":
    play(SCENES)

"""Work that runs after its call has returned, against the stand-in: a bad index on a stream, and a graph's replays."""

import gc

import numpy as np
import pytest

import tex
from tests.runtime.cuda.test_launch_path import in_use, two_kernels
from tests.runtime.test_faults import TABLE, gather_module, keys
from tests.support.running import numbers, refused
from tests.support.stand_in_driver import calls, needs_x86_linux, play, run_alone
from tex import te
from tex.graph.contiguous import _copying
from tex.runtime.libraries import nvidia

STREAM = 0x77
WAITS = {"cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuMemcpyHtoD", "cuMemcpyDtoH"}
ALLOCATIONS = {"cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemFreeHost"}


def on_gpu(*arrays):
    return [tex.nd.array(x, tex.cuda()) for x in arrays]


def called(driver):
    return {name for name, *_ in driver.log}


def a_call_that_tests_its_indices_neither_waits_nor_allocates(driver):
    gather = driver.emulate(gather_module("cuda"))
    table, good, bad, out = on_gpu(TABLE, keys(3, 0), keys(1, 1 << 30), np.zeros(2, "float32"))
    gather(table, good, out)
    del driver.log[:]
    for rows in (bad, good, bad):
        gather(table, rows, out)
    assert called(driver).isdisjoint(WAITS | ALLOCATIONS)
    driver.advance()
    with refused("index-out-of-bounds", rf"(?s)Table.* {1 << 30}\b.*earlier call of gather"):
        gather(table, good, out)
    gather(table, good, out)
    np.testing.assert_array_equal(out.numpy(), TABLE[[3, 0]])

    gather(table, bad, out)
    del gather
    with refused("index-out-of-bounds"):
        out.numpy()
    gc.collect()
    assert not driver.pinned


def a_graph_replays_with_temporaries_of_its_own(driver):
    func, device = driver.emulate(two_kernels()), tex.cuda()
    (a, c), (long_a, long_c) = on_gpu(numbers(100), numbers(100)), on_gpu(numbers(900), numbers(900))
    torch = driver.Torch(STREAM)
    func(a, 1.0, c)
    del driver.log[:]
    with driver.capture(STREAM) as graph:
        func(torch.tensor(a), 2.0, torch.tensor(c))
    assert called(driver).isdisjoint(WAITS | ALLOCATIONS)
    func(torch.tensor(long_a), 1.0, torch.tensor(long_c))  # which makes the stream's pool start anew
    for values in (numbers(100), numbers(101)[1:]):
        a.copyfrom(values)
        graph.replay()
        np.testing.assert_array_equal(c.numpy(), 2 * values[::-1])
    graph.destroy()
    device.sync()


def a_graph_keeps_what_it_points_to_and_no_longer(driver):
    A = te.placeholder((te.var("n"),), name="A")
    doubled = tex.jit([A], te.compute(A.shape, lambda i: A[i] * 2), "cuda", name="doubled")
    driver.emulate(doubled.module)
    driver.Torch(STREAM)
    a, garbage = on_gpu(numbers(8), numbers(8))
    before = in_use(driver) - {garbage._view.address}, set(driver.modules)
    with driver.capture(STREAM) as graph:
        del garbage
        result = doubled(doubled(a))  # a first call, and on no array of PyTorch's
        assert result.__cuda_array_interface__["stream"] is None
        result.__dlpack__(stream=STREAM)
    assert not driver.work
    del doubled
    gc.collect()
    graph.replay()
    np.testing.assert_array_equal(result.numpy(), 4 * numbers(8))
    del result
    graph.destroy()
    tex.cuda().sync()
    gc.collect()
    assert (in_use(driver), driver.modules) == before


def each_replay_reports_its_own_bad_index(driver):
    table, rows, out = on_gpu(TABLE, keys(3, 0), np.zeros(2, "float32"))
    driver.Torch(STREAM)
    for checked in (None, True):
        gather = driver.emulate(gather_module("cuda", checked))
        with driver.capture(STREAM) as graph:
            gather(table, rows, out)
        del gather
        for bad in (4, -1):
            rows.copyfrom(keys(2, 1))
            graph.replay()
            np.testing.assert_array_equal(out.numpy(), TABLE[[2, 1]])
            rows.copyfrom(keys(0, bad))
            graph.replay()
            with refused("index-out-of-bounds", f"was {bad}"):
                tex.cuda().sync()


def what_a_graph_cannot_replay_is_refused_and_spoils_nothing(driver):
    func, device = driver.emulate(two_kernels()), tex.cuda()
    a, c = on_gpu(numbers(100), numbers(100))
    driver.Torch(0)
    device.set_raw_stream(own := device.create_raw_stream())
    with driver.capture(own) as graph:
        func(a, 3.0, c)
        device.set_raw_stream(None)
        for action in (c.numpy, device.sync, lambda: a.copyfrom(numbers(100))):
            with refused("not-supported", "while a CUDA graph is being captured"):
                action()
    graph.replay()
    np.testing.assert_array_equal(c.numpy(), 3 * numbers(100)[::-1])


def the_libraries_are_captured_from_their_first_call(driver):
    a, c, x, w, y = on_gpu(numbers(4, 4), numbers(4, 4), *[numbers(1, 1, 1, 1)] * 3)
    driver.workspace_sizes[1] = 1000
    tex.cuda().set_raw_stream(STREAM)
    del driver.log[:]
    with driver.capture(STREAM) as graph:
        nvidia.matmul(a, a, c)
        nvidia.conv2d(x, w, y, 1, 0, 0, 1, 1, 1, 1)
    tex.cuda().set_raw_stream(None)
    assert (len(calls("cuMemAllocAsync")), len(calls("cuMemFreeAsync")), calls("cuMemAlloc")) == (1, 1, [])
    graph.replay()
    np.testing.assert_array_equal(c.numpy(), numbers(4, 4) @ numbers(4, 4))


def jit_copies_a_strided_input_on_its_own_stream(driver):
    A = te.placeholder((3, 4), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1)
    plus_one = tex.jit([A], B, "cuda", name="plus_one")
    driver.emulate(plus_one.module), driver.emulate(_copying(A.dtype, 2))
    (whole,) = on_gpu(numbers(4, 3))
    transposed = tex.nd.NDArray(whole._view._replace(shape=(3, 4), strides=(4, 12), owner=whole))
    result = plus_one(driver.Torch(STREAM).tensor(transposed))
    assert len({args[8] for args in calls("cuLaunchKernel")} - {0}) == 1
    np.testing.assert_array_equal(result.numpy(), numbers(4, 3).T + 1)


SCENES = [
    a_call_that_tests_its_indices_neither_waits_nor_allocates,
    a_graph_replays_with_temporaries_of_its_own,
    a_graph_keeps_what_it_points_to_and_no_longer,
    each_replay_reports_its_own_bad_index,
    what_a_graph_cannot_replay_is_refused_and_spoils_nothing,
    the_libraries_are_captured_from_their_first_call,
    jit_copies_a_strided_input_on_its_own_stream,
]


@pytest.mark.thorough
@needs_x86_linux
def test_against_a_stand_in_driver():
    run_alone(__name__)


if __name__ == "__main__":
    play(SCENES)

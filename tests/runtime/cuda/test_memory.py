"""The pool of a GPU's memory, against the stand-in: no free waits, and no block is used by two streams at once."""

import numpy as np

import tex
from tests.runtime.cuda.test_cuda_graphs import ALLOCATIONS, WAITS, called, on_gpu
from tests.runtime.cuda.test_launch_path import in_use, two_kernels
from tests.support.running import numbers, refused
from tests.support.stand_in_driver import TOTAL_BYTES, calls, needs_x86_linux, play, run_alone
from tex import te
from tex.runtime.backends.cuda.memory import block_size
from tex.runtime.libraries import nvidia


def doubling(driver, shape=None):
    A = te.placeholder(shape or (te.var("n"),), name="A")
    doubled = tex.jit([A], te.compute(A.shape, lambda *i: A[i] * 2), "cuda", name=f"doubled_{len(A.shape)}")
    driver.emulate(doubled.module)
    return doubled


def address(array):
    return array._view.address


def a_loop_of_results_neither_waits_nor_allocates(driver):
    doubled, (a,) = doubling(driver), on_gpu(numbers(100))
    for turn in range(20):
        if turn == 3:
            del driver.log[:]
        result = doubled(doubled(a))
    assert called(driver).isdisjoint(WAITS | ALLOCATIONS)
    assert len(driver.work) == 40
    np.testing.assert_array_equal(result.numpy(), 4 * numbers(100))


def freeing_an_array_asks_nothing_of_the_driver(driver):
    func, (a, c) = driver.emulate(two_kernels()), on_gpu(numbers(5000), numbers(5000))
    func(a, 2.0, c)
    freed = address(a)
    del driver.log[:], a
    assert not driver.log
    assert address(tex.nd.empty((5000,), device=tex.cuda())) != freed  # as any stream may be given this one
    np.testing.assert_array_equal(c.numpy(), 2 * numbers(5000)[::-1])
    tex.cuda().sync()
    assert freed in {address(x) for x in on_gpu(numbers(4990), numbers(4990))}


def a_result_goes_only_to_its_own_stream_until_a_wait(driver):
    doubled, device, (a,) = doubling(driver), tex.cuda(), on_gpu(numbers(7000))
    kept, freed = [], []
    for stream in (0x11, 0x22):
        device.set_raw_stream(stream)
        kept.append(doubled(a))
        freed.append({address(doubled(a)) for _ in range(3)})
    device.set_raw_stream(None)
    assert [len(x) for x in freed] == [1, 1]
    assert freed[0] != freed[1]
    device.sync()


def a_result_that_others_may_use_is_not_reused_until_a_wait(driver):
    doubled, device, (a, c) = doubling(driver, (50, 50)), tex.cuda(), on_gpu(numbers(50, 50), numbers(50, 50))

    def on_another_stream(result):
        device.set_raw_stream(0x33)
        doubled(result)
        device.set_raw_stream(None)

    uses = {
        "none": doubled,
        "DLPack": lambda x: x.__dlpack__(stream=-1),
        "CUDA's protocol": lambda x: x.__cuda_array_interface__,
        "a view": lambda x: tex.nd.NDArray(x._view._replace(owner=x)),
        "cuBLAS": lambda x: nvidia.matmul(x, a, c),
        "another stream": on_another_stream,
    }
    doubled(a)
    for name, use in uses.items():
        device.sync()
        use(result := doubled(a))
        freed = address(result)
        del result
        assert (freed in map(address, [doubled(a), doubled(a)])) == (name == "none"), name
    device.sync()


def an_exported_result_lives_as_long_as_its_borrower(driver):
    doubled, (a,) = doubling(driver), on_gpu(numbers(300))
    doubled(a)
    borrowed = tex.nd.from_dlpack(doubled(a).__dlpack__())
    tex.cuda().sync()
    assert address(borrowed) in in_use(driver)
    assert address(borrowed) not in map(address, [doubled(doubled(a)) for _ in range(4)])
    np.testing.assert_array_equal(borrowed.numpy(), 2 * numbers(300))


def blocks_that_wait_do_not_pile_up(driver):
    addresses = {address(tex.nd.empty((12345,), device=tex.cuda())) for _ in range(300)}
    assert len(addresses) == len(calls("cuMemAlloc")) == 64


def a_wait_gives_back_more_than_a_sixteenth(driver):
    for nbytes, is_kept in (TOTAL_BYTES // 32, True), (TOTAL_BYTES // 8, False):
        freed = address(tex.nd.empty((nbytes,), "uint8", tex.cuda()))
        tex.cuda().sync()
        assert (freed in driver.memory) == is_kept
    assert in_use(driver) == set(driver.memory)


def spare_memory_is_given_back_before_an_allocation_fails(driver):
    spare = address(tex.nd.empty((TOTAL_BYTES // 20,), "uint8", tex.cuda()))
    most = tex.nd.empty((TOTAL_BYTES - TOTAL_BYTES // 25,), "uint8", tex.cuda())
    assert len(calls("cuMemAlloc")) == 3
    assert [spare] in calls("cuMemFree")
    for nbytes in TOTAL_BYTES // 20, 1 << 61:
        with refused("out-of-memory"):
            tex.nd.empty((nbytes,), "uint8", tex.cuda())
    del most
    tex.cuda().sync()


def temporaries_that_are_outgrown_go_back_to_the_pool(driver):
    func, before = two_kernels(), in_use(driver)
    for n in range(10_000, 100_000, 10_000):
        func(*on_gpu(numbers(n)), 1.0, *on_gpu(numbers(n)))
    assert len(in_use(driver) - before) == 1


def the_temporaries_of_other_streams_are_given_back_before_an_allocation_fails(driver):
    A = te.placeholder((te.var("n"),), name="A")
    Wide = te.compute((TOTAL_BYTES // 8,), lambda i: A[0], name="Wide")
    B = te.compute(A.shape, lambda i: Wide[i], name="B")
    s = te.create_schedule(B.op)
    for stage in s[Wide], s[B]:
        stage.bind(stage.op.axis[0], te.thread_axis("blockIdx.x"))
    func, device = tex.build(s, [A, B], "cuda", name="wide"), tex.cuda()
    arrays = [tex.nd.empty((TOTAL_BYTES // 64,), device=device) for _ in range(2)]
    for stream in range(0x40, 0x60):
        device.set_raw_stream(stream)
        func(*arrays)
    device.set_raw_stream(None)
    assert len(calls("cuLaunchKernel")) == 2 * 32
    assert calls("cuMemFree")


SCENES = [
    a_loop_of_results_neither_waits_nor_allocates,
    freeing_an_array_asks_nothing_of_the_driver,
    a_result_goes_only_to_its_own_stream_until_a_wait,
    a_result_that_others_may_use_is_not_reused_until_a_wait,
    an_exported_result_lives_as_long_as_its_borrower,
    blocks_that_wait_do_not_pile_up,
    a_wait_gives_back_more_than_a_sixteenth,
    spare_memory_is_given_back_before_an_allocation_fails,
    temporaries_that_are_outgrown_go_back_to_the_pool,
    the_temporaries_of_other_streams_are_given_back_before_an_allocation_fails,
]


@needs_x86_linux
def test_against_a_stand_in_driver():
    run_alone(__name__)


def test_a_block_is_large_enough_and_wastes_little():
    for nbytes in (n + 2**power for power in range(40) for n in (-1, 0, 1, 2**power // 3)):
        assert nbytes <= block_size(nbytes) <= nbytes + max(512, min(nbytes // 8, 2 << 20))


if __name__ == "__main__":
    play(SCENES)

"""The launcher in C, against the stand-in as an sm_90. A second call is tested too, as the first one loads kernels."""

import dataclasses
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import tex
from tests.runtime.cuda.test_cuda_graphs import called, on_gpu
from tests.runtime.cuda.test_launch_path import is_refused_after_a_fork, two_kernels
from tests.schedule.test_copy_engine import check_sums, row_sums
from tests.support import stand_in_driver
from tests.support.running import numbers, refused
from tests.support.stand_in_driver import calls, needs_x86_linux, play, run_alone
from tex import te
from tex.runtime.backends.cuda import compiler, launcher
from tex.runtime.call.function import CompiledFunction, EntryPoint
from tex.runtime.call.host_code import LibraryImage
from tex.runtime.call.library import abi_source, native
from tex.runtime.devices.backend import KernelInfo
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.toolchain.linking import find_compiler

CONTEXTS = {"cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"}


def by_hand(body, parameters, params, **described):
    """A function whose host code has this body, and whose one kernel has these parameters."""
    host = f"{abi_source()}int run(const tex_runtime *runtime, const tex_arg *args, int count) {{ {body} }}"
    image = LibraryImage(find_compiler().shared_library(host, []).read_bytes())
    source = f'struct Map {{ char bytes[128]; }}; extern "C" __global__ void k({parameters}) {{}}'
    code = DeviceModule("cuda", source, [KernelInfo("k", params, False, False, stage="Out", **described)], "")
    return CompiledFunction(EntryPoint("run", "run", "run()", (), "cuda", code.id, ()), image, code)


def builds_launched(driver):
    """Number the modules of the launches, in the order of their first use."""
    modules = [driver.functions[function][0] for function, *_ in calls("cuLaunchKernel")]
    return [list(dict.fromkeys(modules)).index(x) for x in modules]


def a_later_call_runs_no_python_and_only_launches(driver):
    func, (a, c) = driver.emulate(two_kernels()), on_gpu(numbers(100), numbers(100))
    torch = driver.Torch(0)
    func(a, 1.0, c)
    del driver.log[:]
    with mock.patch.multiple(launcher, checked_arguments=None, take=None):
        func(a, 2, c)
        func(torch.tensor(c), 3.0, torch.tensor(a))
    assert (called(driver) - CONTEXTS, torch.named_streams) == ({"cuLaunchKernel"}, [])
    np.testing.assert_array_equal(a.numpy(), 6 * numbers(100))


def the_callers_context_stays_as_it_was(driver):
    func, (a, c) = two_kernels(), on_gpu(numbers(100), numbers(100))
    func(a, 1.0, c)
    for contexts, pushes in ([], 2), ([0xC1], 2), ([driver.CONTEXT], 0):
        driver.thread.contexts = contexts.copy()
        del driver.log[:]
        func(a, 1.0, c)
        assert (len(calls("cuCtxPushCurrent")), driver.thread.contexts) == (pushes, contexts)
    driver.thread.contexts = []


def each_launch_is_held_to_the_limits(driver):
    body = """int64_t sizes[7];
        for (int n = 0; n < 7; ++n) sizes[n] = args[n + 1].integer;
        return runtime->launch(0, sizes, 0);"""
    func, (a,) = by_hand(body, "", (), static_shared_bytes=1024), on_gpu(numbers(1))
    func(a, 2**31 - 1, 65535, 1, 16, 1, 64, 0)
    func(a, 1, 0, 1, 1, 1, 1, 0)
    for sizes, words in [
        ((2**32 + 1, 1, 1, 1, 1, 1, 0), "blockIdx.x"),
        ((1, 1, 1, 1, 1, 65, 0), "threadIdx.z"),
        ((1, 1, 1, 64, 17, 1, 0), "1088 threads"),
        ((1, 1, 1, 1, 1, 1, (162 << 10) + 1), "shared memory"),
    ]:
        with refused("launch-limit", words):
            func(a, *sizes)
    assert len(calls("cuLaunchKernel")) == 1


def the_address_picks_the_build(driver):
    body = """const char *start = (char *)args[0].data + args[1].integer;
        return runtime->launch(0, (int64_t[]){1, 1, 1, 1, 1, 1, 0}, (const void *[]){&start, &args[1].integer});"""
    copies, fragments = (by_hand(body, "char *, long", ("pointer", "int64"), alignments=(n, 1)) for n in (16, 32))
    (a,) = on_gpu(numbers(100))
    for offset in 0, 4, 16, 8, 32:
        copies(a, offset)
    assert builds_launched(driver) == [0, 1, 0, 1, 0]
    fragments(a, 32)
    with refused("argument-mismatch", "multiple of 32"):
        fragments(a, 16)


def a_call_may_have_more_temporaries_than_are_kept(driver):
    body = """void *taken[100];
        for (int n = 0; n < 100; ++n) {
          if (!(taken[n] = runtime->allocate("T", 8))) return -1;
          runtime->launch(0, (int64_t[]){1, 1, 1, 1, 1, 1, 0}, (const void *[]){&taken[n]});
        }
        for (int n = 0; n < 100; ++n) runtime->release(taken[n]);
        return 0;"""
    func, (a,) = by_hand(body, "char *", ("pointer",)), on_gpu(numbers(1))
    driver.signatures += ["Q"] * 200
    func(a)
    del driver.log[:]
    func(a)
    assert (len(set(driver.launches[:100])), len(set(driver.launches[100:])), calls("cuMemAlloc")) == (100, 100, [])


def the_peak_of_the_temporaries_is_counted(driver):
    func, (a, c) = driver.emulate(two_kernels()), on_gpu(numbers(100), numbers(100))
    for _ in range(2):
        native().tex_peak_scratch()
        func(a, 1.0, c)
        assert (native().tex_peak_scratch() // 400, native().tex_peak_scratch()) == (1, 0)


def threads_on_one_stream_share_no_temporary(driver):
    func = driver.emulate(two_kernels())
    arrays = [on_gpu(numbers(100) + n, numbers(100)) for n in range(4)]

    def work(a, c):
        for _ in range(20):
            func(a, 1.0, c), func(c, 1.0, a)

    work(*arrays[0])
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, *zip(*arrays, strict=True)))
    for n, (a, _) in enumerate(arrays):
        np.testing.assert_array_equal(a.numpy(), numbers(100) + n)


def a_packed_function_may_call_on_the_same_stream(driver):
    inner = driver.emulate(two_kernels())
    tex.register_func("reversed_on_gpu", lambda x, y: inner(x, 1.0, y))
    A = te.placeholder((100,), name="A")
    B = te.extern(A.shape, [A], lambda ins, outs: tex.tir.call_packed("reversed_on_gpu", ins[0], outs[0]), name="B")
    outer = tex.jit([A], te.compute(A.shape, lambda i: B[i] + 1), "cuda", name="outer")
    driver.emulate(outer.module)
    tensor = driver.Torch(0x77).tensor(*on_gpu(numbers(100)))
    for _ in range(3):
        np.testing.assert_array_equal(outer(tensor).numpy(), numbers(100)[::-1] + 1)
    assert [args[8] for args in calls("cuLaunchKernel")] == [0x77] * 9
    driver.Torch(0)


def with_tensor_maps(**described):
    """Its arguments are a matrix, an offset in bytes and the number of rows."""
    body = """const tex_arg *a = args;
        const int size = (a->dtype & 255) / 8, seven = 7;
        const char *start = (char *)a->data + args[1].integer;
        const tex_tensor_map rows = {start, size, 2, {a->shape[1], args[2].integer}, {size, a->strides[0]},
                                     {128 / size, 8}};
        const tex_tensor_map flat = {a->data, size, 1, {9}, {size}, {16}};
        _Static_assert(sizeof rows == 128, "");
        return runtime->launch(0, (int64_t[]){1, 1, 1, 1, 1, 1, 0}, (const void *[]){&rows, &seven, &flat});"""
    return by_hand(body, "Map, int, Map", ("tensor_map", "int32", "tensor_map"), **described)


def a_tensor_map_is_encoded_at_each_launch(driver):
    func = with_tensor_maps(instructions=("tma",))
    for dtype, code in ("int8", 0), ("float16", 1), ("float32", 2), ("float64", 4):
        a, size = tex.nd.empty((40, 48), dtype, tex.cuda()), np.dtype(dtype).itemsize
        del driver.tensor_maps[:]
        driver.signatures.append("MiM")
        func(a, 16, 39)
        assert driver.tensor_maps == [
            (code, a._view.address + 16, [48, 39], [48 * size], [128 // size, 8], [1, 1], 0, 3, 2, 0),
            (code, a._view.address, [9], [], [16], [1], 0, 3, 2, 0),
        ]
        assert list(map(int, driver.launches[-1])) == [0, 7, 1]
    driver.failures["cuTensorMapEncodeTiled"] = driver.INVALID_VALUE
    with refused("device-unavailable", "(?s)cannot launch k.*cuTensorMapEncodeTiled"):
        func(a, 0, 40)
    assert (len(calls("cuLaunchKernel")), driver.thread.contexts) == (4, [])


def the_second_build_gets_what_the_copy_engine_cannot_take(driver):
    func, (even, odd) = with_tensor_maps(), on_gpu(numbers(40, 48), numbers(40, 47))
    with mock.patch.object(compiler, "cubin", wraps=compiler.cubin) as cubin:
        func(even, 0, 40)
        for a, offset, rows in [(even, 4, 39), (odd, 0, 40), (even, 0, 0)] * 2:
            driver.signatures.append("MiM")
            func(a, offset, rows)
            fields = a._view.address + offset, 4, 2, a.shape[1], rows, 4, 4 * a.shape[1], 32, 8
            assert driver.launches[-1][0] == struct.pack("=Qii2q24x2q24x2i24x", *fields)
    assert ["TEX_UNALIGNED" in x.args[0] for x in cubin.call_args_list] == [False, True]
    assert (builds_launched(driver), len(calls("cuTensorMapEncodeTiled"))) == ([0, *[1] * 6], 2)


def a_generated_kernel_gets_its_boxes_through_the_driver(driver):
    func = driver.emulate(tex.build(*row_sums(te.placeholder((te.size_var("m"), 200), name="X")), "cuda"))
    for rows in 21, 40:
        check_sums(func, np.arange(rows * 200, dtype="float32").reshape(rows, 200) % 11)
        assert driver.tensor_maps[-1][2:5] == ([200, rows], [800], [32, 16])


def wgmma_is_compiled_for_sm_90a(driver):
    func, (a,) = with_tensor_maps(instructions=("wgmma", "tma")), on_gpu(numbers(40, 48))
    (info,) = func.device_code.kernels
    with mock.patch.object(compiler, "cubin", wraps=compiler.cubin) as cubin:
        func(a, 0, 40)
        tex.cuda().backend.load(func.device_code.get_source(), [dataclasses.replace(info, instructions=("mma",))])
    assert [x.args[1] for x in cubin.call_args_list] == ["90a", "90"]


def a_forked_child_is_refused_a_call_that_was_ready(driver):
    func, (a, c) = two_kernels(), on_gpu(numbers(100), numbers(100))
    func(a, 1.0, c)
    assert is_refused_after_a_fork(lambda: func(a, 1.0, c))


def an_older_runtime_launches_from_python(driver):
    """As that of an older library does, which stands in where there is no compiler."""
    func, (a, c) = driver.emulate(two_kernels()), on_gpu(numbers(100), numbers(100))
    tex.cuda().set_raw_stream(0x88)
    del native().tex_python_cuda_call
    func(a, 2.0, c), func(c, 3.0, a)
    assert [args[8] for args in calls("cuLaunchKernel")] == [0x88] * 4
    np.testing.assert_array_equal(a.numpy(), 6 * numbers(100))
    with refused("compiler-failed", "tensor map"):
        with_tensor_maps()(*on_gpu(numbers(40, 48)), 0, 40)


SCENES = [
    a_later_call_runs_no_python_and_only_launches,
    the_callers_context_stays_as_it_was,
    each_launch_is_held_to_the_limits,
    the_address_picks_the_build,
    a_call_may_have_more_temporaries_than_are_kept,
    the_peak_of_the_temporaries_is_counted,
    a_forked_child_is_refused_a_call_that_was_ready,
    threads_on_one_stream_share_no_temporary,
    a_packed_function_may_call_on_the_same_stream,
    a_tensor_map_is_encoded_at_each_launch,
    the_second_build_gets_what_the_copy_engine_cannot_take,
    a_generated_kernel_gets_its_boxes_through_the_driver,
    wgmma_is_compiled_for_sm_90a,
    an_older_runtime_launches_from_python,  # last, as it takes the launcher away
]


@needs_x86_linux
def test_against_a_stand_in_driver():
    run_alone(__name__)


if __name__ == "__main__":
    stand_in_driver.ATTRIBUTES[75] = 9
    play(SCENES)

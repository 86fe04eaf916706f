"""Wide accesses, shuffles, double buffers and reused shared memory are in the source, and change no number."""

import os
import random
import re

import numpy as np
import pytest

import tex
from tests.support.running import check, numbers, on_gpus, refused
from tex import te, topi

BLOCK, THREAD = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")


def source(func):
    return func.imported_modules[0].get_source()


def vectorized(size, dtype, lanes, shift=0):
    A = te.placeholder((size + shift,), dtype, "A")
    B = te.compute((size,), lambda i: A[i + shift] + A[i], name="B")
    s = te.create_schedule(B.op)
    thread, vector = s[B].split(B.op.axis[0], lanes)
    s[B].bind(thread, THREAD)
    s[B].vectorize(vector)
    return s, [A, B]


@pytest.mark.parametrize(
    ("target", "dtype", "lanes", "word"),
    [("cuda", "float32", 8, "float4"), ("cuda", "float16", 2, "half2"), ("opencl", "int8", 16, "vload16")],
)
def test_aligned_neighbours_move_at_once(target, dtype, lanes, word):
    s, args = vectorized(te.var("n"), dtype, lanes, shift=1)
    a = numbers(38, dtype=dtype)
    text = source(check(s, args, [a], a[1:] + a[:-1], target=target))
    assert word in text
    assert sum("&A[" in line for line in text.splitlines()) == 1  # the shifted read is not aligned


def test_an_array_that_starts_anywhere_takes_a_build_without_wide_cuda_copies():
    func, whole = tex.build(*vectorized(8, "float32", 4), "cuda"), tex.nd.array(numbers(9), tex.cuda())
    view = tex.nd.NDArray(whole._view._replace(address=whole._view.address + 4, shape=(8,)))
    func(view, b := tex.nd.empty((8,), device=tex.cuda()))
    np.testing.assert_array_equal(b.numpy(), 2 * numbers(9)[1:])
    assert [is_aligned for _, is_aligned in func.imported_modules[0]._programs] == [False]


@pytest.mark.parametrize(
    ("target", "threads", "teams", "barriers"), [("cuda", 8, 4, 0), ("cuda", 96, 2, 2), ("hip", 64, 2, 0)]
)
def test_lanes_reduce_by_shuffles(target, threads, teams, barriers):
    x = numbers(5, 300, dtype="int8")
    X = te.placeholder(x.shape, x.dtype, "X")
    Place = topi.argmax(X, 1)
    s = te.create_schedule(Place.op)
    (Pair,) = {tensor.op for tensor in Place.op.input_tensors} or {Place.op}
    for stage in {s[Pair], s[Place]}:
        block, team = stage.split(stage.op.axis[0], teams)
        stage.bind(block, BLOCK)
        stage.bind(team, te.thread_axis("threadIdx.y"))
    s[Pair].bind(s[Pair].split(Pair.reduce_axis[0], threads)[1], THREAD)
    text = source(check(s, [X, Place], [x], x.argmax(1).astype("int32"), target=target))
    assert "__shfl_down" in text
    assert text.count("__syncthreads") == barriers


def staged_sums(rule, lanes):
    """Each thread sums a column that another has fetched."""
    n = te.var("n")
    X, k = te.placeholder((n, 32), name="X"), te.reduce_axis((1, n), "k")
    Row = te.compute((n, 32), lambda i, j: rule(X, i, j), name="Row")
    Sum = te.compute((32,), lambda j: te.sum(Row[k, 31 - j], axis=k), name="Sum")
    s = te.create_schedule(Sum.op)
    Own = s.cache_write(Sum, "local")
    s[Sum].bind(Sum.op.axis[0], THREAD)
    s[Own].compute_at(s[Sum], Sum.op.axis[0])
    s[Row].set_scope("shared")
    s[Row].compute_at(s[Own], s[Own].op.reduce_axis[0])
    thread, vector = s[Row].split(Row.op.axis[1], lanes)
    s[Row].bind(thread, THREAD)
    s[Row].vectorize(vector)
    s[Row].double_buffer()
    return s, [X, Sum]


@pytest.mark.parametrize(
    ("target", "rule", "lanes", "is_asynchronous"),
    [
        ("cuda", lambda X, i, j: te.if_then_else(j < 24, X[i, j], 0), 4, True),
        ("cuda", lambda X, i, j: X[i, j] * (j < 24), 1, False),
        ("opencl", lambda X, i, j: te.if_then_else(j < 24, X[i, j], 0), 4, False),
    ],
)
def test_a_double_buffer_has_one_barrier_a_step(target, rule, lanes, is_asynchronous, monkeypatch):
    monkeypatch.setenv("TEX_CUDA_RACES", "1")
    s, args = staged_sums(rule, lanes)
    for x in (numbers(6, 32), numbers(1, 32)):
        text = source(check(s, args, [x], (x[1:] * (np.arange(32) < 24)).sum(0, "float32")[::-1], target=target))
    assert "Row[64]" in text
    assert text.count("// for Row") == 2
    assert ("cp.async" in text) == is_asynchronous


@on_gpus
def test_shared_memory_is_used_again(target, monkeypatch):
    monkeypatch.setenv("TEX_CUDA_RACES", "1")
    x = numbers(512)
    tensors = [te.placeholder(x.shape, name="X")]
    for name in "ABCD":
        tensors.append(te.compute(x.shape, lambda i: tensors[-1][511 - i] + 1, name=name))
    s = te.create_schedule(tensors[-1].op)
    block, rest = s[tensors[-1]].split(tensors[-1].op.axis[0], nparts=1)
    s[tensors[-1]].bind(block, BLOCK)
    for tensor in tensors[1:]:
        s[tensor].bind(s[tensor].split(rest if tensor is tensors[-1] else tensor.op.axis[0], 32)[1], THREAD)
    for tensor in tensors[1:-1]:
        s[tensor].compute_at(s[tensors[-1]], block)
    (kernel,) = check(s, [tensors[0], tensors[-1]], [x], x + 4, target=target).report()
    assert kernel.shared_bytes == 2 * x.nbytes


@on_gpus
@pytest.mark.parametrize("operator", ["softmax", "layer_norm"])
def test_a_row_and_its_reductions_are_one_kernel(target, operator):
    x, ones = numbers(3, 2, 150), np.ones(150, "float32")
    X, Ones = te.placeholder(x.shape), te.placeholder(ones.shape)
    if operator == "softmax":
        Y, want = topi.nn.softmax(X), np.exp(x) / np.exp(x).sum(2, keepdims=True)
    else:
        Y = topi.nn.layer_norm(X, Ones, Ones, [2])
        want = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5) + 1
    func = tex.jit([X, Ones], Y, target)
    np.testing.assert_allclose(func(x, ones), want, atol=1e-5)
    assert len(func.module.imported_modules[0].kernels) == 1


@on_gpus
@pytest.mark.parametrize(
    ("shape", "axis"), [((70, 10), 1), ((3, 40, 50), 1), ((5, 100), 1), ((100, 3), 0), ((1, 90), 1)]
)
@pytest.mark.thorough
def test_so_are_short_rows_and_columns_and_one_result_for_each(target, shape, axis):
    x = numbers(*shape)
    X, total = te.placeholder(shape), np.exp(x).sum(axis, keepdims=True)
    Peak = topi.max(X, axis, keepdims=True)
    logarithm = topi.log(topi.sum(topi.exp(X - Peak), axis, keepdims=True)) + Peak
    for Y, want in ((topi.nn.softmax(X, axis), np.exp(x) / total), (logarithm, np.log(total))):
        func = tex.jit(X, Y, target)
        np.testing.assert_allclose(func(x), want, rtol=1e-5)
        assert len(func.module.imported_modules[0].kernels) == 1


@pytest.mark.parametrize(("target", "kernel", "stride"), [("cuda", 3, 2), ("opencl", 1, 1)])
def test_a_convolution_as_an_implicit_product(target, kernel, stride):
    x, w = numbers(3, 5, 9, 12), numbers(70, 5, kernel, kernel)
    X, W = te.placeholder(x.shape, name="X"), te.placeholder(w.shape, name="W")
    Y = topi.nn.relu(topi.conv2d_nchw(X, W, stride, kernel // 2))
    want = np.maximum(topi.testing.conv2d_nchw_python(x, w, stride, kernel // 2), 0)
    check(topi.cuda.schedule_conv2d_nchw_implicit_gemm(Y), [X, W, Y], [x, w], want, target=target)


@on_gpus
def test_a_vector_that_is_used_under_several_conditions(target):
    def rules(choose, t, i, j):
        return choose(i < 2, t, choose(i > 5, t + 1, 0.0)), choose(i < 2, t, 0.0) + choose(j < 30, t, 0.0)

    A = te.placeholder((8, 64), name="A")
    outs = [te.compute(A.shape, lambda i, j, n=n: rules(te.if_then_else, A[i, j] * 2, i, j)[n]) for n in range(2)]
    s, a = te.create_schedule([x.op for x in outs]), numbers(8, 64)
    for B in outs:
        thread, lanes = s[B].split(B.op.axis[1], 4)
        s[B].bind(B.op.axis[0], BLOCK)
        s[B].bind(thread, THREAD)
        s[B].vectorize(lanes)
    check(s, [A, *outs], [a], *rules(np.where, a * 2, *np.indices(a.shape)), target=target)


def test_one_cuda_warp_of_a_block_may_shuffle_alone():
    def shuffled_by(count):
        def body(ins, outs):
            ib = tex.tir.ir_builder.create()
            ib.scope_attr(THREAD, "thread_extent", 96)
            a, b, place = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0]), THREAD.var
            b[place] = a[place]
            with ib.if_scope(te.all(place >= 32, place < 32 + count)):
                b[place] = tex.tir.call_extern("float32", "__shfl_xor_sync", -1, a[place], 1)
            return ib.get()

        A = te.placeholder((96,))
        B = te.extern(A.shape, [A], body)
        return te.create_schedule(B.op), [A, B]

    a, places = numbers(96), np.arange(96)
    check(*shuffled_by(32), [a], a[places ^ (places // 32 == 1)], target="cuda")
    if tex.cuda().emulated:
        with pytest.raises(tex.TexError, match="of a warp a shuffle"):
            check(*shuffled_by(16), [a], a, target="cuda")


@on_gpus
def test_a_division_by_a_size_is_made_before_the_loop(target):
    n, m = te.var("n"), te.var("m")
    A, k = te.placeholder((n, m, 9), name="A"), te.reduce_axis((0, 9), "k")
    B = te.compute((n, m), lambda i, j: te.sum(A[i, m - 1 - j, k], axis=k), name="B")
    s, a = te.create_schedule(B.op), numbers(3, 5, 9)
    block, thread = s[B].split(s[B].fuse(*B.op.axis), 4)
    s[B].bind(block, BLOCK)
    s[B].bind(thread, THREAD)
    before, _, loop = source(check(s, [A, B], [a], a.sum(2)[:, ::-1], target=target)).partition("for (")
    assert " / " in before
    assert " / " not in loop


def test_an_argument_in_a_loop_of_a_threads_own_length_is_not_blamed_on_its_barrier():
    A, Lengths = te.placeholder((8,), name="A"), te.placeholder((8,), "int32", "Lengths")
    B = te.compute((8,), lambda i: A[i] * 2, name="B")
    C = te.compute((8,), lambda i: te.sum(B[7 - i], axis=te.reduce_axis((0, Lengths[i]), "k")), name="C")
    s = te.create_schedule(C.op)
    s[C].bind(C.op.axis[0], THREAD)
    s[B].compute_at(s[C], C.op.reduce_axis[0])
    with refused("partly-written"):
        tex.build(s, [A, Lengths, B, C], "cuda")


def largest_arrays(func):
    """The elements of a kernel's largest local array, and the bytes of its shared memory."""
    kernel = func.imported_modules[0].kernels[0]
    sizes = re.findall(r"^ *(?!__shared__)[\w()]* ?float \w+\[(\d+)\];", source(func), re.M)
    assert not kernel.has_dynamic_shared
    assert kernel.params.count("pointer") == 3  # none has moved to global memory
    return max(map(int, sizes)), kernel.static_shared_bytes


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TEX_TEST_SEEDS", "0:12").split(":"))))
def test_a_tile_of_fused_axes_is_no_larger_than_any_other(seed):
    choose = random.Random(seed).choice
    batch, size, kernel = choose([1, 2, 8, 32, te.var("n")]), choose([7, 14, 17, 28, 35, 56]), choose([1, 3])
    if seed % 3:
        X, W = te.placeholder((batch, 64, size, size)), te.placeholder((choose([64, 256, 1024]), 64, kernel, kernel))
        Y = topi.conv2d_nchw(X, W, 1, kernel // 2)
    else:
        X, W = te.placeholder((batch, choose([50, 197, 1500, 4097]), 64)), te.placeholder((64, choose([128, 256])))
        k = te.reduce_axis((0, 64))
        Y = te.compute((*X.shape[:2], W.shape[1]), lambda b, i, j: te.sum(X[b, i, k] * W[k, j], axis=k))
    s = tex.jit([X, W], Y, "cuda -arch=sm_75").schedule  # whose tensor cores take no float32
    sums, shared_bytes = largest_arrays(tex.build(s, [X, W, Y], "cuda"))
    assert sums in (4, 8, 16, 32, 64)
    assert shared_bytes <= {32: 24, 64: 32}.get(sums, 16) << 10


@on_gpus
def test_a_product_over_an_empty_range(target):
    depth = te.var("depth")
    A, B, k = te.placeholder((50, depth)), te.placeholder((depth, 52)), te.reduce_axis((2, depth))
    func = tex.jit([A, B], te.compute((50, 52), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k)), target)
    for a, b in ((numbers(50, n), numbers(n, 52)) for n in (1, 21)):
        np.testing.assert_array_equal(func(a, b), a[:, 2:] @ b[2:])

"""Schedules written alike in tex and in today's TVM, each at a round size and at a ragged one."""

from functools import partial

import numpy as np
import tvm

import tex
from benchmarks.cpu.case import arrays_for, checked

LANES = tex.target.Target("c").instruction_set.vector_bits // 32


def product(te, m, n, k):
    A, B, r = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B"), te.reduce_axis((0, k), "k")
    return [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")]


def convolution(te, channels, size):
    X, W = te.placeholder((channels, size, size), name="X"), te.placeholder((channels, channels, 3, 3), name="W")
    c, dy, dx = te.reduce_axis((0, channels), "c"), te.reduce_axis((0, 3), "dy"), te.reduce_axis((0, 3), "dx")

    def padded(c, y, x):
        return te.if_then_else(te.all(y >= 1, y <= size, x >= 1, x <= size), X[c, y - 1, x - 1], 0.0)

    P = te.compute((channels, size + 2, size + 2), padded, name="P")
    return [
        X,
        W,
        te.compute(X.shape, lambda f, y, x: te.sum(P[c, y + dy, x + dx] * W[f, c, dy, dx], axis=[c, dy, dx]), name="C"),
    ]


def exponential(te, m, n):
    X = te.placeholder((m, n), name="X")
    return [X, te.compute((m, n), lambda i, j: te.exp(X[i, j]), name="C")]


def transposed(te, m, n):
    X = te.placeholder((n, m), name="X")
    return [X, te.compute((m, n), lambda i, j: X[j, i], name="C")]


def in_tex(tensors, rows, columns, is_cached):
    """Tile the first and the last axis; reduce inside the tile, unrolled by rows and vectorized by columns."""
    C = tensors[-1]
    s = tex.te.create_schedule(C.op)
    for stage in (stage for stage in s.stages if stage.op.name == "P"):
        stage.compute_inline()
    Sums = s.cache_write(C, "local") if is_cached else C
    first, *middle, last = s[C].op.axis
    (io, ii), (jo, ji) = s[C].split(first, rows), s[C].split(last, columns)
    s[C].reorder(io, *middle, jo, *list(s[C].op.reduce_axis), ii, ji)
    s[C].parallel(io)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    if is_cached:
        s[Sums].compute_at(s[C], jo)
        ii, *_, ji = s[Sums].op.axis
        s[Sums].reorder(*s[Sums].op.reduce_axis, ii, ji)
        s[Sums].unroll(ii)
        s[Sums].vectorize(ji)
    return tex.build(s, tensors)


def in_tvm(tensors, rows, columns, is_cached):
    s = tvm.s_tir.Schedule(tvm.te.create_prim_func(tensors))
    if any(x.op.name == "P" for x in tensors[-1].op.input_tensors):
        s.compute_inline(s.get_sblock("P"))
    block, rank = s.get_sblock("C"), len(tensors[-1].shape)
    (first, *middle, last), taps = s.get_loops(block)[:rank], s.get_loops(block)[rank:]
    (io, ii), (jo, ji) = s.split(first, [None, rows]), s.split(last, [None, columns])
    s.reorder(io, *middle, jo, *taps, ii, ji)
    if is_cached:
        copy = s.cache_write(block, 0, "local")
        s.reverse_compute_at(copy, jo)
        s.unroll(s.get_loops(copy)[-2])
        s.vectorize(s.get_loops(copy)[-1])
    s.parallel(io)
    s.unroll(ii)
    s.vectorize(ji)
    if taps:
        s.decompose_reduction(block, taps[0])
    return tvm.compile(s.mod, {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}).jit()["main"]


def cases():
    for name, declare, sizes, tile in [
        ("matmul with a cache", product, [(384, 384, 384), (381, 390, 377)], (6, 2 * LANES, True)),
        ("matmul without", product, [(384, 384, 384), (381, 390, 377)], (4, 2 * LANES, False)),
        ("conv2d, padding inlined", convolution, [(32, 64), (32, 57)], (4, 2 * LANES, True)),
        ("exp", exponential, [(512, 512), (509, 515)], (1, 2 * LANES, False)),
        ("transpose", transposed, [(512, 512), (509, 515)], (8, 8, False)),
    ]:
        for size in sizes:
            tensors = declare(tex.te, *size)
            arrays = arrays_for(tensors)
            run = partial(in_tex(tensors, *tile), *map(tex.nd.from_dlpack, arrays))
            func, theirs = in_tvm(declare(tvm.te, *size), *tile), [tvm.runtime.tensor(x) for x in arrays]
            run()
            func(*theirs)
            steps = np.prod([int(x.dom.extent) for x in tensors[-1].op.root_axes]) * bool(tensors[-1].op.reduce_axis)
            case = checked(f"{name} {size}", run, arrays[-1], {"TVM": theirs[-1].numpy}, 2 * steps, arrays[:-1])
            yield case._replace(peers={"TVM": partial(func, *theirs)})

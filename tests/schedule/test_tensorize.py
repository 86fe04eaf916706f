"""Tensor intrinsics are really matched: the numbers are right, or the mismatch is shown."""

import random

import numpy as np
import pytest

import tex
from tests.support.random_intrinsics import intrinsic_for
from tests.support.running import check, numbers, on_every_target, on_gpus, refused, spread
from tex import te, tir

CODE = """
DEVICE int tile_update(GLOBAL float *c, GLOBAL float *a, GLOBAL float *b, int rows, int ldc, int lda, int ldb) {
  for (int i = 0; i < rows; ++i)
    for (int j = 0; j < 4; ++j)
      for (int k = 0; k < 2; ++k) c[i * ldc + j] += a[i * lda + k] * b[k * ldb + j];
  return 0;
}
"""


def code_for(target):
    return CODE.replace("DEVICE", "__device__" * (target == "cuda")).replace(
        "GLOBAL", "__global" * (target == "opencl")
    )


def matmul(rows, columns, depth, names="ABC", **options):
    A, B = te.placeholder((rows, depth), name=names[0]), te.placeholder((depth, columns), name=names[1])
    k = te.reduce_axis((0, depth), name="k")
    return A, B, te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k, **options), name=names[2])


def tile_intrinsic(rows=3, parts="body reset update", strided=True):
    tensors = matmul(rows, 4, 2, "abc")
    binds = {x: tir.decl_buffer(x.shape, name=x.name, offset_factor=1, strides=[te.var("ld"), 1]) for x in tensors}

    def statements(ins, outs):
        (a, b), (c,) = ins, outs
        strides = [x.strides[0] if strided else 4 for x in (c, a, b)]
        update = tir.call_extern(
            "int32", "tile_update", c.access_ptr("rw"), a.access_ptr("r"), b.access_ptr("r"), rows, *strides
        )
        ib = tir.ir_builder.create()
        with ib.for_range(0, rows) as i:
            ib.emit(c.vstore([i, 0], tir.const(0, "float32x4")))
        reset = ib.get()
        all_parts = {"body": tir.SeqStmt([reset, update]), "reset": reset, "update": update}
        return [part if name in parts else None for name, part in all_parts.items()]

    return te.decl_tensor_intrin(tensors[2].op, statements, "tile", binds if strided else None)


def tiled(C, intrinsic, target="c", rows=3):
    s = te.create_schedule(C.op)
    io, jo, ii, ji = s[C].tile(*C.op.axis, rows, 4)
    ko, ki = s[C].split(C.op.reduce_axis[0], 2)
    s[C].reorder(io, ko, jo, ii, ki, ji)
    spread(s[C], io, target, threads=2)
    s[C].tensorize(ii, intrinsic)
    s[C].pragma(ko, "import_c", code_for(target))
    return s


@on_every_target
def test_a_tiled_product_with_symbolic_sizes(target):
    A, B, C = matmul(te.var("n"), te.var("m"), te.var("l"))
    s, a, b = tiled(C, tile_intrinsic(), target), numbers(9, 6), numbers(6, 8)
    check(s, [A, B, C], [a, b], a @ b, target=target)
    with refused("argument-mismatch", "needs whole tiles, m = 7"):
        check(s, [A, B, C], [a, numbers(6, 7)], numbers(9, 7), target=target)


@pytest.mark.parametrize(("parts", "depth"), [("body", 2), ("update", 6), ("reset update", 2), ("body update", 4)])
def test_any_parts_that_suffice(parts, depth):
    A, B, C = matmul(6, 8, depth)
    a, b = numbers(6, depth), numbers(depth, 8)
    check(tiled(C, tile_intrinsic(parts=parts)), [A, B, C], [a, b], a @ b)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_intrinsic_of_any_height_and_a_reduction_with_an_init(rows):
    A, B, C = matmul(6, 8, 2, init=5.0)
    a, b = numbers(6, 2), numbers(2, 8)
    check(tiled(C, tile_intrinsic(te.var("rows")), rows=rows), [A, B, C], [a, b], a @ b + 5)


def test_a_cache_inside_a_ragged_stage_with_padded_rows():
    A, B, C = matmul(6, 8, 4)
    s, a, b = te.create_schedule(C.op), numbers(6, 4), numbers(4, 8)
    Sums = s.cache_write(C, "local")
    Panel = s.cache_read(B, "local", [Sums])
    s[Sums].compute_at(s[C], s[C].tile(*C.op.axis, 3, 4)[1])
    ko, ki = s[Sums].split(s[Sums].op.reduce_axis[0], 2)
    s[Sums].reorder(ko, *s[Sums].op.axis, ki)
    s[Panel].compute_at(s[Sums], ko)
    s[Panel].storage_align(s[Panel].op.axis[0], 8, 5)
    s[Sums].tensorize(s[Sums].op.axis[0], tile_intrinsic())
    s[Sums].pragma(ko, "import_c", code_for("c"))
    assert "3, 4, 4, 5)" in str(tex.lower(s))
    check(s, [A, B, C], [a, b], a @ b)


def elementwise(rule, size=4, scalars=None):
    x = te.placeholder((size + 1,), name="x")
    y = te.compute((size,), lambda i: rule(x, i), name="y")

    def statements(ins, outs):
        ib = tir.ir_builder.create()
        with ib.for_range(0, size, name="inside") as i:
            ib.emit(outs[0].vstore(i, rule(ins[0], i)))
        return ib.get()

    return te.decl_tensor_intrin(y.op, statements, scalar_params=scalars)


def test_windows_scalars_swapped_operands_and_two_loops_for_one():
    weight = te.var("weight", "float32")
    intrinsic = elementwise(lambda x, i: x[i] * weight + x[i + 1], scalars=[weight])
    A, W, a, w = te.placeholder((18, 3), name="A"), te.placeholder((3,), name="W"), numbers(18, 3), numbers(3)
    B = te.compute((3, 8), lambda r, c: A[2 * c + 3, r] + W[r] * A[2 * c + 1, r], name="B")
    s = te.create_schedule(B.op)
    _, middle = s[B].split(s[B].split(B.op.axis[1], 2)[0], 2)
    s[B].tensorize(middle, intrinsic)
    assert "inside" in str(tex.lower(s))
    check(s, [A, W, B], [a, w], (a[3::2] + w * a[1:-2:2]).T.copy())


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda A, i: A[i] * 3, r"intrinsic: y\[i\] = x\[i\] \* 2.0\n +stage: +B\[.*\] = A\[.*\] \* 3.0"),
        (lambda A, i: A[i] + 2, "different things"),
        (lambda A, i: A[i // 2] * 2, "different things"),
        (lambda A, i: (A[i] * 2).astype("float64"), "different things"),
    ],
)
def test_another_computation_is_shown_side_by_side(rule, words):
    A = te.placeholder((8,), name="A")
    B = te.compute((8,), lambda j: rule(A, j), name="B")
    s = te.create_schedule(B.op)
    s[B].tensorize(s[B].split(B.op.axis[0], 4)[1], elementwise(lambda x, i: x[i] * 2))
    with refused("intrinsic-mismatch", words):
        tex.lower(s)


def test_other_mismatches_are_refused():
    for sizes, intrinsic, words in [
        ((7, 8, 2), tile_intrinsic(), "some tiles are partial"),
        ((6, 8, 2), tile_intrinsic(rows=2), "i.inner of 3, j.inner of 4, and the intrinsic has i of 2"),
        ((6, 8, 4), tile_intrinsic(parts="body"), "goes on in k.outer"),
        ((6, 8, 2), tile_intrinsic(strided=False), "b has stride 4 in dimension 0, but in B that is 8"),
    ]:
        with refused("intrinsic-mismatch", words):
            tex.lower(tiled(matmul(*sizes)[2], intrinsic))
    A, B, _ = matmul(6, 8, 2)
    k = te.reduce_axis((0, 2), name="k")
    Largest = te.compute((6, 8), lambda i, j: te.max(A[i, k] * B[k, j], axis=k))
    with refused("intrinsic-mismatch", r"= sum\((.|\n)*= max\("):
        tex.lower(tiled(Largest, tile_intrinsic()))


@on_gpus
@pytest.mark.thorough
def test_threads_past_a_stage_do_not_call_its_intrinsic(target):
    A, B, C = matmul(6, 4, 4)
    D = te.compute((24,), lambda i: C[i // 4, i % 4], name="D")
    s, a, b = te.create_schedule(D.op), numbers(6, 4), numbers(4, 4)
    block, thread = s[D].split(D.op.axis[0], nparts=1)
    s[D].bind(block, te.thread_axis("blockIdx.x"))
    s[D].bind(thread, te.thread_axis("threadIdx.x"))
    s[C].compute_at(s[D], block)
    (pair, row), (step, k) = s[C].split(C.op.axis[0], 3), s[C].split(C.op.reduce_axis[0], 2)
    s[C].reorder(pair, step, row, C.op.axis[1], k)
    s[C].bind(pair, te.thread_axis("threadIdx.x"))
    s[C].tensorize(row, intrinsic_for(s[C], row, random.Random(0)))
    assert "if threadIdx.x < 2:" in str(tex.lower(s))
    check(s, [A, B, D], [a, b], (a @ b).ravel(), target=target)


def test_a_lowered_module_keeps_its_imports():
    A, B, C = matmul(3, 4, 2)
    a, b, c = numbers(3, 2), numbers(2, 4), numbers(3, 4)
    tex.build(tex.lower(tiled(C, tile_intrinsic()), [A, B, C]))(a, b, c)
    np.testing.assert_array_equal(c, a @ b)

"""Products on tensor cores give NumPy's numbers and compile, and what the hardware cannot do is refused."""

import numpy as np
import pytest

import tex
from tests.support import wmma
from tests.support.running import numbers, refused
from tex import te, topi
from tex.runtime.backends.cuda import compiler


def run(s, args, *inputs):
    func = tex.build(s, args, "cuda")
    arrays = [tex.nd.empty(tuple(map(int, x.shape)), x.dtype, tex.cuda()) for x in args]
    func(*(array.copyfrom(x) for array, x in zip(arrays, inputs, strict=False)), arrays[-1])
    return func, np.asarray(arrays[-1], "float32")


@pytest.mark.parametrize(("dtype", "transposed"), [("float16", False), ("bfloat16", True)])
def test_a_cuda_matmul_with_an_epilogue(dtype, transposed, monkeypatch):
    monkeypatch.setenv("TEX_CUDA_RACES", str(int(transposed)))
    a, b = numbers(144, 48), numbers(48, 80)
    given = (a.T, b.T) if transposed else (a, b)
    A, B = (te.placeholder(x.shape, dtype) for x in given)
    C = topi.nn.relu(topi.nn.matmul(A, B, None, "float32", transposed, transposed))
    func, c = run(topi.cuda.schedule_matmul_tensorcore(C), [A, B, C], *given)
    np.testing.assert_array_equal(c, np.maximum(a @ b, 0))
    if transposed and compiler.available():
        ptx = func.imported_modules[0].get_source("ptx")
        assert "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" in ptx


def test_a_cuda_convolution():
    x, w = numbers(2, 16, 4, 6), numbers(32, 16, 3, 3)
    X, W = te.placeholder(x.shape, "float16"), te.placeholder(w.shape, "float16")
    Y = topi.conv2d_nchw(X, W, 1, 1, out_dtype="float32")
    _, y = run(topi.cuda.schedule_conv2d_nchw_tensorcore(Y), [X, W, Y], x, w)
    np.testing.assert_array_equal(y, topi.testing.conv2d_nchw_python(x, w, 1, 1))


def copied_through_a_fragment(columns=16, is_stored=True, lanes=False):
    A = te.placeholder((32, columns), name="A")
    B = te.compute((32, 16), lambda i, j: A[i, j], name="B")
    s = te.create_schedule(B.op)
    Tile = s.cache_read(A, "wmma.accumulator", [B])
    warp, row = s[B].split(B.op.axis[0], 16)
    s[B].bind(warp, te.thread_axis("threadIdx.x" if lanes else "threadIdx.y"))
    s[Tile].compute_at(s[B], warp)
    s[Tile].tensorize(Tile.op.axis[0], wmma.load(A.dtype, "row_major"))
    if is_stored:
        s[B].tensorize(row, wmma.store(A.dtype))
    return s, [A, B]


def test_a_cuda_product_of_fragments_from_two_buffers():
    a, b = numbers(32, 64, dtype="float16"), numbers(48, 64, dtype="float16")
    np.testing.assert_array_equal(run(*wmma.product(32, 48, 64), a, b)[1], a.astype("float32") @ b.T)


def test_each_cuda_warp_has_fragments_of_its_own():
    func, b = run(*copied_through_a_fragment(20), a := numbers(32, 20))
    np.testing.assert_array_equal(b, a[:, :16])
    whole = tex.nd.array(numbers(644), tex.cuda())
    view = tex.nd.NDArray(whole._view._replace(address=whole._view.address + 16, shape=(32, 20), strides=(80, 4)))
    with refused("argument-mismatch", "multiple of 32 bytes"):
        func(view, tex.nd.array(b, tex.cuda()))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"columns": 18}, "its stride is 18"),
        ({"columns": te.var("n") + 16}, "declare its size as 4 \\* n"),
        ({"is_stored": False}, "one by one"),
        ({"lanes": True}, "whole warps|together"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused(mistake, words):
    with refused("bad-fragment", words):
        tex.build(*copied_through_a_fragment(**mistake), "cuda")


def test_other_targets_and_sizes_are_refused():
    with refused("not-supported", "only CUDA"):
        tex.build(*copied_through_a_fragment(), "opencl")
    A, B = te.placeholder((32, 20), "float64"), te.placeholder((20, 32), "float64")
    with refused("bad-fragment", "floats of up to 32 bits"):
        topi.cuda.schedule_matmul_tensorcore(topi.matmul(A, B))
    A, B = (te.placeholder((32, 32), "bfloat16") for _ in "AB")
    C = topi.nn.matmul(A, B, out_dtype="float32")
    with refused("bad-fragment", "sm_80 or later"):
        tex.build(topi.cuda.schedule_matmul_tensorcore(C), [A, B, C], "cuda -arch=sm_75")


def test_lanes_that_part_by_way_of_a_local_array_are_refused():
    def body(ins, outs):
        ib, lane = tex.tir.ir_builder.create(), te.thread_axis("threadIdx.x")
        ib.scope_attr(lane, "thread_extent", 32)
        tile, own = ib.allocate("float32", 256, scope="wmma.accumulator"), ib.allocate("int32", 1, scope="local")
        own[0] = lane.var
        with ib.if_scope(own[0] < 16):
            where = tile.asobject().data, 16, 16, 16, 0
            ib.emit(tex.tir.tvm_fill_fragment(*where, 0))
            ib.emit(tex.tir.tvm_store_matrix_sync(*where, outs[0].access_ptr("w"), 16, "row_major"))
        return ib.get()

    B = te.extern((256,), [], body, dtype="float32")
    with refused("bad-fragment", "differs between them"):
        tex.build(te.create_schedule(B.op), [B], "cuda")

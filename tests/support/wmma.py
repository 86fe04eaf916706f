"""Tensor intrinsics for tiles of 16 × 16 × 16, as programs for TVM declare them, and a product that uses them."""

from tex import te, tir

SIDE = 16
SIZES = SIDE, SIDE, SIDE


def index(tile):
    """The number of a tile among those of its matrix, row by row."""
    row, column = tile.elem_offset // tile.strides[0], tile.elem_offset % tile.strides[0]
    return row // SIDE * (tile.strides[0] // SIDE) + column // SIDE


def intrinsic(result, statements):
    tensors = *result.op.input_tensors, result
    binds = {
        x: tir.decl_buffer(x.shape, x.dtype, x.name, strides=[te.var("stride"), 1], offset_factor=1) for x in tensors
    }
    return te.decl_tensor_intrin(result, lambda ins, outs: statements(*ins, *outs), binds=binds)


def copy(dtype):
    source = te.placeholder((SIDE, SIDE), dtype, "source")
    return te.compute(source.shape, lambda i, j: source[i, j], "copy")


def load(dtype, layout):
    def call(memory, tile):
        return tir.tvm_load_matrix_sync(
            tile.data, *SIZES, index(tile), memory.access_ptr("r"), memory.strides[0], layout
        )

    return intrinsic(copy(dtype), call)


def store(dtype):
    def call(tile, memory):
        pointer, stride = memory.access_ptr("w"), memory.strides[0]
        return tir.tvm_store_matrix_sync(tile.data, *SIZES, index(tile), pointer, stride, "row_major")

    return intrinsic(copy(dtype), call)


def multiply(dtype):
    a, b, k = te.placeholder((SIDE, SIDE), dtype), te.placeholder((SIDE, SIDE), dtype), te.reduce_axis((0, SIDE))
    c = te.compute((SIDE, SIDE), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), axis=k))

    def calls(a, b, c):
        update = tir.tvm_mma_sync(*(part for tile in (c, a, b, c) for part in (tile.data, index(tile))))
        return None, tir.tvm_fill_fragment(c.data, *SIZES, index(c), 0), update

    return intrinsic(c, calls)


def product(m, n, k, dtype="float16"):
    """C = A @ B.T, with a warp for each tile, and the operands in two buffers of shared memory."""
    A, B, r = te.placeholder((m, k), dtype, "A"), te.placeholder((n, k), dtype, "B"), te.reduce_axis((0, k), "r")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r].astype("float32") * B[j, r].astype("float32"), axis=r), "C")
    s = te.create_schedule(C.op)
    sums = s.cache_write(C, "wmma.accumulator")
    i_block, j_block, i, _ = s[C].tile(*C.op.axis, SIDE, SIDE)
    s[C].bind(i_block, te.thread_axis("blockIdx.y"))
    s[C].bind(j_block, te.thread_axis("blockIdx.x"))
    s[C].tensorize(i, store("float32"))
    s[sums].compute_at(s[C], j_block)
    step, term = s[sums].split(s[sums].op.reduce_axis[0], SIDE)
    s[sums].reorder(step, *s[sums].op.axis, term)
    s[sums].tensorize(s[sums].op.axis[0], multiply(dtype))
    for operand, scope, layout in ((A, "wmma.matrix_a", "row_major"), (B, "wmma.matrix_b", "col_major")):
        shared = s.cache_read(operand, "shared", [sums])
        tile = s.cache_read(shared, scope, [sums])
        for cache in (shared, tile):
            s[cache].compute_at(s[sums], step)
        s[tile].tensorize(tile.op.axis[0], load(dtype, layout))
        thread, lanes = s[shared].split(s[shared].fuse(*shared.op.axis), 8)
        s[shared].bind(thread, te.thread_axis("threadIdx.x"))
        s[shared].vectorize(lanes)
        s[shared].double_buffer()
    return s, [A, B, C]

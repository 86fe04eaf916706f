"""The stages that carry out a feed: the kernel that stores an operand beforehand, and the threads' fetch of a tile."""

from __future__ import annotations

from collections.abc import Sequence

from tex.arith.hints import guess
from tex.autoschedule.common.plan import Plan, PlannedStage, rearranged
from tex.autoschedule.gpu.blocks import THREADS
from tex.autoschedule.gpu.feeds import Feed, Way
from tex.autoschedule.gpu.matrices import Orders, Side
from tex.base.chips import WARP
from tex.te.tensor import Tensor, read_tensor
from tex.tir.axis import IterVar
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

_CHUNKS = ROW_BYTES // CHUNK_BYTES
_SQUARE = 64  # the side of a tile that a block transposes


def source_of(operand: Side, matrix: Tensor, feed: Feed) -> Tensor:
    """Find the tensor that a kernel before the product would store: the one that is packed, or the matrix."""
    return read_tensor(operand.copied) if feed.way is Way.PACKED and operand.copied is not None else matrix


def in_shared_memory(plan: Plan, matrix: Tensor, source: Tensor, feed: Feed, sums: Tensor, has_pieces: bool) -> Tensor:
    """Make the kernel that a feed needs before the product, and return the stage that fills shared memory."""
    if feed.way is Way.STORED:
        _store_matrix(plan, matrix, feed.transposes, has_pieces)
        return plan.cache_read(matrix, "shared", [sums])
    if feed.way is Way.PACKED:
        copy = plan[source if has_pieces else plan.cache_read(source, "global", [matrix])]
        pieces, others = copy.op.axis[:has_pieces], copy.op.axis[has_pieces:]
        last = others.pop(feed.dimension)
        copy.reorder(*pieces, *others, last)
        packed = rearranged(plan, copy.tensor, [*pieces, copy.fused(others), last], "global")
        _store_matrix(plan, packed, feed.transposes, has_pieces)
    plan[matrix].set_scope("shared")
    return matrix


def _store_matrix(plan: Plan, matrix: Tensor, transposes: bool, has_pieces: bool) -> None:
    """Schedule the kernel that stores a matrix with aligned rows. A thread makes all the pieces of its numbers."""
    lanes = CHUNK_BYTES // matrix.dtype.itemsize
    is_wide = guess(matrix.shape[-1], _SQUARE) > 2 * lanes  # or else neighbouring threads take rows anyway
    square = plan.cache_write(matrix, "shared") if transposes and is_wide else None
    stage = plan[matrix]
    *batch, i, j = stage.op.axis[has_pieces:]
    pieces = stage.op.axis[:has_pieces]
    stage.storage_align(i, lanes, 0)
    if square is None:
        j, vector = stage.split(j, lanes)
        stage.reorder(*batch, i, j, *pieces, vector)
        block, thread = stage.split(stage.fuse(*batch, i, j), THREADS)
    else:
        i_block, j_block, i, j = stage.tile(i, j, _SQUARE, _CHUNKS * lanes)
        j, vector = stage.split(j, lanes)
        stage.reorder(*batch, i_block, j_block, i, j, *pieces, vector)
        block, (_, thread) = stage.fuse(*batch, i_block, j_block), stage.split(stage.fuse(i, j), THREADS)
        plan[square].compute_at(matrix, block)
        fetch_chunks(plan[square], Feed(Way.COMPUTED, True, Orders().terms, transposes=True), THREADS, has_pieces)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")
    for piece in pieces:
        stage.unroll(piece)
    stage.vectorize(vector)


def fetch_chunks(
    stage: PlannedStage, feed: Feed, threads: int, has_pieces: bool = False, sides: Sequence[IterVar] = ()
) -> None:
    """Have the threads fill a swizzled tile, a chunk each. They follow its rows, or else the memory that they read."""
    (*_, row, column), lanes = sides or stage.op.axis, feed.chunk_bytes // stage.tensor.dtype.itemsize
    chunks = ROW_BYTES // feed.chunk_bytes
    panel, column = stage.split(column, chunks * lanes)
    chunk, vector = stage.split(column, lanes)
    if feed.way is Way.COMPUTED and feed.transposes:
        turn, row = stage.split(row, WARP)
        more, chunk = stage.split(chunk, min(threads // WARP, chunks))
        turns, together = [turn, panel, more], [chunk, row]
    else:
        turn, row = stage.split(row, threads // chunks)
        turns, together = [turn, panel], [row, chunk]
    pieces = stage.op.axis[:has_pieces]
    stage.reorder(*turns, *together, *pieces, vector)
    stage.bind(stage.fuse(*together), "threadIdx.x")
    for loop in (*turns, *pieces):
        stage.unroll(loop)
    stage.vectorize(vector)
    stage.swizzle()

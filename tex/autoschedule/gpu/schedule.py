"""Schedules for GPUs. Each stored stage is a kernel, and a reduction takes the stage after it along."""

from __future__ import annotations

import math
from collections.abc import Collection

from tex.arith.poly import Poly
from tex.autoschedule.common.epilogues import find_anchors
from tex.autoschedule.common.graph import Stored, TensorAccess, ceil_div, inline_cheap_stages
from tex.autoschedule.common.nests import Reaches, private_producers
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.contractions import schedule_contraction
from tex.autoschedule.gpu.products import THREADS
from tex.base.chips import Chip
from tex.te.contraction import as_contraction
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.buffer import row_major
from tex.tir.expr import IntImm, Select
from tex.tir.node import find

_WARP, _MOST_IN_A_ROW, _LONGEST_ROW = 32, 8, 1 << 13
_WIDE_FROM = 1 << 16  # elements, which in fewer threads still occupy a GPU
_SIDE, _PER_THREAD = 16, 4  # of a product's tile: threads along each side, and sums of each thread along it
_SHARED_BYTES = 12 << 10  # for each operand


def schedule_for_gpu(plan: Plan, chip: Chip) -> None:
    stages = inline_cheap_stages(plan)
    anchors = find_anchors(stages)
    done: set[Stored] = set()
    for out in reversed(stages):
        if out in done:
            continue
        plan.paragraph()
        if is_fallback(out.op):
            _thread_for_each_element(plan, out, out)
            continue
        if members := _kernel_for_the_rows(plan, out, stages):
            done.update(members)
            continue
        done.add(anchor := anchors.get(out, out))
        if (
            taken := schedule_contraction(plan, chip, anchor, out, [x for x in stages if x not in anchors])
        ) is not None:
            done.update(taken)
        elif (sides := _sides(anchor)) is not None:
            _small_product(plan, anchor, out, *sides)
        elif _takes_a_block(plan, anchor):
            _block_for_each_element(plan, anchor, out)
        elif anchor is out and (transposed := _transposed_read(out)) is not None:
            _transpose_in_shared_memory(plan, out, *transposed)
        else:
            _thread_for_each_element(plan, anchor, out)


def _takes_a_block(plan: Plan, anchor: Stored) -> bool:
    """Whether the threads of a block should share each element's terms."""
    if not (anchor.is_regular and anchor.may_reassociate and anchor.num_terms >= _WARP):
        return False
    pick = anchor.num_terms >= max(THREADS // 2, anchor.steps // anchor.num_terms // 16)
    return plan.choose(anchor.tensor, "block_for_each", pick, [True, False])


def _threads(plan: Plan, out: Stored, pick: int) -> int:
    return plan.choose(out.tensor, "threads", pick, [_WARP, 64, 128, THREADS])


def _thread_for_each_element(plan: Plan, anchor: Stored, out: Stored) -> None:
    """Give each thread one element; or 16 bytes of them, where those are neighbours in all that the stage reads."""
    stage, lanes = plan[out.tensor], 128 // out.bits
    elements = stage.fuse(*out.op.axis)
    can_be_wide = anchor is out and _reads_runs_of(out, lanes)
    if can_be_wide and plan.choose(out.tensor, "wide", out.steps >= _WIDE_FROM, [True, False]):
        elements, vector = stage.split(elements, lanes)
        stage.vectorize(vector)
    block, thread = stage.split(elements, _threads(plan, out, THREADS))
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")
    if anchor is not out:
        plan[anchor.tensor].compute_at(out.tensor, thread)


def _reads_runs_of(out: Stored, lanes: int) -> bool:
    """Whether each read is of one element for all the lanes, or of an aligned run."""
    has_borders = any(not choice.condition.reads for part in out.expressions for choice in find(part, Select))
    if out.op.reduce_axis or out.tensor.dtype.lanes > 1 or has_borders:
        return False
    own = Poly.of(row_major([axis.var for axis in out.op.axis], out.op.shape))
    if all((x.offset - own).value == 0 or x.offset.value is not None for x in out.accesses):
        return True
    last = out.op.axis[-1]

    def is_aligned(x: TensorAccess) -> bool:
        return x.dimension_of(last) == len(x.indices) - 1 and x.tensor.shape[-1] is last.dom.extent

    has_whole_runs = isinstance(last.dom.extent, IntImm) and last.dom.extent.value % lanes == 0
    return has_whole_runs and all(is_aligned(x) or not x.depends_on(last) for x in out.accesses)


def _transposed_read(out: Stored) -> tuple[TensorAccess, int, IterVar] | None:
    """Find a read whose rows are the stage's columns; its dimension across them, and the stage's axis along them."""
    if out.op.reduce_axis or len(out.op.axis) < 2 or out.extents[last := out.op.axis[-1]] < _WARP // 2:
        return None
    for read in (x for x in out.accesses if x.tensor in out.op.input_tensors):
        along = {read.dimension_of(axis): axis for axis in out.op.axis}
        is_plain = all(n in along or index.value is not None for n, index in enumerate(read.indices))
        if is_plain and sum(x.tensor == read.tensor for x in out.accesses) == 1:
            down = along.get(len(read.indices) - 1, last)
            if (across := read.dimension_of(last)) is not None and down is not last and out.extents[down] >= _WARP // 2:
                return read, across, down
    return None


def _transpose_in_shared_memory(plan: Plan, out: Stored, read: TensorAccess, across: int, down: IterVar) -> None:
    """Have each block read a square by rows and write it by columns. Padding puts a column in different banks."""
    stage, (*others, last) = plan[out.tensor], out.op.axis
    y_block, x_block, y, x = stage.tile(down, last, _WARP, _WARP)
    stage.reorder(*(others := [axis for axis in others if axis is not down]), y_block, x_block, y, x)
    stage.bind(block := stage.fuse(*others, y_block, x_block), "blockIdx.x")
    threads = _threads(plan, out, THREADS)
    stage.bind(stage.split(stage.fuse(y, x), threads)[1], "threadIdx.x")
    square = _shared_copy(plan, read.tensor, out.tensor, block, threads)
    plan[square].storage_align(plan[square].op.axis[across], _WARP, 1)


def _kernel_for_the_rows(plan: Plan, out: Stored, stages: list[Stored]) -> Collection[Stored]:
    """Make one kernel of a stage and the reductions over its rows, as in a softmax. Return the stages it takes."""
    members = _of_a_lone_row(out, stages) or private_producers(out, stages)
    reductions = [x for x in members if x.op.reduction is not None]
    if not reductions or out.op.reduction is not None or not out.op.axis:
        return ()
    places = [n for n in range(len(out.op.axis)) if all(n in x and x[n][1:] == (1, 0) for x in members.values())]
    rows, row = ([axis for n, axis in enumerate(out.op.axis) if (n in places) == side] for side in (True, False))
    count, length = (math.prod(out.extents[axis] for axis in axes) for axes in (rows, row))
    small = [x for x in members if math.prod(x.extents[axis] for axis in x.op.axis) == count]
    if not all(x in small and x.is_regular and x.may_reassociate and _sides(x) is None for x in reductions):
        return ()
    is_epilogue = length == 1 and len(reductions) == 1
    if is_epilogue or len(members) > _MOST_IN_A_ROW or any(x.calls_out for x in members):
        return ()
    length = length if length > 1 else max(x.steps // count for x in reductions)
    steps = (abs(x.stride(k)) for stage in reductions for k in stage.op.reduce_axis[-1:] for x in stage.accesses)
    pick = length >= _WARP and (1 in steps or count < _WARP)  # the threads of a warp should read neighbours
    takes_a_block = plan.choose(out.tensor, "block_for_each", pick, [True, False])
    stage = plan[out.tensor]
    stage.reorder(*rows, *row)
    place = stage.fuse(*rows)
    if takes_a_block:
        threads = _threads(plan, out, min(max(1 << (length // 4).bit_length() - 1, _WARP), THREADS))
        stage.bind(place, "blockIdx.x")
        if row:
            stage.bind(stage.split(stage.fuse(*row), threads)[1], "threadIdx.x")
    else:
        block, place = stage.split(place, _threads(plan, out, 2 * _WARP))
        stage.bind(block, "blockIdx.x")
        stage.bind(place, "threadIdx.x")
    for member in members:
        own = plan[member.tensor]
        if member not in small:  # computing it again is cheaper than keeping a row
            own.compute_inline()
            continue
        own.compute_at(out.tensor, place)
        if takes_a_block and member.op.reduce_axis:
            own.bind(own.split(own.fuse(*member.op.reduce_axis), threads)[1], "threadIdx.x")
    return members


def _of_a_lone_row(out: Stored, stages: list[Stored]) -> dict[Stored, Reaches]:
    """The producers that only `out` needs, if one block can do their work, and each reduction has one result."""
    members: dict[Stored, Reaches] = {}
    for x in reversed(stages[: stages.index(out)][-_MOST_IN_A_ROW:]):
        is_own = x.readers and not x.is_result and all(reader is out or reader in members for reader in x.readers)
        is_single = x.op.reduction is None or all(x.extents[axis] == 1 for axis in x.op.axis)
        if is_own and is_single and x.steps <= _LONGEST_ROW and _has_fixed_size(x):
            members[x] = {}
    is_short = out.steps <= _LONGEST_ROW and _has_fixed_size(out)
    return members if is_short and any(x.op.reduction is not None for x in members) else {}


def _has_fixed_size(stage: Stored) -> bool:
    return stage.is_whole and all(isinstance(axis.dom.extent, IntImm) for axis in stage.op.root_axes)


def _block_for_each_element(plan: Plan, anchor: Stored, out: Stored) -> None:
    block = plan[out.tensor].fuse(*out.op.axis)
    plan[out.tensor].bind(block, "blockIdx.x")
    if anchor is not out:
        plan[anchor.tensor].compute_at(out.tensor, block)
    terms = plan[anchor.tensor].fused(anchor.op.reduce_axis)
    _, thread = plan[anchor.tensor].split(terms, _threads(plan, out, THREADS // 2))
    plan[anchor.tensor].bind(thread, "threadIdx.x")


def _sides(anchor: Stored) -> tuple[int, int] | None:
    """Pick two dimensions of a product of two reads, such that each operand is shared along one of them."""
    if not anchor.is_regular or len(anchor.accesses) != 2 or (found := as_contraction(anchor.expanded)) is None:
        return None
    places = {axis: n for n, axis in enumerate(anchor.op.axis) if anchor.extents[axis] > 3}
    m, n = ([places[axis] for axis in side if axis in places] for side in (found.m, found.n))
    return (min(m[-1], n[-1]), max(m[-1], n[-1])) if m and n else None


def _small_product(plan: Plan, anchor: Stored, out: Stored, down: int, across: int) -> None:
    """Give each block a tile of the output. Its threads fetch a slice of each operand together, step by step."""
    tensor, sums = out.tensor, anchor.tensor if anchor is not out else plan.cache_write(anchor.tensor, "local")
    blocks, threads, own = list(out.op.axis), dict[IterVar, int](), list[IterVar]()
    sizes: dict[IterVar, int] = {}  # how much of each axis a block covers in one step
    for side, n in (("down", down), ("across", across)):
        extent = anchor.extents[anchor.op.axis[n]]
        count = plan.choose(anchor.tensor, f"threads_{side}", min(_SIDE, extent), (x for x in (2, 4, 8) if x < extent))
        most = ceil_div(extent, count)
        each = plan.choose(anchor.tensor, f"sums_{side}", min(_PER_THREAD, most), (x for x in (1, 2, 8) if x <= most))
        blocks[n], rest = plan[tensor].split(blocks[n], count * each)
        thread, element = plan[tensor].split(rest, each)
        threads[thread], sizes[anchor.op.axis[n]] = count, count * each
        own.append(element)
    plan[tensor].reorder(*blocks, *threads, *own)
    plan[tensor].bind(plan[tensor].fuse(*blocks), "blockIdx.x")
    thread = plan[tensor].fuse(*threads)
    plan[tensor].bind(thread, "threadIdx.x")
    plan[sums].compute_at(tensor, thread)

    first, *others = anchor.op.reduce_axis
    sizes |= {axis: anchor.extents[axis] for axis in others}
    slices = {x.tensor: _slice_bytes(anchor, x, sizes) for x in anchor.accesses if x.tensor in anchor.op.input_tensors}
    fitting = {operand: size for operand, size in slices.items() if size <= _SHARED_BYTES}
    depth = min([16, *(int(_SHARED_BYTES // size) for size in fitting.values())])
    depth = plan.choose(anchor.tensor, "terms", depth, (x for x in (1, 2, 4, 8) if x < depth))
    step, k = plan[sums].split(first, depth)
    plan[sums].reorder(step, k, *others, *plan[sums].op.axis)
    for n in (down, across):
        plan[sums].unroll(plan[sums].op.axis[n])
    for operand in fitting if len({x.tensor for x in anchor.accesses}) == 2 else ():
        shared = _shared_copy(plan, operand, sums, step, math.prod(threads.values()))
        if depth * sum(fitting.values()) <= _SHARED_BYTES:
            plan[shared].double_buffer()


def _slice_bytes(anchor: Stored, access: TensorAccess, sizes: dict[IterVar, int]) -> float:
    """The size of the box that a block reads for each value of the first reduce axis; infinite if it is not plain."""
    size = access.tensor.dtype.itemsize
    for index in access.indices:
        span = 1
        for axis in anchor.op.root_axes:
            factor, index = index.split(axis.var)
            is_unknown = axis in sizes and axis.dom.extent.variables and axis in set(anchor.op.reduce_axis)
            if factor.value is None or (factor.value and is_unknown):
                return math.inf
            is_strided = abs(factor.value) > 1 and axis is anchor.op.reduce_axis[0]
            span += abs(factor.value) * (sizes.get(axis, 2 if is_strided else 1) - 1)
        if index.mentions({axis.var for axis in anchor.op.root_axes}):
            return math.inf
        size *= span
    return size


def _shared_copy(plan: Plan, operand: Tensor, reader: Tensor, step: IterVar, threads: int) -> Tensor:
    shared = plan.cache_read(operand, "shared", [reader])
    plan[shared].compute_at(reader, step)
    _, thread = plan[shared].split(plan[shared].fuse(*plan[shared].op.axis), threads)
    plan[shared].bind(thread, "threadIdx.x")
    return shared

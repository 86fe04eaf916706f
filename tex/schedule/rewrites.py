"""The operations that `cache_read`, `cache_write`, `rfactor` and `reindex` add. Nothing here changes a schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tex.arith.facts import Facts
from tex.arith.simplify import simplify, simplify_index
from tex.errors import ScheduleError
from tex.schedule.loops import axis_values, is_ragged, largest_extents, limit_guards
from tex.schedule.relations import (
    AxisMap,
    ancestors,
    derive_extents,
    derive_positions,
    descendants,
    recover_positions,
    tail_guards,
)
from tex.schedule.stage import Stage
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import (
    LT,
    ONE,
    TRUE,
    ZERO,
    Add,
    And,
    Expr,
    FloorDiv,
    Max,
    Or,
    ProducerLoad,
    Reduce,
    Select,
    Sub,
    Var,
    cast,
    const,
    fold,
    map_reads,
)
from tex.tir.indices import with_values
from tex.tir.node import find, walk
from tex.tir.queries.conditions import compare_indices, conjoin, is_inside


def _fresh_axes(extents: Sequence[Expr]) -> list[IterVar]:
    return [new_axis(f"ax{n}", Range(ZERO, extent), AxisKind.SPATIAL) for n, extent in enumerate(extents)]


def copy_of(tensor: Tensor, name: str) -> ComputeOp:
    axes = _fresh_axes(tensor.shape)
    return ComputeOp(name, axes, [tensor(*axes)])


def redirected(op: ComputeOp, moves: Mapping[Tensor, Tensor]) -> ComputeOp:
    """Copy `op`, with a body that reads another tensor in the place of each of `moves`."""

    def moved(read: ProducerLoad) -> Expr:
        return ProducerLoad(moves.get(tensor := read_tensor(read), tensor), read.indices)

    return op.with_body([map_reads(part, moved) for part in op.body])


def _moved(axes: Sequence[IterVar], values: dict[Var, Expr]) -> tuple[IterVar, ...]:
    """Make the limits of reduce axes follow a change of variables.

    Axes that it does not touch stay the same objects.
    """
    return tuple(
        IterVar(Range(*(with_values(limit, values) for limit in axis.dom)), axis.var, axis.kind)
        if any(not limit.variables.isdisjoint(values) for limit in axis.dom)
        else axis
        for axis in axes
    )


def _inside(guards: list[Expr], axes: Sequence[IterVar]) -> Expr:
    """Join the guards that can fail somewhere in the box of `axes`."""
    return simplify(conjoin(guards), Facts().within_axes(axes))


def _check_unmixed(stage: Stage, primitive: str) -> None:
    for axis in stage.leaf_iter_vars:
        if axis.kind is AxisKind.MIXED:
            raise ScheduleError(
                f"cannot {primitive} {stage.name}, whose loop {axis.name} is part spatial and part reduction",
                fix=f"call {primitive} before that fuse",
                kind="mixed-axis",
            )


def write_cache(stage: Stage, op: ComputeOp, name: str) -> tuple[ComputeOp, ComputeOp]:
    """Build the operation in the layout of the stage's spatial loops, and the copy that puts it back in its own."""
    _check_unmixed(stage, "cache_write")
    relations = [x for x in stage.relations if x.results[0].kind is AxisKind.SPATIAL]
    extents = derive_extents(relations, {axis: axis.dom.extent for axis in op.axis}, Facts(), stage.bindings)
    leaves = [axis for axis in stage.leaf_iter_vars if axis.kind is AxisKind.SPATIAL]
    axes = [new_axis(f"{leaf.name}.c", Range(ZERO, extents[leaf]), AxisKind.SPATIAL) for leaf in leaves]
    positions = recover_positions(relations, {leaf: x.var for leaf, x in zip(leaves, axes, strict=True)}, extents)
    values = {axis.var: positions[axis] for axis in op.axis}
    inside = _inside(tail_guards(relations, positions, extents), axes)

    def guarded(x: Expr) -> Expr:
        return fold(Select(inside, x, const(0, x.dtype)))

    def plain(read: ProducerLoad) -> Expr:
        """Let `(outer * 8 + inner) // 8` be `outer` again."""
        indices = (simplify_index(x, Facts().within_axes(axes)) if find(x, FloorDiv) else x for x in read.indices)
        return read.replace(indices=tuple(indices))

    body = [with_values(part, values) for part in op.body]
    body = [map_reads(part, plain) for part in body] if relations else body
    if isinstance(whole := body[0], Reduce):
        limited = _moved(whole.axis, values)
        for axis in limited:  # limits that read a tensor must not do so past the tail
            if axis not in set(whole.axis):
                axis.dom = Range(*(guarded(limit) if limit.reads else limit for limit in axis.dom))
        changes = {
            "axis": limited,
            "condition": conjoin([inside, whole.condition]),
            "init": (*map(guarded, whole.init),),
        }
        body = [part.replace(**changes) for part in body]
    else:
        body = list(map(guarded, body))
    cache = ComputeOp(name, axes, body, op.tag, op.attrs)
    layout = derive_positions(relations, {axis: axis.var for axis in op.axis}, extents)
    indices = tuple(simplify_index(layout[leaf], Facts()) for leaf in leaves)
    pairs = zip(cache.outputs, stage.origin_op.outputs, strict=True)  # the sums of halves may be wider
    return cache, op.with_body([cast(ProducerLoad(part, indices), result.dtype) for part, result in pairs])


def factor_reduction(stage: Stage, op: ComputeOp, axis: IterVar, place: int) -> tuple[ComputeOp, ComputeOp]:
    """Build the partial results, with the reduce loop `axis` as their dimension `place`; and the reduction of those."""
    _check_unmixed(stage, "rfactor")
    assert op.reduction is not None
    touched = {axis}
    while (wider := descendants(stage.relations, ancestors(stage.relations, touched))) != touched:
        touched = wider
    relations = [x for x in stage.relations if x.results[0] in touched]
    domains = {root: root.dom for root in op.reduce_axis}
    roots = {root: root.dom for root in op.reduce_axis if root in touched}
    largest = largest_extents(op.axis, domains, Facts())
    ragged = [root for root, dom in roots.items() if is_ragged(dom, largest[root])]
    lengths = {root: root.dom.extent if root in set(ragged) else largest[root] for root in roots}
    extents: AxisMap = derive_extents(relations, lengths, Facts(), stage.bindings)
    if ragged and (len(roots) > 1 or extents[axis].reads or not ragged[0].dom.extent.reads):
        raise ScheduleError(
            f"cannot rfactor {stage.name} along {axis.name}",
            why=f"the extent of {ragged[0].name} is read from a tensor, so the partial results have no shape",
            fix=f"split {ragged[0].name} by a number, and factor the inner loop",
            kind="dynamic-extent",
        )

    def sized(leaf: IterVar) -> IterVar:
        is_same = leaf.dom.extent is extents[leaf]
        return leaf if is_same else IterVar(Range(ZERO, extents[leaf]), leaf.var, leaf.kind)

    leaves = [leaf for leaf in stage.leaf_iter_vars if leaf in touched]
    positions = recover_positions(relations, {leaf: leaf.var for leaf in leaves}, extents)
    values = axis_values(roots, positions)
    factored = IterVar(Range(ZERO, extents[axis]), axis.var, AxisKind.SPATIAL)
    remaining = _moved([root for root in op.reduce_axis if root not in touched], values)
    remaining += tuple(sized(leaf) for leaf in leaves if leaf is not axis)
    guards = tail_guards(relations, positions, extents) + limit_guards(roots, positions, values)
    condition = conjoin([_inside(guards, [factored, *remaining]), with_values(op.reduction.condition, values)])
    source = tuple(with_values(part, values) for part in op.reduction.source)
    if remaining:
        body = [part.replace(source=source, axis=remaining, condition=condition, init=()) for part in op.body]
    else:  # each is a single term, so the stage can be inlined
        identity = op.reduction.combiner.identity_element
        body = [fold(Select(condition, term, nothing)) for term, nothing in zip(source, identity, strict=True)]
    partial = ComputeOp(f"{stage.name}.rf", [*op.axis[:place], factored, *op.axis[place:]], body)

    axes, across = _fresh_axes(op.shape), new_axis(f"{axis.name}.v", factored.dom, AxisKind.REDUCE)
    renamed: dict[Var, Expr] = {old.var: new.var for old, new in zip(op.axis, axes, strict=True)}
    source = tuple(part(*axes[:place], across, *axes[place:]) for part in partial.outputs)
    init = tuple(with_values(part, renamed) for part in op.reduction.init)
    body = [part.replace(source=source, axis=(across,), condition=TRUE, init=init) for part in op.body]
    total = op.with_body(body, axes)
    total.name = f"{stage.name}.repl"
    return partial, total


def safe_if_empty(x: Expr, op: ComputeOp) -> Expr:
    """Guard the reads in a part of the rule of `op`, for a stage of its own.

    If `op` has no iteration, they were never checked. A read that is inside whatever the sizes needs no guard, so that
    what is made of weights alone does not come to depend on a batch.
    """
    runs = conjoin(compare_indices(LT, ZERO, axis.dom.extent) for axis in op.root_axes)
    fixed = Facts().within_axes(axis for axis in op.root_axes if not any(x.variables for x in axis.dom))

    def guarded(read: ProducerLoad) -> Expr:
        inside = is_inside(read.indices, read_tensor(read).shape)
        return read if simplify(inside, fixed) is TRUE else Select(Or(inside, runs), read, const(0, read.dtype))

    return x if simplify(runs, Facts()) is TRUE else map_reads(x, guarded)


def only_read(op: ComputeOp, tensor: Tensor) -> ProducerLoad | None:
    """Find the one read of `tensor` by `op`, if that is made, or is safe, at every point of the box of its axes."""
    reads = {x: None for part in op.expressions for x in reads_in(part) if x.producer is tensor}
    own, whole = {axis.var for axis in op.root_axes}, op.reduction
    is_box = not any(limit.reads or own & limit.variables for axis in op.reduce_axis for limit in axis.dom)
    if len(reads) != 1 or not is_box:
        return None
    terms = op.body if whole is None else whole.source if whole.condition is TRUE else ()
    plain = (x for term in terms for x in walk(term, lambda x: isinstance(x, Select | And | Or)))
    (read,) = reads
    if any(x is read for x in plain):
        return read
    is_safe = simplify(is_inside(read.indices, tensor.shape), Facts().within_axes(op.root_axes)) is TRUE
    return read if is_safe and not any(index.reads for index in read.indices) else None


def gather_read(op: ComputeOp, read: ProducerLoad, name: str) -> tuple[ComputeOp, ComputeOp]:
    """Build a stage that holds what `read` gives, and `op` reading that.

    It has a dimension for each axis that moves the read, reduce axes first.
    """
    moving = [x for x in (*op.reduce_axis, *op.axis) if x.var in read.variables and x.dom.extent is not ONE]
    # A range such as (2, n) may be empty, but a shape may not be negative.
    extents = (x.dom.extent if not find(x.dom.extent, Sub) else Max(x.dom.extent, ZERO) for x in moving)
    axes = [new_axis(x.name, Range(ZERO, extent), AxisKind.SPATIAL) for x, extent in zip(moving, extents, strict=True)]
    values = {axis.var: axis.dom.min for axis in op.root_axes}
    values |= {old.var: fold(Add(new.var, old.dom.min)) for old, new in zip(moving, axes, strict=True)}
    copy = ComputeOp(name, axes, [with_values(safe_if_empty(read, op), values)])
    copied = copy.output(0)(*(axis.var - axis.dom.min for axis in moving))
    return copy, op.with_body([map_reads(part, lambda x: copied if x is read else x) for part in op.body])

"""The stages that `as_matrices` adds. Nothing here changes a schedule.

    Y[n, f, y] = sum(X[n, c, y + r] * W[f, c, r])        with the loops f, fuse(n, y) and fuse(r, c), becomes

    left[i, k] = W[i, k % C, k // C]                     sums[i, j] = sum(left[i, k] * right[k, j])
    right[k, j] = X[j // H, k % C, j % H + k // C]       Y[n, f, y] = sums[f, n * H + y]

An operand gets a stage of its own, where no guard of the sum protects it. So it takes along the guards that speak of it
alone, and must be safe to compute without the others.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tex.arith.facts import Facts
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8
from tex.errors import ScheduleError
from tex.schedule.analysis.reads import unproved_tensors, with_guarded_reads
from tex.schedule.loops import axis_values, largest_extents
from tex.schedule.lower.inline import Inliner
from tex.schedule.lower.written_sums import with_fused_terms
from tex.schedule.relations import derive_extents, derive_positions, recover_positions, tail_guards
from tex.schedule.stage import Stage
from tex.schedule.wide_sums import with_wide_sums
from tex.te.autodiff.stages import stage_over
from tex.te.contraction import Contraction
from tex.te.factors import bare_sum
from tex.te.fallbacks import is_quick
from tex.te.tensor import ComputeOp, Operation, read_tensor
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import LT, ZERO, Cast, Const, Expr, ProducerLoad, Read, Reduce, Select, Var, cast, const, fold
from tex.tir.indices import with_values
from tex.tir.node import Node, rewrite, rewrite_originals, walk
from tex.tir.queries.conditions import compare_indices, conjoin, conjuncts, evaluated_children

_HOLDS = {FLOAT32: (FLOAT16, BFLOAT16), INT32: (INT8, UINT8)}  # the narrow types whose values a wide one has


def is_regular(op: ComputeOp) -> bool:
    """Tell whether this is a reduction of single numbers, with the same terms for every element."""
    own = {axis.var for axis in op.root_axes}
    has_fixed_limits = not any(x.reads or x.variables & own for axis in op.reduce_axis for x in axis.dom)
    return op.reduction is not None and len(op.body) == 1 and op.body[0].dtype.lanes == 1 and has_fixed_limits


def seeing_through(op: ComputeOp, stages: Collection[Stage]) -> ComputeOp:
    """Give a reduction its wide sums, and the rules of these stages in place of their reads.

    A read that is tested as the program runs stays, since its test needs the shape of its tensor.
    """
    op, by_op = with_wide_sums(op), {stage.origin_op: stage for stage in stages}
    rules, tested = [op], set[Operation]()
    for rule in rules:
        if inner := [by_op[x.op].op for x in rule.input_tensors if x.op in by_op]:
            tested |= {x.op for x in unproved_tensors(rule)}
            rules += (x for x in inner if isinstance(x, ComputeOp) and x not in rules)
    seen = [stage for origin, stage in by_op.items() if origin not in tested and stage.op in rules]
    expanded = Inliner(seen, lambda _, x: with_fused_terms(x), also=seen)(op, op.body[0])
    return op.with_body([without_round_trips(expanded)])


def without_round_trips(root: Expr) -> Expr:
    """Drop each widening that is narrowed again, as the gradients of halves have."""

    def rule(x: Node) -> Node:
        is_back = isinstance(x, Cast) and (value := narrowed(x.value)) is not x.value and value.dtype is x.dtype
        return value if is_back else x

    return rewrite(root, rule)


def narrowed(x: Expr) -> Expr:
    """Take the widening off a value that a narrower type holds."""
    match x:
        case Cast(dtype, value) if value.dtype in _HOLDS.get(dtype, ()):
            return value
        case Cast(dtype, value) if value.dtype is dtype and (inner := narrowed(value)) is not value:
            return inner
        case Select(condition, yes, Const() as no) if (inner := narrowed(yes)) is not yes:
            return Select(condition, inner, fill) if cast(fill := cast(no, inner.dtype), x.dtype) is no else x
    return x


def find_operand(term: Expr, own: Collection[Var], others: Collection[Var], terms: Collection[Var]) -> Expr | None:
    """Find the largest part of a term that reads something for each of its `own` rows and each term, and no column."""

    def is_candidate(x: Node) -> bool:
        return x.variables.isdisjoint(others)

    steps = walk(term, lambda x: not x.reads or isinstance(x, Read) or is_candidate(x))
    parts = (x for step in steps for x in step.children if isinstance(x, Expr) and x.reads and is_candidate(x))
    moving = [x for x in parts if not x.variables.isdisjoint(own) and not x.variables.isdisjoint(terms)]
    return max(moving, key=lambda x: sum(isinstance(y, Read) for y in walk(x)), default=None)


def operand_stage(
    op: ComputeOp, operand: Expr, axes: Sequence[IterVar], name: str, declared: ComputeOp
) -> ComputeOp | None:
    """Give an operand of `op` a stage over these axes, with its own guards.

    If it needs others too, it has zeros outside its tensors. There is no stage where those could hide a bad index of
    the `declared` rule. Where `op` has no iteration, its reads were never checked, so the operand makes none.
    """
    assert op.reduction is not None
    others = [axis for axis in op.root_axes if axis.var not in {x.var for x in axes}]
    guards, is_sure = _guards_of(op.reduction, operand)
    own = [x for x in guards if x.variables.isdisjoint(axis.var for axis in others)]
    is_sure &= len(own) == len(guards)
    runs = simplify(conjoin(compare_indices(LT, ZERO, axis.dom.extent) for axis in others), Facts())
    value, needed = narrowed(operand), conjoin([runs, *(x for x in own if is_sure or not x.reads)])
    stage = ComputeOp(name, axes, [fold(Select(needed, value, const(0, value.dtype)))])
    if is_sure or not (unproved := unproved_tensors(stage)):
        return stage
    guarded = simplify(with_guarded_reads(stage.body[0]), Facts().within_axes(axes))
    return stage.with_body([guarded]) if unproved.isdisjoint(unproved_tensors(declared)) else None


def _guards_of(whole: Reduce, operand: Expr) -> tuple[list[Expr], bool]:
    """List the conditions that hold wherever a reduction evaluates an operand, and tell whether it does so there."""
    (term,) = whole.source
    ways: dict[Node, tuple[list[Expr], bool]] = {term: (conjuncts(whole.condition), True)}
    for node in reversed(list(walk(term, lambda x: not x.reads))):
        assert isinstance(node, Expr)
        for child, condition in (entry for entry in evaluated_children(node) if entry[0].reads):
            guards, is_sure = ways[node][0] + conjuncts(condition), ways[node][1]
            if child in ways:
                earlier, was_sure = ways[child]
                common = [x for x in guards if x in set(earlier)]
                is_sure = (is_sure and len(common) == len(guards)) or (was_sure and len(common) == len(earlier))
                guards = common
            ways[child] = guards, is_sure
    return ways[operand]


def zeroes_terms(op: ComputeOp, guard: Expr, rows: Sequence[IterVar], columns: Sequence[IterVar]) -> bool:
    """Tell whether a sum of products needs no guard once its operands have it. One zero may still meet an infinity."""
    zeros = sum(guard.variables.isdisjoint(x.var for x in side) for side in (rows, columns))
    return not guard.reads and zeros >= (1 if is_quick(op) else 2)


def matrix_stages(
    stage: Stage, op: ComputeOp, loops: Sequence[IterVar], transposed: Sequence[bool]
) -> tuple[list[Operation], ComputeOp]:
    """Build the matrices of a stage whose `loops` are the rows, the columns and the terms; and the stage's new rule."""
    assert op.reduction is not None
    roots = {axis: axis.dom.extent for axis in op.axis}
    roots |= largest_extents(op.axis, {axis: axis.dom for axis in op.reduce_axis}, Facts())
    extents = derive_extents(stage.relations, roots, Facts(), stage.leaf_iter_vars)
    leaves = [*(x for x in stage.leaf_iter_vars if x not in set(loops)), *loops]
    names = [*(x.name for x in leaves[:-3]), "i", "j", "k"]
    axes = [new_axis(name, Range(ZERO, extents[x]), x.kind) for name, x in zip(names, leaves, strict=True)]
    *batch, i, j, k = axes
    positions = recover_positions(stage.relations, {x: y.var for x, y in zip(leaves, axes, strict=True)}, extents)
    values, facts = axis_values({x: x.dom for x in op.root_axes}, positions), Facts().within_axes(axes)

    def moved(x: Expr) -> Expr:
        return simplify(with_values(x, values), facts)

    inside = simplify(conjoin(tail_guards(stage.relations, positions, extents)), facts)
    is_read = conjoin(x for x in conjuncts(inside) if k.var not in x.variables)
    whole = op.reduction.replace(
        source=(moved(op.reduction.source[0]),),
        axis=(k,),
        condition=conjoin([inside, moved(op.reduction.condition)]),
        init=tuple(fold(Select(is_read, moved(x), const(0, x.dtype))) for x in op.reduction.init),
    )
    whole = (bare := bare_sum(whole)).whole
    (term,), plain = whole.source, op.with_body([whole], [*batch, i, j])

    def operand(name: str, own: IterVar, other: IterVar, order: list[IterVar]) -> tuple[Expr, ProducerLoad]:
        if (part := find_operand(term, [own.var], [other.var], [k.var])) is None:
            why = f"no part of its term reads something for each {loops[own is j].name} and each {loops[2].name} alone"
            raise _refusal(stage, why, "fuse the axes that only the left operand has, and those of the right one")
        used = part.variables | whole.condition.variables
        if (made := operand_stage(plain, part, [*(x for x in batch if x.var in used), *order], name, op)) is None:
            why = f"`{part}` may read outside its tensor, but for a guard that depends on the other operand's axes"
            raise _refusal(stage, why, "guard that read by its own indices")
        return part, on_own_axes(made)

    a, left = operand(f"{stage.name}.left", i, j, [k, i] if transposed[0] else [i, k])
    b, right = operand(f"{stage.name}.right", j, i, [j, k] if transposed[1] else [k, j])
    reads: dict[Node, Expr] = {a: cast(left, a.dtype), b: cast(right, b.dtype)}
    term = rewrite_originals(term, lambda old, new: reads.get(old, new) if old.reads else new)
    guards = conjuncts(whole.condition)
    if Contraction(plain, a, b).is_sum_of_products:  # terms with two zeros add nothing, and nobody reads past a tail
        are_zeros = (x for x in guards if zeroes_terms(op, x, [i], [j]))
        needless = {*are_zeros, *conjuncts(is_read)}
        guards = [x for x in guards if x not in needless]
    total = whole.replace(source=(term,), condition=conjoin(guards))
    sums = on_own_axes(ComputeOp(f"{stage.name}.sums", plain.axis, [total]))
    rounded = cast(bare.finished(sums), stage.origin_op.output(0).dtype)
    result = on_own_axes(ComputeOp(f"{stage.name}.matrix", plain.axis, [rounded]))
    places = derive_positions(stage.relations, {axis: axis.var for axis in op.axis}, extents)
    indices = tuple(simplify_index(places[leaf], Facts().within_axes(op.axis)) for leaf in leaves[:-1])
    stages = [read_tensor(x).op for x in (left, right, sums, result)]
    for made in stages:
        made.span = op.span
    return stages, op.with_body([result.replace(indices=indices)])


def on_own_axes(op: ComputeOp) -> ProducerLoad:
    """Declare `op` anew, with spatial axes that no other stage has. Return its element at the axes that it had."""
    extents = {axis.var: axis.dom.extent for axis in op.axis}
    return ProducerLoad(stage_over(extents, op.body, op.name, op.attrs)[0], tuple(extents))


def check_has_matrices(stage: Stage, op: ComputeOp, loops: Sequence[IterVar]) -> None:
    if not is_regular(op):
        raise _refusal(
            stage,
            "it is not a reduction of single numbers, within the same limits for each of them",
            "schedule it without as_matrices",
        )
    kinds = [x.kind for x in (*(x for x in stage.leaf_iter_vars if x not in set(loops)), *loops)]
    if kinds != [AxisKind.SPATIAL] * (len(kinds) - 1) + [AxisKind.REDUCE]:
        why = "the rows and the columns must be spatial loops, and the terms its only reduce loop"
        raise _refusal(stage, why, "reorder and fuse its reduce loops into one")


def _refusal(stage: Stage, why: str, fix: str) -> ScheduleError:
    return ScheduleError(f"{stage.name} is no product of matrices", why=why, fix=fix, kind="bad-schedule")

"""Convert a kernel to `te.compute` stages, which fuse with their neighbours and have gradients.

for i in range(n):                      total[i] = sum(a[i, k] for k)
    for k in range(m):           =>
        total[i] += a[i, k]
for i in range(n - 1):                  c[i] = total[i - 1] if i >= 1 else 0
    c[i + 1] = total[i]

Each update gives its tensor a new version. Its loops that the subscripts use must write no element twice, and the
others must accumulate. It errs towards keeping the loops.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tex.arith.facts import Facts
from tex.arith.simplify import simplify
from tex.errors import TexError, warn
from tex.schedule.analysis.accesses import find_accesses
from tex.schedule.analysis.races import find_races
from tex.schedule.hybrid.accumulations import as_reduction
from tex.schedule.hybrid.limits import check_access
from tex.schedule.hybrid.updates import BoxedLoop, Irregular, Run, Update, find_runs, may_be_distributed
from tex.te.autodiff.inverse import preimage
from tex.te.autodiff.stages import stage_over
from tex.te.hybrid.op import HybridOp
from tex.te.tensor import Tensor
from tex.tir import expr as e
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, BufferLoad, Expr, Var
from tex.tir.indices import with_values
from tex.tir.node import N, Node, are_same, rewrite
from tex.tir.queries.conditions import conjoin, is_inside

_MOST_UPDATES = 64

Versions = Mapping[Buffer, Tensor | e.Const]  # a buffer that is absent holds zeros


def as_computes(op: HybridOp) -> list[Tensor] | None:
    """Make tensors with the values of a kernel's outputs. One that lowering would refuse stays, and so is refused."""
    facts = Facts(e.GE(extent, ZERO) for x in (*op.inputs, *op.outputs) for extent in x.shape)
    try:
        runs = find_runs(op.body, op.output_buffers, facts)
        if sum(map(len, runs)) > _MOST_UPDATES or not _is_in_bounds(op, facts) or not may_be_distributed(runs, facts):
            return None
        outputs = _Stages(op, runs, facts).outputs
    except Irregular:
        return None
    races, hints = list(find_races(op.body, facts)), {axis.var for axis in op.hints}
    if not all(race.loop.loop_var in hints for race in races):
        return None
    for race in races:
        warn(f"{race.loop.loop_var.name} of {op.name} keeps its order: {race.why}")
    return outputs


def _is_in_bounds(op: HybridOp, facts: Facts) -> bool:
    """Tell whether all writes are proved in bounds. A stage checks its reads, but would just drop a stray write."""
    for access in find_accesses(op.kernel):
        if any(access.value is not None or isinstance(x, TexError) for x in check_access(op.name, access, facts, True)):
            return False
    return True


def _read(versions: Versions, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    version = versions.get(buffer, e.const(0, buffer.dtype))
    return version(*indices) if isinstance(version, Tensor) else version


class _Stages:
    def __init__(self, op: HybridOp, runs: Sequence[Run], facts: Facts) -> None:
        self._op, self._facts, self._kinds = op, facts, {axis.var: axis.kind for axis in op.axis}
        self._now: dict[Buffer, Tensor | e.Const] = dict(zip(op.input_buffers, op.inputs, strict=True))
        for run in runs:
            self._before = dict(self._now)
            for update in run:
                self._now[update.target.buffer] = self._version(update)
        self.outputs: list[Tensor] = []
        for buffer in op.output_buffers:
            version = self._now.get(buffer)
            if not isinstance(version, Tensor) or version in {*op.inputs, *self.outputs}:
                element = self._element(buffer, ())
                version = self._stage(buffer, element, _read(self._now, buffer, [*element]))
            self.outputs.append(version)

    def _version(self, update: Update) -> Tensor | e.Const:
        buffer, indices = update.target.buffer, update.target.indices
        placing = {x.var: x for index in indices for x in update.loops if x.var in index.variables}
        element = self._element(buffer, indices)
        found = preimage({var: x.box for var, x in placing.items()}, indices, element)
        if found is None or found.free or any(extent.reads for extent in buffer.shape):
            raise Irregular
        old = _read(self._now, buffer, [*element])
        guards = [is_inside([x.var - x.dom.min], [x.dom.extent]) for x in placing.values() if _is_ragged(x)]
        guards += map(self._on_tensors, update.guards)
        if reducing := [x for x in update.loops if x.var not in placing]:
            value = self._reduction(update, [*placing.values()], reducing, conjoin(guards))
            guards = []
        else:
            value = self._on_tensors(update.value, {update.target: old})
        where, value = (with_values(x, found.values) for x in (conjoin(guards), value))
        rule = simplify(
            e.fold(e.Select(conjoin([*found.conditions, where]), value, old)), self._facts.within_extents(element)
        )
        if isinstance(rule, e.Const):
            return rule
        if reducing and isinstance(rule, e.ProducerLoad) and _is_all_of(rule, element):
            return rule.producer  # type: ignore[return-value]
        return self._stage(buffer, element, rule)

    def _reduction(
        self, update: Update, placing: Sequence[BoxedLoop], reducing: Sequence[BoxedLoop], where: Expr
    ) -> Expr:
        """Make the total for each iteration of the `placing` loops.

        It costs what the loops did, however few they place.
        """
        buffer, indices = update.target.buffer, update.target.indices
        extents = {x.var: x.box.extent for x in placing}
        shifted: dict[Var, Expr] = {x.var: x.var + x.box.min for x in placing if x.box.min is not ZERO}

        def moved(x: Expr) -> Expr:
            return with_values(self._on_tensors(x, {update.target: update.target}), shifted)

        old = _read(self._now, buffer, indices)
        init = e.fold(e.Select(is_inside(indices, buffer.shape), old, e.const(0, buffer.dtype)))
        init = simplify(with_values(init, shifted), self._facts.within_extents(extents))
        axes = [IterVar(Range(*map(moved, x.dom)), x.var, self._kinds.get(x.var, AxisKind.ORDERED)) for x in reducing]
        whole = as_reduction(
            moved(update.value), with_values(update.target, shifted), axes, with_values(where, shifted), init
        )
        return self._stage(buffer, extents, whole)(*(x.var - x.box.min for x in placing))

    def _on_tensors(self, x: N, own: Mapping[BufferLoad, Expr] | None = None) -> N:
        """Make `x` read the tensors as the run starts, apart from the update's `own` element."""
        kept: dict[Node, Node] = {**(own or {})}  # type: ignore[dict-item]

        def rule(node: Node) -> Node:
            if not isinstance(node, BufferLoad):
                return node
            return kept[node] if node in kept else _read(self._before, node.buffer, node.indices)

        return rewrite(x, rule, lambda node: not node.reads)

    def _element(self, buffer: Buffer, indices: Sequence[Expr]) -> dict[Var, Expr]:
        """Make a variable and an extent for each dimension. It is named after its loop, where that is plain."""
        names = {place: x.name for place, x in enumerate(indices) if isinstance(x, Var)}
        return {Var(names.get(place, f"i{place}"), x.dtype): x for place, x in enumerate(buffer.shape)}

    def _stage(self, buffer: Buffer, extents: Mapping[Var, Expr], rule: Expr) -> Tensor:
        is_the_result = self._op.output_buffers == [buffer]
        return stage_over(extents, [rule], self._op.name if is_the_result else f"{self._op.name}.{buffer.name}")[0]


def _is_ragged(loop: BoxedLoop) -> bool:
    return any(a is not b for a, b in zip(loop.dom, loop.box, strict=True))


def _is_all_of(read: e.ProducerLoad, element: Mapping[Var, Expr]) -> bool:
    assert isinstance(read.producer, Tensor)
    return are_same([*read.indices, *read.producer.shape], [*element, *element.values()])

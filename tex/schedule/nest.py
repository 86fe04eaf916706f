"""Build the loop nest of a schedule.

Every guard stands directly around the store that it protects. So a consumer's guard never covers a producer, and
every thread reaches every barrier. Later passes move guards outwards where they can.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import maximum
from tex.dtype import INT32
from tex.schedule.bounds import Bounds, is_inside
from tex.schedule.loops import Point, with_values
from tex.schedule.placement import Placed
from tex.schedule.predicates import store_predicate
from tex.te.tensor import Tensor, read_tensor
from tex.tir.axis import BLOCK_TAGS, THREAD_TAGS, AxisKind, IterVar
from tex.tir.buffer import Buffer
from tex.tir.conditions import compare_indices, conjoin, conjuncts
from tex.tir.expr import (
    LT,
    ONE,
    ZERO,
    BufferLoad,
    Expr,
    Index,
    ProducerLoad,
    Reduce,
    Select,
    Sub,
    ThreadVar,
    Var,
)
from tex.tir.node import Node, rewrite
from tex.tir.stmt import ForKind, LetStmt, Stmt, ThreadReduce, allocate, buffers_read, guard, loop, seq, store_all

_OUTERMOST_FIRST = (*reversed(BLOCK_TAGS), *reversed(THREAD_TAGS), "vthread")


def build_nest(bounds: Mapping[Placed, Bounds], arguments: Mapping[Tensor, Buffer], facts: Facts) -> Stmt:
    storage = _Storage(bounds, arguments)
    roots = [stage for stage in reversed(list(bounds)) if stage.parent is None]
    return allocate(storage.temporaries(roots), seq(_root(stage, bounds, storage, facts) for stage in roots))


class _Storage:
    """The buffer of each tensor. An argument has all of its own; a temporary holds just its stage's region."""

    def __init__(self, bounds: Mapping[Placed, Bounds], arguments: Mapping[Tensor, Buffer]) -> None:
        self.arguments = arguments
        self.buffers = dict(arguments)
        self.offsets: dict[Tensor, list[Expr]] = {}
        for stage, known in bounds.items():
            region = known.loops.region.values()
            for tensor in (tensor for tensor in stage.tensors if tensor not in arguments):
                shape = tuple(dom.extent for dom in region)
                self.buffers[tensor] = Buffer(tensor.name, tensor.dtype, shape, stage.scope, span=tensor.op.span)
                self.offsets[tensor] = [dom.min for dom in region]

    def temporaries(self, stages: Sequence[Placed]) -> list[Buffer]:
        return [self.buffers[x] for stage in stages for x in stage.tensors if x not in self.arguments]

    def element(self, tensor: Tensor, indices: Sequence[Expr]) -> BufferLoad:
        if tensor in self.offsets:
            indices = [Sub(index, self.lower(x)) for index, x in zip(indices, self.offsets[tensor], strict=True)]
        return BufferLoad(self.buffers[tensor], tuple(indices))

    def lower(self, x: Expr) -> Expr:
        """Read buffers instead of tensors."""

        def rule(node: Node) -> Node:
            return self.element(read_tensor(node), node.indices) if isinstance(node, ProducerLoad) else node

        return rewrite(x, rule, lambda node: not node.reads)


def _root(root: Placed, bounds: Mapping[Placed, Bounds], storage: _Storage, facts: Facts) -> Stmt:
    """A root stage with all that is attached in it, inside one loop for each thread index that any of them binds."""
    facts = facts.assuming(bounds[root].precondition)
    extents: dict[ThreadVar, list[Poly]] = {}
    family = [root]
    for stage in family:
        family += stage.children
        for leaf, var in bounds[stage].loops.threads.items():
            extents.setdefault(var, []).append(Poly.of(bounds[stage].loops.extents[leaf]))
            if stage is not root or leaf.kind is not AxisKind.SPATIAL:
                extents[var].append(Poly.number(1))  # the root has work even if this loop is empty
    body = _StageNest(root, bounds, storage).build()
    for var in sorted(extents, key=lambda var: _OUTERMOST_FIRST.index(var.tag))[::-1]:
        extent = reduce(lambda a, b: maximum(a, b, facts), extents[var])
        body = loop(var, extent.expr(), body, ForKind.THREAD_BINDING)
    return guard(bounds[root].precondition, body)


class _StageNest:
    def __init__(self, stage: Placed, bounds: Mapping[Placed, Bounds], storage: _Storage) -> None:
        self.stage, self.all_bounds, self.storage = stage, bounds, storage
        self.bounds, self.loops = bounds[stage], bounds[stage].loops
        self.point = self.loops.at(self.loops.variables)
        # The threads that share the reduction.
        self.team = [
            var for leaf, var in self.loops.threads.items() if leaf.kind is AxisKind.REDUCE and var.level == "threadIdx"
        ]

    def build(self) -> Stmt:
        if (reduction := self.stage.op.reduction) is not None:
            body = self._reduction(reduction)
        else:
            values = [self._value(part, self.point) for part in self.stage.op.body]
            body = guard(self._stores_at(self.point), store_all(self._outputs(self.point), values))
        return self._enclose(body, 0, self.loops.first_reduction)

    def _enclose(self, body: Stmt, begin: int, end: int) -> Stmt:
        """Put loops `begin` to `end` around `body`, each starting with the stages attached to it."""
        for place in reversed(range(begin, end)):
            attached = [child for child in self.stage.children if child.depth == place + 1]
            producers = [_StageNest(child, self.all_bounds, self.storage).build() for child in attached]
            leaf = self.loops.leaves[place]
            body = allocate(self.storage.temporaries(attached), seq([*producers, body]))
            body = self._loops({leaf: self.loops.variables[leaf]}, body)
            for axis, var in self.loops.set_before(place).items():
                body = LetStmt(var, self._dynamic_extent(axis, place), body)
        return body

    def _dynamic_extent(self, axis: IterVar, place: int) -> Expr:
        """It is 0 where the tensor that holds it must not be read."""
        point = self.loops.before(place)
        extent = Index(INT32, self._value(self.loops.reductions[axis].extent, point))
        guards = conjuncts(self._runs_at(point, {}))
        # Threads that read the same extent must all loop that often, as they may have to fetch together inside.
        is_private = any(buffer.scope == "local" for buffer in buffers_read(extent))
        others = {axis.var for axis in self.loops.extents} | (set() if is_private else {*self.bounds.kernel.values()})
        guards = [x for x in guards if x.variables.isdisjoint(others - extent.variables)]
        return Select(conjoin([*guards, LT(ZERO, extent)]), extent, ZERO)

    def _loops(self, axes: Mapping[IterVar, Var], body: Stmt) -> Stmt:
        for axis, var in reversed(list(axes.items())):
            if axis not in self.loops.threads:
                body = loop(var, self.loops.extents[axis], body, self.stage.stage.marks.get(axis, ForKind.SERIAL))
        return body

    def _value(self, x: Expr, point: Point) -> Expr:
        return self.storage.lower(with_values(x, point.values))

    def _outputs(self, point: Point) -> list[BufferLoad]:
        indices = [self.storage.lower(point.values[axis.var]) for axis in self.stage.op.axis]
        return [self.storage.element(tensor, indices) for tensor in self.stage.tensors]

    # Guards

    def _runs_at(self, point: Point, threads: Mapping[ThreadVar, Expr | None]) -> Expr:
        """That this thread takes part, and the iteration is one of the tensor's. `threads` overrides `live`."""
        indices = [var for var in self.bounds.kernel.values() if var.level != "vthread" or self._sees(self.stage, var)]
        live = {**dict.fromkeys(indices, ONE), **self.bounds.live, **threads}
        guards = [compare_indices(LT, var, extent) for var, extent in live.items() if extent is not None]
        guards += point.guards
        if self.stage.parent is not None:
            guards.append(is_inside([point.values.get(x.var, x.var) for x in self.stage.op.axis], self.stage.op.shape))
        return self.storage.lower(conjoin(guards))

    def _sees(self, stage: Placed, vthread: ThreadVar) -> bool:
        """Whether `stage` reads a virtual thread's own data. If not, it runs just once without needing a guard."""
        producers = [x for x in self.all_bounds if stage in x.readers and x.parent is not None and x.scope == "local"]
        return any(vthread in self.all_bounds[x].live or self._sees(x, vthread) for x in producers)

    def _stores_at(self, point: Point) -> Expr:
        """`_runs_at`, with the user's predicate. Unless that picks one, the first of a team stores its result."""
        predicate = store_predicate(self.stage, self.bounds, point)
        everyone = self.stage.scope == "local"
        team = {var: None if everyone or var in predicate.variables else ONE for var in self.team}
        return conjoin([self._runs_at(point, team), predicate])

    # Reductions

    def _reduction(self, reduction: Reduce) -> Stmt:
        """All that stands inside the loops before the first reduce loop."""
        loops, combiner, first = self.loops, reduction.combiner, self.loops.first_reduction
        inner = self._spatial_axes_inside()
        element = loops.at({leaf: loops.variables[leaf] for leaf in loops.leaves[:first]} | inner)
        init = [self._value(part, element) for part in reduction.init]
        # Where iterations or threads may come upon one element at once, each sums privately and stores just the total.
        is_private = self.team or (self.stage.parent is not None and self.stage.tensors[0] in self.storage.arguments)
        if is_private:
            serial = [axis for axis in inner if axis not in loops.threads]
            shape = tuple(loops.extents[axis] for axis in serial)
            partial = [Buffer(f"{x.name}.partial", x.dtype, shape, "local", span=x.op.span) for x in self.stage.tensors]
            sums, running = (
                [BufferLoad(buffer, tuple(point.positions[axis] for axis in serial)) for buffer in partial]
                for point in (element, self.point)
            )
            start = store_all(sums, combiner.identity_element)
            runs = self._runs_at(self.point, {})
        else:
            running = self._outputs(self.point)
            start = guard(
                self._stores_at(element), store_all(self._outputs(element), init or combiner.identity_element)
            )
            runs = self._stores_at(self.point)

        terms = [self._value(part, self.point) for part in reduction.source]
        runs = conjoin([runs, self._value(reduction.condition, self.point)])
        update = self._enclose(
            guard(runs, store_all(running, combiner.combine(running, terms))), first, len(loops.leaves)
        )
        if not is_private:
            return seq([self._loops(inner, start), update])

        across = [ThreadReduce(combiner, tuple(sums), tuple(self.team))] if self.team else []
        total = combiner.combine(init, sums) if init else sums
        finish = seq([*across, guard(self._stores_at(element), store_all(self._outputs(element), total))])
        return allocate(partial, seq([self._loops(inner, start), update, self._loops(inner, finish)]))

    def _spatial_axes_inside(self) -> dict[IterVar, Var]:
        """The spatial loops within the first reduce loop, counting those that were fused with a reduce axis."""
        loops = self.loops
        fused = [
            x for relation in loops.relations if relation.results[0].kind is AxisKind.MIXED for x in relation.sources
        ]
        axes = {axis: Var(axis.name, INT32) for axis in fused} | {
            leaf: loops.variables[leaf] for leaf in loops.leaves[loops.first_reduction :]
        }
        return {axis: var for axis, var in axes.items() if axis.kind is AxisKind.SPATIAL}

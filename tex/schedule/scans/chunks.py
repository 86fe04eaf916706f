"""A scan whose update is affine in its state, `h = a * h + b`, cut into chunks of steps that run side by side.

1. Each chunk finds its own `slope`, the product of its `a`, and its `total`, where it would end if it started at 0.
2. A short scan over the chunks finds where each starts: `slope * start + total` of the one before.
3. Each chunk takes its steps from there, by the update as it was written.

A slope may overflow or vanish where the recurrence itself does not, and a large one cancels badly. So each chunk also
notes its largest `growth`, and step 2 has a fallback that takes the steps of an unusual chunk one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize, simplify, simplify_index
from tex.dtype import FLOAT32, FLOAT64
from tex.schedule.analysis.reads import with_guarded_reads
from tex.schedule.hybrid.accumulations import InOrder
from tex.schedule.relations import ceil_div
from tex.schedule.rewrites import copy_of
from tex.te.declare import compute, placeholder, reduce_axis
from tex.te.fallbacks import FALLBACK
from tex.te.recurrence import ScanOp, scan
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.expr import Expr, ProducerLoad, Select, Var, const, map_reads
from tex.tir.indices import as_list, with_values
from tex.tir.node import Node, substitute, walk

_MOST_GROWTH = 64.0
_LEAST_SLOPE = {FLOAT32: 2.0**-100, FLOAT64: 2.0**-900}  # a smaller one is 0, as subnormals are slow
_NEGLIGIBLE = 2.0**-64  # beside a result


class Affine(NamedTuple):
    """An update, with the variable `state` in the place of the element that it replaces."""

    axes: Sequence[Var]
    state: Var
    value: Expr
    slope: Expr

    def at(self, x: Expr, indices: Sequence[Expr], state: Expr | None = None) -> Expr:
        x = with_values(x, dict(zip(self.axes, indices, strict=True)))
        return x if state is None else substitute(x, {self.state: state})


def as_affine(op: ScanOp, update: ComputeOp) -> Affine | str:
    """Find the slope of a scan's update, in which the rest of its cell is expanded; or say why it has none."""
    (state, *others), dtype = op.state_placeholder, op.outputs[0].dtype
    if others or Poly.of(op.scan_axis.dom.min).value != 1:
        return "it must have one state, and one first row"
    if dtype not in _LEAST_SLOPE and not (dtype.is_integer and dtype.lanes == 1 and dtype.bits >= 8):
        return f"its state is {dtype}, and each of its steps rounds too much to leave any out"
    if any(isinstance(x, e.Reduce) for x in walk(update.body[0])) or update.body[0].calls_out:
        return "its cell has a reduction or an external call"
    previous, own = Var("state", dtype), [-1] + [0] * (state.ndim - 1)

    def replaced(read: ProducerLoad) -> Expr:
        if read_tensor(read) is not state:
            return read
        moves = (normalize(x - axis.var, Facts()).value for x, axis in zip(read.indices, update.axis, strict=True))
        return previous if [*moves] == own else read

    value = map_reads(update.body[0], replaced)
    if stray := [x for x in reads_in(value) if x.producer is state]:
        return f"it reads {stray[0]}, and not just the element before its own"
    if (slope := _slope(value, previous)) is None:
        return f"its update is not of the form a * {state.name} + b"
    return Affine([x.var for x in update.axis], previous, value, simplify(slope, Facts()))


def _slope(root: Expr, state: Var) -> Expr | None:
    zero, one = const(0, state.dtype), const(1, state.dtype)
    slopes: dict[Node, Expr] = {state: one}
    for x in (x for x in walk(root) if isinstance(x, Expr) and state in x.variables and x is not state):
        match x:
            case e.Add(a, b) | e.Sub(a, b) if a in slopes and b in slopes:
                slopes[x] = e.fold(type(x)(slopes[a], slopes[b]))
            case e.Add(a, b) | e.Sub(a, b):
                slopes[x] = slopes[a] if a in slopes else slopes[b] if isinstance(x, e.Add) else zero - slopes[b]
            case e.Mul(a, b) if (a in slopes) != (b in slopes):
                moving, factor = (a, b) if a in slopes else (b, a)
                slopes[x] = factor if slopes[moving] is one else slopes[moving] * factor
            case e.Div(a, b) if b not in slopes and x.dtype.is_float:
                slopes[x] = slopes[a] / b
            case Select(condition, a, b) if condition not in slopes:
                slopes[x] = Select(condition, slopes.get(a, zero), slopes.get(b, zero))
            case e.Cast(dtype, a) if dtype is a.dtype:
                slopes[x] = slopes[a]
            case _:
                return None
    return slopes.get(root, zero)


class Chunks:
    """The three scans that take the place of one, and the `copy` that gives its rows from the last."""

    def __init__(self, op: ScanOp, affine: Affine, size: int, name: str) -> None:
        self.affine, self.size, self.name, self.dtype = affine, size, name, affine.state.dtype
        length, *self.columns = op.outputs[0].shape
        self.count = simplify_index(ceil_div(length, const(size)), Facts())
        self.is_sum = affine.slope is const(1, self.dtype)
        self.is_guarded = self.dtype.is_float and not self.is_sum
        ends = self._ends()
        starts = self._starts(op.init[0], ends)

        def step(state: Sequence[Expr], j: Var, c: Var, *i: Expr) -> list[Expr]:
            exists = simplify(c * size + j < length, Facts().within_extents({j: const(size), c: self.count}))
            return [e.fold(Select(exists, affine.at(affine.value, [c * size + j, *i], state[0]), state[0]))]

        (rows,) = self._scan("chunks", size, [self.count, *self.columns], lambda *i: [starts(*i)], step)
        self.scans = [ends[0].op.input_tensors[0], starts, rows]
        t, *i = axes = copy_of(op.output(0), name).axis
        self.copy = ComputeOp(name, axes, [rows(t.var % size, t.var // size, *i)])

    def _scan(
        self,
        role: str,
        length: Expr | int,
        columns: Sequence[Expr],
        first: Callable[..., Sequence[Expr]],
        step: Callable[..., list[Expr]],
    ) -> list[Tensor]:
        """Declare a scan. `step` takes the elements before its own, and then its indices."""
        name = f"{self.name}.{role}"
        init = as_list(compute([1, *columns], lambda _, *i: first(*i), f"{name}.init"))
        states = [placeholder([length, *columns], self.dtype, f"{name}.state") for _ in init]
        update = compute([length, *columns], lambda t, *i: step([x(t - 1, *i) for x in states], t, *i), f"{name}.next")
        return as_list(scan(init, as_list(update), states, name=name))

    def _ends(self) -> list[Tensor]:
        """Declare the total of each chunk but the last; and its slope and its growth, where those are needed."""
        affine, zero, one = self.affine, const(0, self.dtype), const(1, self.dtype)
        parts, shape = 1 if self.is_sum else 3 if self.is_guarded else 2, [self.count - 1, *self.columns]

        def step(state: Sequence[Expr], j: Expr, c: Expr, *i: Expr) -> list[Expr]:
            indices = [c * self.size + j, *i]
            total, a = affine.at(affine.value, indices, state[0]), affine.at(affine.slope, indices)
            if not self.is_guarded:
                return [total, *(x * a for x in state[1:])]
            slope = Select(abs(state[1] * a) < _LEAST_SLOPE[self.dtype], zero, state[1] * a)
            # Once it is too large it stays so, since what has cancelled or overflowed by then is lost.
            growth = Select(state[2] > _MOST_GROWTH, state[2], e.Max(state[2] * abs(a), one))
            return [total, slope, growth]

        running = self._scan("totals", self.size + 1, shape, lambda *_: [zero, one, one][:parts], step)
        return as_list(compute(shape, lambda *i: [x(self.size, *i) for x in running], f"{self.name}.ends"))

    def _starts(self, init: Tensor, ends: Sequence[Tensor]) -> Tensor:
        name, shape = f"{self.name}.starts", [self.count, *self.columns]
        state = placeholder(shape, self.dtype, f"{name}.state")

        def quick(c: Expr, *i: Expr) -> Expr:
            return state(c - 1, *i) * (1 if self.is_sum else ends[1](c - 1, *i)) + ends[0](c - 1, *i)

        def is_unusual(c: Expr, *i: Expr) -> Expr:
            """Tell whether a chunk grows, gives nothing finite, or has lost a start that may still count."""
            lost = abs(state(c - 1, *i)) * (_LEAST_SLOPE[self.dtype] * _MOST_GROWTH / _NEGLIGIBLE)
            is_kept = e.Or(e.NE(ends[1](c - 1, *i), const(0, self.dtype)), lost <= abs(quick(c, *i)))
            return e.Not(e.And(e.And(ends[2](c - 1, *i) <= _MOST_GROWTH, abs(quick(c, *i)) < float("inf")), is_kept))

        def plain(c: Expr, *i: Expr) -> list[Expr]:
            j = reduce_axis((0, self.size), "j")
            reducer, terms = _as_reducer(self.affine)
            terms = [with_guarded_reads(self.affine.at(x, [(c - 1) * self.size + j + 1, *i])) for x in terms]
            first = (state(c - 1, *i), *reducer.identity_element[1:])
            return [e.Reduce(reducer, tuple(terms), (j,), is_unusual(c, *i), first, n) for n in range(len(terms))]

        if self.is_guarded:
            slow = as_list(compute(shape, plain, f"{name}.plain", attrs=FALLBACK))[0]
            update = compute(shape, lambda *i: Select(is_unusual(*i), slow(*i), quick(*i)), f"{name}.next")
        else:
            update = compute(shape, quick, f"{name}.next")
        return scan(compute([1, *self.columns], init, f"{name}.init"), update, state, name=name)


def _as_reducer(affine: Affine) -> tuple[InOrder, list[Expr]]:
    """Write an update as a reducer. The first of its totals is the state, and its terms are all else in the update."""
    moving = [x for x in walk(affine.value) if isinstance(x, Expr) and affine.state in x.variables]
    fixed = (y for x in moving for y in x.children if isinstance(y, Expr) and affine.state not in y.variables)
    terms = [const(0, affine.state.dtype), *dict.fromkeys(fixed if moving else [affine.value])]
    old, new = ([Var(name, x.dtype) for x in terms] for name in "xy")
    holes: dict[int, Expr] = {id(x): var for x, var in zip(terms[1:], new[1:], strict=True)}
    holes[id(affine.state)] = old[0]
    for x in moving:
        holes.setdefault(id(x), x.map(lambda child: holes.get(id(child), child)))
    result = holes[id(affine.value)], *old[1:]
    return InOrder("step", tuple(old), tuple(new), result, tuple(const(0, x.dtype) for x in terms)), terms

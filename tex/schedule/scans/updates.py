"""An update that needs nothing of its state but the element that it replaces, as a function of that element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize, simplify
from tex.dtype import DType
from tex.schedule.analysis.reads import with_guarded_reads
from tex.schedule.hybrid.accumulations import InOrder
from tex.te.declare import compute, placeholder, reduce_axis
from tex.te.recurrence import ScanOp, scan
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.expr import Expr, ProducerLoad, Select, Var, const, map_reads
from tex.tir.indices import as_list, with_values
from tex.tir.node import Node, substitute, walk


class Update(NamedTuple):
    """An update, with the variable `state` in the place of the element that it replaces."""

    axes: Sequence[Var]
    state: Var
    value: Expr

    def at(self, x: Expr, indices: Sequence[Expr]) -> Expr:
        return with_values(x, dict(zip(self.axes, indices, strict=True)))

    def applied(self, state: Expr, indices: Sequence[Expr]) -> Expr:
        return substitute(self.at(self.value, indices), {self.state: state})

    def repeated(self, state: Expr, indices: Sequence[Expr], count: int, where: Callable[[Expr], Expr]) -> list[Expr]:
        """Make the reduction that takes `count` steps from the row at `indices`, those to the rows `where` allows.

        The first of its totals is the state, and its terms are all else in the update.
        """
        moving = [x for x in walk(self.value) if isinstance(x, Expr) and self.state in x.variables]
        fixed = (y for x in moving for y in x.children if isinstance(y, Expr) and self.state not in y.variables)
        terms = [const(0, self.state.dtype), *dict.fromkeys(fixed if moving else [self.value])]
        old, new = (tuple(Var(name, x.dtype) for x in terms) for name in "xy")
        holes: dict[int, Node] = {
            id(x): var for x, var in zip([self.state, *terms[1:]], [old[0], *new[1:]], strict=True)
        }
        for x in moving:
            holes.setdefault(id(x), x.map(lambda child: holes.get(id(child), child)))
        nothing, result = tuple(const(0, x.dtype) for x in terms), holes[id(self.value)]
        assert isinstance(result, Expr)
        reducer, j = InOrder("step", old, new, (result, *old[1:]), nothing), reduce_axis((0, count), "j")
        row = indices[0] + j + 1
        source = tuple(with_guarded_reads(self.at(x, [row, *indices[1:]])) for x in terms)
        return [e.Reduce(reducer, source, (j,), where(row), (state, *nothing[1:]), n) for n in range(len(terms))]

    @property
    def slope(self) -> Expr | None:
        """The `a` of an update that is `a * state + b`."""
        zero, one = const(0, self.state.dtype), const(1, self.state.dtype)
        slopes: dict[Node, Expr] = {self.state: one}
        for x in (x for x in walk(self.value) if isinstance(x, Expr) and self.state in x.variables):
            match x:
                case Var():
                    pass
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
        return simplify(slopes.get(self.value, zero), Facts())


def as_update(op: ScanOp, rule: ComputeOp) -> Update | str:
    """Describe the update of a scan, in whose `rule` the rest of the cell is expanded; or say why that cannot be."""
    state, *others = op.state_placeholder
    if others or Poly.of(op.scan_axis.dom.min).value != 1 or state.dtype.lanes > 1:
        return "it must have one state of single numbers, and one first row"
    if any(isinstance(x, e.Reduce) for x in walk(rule.body[0])) or rule.body[0].calls_out:
        return "its cell has a reduction or an external call"
    previous, own = Var("state", state.dtype), [-1] + [0] * (state.ndim - 1)

    def replaced(read: ProducerLoad) -> Expr:
        if read_tensor(read) is not state:
            return read
        moves = (normalize(x - axis.var, Facts()).value for x, axis in zip(read.indices, rule.axis, strict=True))
        return previous if [*moves] == own else read

    value = map_reads(rule.body[0], replaced)
    if stray := [x for x in reads_in(value) if x.producer is state]:
        return f"it reads {stray[0]}, and not just the element before its own"
    return Update([x.var for x in rule.axis], previous, value)


def declare_scan(
    name: str,
    shape: Sequence[Expr | int],
    dtype: DType,
    first: Callable[..., Sequence[Expr]],
    step: Callable[..., Sequence[Expr]],
) -> list[Tensor]:
    """Declare a scan. `first` takes a column; and `step` the elements before its own, and then its indices."""
    init = as_list(compute([1, *shape[1:]], lambda _, *i: first(*i), f"{name}.init"))
    states = [placeholder(shape, dtype, f"{name}.state") for _ in init]
    update = compute(shape, lambda t, *i: step([x(t - 1, *i) for x in states], t, *i), f"{name}.next")
    return as_list(scan(init, as_list(update)[: len(init)], states, name=name))

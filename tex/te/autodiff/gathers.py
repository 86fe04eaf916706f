"""What one read adds to its tensor's gradient: for each element, the sum over the iterations that read it.

A sum with no conditions in it can be tiled like any product. So conditions that only keep reads inside their tensors
become padding of zeros, and an index that is split by a stride becomes two axes:

dX[h] = sum(dY[h // 2 - t] * W[2 * t + h % 2] if both are inside)
    =>    G[p, q] = sum(padded_dY[q + t] * W[2 - 2 * t + p], where p has the tap t);    dX[h] = G[h % 2, h // 2]

Padding would turn an infinity that it is multiplied by into NaN. So the sum with its conditions is kept as a fallback:
for each element that came out as NaN, or for all of them if a factor is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tex.arith.division import floor_div
from tex.arith.extremes import highest, lowest
from tex.arith.facts import Facts
from tex.arith.hints import guess_size
from tex.arith.poly import Poly
from tex.arith.simplify import maximum, normalize, simplify
from tex.dtype import FLOAT16, FLOAT64, INT32
from tex.te.autodiff.derivatives import Flow, only_where
from tex.te.autodiff.inverse import Preimage
from tex.te.autodiff.stages import stage_over
from tex.te.contraction import as_contraction
from tex.te.fallbacks import FALLBACK, QUICK, magnitude_of, power_of_two
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir.api import reduction
from tex.tir.api.intrinsics import isnan
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.expr import EQ, FALSE, TRUE, ZERO, Cast, Const, Div, Expr, FloorMod, IntImm, Mul, ProducerLoad, Select, Var
from tex.tir.indices import with_values
from tex.tir.node import Node, find, rewrite, substitute, walk
from tex.tir.queries.conditions import conjoin, conjuncts, disjoin, is_inside

_LARGEST_OCTAVE = {FLOAT16: 15, FLOAT64: 1023}
_MANY_TERMS = 64


def gathered(flow: Flow, found: Preimage, element: Mapping[Var, Expr], name: str) -> Expr:
    """Sum a read's gradient over the iterations that read one element.

    The result is in terms of the variables of `element`, and `flow` in terms of the reader's axes.
    """
    if not found.free:
        guard, value = _at(flow, found.values, conjoin(found.conditions), Facts().within_extents(element))
        return only_where(guard, value)
    facts = Facts().within_extents({**element, **found.free})
    parts = [x for part in found.conditions for x in conjuncts(simplify(part, facts))]
    strides = [x for x in parts if isinstance(x, EQ) and x.variables.isdisjoint(found.free)]  # as in a 1 × 1 filter's
    found = found._replace(conditions=[x for x in parts if x not in strides])
    used = {var for x in (*found.values.values(), *found.conditions) for var in x.variables}
    fixed = {x.a for x in strides} - used  # by a constant index
    element = {var: extent for var, extent in element.items() if var not in fixed}
    phases = _Phases(element, [*found.values.values()], strides)
    values = {axis: substitute(x, phases.places) for axis, x in found.values.items()}
    conditions = substitute(conjoin(found.conditions), phases.places)
    facts = Facts().within_extents(phases.extents | found.free)
    reduce_axes = [new_axis(var.name, Range(ZERO, extent), AxisKind.REDUCE) for var, extent in found.free.items()]
    steps = _rising(
        _at(flow, values, TRUE, facts).value, found.free, [axis.var for axis in reduce_axes], phases.extents
    )
    values, conditions = {axis: substitute(x, steps) for axis, x in values.items()}, substitute(conditions, steps)

    facts = Facts().within_extents(phases.extents | {axis.var: axis.dom.extent for axis in reduce_axes})
    guard, value = _at(flow, values, conditions, facts)
    is_wanted = simplify(is_inside([phases.places.get(x, x) for x in element], list(element.values())), facts)
    condition = conjoin([is_wanted, guard])

    def total(term: Expr, suffix: str = "", where: Expr = TRUE, attrs: dict[str, bool] | None = None) -> Tensor:
        whole = reduction.sum(term, axis=reduce_axes, where=where)
        return stage_over(phases.extents, [whole], name + suffix, attrs)[0]

    def at_element(x: Expr) -> Expr:
        return with_values(x, dict(zip(phases.extents, phases.indices, strict=True)))

    taps = phases.own_taps(guard)
    if (padded := _with_padding(guard, value, is_wanted, facts.assuming(taps))) is None:
        return only_where(conjoin(strides), total(only_where(condition, value))(*phases.indices))
    quick = total(rewrite(value, lambda node: padded.get(node, node)), where=taps, attrs=QUICK)
    result = quick(*phases.extents)
    if (is_unusual := _needs_plain_sum(quick, result, value, padded, taps)) is not FALSE:
        plain = total(only_where(condition, value), ".plain", is_unusual, FALLBACK)
        result = Select(is_unusual, plain(*phases.extents), result)
    return only_where(conjoin(strides), at_element(result))


def _at(flow: Flow, values: Mapping[Var, Expr], conditions: Expr, facts: Facts) -> Flow:
    guard = conjoin([conditions, with_values(flow.guard, values)])
    guard = conjoin(dict.fromkeys(x for part in conjuncts(guard) for x in conjuncts(simplify(part, facts))))
    return Flow(guard, simplify(with_values(flow.value, values), facts))


class _Phases:
    """The axes of the sums. A dimension whose remainder is used has two: the remainder, and then the quotient.

    Where the remainder is `known` to be 0, it has just the quotient.
    """

    def __init__(self, element: Mapping[Var, Expr], uses: list[Expr], known: Sequence[Expr]) -> None:
        self.places: dict[Var, Expr] = {}  # each such variable of `element`, in terms of its two
        first: list[tuple[Var, Expr, Expr]] = []  # an axis, its extent, and its index for the element
        last: list[tuple[Var, Expr, Expr]] = []
        facts = Facts().within_extents(element)
        remainders = [x for use in uses for x in find(normalize(use, facts).expr(), FloorMod)]
        fixed = [x for condition in known for x in find(condition, FloorMod) if condition is EQ(x, ZERO)]
        remainders = fixed + remainders
        for var, extent in element.items():
            own = [
                x for x in remainders if isinstance(x.b, IntImm) and (Poly.of(x.a) - Poly.atom(var)).value is not None
            ]
            if not own:
                last.append((var, extent, var))
                continue
            stride = int(own[0].b)
            phase, quotient = Var(f"{var.name}.phase", INT32), Var(var.name, INT32)
            has_phases = own[0] not in fixed
            shift = 0 if has_phases else Poly.of(own[0].a).constant % stride
            self.places[var] = quotient * stride + (phase if has_phases else 0) - shift
            quotients = floor_div(Poly.of(extent) + (shift + stride - 1), Poly.number(stride), facts).expr()
            if has_phases:
                first.append((phase, own[0].b, var % stride))
            last.append((quotient, quotients, (var + shift) // stride))
        self.extents = {var: extent for var, extent, _ in first + last}
        self.indices = [index for _, _, index in first + last]
        self._remainders = {var for var, _, _ in first}

    def own_taps(self, guard: Expr) -> Expr:
        """Keep the parts of a guard that say which terms a remainder has. Each of them leaves out a whole product."""
        parts = ((x, x.variables & self.extents.keys()) for x in conjuncts(guard) if not x.reads)
        return conjoin(x for x, own in parts if own and own <= self._remainders)


def _rising(
    value: Expr, free: Mapping[Var, Expr], reduce_axes: list[Var], spatial: Mapping[Var, Expr]
) -> dict[Var, Expr]:
    """Map each free variable to its axis, reversed if it slides backwards: a convolution's gradient is then one too."""
    sliding = [Poly.of(x) for read in reads_in(value) for x in read.indices if not x.variables.isdisjoint(spatial)]
    is_falling = {var: any((p.split(var)[0].value or 0) < 0 for p in sliding) for var in free}
    return {var: free[var] - 1 - axis if is_falling[var] else axis for var, axis in zip(free, reduce_axes, strict=True)}


def _with_padding(guard: Expr, value: Expr, is_wanted: Expr, facts: Facts) -> dict[Node, Expr] | None:
    """Find a padded read for each factor of `value`, such that the guard is needless.

    There is none unless `value` is a product, and the guard holds wherever all its reads are inside their tensors.
    """
    if guard is TRUE and is_wanted is TRUE:
        return {}
    if (factors := _factors(value)) is None or any(x.reads for read in factors for x in read.indices):
        return None
    inside = conjoin(is_inside(read.indices, read_tensor(read).shape) for read in factors)
    if simplify(guard, facts.assuming(conjoin([is_wanted, simplify(inside, facts)]))) is not TRUE:
        return None
    return {read: _padded(read, facts) for read in factors}


def _needs_plain_sum(quick: Tensor, element: Expr, product: Expr, factors: Mapping[Node, Expr], taps: Expr) -> Expr:
    """Build the test of whether padding may have been multiplied by something that is not finite.

    That leaves a NaN, which a product of matrices has the time to look for. Other sums test their factors first.
    """
    padded_reads = {read for read, padded in factors.items() if padded is not read or taps is not TRUE}
    others = {x.producer: None for x in factors if isinstance(x, ProducerLoad) and padded_reads - {x}}
    if not (floats := [x for x in others if isinstance(x, Tensor) and x.dtype.is_float]):
        return FALSE
    assert isinstance(quick.op, ComputeOp)
    terms = guess_size((axis.dom.extent for axis in quick.op.reduce_axis), _MANY_TERMS)
    if (found := as_contraction(quick.op)) and found.m and found.n and terms >= _MANY_TERMS:
        return isnan(element)
    unusual = disjoin(
        x > power_of_two(_headroom(product, len(factors) - 1), x) for x in map(_largest_magnitude, floats)
    )
    return stage_over({}, [unusual], f"{quick.name}.unusual")[0]()


def _headroom(product: Expr, count: int) -> int:
    """Count the octaves above 1 that each of so many factors may reach, before a step of the product could overflow."""
    steps = [x for x in walk(product, lambda x: isinstance(x, ProducerLoad)) if isinstance(x, Expr)]
    largest = min(_LARGEST_OCTAVE.get(x.dtype, 127) for x in [product, *steps])
    scales = sum(abs(math.log2(abs(x.value))) for x in steps if isinstance(x, Const) and x.value)
    return math.floor((largest - scales) / count)


def _largest_magnitude(tensor: Tensor) -> Expr:
    """Find the largest magnitude in a tensor, in two steps, so that the threads of a GPU can share the first."""
    axes = [new_axis(f"i{n}", Range(ZERO, extent), AxisKind.REDUCE) for n, extent in enumerate(tensor.shape)]
    magnitude, name = magnitude_of(tensor(*axes)), f"{tensor.name}.largest"
    rows, rest = axes[: len(axes) // 2], axes[len(axes) // 2 :]
    for kept, reduced in ((rows, rest), ([], rows)):
        if reduced:
            whole = reduction.max(magnitude, axis=reduced)
            magnitude = stage_over({x.var: x.dom.extent for x in kept}, [whole], name)[0](*kept)
    return magnitude


def _factors(value: Expr) -> list[ProducerLoad] | None:
    """List the reads of a value that is 0 wherever one of them is and the others are finite; or give None."""
    factors, stack = [], [value]
    while stack:
        match node := stack.pop():
            case ProducerLoad():
                factors.append(node)
            case Mul(a, b):
                stack += [a, b]
            case Div(a, Const(_, divisor)) if abs(divisor) > 0:
                stack.append(a)
            case Cast(_, a):
                stack.append(a)
            case _ if not isinstance(node, Const) or not math.isfinite(node.value):
                return None
    return factors


def _padded(read: ProducerLoad, facts: Facts) -> Expr:
    tensor, running, zero = read_tensor(read), facts.loops.keys(), Poly.number(0)
    if simplify(is_inside(read.indices, tensor.shape), facts) is TRUE:
        return read
    extents, places, shifted = dict[Var, Expr](), list[Expr](), list[Expr]()
    for n, (index, size) in enumerate(zip(map(Poly.of, read.indices), map(Poly.of, tensor.shape), strict=True)):
        before = maximum(-lowest(index, running, facts), zero, facts)
        extents[var := Var(f"i{n}", INT32)] = (before + maximum(highest(index, running, facts) + 1, size, facts)).expr()
        places.append((Poly.atom(var) - before).expr())
        shifted.append((index + before).expr())
    body = only_where(simplify(is_inside(places, tensor.shape), Facts().within_extents(extents)), tensor(*places))
    return stage_over(extents, [body], f"{tensor.name}.padded")[0](*shifted)

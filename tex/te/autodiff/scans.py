"""The gradient of a scan, which is a scan backwards.

    H[t] = f(H[t - 1], X[t])      =>      G[t] = dH[t] + later[t]
                                          later[t - 1] = G[t] * df/dH,      dX[t] = G[t] * df/dX

`later[t]` is what the steps after `t` pass back to row `t`. It is the state of the new scan, last row first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import reduce

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify_index
from tex.dtype import INT32
from tex.errors import ExpressionError
from tex.te.autodiff.derivatives import Flow
from tex.te.autodiff.gathers import gathered
from tex.te.autodiff.inverse import preimage
from tex.te.autodiff.replay import Replay
from tex.te.autodiff.rules import step_of
from tex.te.autodiff.scatters import ScatterAdd, updates_of
from tex.te.autodiff.stages import stage_over
from tex.te.declare import compute, placeholder
from tex.te.recurrence import ScanOp, scan
from tex.te.tensor import ComputeOp, Tensor, producers_first, read_tensor
from tex.tir.axis import Range
from tex.tir.expr import EQ, ZERO, Expr, ProducerLoad, Var, const, map_reads
from tex.tir.indices import as_list
from tex.tir.queries.conditions import compare_indices, conjoin

_NEAR = 8  # elements

# Given heads, inputs, and tensors to look no further back than, it declares the gradient of each input.
PullBack = Callable[[Mapping[Tensor, Tensor], list[Tensor], Container[Tensor]], list[Tensor]]


def through_scan(
    op: ScanOp, heads: Mapping[Tensor, Tensor], inputs: Container[Tensor], active: Container[Tensor], pull: PullBack
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each of the `active` tensors that a scan reads, with its gradient. `heads` has those of the results."""
    replay, results = Replay(op, inputs), _influencing(op, heads)
    result, head = next(iter(heads.items()))
    leading, length, first = head.shape[: head.ndim - result.ndim], result.shape[0], op.scan_axis.dom.min
    time = len(leading)

    def rows_of(x: Tensor, later: Tensor, rows: Range, name: str) -> Tensor:
        """Declare the whole gradient of some rows of a result."""

        def rule(*i: Expr) -> Expr:
            t, before, after = simplify_index(i[time] + rows.min, Facts()), i[:time], i[time + 1 :]
            passed = later(length - 1 - t, *before, *after)
            return heads[x](*before, t, *after).astype(x.dtype) + passed if x in heads else passed

        return compute([*leading, rows.extent, *x.shape[1:]], rule, f"{name}.grad")

    def of_updates(laters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        updates = (op.update[x.value_index] for x in results)
        parts = zip(updates, results, laters, strict=True)
        return {replay.at_steps(update): rows_of(x, later, op.scan_axis.dom, update.name) for update, x, later in parts}

    states = [placeholder([length, *leading, *x.shape[1:]], x.dtype, f"{x.name}.later") for x in results]
    # Going by way of the rows that the steps read keeps the test for the last row out of the cell's products.
    of_rows = of_updates(states)
    rows = [x for x, result in replay.rows.items() if result in results]
    passed = pull(dict(zip(rows, pull(of_rows, rows, {*replay.sources, *rows}), strict=True)), results, results)
    has_rows = any((Poly.of(x).value or 0) > 0 for x in (first, length))
    starts = [_zeros([int(has_rows), *x.shape[1:]], x) for x in states]
    steps = [
        _reversed(grad, time, state) for grad, state in zip(_without_scatters(passed, states), states, strict=True)
    ]
    laters = as_list(scan(starts, steps, states, name=f"{op.name}.back"))

    if sources := [x for x in replay.sources if x in active and x.op is not op]:
        yield from zip(sources, pull(of_updates(laters), sources, replay.sources), strict=True)
    for x, later in zip(results, laters, strict=True):
        if (start := op.init[x.value_index]) in active:
            yield start, rows_of(x, later, Range(const(0), first), start.name)


def _zeros(shape: Sequence[object], like: Tensor) -> Tensor:
    return compute(shape, lambda *_: const(0, like.dtype), f"{like.name}.init")


def _reversed(grad: Tensor, time: int, state: Tensor) -> Tensor:
    """Declare `grad` with its dimension `time` in front, and backwards."""

    def rule(*i: Expr) -> Expr:
        return grad(*i[1 : time + 1], state.shape[0] - 1 - i[0], *i[time + 1 :])

    names = ["step", *(f"i{n}" for n in range(1, state.ndim))]
    return compute(state.shape, rule, f"{state.name}.next", varargs_names=names)


def _influencing(op: ScanOp, wanted: Container[Tensor]) -> list[Tensor]:
    """List the results that the `wanted` ones depend on through floats, with those themselves."""
    found, stack = set[Tensor](), [x for x in op.outputs if x in wanted]
    while stack:
        if (x := stack.pop()) not in found and x.dtype.is_float:
            found.add(x)
            stack += [op.update[x.value_index]] if x.op is op else step_of(x).input_tensors
            stack += [op.parts[x]] if x in op.parts and x not in op.init else []
    return [x for x in op.outputs if x in found]


def _without_scatters(tensors: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
    """Declare some tensors again, with a sum in the place of each scatter that needs the `states`.

    A scatter is a whole kernel, which cannot be a part of a step.
    """
    moves: dict[Tensor, Tensor] = {}
    stepping = set(states)

    def moved(x: Expr) -> Expr:
        return map_reads(x, lambda read: ProducerLoad(moves.get(tensor := read_tensor(read), tensor), read.indices))

    for op in (x for x in producers_first(x.op for x in tensors) if not stepping.isdisjoint(x.input_tensors)):
        stepping.update(op.outputs)
        if (updates := updates_of(op)) is not None:
            element = {Var(f"i{n}", INT32): extent for n, extent in enumerate(op.shape)}
            terms = (_as_gather(x._replace(added=Flow(*map(moved, x.added))), element, op.name) for x in updates)
            moves[op.output(0)] = stage_over(element, [reduce(operator.add, terms)], op.name)[0]
        elif isinstance(op, ComputeOp) and any(x in moves for x in op.input_tensors):
            moves.update(zip(op.outputs, op.with_body([*map(moved, op.body)]).outputs, strict=True))
    return [moves.get(x, x) for x in tensors]


def _as_gather(update: ScatterAdd, element: Mapping[Var, Expr], name: str) -> Expr:
    """Sum what a scatter adds to one element. An index that cannot be solved is compared with each that it may be.

    Those are few if it stays near an axis, as `max(i - 1, 0)` does, and otherwise the whole dimension.
    """
    domains, indices, guard = dict(update.domains), list(update.indices), update.added.guard
    facts = reduce(lambda known, var: known.within(var, *domains[var]), domains, Facts())
    for n, (index, (var, extent)) in enumerate(zip(update.indices, element.items(), strict=True)):
        if preimage(update.domains, [index], {var: extent}) is None:
            start, count = _near_an_axis(index, facts) or (ZERO, extent)
            domains[choice := Var("k", INT32)] = Range(ZERO, count)
            indices[n] = start + choice
            guard = conjoin([guard, compare_indices(EQ, index, indices[n])])
    if (found := preimage(domains, indices, element)) is None:
        why = "a step reads the state in a reduction whose limits vary"
        fix = "reduce over a fixed range, with a `where`"
        raise ExpressionError(f"{name} cannot be computed step by step", why=why, fix=fix, kind="no-gradient")
    return gathered(update.added._replace(guard=guard), found, element, name)


def _near_an_axis(index: Expr, facts: Facts) -> tuple[Expr, Expr] | None:
    """Find the start and the length of a short range that moves with an axis, and that holds an index."""
    for var in (x for x in facts.loops if x in index.variables):
        lead = Poly.of(index) - Poly.atom(var)
        low = next((n for n in range(_NEAR, -_NEAR - 1, -1) if facts.is_nonnegative(lead - n)), None)
        high = next((n for n in range(-_NEAR, _NEAR + 1) if facts.is_nonnegative(-lead + n)), None)
        if low is not None and high is not None:
            return var + low, const(high - low + 1)
    return None

"""One graph for many calls. The sizes that vary are its variables, and the floats are arguments of its kernels."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tex.arith.hints import FAR_FROM_HINT, hint_for
from tex.dtype import INT32
from tex.frontend.operators.calls import CallSpec, floats_in, with_floats
from tex.frontend.operators.definitions import Definition
from tex.frontend.operators.functions import MOST_KEPT, Specs
from tex.frontend.operators.graphs import OpenFloats, SizedGraph
from tex.frontend.operators.likeness import is_alike
from tex.frontend.operators.sizes import Dimension, VaryingSizes, sizes_of
from tex.te.tensor import ComputeOp, producers_first
from tex.tir.expr import GT, LE, Expr, HintedSize, IntImm, Not, ProvisionalSize, Var, const, negate
from tex.tir.node import substitute, walk
from tex.tir.tracing import OpenFloat, Trace, may_wrap, value_of

T = TypeVar("T")

# A new float, or a new size of a recorded graph, brings no run on the numbers to compare with. There, the words of the
# code must do: `type` tells an open float from a number, and with these a test may be made of constant sizes alone.
_ABOUT_NODES = {"IntImm", "Var", "SizeVar", "same_as", "structural_equal", "structural_hash"}
_LEAST = 2  # since sizes of 0 and 1 have rules of their own, as in broadcasting
_LARGE = 1 << 18  # elements of a tensor, without which a call far from the hints gets no variant
_ENOUGH = 4  # variants that suit a call, beyond which the nearest has to do
_WIDEST = const(2**31 - 1)


def is_about_width(condition: Expr) -> bool:
    """Whether a variant's condition only keeps arithmetic on its sizes within 32 bits or more."""
    match condition:
        case LE(_, IntImm(_, limit)) | Not(GT(_, IntImm(_, limit))):
            return bool(limit >= _WIDEST.value)
    return False


def factor_between(size: int, hint: int) -> float:
    return max(size / hint, hint / size)


def nearest_suited(distances: Mapping[T, float], specs: Specs, must_do: bool = False) -> T | None:
    """Choose the graph whose hints are nearest to a call's sizes, unless the call deserves one of its own."""
    if not distances:
        return None
    nearest, is_large = min(distances, key=distances.__getitem__), any(math.prod(x.shape) >= _LARGE for x in specs)
    deserves_another = distances[nearest] >= FAR_FROM_HINT and is_large and len(distances) < _ENOUGH
    return None if deserves_another and not must_do else nearest


class Variant:
    """A run of a definition in which each group of `dimensions` is one variable, and the `opened` floats are open."""

    def __init__(
        self,
        definition: Definition,
        call: CallSpec,
        dimensions: dict[tuple[Dimension, ...], int],
        opened: Collection[int],
        provisional: Collection[Dimension] = (),
    ) -> None:
        """`dimensions` has a number that divides each group."""
        self._call, self._floats = call, floats_in(call.forms)
        self._fixed = [(n, repr(x)) for n, x in enumerate(self._floats) if n not in opened]
        self.sizes: dict[Dimension, tuple[HintedSize, int]] = {}
        for group, multiple in dimensions.items():
            hint = hint_for(_size(call, group[0]) // multiple)
            name = "n" if len(dimensions) == 1 else f"n{len({x for x, _ in self.sizes.values()})}"
            kind = ProvisionalSize if all(x in provisional for x in group) else HintedSize
            self.sizes |= dict.fromkeys(group, (kind(name, INT32, hint), multiple))
        self.trace = trace = Trace({var: _size(call, x) // n for x, (var, n) in self.sizes.items()}, self._floats)

        def given(place: int) -> Any:
            is_open = place in opened
            return (
                OpenFloat(trace, f"float{place}", lambda x: x[place], frozenset([place]))
                if is_open
                else self._floats[place]
            )

        specs = tuple(
            x._replace(shape=tuple(self._extent((t, d), n) for d, n in enumerate(x.shape)))
            for t, x in enumerate(call.specs)
        )
        forms = with_floats(call.forms, map(given, range(len(self._floats))))
        with trace.running():
            graph = definition.graph(call._replace(forms=forms, specs=specs))
        parts = [x for op in producers_first(x.op for x in graph.outputs) for x in _expressions(op)]
        self._scalars = [var for var in trace.scalars if any(x is None or var in x.variables for x in parts)]
        own = frozenset(var for var, _ in self.sizes.values())
        narrow = {y: None for x in parts if x is not None for y in walk(x) if may_wrap(y, own)}
        self._conditions = [x if answer else negate(x) for x, answer in trace.guards.items()]
        self._conditions += [LE(abs(x), _WIDEST) for x in narrow if isinstance(x, Expr)]
        self.graph = graph.taking(self._scalars)
        self.graph.check_fits(call.target)
        if all(x.variables <= own for x in self._conditions):
            formulas = [trace.scalars[x] for x in self._scalars]
            self.graph.open_floats = OpenFloats(tuple(sorted(opened)), trace.float_guards, formulas)
        self.verdicts: dict[Specs, bool] = {}  # whether it has said the same as the run on those sizes

    def _extent(self, dimension: Dimension, size: int) -> Any:
        var, multiple = self.sizes.get(dimension, (size, 1))
        return var * multiple

    def sized(self, call: CallSpec) -> SizedGraph | None:
        """Give the graph for a call, if all that the definition has learnt of the sizes and the floats holds for it."""
        if (values := self._values(call)) is None:
            return None
        if (scalars := self._scalars_for(values, self._conditions, floats_in(call.forms))) is None:
            return None
        known: dict[Var, Expr] = {var: const(x, var.dtype) for var, x in scalars.items()}
        on_sizes = [substitute(x, known) for x in self._conditions if not x.variables <= known.keys()]
        others = partial(self._scalars_for, values, [x for x in self._conditions if x.variables & known.keys()])
        return SizedGraph(self.graph, {x: scalars[x] for x in self._scalars}, call.specs, call.target, on_sizes, others)

    def confirmed(self, call: CallSpec, plain: SizedGraph) -> SizedGraph | None:
        """Give the graph for a call, if it says the same as `plain`. Python may tell the two runs apart unseen."""
        sized = self.sized(call)
        self.verdicts[call.specs] = verdict = sized is not None and is_alike(self.graph, sized.variables, plain.graph)
        return sized if verdict else None

    def _scalars_for(
        self, sizes: dict[Var, Any], conditions: Sequence[Expr], floats: Sequence[float]
    ) -> dict[Var, Any] | None:
        """Work out the scalars from floats that it suits. It has plain loops, as it may run at every call."""
        for place, text in self._fixed:
            if repr(floats[place]) != text:
                return None
        try:
            for holds, answer in self.trace.float_guards:
                if holds(floats) is not answer:
                    return None
            scalars = {}
            for var, formula in self.trace.scalars.items():
                scalars[var] = formula(floats)
            return None if conditions and not all(value_of(x, sizes | scalars) for x in conditions) else scalars
        except (ArithmeticError, TypeError):  # the definition would now fail, or meet a complex number
            return None

    def _values(self, call: CallSpec) -> dict[Var, Any] | None:
        if _kinds(call) != _kinds(self._call):
            return None
        values: dict[Var, Any] = {}
        for dimension in sizes_of(call.specs):
            size = _size(call, dimension)
            if dimension in self.sizes:
                var, multiple = self.sizes[dimension]
                if (
                    size < _LEAST
                    or not INT32.holds(size)
                    or size != values.setdefault(var, size // multiple) * multiple
                ):
                    return None
            elif size != _size(self._call, dimension):
                return None
        return values

    def distance(self, call: CallSpec) -> float:
        """Find the largest factor between a call's size and the one that the schedules are made for."""
        return max((factor_between(_size(call, x), var.hint * n) for x, (var, n) in self.sizes.items()), default=1)


def _size(call: CallSpec, dimension: Dimension) -> int:
    return int(call.specs[dimension[0]].shape[dimension[1]])


def _kinds(call: CallSpec) -> object:
    return str(call.target), [(len(x.shape), x.dtype) for x in call.specs]


def _expressions(op: object) -> list[Expr | None]:
    """List what an operation computes with. None stands for a body that is no expression."""
    if isinstance(op, ComputeOp):
        return [*op.expressions, *op.shape]
    return [None] if getattr(op, "input_tensors", None) else []


class Variants:
    """The variants of one version of a definition."""

    def __init__(self, definition: Definition, varying: VaryingSizes, words: Set[str]) -> None:
        """`words` are those of the definition's code."""
        self._definition, self._varying = definition, varying
        self._may_open_floats = varying.has_open_floats and "type" not in words
        self.asks_about_nodes = not _ABOUT_NODES.isdisjoint(words)
        self.are_built_ahead = False  # so that there may be no compiler for a better one
        self._made: deque[Variant] = deque(maxlen=MOST_KEPT)
        self._general: deque[tuple[object, Variant]] = deque(maxlen=MOST_KEPT)  # each with what was asked for

    def find(self, call: CallSpec, plain: SizedGraph | None = None) -> SizedGraph | None:
        """Find the variant for a call. Unless `plain` is there to confirm it, it must have served such sizes before."""
        while variant := self.nearest(call):
            if plain is None:
                return variant.sized(call) if call.specs in variant.verdicts else None
            if sized := variant.confirmed(call, plain):
                return sized
        return None

    def nearest(self, call: CallSpec) -> Variant | None:
        """Choose among those whose guards hold for a call, unless the call deserves one of its own."""
        suited = [x for x in list(self._made) if x.verdicts.get(call.specs, True) and x.sized(call)]
        return nearest_suited({x: x.distance(call) for x in suited}, call.specs, self.are_built_ahead)

    def make(self, call: CallSpec, plain: SizedGraph) -> SizedGraph | None:
        """Leave open all that varies and that the definition does not pin. `plain` is its run on the numbers."""
        groups, opened = self._varying.groups(call.specs, plain.graph.follows_sizes), self._opened(call)
        groups = {x: n for x, n in groups.items() if _size(call, x[0]) >= _LEAST}
        groups = {} if opened and self.asks_about_nodes else groups
        attempts = [(groups, opened), (groups, set[int]()), ({}, opened)][: 3 if groups and opened else 1]
        if not (variant := self._first(call, plain, attempts)):
            return None
        self._made.append(variant)
        return variant.sized(call)

    def general(
        self,
        call: CallSpec,
        plain: SizedGraph,
        groupings: Sequence[Sequence[tuple[Dimension, ...]]],
        provisional: Collection[Dimension],
    ) -> SizedGraph | None:
        """Make the graph for the first of its groupings that the definition takes. No eager call gets it."""
        asked, opened = (groupings, provisional), self._opened(call)
        for own, old in list(self._general):
            if own == asked and (sized := old.confirmed(call, plain)) and old.distance(call) < FAR_FROM_HINT:
                return sized
        attempts = [(dict.fromkeys(x, 1), y) for x in groupings for y in [opened, set()][: 2 if opened else 1]]
        if not (variant := self._first(call, plain, attempts, provisional)):
            return None
        self._general.append((asked, variant))
        return variant.sized(call)

    def _opened(self, call: CallSpec) -> set[int]:
        """Choose the floats to leave open. A constant 0 or infinity may tell the scheduler of a mask."""
        floats = floats_in(call.forms) if self._may_open_floats else ()
        return {n for n, x in enumerate(floats) if x and math.isfinite(x)}

    def _first(
        self, call: CallSpec, plain: SizedGraph, attempts: Sequence[Any], provisional: Collection[Dimension] = ()
    ) -> Variant | None:
        for groups, opened in attempts:
            with suppress(Exception):  # the user's code may refuse a variable in any way
                variant = self._without_pins(call, groups, opened, provisional)
                if variant and variant.confirmed(call, plain):
                    return variant
        return None

    def _without_pins(
        self,
        call: CallSpec,
        groups: dict[tuple[Dimension, ...], int],
        opened: set[int],
        provisional: Collection[Dimension],
    ) -> Variant | None:
        while groups or opened:
            variant = Variant(self._definition, call, groups, opened, provisional)
            if not (pinned := variant.trace.pinned):
                return variant
            groups, opened = {x: n for x, n in groups.items() if variant.sizes[x[0]][0] not in pinned}, opened - pinned
        return None

    def forget(self) -> None:
        self._made.clear()
        self._general.clear()

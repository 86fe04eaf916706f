"""`transform_layout`: a function of indices, understood as splits, fuses and a new order.

    lambda i, j: [j // 4, i, j % 4]    =>    split j by 4; order j.outer, i, j.inner

The same relations then give a stage its loops, and its buffer its shape and indices.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import simplify_index
from tex.errors import ScheduleError
from tex.schedule.relations import AxisMap, Fuse, Relation, Split, ceil_div, derive_extents, derive_positions
from tex.te.tensor import Operation
from tex.tir import expr as e
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import ONE, ZERO, Expr
from tex.tir.indices import as_index, as_list

AXIS_SEPARATOR = "axis_separator"  # it tells TVM where to cut memory of several dimensions; tex's has just one


@dataclass(frozen=True)
class StorageLayout:
    roots: Sequence[IterVar]  # the dimensions as declared
    relations: Sequence[Relation]
    axes: Sequence[IterVar]  # the dimensions as stored
    is_exact: bool = True  # if not, a part that is larger than its whole shrinks to fit

    @staticmethod
    def of(op: Operation) -> StorageLayout:
        roots = op.root_axes[: len(op.shape)] or [_axis(f"ax{n}", extent) for n, extent in enumerate(op.shape)]
        return StorageLayout(roots, (), roots)

    def _extents(self, shape: Sequence[Expr]) -> AxisMap:
        return derive_extents(
            self.relations, dict(zip(self.roots, shape, strict=True)), Facts(), self.axes if self.is_exact else ()
        )

    def shape(self, shape: Sequence[Expr]) -> list[Expr]:
        """Return the shape of the memory, which a split that does not divide pads."""
        return [self._extents(shape)[axis] for axis in self.axes]

    def place(self, indices: Sequence[Expr], shape: Sequence[Expr]) -> list[Expr]:
        positions = derive_positions(self.relations, dict(zip(self.roots, indices, strict=True)), self._extents(shape))
        return [positions[axis] for axis in self.axes]

    def transformed(self, mapping: Callable[..., Any], name: str) -> StorageLayout:
        try:
            inspect.signature(mapping).bind(*self.axes)
        except (TypeError, ValueError):
            what = f"the layout of {name} must be a function of {len(self.axes)} index(es)"
            raise ScheduleError(
                what, fix="give it one parameter for each dimension, as in lambda i, j: [j, i]", kind="bad-layout"
            ) from None
        result = mapping(*(axis.var for axis in self.axes))
        listed = as_list(result)
        indices = [as_index(x, f"an index of {name}") for x in listed if x is not AXIS_SEPARATOR]
        reader = _Reader(self.axes, indices, name)
        axes = [reader.axis(index) for index in indices]
        return StorageLayout(self.roots, (*self.relations, *reader.relations), axes)


def _axis(name: str, extent: Expr) -> IterVar:
    return new_axis(name, Range(ZERO, simplify_index(extent, Facts())), AxisKind.SPATIAL)


class _Digit(NamedTuple):
    """The part `whole % high // low` of an axis or a sum. A `high` of 0 leaves all that is above."""

    whole: Expr
    low: int
    high: int


class _Reader:
    def __init__(self, axes: Sequence[IterVar], indices: Sequence[Expr], name: str) -> None:
        self._given, self._indices, self._name = {axis.var: axis for axis in axes}, indices, name
        self._digits: dict[Expr, list[_Digit]] = {}  # all that are taken of each whole
        self.relations: list[Relation] = []
        self._parts = cache(self._split)
        for index in indices:
            self._collect(index)
        if unused := [var for var in self._given if var not in self._digits]:
            raise self._refusal(f"it leaves out {unused[0].name}")

    def _refusal(self, why: str) -> ScheduleError:
        return ScheduleError(
            f"{self._name} cannot be laid out as {list(self._indices)}",
            why=why,
            fix="use each index once: whole, in parts such as i // 4 and i % 4, or joined as in i * n + j",
            kind="bad-layout",
        )

    def _digit(self, x: Expr) -> _Digit:
        match x:
            case e.Binary(a, e.IntImm(_, size)) if isinstance(x, e.FloorDiv | e.Div | e.FloorMod | e.Mod) and size > 0:
                whole, low, high = self._digit(a)
                if high % (low * size):
                    raise self._refusal(f"{size} does not divide the range of `{a}`")
                return (
                    _Digit(whole, low * size, high)
                    if isinstance(x, e.FloorDiv | e.Div)
                    else _Digit(whole, low, low * size)
                )
        return _Digit(x, 1, 0)

    def _terms(self, whole: Expr) -> list[tuple[Expr, Poly]]:
        """Return each part of a sum, with its factor."""
        p = Poly.of(whole)
        terms = [(atom, p.split(atom)[0]) for atom in p.atoms if not atom.variables.isdisjoint(self._given)]
        if p.only_atom is whole or (reduce(lambda rest, x: rest - Poly.atom(x[0]) * x[1], terms, p)).value != 0:
            raise self._refusal(f"`{whole}` is neither a part of an index nor a sum of such parts")
        return terms

    def _collect(self, x: Expr) -> None:
        if isinstance(x, e.IntImm) and x.value == 0:
            return
        digit = self._digit(x)
        if digit.whole not in self._digits and digit.whole not in self._given:
            for part, _ in self._terms(digit.whole):
                self._collect(part)
        self._digits.setdefault(digit.whole, []).append(digit)

    def axis(self, x: Expr) -> IterVar:
        if isinstance(x, e.IntImm):
            self.relations.append(Fuse((), _axis("singleton", ONE)))
            return self.relations[-1].results[0]
        digit = self._digit(x)
        return self._parts(digit.whole)[digit.low]

    def _split(self, whole: Expr) -> dict[int, IterVar]:
        """Make an axis for each digit of `whole`, by its `low`."""
        rest = self._given[whole] if isinstance(whole, e.Var) and whole in self._given else self._fused(whole)
        digits, parts = sorted(self._digits[whole], key=lambda digit: digit.low), {}
        covers = not digits[-1].high or Facts().is_nonnegative(-Poly.of(rest.dom.extent) + digits[-1].high)
        if [digit.low for digit in digits] != [1, *(digit.high for digit in digits[:-1])] or not covers:
            raise self._refusal(f"its parts of `{whole}` overlap or leave a gap, so two elements could share a place")
        for digit in digits[:-1]:
            size = integer(digit.high // digit.low)
            outer, inner = (
                _axis(f"{rest.name}.outer", ceil_div(rest.dom.extent, size)),
                _axis(f"{rest.name}.inner", size),
            )
            self.relations.append(Split(rest, outer, inner, size, by_parts=False))
            rest, parts[digit.low] = outer, inner
        return parts | {digits[-1].low: rest}

    def _fused(self, whole: Expr) -> IterVar:
        terms = {self.axis(part): factor for part, factor in self._terms(whole)}
        inner: IterVar | None = None
        while terms:
            step = Poly.of(ONE if inner is None else inner.dom.extent)
            fitting = [axis for axis, factor in terms.items() if (factor - step).value == 0]
            if not fitting:
                raise self._refusal(f"in `{whole}`, a part must be multiplied by {step.expr()}")
            outer = min(fitting, key=lambda axis: axis.dom.extent is not ONE)
            del terms[outer]
            if inner is not None:
                fused = _axis(f"{outer.name}.{inner.name}.fused", e.Mul(outer.dom.extent, inner.dom.extent))
                self.relations.append(Fuse((outer, inner), fused))
            inner = outer if inner is None else fused
        assert inner is not None
        return inner

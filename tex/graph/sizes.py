"""The shapes of a function's outputs, from those of its inputs, so that its caller need not allocate them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tex.driver.parameters import find_parameters
from tex.driver.signature import Signature
from tex.dtype import INT64
from tex.errors import ArgumentError
from tex.schedule.schedule import create_schedule
from tex.te.tensor import Tensor
from tex.tir.expr import Const, Expr, Var, cast
from tex.tir.function import ArgumentExtent
from tex.tir.node import find
from tex.tir.tracing import with_numbers


class Sizes:
    """The sizes that follow from what is `given`: a shape for each input tensor, and a number for each variable.

    A size may be an expression, and then so may those that follow from it. If the sizes do not fit each other, the
    answers mean nothing, and it is the call that says how.
    """

    def __init__(self, inputs: Sequence[Tensor | Var], outputs: Sequence[Tensor]) -> None:
        self._inputs, self._outputs, plain = inputs, outputs, create_schedule(outputs)
        self._formulas = Signature(find_parameters(plain, inputs, None), plain).sizes
        known = {*self._formulas, *inputs}
        if unknown := [
            var.name for x in outputs for extent in x.shape for var in find(extent, Var) if var not in known
        ]:
            what = f"the shape of an output has {unknown[0]}, which no input determines"
            raise ArgumentError(what, fix=f"add {unknown[0]} to the inputs", kind="undetermined-variable")

    @property
    def solved(self) -> list[Var]:
        """The variables that follow from the inputs' shapes."""
        return [*self._formulas]

    def given_by(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Take the shapes and the numbers from a call's arguments."""
        pairs = zip(self._inputs, values, strict=True)
        return tuple(getattr(x, "shape", ()) if isinstance(declared, Tensor) else _number(x) for declared, x in pairs)

    def variables(self, given: Sequence[Any]) -> dict[Var, Any]:
        """Work out each variable that is an input, or in the shape of one."""
        values = {x: value for x, value in zip(self._inputs, given, strict=True) if isinstance(x, Var)}
        for var, formula in self._formulas.items():
            extents: dict[Var, Any] = {x: _extent(given[x.position], x) for x in find(formula, ArgumentExtent)}
            values[var] = _value(formula, values | extents)
        return values

    def of_outputs(self, given: Sequence[Any]) -> list[tuple[Any, ...]]:
        values = self.variables(given)
        shapes = ([_value(extent, values) for extent in x.shape] for x in self._outputs)
        return [tuple(max(n, 0) if isinstance(n, int) else n for n in shape) for shape in shapes]


def _extent(shape: Sequence[Any], which: ArgumentExtent) -> Any:
    return shape[which.dimension] if which.dimension < len(shape) else 0


def _value(x: Expr, values: Mapping[Var, Any]) -> Any:
    """Work out a size, which is exact in 64 bits. It stays an expression if one of the values is."""
    size = with_numbers(x, {var: n if isinstance(n := values[var], Expr) else cast(n, INT64) for var in x.variables})
    return size.value if isinstance(size, Const) else size


def _number(x: Any) -> int:
    """Take a scalar as a size, which only a whole number can be."""
    return int(x) if isinstance(x, int | np.integer) else 0

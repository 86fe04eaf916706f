"""A function that is given by its inputs and outputs alone, with no schedule."""

from __future__ import annotations

from typing import Any

from tex.errors import ArgumentError
from tex.te.declare import as_tensor
from tex.te.tensor import PlaceholderOp, Tensor
from tex.tir.expr import Var
from tex.tir.indices import as_list


def checked_graph(inputs: Any, outputs: Any) -> tuple[list[Tensor | Var], list[Tensor]]:
    """Each may be one, or a list."""
    given, results = as_list(inputs), [as_tensor(x) for x in as_list(outputs)]
    for x in (x for x in given if isinstance(x, Tensor) and not isinstance(x.op, PlaceholderOp)):
        raise ArgumentError(f"the input {x.name} is computed", fix="list the placeholders that it is computed from")
    if not results or not all(isinstance(x, Tensor) and not isinstance(x.op, PlaceholderOp) for x in results):
        raise ArgumentError(f"the outputs must be one or more computed tensors, not {outputs!r}")
    return given, results

"""Whether a graph with variables says the same as one without, once their values are put in.

    compute([n], lambda i: x[i] / n)    with n = 7 is like    compute([7], lambda i: x[i] / 7)

It compares structure, so it may deny that two ways to one result are alike, but never the opposite. Like a
fingerprint, it follows every field, so that a new kind of operation is covered without a word here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from tex.arith.facts import Facts
from tex.arith.simplify import simplify
from tex.dtype import DType
from tex.errors import Span
from tex.frontend.operators.graphs import OperatorGraph
from tex.te.declared_by import declared_by
from tex.te.fingerprint import fields_of
from tex.te.tensor import ComputeOp, Tensor
from tex.tir.api.reduction import Reducer
from tex.tir.expr import Var
from tex.tir.node import Node
from tex.tir.tracing import with_numbers

_Parts = Callable[[Any], list[Any]]

_LABELS = "name", "tag", "span"  # on which no result depends


def is_alike(general: OperatorGraph, values: Mapping[Var, Any], plain: OperatorGraph) -> bool:
    """Compare the formulas as they stand, and then simplified, as a definition may have done to those on numbers."""
    roots = [[x.tensors, x.outputs] for x in (general.as_written or general, plain.as_written or plain)]
    return any(_are_alike(roots[0], roots[1], _parts_with(values, simplifies)) for simplifies in (False, True))


def _are_alike(first: object, second: object, parts: _Parts) -> bool:
    """Walk two structures in step. What has an identity, such as a tensor or an index, must keep to one partner."""
    pairs: list[tuple[Any, Any]] = [(first, second)]
    partners: dict[tuple[int, object], tuple[object, object]] = {}  # which also keeps them, and so their ids, alive
    while pairs:
        a, b = pairs.pop()
        if type(a) is not type(b):
            return False
        if isinstance(a, str | int | float | None | Enum):
            if repr(a) != repr(b):
                return False
        elif isinstance(a, Span):
            continue
        elif isinstance(a, tuple | list | dict):
            if len(a) != len(b):
                return False
            pairs += zip(*(x.items() if isinstance(x, dict) else x for x in (a, b)), strict=True)
        else:
            is_value = isinstance(a, Node) and not isinstance(a, Var)
            keys = [(id(a), id(b))] if is_value else [(id(a), "first"), (id(b), "second")]
            if known := next((partners[key] for key in keys if key in partners), None):
                if known[0] is not a or known[1] is not b:
                    return False
            elif (
                type(a).__module__.startswith("tex.") and hasattr(a, "__dict__") and not isinstance(a, DType | Reducer)
            ):
                partners |= dict.fromkeys(keys, (a, b))
                pairs.append((parts(a), parts(b)))
            elif a is not b:
                return False
    return True


def _parts_with(values: Mapping[Var, Any], simplifies: bool) -> _Parts:
    def filled(x: Any) -> Any:
        if isinstance(x, Node):
            return with_numbers(x, values)
        if isinstance(x, tuple | list | dict):
            return [*map(filled, x.items() if isinstance(x, dict) else x)]
        return x.tolist() if isinstance(x, np.ndarray | np.generic) else x

    def parts(x: Any) -> list[Any]:
        if isinstance(x, Node):
            return [x.dtype, getattr(x, "tag", "")] if isinstance(x, Var) else x.fields()
        if isinstance(x, Tensor) and x in declared_by:
            return [filled(declared_by[x]), filled(x.shape), x.dtype]
        fields = {name: filled(y) for name, y in fields_of(x).items() if name not in _LABELS}
        if simplifies and isinstance(x, ComputeOp):
            facts = Facts()
            for axis in x.axis:
                facts = facts.within(axis.var, *filled(axis.dom))
            fields |= {"_body": [simplify(y, facts) for y in fields["_body"]], "reduction": None}
        return [*fields.items()]

    return parts

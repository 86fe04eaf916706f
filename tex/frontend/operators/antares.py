"""What Antares' `CustomOp` and `make_op` share: inputs by name or in a list, and tuning by steps."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from tex.errors import ArgumentError
from tex.frontend.operators.calls import Forms
from tex.frontend.operators.definitions import Einstein
from tex.frontend.operators.functions import Specs
from tex.frontend.operators.operator import FrameworkOp
from tex.tir.indices import as_list
from tex.tune.committed import best_committed

AnOp = TypeVar("AnOp", bound=FrameworkOp)


def named_inputs(inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, list | tuple):
        return {f"input{n}": x for n, x in enumerate(inputs)}
    if not isinstance(inputs, Mapping):
        raise ArgumentError(
            f"the inputs must be a dict or a list of tensors, not {type(inputs).__name__}",
            fix='pass a tensor for each name, as in {"x": x}',
        )
    return dict(inputs)


def op_of(kind: type[AnOp], text: Any, names: Sequence[str], extra_outputs: Any) -> AnOp:
    """Find the one operator for a text, since programs for Antares give that anew in each step."""
    extra = as_list(extra_outputs or [])
    if wrong := [x for x in (text, *extra) if not isinstance(x, str)]:
        raise ArgumentError(
            f"the expression and the names of its extra outputs must be text, not {wrong[0]!r}",
            fix="pass an Einstein string, and a list of names",
        )
    return _op_of(kind, text, tuple(names), tuple(extra))  # type: ignore[arg-type, return-value]


@lru_cache(256)
def _op_of(kind: type[FrameworkOp], text: str, names: tuple[str, ...], extra_outputs: tuple[str, ...]) -> FrameworkOp:
    return kind(Einstein(text, names, extra_outputs), dynamic=False)


def forms_of(specs: Specs) -> Forms:
    """Make the forms of a call with nothing but tensors."""
    return (("tensor", None),) * len(specs), ()


def tune_in_steps(
    op: FrameworkOp, specs: Specs, device: str, arrays: Sequence[Any], step: Any, use_cache: bool, timeout: Any
) -> None:
    """Tune a call. With `use_cache`, a committed record is enough. A `timeout` in seconds counts if positive."""
    if not isinstance(step, numbers.Integral) or not isinstance(timeout, numbers.Real):
        raise ArgumentError(
            f"step must be a whole number and timeout a number, not {step!r} and {timeout!r}",
            fix="write, for example, step=100, timeout=600",
        )
    operator = op.operator(forms_of(specs))
    kernel = operator.kernel(specs, device)
    if int(step) > 0 and not (use_cache and best_committed(kernel.graph.outputs, kernel.target)):
        operator.tune(specs, device, arrays, int(step), float(timeout) if float(timeout) > 0 else math.inf)

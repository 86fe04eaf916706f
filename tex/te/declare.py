"""Declaring a program: variables, axes, inputs and computed tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.dtype import FLOAT32, INT32, SCALAR_TYPES, as_dtype, as_vector_dtype, promote
from tex.errors import ExpressionError, ScheduleError, suggest, user_line
from tex.te.tags import checked_labels
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor
from tex.tir import expr as e
from tex.tir.axis import BLOCK_TAGS, THREAD_TAGS, AxisKind, IterVar, Range
from tex.tir.expr import Expr, Reduce, Var
from tex.tir.indices import as_extent, as_shape
from tex.tir.node import find


def var(name: str = "tindex", dtype: object = "int32") -> Var:
    """A symbolic size, or a scalar argument."""
    return Var(str(name), dtype)  # type: ignore[arg-type]


def size_var(name: str = "size", dtype: object = "int32") -> Var:
    """A variable that is never negative."""
    return e.SizeVar(str(name), as_dtype(dtype))


def const(value: Any, dtype: object = "int32") -> e.Const:
    return e.const(value, dtype)


def _range(dom: object, name: str) -> Range:
    if isinstance(dom, Range):
        return dom
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise ExpressionError(
            f"the range of {name} must be a pair (begin, end), not {dom!r}", at=user_line(), kind="bad-shape"
        )
    begin, end = (as_extent(limit, f"a limit of {name}") for limit in dom)
    extent = end if begin is e.ZERO else simplify_index(end - begin, Facts())
    return Range(begin, e.ZERO if isinstance(extent, e.IntImm) and extent.value < 0 else extent)


def new_axis(name: str, dom: Range, kind: AxisKind) -> IterVar:
    return IterVar(dom, e.AxisVar(name, promote(dom.min.dtype, dom.extent.dtype)), kind)


def reduce_axis(dom: Sequence[Any], name: str = "rv") -> IterVar:
    """An axis to reduce over, from `dom[0]` up to but not including `dom[1]`."""
    return new_axis(str(name), _range(dom, name), AxisKind.REDUCE)


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> IterVar:
    """A hardware index to bind loops to, such as "threadIdx.x", or "vthread". The bound loop gives its extent."""
    if isinstance(dom, str):
        dom, tag = None, dom
    tags = (*BLOCK_TAGS, *THREAD_TAGS, "vthread")
    if tag not in tags and tag not in ("cthread", "vthread.x", "vthread.y", "vthread.z"):
        raise ScheduleError(f"unknown thread tag {tag!r}", at=user_line(), fix=suggest(tag, tags), kind="unknown-name")
    index = e.ThreadVar(str(name or tag), INT32, tag if tag in tags else "vthread")
    return IterVar(None if dom is None else _range(dom, tag), index, AxisKind.THREAD, tag)  # type: ignore[arg-type]


def placeholder(shape: Any, dtype: object = None, name: str = "placeholder") -> Tensor:
    """An input tensor, float32 by default. Its elements may be vectors, such as "float32x4"."""
    element = FLOAT32 if dtype is None else as_vector_dtype(dtype)
    return PlaceholderOp(str(name), as_shape(shape, name), element).output(0)


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose element at `i, j, ...` is `fcompute(i, j, ...)`. A tuple of results gives a tuple of tensors."""
    name, extents = str(name), as_shape(shape, name)
    names = _axis_names(fcompute, len(extents), name, varargs_names)
    axes = [new_axis(x, Range(e.ZERO, extent), AxisKind.SPATIAL) for x, extent in zip(names, extents, strict=True)]
    __tracebackhide__ = True  # IPython and pytest then go straight from the user's call to a mistake in the rule
    token = e.is_in_rule.set(True)
    try:
        result = fcompute(*(axis.var for axis in axes))
    finally:
        e.is_in_rule.reset(token)
    parts = result if isinstance(result, tuple | list) else [result]
    if not parts or any(part is None for part in parts):
        raise ExpressionError(f"the rule of {name} returns nothing", at=user_line(), fix="return the element's value")
    body = [e.convert(part) for part in parts]
    _check_reductions(body, name)
    if odd := [part for part in body if (part.dtype if len(body) > 1 else part.dtype.element) not in SCALAR_TYPES]:
        raise ExpressionError(f"an element of {name} must be one number, not a {odd[0].dtype}", kind="wrong-type")
    op = ComputeOp(name, axes, body, *checked_labels(name, tag, attrs))
    _check_axes_are_its_own(op)
    return op.outputs[0] if op.num_outputs == 1 else op.outputs


def as_tensor(x: Any, name: str = "result") -> Any:
    """Arithmetic on tensors with no dimensions gives an expression, which this makes a tensor again."""
    return compute((), lambda: x, name) if isinstance(x, Expr) else x


def _axis_names(rule: Callable[..., Any], count: int, name: str, rest_names: Sequence[str] | None) -> list[str]:
    """The rule's parameters name the axes. Those with defaults, past the last axis, keep them."""
    if not callable(rule):
        raise ExpressionError(f"the rule of {name} must be a function of the indices, not {rule!r}", at=user_line())
    try:
        signature = inspect.signature(rule)
        signature.bind(*range(count))
    except (TypeError, ValueError) as error:
        raise ExpressionError(
            f"{name} has {count} dimension(s), but its rule does not take {count} index(es)",
            at=user_line(),
            why=str(error),
            fix="give the rule one parameter for each dimension, or *indices",
            kind="index-count",
        ) from None
    named = [x.name for x in signature.parameters.values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    named += rest_names or []
    return named[:count] + [f"i{position}" for position in range(len(named), count)]


def _check_axes_are_its_own(op: ComputeOp) -> None:
    """An axis has a value only inside its loop, and a reduction's `init` is evaluated before its loops."""
    spatial = {axis.var for axis in op.axis}
    every = spatial | {axis.var for axis in op.reduce_axis}
    init = op.reduction.init if op.reduction is not None else ()
    for part, own in [*((x, spatial) for x in init), *((x, every) for x in op.expressions)]:
        if strays := [x for x in part.variables - own if isinstance(x, e.AxisVar)]:
            axis = min(strays, key=lambda x: x.serial).name
            raise ExpressionError(
                f"{op.name} uses the axis {axis} outside a reduction over it",
                why=f"{axis} is not an index of {op.name}, so it has no value there",
                fix=f"keep a reduce axis inside te.sum(..., axis={axis}); otherwise use the rule's own indices",
                kind="stray-axis",
            )


def _check_reductions(body: list[Expr], name: str) -> None:
    """A reduction is the whole body, and several results are parts of a single one."""
    for part in body:
        if any(inner is not part for inner in find(part, Reduce)):
            raise ExpressionError(
                f"{name} has a reduction inside a larger expression",
                at=user_line(),
                why="a reduction must be the whole body of its compute",
                fix=f"give the reduction a te.compute of its own, and read that tensor in {name}",
                kind="nested-reduction",
            )
    wholes = {part.replace(value_index=0) if isinstance(part, Reduce) else None for part in body}
    if len(wholes) > 1:
        raise ExpressionError(
            f"the results of {name} are not parts of one reduction",
            at=user_line(),
            fix="give each a te.compute of its own, or reduce a tuple with te.comm_reducer",
            kind="bad-reduction",
        )

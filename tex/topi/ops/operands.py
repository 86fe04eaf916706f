"""Checking and reading the operands of operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify_index
from tex.dtype import FLOAT32, FLOAT64, HALVES, DType
from tex.errors import ExpressionError, suggest
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, if_then_else
from tex.tir.expr import ZERO, Expr, IntImm, Max, Min, binary, const
from tex.tir.indices import as_index, as_list
from tex.tir.tracing import number_for_user

F = TypeVar("F", bound=Callable[..., Any])

RESHAPE = "declare it with that shape, or reshape it"

Assume = Callable[[Expr, str], bool]  # takes a condition and its complaint, and tells whether the condition can hold

_assume: ContextVar[Assume] = ContextVar("assume", default=lambda *_: True)


@contextmanager
def assuming_by(assume: Assume) -> Iterator[None]:
    """Hand to `assume` each condition that operators take for granted of symbolic extents."""
    token = _assume.set(assume)
    try:
        yield
    finally:
        _assume.reset(token)


def check_tensor(operator: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        fix = "an array enters a program as a te.placeholder; for single elements, use the functions of te"
        raise ExpressionError(f"{operator} needs a tensor, not {type(tensor).__name__}", fix=fix, kind="wrong-type")


def tensors_in(operator: str, tensors: Any) -> list[Tensor]:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ExpressionError(
            f"{operator} needs a list of one or more tensors, not {tensors!r}",
            fix="write them as [A, B]",
            kind="wrong-type",
        )
    for x in tensors:
        check_tensor(operator, x)
    return list(tensors)


def several(value: Any) -> list[Any]:
    """Return the items of a list, a tuple or a NumPy array. Anything else is one item, and None is none."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [] if value is None else as_list(value)


def dimension_of(tensor: Tensor, axis: Any) -> int:
    """Return the number of a dimension, which may be given counting back from the end."""
    if not isinstance(axis, Integral | IntImm) or not -tensor.ndim <= int(axis) < tensor.ndim:
        what = f"{tensor.name} has {tensor.ndim} dimension(s), and no axis {axis!r}"
        raise ExpressionError(what, fix="give the number of a dimension, from 0 or back from -1", kind="bad-shape")
    return int(axis) % tensor.ndim


def dimensions_of(tensor: Tensor, axes: Any) -> list[int]:
    """Return the numbers of one or more dimensions, all distinct, in the order given."""
    dimensions = [dimension_of(tensor, axis) for axis in several(axes)]
    if len(set(dimensions)) < len(dimensions):
        raise ExpressionError(
            f"{axes!r} names a dimension of {tensor.name} twice", fix="name each dimension once", kind="bad-shape"
        )
    return dimensions


def reduced_dimensions(operator: str, tensor: Tensor, axis: Any) -> list[int]:
    """List the dimensions of a reduction, in rising order. None means all, and an empty list none."""
    check_tensor(operator, tensor)
    dimensions = list(range(tensor.ndim)) if axis is None else sorted(dimension_of(tensor, x) for x in several(axis))
    if len(set(dimensions)) < len(dimensions):
        raise ExpressionError(
            f"{operator} is given a dimension of {tensor.name} twice: {axis!r}",
            fix="name each dimension once",
            kind="bad-reduction",
        )
    return dimensions


def new_dimension(tensor: Tensor, axis: Any) -> int:
    """Return the number that a dimension has once it is inserted at `axis`, where -1 means last."""
    if not isinstance(axis, Integral | IntImm) or not -tensor.ndim - 1 <= int(axis) <= tensor.ndim:
        what = f"a new axis of {tensor.name} must be from {-tensor.ndim - 1} to {tensor.ndim}, not {axis!r}"
        raise ExpressionError(what, fix="use 0 for the front, or -1 for the back", kind="bad-shape")
    return int(axis) % (tensor.ndim + 1)


def check_shape(operator: str, tensor: Tensor, shape: Sequence[Any], fix: str = RESHAPE) -> None:
    check_tensor(operator, tensor)
    if tensor.ndim != len(shape) or any(
        differ(a, as_index(b, "an extent")) for a, b in zip(tensor.shape, shape, strict=True)
    ):
        what = f"{operator} needs {tensor.name} to have shape {list(shape)}, but it has {tensor.shape}"
        raise ExpressionError(what, fix=fix, kind="bad-shape")


def check_layout(operator: str, tensor: Tensor, layout: Any, letters: str) -> dict[str, Expr]:
    """Check that `layout` is `letters` in some order, one for each dimension, and return the extent of each."""
    if not isinstance(layout, str) or sorted(layout) != sorted(letters):
        raise ExpressionError(
            f"the layout must have the letters {letters}, not {layout!r}",
            fix="write each letter once, in the order of the dimensions",
            kind="unknown-name",
        )
    check_rank(operator, tensor, f"[{', '.join(layout)}]")
    return dict(zip(layout, tensor.shape, strict=True))


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ExpressionError(f"unknown {what} {value!r}", fix=suggest(value, choices), kind="unknown-name")


def check_not_negative(extent: Expr, what: str) -> Expr:
    """Refuse a negative extent. If the extent is symbolic, the call checks it."""
    value = Poly.of(extent).value
    if not (_assume.get()(extent >= 0, what) if value is None else value >= 0):
        raise ExpressionError(what, fix="change one of the sizes that it names", kind="bad-shape")
    return extent


def whole_number(value: Any, what: str, least: int | None = 1) -> int:
    """Read a number that must be known when the operator is declared."""
    if not isinstance(value, Integral | IntImm) or (least is not None and int(value) < least):
        wanted = "a constant whole number" if least is None else f"a constant whole number of at least {least}"
        raise ExpressionError(
            f"{what} must be {wanted}, not {value!r}",
            fix="pass such a Python int; a te.var or a float will not do",
            kind="bad-shape",
        )
    return int(value)


def real_number(value: Any, what: str) -> float:
    """Read a finite number that must be known when the operator is declared."""
    if not isinstance(number := getattr(value, "value", value), Real) or not abs(float(number)) < 2**63:
        raise ExpressionError(
            f"{what} must be a finite constant, not {value!r}", fix="pass a Python number", kind="wrong-type"
        )
    return float(number)


def share(extent: Expr, parts: Expr | int, what: str) -> Expr:
    """Divide an extent into equal parts. `what` is the complaint if they are known not to be equal."""
    rest = extent % parts
    if not (rest.value == 0 if isinstance(rest, IntImm) else _assume.get()(rest.equal(0), what)):
        raise ExpressionError(what, fix="choose a number that divides it", kind="bad-shape")
    return extent // parts


def wide_type(dtype: DType) -> DType:
    """Return the type for the steps of an operator. Halves would overflow, and be rounded at each."""
    return FLOAT32 if dtype in HALVES else dtype


def real_type(dtype: DType) -> DType:
    """Return the type for steps that need floats. Integers become the floats that hold them best."""
    return FLOAT64 if dtype.bits >= (64 if dtype.is_float else 32) else FLOAT32


def working_type(operator: str, tensor: Tensor) -> DType:
    """Refuse a tensor that is not of floats, and return the type for the steps of its operator."""
    check_tensor(operator, tensor)
    if not tensor.dtype.is_float:
        what = f"{operator} needs floats, but {tensor.name} is {tensor.dtype}"
        raise ExpressionError(what, fix='convert it with topi.cast(x, "float32")', kind="wrong-type")
    return wide_type(tensor.dtype)


def clamp(x: Any, least: Any, most: Any) -> Expr:
    return binary(Min, binary(Max, x, least), most)


def unless_empty(tensor: Tensor, value: Expr) -> Expr:
    """Guard `value`, which reads `tensor` at clamped indices, to be 0 if there is no element to clamp them to."""
    return if_then_else(all(True, *(extent > 0 for extent in tensor.shape)), value, const(0, value.dtype))


def replaced(items: Sequence[Any], position: int, *new: Any) -> list[Any]:
    """Copy a shape or a list of indices, with none, one or several items in the place of one."""
    return [*items[:position], *new, *items[position + 1 :]]


def check_rank(operator: str, tensor: object, layout: str) -> None:
    """Check that a tensor has the dimensions that `layout` names, as in "[m, k]"."""
    if not isinstance(tensor, Tensor) or tensor.ndim != layout.count(",") + 1:
        given = f"{tensor.name} has shape {tensor.shape}" if isinstance(tensor, Tensor) else f"it is given {tensor!r}"
        raise ExpressionError(
            f"{operator} needs a tensor of shape {layout}, but {given}",
            fix="reshape or transpose it to that layout",
            kind="bad-shape",
        )


def differ(a: Expr, b: Expr) -> bool:
    """Tell whether two extents differ whatever the sizes are."""
    value = (Poly.of(a) - Poly.of(b)).value
    return not _assume.get()(a.equal(b), f"the extents {a} and {b} must be equal") if value is None else value != 0


def simplified(extent: Expr) -> Expr:
    """Put an extent in its normal form, so that it does not grow from layer to layer and equal ones look alike."""
    return simplify_index(extent, Facts()) if extent.variables else extent


def per_direction(value: Any, what: str, least: int, lengths: tuple[int, ...] = (1, 2)) -> list[Expr]:
    """Read one number for all directions, or one for each, and repeat it to the longest of `lengths`.

    They may be symbolic.
    """
    parts = [as_index(x, what) for x in several(value)]
    if len(parts) not in lengths or any(isinstance(x, IntImm) and x.value < least for x in parts):
        wanted = f"{' or '.join(map(str, lengths))} number(s) of at least {least}"
        raise ExpressionError(
            f"{what} must be {wanted}, not {value!r}", fix="give one number for all directions, or one for each"
        )
    return parts * (max(lengths) // max(len(parts), 1))


def get_const_int(expr: Any) -> int:
    """Return a constant extent as a Python int."""
    return int(*get_const_tuple([as_index(expr, "a constant")]))


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """Return a shape with its constant extents as Python ints. Symbolic ones stay as they are."""
    extents = [*map(number_for_user, in_tuple)]
    values = ((x, Poly.of(x).value if isinstance(x, Expr) and x.dtype.is_integer else None) for x in extents)
    return tuple(x if value is None else value for x, value in values)


def ravel_index(indices: Sequence[Any], shape: Sequence[Any]) -> Expr:
    """Return an element's position in row-major order."""
    if len(indices) != len(shape):
        raise ExpressionError(
            f"{len(indices)} index(es) do not fit the shape {shape}",
            fix="give an index for each dimension",
            kind="index-count",
        )
    position: Expr = ZERO
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


def divisor_for(extent: Any) -> Any:
    """Return an extent that is safe to divide by. One of 0 has no index to find, and the division would be refused."""
    return 1 if Poly.of(as_index(extent, "an extent")).value == 0 else extent


def unravel_index(idx: Any, shape: Sequence[Any]) -> list[Any]:
    """Return the indices of the element at a position in row-major order."""
    inner = []
    for extent in reversed(shape[1:]):
        divisor = divisor_for(extent)
        idx, index = idx // divisor, idx % divisor
        inner.append(index)
    return [idx, *reversed(inner)] if len(shape) else []


def without_rewritten_layouts(operator: F) -> F:
    """Let an operator take the keywords by which TVM's tuners tell of a repacked weight, if they are empty."""

    @wraps(operator)
    def declare(*args: Any, **kwargs: Any) -> Any:
        for name in [x for x in kwargs if x.startswith(("auto_scheduler_", "meta_schedule_"))]:
            if kwargs.pop(name):
                what = f"tex does not have the layouts of TVM's tuners, so {name} must be empty"
                raise ExpressionError(what, fix="pass the weight in its usual layout", kind="not-supported")
        return operator(*args, **kwargs)

    return cast("F", declare)

"""Declaring a program: variables, axes, inputs and computed tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, overload

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.dtype import FLOAT32, INT32, as_dtype, as_vector_dtype
from tex.errors import ArgumentError, ExpressionError, ScheduleError, suggest
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor
from tex.te.tracing import trace_rule
from tex.tir import expr as e
from tex.tir.axis import BLOCK_TAGS, THREAD_TAGS, AxisKind, IterVar, Range, new_axis
from tex.tir.expr import Expr, ExprLike, Var
from tex.tir.indices import as_extent, as_shape

_current_tag = ContextVar("tag", default="")


def var(name: str = "tindex", dtype: object = "int32", span: object = None, *, hint: int | None = None) -> Var:
    """Declare a symbolic size, or a scalar argument.

    A call takes a size's value from the shapes of its arrays.

    Args:
        name: the name that printed programs, generated code and errors show.
        dtype: the type, such as "int32" or "float32".
        hint: a typical value of a size, for which automatic schedules are made. They are right for any other.
    """
    return Var(str(name), dtype) if hint is None else size_var(name, dtype, hint=hint)  # type: ignore[arg-type]


def size_var(name: str = "size", dtype: object = "int32", span: object = None, *, hint: int | None = None) -> Var:
    """Declare a variable that is never negative.

    Args:
        name: the name that printed programs, generated code and errors show.
        dtype: the type, such as "int32" or "float32".
        hint: a typical value of a size, for which automatic schedules are made. They are right for any other.
    """
    if hint is None:
        return e.SizeVar(str(name), as_dtype(dtype))
    if not as_dtype(dtype).is_integer or not isinstance(hint, Integral) or hint < 1:
        what = f"{name} is of type {as_dtype(dtype)}, and cannot have the hint {hint!r}"
        raise ArgumentError(what, fix="give an integer variable a whole number from 1 up", kind="wrong-type")
    return e.HintedSize(str(name), as_dtype(dtype), int(hint))


def const(value: Any, dtype: object = "int32", span: object = None) -> e.Const:
    """Make a number into an expression of a given type.

    Args:
        value: the number.
        dtype: the type, such as "int32" or "float32".
    """
    return e.const(value, dtype)


def _range(dom: object, name: str) -> Range:
    if isinstance(dom, Range):
        return dom
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise ExpressionError(
            f"the range of {name} must be a pair (begin, end), not {dom!r}",
            fix="write, for example, te.reduce_axis((0, n))",
            kind="bad-shape",
        )
    begin, end = (as_extent(limit, f"a limit of {name}") for limit in dom)
    extent = end if begin is e.ZERO else simplify_index(end - begin, Facts())
    return Range(begin, e.ZERO if isinstance(extent, e.IntImm) and extent.value < 0 else extent)


def reduce_axis(dom: Sequence[Any], name: str = "rv", thread_tag: str = "", span: object = None) -> IterVar:
    """Declare an axis to reduce over.

    Args:
        dom: the pair (begin, end). The axis runs up to but not including the end.
        name: the name that printed programs, generated code and errors show.
        thread_tag: accepted as in TVM, if it is empty.
    """
    if thread_tag:
        raise ArgumentError(f"the reduce axis {name} cannot have a thread tag", fix="bind its loop to a te.thread_axis")
    return new_axis(str(name), _range(dom, name), AxisKind.REDUCE)


def thread_axis(dom: Any = None, tag: str = "", name: str = "", span: object = None) -> IterVar:
    """Name a hardware index, for `bind` to give a loop to.

    Args:
        dom: the tag, as in `thread_axis("threadIdx.x")`; or a pair (begin, end). The bound loop gives the extent.
        tag: "blockIdx.x", "threadIdx.y" and so on, or "vthread" for virtual threads.
        name: the name of the loop's variable, by default the tag.
    """
    if isinstance(dom, str):
        dom, tag = None, dom
    tags = (*BLOCK_TAGS, *THREAD_TAGS, "vthread")
    if tag not in tags and tag not in ("cthread", "vthread.x", "vthread.y", "vthread.z"):
        raise ScheduleError(f"unknown thread tag {tag!r}", fix=suggest(tag, tags), kind="unknown-name")
    index = e.ThreadVar(str(name or tag), INT32, tag if tag in tags else "vthread")
    return IterVar(None if dom is None else _range(dom, tag), index, AxisKind.THREAD, tag)  # type: ignore[arg-type]


def placeholder(shape: Any, dtype: object = None, name: str = "placeholder") -> Tensor:
    """Declare an input tensor.

    Args:
        shape: the extent of each dimension: numbers, or expressions of `te.var`s.
        dtype: the type of the elements, by default "float32". It may be a vector, such as "float32x4".
        name: the name that printed programs, generated code and errors show.
    """
    element = FLOAT32 if dtype is None else as_vector_dtype(dtype)
    return PlaceholderOp(str(name), as_shape(shape, name), element).output(0)


@contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Tag each operation that is declared in a `with` block or a decorated function, unless it has a tag.

    Args:
        tag: the tag that they get.
    """
    token = _current_tag.set(str(tag))
    try:
        yield
    finally:
        _current_tag.reset(token)


def checked_labels(name: str, tag: object, attrs: object) -> tuple[str, Mapping[str, object] | None]:
    """Check the tag and the attrs of a new operation, and return them."""
    if not isinstance(attrs, Mapping | None):
        raise ExpressionError(
            f"the attrs of {name} must be a dict, not {attrs!r}", fix="pass a dict, or leave attrs out"
        )
    return str(tag or _current_tag.get()), attrs


@overload
def compute(
    shape: Any,
    fcompute: Callable[..., ExprLike],
    name: str = ...,
    tag: str = ...,
    attrs: Mapping[str, Any] | None = ...,
    varargs_names: Sequence[str] | None = ...,
) -> Tensor: ...
@overload
def compute(
    shape: Any, fcompute: Callable[..., Sequence[ExprLike]], name: str = ..., tag: str = ..., **options: Any
) -> tuple[Tensor, ...]: ...
def compute(  # type: ignore[misc]
    shape: Any,
    fcompute: Callable[..., ExprLike | Sequence[ExprLike]],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Declare a tensor by a rule for each element.

    The rule is called once, with a symbol for each index. One that gives a tuple declares a tuple of tensors.

    Args:
        shape: the extent of each dimension.
        fcompute: the rule, such as `lambda i, j: A[j, i]`. Its parameters name the axes.
        name: the name that printed programs, generated code and errors show.
        tag: a label by which a schedule function can recognise the operation.
        attrs: notes on the operation, as a dict. "import_c" has C code that it needs.
        varargs_names: names for the axes of a rule that takes `*indices`.
    """
    __tracebackhide__ = True  # IPython and pytest then go straight from the user's call to a mistake in the rule
    axes, body = trace_rule(name := str(name), shape, fcompute, varargs_names)
    op = ComputeOp(name, axes, body, *checked_labels(name, tag, attrs))
    return op.outputs[0] if op.num_outputs == 1 else op.outputs


def as_tensor(x: Any, name: str = "result") -> Any:
    """Make a tensor again of the expression that arithmetic on tensors with no dimensions gives."""
    return compute((), lambda: x, name) if isinstance(x, Expr) else x

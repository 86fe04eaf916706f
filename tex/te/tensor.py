"""Tensors, and the operations that produce them."""

# A tensor's operators give a tensor, where those of any other operand give an expression.
# mypy: disable-error-code="assignment, override"

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, cast

from tex.arith.poly import Poly
from tex.base.cached_property import cached_property
from tex.base.notebook_hooks import notebook_hook
from tex.dtype import DType
from tex.errors import ExpressionError, stage_in_code, user_line
from tex.te.moved_axes import Move, MovedAxes
from tex.te.tracing import trace_rule
from tex.tir.axis import IterVar
from tex.tir.buffer import SCOPES, Buffer
from tex.tir.expr import ONE, Expr, IntImm, Operand, ProducerLoad, Reduce, convert, is_in_rule
from tex.tir.indices import as_index, as_list
from tex.tir.node import Node, walk
from tex.tir.symbolic import FOR_TENSORS, Correcting

_OF_A_STAGE = {"split", "fuse", "tile", "reorder", "parallel", "vectorize", "unroll", "bind", "tensorize", "pragma"}


class _NoSuchPart(ExpressionError, AttributeError):
    """A part that an operation lacks, which is also the AttributeError that `hasattr` expects."""


class _NoLength(ExpressionError, TypeError):
    """The refusal of `len()`, which is also the TypeError that Python expects."""


class Operation:
    """A step of a program, which produces tensors.

    `layouts` has the shape and the dtype of each.
    """

    scan_axis: IterVar  # which only a scan has

    def __init__(
        self, name: str, layouts: Iterable[tuple[Sequence[Expr], DType]], tag: str, attrs: Mapping[str, Any] | None
    ) -> None:
        self.name, self.tag, self.attrs = name, tag, dict(attrs or {})
        self.outputs = tuple(Tensor(self, index, *layout) for index, layout in enumerate(layouts))
        self.span = user_line()

    @property
    def shape(self) -> tuple[Expr, ...]:
        """The shape of the first output."""
        return tuple(self.outputs[0].shape)

    @property
    def imported_code(self) -> tuple[str, ...]:
        """The attribute "import_c", one text or several. Any program that needs this operation includes them."""
        code = self.attrs.get("import_c", ())
        return (code,) if isinstance(code, str) else tuple(code)

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    def output(self, index: int) -> Tensor:
        if index not in range(self.num_outputs):
            raise ExpressionError(
                f"{self.name} has {self.num_outputs} output(s), and no output {index!r}",
                fix="number the outputs from 0",
            )
        return self.outputs[index]

    @property
    def input_tensors(self) -> list[Tensor]:
        return []

    @property
    def root_axes(self) -> list[IterVar]:
        """The loops that a schedule starts from."""
        return []

    @property
    def axis(self) -> list[IterVar]:
        raise self._lacks("axis")

    @property
    def reduce_axis(self) -> list[IterVar]:
        raise self._lacks("reduce_axis")

    @property
    def body(self) -> list[Expr]:
        raise self._lacks("body")

    def _lacks(self, part: str) -> ExpressionError:
        return _NoSuchPart(
            f"{self.name} has no {part}, as it is not made by te.compute",
            fix="ask a tensor that te.compute made, such as one that reads it",
        )

    def same_as(self, other: object) -> bool:
        return self is other

    _repr_latex_ = notebook_hook("formulas:formula_latex")


class PlaceholderOp(Operation):
    """The operation of an input, which `te.placeholder` declares."""

    strides: tuple[Expr, ...] | None = None  # in elements, of one that is not contiguous

    def __init__(self, name: str, shape: Sequence[Expr], dtype: DType) -> None:
        super().__init__(name, [(shape, dtype)], "", None)
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"placeholder({self.name}, shape={list(self.shape)}, dtype={self.dtype})"


class ComputeOp(Operation):
    """The operation that `te.compute` declares.

    Each element is `body` at its own values of `axis`. In a reduction, each body is a part of one Reduce.
    """

    def __init__(
        self,
        name: str,
        axis: Sequence[IterVar],
        body: Sequence[Expr],
        tag: str = "",
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        shape = [x.dom.extent for x in axis]
        super().__init__(name, [(shape, part.dtype) for part in body], tag, attrs)
        self._axis, self._body = tuple(axis), tuple(body)
        self.reduction = body[0] if isinstance(body[0], Reduce) else None
        self.move: Move | None = None  # by which a primitive made these axes of others

    @property
    def axis(self) -> list[IterVar]:
        return list(self._axis) if self.move is None else MovedAxes(self._axis, "axes", self.move)

    @property
    def reduce_axis(self) -> list[IterVar]:
        axes = () if self.reduction is None else self.reduction.axis
        return list(axes) if self.move is None else MovedAxes(axes, "reduce axes", self.move)

    @property
    def body(self) -> list[Expr]:
        return list(self._body)

    @property
    def root_axes(self) -> list[IterVar]:
        return self.axis + self.reduce_axis

    @property
    def expressions(self) -> list[Expr]:
        """All that is evaluated to compute an element: the body, and the limits of the reduce axes."""
        return [*self._body, *(limit for axis in self.reduce_axis for limit in axis.dom)]

    @cached_property
    def _inputs(self) -> tuple[Tensor, ...]:
        return tuple({read_tensor(read): None for part in self.expressions for read in reads_in(part)})

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(self._inputs)

    def with_body(self, body: Sequence[Expr], axis: Sequence[IterVar] | None = None) -> ComputeOp:
        """Make a rewritten copy, which still points at the line that declared this one."""
        rewritten = ComputeOp(self.name, self._axis if axis is None else axis, body, self.tag, self.attrs)
        rewritten.span, rewritten.move = self.span, self.move if axis is None else None
        return rewritten

    def __repr__(self) -> str:
        return f"compute({self.name}, axis=[{', '.join(x.name for x in self._axis)}], body={self.body})"


def _own_indices(shape: Sequence[Expr], indices: Sequence[Expr]) -> list[Expr | int]:
    """Return where an operand of this shape is read, for the element of the result at `indices`."""
    last = indices[len(indices) - len(shape) :]
    return [0 if _is_one(extent) else index for extent, index in zip(shape, last, strict=True)]


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, IntImm) and extent.value == 1


def _common_shape(tensors: Sequence[Tensor]) -> list[Expr]:
    shape: list[Expr] = [ONE] * max(len(tensor.shape) for tensor in tensors)
    for tensor in tensors:
        for dimension, extent in enumerate(tensor.shape, len(shape) - len(tensor.shape)):
            if _is_one(shape[dimension]):
                shape[dimension] = extent
            elif not _is_one(extent) and (Poly.of(extent) - Poly.of(shape[dimension])).value != 0:
                raise ExpressionError(
                    f"cannot broadcast {' with '.join(f'{x.name} {x.shape}' for x in tensors)}",
                    why=f"the extents {shape[dimension]} and {extent} are not known to be equal, and neither is 1",
                    fix="give them equal extents, with one te.var for a symbolic size, or reshape one",
                    kind="bad-shape",
                )
    return shape


def broadcast(name: str, function: Callable[..., Any], *operands: Any) -> Tensor:
    """Declare the tensor of `function` on the operands' elements. Numbers and expressions go to it as they are."""
    for operand in (x for x in operands if not isinstance(x, Tensor)):
        convert(operand)  # only to refuse the rest: a number must keep its precision until it meets a dtype
    shape = _common_shape([x for x in operands if isinstance(x, Tensor)])

    def rule(*indices: Expr) -> Any:
        return function(*(x(*_own_indices(x.shape, indices)) if isinstance(x, Tensor) else x for x in operands))

    axes, body = trace_rule(name, shape, rule, [f"ax{dimension}" for dimension in range(len(shape))])
    return ComputeOp(name, axes, body, "broadcast").output(0)


def _elementwise(name: str, function: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Apply an operator to whole tensors, which declares a new one.

    Inside a rule, or with no dimensions, a tensor stands for its one element.
    """
    if is_in_rule.get() or not any(isinstance(x, Tensor) and x.ndim for x in operands):
        return function(*(x.as_expr() if isinstance(x, Tensor) else x for x in operands))
    return broadcast(f"T_{name}", function, *operands)


def _operator(name: str, function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *operands: _elementwise(name, function, *operands)


def _operators(name: str, function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    return _operator(name, function), lambda self, other: _elementwise(name, function, other, self)


class Tensor(Operand, Correcting):
    """One output of an operation.

    There is one object for each, so tensors compare by identity. The other operators broadcast, and give a tensor.
    """

    __add__, __radd__ = _operators("add", operator.add)
    __sub__, __rsub__ = _operators("subtract", operator.sub)
    __mul__, __rmul__ = _operators("multiply", operator.mul)
    __truediv__, __rtruediv__ = _operators("divide", operator.truediv)
    __floordiv__, __rfloordiv__ = _operators("floor_divide", operator.floordiv)
    __mod__, __rmod__ = _operators("floor_mod", operator.mod)
    __pow__, __rpow__ = _operators("power", operator.pow)
    __and__, __rand__ = _operators("bitwise_and", operator.and_)
    __or__, __ror__ = _operators("bitwise_or", operator.or_)
    __xor__, __rxor__ = _operators("bitwise_xor", operator.xor)
    __lshift__, __rlshift__ = _operators("left_shift", operator.lshift)
    __rshift__, __rrshift__ = _operators("right_shift", operator.rshift)
    __lt__, __le__ = _operator("less", operator.lt), _operator("less_equal", operator.le)
    __gt__, __ge__ = _operator("greater", operator.gt), _operator("greater_equal", operator.ge)
    __neg__, __pos__ = _operator("negative", operator.neg), _operator("positive", operator.pos)
    __abs__, __invert__ = _operator("abs", abs), _operator("bitwise_not", operator.invert)

    def __init__(self, op: Operation, value_index: int, shape: Sequence[Expr], dtype: DType) -> None:
        self.op, self.value_index, self._shape, self.dtype = op, value_index, tuple(shape), dtype
        self.is_element = not shape

    @property
    def name(self) -> str:
        return self.op.name if self.op.num_outputs == 1 else f"{self.op.name}.v{self.value_index}"

    @property
    def shape(self) -> list[Expr]:
        return list(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def __call__(self, *indices: object) -> Expr:
        if len(indices) != self.ndim:
            raise ExpressionError(
                f"{self.name} has {self.ndim} dimension(s), but it is read with {len(indices)} index(es)",
                why=f"its shape is {self.shape}",
                fix="give one index for each dimension" + ("" if indices else "; topi's functions take whole tensors"),
                kind="index-count",
            )
        if any(isinstance(index, slice) or index is None or index is ... for index in indices):
            raise ExpressionError(f"{self.name} cannot be sliced", fix="read single elements inside te.compute")
        return ProducerLoad(self, tuple(as_index(index, f"an index of {self.name}") for index in indices))

    def __getitem__(self, indices: object) -> Expr:
        return TensorSlice(self, ())[indices]

    def __setitem__(self, indices: object, value: object) -> NoReturn:
        raise ExpressionError(
            f"the elements of {self.name} cannot be assigned",
            fix="declare a new tensor with te.compute, whose rule returns each element",
        )

    def __iter__(self) -> Any:
        raise ExpressionError(
            f"{self.name} is one tensor, not a sequence", fix=f"assign it to one name, or index it as in {self.name}[i]"
        )

    def __len__(self) -> NoReturn:
        raise _NoLength(f"{self.name} is a tensor, and has no len()", fix=f"use {self.name}.shape[0]")

    def as_expr(self) -> Expr:
        return self()

    def _advice_for(self, name: str) -> str:
        if name in _OF_A_STAGE or name.startswith("compute_"):
            return f"a schedule's stage has it: write {stage_in_code(self.name)}.{name}(...)"
        if name in (*SCOPES, "rf"):
            maker = "rfactor" if name == "rf" else "cache_read or cache_write"
            own = f"{self.name}.{name}"
            return f"{own} names the tensor that {maker} returned: use that, or {stage_in_code(own)} for its stage"
        if name in FOR_TENSORS and self.ndim:
            return f"use {FOR_TENSORS[name].format(x=self.name)}"
        return super()._advice_for(name)

    def astype(self, dtype: object, span: object = None) -> Tensor:
        return _elementwise("cast", lambda x: x.astype(dtype), self)

    def __eq__(self, other: Any) -> Any:
        return self is other if isinstance(other, Tensor) or self.ndim else super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        return self is not other if isinstance(other, Tensor) or self.ndim else super().__ne__(other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return True

    def same_as(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, op.name={self.op.name})"

    _repr_latex_ = notebook_hook("formulas:formula_latex")


class TensorSlice(Operand, Correcting):
    """A tensor with only its first indices: `A[i]` on its way to `A[i][j]`."""

    def __init__(self, tensor: Tensor, indices: tuple[object, ...]) -> None:
        self.tensor, self.indices, self.dtype = tensor, indices, tensor.dtype

    def __getitem__(self, more: object) -> Expr:
        indices = (*self.indices, *as_list(more))
        if len(indices) < self.tensor.ndim:
            return cast(Expr, TensorSlice(self.tensor, indices))  # whose only use is to take the other indices
        return self.tensor(*indices)

    def __iter__(self) -> Any:
        return iter(self.tensor)

    def as_expr(self) -> Expr:
        return self.tensor(*self.indices)

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"


def reads_in(root: Node) -> list[ProducerLoad]:
    return [node for node in walk(root, lambda x: not x.reads) if isinstance(node, ProducerLoad)]


def read_tensor(read: ProducerLoad) -> Tensor:
    assert isinstance(read.producer, Tensor)
    return read.producer


def strides_of(tensor: Tensor) -> tuple[Expr, ...] | None:
    return tensor.op.strides if isinstance(tensor.op, PlaceholderOp) else None


def offset_of(read: ProducerLoad) -> Expr:
    """Return how many elements the one that is read lies from its tensor's start."""
    x = read_tensor(read)
    return Buffer(x.name, x.dtype, tuple(x.shape), strides=strides_of(x)).offset(read.indices)


def producers_first(outputs: Iterable[Operation]) -> list[Operation]:
    """List the operations that `outputs` need, and themselves, each after all that it reads."""
    order: dict[Operation, None] = {}
    stack = [(op, False) for op in reversed(list(outputs))]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            order[op] = None
        elif op not in order:
            stack += [(op, True), *((tensor.op, False) for tensor in reversed(op.input_tensors))]
    return list(order)

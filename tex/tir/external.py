"""What a program says to code outside it: calls of C and of registered Python functions, and pointers into buffers."""

from __future__ import annotations

import operator
import re
from functools import reduce
from typing import Any

from tex.dtype import BFLOAT16, FLOAT32, HANDLE, INT32, INT64, UINT32, DType, as_dtype
from tex.errors import ExpressionError
from tex.tir.expr import BufferLoad, Call, Expr, Index, Op, StringImm, cast, const, convert
from tex.tir.vectors import lane_of


class Address(BufferLoad):
    """A pointer to an element. It is a load to the passes, so that it follows its buffer wherever that moves."""

    access: str = "rw"  # what its holder may do: "r", "w" or "rw"; empty until the buffer is known to be an input

    def _infer_dtype(self) -> DType:
        return HANDLE

    def _summarize(self, values: tuple[object, ...]) -> None:
        super()._summarize(values)
        vars(self)["calls_out"] = True


class ArrayView(Expr):
    """An array as a registered function is given it. The strides count elements."""

    start: Address
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    def _infer_dtype(self) -> DType:
        return HANDLE


class ExternCall(Call):
    """A call of a C function. Unless it is pure, it counts as a read, which no pass moves or drops."""

    is_pure: bool = False

    def _summarize(self, values: tuple[object, ...]) -> None:
        super()._summarize(values)
        vars(self).update(reads=self.reads or not self.is_pure, calls_out=True)

    @property
    def op(self) -> Op:
        return Op("tir.call_pure_extern" if self.is_pure else "tir.call_extern")


class PackedCall(ExternCall):
    """A call of the function that is registered under this name when the program runs."""

    @property
    def op(self) -> Op:
        return Op("tir.tvm_call_packed")


class ImpureIntrinsic(ExternCall):
    """An intrinsic with effects, such as an atomic addition. A rule must turn it into a call of C."""

    @property
    def op(self) -> Op:
        return Op(f"tir.{self.name}")


def _argument(value: Any) -> Expr:
    if isinstance(value, str):
        return StringImm(value)
    if hasattr(value, "access_ptr"):
        return value.access_ptr("")  # type: ignore[no-any-return]
    if hasattr(value, "op") and hasattr(value, "ndim") and value.ndim:
        fix = "use te.extern, whose function is given a buffer for each tensor"
        raise ExpressionError(f"the tensor {value.name} has no memory to pass", fix=fix, kind="wrong-type")
    x = convert(value)
    if x.dtype.lanes > 1:
        return _as_word(x)
    return cast(x, FLOAT32) if x.dtype is BFLOAT16 else x  # C has no such number


def _as_word(vector: Expr) -> Expr:
    """Pack a vector of small integers into one of 32 bits, the first lowest, as CUDA's __dp4a takes them."""
    dtype = vector.dtype
    if not dtype.is_integer or dtype.itemsize != 4:
        fix = 'pass a pointer, from buffer.access_ptr("r")'
        raise ExpressionError(f"a C function cannot be given a {dtype}", fix=fix, kind="wrong-type")
    unsigned = as_dtype(f"uint{dtype.bits}")
    lanes = (lane_of(vector, const(n)).astype(unsigned).astype(UINT32) << n * dtype.bits for n in range(dtype.lanes))
    return cast(reduce(operator.or_, lanes), INT32 if dtype.kind == "int" else UINT32)


def _extern(dtype: object, name: object, args: tuple[Any, ...], is_pure: bool) -> Expr:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", name, re.ASCII):
        fix = 'the dtype of the result comes first, as in call_extern("int32", "my_function", ...)'
        raise ExpressionError(f"{name!r} is not the name of a C function", fix=fix, kind="wrong-type")
    result = HANDLE if dtype == "handle" else INT32 if dtype in ("", "void", None) else as_dtype(dtype)
    return ExternCall(result, name, tuple(map(_argument, args)), is_pure)


def call_extern(dtype: object, func_name: str, *args: Any, span: object = None) -> Expr:
    """Call a C function, whose code the pragmas import_c and import_llvm bring in.

    Args:
        dtype: the type that it returns.
        func_name: the function's name.
        args: numbers, expressions, texts and buffers. A buffer is passed as a pointer.
    """
    return _extern(dtype, func_name, args, is_pure=False)


def call_pure_extern(dtype: object, func_name: str, *args: Any, span: object = None) -> Expr:
    """Call a C function whose result depends on its arguments alone.

    Args:
        dtype: the type that it returns.
        func_name: the function's name.
        args: numbers, expressions, texts and buffers. A buffer is passed as a pointer.
    """
    return _extern(dtype, func_name, args, is_pure=True)


def call_packed(name: str, *args: Any, span: object = None) -> Expr:
    """Call a function from `tex.register_func`.

    Args:
        name: the name that it is registered under.
        args: numbers, expressions, texts and buffers. A buffer is passed as an array.
    """
    if not isinstance(name, str):
        raise ExpressionError(
            f"call_packed takes a registered name first, not {name!r}",
            fix="pass the name that tex.register_func gave the function",
            kind="wrong-type",
        )
    return PackedCall(INT32, name, tuple(_array(x) if hasattr(x, "access_ptr") else _argument(x) for x in args), False)


def _array(buffer: Any) -> ArrayView:
    shape, strides = (tuple(Index(INT64, x) for x in part) for part in (buffer.shape, buffer.element_strides))
    return ArrayView(buffer.access_ptr(""), shape, strides)


def address_of(element: Any, span: object = None) -> Expr:
    """Make a pointer to an element of a buffer.

    Args:
        element: the element, as in `address_of(A[i])`.
    """
    if not isinstance(element, BufferLoad):
        raise ExpressionError(
            f"{element!r} is not an element of a buffer",
            fix="pass one such as buffer.vload(indices)",
            kind="wrong-type",
        )
    return Address(element.buffer, element.indices, None, "")

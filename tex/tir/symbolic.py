"""What Python, NumPy and PyTorch are told when they take an expression for a number, a sequence or an array."""

from __future__ import annotations

import operator
import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

from tex.errors import ExpressionError, no_attribute

if TYPE_CHECKING:
    from tex.dtype import DType
    from tex.tir.expr import Expr
    from tex.tir.tracing import Trace

tracing: ContextVar[Trace | None] = ContextVar("tracing", default=None)  # in which sizes do have values

_REFLECTED = {"add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "power": "rpow"}
_REFLECTED |= {"floor_divide": "rfloordiv", "remainder": "rmod", "left_shift": "rlshift", "right_shift": "rrshift"}
_REFLECTED |= {"bitwise_and": "rand", "bitwise_or": "ror", "bitwise_xor": "rxor", "equal": "eq", "not_equal": "ne"}
_REFLECTED |= {"less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le"}
_NUMPY_SPELLINGS = {"maximum": "max", "minimum": "min", "absolute": "abs", "rint": "nearbyint", "logical_and": "all"}
_NUMPY_SPELLINGS |= {"logical_or": "any", "where": "if_then_else", "pow": "power"}

AS_AN_ARGUMENT = "a tensor that is indexed or trained must be an argument: write def f(x, w), and call f(x, self.w)"
OF_AN_ARRAY = f"{AS_AN_ARGUMENT}. Outside an operator, declare it with te.placeholder"

# How to write what NumPy and PyTorch do to a whole tensor.
FOR_TENSORS = {
    name: spelling.replace("@", name)
    for names, spelling in {
        "sum mean prod max min argmax argmin cumsum cumprod squeeze": "topi.@({x}, axis=1)",
        "abs exp log sqrt rsqrt sigmoid erf sin cos tan tanh floor ceil round": "topi.@({x})",
        "relu softmax log_softmax": "topi.nn.@({x})",
        "T t transpose permute": "topi.transpose({x})",
        "reshape view": "topi.reshape({x}, shape)",
        "unsqueeze expand_dims": "topi.expand_dims({x}, axis=0)",
        "clamp clip": "topi.clip({x}, low, high)",
        "matmul mm": "topi.matmul({x}, y)",
        "cat concatenate": "topi.concatenate([{x}, y], axis=0)",
        "where": "topi.where(condition, a, b)",
        "size": "{x}.shape[0]",
        "dim": "{x}.ndim",
        "to float": '{x}.astype("float32")',
    }.items()
    for name in names.split()
}
_FOR_ELEMENTS = {"relu": "te.max(x[i], 0)", **dict.fromkeys(["clamp", "clip"], "te.min(te.max(x[i], low), high)")}


class NotANumber(ExpressionError, TypeError):
    """A use of an expression as a number, which is also the TypeError that Python expects of a failed `int()`."""


class OpenNumber:
    """A Python number that becomes an argument of the kernel, and no constant, where it meets an expression."""

    def as_type(self, dtype: DType) -> Expr:
        raise NotImplementedError

    def as_exponent(self) -> Any:
        raise NotImplementedError


class _TorchRefusal:
    """The `__torch_function__` of a value that is never a number. A size has none, so `torch.ones(A.shape)` works."""

    def __get__(self, value: Symbolic | None, owner: type) -> Any:
        if value is not None and value._may_be_a_number:
            raise AttributeError("__torch_function__")

        def refuse(function: Any, types: object, args: Any = (), named: object = None) -> NoReturn:
            name = getattr(function, "__name__", "")
            if name == "__getitem__":
                raise foreign_index(f"`{value}`")
            raise NotANumber(
                f"PyTorch's {name} needs numbers, and the value of `{value}` is known only when the kernel runs",
                fix=value._advice_for(name) or "use Python's operators, and the functions of tex.te and tex.topi",  # type: ignore[union-attr]
                kind="not-a-number",
            )

        return refuse


def foreign_index(index: str) -> NotANumber:
    """Make the refusal of an array of NumPy's or of a framework's that a rule indexes."""
    what = f"an array that is no tensor of tex's cannot be indexed by {index}"
    return NotANumber(what, why="the index is known only when the kernel runs", fix=OF_AN_ARRAY, kind="not-a-number")


class Symbolic:
    """A value that is known only when the kernel runs."""

    __torch_function__ = _TorchRefusal()

    @property
    def _may_be_a_number(self) -> bool:
        return False

    def _advice_for(self, name: str) -> str:
        """Say what to write for a function or a method of NumPy's or PyTorch's, if tex has its like."""
        return spelling_of(name)

    def as_expr(self) -> Expr:
        raise NotImplementedError

    def _as_number(self) -> Any:
        if (trace := tracing.get()) and (value := trace.number_of(self.as_expr())) is not None:
            return value
        raise NotANumber(
            f"`{self.as_expr()}` is not a Python number: its value is known only when the kernel runs",
            fix="use .astype(dtype) to convert it, te.exp and its kin for math, and te.reduce_axis to loop over it",
            kind="not-a-number",
        )

    def __int__(self) -> int:
        return int(self._as_number())

    def __float__(self) -> float:
        return float(self._as_number())

    def __index__(self) -> int:
        return operator.index(self._as_number())

    def __getitem__(self, index: object) -> Expr:
        raise NotANumber(
            f"`{self.as_expr()}` is one number: it takes no index",
            fix="only a tensor does; a rule has one parameter for each index, unless it takes *indices",
            kind="index-count",
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: object) -> Any:
        """Answer NumPy, which asks here for `np.float32(2) * x`, as well as for `np.exp(x)`."""
        reflected = _REFLECTED.get(ufunc.__name__)
        if reflected and method == "__call__" and not options and inputs[1] is self:
            other = inputs[0].item() if getattr(inputs[0], "shape", None) == () else inputs[0]
            if (result := getattr(self, f"__{reflected}__")(other)) is not NotImplemented:
                return result
            if reflected in ("eq", "ne"):
                return reflected == "ne"
        raise NotANumber(
            f"np.{ufunc.__name__} needs numbers, and the value of `{self}` is known only when the kernel runs",
            fix=spelling_of(ufunc.__name__) or "use Python's operators, and the functions of tex.te",
            kind="not-a-number",
        )

    def __round__(self, ndigits: int | None = None) -> float:
        return round(float(self), ndigits)


class Correcting(Symbolic):
    """Something that names what its user meant by an attribute that it lacks.

    Expressions are not of this class, since a `__getattr__` slows the reading of every attribute, and so every pass.
    """

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name):
            raise no_attribute(self, name, self._advice_for)


class LackingMethod:
    """Stands where NumPy or PyTorch has a method, and te has a function instead."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        if instance is None:
            raise AttributeError(self._name)
        raise no_attribute(instance, self._name, spelling_of)


def spelling_of(name: str) -> str:
    """Return the advice to use te's function, or else topi's, for this function or method of NumPy's or PyTorch's."""
    own = _NUMPY_SPELLINGS.get(name, name.replace("arc", "a", 1) if name.startswith("arc") else name)
    if own in getattr(sys.modules.get("tex.te"), "__all__", ()):
        return f"use te.{own}(...)"
    ways = [f"{_FOR_ELEMENTS[name]} for an element"] if name in _FOR_ELEMENTS else []
    ways += [f"{FOR_TENSORS[name].format(x='x')} for a whole tensor"] if name in FOR_TENSORS else []
    return f"use {', or '.join(ways)}" if ways else ""

"""Expressions: the grammar, and the Python operators that build it.

Expressions are interned, so `a is b` compares structure. `a == b` builds a condition, whose truth value in Python is
`a is b`. A node's own constructor builds just that node; the operators also promote and fold.

Integer arithmetic is of two sorts. *Index* arithmetic is exact: subscripts, loop bounds, what an `Index` holds, and
comparisons that read no tensor. Its widths mean nothing until a late pass picks one. All other arithmetic is on
*values*, and wraps as NumPy's does.
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
from collections.abc import Callable, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NoReturn, Protocol, Self, TypeAlias

from tex.dtype import BOOL, FLOAT32, HALVES, HANDLE, INT32, INT64, UINT64, DType, as_dtype, as_vector_dtype, promote
from tex.errors import ExpressionError, warn
from tex.tir.node import N, Node, rewrite, substitute
from tex.tir.symbolic import OF_AN_ARRAY, LackingMethod, NotANumber, OpenNumber, Symbolic, tracing

if TYPE_CHECKING:
    from typing import Any  # only here, as in TVM this module has an Any of its own

    from tex.tir.axis import IterVar
    from tex.tir.buffer import Buffer

ExprLike: TypeAlias = "Operand | float"
_Operator: TypeAlias = Callable[["Operand", ExprLike], "Expr"]

is_in_rule = ContextVar("is_in_rule", default=False)  # whether te.compute is calling the user's function
_serials = itertools.count(1)


def _operators(kind: str) -> tuple[_Operator, _Operator]:
    """Make a Python operator and its reflection, which build the node class of that name."""
    return _both_ways(lambda a, b: binary(globals()[kind], a, b))


def _both_ways(build: Callable[[ExprLike, ExprLike], Expr]) -> tuple[_Operator, _Operator]:
    def apply(a: ExprLike, b: ExprLike) -> Any:
        if _is_element(a) and _is_element(b):
            return build(a, b)
        _check_may_meet(a, b)
        _check_may_meet(b, a)
        return NotImplemented

    return (lambda self, other: apply(self, other)), (lambda self, other: apply(other, self))


def _equality(kind: str) -> _Operator:
    """Make `==` or `!=`, which must accept anything, as in `x in [None, y]`."""

    def apply(a: ExprLike, b: ExprLike) -> Any:
        return binary(globals()[kind], a, b) if _is_element(a) and _is_element(b) else NotImplemented

    return apply


def _check_may_meet(x: object, other: object) -> None:
    """Refuse None and containers as operands, but for `[0] * extent`. Other classes may have operators of their own."""
    if isinstance(other, Operand) or (isinstance(x, IntImm) and isinstance(other, Sequence)):
        return
    if other is None or isinstance(other, Sized):
        raise NotANumber(
            f"cannot combine `{x}` with {'None' if other is None else f'this {type(other).__name__}'}",
            fix=OF_AN_ARRAY if hasattr(other, "shape") else "use a number or an expression",
            kind="wrong-type",
        )


class Operand(Symbolic):
    """Anything that can stand in an expression: an expression itself, an axis, or a tensor with no dimensions."""

    is_element = True  # not so a tensor with dimensions, which has operators of its own

    __add__, __radd__ = _operators("Add")
    __sub__, __rsub__ = _operators("Sub")
    __mul__, __rmul__ = _operators("Mul")
    __truediv__, __rtruediv__ = _both_ways(lambda a, b: _divide(a, b))
    __pow__, __rpow__ = _both_ways(lambda a, b: power(a, b))
    __floordiv__, __rfloordiv__ = _operators("FloorDiv")
    __mod__, __rmod__ = _operators("FloorMod")
    __and__, __rand__ = _operators("BitAnd")
    __or__, __ror__ = _operators("BitOr")
    __xor__, __rxor__ = _operators("BitXor")
    __lshift__, __rlshift__ = _operators("ShiftLeft")
    __rshift__, __rrshift__ = _operators("ShiftRight")
    __lt__, __gt__ = _operators("LT")[0], _operators("GT")[0]
    __le__, __ge__ = _operators("LE")[0], _operators("GE")[0]
    __eq__, __ne__ = _equality("EQ"), _equality("NE")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return self * const(-1, self.as_expr().dtype, wrap=True)

    def __pos__(self) -> Expr:
        return self.as_expr()

    def __abs__(self) -> Expr:
        x = self.as_expr()
        if x.dtype.is_float:
            return Call(x.dtype, "fabs", (x,))
        return binary(Max, x, -x) if x.dtype.kind == "int" else x

    def __invert__(self) -> Expr:
        x = self.as_expr()
        return negate(x) if x.dtype is BOOL else x ^ const(-1, x.dtype, wrap=True)

    def equal(self, other: ExprLike, span: object = None) -> Expr:
        return binary(EQ, self, other)

    def astype(self, dtype: object, span: object = None) -> Expr:
        return cast(self, as_vector_dtype(dtype))

    def __bool__(self) -> bool:
        match x := self.as_expr():
            case Const(_, value):
                return bool(value)
            case _ if (trace := tracing.get()) and (answer := trace.truth_of(x)) is not None:
                return answer
            case EQ(a, b) | NE(a, b) if a is b or not _varies_in_rule(x):
                return (a is b) == isinstance(x, EQ)
        raise ExpressionError(
            f"`{x}` has no truth value until the kernel runs",
            why="Python's if, and, or, not, min, max and chained comparisons all need one now",
            fix="use te.if_then_else(condition, a, b), te.all, te.any, te.min or te.max",
            kind="no-truth-value",
        )


def _varies_in_rule(x: Expr) -> bool:
    """Tell whether `x` differs between the elements of a rule, where `if i == 0` must not be quietly false."""
    return is_in_rule.get() and not x._may_be_a_number


class Expr(Node, Operand):
    interned: ClassVar[bool] = True

    if TYPE_CHECKING:

        @property
        def dtype(self) -> DType: ...

    else:
        abs, exp, log, sqrt, rsqrt, sigmoid, erf, sin, cos, tan, tanh = (LackingMethod() for _ in range(11))
        floor, ceil, round, trunc, isnan, sum, min, max, minimum, maximum = (LackingMethod() for _ in range(10))
        relu, mean, pow, clamp, clip = (LackingMethod() for _ in range(5))

    @property
    def _may_be_a_number(self) -> bool:
        return not (self.reads or any(isinstance(var, AxisVar) for var in self.variables))

    def _infer_dtype(self) -> DType:
        return self.dtype

    def _summarize(self, values: tuple[object, ...]) -> None:
        Node._summarize(self, values)
        self.__dict__["dtype"] = self._infer_dtype()

    def as_expr(self) -> Expr:
        return self


# Leaves


class Var(Expr):
    """A size, a scalar argument or a loop index. Two with one name are distinct."""

    interned: ClassVar[bool] = False
    name: str
    dtype: DType

    if TYPE_CHECKING:

        @property
        def serial(self) -> int:
            """A number that grows with each variable made. It gives terms an order that is the same in every run."""

    def _summarize(self, values: tuple[object, ...]) -> None:
        dtype, variables = HANDLE if self.dtype == "handle" else as_dtype(self.dtype), frozenset([self])
        vars(self).update(
            dtype=dtype, serial=next(_serials), children=(), variables=variables, reads=False, calls_out=False
        )


class SizeVar(Var):
    """A variable that is never negative."""


class HintedSize(SizeVar):
    """A size with a typical value, for which schedules are made. They are right for any other."""

    hint: int


class ProvisionalSize(HintedSize):
    """A size that is a variable for a framework's sake. Kernels take it for a number until it changes."""


class AxisVar(Var):
    """The index of a spatial or a reduce axis."""


class ThreadVar(Var):
    """A hardware index such as threadIdx.x, or a virtual thread."""

    tag: str

    @property
    def level(self) -> str:
        """The level of the index: blockIdx, threadIdx or vthread."""
        return self.tag.partition(".")[0]


class Const(Expr):
    """A number. It hashes, compares and converts by value."""

    dtype: DType
    value: Any

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        return None if isinstance(values[0], DType) else tuple(const(values[1], values[0]).fields())

    __iter__ = None  # or `__getitem__` would make NumPy take an extent for a sequence

    def __hash__(self) -> int:
        return hash(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)


class IntImm(Const):
    """An integer or a truth value."""

    def __index__(self) -> int:
        return int(self.value)


class FloatImm(Const):
    pass


class StringImm(Expr):
    """Text, for external code and pragmas."""

    value: str

    def _infer_dtype(self) -> DType:
        return HANDLE


# Operations on two operands of one type


class Binary(Expr):
    a: Expr
    b: Expr
    symbol: ClassVar[str]
    evaluate: ClassVar[Callable[[Any, Any], Any]]  # on Python numbers

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        a, b = values
        if not isinstance(a, Expr) or not isinstance(b, Expr):
            return unify(a, b)
        # Index arithmetic mixes widths on purpose.
        return unify(a, b) if a.dtype is not b.dtype and (a.dtype.is_float or b.dtype.is_float) else None

    def _infer_dtype(self) -> DType:
        return self.a.dtype

    def _rebuilt(self, children: Sequence[Any]) -> Self:
        return type(self)(*children)


def _truncated(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return a / b if b else a * math.copysign(math.inf, b)
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


class Add(Binary):
    symbol, evaluate = "+", operator.add


class FusedAdd(Add):
    """A sum whose second operand is a product that need not be rounded first."""


class Sub(Binary):
    symbol, evaluate = "-", operator.sub


class Mul(Binary):
    symbol, evaluate = "*", operator.mul


class Div(Binary):
    """Division as in C. Like the three below, on integers it gives 0 for a divisor of 0, as NumPy does."""

    symbol, evaluate = "/", _truncated


class Mod(Binary):
    symbol, evaluate = "truncmod", lambda a, b: b and a - b * _truncated(a, b)


class FloorDiv(Binary):
    symbol, evaluate = "//", lambda a, b: b and a // b


class FloorMod(Binary):
    symbol, evaluate = "%", lambda a, b: b and a % b


class PlainDiv(FloorDiv):
    """A division, or as PlainMod a remainder, of at least 0 by at least 1: C's operator will do."""

    symbol = "/"


class PlainMod(FloorMod):
    pass


class Min(Binary):
    """The smaller operand. Like Max, it is NaN if either operand is."""

    symbol, evaluate = "min", lambda a, b: a if a < b or a != a else b


class Max(Binary):
    symbol, evaluate = "max", lambda a, b: a if a > b or a != a else b


class Bitwise(Binary):
    pass


class BitAnd(Bitwise):
    symbol, evaluate = "&", operator.and_


class BitOr(Bitwise):
    symbol, evaluate = "|", operator.or_


class BitXor(Bitwise):
    symbol, evaluate = "^", operator.xor


class ShiftLeft(Bitwise):
    """A shift. A count outside the type's width shifts every bit out, in both directions."""

    symbol, evaluate = "<<", lambda a, b: a << (b if 0 <= b < 64 else 64)


class ShiftRight(Bitwise):
    symbol, evaluate = ">>", lambda a, b: a >> (b if 0 <= b < 64 else 64)


class Compare(Binary):
    def _infer_dtype(self) -> DType:
        return BOOL.with_lanes(self.a.dtype.lanes)


class EQ(Compare):
    symbol, evaluate = "==", operator.eq


class NE(Compare):
    symbol, evaluate = "!=", operator.ne


class LT(Compare):
    symbol, evaluate = "<", operator.lt


class LE(Compare):
    symbol, evaluate = "<=", operator.le


class GT(Compare):
    symbol, evaluate = ">", operator.gt


class GE(Compare):
    symbol, evaluate = ">=", operator.ge


class And(Binary):
    """A conjunction. Like Or, it evaluates `b` only if `a` leaves the answer open."""

    symbol, evaluate = "and", operator.and_


class Or(Binary):
    symbol, evaluate = "or", operator.or_


# Other operations


class Not(Expr):
    a: Expr

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        return None if isinstance(values[0], Expr) and values[0].dtype.kind == "bool" else (cast(values[0], BOOL),)

    def _infer_dtype(self) -> DType:
        return self.a.dtype


class Cast(Expr):
    dtype: DType
    value: Expr

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        is_proper = isinstance(values[0], DType) and isinstance(values[1], Expr)
        return None if is_proper else (as_dtype(values[0]), convert(values[1]))


class Index(Expr):
    """Index arithmetic used as a value. The result is known to fit `dtype`, though the steps to it may not."""

    dtype: DType
    value: Expr


class Select(Expr):
    """A choice. Only the chosen side is evaluated, so the condition may guard a read."""

    condition: Expr
    true_value: Expr
    false_value: Expr

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        condition, yes, no = values
        if all(isinstance(x, Expr) for x in values) and condition.dtype.kind == "bool" and yes.dtype is no.dtype:
            return None
        return cast(condition, BOOL), *unify(yes, no)

    def _infer_dtype(self) -> DType:
        return self.true_value.dtype


class Blend(Expr):
    """A choice whose sides are both safe to evaluate, whatever the condition."""

    condition: Expr
    true_value: Expr
    false_value: Expr

    def _infer_dtype(self) -> DType:
        return self.true_value.dtype


@dataclass(frozen=True)
class Op:
    """An intrinsic by its full name, such as "tir.exp"."""

    name: str

    @staticmethod
    def get(op_name: str) -> Op:
        return Op(op_name)

    def same_as(self, other: object) -> bool:
        return self == other


class Call(Expr):
    """A pure function, by its name in C's math library, in `tex.target.c.helpers`, or among the user's intrinsics."""

    dtype: DType
    name: str
    args: tuple[Expr, ...]

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        dtype, name, args, *rest = values
        if isinstance(dtype, DType) and type(args) is tuple and all(isinstance(x, Expr) for x in args):
            return None
        operands = tuple(StringImm(x) if isinstance(x, str) else convert(x) for x in args)
        return as_dtype(dtype or INT32), str(getattr(name, "name", name)).removeprefix("tir."), operands, *rest

    @property
    def op(self) -> Op:
        return Op(f"tir.{self.name}")


class Fault(Expr):
    """A false condition that reports that `index` was outside a tensor or, with none, that an assertion failed."""

    site: int
    index: Expr | None = None
    log: Buffer | None = None  # where it is reported, once the function is built

    def _infer_dtype(self) -> DType:
        return BOOL

    def _summarize(self, values: tuple[object, ...]) -> None:
        super()._summarize(values)
        vars(self)["reads"] = True


class Let(Expr):
    """The value of `body`, after each of `names` is given its value in turn."""

    names: tuple[Var, ...]
    values: tuple[Expr, ...]
    body: Expr

    def _infer_dtype(self) -> DType:
        return self.body.dtype


class Ramp(Expr):
    """The vector (base, base + stride, base + 2 * stride, ...)."""

    base: Expr
    stride: Expr
    lanes: int

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        base, stride, lanes = values
        is_proper = isinstance(base, Expr) and isinstance(stride, Expr) and type(lanes) is int
        return None if is_proper else (convert(base), convert(stride), int(lanes))

    def _infer_dtype(self) -> DType:
        return self.base.dtype.with_lanes(self.lanes)


class Broadcast(Expr):
    value: Expr
    lanes: int

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        value, lanes = values
        return None if isinstance(value, Expr) and type(lanes) is int else (convert(value), int(lanes))

    def _infer_dtype(self) -> DType:
        return self.value.dtype.with_lanes(self.lanes)


# Reads


class Producer(Protocol):
    """What this layer knows of a tensor."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...


class Read(Expr):
    def _summarize(self, values: tuple[object, ...]) -> None:
        super()._summarize(values)
        vars(self)["reads"] = True


class ProducerLoad(Read):
    """An element of a tensor. Lowering turns it into a BufferLoad."""

    producer: Producer
    indices: tuple[Expr, ...]

    def _infer_dtype(self) -> DType:
        return self.producer.dtype

    def __getitem__(self, index: object) -> NoReturn:
        raise ExpressionError(
            f"`{self}` is one element of {self.producer.name}: it takes no index",
            fix="give one index for each dimension; to reduce, use te.sum, te.min or te.max and not Python's",
            kind="index-count",
        )


def map_reads(root: N, f: Callable[[ProducerLoad], Expr]) -> N:
    """Apply `f` to each read of a tensor, after those in its indices."""
    return rewrite(root, lambda node: f(node) if isinstance(node, ProducerLoad) else node, lambda node: not node.reads)


class BufferLoad(Read):
    """An element of a buffer, or a vector of them. Lanes whose `predicate` is false are not read."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    predicate: Expr | None = None

    buffer_var = property(lambda self: self.buffer)
    index = property(lambda self: rewrite(self.buffer.offset(self.indices), fold))

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        buffer, indices, *rest = values
        is_proper = type(indices) is tuple and all(isinstance(index, Expr) for index in indices)
        return None if is_proper else (buffer, tuple(map(convert, indices)), *rest)

    def _infer_dtype(self) -> DType:
        lanes = self.indices[-1].dtype.lanes if self.indices else 1
        return self.buffer.dtype.with_lanes(lanes * self.buffer.dtype.lanes)


# Reductions


@dataclass(frozen=True, eq=False)
class CommReducer:
    """A commutative, associative way to combine tuples: `result` in terms of `lhs` and `rhs`."""

    name: str
    lhs: tuple[Var, ...]
    rhs: tuple[Var, ...]
    result: tuple[Expr, ...]
    identity_element: tuple[Expr, ...]

    def combine(self, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        operands = dict(zip(self.lhs + self.rhs, [*a, *b], strict=True))
        return [substitute(part, operands) for part in self.result]


class Reduce(Expr):
    """Part `value_index` of `source` combined over `axis` where `condition` holds, from `init` if there is one."""

    combiner: CommReducer
    source: tuple[Expr, ...]
    axis: tuple[IterVar, ...]
    condition: Expr
    init: tuple[Expr, ...]
    value_index: int

    def _infer_dtype(self) -> DType:
        return self.source[self.value_index].dtype


class Rolled(Reduce):
    """A reduction whose first axis counts tiles. Before each, its value so far is multiplied by `correction`."""

    correction: Expr


TRUE, FALSE = IntImm(BOOL, 1), IntImm(BOOL, 0)
ZERO, ONE = IntImm(INT32, 0), IntImm(INT32, 1)


# Building with conversion, promotion and folding


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or type(value).__name__ in ("bool", "bool_")


def _is_element(value: object) -> bool:
    return value.is_element if isinstance(value, Operand) else _is_number(value)


def _natural_dtype(value: Any) -> DType:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return BOOL
    if not isinstance(value, numbers.Integral):
        return FLOAT32
    return next((dtype for dtype in (INT32, INT64) if dtype.holds(int(value))), UINT64)


def const(value: Any, dtype: object = None, span: object = None, *, wrap: bool = False) -> Const:
    """Make a number into an expression.

    Args:
        value: the number.
        dtype: its type. By default Python's ints are int32 (or wider, if they must be) and its floats are float32.
        wrap: whether an integer that does not fit wraps, rather than being refused.
    """
    if isinstance(value, Const):
        value, dtype = value.value, dtype or value.dtype
    if type(value) is int and (dtype is INT32 or dtype is INT64) and abs(value) < 1 << 31:  # most are, and need no more
        return IntImm(dtype, value)
    if not _is_number(value):
        raise ExpressionError(
            f"a constant must be a number, not {value!r}",
            fix="pass a Python number; to convert an expression, use .astype",
            kind="wrong-type",
        )
    chosen = as_vector_dtype(getattr(value, "dtype", None) or _natural_dtype(value) if dtype is None else dtype)
    if chosen.lanes > 1:  # only a user's statements ask for one
        return Broadcast(const(value, chosen.element), chosen.lanes)  # type: ignore[return-value]
    if chosen.is_float and isinstance(value, OpenNumber):
        return value.as_type(chosen)  # type: ignore[return-value]
    if chosen.is_float:
        return FloatImm(chosen, chosen.nearest(value))
    if chosen is BOOL:
        return TRUE if value else FALSE
    if value != value or abs(value) == math.inf or not (wrap or chosen.holds(int(value))):
        raise ExpressionError(
            f"{value} does not fit {chosen}", fix="use a wider dtype, or a value within its limits", kind="wrong-type"
        )
    return IntImm(chosen, chosen.wrap(int(value)))


def convert(value: object) -> Expr:
    """Return `value` as an expression. NumPy's scalars count as Python's."""
    if isinstance(value, Operand):
        return value.as_expr()
    if not _is_number(value):
        raise ExpressionError(
            f"expected a number or an expression, not {value!r}",
            fix=OF_AN_ARRAY if hasattr(value, "shape") else "pass one number, or an element such as A[i]",
            kind="wrong-type",
        )
    return const(value, _natural_dtype(value))


def cast(value: ExprLike, dtype: DType) -> Expr:
    """Convert a value to a type. A scalar fills a vector's lanes, and a vector keeps its own."""
    lanes = value.dtype.lanes if isinstance(value, Expr) else 1
    if lanes == 1 and dtype.lanes > 1:
        return Broadcast(cast(value, dtype.element), dtype.lanes)
    if lanes != dtype.lanes:
        if dtype.lanes > 1:
            raise ExpressionError(
                f"`{value}` has {lanes} lanes, so it cannot be a {dtype}",
                fix=f"convert it to a type of {lanes} lanes",
                kind="wrong-type",
            )
        dtype = dtype.with_lanes(lanes)
    if dtype.is_float and _is_number(value):
        return const(value, dtype)  # straight there: 0.1 must not pass through float32 on its way to float64
    x = convert(value)
    if x.dtype is dtype:
        return x
    if isinstance(x, FloatImm) and dtype.is_integer:
        return const(dtype.saturate(x.value), dtype)
    if isinstance(x, Const) and (dtype.is_float or math.isfinite(x.value)):
        return const(x.value, dtype, wrap=True)
    return Cast(dtype, x)


def unify(a: ExprLike, b: ExprLike) -> tuple[Expr, Expr]:
    """Convert both operands to the type in which they meet."""
    dtype = promote(convert(a).dtype, convert(b).dtype)
    return cast(a, dtype), cast(b, dtype)


def binary(kind: type[Binary], left: ExprLike, right: ExprLike) -> Expr:
    a, b = unify(left, right)
    if a.dtype.kind == "uint" and (exact := _with_signed(kind, convert(left), convert(right), a, b)) is not None:
        return exact
    if a.dtype.is_float:
        if issubclass(kind, Bitwise):
            raise ExpressionError(
                f"`{a} {kind.symbol} {b}` needs integers, not {a.dtype}",
                fix='convert them with .astype("int32"); for conditions, use te.all and te.any',
                kind="wrong-type",
            )
        if kind in (Mod, FloorMod, FloorDiv):
            return _float_division(kind, a, b)
    elif a.dtype is BOOL and kind not in (EQ, NE):
        if kind not in _ON_BOOLS:
            return cast(binary(kind, cast(a, INT32), b), BOOL)
        kind = _ON_BOOLS[kind]
    elif kind in (Div, Mod, FloorDiv, FloorMod) and isinstance(b, IntImm) and b.value == 0:
        raise ExpressionError(
            f"`{a}` is divided by zero", fix="divide by something else, or guard the division with a Python `if`"
        )
    elif kind in (Add, Sub, Mul) and a.dtype is INT32 and isinstance(a, IntImm) and isinstance(b, IntImm):
        return const(kind.evaluate(a.value, b.value))  # a product of extents widens rather than wraps
    return fold(kind(a, b))


def _with_signed(kind: type[Binary], left: Expr, right: Expr, a: Expr, b: Expr) -> Expr | None:
    """Build an operation of a signed and an unsigned operand, if it needs care.

    `a` and `b` are the operands as unsigned, where a negative one wraps. Sums, products and bits survive that.
    """
    signed = left if left.dtype.kind == "int" else right
    if signed.dtype.kind != "int":
        return None
    if issubclass(kind, Compare):
        if kind.evaluate(*((-1, 0) if signed is left else (0, -1))):
            return fold(Or(binary(LT, signed, 0), fold(kind(a, b))))
        return fold(And(binary(GE, signed, 0), fold(kind(a, b))))
    if kind in (Min, Max, Div, Mod, FloorDiv, FloorMod) and isinstance(signed, IntImm) and signed.value < 0:
        fix = "convert the other operand to a signed type with .astype"
        raise ExpressionError(f"{signed} does not fit {a.dtype}", fix=fix, kind="wrong-type")
    return None


_ON_BOOLS: dict[type[Binary], type[Binary]] = {BitAnd: And, Mul: And, Min: And, BitOr: Or, Add: Or, Max: Or, BitXor: NE}


def fold(x: Expr) -> Expr:
    """Drop the work that the constant operands of `x` make needless. The result is the same, bit for bit."""
    if isinstance(x, Binary) and not isinstance(x.a, Const) and not isinstance(x.b, Const):
        return x
    match x:
        case Binary(Const(_, a), Const(_, b)):
            return const(type(x).evaluate(a, b), x.dtype, wrap=True)
        case Add(y, IntImm(_, 0)) | Add(IntImm(_, 0), y) | Sub(y, IntImm(_, 0)):
            return y
        case Mul(y, Const(_, 1)) | Mul(Const(_, 1), y) | Div(y, Const(_, 1)) | FloorDiv(y, IntImm(_, 1)):
            return y
        case Mul(_, IntImm(_, 0)) | Mul(IntImm(_, 0), _) | FloorMod(_, IntImm(_, 1)):
            return IntImm(x.dtype, 0)
        case And(IntImm(_, known), y) | And(y, IntImm(_, known)):
            return y if known else FALSE
        case Or(IntImm(_, known), y) | Or(y, IntImm(_, known)):
            return TRUE if known else y
        case Not(IntImm(_, known)):
            return FALSE if known else TRUE
        case Not(Not(y)):
            return y
        case Select(IntImm(_, known), yes, no) | Blend(IntImm(_, known), yes, no):
            return yes if known else no
        case Select(_, yes, no) if yes is no:
            return yes
        case Cast(dtype, Const() as y):
            return cast(y, dtype)
    return x


def negate(condition: Expr) -> Expr:
    return fold(Not(condition))


def _divide(left: ExprLike, right: ExprLike) -> Expr:
    quotient = binary(Div, left, right)
    if not quotient.dtype.is_float:
        warn(f"`{left} / {right}` divides integers and truncates; write // to round down, or cast one side to a float")
    return quotient


def _float_division(kind: type[Binary], a: Expr, b: Expr) -> Expr:
    """Build Python's `%` and `//` on floats, from C's fmod."""
    if a.dtype in HALVES:  # which cannot hold the steps
        return cast(_float_division(kind, cast(a, FLOAT32), cast(b, FLOAT32)), a.dtype)
    rest: Expr = Call(a.dtype, "fmod", (a, b))
    if kind is Mod:
        return rest
    zero = const(0, a.dtype)
    rounded_up = And(NE(rest, zero), NE(LT(rest, zero), LT(b, zero)))
    if kind is FloorMod:
        return Select(rounded_up, rest + b, rest)
    quotient = Call(a.dtype, "rint", ((a - rest) / b,))
    return Select(EQ(b, zero), a / b, quotient - cast(rounded_up, a.dtype))


def call_math(name: str, *operands: ExprLike) -> Expr:
    """Call a function of floats. Integers become float32."""
    dtype = max((convert(x).dtype for x in operands), key=lambda dtype: dtype.is_float * dtype.bits)
    dtype = dtype if dtype.is_float else FLOAT32
    return Call(dtype, name, tuple(cast(x, dtype) for x in operands))


def power(x: ExprLike, y: ExprLike, span: object = None) -> Expr:
    """Raise a number to a power.

    An integer to a constant whole power stays an integer.

    Args:
        x: the base.
        y: the exponent.
    """
    y = y.as_exponent() if isinstance(y, OpenNumber) else y
    base, exponent = unify(x, y)
    if isinstance(exponent, FloatImm) and exponent.value == 1:  # as in the derivative of a square
        return base
    if not isinstance(exponent, IntImm) or exponent.value < 0:
        return call_math("pow", x, y)
    result: Expr = const(1, base.dtype)
    for bit in bin(exponent.value)[2:]:
        result = result * result * base if bit == "1" else result * result
    return result

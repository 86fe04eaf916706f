"""Read a kernel's expressions. What is known already is worked out by Python, and the rest becomes IR."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tex.arith.facts import UNBOUNDED, Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import BOOL, INT32, as_dtype
from tex.errors import ExpressionError, TexError, did_you_mean
from tex.te.hybrid.arithmetic import is_number
from tex.te.hybrid.functions import BUILTINS
from tex.te.hybrid.scopes import Emitter, NameScope, Scalar
from tex.te.hybrid.source import Source, hides_language, not_in_language
from tex.te.tensor import Tensor, reads_in
from tex.tir import expr as e
from tex.tir.buffer import Buffer, checked_scope
from tex.tir.expr import BufferLoad, Expr, Operand
from tex.tir.indices import as_extent, as_index
from tex.tir.stmt import guard, seq

LOOPS = ("range", "serial", "reduce", "unroll", "parallel", "vectorize", "const_range", "bind", "grid")

_OPERATORS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow}
_OPERATORS |= {ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor}
_OPERATORS |= {ast.LShift: operator.lshift, ast.RShift: operator.rshift}
_OPERATORS |= {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_OPERATORS |= {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not}
_OPERATORS |= {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}


@dataclass(frozen=True, eq=False)
class Row:
    """A tensor with only its first indices: `a[i]` on its way to `a[i][j]`."""

    buffer: Buffer
    indices: list[Expr]


def is_scalar(value: object) -> bool:
    return isinstance(value, Expr) or is_number(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list)


class Expressions:
    """The reader of the expressions in one call of one function."""

    def __init__(self, source: Source, emitter: Emitter) -> None:
        self.source, self.emitter, self.captured = source, emitter, source.captured()
        self.scopes: list[NameScope] = []
        self.unset: set[Scalar] = set()  # those that some way to here has not assigned

    def inline(self, callee: Source, arguments: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._named(name)
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(map(self.value, parts))
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Subscript(owner, key):
                return self._item(self.value(owner), key)
            case ast.UnaryOp(ast.Not(), operand):
                return not test if isinstance(test := self.condition(operand), bool) else e.negate(test)
            case ast.UnaryOp(op, operand):
                return self.apply(op, self.value(operand))
            case ast.BinOp(left, op, right):
                return self.apply(op, self.value(left), self.value(right))
            case ast.BoolOp(op, [first, *rest]):
                later = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
                return self._short_circuit(isinstance(op, ast.And), self.value(first), partial(self.value, later))
            case ast.Compare(left, ops, others):
                return self._chain(self.value(left), ops, others)
            case ast.IfExp(test, yes, no):
                if isinstance(chosen := self.condition(test), bool):
                    return self.value(yes if chosen else no)
                sides = ((chosen, yes), (e.negate(chosen), no))
                return e.fold(e.Select(chosen, *e.unify(*(self._only_if(x, partial(self.value, y)) for x, y in sides))))
            case ast.Call():
                return self._call(node)
        raise not_in_language(f"`{ast.unparse(node)}` is not part of the kernel language")

    def scalar(self, value: Any) -> Any:
        """Return a value as a number or an expression. A tensor with no dimensions stands for its element."""
        if isinstance(value, Buffer | Row):
            return self.element(value, ())
        if not is_scalar(value):
            raise ExpressionError(
                f"expected a number, not {value!r}", fix="use one element at a time, as in a[i]", kind="wrong-type"
            )
        return value

    def condition(self, node: ast.expr) -> Expr | bool:
        return self._truth(self.value(node))

    def _truth(self, value: Any) -> Expr | bool:
        if not isinstance(value, Expr | Buffer | Row):
            return bool(value)
        test = e.cast(self.scalar(value), BOOL)
        return bool(known) if isinstance(known := simplify(test, Facts()), e.Const) else test

    # Names

    def binding(self, name: str) -> NameScope | None:
        return next((scope for scope in reversed(self.scopes) if name in scope.names), None)

    def _named(self, name: str) -> Any:
        if (scope := self.binding(name)) is not None:
            if not isinstance(found := scope.names[name], Scalar):
                return found
            if found not in self.unset:
                return found.element
        if scope is not None or self.source.is_local(name):
            raise not_in_language(
                f"{name} may have no value here",
                why="a name lasts for one iteration of the loop that first assigns it, and needs a value on every path",
                fix=f"assign {name} before that loop or that `if`",
            )
        if name not in self.captured:
            names = [*(x for scope in self.scopes for x in scope.names), *self.source.function.__globals__]
            fix = did_you_mean(name, names) or "assign it first, or make it a parameter"
            raise ExpressionError(f"{name} is not defined", fix=fix, kind="unknown-name")
        return _constant(self.captured[name], name)

    def _attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Buffer | Row | Expr):
            return _constant(_by_python(getattr, owner, name), name)
        if name == "dtype" and not isinstance(owner, Row):
            return owner.dtype
        if name == "shape" and isinstance(owner, Buffer):
            return tuple(owner.shape)
        raise not_in_language(f".{name} is not part of the kernel language", why="a tensor has just .shape and .dtype")

    # Subscripts

    def _item(self, owner: Any, key: ast.expr) -> Any:
        if isinstance(owner, Buffer | Row):
            row = self._row(owner, self.subscript(key))
            return row if len(row.indices) < len(row.buffer.shape) else self.element(row, ())
        if isinstance(key, ast.Slice):
            limits = (x and self.known(self.value(x), "a slice") for x in (key.lower, key.upper, key.step))
            return _by_python(operator.getitem, owner, slice(*limits))
        for index in self.subscript(key):  # TVM reads nested lists as b[i, j]
            owner = _constant(_by_python(operator.getitem, owner, self.known(index, "an index of a list")), "a list")
        return owner

    def subscript(self, key: ast.expr) -> tuple[Any, ...]:
        if any(isinstance(part, ast.Slice) for part in (key.elts if isinstance(key, ast.Tuple) else [key])):
            raise not_in_language("a tensor cannot be sliced", fix="loop over its elements")
        return tuple(value) if is_sequence(value := self.value(key)) else (value,)

    def _row(self, owner: Buffer | Row, more: Sequence[Any]) -> Row:
        buffer, indices = (owner.buffer, owner.indices) if isinstance(owner, Row) else (owner, [])
        return Row(buffer, [*indices, *(as_index(self.scalar(x), f"an index of {buffer.name}") for x in more)])

    def element(self, owner: Buffer | Row, more: Sequence[Any]) -> BufferLoad:
        row = self._row(owner, more)
        buffer, indices = row.buffer, row.indices
        if len(indices) != len(buffer.shape):
            raise ExpressionError(
                f"{buffer.name} has {len(buffer.shape)} dimension(s), but it is given {len(indices)} index(es)",
                fix="give one index for each dimension: a kernel works on single elements",
                kind="index-count",
            )
        return BufferLoad(buffer, tuple(indices))

    def known(self, value: Any, what: str) -> Any:
        """Return a value that must be constant as one of Python's numbers."""
        if isinstance(value, Expr) and not isinstance(value := simplify(value, Facts()), e.Const):
            raise not_in_language(
                f"{what} must be a constant, but `{value}` is known only when the kernel runs",
                fix="const_range loops over constants, and range over anything",
            )
        return value.value if isinstance(value, e.Const) else value

    # Operators

    def apply(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in _OPERATORS:
            raise not_in_language(f"the operator {type(op).__name__} is not part of the kernel language")
        if isinstance(op, ast.Is | ast.IsNot) and any(x is None for x in operands):
            return _OPERATORS[type(op)](*operands)
        if isinstance(op, ast.Is | ast.IsNot):
            raise not_in_language("`is` compares only with None", fix="use ==")
        if isinstance(op, ast.Eq | ast.NotEq) and all(map(is_sequence, operands)):  # such as two shapes
            same = self._are_equal(*operands)
            return same if isinstance(op, ast.Eq) else not same if isinstance(same, bool) else e.negate(same)
        if isinstance(op, ast.cmpop) and any(map(is_sequence, operands)):
            raise not_in_language("tuples compare only with each other, by == and !=")
        if any(isinstance(x, Expr | Buffer | Row) for x in operands):
            operands = tuple(map(self.scalar, operands))
        if not isinstance(op, ast.Add | ast.Sub | ast.Mult):
            operands = tuple(map(self._wrapped, operands))
        return _by_python(_OPERATORS[type(op)], *operands)

    def _wrapped(self, x: Any) -> Any:
        """Make arithmetic that may leave int32 wrap, as a hash of the loop variables is meant to.

        Subscripts and comparisons are otherwise exact.
        """
        if not isinstance(x, e.Add | e.Sub | e.Mul) or x.dtype is not INT32 or x.reads:
            return x
        facts = self.emitter.facts
        is_bounded = all(max(map(abs, facts.atom_interval(var))) < UNBOUNDED for var in x.variables)
        return e.Cast(INT32, x) if is_bounded and not all(map(INT32.holds, facts.interval(Poly.of(x)))) else x

    def _are_equal(self, first: Sequence[Any], second: Sequence[Any]) -> Any:
        if not first or len(first) != len(second):
            return len(first) == len(second)
        rest = partial(self._are_equal, first[1:], second[1:])
        return self._short_circuit(True, self.apply(ast.Eq(), first[0], second[0]), rest)

    def _is_in(self, item: Any, choices: Any) -> Any:
        if not is_sequence(choices):
            return _by_python(operator.contains, choices, self.known(item, "what `in` looks for"))
        rest = partial(self._is_in, item, choices[1:])
        return bool(choices) and self._short_circuit(False, self.apply(ast.Eq(), item, choices[0]), rest)

    def _chain(self, left: Any, ops: Sequence[ast.cmpop], others: Sequence[ast.expr]) -> Any:
        right = self.value(others[0])
        if isinstance(ops[0], ast.In | ast.NotIn):
            found = self._truth(self._is_in(left, right))
            holds = found if isinstance(ops[0], ast.In) else not found if isinstance(found, bool) else e.negate(found)
        else:
            holds = self.apply(ops[0], left, right)
        return self._short_circuit(True, holds, partial(self._chain, right, ops[1:], others[1:])) if ops[1:] else holds

    def _short_circuit(self, is_and: bool, first: Any, later: Callable[[], Any]) -> Any:
        if isinstance(test := self._truth(first), bool):
            return later() if test == is_and else first
        a, b = e.unify(self.scalar(first), self._only_if(test if is_and else e.negate(test), later))
        if a.dtype is BOOL:
            return e.fold((e.And if is_and else e.Or)(a, b))
        return e.Select(test, b, a) if is_and else e.Select(test, a, b)

    def _only_if(self, condition: Expr, read: Callable[[], Any]) -> Any:
        """Read a value that is evaluated only under a condition, as are the statements of any kernel that it calls."""
        with self.emitter.aside() as parts:
            value = self.scalar(read())
        self.emitter.emit(guard(condition, seq(parts)))
        return value

    # Calls

    def language_name(self, node: ast.expr) -> str:
        """Return the name of what is called, if it is a plain one that the user has not taken."""
        if not isinstance(node, ast.Name) or self.source.is_local(node.id):
            return ""
        return "" if node.id in self.captured and hides_language(self.captured[node.id]) else node.id

    def _call(self, node: ast.Call) -> Any:
        name, text = self.language_name(node.func), ast.unparse(node.func)
        if name in LOOPS:
            raise not_in_language(f"{name}(...) stands only in a `for` statement")
        own: dict[str, Callable[..., Any]] = {"allocate": self._allocate, "output_tensor": self._output, "len": _length}
        callee = None if name else self.value(node.func)
        if name not in own and name not in BUILTINS and not isinstance(callee, Source):
            raise not_in_language(
                f"a kernel cannot call {text}",
                why="it calls only the language's own functions, by their bare names, and other kernels",
                fix=did_you_mean(text.rpartition(".")[2], [*own, *BUILTINS])
                or "take the call out, or decorate that function with te.hybrid.script too",
            )
        if any(keyword.arg is None for keyword in node.keywords):
            raise not_in_language("** in a call is not part of the kernel language")
        args, named = [*map(self.value, node.args)], {str(x.arg): self.value(x.value) for x in node.keywords}
        if isinstance(callee, Source):
            return self.inline(callee, callee.bind(args, named))
        if name in own:
            _by_python(partial(inspect.signature(own[name]).bind, *args, **named))
            return own[name](*args, **named)
        args = [self.scalar(x) if isinstance(x, Buffer | Row) else self._wrapped(x) for x in args]
        if len(args) not in BUILTINS[name].counts:
            raise not_in_language(f"{name} cannot take {len(args)} argument(s)")
        return _by_python(partial(BUILTINS[name].symbolic, *args, **named))

    def _output(self, shape: Any, dtype: object = "float32") -> Buffer:
        return self._allocate(shape, dtype)

    def _allocate(self, shape: Any, dtype: object = "float32", scope: str = "global") -> Buffer:
        given = (as_extent(self.scalar(x), "an extent") for x in (shape if is_sequence(shape) else [shape]))
        extents = tuple(x if isinstance(x, e.IntImm) else simplify_index(x, Facts()) for x in given)
        for x in extents:
            if x.reads or not x.variables.isdisjoint(self.emitter.facts.loops) or (Poly.of(x).value or 0) < 0:
                raise ExpressionError(
                    f"a tensor cannot have the extent {x}",
                    why="an extent is never negative, and it is known before the kernel runs",
                    fix="build it from constants, shapes and scalar arguments, through names that are assigned once",
                    kind="bad-shape",
                )
        buffer = Buffer(self.emitter.next_name, as_dtype(dtype), extents, checked_scope(scope), span=self.emitter.span)
        self.emitter.storage[buffer] = True
        return buffer


def _length(x: Any) -> Any:
    return _by_python(operator.getitem, x.shape, 0) if isinstance(x, Buffer) else _by_python(len, x)


def _by_python(function: Callable[..., Any], *operands: Any) -> Any:
    try:
        return function(*operands)
    except TexError:
        raise
    except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise not_in_language(f"this statement cannot be evaluated: {error}") from None


def _constant(value: Any, name: str) -> Any:
    """Check a value that comes from outside the kernel, and return it as the kernel sees it."""
    if isinstance(value, Tensor | np.ndarray) or (isinstance(value, Operand) and reads_in(value.as_expr())):
        raise not_in_language(
            f"{name} holds {'an array' if isinstance(value, np.ndarray) else 'a tensor'} that is not an argument",
            fix="pass a tensor as an argument, and constants as a list",
        )
    if isinstance(value, np.generic):
        return value.item()
    return value.as_expr() if isinstance(value, Operand) else value

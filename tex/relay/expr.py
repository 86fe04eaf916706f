"""Relay's expressions: a graph of calls of operators, in which a node is equal only to itself.

A call of a function and a `Let` are substituted where they are written, so neither is a node.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import singledispatch
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tex.dtype import BFLOAT16, as_dtype
from tex.errors import ArgumentError, ExpressionError, no_attribute, user_line
from tex.relay.ty import TensorType, Type, scalar_type
from tex.runtime.devices.conversion import from_bits
from tex.runtime.ndarray import NDArray, array, empty
from tex.tir.text import distinct_names

if TYPE_CHECKING:
    from tex.relay.operator import Operator

OPERATORS: dict[str, Operator] = {}  # by name; each registers itself


@singledispatch
def typed(root: object) -> Any:
    """Give every node of `root` its type. `inference`, which runs the operators' rules, registers how."""
    raise TypeError(root)


@singledispatch
def show(root: object, heading: str = "fn ") -> str:
    """Write an expression as text. `text` registers how."""
    return object.__repr__(root)


def _overload(name: str, is_reflected: bool = False) -> Callable[..., Expr]:
    def method(*operands: object) -> Expr:
        result: Expr = OPERATORS[name](*(operands[::-1] if is_reflected else operands))
        return result

    return method


class Expr:
    """A node of Relay's graph.

    `parts` are a node's children, whatever its class calls them. Inference fills in `known_type`.
    """

    def __init__(self, parts: Iterable[Expr] = (), known_type: Type | None = None) -> None:
        self.parts, self.known_type, self.span = tuple(parts), known_type, user_line()

    def with_parts(self, parts: Iterable[Expr]) -> Self:
        if (parts := tuple(parts)) == self.parts:
            return self
        new = copy.copy(self)
        new.parts, new.known_type = parts, None
        return new

    @property
    def checked_type(self) -> Any:
        return self.known_type or typed(self).known_type

    def as_function(self) -> Function:
        """Return the function of its free variables, which is what a module keeps of it."""
        return Function(free_vars(self), self)

    def same_as(self, other: object) -> bool:
        return self is other

    def astext(self, show_meta_data: bool = True, annotate: object = None) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return show(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            advice = {"shape": "write x.checked_type.shape", "dtype": "write x.checked_type.dtype"}
            raise no_attribute(self, name, lambda _: advice.get(name, ""))

    __array_ufunc__ = None  # so that NumPy leaves `array + x` to the overloads
    __add__, __radd__ = _overload("add"), _overload("add", True)
    __sub__, __rsub__ = _overload("subtract"), _overload("subtract", True)
    __mul__, __rmul__ = _overload("multiply"), _overload("multiply", True)
    __truediv__, __rtruediv__ = _overload("divide"), _overload("divide", True)
    __lt__, __le__, __gt__, __ge__ = map(_overload, ["less", "less_equal", "greater", "greater_equal"])
    __neg__, astype = _overload("negative"), _overload("cast")


class Var(Expr):
    """A parameter of a function. If it has no type, the operator that takes it as a weight gives it one."""

    def __init__(self, name_hint: str, type_annotation: Type | None = None, span: object = None) -> None:
        if not isinstance(type_annotation, Type | None):
            fix = 'write relay.var("x", shape=(1, 8), dtype="float32")'
            raise ExpressionError(f"{type_annotation!r} is not a type", fix=fix, kind="wrong-type")
        super().__init__((), type_annotation)
        self.name_hint, self.type_annotation = str(name_hint), type_annotation

    def __repr__(self) -> str:
        return f"%{self.name_hint}: {self.type_annotation}" if self.type_annotation else f"%{self.name_hint}"


class Constant(Expr):
    name = ""  # of the parameter that it took the place of, if any

    def __init__(self, data: Any, span: object = None) -> None:
        self.data = data if isinstance(data, NDArray) else array(data)
        super().__init__((), TensorType(self.data.shape, self.data.dtype))

    def numbers(self) -> np.ndarray[Any, Any]:
        """Return the constant's values, where `data.numpy()` has the bits of a bfloat16."""
        return from_bits(self.data.numpy()) if self.data.dtype is BFLOAT16 else self.data.numpy()


class Attrs(dict[str, Any]):
    """The arguments of a call that are not tensors."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise no_attribute(self, name)
        return self[name]


class Call(Expr):
    def __init__(
        self,
        op: Operator,
        args: Iterable[object],
        attrs: Mapping[str, Any] | None = None,
        type_args: object = None,
        span: object = None,
    ) -> None:
        if isinstance(op, Expr):
            raise ExpressionError("relay.Call takes only an operator", fix="write f(x, y)", kind="not-supported")
        super().__init__(as_value(x, f"an operand of {op.name}") for x in args)
        self.op, self.attrs = op, Attrs({**op.defaults, **(attrs or {})})

    @property
    def args(self) -> list[Expr]:
        return list(self.parts)


class Tuple(Expr):
    def __init__(self, fields: Iterable[object], span: object = None) -> None:
        super().__init__(as_value(x, "a field of a tuple") for x in fields)

    @property
    def fields(self) -> list[Expr]:
        return list(self.parts)

    def __getitem__(self, index: int) -> Expr:
        return self.parts[index]

    def __len__(self) -> int:
        return len(self.parts)


class TupleGetItem(Expr):
    def __init__(self, tuple_value: object, index: int, span: object = None) -> None:
        super().__init__([as_value(tuple_value, "the tuple")])
        self.index = int(index)

    @property
    def tuple_value(self) -> Expr:
        return self.parts[0]


class TupleWrapper:
    """What an operator with several results returns, so that they can be indexed and unpacked."""

    def __init__(self, tuple_value: Expr, size: int) -> None:
        self.tuple_value, self.size = tuple_value, size

    def astuple(self) -> Expr:
        return self.tuple_value

    def as_function(self) -> Function:
        return self.tuple_value.as_function()

    def astext(self, show_meta_data: bool = True) -> str:
        return repr(self)

    def __getitem__(self, index: int) -> Expr:
        return TupleGetItem(self.tuple_value, range(self.size)[index])

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return repr(self.tuple_value)


class Function(Expr):
    name = "main"  # in the module that `from_expr` makes of it

    def __init__(
        self,
        params: Iterable[Var],
        body: object,
        ret_type: Type | None = None,
        type_params: object = None,
        attrs: Mapping[str, Any] | None = None,
        span: object = None,
    ) -> None:
        variables = list(params) if isinstance(params, Iterable) else None
        if variables is None or not all(isinstance(x, Var) for x in variables):
            fix = "write relay.Function(relay.analysis.free_vars(body), body)"
            raise ExpressionError("the parameters must be a list of variables", fix=fix, kind="wrong-type")
        if type_params:
            raise ExpressionError(
                "a function cannot have type parameters",
                fix="give each parameter a concrete TensorType",
                kind="not-supported",
            )
        super().__init__([*variables, as_value(body, "the body of a function")])
        self.declared_type, self.attrs = ret_type, Attrs(attrs or {})

    @property
    def params(self) -> list[Var]:
        return [x for x in self.parts[:-1] if isinstance(x, Var)]

    @property
    def body(self) -> Expr:
        return self.parts[-1]

    @property
    def ret_type(self) -> Any:
        return self.declared_type or self.checked_type.ret_type

    def with_attr(self, attr_key: str, attr_value: Any) -> Function:
        return Function(self.params, self.body, self.declared_type, attrs={**self.attrs, attr_key: attr_value})

    def as_function(self) -> Function:
        return self

    def definition(self, name: str) -> str:
        return show(self, f"def @{name}")

    def __call__(self, *args: object) -> Any:
        if len(args) != len(self.params):
            raise ArgumentError(
                f"the function takes {len(self.params)} argument(s), not {len(args)}",
                fix="pass one for each of its parameters",
            )
        return bind(self.body, dict(zip(self.params, args, strict=True)))


def as_expr(x: object, what: str) -> Expr:
    if isinstance(x, TupleWrapper):
        return x.tuple_value
    if not isinstance(x, Expr):
        fix = "make a number or an array into one with relay.const, and a list with relay.Tuple"
        raise ExpressionError(f"{what} must be a Relay expression, not {type(x).__name__}", fix=fix, kind="wrong-type")
    return x


def as_value(x: object, what: str) -> Expr:
    """Return `x` as an expression that is a tensor or a tuple, and refuse a function."""
    if isinstance(x, Function):
        raise ExpressionError(f"{what} cannot be a function", fix="call it, as in f(x)", kind="not-supported")
    return as_expr(x, what)


def var(
    name_hint: str,
    type_annotation: Type | str | None = None,
    shape: Any = None,
    dtype: object = "float32",
    span: object = None,
) -> Var:
    """Declare a variable with a type, or a shape, or neither. A dtype as the type means a scalar."""
    if shape is not None and type_annotation is not None:
        raise ExpressionError(f"{name_hint} is given both a type and a shape", fix="give only one", kind="wrong-type")
    if isinstance(type_annotation, str):
        return Var(name_hint, scalar_type(type_annotation))
    return Var(name_hint, type_annotation if shape is None else TensorType(shape, dtype))


def const(value: Any, dtype: object = None, span: object = None) -> Constant:
    """Make numbers into a constant.

    Without a dtype, 64-bit ones become float32 and int32, unless they are in an NDArray.
    """
    if isinstance(value, NDArray) and dtype is None:
        return Constant(value)
    values = value.numpy() if isinstance(value, NDArray) else np.asarray(value)
    if values.dtype.kind in "OSUc":
        raise ExpressionError(
            f"a constant must be numbers, not {type(value).__name__}",
            fix="pass a real number or an array of them",
            kind="wrong-type",
        )
    usual = {"float64": "float32", "int64": "int32"}.get(values.dtype.name, values.dtype)
    return Constant(empty(values.shape, as_dtype(dtype or usual)).copyfrom(values))


def post_order(root: Expr) -> Iterator[Expr]:
    """Yield each node once, after its parts, from left to right. It keeps its own stack, so depth costs nothing."""
    seen, stack = {root}, [(root, iter(root.parts))]
    while stack:
        part = next((x for x in stack[-1][1] if x not in seen), None)
        if part is None:
            yield stack.pop()[0]
        else:
            seen.add(part)
            stack.append((part, iter(part.parts)))


def all_vars(expr: object) -> list[Var]:
    """List an expression's variables, in the order in which they are first used."""
    return [x for x in post_order(as_expr(expr, "what holds the variables")) if isinstance(x, Var)]


def bound_vars(expr: object) -> list[Var]:
    return expr.params if isinstance(expr, Function) else []


def free_vars(expr: object) -> list[Var]:
    bound = set(bound_vars(expr))
    return [x for x in all_vars(expr) if x not in bound]


def variable_names(expr: Expr) -> dict[Var, str]:
    """Give each variable its own name, made distinct."""
    variables = all_vars(expr)
    return dict(zip(variables, distinct_names(x.name_hint for x in variables), strict=True))


def bind(expr: object, binds: Mapping[Var, object]) -> Any:
    """Put values in the place of variables. A function loses those parameters, and gains the values' variables."""
    new: dict[Expr, Expr] = {x: as_value(value, f"the value of {x}") for x, value in binds.items()}
    if isinstance(expr, Function):
        kept = [x for x in expr.params if x not in new]
        gained = [x for value in new.values() for x in free_vars(value)]
        return expr.with_parts([*dict.fromkeys(kept + gained), bind(expr.body, binds)])
    root = as_expr(expr, "what is bound")
    for node in post_order(root):
        new.setdefault(node, node.with_parts(new[x] for x in node.parts))
    return new[root]


def Let(variable: Var, value: object, body: object, span: object = None) -> Any:
    return bind(body, {variable: value})

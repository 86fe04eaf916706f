"""Give each expression its type, by running the rules of the operators on placeholders.

nn.dense(%x: Tensor[(1, 8), float32], %w, units=4)    =>    %w: Tensor[(4, 8), float32]
                                                            the call: Tensor[(1, 4), float32]
"""

from __future__ import annotations

from typing import Any, TypeVar, cast

from tex.errors import ExpressionError, TexError
from tex.relay.expr import Call, Expr, Function, Tuple, TupleGetItem, Var, post_order, typed
from tex.relay.operator import Unshaped, shape_of
from tex.relay.ty import FuncType, TensorType, TupleType, Type
from tex.te.declare import placeholder
from tex.te.tensor import Tensor

E = TypeVar("E", bound=Expr)


@typed.register(Expr)
def infer_types(root: E) -> E:
    """Give every node of `root` its type. Variables that had none are replaced, and so is all that uses them."""
    if root.known_type and not isinstance(root, Var):
        return root
    new: dict[Expr, Expr] = {}
    for node in post_order(root):
        own = node.with_parts(new[x] for x in node.parts)
        if isinstance(own, Call) and not own.known_type:
            result, weights = _run(own)
            new |= weights
            own = node.with_parts(new[x] for x in node.parts)
            own.known_type = result
        elif not isinstance(own, Var):
            own.known_type = own.known_type or _from_parts(own)
        new[node] = own
    _type_of(new[root])
    return cast(E, new[root])


def placeholders(kind: Type, name: str) -> Any:
    """Declare a placeholder for a tensor's type, or a tuple of them for a tuple's."""
    match kind:
        case TensorType():
            return placeholder(kind.concrete_shape, kind.dtype, name)
        case TupleType():
            return tuple(placeholders(field, f"{name}.{n}") for n, field in enumerate(kind.fields))
    raise ExpressionError(
        f"{name} must be a tensor or a tuple, not {kind}",
        fix="call the function, and pass on its result",
        kind="not-supported",
    )


def _described(value: Any) -> Type:
    return TensorType(shape_of(value), value.dtype) if isinstance(value, Tensor) else TupleType(map(_described, value))


def _type_of(x: Expr) -> Type:
    if x.known_type is None:
        raise ExpressionError(
            f"the shape of {x} is unknown",
            at=x.span,
            why="only the weights of layers such as nn.conv2d and nn.dense have their shapes inferred",
            fix="give it one, as in relay.var(name, shape=(1, 8))",
            kind="bad-shape",
        )
    return x.known_type


def _from_parts(node: Expr) -> Type:
    types = [_type_of(x) for x in node.parts]
    match node, types:
        case Tuple(), _:
            return TupleType(types)
        case TupleGetItem(index=index), [TupleType(fields)] if 0 <= index < len(fields):
            return fields[index]
        case TupleGetItem(index=index), _:
            raise ExpressionError(
                f"{types[0]} has no field {index}",
                at=node.span,
                fix="index only a tuple, with a number below its length",
                kind="wrong-type",
            )
        case Function(declared_type=declared), [*_, result] if declared not in (None, result):
            what = f"the function is declared to return {declared}, but it returns {result}"
            raise ExpressionError(what, at=node.span, fix="mend ret_type, or leave it out", kind="bad-shape")
    return FuncType(types[:-1], types[-1])


def _run(call: Call) -> tuple[Type, dict[Expr, Expr]]:
    """Find the type of the call, and a typed variable for each of its weights that had no type."""
    roles = list(zip(call.op.operands.items(), call.args, strict=True))
    types = {name: x.known_type if kind == "Weight" else _type_of(x) for (name, kind), x in roles}
    try:
        operands = [_stand_in(name, kind, types[name]) for (name, kind), _ in roles]
        result = call.op.apply(operands, call.attrs)
    except TexError as error:
        given = " and ".join(f"{name}: {kind or '?'}" for name, kind in types.items()) or "these attributes"
        why = "; ".join(filter(None, [error.what, error.why]))
        what = f"{call.op.name} cannot take {given}"
        raise ExpressionError(what, at=call.span, why=why, fix=error.fix, kind=error.kind) from None
    pairs = zip(call.args, operands, strict=True)
    return _described(result), {
        x: Var(x.name_hint, _described(y.tensor)) for x, y in pairs if isinstance(x, Var) and isinstance(y, Unshaped)
    }


def _stand_in(name: str, role: str, kind: Type | None) -> Any:
    if kind is None:
        return Unshaped(name)
    if isinstance(kind, TupleType) and role != "Tensors":
        fix = "take one of its fields, as in nn.batch_norm(...)[0]"
        raise ExpressionError(f"{name} must be a tensor, but it is a tuple", fix=fix, kind="wrong-type")
    return placeholders(kind, name)

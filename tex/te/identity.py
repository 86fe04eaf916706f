"""A text that two programs share exactly if they are the same, in this process or in any other."""

from __future__ import annotations

from collections.abc import Sequence

from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, producers_first
from tex.tir.axis import IterVar
from tex.tir.expr import CommReducer, Expr, Var
from tex.tir.node import Node, walk


def program_text(args: Sequence[object]) -> str | None:
    """`args` are tensors and variables. It is None unless all stages are `te.compute`'s, with no external calls."""
    ops = producers_first(x.op for x in args if isinstance(x, Tensor))
    if not all(isinstance(x, Tensor | Var) for x in args) or any(
        type(x) not in (ComputeOp, PlaceholderOp) for x in ops
    ):
        return None
    if any(part.calls_out for op in ops if isinstance(op, ComputeOp) for part in op.expressions):
        return None
    numbers: dict[int, int] = {}  # by identity, each thing's line
    lines: list[str] = []

    def define(thing: object, *parts: object) -> None:
        line = f"{type(thing).__name__}{words(parts)}"
        numbers[id(thing)] = len(lines)
        lines.append(line)

    def words(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"({' '.join(map(words, value))})"
        if id(value) not in numbers:
            if isinstance(value, Expr):
                for node in walk(value, lambda x: id(x) in numbers):
                    define(node, *node.fields())
            elif isinstance(value, IterVar):
                define(value, value.var, value.dom, value.kind.value)
            elif isinstance(value, CommReducer):
                define(value, value.lhs, value.rhs, value.result, value.identity_element)
            else:
                assert not isinstance(value, Node | Tensor)
                return repr(value)
        return f"#{numbers[id(value)]}"

    for op in ops:
        define(op, op.name, op.imported_code, *([op.axis, op.body] if isinstance(op, ComputeOp) else []))
        for tensor in op.outputs:
            define(tensor, op, tensor.value_index, tensor.shape, tensor.dtype)
    arguments = words(args)
    return "\n".join([*lines, arguments])

"""Notes on a stage's loops, which change no number."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import Expr
from tex.tir.stmt import AttrStmt, Stmt


class Pragma(NamedTuple):
    name: str
    value: Expr


class Lookahead(NamedTuple):
    """What `prefetch` asks for."""

    tensor: Tensor
    distance: Expr


Hint = Pragma | Lookahead


def with_pragmas(hints: Mapping[IterVar, tuple[Hint, ...]], leaf: IterVar, body: Stmt) -> Stmt:
    """`body` under the pragmas of one loop."""
    for pragma in (hint for hint in hints.get(leaf, ()) if isinstance(hint, Pragma)):
        body = AttrStmt(leaf, f"pragma_{pragma.name}", pragma.value, body)
    return body

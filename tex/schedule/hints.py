"""Notes on a stage's loops, which change no number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tex.errors import Span
from tex.te.tensor import Operation, Tensor
from tex.te.tensor_intrin import TensorIntrin
from tex.tir.axis import IterVar
from tex.tir.expr import Expr, StringImm
from tex.tir.stmt import AttrStmt, ForKind, Stmt


class Pragma(NamedTuple):
    name: str
    value: Expr


class Lookahead(NamedTuple):
    """What `prefetch` asks for."""

    tensor: Tensor
    distance: Expr
    is_spread: bool


class Alternation(NamedTuple):
    """What `alternate` asks for."""

    span: Span


Hint = Pragma | Lookahead | Alternation


def redirected_hints(
    hints: Mapping[IterVar, tuple[Hint, ...]], old: Tensor, new: Tensor
) -> dict[IterVar, tuple[Hint, ...]]:
    """Let what prefetches one tensor prefetch another."""

    def moved(hint: Hint) -> Hint:
        return hint._replace(tensor=new) if isinstance(hint, Lookahead) and hint.tensor is old else hint

    return {axis: tuple(map(moved, own)) for axis, own in hints.items()}


def with_pragmas(hints: Mapping[IterVar, tuple[Hint, ...]], leaf: IterVar, body: Stmt) -> Stmt:
    """Put `body` under the pragmas of one loop."""
    for pragma in (hint for hint in hints.get(leaf, ()) if isinstance(hint, Pragma)):
        body = AttrStmt(leaf, f"pragma_{pragma.name}", pragma.value, body)
    return body


def with_imports(ops: Iterable[Operation], body: Stmt) -> Stmt:
    """Put `body` under a pragma for each text that the operations bring along.

    The innermost comes first in the source.
    """
    for text in dict.fromkeys(text for op in ops for text in op.imported_code):
        body = AttrStmt(None, "pragma_import_c", StringImm(text), body)
    return body


ITER_TYPES: dict[ForKind | None, int] = {
    ForKind.UNROLLED: IterVar.Unrolled,
    ForKind.VECTORIZED: IterVar.Vectorized,
    ForKind.PARALLEL: IterVar.Parallelized,
}


class LoopAttrs(NamedTuple):
    """What a schedule has said about one loop, in the form that TVM's programs read."""

    iter_type: int
    bind_thread: IterVar | None
    tensor_intrin: TensorIntrin | None
    pragma_keys: list[StringImm]
    pragma_values: list[Expr]

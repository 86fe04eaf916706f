"""What a statement uses without defining it."""

from __future__ import annotations

from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Var
from tex.tir.node import walk
from tex.tir.stmt import Allocate, AttrStmt, BufferStore, For, LetStmt, Stmt


def free_names(stmt: Stmt) -> dict[Buffer | Var, None]:
    """The variables and buffers that are used outside every loop, name and allocation of theirs, in order of use."""
    used: dict[Buffer | Var, None] = {stmt.buffer: None} if isinstance(stmt, BufferStore) else {}
    own: set[Buffer | Var] = set()
    match stmt:
        case For(var) | LetStmt(var):
            own = {var}
        case Allocate(buffers):
            own = set(buffers)
    is_note = isinstance(stmt, AttrStmt)
    for child in stmt.children[isinstance(stmt, For | LetStmt) :]:
        if isinstance(child, Stmt):
            used |= {name: None for name in free_names(child) if name not in own}
        elif isinstance(child, Expr) and not is_note:
            nodes = (node for node in walk(child) if isinstance(node, Var | BufferLoad))
            used |= {node if isinstance(node, Var) else node.buffer: None for node in nodes}
    return used

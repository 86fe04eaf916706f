"""The buffers that a statement reads, writes, allocates and leaves undefined; and moving them elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, IntImm, Var
from tex.tir.external import Address
from tex.tir.node import Node, find, rewrite, walk
from tex.tir.stmt import (
    Allocate,
    AttrStmt,
    BufferStore,
    For,
    ForKind,
    LetStmt,
    Stmt,
    ThreadReduce,
    allocate,
    is_expr,
    map_bodies,
    statements,
)

Reindex = Callable[[Buffer, tuple[Expr, ...]], tuple[Expr, ...]]  # it is given the old buffer and the old indices

_CROWDING_BYTES = 64


def _loads(root: Node) -> Iterator[BufferLoad]:
    return (node for node in walk(root, lambda x: not x.reads) if isinstance(node, BufferLoad))


def foreign_loads(root: Stmt) -> list[BufferLoad]:
    """List the loads that may read what another thread wrote.

    An element that a store in `root` names is the thread's own.
    """
    own = {BufferLoad(x.buffer, x.indices) for x in statements(root) if isinstance(x, BufferStore)}
    return [x for x in find(root, BufferLoad) if x not in own and not (isinstance(x, Address) and x.access == "w")]


def buffers_read(root: Node) -> dict[Buffer, None]:
    """Collect the buffers that are read, as an ordered set."""
    return {load.buffer: None for load in _loads(root)}


def buffers_written(root: Stmt) -> dict[Buffer, None]:
    written: dict[Buffer, None] = {}
    for stmt in statements(root):
        for value in (x for x in stmt.children if isinstance(x, Expr) and x.calls_out):
            written |= {x.buffer: None for x in _loads(value) if isinstance(x, Address) and x.access != "r"}
        if isinstance(stmt, BufferStore):
            written[stmt.buffer] = None
        elif isinstance(stmt, ThreadReduce):
            written |= dict.fromkeys(part.buffer for part in stmt.accumulators)
    return written


def count_stores(stmt: Stmt) -> int:
    """Count the stores that `stmt` makes. A vector counts once, and so does a loop of symbolic extent."""
    count: int = sum(map(count_stores, stmt.bodies)) + isinstance(stmt, BufferStore)
    if isinstance(stmt, For) and stmt.kind is not ForKind.VECTORIZED and isinstance(stmt.extent, IntImm):
        return count * int(stmt.extent)
    return count


def buffers_exposed(root: Stmt) -> dict[Buffer, None]:
    """Collect the buffers that external code gets a pointer into.

    It knows their strides, so no pass may change those.
    """
    return {node.buffer: None for node in walk(root, lambda x: not x.calls_out) if isinstance(node, Address)}


def buffers_allocated(root: Stmt) -> dict[Buffer, None]:
    return {buffer: None for stmt in statements(root) if isinstance(stmt, Allocate) for buffer in stmt.buffers}


def volatile_arrays(scope: Allocate) -> dict[Buffer, int]:
    """Find the cold arrays that would crowd the registers, with their bytes. Only `volatile` keeps them in memory."""
    sizes = zip(scope.buffers, scope.sizes, strict=True)
    cold = {x: int(size) * x.dtype.itemsize for x, size in sizes if x.is_cold and isinstance(size, IntImm)}
    for access in (x for x in walk(scope.body) if isinstance(x, BufferLoad | BufferStore)) if cold else ():
        if isinstance(access, Address) or access.indices[0].dtype.lanes > 1:  # it goes by a pointer
            cold.pop(access.buffer, None)
    return {x: size for x, size in cold.items() if size >= _CROWDING_BYTES}


def move_buffers(root: Stmt, moved: dict[Buffer, Buffer], reindex: Reindex = lambda _, indices: indices) -> Stmt:
    """Replace buffers by others, which `reindex` may give a new layout."""

    def rule(node: Node) -> Node:
        match node:
            case BufferLoad(buffer=old, indices=indices) | BufferStore(buffer=old, indices=indices) if old in moved:
                return node.replace(buffer=moved[old], indices=reindex(old, indices))
            case Allocate(buffers, sizes, body):
                sizes = tuple(moved[old].size if old in moved else n for old, n in zip(buffers, sizes, strict=True))
                return Allocate(tuple(moved.get(old, old) for old in buffers), sizes, body)
        return node

    return rewrite(root, rule, lambda node: is_expr(node) and not node.reads) if moved else root


def take_buffers(root: Stmt, wanted: Callable[[Buffer], bool]) -> tuple[list[Buffer], Stmt]:
    """Take some allocations out of `root`, and return their buffers and the rest.

    Those of parallel loops stay with their threads.
    """
    taken: dict[Buffer, None] = {}

    def without(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is ForKind.PARALLEL:
            return stmt
        if not isinstance(stmt, Allocate):
            return map_bodies(stmt, without)
        taken.update((buffer, None) for buffer in stmt.buffers if wanted(buffer))
        return allocate([buffer for buffer in stmt.buffers if buffer not in taken], without(stmt.body))

    rest = without(root)
    return list(taken), rest


def free_names(stmt: Stmt) -> dict[Buffer | Var, None]:
    """List the variables and buffers that are used outside every loop, name and allocation of theirs, in order."""
    used: dict[Buffer | Var, None] = {stmt.buffer: None} if isinstance(stmt, BufferStore) else {}
    own: set[Buffer | Var] = set()
    match stmt:
        case For(var) | LetStmt(var):
            own = {var}
        case Allocate(buffers):
            own = set(buffers)
    is_note = isinstance(stmt, AttrStmt)
    for child in stmt.children[1:] if isinstance(stmt, For | LetStmt) else stmt.children:
        if isinstance(child, Stmt):
            used |= {name: None for name in free_names(child) if name not in own}
        elif isinstance(child, Expr) and not is_note:
            nodes = (node for node in walk(child) if isinstance(node, Var | BufferLoad))
            used |= {node if isinstance(node, Var) else node.buffer: None for node in nodes}
    return used

"""Statements: the grammar of a loop nest. Unlike expressions, they are not interned."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial
from itertools import repeat
from types import NoneType
from typing import TYPE_CHECKING, Any

from tex.base.notebook_hooks import notebook_hook
from tex.dtype import INT32
from tex.errors import ExpressionError
from tex.tir.buffer import Buffer
from tex.tir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Add,
    BufferLoad,
    Call,
    CommReducer,
    Expr,
    StringImm,
    Sub,
    ThreadVar,
    Var,
    const,
    convert,
    fold,
)
from tex.tir.node import Node, find, rewrite
from tex.tir.vectors import lane_of


class Stmt(Node):
    _repr_html_ = notebook_hook("code:source_html")

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        """Convert the fields that users' passes write, as in `For(i, 0, 8, ...)`, and lists to tuples."""
        for hint, value in zip(cls.hints, values):  # noqa: B905  (the keyword is slow)
            if not isinstance(value, _TYPES.get(hint, ())) and _as_field(hint, value) is not value:
                return tuple(map(_as_field, cls.hints, values))
        return None

    if TYPE_CHECKING:

        @property
        def bodies(self) -> list[Stmt]:
            """The statements directly inside it."""

    def _summarize(self, values: tuple[object, ...]) -> None:
        Node._summarize(self, values)
        self.__dict__["bodies"] = [child for child in self.children if isinstance(child, Stmt)]


def _as_field(hint: str, value: Any) -> object:
    """Return `value` in the type that a field's annotation names."""
    if isinstance(value, _TYPES.get(hint, ())):
        return value
    if hint.startswith("tuple[") and isinstance(value, list | tuple):
        parts = tuple(map(_as_field, repeat(hint[6:-6]), value))
        return value if type(value) is tuple and all(map(operator.is_, parts, value)) else parts
    if hint.startswith("Expr"):
        return StringImm(value) if isinstance(value, str) else convert(value)
    if hint.startswith("Stmt"):
        return as_stmt(value)
    if hint.startswith("tuple[") or (hint == "ForKind" and value not in list(ForKind)):
        raise ExpressionError(
            f"expected a {hint.partition('[')[0]}, not {value!r}",
            fix="check the order of the node's arguments",
            kind="wrong-type",
        )
    return ForKind(value) if hint == "ForKind" else value


def as_stmt(value: object) -> Stmt:
    """Return a statement, or a call as one. TVM's way to write a barrier is such a call."""
    if isinstance(value, Stmt):
        return value
    if not isinstance(value, Expr):
        fix = "return the statement, such as ib.get() or a call_extern"
        raise ExpressionError(f"expected a statement or a call, not {value!r}", fix=fix, kind="wrong-type")
    return Barrier(()) if isinstance(value, Call) and value.name == "tvm_storage_sync" else Evaluate(value)


class ForKind(IntEnum):
    SERIAL = 0
    PARALLEL = 1
    VECTORIZED = 2
    UNROLLED = 3
    THREAD_BINDING = 4  # the variable is a ThreadVar
    PIPELINED = 5  # serial, but its shared stages must be fetched ahead


_TYPES: dict[str, Any] = {x.__name__: x for x in (Buffer, Expr, ForKind, Stmt, Var)}
_TYPES |= {"Expr | None": (Expr, NoneType), "Stmt | None": (Stmt, NoneType)}


class For(Stmt):
    loop_var: Var
    min: Expr
    extent: Expr
    kind: ForKind
    body: Stmt

    Serial, Parallel, Vectorized, Unrolled = list(ForKind)[:4]
    for_type = property(lambda self: self.kind)

    @classmethod
    def _without_extras(cls, values: tuple[object, ...]) -> tuple[object, ...]:
        """Drop the unused number that stood before the body until TVM 0.7."""
        return super()._without_extras(values[:4] + values[5:] if isinstance(values[4], int) else values)

    @property
    def end(self) -> Expr:
        """One past the last value of the variable."""
        match self.min, self.extent:
            case start, Sub(end, subtracted) if subtracted is start:
                return end
        return fold(Add(self.min, self.extent))

    @property
    def level(self) -> str:
        """The level of a loop over threads: blockIdx, threadIdx or vthread. That of any other loop is empty."""
        is_bound = self.kind is ForKind.THREAD_BINDING
        return self.loop_var.level if is_bound and isinstance(self.loop_var, ThreadVar) else ""

    @property
    def is_hardware(self) -> bool:
        """Whether blocks or threads run this loop. The outermost such loop starts a kernel."""
        return self.level in ("blockIdx", "threadIdx")


class While(Stmt):
    """A loop with a condition, which only users write."""

    condition: Expr
    body: Stmt


class BufferStore(Stmt):
    """A store of an element, or a vector of them. Lanes whose `predicate` is false are not written."""

    buffer: Buffer
    value: Expr
    indices: tuple[Expr, ...]
    predicate: Expr | None = None

    buffer_var = property(lambda self: self.buffer)
    index = property(lambda self: BufferLoad(self.buffer, self.indices).index)


class IfThenElse(Stmt):
    condition: Expr
    then_case: Stmt
    else_case: Stmt | None = None


class SeqStmt(Stmt):
    seq: tuple[Stmt, ...]


class LetStmt(Stmt):
    var: Var
    value: Expr
    body: Stmt


class Allocate(Stmt):
    """Uninitialized buffers that live while `body` runs. `sizes` counts their elements, where passes can reach it."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Expr, ...]
    body: Stmt


class SharedMemory(Allocate):
    """All that a block shares, once it is laid out. The `dynamic` buffers lie in one block, sized at the launch."""

    dynamic: tuple[Buffer, ...]
    offsets: tuple[Expr, ...]  # of those, in bytes
    static_bytes: int  # of the others
    dynamic_bytes: Expr

    @property
    def static(self) -> dict[Buffer, int]:
        """The plain arrays, each with its number of elements."""
        return {x: int(size) for x, size in zip(self.buffers, self.sizes, strict=True) if x not in self.dynamic}


class Evaluate(Stmt):
    """A call, made for its effects."""

    value: Expr


class Instruction(Stmt):
    """A GPU's copy, product or wait, from `gpu/instructions.py`."""


class Prefetch(Stmt):
    """A request to the cache for an element, which need not exist."""

    element: BufferLoad


class WordStore(BufferStore):
    """A store of int32, each to the four bytes from an element on. Its lanes are a word apart."""


class Transpose(Stmt):
    """Transpose a square of vectors in place. Only its first `rows` need have been written."""

    square: Buffer
    rows: int


class AttrStmt(Stmt):
    """A note on `body`, such as a pragma. Users' passes may read it, and none is left when code is generated."""

    node: object
    attr_key: str
    value: Expr
    body: Stmt


class Barrier(Stmt):
    """A wait for every thread of the block: because of a hazard on `buffers`, or with none, because the user asked."""

    buffers: tuple[Buffer, ...]


class ThreadReduce(Stmt):
    """Combine each thread's `accumulators` across `threads`, and leave the result in all of them."""

    combiner: CommReducer
    accumulators: tuple[BufferLoad, ...]
    threads: tuple[Var, ...]


class Launch(Stmt):
    """Run an outlined function: a GPU kernel over a grid, a parallel loop on the thread pool, or a plain nest."""

    function: str
    args: tuple[Buffer | Var, ...]
    sizes: tuple[Expr, ...]  # none for a plain call; a loop's extent; or a grid, a block and the dynamic shared bytes

    def _summarize(self, values: tuple[object, ...]) -> None:
        super()._summarize((self.sizes,))  # `args` mirrors the function's parameters, so no pass may touch it


NOTHING = SeqStmt(())


def seq(parts: Iterable[Stmt]) -> Stmt:
    """Join statements in order, with nested sequences flattened."""
    flat = [stmt for part in parts for stmt in parts_of(part)]
    return NOTHING if not flat else flat[0] if len(flat) == 1 else SeqStmt(tuple(flat))


def parts_of(stmt: Stmt) -> tuple[Stmt, ...]:
    return stmt.seq if isinstance(stmt, SeqStmt) else (stmt,)


def loop(var: Var, extent: Expr, body: Stmt, kind: ForKind = ForKind.SERIAL) -> For:
    return For(var, ZERO, extent, kind, body)


def guard(condition: Expr, body: Stmt) -> Stmt:
    if condition is FALSE or body is NOTHING:
        return NOTHING
    return body if condition is TRUE else IfThenElse(condition, body)


def allocate(buffers: Sequence[Buffer], body: Stmt) -> Stmt:
    return Allocate(tuple(buffers), tuple(buffer.size for buffer in buffers), body) if buffers else body


def store_all(targets: Sequence[BufferLoad], values: Sequence[Expr]) -> Stmt:
    """Give each element its value, all at once: no value sees another's store."""
    if len(targets) == 1:
        return store_lanes(BufferStore(targets[0].buffer, values[0], targets[0].indices))
    names = [Var(f"{target.buffer.name}.next", target.dtype) for target in targets]
    stmt = seq(BufferStore(target.buffer, name, target.indices) for target, name in zip(targets, names, strict=True))
    for name, value in zip(reversed(names), reversed(values), strict=True):
        stmt = LetStmt(name, value, stmt)
    return stmt


def store_lanes(store: BufferStore) -> Stmt:
    """Turn a store of a vector that the user declared into a vectorized loop. No lane sees what another has stored."""
    if (lanes := store.value.dtype.lanes) == 1:
        return store
    lane, buffer = Var("lane", INT32), store.buffer
    value, indices = lane_of(store.value, lane), tuple(lane_of(x, lane) for x in store.indices)
    each_lane = partial(loop, lane, const(lanes), kind=ForKind.VECTORIZED)
    if all(load is BufferLoad(buffer, indices) for load in find(value, BufferLoad) if load.buffer is buffer):
        return each_lane(BufferStore(buffer, value, indices))
    held = Buffer(f"{buffer.name}.next", buffer.dtype, (const(lanes),), "local")
    steps = BufferStore(held, value, (lane,)), BufferStore(buffer, BufferLoad(held, (lane,)), indices)
    return allocate([held], seq(map(each_lane, steps)))


def is_expr(node: Node) -> bool:
    return isinstance(node, Expr)


def statements(root: Stmt) -> list[Stmt]:
    """List every statement in `root`, inner ones first."""
    found, stack = [], [root]
    while stack:
        found.append(stmt := stack.pop())
        stack += stmt.bodies
    return list(dict.fromkeys(reversed(found)))


def rewrite_statements(root: Stmt, rule: Callable[[Stmt], Stmt]) -> Stmt:
    return rewrite(root, rule, is_expr)


def map_bodies(stmt: Stmt, f: Callable[[Stmt], Stmt]) -> Stmt:
    """Apply `f` to the statements directly inside `stmt`. A pass that works from the top down uses this."""
    if not stmt.bodies:
        return NOTHING if isinstance(stmt, SeqStmt) else stmt
    mapped = stmt.map(lambda child: f(child) if isinstance(child, Stmt) else child)
    return seq(mapped.seq) if isinstance(mapped, SeqStmt) else mapped


def nest(loops: Sequence[For], body: Stmt) -> Stmt:
    """Put `body` inside copies of `loops`, outermost first."""
    for outer in reversed(loops):
        body = outer.replace(body=body)
    return body

"""The memory requests of a kernel's warps, found by working out its addresses for a few blocks and iterations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Var
from tex.tir.external import Address
from tex.tir.faults import is_rare
from tex.tir.gpu.instructions import Copy, LoadMatrices, StartCopy
from tex.tir.gpu.wmma import MatrixCall, WmmaTiles
from tex.tir.node import walk
from tex.tir.queries.conditions import evaluated_children
from tex.tir.queries.kernels import kernel_parts, tag_of
from tex.tir.stmt import NOTHING, BufferStore, For, IfThenElse, LetStmt, Stmt

WARP = 32
Values = Mapping[Var, Any]  # a number, an array with one for each thread, or None for what depends on data

_OPERATIONS: dict[type, Callable[..., Any]] = {
    e.Min: np.minimum,
    e.Max: np.maximum,
    e.And: np.logical_and,
    e.Or: np.logical_or,
    e.Not: np.logical_not,
    e.Select: np.where,
    e.Div: lambda a, b: np.trunc(np.divide(a, b)).astype("int64"),
    e.Mod: np.fmod,
}
_OPERATIONS |= {e.FloorDiv: np.floor_divide, e.PlainDiv: np.floor_divide, e.FloorMod: np.mod, e.PlainMod: np.mod}
_OPERATIONS |= {kind: getattr(operator, kind.__name__.lower()) for kind in (e.Add, e.Sub, e.Mul, e.EQ, e.NE)}
_OPERATIONS |= {e.LT: operator.lt, e.LE: operator.le, e.GT: operator.gt, e.GE: operator.ge}
_OPERATIONS |= {e.BitAnd: operator.and_, e.BitOr: operator.or_, e.BitXor: operator.xor}
_OPERATIONS |= {e.ShiftLeft: np.left_shift, e.ShiftRight: np.right_shift}


class Request(NamedTuple):
    """One instruction, as each warp of a block runs it."""

    buffer: Buffer
    is_store: bool
    width: int  # the bytes of one thread
    addresses: Any  # [warp, lane], in bytes from the buffer's start; None if they depend on data
    active: Any
    weight: float  # how many times it stands for


def evaluate(root: Expr, values: Values) -> Any:
    known: dict[int, Any] = {}
    for x in walk(root, lambda x: isinstance(x, BufferLoad)):
        parts = [known.get(id(child)) for child in x.children]
        if isinstance(x, Var | e.Const):
            known[id(x)] = values.get(x) if isinstance(x, Var) else x.value
        elif isinstance(x, e.Cast | e.Index):
            known[id(x)] = parts[0]
        elif type(x) in _OPERATIONS and not any(part is None for part in parts):
            with np.errstate(all="ignore"):
                known[id(x)] = _OPERATIONS[type(x)](*parts)
    return known.get(id(root))


def requests_of(kernel: For, values: Values) -> Iterator[Request]:
    """List the requests of a kernel's first block, and of one in the middle."""
    loops, body = kernel_parts(kernel)
    extents = {loop: max(int(evaluate(loop.extent, values)), 1) for loop in loops}
    count = math.prod(n for loop, n in extents.items() if loop.level == "threadIdx")
    thread = np.arange(count + -count % WARP).reshape(-1, WARP)
    for part in (0, 0.5):
        own, rest = dict(values), thread
        for loop in sorted(loops, key=tag_of):
            if loop.level == "threadIdx":
                rest, own[loop.loop_var] = divmod(rest, extents[loop])
            else:
                own[loop.loop_var] = int(extents[loop] * part)
        yield from _in_statement(body, own, thread < count, 1)


def _where(condition: Expr, values: Values, active: Any, wanted: bool = True) -> Any:
    holds = evaluate(condition, values)
    return active if holds is None else active & (np.asarray(holds, bool) == wanted)


def _in_statement(stmt: Stmt, values: Values, active: Any, weight: float) -> Iterator[Request]:
    if not active.any():
        return
    for part in (x for x in stmt.children if isinstance(x, Expr)):
        yield from _in_expression(part, values, active, weight, set())
    match stmt:
        case BufferStore(buffer, _, (index,)):
            yield from _request(buffer, index, True, 1, values, active, weight)
        case Copy(to, source, count):
            reading = _where(stmt.valid > 0, values, active) if isinstance(stmt, StartCopy) else active
            yield from _request(source.buffer, source.indices[0], False, count, values, reading, weight)
            yield from _request(to.buffer, to.indices[0], True, count, values, active, weight)
        case LoadMatrices(_, Address(buffer, (index,))):
            yield from _request(buffer, index, False, 16 // buffer.dtype.itemsize, values, active, weight)
        case For(var, start, extent, _, body):
            first, count = evaluate(start, values), evaluate(extent, values)
            longest = 1 if count is None else int(np.max(count))
            for step in (steps := {0, longest // 2} if longest > 0 else set()):
                inside = active if count is None else active & (step < count)
                position = None if first is None else first + step
                yield from _in_statement(body, {**values, var: position}, inside, weight * longest / len(steps))
        case IfThenElse(_, _, usual) if is_rare(stmt):
            yield from _in_statement(usual or NOTHING, values, active, weight)
        case IfThenElse(condition, yes, no):
            for branch, wanted in ((yes, True), (no, False)):
                if branch is not None:
                    yield from _in_statement(branch, values, _where(condition, values, active, wanted), weight)
        case LetStmt(var, value, body):
            yield from _in_statement(body, {**values, var: evaluate(value, values)}, active, weight)
        case _:
            for child in stmt.bodies:
                yield from _in_statement(child, values, active, weight)


def _in_expression(root: Expr, values: Values, active: Any, weight: float, seen: set[int]) -> Iterator[Request]:
    stack = [(root, active)]
    while stack:
        x, active = stack.pop()
        if not x.reads or id(x) in seen or isinstance(x, Address):
            continue
        seen.add(id(x))
        match x:
            case MatrixCall(_, _, (_, Address() as matrix, stride, _)) if not isinstance(matrix.buffer, WmmaTiles):
                # Each lane takes 16 bytes, and the lanes cover the rows of a tile of 16 × 16.
                lane, each = np.arange(WARP), 16 // matrix.buffer.dtype.itemsize
                offset = Var("offset", matrix.indices[0].dtype)
                apart, per_row = evaluate(stride, values), 1 if matrix.buffer.scope == "shared" else max(16 // each, 1)
                row, column = lane // per_row % 16, (lane % per_row + lane // 16 // per_row) * each
                lanes = None if apart is None else row * apart + column
                index, own = e.Add(matrix.indices[0], offset), {**values, offset: lanes}
                yield from _request(matrix.buffer, index, matrix.access == "w", each, own, active, weight)
            case BufferLoad(buffer, (index,)):
                yield from _request(buffer, index, False, 1, values, active, weight)
        stack += [(child, _where(needed, values, active)) for child, needed in evaluated_children(x) if child.reads]


def _request(
    buffer: Buffer, index: Expr, is_store: bool, count: int, values: Values, active: Any, weight: float
) -> Iterator[Request]:
    if buffer.scope != "local" and active.any():
        place, size = evaluate(index, values), buffer.dtype.itemsize
        addresses = None if place is None else np.broadcast_to(np.asarray(place, "int64") * size, active.shape)
        yield Request(buffer, is_store, count * size, addresses, active, weight)

"""The memory requests of a kernel's warps, found by working out the addresses of a sample of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tex.base.chips import WARP
from tex.tir import expr as e
from tex.tir.atomics import Atomic
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Var
from tex.tir.external import Address
from tex.tir.faults import is_rare
from tex.tir.gpu.instructions import Copy, LoadMatrices, StartBox, StartCopy
from tex.tir.gpu.wmma import MatrixCall, WmmaTiles
from tex.tir.node import walk
from tex.tir.queries.conditions import evaluated_children
from tex.tir.queries.kernels import kernel_parts, tag_of
from tex.tir.stmt import NOTHING, BufferStore, For, IfThenElse, LetStmt, Stmt

_SAMPLE = 1024  # warps, each at a step of its own, that stand for all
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


class Warps(NamedTuple):
    """A sample of the warps that reach a statement, over all blocks and steps. Each array has a row for each."""

    values: Values
    threads: Any  # [warp, lane], the number of each thread in its block
    active: Any  # [warp, lane]
    weight: float  # how many each stands for

    def knowing(self, var: Var, value: Any) -> Warps:
        return self._replace(values={**self.values, var: value})

    def where(self, condition: Expr, wanted: bool = True) -> Warps:
        """Keep the threads in which a condition is as wanted. One that depends on data keeps them all."""
        holds = evaluate(condition, self.values)
        return self if holds is None else self.only(np.asarray(holds, bool) == wanted)

    def through(self, loop: For) -> Warps:
        """Go through all the steps of a loop, or a sample if they are many. One of unknown length takes one step."""
        first, count = evaluate(loop.min, self.values), evaluate(loop.extent, self.values)
        longest = 1 if count is None else max(int(np.where(self.active, count, 0).max(initial=0)), 0)
        warps, total = len(self.active), len(self.active) * longest
        if not (size := min(total, _SAMPLE)):
            return self.only(False)
        rows, steps = np.arange(size) % warps, np.arange(size) * longest // size
        if size < total:  # so that no step goes with a certain kind of warp
            shuffled = np.random.default_rng(len(self.values)).permutation
            rows = shuffled(shuffled(warps)[rows])
        inside = self._rows(rows)._replace(weight=self.weight * total / size)
        inside = inside.knowing(loop.loop_var, None if first is None else _of_rows(first, rows) + steps[:, None])
        return inside if count is None else inside.only(steps[:, None] < _of_rows(count, rows))

    def only(self, lanes: Any) -> Warps:
        some = self._replace(active=self.active & lanes)
        busy = some.active.any(1)
        return some if busy.all() else some._rows(np.flatnonzero(busy))

    def _rows(self, rows: Any) -> Warps:
        values = {var: _of_rows(value, rows) for var, value in self.values.items()}
        return Warps(values, self.threads[rows], self.active[rows], self.weight)


def _of_rows(value: Any, rows: Any) -> Any:
    return value[rows] if np.ndim(value) == 2 else value


class Request(NamedTuple):
    """One instruction, as a sample of warps run it. The last three fields are those of `Warps`."""

    buffer: Buffer
    is_store: bool
    width: int  # the bytes of one thread
    addresses: Any  # [warp, lane], in bytes from the buffer's start; None if they depend on data
    threads: Any
    active: Any
    weight: float

    @property
    def steps(self) -> Any:
        """The bytes from each thread's address to its neighbour's."""
        return np.diff(self.addresses)[self.active[:, 1:] & self.active[:, :-1]]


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
    """List the requests of one launch."""
    loops, body = kernel_parts(kernel)
    extents = {x: int(evaluate(x.extent, values)) for x in sorted(loops, key=tag_of) if x.level == "threadIdx"}
    if min(extents.values(), default=1) < 1:
        return
    count = math.prod(extents.values())
    rest = threads = np.arange(count + -count % WARP).reshape(-1, WARP)
    warps = Warps(values, threads, threads < count, 1)
    for loop, extent in extents.items():
        rest, index = divmod(rest, extent)
        warps = warps.knowing(loop.loop_var, index)
    for loop in (x for x in loops if x not in extents):
        warps = warps.through(loop)
    yield from _in_statement(body, warps)


def _in_statement(stmt: Stmt, warps: Warps) -> Iterator[Request]:
    if not warps.active.any():
        return
    for part in (x for x in stmt.children if isinstance(x, Expr)):
        yield from _in_expression(part, warps)
    match stmt:
        case BufferStore(buffer, _, (index,)):
            yield from _request(buffer, index, True, 1, warps)
        case Copy(to, source, count):
            reading = warps.where(stmt.valid > 0) if isinstance(stmt, StartCopy) else warps
            yield from _request(source.buffer, source.indices[0], False, count, reading)
            yield from _request(to.buffer, to.indices[0], True, count, warps)
        case StartBox(_, tensor):  # by one thread, in whole sectors
            yield from _request(tensor.source, e.ZERO, False, math.prod(tensor.box), warps.only(warps.threads == 0))
        case LoadMatrices(_, Address(buffer, (index,))):
            yield from _request(buffer, index, False, 16 // buffer.dtype.itemsize, warps)
        case For():
            yield from _in_statement(stmt.body, warps.through(stmt))
        case IfThenElse(_, _, usual) if is_rare(stmt):
            yield from _in_statement(usual or NOTHING, warps)
        case IfThenElse(condition, yes, no):
            yield from _in_statement(yes, warps.where(condition))
            if no is not None:
                yield from _in_statement(no, warps.where(condition, False))
        case LetStmt(var, value, body):
            yield from _in_statement(body, warps.knowing(var, evaluate(value, warps.values)))
        case _:
            for child in stmt.bodies:
                yield from _in_statement(child, warps)


def _in_expression(root: Expr, warps: Warps) -> Iterator[Request]:
    stack, seen = [(root, warps)], set()
    while stack:
        x, warps = stack.pop()
        if not x.reads or id(x) in seen or isinstance(x, Address):
            continue
        seen.add(id(x))
        match x:
            case MatrixCall(_, _, (_, Address() as matrix, stride, _)) if not isinstance(matrix.buffer, WmmaTiles):
                # Each lane takes 16 bytes, and the lanes cover the rows of a tile of 16 × 16.
                lane, each = warps.threads % WARP, 16 // matrix.buffer.dtype.itemsize
                offset, apart = Var("offset", matrix.indices[0].dtype), evaluate(stride, warps.values)
                per_row = 1 if matrix.buffer.scope == "shared" else max(16 // each, 1)
                row, column = lane // per_row % 16, (lane % per_row + lane // 16 // per_row) * each
                own = warps.knowing(offset, None if apart is None else row * apart + column)
                yield from _request(matrix.buffer, e.Add(matrix.indices[0], offset), matrix.access == "w", each, own)
            case Atomic(element=BufferLoad(buffer, (index,))):
                yield from _request(buffer, index, True, 1, warps)
                stack.append((index, warps))
            case BufferLoad(buffer, (index,)):
                yield from _request(buffer, index, False, 1, warps)
        stack += [(child, warps.where(needed)) for child, needed in evaluated_children(x) if child.reads]


def _request(buffer: Buffer, index: Expr, is_store: bool, count: int, warps: Warps) -> Iterator[Request]:
    if buffer.scope != "local" and warps.active.any():
        place, size = evaluate(index, warps.values), buffer.dtype.itemsize
        addresses = None if place is None else np.broadcast_to(np.asarray(place, "int64") * size, warps.active.shape)
        yield Request(buffer, is_store, count * size, addresses, warps.threads, warps.active, warps.weight)

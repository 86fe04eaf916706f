"""Multiply pairs of bfloat16 by the CPU's instruction, which takes subnormals for 0, wherever none can arise.

                                           tiny = has_tiny(A[0:n]) | has_tiny(B[0:16 * n])
for k in range(n // 2):                    if tiny or a sum in C is tiny:
    C[0] = dot_pairs(A, B, C[0])    =>         (the loop as it was)
                                           else:
                                               for k in range(n // 2):  C[0] = dot_pairs_flushing(A, B, C[0])

A factor is tiny below 2⁻⁵⁶, and a sum below 2⁻¹⁰⁰, unless it is 0. Without those, every product and every sum is a
multiple of 2⁻¹²⁶. An operand is looked at outside the loops that read it again, so the test costs little.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tex.arith.poly import Poly
from tex.dtype import BOOL, INT32, INT64
from tex.passes.common.context import variables_defined
from tex.passes.common.lower_indices import with_index_width
from tex.passes.cpu.runs import start_of, tile_updates
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Ramp, cast, const, fold
from tex.tir.faults import unlikely
from tex.tir.node import Node, find, rewrite, substitute
from tex.tir.queries.memory import buffers_allocated, buffers_written, free_names
from tex.tir.stmt import BufferStore, For, ForKind, IfThenElse, Stmt, allocate, map_bodies, seq
from tex.tir.vectors import WordLoad

_LEAST_SUM = 2.0**-100
_LEAST_STEPS = 8  # of a loop, to repay the test of its sums


class _Scan(NamedTuple):
    """A `stmt` that sets `flag` if a loop's part of an `operand` has a tiny element."""

    operand: Buffer
    flag: BufferLoad
    stmt: Stmt


def flush_where_harmless(stmt: Stmt) -> Stmt:
    has_pairs = any(x.name == "dot_pairs" for x in find(stmt, e.Call))
    return _visit(stmt, (), defaultdict(list)) if has_pairs else stmt


def _visit(stmt: Stmt, around: tuple[Stmt, ...], scans: dict[int, list[_Scan]]) -> Stmt:
    """Rewrite a statement, and put before it the `scans` that the loops inside leave for its depth."""
    if isinstance(stmt, For) and (stores := _sums_of_pairs(stmt)):
        flags = []
        for scan in _scans_of(stmt, stores):
            depth, scan = _hoisted(scan, around)
            scans[depth].append(scan)
            flags.append(e.NE(scan.flag, e.ZERO))
        is_unusual = reduce(e.Or, [*flags, _has_tiny_sum(stores)])
        result: Stmt = IfThenElse(unlikely(is_unusual), stmt, rewrite(stmt, _flushing))
    else:
        result = map_bodies(stmt, lambda part: _visit(part, (*around, stmt), scans))
    own = scans.pop(len(around), [])
    clear = (BufferStore(x.flag.buffer, e.ZERO, x.flag.indices) for x in own)
    return allocate([x.flag.buffer for x in own], seq([*clear, *(x.stmt for x in own), result])) if own else result


def _flushing(node: Node) -> Node:
    return node.replace(name="dot_pairs_flushing") if isinstance(node, e.Call) and node.name == "dot_pairs" else node


def _sums_of_pairs(loop: For) -> list[BufferStore]:
    is_short = isinstance(loop.extent, e.IntImm) and loop.extent.value < _LEAST_STEPS
    return [] if is_short else [store for store, _ in tile_updates(loop, "dot_pairs")]


def _has_tiny_sum(stores: Sequence[BufferStore]) -> Expr:
    def is_tiny(x: Expr) -> Expr:
        magnitude = e.Call(x.dtype, "fabs", (x,))
        return e.And(e.LT(magnitude, const(_LEAST_SUM, x.dtype)), e.NE(x, const(0, x.dtype)))

    by_lanes = defaultdict[int, list[Expr]](list)
    for x in {BufferLoad(x.buffer, x.indices, x.predicate): None for x in stores}:
        by_lanes[x.dtype.lanes].append(is_tiny(x))
    tests: list[Expr] = [e.Call(BOOL, "any", (reduce(e.Or, masks),)) for masks in by_lanes.values()]
    return reduce(e.Or, tests)


def _scans_of(loop: For, stores: Sequence[BufferStore]) -> Iterator[_Scan]:
    """Yield a scan of what the loop reads, for each operand."""
    loads = find(seq(stores), WordLoad)
    for buffer in dict.fromkeys(x.buffer for x in loads):
        flag = BufferLoad(Buffer(f"{buffer.name}.is_tiny", INT32, (e.ONE,), "local"), (const(0, INT64),))
        runs = _runs([x for x in loads if x.buffer is buffer])
        yield _Scan(buffer, flag, seq(_scan_over(loop, buffer, first, width, flag) for first, width in runs))


def _runs(loads: Sequence[WordLoad]) -> list[tuple[Expr, int]]:
    """Join loads that follow each other in memory. Each run has its first index, and its number of elements."""
    runs: list[tuple[Expr, int]] = []
    for index in (x.indices[0] for x in loads):
        for n, (first, width) in enumerate(runs):
            if (start_of(index) - start_of(first)).value == width:
                runs[n] = first, width + 2 * index.dtype.lanes
                break
        else:
            runs.append((index.base if isinstance(index, Ramp) else index, 2 * index.dtype.lanes))
    return runs


def _scan_over(loop: For, buffer: Buffer, first: Expr, width: int, flag: BufferLoad) -> Stmt:
    """Look at a run in every step of the loop: all at once, if the steps leave only small gaps."""

    def scan(start: Expr, count: Expr) -> Stmt:  # which may have left the guards that kept it inside the buffer
        end = e.Min(fold(e.Add(start, count)), _size(buffer))
        start = e.Max(start, const(0, INT64))
        found = e.Call(INT32, "has_tiny", (BufferLoad(buffer, (start,)), e.Sub(end, start)))
        return BufferStore(flag.buffer, e.BitOr(flag, found), flag.indices)

    step = start_of(first).slope(loop.loop_var)
    if step is None or not 0 <= step <= 4 * width:
        return loop.replace(body=scan(first, const(width, INT64)))
    count = (cast(loop.extent, INT64) - 1) * step + width
    return scan(rewrite(substitute(first, {loop.loop_var: cast(loop.min, loop.loop_var.dtype)}), fold), count)


def _size(buffer: Buffer) -> Expr:
    return with_index_width(e.Index(INT64, Poly.of(buffer.size).expr()), INT64)


def _hoisted(scan: _Scan, around: Sequence[Stmt]) -> tuple[int, _Scan]:
    """Take a scan out of the last loop that only repeats it, and count the statements that are still around it."""
    best = len(around), scan
    for depth, outer in reversed([*enumerate(around)]):
        is_shared = isinstance(outer, For) and outer.kind is not ForKind.SERIAL
        if is_shared or scan.operand in buffers_written(outer) | buffers_allocated(outer):
            break
        if (
            isinstance(outer, For)
            and outer.loop_var in free_names(scan.stmt)
            and not (outer.min.reads or outer.extent.reads)
        ):
            scan = scan._replace(stmt=outer.replace(body=scan.stmt))
        elif any(x in variables_defined(outer) for x in free_names(scan.stmt)):
            break
        elif isinstance(outer, For):
            best = depth, scan
    return best

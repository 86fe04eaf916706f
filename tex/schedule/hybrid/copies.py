"""Each thread has its own copy of a local tensor, and each block of a shared one, wherever the source allocates it.

Plain Python has a single one. The two agree unless one thread reads what another wrote.
"""

from __future__ import annotations

from collections.abc import Iterator

from tex.arith.facts import Facts
from tex.schedule.analysis.accesses import Access, find_accesses, find_clash, precedes, rival_pairs
from tex.schedule.analysis.races import Race, has_copies
from tex.schedule.gpu.launches import runs_once
from tex.schedule.hybrid.fills import is_written_first, sure_writes
from tex.tir import expr as e
from tex.tir.expr import Expr
from tex.tir.queries.kernels import hardware_loops, tag_of
from tex.tir.stmt import For, SeqStmt, Stmt


def find_lost_writes(kernel: Stmt, facts: Facts) -> Iterator[Race]:
    accesses = find_accesses(kernel)
    for tag, threads in {tag_of(loop): loop for loop in hardware_loops(kernel)}.items():
        own = [x for x in accesses if has_copies(x.buffer, threads) and not _is_private(x, tag)]
        exposed = [x for x in own if x.value is not None or not _follows_own_write(x, own, tag, facts)]
        for write, other in rival_pairs(exposed):
            if other.value is not None or (writer := _runner(write, tag)) is None:
                continue
            read = other.again(write.allocation_depth())
            reader = _runner(read, tag)
            found = find_clash(
                write, read, [precedes(write, read), e.TRUE if reader is None else e.NE(writer, reader)], facts
            )
            if (example := found.example) is not None:
                first, second = (_iteration(x, tag, example) for x in (write, read))
                yield Race(
                    threads, write.buffer, True, f"{first} writes {write.element(example)}, which {second} reads"
                )
            elif not found.is_empty:
                yield Race(threads, write.buffer, False, f"one may read what another wrote to {write.buffer.name}")


def _loop(access: Access, tag: str) -> int | None:
    """Find which loop of an access is bound to `tag`."""
    return next((place for place, x in enumerate(access.loops) if x.is_hardware and tag_of(x) == tag), None)


def _is_private(access: Access, tag: str) -> bool:
    place = _loop(access, tag)
    return place is not None and access.allocation_depth() > place


def _unit(access: Access, tag: str) -> int:
    """Find the level, in an access's path, of its loop over `tag` or, with none, of its step."""
    levels = list(enumerate(stmt for stmt, _ in access.path))
    loops = (level for level, x in levels if isinstance(x, For) and x.is_hardware and tag_of(x) == tag)
    steps = (level for level, x in levels if not isinstance(x, SeqStmt) and not hardware_loops(x))
    return next(loops, next(steps, len(levels) - 1))


def _runner(access: Access, tag: str) -> Expr | None:
    """Find the index that makes an access, or None if they all do."""
    if (place := _loop(access, tag)) is not None:
        return e.Sub(access.variables[place], access.loops[place].min)
    step, _ = access.path[_unit(access, tag)]
    return e.ZERO if not hardware_loops(step) and runs_once(step, tag) else None


def _follows_own_write(read: Access, accesses: list[Access], tag: str, facts: Facts) -> bool:
    level, place = _unit(read, tag), _loop(read, tag)
    near = [x for x in accesses if x.buffer is read.buffer and x.place[:level] == read.place[:level]]
    depth = max(read.loops_above(level) if place is None else place + 1, read.allocation_depth())
    return is_written_first(read, sure_writes(near), depth, facts)


def _iteration(access: Access, tag: str, example: dict[e.Var, int]) -> str:
    if (place := _loop(access, tag)) is None:
        return f"the code outside the loops over {tag}"
    return f"{access.variables[place].name}={example[access.variables[place]]}"

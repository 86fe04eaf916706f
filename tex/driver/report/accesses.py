"""The loads and the stores of each buffer: what they cost, and what to do about those that cost much."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tex.arith.poly import Poly
from tex.driver.report.banks import INTERLEAVED, advice_on_banks
from tex.driver.report.costs import Cost, cost_of
from tex.driver.report.requests import Request, Values, evaluate
from tex.driver.report.scheduled import Scheduled
from tex.tir.buffer import Buffer
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

_NOTICEABLE = 1.3  # times the fewest sectors; a run of elements that starts inside a sector stays below
_WORTH_A_FIX = 0.1  # of a kernel's traffic


@dataclass(frozen=True)
class AccessReport:
    """The loads, or the stores, of one buffer. `sectors` and `conflicts` are means for one request of a warp."""

    buffer: str
    scope: str
    kind: str  # "load" or "store"
    width: int  # the bytes of one thread, at most
    sectors: float | None = None  # in global memory. Each mean is None if the addresses depend on data
    least_sectors: float | None = None  # that as many bytes could take
    conflicts: float | None = None  # in shared memory, how many times the fewest turns; 1 is no conflict
    advice: str = ""
    requests: int = 0  # of all warps
    traffic: float = 0  # the sectors, or the turns, of all those
    why_not_wide: str = ""  # if `vectorize` had no effect

    def __str__(self) -> str:
        if self.sectors is not None:
            cost = f"{self.sectors:.1f} sectors each, of at least {self.least_sectors:.1f}"
        elif self.conflicts is None:
            cost = "its addresses depend on data"
        elif self.conflicts == 1:
            cost = "no bank conflict"
        else:
            turns = self.traffic / max(self.requests, 1)
            cost = f"{turns:.2f} turns each, or {turns / self.conflicts:.2f} without bank conflicts"
        what = f"{self.scope} {self.kind} of {self.buffer}, {self.width} bytes a thread"
        lines = [f"{what}: {roughly(self.requests)} requests, {cost}"]
        lines += [f"  vectorize has no effect here: {self.why_not_wide}"] if self.why_not_wide else []
        return "\n".join([*lines, f"  fix: {self.advice}"] if self.advice else lines)


def roughly(count: int) -> str:
    """Write an estimate with no more than three digits that count."""
    return f"{round(count, 3 - len(str(count))):,}"


def report_accesses(requests: Iterable[Request], values: Values, threads: int, asked: Scheduled) -> list[AccessReport]:
    """Report on the requests of a kernel whose blocks have so many `threads`."""
    kinds: dict[tuple[Buffer, bool], list[Request]] = {}
    for x in requests:
        kinds.setdefault((x.buffer, x.is_store), []).append(x)
    costs = {kind: cost_of(own) for kind, own in kinds.items()}
    much = _WORTH_A_FIX * sum(x.actual for x in costs.values())

    def advice(buffer: Buffer, is_store: bool) -> str:
        own, cost = kinds[buffer, is_store], costs[buffer, is_store]
        both_kinds = [x for kind in (False, True) for x in kinds.get((buffer, kind), [])]
        if buffer.scope != "shared" and (misplaced := _advice_on_place(buffer.name, asked)):
            return misplaced if is_store and cost_of(both_kinds).actual > much else ""
        if buffer.scope == "shared" and is_store:
            busy = _threads_that_fill(own, values) or threads
            if 2 * busy <= threads and cost.actual * (threads / busy - 1) > much:  # the others wait at the barrier
                who = f"only {busy} of {threads} threads fill{'s' * (busy == 1)} {buffer.name}"
                return f"{who}: fuse its loops, split them, and bind a part to each threadIdx of the block"
        if cost.waste <= much or any(x.addresses is None for x in own):
            return ""
        if buffer.name in asked.operands and not is_store:  # which tensor cores read, and which cannot be padded
            return f'call s["{buffer.name}"].swizzle(), with rows that are a multiple of {ROW_BYTES} bytes long'
        if buffer.scope == "shared":
            return advice_on_banks(both_kinds, is_store, values)
        return _advice_on_sectors(own, asked) if cost.actual > _NOTICEABLE * cost.least else ""

    return [replace(_figures(own, costs[kind], asked), advice=advice(*kind)) for kind, own in kinds.items()]


def _figures(requests: list[Request], cost: Cost, asked: Scheduled) -> AccessReport:
    buffer, is_store, width = requests[0].buffer, requests[0].is_store, max(x.width for x in requests)
    head = buffer.name, buffer.scope, "store" if is_store else "load", width
    why_not_wide = _why_not_wide(buffer.name, is_store, asked) if width == buffer.dtype.itemsize else ""
    report = AccessReport(*head, requests=round(cost.requests), traffic=cost.actual, why_not_wide=why_not_wide)
    if any(x.addresses is None for x in requests):
        return report
    if buffer.scope == "shared":
        return replace(report, conflicts=round(cost.actual / cost.least, 3))
    sectors, least = (round(x / cost.requests, 6) for x in (cost.actual, cost.least))
    return replace(report, sectors=sectors, least_sectors=least)


def _why_not_wide(name: str, is_store: bool, asked: Scheduled) -> str:
    if (found := asked.vectorized(name, is_store)) is None:
        return ""
    buffer, loop = found
    lanes, row = Poly.of(loop.extent).value, Poly.of(buffer.shape[-1]).value
    if lanes and lanes % 2 == 0 and row and row % lanes and len(buffer.shape) > 1:
        return f"rows of {row} elements do not all start at a multiple of {lanes}"
    return "it joins only neighbours that provably fill an aligned 8 or 16 bytes, on CUDA and HIP"


def _advice_on_place(name: str, asked: Scheduled) -> str:
    """Say how to get a buffer out of global memory, if it belongs in registers."""
    if asked.is_local(name):
        return f"{name} was moved to global memory: attach it deeper, so that its size is constant and within 4 KB"
    if asked.is_running(name):
        return (
            f'the running sum is in global memory: use s.cache_write({name}, "local"), attached at the thread\'s loop'
        )
    return ""


def _threads_that_fill(stores: list[Request], values: Values) -> int | None:
    """Count the threads that store to a shared buffer, unless it has too few elements to share among more."""
    buffer, busy = stores[0].buffer, len(np.unique(np.concatenate([x.threads[x.active] for x in stores])))
    size = math.prod(evaluate(x, values) or 0 for x in buffer.paddable_shape or buffer.shape)
    return busy if size * buffer.dtype.itemsize >= 2 * busy * max(x.width for x in stores) else None


def _advice_on_sectors(requests: list[Request], asked: Scheduled) -> str:
    """List the ways to fewer sectors that the schedule has not taken already."""
    buffer, is_store, width = requests[0].buffer, requests[0].is_store, max(x.width for x in requests)
    name, steps = buffer.name, np.abs(np.concatenate([x.steps for x in requests]))
    if not steps.any() or (step := int(np.median(steps[steps > 0]))) <= width:
        return f"a warp takes only short runs of {name}: make the tile longer along its last dimension"
    ways = [f"bind threadIdx.x to the loop along the last dimension of {name}" if step > CHUNK_BYTES else INTERLEAVED]
    if step <= CHUNK_BYTES and step % width == 0 and not asked.vectorized(name, is_store):
        ways.append("vectorize the loop over a thread's own neighbours")
    if not asked.is_staged(name, is_store):
        ways.append(
            f'begin the schedule with T = s.cache_write({name}, "shared"), and make any local tile from T'
            if is_store
            else f'go through s.cache_read({name}, "shared", readers)'
        )
    apart = f"neighbouring threads are {step // buffer.dtype.itemsize} elements apart"
    return f"{apart}: {'either ' * (len(ways) > 1)}{'; or '.join(ways)}"

"""Conflicts among the 32 banks of shared memory, and the layouts that would end them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tex.driver.report.costs import BANKS, WORD, cost_of
from tex.driver.report.requests import Request, Values, evaluate
from tex.tir.buffer import Buffer
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

INTERLEAVED = (
    "split the row by the number of threads, and bind the inner part to threadIdx.x and the outer to a vthread"
)


class _Layout(NamedTuple):
    """A call that moves a buffer's elements, and where the requests would then go."""

    call: str
    requests: list[Request]


def advice_on_banks(requests: Sequence[Request], is_store: bool, values: Values) -> str:
    """Say how to end the conflicts of a buffer's loads, or of its stores. `requests` has both.

    A layout is advised only if it ends them all, and the buffer then takes fewer turns than it does now.
    """
    buffer = requests[0].buffer
    requests = [x for x in requests if x.addresses is not None]
    own = [x for x in requests if x.is_store == is_store]
    cures = [
        layout
        for layout in _layouts(buffer, requests, values)
        if not any(_wasted_turns(x) for x in layout.requests if x.is_store == is_store)
    ]
    outcomes = [(sum(map(_wasted_turns, x.requests)), x.call) for x in cures]
    left, call = min(outcomes, key=lambda x: x[0], default=(0, ""))
    others = "loads" if is_store else "stores"
    if call and left < sum(map(_wasted_turns, requests)):
        return f'call s["{buffer.name}"].{call}' + (f"; its {others} will have conflicts, but fewer" if left else "")
    if call:
        return f"keep its layout, as any other costs its {others} more; to end these too, {INTERLEAVED}"
    steps = np.concatenate([x.steps for x in own])
    if len(steps) and max(x.width for x in own) < CHUNK_BYTES and 0 < steps.max() <= CHUNK_BYTES:
        apart = steps.max() // buffer.dtype.itemsize
        return f"neighbouring threads are {apart} elements apart: vectorize the loop over those"
    return f"no padding ends them: {INTERLEAVED}"


def _wasted_turns(request: Request) -> float:
    return cost_of([request]).waste


def _layouts(buffer: Buffer, requests: Sequence[Request], values: Values) -> Iterator[_Layout]:
    """List the swizzle and each padding that keeps the vectors aligned, those that take less memory first."""
    *shape, total = (evaluate(x, values) for x in (*buffer.paddable_shape, buffer.size))
    if len(shape) < 2 or not all([*shape, total]):
        return
    size, width = buffer.dtype.itemsize, max(x.width for x in requests)
    slot = total // (total // math.prod(shape)) * size  # a pipeline keeps several copies
    requests = [x._replace(addresses=x.addresses % slot) for x in requests]
    if width == CHUNK_BYTES and shape[-1] * size == ROW_BYTES:
        chunks = ROW_BYTES // CHUNK_BYTES
        moved = [x._replace(addresses=x.addresses ^ x.addresses // ROW_BYTES % chunks * CHUNK_BYTES) for x in requests]
        yield _Layout("swizzle()", moved)
    factor = BANKS * WORD // size
    for axis in (n for n in range(len(shape) - 1) if shape[n] > 1):
        stride = math.prod(shape[axis + 1 :])
        for padding in range(width // size, factor, width // size):
            moved = [
                x._replace(addresses=x.addresses + x.addresses // (stride * size) * padding * size) for x in requests
            ]
            arguments = f's["{buffer.name}"].op.axis[{axis}], {factor}, {(stride + padding) % factor}'
            yield _Layout(f"storage_align({arguments})", moved)

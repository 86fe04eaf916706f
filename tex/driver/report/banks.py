"""Conflicts among the 32 banks of shared memory, and the layouts that would end them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tex.driver.report.requests import WARP, Request, Values, evaluate
from tex.tir.buffer import Buffer
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

_BANKS, _WORD = 32, 4
_NEIGHBOURS = "let a warp take neighbouring elements of one row, with a vthread for the rest"


def turns(addresses: np.ndarray, active: np.ndarray, width: int) -> tuple[int, int]:
    """Count a request's turns, and the fewest possible. Each 128 bytes are served apart, by a word a bank and turn."""
    words = max(width // _WORD, 1)
    parts = (x[y] for x, y in zip(*(z.reshape(-1, WARP // words) for z in (addresses, active)), strict=True) if y.any())
    counts = [np.bincount(np.unique(part[:, None] // _WORD + np.arange(words)) % _BANKS).max() for part in parts]
    return sum(counts), len(counts)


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
    cures = [
        layout
        for layout in _layouts(buffer, requests, values)
        if not any(_wasted_turns([x for x in layout.requests if x.is_store == is_store]))
    ]
    left, call = min(((sum(_wasted_turns(x.requests)), x.call) for x in cures), key=lambda x: x[0], default=(0, ""))
    others = "loads" if is_store else "stores"
    if call and left < sum(_wasted_turns(requests)):
        return f"call s[{buffer.name}].{call}" + (f"; its {others} will have conflicts, but fewer" if left else "")
    if call:
        return f"padding would only move the conflicts to its {others}: {_NEIGHBOURS}"
    own = [x for x in requests if x.is_store == is_store]
    steps = np.concatenate([np.diff(x.addresses[0][x.active[0]]) for x in own])
    if len(steps) and max(x.width for x in own) < CHUNK_BYTES and 0 < steps.max() <= CHUNK_BYTES:
        apart = steps.max() // buffer.dtype.itemsize
        return f"neighbouring threads are {apart} elements apart: vectorize the loop over those"
    return f"no padding ends them: {_NEIGHBOURS}"


def _wasted_turns(requests: Sequence[Request]) -> Iterator[float]:
    for x in requests:
        for addresses, active in zip(x.addresses, x.active, strict=True):
            actual, least = turns(addresses, active, x.width)
            yield (actual - least) * x.weight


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
    factor = _BANKS * _WORD // size
    for axis in (n for n in range(len(shape) - 1) if shape[n] > 1):
        stride = math.prod(shape[axis + 1 :])
        for padding in range(width // size, factor, width // size):
            moved = [
                x._replace(addresses=x.addresses + x.addresses // (stride * size) * padding * size) for x in requests
            ]
            arguments = f"s[{buffer.name}].op.axis[{axis}], {factor}, {(stride + padding) % factor}"
            yield _Layout(f"storage_align({arguments})", moved)

"""One comparison, whose results have been checked."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import tex
from tex import tir


class Costs(NamedTuple):
    """Of a function from `tex.jit`."""

    cold: float  # seconds
    cached: float
    scratch: float  # as a share of the operands' bytes


class Case(NamedTuple):
    name: str
    run: Callable
    peers: dict[str, Callable]
    flops: int
    bytes: int
    costs: Costs | None = None


def arrays_for(tensors):
    """Random, and aligned alike for everyone."""
    rng = np.random.default_rng(0)
    return [np.asarray(tex.nd.array(rng.random(tuple(map(int, x.shape)), "float32") - 0.5)) for x in tensors]


def checked(name, run, result, peers, flops, inputs):
    """`result` is what `run` gave, and each peer returns its own."""
    for peer in peers.values():
        np.testing.assert_allclose(result, np.asarray(peer()), rtol=1e-3, atol=1e-3, err_msg=name)
    return Case(name, run, peers, flops, sum(x.nbytes for x in (*inputs, result)))


def jit_with_costs(inputs, output):
    times = [time.perf_counter()]
    for _ in range(2):
        func = tex.jit(inputs, output)
        times.append(time.perf_counter())
    main = tex.lower(func.schedule, [*inputs, output])["main"]
    return func, Costs(*np.diff(times), _scratch(main.body) / sum(map(_bytes, main.params)))


def _bytes(buffer):
    return math.prod(map(int, buffer.shape)) * buffer.dtype.itemsize


def _scratch(stmt):
    own = sum(map(_bytes, stmt.buffers)) if isinstance(stmt, tir.Allocate) else 0
    copies = tex.runtime.num_threads() if isinstance(stmt, tir.For) and stmt.kind == tir.ForKind.PARALLEL else 1
    return own + copies * sum(_scratch(part) for part in stmt.children if isinstance(part, tir.Stmt))


def jitted(name, inputs, output, flops=0, *, in_numpy=None, in_torch):
    """`tex.jit` beside functions of arrays. All allocate their results."""
    arrays = arrays_for(inputs)
    func, costs = jit_with_costs(inputs, output)
    run = partial(func, *arrays)
    peers = {"NumPy": partial(in_numpy, *arrays)} if in_numpy else {}
    peers["PyTorch"] = partial(in_torch, *map(torch.from_numpy, arrays))
    return checked(name, run, run(), peers, flops, arrays)._replace(costs=costs)

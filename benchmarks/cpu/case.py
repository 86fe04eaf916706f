"""One comparison, whose results have been checked."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import tex


class Case(NamedTuple):
    name: str
    run: Callable
    peers: dict[str, Callable]
    flops: int
    bytes: int


def arrays_for(tensors):
    """Random, and aligned alike for everyone."""
    rng = np.random.default_rng(0)
    return [np.asarray(tex.nd.array(rng.random(tuple(map(int, x.shape)), "float32") - 0.5)) for x in tensors]


def checked(name, run, result, peers, flops, inputs):
    """`result` is what `run` gave, and each peer returns its own."""
    for peer in peers.values():
        np.testing.assert_allclose(result, np.asarray(peer()), rtol=1e-3, atol=1e-3, err_msg=name)
    return Case(name, run, peers, flops, sum(x.nbytes for x in (*inputs, result)))


def jitted(name, inputs, output, flops=0, *, in_numpy=None, in_torch):
    """`tex.jit` beside functions of arrays. All allocate their results."""
    arrays = arrays_for(inputs)
    run = partial(tex.jit(inputs, output), *arrays)
    peers = {"NumPy": partial(in_numpy, *arrays)} if in_numpy else {}
    peers["PyTorch"] = partial(in_torch, *map(torch.from_numpy, arrays))
    return checked(name, run, run(), peers, flops, arrays)

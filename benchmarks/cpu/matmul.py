"""Matrix products, beside OpenBLAS and MKL. Everyone fills the same kind of result."""

from functools import partial

import numpy as np
import torch

from benchmarks.cpu.case import arrays_for, checked, jit_with_costs
from tex import te, topi

SQUARES = [(n, n, n) for n in (128, 256, 512, 1024, 2048)]
PRIMES = [(127, 251, 509), (1009, 1013, 997)]
BERT = [(128, 768, 768), (128, 3072, 768), (384, 768, 3072)]
SKINNY = [(1, 4096, 1024), (8, 1024, 1024), (4096, 16, 1024), (2048, 2048, 32)]


def cases():
    for m, n, k in SQUARES + PRIMES + BERT + SKINNY:
        A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
        C = topi.matmul(A, B)
        a, b, ours, theirs = arrays_for([A, B, C, C])
        func, costs = jit_with_costs([A, B], C)
        run, (x, y, z) = partial(func, a, b, out=ours), map(torch.from_numpy, (a, b, theirs))
        peers = {"NumPy": partial(np.matmul, a, b, out=theirs), "PyTorch": partial(torch.matmul, x, y, out=z)}
        yield checked(f"{m} × {n} × {k}", run, run(), peers, 2 * m * n * k, [a, b])._replace(costs=costs)

"""What the machine can do at best, with this many threads."""

import numpy as np

import tex
from tex import te
from tex.timing import roofline


def peak_flops():
    return roofline.peak_flops(tex.cpu())


def bandwidth():
    """Bytes read and written by a pass over 2 × 128 MB. What fits in a cache can go faster."""
    X = te.placeholder((1 << 25,))
    func = tex.jit(X, X + 1).module
    timer = func.time_evaluator(func.entry_name, tex.cpu(), number=2, repeat=7)
    return 2**28 / timer(*np.ones((2, 1 << 25), "float32")).min

"""What the machine can do at best, with this many threads."""

import numpy as np

import tex
from tex import te


def _seconds(s, args, *arrays):
    func = tex.build(s, args)
    return func.time_evaluator(func.entry_name, tex.cpu(), number=2, repeat=7)(*arrays).min


def peak_flops():
    """Twelve vectors of multiply-adds that stay in registers."""
    width, steps, tasks = (
        12 * tex.target.Target("c").instruction_set.vector_bits // 32,
        200_000,
        tex.runtime.num_threads() * 4,
    )
    X, k = te.placeholder((tasks, width)), te.reduce_axis((0, steps))
    growth = te.comm_reducer(lambda total, _: total * 0.999 + 0.001, lambda _: 0.0)
    Y = te.compute(X.shape, lambda task, j: growth(X[task, j], axis=k, init=X[task, j]))
    s = te.create_schedule(Y.op)
    Sums = s.cache_write(Y, "local")
    s[Y].parallel(Y.op.axis[0])
    s[Y].vectorize(Y.op.axis[1])
    s[Sums].compute_at(s[Y], Y.op.axis[0])
    vectors, lanes = s[Sums].split(s[Sums].op.axis[1], nparts=12)
    s[Sums].reorder(k, vectors, lanes)
    s[Sums].unroll(vectors)
    s[Sums].vectorize(lanes)
    return 2 * tasks * width * steps / _seconds(s, [X, Y], *np.ones((2, tasks, width), "float32"))


def bandwidth():
    """Bytes read and written by a pass over 2 × 128 MB. What fits in a cache can go faster."""
    X = te.placeholder((1 << 25,))
    func = tex.jit(X, X + 1)
    return 2**28 / _seconds(func.schedule, [X, *func.outputs], *np.ones((2, 1 << 25), "float32"))

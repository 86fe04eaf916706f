"""topi.matmul beside NumPy's OpenBLAS, in float32, on the same arrays. Packing is timed too."""

from functools import partial

import numpy as np
from measuring import in_processes, interleaved
from threadpoolctl import threadpool_info

import tex
from tex import te, topi

SHAPES = [(1024, 1024, 1024), (1000, 1001, 999)]


def main(threads):
    (blas,) = (pool for pool in threadpool_info() if pool["user_api"] == "blas")
    assert blas["num_threads"] == tex.runtime.num_threads() == threads
    print(f"\n{threads} thread(s); {blas['internal_api']} {blas['version']}, {blas.get('architecture')} kernels")
    rng, contenders = np.random.default_rng(0), {}
    for m, n, k in SHAPES:
        A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
        C = topi.matmul(A, B)
        func = tex.build(topi.x86.schedule_matmul(C), [A, B, C], "c")
        a, b, c = (rng.random(shape, dtype="float32") for shape in [(m, k), (k, n), (m, n)])
        func(a, b, c)
        np.testing.assert_allclose(c, a.astype("float64") @ b, rtol=1e-5)
        contenders[(m, n, k), "tex"] = partial(func, a, b, c)
        contenders[(m, n, k), "numpy"] = partial(np.matmul, a, b, out=c)
    rates = {key: 2e-9 * np.prod(key[0]) / seconds for key, seconds in interleaved(contenders).items()}
    print(f"{'m × n × k':>20} {'tex GFLOP/s':>12} {'NumPy':>8} {'ratio':>6} {'of the first':>13}")
    for shape in SHAPES:
        ours, theirs, first = rates[shape, "tex"], rates[shape, "numpy"], rates[SHAPES[0], "tex"]
        print(f"{' × '.join(map(str, shape)):>20} {ours:12.1f} {theirs:8.1f} {ours / theirs:6.2f} {ours / first:13.2f}")


if __name__ == "__main__":
    in_processes(main)

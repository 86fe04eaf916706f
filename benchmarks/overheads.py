"""What tex costs around a kernel: importing, lowering, building, calling, and memory. Each part has a new process."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit


def tiled_matmul(symbolic):
    from tex import te

    m, n, k = map(te.var, "mnk") if symbolic else (50, 77, 31)
    A, B, r = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B"), te.reduce_axis((0, k), name="r")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    s = te.create_schedule(C.op)
    sums = s.cache_write(C, "local")
    io, jo, _, ji = s[C].tile(*C.op.axis, 6, 16)
    s[C].parallel(io)
    s[C].vectorize(ji)
    s[sums].compute_at(s[C], jo)
    i, j = s[sums].op.axis
    s[sums].reorder(r, i, j)
    s[sums].unroll(i)
    s[sums].vectorize(j)
    return s, [A, B, C]


def vector_add(n):
    import numpy as np

    import tex
    from tex import te

    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    C = te.compute((n,), lambda i: A[i] + B[i], name="C")
    return tex.build(te.create_schedule(C.op), [A, B, C]), [tex.nd.array(np.ones(n, "float32")) for _ in range(3)]


def seconds_of(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def resident_megabytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize() / 1e6


def importing():
    bare = seconds_of(lambda: __import__("tex"))
    tex = sys.modules["tex"]
    rest = seconds_of(lambda: (tex.te.create_schedule, tex.build, tex.nd, tex.topi))
    print(f"import tex: {bare * 1e3:.0f} ms; with the compiler, the runtime and NumPy: {(bare + rest) * 1e3:.0f} ms")


def compiling(symbolic):
    import tex

    lower, build, (s, args) = tex.lower, tex.build, tiled_matmul(symbolic)
    cold = seconds_of(lambda: build(s, args))
    warm = seconds_of(lambda: build(*tiled_matmul(symbolic)))
    lowering = statistics.median(seconds_of(lambda: lower(s, args)) for _ in range(9))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(
        f"tiled matmul, {'symbolic' if symbolic else 'static'}: lower {lowering * 1e3:.1f} ms; build with an empty "
        f"cache {cold:.2f} s, from the cache {warm:.2f} s; peak memory {peak:.0f} MB"
    )


def calling():
    add, arrays = vector_add(16)
    for kind, (a, b, c) in {"tex.nd": arrays, "NumPy": [x.numpy() for x in arrays]}.items():
        times = timeit.repeat("add(a, b, c)", number=20_000, repeat=5, globals={"add": add, "a": a, "b": b, "c": c})
        print(f"a call with three {kind} arrays: {statistics.median(times) / 20_000 * 1e6:.2f} µs")
    before = resident_megabytes()
    timeit.timeit(lambda: add(*arrays), number=100_000)
    print(f"growth over 100,000 calls: {resident_megabytes() - before:.1f} MB")


def building():
    for n in range(1, 1051):
        if n == 51:
            before = resident_megabytes()
        add, arrays = vector_add(n)
        add(*arrays)
    print(f"growth over 1,000 different builds, after the first 50: {resident_megabytes() - before:.1f} MB")


PARTS = [importing, lambda: compiling(False), lambda: compiling(True), calling, building]

if __name__ == "__main__" and len(sys.argv) > 1:
    PARTS[int(sys.argv[1])]()
elif __name__ == "__main__":
    for part in range(len(PARTS)):
        with tempfile.TemporaryDirectory() as cache:
            subprocess.run([sys.executable, __file__, str(part)], env=os.environ | {"TEX_CACHE_DIR": cache}, check=True)

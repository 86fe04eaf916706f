"""What tex costs around a kernel: building, importing, calling, and memory.

    python benchmarks/overheads.py [CHECKOUT]

With the folder of another checkout of tex, the two take turns at each build. Every measurement has a new process.
"""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import types
from pathlib import Path

HERE = Path(__file__).absolute().parent
ROUTES = ["build", "jit"]
TARGETS = ["c", "cuda", "opencl"]


def seconds_of(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def resident_megabytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize() / 1e6


def vector_add(n, target="c"):
    import numpy as np

    import tex
    from tex import te

    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    C = te.compute((n,), lambda i: A[i] + B[i], name="C")
    return tex.jit([A, B], C, target), [tex.nd.array(np.ones(n, "float32"), tex.device(target)) for _ in range(3)]


def least_microseconds(statements, **names):
    """The least time of each statement, over many short runs in turns."""
    timers = {label: timeit.Timer(statement, globals=names) for label, statement in statements.items()}
    runs = [[timer.timeit(500) for timer in timers.values()] for _ in range(100)]
    times = zip(timers, map(min, zip(*runs, strict=True)), strict=True)
    return "\n".join(f"{label}: {seconds / 500 * 1e6:.2f} µs" for label, seconds in times)


# Builds. Each runs after a first one, which imports the compiler and compiles the runtime.


def jit(group, name):
    """Declaring the program is timed too, since that is where its gradient is derived."""
    import programs

    import tex

    return seconds_of(lambda: tex.jit(*getattr(programs, group)[name]()))


def model(path):
    import onnx  # noqa: F401

    import tex

    from_onnx = tex.from_onnx
    return seconds_of(lambda: from_onnx(path, {"image": (1, 3, 224, 224)}).compile())


def kernel(route, target):
    """A convolution of ResNet, by its formula or by topi's schedule."""
    import programs

    import tex
    from tex import topi

    inputs, outputs = programs.convolution(64, 56, 128, 3, 2)
    if route == "jit":
        return seconds_of(lambda: tex.jit(inputs, outputs, target))
    with tex.target.Target(target):
        schedule = topi.generic.schedule_conv2d_nchw(outputs)
    return seconds_of(lambda: tex.build(schedule, [*inputs, *outputs], target))


def build_times(checkouts, *job):
    """For each checkout, the seconds with an empty cache and then with a full one."""
    times = []
    for checkout in checkouts:
        with tempfile.TemporaryDirectory() as cache:
            times.append([float(in_process(checkout, cache, *job)) for _ in range(2)])
    return times


def in_process(checkout, cache, *job):
    settings = {"TEX_CACHE_DIR": cache, "PYTHONPATH": str(checkout), "TEX_CUDA": os.environ.get("TEX_CUDA", "emulate")}
    command = [sys.executable, __file__, "--job", json.dumps(job)]
    return subprocess.check_output(command, env=os.environ | settings, text=True)


def print_builds(checkouts):
    import programs
    from resnet18 import resnet18

    def row(label, seconds):
        print(f"{label:50}", *(f"{x:10.3f}" for x in seconds), flush=True)

    print(f"{'seconds':50}", *(f"{x.name[-10:]:>10}" for x in checkouts))
    cold = [[x for x, _ in build_times(checkouts, "jit", "CONVOLUTIONS", name)] for name in programs.CONVOLUTIONS]
    row(f"jit of {len(cold)} convolutions, median", map(statistics.median, zip(*cold, strict=True)))
    row(f"jit of {len(cold)} convolutions, longest", map(max, zip(*cold, strict=True)))
    for group, label in ("AWKWARD", "jit of a convolution, {}"), ("GRADIENTS", "{} with its gradient"):
        for name in getattr(programs, group):
            cold, cached = zip(*build_times(checkouts, "jit", group, name), strict=True)
            row(label.format(name), cold)
            row("    from the cache", cached)
    cold, cached = zip(*build_times(checkouts, "model", resnet18()[0]), strict=True)
    row("ResNet-18", cold)
    row("    from the cache", cached)
    for route in ROUTES:
        for target in TARGETS:
            row(
                f"{route} for {target}, from the cache", [x for _, x in build_times(checkouts, "kernel", route, target)]
            )


# Other costs


def importing():
    bare = seconds_of(lambda: __import__("tex"))
    tex = sys.modules["tex"]
    rest = seconds_of(lambda: (tex.te.create_schedule, tex.build, tex.nd, tex.topi))
    first = seconds_of(lambda: vector_add(16))
    return (
        f"import tex: {bare * 1e3:.0f} ms; with the compiler, the runtime and NumPy: {(bare + rest) * 1e3:.0f} ms\n"
        f"a first build, which compiles the runtime too: {first:.2f} s; "
        f"memory then {resident_megabytes():.0f} MB"
    )


def calling():
    jitted, arrays = vector_add(16)
    add, lines = jitted.module, []
    for kind, (a, b, c) in {"tex.nd": arrays, "NumPy": [x.numpy() for x in arrays]}.items():
        times = timeit.repeat("add(a, b, c)", number=20_000, repeat=5, globals={"add": add, "a": a, "b": b, "c": c})
        lines.append(f"a call with three {kind} arrays: {statistics.median(times) / 20_000 * 1e6:.2f} µs")
    before = resident_megabytes()
    timeit.timeit(lambda: add(*arrays), number=100_000)
    return "\n".join([*lines, f"growth over 100,000 calls: {resident_megabytes() - before:.1f} MB"])


def launching():
    """tex's share of a CUDA call, on x86 Linux. The driver is a stand-in, whose launch is C that does nothing."""
    from tests.support import stand_in_driver

    stand_in_driver.do_nothing_in_calls()
    with tempfile.TemporaryDirectory() as folder:
        stand_in_driver.install(folder, for_pycuda=False)
    os.environ["TEX_CUDA"] = "gpu"
    add, (a, b, c) = vector_add(16, "cuda")
    statements = {
        "a CUDA call with three tex.nd arrays, less the driver's time": "module(a, b, c)",
        "the same through tex.jit, which allocates the result": "add(a, b)",
    }
    return least_microseconds(statements, module=add.module, add=add, a=a, b=b, c=c)


def operating():
    """An operator on the CPU beside PyTorch's own. One on a GPU runs the same Python, and finds its stream too."""
    import torch

    import tex

    def add(input, other, alpha=1):
        return input + alpha * other

    torch.set_num_threads(1)
    (a, b), w = torch.rand(2, 16), torch.rand(16, requires_grad=True)
    floats, pairs = [1 + n / 7 for n in range(2000)], [[*torch.rand(2, n)] for n in range(2, 2002)]
    calls = {
        "two tensors": "(a, b)",
        "a constant and a named argument": "(a, alpha=3, other=b)",
        "a new float at each call": "(a, b, alpha=next(floats))",
        "2,000 lengths in turn": "(*next(pairs))",
        "recording for a gradient": "(a, w)",
    }
    names, statements = {"a": a, "b": b, "w": w, "floats": itertools.cycle(floats), "pairs": itertools.cycle(pairs)}, {}
    for place, (case, call) in enumerate(calls.items()):
        own = types.FunctionType(add.__code__.replace(), add.__globals__, None, add.__defaults__, add.__closure__)
        contenders = {
            "torch.add": torch.add,
            "torch.compile": torch.compile(own),  # whose code has none of the other cases' guards
            "tex.torch.op": tex.torch.op(add),
        }
        for number, (label, f) in enumerate(contenders.items()):
            names[name := f"f{place}{number}"] = f
            statements[f"{label}, {case}"] = name + call
            timeit.timeit(name + call, globals=names, number=2000)
        torch.testing.assert_close(f(a, b, alpha=2.5), a + 2.5 * b)
    return least_microseconds(statements, **names)


def building():
    for n in range(1, 1051):
        if n == 51:
            before = resident_megabytes()
        add, arrays = vector_add(n)
        add.module(*arrays)
    return f"growth over 1,000 different builds, after the first 50: {resident_megabytes() - before:.1f} MB"


def main(*others):
    print_builds([HERE.parent, *(Path(x).absolute() for x in others)])
    for job in "importing", "calling", "launching", "operating", "building":
        with tempfile.TemporaryDirectory() as cache:
            print(in_process(HERE.parent, cache, job), end="", flush=True)


if __name__ == "__main__" and sys.argv[1:2] == ["--job"]:
    job, *args = json.loads(sys.argv[2])
    if args:
        vector_add(16)
    print(globals()[job](*args))
elif __name__ == "__main__":
    main(*sys.argv[1:])

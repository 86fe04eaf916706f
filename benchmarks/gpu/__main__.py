"""`tex.torch.op` with no schedule, beside eager PyTorch and `torch.compile`: `python -m benchmarks.gpu [suite ...]`.

A ratio is the faster peer's time over tex's. TF32 is off, and every result is compared with the peer's in float64.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
import torch._inductor.config

import tex
from benchmarks.gpu.suites import SUITES
from tex import te
from tex.base import cpuinfo

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}  # of an error, unless PyTorch's is as large
WORKER_BYTES = 5 << 30  # of the device's memory


def caller(case, function, inputs):
    """A function of nothing, that returns the result and, if the case trains, the gradients."""
    if not case.trains:
        return lambda: [function(*inputs)]
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    torch.manual_seed(1)
    head = torch.randn(result.shape, device=result.device).to(getattr(torch, case.dtype)).to(result.dtype)
    return lambda: [y := function(*inputs), *torch.autograd.grad(y, inputs, head)]


def contenders(case, device):
    torch.manual_seed(0)
    torch.compiler.reset()  # the cases share their peers' code, of which it compiles only so many versions
    inputs = [torch.randn(shape, dtype=getattr(torch, case.dtype), device=device) for shape in case.shapes]
    functions = {
        "tex": tex.torch.op(case.formula, target="cuda"),
        "eager": case.peer,
        "compiled": torch.compile(case.peer, dynamic=False),
    }
    return inputs, {name: caller(case, function, inputs) for name, function in functions.items()}


def error_of(results, exact):
    """The largest of the results' errors, each a root of the mean square over that of the result."""
    errors = torch.stack([(x.double() - y).norm() / y.norm() for x, y in zip(results, exact, strict=True)])
    return errors.max().item()


def seconds_of(runs, wait, calls, rounds=5):
    """The median time of a call to each, with its launches. They take turns."""

    def timed(run):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    times = [[timed(run) for run in runs.values()] for _ in range(rounds)]
    return dict(zip(runs, map(statistics.median, zip(*times, strict=True)), strict=True))


def measure(case, device="cuda", calls=20):
    """Print a line for a case, and return its ratio."""
    inputs, runs = contenders(case, device)
    exact = caller(case, case.peer, [x.double() for x in inputs])()
    errors = {name: error_of(run(), exact) for name, run in runs.items()}
    assert errors["tex"] <= max(TOLERANCES[case.dtype], 2 * errors["eager"]), f"the errors are {errors}"
    seconds = seconds_of(runs, getattr(torch, device).synchronize, calls)
    ratio = min(seconds["eager"], seconds["compiled"]) / seconds["tex"]
    figures = [f"{1e6 * x:9.1f}" for x in seconds.values()], [f"{errors[x]:9.1e}" for x in ("tex", "eager")]
    print(f"{case.label:>48} {case.dtype:>8}", *figures[0], f"{ratio:6.2f}", *figures[1], flush=True)
    return ratio


def measure_suite(name):
    """Print a suite's figures, and return whether each case gave the right numbers."""
    print(f"\n{name:>48} {'µs of':>8} {'tex':>9} {'eager':>9} {'compiled':>9}  ratio {'error':>9} {'eager':>9}")
    ratios = []
    for case in SUITES[name]:
        try:
            ratios.append(measure(case))
        except Exception:  # the other cases are still worth their time on the device
            print(f"{case.label:>48} failed\n{traceback.format_exc()}", flush=True)
    if ratios:
        print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    return len(ratios) == len(SUITES[name])


def measure_calls():
    A, B = te.placeholder((16,), name="A"), te.placeholder((16,), name="B")
    add, op = tex.jit([A, B], A + B, "cuda"), tex.torch.op(lambda A, B: A + B)
    arrays, tensors = [tex.nd.array(np.ones(16, "float32"), tex.cuda())] * 2, [torch.ones(16, device="cuda")] * 2
    runs = {
        "tex.jit with tex.nd arrays": partial(add, *arrays),
        "torch.add": partial(torch.add, *tensors),
        "tex.torch.op": partial(op, *tensors),
        "torch.compile": partial(torch.compile(lambda a, b: a + b), *tensors),
    }
    print("\nµs of a call")
    for name, seconds in seconds_of(runs, torch.cuda.synchronize, calls=2000).items():
        print(f"{name:>48} {1e6 * seconds:8.1f}")


def configure():
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.autotune_local_cache = False  # what a worker timed beside the others means nothing


def compile_case(suite, n):
    """Fill the caches on the disk. What fails here is reported when it is measured."""
    torch.backends.cudnn.benchmark, torch._inductor.config.compile_threads = False, 1
    _, runs = contenders(SUITES[suite][n], "cuda")
    runs["tex"](), runs["compiled"]()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; by default all")
    suites, start = parser.parse_args().suites or list(SUITES), time.perf_counter()
    if unknown := set(suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}", flush=True)
    workers = max(1, min(cpuinfo.cores(), torch.cuda.mem_get_info()[0] // WORKER_BYTES))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), configure) as pool:
        for suite in reversed(suites):  # the last have the longest builds
            for n in range(len(SUITES[suite])):
                pool.submit(compile_case, suite, n)
    print(f"compiled in {time.perf_counter() - start:.0f} s, by {workers} processes")
    configure()
    are_right = [measure_suite(name) for name in suites]
    measure_calls()
    print(f"\n{time.perf_counter() - start:.0f} s in all")
    sys.exit(not all(are_right))


if __name__ == "__main__":
    main()

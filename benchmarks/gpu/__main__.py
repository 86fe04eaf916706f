"""`tex.torch.op` with no schedule, beside eager PyTorch and `torch.compile`: `python -m benchmarks.gpu [suite ...]`."""

import argparse
import sys
import time
from functools import partial

import numpy as np
import torch

import tex
from benchmarks.contest import LABEL, Setting, compile_suites, measure_suites
from benchmarks.gpu.suites import SUITES, selected
from benchmarks.measuring import queued
from tex import te

WORKER_BYTES = 5 << 30  # of the device's memory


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
    for name, seconds in queued(runs, torch.cuda.synchronize, calls=2000).items():
        print(f"{name:>{LABEL}} {1e6 * seconds:8.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; by default all")
    suites, start = parser.parse_args().suites or list(SUITES), time.perf_counter()
    if unknown := set(suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}", flush=True)
    compile_suites(partial(selected, suites), Setting(), WORKER_BYTES)
    is_right = measure_suites(selected(suites), Setting())
    measure_calls()
    print(f"\n{time.perf_counter() - start:.0f} s in all")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()

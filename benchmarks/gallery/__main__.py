"""The operators of `tutorials/gallery`, and common layers, beside the fastest way that PyTorch has for each."""

import argparse
import os
import sys
import time
from functools import partial

import torch

import tex
from benchmarks.cases import caller, inputs_of
from benchmarks.contest import LABEL, Setting, compile_suites, measure_suites, scratch_of
from benchmarks.gallery.suites import TITLES, large_cases, selected
from tex.base import cpuinfo

WORKER_BYTES = 24 << 30  # of a GPU's memory


def measure_memory(setting):
    print(f"\n{'scratch memory, with gradients':>{LABEL}}")
    for case, count in large_cases(setting.device):
        inputs = inputs_of(case, setting.device)
        scratch = scratch_of(caller(case, tex.torch.op(case.formula), inputs), inputs)
        share = scratch / (count * inputs[0].itemsize)
        print(f"{case.label:>{LABEL}} {scratch / 1e6:8.1f} MB, {share:.3f} of the scores in {case.dtype}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gallery", description=__doc__)
    rows = ", ".join(TITLES)
    parser.add_argument("names", nargs="*", metavar="name", help=f"a row ({rows}), a part of a label, or memory")
    parser.add_argument("--gpu", action="store_true", help="run on CUDA, with larger sizes and half types")
    parser.add_argument("--one-thread", action="store_true", help="take the least CPU time of one thread, for tuning")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile and FlexAttention")
    options, start = parser.parse_args(), time.perf_counter()
    if options.one_thread:
        os.environ["TEX_NUM_THREADS"] = "1"
    device, target = ("cuda", "cuda") if options.gpu else ("cpu", "c")
    setting = Setting(device, target, not options.no_compile, options.one_thread)
    names = [name for name in options.names if name != "memory"]
    if unknown := [name for name in names if not any(selected(device, [name]).values())]:
        parser.error(f"no row is named {unknown[0]}, and no label has that in it")
    machine = torch.cuda.get_device_name() if options.gpu else f"{cpuinfo.name()}, {tex.runtime.num_threads()} threads"
    print(f"{machine}; PyTorch {torch.__version__}", flush=True)
    if not options.names and not options.one_thread:
        compile_suites(partial(selected, device, names), setting, WORKER_BYTES)
    is_right = measure_suites(selected(device, names) if names or not options.names else {}, setting)
    if "memory" in options.names or not options.names:
        measure_memory(setting)
    print(f"\n{time.perf_counter() - start:.0f} s in all")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()

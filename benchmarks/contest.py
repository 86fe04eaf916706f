"""Check and time a case through `tex.torch.op`, with no schedule, beside its peers.

A ratio is the fastest peer's time over tex's. TF32 is off, and every result is compared with the peer's in float64.
"""

import multiprocessing
import statistics
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import torch._inductor.config

import tex
from benchmarks.cases import TOLERANCES, caller, error_of, exact_results, inputs_of
from benchmarks.measuring import interleaved, queued
from tex.base import cpuinfo
from tex.runtime.call.library import native

LABEL = 52  # columns
HEADINGS = f"{'dtype':>8} {'tex, ms':>9} {'peer':>9} {'ratio':>6} {'error':>7} {'MB':>7}  peers, ms"


class Setting(NamedTuple):
    device: str = "cuda"  # where the tensors are
    target: str = "cuda"
    compiles: bool = True  # whether the peers include those that need torch.compile
    by_cpu_time: bool = False  # the least of one thread, which a busy machine disturbs little


def configure():
    torch.set_num_threads(tex.runtime.num_threads())
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.autotune_local_cache = False  # what a worker timed beside the others means nothing
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def contenders(case, setting):
    """Map each name to what makes its function from the inputs. Those of torch.compile start with "compiled"."""
    torch.compiler.reset()  # the cases share their peers' code, of which it compiles only so many versions
    ways = {"eager": lambda *_: case.peer, "compiled": lambda *_: torch.compile(case.peer, dynamic=False)}
    peers = {way: ways[way] for way in case.ways} | dict(case.rivals)
    peers = {name: x for name, x in peers.items() if setting.compiles or not name.startswith("compiled")}
    return {"tex": lambda *_: tex.torch.op(case.formula, target=setting.target), **peers}


def scratch_of(run, inputs):
    """The most bytes that tex's temporaries take at once, and those of what it saves for the backward pass."""
    saved = {}

    def note(x):
        saved[x.data_ptr()] = x.nbytes
        return x

    native().tex_peak_scratch()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        results = run()
    operands = {x.data_ptr() for x in (*inputs, *results)}
    return native().tex_peak_scratch() + sum(size for address, size in saved.items() if address not in operands)


def seconds_of(runs, setting):
    """After a first look, tex takes turns with the peers that may be the fastest."""
    clock, wait = (
        time.process_time if setting.by_cpu_time else time.perf_counter,
        getattr(torch, setting.device).synchronize,
    )
    first = queued(runs, wait, calls=1, rounds=1, clock=clock)
    fastest = min(x for name, x in first.items() if name != "tex")
    close = {name: run for name, run in runs.items() if name == "tex" or first[name] < 2 * fastest}
    calls = min(20, 1 + int(0.05 / max(first["tex"], fastest)))
    if setting.device == "cuda":
        return first | queued(close, wait, calls)
    rest, pick = (0, min) if setting.by_cpu_time else (0.03, statistics.median)
    return first | interleaved(close, 3, calls, rest, clock=clock, pick=pick)


def checked_runs(case, setting, inputs):
    """Give each contender's call, and tex's error. A peer that PyTorch refuses is left out, with a note."""
    exact, runs, errors = exact_results(case, inputs), {}, {}
    for name, make in contenders(case, setting).items():
        try:
            run = caller(case, make(*inputs), inputs)
            errors[name], runs[name] = error_of(run(), exact), run
        except Exception as error:
            if name == "tex":
                raise
            print(f"{'':>{LABEL}} without {name}: {str(error).strip().splitlines()[0][:100]}")
    allowed = max(TOLERANCES[case.dtype], 2 * errors.get("eager", 0))
    assert errors["tex"] <= allowed, f"the errors are {errors}"
    assert case.is_random or all(x <= 20 * allowed for x in errors.values()), f"a peer is wrong: {errors}"
    return runs, errors["tex"]


def measure(case, setting):
    """Print a line for a case, and return its ratio."""
    inputs = inputs_of(case, setting.device)
    runs, error = checked_runs(case, setting, inputs)
    peers = {name: 1e3 * x for name, x in seconds_of(runs, setting).items()}
    own, best, scratch = peers.pop("tex"), min(peers.values()), scratch_of(runs["tex"], inputs)
    figures = f"{own:9.3f} {best:9.3f} {best / own:6.2f} {error:7.0e} {scratch / 1e6:7.1f}"
    each = ", ".join(f"{name} {peers[name]:.4g}" for name in sorted(peers, key=peers.get))
    print(f"{case.label:>{LABEL}} {case.dtype:>8} {figures}  {each}{case.note and '; '}{case.note}", flush=True)
    return best / own


def measure_suite(name, cases, setting):
    """Print a line for each case. Return a summary, and whether all gave the right numbers."""
    print(f"\n{name:>{LABEL}} {HEADINGS}", flush=True)
    ratios = []
    for case in cases:
        try:
            ratios.append(measure(case, setting))
        except Exception:  # the other cases are still worth their time
            print(f"{case.label:>{LABEL}} failed\n{traceback.format_exc()}", flush=True)
    summary = f"geometric mean {statistics.geometric_mean(ratios):5.2f}, worst {min(ratios):5.2f}" if ratios else ""
    failures = len(cases) - len(ratios)
    return f"{name:>{LABEL}} {summary}" + f"; {failures} failed" * bool(failures), not failures


def measure_suites(suites, setting):
    """Print each suite and then their summaries, and return whether all gave the right numbers."""
    configure()
    summaries = [measure_suite(name, cases, setting) for name, cases in suites.items() if cases]
    print("", *(summary for summary, _ in summaries), sep="\n", flush=True)
    return all(is_right for _, is_right in summaries)


def compile_case(select, suite, n, setting):
    """Fill the caches on the disk. What fails here is reported when it is measured."""
    torch.backends.cudnn.benchmark, torch._inductor.config.compile_threads = False, 1
    case = select()[suite][n]
    inputs = inputs_of(case, setting.device)
    for name, make in contenders(case, setting).items():
        if name.startswith(("tex", "compiled")):
            caller(case, make(*inputs), inputs)()
    torch.cuda.empty_cache()


def compile_suites(select, setting, worker_bytes):
    """Compile the suites that `select` gives, on all cores that the device's memory has room for."""
    start, workers = time.perf_counter(), cpuinfo.cores()
    if setting.device == "cuda":
        workers = max(1, min(workers, torch.cuda.mem_get_info()[0] // worker_bytes))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), configure) as pool:
        for suite, cases in reversed(select().items()):  # the last have the longest builds
            for n in range(len(cases)):
                pool.submit(compile_case, select, suite, n, setting)
    print(f"compiled in {time.perf_counter() - start:.0f} s, by {workers} processes", flush=True)

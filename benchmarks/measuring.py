"""What the benchmarks share: one process for each thread count, and timing contenders in turn."""

import logging
import os
import statistics
import subprocess
import sys
import time

logging.getLogger("tex").setLevel(logging.ERROR)  # the notices of long builds would break up the tables


def threads_environment(threads):
    counts = dict.fromkeys(
        [f"{name}_NUM_THREADS" for name in ("TEX", "OPENBLAS", "OMP", "MKL", "TVM", "HL")], str(threads)
    )
    return {name: x for name, x in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")} | counts


def in_processes(main):
    """Run `main(threads)` with one thread and with all, each in a new process, since libraries read the count once."""
    from tex.base import cpuinfo

    if len(sys.argv) > 1:
        return main(int(sys.argv[1]))
    print(f"{cpuinfo.name()}, {cpuinfo.cores()} cores", flush=True)
    for threads in dict.fromkeys([1, cpuinfo.cores()]):
        subprocess.run([sys.executable, sys.argv[0], str(threads)], env=threads_environment(threads), check=True)


def interleaved(contenders, rounds=15, calls=5, rest=0.15, warm=0, clock=time.perf_counter, pick=statistics.median):
    """The median seconds of a call to each.

    They take turns, so that a change in the machine's speed falls on all alike. Before a turn comes a rest, in which
    the last one's threads stop spinning, and calls that are not timed: one, or as many as fill `warm` seconds.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(rest)
            until = time.perf_counter() + warm
            run()
            while time.perf_counter() < until:
                run()
            for _ in range(calls):
                start = clock()
                run()
                times[name].append(clock() - start)
    return {name: pick(seconds) for name, seconds in times.items()}


def queued(contenders, wait, calls=20, rounds=5, clock=time.perf_counter):
    """The median seconds of a call to each, with its launches, on a device that `wait` waits for. They take turns."""

    def timed(run):
        wait()
        start = clock()
        for _ in range(calls):
            run()
        wait()
        return (clock() - start) / calls

    times = [[timed(run) for run in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*times, strict=True)), strict=True))

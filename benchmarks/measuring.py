"""What the benchmarks share: one process for each thread count, and timing contenders in turn."""

import os
import statistics
import subprocess
import sys
import time


def in_processes(main):
    """Run `main(threads)` with one thread and with all, each in a new process, since libraries read the count once."""
    from tex import cpuinfo

    if len(sys.argv) > 1:
        return main(int(sys.argv[1]))
    print(f"{cpuinfo.name()}, {cpuinfo.cores()} cores", flush=True)
    for threads in dict.fromkeys([1, cpuinfo.cores()]):
        counts = dict.fromkeys(["TEX_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], str(threads))
        inherited = {name: x for name, x in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        subprocess.run([sys.executable, sys.argv[0], str(threads)], env=inherited | counts, check=True)


def interleaved(contenders, rounds=15, calls=5, rest=0.15):
    """The median seconds of a call to each.

    They take turns, so that a change in the machine's speed falls on all alike. Before a turn comes a rest, in which
    the last one's threads stop spinning, and a call that is not timed.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(rest)
            run()
            for _ in range(calls):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}

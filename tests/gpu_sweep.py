"""Look for bad schedules over thousands of shapes, by planning and lowering them for sm_90. It needs no GPU.

    python -m tests.gpu_sweep [--seeds 0:3000] [--only softmax,depthwise] [--jobs N]

A seed picks an operator, its sizes and its type, and whether to take its gradients too. A schedule is bad if it keeps
sums in global memory, leaves most of the chip idle for long, or has scratch memory over twice its operands.
"""

import argparse
import math
import multiprocessing
import os
import random
import sys
from collections import Counter
from functools import partial

import tex
from tests.support import workloads as w
from tex.arith.poly import Poly
from tex.autoschedule.schedule import plan_for
from tex.base.chips import WARP, Chip
from tex.driver.lower import lower_schedule
from tex.tir.expr import BufferLoad
from tex.tir.gpu.layouts import Distributed
from tex.tir.node import find
from tex.tir.queries.kernels import hardware_loops, tag_of
from tex.tir.queries.lifetimes import taking_turns
from tex.tir.queries.memory import buffers_allocated
from tex.tir.stmt import Allocate, BufferStore, For, statements

TARGET, CHIP = tex.target.Target("cuda -arch=sm_90"), Chip.of(90)
MOST_ELEMENTS = 1 << 28  # of one tensor
MOST_VALUES = 256  # in one array of a thread, which has no more registers
BRIEF = 1024  # statements of a thread, which take about as long as two more launches would
SMALL_SCRATCH = 1 << 20  # bytes


def draw(seed):
    """Pick a case, as a call of one of the workloads, and say whether it has gradients."""
    rng = random.Random(seed)

    def size(least, most):
        """Evenly on a scale of logarithms: a power of two, a multiple of 8, or anything."""
        n = round(math.exp(rng.uniform(math.log(least), math.log(most))))
        return rng.choice([1 << n.bit_length() - 1, n - n % 8 or n, n])

    def image():
        return size(1, 64), size(3, 512), rng.choice([7, 14, 28, 56, 112, size(5, 150)])

    def shape(rank):
        elements = size(1 << 10, 1 << 26)
        cuts = sorted(rng.random() for _ in range(rank - 1))
        return tuple(size(*[max(elements ** (b - a), 2)] * 2) for a, b in zip([0, *cuts], [*cuts, 1], strict=True))

    def reduction():
        axes = tuple(sorted(rng.sample(range(rank), rng.randint(1, rank))))
        return shape(rank), axes, rng.choice(["sum", "sum", "mean", "max"])

    def group_norm():
        groups, (n, c, side) = rng.choice([1, 8, 32]), image()
        return n, groups * -(-c // groups), side, groups

    rank, stride, odd = rng.randint(2, 4), rng.choice([1, 1, 2]), rng.choice([3, 3, 5, 7])
    cases = [
        (w.product, lambda: (rng.choice([1, size(1, 256)]), size(1, 8192), size(1, 8192), size(8, 16384))),
        (w.convolution, lambda: (*image(), size(8, 512), rng.choice([1, 3, odd]), stride)),
        (w.reduction, reduction),
        (w.sum_of_squares, lambda: (shape(rank - 1),)),
        (w.softmax, lambda: (shape(rank), rng.choice([-1, rng.randrange(rank)]))),
        (w.log_softmax, lambda: (shape(2),)),
        (w.layer_norm, lambda: (size(1, 32768), size(32, 16384))),
        (w.rms_norm, lambda: (size(1, 32768), size(32, 16384))),
        (w.group_norm, group_norm),
        (w.batch_norm, image),
        (w.elementwise, lambda: shape(2)),
        (w.transpose, lambda: (shape(rank), tuple(rng.sample(range(rank), rank)))),
        (w.depthwise, lambda: (*image(), odd, stride)),
        (w.depthwise, lambda: (*image(), rng.choice([9, 13, 21, 31]), 1)),
        (w.depthwise_nhwc, lambda: (*image(), odd, stride)),
        (w.pool, lambda: (*image(), rng.choice([2, 3]), rng.choice([1, 2, 2]), rng.choice(["max", "avg"]))),
        (w.per_sample, lambda: (*image(), size(1, 256), rng.choice([1, 3, odd]))),
        (w.adder, lambda: (*image(), size(8, 256), rng.choice([1, 3, 3]))),
        (w.deformable, lambda: (*image(), size(8, 256))),
        (w.embedding, lambda: (size(16, 65536), size(1, 2048), size(256, 1 << 18))),
        (w.sparse_product, lambda: (rows := size(1024, 1 << 18), size(256, 1 << 18), rows * 16, size(1, 256))),
    ]
    operator, sizes = cases[seed % len(cases)]
    while True:
        case = partial(operator, rng.choice(["float32", "float16", "bfloat16"]), *sizes())
        workload = case()
        if max(elements(x) for x in (*workload.inputs, *workload.outputs)) <= MOST_ELEMENTS:
            return case, seed // len(cases) % 2 == 1


def elements(x):
    return math.prod(map(int, x.shape))


def size_in_bytes(arrays):
    return sum(elements(x) * x.dtype.itemsize for x in arrays)


def kernels_of(stmt):
    if isinstance(stmt, For) and stmt.is_hardware:
        return [stmt]
    return [kernel for part in stmt.bodies for kernel in kernels_of(part)]


def steps_of_a_thread(stmt):
    """Count the statements that a thread runs. A vector is one, and a loop whose extent is data has 16 steps."""
    inside = sum(map(steps_of_a_thread, stmt.bodies)) or 1
    if not isinstance(stmt, For) or stmt.is_hardware or stmt.kind.name == "VECTORIZED":
        return inside
    return inside * (Poly.of(stmt.extent).value or 16)


def sums_in_global_memory(kernel):
    """Name the tensors that a kernel adds to where they lie, and the arrays that are too large for registers."""
    for store in (x for x in statements(kernel) if isinstance(x, BufferStore) and x.buffer.scope == "global"):
        if BufferLoad(store.buffer, store.indices) in find(store.value, BufferLoad):
            yield store.buffer.name
    for buffer in buffers_allocated(kernel):
        threads = buffer.layout.threads if isinstance(buffer, Distributed) else 1
        if buffer.scope != "shared" and (Poly.of(buffer.size).value or math.inf) > MOST_VALUES * threads:
            yield buffer.name


def idleness(kernel):
    """Describe a kernel that takes long on a quarter of the multiprocessors, or with less than a warp for each."""
    extents = Counter()
    for loop in hardware_loops(kernel):
        extents[tag_of(loop)] = max(extents[tag_of(loop)], int(loop.extent))
    blocks = math.prod(n for tag, n in extents.items() if tag.startswith("block"))
    threads, steps = math.prod(extents.values()), steps_of_a_thread(kernel)
    if steps > BRIEF and (blocks < CHIP.processors / 4 or threads < CHIP.processors * WARP):
        return f"{blocks} blocks of {threads // blocks} threads, with {steps} steps each"
    return None


def written_by(kernel):
    stores = (x for x in statements(kernel) if isinstance(x, BufferStore) and x.buffer.scope == "global")
    return next((x.buffer.name for x in stores), "a scatter")


def scratch_of(stmt):
    """List the arrays that global memory is taken for. The others lie in those."""
    groups = taking_turns(stmt) if isinstance(stmt, Allocate) else []
    own = [x for x, *_ in groups if x.scope == "global"]
    return own + max(map(scratch_of, stmt.bodies), key=size_in_bytes, default=[])


def faults_of(workload, target=TARGET):
    """List what is bad about the schedule that tex gives a workload."""
    operands = [*workload.inputs, *workload.outputs]
    function = lower_schedule(plan_for(workload.outputs, target).schedule, operands, "main", None)
    faults = [f"refused: {problem}" for problem in function.problems]
    for kernel in kernels_of(function.body):
        faults += [f"sums in global memory: {name}" for name in dict.fromkeys(sums_in_global_memory(kernel))]
        if idle := idleness(kernel):
            faults.append(f"idle: {written_by(kernel)} has {idle}")
    if size_in_bytes(scratch := scratch_of(function.body)) > max(2 * size_in_bytes(operands), SMALL_SCRATCH):
        times, largest = size_in_bytes(scratch) / size_in_bytes(operands), max(scratch, key=elements)
        faults.append(f"scratch: {times:.1f} times the operands, of which the most is {largest.name}")
    return faults


def examine(seed):
    """Name a seed's case, and list its faults."""
    case, has_gradients = draw(seed)
    name = f"{case.func.__name__}{case.args}" + ".with_gradients()" * has_gradients
    try:
        return name, faults_of(case().with_gradients() if has_gradients else case())
    except tex.TexError as error:
        return name, [f"refused: {error}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", default="0:3000", help="a range, as first:last")
    parser.add_argument("--only", help="the names of some workloads, with commas between them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    options, kinds = parser.parse_args(), Counter()
    seeds = range(*map(int, options.seeds.split(":")))
    seeds = [x for x in seeds if not options.only or draw(x)[0].func.__name__ in options.only.split(",")]
    with multiprocessing.Pool(options.jobs) as pool:
        for seed, (name, faults) in zip(seeds, pool.imap(examine, seeds), strict=True):
            kinds.update({fault.split(":")[0] for fault in faults})
            if faults:
                print(f"{seed}: {name}", *faults, sep="\n    ", flush=True)
    print(f"{len(seeds)} cases; with faults: {dict(kinds) or 'none'}")
    return bool(kinds)


if __name__ == "__main__":
    sys.exit(main())

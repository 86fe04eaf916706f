"""A chain of layers whose intermediate results are far larger than its operands runs in strips of rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from tex.arith.hints import guess, guess_size
from tex.autoschedule.common.graph import Stored, ceil_div
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.nests import ENOUGH_REUSE, OuterLoop, parallelize, private_producers
from tex.autoschedule.common.plan import Plan
from tex.te.tensor import PlaceholderOp, Tensor


class Strips(NamedTuple):
    """The output takes one index at a time of each dimension before `place`, and `size` of that one."""

    place: int
    size: int

    def apply(self, plan: Plan, out: Stored, threads: int) -> list[OuterLoop]:
        """Cut `out` into strips, and return their loops. It is by now a plain copy, so all the work can go in those."""
        stage, axes = plan[out.tensor], out.op.axis
        strip, _ = stage.split(axes[self.place], self.size)
        loops = [OuterLoop(axis, out.extents[axis], {n: 1}) for n, axis in enumerate(axes[: self.place])]
        loops.append(OuterLoop(strip, ceil_div(out.extents[axes[self.place]], self.size), {self.place: self.size}))
        stage.vectorize(plan.schedule[out.tensor].leaf_iter_vars[-1])
        return parallelize(plan, out.tensor, loops, threads)


def choose_strips(plan: Plan, stages: Sequence[Stored], machine: Machine) -> Iterator[tuple[Tensor, Strips]]:
    """Choose among the outputs. `stages` shows what would be stored without strips."""
    outputs = list(dict.fromkeys(op.output(0) for op in plan.schedule.outputs))
    for tensor, (place, size) in _find_strips(outputs, stages, machine):
        if size := plan.choose(tensor, "strip", size, [0, *(-(-size * n // 4) for n in (1, 2, 8, 16))]):
            yield tensor, Strips(place, size)


def _find_strips(
    outputs: Sequence[Tensor], stages: Sequence[Stored], machine: Machine
) -> Iterator[tuple[Tensor, Strips]]:
    inputs = {x.tensor for stage in stages for x in stage.accesses if isinstance(x.tensor.op, PlaceholderOp)}
    roots = [stage for stage in stages if stage.is_result and not stage.readers and stage.op.num_outputs == 1]
    limit = max(machine.cache_bytes, sum(map(_bytes, (*inputs, *outputs))))
    for root in (root for root in roots if root.tensor in outputs and _bytes(root.tensor)):
        producers = private_producers(root, stages)
        large = {x: reaches for x, reaches in producers.items() if _bytes(x.tensor) > limit}
        if any(x.op.reduction is not None for x in large):
            shape, nbytes = [*map(guess, root.op.shape)], sum(_bytes(x.tensor) for x in large)
            wide = (n for n, extent in enumerate(shape) if extent > 1)
            places = [*takewhile(lambda n: all(n in x and x[n].halo == 0 for x in large.values()), wide)]  # noqa: B023
            for place in places:
                fitting = machine.cache_bytes * math.prod(shape[: place + 1]) // nbytes
                if fitting >= ENOUGH_REUSE or place == places[-1]:
                    size = max(fitting // ENOUGH_REUSE, 1) * ENOUGH_REUSE if shape[place] > 2 * ENOUGH_REUSE else 1
                    yield root.tensor, Strips(place, size)
                    break


def _bytes(tensor: Tensor) -> int:
    """The size of a tensor, or 0 if that is not known."""
    return guess_size(tensor.shape, unknown=0) * tensor.dtype.itemsize

"""On the CPU, a product in a scan's cell whose weights are the same in every step, as a recurrent layer's are.

pack the weights
for step:
    for part of the panels, in parallel:      always the same thread's, so that it stays in that core's cache
        for panel, backwards in odd steps:    what the last step ended with is there even if not all of it fits
            for tile of rows: ...
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tex.autoschedule.common.graph import Stored, TensorAccess, ceil_div, estimate
from tex.autoschedule.common.nests import NO_BOX, OuterLoop
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.cpu.tiles import RegisterTile
from tex.schedule.analysis.scans import find_cells
from tex.te.tensor import Tensor

_LEAST_STEPS = 8  # that repay packing in each call
_LEAST_BYTES = 32 << 10  # of weights that outgrow the first cache


def recurrent_weights(plan: Plan, product: Stored, packable: Sequence[TensorAccess]) -> list[Tensor]:
    """List the operands that each step of a product reads again, and that are worth packing before the first."""
    if product.is_whole or product.origin not in (cells := find_cells(plan.schedule.stages, ())):
        return []
    time, *axes = product.op.axis
    is_long = estimate(time) >= _LEAST_STEPS
    fixed = (x for x in packable if x.tensor.op not in cells and not x.depends_on(time))
    weights = (x for x in fixed if any(map(x.depends_on, axes)) and any(map(x.depends_on, product.op.reduce_axis)))
    return [x.tensor for x in weights if is_long or x.tensor in plan.constants]


def for_threads(tiles: list[RegisterTile], weights: Sequence[Tensor], lanes: int, threads: int) -> list[RegisterTile]:
    """Keep the tiles that pack just the `weights`, if any do, and price each by the thread that has the most work."""

    def priced(tile: RegisterTile) -> RegisterTile:
        tasks = math.prod(x.extent for x in tile.dims) / (tile.vectors * lanes * tile.rows)
        return tile._replace(cycles=tile.cycles * (math.ceil(tasks / threads) * threads / tasks if threads > 1 else 1))

    packing = [x for x in tiles if x.packed and not x.transposed and all(y.tensor in weights for y in x.packed)]
    return sorted(map(priced, packing), key=lambda x: x.cycles) or tiles


def in_parts(plan: Plan, out: Tensor, panels: OuterLoop, panel_bytes: int, threads: int) -> list[OuterLoop]:
    """Give each thread its part of the panels. Return the loops over those, and over the panels of one."""
    size, loops = ceil_div(panels.extent, threads), list[OuterLoop]()
    if size < panels.extent:
        part, panel = plan[out].split(panels.axis, size)
        plan[out].parallel(part)
        loops, panels = [OuterLoop(part, ceil_div(panels.extent, size), NO_BOX)], OuterLoop(panel, size, NO_BOX)
    if size > 1 and plan.choose(out, "alternate", size * panel_bytes > _LEAST_BYTES, [True, False]):
        plan[out].alternate(panels.axis)
    return [*loops, panels]

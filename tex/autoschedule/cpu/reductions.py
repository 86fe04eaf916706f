"""The loops of a reduction on the CPU: a tile of sums in registers, fed from panels that stay in the cache.

for block of columns, in parallel:       what the operand in the vectors depends on comes first
    pack that operand's panels
    for tile of rows:
        for panel in the block:
            sums = 0; for k: sums += ...; store
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tex.autoschedule.common.graph import FAR, Stored, TensorAccess, ceil_div, estimate, unplaced_stages, work
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.nests import NO_BOX, OuterLoop, parallelize
from tex.autoschedule.common.paces import mean_length, pace, periods
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.cpu.copies import direct_readers, inline_private_sources, pack, transpose
from tex.autoschedule.cpu.decoding import decode_at, decoded_operands
from tex.autoschedule.cpu.dimensions import Dimension, run_of
from tex.autoschedule.cpu.tables import outgrows_the_cache, picks_along
from tex.autoschedule.cpu.tiles import Pricing, RegisterTile, choose_tile, dividing_work, is_gathered, unrolls_terms
from tex.autoschedule.scans.weights import for_threads, in_parts, recurrent_weights
from tex.schedule.analysis.reads import unproved_tensors
from tex.schedule.relations import ancestors
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Operation, Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import IntImm
from tex.tir.queries.conditions import conjuncts, is_index_comparison

_TERMS_AT_ONCE = 4
_ROWS_TO_PACK_AGAIN = 160
_SHARES = 4  # of one long sum, for each thread
_HANDS = 8  # shares of ragged rows for each thread
_DEALT_ROWS, _DEALT_TERMS = 16, 1024  # that go to one share at a time, so that it reads and writes long runs
_BYTES_AHEAD, _MOST_AHEAD = 8 << 10, 32  # of gathered rows that are on their way, and how many rows at most
_FEW_VECTORS, _LAST_LANES = 8, 4  # of terms; and the lanes that are then left to combine one by one
_SHORT_TERM = 16  # instructions; a longer term counts as several updates
_MOST_UNROLLED, _MOST_TO_TRY = 80, 128  # updates of a vector of sums


def schedule_reduction(
    plan: Plan, anchor: Stored, out: Stored, stages: Sequence[Stored], machine: Machine, is_root: bool
) -> list[OuterLoop]:
    """Tile a reduction, and return the loops of `out` outside the tile. `out` is the `anchor` or its epilogue."""
    anchor.extents |= {k: mean_length(anchor, k) for k in anchor.op.reduce_axis if k.dom.extent.reads}
    readers = {x.tensor: direct_readers(plan, anchor, x.tensor) for x in anchor.accesses}
    counts = Counter(x.tensor for x in anchor.accesses)
    packable = [x for x in anchor.accesses if readers[x.tensor] and counts[x.tensor] == 1]
    packable = [x for x in packable if anchor.is_regular and not is_gathered(x)]
    decoded = decoded_operands(anchor, stages, machine) if is_root else {}
    weights = recurrent_weights(plan, anchor, packable) if is_root and not decoded else []
    pricing = Pricing(anchor, out, packable, plan.constants, decoded, machine, is_root, weights)
    tiles = [x for x in pricing.cheapest_first() if _suits_the_data(x, anchor, machine)]
    tiles = for_threads(tiles, weights, pricing.lanes, machine.threads)
    builder = _Builder(plan, anchor, out, tile := choose_tile(plan, anchor, tiles), machine, weights)
    if tile.along is None:
        loops = builder.along_the_reduction()
    else:
        loops, sums = builder.along_the_output()
        for access in (*tile.packed, *filter(None, [tile.transposed])):
            builder.copy_operand(access, [sums if x is anchor.tensor else x for x in readers[access.tensor]], loops)
            inline_private_sources(plan, anchor, [x for x in stages if x.origin is access.tensor.op])
    for access in (x for x in anchor.accesses if x.tensor in decoded and not tile.copies(x)):
        if (loop := builder.last_loop_that_moves(access)) is not None:
            decode_at(plan, decoded[access.tensor], out.tensor, loop, builder.lanes)
    return loops


def share_long_rows(plan: Plan, stages: list[Stored], but: Collection[Operation], machine: Machine) -> list[Stored]:
    """Cut long ragged rows into shares, so that threads are evenly busy however uneven they are. Return all stages."""
    is_cut = False
    for stage in (x for x in stages if machine.threads > 1 and x.op not in but and not is_fallback(x.op)):
        if not stage.may_reassociate or not stage.is_whole or len(stage.op.reduce_axis) != 1:
            continue
        (k,), count = stage.op.reduce_axis, _SHARES * machine.threads
        is_long = k.dom.extent.reads and mean_length(stage, k) >= count * _DEALT_TERMS // 2
        if is_long and plan.choose(stage.tensor, "shared_rows", True, [False]):
            plan.rfactor(stage.tensor, plan[stage.tensor].split(k, nparts=count)[0], 0)
            is_cut = True
    return unplaced_stages(plan) if is_cut else stages


def _far_rows(anchor: Stored, axes: Sequence[IterVar], machine: Machine) -> list[Tensor]:
    """List the large tables whose rows it reduces, and in which data picks another at each step of these axes."""
    rows = (x for x in anchor.accesses if [x.stride(k) for k in anchor.op.reduce_axis] == [1] and anchor.is_regular)
    picked = {x.tensor: None for x in rows if any(picks_along(x, axis) for axis in axes)}
    return [x for x in picked if outgrows_the_cache(x, machine)]


def _code_of_term(anchor: Stored) -> int:
    """Count the instructions in each copy of a term. Each part of a result has its own, with its tests of indices."""
    gathered = sum(map(is_gathered, anchor.accesses))
    tests = _SHORT_TERM * gathered if gathered and unproved_tensors(anchor.expanded) else 0
    return (work(anchor.expressions) + dividing_work(anchor) + tests) * anchor.op.num_outputs


def _suits_the_data(tile: RegisterTile, anchor: Stored, machine: Machine) -> bool:
    """Rule out a tile across rows that must be prefetched one by one, or across the shares of a ragged row."""
    if tile.across and not tile.along and _far_rows(anchor, tile.across.axes, machine):
        return False
    assert anchor.op.reduction is not None
    crossed = {axis.var for dim in (tile.along, tile.across) if dim for axis in dim.axes}
    ends = (x for x in conjuncts(anchor.op.reduction.condition) if is_index_comparison(x) and x.reads)
    return anchor.is_regular or all(crossed.isdisjoint(x.variables) for x in ends)


class _Builder:
    def __init__(
        self, plan: Plan, anchor: Stored, out: Stored, tile: RegisterTile, machine: Machine, weights: Sequence[Tensor]
    ) -> None:
        self.plan, self.anchor, self.out = plan, anchor, out
        self.is_recurrent = bool(tile.packed) and all(x.tensor in weights for x in tile.packed)
        self.tile, self.dims, self.machine = tile, tile.dims, machine
        self.lanes = machine.vector_bits // max(anchor.bits, out.bits)
        self.width = tile.vectors * self.lanes
        self._outside: set[IterVar] = set()  # the loops of `out` around the tile
        self._order = sorted(self.dims, key=lambda dim: dim is tile.along)

    @property
    def _by_batch(self) -> bool:
        """Whether to transpose an operand for one index of the first dimension at a time, to stay in a cache.

        The other operand is then packed for each, which takes many rows to repay.
        """
        tile, first, threads = self.tile, self.dims[0], self.machine.threads
        if tile.transposed is None or tile.across is None or first is tile.across or first.extent == 1:
            return False
        is_shared_evenly = first.extent % threads == 0 or first.extent >= 8 * threads
        return first.is_plain_in(tile.transposed) and tile.across.extent >= _ROWS_TO_PACK_AGAIN and is_shared_evenly

    @property
    def _panel_bytes(self) -> int:
        return self.anchor.num_terms * self.width * sum(x.tensor.dtype.itemsize for x in self.tile.packed)

    def last_loop_that_moves(self, access: TensorAccess) -> IterVar | None:
        """Find the innermost loop outside the tile in which the tile reads another part of an operand."""
        stage = self.plan.schedule[self.out.tensor]
        own = {stage.op.axis[n] for dim in self.dims if dim.moves(access) for n in dim.places}
        outer = (x for x in reversed(stage.leaf_iter_vars) if x in self._outside)
        return next((x for x in outer if not own.isdisjoint(ancestors(stage.relations, [x]))), None)

    def _loops_of(self, tensor: Tensor) -> list[IterVar]:
        """Give a stage one loop for each dimension."""
        axes = self.plan[tensor].op.axis
        return [self.plan[tensor].fused(axes[dim.places.start : dim.places.stop]) for dim in self.dims]

    def _cached(self, tensor: Tensor) -> Tensor:
        """Move a tensor's computation to a stage that has one axis for each dimension, and that of the vectors last."""
        loops = dict(zip((dim.places for dim in self.dims), self._loops_of(tensor), strict=True))
        if self._order != self.dims:
            self.plan[tensor].reorder(*(loops[dim.places] for dim in self._order))
        return self.plan.cache_write(tensor, "local")

    def _tile_stages(self) -> list[Tensor]:
        """Make the stage of sums; and one for the epilogue, if its vectors cannot run along the output's own rows."""
        anchor, out = self.anchor.tensor, self.out.tensor
        if out is anchor:
            return [self._cached(anchor)]
        if self._order == self.dims and all(len(dim.axes) == 1 for dim in self.dims):
            return [anchor]
        sums = self._cached(anchor)
        self.plan[anchor].compute_inline()
        return [sums] if self.tile.stores_vectors else [sums, self._cached(out)]

    def _tiled(self) -> tuple[dict[range, OuterLoop], list[IterVar]]:
        """Split the output's loops by the tile. Return the outer one of each dimension, and the inner ones."""
        tile, outer, inner = self.tile, {}, []
        for dim, axis in zip(self.dims, self._loops_of(self.out.tensor), strict=True):
            size = self.width if dim is tile.along else tile.rows if dim is tile.across else 1
            if size > 1:
                axis, rest = self.plan[self.out.tensor].split(axis, size)
                inner.append(rest)
            covers = dict.fromkeys(dim.places, size) if size == 1 or len(dim.places) == 1 else NO_BOX
            outer[dim.places] = OuterLoop(axis, ceil_div(dim.extent, size), covers)
        return outer, inner

    def _shared_out(self, loops: list[OuterLoop], most: int | None = None) -> list[OuterLoop]:
        """Run outer loops in parallel. Rows of uneven length are dealt out like cards, as long ones keep together."""
        out, threads = self.out.tensor, self.machine.threads
        hands, first = _HANDS * threads, next((dim for dim in self.dims if dim.extent > 1), None)
        if threads == 1 or first is None or not first.sets_limits_of(self.anchor) or first.extent < 2 * hands:
            return parallelize(self.plan, out, loops, threads, most)
        place = self.dims.index(first)
        rows = loops[place]
        size = min(max(_DEALT_ROWS, _DEALT_TERMS // self.anchor.num_terms), first.extent // (2 * hands))
        if not (size := self._choose("dealt_rows", size, [0, 1, 4, 64])):
            return parallelize(self.plan, out, loops, threads, most)
        cards, row = self.plan[out].split(rows.axis, size)
        turn, hand = self.plan[out].split(cards, hands)
        self.plan[out].reorder(hand, turn)
        self.plan[out].parallel(hand)
        turns = OuterLoop(turn, ceil_div(rows.extent, size * hands), NO_BOX if len(first.axes) > 1 else {})
        return [
            *loops[:place],
            OuterLoop(hand, hands),
            turns,
            rows._replace(axis=row, extent=size),
            *loops[place + 1 :],
        ]

    def along_the_output(self) -> tuple[list[OuterLoop], Tensor]:
        """Run the vectors along a dimension. Return the outer loops, in the last of which to pack, and the sums."""
        plan, tile, out = self.plan, self.tile, self.out.tensor
        assert tile.along is not None
        sums, *epilogues = self._tile_stages()
        outer, inner = self._tiled()
        shared = [x for x in self.anchor.accesses if tile.along.moves(x) and not (tile.across and tile.across.moves(x))]
        operands = tile.packed or (shared if self.anchor.is_regular else ())
        is_early = {dim.places: not operands or any(map(dim.moves, operands)) for dim in self.dims}
        is_early[self.dims[0].places] |= self._by_batch
        is_early |= {dim.places: False for dim in self.dims if self._is_phase(dim, operands)}
        early, late = ([x for span, x in outer.items() if is_early[span] == side] for side in (True, False))
        panels, is_in_blocks = outer[tile.along.places], bool(tile.packed) and not self.is_recurrent
        others = [x for x in early if x is not panels]
        has_rows = any(x.extent > 1 for x in others + late)  # which can keep threads busy where the panels cannot
        if is_in_parts := self.is_recurrent and not (has_rows and panels.extent % self.machine.threads):
            early = [*in_parts(plan, out, panels, self._panel_bytes, self.machine.threads), *others]
        elif is_in_blocks:
            early, late = self._in_blocks(early, late, panels)
        plan[out].reorder(*(loop.axis for loop in early + late), *inner)
        shareable = 1 if self._by_batch else len(early) if is_in_blocks else None
        loops = early + late if is_in_parts else self._shared_out(early + late, shareable)
        self._outside = {loop.axis for loop in loops}
        if tile.stores_vectors or tile.stores_squares:
            plan[out].vectorize(inner[-1])
            if tile.stores_squares and tile.vectors > 1:
                inner[0] = plan[out].split(inner[0], self.lanes)[1]
            for row in inner[:-1]:
                plan[out].unroll(row)

        for stage in (sums, *epilogues):
            plan[stage].compute_at(out, loops[-1].axis)
        for stage in epilogues:
            plan[stage].vectorize(plan[stage].op.axis[-1])
        self._schedule_sums(sums)
        tasks = loops[: len(loops) - len(late)]
        return tasks if is_in_blocks else loops, sums

    def _is_phase(self, dim: Dimension, operands: Sequence[TensorAccess]) -> bool:
        """Whether a dimension picks some of an operand's terms. All then share one copy, and each task has them all."""
        return dim.picks_terms_of(self.anchor) and any(dim.moves(x) and not dim.is_plain_in(x) for x in operands)

    def _schedule_sums(self, sums: Tensor) -> None:
        plan, tile = self.plan, self.tile
        axes, reduce_axes = plan[sums].op.axis, plan[sums].op.reduce_axis
        rows = [axes[self._order.index(tile.across)]] if tile.across else []
        if not self.anchor.keeps_order:
            innermost = tile.innermost_k(self.anchor)
            reduce_axes.sort(key=lambda k: k is innermost)
        if tile.is_strip:  # a vector of sums takes several terms between its load and its store
            reduce_axes[-1], terms = plan[sums].split(reduce_axes[-1], self._choose("terms", _TERMS_AT_ONCE, [2, 8]))
            plan[sums].reorder(*reduce_axes, axes[-1], *rows, terms)
            unrolled = [terms]
        elif tile.word > 1:
            reduce_axes[-1:] = plan[sums].split(reduce_axes[-1], tile.word)
            unrolled = reduce_axes[-1:]
            plan[sums].reorder(*reduce_axes, *rows, axes[-1])
        elif groups := periods(self.anchor, self.anchor.op.reduce_axis[-1]) if len(reduce_axes) == 1 else []:
            for size in reversed(groups):  # what a group shares then stays in registers, and shifts become constants
                reduce_axes[-1:] = plan[sums].split(reduce_axes[-1], size)
            unrolled = reduce_axes[-1:] if groups[0] * tile.rows * tile.vectors <= _MOST_UNROLLED else []
            plan[sums].reorder(*reduce_axes, *rows, axes[-1])
        else:
            unrolled = self._short_axes(reduce_axes)
            is_long = not unrolled and reduce_axes and estimate(reduce_axes[-1]) >= 16 and self.anchor.is_regular
            if is_long and (count := self._choose("terms", 1, [2, 4, 8])) > 1:
                reduce_axes[-1:] = plan[sums].split(reduce_axes[-1], count)
                unrolled = reduce_axes[-1:]
            setting = [axes[n] for n, dim in enumerate(self._order[:-1]) if dim.sets_limits_of(self.anchor)]
            plan[sums].reorder(*setting, *reduce_axes, *rows, axes[-1])
        for axis in (*rows, *unrolled):
            plan[sums].unroll(axis)
        plan[sums].vectorize(axes[-1])
        if rolled := [k for k in reduce_axes if k not in set(unrolled)]:
            self._prefetch_rows(sums, rolled[-1])

    def _prefetch_rows(self, sums: Tensor, loop: IterVar) -> None:
        """Ask early for rows of a table that outgrows the cache, if data picks them or a tile takes just a sliver."""
        k, along = self.anchor.op.reduce_axis[-1], self.tile.along
        assert along is not None
        gathered = (x for x in self.anchor.accesses if x.stride(k) == FAR and is_gathered(x))
        packed = (x for x in self.anchor.accesses if 1 < x.stride(k) < FAR and pace(x, along.axes[-1]).period > 1)
        for access in {
            x.tensor: x for x in (*gathered, *packed) if along.moves(x) and not self.tile.copies(x)
        }.values():
            if outgrows_the_cache(access.tensor, self.machine):
                self._prefetch(sums, access.tensor, loop, self.width)

    def _prefetch(self, reader: Tensor, table: Tensor, loop: IterVar, row_length: int) -> None:
        pick = min(_MOST_AHEAD, _BYTES_AHEAD // (row_length * table.dtype.itemsize))
        if distance := self._choose("prefetch", pick, [0, 4, 8, 16, 32, 64]):
            self.plan[reader].prefetch(table, loop, distance)

    def _short_axes(self, reduce_axes: list[IterVar]) -> list[IterVar]:
        """Choose the reduce axes to unroll, from the innermost out."""
        short, sums = dict[IterVar, int](), self.tile.rows * self.tile.vectors
        updates = sums
        for axis in reversed(reduce_axes):
            if not isinstance(axis.dom.extent, IntImm) or (updates := updates * axis.dom.extent.value) > _MOST_TO_TRY:
                break
            if axis.dom.extent.value > 1:
                short[axis] = updates
        most = _MOST_UNROLLED // ceil_div(_code_of_term(self.anchor) + 1, _SHORT_TERM)
        pick = sum(x <= most for x in short.values()) if unrolls_terms(sums, self.machine) else 0
        return list(short)[: self._choose("unrolled_taps", pick, range(len(short) + 1))]

    def _choose(self, aspect: str, pick: int, others: Iterable[int]) -> int:
        return self.plan.choose(self.anchor.tensor, aspect, pick, others)

    def _in_blocks(
        self, early: list[OuterLoop], late: list[OuterLoop], panels: OuterLoop
    ) -> tuple[list[OuterLoop], list[OuterLoop]]:
        """Pack as many panels at once as fill half the cache. If that leaves threads idle, share the rows out too."""
        plan, out, threads = self.plan, self.out.tensor, self.machine.threads
        early = [loop for loop in early if loop is not panels]
        others = math.prod(loop.extent for loop in early)
        is_fetched = all(x.tensor in plan.constants for x in self.tile.packed)  # while the last block is in use
        blocks = ceil_div(
            panels.extent, max(1, self.machine.cache_bytes // (4 if is_fetched else 2) // self._panel_bytes)
        )
        while blocks < panels.extent and (
            others * blocks % threads or others * ceil_div(panels.extent, ceil_div(panels.extent, blocks)) % threads
        ):
            blocks += 1
        # Blocks of one size need less code. And only at a known place does a ragged panel keep its dot products.
        is_ragged = self.tile.word > 1 and self.tile.along is not None and self.tile.along.extent % self.width
        alike = range(blocks, (panels.extent if is_ragged else blocks * 3 // 2) + 1)
        blocks = next((n for n in alike if panels.extent % n == 0 == others * n % threads), blocks)
        blocks = panels.extent if is_ragged and panels.extent % blocks else blocks
        sizes = {ceil_div(panels.extent, n) for n in (panels.extent, 32, 16, 8, 6, 4, 3, 2, 1)}
        size = self._choose("panels", ceil_div(panels.extent, blocks), sorted(sizes))
        block, panel = plan[out].split(panels.axis, size)
        early.append(OuterLoop(block, ceil_div(panels.extent, size), NO_BOX))
        tasks, longest = others * early[-1].extent, max(late, key=lambda loop: loop.extent)
        if tasks % threads and tasks < 4 * threads:
            strip, rest = plan[out].split(longest.axis, nparts=threads)
            early.append(OuterLoop(strip, threads, NO_BOX))
            late = [loop._replace(axis=rest) if loop is longest else loop for loop in late]
        return early, [*late, OuterLoop(panel, size, NO_BOX)]

    def copy_operand(self, access: TensorAccess, readers: list[Tensor], loops: Sequence[OuterLoop]) -> None:
        """Transpose an operand, once or for each of a batch; or pack its panels, in the last loop or beforehand."""
        plan, tile, out, k = self.plan, self.tile, self.out.tensor, self.tile.innermost_k(self.anchor)
        if access is tile.transposed:
            assert k is not None
            transposed, outer = transpose(plan, access, readers, k, self.lanes)
            if self._by_batch:
                plan[transposed].compute_at(out, loops[0].axis)
            else:
                parallelize(plan, transposed, [OuterLoop(x, estimate(x)) for x in outer], self.machine.threads)
            return
        assert tile.along is not None
        packed = pack(plan, access, readers, tile.along, k, tile.vectors, self.lanes, tile.word)
        if access.tensor in plan.constants:
            plan.precomputed.append(packed)
            if self._choose("prefetch_panels", int(not self.is_recurrent), [0, 1]):  # other weights push them out
                plan[out].prefetch(packed, loops[-1].axis, 1, spread=True)
        elif not self.is_recurrent:
            plan[packed].compute_at(out, loops[-1].axis)

    def along_the_reduction(self) -> list[OuterLoop]:
        """Give each lane its own share of the terms. The vectors are then added, and last the lanes of that one."""
        plan, tile, anchor, out = self.plan, self.tile, self.anchor.tensor, self.out.tensor
        parts: list[Tensor] = []
        if tile.vectors and self.anchor.is_regular and math.prod(x.extent for x in self.dims) < self.machine.threads:
            return self._in_shares()
        if tile.vectors:
            is_plain = tile.word == 1 and self.anchor.is_regular
            terms = plan[anchor].fused((is_plain and run_of(self.anchor)) or self.anchor.op.reduce_axis[-1:])
            terms = plan[anchor].split(terms, tile.word)[0] if tile.word > 1 else terms
            _, lanes = plan[anchor].split(terms, self.width)
            parts.append(plan.rfactor(anchor, lanes, -1))
            for width in self._folds():
                _, lanes = plan[anchor].split(plan[anchor].op.reduce_axis[0], width)
                parts.append(plan.rfactor(anchor, lanes, -1))
        if tile.finishes_rows_together and out is anchor:  # or a load would wait for the masked store of the zeros
            anchor = plan.cache_write(anchor, "local")
        outer, inner = self._tiled()
        if inner:
            plan[out].reorder(*(loop.axis for loop in outer.values()), *inner)
        loops = self._shared_out(list(outer.values()))
        self._outside = {loop.axis for loop in loops}
        if loops:
            for stage in parts if out is anchor else [*parts, anchor]:
                plan[stage].compute_at(out, loops[-1].axis)
            for table in _far_rows(self.anchor, self.dims[-1].axes, self.machine):
                self._prefetch(out, table, loops[-1].axis, self.anchor.num_terms)
        for stage in parts:
            axes, reduce_axes = plan[stage].op.axis, plan[stage].op.reduce_axis
            rows = [axes[tile.across.places[0]]] if tile.across else []
            setting = [axes[dim.places[0]] for dim in self.dims if dim.sets_limits_of(self.anchor)]
            plan[stage].reorder(*setting, *reduce_axes, *rows, axes[-1])
            in_a_word = reduce_axes[-1:] if tile.word > 1 else []
            for axis in (*rows, *(in_a_word if stage is parts[0] else reduce_axes)):
                plan[stage].unroll(axis)
            plan[stage].vectorize(axes[-1])
        if tile.finishes_rows_together:
            self._finish_rows(anchor, inner[0])
        return loops

    def _finish_rows(self, sums: Tensor, rows: IterVar) -> None:
        """Add up the lanes of all the rows at once, and run the epilogue on that vector."""
        assert self.tile.across is not None
        stage = self.plan[sums]
        (lanes,), own = stage.op.reduce_axis, stage.op.axis[self.tile.across.places[0]]
        stage.reorder(lanes, own)
        stage.unroll(lanes)
        stage.vectorize(own)
        self.plan[self.out.tensor].vectorize(rows)

    def _folds(self) -> list[int]:
        """List the widths by which the vectors come down to a number. After few terms, each lane's step counts."""
        is_short = self.lanes >= 2 * _LAST_LANES and self.anchor.num_terms <= _FEW_VECTORS * self.lanes
        last = 1 << (self.tile.rows - 1).bit_length() if self.tile.finishes_rows_together else _LAST_LANES
        return [self.lanes] * (self.tile.vectors > 1) + [last] * (is_short and last < self.lanes)

    def _in_shares(self) -> list[OuterLoop]:
        """Give each thread a share of the terms, as there are fewer results than threads."""
        plan, anchor = self.plan, self.anchor.tensor
        reduce_axes = self.anchor.op.reduce_axis
        longest = next(
            (x for x in reduce_axes if self.anchor.extents[x] >= _SHARES * self.machine.threads), reduce_axes[-1]
        )
        share, _ = plan[anchor].split(longest, nparts=_SHARES * self.machine.threads)
        partial = plan.rfactor(anchor, share, 0)
        last = plan[partial].op.reduce_axis[-1] if longest is reduce_axes[-1] else reduce_axes[-1]
        by_lane = plan.rfactor(partial, plan[partial].split(last, self.width)[1], -1)
        share, lanes = plan[partial].op.axis[0], plan[by_lane].op.axis[-1]
        plan[partial].parallel(share)
        plan[by_lane].compute_at(partial, share)
        plan[by_lane].reorder(*plan[by_lane].op.reduce_axis, lanes)
        plan[by_lane].vectorize(lanes)
        return []

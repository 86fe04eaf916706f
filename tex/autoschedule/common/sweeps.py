"""Intermediates that are much larger than their operands and are only reduced, and the sweeps that make them in tiles.

    S[b, i, j] = sum(Q[b, i, d] * K[b, j, d])          the *space* (b, i, j), with rows i and columns j
    M[b, i] = max(S[b, i, j])                          a *sink* over the columns
    O[b, i, c] = sum(exp(S - M) * V[b, j, c])          another, which is chained to M
    G[b, j, c] = sum(exp(S - M) * H[b, i, c])          one over the rows, which must wait for M

A *sweep* visits each tile of a space once, for all the sinks that can take it then. Each sweep computes the large
stages anew, so none of them is ever stored.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import NamedTuple

from tex.arith.hints import degrees, guess, guess_size, is_foreseen, outgrows
from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, TensorAccess, readers_of, unplaced_stages
from tex.autoschedule.common.plan import Plan
from tex.dtype import BOOL
from tex.errors import ScheduleError
from tex.schedule.chains.links import Links
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Tensor
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import ONE, ZERO, Expr, FloorDiv, IntImm
from tex.tir.node import are_same, find, walk
from tex.tir.queries.conditions import is_index_comparison

LONG = 4096  # an extent that has no hint is taken for this
_GROWTH = 1.25  # of an intermediate over its operands and its sinks, from which it is large
MODEST_BYTES = 64 << 20  # of scratch memory, which is worth taking to save work
_DEEP = 512  # terms
_MOST_SCRATCH = 2  # over the operands and the results
_LEAST_SIDE = 32  # of a space
_FEW = 16  # a stage that reads less than one in so many elements computes those by itself

Digits = dict[int, list[IterVar]]  # for each dimension of a space, a stage's axes that run through it, outermost first


def length(extent: Expr) -> int:
    return guess(extent, LONG)


def bytes_of(tensor: Tensor) -> int:
    return _elements(tensor) * tensor.dtype.itemsize


class Sweep(NamedTuple):
    """Sinks that need nothing of each other, or that form a chain. Those of one `level` could share a sweep."""

    sinks: list[Stored]
    along: int  # the rows or the columns, whichever they reduce
    level: int
    is_chain: bool = False


@dataclass
class Space:
    """Large stages that read one another element by element, with all that reads them."""

    extents: dict[int, Expr]  # of each dimension that is not 1
    large: dict[Stored, Digits]  # producers first, each with one axis for a dimension
    sinks: dict[Stored, Digits] = field(default_factory=dict)
    pickers: list[Stored] = field(default_factory=list)  # which read a few elements, such as the logit of each label
    diagonals: dict[Stored, Digits] = field(default_factory=dict)  # sums along those, each in a sweep of its own
    is_open: bool = False  # whether it grows with a product of sizes that no operand does, so that hints do not count
    rows: int = 0
    columns: int = 0

    @property
    def batch(self) -> list[int]:
        return [n for n in self.extents if n not in (self.rows, self.columns)]

    @property
    def depth(self) -> int:
        """The most terms that an element of a large stage takes."""
        return max(x.num_terms for x in self.large)

    @property
    def nbytes(self) -> int:
        return max(bytes_of(x.tensor) for x in self.large)

    @property
    def is_better_stored(self) -> bool:
        """Whether storing an element costs little beside its terms, and all of them take little scratch memory."""
        read = {x.tensor for stage in (*self.large, *self.sinks) for x in stage.accesses}
        ends = (read | {x.tensor for x in self.sinks}) - {x.tensor for x in self.large}
        is_modest = self.nbytes <= min(_MOST_SCRATCH * sum(map(bytes_of, ends)), MODEST_BYTES)
        return self.depth >= _DEEP and is_modest and not self.is_open

    def across(self, side: int) -> int:
        return self.rows if side == self.columns else self.columns

    def reduces(self, sink: Stored, dimension: int) -> bool:
        return any(x.kind is AxisKind.REDUCE for x in self.sinks[sink][dimension])

    def own_axes(self, sink: Stored) -> list[IterVar]:
        """List the axes of a sink's result that the space lacks, such as the features of attention's values."""
        taken = {x for digits in self.sinks[sink].values() for x in digits}
        return [x for x in sink.op.axis if x not in taken and x.dom.extent is not ONE]


def _open_stages(stages: Sequence[Stored]) -> set[Tensor]:
    """Find the stages that grow with a product of sizes as none of their operands does, or follow one that does."""
    found: set[Tensor] = set()
    for stage in stages:
        shape, sources = stage.tensor.shape, [x.tensor for x in stage.accesses]
        sizes = degrees(shape)
        is_new = sizes.total() > 1 and any(map(is_foreseen, sizes)) and all(outgrows(shape, x.shape) for x in sources)
        if is_new or any(x in found and not outgrows(x.shape, shape) for x in sources):
            found.add(stage.tensor)
    return found


def _exceeds(tensor: Tensor, other: Tensor, numbers: int, is_open: bool) -> bool:
    """Whether a tensor is much larger than another of so many `numbers`, or can become so if it is open."""
    return _elements(tensor) > _GROWTH * numbers or (is_open and outgrows(tensor.shape, other.shape))


def _grown_stages(stages: Sequence[Stored], least_bytes: int, opened: Set[Tensor]) -> dict[Tensor, Stored]:
    """Find the stages that are much larger than their operands, or follow one that is."""
    grown: dict[Tensor, Stored] = {}
    for stage in (x for x in stages if not x.is_result):
        own, sources = stage.tensor, [x.tensor for x in stage.accesses]
        size, is_open = _elements(own), own in opened
        if not is_open and (size * stage.bits <= 8 * least_bytes or any(x in opened and x in grown for x in sources)):
            continue
        others = (x for x in sources if x not in grown or size < _elements(x))
        has_grown = all(_exceeds(own, x, _numbers(x), is_open) for x in others)
        if has_grown and _is_plain(stage) and stage.op.num_outputs == 1:
            grown[stage.tensor] = stage
    return grown


def split_merged_axes(plan: Plan, stages: list[Stored], least_bytes: int) -> list[Stored]:
    """Give a sink two axes for one that merges a dimension of a large stage with another, as heads and features."""
    grown, count = _grown_stages(stages, least_bytes, _open_stages(stages)), len(plan.schedule.stages)
    for stage in (x for x in stages if x.op.reduce_axis and _is_plain(x) and x.tensor not in grown):
        indices = {index.only_atom for x in stage.accesses if x.tensor in grown for index in x.indices}
        sizes = {x.a: x.b.value for x in indices if isinstance(x, FloorDiv) and isinstance(x.b, IntImm)}
        merged = [x for x in stage.op.axis if x.var in sizes and length(x.dom.extent) % sizes[x.var] == 0]
        if len(merged) == 1 and isinstance(merged[0].dom.extent, IntImm):
            plan[stage.tensor].split(merged[0], sizes[merged[0].var])
            plan.cache_write(stage.tensor, "global")
    return stages if len(plan.schedule.stages) == count else unplaced_stages(plan)


def find_spaces(stages: Sequence[Stored], least_bytes: int) -> Iterator[Space]:
    """Yield the spaces whose stages take more than `least_bytes`, and need never be stored. No two share a stage."""
    opened = _open_stages(stages)
    grown = _grown_stages(stages, least_bytes, opened).values()
    left = sorted(grown, key=lambda x: (x.tensor in opened, _elements(x.tensor)))
    taken: set[Stored] = set()
    while left:
        found = _linked_to(largest := left[-1], left)
        left = [x for x in left if x not in found]
        space = _space_of(found, stages, largest.tensor in opened)
        full = {x: digits for x, digits in found.items() if len(digits) == len(found[largest])}
        if space is None and len(full) < len(found):  # a mask that other spaces read too is an operand of each
            space = _space_of(full, stages, largest.tensor in opened)
        if space is not None and taken.isdisjoint(
            own := [*space.large, *space.sinks, *space.pickers, *space.diagonals]
        ):
            taken.update(own)
            yield space


def _elements(tensor: Tensor) -> int:
    return guess_size(tensor.shape, LONG)


def _numbers(tensor: Tensor) -> int:
    """Count the numbers that a tensor may hold. Integers may be packed weights, which their product decodes."""
    return _elements(tensor) * (tensor.dtype.bits // 4 if tensor.dtype.is_integer else 1)


def _is_plain(stage: Stored) -> bool:
    is_simple = all(x.dtype.lanes == 1 for x in stage.op.outputs) and not is_fallback(stage.op)
    return is_simple and stage.is_whole and stage.is_regular and not stage.calls_out and not stage.keeps_order


def _linked_to(first: Stored, others: Sequence[Stored]) -> dict[Stored, Digits]:
    """Follow the dimensions of a stage to those others whose elements meet its own one by one, in any stage."""
    found = {first: _own_digits(first)}
    for known in (group := [first]):
        meetings = {known: found[known]} | {x: _digits(x, known, found[known]) for x in known.readers}
        for (place, at), stage in product(meetings.items(), (x for x in others if x not in found)):
            own = _own_digits(stage)
            taken = own if stage is place else _digits(place, stage, own) if place in stage.readers else {}
            digits = {n: own[m] for n in at for m in taken if _are_alike({n: taken[m]}, at)}
            if len(digits) == len(own) and stage not in found:
                found[stage] = digits
                group.append(stage)
    return found


def _own_digits(stage: Stored) -> Digits:
    return {n: [x] for n, x in enumerate(stage.op.axis) if x.dom.extent is not ONE}


def _space_of(found: dict[Stored, Digits], stages: Sequence[Stored], is_open: bool) -> Space | None:
    """Sort the readers of some large stages into sinks and pickers, unless one is neither."""
    group = list(found)
    axes, largest = {n: x for n, (x,) in found[group[0]].items()}, group[0].tensor
    space = Space({n: x.dom.extent for n, x in axes.items()}, {x: found[x] for x in stages if x in found})
    space.is_open = is_open
    for reader in (x for x in stages if any(x in source.readers for source in group)):
        ways = [(source, _digits(reader, source, found[source])) for source in group if reader in source.readers]
        digits = found.get(reader) or max((x for _, x in ways), key=len)
        is_alike = all(_are_alike(x, digits) for _, x in ways)
        is_whole = is_alike and all(x.keys() == found[source].keys() for source, x in ways)
        if reader in found:
            if not is_whole or any(x.kind is AxisKind.REDUCE for (x,) in digits.values()):
                return None
        elif (
            is_whole
            and digits.keys() == axes.keys()
            and _is_plain(reader)
            and (reader.takes_any_order or len(reader.op.reduce_axis) == 1)
        ):
            space.sinks[reader] = digits
        elif is_alike and (skewed := _with_diagonal(reader, [(x, found[x]) for x, _ in ways], digits, axes.keys())):
            space.diagonals[reader] = skewed
        elif reader.is_whole and _reads_few(reader, largest, is_open):
            space.pickers.append(reader)
        else:
            return None
    operands = {x.tensor for stage in space.sinks for x in stage.accesses} - {x.tensor for x in group}
    is_large = all(_exceeds(largest, x, _elements(x), is_open) for x in (*operands, *(x.tensor for x in space.sinks)))
    return space if space.sinks and is_large and _has_one_split(space) and _choose_sides(space) else None


def _reads_few(reader: Stored, large: Tensor, is_open: bool) -> bool:
    steps = [x.dom.extent for x in reader.op.root_axes]
    return guess_size(steps, LONG) * _FEW < _elements(large) or (is_open and outgrows(large.shape, steps))


def _are_alike(part: Digits, whole: Digits) -> bool:
    return all(are_same(own, whole.get(n, ())) for n, own in part.items())


def _digits(reader: Stored, source: Stored, of_source: Digits) -> Digits:
    """Find the axes by which a stage reads all of another, once and in order. A dimension may have none."""
    access, *others = (x for x in reader.accesses if x.tensor is source.tensor)
    found: Digits = {}
    for n, (axis,) in of_source.items() if not others else ():
        index = next(i for i, x in zip(access.indices, source.op.axis, strict=True) if x is axis)
        digits = [x for x in reader.op.root_axes if index.mentions({x.var}) and x.dom.min is ZERO]
        digits.sort(key=lambda x: index.slope(x.var) == 1)
        place, count = Poly.number(0), Poly.number(1)
        for digit in digits:
            place, count = place * Poly.of(digit.dom.extent) + Poly.atom(digit.var), count * Poly.of(digit.dom.extent)
        is_new = not {x for own in found.values() for x in own} & set(digits)
        if is_new and len(digits) <= 2 and (index - place).value == (count - Poly.of(axis.dom.extent)).value == 0:
            found[n] = digits
    return found


def _with_diagonal(
    reader: Stored, sources: Sequence[tuple[Stored, Digits]], digits: Digits, dimensions: Set[int]
) -> Digits | None:
    """Complete the digits of a sum such as that of `S[d + j, j]` over `j`, by giving `d` to the dimension left."""
    missing, taken = dimensions - digits.keys(), [x for own in digits.values() for x in own]
    free = [x for x in reader.op.axis if x not in set(taken) and x.dom.extent is not ONE]
    if len(missing) != 1 or len(free) != 1 or not _is_plain(reader) or not reader.may_reassociate:
        return None
    (n,), terms = missing, [x for x in taken if x.kind is AxisKind.REDUCE]
    for source, own in sources:
        accesses = [x for x in reader.accesses if x.tensor is source.tensor]
        if len(accesses) > 1 or own.keys() != dimensions:
            return None
        index = next(i for i, x in zip(accesses[0].indices, source.op.axis, strict=True) if x is own[n][0])
        moving = [x for x in reader.op.root_axes if index.mentions({x.var})]
        if len(moving) != 2 or moving[0] is not free[0] or moving[1] not in set(terms):
            return None
        if any(index.slope(x.var) not in (1, -1) for x in moving):
            return None
    return digits | {n: free}


def _has_one_split(space: Space) -> bool:
    """Whether the sinks that take a dimension in groups, as of heads that share their keys, agree on the groups."""
    sizes = ({x[n][1].dom.extent for x in space.sinks.values() if len(x[n]) > 1} for n in space.extents)
    return all(len(x) <= 1 for x in sizes)


def _choose_sides(space: Space) -> bool:
    """Take for the rows and the columns the two dimensions whose product makes the space large, if there are such."""

    def is_factor(stage: Stored, access: TensorAccess, sides: tuple[int, int]) -> bool:
        moves = [x for n in sides for x in space.large[stage][n] if access.depends_on(x)]
        is_large = any(access.tensor is x.tensor for x in space.large)
        return (
            is_large
            or not stage.op.reduce_axis
            or (len(moves) < 2 and all(access.dimension_of(x) is not None for x in moves))
        )

    every = [*space.large.values(), *space.sinks.values(), *space.diagonals.values()]

    def fits(sides: tuple[int, int]) -> bool:
        has_both = all(len(x.get(n, ())) == 1 for n in sides for x in every)
        is_reduced = has_both and any(space.reduces(x, n) for x in space.sinks for n in sides)
        is_reduced = is_reduced and all(len({x[n][0].kind for n in sides}) == 2 for x in space.diagonals.values())
        return is_reduced and all(is_factor(x, access, sides) for x in space.large for access in x.accesses)

    def growth(sides: tuple[int, int]) -> tuple[int, int]:
        extents = [space.extents[n] for n in sides]
        return degrees(extents).total() * space.is_open, guess_size(extents, LONG)

    long = [n for n, x in space.extents.items() if length(x) >= _LEAST_SIDE or (space.is_open and x.variables)]
    pairs = sorted(filter(fits, combinations(long, 2)), key=growth)
    if pairs:
        space.rows, space.columns = pairs[-1]
    return bool(pairs)


def find_sweeps(plan: Plan, space: Space, stages: Sequence[Stored]) -> list[Sweep]:
    """Share the sinks out among as few sweeps as their needs allow, one for each side that they reduce."""
    needs: dict[Stored, set[Stored]] = {x: set() for x in stages}  # the sinks that each stage waits for
    for stage in stages:
        for reader in stage.readers:
            needs[reader] |= needs[stage] | ({stage} if stage in space.sinks else set())
    sweeps: list[Sweep] = []
    done: set[Stored] = set()
    while waiting := [x for x in space.sinks if x not in done]:
        level, ready = len({x.level for x in sweeps}), [x for x in waiting if needs[x] <= done]
        for side in (space.columns, space.rows):
            own = [
                x
                for x in ready
                if (space.reduces(x, space.rows) > space.reduces(x, space.columns)) == (side == space.rows)
            ]
            for first in own:
                later = [x for x in waiting if x is not first and space.reduces(x, side)]
                if chain := _chain_from(plan, space, first, later, needs, done):
                    sweeps.append(Sweep(chain, side, level, is_chain=True))
                    own, waiting = [x for x in own if x not in chain], [x for x in waiting if x not in chain]
                    break
            sweeps += [Sweep(own, side, level)] if own else []
        done.update(x for sweep in sweeps for x in sweep.sinks)
    return sweeps


def _chain_from(
    plan: Plan,
    space: Space,
    first: Stored,
    later: Sequence[Stored],
    needs: dict[Stored, set[Stored]],
    done: set[Stored],
) -> list[Stored]:
    """Find the longest chain that starts at a sink, if any other sink needs that one."""
    s, chain, order = plan.schedule, [first], list(space.sinks)
    for sink in later if any(first in needs[x] for x in later) else ():
        reduce_alike = all(space.reduces(sink, n) == space.reduces(first, n) for n in space.extents)
        if reduce_alike and order.index(sink) > order.index(first) and needs[sink] <= {*done, *chain}:
            with suppress(ScheduleError):
                Links([s[x.tensor] for x in (*chain, sink)], s.stages)
                chain.append(sink)
    return chain if any(first in needs[x] for x in chain) else []


def skip_masked_tiles(plan: Plan, space: Space, sinks: Sequence[Stored], leader: Tensor, tiles: IterVar) -> None:
    """Skip what a mask empties, unless an infinity or a NaN would have spread from there, as it does times 0."""
    stages, large = list(sinks), {x.tensor: x for x in space.large}
    for stage in stages:
        stages += (
            large[x] for x in dict.fromkeys(y.tensor for y in stage.accesses) if x in large and large[x] not in stages
        )
    masks = [x for stage in stages for x in _masks(stage, space)]
    if masks:
        # A choice shields all that comes before it. A mask that is added or multiplied does not.
        is_shielding = all(x.reads for x in masks)
        of_sinks = [x.tensor for stage in sinks for x in stage.accesses]
        earlier = [x.tensor for stage in stages for x in stage.accesses]
        statistics = [x.tensor for stage in stages for x in stage.accesses if _is_statistic(x, stage, space)]
        tested = dict.fromkeys([*of_sinks, *(statistics if is_shielding else earlier)])
        # What waits for a chain's own results is a factor of its totals, and no longer of its terms.
        own = {x.tensor for x in (*stages, *_after(sinks))}
        plan[leader].skip_masked(tiles, if_finite=[x for x in tested if x not in own and x.dtype.is_float])


def _after(stages: Sequence[Stored]) -> list[Stored]:
    """List all that need one of these stages."""
    found = list(stages)
    for stage in found:
        found += (x for x in stage.readers if x not in found)
    return found[len(stages) :]


def _sides_of(stage: Stored, space: Space) -> list[IterVar]:
    digits = space.large.get(stage) or space.sinks[stage]
    return [digits[n][0] for n in (space.rows, space.columns)]


def _masks(stage: Stored, space: Space) -> Iterator[Expr]:
    """Yield each choice, reduction or conversion whose condition compares a row with a column."""
    sides = {x.var for x in _sides_of(stage, space)}
    for node in (x for part in stage.expressions for x in find(part, Expr) if x.dtype is not BOOL):
        conditions = (x for child in node.children if getattr(child, "dtype", None) is BOOL for x in walk(child))
        if any(is_index_comparison(x) and sides <= x.variables for x in conditions):
            yield node


def _is_statistic(access: TensorAccess, stage: Stored, space: Space) -> bool:
    """Whether an elementwise stage reads a value for each row or column there, such as the row's maximum."""
    return not stage.op.reduce_axis and not all(map(access.depends_on, _sides_of(stage, space)))


def take_large_stages(plan: Plan, space: Space, readers: Collection[Tensor]) -> dict[Tensor, Stored]:
    """Give some stages the large ones that they need to themselves, by computing those again that others need too.

    The result maps each, producers first, to the large stage that it is, or that it repeats.
    """
    s, taken = plan.schedule, dict[Tensor, Stored]()
    for stage in reversed(space.large):
        every = [x.origin_op.output(0) for x in readers_of(plan, stage.origin.outputs)]
        if own := [x for x in every if x in taken or x in readers]:
            taken[stage.tensor if len(own) == len(every) else plan.recompute(stage.tensor, own)] = stage
    return {x: taken[x] for x in sorted(taken, key=lambda x: s.stages.index(s[x]))}

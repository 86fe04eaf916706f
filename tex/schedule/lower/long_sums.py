"""A long float32 sum runs in blocks, after each of which its value moves on to a second number, with nothing lost.

for k in range(1 << 20):          for k.block in range(1024):
    B[i] += A[i, k]         =>        for k in range(1024):
                                          B[i] += A[i, k.block * 1024 + k]
                                      carried[()], B[i] = carried[()] + B[i], what that addition rounded away
                                  B[i] += carried[()]

Each addition errs by at most 2⁻²⁴ of the magnitudes so far, so a chain of 1,536 stays within 0.92e-4 of them. That
leaves room for adding up lanes and threads. Between the blocks it is Kahan's sum, whose error does not grow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tex.arith.poly import Poly, integer
from tex.dtype import FLOAT32, INT32
from tex.schedule.loops import Loops
from tex.tir import expr as e
from tex.tir.api.reduction import adding_parts
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import BufferLoad, Expr, Reduce, Var
from tex.tir.faults import unlikely
from tex.tir.indices import with_values
from tex.tir.stmt import For, Stmt, guard, loop, seq, store_all

LONGEST_BLOCK = 1536  # terms
LONGEST_CHAIN = 1 << 16  # that a user's own schedule keeps as it is


class Blocks(NamedTuple):
    """The blocks of a sum: `size` iterations of `leaf` each, or with no leaf a single term."""

    leaf: IterVar | None
    size: int


def float32_sums(whole: Reduce) -> list[int]:
    """List the parts of a reduction that are sums of float32, by their numbers."""
    return [n for n in adding_parts(whole.combiner) if whole.source[n].dtype.element is FLOAT32]


def choose_blocks(loops: Loops, end: int, is_wanted: bool) -> Blocks | None:
    """Choose blocks where they are wanted, or for a sum that is known to be very long.

    Loops from `end` on stay whole.
    """
    serial = [x for x in loops.leaves if x.kind is AxisKind.REDUCE and x not in loops.threads]
    mixed = loops.mixed_axes(AxisKind.REDUCE)
    chain = [loops.extents[x] for x in (*serial, *mixed)]
    length = min(_known_product(chain), _known_product(loops.extents[x] for x in loops.reductions))
    if length <= LONGEST_CHAIN and not (is_wanted and may_be_long(chain)):
        return None
    if mixed:  # one loop passes over several elements, each at another place in its sum
        return Blocks(None, 1)
    for place in reversed(range(len(serial))):
        leaf, inside = serial[place], chain[place + 1 :]
        if may_be_long(chain[place:]) and loops.leaves.index(leaf) < end:
            most = 1 if may_be_long(inside) else LONGEST_BLOCK // _known_product(inside)
            return Blocks(leaf, _even_size(Poly.of(chain[place]).value, most))
    return None


def may_be_long(extents: Sequence[Expr]) -> bool:
    return any(Poly.of(x).value is None for x in extents) or _known_product(extents) > LONGEST_BLOCK


def _known_product(extents: Iterable[Expr]) -> int:
    return math.prod(1 if (value := Poly.of(x).value) is None else value for x in extents)


def _even_size(extent: int | None, most: int) -> int:
    """Choose a block's size, if possible one that divides the loop and so needs no test of its end."""
    if extent is None:
        return 1 << most.bit_length() - 1
    return next((size for size in range(most, most // 4, -1) if extent % size == 0), most)


def in_blocks(whole: For, size: int, after_each: Stmt) -> Stmt:
    if size == 1:
        return whole.replace(body=seq([whole.body, after_each]))
    var, block = whole.loop_var, Var(f"{whole.loop_var.name}.block", INT32)
    start: Expr = e.Mul(block, integer(size))
    extent = e.Min(integer(size), e.Sub(whole.extent, start))
    if not isinstance(whole.extent, e.IntImm):  # there is often just one block
        after_each = guard(unlikely(e.LT(e.Add(start, integer(size)), whole.extent)), after_each)
    start = start if whole.min is e.ZERO else e.Add(whole.min, start)
    inner = whole.replace(min=e.ZERO, extent=extent, body=with_values(whole.body, {var: e.Add(start, var)}))
    return loop(block, e.FloorDiv(e.Add(whole.extent, integer(size - 1)), integer(size)), seq([inner, after_each]))


def carry_nothing(own: BufferLoad, carried: BufferLoad) -> Stmt:
    return store_all([carried], [e.const(0, own.dtype)])


def carry(own: BufferLoad, carried: BufferLoad) -> Stmt:
    """Add a block's sum to what is carried, and leave it what does not fit. An infinite total leaves nothing."""
    total = carried + own
    lost = own - (total - carried)
    return store_all([carried, own], [total, e.Select(abs(lost) < math.inf, lost, e.const(0, own.dtype))])


def take_back(own: BufferLoad, carried: BufferLoad) -> Stmt:
    return store_all([own], [own + carried])

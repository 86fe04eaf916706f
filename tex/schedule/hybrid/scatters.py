"""Iterations that run at once may write where data says, if all of them accumulate there, or all just store.

for i in parallel(n):                for i in parallel(n):
    c[key[i]] += a[i]        =>          atomic_add(&c[key[i]], a[i])

A loop that keeps adding to one element does so in a register, and makes one atomic update at its end.
Of several plain stores to one element, any one wins.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import dropwhile

from tex.arith.poly import Poly
from tex.dtype import INT32
from tex.schedule.analysis.accesses import Access
from tex.schedule.analysis.races import is_concurrent
from tex.schedule.hybrid.totals import Accumulation, as_accumulation
from tex.tir.atomics import atomic
from tex.tir.buffer import Buffer
from tex.tir.expr import NE, ONE, ZERO, Add, BufferLoad, cast, const
from tex.tir.queries.memory import buffers_allocated, buffers_read, buffers_written
from tex.tir.stmt import (
    BufferStore,
    For,
    LetStmt,
    Stmt,
    allocate,
    guard,
    map_bodies,
    rewrite_statements,
    seq,
    statements,
)


class AtomicStore(BufferStore):
    """An accumulation that is to become atomic, once the analyses are done with it."""


def accumulates(accesses: Sequence[Access]) -> bool:
    """Tell whether all accesses of one buffer just accumulate in one way, at places that data or a clamp picks."""
    stores = {x.statement: as_accumulation(x.statement) for x in accesses if x.value is not None}
    kinds = {update and update.kind for update in stores.values()}
    is_pure = len(accesses) == 2 * len(stores) and len(kinds) == 1 and None not in kinds  # each has just its own read
    return is_pure and any(x.is_scattered for x in accesses)


def only_stores(accesses: Sequence[Access]) -> bool:
    return all(x.value is not None and x.is_placed_by_data for x in accesses)


def stores_rows(loop: For, accesses: Sequence[Access]) -> bool:
    """Tell whether several elements may be stored under one index from data. This errs towards yes."""
    store = accesses[0]
    own = [*dropwhile(lambda x: x is not loop.loop_var, store.variables)]
    plain = (atom for index in store.indices for atom in Poly.of(index).atoms if not atom.reads)
    has_keys = any(index.reads for index in store.indices)
    return has_keys and (len(accesses) > 1 or any(not atom.variables.isdisjoint(own) for atom in plain))


def with_atomics(body: Stmt) -> Stmt:
    def rule(store: Stmt) -> Stmt:
        if not isinstance(store, AtomicStore):
            return store
        update = _update_of(store)
        return atomic(update.kind, BufferLoad(store.buffer, store.indices), cast(update.term, store.buffer.dtype))

    return rewrite_statements(_summed_first(body), rule)


def _update_of(store: AtomicStore) -> Accumulation:
    update = as_accumulation(store)
    assert update is not None
    return update


def _summed_first(stmt: Stmt) -> Stmt:
    """Take the atomic sums out of the plain loops in which they keep their element."""
    if not (stores := [x for x in statements(stmt) if isinstance(x, AtomicStore)]):
        return stmt
    if not isinstance(stmt, For) or not all(_stays_in_place(x, stmt) for x in stores):
        return map_bodies(stmt, _summed_first)
    totals = {x: BufferLoad(Buffer("total", x.buffer.dtype, (), "local"), ()) for x in stores}
    # An element to which nothing is added may lie outside its tensor.
    flags = {x: BufferLoad(Buffer("has_terms", INT32, (), "local"), ()) for x in stores}

    def in_a_register(x: Stmt) -> Stmt:
        if not isinstance(x, AtomicStore):
            return x
        added = BufferStore(totals[x].buffer, _update_of(x).applied_to(totals[x]), ())
        return seq([added, BufferStore(flags[x].buffer, ONE, ())])

    own = [*totals.values(), *flags.values()]
    before = (BufferStore(x.buffer, const(0, x.dtype), ()) for x in own)
    after = (guard(NE(flags[x], ZERO), x.replace(value=BufferLoad(x.buffer, x.indices) + totals[x])) for x in totals)
    return allocate([x.buffer for x in own], seq([*before, rewrite_statements(stmt, in_a_register), *after]))


def _stays_in_place(store: AtomicStore, loop: For) -> bool:
    """Tell whether a loop runs in order, and only ever adds to one element with this store."""
    inside = statements(loop)
    if _update_of(store).kind is not Add or any(isinstance(x, For) and is_concurrent(x) for x in inside):
        return False
    named = {x.loop_var if isinstance(x, For) else x.var for x in inside if isinstance(x, For | LetStmt)}
    changed = buffers_written(loop).keys()
    is_fixed = all(named.isdisjoint(x.variables) and changed.isdisjoint(buffers_read(x)) for x in store.indices)
    return is_fixed and store.buffer not in buffers_allocated(loop)

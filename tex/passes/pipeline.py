"""The passes in order. `facts` is what the call guarantees about the sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.passes.common.flatten import flatten_buffers
from tex.passes.common.half_precision import convert_small_integers, widen_half_arithmetic
from tex.passes.common.hoist_guards import hoist_guards
from tex.passes.common.hoist_tests import hoist_tests
from tex.passes.common.intrinsics import lower_intrinsics
from tex.passes.common.lower_indices import lower_indices
from tex.passes.common.multiply_adds import fuse_multiply_adds, round_products
from tex.passes.common.pragmas import apply_pragmas
from tex.passes.common.record_faults import record_faults
from tex.passes.common.saturate_sizes import saturate_sizes
from tex.passes.common.simplify import simplify_statements
from tex.passes.common.speculate import speculate_shared_values
from tex.passes.common.unroll import unroll_loops, unroll_steps
from tex.passes.common.virtual_threads import interleave_virtual_threads
from tex.passes.cpu.accumulators import cache_accumulators
from tex.passes.cpu.bit_fields import look_up_nibbles
from tex.passes.cpu.byte_signs import mix_byte_signs
from tex.passes.cpu.cut_vectors import cut_vectors
from tex.passes.cpu.dot_products import form_dot_products, unroll_byte_sums
from tex.passes.cpu.eager_conditions import evaluate_conditions_eagerly
from tex.passes.cpu.flushing import flush_where_harmless
from tex.passes.cpu.partition import partition_loops
from tex.passes.cpu.private_totals import privatize_totals
from tex.passes.cpu.registers import promote_to_registers, unroll_small_tiles
from tex.passes.cpu.same_functions import use_vector_functions
from tex.passes.cpu.shared_calls import share_calls
from tex.passes.cpu.storage import place_cpu_buffers
from tex.passes.cpu.transposes import transpose_tiles
from tex.passes.cpu.unfuse_lanes import unfuse_lanes
from tex.passes.cpu.vectorize import vectorize_loops
from tex.passes.cpu.whole_tiles import compute_whole_tiles
from tex.passes.cpu.words import store_words
from tex.passes.gpu.barriers import drop_lone_barriers, insert_barriers
from tex.passes.gpu.hoist_indices import hoist_indices
from tex.passes.gpu.idle_guards import drop_idle_guards
from tex.passes.gpu.loops import serialize_thread_loops, unroll_vectors
from tex.passes.gpu.pipelines import pipeline_fetches
from tex.passes.gpu.products import lower_products
from tex.passes.gpu.shared_layout import lay_out_shared_memory
from tex.passes.gpu.storage import place_gpu_buffers
from tex.passes.gpu.swizzles import apply_swizzles
from tex.passes.gpu.tails import separate_whole_steps
from tex.passes.gpu.thread_reductions import lower_thread_reductions
from tex.passes.gpu.wide_accesses import widen_accesses
from tex.passes.gpu.wmma import declare_fragments
from tex.passes.gpu.wrap_integers import wrap_integers
from tex.target.c.dialects import OPENCL, Dialect
from tex.target.instruction_sets import InstructionSet
from tex.target.target import Target
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr
from tex.tir.stmt import Stmt
from tex.tir.transform import PassContext

Pass = Callable[[Stmt], Stmt]


class PassRecord(NamedTuple):
    """What one pass did."""

    name: str
    before: Stmt
    after: Stmt


_record: ContextVar[list[PassRecord] | None] = ContextVar("record", default=None)


def run(passes: Iterable[Pass], stmt: Stmt) -> Stmt:
    for apply in passes:
        before, stmt = stmt, apply(stmt)
        if (record := _record.get()) is not None:
            record.append(PassRecord(getattr(getattr(apply, "func", apply), "__name__", "pass"), before, stmt))
    return stmt


@contextmanager
def recording() -> Iterator[list[PassRecord]]:
    """Collect a record of each pass that runs in a `with` block."""
    token = _record.set(record := list[PassRecord]())
    try:
        yield record
    finally:
        _record.reset(token)


def for_reading(facts: Facts, unwatched: Collection[Buffer], unprotected: dict[Buffer, Expr]) -> list[Pass]:
    """List the passes from the loop nest to what `tex.lower` shows, which is the same for every target."""
    return [
        partial(insert_barriers, unwatched=unwatched, unprotected=unprotected),  # while each guard covers one store
        speculate_shared_values,  # before the simplifier visits each branch by itself
        partial(simplify_statements, facts=facts),
        hoist_guards,
    ]


def after_user_passes(facts: Facts, context: PassContext) -> list[Pass]:
    tidying = [partial(simplify_statements, facts=facts)] if context.lower_passes.passes else []
    return [*tidying, partial(apply_pragmas, config=context.config), hoist_guards]


def for_target(target: Target) -> list[Pass]:
    """List the passes that come before those of a CPU or a GPU."""
    return [
        partial(apply_pragmas, config={}),  # a pass that the user ran by hand may have added some
        *target.kind.passes,
        partial(lower_intrinsics, kind=target.kind),
        convert_small_integers,  # while their arithmetic still shows how small they are
    ]


def for_cpu(facts: Facts, instructions: InstructionSet) -> list[Pass]:
    simplify, vector_bits = partial(simplify_statements, facts=facts), instructions.vector_bits
    return [
        privatize_totals,
        share_calls,  # while the nests are as they were scheduled
        fuse_multiply_adds,
        interleave_virtual_threads,
        partial(compute_whole_tiles, facts=facts),  # while a guard can be told to be a test of the element
        partial(cache_accumulators, facts=facts, vector_bits=vector_bits),  # while subscripts tell elements apart
        partial(cut_vectors, vector_bits=vector_bits),  # while buffers have dimensions to pad
        flatten_buffers,
        simplify,
        unroll_byte_sums,
        unroll_small_tiles,
        hoist_guards,
        partial(partition_loops, facts=facts),  # before unrolling multiplies the guards
        unroll_loops,
        place_cpu_buffers,  # after the passes that copy allocations
        simplify,  # folds what partitioning and unrolling decided
        partial(unfuse_lanes, facts=facts),  # for the divisions that the simplifier could not remove
        hoist_guards,
        partial(hoist_tests, facts=facts),  # once each row of an unrolled tile has a test of its own
        record_faults,  # until here, a test is a part of its read, and stands in no pass's way
        partial(evaluate_conditions_eagerly, facts=facts),  # once no pass looks for the parts of an `and`
        partial(saturate_sizes, facts=facts),  # after the passes that move allocations
        partial(lower_indices, facts=facts, prefer_narrow=False),  # nothing is simplified after this
        widen_half_arithmetic,
        partial(vectorize_loops, facts=facts),
        partial(look_up_nibbles, vector_bits=vector_bits),
        use_vector_functions,
        unroll_steps,  # as late as can be: the passes below look at neighbouring copies
        form_dot_products,
        *([mix_byte_signs] if instructions.multiplies_bytes else []),
        *([flush_where_harmless] if instructions.multiplies_bfloat16 else []),
        partial(store_words, vector_bits=vector_bits),  # whose loads may then be transposed
        partial(transpose_tiles, facts=facts),
        promote_to_registers,
    ]


def for_strided_arguments(facts: Facts) -> list[Pass]:
    """List the passes of the CPU's version for strided arrays: small and scalar, so that it compiles quickly."""
    return [
        fuse_multiply_adds,
        interleave_virtual_threads,
        flatten_buffers,
        place_cpu_buffers,
        partial(simplify_statements, facts=facts),
        record_faults,
        partial(saturate_sizes, facts=facts),
        partial(lower_indices, facts=facts, prefer_narrow=False),
        widen_half_arithmetic,
    ]


def for_gpu(
    facts: Facts, dialect: Dialect, most_threads: int, warp_size: int, shared_bytes: int, has_background_copies: bool
) -> list[Pass]:
    return [
        partial(lower_products, facts=facts),  # so that the others know only arrays that each thread has
        fuse_multiply_adds,
        partial(drop_idle_guards, facts=facts),  # while an array's indices are bare loop variables
        interleave_virtual_threads,
        serialize_thread_loops,
        partial(lower_thread_reductions, most_threads=most_threads, warp_size=warp_size if dialect.shuffle else 1),
        drop_lone_barriers,
        place_gpu_buffers,  # after the passes that enlarge or add buffers
        flatten_buffers,
        partial(simplify_statements, facts=facts),
        hoist_guards,
        # Once no allocation stands between a loop and its fetches, and their alignment can be seen.
        partial(pipeline_fetches, facts=facts, most_bytes=shared_bytes, has_background_copies=has_background_copies),
        partial(saturate_sizes, facts=facts),
        partial(declare_fragments, facts=facts),
        partial(hoist_tests, facts=facts),
        partial(widen_accesses, facts=facts) if dialect.has_wide_copies else unroll_vectors,
        separate_whole_steps,  # once each guard stands just inside the loop that it depends on
        record_faults,
        wrap_integers,  # while indices can still be told from values
        partial(apply_swizzles, facts=facts),  # after all that needs to know which elements are neighbours
        partial(lower_indices, facts=facts, prefer_narrow=True),
        partial(hoist_indices, crosses_barriers=dialect is not OPENCL),  # PoCL's fault, which `opencl.py` explains
        widen_half_arithmetic,
        round_products,
        partial(lay_out_shared_memory, has_pointers=dialect.has_pointers),  # once the sizes are machine arithmetic
    ]

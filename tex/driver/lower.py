"""From a schedule to loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tex.arith.facts import Facts
from tex.base.gc_pause import gc_paused
from tex.driver.in_place import find_in_place_pairs
from tex.driver.missing_arguments import find_missing_arguments
from tex.driver.parameters import as_buffer, find_parameters, free_inputs, natural_arguments
from tex.driver.signature import Signature
from tex.errors import ArgumentError, TexError, limited_depth, warn
from tex.passes import pipeline
from tex.passes.common.pragmas import find_imports, warn_of_unknown_pragmas
from tex.passes.gpu.divergent_barriers import find_divergent_barriers, find_exchanges
from tex.schedule.analysis.reads import Reads
from tex.schedule.analysis.verdicts import Verdict
from tex.schedule.lower.bounds import infer_bounds
from tex.schedule.lower.checked_accesses import Checks
from tex.schedule.lower.checks import find_problems, lines_of_bindings
from tex.schedule.lower.coverage import check_arguments_are_written
from tex.schedule.lower.nest import Nest
from tex.schedule.lower.placement import place_stages
from tex.schedule.lower.predicates import check_store_predicates
from tex.schedule.lower.storage import Storage
from tex.schedule.schedule import Schedule
from tex.te.recurrence import ScanOp
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar, Range
from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, Expr, Var
from tex.tir.function import IRModule, PrimFunc, Requirement
from tex.tir.stmt import NOTHING, Stmt
from tex.tir.transform import PassContext


def lower(
    inp: Schedule | IRModule | PrimFunc,
    args: Sequence[Tensor | Var | Buffer] | None = None,
    name: str = "main",
    binds: Mapping[Tensor, Buffer] | None = None,
    simple_mode: bool = False,
) -> IRModule:
    """Write out the loops that a schedule means, for reading.

    `tex.build` takes the result too. What it would refuse is only a warning here, if the loops can be drawn at all.

    Args:
        inp: the schedule, or a function or a module that is already lowered.
        args: the function's inputs, scalars and outputs. By default they are the schedule's inputs, the variables that
            those leave open, and its outputs.
        name: the function's name.
        binds: a buffer from `tir.decl_buffer` for each tensor that needs one.
        simple_mode: accepted as in TVM, with no effect.
    """
    if isinstance(inp, IRModule):
        return inp
    if isinstance(inp, PrimFunc):
        return IRModule({str(name): inp})
    if args is None and isinstance(inp, Schedule):
        args = natural_arguments(inp)
    function = lower_schedule(inp, args, name, binds)
    if function.problems:
        warn(str(function.problems[0]))
    return IRModule({function.name: function})


def InferBound(sch: Schedule) -> dict[IterVar, Range]:
    """Find the range of every axis of every stage that has loops.

    Args:
        sch: the schedule.
    """
    ranges: dict[IterVar, Range] = {}
    for known in infer_bounds(place_stages(as_schedule(sch), ()).stages, Facts()).values():
        ranges |= {axis: Range(ZERO, extent) for axis, extent in known.loops.extents.items()}
        ranges |= {**known.loops.region, **known.loops.reductions}
    return ranges | {x.op.scan_axis: x.op.scan_axis.dom for x in sch.stages if isinstance(x.op, ScanOp)}


def ScheduleOps(sch: Schedule, bounds: object = None) -> Stmt:
    """Make the statement that `lower` would show.

    Args:
        sch: the schedule.
        bounds: accepted as in TVM, with no effect, as they are inferred anew.
    """
    return lower(as_schedule(sch))["main"].body


def as_schedule(schedule: object) -> Schedule:
    if not isinstance(schedule, Schedule):
        raise ArgumentError(f"expected a schedule, not {schedule!r}", fix="use te.create_schedule(C.op)")
    return schedule


@limited_depth()
@gc_paused()
def lower_schedule(
    schedule: object, args: object, name: object, binds: object, checked: bool | None = None
) -> PrimFunc:
    schedule = as_schedule(schedule)
    parameters = find_parameters(schedule, args, binds)
    buffers = {x: buffer for x, buffer in parameters.items() if isinstance(x, Tensor) and isinstance(buffer, Buffer)}
    missing = {x: as_buffer(x, schedule) for x in free_inputs(schedule) if x not in buffers}  # a problem, but drawable
    given, signature = {tensor.op for tensor in buffers}, Signature(parameters, schedule)
    declared = PrimFunc(str(name), (*parameters.values(),), NOTHING, signature.sizes, signature.requirements)
    facts = Facts(declared.assumptions)

    reads = Reads(schedule, buffers, facts, trusts_data=checked is False)  # before inlining erases their shapes
    checks = Checks(checked, schedule, reads)
    program = place_stages(schedule, given, checks.guard)
    bounds = infer_bounds(program.stages, facts)
    storage = Storage(schedule, program, bounds, buffers | missing)
    nest = Nest(program, bounds, storage, facts, checks)
    unprotected: dict[Buffer, Expr] = {}
    body = pipeline.run(pipeline.for_reading(facts, nest.unwatched, unprotected), nest.body)

    verdicts: list[Verdict] = [
        *find_missing_arguments(program, buffers, missing, signature.known),
        *find_problems(bounds),
        *check_store_predicates(bounds, facts),
        *reads.verdicts,
        *check_arguments_are_written(bounds, given, facts),
        *find_divergent_barriers(body),  # after that, since no scope would mend an argument
        *find_exchanges(body, unprotected, facts, checks.trusts_data),
        *nest.verdicts,
    ]
    at_call = {x.condition: x for x in verdicts if isinstance(x, Requirement) and signature.can_check(x)}
    function = replace(
        declared,
        body=body,
        requirements=(*declared.requirements, *at_call.values()),
        in_place=find_in_place_pairs(schedule, program, buffers),
        problems=tuple(x for x in verdicts if isinstance(x, TexError)),
        fault_sites=tuple(checks.sites),
        bound_at=lines_of_bindings(bounds),
        declared=(*parameters,),
    )
    return _customized(function, facts)


def _customized(function: PrimFunc, facts: Facts) -> PrimFunc:
    """Run the user's own passes, and then carry out the pragmas that those may have read."""
    context = PassContext.current()
    if context.lower_passes.passes:
        (function,) = context.lower_passes(IRModule({function.name: function})).values()
    else:
        warn_of_unknown_pragmas(function.body)
    body = pipeline.run(pipeline.after_user_passes(facts, context), function.body)
    imports, included = find_imports(function.body)
    return replace(function, body=body, imports=imports, included=included)

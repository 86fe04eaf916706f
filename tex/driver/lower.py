"""From a schedule to loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tex.arith.facts import Facts
from tex.driver.signature import Signature, as_buffer, checked_arguments, find_in_place_pairs, natural_arguments
from tex.errors import ArgumentError, TexError, limited_depth, user_line, warn
from tex.passes import pipeline
from tex.passes.barriers import find_divergent_barriers
from tex.schedule.bounds import infer_bounds
from tex.schedule.checks import find_problems
from tex.schedule.coverage import check_arguments_are_written, check_reads
from tex.schedule.inline import Prepare
from tex.schedule.nest import build_nest
from tex.schedule.placement import place_stages
from tex.schedule.predicates import check_store_predicates
from tex.schedule.schedule import Schedule
from tex.te.tensor import PlaceholderOp, Tensor
from tex.tir.expr import Var
from tex.tir.function import IRModule, PrimFunc, Requirement
from tex.tir.stmt import NOTHING


def lower(
    inp: Schedule | IRModule,
    args: Sequence[Tensor | Var] | None = None,
    name: str = "main",
    binds: None = None,
    simple_mode: bool = False,
) -> IRModule:
    """The loops that a schedule means, for reading. `tex.build` takes the result too.

    What `build` would refuse is only a warning here, if the loops can be drawn at all. `simple_mode` has no effect.
    Without `args`, the function takes the schedule's inputs, the variables that those leave open, and its outputs.
    """
    if isinstance(inp, IRModule):
        return inp
    if args is None and isinstance(inp, Schedule):
        args = natural_arguments(inp)
    function = lower_schedule(inp, args, name, binds)
    for problem in function.problems[:1]:
        warn(str(problem))
    return IRModule({function.name: function})


@limited_depth()
def lower_schedule(
    schedule: object, args: object, name: object, binds: object, prepare: Prepare = lambda _, x: x
) -> PrimFunc:
    if not isinstance(schedule, Schedule):
        raise ArgumentError(
            f"expected a schedule, not {schedule!r}", at=user_line(), fix="use te.create_schedule(C.op)"
        )
    if binds:
        raise ArgumentError("binds is not supported: every tensor has a row-major buffer", at=user_line())
    arguments = checked_arguments(schedule, args)
    buffers = {arg: as_buffer(arg) for arg in arguments if isinstance(arg, Tensor)}
    given = {tensor.op for tensor in buffers}
    stages = place_stages(schedule, given, prepare)
    signature = Signature(arguments, schedule, stages)
    params = tuple(buffers[arg] if isinstance(arg, Tensor) else arg for arg in arguments)
    in_place = find_in_place_pairs(stages, buffers)
    function = PrimFunc(str(name), params, NOTHING, signature.sizes, signature.requirements, in_place)

    facts = Facts(function.assumptions)
    bounds = infer_bounds(stages, facts)
    inputs = (stage.op.output(0) for stage in schedule.stages if isinstance(stage.op, PlaceholderOp))
    missing = {tensor: as_buffer(tensor) for tensor in inputs if tensor not in buffers}  # a problem, but drawable
    body = pipeline.run(pipeline.for_reading(facts), build_nest(bounds, buffers | missing, facts))
    problems = [*signature.find_problems(), *find_problems(bounds), *find_divergent_barriers(body)]
    problems += check_store_predicates(bounds, facts)
    verdicts = [*check_reads(schedule.outputs, facts), *check_arguments_are_written(bounds, given, facts)]
    problems += (x for x in verdicts if isinstance(x, TexError))
    at_call = {x.condition: x for x in verdicts if isinstance(x, Requirement) and signature.can_check(x)}
    requirements = (*function.requirements, *at_call.values())
    return replace(function, body=body, requirements=requirements, problems=tuple(problems))

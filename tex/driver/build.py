"""From a schedule to a module that can be called."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextvars import Context
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from tex.driver.generate import entry_symbol, generate, processor_of
from tex.driver.lower import as_schedule, lower_schedule
from tex.driver.missing_arguments import check_gives_back_a_result
from tex.driver.parameters import find_parameters
from tex.driver.prototype import prototype
from tex.driver.source_cache import SourceCache
from tex.driver.target_checks import check_fits_target
from tex.dtype import as_dtype
from tex.errors import ArgumentError, user_line, warn
from tex.passes import pipeline
from tex.passes.common.record_faults import with_log
from tex.runtime.call.checked import FunctionCode
from tex.runtime.call.function import CompiledFunction, EntryPoint
from tex.runtime.call.host_code import HostCode, Variant
from tex.runtime.devices.faults import log_dtype
from tex.runtime.module import Module
from tex.schedule.groups import StageGroup
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.target.instruction_sets import portable_instruction_set
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tir.api.rules import settings_now
from tex.tir.buffer import Buffer
from tex.tir.expr import Var, const
from tex.tir.external import PackedCall
from tex.tir.faults import has_faults
from tex.tir.function import IRModule, PrimFunc
from tex.tir.node import find
from tex.tir.queries.kernels import root_stages
from tex.tir.text import distinct_names, signature

Lowered = IRModule | PrimFunc


def build(
    inputs: Schedule | Lowered | Sequence[Lowered] | Mapping[Any, Lowered | Sequence[Lowered]],
    args: Sequence[Tensor | Var | Buffer] | None = None,
    target: Target | str | None = None,
    target_host: Target | str | None = None,
    runtime: str | None = None,
    name: str = "default_function",
    binds: Mapping[Tensor, Buffer] | None = None,
    *,
    checked: bool | None = None,
) -> Module:
    """Compile a schedule, or what `tex.lower` made of one, into a module that can be called.

    Args:
        inputs: the schedule; or lowered modules, in a list or in a dict by target, whose functions share one module.
        args: the function's inputs, scalars and outputs, in the order in which a call gives them.
        target: "c" (also called "llvm"), "cuda", "opencl", "hip" or "hlsl"; by default the current target, or "c".
        target_host: the CPU that launches a GPU's kernels.
        runtime: TVM's place for the name before 0.9. Anything but a string has no effect.
        name: the function's name.
        binds: a buffer from `tir.decl_buffer` for each tensor that needs one.
        checked: how indices that cannot be proved inside their tensors are treated. By default they are tested as the
            code runs, and a GPU reports a bad one later. With True the call waits for that, and with False indices
            from data are not tested.
    """

    def chosen(own: Target | str | None) -> Target:
        return Target((Target.current() or "llvm") if own is None else own, target_host)

    if not isinstance(inputs, PrimFunc | Mapping | list | tuple):
        name, target = runtime if isinstance(runtime, str) else name, chosen(target)
        if not target.kind.build:
            return Module([build_function(as_schedule(inputs), args, target, str(name), binds, checked)])
        jobs = [(lower_schedule(inputs, args, name, binds, checked), target)]
    elif checked:
        raise ArgumentError(
            "checked=True needs the schedule itself, not what lower made of it",
            at=user_line(),
            fix="call tex.build(s, args, checked=True)",
        )
    else:
        given = _lowered_functions(inputs, args if target is None and isinstance(args, str | Target) else target)
        if not (jobs := [(function, chosen(own)) for function, own in given]):
            raise ArgumentError("there is no function to build", fix="give build what tex.lower returns")
        if len(jobs) == 1 and name != "default_function":
            jobs = [(replace(function, name=str(name)), own) for function, own in jobs]
    for job in jobs:
        check_can_build(*job)
    if any(own.kind.build for _, own in jobs):
        return _build_elsewhere(jobs, bool(checked))  # type: ignore[no-any-return]
    return Module(_compile_or_find(*job) for job in jobs)


def build_function(
    schedule: Schedule,
    args: object,
    target: Target,
    name: str,
    binds: object,
    checked: bool | None,
    marks: bool = False,
) -> CompiledFunction:
    """Build a schedule, or find it in the source cache. With `marks`, a profiler can tell its stages apart."""
    declared = tuple(find_parameters(schedule, args, binds))
    cache = SourceCache(target, schedule, args, name, binds, checked, marks)
    if cache.fingerprint is not None:  # a function from the cache is built when the schedule may have changed
        stages = Schedule | Stage | StageGroup
        shared = {id(x): x for x in cache.fingerprint.objects if not isinstance(x, stages)}
        schedule, args, binds = deepcopy((schedule, args, binds), shared)
    code = cache.function("build", partial(generate_function, schedule, args, target, name, binds, checked, marks))
    return code.load(declared)


def _compile_or_find(lowered: PrimFunc, target: Target) -> CompiledFunction:
    cache = SourceCache(target, replace(lowered, declared=()))
    return cache.function("lowered", partial(_generate_lowered, lowered, target, waits=False)).load(lowered.declared)


def generate_function(
    schedule: Schedule,
    args: object,
    target: Target,
    name: str,
    binds: object = None,
    checked: bool | None = None,
    marks: bool = False,
    is_compact: bool = False,
) -> FunctionCode:
    """Lower a schedule and generate its code, without the source cache."""
    lowered = lower_schedule(schedule, args, name, binds, checked)
    check_can_build(lowered, target)
    lowered = replace(lowered, marked=root_stages(lowered.body)) if marks else lowered
    return _generate_lowered(replace(lowered, is_compact=is_compact), target, waits=bool(checked))


def check_can_build(function: PrimFunc, target: Target) -> None:
    if function.problems:
        raise function.problems[0]
    check_fits_target(function, target)
    check_gives_back_a_result(function)


def with_fault_log(function: PrimFunc, target: Target) -> PrimFunc:
    """Give a function that tests its indices one more array, in which it writes what it finds."""
    if not has_faults(function.body):
        return function
    log = Buffer("faults", as_dtype(log_dtype(target.kind.device)), (const(len(function.fault_sites)), const(2)))
    return replace(function, params=(*function.params, log), body=with_log(function.body, log))


def _build_elsewhere(jobs: Sequence[tuple[PrimFunc, Any]], checked: bool) -> Any:
    """Hand a function to the back end that its target was given in `register_target`."""
    (function, target), *others = jobs
    if others or checked or has_faults(function.body):
        what = "a target with its own build takes one function at a time, with no checks as it runs"
        raise ArgumentError(what, fix="if its indices come from data, build the schedule with checked=False")
    return target.kind.build(function.with_body(pipeline.run(pipeline.for_target(target), function.body)), target)


def _lowered_functions(lowered: object, target: Any) -> Iterator[tuple[PrimFunc, Any]]:
    """List the functions in what `lower` made, each with its target. In a module, a function's name is its key."""
    if isinstance(lowered, PrimFunc):
        yield lowered, target
    elif isinstance(lowered, IRModule):
        if not all(isinstance(function, PrimFunc) for function in lowered.values()):
            raise ArgumentError("this module holds a function of Relay's", fix="give it to relay.build")
        yield from ((replace(function, name=name), target) for name, function in lowered.items())
    elif isinstance(lowered, Mapping | list | tuple):
        for own, part in lowered.items() if isinstance(lowered, Mapping) else ((target, x) for x in lowered):
            yield from _lowered_functions(part, own)
    else:
        fix = 'lower each schedule first, as in tex.build([tex.lower(s, args, name="add"), ...], target="llvm")'
        raise ArgumentError(f"expected what tex.lower returns, not a {type(lowered).__name__}", fix=fix)


def _generate_lowered(declared: PrimFunc, target: Target, waits: bool) -> FunctionCode:
    _warn_of_unused_libraries(target)
    function = with_fault_log(declared, target)
    checked_reads = () if function is declared else declared.fault_sites
    source, flags, device_code = generate(function, target)
    entry = EntryPoint(
        name=declared.name,
        symbol=entry_symbol(function),
        signature=signature(declared),
        parameters=tuple(distinct_names(param.name for param in declared.params)),
        device=device_code.type_key if device_code else "cpu",
        device_code_id=device_code.id if device_code else "",
        checked_reads=checked_reads,
        waits=waits,
        advice=tuple(dict.fromkeys((str(x.message[0]), x.advice, x.at) for x in declared.requirements if x.advice)),
        packed_calls=tuple(x.name for x in find(declared.body, PackedCall)) if declared.body.calls_out else (),
    )
    own = processor_of(target).instruction_set
    code = HostCode(
        sections=source,
        flags=flags,
        imports=function.imports,
        prototype=prototype(declared),
        instruction_set=own.name,
        portable_flags=(*(x for x in flags if x not in own.flags), *portable_instruction_set(own.name).flags),
        regenerate=partial(_regenerate, function, target, settings_now()),
    )
    return FunctionCode(entry, code, device_code)


def _regenerate(function: PrimFunc, target: Target, settings: Context, instruction_set: str) -> Variant:
    """Generate the host's code for another instruction set, under the settings of the build."""
    other = Target(target, None if target.kind.device == "cpu" else processor_of(target))
    processor_of(other).instruction_set = portable_instruction_set(instruction_set)
    generated = settings.copy().run(generate, function, other)
    return Variant(generated.host_source.text, generated.flags)


def _warn_of_unused_libraries(target: Target) -> None:
    known = {"cpu": ["cblas"], "cuda": ["cublas", "cudnn"]}.get(target.kind.device, [])
    for library in (library for library in target.libs if library not in known):
        knows = "tex calls only cblas on the CPU, and cublas and cudnn on CUDA"
        warn(f"-libs={library} has no effect on {target.kind.name}: {knows}")

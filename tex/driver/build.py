"""From a schedule to a module that can be called."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tex.driver.devices import check_fits_target
from tex.driver.generate import entry_symbol, generate
from tex.driver.lower import lower_schedule
from tex.dtype import INT64
from tex.errors import ArgumentError, user_line
from tex.passes.record_faults import record_faults
from tex.runtime.checked import CheckedModule
from tex.runtime.module import EntryPoint, Module
from tex.schedule.checked_reads import CheckedReads
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tir.buffer import Buffer
from tex.tir.expr import Fault, Var, const
from tex.tir.function import IRModule, PrimFunc
from tex.tir.node import find
from tex.tir.text import distinct_names, signature


def build(
    inputs: Schedule | IRModule | PrimFunc,
    args: Sequence[Tensor | Var] | None = None,
    target: Target | str | None = None,
    target_host: Target | str | None = None,
    runtime: str | None = None,
    name: str = "default_function",
    binds: None = None,
    *,
    checked: bool = False,
) -> Module:
    """Compile a schedule, or what `tex.lower` made of one. `args` are the function's inputs, scalars and outputs.

    The target is "c" (also called "llvm"), "cuda" or "opencl". By default it is the current one, or else "llvm".
    With `checked`, the reads that cannot be proved inside their tensors are tested as they run.
    """
    reads = CheckedReads()
    if isinstance(inputs, IRModule | PrimFunc):
        if checked:
            raise ArgumentError("checked=True needs the schedule itself, not what lower made of it", at=user_line())
        target = args if target is None and isinstance(args, str | Target) else target
        function = _only_function(inputs)
        function = function if name == "default_function" else replace(function, name=str(name))
    else:
        name = runtime if isinstance(runtime, str) else name
        function = lower_schedule(inputs, args, name, binds, reads.guard if checked else lambda _, x: x)
    target = Target(Target.current() or "llvm" if target is None else target, target_host)
    if function.problems:
        raise function.problems[0]
    check_fits_target(function, target)
    parameters = tuple(distinct_names(param.name for param in function.params))
    entry = EntryPoint(function.name, entry_symbol(function), signature(function), parameters)
    if not checked or not find(function.body, Fault):
        return Module(entry, *generate(function, target), function.imports)
    log = Buffer("faults", INT64, (const(len(reads.sites)), const(2)))
    logging = replace(function, params=(*function.params, log), body=record_faults(function.body, log))
    return CheckedModule(entry, *generate(logging, target), function.imports, reads.sites)


def _only_function(lowered: IRModule | PrimFunc) -> PrimFunc:
    functions = list(lowered.values()) if isinstance(lowered, IRModule) else [lowered]
    if len(functions) != 1:
        raise ArgumentError(f"build takes one function, but the module has {len(functions)}", at=user_line())
    return functions[0]

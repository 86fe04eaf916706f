"""The one way from a graph of tensors to a function. `tex.jit`, models and the frameworks' operators all take it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.chip import chip_for
from tex.autoschedule.gpu.self_test import known_failures
from tex.autoschedule.schedule import cut_out_precomputed, plan_for
from tex.base.cached_property import cached_property
from tex.driver.build import build, generate_function
from tex.driver.source_cache import SourceCache
from tex.errors import ArgumentError
from tex.runtime.call.checked import FunctionCode
from tex.runtime.module import Module
from tex.schedule.schedule import create_schedule
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tir.expr import Var
from tex.tune.committed import best_committed, kernel_config


class Options(NamedTuple):
    """The options of `tex.jit`."""

    name: str = "jit"
    checked: bool | None = None
    winograd: bool = True
    config: Mapping[str, Any] | None = None
    marks: bool = False  # by which a profiler tells the stages apart
    is_compact: bool = False  # whether all arrays will be contiguous
    is_kernel: bool = False  # of a model, which records reach whatever its tensors are called


class Arguments(NamedTuple):
    """What the function of a graph with constants takes before its outputs."""

    inputs: Sequence[int]  # the places of those that it still reads
    prepared: Sequence[tuple[Sequence[int], str]]  # the shape and the dtype of each array that the `preparation` fills


def compile_graph(
    inputs: Sequence[Tensor | Var],
    outputs: Sequence[Tensor],
    target: Target,
    options: Options,
    constants: Collection[Tensor] = (),
) -> CompiledGraph:
    """Compile a graph with the knobs of the options, or of the best committed record, or else the scheduler's.

    `constants` are the inputs that are the same in every call. Each part of the result is made when it is first used.
    """
    config = options.config
    if config is None and options.is_kernel:
        config = kernel_config(outputs, constants, target)
    if config is None:
        record = best_committed(outputs, target)
        config = record.config if record else {}
    elif not isinstance(config, Mapping):
        raise ArgumentError(f"a config must be a dict of knobs, not {config!r}", fix="see the function's .config")
    graph = CompiledGraph([*inputs], [*outputs], target, options._replace(config=dict(config)), [*constants])
    if options.config:
        graph._separated[0].choices.check_all_were_taken()
    return graph


@dataclass(eq=False)
class CompiledGraph:
    inputs: list[Tensor | Var]
    outputs: list[Tensor]
    target: Target
    options: Options  # whose config is the one that is built
    constants: list[Tensor]

    @cached_property
    def plan(self) -> Plan:
        """The schedule, with its script and its knobs. It is the caller's to change, so no build uses this one."""
        return self._new_plan()

    @cached_property
    def module(self) -> Module:
        """The function of the inputs and the outputs; or if there are constants, of `arguments` and the outputs."""
        if self.target.kind.build:
            plan, args = self._separated
            return build(plan.schedule, args, self.target, name=self.options.name, checked=self.options.checked)
        return Module([self.code.load(() if self.constants else (*self.inputs, *self.outputs))])

    @cached_property
    def code(self) -> FunctionCode:
        """What `module` is compiled from."""

        def make() -> FunctionCode:
            (plan, args), options = self._separated, self.options
            return generate_function(
                plan.schedule, args, self.target, options.name, None, options.checked, options.marks, options.is_compact
            )

        return self._cache.function("function", make)

    @cached_property
    def arguments(self) -> Arguments:
        def find() -> Arguments:
            plan, args = self._separated
            read = [n for n, x in enumerate(self.inputs) if any(x is y for y in args)]
            return Arguments(read, [([*map(int, x.shape)], str(x.dtype)) for x in plan.precomputed])

        return self._cache.value("arguments", find, list, Arguments._make)

    @cached_property
    def preparation(self) -> FunctionCode:
        """The CPU's function from the constants to their packed or transformed forms, which is run just once."""

        def make() -> FunctionCode:
            prepared = self._separated[0].precomputed
            return generate_function(create_schedule(prepared), [*self.constants, *prepared], Target("c"), "prepare")

        return self._cache.function("prepare", make)

    @cached_property
    def _cache(self) -> SourceCache:
        chip = None if self.target.kind.device == "cpu" else chip_for(self.target)
        machine = Machine.of(self.target) if chip is None else (chip, known_failures(chip))
        return SourceCache(self.target, self.inputs, self.outputs, self.constants, self.options, machine)

    @cached_property
    def _separated(self) -> tuple[Plan, list[Tensor | Var]]:
        """A plan without the stages that it made from constants alone, and the arguments of its function."""
        plan = self._new_plan()
        return plan, [*cut_out_precomputed(plan, self.inputs), *self.outputs]

    def _new_plan(self) -> Plan:
        return plan_for(self.outputs, self.target, self.options.winograd, self.options.config, constants=self.constants)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("plan", "code", "_separated", "_cache")}

"""What is tuned: a program, a target, and a way from a config to a schedule."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tex.autoschedule.common.choices import Config, Knob
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.schedule import cut_out_precomputed, plan_for
from tex.driver.parameters import checked_graph
from tex.errors import ArgumentError
from tex.schedule.schedule import Schedule, create_schedule
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tir.expr import Var
from tex.tir.indices import as_list
from tex.tune.keys import digest, program_key
from tex.tune.measure.samples import Sample, count_operations
from tex.tune.structure import Structure


class Candidate(NamedTuple):
    """The schedule that a config comes to, with all that measuring it needs."""

    knobs: dict[str, Knob]
    schedule: Schedule
    sample: Sample  # which has the function's arguments
    target: Target
    script: str = ""  # if it is known. Two configs with one script need only one trial
    prepared: Sequence[Tensor] = ()  # stages of constants, which were cut out of the schedule to run beforehand
    args: Sequence[Tensor | Var] = ()  # the function's, if they are not the sample's. Those stages' come last


class Tunable(ABC):
    """A program with knobs, for a target. The empty config is the untuned one."""

    program: str
    target: Target
    operations: float = 0  # of arithmetic in one call, if that is known

    @abstractmethod
    def candidate(self, config: Config, machine: Machine | None = None) -> Candidate:
        """Make a config's schedule for `machine`, the CPU that will run it. An exception makes the config invalid."""

    def knobs(self, config: Config, machine: Machine | None = None) -> dict[str, Knob]:
        """List the knobs of a config's schedule, with the values that they take."""
        return self.candidate(config, machine).knobs

    def allows(self, config: Config) -> bool:
        """Tell whether a config may be measured. One that is ruled out takes no trial."""
        return True

    def notes(self, config: Config) -> dict[str, Any]:
        """Give the notes of a config's record. Times count for each other only under the same "conditions"."""
        return {}


class Task(Tunable):
    """A graph to tune, as `tex.jit` takes it, whose knobs are the choices of the automatic scheduler.

    Args:
        inputs: the placeholders and the scalar variables.
        outputs: the tensors to compute.
        target: the target to build for.
        sizes: the value of each variable to time it at, by name.
        arrays: inputs to time it on, by name or by tensor. The others are random.
        winograd: whether a convolution may take Winograd's algorithm.
        constants: inputs that never change, such as a model's weights. Packing them is not timed.
    """

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor | Var],
        outputs: Tensor | Sequence[Tensor],
        target: Target | str = "c",
        *,
        sizes: Mapping[str, float] | None = None,
        arrays: Mapping[Any, Any] | None = None,
        winograd: bool = True,
        constants: Sequence[Tensor] = (),
    ) -> None:
        self.inputs, self.outputs = checked_graph(inputs, outputs)
        self.target, self.program, self._winograd = Target(target), program_key(self.outputs), bool(winograd)
        args: Sequence[Tensor | Var] = [*self.inputs, *self.outputs]
        self.sample = Sample.of(
            create_schedule(self.outputs), args, checked_sizes(sizes), {} if arrays is None else arrays
        )
        self.operations = count_operations(self.outputs, self.sample.values)
        self.constants = as_list(constants)
        if strays := [
            x for x in self.constants if not isinstance(x, Tensor) or x not in self.sample.shapes or x in self.outputs
        ]:
            raise ArgumentError(f"the constant {strays[0]!r} is not an input", fix="list some of the placeholders")
        self.structure = Structure.of(self.outputs, self.constants)
        if self.constants:  # `tex.jit` has none, so it must not take these times for its own
            self.program += f"-{digest(repr(self.structure.constants))[:4]}"

    def candidate(self, config: Config, machine: Machine | None = None) -> Candidate:
        plan = plan_for(self.outputs, self.target, self._winograd, config, machine, self.constants)
        whole = Candidate(plan.choices.knobs, plan.schedule, self.sample, self.target, plan.script())
        if not plan.precomputed:
            return whole
        return whole._replace(prepared=plan.precomputed, args=[*self.outputs, *cut_out_precomputed(plan, self.inputs)])

    def notes(self, config: Config) -> dict[str, Any]:
        sizes, arrays = {x.name: n for x, n in self.sample.values.items()}, self.sample.arrays and self.sample.key
        conditions = {"sizes": sizes, "arrays": arrays, "without": "" if self._winograd else "winograd"}
        own = {name: x for name, x in conditions.items() if x}
        return self.structure.notes | ({"conditions": own} if own else {})

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(x.name for x in group) for group in (self.inputs, self.outputs))
        return f"Task({inputs} -> {outputs}, target={self.target})"


def checked_sizes(sizes: object) -> Mapping[str, float]:
    sizes = {} if sizes is None else sizes
    if not isinstance(sizes, Mapping) or not all(
        isinstance(x, numbers.Real) and math.isfinite(x) for x in sizes.values()
    ):
        raise ArgumentError(
            f"sizes must give a number for each variable's name, not {sizes!r}",
            fix='write, for example, sizes={"n": 1024}',
        )
    return {str(getattr(key, "name", key)): int(x) if x == int(x) else float(x) for key, x in sizes.items()}

"""A kernel of a model as a task of AutoTVM. Its knobs are the automatic scheduler's."""

from __future__ import annotations

import math
import random
from typing import Any

from tex.autoschedule.common.choices import Config, Knob
from tex.autoschedule.common.machine import Machine
from tex.autotvm.configs import ConfigEntity, ConfigSpace
from tex.autotvm.entities import Entity, OtherOptionEntity
from tex.autotvm.task import Task
from tex.autotvm.workloads import args_to_workload, workload_key
from tex.schedule.schedule import Schedule
from tex.tune import tasks
from tex.tune.space import Space

_MOST_CONFIGS = 500  # as scripts try every one that a space has
_MOST_STEPS = 4  # from the untuned config


def _entities(config: Config) -> dict[str, Entity]:
    return {name: OtherOptionEntity(value) for name, value in config.items()}


class KernelSpace(ConfigSpace):
    """Configs of a kernel by number, of which 0 is the untuned one. The tuners that learn also go beyond them.

    If there are too many to number, it has a fixed sample, whose later configs are further from the first.
    """

    def __init__(self, task: tasks.Task) -> None:
        super().__init__()
        self._space = Space(task)
        for name, knob in self._space.knobs({}).items():
            self.define_knob(name, knob.options)

    @property
    def range_length(self) -> int:
        return min(math.prod(self.dims), _MOST_CONFIGS)

    def _entities_at(self, index: int) -> dict[str, Entity]:
        if math.prod(self.dims) <= _MOST_CONFIGS:
            return super()._entities_at(index)
        config, chance = Config(), random.Random(int(index))
        for _ in range(math.ceil(index * _MOST_STEPS / _MOST_CONFIGS)):
            config = self._space.mutate(config, chance, 2)
        return _entities(self._space.completed(config))


class KernelTask(Task):
    """A task of `tex.tune`, with the attributes that TVM's tuners and scripts read."""

    starts_untuned = True  # so that no log's best is slower than that

    def __init__(self, name: str, task: tasks.Task) -> None:
        self._task, self.name, self.target, self.target_host = task, name, task.target, task.target.host
        self.args = args_to_workload([*task.inputs, task.structure.digest, task.structure.constants])
        self.kwargs, self.workload, self.ref_input = {}, (name, *self.args), ()
        self.program, self.device, self.graph = workload_key(self.workload), "", ""
        self.config_space, self.flop, self.structure = KernelSpace(task), task.operations, task.structure

    def instantiate(self, config: ConfigSpace) -> tuple[Schedule, list[Any]]:
        """Make a config's schedule, and return it with its arguments. Packed weights are among those.

        Args:
            config: the config.
        """
        candidate = self.candidate({name: config[name].plain for name in config})
        return candidate.schedule, list(candidate.args or candidate.sample.args)

    def knobs(self, config: Config, machine: Machine | None = None) -> dict[str, Knob]:
        return self._task.knobs(config, machine)

    def entity_of(self, config: Config) -> ConfigEntity:
        return ConfigEntity(-1, None, _entities(config))

    def allows(self, config: Config) -> bool:
        return True

    def candidate(self, config: Config, machine: Machine | None = None) -> tasks.Candidate:
        return self._task.candidate(config, machine)

    def notes(self, config: Config) -> dict[str, Any]:
        return {"workload": self.workload, "kinds": dict.fromkeys(config, "ot"), **self._task.structure.notes}

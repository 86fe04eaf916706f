"""Tuning a workload, and using the result."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from tex.auto_scheduler.logs import RecordToFile, as_pair, read_log
from tex.auto_scheduler.options import (
    HardwareParams,
    SketchPolicy,
    TuningOptions,
    XGBModel,
    checked_options,
)
from tex.auto_scheduler.workloads import ComputeDAG, State, declare, make_workload_key
from tex.autoschedule.common.choices import Config
from tex.driver.build import build
from tex.errors import ArgumentError, warn
from tex.runtime.files import AnyPath
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tune.best import best_record
from tex.tune.engine import Engine, as_strategy
from tex.tune.keys import digest
from tex.tune.measure.bench import Bench
from tex.tune.progress import Progress
from tex.tune.records import Record, append_records
from tex.tune.tasks import Task


class SearchTask(Task):
    """A workload to tune for a target, without Winograd's algorithm.

    Args:
        func: a function that returns the graph's tensors, or its registered name.
        args: its arguments.
        compute_dag: the graph, in place of `func`.
        workload_key: the workload's key, in place of `func`.
        target: the target to build for.
        target_host: the target of a GPU's host code.
        hardware_params: accepted as in TVM, with no effect.
        layout_rewrite_option: accepted as in TVM, with no effect.
        task_inputs: inputs to time it on, by name. The others are random.
        task_inputs_overwrite: accepted as in TVM, with no effect.
        task_inputs_save_to_file: accepted as in TVM, with no effect.
        desc: a description, which is only kept.
    """

    def __init__(
        self,
        func: Callable[..., Sequence[Tensor]] | str | None = None,
        args: Sequence[Any] | None = None,
        compute_dag: ComputeDAG | None = None,
        workload_key: str | None = None,
        target: Target | str | None = None,
        target_host: Target | str | None = None,
        hardware_params: HardwareParams | None = None,
        layout_rewrite_option: int | None = None,
        task_inputs: Mapping[str, Any] | None = None,
        task_inputs_overwrite: bool = False,
        task_inputs_save_to_file: bool = False,
        desc: str = "",
    ) -> None:
        if target is None:
            raise ArgumentError("a search needs a target", fix='pass target="llvm"')
        if func is not None:
            workload_key = make_workload_key(func, args := () if args is None else args)
            compute_dag = ComputeDAG(declare(func, args))
        self.compute_dag = dag = compute_dag or ComputeDAG(workload_key)
        super().__init__(dag.inputs, dag.outputs, Target(target, target_host), arrays=task_inputs, winograd=False)
        self.workload_key, self.target_host = workload_key or json.dumps([self.program]), self.target.host
        self.hardware_params, self.desc = hardware_params, desc
        self._tried: list[Record] = []

    def notes(self, config: Config) -> dict[str, Any]:
        return super().notes(config) | {"workload_key": self.workload_key}

    def tune(
        self, tuning_options: TuningOptions, search_policy: SketchPolicy | None = None, adaptive_training: bool = False
    ) -> None:
        """Measure more schedules.

        Args:
            tuning_options: how many, and how.
            search_policy: the strategy; by default the learned one.
            adaptive_training: accepted as in TVM, with no effect.
        """
        options, policy = checked_options(tuning_options), search_policy or SketchPolicy(self, XGBModel())
        count, patience = max(options.num_measure_trials, 1), options.early_stopping or 0
        with (
            closing(options.open_bench(self.target)) as bench,
            closing(Progress(count, self.operations, is_shown=options.verbose > 0)) as bar,
        ):
            engine, stale = self._engine(bench, policy), 0
            for record in engine.run(count):
                bar.add(record)
                self._report(record, options, policy)
                stale = 0 if engine.space.best() == [record] else stale + 1
                if 0 < patience <= stale:
                    break

    def _engine(self, bench: Bench, policy: SketchPolicy) -> Engine:
        history, strategy = [x for log in policy.logs for x in read_log(log)], policy.program_cost_model.strategy
        seed = random.getrandbits(64) if policy.seed is None else policy.seed
        return Engine(self, bench, as_strategy(strategy), seed, history)

    def _report(self, record: Record, options: TuningOptions, policy: SketchPolicy) -> None:
        self._tried.append(record)
        for callback in options.measure_callbacks or ():
            _tell(callback, policy, record)

    def _best_state(self, records: Sequence[Record], source: object) -> State:
        if (best := best_record((x for x in records if x.program == self.program), self.target)) is None:
            warn(f"{source} has no trial of {self.workload_key} on {self.target}, so its schedule is the untuned one")
            return State(self.target, {})
        return State(self.target, best.config)

    def apply_best(
        self, log_file: AnyPath, include_compatible: bool = False, layout_rewrite_option: int | None = None
    ) -> tuple[Schedule, list[Tensor]]:
        """Return the best schedule in a log and its arguments; or with a warning, the untuned one.

        Args:
            log_file: the log.
            include_compatible: accepted as in TVM, with no effect.
            layout_rewrite_option: accepted as in TVM, with no effect.
        """
        return self.compute_dag.apply_steps_from_state(self._best_state(read_log(log_file), log_file))

    def print_best(self, log_file: AnyPath, print_mode: str = "schedule") -> str:
        """Return the best schedule in a log as text.

        Args:
            log_file: the log.
            print_mode: "schedule" for Python, or "cuda" for the source of its kernels.
        """
        if print_mode == "schedule":
            return self.compute_dag.print_python_code_from_state(self._best_state(read_log(log_file), log_file))
        if print_mode != "cuda" or self.target.kind.device == "cpu":
            raise ArgumentError(f"cannot print {print_mode!r}", fix='use "schedule", or for a GPU "cuda"')
        return str(build(*self.apply_best(log_file), self.target).imported_modules[0].get_source())


class KernelSearchTask(SearchTask):
    """A kernel of a model, which is timed as the model runs it: with packed weights, and by any algorithm."""

    def __init__(self, kind: str, task: Task) -> None:
        shapes = [list(x) for x in task.sample.shapes.values()]
        key = json.dumps([f"{kind}-{digest(task.program)}", *shapes])
        vars(self).update(vars(task), workload_key=key, desc=f"{kind} {shapes[-1]}", hardware_params=None, _tried=[])
        self.compute_dag, self.target_host = ComputeDAG(list(task.sample.shapes)), task.target.host


def _tell(callback: Any, policy: SketchPolicy, record: Record) -> None:
    if isinstance(callback, RecordToFile):
        append_records(callback.filename, [record])
    elif hasattr(callback, "callback"):
        callback.callback(policy, *([part] for part in as_pair(record)))
    else:
        raise ArgumentError(f"{callback!r} is not a callback", fix="give auto_scheduler.RecordToFile(path)")


def create_task(
    func: Callable[..., Sequence[Tensor]] | str,
    args: Sequence[Any],
    target: Target | str,
    target_host: Target | str | None = None,
    hardware_params: HardwareParams | None = None,
) -> SearchTask:
    """Make a `SearchTask`, as older versions of TVM did.

    Args:
        func: a function that returns the graph's tensors, or its registered name.
        args: its arguments.
        target: the target to build for.
        target_host: the target of a GPU's host code.
        hardware_params: accepted as in TVM, with no effect.
    """
    return SearchTask(func, args, target=target, target_host=target_host, hardware_params=hardware_params)


def auto_schedule(
    task: SearchTask, search_policy: SketchPolicy | None = None, tuning_options: TuningOptions | None = None
) -> tuple[Schedule, list[Tensor]]:
    """Tune a task, and return the best schedule and its arguments.

    Args:
        task: the task.
        search_policy: the strategy; by default the learned one.
        tuning_options: how many schedules to measure, and how.
    """
    task.tune(tuning_options or TuningOptions(), search_policy)
    return task.compute_dag.apply_steps_from_state(task._best_state(task._tried, "the search"))

"""Tuning a workload, and using the result."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from tex.auto_scheduler.logs import RecordToFile, as_pair, read_log
from tex.auto_scheduler.options import (
    HardwareParams,
    LocalBuilder,
    LocalRunner,
    PreloadMeasuredStates,
    SketchPolicy,
    TuningOptions,
    XGBModel,
)
from tex.auto_scheduler.workloads import ComputeDAG, State, declare, make_workload_key
from tex.autoschedule.common.choices import Config
from tex.autotvm.measure import timing_of
from tex.driver.build import build
from tex.errors import ArgumentError, warn
from tex.runtime.files import AnyPath
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tune.best import best_record
from tex.tune.engine import Engine, as_strategy, open_bench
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
        if not isinstance(options := tuning_options, TuningOptions):
            raise ArgumentError(
                f"expected auto_scheduler.TuningOptions(...), not {options!r}",
                fix="pass auto_scheduler.TuningOptions(num_measure_trials=...)",
            )
        policy = search_policy or SketchPolicy(self, XGBModel())
        builder = LocalBuilder() if options.builder == "local" else options.builder
        timing = timing_of(builder, LocalRunner() if options.runner == "local" else options.runner)
        history, strategy = [x for log in policy.logs for x in read_log(log)], policy.program_cost_model.strategy
        seed = random.getrandbits(64) if policy.seed is None else policy.seed
        count, patience = max(options.num_measure_trials, 1), options.early_stopping or 0
        with (
            closing(open_bench(self, timing, options.client)) as bench,
            closing(Progress(count, self.operations, is_shown=options.verbose > 0)) as bar,
        ):
            engine, stale = Engine(self, bench, as_strategy(strategy), seed, history), 0
            for record in engine.run(count):
                self._tried.append(record)
                bar.add(record)
                for callback in options.measure_callbacks or ():
                    _tell(callback, policy, record)
                stale = 0 if engine.space.best() == [record] else stale + 1
                if 0 < patience <= stale:
                    break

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


class TaskScheduler:
    """A search of several tasks, which shares out the trials by their arithmetic times their weights.

    Args:
        tasks: the tasks.
        task_weights: how often each runs in a model.
        args: TVM's other options, which have no effect.
        load_log_file: a log to resume from.
        kwargs: TVM's other options, which have no effect.
    """

    def __init__(
        self,
        tasks: Sequence[SearchTask],
        task_weights: Sequence[float] | None = None,
        *args: Any,
        load_log_file: AnyPath | None = None,
        **kwargs: Any,
    ) -> None:
        self.tasks, self._log = list(tasks), load_log_file
        weights = [1] * len(self.tasks) if task_weights is None else task_weights
        self._shares = [math.sqrt(max(x.operations * weight, 1)) for x, weight in zip(tasks, weights, strict=True)]

    def tune(self, tune_option: TuningOptions, *args: Any, **kwargs: Any) -> None:
        """Tune each task in turn.

        Args:
            tune_option: the trials for all tasks together, and how they are measured.
            args: TVM's other options, which have no effect.
            kwargs: TVM's other options, which have no effect.
        """
        spare, earlier = max(tune_option.num_measure_trials - len(self.tasks), 0), [self._log] if self._log else []
        for task, share in zip(self.tasks, self._shares, strict=True):
            policy = SketchPolicy(task, XGBModel(), init_search_callbacks=[*map(PreloadMeasuredStates, earlier)])
            task.tune(replace(tune_option, num_measure_trials=1 + int(spare * share / sum(self._shares))), policy)

"""Tuning the tasks of a model together."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from tex.auto_scheduler.options import (
    PreloadMeasuredStates,
    RandomModel,
    SketchPolicy,
    TuningOptions,
    XGBModel,
    checked_options,
)
from tex.auto_scheduler.tasks import SearchTask
from tex.display.units import duration
from tex.errors import ArgumentError
from tex.runtime.files import AnyPath, as_path, read_text, write
from tex.topi.ops.operands import check_choice
from tex.tune.budget import Budget, Objective, weighted_sum
from tex.tune.progress import Progress

_MODELS = {"default": XGBModel, "sketch.xgb": XGBModel, "sketch.random": RandomModel}


class TaskSchedulerCallback:
    """The base of what a `TaskScheduler` calls around each round of trials, with itself and the task's number."""

    def pre_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        """Hear that a round begins."""

    def post_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        """Hear that a round has ended."""


class PrintTableInfo(TaskSchedulerCallback):
    """A callback that prints each task's best time and its trials after each round, if the search is verbose."""

    def post_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        if task_scheduler.tune_option.verbose > 0:
            print(task_scheduler)


class LogEstimatedLatency(TaskSchedulerCallback):
    """A callback that writes a line after each round: the seconds so far, the model's milliseconds and the trials.

    Args:
        log_file: the file, which is started afresh.
    """

    def __init__(self, log_file: AnyPath) -> None:
        self.log_file = as_path(log_file)
        write(self.log_file, "")

    def post_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        seconds, total = time.time() - task_scheduler.tic, task_scheduler.cur_score * 1e3
        latency = f"{total:.3f}" if total < math.inf else "N/A"
        line = f"ElapsedTime(s)\t{seconds:.0f}\tEstimatedLatency(ms)\t{latency}\tTrials\t{task_scheduler.ct}\n"
        write(self.log_file, read_text(self.log_file) + line)


class TaskScheduler:
    """A search of several tasks, whose trials go where the most time can be saved.

    `best_costs` has each task's best time, `task_cts` its number of trials, and `cur_score` the objective.

    Args:
        tasks: the tasks.
        task_weights: how often each runs in a model.
        objective_func: a function from the tasks' times to what is to be lowered; by default their weighted sum.
        strategy: "gradient", or "round-robin" for equal shares.
        load_model_file: accepted as in TVM, with no effect.
        load_log_file: a log to resume from.
        args: TVM's other options, which have no effect.
        callbacks: what hears of each round, as a `TaskSchedulerCallback` does.
        kwargs: TVM's other options, which have no effect.
    """

    def __init__(
        self,
        tasks: Sequence[SearchTask],
        task_weights: Sequence[float] | None = None,
        objective_func: Objective | None = None,
        strategy: str = "gradient",
        load_model_file: object = None,
        load_log_file: AnyPath | None = None,
        *args: Any,
        callbacks: Sequence[TaskSchedulerCallback] | None = None,
        **kwargs: Any,
    ) -> None:
        self.tasks, self.strategy, self.load_log_file = list(tasks), strategy, load_log_file
        weights = [1.0] * len(self.tasks) if task_weights is None else [*map(float, task_weights)]
        if len(weights) != len(self.tasks) or not all(isinstance(x, SearchTask) for x in self.tasks):
            raise ArgumentError(
                "a TaskScheduler takes a list of SearchTasks, and a weight for each",
                fix="pass the two lists that auto_scheduler.extract_tasks returns",
            )
        check_choice("strategy", strategy, ["gradient", "round-robin"])
        self.objective_func, self.callbacks = objective_func or weighted_sum(weights), list(callbacks or ())
        self.best_costs, self.task_cts, self.ct = [math.inf] * len(weights), [0] * len(weights), 0

    @property
    def cur_score(self) -> float:
        return self.objective_func(self.best_costs)

    def tune(
        self,
        tune_option: TuningOptions,
        search_policy: str | Sequence[SketchPolicy] = "default",
        search_policy_params: object = None,
        adaptive_training: bool = False,
        per_task_early_stopping: int | None = None,
    ) -> None:
        """Measure each task's untuned schedule, and share out the other trials.

        Args:
            tune_option: the trials for all tasks together, and how they are measured.
            search_policy: "default", "sketch.xgb" or "sketch.random"; or a `SketchPolicy` for each task.
            search_policy_params: accepted as in TVM, with no effect.
            adaptive_training: accepted as in TVM, with no effect.
            per_task_early_stopping: a task gets no more trials after this many in a row that were no better.
        """
        self.tune_option, self.tic = (options := checked_options(tune_option)), time.time()
        policies, count = self._policies(search_policy), max(options.num_measure_trials, len(self.tasks))
        with ExitStack() as stack:
            targets = {str(x.target): x.target for x in self.tasks}
            benches = {name: stack.enter_context(closing(options.open_bench(x))) for name, x in targets.items()}
            engines = [x._engine(benches[str(x.target)], y) for x, y in zip(self.tasks, policies, strict=True)]
            patience = per_task_early_stopping or math.inf
            budget = Budget(engines, self.objective_func, patience, takes_turns=self.strategy == "round-robin")
            bar = stack.enter_context(closing(Progress(count, None, is_shown=options.verbose > 0)))
            self.best_costs, last_gain = budget.times, self.ct
            for number, records in budget.rounds(count):
                for callback in self.callbacks:
                    callback.pre_tune(self, number)
                for record in records:
                    self.tasks[number]._report(record, options, policies[number])
                    self.ct += 1
                    self.task_cts[number] += 1
                    if record.seconds < self.best_costs[number]:
                        self.best_costs[number], last_gain = record.seconds, self.ct
                    bar.add(record)
                for callback in self.callbacks:
                    callback.post_tune(self, number)
                if 0 < (options.early_stopping or 0) <= self.ct - last_gain:
                    break
        if options.verbose > 0:
            print(self)

    def _policies(self, given: str | Sequence[SketchPolicy]) -> list[SketchPolicy]:
        if isinstance(given, str):
            check_choice("search_policy", given, list(_MODELS))
            earlier = [PreloadMeasuredStates(self.load_log_file)] if self.load_log_file else []
            return [SketchPolicy(x, _MODELS[given](), init_search_callbacks=earlier) for x in self.tasks]
        if not isinstance(given, list | tuple) or len(given) != len(self.tasks):
            raise ArgumentError(
                "search_policy must have a SketchPolicy for each task", fix="list them, or leave it out"
            )
        return list(given)

    def __str__(self) -> str:
        def text(seconds: float) -> str:
            return duration(seconds) if seconds < math.inf else "-"

        rows = enumerate(zip(self.tasks, self.best_costs, self.task_cts, strict=True))
        lines = [f"{n:4}  {task.desc[:40]:40}{text(best):>11}{trials:8}" for n, (task, best, trials) in rows]
        head = f"{'task':46}{'best':>11}{'trials':>8}"
        return "\n".join([head, *lines, f"{'in all':46}{text(self.cur_score):>11}{self.ct:8}"])

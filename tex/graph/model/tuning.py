"""Tuning a whole model: each distinct kernel is a task, and the model itself has the last word."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tex.autoschedule.common.choices import Config
from tex.display.units import duration
from tex.errors import ArgumentError, TexError, suggest, warn
from tex.graph.model.assembly import fixed_inputs, scalars_of
from tex.graph.model.patterns import Pattern
from tex.graph.model.sizes import ModelSizes
from tex.runtime.call.timing import check_counts
from tex.runtime.deploy.executor import Executor
from tex.runtime.files import AnyPath
from tex.target.target import Target
from tex.te.contraction import as_contraction
from tex.te.tensor import ComputeOp, producers_first
from tex.tir.expr import HintedSize, Var
from tex.tune.budget import Budget, weighted_sum
from tex.tune.committed import AppliedRecords, commit, kernel_config
from tex.tune.engine import Engine, StrategyMaker, as_strategy, open_bench
from tex.tune.measure.bench import Bench, Timing
from tex.tune.measure.samples import extent_at
from tex.tune.progress import Progress
from tex.tune.records import Record, append_records, read_records
from tex.tune.result import Result
from tex.tune.session import best_and_untuned, checked_timing
from tex.tune.tasks import Task, checked_sizes

if TYPE_CHECKING:
    from tex.graph.model.graph import Graph

_TURNS = 7  # in which two models are timed
_LEAST_RUN_MS = 20


class Kernel(NamedTuple):
    """A function of a model, and how many of the model's steps call one like it."""

    task: Task
    uses: int

    @property
    def kind(self) -> str:
        """One of "conv", "dense", "reduction" and "elementwise". A convolution's products run over several axes."""
        ops = [op for op in producers_first(x.op for x in self.task.outputs) if isinstance(op, ComputeOp)]
        products = [
            x for x in map(as_contraction, ops) if x and x.is_sum_of_products and x.left.reads and x.right.reads
        ]
        if products := [x for x in products if x.m or x.n]:
            return "conv" if any(len(x.k) > 1 for x in products) else "dense"
        return "reduction" if any(op.reduction is not None for op in ops) else "elementwise"

    def __str__(self) -> str:
        return f"{self.kind} {list(self.task.sample.shapes[self.task.outputs[-1]])}"


def kernels_of(
    graphs: Iterable[Graph], target: Target, winograd: bool = True, sizes: Mapping[str, float] | None = None
) -> list[Kernel]:
    """List the distinct kernels that graphs compile to, in the order of their first use."""
    found: dict[object, Kernel] = {}
    for graph in graphs:
        typical, (groups, _, constants) = _typical_sizes(graph, sizes), graph._in_groups(target)
        for group, flags in zip(groups, fixed_inputs(groups, constants), strict=True):
            inputs, outputs = Pattern.of(group)
            fixed = [x for x, is_fixed in zip(inputs, flags, strict=True) if is_fixed]
            scalars = scalars_of(group.inputs, group.ops)
            own = {x.name: typical[x] for x in scalars}
            task = Task([*scalars, *inputs], outputs, target, sizes=own, winograd=winograd, constants=fixed)
            first, uses = found.get(key := (task.structure.digest, *task.structure.constants), (task, 0))
            found[key] = Kernel(first, uses + 1)
    return list(found.values())


def _typical_sizes(graph: Graph, sizes: Mapping[str, float] | None) -> dict[Var, float]:
    """Give each symbolic size the value that the user names, or else its hint."""
    given, variables = checked_sizes(sizes), ModelSizes(graph.inputs, graph.requirements).names
    names = [x.name for x in variables]
    if unknown := [name for name in given if name not in names]:
        fix = suggest(unknown[0], names) if names else "leave sizes= out"
        raise ArgumentError(f"the graph has no size {unknown[0]!r}", fix=fix, kind="unknown-name")
    if missing := [x.name for x in variables if x.name not in given and not isinstance(x, HintedSize)]:
        fix = f"give a typical value, as in sizes={dict.fromkeys(missing, 64)}"
        raise ArgumentError(f"the time of the model depends on {', '.join(missing)}", fix=fix)
    return {x: x.hint if isinstance(x, HintedSize) and x.name not in given else given[x.name] for x in variables}


class TunedKernel(NamedTuple):
    kernel: Kernel
    result: Result


@dataclass(frozen=True, repr=False)
class ModelResult:
    """What tuning a model found.

    Args:
        kernels: each kernel that has knobs, with the result of its search.
        before: the seconds of a run with the records that there were, or None if the model was not timed.
        seconds: the same with the records that there are now.
        committed: the new records.
    """

    kernels: list[TunedKernel]
    before: float | None
    seconds: float | None
    committed: list[Record]

    @property
    def trials(self) -> list[Record]:
        """The record of every trial."""
        return [x for _, result in self.kernels for x in result.trials]

    def __repr__(self) -> str:
        lines = [f"{'kernel':34}{'uses':>5}{'trials':>8}{'untuned':>11}{'best':>11}"]
        for kernel, result in sorted(self.kernels, key=lambda x: -x.kernel.uses * x.result.seconds):
            times = "".join(f"{duration(x.seconds):>11}" for x in (result.untuned, result.best))
            lines.append(f"{kernel!s:34}{kernel.uses:5}{len(result.trials):8}{times}")
        run = f"; a run took {duration(self.before)}, and takes {duration(self.seconds or 0)}" if self.before else ""
        return "\n".join([*lines, f"{len(self.committed)} record(s) committed{run}"])


class Search(NamedTuple):
    """The options that `Graph.tune` shares with `tex.tune.search`."""

    trials: int
    strategy: str | StrategyMaker
    log: AnyPath | None
    seed: int | None
    timing: Timing | None
    client: Any
    progress: bool


def tune_model(
    graph: Graph, target: Target, winograd: bool, sizes: Mapping[str, float] | None, search: Search
) -> ModelResult:
    check_counts(trials=search.trials)
    kernels, tuned, winners = kernels_of([graph], target, winograd, sizes), [], []
    with closing(open_bench(target, checked_timing(search.timing), search.client)) as bench:
        kernels = [x for x in kernels if x.task.knobs({}, bench.machine)]
        engines = _run_trials(kernels, bench, search)
        for kernel, engine in zip(kernels, engines, strict=True):
            if engine.space.best() or not any(x.space.best() for x in engines):  # if all failed, `_finish` says why
                in_use = engine.space.completed(kernel_config(kernel.task.outputs, kernel.task.constants, target) or {})
                tuned.append(TunedKernel(kernel, result := _finish(engine, in_use)))
                winners += [result.best] if result.config != in_use else []
            else:
                warn(f"every trial of {kernel} failed, so it stays as it was: {engine.space.records[0].message}")
    before = seconds = None
    if winners and search.client is None:  # a cluster's devices may not be this machine's
        before, seconds = _time_without_and_with(winners, graph, target, winograd, _typical_sizes(graph, sizes))
        if before and seconds and seconds > before:
            winners, seconds = [], before
    for record in winners:
        commit(record, force=True)
    return ModelResult(tuned, before, seconds, winners)


def _run_trials(kernels: Sequence[Kernel], bench: Bench, search: Search) -> list[Engine]:
    def keep(*records: Record) -> None:
        if search.log is not None:
            append_records(search.log, records)

    keep()  # to fail now, and not after the first trial, if the log cannot be written
    history, maker = [] if search.log is None else read_records(search.log), as_strategy(search.strategy)
    engines = [Engine(x.task, bench, maker, search.seed, history) for x in kernels]
    left = search.trials + len(engines) - sum(len(x.space.records) for x in engines)
    with closing(Progress(max(left, 0), None, is_shown=search.progress)) as bar:
        for _, records in Budget(engines, weighted_sum([x.uses for x in kernels])).rounds(left):
            for record in records:
                keep(record)
                bar.add(record)
    return engines


def _finish(engine: Engine, in_use: Config) -> Result:
    """Time the fastest trials again, beside the untuned config and the one that the kernel has so far."""
    first, *others = records = list(engine.space.records)
    is_settled = not others and not first.failure and first.config == in_use
    return Result(
        records, *((first, first) if is_settled else best_and_untuned(engine, in_use)), engine.task.operations
    )


def _time_without_and_with(
    records: Sequence[Record], graph: Graph, target: Target, winograd: bool, sizes: Mapping[Var, float]
) -> tuple[float, float] | tuple[None, None]:
    """Time the whole model in turns, as a kernel that wins with its weights in the cache may lose without.

    There are no times if the model refuses the inputs that are made up for it.
    """
    old = graph.compile(target, winograd=winograd).executor()
    with AppliedRecords(records):
        new = graph.compile(target, winograd=winograd).executor()
    random, times = np.random.default_rng(0), dict[Executor, list[float]]({old: [], new: []})
    try:
        for x in graph.inputs:
            shape = [extent_at(extent, sizes) for extent in x.shape]
            values = random.random(shape, "float32") if x.dtype.is_float else np.zeros(shape, str(x.dtype))
            for executor in times:
                executor.set_input(x.name, values)
        for executor in [*times] * _TURNS:
            times[executor] += executor.benchmark(repeat=1, number=1, min_repeat_ms=_LEAST_RUN_MS).results
    except TexError:
        return None, None
    return min(times[old]), min(times[new])  # a disturbance only ever makes a run longer

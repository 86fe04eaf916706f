"""How a search runs. Options that only concern TVM's own sketches and processes have no effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal

from tex.autotvm.measure import Builder, Runner, timing_of
from tex.errors import ArgumentError
from tex.runtime.files import AnyPath
from tex.target.target import Target
from tex.tune.engine import open_bench
from tex.tune.measure.bench import Bench
from tex.tune.tasks import Task

if TYPE_CHECKING:
    from distributed import Client


@dataclass
class LocalBuilder(Builder):
    """How the candidates of a search are built.

    Args:
        timeout: the most seconds that one build may take.
        n_parallel: the number of processes that build; by default one for each core.
        build_func: accepted as in TVM, with no effect.
    """

    timeout: float = 15
    build_func: object = "default"


@dataclass
class LocalRunner(Runner):
    """How the candidates of a search are timed.

    Args:
        timeout: the most seconds that one timing may take.
        number: the calls in one measurement.
        repeat: the number of measurements, whose median counts.
        min_repeat_ms: the least length of a measurement.
        cooldown_interval: accepted as in TVM, with no effect.
        enable_cpu_cache_flush: whether the CPU's caches are emptied before each measurement.
        device: accepted as in TVM, with no effect.
    """

    number: int = 3
    repeat: int = 1
    min_repeat_ms: float = 100
    cooldown_interval: float = 0
    device: int = 0


class LocalRPCMeasureContext:
    """A holder of a `runner`. Every runner has a process of its own, so this opens no socket.

    Args:
        priority: accepted as in TVM, with no effect.
        n_parallel: accepted as in TVM, with no effect.
        args: those of `LocalRunner`.
        kwargs: those of `LocalRunner`.
    """

    def __init__(self, priority: int = 1, n_parallel: int = 1, *args: Any, **kwargs: Any) -> None:
        self.runner = LocalRunner(*args, **kwargs)


@dataclass
class TuningOptions:
    """How long a search runs, and how it measures.

    Args:
        num_measure_trials: the number of schedules to measure.
        early_stopping: stop after this many in a row that were no better.
        num_measures_per_round: accepted as in TVM, with no effect.
        verbose: whether to show a progress bar.
        builder: a `LocalBuilder`, or "local" for the default one.
        runner: a `LocalRunner`, or "local".
        measure_callbacks: what hears of each trial, such as `RecordToFile`.
        client: a Dask client, whose workers then measure.
    """

    num_measure_trials: int = 0
    early_stopping: int | None = None
    num_measures_per_round: int = 64
    verbose: int = 1
    builder: Builder | Literal["local"] = "local"
    runner: Runner | Literal["local"] = "local"
    measure_callbacks: Sequence[Any] | None = None
    _: KW_ONLY
    client: Client | None = None

    def open_bench(self, target: Target) -> Bench:
        builder = LocalBuilder() if self.builder == "local" else self.builder
        return open_bench(
            target, timing_of(builder, LocalRunner() if self.runner == "local" else self.runner), self.client
        )


def checked_options(options: object) -> TuningOptions:
    if not isinstance(options, TuningOptions):
        raise ArgumentError(
            f"expected auto_scheduler.TuningOptions(...), not {options!r}",
            fix="pass auto_scheduler.TuningOptions(num_measure_trials=...)",
        )
    return options


@dataclass
class HardwareParams:
    """TVM's description of a machine, which has no effect: tex reads all this from the target and the hardware."""

    num_cores: int | None = None
    vector_unit_bytes: int | None = None
    cache_line_bytes: int | None = None
    max_shared_memory_per_block: int | None = None
    max_local_memory_per_block: int | None = None
    max_threads_per_block: int | None = None
    max_vthread_extent: int | None = None
    warp_size: int | None = None
    target: Target | str | None = None
    target_host: Target | str | None = None


class LayoutRewriteOption(IntEnum):
    """TVM's choices of a layout for weights. tex packs operands inside the kernel, so none changes an argument."""

    NO_REWRITE = 0
    INSERT_TRANSFORM_STAGE = 1
    REWRITE_FOR_PRE_TRANSFORMED = 2


class RandomModel:
    """A cost model that learns nothing, under which the search is genetic."""

    strategy = "genetic"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.logs: list[AnyPath] = []


class XGBModel(RandomModel):
    """A cost model of boosted trees, under which the search is the learned one."""

    strategy = "learned"

    def update_from_file(self, file_name: AnyPath, n_lines: int | None = None) -> None:
        """Let the next search learn from the trials in a log, and not repeat them.

        Args:
            file_name: the log.
            n_lines: accepted as in TVM. All lines are read.
        """
        self.logs.append(file_name)


@dataclass
class PreloadMeasuredStates:
    """A callback of a policy, which resumes from the trials in a log.

    Args:
        filename: the log.
    """

    filename: AnyPath


@dataclass
class SketchPolicy:
    """The strategy of a search, and the trials that it starts from.

    Args:
        task: the task.
        program_cost_model: a `RandomModel` or an `XGBModel`.
        params: accepted as in TVM, with no effect.
        seed: the strategy's seed; by default a new one.
        verbose: accepted as in TVM, with no effect.
        init_search_callbacks: any number of `PreloadMeasuredStates`.
    """

    task: Task
    program_cost_model: RandomModel = field(default_factory=RandomModel)
    params: object = None
    seed: int | None = None
    verbose: int = 1
    init_search_callbacks: Sequence[Any] | None = None

    @property
    def logs(self) -> list[AnyPath]:
        preloaded = (x.filename for x in self.init_search_callbacks or () if isinstance(x, PreloadMeasuredStates))
        return list(dict.fromkeys([*self.program_cost_model.logs, *preloaded]))

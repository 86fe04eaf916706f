"""How a search runs. Options that only concern TVM's own sketches and processes have no effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from typing import Any

from tex.runtime.files import AnyPath


@dataclass
class LocalBuilder:
    timeout: float = 15
    n_parallel: int | None = None
    build_func: Any = "default"


@dataclass
class LocalRunner:
    timeout: float = 10
    number: int = 3
    repeat: int = 1
    min_repeat_ms: float = 100
    cooldown_interval: float = 0
    enable_cpu_cache_flush: bool = False
    device: int = 0


class LocalRPCMeasureContext:
    """Every runner has a process of its own, so this opens no socket."""

    def __init__(self, priority: int = 1, n_parallel: int = 1, *args: Any, **kwargs: Any) -> None:
        self.runner = LocalRunner(*args, **kwargs)


@dataclass
class TuningOptions:
    """With a Dask `client`, its workers measure."""

    num_measure_trials: int = 0
    early_stopping: int | None = None
    num_measures_per_round: int = 64
    verbose: int = 1
    builder: Any = "local"
    runner: Any = "local"
    measure_callbacks: Sequence[Any] | None = None
    _: KW_ONLY
    client: Any = None


@dataclass
class HardwareParams:
    """tex reads these from the target and the machine."""

    num_cores: int | None = None
    vector_unit_bytes: int | None = None
    cache_line_bytes: int | None = None
    max_shared_memory_per_block: int | None = None
    max_local_memory_per_block: int | None = None
    max_threads_per_block: int | None = None
    max_vthread_extent: int | None = None
    warp_size: int | None = None
    target: Any = None
    target_host: Any = None


class LayoutRewriteOption(IntEnum):
    """tex packs operands inside the kernel, so the arguments keep their layouts under each of these."""

    NO_REWRITE = 0
    INSERT_TRANSFORM_STAGE = 1
    REWRITE_FOR_PRE_TRANSFORMED = 2


class RandomModel:
    strategy = "genetic"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.logs: list[AnyPath] = []


class XGBModel(RandomModel):
    strategy = "learned"

    def update_from_file(self, file_name: AnyPath, n_lines: int | None = None) -> None:
        """The next search learns from the trials in this log, and does not repeat them."""
        self.logs.append(file_name)


@dataclass
class PreloadMeasuredStates:
    filename: AnyPath


@dataclass
class SketchPolicy:
    task: Any
    program_cost_model: RandomModel = field(default_factory=RandomModel)
    params: Any = None
    seed: int | None = None
    verbose: int = 1
    init_search_callbacks: Sequence[Any] | None = None

    @property
    def logs(self) -> list[AnyPath]:
        preloaded = (x.filename for x in self.init_search_callbacks or () if isinstance(x, PreloadMeasuredStates))
        return list(dict.fromkeys([*self.program_cost_model.logs, *preloaded]))

"""TVM's tuner without templates. It searches the knobs of tex's automatic scheduler, on the engine of `tex.tune`."""

from typing import TYPE_CHECKING

from tex.auto_scheduler.logs import (
    ApplyHistoryBest as ApplyHistoryBest,
    RecordReader as RecordReader,
    RecordToFile as RecordToFile,
    load_best_record as load_best_record,
    load_records as load_records,
)
from tex.auto_scheduler.options import (
    HardwareParams as HardwareParams,
    LayoutRewriteOption as LayoutRewriteOption,
    LocalBuilder as LocalBuilder,
    LocalRPCMeasureContext as LocalRPCMeasureContext,
    LocalRunner as LocalRunner,
    PreloadMeasuredStates as PreloadMeasuredStates,
    RandomModel as RandomModel,
    SketchPolicy as SketchPolicy,
    TuningOptions as TuningOptions,
    XGBModel as XGBModel,
)
from tex.auto_scheduler.scheduler import (
    LogEstimatedLatency as LogEstimatedLatency,
    PrintTableInfo as PrintTableInfo,
    TaskScheduler as TaskScheduler,
    TaskSchedulerCallback as TaskSchedulerCallback,
)
from tex.auto_scheduler.tasks import (
    SearchTask as SearchTask,
    auto_schedule as auto_schedule,
    create_task as create_task,
)
from tex.auto_scheduler.workloads import (
    ComputeDAG as ComputeDAG,
    make_workload_key as make_workload_key,
    register_workload as register_workload,
)
from tex.autotvm.measure import RPCRunner as RPCRunner
from tex.base.lazy_imports import export

if TYPE_CHECKING:
    from tex.relay.tuning import extract_tasks as extract_tasks

export(__name__)

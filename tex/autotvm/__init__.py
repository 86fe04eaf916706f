"""TVM's tuner of templates: schedules with knobs that their author defines. It runs on the engine of `tex.tune`."""

from tex.autotvm import callback as callback, measure as measure, record as record, task as task, tuner as tuner
from tex.autotvm.configs import ConfigEntity as ConfigEntity, ConfigSpace as ConfigSpace
from tex.autotvm.dispatch import (
    ApplyHistoryBest as ApplyHistoryBest,
    DispatchContext as DispatchContext,
    FallbackContext as FallbackContext,
)
from tex.autotvm.measure import (
    LocalBuilder as LocalBuilder,
    LocalRunner as LocalRunner,
    RPCRunner as RPCRunner,
    measure_option as measure_option,
)
from tex.autotvm.record import (
    MeasureErrorNo as MeasureErrorNo,
    MeasureInput as MeasureInput,
    MeasureResult as MeasureResult,
)
from tex.autotvm.task import (
    create as create,
    get_config as get_config,
    register_topi_compute as register_topi_compute,
    register_topi_schedule as register_topi_schedule,
    template as template,
)
from tex.base.lazy_imports import export

apply_history_best = ApplyHistoryBest
apply_graph_best = ApplyHistoryBest
ApplyGraphBest = ApplyHistoryBest

export(__name__)

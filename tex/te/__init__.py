"""Tensor expressions: what to compute. The schedule's names, which TVM keeps here too, are imported on first use."""

from typing import TYPE_CHECKING

from tex.base.lazy_imports import export
from tex.te.declare import (
    compute as compute,
    const as const,
    placeholder as placeholder,
    reduce_axis as reduce_axis,
    size_var as size_var,
    tag_scope as tag_scope,
    thread_axis as thread_axis,
    var as var,
)
from tex.te.opaque import ExternOp as ExternOp, extern as extern
from tex.te.recurrence import ScanOp as ScanOp, scan as scan
from tex.te.stops import stop_gradient as stop_gradient
from tex.te.tensor import (
    ComputeOp as ComputeOp,
    Operation as Operation,
    PlaceholderOp as PlaceholderOp,
    Tensor as Tensor,
    TensorSlice as TensorSlice,
)
from tex.te.tensor_intrin import TensorIntrin as TensorIntrin, decl_tensor_intrin as decl_tensor_intrin
from tex.tir.api.intrinsics import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    all as all,
    any as any,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    ceil as ceil,
    ceildiv as ceildiv,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    div as div,
    erf as erf,
    exp as exp,
    exp2 as exp2,
    exp10 as exp10,
    floor as floor,
    floordiv as floordiv,
    floormod as floormod,
    fmod as fmod,
    hypot as hypot,
    if_then_else as if_then_else,
    indexdiv as indexdiv,
    indexmod as indexmod,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    max_value as max_value,
    min_value as min_value,
    nearbyint as nearbyint,
    popcount as popcount,
    power as power,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    truncdiv as truncdiv,
    truncmod as truncmod,
)
from tex.tir.api.reduction import comm_reducer as comm_reducer, max as max, min as min, sum as sum

if TYPE_CHECKING:
    from tex import schedule as schedule
    from tex.schedule.layouts import AXIS_SEPARATOR as AXIS_SEPARATOR
    from tex.schedule.schedule import Schedule as Schedule, create_schedule as create_schedule
    from tex.schedule.stage import Stage as Stage
    from tex.te import hybrid as hybrid, random as random
    from tex.te.autodiff.backward import gradient as gradient
    from tex.te.hybrid.op import HybridOp as HybridOp

export(__name__, inner=["tensor"])

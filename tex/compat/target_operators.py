"""What TVM keeps in the namespace of each target, such as `topi.x86.dense_nopack` and `topi.mali.schedule_dense`.

TVM declares an operator again for each way to implement it, with a schedule for each. In tex the way is the
scheduler's choice, so all are the one operator, and their schedules are the automatic one.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from tex import topi
from tex.errors import ExpressionError
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.declare import thread_axis
from tex.te.tensor import Tensor
from tex.topi.ops.operands import check_choice
from tex.topi.schedules.automatic import is_gpu_current

# The ways that take the same operands as the plain operator, and give the same result.
_WAY = re.compile(
    r"(_(spatial_pack|nopack|small_batch|large_batch|default|direct|winograd|tensorcore|cblas|cublas|rocblas|mkl|dnnl))+$"
)
_CONVOLUTION = re.compile(r"(group_)?conv\dd_[cdhnw]+")
# What a target's operator may call each of its first parameters.
_KEYWORDS = (
    ("data", "x"),
    ("kernel", "y", "weight_data"),
    ("strides", "stride", "out_shape", "weight_indices"),
    ("weight_indptr",),
)


def find_for_target(namespace: ModuleType, name: str) -> Callable[..., Any] | None:
    """Find the operator or the schedule that a name means in a target's namespace, if tex has the operator."""
    plain = _WAY.sub("", name)
    if plain.startswith("schedule_"):
        is_known = plain in vars(namespace) or _operator(plain.removeprefix("schedule_"))
        return vars(namespace)["schedule_injective"] if is_known else None
    if plain == "argsort":
        return _argsort
    operator = _conv2d_transpose_nchw if plain == "conv2d_transpose_nchw" else _operator(plain)
    return operator and _as_for_a_target(operator, is_convolution=bool(_CONVOLUTION.fullmatch(plain)))


def _operator(name: str) -> Callable[..., Any] | None:
    if name == "conv2d":
        return topi.nn.conv2d  # type: ignore[attr-defined, no-any-return]
    owners = (x for x in (topi.nn, topi, topi.vision, topi.image) if name in x.__all__)
    return next(filter(callable, (getattr(x, name) for x in owners)), None)


def _as_for_a_target(operator: Callable[..., Any], is_convolution: bool) -> Callable[..., Any]:
    """Give an operator the keywords that it has for a target, where a convolution sums in float32 by default."""
    own = list(inspect.signature(operator).parameters)
    renamed = {word: x for words, x in zip(_KEYWORDS, own, strict=False) for word in words if word not in own}

    @wraps(operator)
    def declare(*args: Any, **kwargs: Any) -> Any:
        named = {renamed.get(word, word): value for word, value in kwargs.items()}
        given = dict(zip(own, args, strict=False)) | named
        if is_convolution and "out_dtype" not in given and getattr(given.get(own[0]), "dtype", None) != "float64":
            named["out_dtype"] = "float32"
        return operator(*args, **named)

    return declare


def _conv2d_transpose_nchw(
    data: Tensor,
    kernel: Tensor,
    stride: Any,
    padding: Any,
    out_dtype: str | None = None,
    output_padding: Any = 0,
    groups: int = 1,
) -> Tensor:
    return topi.nn.group_conv2d_transpose_nchw(data, kernel, stride, padding, out_dtype, output_padding, groups)


def _argsort(data: Tensor, *args: Any, ret_type: str = "indices", **kwargs: Any) -> Any:
    """Call `argsort`, which for a target has `ret_type`, and has `valid_count` only in TVM's earlier versions."""
    if args and not isinstance(args[0], Tensor | None):
        args, ret_type = (None, *args[:3]), (*args[3:], ret_type)[0]
    check_choice("ret_type", ret_type, ["indices", "both"])
    if ret_type == "indices":
        return topi.argsort(data, *args, **kwargs)
    given = dict(zip(("valid_count", "axis", "is_ascend", "dtype"), args, strict=False)) | kwargs
    if given.pop("valid_count", None) is not None:
        raise ExpressionError('argsort cannot give "both" with a valid_count', fix="gather the values by the positions")
    return topi.topk(data, 0, ret_type="both", **{"is_ascend": True, "dtype": "float32", **given})


def schedule_injective_from_existing(sch: Schedule, out: Tensor) -> Schedule:
    """Spread one stage of a schedule over the cores of the CPU, or over threads if the current target is a GPU."""
    stage, target = sch[out], Target.current()
    if target is not None and is_gpu_current():
        block, thread = stage.split(stage.fuse(*stage.op.axis), min(target.max_num_threads, 256))
        stage.bind(block, thread_axis("blockIdx.x"))
        stage.bind(thread, thread_axis("threadIdx.x"))
    elif stage.op.axis:
        *rows, columns = stage.op.axis
        outer, lanes = stage.split(columns, 16)
        stage.parallel(stage.fuse(*rows) if rows else outer)
        stage.vectorize(lanes)
    return sch

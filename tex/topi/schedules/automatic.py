"""TVM has a schedule function for each operator. Here one scheduler, that of `tex.jit`, serves nearly all."""

from __future__ import annotations

from tex.autoschedule.schedule import plan_for
from tex.runtime.backends.cuda.devices import real_device
from tex.schedule.schedule import Schedule, TensorsOrOps, create_schedule
from tex.schedule.tensor_cores import refusal
from tex.target.target import Target
from tex.te.tensor import Tensor

_OPERATORS = """
    injective elemwise broadcast reduce softmax extern concatenate dense dense_pack batch_matmul
    pool adaptive_pool global_pool conv1d_ncw conv1d_nwc conv1d_transpose_ncw conv2d_nhwc conv2d_hwcn conv2d_NCHWc
    conv2d_transpose_nchw conv3d_ncdhw conv3d_ndhwc depthwise_conv2d_nchw depthwise_conv2d_nhwc group_conv2d_nchw
    group_conv2d_nhwc roi_pool roi_align batch_norm sort argsort topk scatter sparse_dense deformable_conv2d_nchw
    deformable_conv2d_nhwc
"""
NAMES = [f"schedule_{operator}" for operator in _OPERATORS.split()]


def is_gpu_current() -> bool:
    target = Target.current()
    return target is not None and target.kind.device != "cpu"


def _outputs(outs: TensorsOrOps) -> list[Tensor]:
    return [op.output(0) for op in create_schedule(outs).outputs]


def _scheduled(outs: TensorsOrOps, is_gpu: bool) -> Schedule:
    """Outside any target, a GPU's schedule may yet be built for any, so it asks no more than OpenCL has."""
    target = Target.current() if is_gpu_current() == is_gpu else None
    return plan_for(_outputs(outs), target or Target("opencl" if is_gpu else "c")).schedule


def for_tensor_cores(outs: TensorsOrOps) -> Schedule:
    """Schedule a graph with its product on tensor cores, even where plain ones would be quicker.

    Outside any target, that is for this machine's GPU. With none, it suits every GPU that has tensor cores.
    """
    current, outputs = Target.current(), _outputs(outs)
    unnamed = "cuda" if real_device(0) else "cuda -max_shared_memory_per_block=65536"
    target = current if current is not None and current.kind.device == "cuda" else Target(unnamed)
    knobs = [name for name in plan_for(outputs, target).choices.knobs if name.endswith(".tensor_cores")]
    if not knobs:
        why = (
            "they need several rows, columns and terms, of floats of up to 32 bits or of bytes that are summed as int32"
        )
        raise refusal(outputs[0].name, f"{why}; and sm_75, or sm_80 for bfloat16 and float32", "use the plain schedule")
    return plan_for(outputs, target, config=dict.fromkeys(knobs, True)).schedule


def for_cpu(outs: TensorsOrOps, layout: object = None) -> Schedule:
    """Schedule any graph for the CPU, as `tex.jit` would.

    Args:
        outs: the tensors to compute.
        layout: what TVM's schedules of pooling are told; it has no effect.
    """
    return _scheduled(outs, is_gpu=False)


def for_gpu(outs: TensorsOrOps, layout: object = None) -> Schedule:
    """Schedule any graph for a GPU, as `tex.jit` would.

    Args:
        outs: the tensors to compute.
        layout: what TVM's schedules of pooling are told; it has no effect.
    """
    return _scheduled(outs, is_gpu=True)


def for_current_target(outs: TensorsOrOps, layout: object = None) -> Schedule:
    """Schedule any graph for the current target, as `tex.jit` would.

    Args:
        outs: the tensors to compute.
        layout: what TVM's schedules of pooling are told; it has no effect.
    """
    return _scheduled(outs, is_gpu_current())

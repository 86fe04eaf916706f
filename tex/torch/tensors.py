"""PyTorch's tensors and sizes, in tex's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tex.base.extras import need
from tex.dtype import PAIRS, SCALAR_TYPES, DType
from tex.errors import ArgumentError, skip_frames_of
from tex.frontend.operators.calls import TensorSpec
from tex.frontend.operators.functions import Specs
from tex.runtime.devices.device import Device, cpu
from tex.runtime.devices.views import View
from tex.runtime.ndarray import NDArray

torch = need("torch", "torch", "tex.torch")
skip_frames_of(torch)

TORCH_DTYPES = {dtype: getattr(torch, dtype) for dtype in SCALAR_TYPES}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_CPU = cpu()
_STAND_IN = 840  # which every number up to 8 divides


def dtype_of(dtype: Any) -> DType:
    if dtype not in _DTYPES and dtype.is_complex:
        line = "torch.view_as_complex(op(torch.view_as_real(z.resolve_conj())))"
        what = f"tex takes {dtype} only as pairs: write {line}"  # torch.compile quotes no more than this
        raise ArgumentError(what, fix=f"write the definition for {PAIRS}", kind="not-supported")
    if dtype not in _DTYPES:
        raise ArgumentError(f"tex has no dtype {dtype}", fix=f"convert the tensor to one of {', '.join(SCALAR_TYPES)}")
    return _DTYPES[dtype]


def specs_of(tensors: Sequence[Any], size: Callable[[Any], Any] = int) -> Specs:
    return tuple([TensorSpec(tuple(map(size, x.shape)), dtype_of(x.dtype)) for x in tensors])


def example(size: Any) -> int:
    """What the size is in the call that is being traced, without fixing it. One that depends on data has no value."""
    if isinstance(size, int) or size.node.has_hint():
        return size if isinstance(size, int) else int(size.node.hint)
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, _STAND_IN)))


def device_of(tensors: Sequence[Any]) -> str:
    """Name the one device of these tensors. One with no memory has the shapes that it would have on the CPU."""
    if len(devices := {x.device: None for x in tensors}) > 1:
        what = f"the tensors are on several devices: {', '.join(map(str, devices))}"
        raise ArgumentError(what, fix="move them to one, with .to(device)", kind="argument-mismatch")
    if (kind := tensors[0].device.type) not in ("cpu", "cuda", "meta"):
        raise ArgumentError(
            f"tex cannot run on PyTorch's device {kind}", fix="use the CPU or CUDA", kind="not-supported"
        )
    return "cuda" if kind == "cuda" else "cpu"


def shared(tensor: Any, order: Sequence[int]) -> Any:
    """A tensor's memory, with its dimensions in an order. After `.numpy()` the tensor could never be resized."""
    if not tensor.is_cpu:
        return tensor.detach().permute(order)
    return NDArray(view_of(tensor, order, _CPU))


def view_of(tensor: Any, order: Sequence[int], device: Device) -> View:
    dtype, shape = dtype_of(tensor.dtype), tuple([tensor.shape[d] for d in order])
    strides = tuple([tensor.stride(d) * dtype.itemsize for d in order])
    return View(tensor.data_ptr(), dtype, shape, strides, device, False, tensor)


def elements_of(tensor: Any) -> Any:
    """Copy a tensor's elements to a NumPy array, if it has any."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        return None
    dtype = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy(force=True)

"""New arrays on a GPU for a call to fill. They may have the memory of arrays that its stream still works on."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tex.dtype import DType
from tex.runtime.backends.cuda.memory import block_size
from tex.runtime.devices.device import Device
from tex.runtime.devices.views import View, compact_layout, compact_strides
from tex.runtime.ndarray import NDArray, empty

if TYPE_CHECKING:
    from tex.runtime.backends.cuda.launcher import NativeLauncher


class ResultLayout:
    """All that is the same in the results of each call, which takes far longer to work out than a launch."""

    def __init__(self, shape: Sequence[int], dtype: DType, device: Device) -> None:
        shape, dtype = (*shape, *dtype.lane_shape), dtype.element
        strides, nbytes = compact_strides(shape, dtype.itemsize), math.prod(shape) * dtype.itemsize
        if max(nbytes, *shape, *strides, 0) >> 62:
            empty(shape, dtype, device)  # which explains
        self._fields, self._size = (dtype, shape, strides, device, False), block_size(nbytes)
        self._packed = compact_layout(dtype, shape, device)

    def new_array(self, launcher: NativeLauncher) -> NDArray:
        block, array = launcher.pool.take(self._size, launcher.stream), NDArray.__new__(NDArray)
        array._view = View._make((block.address, *self._fields, block))
        array._record = block.address.to_bytes(8, sys.byteorder) + self._packed
        array._backend, array._last_stream, array._is_contiguous = launcher.backend, launcher.stream, True
        return array

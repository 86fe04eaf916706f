"""References in NumPy, to check kernels against. They share no code with the operators."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def conv2d_nchw_python(
    a_np: NDArray[Any], w_np: NDArray[Any], stride: Any, padding: Any, groups: int = 1, dilation: Any = 1
) -> NDArray[Any]:
    """What `topi.nn.conv2d_nchw` computes. Floats are summed in float64, and the result has the input's dtype."""
    (stride_y, stride_x), (step_y, step_x) = np.resize(stride, 2), np.resize(dilation, 2)
    reach = (np.array(w_np.shape[2:]) - 1) * (step_y, step_x) + 1
    if isinstance(padding, str):
        padding = [*(reach // 2), *((reach - 1) // 2)] if padding.upper() == "SAME" else 0
    top, left, bottom, right = np.resize(padding, 4)
    exact = np.float64 if a_np.dtype.kind == "f" else np.int64
    padded = np.pad(a_np.astype(exact), [(0, 0), (0, 0), (top, bottom), (left, right)])
    windows = sliding_window_view(padded, tuple(reach), (2, 3))[:, :, ::stride_y, ::stride_x, ::step_y, ::step_x]
    pairs = zip(np.split(windows, groups, axis=1), np.split(w_np.astype(exact), groups), strict=True)
    parts = [np.einsum("ncyxij,fcij->nfyx", x, w, optimize=True) for x, w in pairs]
    result: NDArray[Any] = np.concatenate(parts, axis=1).astype(a_np.dtype, order="C")
    return result

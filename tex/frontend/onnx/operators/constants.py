"""Operators whose results are known at import."""

from __future__ import annotations

import numpy as np

from tex.dtype import FLOAT32, INT64
from tex.frontend.onnx.folding import Array
from tex.frontend.onnx.operators.signatures import Floats, Ints, Number, Sizes, Translator
from tex.frontend.onnx.protos import dtype_of
from tex.frontend.onnx.sizes import as_hinted, larger, product
from tex.frontend.onnx.values import array_in, filled, fixed, folded, is_static, known, require, shape_of, tabled
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, Index, const
from tex.topi.tag import INJECTIVE


def constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    forms = [(value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)]
    given = [*filter(None, [value]), *(known(x, dtype=dtype) for x, dtype in forms if x is not None)]
    require(len(given) == 1, f"it must have one value, not {len(given)}")
    return given[0]


def constant_of_shape(shape: Sizes, *, value: Tensor | None = None) -> Tensor:
    for extent in shape:
        require(extent >= 0, f"{shape} is no shape")
    return filled(shape, 0, FLOAT32) if value is None else filled(shape, array_in(value), value.dtype)


def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    require(x.ndim == 2, f"it needs a matrix, not a tensor of shape {x.shape}")
    kind = dtype_of(dtype, "its result") if dtype else x.dtype
    return folded(compute(shape_of(x), lambda i, j: (j - i).equal(k).astype(kind), "T_eye", INJECTIVE))


def arange(start: Number, limit: Number, delta: Number, *, stash_type: int = 1) -> Tensor:
    """Make a range. Floats are stepped in float64, which is as wide as any `stash_type`."""
    if not any(isinstance(x, Expr) for x in (start, limit, delta)):
        return known(np.arange(start, limit, delta))
    if any(isinstance(x, float) and not x.is_integer() for x in (start, limit, delta)):
        fixed([start, limit, delta], "the length of a range of fractions")
    start, limit, delta = (x if isinstance(x, Expr) else int(x) for x in (start, limit, delta))
    span, step = (limit - start, delta) if as_hinted(delta >= 0) else (start - limit, -delta)
    require(step > 0, "its delta must not be 0")
    count = larger((span + step - 1) // step, 0)
    return compute([count], lambda i: Index(INT64, start + i * delta), "T_range", INJECTIVE)


def non_zero(x: Array) -> Tensor:
    return known(np.argwhere(x).T.astype("int64"))


def _of_sizes(sizes: Sizes, shape: Ints) -> Tensor:
    if is_static(sizes):
        return known(np.array(sizes, "int64").reshape(shape))
    return tabled([Index(INT64, x) if isinstance(x, Expr) else const(x, INT64) for x in sizes], shape, "T_shape")


def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = shape_of(x)[start:end]
    return _of_sizes(sizes, [len(sizes)])


def size(x: Tensor) -> Tensor:
    return _of_sizes([product(shape_of(x))], [])


OPERATORS: dict[str, Translator] = {
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "EyeLike": eye_like,
    "NonZero": non_zero,
    "Range": arange,
    "Shape": shape,
    "Size": size,
}

"""The operators that tex imports."""

from __future__ import annotations

from tex.frontend.onnx.operators import (
    constants,
    elementwise,
    indexing,
    movement,
    norms,
    products,
    reductions,
    resize,
    windows,
)

# Shapes are computed with these, so they are worked out at import wherever their operands are known.
FOLDED = elementwise.OPERATORS | movement.OPERATORS | indexing.OPERATORS | reductions.OPERATORS

TRANSLATORS = FOLDED | constants.OPERATORS | products.OPERATORS | windows.OPERATORS | norms.OPERATORS | resize.OPERATORS

# These are replaced by the functions that the standard defines them as.
DEFINED = {"Attention", "CenterCropPad", "GeGLU", "MeanVarianceNormalization", "RotaryEmbedding", "SwiGLU"}

SUPPORTED = {*TRANSLATORS, *DEFINED, "If"}

"""`out_shape` and `out_dtype`: what they say of one call's outputs, and whether the body agrees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import normalize
from tex.dtype import DType, as_dtype
from tex.errors import OperatorError
from tex.frontend.custom.calls import Call
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, IntImm
from tex.tir.indices import as_list, as_shape


class Layouts(NamedTuple):
    """An entry for each output. What the user has not declared is None."""

    shapes: list[list[Expr]] | None
    dtypes: list[DType] | None

    @staticmethod
    def of(outputs: Sequence[Tensor]) -> Layouts:
        return Layouts([x.shape for x in outputs], [x.dtype for x in outputs])

    def check(self, outputs: Sequence[Tensor], name: str) -> None:
        for role, entries in (("out_shape", self.shapes), ("out_dtype", self.dtypes)):
            if entries is not None and len(entries) != len(outputs):
                raise OperatorError(f"{name} has {len(outputs)} output(s), but its {role} gives {len(entries)}")
        for place, (x, shape) in enumerate(zip(outputs, self.shapes or (), strict=False)):
            if len(shape) != x.ndim or not all(map(_are_equal, shape, x.shape)):
                what = f"output {place} of {name} has the shape {x.shape}, but its out_shape gives {shape}"
                raise OperatorError(what, fix="mend out_shape, or leave it out")
        for place, (x, dtype) in enumerate(zip(outputs, self.dtypes or (), strict=False)):
            if dtype is not x.dtype:
                what = f"output {place} of {name} is {x.dtype}, but its out_dtype gives {dtype}"
                raise OperatorError(what, fix="mend out_dtype, or leave it out")


def declared_layouts(call: Call, out_shape: Any, out_dtype: Any) -> Layouts:
    """A function is given each shape as a tuple, of Python's ints where those are known."""
    shapes = [tuple(int(x) if isinstance(x, IntImm) else x for x in tensor.shape) for tensor in call.inputs]
    dtypes = [tensor.dtype for tensor in call.inputs]

    def answer(given: Any, role: str, values: Sequence[Any]) -> Any:
        if isinstance(given, list | tuple):
            return [answer(part, role, values) for part in given]
        if not callable(given) or isinstance(given, type):  # np.float32 is a value
            return given
        if (result := call.ask(given, role, values)) is None:
            raise OperatorError(f"the {role} of {call.name} returns nothing")
        return result

    shape, dtype = answer(out_shape, "out_shape", shapes), answer(out_dtype, "out_dtype", dtypes)
    is_several = isinstance(shape, list | tuple) and any(isinstance(x, list | tuple) for x in shape)
    each = shape if is_several else [shape]
    extents = None if shape is None else [as_shape(x, f"an output of {call.name}") for x in each]
    elements = None if dtype is None else [*map(as_dtype, as_list(dtype))]
    if extents is not None and elements is not None and len(extents) != len(elements):
        raise OperatorError(
            f"the out_shape of {call.name} gives {len(extents)} output(s), and its out_dtype {len(elements)}",
            fix="for several outputs, each is a tuple with an entry for each",
        )
    return Layouts(extents, elements)


def _are_equal(a: Expr, b: Expr) -> bool:
    return normalize(a - b, Facts()).value == 0

"""An operator on TensorFlow's tensors: run at once, or as a node of a graph that calls back into Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tex.base.extras import need
from tex.dtype import INT32, SCALAR_TYPES, as_dtype
from tex.errors import ArgumentError, skip_frames_of
from tex.frontend.operators.calls import TensorSpec
from tex.frontend.operators.functions import Gradient, Specs, TensorFunction
from tex.frontend.operators.sizes import Dimension
from tex.frontend.operators.variants import is_about_width
from tex.frontend.operators.versions import Forward
from tex.runtime.ndarray import NDArray, empty, from_dlpack
from tex.tir.expr import SizeVar

tf = need("tensorflow", "tensorflow", "tex.tensorflow")
skip_frames_of(tf)

_STAND_INS = 840, 1  # for sizes that are unknown. Every number up to 8 divides the first


def specs_of(tensors: Sequence[Any], unknown: Callable[[], Any]) -> Specs:
    for x in tensors:
        if x.dtype.name not in SCALAR_TYPES:
            fix = f"convert the tensor to one of {', '.join(SCALAR_TYPES)}"
            pairs = "pass it as pairs: tf.stack([tf.math.real(z), tf.math.imag(z)], -1)"
            raise ArgumentError(f"tex has no dtype {x.dtype.name}", fix=pairs if x.dtype.is_complex else fix)
        if x.shape.rank is None:
            raise ArgumentError("a tensor's number of dimensions is unknown", fix="state it with tf.ensure_shape")
    return tuple(
        TensorSpec(tuple(unknown() if n is None else n for n in x.shape), as_dtype(x.dtype.name)) for x in tensors
    )


def elements_of(tensor: Any) -> Any:
    """Give a tensor's elements as a NumPy array. In a graph, only a constant has any."""
    return None if (value := tf.get_static_value(tensor)) is None else np.asarray(value)


def computed(operator: TensorFunction, tensors: Sequence[Any]) -> list[Any]:
    """Compute the outputs, through which no gradient flows."""
    if tf.executing_eagerly():
        specs_of(tensors, int)  # which refuses what DLPack could not hold
        with tf.device("CPU"):
            arrays = [from_dlpack(tf.experimental.dlpack.to_dlpack(tf.identity(x))) for x in tensors]
        return [tf.experimental.dlpack.from_dlpack(x.__dlpack__()) for x in _run(operator, arrays)]
    outputs = _traced_outputs(operator, tensors)
    dtypes = [tf.as_dtype(str(x.dtype)) for x in outputs]

    def node(*arrays: Any) -> list[Any]:
        results = _run(operator, [from_dlpack(np.asarray(x, order="C")) for x in arrays])
        return [np.asarray(x).view(dtype.as_numpy_dtype) for x, dtype in zip(results, dtypes, strict=True)]

    results = tf.numpy_function(node, [*map(tf.stop_gradient, tensors)], dtypes, stateful=False)
    return [tf.stop_gradient(tf.ensure_shape(result, x.shape)) for result, x in zip(results, outputs, strict=True)]


def _run(operator: TensorFunction, arrays: Sequence[NDArray]) -> list[NDArray]:
    kernel = operator.kernel(tuple(TensorSpec(x.shape, x.dtype) for x in arrays), "cpu")
    results = [empty(x.shape, x.dtype) for x in kernel.outputs]
    kernel.run(arrays, results, operator.options, are_on_host=True)
    return results


def _traced_outputs(operator: TensorFunction, tensors: Sequence[Any]) -> Sequence[TensorSpec]:
    """Describe the outputs of a node. A size is None where it depends on one that is unknown."""
    examples, outputs = _example_outputs(operator, tensors)
    unknown = [(t, d) for t, x in enumerate(tensors) for d, n in enumerate(x.shape) if n is None]
    if not unknown:
        return outputs
    if type(operator) is Gradient:
        return operator.outputs(specs_of(tensors, lambda: None), "cpu")
    # If the definition has refused the first stand-in, an unknown size may have to be one that is known.
    ways = [unknown] + [[x for x in unknown if x != y] for y in unknown if examples[y[0]].shape[y[1]] not in _STAND_INS]
    shapes = next(filter(None, (_known_shapes(operator, examples, x) for x in ways)), None)
    return [x._replace(shape=shapes[n] if shapes else (None,) * len(x.shape)) for n, x in enumerate(outputs)]


def _known_shapes(operator: TensorFunction, examples: Specs, unknown: Sequence[Dimension]) -> list[Any] | None:
    """Find the outputs' shapes from a graph that serves any size in the unknown dimensions, if there is one."""
    if not isinstance(operator, Forward):
        return None
    symbols = {x: x for x in unknown}
    kernel = operator.general(examples, "cpu", symbols, may_join=False) or operator.kernel(examples, "cpu")
    is_open = all(kernel.graph.tensors[t].shape[d].variables for t, d in unknown)
    if not is_open or not all(map(is_about_width, kernel.conditions)):
        return None
    given = [
        [SizeVar("n", INT32) if (t, d) in symbols else n for d, n in enumerate(x.shape)] for t, x in enumerate(examples)
    ]
    shapes = kernel.graph.sizes.of_outputs(kernel.arguments(given))
    return [tuple(n if isinstance(n, int) else None for n in shape) for shape in shapes]


def _example_outputs(operator: TensorFunction, tensors: Sequence[Any]) -> tuple[Specs, Sequence[TensorSpec]]:
    """Describe the outputs at the first size that suits all the unknown ones. It may have to match a known one."""
    known, refusals = [n for x in specs_of(tensors, int) for n in x.shape if n], []
    for specs in dict.fromkeys(specs_of(tensors, size.__int__) for size in (*_STAND_INS, *known)):
        try:
            return specs, operator.outputs(specs, "cpu")
        except Exception as error:  # the user's code may refuse a size in any way
            refusals.append(error)
    raise refusals[0]

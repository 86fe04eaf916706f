"""`tex.tensorflow.op`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tex.errors import ArgumentError
from tex.frontend.operators.calls import Forms, taken_apart
from tex.frontend.operators.inspection.examples import Example
from tex.frontend.operators.operator import FrameworkOp
from tex.tensorflow.gradients import applied
from tex.tensorflow.nodes import elements_of, specs_of, tf

if TYPE_CHECKING:
    from tex.tune.result import Result

as_written = tf.autograph.experimental.do_not_convert  # or tf.function would rewrite the compiler's own control flow


class TensorFlowOp(FrameworkOp):
    """Make a differentiable operator of TensorFlow from a definition.

    It takes tensors and constants, and returns a tensor or a tuple of them. With options alone it gives a decorator.

    Args:
        definition: a function of `te.Tensor`s and constants, an einstein text or program, or what `tex.jit` returns.
            Or it is a schedule, a pair of a schedule and its arguments, or a function that returns such a pair.
        args: the arguments of the schedule, if `definition` is one.
        target: what to build for. By default it is "c".
        name: what messages and generated code call it, by default the definition's.
        checked: whether to test indices as the kernel runs, as in `tex.jit`.
        winograd: whether convolutions may use Winograd's algorithm, as in `tex.jit`.
        dynamic: which sizes vary, so that one build serves them all: True for all, or the dimensions of each argument,
            as in `{"x": [0, 2]}`. By default those that change do. False builds for each size and each float.
    """

    @as_written  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **named: Any) -> Any:
        tensors, forms = self.taken_apart(args, named)
        results = applied(self.operator(forms), tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def tune(self, trials: int, /, *args: Any, **named: Any) -> list[Result]:
        """Tune this call, and the gradient of its `tf.Variable`s, and commit the results.

        Args:
            trials: how many schedules to measure for each kernel.
            args: the arguments of the call.
            named: its named arguments.
        """
        (tensors, forms), wanted = self.taken_apart(args, named), _trainable(args, named)
        specs = specs_of(tensors, refuse_to_tune)
        return self._tune(forms, specs, "cpu", [*map(elements_of, tensors)], trials, wanted)

    def _example(self, args: tuple[Any, ...], named: dict[str, Any]) -> Example:
        tensors, forms = self.taken_apart(args, named)
        elements = [*map(elements_of, tensors)]
        return Example(self.operator(forms), specs_of(tensors, int), "cpu", elements, _trainable(args, named))

    def taken_apart(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[list[Any], Forms]:
        given, forms = taken_apart(args, named, is_tensor, lambda x: x)
        if others := [x for x in given if isinstance(x, tf.SparseTensor | tf.RaggedTensor)]:
            what = f"tex takes dense tensors, not a {type(others[0]).__name__}"
            raise ArgumentError(what, fix="convert it with tf.sparse.to_dense or .to_tensor()", kind="not-supported")
        if not (tensors := [*map(tf.convert_to_tensor, given)]):
            what = f"{self.__name__} was given none of TensorFlow's tensors"
            fix = "in a Keras model, call it inside a layer, such as keras.layers.Lambda"
            raise ArgumentError(what, fix=fix, kind="argument-mismatch")
        if self.definition.takes_scalars_as_vectors:
            tensors = [tf.reshape(x, [1]) if x.shape.rank == 0 else x for x in tensors]
        return tensors, forms


def _trainable(args: tuple[Any, ...], named: dict[str, Any]) -> tuple[int, ...]:
    given, _ = taken_apart(args, named, is_tensor, lambda x: x)
    return tuple(n for n, x in enumerate(given) if getattr(x, "trainable", False) and x.dtype.is_floating)


def is_tensor(x: Any) -> bool:
    return isinstance(x, np.ndarray) or tf.is_tensor(x)


def refuse_to_tune() -> NoReturn:
    raise ArgumentError(
        "a call with unknown sizes cannot be tuned", fix="tune it on tensors of the sizes that will come"
    )

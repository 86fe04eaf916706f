"""Derivatives, backward and forward, for only the inputs that need them.

A custom gradient is not told which those are. So the outputs take a way past the inputs that a tape is seen to watch,
whose gradients share their work, and a way past each other input. The ways join again, and TensorFlow follows only
those that it needs.

outputs ─┬─ past w and b ─┬─► results
         └─ past x ───────┘
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tex.base.extras import need
from tex.frontend.operators.functions import TensorFunction
from tex.frontend.operators.graphs import Places
from tex.frontend.operators.versions import Forward
from tex.tensorflow.nodes import computed, specs_of, tf

_record = need("tensorflow.python.eager.record", "tensorflow", "tex.tensorflow")

Quick = Callable[[dict[int, Any]], list[Any]]  # from the heads to gradients, through what the forward pass has saved


def applied(operator: TensorFunction, tensors: Sequence[Any], outputs: list[Any] | None = None) -> list[Any]:
    """Call an operator, or give its derivatives to `outputs` that have been computed in another way."""
    if not tf.executing_eagerly():  # a gradient's own gradient is another graph, which can capture only from this one
        tensors = [*map(tf.identity, tensors)]
    places = [n for n, x in enumerate(tensors) if x.dtype.is_floating]
    watched, quick = tuple(n for n in places if _record.should_record_backprop([tensors[n]])), None
    with _record.stop_recording():
        if isinstance(operator, Forward) and watched and all(x.shape.is_fully_defined() for x in tensors):
            outputs, quick = _saving(operator, tensors, watched)
        outputs = computed(operator, tensors) if outputs is None else outputs
    floats = {n: x for n, x in enumerate(outputs) if x.dtype.is_floating}
    groups = {watched: quick} | {(n,): None for n in places if n not in watched}
    if ways := [_past(group, operator, tensors, floats, own) for group, own in groups.items() if floats and group]:
        floats = dict(zip(floats, _joined(ways) if len(ways) > 1 else ways[0], strict=True))
    return [floats.get(n, x) for n, x in enumerate(outputs)]


def _saving(operator: TensorFunction, tensors: Sequence[Any], wanted: Places) -> tuple[list[Any], Quick | None]:
    """Compute the outputs, and keep what the gradients of the `wanted` inputs had better not compute again."""
    saving = operator.saving(wanted, True)
    graph, results = saving.graph(specs_of(tensors, int), "cpu"), computed(saving, tensors)
    saved = [results[n] for n in graph.kept]

    def quick(heads: dict[int, Any]) -> list[Any]:
        resumed = saving.resumed(wanted, tuple(heads), saved=len(saved))
        shaped = (tf.ensure_shape(x, results[n].shape) for n, x in heads.items())
        with _record.stop_recording():
            grads = computed(resumed, [*tensors, *shaped, *saved])
            return [tf.broadcast_to(x, tensors[n].shape) for n, x in zip(wanted, grads, strict=True)]

    return results[: graph.count], quick if saved else None


def _past(
    places: Places, operator: TensorFunction, tensors: Sequence[Any], outputs: dict[int, Any], quick: Quick | None
) -> list[Any]:
    """Copy the outputs, so that they vary with the tensors in those places."""

    def backward(*heads: Any) -> list[Any]:
        used = {n: tf.convert_to_tensor(x) for n, x in zip(outputs, heads, strict=True) if x is not None}
        if not used:
            return [None] * len(places)
        return applied(
            operator.gradient(places, tuple(used)), [*tensors, *used.values()], quick(used) if quick else None
        )

    def forward(*tangents: Any) -> list[Any]:
        moved = {n: x for n, x in zip(places, tangents, strict=True) if x is not None}
        return applied(operator.tangent(tuple(moved)), [*tensors, *moved.values()])

    return _derived([*outputs.values()], [tensors[n] for n in places], backward, forward)


def _joined(ways: Sequence[list[Any]]) -> list[Any]:
    count = len(ways[0])

    def backward(*heads: Any) -> list[Any]:
        """Give each way a copy, since TensorFlow transposes a gradient wrongly if it has one tensor twice."""
        return [None if x is None else tf.identity(x) for x in heads * len(ways)]

    def forward(*tangents: Any) -> list[Any]:
        return [tf.add_n(tangents[n::count]) for n in range(count)]

    return _derived(ways[0], [x for way in ways for x in way], backward, forward)


def _derived(
    values: list[Any], inputs: list[Any], backward: Callable[..., list[Any]], forward: Callable[..., list[Any]]
) -> list[Any]:
    """Make copies of `values` that have these derivatives.

    `custom_gradient` gives them to the graph. Tapes and accumulators are told directly, as it would give an accumulator
    in a graph zeros.
    """
    with _record.stop_recording():
        results = list(tf.custom_gradient(lambda *_: (values, backward))(*inputs))
    _record.record_operation("tex", results, inputs, backward, forward)
    return results

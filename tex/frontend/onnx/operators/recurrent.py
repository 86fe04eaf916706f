"""Recurrent layers. Each direction is one of topi's, with its share of every operand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tex.frontend.onnx.operators.signatures import Floats, Translator
from tex.frontend.onnx.values import require
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import choose, sigmoid, tanh
from tex.tir.expr import Expr
from tex.topi.ops.movement import transpose
from tex.topi.ops.nn import activations as functions
from tex.topi.ops.nn.recurrent import Activation, Steps, Weights
from tex.topi.ops.operands import check_choice, check_rank, check_shape, clamp, replaced

_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _affine(x: Expr, alpha: float = 1.0, beta: float = 0.0) -> Expr:
    return alpha * x + beta


def _scaled_tanh(x: Expr, alpha: float = 1.0, beta: float = 1.0) -> Expr:
    return alpha * tanh(beta * x)


# Each function with the parameters that it takes, which have their defaults once a node's lists run out.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], Sequence[str]]] = {
    "affine": (_affine, ["alpha", "beta"]),
    "elu": (functions.elu, ["alpha"]),
    "hardsigmoid": (functions.hard_sigmoid, ["alpha", "beta"]),
    "leakyrelu": (functions.leaky_relu, ["alpha"]),
    "relu": (functions.relu, []),
    "scaledtanh": (_scaled_tanh, ["alpha", "beta"]),
    "sigmoid": (sigmoid, []),
    "softplus": (functions.softplus, []),
    "softsign": (functions.softsign, []),
    "tanh": (tanh, []),
    "thresholdedrelu": (functions.thresholded_relu, ["alpha"]),
}


def _activations(names: Sequence[str], **parameters: Floats) -> Iterator[Activation]:
    """Yield the functions, each of which takes the next alpha and the next beta if it has a use for them."""
    left = {key: list(values) for key, values in parameters.items()}
    for name in map(str.lower, names):
        check_choice("activation", name, _ACTIVATIONS)
        function, keys = _ACTIVATIONS[name]
        yield partial(function, **{key: left[key].pop(0) for key in keys if left[key]})


def _clipped(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(clamp(x, -limit, limit))


def _share(x: Tensor, direction: int, axis: int = 0) -> Tensor:
    return compute(replaced(x.shape, axis), lambda *i: x(*i[:axis], direction, *i[axis:]), f"{x.name}.{direction}")


def _pieces(x: Tensor | None, direction: int, count: int) -> list[Tensor | None]:
    """Cut a direction's row into equal pieces."""

    def piece(x: Tensor, n: int) -> Tensor:
        size = x.shape[1] // count
        return compute([size], lambda i: x[direction, n * size + i], f"{x.name}.{direction}.{n}")

    return [None if x is None else piece(x, n) for n in range(count)]


def _layer(name: str, gates: int, defaults: Sequence[str]) -> Translator:
    def translate(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        cells: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        activation_alpha: Floats = (),
        activation_beta: Floats = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Tensor]:
        check_choice("direction", direction, _REVERSALS)
        check_rank(name, x, "[steps, batch, inputs]")
        check_rank(name, r, "[directions, gates × units, units]")
        x, count = transpose(x, (1, 0, 2)) if layout else x, len(_REVERSALS[direction])
        units, side = r.shape[2] if hidden_size is None else hidden_size, int(bool(layout))
        final: list[Any] = [x.shape[1], count, units] if layout else [count, x.shape[1], units]
        shapes: list[list[Any]] = [
            [count, gates * units, x.shape[2]],
            [count, gates * units, units],
            [count, 2 * gates * units],
        ]
        for operand, shape in zip(
            (w, r, bias, hidden, cells, peepholes), (*shapes, final, final, [count, 3 * units]), strict=True
        ):
            if operand is not None:
                check_shape(name, operand, shape)
        every = [*_activations(activations or [*defaults] * count, alpha=activation_alpha, beta=activation_beta)]
        require(len(every) >= count * len(defaults), f"it needs {len(defaults)} activation(s) for each direction")
        require(clip is None or clip >= 0, f"its clip is {clip}")

        def states_of(d: int, steps: Steps) -> list[Tensor]:
            weights = Weights(_share(w, d), _share(r, d), *_pieces(bias, d, 2))
            own = every[d * len(defaults) :][: len(defaults)]
            own[:2] = (_clipped(f, clip) for f in own[:2])  # the third is of the cells, which are never clipped
            first = [None if state is None else _share(state, d, side) for state in (hidden, cells)]
            if name == "lstm":
                i, o, f = _pieces(peepholes, d, 3)
                return steps.lstm(weights, own, first, "IOFG", (i, f, o), is_coupled=bool(input_forget))
            if name == "gru":
                return steps.gru(weights, own, first[0], bool(linear_before_reset))
            return steps.rnn(weights, own[0], first[0])

        directions = [Steps(name, x, reverse, lengths) for reverse in _REVERSALS[direction]]
        states = [states_of(d, steps) for d, steps in enumerate(directions)]

        def output(t: Expr, d: Expr, b: Expr, i: Expr) -> Expr:
            return choose(d, [steps.output(own[0], t, b, i) for steps, own in zip(directions, states, strict=True)])

        def last(rows: Sequence[Tensor]) -> Tensor:
            def rule(*i: Expr) -> Expr:
                return choose(
                    i[side], [steps.last(own, i[1 - side], i[2]) for steps, own in zip(directions, rows, strict=True)]
                )

            return compute(final, rule, f"{name}_last")

        outputs = compute([x.shape[0], count, x.shape[1], units], output, f"{name}_outputs")
        return [transpose(outputs, (2, 0, 1, 3)) if layout else outputs, *map(last, zip(*states, strict=True))]

    return translate


OPERATORS: dict[str, Translator] = {
    "GRU": _layer("gru", 3, ["Sigmoid", "Tanh"]),
    "LSTM": _layer("lstm", 4, ["Sigmoid", "Tanh", "Tanh"]),
    "RNN": _layer("rnn", 1, ["Tanh"]),
}

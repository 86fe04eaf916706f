"""Recurrent layers. The inputs' products for all steps come first, and a scan then takes the steps.

Row t of a state is its value after t steps, so row 0 is the initial one. Halves take all their steps in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tex.errors import ExpressionError
from tex.te.declare import compute, placeholder, reduce_axis
from tex.te.recurrence import scan
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import if_then_else, sigmoid, tanh
from tex.tir.api.reduction import sum
from tex.tir.expr import ZERO, Expr, const
from tex.tir.indices import as_list
from tex.topi.ops.operands import check_rank, check_shape, share, working_type

Activation = Callable[[Expr], Expr]
Rule = Callable[[Expr, Expr, Expr], Expr]  # of a row, a sequence of the batch, and a unit


class Weights(NamedTuple):
    """A layer's matrices, [gates × units, inputs] and [gates × units, outputs], and the bias of each."""

    given: Tensor
    recurrent: Tensor
    given_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None


class Steps:
    """The steps of a layer over `data` of [steps, batch, inputs]. Past its length, a sequence keeps its states."""

    def __init__(self, name: str, data: Tensor, reverse: bool = False, lengths: Tensor | None = None) -> None:
        check_rank(name, data, "[steps, batch, inputs]")
        self.name, self.data, self.reverse, self.lengths = name, data, reverse, lengths
        self.count, self.batch, _ = data.shape
        self.dtype = working_type(name, data)
        if lengths is not None:
            check_shape(name, lengths, [self.batch])

    def lstm(
        self,
        weights: Weights,
        activations: Sequence[Activation],
        first: Sequence[Tensor | None],
        order: str,
        peepholes: Sequence[Tensor | None] = (None, None, None),
        projection: Tensor | None = None,
        is_coupled: bool = False,
    ) -> list[Tensor]:
        """Give the hidden states and the cells, which start as `first`.

        `order` is that of the gates I, F, G and O in the weights, and the peepholes are those of I, F and O. If it
        `is_coupled`, a cell forgets as much as it lets in.
        """
        units, (f, g, h), holes = (
            self._units(weights, 4, projection),
            activations,
            dict(zip("IFO", peepholes, strict=True)),
        )
        for x in filter(None, peepholes):
            check_shape(self.name, x, [self.batch, units][-max(x.ndim, 1) :])
        Hidden, Cell = self._state("hidden", weights.recurrent.shape[1]), self._state("cell", units)
        given = self._given(weights)
        mixed = self._product("mixed", lambda t, b, k: Hidden[t - 1, b, k], weights.recurrent)

        def gate(letter: str, t: Expr, b: Expr, i: Expr, cell: Any = None) -> Expr:
            place = order.index(letter) * units + i
            total = given(t, b, place) + mixed[t, b, place]
            return (
                total if (hole := holes.get(letter)) is None else total + self._read(hole, *(b, i)[-hole.ndim :]) * cell
            )

        def remembered(t: Expr, b: Expr, i: Expr) -> Expr:
            old = Cell[t - 1, b, i]
            entering = f(gate("I", t, b, i, old))
            return (1 - entering if is_coupled else f(gate("F", t, b, i, old))) * old + entering * g(gate("G", t, b, i))

        def shown(t: Expr, b: Expr, i: Expr) -> Expr:
            return f(gate("O", t, b, i, cells[t, b, i])) * h(cells[t, b, i])

        cells = self._update(Cell, remembered)
        if projection is None:
            return self._scan([Hidden, Cell], first, [self._update(Hidden, shown), cells])
        projected = self._product("projected", compute(Cell.shape, shown, f"{self.name}_shown"), projection)
        return self._scan([Hidden, Cell], first, [self._update(Hidden, projected), cells])

    def gru(
        self, weights: Weights, activations: Sequence[Activation], first: Tensor | None, resets_product: bool
    ) -> list[Tensor]:
        """Give the states. The gates are those that update, reset and propose.

        The second scales the state on its way into the third, or if it `resets_product`, what comes of the state.
        """
        units, (f, g), bias = self._units(weights, 3), activations, weights.recurrent_bias
        Hidden, given = self._state("hidden", units), self._given(weights._replace(recurrent_bias=None))
        early = weights.recurrent if resets_product else self._rows(weights.recurrent, 0, 2 * units)
        mixed = self._product("mixed", lambda t, b, k: Hidden[t - 1, b, k], early)

        def gate(t: Expr, b: Expr, place: Expr) -> Expr:
            return f(given(t, b, place) + self._biased(mixed[t, b, place], bias, place))

        if not resets_product:
            reset = compute(Hidden.shape, lambda t, b, i: gate(t, b, units + i) * Hidden[t - 1, b, i], "gru_reset")
            late = self._product("proposed", reset, self._rows(weights.recurrent, 2 * units, units))

        def update(t: Expr, b: Expr, i: Expr) -> Expr:
            kept, place = gate(t, b, i), 2 * units + i
            if resets_product:
                own = gate(t, b, units + i) * self._biased(mixed[t, b, place], bias, place)
            else:
                own = self._biased(late[t, b, i], bias, place)
            return (1 - kept) * g(given(t, b, place) + own) + kept * Hidden[t - 1, b, i]

        return self._scan([Hidden], [first], [self._update(Hidden, update)])

    def rnn(self, weights: Weights, activation: Activation, first: Tensor | None) -> list[Tensor]:
        Hidden, given = self._state("hidden", self._units(weights, 1)), self._given(weights)
        mixed = self._product("mixed", lambda t, b, k: Hidden[t - 1, b, k], weights.recurrent)
        update = self._update(Hidden, lambda t, b, i: activation(given(t, b, i) + mixed[t, b, i]))
        return self._scan([Hidden], [first], [update])

    def output(self, rows: Tensor, place: Expr, b: Expr, i: Expr) -> Expr:
        """Read the state that comes of the input at a place, or 0 if its sequence is shorter."""
        return self._if_inside(place, b, rows[self.count - place if self.reverse else place + 1, b, i], 0)

    def last(self, rows: Tensor, b: Expr, i: Expr) -> Expr:
        """Read the state that a sequence ends with, or 0 if its length is 0."""
        return self._if_inside(ZERO, b, rows[self.count, b, i], 0)

    def _place(self, t: Expr) -> Expr:
        """Find the input from which row `t` is made."""
        return self.count - t if self.reverse else t - 1

    def _if_inside(self, place: Expr, b: Expr, value: Expr, otherwise: Any) -> Expr:
        return value if self.lengths is None else if_then_else(place < self.lengths[b], value, otherwise)

    def _units(self, weights: Weights, gates: int, projection: Tensor | None = None) -> Expr:
        """Check the shapes of the weights, and count the units."""
        check_rank(self.name, weights.given, "[gates × units, inputs]")
        rows = weights.given.shape[0]
        units = outputs = share(rows, gates, f"the {rows} rows of {weights.given.name} do not make {gates} gates")
        if projection is not None:
            check_rank(self.name, projection, "[outputs, units]")
            check_shape(self.name, projection, [outputs := projection.shape[0], units])
        for x, shape in zip(weights, ([rows, self.data.shape[2]], [rows, outputs], [rows], [rows]), strict=True):
            if x is not None:
                check_shape(self.name, x, shape)
        return units

    def _read(self, tensor: Tensor, *indices: Expr) -> Expr:
        return tensor(*indices).astype(self.dtype)

    def _biased(self, x: Expr, bias: Tensor | None, place: Expr) -> Expr:
        return x if bias is None else x + self._read(bias, place)

    def _rows(self, matrix: Tensor, start: Any, count: Expr) -> Tensor:
        return compute((count, matrix.shape[1]), lambda j, k: matrix[start + j, k], f"{self.name}_weights")

    def _state(self, name: str, width: Expr) -> Tensor:
        return placeholder((self.count + 1, self.batch, width), self.dtype, f"{self.name}_{name}")

    def _product(self, name: str, vector: Rule, matrix: Tensor, rows: Expr | None = None) -> Tensor:
        k = reduce_axis((0, matrix.shape[1]), "k")
        shape = self.count + 1 if rows is None else rows, self.batch, matrix.shape[0]
        return compute(
            shape, lambda t, b, j: sum(vector(t, b, k.var) * self._read(matrix, j, k.var), k), f"{self.name}_{name}"
        )

    def _given(self, weights: Weights) -> Rule:
        """Multiply all the inputs at once, and add the biases. The result is read by the rows of the states."""
        sums = self._product("inputs", lambda *i: self._read(self.data, *i), weights.given, self.count)

        def biased(t: Expr, b: Expr, j: Expr) -> Expr:
            return self._biased(self._biased(sums[t, b, j], weights.given_bias, j), weights.recurrent_bias, j)

        given = compute(sums.shape, biased, f"{self.name}_given")
        return lambda t, b, j: given[self._place(t), b, j]

    def _update(self, state: Tensor, rule: Rule) -> Tensor:
        def update(t: Expr, b: Expr, i: Expr) -> Expr:
            return self._if_inside(self._place(t), b, rule(t, b, i), state[t - 1, b, i])

        return compute(state.shape, update, f"{state.name}_next")

    def _scan(self, states: list[Tensor], first: Sequence[Tensor | None], updates: list[Tensor]) -> list[Tensor]:
        return as_list(scan([*map(self._init, states, first)], updates, states, name=self.name))

    def _init(self, state: Tensor, first: Tensor | None) -> Tensor:
        def rule(_: Expr, b: Expr, i: Expr) -> Expr:
            return const(0, self.dtype) if first is None else self._read(first, b, i)

        if first is not None:
            check_shape(self.name, first, state.shape[1:])
        return compute((1, *state.shape[1:]), rule, f"{state.name}_first")


def lstm(
    Xs: Tensor,
    Wi: Tensor,
    Wh: Tensor,
    Bi: Tensor | None = None,
    Bh: Tensor | None = None,
    h_init: Tensor | None = None,
    c_init: Tensor | None = None,
    proj: Tensor | None = None,
    p_i: Tensor | None = None,
    p_f: Tensor | None = None,
    p_o: Tensor | None = None,
    f_act: Activation = sigmoid,
    g_act: Activation = tanh,
    h_act: Activation = tanh,
    reverse: bool = False,
    weight_layout: str = "IFGO",
) -> tuple[Tensor, Tensor]:
    """Run a layer of long short-term memory, and return its hidden states and its cells after each step.

    Args:
        Xs: the inputs, [steps, batch, inputs].
        Wi: their weights, [4 × units, inputs].
        Wh: the weights of the hidden state, [4 × units, outputs]. Without `proj`, there is an output for each unit.
        Bi: a bias, [4 × units].
        Bh: a second one.
        h_init: the hidden state before the first step, [batch, outputs], or else zeros.
        c_init: likewise the cells, [batch, units].
        proj: a matrix from the units to the hidden state, [outputs, units].
        p_i: the weights with which the input gate sees the cells, [units] or [batch, units].
        p_f: likewise for the forget gate.
        p_o: likewise for the output gate.
        f_act: the function of those three gates.
        g_act: that of what enters the cells.
        h_act: that of what leaves them.
        reverse: whether the steps start with the last input. The results are still in the order of the steps.
        weight_layout: the order of the gates in the weights and the biases.
    """
    if not isinstance(weight_layout, str) or sorted(weight_layout) != sorted("IFGO"):
        what = f"the weight_layout of lstm must have the letters IFGO, not {weight_layout!r}"
        raise ExpressionError(what, fix="write each letter once, in the order of the gates", kind="unknown-name")
    steps, weights = Steps("lstm", Xs, reverse), Weights(Wi, Wh, Bi, Bh)
    hidden, cells = steps.lstm(weights, (f_act, g_act, h_act), (h_init, c_init), weight_layout, (p_i, p_f, p_o), proj)

    def after_each_step(rows: Tensor, name: str) -> Tensor:
        return compute((steps.count, *rows.shape[1:]), lambda t, b, i: rows[t + 1, b, i].astype(Xs.dtype), name)

    return after_each_step(hidden, "hidden_states"), after_each_step(cells, "cell_states")

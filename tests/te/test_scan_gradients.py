"""Gradients through `te.scan`, beside differences in float64."""

import numpy as np
import pytest

from tests.support.running import refused
from tests.te.test_gradients import check_gradient, floats, plain
from tex import te
from tex.te.autodiff.rules import with_gradient

T, N = 5, 3
X, W, Start = floats(T, N), floats(N, N, name="W"), floats(2, N, name="Start")
State, Other = floats(T, N, name="State"), floats(T, N, name="Other")
First = te.compute((1, N), lambda _, i: X[0, i] * 2, name="First")


def stage(rule, name="Next"):
    return te.compute((T, N), rule, name=name)


def summed(term, **options):
    k = te.reduce_axis((0, N), name="k")
    return te.sum(term(k), axis=k, **options)


def recurrent_layer():
    Mixed = stage(lambda t, i: summed(lambda k: State[t - 1, k] * W[k, i]), "Mixed")
    return [X, W], te.scan(First, stage(lambda t, i: te.tanh(Mixed[t, i] + X[t, i])), State)


def two_states_of_which_one_reads_the_other_update():
    Gate = stage(lambda t, i: summed(lambda k: State[t - 1, k] * W[k, i], init=X[t, i]), "Gate")
    Cell = stage(lambda t, i: te.sigmoid(Gate[t, i]) * Other[t - 1, i] + X[t, i], "Cell")
    Hidden = stage(lambda t, i: te.tanh(Cell[t, i]) * te.if_then_else(t > 1, Cell[t - 1, 0], Gate[t, i]), "Hidden")
    return [X, W], te.scan([First, First], [Hidden, Cell], [State, Other])[0]


def two_first_rows():
    return [X, Start], te.scan(Start, stage(lambda t, i: State[t - 1, i] * X[t, i] + State[t - 2, N - 1 - i]), State)


def no_first_row():
    Nothing = te.compute((0, N), lambda t, i: te.const(0, "float64"))
    return [X], te.scan(Nothing, stage(lambda t, i: te.if_then_else(t > 0, State[t - 1, i], 1) * X[t, i]), State)


def stages_that_make_sense_only_at_its_steps():
    Ratio = stage(lambda t, i: X[t, i] / X[t - 1, i], "Ratio")
    Size = stage(lambda t, i: te.log(Ratio[t, i] * State[t - 1, i] * State[t - 1, i]) * W[0, i], "Size")
    Next = stage(lambda t, i: Size[t, i] + te.if_then_else(t > 1, Size[t - 1, 0], 0))
    return [X, W], te.scan(First, Next, State)


def all_earlier_rows():
    Key = stage(lambda t, i: te.sin(State[t, i]) * W[0, i], "Key")
    k = te.reduce_axis((0, T), name="k")
    return [X, W], te.scan(First, stage(lambda t, i: te.sum(Key[k, i] * X[t, i], axis=k, where=k < t)), State)


def a_maximum_as_the_update():
    k = te.reduce_axis((0, N), name="k")
    return [X, W], te.scan(First, stage(lambda t, i: te.max(State[t - 1, k] + W[k, i] * X[t, k], axis=k)), State)


def a_state_of_integers_that_picks_rows():
    Pick = te.placeholder((T,), "int32", name="Pick")
    Moved = te.compute((T,), lambda t: (Pick[t - 1] + t) % N, name="Moved")
    Next = stage(lambda t, i: State[t - 1, i] * W[Moved[t], i])
    return [X, W], te.scan([First, te.compute((1,), lambda _: 0)], [Next, Moved], [State, Pick])[0]


def an_infinite_state_that_the_result_does_not_need():
    Endless = te.compute((1, N), lambda t, i: te.const(np.inf, "float64"))
    updates = [stage(lambda t, i, x=x: x[t - 1, i] * X[t, i]) for x in (State, Other)]
    return [X], te.scan([First, Endless], updates, [State, Other])[0]


def clamped_and_picked_reads_of_the_state():
    def rule(t, i):
        pick = (X[t, i] * N).astype("int32") % N
        return State[t - 1, te.max(i - 1, 0)] * State[t - 1, te.min(i + 1, N - 1)] + State[t - 1, pick] * W[0, i]

    return [X, W], te.scan(First, stage(rule), State)


def a_gradient_of_its_own_in_the_cell():
    Product = stage(lambda t, i: State[t - 1, i] * X[t, i], "Product")
    Sine = stage(lambda t, i: te.sin(Product[t, i]), "Sine")
    (Custom,) = with_gradient(
        "Sine", [Product], [Sine], lambda _, grads: [stage(lambda t, i: grads[0][t, i] * te.cos(Product[t, i]))]
    )
    return [X], te.scan(First, stage(lambda t, i: Custom[t, i] + 1), State)


def two_layers_that_share_an_input():
    inputs, Lower = recurrent_layer()
    Ones = te.compute((1, N), lambda t, i: te.const(1, "float64"))
    Upper = te.scan(Ones, stage(lambda t, i: Other[t - 1, i] * Lower[t, i] + X[t, i]), Other)
    return inputs, te.compute((N,), lambda i: Upper[T - 1, i])


RARE_CASES = [
    two_states_of_which_one_reads_the_other_update,
    no_first_row,
    stages_that_make_sense_only_at_its_steps,
    all_earlier_rows,
    a_maximum_as_the_update,
    a_state_of_integers_that_picks_rows,
    an_infinite_state_that_the_result_does_not_need,
    clamped_and_picked_reads_of_the_state,
    a_gradient_of_its_own_in_the_cell,
    two_layers_that_share_an_input,
]


@pytest.mark.parametrize(
    "case", [recurrent_layer, two_first_rows, *(pytest.param(x, marks=pytest.mark.thorough) for x in RARE_CASES)]
)
def test_gradients(case):
    check_gradient(*case())


@pytest.mark.parametrize("case", [recurrent_layer, two_first_rows])
@pytest.mark.thorough
def test_second_derivatives(case):
    inputs, Result = case()
    check_gradient(inputs, te.gradient(Result, inputs, stage(lambda t, i: te.cos(Result[t, i])))[0])


@pytest.mark.parametrize("length", [1, 4])
def test_a_symbolic_length(length):
    steps, n = te.var("steps"), te.var("n")
    A, H = floats(steps, n), floats(steps, n, name="H")
    Next = te.compute((steps, n), lambda t, i: te.sin(H[t - 1, i]) * A[t, i])
    check_gradient([A], te.scan(te.compute((1, n), lambda _, i: A[0, i]), Next, H), [(length, 2)], (length, 2))


def test_a_whole_jacobian():
    Products = te.scan(First, stage(lambda t, i: State[t - 1, i] * X[t, i]), State)
    x = np.random.default_rng(0).uniform(1, 2, (T, N))
    (got,) = plain([X], te.gradient(Products, [X]))(x, shapes=[(T, N, T, N)])
    want = np.einsum("ti,uj,tu,ij->tiuj", 2 * x.cumprod(0), 1 / x, np.tri(T), np.eye(N))
    np.testing.assert_allclose(got, want)


def test_a_stage_of_the_cell_is_no_input():
    Next = stage(lambda t, i: State[t - 1, i] * X[t, i])
    with refused("no-gradient", "exists only while"):
        te.gradient(te.scan(First, Next, State), [State])

"""What the automatic schedules make of scans: few launches, no stored states, and chunks where columns are few."""

import math

import numpy as np
import pytest

import tex
from tests.support.running import numbers, on_every_target
from tex import te
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.schedule import plan_for
from tex.target.target import Target
from tex.tir.queries.memory import buffers_allocated


def selective_scan(X, Delta, A, B, C):
    """It has its first row from the input, a stage for the decay, and a reader that transposes."""
    (steps, batch, channels), (_, states) = X.shape, A.shape
    State, k = te.placeholder((steps, batch, channels, states)), te.reduce_axis((0, states))
    Decay = te.compute(State.shape, lambda t, b, c, n: te.exp(Delta[t, b, c] * A[c, n]))
    Input = te.compute(State.shape, lambda t, b, c, n: Delta[t, b, c] * X[t, b, c] * B[t, b, n])
    Next = te.compute(State.shape, lambda t, *i: Decay(t, *i) * State(t - 1, *i) + Input(t, *i))
    States = te.scan(te.compute((1, *State.shape[1:]), Input), Next, State)
    Turned = te.compute((batch, channels, steps, states), lambda b, c, t, n: States[t, b, c, n])
    return te.compute(X.shape, lambda t, b, c: te.sum(Turned[b, c, t, k] * C[t, b, k], axis=k))


def scratch(inputs, outputs, target):
    body = tex.lower(plan_for(outputs, tex.target.Target(target)).schedule, [*inputs, *outputs])["main"].body
    return sum(math.prod(map(int, x.shape)) for x in buffers_allocated(body))


def test_a_function_of_the_weights_is_computed_before_the_steps():
    X, L = te.placeholder((steps := te.var("steps"), 21)), te.placeholder((21,))
    State = te.placeholder((steps + 1, 21))
    Next = te.compute(State.shape, lambda t, c: te.exp(-L[c]) * State[t - 1, c] + X[t - 1, c])
    H = te.scan(te.compute((1, 21), lambda t, c: 0.0), Next, State)
    func, rates = tex.jit([X, L], te.compute(X.shape, lambda t, c: H[t + 1, c])), np.linspace(0, 2, 21, dtype="float32")
    for count in (0, 1, 70):
        want = np.cumsum(np.exp(-np.outer(np.arange(count), rates)), 0)
        np.testing.assert_allclose(func(np.ones((count, 21), "float32"), rates), want, rtol=1e-5)
    assert "shared" in func.module.get_source()


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_a_selective_scan_stores_no_states_forward_or_backward(target):
    wide, narrow = (1000, 8, 2048), (1000, 8, 16)
    *inputs, Head = (te.placeholder(x) for x in (wide, wide, (2048, 16), narrow, narrow, wide))
    Y = selective_scan(*inputs)
    assert scratch(inputs, [Y], target) < 20_000
    assert scratch([*inputs, Head], te.gradient(Y, inputs, Head), target) < math.prod(wide) * 16 / 3


@on_every_target
def test_a_long_average_of_few_columns_runs_in_chunks(target):
    shape = (20_001 if target == "c" else 1_001, 2)
    X, State = te.placeholder(shape), te.placeholder(shape)
    Next = te.compute(X.shape, lambda t, i: State[t - 1, i] + 0.01 * (X[t, i] - State[t - 1, i]))
    func = tex.jit(X, te.scan(te.compute((1, 2), X), Next, State), "c -num-cores=8" if target == "c" else target)
    assert "in_chunks" in func.script()
    x = np.random.default_rng(0).random(shape, "float32")
    want = x.astype("float64")
    for t in range(1, len(x)):
        want[t] = 0.99 * want[t - 1] + 0.01 * x[t]
    np.testing.assert_allclose(func(x), want, rtol=1e-5)


def lstm(X, W, U):
    """PyTorch's LSTM without biases, for `X` of [steps, batch, size]."""
    steps, batch, size = X.shape
    Hidden, Cell = (te.placeholder((steps + 1, batch, size)) for _ in "hc")
    j, k = te.reduce_axis((0, size)), te.reduce_axis((0, size))
    Given = te.compute((steps, batch, 4 * size), lambda t, b, g: te.sum(X[t, b, j] * W[g, j], j))
    Mixed = te.compute((steps + 1, batch, 4 * size), lambda t, b, g: te.sum(Hidden[t - 1, b, k] * U[g, k], k))

    def gate(n, t, b, i):
        return (te.tanh if n == 2 else te.sigmoid)(Given[t - 1, b, n * size + i] + Mixed[t, b, n * size + i])

    Kept = te.compute(Cell.shape, lambda t, *i: gate(1, t, *i) * Cell(t - 1, *i) + gate(0, t, *i) * gate(2, t, *i))
    Shown = te.compute(Cell.shape, lambda *i: gate(3, *i) * te.tanh(Kept(*i)))
    Zeros = te.compute((1, batch, size), lambda *_: 0.0)
    Rows, _ = te.scan([Zeros, Zeros], [Shown, Kept], [Hidden, Cell])
    return te.compute(X.shape, lambda t, b, i: Rows[t + 1, b, i])


@pytest.mark.thorough
def test_threads_keep_their_parts_of_recurrent_weights_packed():
    size, rng = 100, np.random.default_rng(0)
    X, W, U = (
        te.placeholder((te.var("steps"), 2, size)),
        *(te.placeholder((4 * size, size)) for _ in "wu"),
    )
    plan = plan_for([Y := lstm(X, W, U)], tex.target.Target("c -num-cores=3"))
    assert ".alternate(" in plan.script()
    func, plain = (tex.build(s, [X, W, U, Y]) for s in (plan.schedule, te.create_schedule(Y)))
    for steps in 5, 4, 0:
        x, w, u = (rng.standard_normal(x, "float32") / 9 for x in ((steps, 2, size), *[(4 * size, size)] * 2))
        func(x, w, u, got := np.full_like(x, np.nan))
        plain(x, w, u, want := np.empty_like(x))
        np.testing.assert_allclose(got, want, atol=1e-6, equal_nan=False)


def test_a_loop_alternates_only_in_the_steps_of_a_scan():
    State, k = te.placeholder((4, 7)), te.reduce_axis((0, 7))
    Next = te.compute(State.shape, lambda t, i: te.sum(State[t - 1, k] * (k < i).astype("float32"), k))
    H = te.scan(First := te.compute((1, 7), lambda *_: 1.0), Next, State)
    s = te.create_schedule(H)
    s[Next].alternate(s[Next].split(Next.op.axis[1], 3)[0])
    tex.build(s, [H])(got := np.zeros((4, 7), "float32"))
    np.testing.assert_array_equal(got, [[math.comb(i, t) for i in range(7)] for t in range(4)])
    with pytest.raises(tex.TexError, match="order of its iterations"):
        s[Next].alternate(k)
    s[First].alternate(First.op.axis[1])
    with pytest.raises(tex.TexError, match="cannot alternate"):
        tex.lower(s, [H])


def test_all_steps_of_a_small_recurrent_layer_are_one_launch():
    inputs = [te.placeholder(x) for x in ((50, 3, 40), (160, 40), (160, 40))]
    plan = plan_for([Y := lstm(*inputs)], tex.target.Target("cuda"))
    assert '.set_scope("shared")' in plan.script()
    assert str(tex.lower(plan.schedule, [*inputs, Y])).count("blockIdx.x in") == 3


@pytest.mark.frameworks
def test_an_lstm_trains_like_that_of_pytorch():
    import torch

    size = 6
    layer, x = torch.nn.LSTM(size, size, bias=False), torch.randn(9, 3, size, requires_grad=True)
    leaves, head = [x, *layer.parameters()], torch.randn(9, 3, size)
    got, want = tex.torch.op(lstm)(*leaves), layer(x)[0]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, head) for y in (got, want)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_product_that_only_a_scan_needs_runs_on_tensor_cores(shift):
    X, W, k = te.placeholder((256, 64), "float16"), te.placeholder((64, 128), "float16"), te.reduce_axis((0, 64))
    State = te.placeholder((256, 128))
    Product = te.compute(
        State.shape, lambda t, i: te.sum(X[t - shift, k].astype("float32") * W[k, i].astype("float32"), k)
    )
    Next = te.compute(State.shape, lambda t, i: State[t - 1, i] + Product[t, i])
    func = tex.jit([X, W], te.scan(te.compute((1, 128), lambda *_: 0.0), Next, State), "cuda -arch=sm_90")
    assert ".mma(" in func.script()
    x, w = numbers(256, 64, dtype="float16"), numbers(64, 128, dtype="float16")
    np.testing.assert_array_equal(func(x, w)[1:], (np.roll(x, shift, 0).astype("float32") @ w)[1:].cumsum(0))


@pytest.mark.thorough
@pytest.mark.parametrize("vector_bits", [128, 256, 512])
@pytest.mark.parametrize("columns", [2, 3, 8])
def test_chunks_suit_any_width_of_vectors(vector_bits, columns):
    X, State = (te.placeholder((20_001, columns)) for _ in range(2))
    Next = te.compute(X.shape, lambda t, i: State[t - 1, i] + X[t, i])
    Sums, x = te.scan(te.compute((1, columns), X), Next, State), np.arange(20_001 * columns, dtype="float32") % 7
    plan = plan_for([Sums], Target("c"), machine=Machine(vector_bits, 16, 1 << 19, threads=8))
    assert "in_chunks" in plan.script()
    tex.build(plan.schedule, [X, Sums])(x := x.reshape(-1, columns), sums := np.empty_like(x))
    np.testing.assert_array_equal(sums, x.cumsum(0))

"""The short way for calls that are like earlier ones, and what an operator shows PyTorch of itself."""

import pickle

import pytest

import tex
from tests.frontend.test_inspection import function_of, known_roofline, layer  # noqa: F401
from tex import te

pytestmark = pytest.mark.frameworks


@pytest.fixture
def long_ways(monkeypatch, torch):
    """The calls that have taken no shortcut."""
    from tex.torch import operator

    calls, run = [], operator.run_eagerly
    monkeypatch.setattr(operator, "run_eagerly", lambda *args: calls.append(args[0]) or run(*args))
    return calls


def test_each_new_float_takes_the_short_way_and_its_gradients_keep_it(torch, long_ways):
    def formula(x, rate):
        return x * x * (rate if rate < 5 else -rate)

    op, x = tex.torch.op(formula), torch.rand(4, dtype=torch.float64, requires_grad=True)
    rates = [1.5, 2.5, 3.5, 7.0, 8.0, 4.5, 9.0, 0.25, 6.0]
    results = [op(x, rate=rate) for rate in rates]
    assert len(long_ways) <= 5
    for rate, y in zip(rates, results, strict=True):
        slope = 2 * (rate if rate < 5 else -rate)
        torch.testing.assert_close(y, formula(x, rate))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], slope * x)
        with torch.overrides.BaseTorchFunctionMode():  # which has to see the gradient's call
            (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], torch.full_like(x, slope))


def test_a_fixed_graph_takes_new_floats_the_short_way(torch, long_ways):
    X, rate, shift = te.placeholder((3,)), te.var("rate", "float32"), te.var("shift")
    op = tex.torch.op(tex.jit([rate, X, shift], te.compute((3,), lambda i: X[i] * rate + shift)))
    x = torch.ones(3, requires_grad=True)
    for value in (0.5, 1.5, -2.0):
        assert (y := op(value, x, -7)).tolist() == [value - 7] * 3
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [value] * 3
    assert len(long_ways) == 1


def test_a_shortcut_tells_constants_apart(torch):
    op, x = tex.torch.op(lambda x, a=1, b=1: x * len(repr((a, b))) + len(repr(a))), torch.ones(2)
    calls = [
        {"a": 1},
        {"a": True},
        {"b": True},
        {"a": 0.0},
        {"a": -0.0},
        {"a": (1,)},
        {"a": [1]},
        {"a": 1.5},
        {"a": 1.25},
    ]
    for named in calls * 3:
        a, b = named.get("a", 1), named.get("b", 1)
        assert op(x, **named)[0] == len(repr((a, b))) + len(repr(a))


def test_a_shortcut_follows_autocast(torch):
    op, x = tex.torch.op(lambda x: x + x, autocast="low"), torch.ones(2, dtype=torch.bfloat16)
    for low in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast("cpu", low):
            assert op(x).dtype is low
        assert op(x).dtype is x.dtype


def test_many_lengths_keep_their_shortcuts(torch, long_ways):
    op, tensors = tex.torch.op(lambda x: x + 1, dynamic=True), [torch.rand(n) for n in range(2, 302)]
    assert all(torch.equal(op(x), x + 1) for x in tensors * 2)
    assert len(long_ways) == len(tensors)


def test_the_profiler_sees_the_stages(torch):
    def centred(x):
        k = te.reduce_axis((0, x.shape[0]))
        total = te.compute((), lambda: te.sum(x[k], k), name="total")
        return total, te.compute(x.shape, lambda i: x[i] - total(), name="rest")

    op, x = tex.torch.op(centred), torch.ones(8)
    op(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert op(x)[1][0] == -7
    events = [(x.name, x.cpu_parent.name) for x in profile.events() if x.name.startswith("centred")]
    assert events[-2:] == [("centred: total", "tex::call"), ("centred: rest", "tex::call")]


def test_check_tries_the_kernels_for_an_examples_strides(torch, monkeypatch):
    from tex.torch import examples

    op, x = tex.torch.op(lambda x: x * x), torch.rand(3, 5).T.requires_grad_()
    assert [y.name for y in op.check(x).agreements] == ["T_multiply", "the gradient of x"]
    assert x.grad is None
    monkeypatch.setattr(examples, "run_eagerly", lambda _, tensors: [tensors[0] * 2])
    with pytest.raises(tex.TexError, match=r"T_multiply\[0, 0\] is"):
        op.check(x)


@pytest.mark.thorough
def test_an_edited_backward_pass_runs_compiled_and_under_func(torch):
    op, w = tex.torch.op(layer), torch.randn(256, 128, requires_grad=True)
    explanation, runs = op.explain(torch.randn(96, 256), w), []
    printed = function_of(explanation.backward.script)
    assert explanation.saved

    def backward(outputs, gradients=("w",), saved=("product",)):
        runs.append(outputs)
        return printed(outputs)

    edited = op.with_schedule(backward=backward)
    compiled = torch.compile(lambda x, w: edited(x, w).sum(), backend="aot_eager", fullgraph=True)
    for rows in (5, 6, 7):
        x = torch.randn(rows, 256) / 16
        (wanted,) = torch.autograd.grad((x @ w).sin().sum(), w)
        torch.testing.assert_close(torch.autograd.grad(compiled(x, w), w)[0], wanted)
        torch.testing.assert_close(torch.func.grad(lambda w, x=x: edited(x, w).sum())(w), wanted)
    assert runs
    assert len(pickle.loads(pickle.dumps(op.with_schedule(backward=printed))).check(x, w).agreements) == 2

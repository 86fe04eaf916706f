"""Large intermediates on the CPU are made in tiles, and never stored."""

import re

import numpy as np
import pytest

import tex
from tests.gpu_sweep import scratch_of, size_in_bytes
from tests.support.contractions import with_gradients
from tests.support.optimizers import light_c
from tests.support.random_sweeps import RandomSweep, seeds
from tests.support.running import numbers
from tex import te
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.schedule import plan_for
from tex.driver.lower import lower_schedule
from tex.graph.model.constants import Constants
from tex.graph.model.fusion import find_groups
from tex.graph.model.graph import Graph
from tex.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(s, inputs, outputs, arrays, shapes):
    results = [np.full(shape, -7, x.dtype) for x, shape in zip(outputs, shapes, strict=True)]
    tex.build(s, [*inputs, *outputs], "c")(*arrays, *results)
    return results


def replayed(plan, outputs):
    exec(plan.script(), names := {})
    return names["schedule"](outputs)


@pytest.mark.parametrize("seed", seeds(2, 8))
def test_random_sweeps(seed):
    graph = RandomSweep(seed)
    outputs, wanted = list(graph.outputs), list(graph.wanted)
    if graph.pick([False, True]):
        shapes, gradients = [x.shape for x in graph.arrays], graph.with_gradients()
        outputs += gradients
        with light_c():
            wanted += run(te.create_schedule(gradients), graph.inputs, gradients, graph.arrays, shapes)
    machine = Machine(*graph.pick([(512, 32), (256, 16)]), 4096, graph.pick([1, 2, 5]))
    s = replayed(plan_for(outputs, Target("c"), machine=machine), outputs)
    results = run(s, graph.inputs, outputs, graph.arrays, [x.shape for x in wanted])
    for got, right in zip(results, wanted, strict=True):
        scale = np.abs(right[np.isfinite(right)]).max(initial=1)
        np.testing.assert_allclose(got, right, atol=2e-5 * scale, rtol=1e-4, err_msg=str(graph.described))


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.thorough
def test_what_is_not_finite_spreads_from_masked_tiles_as_declared(is_added):
    inputs = Q, K, V = [te.placeholder((200, 8), name=x) for x in "QKV"]
    S = tex.topi.nn.dense(Q, K)

    def masked(i, j):
        return (
            S[i, j] + te.if_then_else(j <= i, 0.0, -np.inf) if is_added else te.if_then_else(j <= i, S[i, j], -np.inf)
        )

    Y = tex.topi.matmul(tex.topi.nn.softmax(te.compute(S.shape, masked)), V)
    plan = plan_for([Y], Target("c"), machine=Machine(256, 16, 4096, 2))
    assert "skip_masked" in plan.script()
    fused, plain = (tex.build(s, [*inputs, Y]) for s in (plan.schedule, te.create_schedule(Y.op)))
    for operand, value in [(2, 1.0), (2, np.inf), (1, np.nan)]:
        arrays = np.random.default_rng(0).standard_normal((5, 200, 8), "float32")
        arrays[operand, -1, 0] = value
        fused(*arrays[:4])
        plain(*arrays[:3], arrays[4])
        np.testing.assert_allclose(arrays[3], arrays[4], atol=1e-5)


@pytest.mark.parametrize(
    "formula",
    [
        lambda W: tex.topi.sum(W / tex.topi.sum(W, 1, True), 0),
        lambda W: tex.topi.sum(W * tex.topi.log(W), 0),
    ],
    ids=["0 / 0", "0 * -inf"],
)
def test_a_nan_that_the_mask_makes_is_not_skipped(formula):
    inputs = [te.placeholder((128, 8), name=x) for x in "QK"]
    S = tex.topi.nn.dense(*inputs)
    Y = formula(te.compute(S.shape, lambda i, j: te.if_then_else(j < i - 64, te.exp(S[i, j]), 0.0)))
    plan = plan_for([Y], Target("c"), machine=Machine(256, 16, 4096, 2))
    assert "skip_masked" in plan.script()
    (got,) = run(plan.schedule, inputs, [Y], numbers(2, 128, 8), [(128,)])
    assert np.isnan(got).all()


@pytest.mark.thorough
def test_a_masked_chain_may_have_a_factor_that_follows_from_its_own_results():
    Q, K, Head = (te.placeholder((100, n), name=x) for x, n in (("Q", 8), ("K", 8), ("Head", 1)))
    S = tex.topi.nn.dense(Q, K)
    Masked = te.compute(S.shape, lambda i, j: te.if_then_else(j <= i, S[i, j], -np.inf))
    outputs, inputs = te.gradient(tex.topi.logsumexp(Masked, 1, True), [Q, K], Head), [Q, K, Head]
    plan = plan_for(outputs, Target("c"), machine=Machine(256, 16, 4096, 2))
    assert "s.chain(" in plan.script()
    arrays, shapes = [*numbers(2, 100, 8), numbers(100, 1)], [(100, 8)] * 2
    fused, plain = (run(s, inputs, outputs, arrays, shapes) for s in (plan.schedule, te.create_schedule(outputs)))
    np.testing.assert_allclose(fused, plain, atol=1e-4)


def scratch_bytes(inputs, outputs, target="c -num-cores=2"):
    """Add up what a function takes from the heap, for each of two threads where it is in a parallel loop."""
    source = tex.jit(inputs, outputs, target).module.get_source()
    return sum(4 * int(x) for x in re.findall(r'scratch\(runtime, "[^"]*", (\d+) \*', source))


@pytest.mark.thorough
def test_training_attention_stores_no_scores():
    Q, K, V, Head = (te.placeholder((16384, 64), name=x) for x in "QKVH")
    Y = tex.topi.matmul(tex.topi.nn.softmax(tex.topi.nn.dense(Q, K) * 0.125), V)
    assert 0 < scratch_bytes([Q, K, V, Head], [Y, *te.gradient(Y, [Q, K, V], Head)]) < 50e6


@pytest.mark.thorough
def test_training_a_cross_entropy_stores_no_logits():
    X, W, Labels = te.placeholder((8192, 768)), te.placeholder((32768, 768)), te.placeholder((8192,), "int32")
    Logs, k = tex.topi.nn.log_softmax(tex.topi.nn.dense(X, W)), te.reduce_axis((0, 8192))
    Loss = te.compute((), lambda: te.sum(-Logs[k, Labels[k]], axis=k))
    assert 0 < scratch_bytes([X, W, Labels], [Loss, *te.gradient(Loss, [X, W])]) < 8192 * 32768 * 4 / 10


def heads_side_by_side(Q, K, V, bias):
    k, j = te.reduce_axis((0, 32)), te.reduce_axis((0, 4096))
    S = te.compute((2, 4096, 4096), lambda h, i, j: te.sum(Q[i, h * 32 + k] * K[j, h * 32 + k], axis=k))
    P = tex.topi.nn.softmax(te.compute(S.shape, lambda h, i, j: S[h, i, j] + bias(i - j)))
    return te.compute(Q.shape, lambda i, c: te.sum(P[c // 32, i, j] * V[j, c], axis=j))


def decayed(Q, K, V, G):
    S = tex.topi.nn.dense(Q, K)
    return tex.topi.matmul(te.compute(S.shape, lambda i, j: S[i, j] * te.exp(G[i] - G[j])), V)


def broadcast_distances(Q, K, V, G):
    Steps = tex.topi.expand_dims(Q, 1) - tex.topi.expand_dims(K, 0)
    return tex.topi.matmul(tex.topi.exp(-tex.topi.sum(Steps * Steps, 2)), V)


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(lambda Q, K, V, G: heads_side_by_side(Q, K, V, lambda x: G[x + 4096]), id="relative"),
        pytest.param(lambda Q, K, V, G: heads_side_by_side(Q, K, V, lambda x: G[te.min(abs(x), 9)]), id="clipped"),
        decayed,
        broadcast_distances,
    ],
)
def test_gradients_store_nothing_for_each_pair(formula):
    inputs = [
        *(te.placeholder((4096, 64), name=x) for x in "QKV"),
        te.placeholder((4096 if formula is decayed else 8192,), name="G"),
    ]
    inputs, outputs = with_gradients(inputs, formula(*inputs))
    function = lower_schedule(plan_for(outputs, Target("c")).schedule, [*inputs, *outputs], "main", None)
    assert size_in_bytes(scratch_of(function.body)) < 4096 * 4096


@pytest.mark.thorough
def test_a_model_keeps_attention_in_one_function():
    X, W = te.placeholder((600, 16), name="X"), te.placeholder((48, 16), name="W")
    Q, K, V = tex.topi.split(tex.topi.nn.dense(X, W), 3, 1)
    Y = tex.topi.matmul(tex.topi.nn.softmax(tex.topi.nn.dense(Q, K)), V)
    x, w = (np.random.default_rng(0).standard_normal((n, 16), "float32") / 2 for n in (600, 48))
    assert all(
        np.prod([*map(int, y.shape)]) != 600 * 600
        for group in find_groups([Y], Constants({W: w}))
        for y in group.outputs
    )
    q, k, v = np.split(x @ w.T, 3, 1)
    weights = np.exp(q @ k.T)
    np.testing.assert_allclose(Graph(X, Y, {W: w}).compile()(x), weights / weights.sum(1, keepdims=True) @ v, atol=1e-4)


@pytest.mark.thorough
def test_nearest_neighbours_and_reducers_that_keep_their_order():
    x, y = numbers(70, 3), numbers(90, 3)  # which tie often
    X, Y, k, j = te.placeholder(x.shape), te.placeholder(y.shape), te.reduce_axis((0, 3)), te.reduce_axis((0, 70))
    D = te.compute((70, 90), lambda i, j: te.sum(te.abs(X[i, k] - Y[j, k]), axis=k))
    last = te.comm_reducer(lambda a, b: te.if_then_else(b > 0, b, a), lambda _: 0.0)
    outputs = [tex.topi.argmin(D, 1), te.compute((90, 8), lambda i, c: last(D[j, i] - c, axis=j))]
    plan, d = plan_for(outputs, Target("c"), machine=Machine(512, 32, 4096, 2)), abs(x[:, None] - y).sum(2)
    assert "float32[70, 90]" not in str(tex.lower(plan.schedule))
    nearest, latest = run(plan.schedule, [X, Y], outputs, [x, y], [(70,), (90, 8)])
    np.testing.assert_array_equal(nearest, d.argmin(1))
    np.testing.assert_array_equal(latest, [[[0, *(x - c for x in own if x > c)][-1] for c in range(8)] for own in d.T])

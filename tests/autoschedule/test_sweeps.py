"""Large intermediates on the CPU are made in tiles, and never stored."""

import re

import numpy as np
import pytest

import tex
from tests.support.random_sweeps import RandomSweep, seeds
from tex import te
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.schedule import plan_for
from tex.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(s, inputs, outputs, arrays, shapes):
    results = [np.full(shape, -7, x.dtype) for x, shape in zip(outputs, shapes, strict=True)]
    tex.build(s, [*inputs, *outputs], "c")(*arrays, *results)
    return results


def replayed(plan, outputs):
    exec(plan.script(), names := {})
    return names["schedule"](outputs)


@pytest.mark.parametrize("seed", seeds(4, 10))
def test_random_sweeps(seed):
    graph = RandomSweep(seed)
    outputs, wanted = list(graph.outputs), list(graph.wanted)
    if graph.pick([False, True]):
        shapes, gradients = [x.shape for x in graph.arrays], graph.with_gradients()
        outputs += gradients
        wanted += run(te.create_schedule(gradients), graph.inputs, gradients, graph.arrays, shapes)
    machine = Machine(*graph.pick([(512, 32), (256, 16)]), 4096, graph.pick([1, 2, 5]))
    s = replayed(plan_for(outputs, Target("c"), machine=machine), outputs)
    results = run(s, graph.inputs, outputs, graph.arrays, [x.shape for x in wanted])
    for n, (got, right) in enumerate(zip(results, wanted, strict=True)):
        # A wholly masked row is NaN, which reaches a gradient only through the tiles that are not skipped.
        is_known = np.isfinite(right) | (n < len(graph.outputs))
        scale = np.abs(right[np.isfinite(right)]).max(initial=1)
        np.testing.assert_allclose(
            got[is_known], right[is_known], atol=2e-5 * scale, rtol=1e-4, err_msg=str(graph.described)
        )


def scratch_bytes(inputs, outputs, target="c -num-cores=2"):
    """Add up what a function takes from the heap, for each of two threads where it is in a parallel loop."""
    source = tex.jit(inputs, outputs, target).module.get_source()
    return sum(4 * int(x) for x in re.findall(r'scratch\(runtime, "[^"]*", (\d+) \*', source))


@pytest.mark.thorough
@pytest.mark.parametrize("tokens", [16384])
def test_training_attention_stores_no_scores(tokens):
    Q, K, V, Head = (te.placeholder((tokens, 64), name=x) for x in "QKVH")
    Y = tex.topi.matmul(tex.topi.nn.softmax(tex.topi.nn.dense(Q, K) * 0.125), V)
    assert 0 < scratch_bytes([Q, K, V, Head], [Y, *te.gradient(Y, [Q, K, V], Head)]) < 50e6


@pytest.mark.thorough
def test_training_a_cross_entropy_stores_no_logits():
    X, W, Labels = te.placeholder((8192, 768)), te.placeholder((32768, 768)), te.placeholder((8192,), "int32")
    Logs, k = tex.topi.nn.log_softmax(tex.topi.nn.dense(X, W)), te.reduce_axis((0, 8192))
    Loss = te.compute((), lambda: te.sum(-Logs[k, Labels[k]], axis=k))
    assert 0 < scratch_bytes([X, W, Labels], [Loss, *te.gradient(Loss, [X, W])]) < 8192 * 32768 * 4 / 10

"""One pass in bands for a large elementwise stage and the reductions around it."""

import numpy as np
import pytest

import tex
from tex import te, topi
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.schedule import plan_for
from tex.target.target import Target
from tex.te.tensor import producers_first

nn = topi.nn


def with_gradients(layer, *shapes, dtype="float32"):
    inputs = [te.placeholder(shape, dtype) for shape in shapes]
    head = te.placeholder((y := layer(*inputs)).shape, dtype)
    return [*inputs, head], te.gradient(y, inputs, head)


def with_statistics(layer, *shapes):
    y = layer(*(inputs := [te.placeholder(shape) for shape in shapes]))
    return inputs, [
        y,
        *(op.output(0) for op in producers_first([y.op]) if isinstance(op, te.ComputeOp) and op.reduce_axis),
    ]


def layer_norm(x, gamma, beta):
    return nn.layer_norm(x, gamma, beta, [-1])


def group_norm(x, gamma, beta):
    return nn.group_norm(x, gamma, beta, 3, 1, [2, 3])


def batch_norm(x, gamma, beta):
    return nn.batch_norm(x, gamma, beta, gamma, beta, training=True)[0]


def fed_back(x):
    """The rows' sums are needed by a sum over all rows, which the result needs in turn."""
    rows = topi.sum(x * x, 1, keepdims=True)
    return nn.softmax(x) / rows * topi.sum(rows)


ROWS = te.var("rows")
CASES = {
    "softmax": lambda: with_statistics(nn.softmax, (67, 150)),
    "layer norm": lambda: with_gradients(layer_norm, (67, 150), (150,), (150,)),
    "group norm": lambda: with_gradients(group_norm, (5, 12, 7, 7), (12,), (12,)),
    "fed back": lambda: with_statistics(fed_back, (67, 50)),
}
MORE = {
    "softmax across": lambda: with_statistics(lambda x: nn.softmax(x, 1), (13, 9, 37)),
    "short rows": lambda: with_gradients(layer_norm, (701, 3), (3,), (3,)),
    "a batch of rows": lambda: with_gradients(layer_norm, (5, 37, 33), (33,), (33,)),
    "any rows": lambda: with_gradients(layer_norm, (ROWS, 40), (40,), (40,)),
    "halves": lambda: with_gradients(layer_norm, (67, 150), (150,), (150,), dtype="float16"),
    "doubles": lambda: with_gradients(layer_norm, (67, 150), (150,), (150,), dtype="float64"),
    "batch norm": lambda: with_gradients(batch_norm, (5, 11, 9, 6), (11,), (11,)),
    "group statistics": lambda: with_statistics(group_norm, (5, 12, 7, 7), (12,), (12,)),
    "a winner": lambda: with_gradients(lambda x: topi.max(topi.round(x) + x * 1e-9, 1), (67, 150)),
    "a sum over more than the rows": lambda: with_gradients(lambda x, g: nn.softmax(x * g, 1), (130, 33, 33), (33,)),
    "a bias": lambda: with_gradients(lambda x, b: topi.tanh(x + b), (67, 150), (150,)),
    "a scale for each row": lambda: with_gradients(lambda x, s: topi.tanh(x * s), (67, 150), (67, 1)),
    "two layers": lambda: with_gradients(lambda x, g: nn.softmax(nn.rms_norm(x, g, [1])), (67, 150), (150,)),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(x, marks=pytest.mark.thorough) for x in MORE)])
def test_bands_give_what_was_declared(name):
    inputs, outputs = (CASES | MORE)[name]()
    plan = plan_for(outputs, Target("c"), machine=Machine.of(Target("c"))._replace(cache_bytes=1 << 15, threads=2))
    assert any(x.endswith(".rows") for x in plan.choices.knobs)
    exec(plan.script(), script := {})

    def run(s, rows):
        rng = np.random.default_rng(0)
        shapes = ([rows if n is ROWS else int(n) for n in x.shape] for x in (*inputs, *outputs))
        arrays = [rng.normal(size=shape).astype(x.dtype) for x, shape in zip((*inputs, *outputs), shapes, strict=True)]
        tex.build(s, [*inputs, *outputs], "c")(*arrays)
        return arrays[len(inputs) :]

    for rows in (0, 1, 75) if name == "any rows" else (0,):
        for got, want in zip(
            run(script["schedule"](outputs), rows), run(te.create_schedule(outputs), rows), strict=True
        ):
            tolerance = 2e-3 if name == "halves" else 1e-4
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).max(initial=0))

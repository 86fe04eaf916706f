"""Graphs as JSON: they compute and differentiate as before, and nothing else gets in."""

import copy
import json

import numpy as np
import pytest

import tex
from tests.support import ROOT
from tests.support.optimizers import light_c
from tests.support.running import numbers, refused
from tex import te, topi
from tex.frontend.operators import ahead
from tex.frontend.operators.calls import TensorSpec
from tex.frontend.operators.frozen import Frozen
from tex.graph.stored import NotStorable, StoredGraph
from tex.te.autodiff.rules import with_gradient

SAMPLE = ROOT / "tests/format_1/operator.json"


def declared(definition, *shapes):
    inputs = [te.placeholder(x, "int32" if n else "float32") for n, x in enumerate(shapes)]
    return StoredGraph(inputs, [definition(*inputs)])


def through_json(graph):
    return StoredGraph.from_description(json.loads(json.dumps(graph.description(), allow_nan=False)))


def running_sum(x):
    state = te.placeholder(x.shape)
    step = te.compute(x.shape, lambda t, j: state[t - 1, j] + x[t, j])
    return te.scan(te.compute((1, x.shape[1]), lambda _, j: x[0, j]), step, state)


DEFINITIONS = {
    "softmax": (topi.nn.softmax, (te.var("n"), 4)),
    "stopped": (lambda x: topi.rsqrt(x) * te.stop_gradient(topi.sigmoid(x)), (3, 4)),
    "scan": (running_sum, (3, 4)),
    "scatter": (lambda x, at: topi.take(x, at, 0), (3, 4), (5,)),
    "kernel": (topi.sort, (3, 4)),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_graph_and_its_gradient_come_back_the_same(name):
    def gradient(graph):
        head = te.placeholder(graph.outputs[0].shape)
        return StoredGraph([*graph.inputs, head], te.gradient(graph.outputs[0], graph.inputs[0], head))

    again = through_json(graph := declared(*DEFINITIONS[name]))
    assert again.description() == graph.description()
    assert through_json(gradient(graph)).description() == gradient(again).description()


def test_an_operator_of_format_1_still_runs():
    """The sample is `sort(running_sum(softmax(x * scale)))`, at the scale 0.5, for more than 2 rows."""
    operator, x = Frozen.from_key(SAMPLE.read_text()), numbers(5, 4)
    spec, result = TensorSpec(x.shape, tex.dtype.FLOAT32), np.empty_like(x)
    with light_c():
        operator.kernel((spec,), "cpu").run([x], [result], operator.options, are_on_host=True)
    weights = np.exp(x / 2)
    np.testing.assert_allclose(result, np.sort((weights / weights.sum(1, keepdims=True)).cumsum(0)), rtol=1e-5)
    with refused("argument-mismatch", "recorded for sizes with n > 2"):
        operator.kernel((spec._replace(shape=(2, 4)),), "cpu")
    with refused("argument-mismatch", r"recorded for tensors of float32\[n, 4\]"):
        operator.kernel((spec._replace(dtype=tex.dtype.FLOAT64),), "cpu")


def test_a_damaged_key_is_refused():
    key = SAMPLE.read_text()
    for damaged in key[:-20], key.replace('"Add"', '"Sub"'), "", "[]", "3", "[" * 100_000:
        with refused("bad-file", "cannot read the stored graph"):
            Frozen.from_key(damaged)


def test_any_field_may_be_wrong():
    description, refusals = declared(*DEFINITIONS["softmax"]).description(), 0
    for place, item in enumerate(description["items"]):
        for field in range(len(item)):
            for wrong in None, -1, 1, 1 << 70, "x", [], [0], {}:
                (own := copy.deepcopy(description))["items"][place][field] = wrong
                try:
                    StoredGraph.from_description(own)
                except tex.TexError:
                    refusals += 1
    assert refusals > 6 * sum(map(len, description["items"]))
    with refused("bad-file", "the format 2"):
        StoredGraph.from_description(description | {"format": 2})


def test_no_text_becomes_code():
    text, name = json.dumps(declared(topi.exp, (3,)).description()), 'x"); abort(); /*\n'
    with refused("bad-file", "no function 'abort'"):
        StoredGraph.from_description(json.loads(text.replace('"exp"', '"abort"')))
    for item in (description := json.loads(text))["items"]:
        item[1] = name if item[0] in ("AxisVar", "PlaceholderOp", "ComputeOp") else item[1]
    inputs, outputs, _ = StoredGraph.from_description(description)
    np.testing.assert_allclose(tex.jit(list(inputs), outputs[0])(x := numbers(3)), np.exp(x), rtol=1e-5)


def test_foreign_code_is_not_stored():
    for words, definition in [
        ("call of cbrtf", lambda x: te.compute((3,), lambda i: tex.tir.call_pure_extern("float32", "cbrtf", x[i]))),
        ("statements of extern", lambda x: te.extern((3,), [x], lambda a, b: tex.tir.call_packed("f", *a, *b))),
        ("C code", lambda x: te.compute((3,), x, attrs={"import_c": "int x;"})),
    ]:
        with pytest.raises(NotStorable, match=words):
            declared(definition, (3,)).description()


def test_a_gradient_in_python_is_refused_rather_than_replaced():
    inputs, outputs, _ = through_json(declared(lambda x: with_gradient("r", [x], [x * x], lambda _, g: g)[0], (3,)))
    with refused("no-gradient", "Python function"):
        te.gradient(outputs[0], inputs[0], inputs[0])


def test_the_frozen_list_of_calls_that_were_built_ahead_opens():
    ahead.load_kernels(SAMPLE.parent / "ahead")
    (call,) = ahead.recorded_calls
    assert (call.name, call.specs, call.floats) == ("scaled", (((64, 2), "float32"),), (1.5,))

"""Recurrent layers, TopK and GridSample as compiled models, beside ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tex
from tests.frontend.test_onnx_runtime import Nodes, normal
from tests.support.running import on_gpus, refused
from tex import relay
from tex.contrib import graph_executor

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = {"direction": "bidirectional"}
LAYERS = [
    ("LSTM", {"direction": "reverse", "input_forget": 1, "clip": 0.7}),
    (
        "LSTM",
        {
            **BOTH,
            "activations": ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"],
            "activation_alpha": [0.3, 0.9, 1.2, 0.7],
            "activation_beta": [0.4, 0.6, 0.1],
        },
    ),
    ("GRU", {**BOTH, "clip": 0.9}),
    ("GRU", {"linear_before_reset": 1, "activations": ["Sigmoid", "LeakyRelu"]}),
    ("RNN", {**BOTH, "activations": ["Relu", "Tanh"], "clip": 0.8}),
]


def layer(operator, steps=6, batch=3, units=20, is_whole=True, **attributes):
    """`is_whole` gives it every operand that it may have."""
    rng, nodes, rows = np.random.default_rng(0), Nodes(), GATES[operator] * units
    count, states = 1 + (attributes.get("direction") == "bidirectional"), 1 + (operator == "LSTM")
    operands = [normal(rng, count, rows, 5) / 2, normal(rng, count, rows, units) / units**0.5]
    if is_whole:
        operands += [normal(rng, count, 2 * rows), np.linspace(steps, 0, batch).astype("int32")]
        operands += [normal(rng, count, batch, units) for _ in range(states)]
        operands += [normal(rng, count, 3 * units)] * (operator == "LSTM")
    nodes.add(operator, [normal(rng, steps, batch, 5)], operands, 1 + states, hidden_size=units, **attributes)
    return nodes


def check(nodes, target="c", tolerance=2e-5):
    got = tex.from_onnx(nodes.model()).compile(target)(**nodes.feeds)
    got = [np.asarray(x) for x in (got if isinstance(got, tuple) else [got])]
    nodes.assert_agree(got, nodes.by_onnx_runtime(), tolerance, tolerance)


@pytest.mark.thorough
def test_an_lstm():
    check(layer("LSTM", **BOTH))


@pytest.mark.thorough
@pytest.mark.parametrize(("operator", "attributes"), LAYERS)
def test_layers_with_every_operand(operator, attributes):
    layer(operator, **attributes).check(2e-5, 2e-5)


@pytest.mark.thorough
@on_gpus
def test_layers_on_gpus(target):
    check(layer("LSTM" if target == "cuda" else "GRU", direction="reverse"), target)


@pytest.mark.thorough
def test_a_layer_takes_any_batch_and_length():
    proto = layer("LSTM", is_whole=False, direction="reverse").model()
    steps, batch, _ = proto.graph.input[0].type.tensor_type.shape.dim
    steps.dim_param, batch.dim_param = "steps", "batch"
    model = tex.from_onnx(proto).compile()
    for steps, batch in (1, 1), (9, 2), (4, 13):
        nodes = layer("LSTM", steps, batch, is_whole=False, direction="reverse")
        nodes.assert_agree(model(**nodes.feeds), nodes.by_onnx_runtime(), 2e-5, 2e-5)


@pytest.mark.thorough
def test_a_layer_through_relay():
    nodes = layer("GRU", is_whole=False)
    module, weights = relay.frontend.from_onnx(nodes.model())
    executor = graph_executor.GraphModule(relay.build(module, "c", params=weights)["default"](tex.cpu()))
    executor.run(**nodes.feeds)
    nodes.assert_agree([executor.get_output(n).numpy() for n in range(2)], nodes.by_onnx_runtime(), 2e-5, 2e-5)


def test_layers_that_are_refused():
    with refused("unknown-name", "activation 'gelu'"):
        tex.from_onnx(layer("RNN", activations=["Gelu"]).model())
    with refused("bad-shape", "2 activation"):
        tex.from_onnx(layer("GRU", activations=["Tanh"]).model())
    with refused("bad-shape", r"to have shape \[1, 20, 5\]"):
        nodes = layer("GRU", is_whole=False)
        nodes.nodes[0].op_type = "RNN"
        tex.from_onnx(nodes.model())


@pytest.mark.thorough
def test_top_k_gives_ties_to_the_lower_index():
    nodes, x = Nodes(), np.random.default_rng(0).integers(-4, 4, (7, 40))
    nodes.add("TopK", [x.astype("float32")], [[3]], 2)
    nodes.add("TopK", [x], [[7]], 2, axis=0, largest=0)
    nodes.add("TopK", [x], [[0]], 2)
    nodes.check()


PADDINGS = ["zeros", "border", "reflection"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("opset", "modes", "image"), [(16, ["bilinear", "bicubic", "nearest"], (4, 5)), (20, ["linear"], (3, 2, 4))]
)
def test_grid_sample(opset, modes, image):
    nodes, rng = Nodes(opset), np.random.default_rng(0)
    for n, (mode, padding) in enumerate(itertools.product(modes, PADDINGS)):
        grid = normal(rng, 2, *[3] * len(image), len(image)) * 1.5
        nodes.add("GridSample", [normal(rng, 2, 2, *image), grid], mode=mode, padding_mode=padding, align_corners=n % 2)
    nodes.check()


@pytest.mark.thorough
def test_wild_coordinates_read_nothing_outside():
    nodes, wild = Nodes(), [np.nan, -1, np.inf, -np.inf, 3e38, -1e12]
    grid = np.array([[[[x, 0] for x in wild]]], "float32")
    for padding in PADDINGS:
        nodes.add("GridSample", [np.array([[[[1, 2, 3]]]], "float32"), grid], padding_mode=padding, align_corners=1)
    zeros, border, reflection = map(np.ravel, tex.from_onnx(nodes.model()).compile()(**nodes.feeds))
    assert (zeros.tolist(), border.tolist()) == ([1, 1, 0, 0, 0, 0], [1, 1, 3, 1, 3, 1])
    assert ((reflection >= 1) & (reflection <= 3)).all()

"""Whole models: what is folded, fused and shared, that the numbers stay, and that a library runs from C."""

import json
import pickle
import re
import subprocess
import tracemalloc

import numpy as np
import pytest

import tex
from tests.support import FORMAT_1
from tests.support.contractions import on
from tests.support.optimizers import light_c
from tests.support.running import numbers, refused
from tex import te, topi
from tex.contrib import graph_executor
from tex.runtime import load_module, load_param_dict, save_param_dict
from tex.runtime.deploy.graph_json import from_json


class Weights(dict):
    def __call__(self, *shape, low=-1):
        array = np.random.default_rng(len(self)).uniform(low, 1, shape).astype("float32") / (
            1 if low > 0 else shape[-1]
        )
        self[tensor := te.placeholder(shape, name=f"w{len(self)}")] = array
        return tensor


def residual_network(channels=16, blocks=2):
    X, weight = te.placeholder((1, 3, 12, 10), name="image"), Weights()

    def layer(x, kernel, stride=1):
        y = topi.conv2d_nchw(x, weight(channels, int(x.shape[1]), kernel, kernel), stride, kernel // 2)
        return topi.nn.batch_norm(y, weight(channels), weight(channels), weight(channels), weight(channels, low=0.5))[0]

    x = topi.nn.pool2d(topi.nn.relu(layer(X, 3)), (2, 2), (1, 1), (1, 1), (0, 0, 0, 0), "max")
    for _ in range(blocks):
        x = topi.nn.relu(layer(topi.nn.relu(layer(x, 3)), 3) + x)
    x = topi.nn.relu(layer(x, 3, 2) + layer(x, 1, 2))
    scores = topi.nn.dense(topi.nn.flatten(topi.nn.global_pool(x, "avg")), weight(10, channels), weight(10))
    return tex.Graph([X], [topi.nn.softmax(scores), x], weight)


def encoder(layers=2):
    X, weight = te.placeholder((20, 32), name="tokens"), Weights()
    x = X
    for _ in range(layers):
        heads = (
            topi.transpose(topi.reshape(topi.nn.dense(x, weight(32, 32), weight(32)), (20, 2, 16)), (1, 0, 2))
            for _ in "qkv"
        )
        mixed = topi.reshape(topi.transpose(topi.nn.attention(*heads), (1, 0, 2)), (20, 32))
        x = topi.nn.layer_norm(x + topi.matmul(mixed, weight(32, 32)), weight(32), weight(32), [1])
        x = x + topi.matmul(topi.nn.gelu(topi.matmul(x, weight(32, 41))), topi.transpose(weight(32, 41)) * 2)
    return tex.Graph(X, x, weight)


def plainly(graph, *arrays):
    """With no pass and no schedule."""
    results = [np.empty(tuple(map(int, x.shape)), x.dtype) for x in graph.outputs]
    args = [*graph.inputs, *graph.constants, *graph.outputs]
    with light_c():
        tex.build(te.create_schedule(graph.outputs), args)(*arrays, *graph.constants.values(), *results)
    return results


def agrees(model, graph):
    arrays = [numbers(*map(int, x.shape)) for x in graph.inputs]
    got = model(*arrays)
    for ours, want in zip(got if isinstance(got, tuple) else [got], plainly(graph, *arrays), strict=True):
        np.testing.assert_allclose(ours, want, rtol=1e-3, atol=1e-4 * np.abs(want).max())
    return from_json(model.get_graph_json())


def test_a_model_of_halves_runs_on_the_tensor_cores_of_cuda():
    X, W, V = (te.placeholder(x, "float16") for x in [(2, 16, 6, 6), (32, 16, 3, 3), (24, 32 * 36)])
    hidden = topi.nn.flatten(topi.nn.relu(topi.conv2d_nchw(X, W, 1, 1)))
    weights = {x: np.sign(numbers(*map(int, x.shape), dtype="float16")) / 8 for x in (W, V)}
    model = (graph := tex.Graph([X], [topi.nn.dense(hidden, V)], weights)).compile(on(80))
    np.testing.assert_allclose(model(x := numbers(2, 16, 6, 6, dtype="float16")), plainly(graph, x)[0], rtol=2e-3)
    assert "mma.sync" in model.lib.imported_modules[0].get_source()


@pytest.mark.parametrize("target", ["c -num-cores=3", "cuda"])
@pytest.mark.thorough
def test_a_residual_network(target):
    model = (graph := residual_network()).compile(target)
    program = agrees(model, graph)
    on_cpu = target.split()[0] == "c"  # where the second output is turned back to its own layout
    assert len(program.steps) == 10 + on_cpu  # eight convolutions and products, a pooling, and a softmax
    assert len({x.function for x in program.steps}) == 8 + on_cpu
    assert len(model.params) == 2 * 8  # the batch norms are gone
    assert len({storage for *_, storage in program.values} - {None}) == 3
    layouts = {tuple(shape) for _, shape, _, storage in program.values if storage is not None}
    assert ((1, 11, 9, 16) if on_cpu else (1, 16, 11, 9)) in layouts


@pytest.mark.parametrize("target", ["c", "opencl"])
@pytest.mark.thorough
def test_an_encoder(target):
    program = agrees((graph := encoder()).compile(target), graph)
    assert len(program.steps) == 2 * 9
    assert len({x.function for x in program.steps}) <= 7


def small():
    X, weight = te.placeholder((13, 8), name="x"), Weights()
    return tex.Graph(X, topi.nn.relu(topi.nn.dense(X, topi.exp(weight(24, 8))) * weight(24) - 1), weight)


def test_weights_are_folded_and_packed_once():
    model = (graph := small()).compile()
    assert len(agrees(model, graph).steps) == 1
    assert not re.search(r"exp(?!ected)", model.lib.get_source())
    assert sorted(len(x.shape) for x in model.params.values())[-1] == 3
    agrees(pickle.loads(pickle.dumps(model)), graph)


def test_outputs_that_are_inputs_constants_or_each_other():
    X, weight = te.placeholder((3,), name="x"), Weights()
    Unused, W = te.placeholder((2,), "int32", "p0"), weight(3)
    x, Y = numbers(3), X + W
    got = tex.Graph([X, Unused], [X, W, Y, Y, W * 2, Y * 2], weight).compile()(x, p0=np.zeros(2, "int32"))
    np.testing.assert_array_equal(got, [x, w := weight[W], x + w, x + w, w * 2, (x + w) * 2])


@pytest.mark.parametrize(
    ("term", "scale"),
    [
        (lambda X, W, i, k: te.sum(W[i, k] * (X[k] - W[i, k]), axis=k), -2),
        (lambda X, W, i, k: te.sum(W[i, k] * X[k], axis=k, where=W[i, k] > 0), -2),
        (lambda X, W, i, k: te.sum(X[k] * W[i, k], axis=k), np.inf),
    ],
)
def test_a_scale_is_folded_only_where_that_changes_nothing(term, scale):
    X, weight, k = te.placeholder((8,), name="x"), Weights(), te.reduce_axis((0, 8))
    W, Scale = weight(6, 8), te.placeholder((4,))
    graph = tex.Graph(
        X, te.compute((4,), lambda i: term(X, W, i, k)) * Scale, weight | {Scale: np.full(4, scale, "float32")}
    )
    np.testing.assert_allclose(graph.compile()(numbers(8)), plainly(graph, numbers(8))[0], rtol=1e-5)


def test_an_executor_neither_ignores_nor_alters_what_it_is_given():
    Key, Value, W = (
        te.placeholder((2,), "int8", "key"),
        te.placeholder((2,), name="value"),
        te.placeholder((2,), name="p0"),
    )
    executor = tex.Graph([Key, Value], topi.sum(Key + Value * (W + 1)) * 2, {W: np.ones(2)}).compile().executor()
    executor.run(key=[1, 2], value=[3, 4], p0=np.ones(2))
    assert executor.get_output(0).numpy() == 34
    for given in ([0.5, 1], [1, 300]):
        with refused("argument-mismatch", "cannot hold"):
            executor.set_input("key", given)
    with refused("unknown-name", "made a constant"):
        executor.load_params(save_param_dict({"p0": np.zeros(2)}))


def test_scans_and_external_code():
    tex.register_func("tests.graphs.negate", lambda a, b: b.copyfrom(-a.numpy()), override=True)
    X, weight = te.placeholder((1, 8, 3, 3), name="x"), Weights()
    Y = topi.conv2d_nchw(X, weight(8, 8, 1, 1), 1, 0)
    Z = te.extern(Y.shape, [Y], lambda ins, outs: tex.tir.call_packed("tests.graphs.negate", ins[0], outs[0]))
    agrees((graph := tex.Graph(X, Z + 1, weight)).compile(), graph)
    A, State, W = te.placeholder((4, 3), name="a"), te.placeholder((4, 3)), weight(3)
    first, later = (
        te.compute((1, 3), lambda _, i: A[0, i]),
        te.compute((4, 3), lambda t, i: State[t - 1, i] * W[i] + A[t, i]),
    )
    agrees((graph := tex.Graph(A, te.scan(first, later, State), {W: weight[W]})).compile(), graph)


@pytest.mark.thorough
@pytest.mark.parametrize("is_between", [False, True])
def test_a_scan_is_one_group_among_others(is_between):
    X, State, weight = te.placeholder((6, 16), name="x"), te.placeholder((7, 16)), Weights()
    Given, W, V, k = (
        topi.nn.dense(X, weight(16, 16)) * weight(16),
        weight(16, 16),
        weight(6, 16),
        te.reduce_axis((0, 16)),
    )
    Shifted = te.compute(State.shape, lambda t, i: te.sum(Given[t - 1, k] * W[i, k], k))  # which has no row 0
    Scale = te.compute(State.shape, lambda t, i: te.exp(V[t - 1, i]))
    Next = te.compute(State.shape, lambda t, i: State[t - 1, i] / 2 + Shifted[t, i] * Scale[t, i])
    H = te.scan(te.compute((1, 16), lambda _, i: te.exp(W[0, i])), Next, State)
    Y = topi.nn.dense(H, weight(16, 16))
    Z = topi.nn.dense(topi.nn.dense(Y, weight(16, 16)), weight(16, 16))
    graph = tex.Graph(X, [Z + H if is_between else Z, te.compute((16,), lambda i: H[6, i])], weight)
    agrees(model := graph.compile(), graph)
    assert len(model._program.steps) == (6 if is_between else 4)


@pytest.mark.thorough
def test_a_reduction_whose_limits_are_data_is_one_group_among_others():
    X, Sizes, weight = te.placeholder((6, 16), name="x"), te.placeholder((4,), "int32"), Weights()
    Given, Ends = topi.nn.dense(X, weight(16, 16)), te.compute((4,), lambda i: Sizes[i] * 2)

    def row(i, j):
        k = te.reduce_axis((Ends[i], Ends[i + 1]))
        return te.sum(Given[k, j], k)

    Y = topi.nn.dense(te.compute((3, 16), row), weight(16, 16))
    graph = tex.Graph(X, Y, {**weight, Sizes: np.array([0, 2, 2, 3], "int32")})
    agrees(model := graph.compile(), graph)
    assert len(model._program.steps) == 2


def test_both_of_tvms_ways_to_run(tmp_path):
    model, x = (graph := small()).compile(), numbers(13, 8)
    text, lib, params = model
    lib.export_library(tmp_path / "lib.so")
    old = graph_executor.create(text, load_module(tmp_path / "lib.so"), tex.cpu())
    with refused("bad-argument", "set_input"):
        old.run()
    old.load_params(save_param_dict(params))
    for executor in (old, graph_executor.GraphModule(model["default"](tex.cpu()))):
        executor.set_input("x", x, **{x.name: array for x, array in graph.constants.items()})
        executor.run()
        np.testing.assert_array_equal(executor.get_output(0).numpy(), model(x))
        assert len(executor.benchmark(tex.cpu(), repeat=2).results) == 2
        assert executor.module.time_evaluator("run", tex.cpu())().mean > 0
    with refused("unknown-name", "made a constant"):
        old.set_input("w0", x)
    with refused("argument-mismatch", r"\(13, 8\)"):
        model(x.T)
    with refused("bad-file"):
        load_param_dict(b"nonsense")
    with refused("bad-file"):
        graph_executor.create('{"nodes": []}', lib, tex.cpu())


def test_a_graph_and_parameters_of_format_1_run():
    frozen = FORMAT_1
    text, X, W = (frozen / "graph.json").read_text(), te.placeholder((3,)), te.placeholder((3,))
    kernel = tex.build(te.create_schedule(Y := X + W), [X, W, Y], name=json.loads(text)["steps"][0][0])
    executor = graph_executor.create(text, kernel, tex.cpu())
    executor.load_params((frozen / "params.npz").read_bytes())
    executor.run(x=[10, 20, 30], w=[1, 2, 3])
    assert executor.get_output(0).numpy().tolist() == [11, 22, 33]


MAIN = """
#include <stdio.h>
#include "model.h"
int main(void) {
  static float x[13 * 8], y[13 * 24];
  if (!fread(x, sizeof x, 1, stdin) || tex_run_two_layers(x, y)) return 1;
  return !fwrite(y, sizeof y, 1, stdout);
}
"""


def test_a_model_is_one_library_that_runs_from_c(tmp_path):
    first, x = small(), numbers(13, 8)
    W = te.placeholder((24, 24), name="*/ w")
    graph = tex.Graph(first.inputs, topi.matmul(first.outputs[0], W), first.constants | {W: numbers(24, 24)}, ["*/ y"])
    model = graph.compile(name="two layers")
    model.export_library(library := tmp_path / "model.so")
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run(["cc", "main.c", library, "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run(tmp_path / "main", input=x.tobytes(), capture_output=True, check=True).stdout
    np.testing.assert_allclose(np.frombuffer(printed, "float32").reshape(13, 24), model(x), rtol=1e-6)
    agrees(load_module(library), graph)

    content = bytearray(library.read_bytes())
    content[content.find(b"tex-weights") + 70] ^= 1
    (tmp_path / "damaged.so").write_bytes(content)
    with refused("bad-file", "weights are damaged"):
        load_module(tmp_path / "damaged.so")


@pytest.mark.parametrize(("target", "name"), [("cuda", "model.so"), ("c", "model.tar")])
@pytest.mark.thorough
def test_other_exports_load(target, name, tmp_path):
    (graph := small()).compile(target).export_library(tmp_path / name)
    agrees(load_module(tmp_path / name), graph)


def test_a_graph_that_makes_no_sense_is_refused():
    X, W = te.placeholder((3,), name="x"), te.placeholder((3,), name="w")
    with refused("missing-argument", "reads w"):
        tex.Graph(X, X + W)
    with refused("bad-argument", r"array has \(4,\)"):
        tex.Graph(X, X + W, {W: np.ones(4)})
    with refused("undetermined-variable", "depends on n"):
        tex.Graph(A := te.placeholder((te.var("n") * 2,)), A + 1)


@pytest.mark.thorough
def test_compiling_makes_one_copy_of_the_weights_and_tied_ones_are_stored_once():
    Tokens, weight = te.placeholder((1,), "int32", "tokens"), Weights()
    x = topi.take(Table := weight(4096, 512), Tokens, 0)
    for _ in range(8):
        x = topi.matmul(x, weight(512, 512) * weight(512, low=0.5))
    graph = tex.Graph([Tokens], [topi.matmul(x, topi.transpose(Table))], weight)
    size, (table, *rest) = sum(x.nbytes for x in weight.values()), weight.values()
    with light_c():
        graph.compile()  # which imports all that it needs
        tracemalloc.start()
        model = graph.compile()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.3 * size
    right = table[[7]].astype("float64")
    for matrix, scale in zip(rest[::2], rest[1::2], strict=True):
        right = right @ (matrix * scale)
    right = right @ table.T
    np.testing.assert_allclose(model(np.array([7], "int32")), right, atol=1e-5 * abs(right).max())


@pytest.mark.thorough
@pytest.mark.parametrize(("side", "channels"), [(28, 32), (7, 96)])
def test_filters_that_winograd_would_get_wrong_are_summed_plainly_from_packed_weights(side, channels):
    X, weight, x = te.placeholder((1, channels, side, side), name="x"), Weights(), numbers(1, channels, side, side)
    Y = topi.conv2d_nchw(X, W := weight(channels - 3, channels, 3, 3), 1, 1)
    weight[W][17, :, 0, 0] *= 1e6
    model = tex.Graph([X], [Y], weight).compile()
    assert weight[W].shape not in [x.shape for x in model.params.values()]
    right = topi.testing.conv2d_nchw_python(x.astype("float64"), weight[W].astype("float64"), 1, 1)
    sizes = topi.testing.conv2d_nchw_python(abs(x), abs(weight[W]), 1, 1)
    assert (abs(model(x) - right) <= 1e-5 * sizes).all()

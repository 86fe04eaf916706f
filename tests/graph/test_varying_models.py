"""Models whose sizes vary: one compile and one library for any of them."""

import ctypes
import json
import pickle
import subprocess
import tracemalloc
from itertools import accumulate

import numpy as np
import pytest

import tex
from tests.graph.test_models import Weights, plainly
from tests.support import ROOT
from tests.support.running import numbers, refused
from tex import te, topi
from tex.contrib import graph_executor
from tex.contrib.debugger import debug_executor
from tex.runtime import load_module
from tex.runtime.deploy.graph_json import as_json, from_json

LONGEST = 400


def decoder():
    """Two layers that differ only in their weights, with positions, and a cache that grows."""
    past, new, weight = te.var("past", hint=16), te.var("new", hint=4), Weights()
    X, Cache = te.placeholder((new, 8), name="x"), te.placeholder((past, 8), name="cache")
    Positions = weight(LONGEST, 8)
    x = te.compute(X.shape, lambda i, j: X[i, j] + Positions[past + i, j], "embedded")
    x = topi.concatenate([Cache, x], 0)
    for _ in range(3):
        x = topi.nn.relu(topi.nn.dense(x, weight(8, 8)) * weight(8))
    mean = topi.sum(x, 0) / te.max(past + new, 1).astype("float32")

    def reference(x, cache):
        positions, *layers = weight.values()
        x = np.concatenate([cache, x + positions[len(cache) :][: len(x)]])
        for w, scale in zip(layers[::2], layers[1::2], strict=True):
            x = np.maximum(x @ w.T * scale, 0)
        return x, x.sum(0) / max(len(x), 1)

    return tex.Graph([X, Cache], [x, mean], weight, ["rows", "mean"]), reference


@pytest.fixture(scope="module")
def compiled():
    graph, reference = decoder()
    return graph.compile(name="decoder"), reference


def check(model, reference, sizes=((1, 0), (5, 16), (0, 0), (1, 37), (5, 16), (0, 3))):
    arrays = [(numbers(new, 8), numbers(past, 8) * 2) for new, past in sizes]
    results = [model(*x) for x in arrays]  # none of which a later call may overwrite
    for given, got in zip(arrays, results, strict=True):
        for ours, want in zip(got, reference(*given), strict=True):
            assert ours.shape == want.shape
            np.testing.assert_allclose(ours, want, rtol=1e-4, atol=1e-7)


def test_one_compile_serves_all_sizes(compiled):
    model, reference = compiled
    check(model, reference)
    assert "rows: float32[new + past, 8]" in repr(model).replace("past + new", "new + past")
    steps = from_json(model.get_graph_json()).steps
    assert len({x.function for x in steps}) < len(steps)
    assert sum(len(x.shape) == 3 for x in model.params.values()) == 3  # packed once, with their scales
    assert len(model.params) <= 7


def test_sizes_that_the_model_cannot_take_are_refused(compiled):
    model, reference = compiled
    with refused("argument-mismatch", r"x has the shape \(new, 8\), but it is given \(2, 9\)"):
        model(numbers(2, 9), numbers(1, 8))
    with refused("argument-mismatch", f"fused_embedded.*new = 2, past = {LONGEST}"):
        model(numbers(2, 8), numbers(LONGEST, 8))
    check(model, reference)


def test_a_call_takes_arrays_of_any_kind_and_changes_none(compiled):
    model, reference = compiled
    x, cache = numbers(8, 3).T, numbers(5, 8)
    cache.flags.writeable = False
    for given in [(x, cache), (x.tolist(), cache.astype("float64")), (x.copy().__dlpack__(), tex.nd.array(cache))]:
        np.testing.assert_allclose(model(*given)[0], reference(numbers(8, 3).T, numbers(5, 8))[0], rtol=1e-4, atol=1e-7)


@pytest.mark.frameworks
def test_a_call_takes_a_tensor_of_a_dtype_that_numpy_lacks(compiled):
    import torch

    model, reference = compiled
    x, cache = torch.arange(24).reshape(8, 3).bfloat16().T, numbers(5, 8)
    np.testing.assert_allclose(model(x, cache)[0], reference(x.float().numpy(), cache)[0], rtol=1e-4, atol=1e-6)


def test_an_executor_follows_the_sizes_of_its_inputs(compiled):
    model, reference = compiled
    executor = graph_executor.create(model.get_graph_json(), model.lib, tex.cpu())
    executor.set_input(**model.params)
    assert executor.get_input_info()[0] == {"x": ("new", 8), "cache": ("past", 8)}
    with refused("bad-argument", "set_input"):
        executor.run()
    executor.set_input("cache", cache := numbers(0, 8))
    for count in (3, 1, 1, 20):
        executor.run(x=numbers(count, 8))
        cache = reference(numbers(count, 8), cache)[0]
        np.testing.assert_allclose(executor.get_output(0).numpy(), cache, rtol=1e-3, atol=1e-7)
        executor.set_input("cache", executor.get_output(0))


def test_a_copy_of_an_executor_shares_no_memory_with_it(compiled):
    model, reference = compiled
    executor = model.executor()
    executor.run(x=(x := numbers(3, 8)), cache=(cache := numbers(5, 8)))
    copy = pickle.loads(pickle.dumps(executor))
    for block in executor._runner._storage.values():
        np.asarray(block).fill(0)
    copy.run()
    np.testing.assert_allclose(copy.get_output(0).numpy(), reference(x, cache)[0], rtol=1e-4, atol=1e-7)
    assert not any(block.numpy().any() for block in executor._runner._storage.values())


def test_ever_new_sizes_take_no_more_memory(compiled):
    model, x, cache = compiled[0], numbers(1, 8), numbers(LONGEST, 8)
    model(x, cache[1:])
    tracemalloc.start()
    try:
        used = []
        for past in range(LONGEST):
            model(x, cache[:past])
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[-1] - used[300] < 50_000


def test_the_json_has_the_layout_of_tvms(compiled):
    graph = json.loads(text := compiled[0].get_graph_json())
    nodes, (_, shapes), (_, dtypes) = graph["nodes"], graph["attrs"]["shape"], graph["attrs"]["dltype"]
    inputs = {
        nodes[n]["name"]: (shapes[n], dtypes[n])
        for n in graph["arg_nodes"]
        if nodes[n]["name"] not in compiled[0].params
    }
    assert inputs == {"x": (["new", 8], "float32"), "cache": (["past", 8], "float32")}
    node, place, _ = graph["heads"][1]
    assert (nodes[node]["op"], shapes[graph["node_row_ptr"][node] + place]) == ("tvm_op", [8])
    assert as_json(from_json(text)) == text
    for old, new in [
        ('["new", 8]', '[["eval", 1], 8]'),
        ('"sizes": ["', '"sizes": ["x'),
        ('"tex_graph": 2', '"tex_graph": 3'),
    ]:
        with refused("bad-file"):
            from_json(text.replace(old, new))


def test_a_graph_of_format_2_runs():
    n = te.var("n")
    X, W = te.placeholder((n, 3)), te.placeholder((3,))
    Y = te.compute((n - 1, 3), lambda i, j: X[i + 1, j] * W[j])
    text = (ROOT / "tests/format_2/graph.json").read_text()
    kernel = tex.build(te.create_schedule(Y.op), [n, X, W, Y], name=json.loads(text)["nodes"][-1]["attrs"]["func_name"])
    executor = graph_executor.create(text, kernel, tex.cpu())
    executor.run(x=np.arange(9).reshape(3, 3), p0=[1, 2, 3], w=np.float32([1, 2, 3]))
    assert executor.get_output(0).numpy().tolist() == [[3, 8, 15], [6, 14, 24]]


def test_the_debugger_times_and_shows_each_step(compiled, capsys):
    model, reference = compiled
    given = {"x": numbers(2, 8), "cache": numbers(3, 8)}
    nodes = json.loads(text := model.get_graph_json())["nodes"]
    steps = [x["name"] for x in nodes if x["op"] == "tvm_op"]
    made = debug_executor.GraphModuleDebug(model["debug_create"]("default", tex.cpu()), [tex.cpu()], text, None)
    for executor in (made, debug_executor.create(text, model, tex.cpu(), dump_root="unused")):
        executor.run(min_repeat_ms=0, sort_by_time=False, **given)
        printed = capsys.readouterr().out
        assert [line.split()[0] for line in printed.splitlines()] == ["Name", *steps, "Total"]
        assert "float32[5, 8]" in printed
        np.testing.assert_allclose(executor.get_output(1).numpy(), reference(**given)[1], rtol=1e-4)
    times = executor.run_individual(number=2, repeat=3)
    assert [(len(x), min(x) > 0) for x in times] == [(3, x["op"] != "null") for x in nodes]
    assert len(executor.run_individual_node(len(nodes) - 1, repeat=2).results) == 2
    np.testing.assert_array_equal(executor.debug_get_output("x").numpy(), given["x"])
    np.testing.assert_array_equal(executor.debug_get_output(steps[-2]).numpy(), model(**given)[0])
    assert executor.debug_get_output(steps[0]).shape == (5, 8)
    report = executor.profile()
    assert len(report.csv().splitlines()) == 1 + len(steps) == 1 + len(json.loads(report.json())["calls"])
    assert str(report).splitlines()[-1].split()[2:] == ["100.00", str(len(steps))]
    executor.benchmark(repeat=1)
    assert not capsys.readouterr().out
    with refused("unknown-name", "no node"):
        executor.debug_get_output("fused")


MAIN = """
#include <stdio.h>
#include <string.h>
#include "decoder.h"
int main(void) {
  static float x[3 * 8], cache[20 * 8], rows[23 * 8], mean[8];
  int64_t shape[2];
  if (!tex_shapes_decoder(INT64_MAX, 1, shape, 0) || !strstr(tex_last_error(), "too large")) return 1;
  if (!tex_run_decoder(x, cache, rows, mean, 1LL << 58, 0) || !strstr(tex_last_error(), "too large")) return 2;
  if (!tex_run_decoder(x, cache, rows, mean, 3, -1) || !strstr(tex_last_error(), "negative")) return 3;
  if (tex_run_decoder(0, 0, 0, mean, 0, 0) || tex_shapes_decoder(3, 20, shape, 0) || shape[1] != 8) return 4;
  if (!fread(x, sizeof x, 1, stdin) || !fread(cache, sizeof cache, 1, stdin)) return 5;
  return tex_run_decoder(x, cache, rows, mean, 3, 20) || !fwrite(rows, 8 * sizeof *rows, shape[0], stdout);
}
"""


@pytest.mark.thorough
def test_one_library_serves_all_sizes(compiled, tmp_path):
    model, reference = compiled
    model.export_library(library := tmp_path / "decoder.so")
    check(load_module(library), reference)
    check(pickle.loads(pickle.dumps(model)), reference)
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run(["cc", "main.c", library, "-o", "main"], cwd=tmp_path, check=True)
    given = numbers(3, 8), numbers(20, 8)
    done = subprocess.run(
        tmp_path / "main", input=b"".join(x.tobytes() for x in given), capture_output=True, check=True
    )
    np.testing.assert_allclose(
        np.frombuffer(done.stdout, "float32"), reference(*given)[0].ravel(), rtol=1e-4, atol=1e-7
    )


@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.thorough
def test_a_gpu_takes_any_sizes_and_gives_what_it_is_given(target):
    graph, reference = decoder()
    model, device = graph.compile(target), tex.device(target)
    check(model, reference)
    assert type(model(numbers(1, 8), numbers(2, 8))[0]) is np.ndarray

    def on_device(x, cache):
        results = model(x, tex.nd.array(cache, device))
        assert all(result.device == device for result in results)
        return results

    check(on_device, reference)


@pytest.mark.thorough
def test_extents_that_are_formulas(tmp_path):
    n, also_n = te.var("n"), te.var("n", "int64")
    A, B, C = (
        te.placeholder((n,), name="a"),
        te.placeholder((2 * n + 1,), name="b"),
        te.placeholder((also_n, 0), name="c"),
    )
    extents = [(n - 7) // 2 + 3, te.min(n, 4) + (n - 9) % 4, te.if_then_else(tex.tir.all(n >= 3, n != 5), n >> 1, 1)]
    outputs = [te.compute((x,), lambda i: i + n, f"counts{k}") for k, x in enumerate(extents)]
    model = tex.Graph([A, B, C], outputs).compile()
    model.export_library(tmp_path / "model.so")
    in_c = ctypes.CDLL(tmp_path / "model.so").tex_shapes_default
    for size in (1, 2, 5, 6, 12):
        wanted = [(size - 7) // 2 + 3, min(size, 4) + (size - 9) % 4, size >> 1 if 3 <= size != 5 else 1]
        got = model(numbers(size), numbers(2 * size + 1), numbers(3, 0))
        assert [x.tolist() for x in got] == [list(range(size, size + count)) for count in wanted]
        found = [ctypes.c_int64() for _ in wanted]
        assert in_c(ctypes.c_int64(size), ctypes.c_int64(3), *map(ctypes.byref, found)) == 0
        assert [x.value for x in found] == wanted
    with refused("argument-mismatch", r"(?s)b has the shape .* given \(4,\).*n = 2 from a.*equal 5"):
        model(numbers(2), numbers(4), numbers(3, 0))
    with refused("argument-mismatch", r"with n = 0.*counts0 would have the shape \(-1,\)"):
        model(numbers(0), numbers(1), numbers(3, 0))
    with refused("dynamic-extent", "cannot work out"):
        tex.Graph(A, te.compute(((n.astype("float32") * 1.5).astype("int32"),), lambda i: A[0]))


@pytest.mark.thorough
def test_sizes_that_no_memory_holds_are_refused():
    n = te.var("n", "int64")
    A = te.placeholder((n, 0), name="a")
    Square = te.compute((n, n), lambda i, j: (i - j).astype("float32"), "square")
    Copy = te.extern((n, n), [Square], lambda ins, outs: tex.tir.call_packed("tests.graphs.copy", ins[0], outs[0]))
    tex.register_func("tests.graphs.copy", lambda a, b: b.copyfrom(a), override=True)
    model = tex.Graph(A, topi.sum(Copy, 0)).compile()
    for size in (1 << 28, 1 << 40):
        with refused("out-of-memory"):
            model(np.empty((size, 0), "float32"))
    square = np.subtract.outer(range(3), range(3))
    np.testing.assert_array_equal(model(np.empty((3, 0), "float32")), square.sum(0))


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.thorough
def test_scans_and_external_code_of_any_length(target):
    tex.register_func("tests.graphs.negate", lambda a, b: b.copyfrom(-a.numpy()), override=True)
    A, weight = te.placeholder((te.var("steps"), 3), name="a"), Weights()
    W, State = weight(3), te.placeholder(A.shape)
    Z = te.extern(A.shape, [A], lambda ins, outs: tex.tir.call_packed("tests.graphs.negate", ins[0], outs[0]))
    first = te.compute((1, 3), lambda _, i: Z[0, i])
    Y = te.scan(first, te.compute(A.shape, lambda t, i: State[t - 1, i] * W[i] + Z[t, i]), State)
    model = tex.Graph(A, Y + 1, weight).compile(target)
    for steps in (1, 7, 3):
        rows = list(accumulate(-numbers(steps, 3), lambda state, row: state * weight[W] + row))
        np.testing.assert_allclose(model(numbers(steps, 3)), np.add(rows, 1), atol=1e-5)


@pytest.mark.thorough
def test_a_convolution_of_any_batch_and_height():
    def network(*sizes):
        X, weight = te.placeholder((*sizes[:1], 3, *sizes[1:], 6), name="image"), Weights()
        x = topi.conv2d_nchw(X, weight(16, 3, 3, 3), 2, 1)
        x = topi.nn.batch_norm(x, weight(16), weight(16), weight(16), weight(16, low=0.5))[0]
        return tex.Graph(X, topi.conv2d_nchw(topi.nn.relu(x), weight(8, 16, 1, 1), 1, 0), weight)

    model = network(te.var("batch", hint=2), te.var("height", hint=8)).compile()
    assert len(model.params) == 3
    for batch, height in [(3, 9), (1, 2)]:
        x = numbers(batch, 3, height, 6)
        np.testing.assert_allclose(model(x), plainly(network(batch, height), x)[0], rtol=1e-3, atol=1e-6)

"""`tex.jit` schedules any graph with its gradients, at sizes where tiling starts, and gives PyTorch's numbers.

`TEX_TEST_SEEDS=100:300` runs those seeds instead of the usual few.
"""

import os

import numpy as np
import pytest

import tex
from tests.support.running import on_every_target
from tex import te, topi
from tex.autoschedule.schedule import plan_for
from tex.tir.gpu.layouts import Distributed
from tex.tir.queries.memory import buffers_allocated

SEEDS = range(*map(int, os.environ.get("TEX_TEST_SEEDS", "0:16").split(":")))


def check_tiles_are_small(inputs, outputs):
    """A tile that has lost its bounds still gives the right numbers, hundreds of times too slowly."""
    body = tex.lower(plan_for(outputs, tex.target.Target("cuda")).schedule, [*inputs, *outputs])["main"].body
    for buffer in buffers_allocated(body):
        threads = buffer.layout.threads if isinstance(buffer, Distributed) else 1
        most = {"local": 256 * threads, "shared": 40000, "global": np.inf}[buffer.scope]
        assert np.prod([*map(int, buffer.shape)]) <= most, buffer


@pytest.mark.frameworks
@pytest.mark.parametrize("seed", SEEDS)
def test_any_graph_with_its_gradients(seed):
    import torch

    from tests.support.random_graphs import Graph

    graph, target = Graph(seed), ["c -num-cores=2", "c -num-cores=1", "c -num-cores=8", "cuda"][seed % 4]
    Head, head = te.placeholder(graph.output.shape, name="head"), torch.tensor(graph.rng.standard_normal(graph.shape))
    floats = [(X, x) for X, x in zip(graph.inputs, graph.leaves, strict=True) if x.requires_grad]
    outputs = [graph.output, *te.gradient(graph.output, [X for X, _ in floats], Head)]
    wanted = [graph.result, *torch.autograd.grad(graph.result, [x for _, x in floats], head)]
    inputs, first = [*graph.inputs, Head], seed % 3 == 0
    check_tiles_are_small(inputs, outputs[first:])
    arrays = [x.detach().numpy().astype(X.dtype) for X, x in zip(inputs, [*graph.leaves, head], strict=True)]
    results = tex.jit(inputs, outputs[first:], target)(*arrays)
    for got, want in zip(results if isinstance(results, tuple) else [results], wanted[first:], strict=True):
        size = want.abs().max().item()
        np.testing.assert_allclose(got, want.detach(), atol=1e-4 * size + 1e-4, err_msg=str(graph.steps))


@pytest.mark.parametrize(("shape", "filters"), [((32, 192, 30, 30), 192), ((2, 64, 16, 48), 48), ((5, 16, 7, 17), 64)])
def test_a_convolution_and_its_gradients_keep_their_tiles_on_a_gpu(shape, filters):
    X, W = te.placeholder(shape), te.placeholder((filters, shape[1], 3, 3))
    Head = te.placeholder((Y := topi.nn.conv2d_nchw(X, W, 1, 1)).shape)
    check_tiles_are_small([X, W, Head], [Y, *te.gradient(Y, [X, W], Head)])


@on_every_target
def test_a_reduction_whose_epilogue_joins_another_kernel(target):
    X, x = te.placeholder((130, 130)), np.random.default_rng(0).random((130, 130), "float32")
    Means = topi.sum(X, 1, keepdims=True) / 130
    Y = topi.reshape(Means - topi.sum(Means, 0, keepdims=True) / 130, (1, 130, 1))
    np.testing.assert_allclose(tex.jit(X, Y, target)(x).ravel(), x.mean(1) - x.mean(), atol=1e-6)

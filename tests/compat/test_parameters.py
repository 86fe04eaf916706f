"""The operators, parameters and defaults that TVM's programs use, beyond those of tex's own manual."""

import time

import numpy as np
import pytest

import tex as tvm
from tests.support.operators import TARGETS, check, check_unscheduled, ints
from tex import te, tir, topi
from tex.topi import nn, testing


def test_a_span_is_accepted():
    x, n = te.var("x", "float32", None), te.size_var("n", span=None)
    for function, args in [
        *((f, [x]) for f in (te.floor, te.abs, te.isnan, tir.likely, te.all)),
        *((f, [n, 2]) for f in (te.add, te.floordiv, te.truncmod, te.power, tir.ceildiv, tir.bitwise_and, tir.Add)),
        *((f, [1, "int8"]) for f in (te.const, tir.const, topi.cast, tvm.generic.cast)),
        (te.if_then_else, [n < 1, x, 0]),
        (te.max_value, ["int8"]),
        (tir.call_pure_extern, ["float32", "cbrtf", x]),
        (x.astype, ["int32"]),
    ]:
        assert function(*args, span=None) is function(*args)
    assert te.reduce_axis((0, n), "k", "", None).dom == tvm.ir.Range(0, n, span=None)
    assert tir.decl_buffer((n,), span=None).shape[0] is n


def batches(X, W, B, x, w, b):
    return [
        (nn.dense(X, W, B, auto_scheduler_rewritten_layout=""), x @ w.swapaxes(1, 2) + b),
        (nn.matmul(W, W, transpose_a=True), w.swapaxes(1, 2) @ w),
        (nn.dense(X, topi.sum(W, 0)), x @ w.sum(0).T),
        (topi.einsum("abij,ckj->aik", (X, W)), np.einsum("abij,ckj->aik", x, w)),
        (topi.collapse_sum(X, (X.shape[2], 1)), x.sum((0, 1, 3))[:, None]),
        (topi.collapse_sum(W, (1, *W.shape)), w[None]),
        (topi.collapse_sum(W, ()), w.sum()),
    ]


BATCHES = [ints(2, 1, 3, 4), ints(3, 5, 4), ints(5)]


def test_batched_products_and_collapsed_sums():
    check_unscheduled(BATCHES, lambda *xs: batches(*xs, *BATCHES), ["n.mk", "bok", "o"])


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
def test_the_schedule_of_matmul_takes_batches(target):
    check(target, BATCHES, lambda *xs: batches(*xs, *BATCHES)[:1], schedule=topi.generic.schedule_matmul)


def test_the_dilation_is_1_by_default():
    x, w = ints(1, 4, 4, 4), ints(4, 1, 2, 2)
    check_unscheduled(
        [x, w],
        lambda X, W: [
            (nn.depthwise_conv2d_nchw(X, W, 1, 0), testing.depthwise_conv2d_python_nchw(x, w, 1, 0)),
            (nn.group_conv2d_nchw(X, W, 1, 1, groups=4), testing.conv2d_nchw_python(x, w, 1, 1, 4)),
            (nn.pool2d(X, 2, 2, padding=0, pool_type="max"), x.reshape(1, 4, 2, 2, 2, 2).max((3, 5))),
            (topi.reinterpret(X, "int32"), x.view("int32")),
        ],
    )


def test_the_convolutions_of_a_target():
    x, w = np.full((1, 2, 3, 3), 100, "int8"), ints(2, 2, 2, 2, dtype="int8")
    wide = x.astype("float32"), w.astype("float32")
    halves = [testing.conv2d_transpose_nchw_python(wide[0][:, [n]], wide[1][[n]], 1, 0, 0) for n in (0, 1)]
    check_unscheduled(
        [x, w],
        lambda X, W: [
            (topi.cuda.conv2d_nchw(X, W, 1, 0, 1), testing.conv2d_nchw_python(*wide, 1, 0)),
            (topi.cuda.conv2d_transpose_nchw(X, W, 1, 0, "int32", (0, 0), 2), np.concatenate(halves, 1)),
        ],
    )


def test_an_axis_can_be_made_by_its_constructor():
    a, k = ints(6), tir.IterVar((1, 5), "k", tir.IterVar.CommReduce)
    j = tir.IterVar(tvm.ir.Range(2, 6), te.var("j"), 2)
    check_unscheduled(
        [a], lambda A: [(te.compute((), lambda: te.sum(A[k] * A[j], [k, j])), a[1:5].sum() * a[2:].sum())]
    )


POOLS = [("max", False, True), ("max", True, True), ("avg", True, True), ("avg", False, False)]


@pytest.mark.parametrize("target", [None, *(pytest.param(x, marks=pytest.mark.thorough) for x in TARGETS)])
def test_the_gradient_of_a_pool(target):
    x, g, window = ints(1, 2, 7, 6), ints(1, 2, 4, 4), ((3, 2), (2, 2), (1, 0, 0, 1))  # with many ties

    def cases(X, G):
        for how in POOLS if target is None else POOLS[1:3]:
            size = 4 if how[1] else 3
            own = topi.strided_slice(G, [0] * 4, [1, 2, size, size])
            yield nn.pool_grad(own, X, *window, *how), testing.pool_grad_nchw(x, g[..., :size, :size], *window, *how)

    check(target, [x, g], cases) if target else check_unscheduled([x, g], cases)


@pytest.mark.frameworks
@pytest.mark.parametrize(("kind", "ceil_mode", "counts_padding"), POOLS)
def test_the_reference_of_that_gradient_is_pytorchs(kind, ceil_mode, counts_padding):
    import torch

    x, options = torch.tensor(ints(2, 2, 6, 8), requires_grad=True), {"count_include_pad": counts_padding}
    y = getattr(torch.nn.functional, f"{kind}_pool2d")(
        x, 3, 2, 1, ceil_mode=ceil_mode, **options if kind == "avg" else {}
    )
    y.backward(g := torch.tensor(ints(*y.shape)))
    got = testing.pool_grad_nchw(
        x.detach().numpy(), g.numpy(), (3, 3), (2, 2), [1] * 4, kind, ceil_mode, counts_padding
    )
    np.testing.assert_allclose(got, x.grad, atol=1e-6)


X, M = te.placeholder((2, 3, 4, 4), name="X"), te.placeholder((2, 4, 4), name="M")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.matmul(X, M), r"X has a batch of \[2, 3\], but M has \[2\]"),
        (lambda: nn.dense(te.placeholder((4,)), M), r"needs a tensor of shape \[m, k\]"),
        (lambda: nn.dense(M, M, auto_scheduler_rewritten_layout="4j4k"), "layouts of TVM's tuners"),
        (lambda: topi.collapse_sum(X, (2, 4)), "cannot sum X"),
        (lambda: topi.collapse_sum(X, (te.var("n"),)), "cannot sum X"),
        (lambda: topi.collapse_sum(M, (2, 2, 4, 4)), "cannot sum M"),
        (lambda: nn.pool_grad(X, X, 2, 2, 0, "max"), r"to have shape \[2, 3, 2, 2\]"),
        (lambda: nn.pool_grad(X, X, 2, 2, 0, "max", False, "NHWC"), r"to have shape \[2, 1, 2, 4\]"),
        (lambda: nn.pool2d(X, 2, 2), "unknown pool_type"),
        (lambda: te.reduce_axis((0, 4), "k", "threadIdx.x"), "cannot have a thread tag"),
        (lambda: tvm.nd.empty((4,), "float32", tvm.cpu(), "global.texture"), "no arrays in the scope"),
    ],
)
def test_what_cannot_be_heeded_is_refused(mistake, message):
    with pytest.raises(tvm.TexError, match=message):
        mistake()


@pytest.mark.parametrize("target", ["llvm", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("cuda", "opencl"))])
def test_a_timer_cools_down_and_flushes(target, monkeypatch):
    A, dev, events = te.placeholder((4,)), tvm.device(target), []
    with tvm.target.Target(target):
        func = tvm.build(topi.generic.schedule_injective(B := A + 1), [A, B])
    a, b = tvm.nd.array(np.arange(4, dtype="float32"), dev, None), tvm.nd.empty((4,), "float32", dev, "global")
    copyto = tvm.nd.NDArray.copyto
    monkeypatch.setattr(time, "sleep", events.append)
    monkeypatch.setattr(tvm.nd.NDArray, "copyto", lambda x, y: events.append(copyto(x, y).shape))
    assert len(func.time_evaluator(func.entry_name, dev, 1, 3, 0, 100, 500, 2, 64, "")(a, b).results) == 3
    assert events == [0.5, (64,), (64,), 0.5, (64,)]
    assert b.numpy().tolist() == [1, 2, 3, 4]


def test_check_numerical_grads():
    def function(x, y):
        return (np.sin(x) * y + np.maximum(x, 0)).sum()

    x, y, check_grads = np.float32([[0, 1], [-2, 3]]), np.float64(2.5), tvm.testing.check_numerical_grads
    dx, dy = np.cos(x) * y + (x > 0), np.sin(x).sum()
    check_grads(function, [x, y], [dx, dy], atol=1e-3, rtol=1e-3)
    check_grads(function, {"x": x, "y": y}, {"y": dy}, function(x, y))
    check_grads(lambda n: (n**2).sum(), [np.arange(3)], [2 * np.arange(3)])
    for wrong, message in [([dx, -dy], "input 1 is .* away"), ([dx * 1.3], "input 0 is"), ([dx[0]], "has the shape")]:
        with pytest.raises(AssertionError, match=message):
            check_grads(function, [x, y], wrong)
    with pytest.raises(ValueError, match="not finite"):
        check_grads(function, [x, y], [dx * np.nan])


@pytest.mark.thorough
def test_the_timer_of_a_model_cools_down_too(monkeypatch):
    x, waits = tvm.relay.var("x", shape=(4,), span=None), []
    built = tvm.relay.build(tvm.relay.Function([x], x + tvm.relay.const(1.0, span=None), span=None), "llvm")
    model = tvm.contrib.graph_executor.GraphModule(built["default"](tvm.cpu()))
    monkeypatch.setattr(time, "sleep", waits.append)
    model.benchmark(tvm.cpu(), repeat=2, cooldown_interval_ms=250, x=np.ones(4, "float32"))
    model.module.time_evaluator("run", tvm.cpu(), 1, 3, 0, 100, 500, repeats_to_cooldown=3)()
    assert waits == [0.25, 0.25, 0.5]
    assert model.get_output(0).numpy().tolist() == [2] * 4

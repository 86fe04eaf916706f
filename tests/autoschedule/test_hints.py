"""Hints guide the schedules of symbolic sizes. They change no result, and let no memory grow quadratically."""

import numpy as np
import pytest

import tex
from tests.gpu_sweep import TARGET
from tests.support import workloads
from tests.support.contractions import with_gradients
from tests.support.optimizers import light_c
from tex import te
from tex.arith.hints import guess, outgrows
from tex.autoschedule.schedule import plan_for
from tex.driver.lower import lower_schedule
from tex.target import Target
from tex.tir.faults import has_faults
from tex.tir.queries.memory import buffers_allocated
from tex.tune.keys import program_key
from tutorials.gallery.attention import causal


def test_an_extent_is_evaluated_at_the_hints():
    n, m = te.var("n", hint=7), te.var("m")
    assert [guess(x, unknown=-1) for x in (n * 16, (n + 1) // 2, n - 7, n * m, te.const(1))] == [112, 4, 2, -1, 1]
    assert outgrows([n, n * 16], [n, m])
    assert not outgrows([n - 2, te.const(99)], [n * m])


@pytest.mark.parametrize(("dtype", "hint"), [("float32", 4), ("int32", 0), ("int32", 2.5)])
def test_a_hint_is_a_length(dtype, hint):
    with pytest.raises(tex.TexError, match="cannot have the hint"):
        te.var("n", dtype, hint=hint)


def test_a_hint_is_no_part_of_a_records_key():
    sizes = te.var("n"), te.size_var("n", hint=8)
    assert len({program_key(workloads.product("float32", 1, n, 8, 8).outputs) for n in sizes}) == 1


@pytest.mark.parametrize("target", [Target("c"), TARGET], ids=["c", "cuda"])
@pytest.mark.parametrize("rows", [4, 2048])
def test_a_hinted_size_gets_the_knobs_of_its_hint(target, rows):
    products = (workloads.product("float16", 1, n, 512, 4096) for n in (rows, te.var("n", hint=rows)))
    static, hinted = ({k: x.value for k, x in plan_for(y.outputs, target).choices.knobs.items()} for y in products)
    assert static == hinted


@pytest.mark.parametrize(("target", "depth"), [(Target("c"), te.var("d", hint=64)), (TARGET, 64)], ids=["c", "cuda"])
@pytest.mark.thorough
def test_attention_that_is_made_for_few_tokens_stores_no_scores(target, depth):
    shape = te.var("b", hint=2), 2, te.var("n", hint=8), depth
    inputs = [te.placeholder(shape, "float16", x) for x in "QKV"]
    inputs, outputs = with_gradients(inputs, causal(*inputs))
    function = lower_schedule(plan_for(outputs, target).schedule, [*inputs, *outputs], "main", None)
    assert not [x for x in buffers_allocated(function.body) if outgrows(x.shape, inputs[0].shape)]


@pytest.mark.thorough
def test_the_gradients_of_masked_attention_need_not_come_with_its_result():
    *inputs, Head = (te.placeholder((1, 2, n, 64), "float16", x) for n in [te.var("n", hint=256)] for x in "QKVH")
    grads = te.gradient(causal(*inputs), inputs, Head)
    assert not lower_schedule(plan_for(grads, TARGET).schedule, [*inputs, Head, *grads], "main", None).problems


def check_alike(hinted, plain, shapes):
    rng = np.random.default_rng(0)
    ours = [rng.standard_normal(x, "float32") for x in shapes]
    plain(*(theirs := [x.copy() for x in ours]))
    hinted(*ours)
    for got, right in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-3, atol=1e-3)


@pytest.mark.thorough
def test_a_norms_gradients_share_one_pass_at_any_size():
    shapes = {"X": (3, te.var("n", hint=512), 64), "Scale": (64,), "Shift": (64,)}
    inputs = [te.placeholder(shape, name=name) for name, shape in shapes.items()]
    inputs, outputs = with_gradients(inputs, tex.topi.nn.layer_norm(*inputs, [2]))
    plan = plan_for(outputs, Target("c"))
    assert "compute_with" in plan.script()
    with light_c():
        hinted, plain = (tex.build(s, [*inputs, *outputs]) for s in (plan.schedule, te.create_schedule(outputs)))
    for n in (0, 1, 131):
        check_alike(hinted, plain, [(3, n, 64) if x.ndim == 3 else (64,) for x in (*inputs, *outputs)])


@pytest.mark.thorough
def test_ragged_tiles_and_panels_are_right_at_every_size():
    inputs = [te.placeholder((2, n, 16), name=x) for n in [te.var("n", hint=256)] for x in "QKV"]
    scores = tex.topi.nn.batch_matmul(*inputs[:2])
    mixed = tex.topi.nn.batch_matmul(tex.topi.nn.softmax(scores), inputs[2], transpose_b=False)
    products, attention = tex.jit(inputs[:2], scores), tex.jit(inputs, mixed)
    for n in (1, 3, 16, 47, 65, 130):
        q, k, v = np.random.default_rng(n).standard_normal((3, 2, n, 16), "float32")
        weights = np.exp(right := q @ k.transpose(0, 2, 1))
        np.testing.assert_allclose(products(q, k), right, atol=1e-4)
        np.testing.assert_allclose(attention(q, k, v), weights @ v / weights.sum(2, keepdims=True), atol=1e-4)


@pytest.mark.thorough
def test_stages_that_share_a_band_may_fuse_sizes_that_turn_out_empty():
    norm = workloads.batch_norm("float32", te.var("n", hint=16), 32, te.var("side", hint=32))
    inputs, outputs = with_gradients(norm.inputs, norm.outputs[0])
    plan = plan_for(outputs, Target("c"))
    assert "compute_with" in plan.script()
    with light_c():
        hinted, plain = (tex.build(s, [*inputs, *outputs]) for s in (plan.schedule, te.create_schedule(outputs)))
    for n, side in [(2, 0), (0, 3), (3, 5)]:
        check_alike(hinted, plain, [(n, 32, side, side) if x.ndim == 4 else (32,) for x in (*inputs, *outputs)])


@pytest.mark.parametrize("target", ["c", pytest.param("cuda", marks=pytest.mark.thorough)])
def test_a_scan_that_is_made_for_many_steps_takes_any_number(target):
    X = te.placeholder((n := te.var("n", hint=50_000),), name="X")
    State = te.placeholder((n,), name="State")
    first, later = te.compute((1,), lambda t: X[0]), te.compute((n,), lambda t: State[t - 1] * 0.5 + X[t])
    Decayed = te.scan(first, later, State, inputs=[X])
    func = tex.jit([X], Decayed, target, config={f"{Decayed.name}.chunks": True})
    for steps in (1, 50, 3000, 120_001 if target == "c" else 2):
        x = np.random.default_rng(steps).standard_normal(steps, "float32")
        np.testing.assert_allclose(func(x), np.convolve(x, 0.5 ** np.arange(40))[:steps], atol=1e-5)


def test_a_small_hint_leaves_a_crowded_scatter_accurate():
    Table, Words = te.placeholder((4,)), te.placeholder((te.size_var("n", hint=3),), "int32")
    Picked, Head = te.compute(Words.shape, lambda i: Table[Words[i]]), te.placeholder(Words.shape)
    gradient = tex.jit([Words, Head], te.gradient(Picked, Table, Head))
    (sums,) = np.atleast_2d(gradient(np.zeros(1 << 22, "int32"), np.full(1 << 22, 0.1, "float32")))
    np.testing.assert_allclose(sums, [0.1 * (1 << 22), 0, 0, 0], rtol=1e-5)


def windows(length, count):
    return [slice(n * length // count, -(-(n + 1) * length // count)) for n in range(count)]


@pytest.mark.thorough
def test_uneven_windows_of_any_size_need_no_tests_and_no_search():
    X = te.placeholder((2, 2, te.size_var("h", hint=32), te.size_var("w", hint=32)), name="X")
    inputs, outputs = with_gradients([X], tex.topi.nn.adaptive_pool(X, (3, 5), "avg"))
    function = lower_schedule(plan_for(outputs, Target("c")).schedule, [*inputs, *outputs], "main", None)
    assert not has_faults(function.body)
    with light_c():
        func = tex.jit(inputs, outputs)
        for sides in [(2, 5), (7, 37)]:
            x, head = (np.random.default_rng(0).random((2, 2, *shape), "float32") for shape in (sides, (3, 5)))
            means, grad = np.empty_like(head), np.zeros_like(x)
            for i, j in np.ndindex(3, 5):
                window = np.s_[..., windows(sides[0], 3)[i], windows(sides[1], 5)[j]]
                means[..., i, j] = x[window].mean((2, 3))
                grad[window] += head[..., i, j, None, None] / x[window][0, 0].size
            for got, right in zip(func(x, head), (means, grad), strict=True):
                np.testing.assert_allclose(got, right, rtol=1e-5)


def test_a_ragged_tail_is_cut_off_by_one_loop():
    X = te.placeholder((n := te.var("n"),), name="X")
    Total = te.compute((), lambda: te.sum(X[k := te.reduce_axis((0, n), "k")], axis=k))
    s = te.create_schedule(Total.op)
    Lanes = s.rfactor(Total, s[Total].split(Total.op.reduce_axis[0], 4)[1])
    blocks, steps = s[Lanes].split(s[Lanes].op.reduce_axis[0], 16)
    outer, inner = s[Lanes].split(blocks, 8)
    s[Lanes].reorder(outer, inner, steps, s[Lanes].op.axis[0])
    s[Lanes].vectorize(s[Lanes].op.axis[0])
    assert str(tex.trace_passes(s, [X, Total])["partition_loops"]).count("X[") <= 3
    func = tex.build(s, [X, Total])
    for length in (0, 3, 512, 1100):
        func(np.ones(length, "float32"), total := np.empty((), "float32"))
        assert total == length


def test_a_scatter_adds_in_float64_only_at_the_sizes_that_need_it():
    Table, Words = te.placeholder((4,)), te.placeholder((te.size_var("n", hint=512),), "int32")
    Picked, Head = te.compute(Words.shape, lambda i: Table[Words[i]]), te.placeholder(Words.shape)
    gradient = tex.jit([Words, Head], te.gradient(Picked, Table, Head))
    for length, dtype in [(1 << 16, "float32"), ((1 << 16) + 1, "float64")]:
        words, head = np.zeros(length, "int32"), np.full(length, 0.1, "float32")
        assert np.ravel(gradient(words, head))[0] == np.float32(np.cumsum(head, dtype=dtype)[-1])
        words[-1] = 4
        with pytest.raises(tex.TexError, match="4"):
            gradient(words, head)

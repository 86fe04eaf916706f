"""Large intermediates that a GPU makes tile by tile. The numbers to match are those of the CPU's plain loops."""

import math

import numpy as np
import pytest

import tex
from tests.gpu_sweep import scratch_of, size_in_bytes
from tests.support.assembly import disassembled, inner_loop
from tests.support.contractions import called, instructions, jitted, on, with_gradients
from tests.support.hard_data import rounded, stored
from tests.support.optimizers import light_c
from tex import te, topi
from tex.autoschedule.schedule import plan_for
from tex.runtime.devices.conversion import from_bits
from tutorials.gallery import attention as variants
from tutorials.gallery.cross_entropy import linear_cross_entropy
from tutorials.gallery.kernel_sum import kernel_sum

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TOLERANCES = {"float32": 3e-5, "float16": 2e-3, "bfloat16": 1e-2}  # of the largest result


def heads(dtype, queries, keys, depth=64, counts=(1, 2, 2)):
    batch, own, shared = counts
    shapes = (batch, own, queries, depth), *[(batch, shared, keys, depth)] * 2
    return [te.placeholder(shape, dtype, name) for shape, name in zip(shapes, "QKV", strict=True)]


def drawn(inputs, sizes=None):
    rng = np.random.default_rng(0)
    shapes = ([(sizes or {}).get(getattr(n, "name", None)) or int(n) for n in x.shape] for x in inputs)
    return [
        rounded(rng.standard_normal(shape), str(x.dtype)) if x.dtype.is_float else rng.integers(0, 2, shape)
        for x, shape in zip(inputs, shapes, strict=True)
    ]


def check(func, arrays, shapes=None):
    """Compare with the default schedule, NaN for NaN."""
    assert any(value for name, value in func.config.items() if name.endswith((".sweep", ".few_weights", ".few_rows")))
    inputs, outputs, results = func.inputs, func.outputs, called(func, *arrays)
    given = [
        tex.nd.empty(x.shape, y.dtype).copyfrom(stored(x, str(y.dtype))) for x, y in zip(arrays, inputs, strict=True)
    ]
    wanted = [tex.nd.empty(x.shape, y.dtype) for x, y in zip(results, outputs, strict=True)]
    with light_c():
        tex.build(te.create_schedule(list(outputs)), [*inputs, *outputs], "c")(*given, *wanted)
    for got, array in zip(results, wanted, strict=True):
        want = (from_bits(array.numpy()) if array.dtype == "bfloat16" else array.numpy()).astype("float64")
        largest = np.abs(want[np.isfinite(want)]).max(initial=0.1)
        np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCES[str(array.dtype)] * largest)


def trained(inputs, output, target, **knobs):
    return jitted(*with_gradients(inputs, output), target, **knobs)


@pytest.mark.parametrize(
    ("arch", "dtype", "depth"),
    [
        (90, "bfloat16", 64),
        pytest.param(75, "float16", 36, marks=pytest.mark.thorough),
    ],
)
def test_grouped_causal_attention_and_its_gradients_take_three_sweeps_on_cuda(arch, dtype, depth):
    inputs = heads(dtype, 130, 150, depth, (1, 2, 1))
    func = trained(inputs, variants.causal(*inputs), on(arch))
    assert instructions(func) == ["wgmma" if arch == 90 else "mma"] * 3
    assert len(func.module.imported_modules[0].kernels) <= 12  # with those that test for finite data
    check(func, drawn(func.inputs))


@pytest.mark.thorough
@pytest.mark.parametrize("variant", ["windowed", "soft_capped", "alibi"])
def test_other_scores_on_cuda(variant):
    inputs, slopes = heads("bfloat16", 150, 150), te.placeholder((2,), name="Slopes")
    output = getattr(variants, variant)(*inputs, {"windowed": 50, "soft_capped": 5.0, "alibi": slopes}[variant])
    func = tex.jit([*inputs, slopes] if variant == "alibi" else inputs, [output], on(90))
    assert instructions(func) == ["wgmma"]
    check(func, drawn(func.inputs))


@pytest.mark.parametrize(("dtype", "target"), [("bfloat16", on(90)), ("float32", on(80))], ids=["tensor", "plain"])
@pytest.mark.thorough
def test_masked_rows_and_infinities_on_cuda(dtype, target):
    *inputs, bias = *heads(dtype, 100, 140, 32), te.placeholder((100, 140), name="Bias")
    output = variants.attention(*inputs, lambda x, h, i, j: x + bias[i, j])
    func = jitted([*inputs, bias], [output], target, sweep=True)
    *_, v, b = arrays = drawn(func.inputs)
    b[0], b[1, :-1], b[2, 1:], b[3], b[4, 70], b[5, -1] = -np.inf, -np.inf, -np.inf, b[3] * 30 - 200, np.inf, np.nan
    b[6, :70], b[1:3, 9], v[0, 1, 9, 3] = np.finfo("float32").min, 0, np.inf
    b[[3, 6], 9] = b[[3, 6]].max(1)
    check(func, arrays)


@pytest.mark.thorough
def test_a_value_that_a_mask_hides_may_be_anything_on_cuda():
    inputs = heads("bfloat16", 130, 130)
    func = tex.jit(inputs, [topi.nn.attention(*inputs, causal=True)], on(90))
    *_, v = arrays = drawn(inputs)
    v[0, 0, 40, 3], v[0, 1, 100] = -np.inf, np.nan
    assert instructions(func) == ["wgmma"]
    check(func, arrays)


@pytest.mark.thorough
def test_any_number_of_tokens_on_cuda():
    inputs = heads("bfloat16", te.var("m"), te.var("n"), 16, (te.var("batch"), 2, 1))
    func = trained(inputs, variants.causal(*inputs), on(90))
    for sizes in (1, 1, 1), (2, 70, 131), (1, 129, 5):
        check(func, drawn(func.inputs, dict(zip(("batch", "m", "n"), sizes, strict=True))))


@pytest.mark.parametrize("target", [pytest.param("cuda", marks=pytest.mark.thorough), "opencl"])
def test_a_kernel_sum_and_its_gradients(target):
    inputs = [te.placeholder(shape) for shape in ((150, 3), (300, 3), (300, 2))]
    func = trained(inputs, kernel_sum(*inputs, 1.0), target, sweep=True)
    check(func, drawn(func.inputs))


@pytest.mark.thorough
def test_a_deep_product_gives_each_tile_a_block_on_cuda():
    inputs = (
        te.placeholder((420, 320), "float16"),
        te.placeholder((500, 320), "float16"),
        te.placeholder((420,), "int32"),
    )
    func = tex.jit(inputs, [topi.sum(linear_cross_entropy(*inputs))], on(90))
    assert instructions(func) == ["wgmma"]
    assert "split=True" in func.script()
    check(func, drawn(inputs))


@pytest.mark.thorough
def test_the_gradient_of_a_bias_takes_slabs_on_cuda():
    *inputs, bias = *heads("bfloat16", 130, 70, 16, (2, 1, 1)), te.placeholder((130, 70), name="Bias")
    output, head = topi.nn.attention(*inputs, mask=bias), te.placeholder(inputs[0].shape, "bfloat16", "head")
    func = jitted([*inputs, bias, head], te.gradient(output, [bias], head), on(80), sweep=True, slab=128)
    assert "s.in_slabs(" in func.script()
    check(func, drawn(func.inputs))


@pytest.mark.thorough
def test_wide_results_take_slabs_on_cuda():
    dtype = "bfloat16"
    inputs = te.placeholder((390, 300), dtype), te.placeholder((400, 300), dtype), te.placeholder((390,), "int32")
    func = trained(inputs, linear_cross_entropy(*inputs), on(90), sweep=True, slab=128)
    assert func.script().count("s.in_slabs(") >= 2
    x, w, *others = drawn(func.inputs)
    check(func, [x / 8, w, *others])


@pytest.mark.thorough
def test_heads_that_share_their_values_decode_together_on_cuda():
    inputs = heads("float16", 1, te.var("n"), 64, (2, 12, 2))
    func = tex.jit(inputs, [variants.attention(*inputs)], on(90))
    assert "left_in_registers=True" in func.script()
    for keys in 1, 1100:
        check(func, drawn(inputs, {"n": keys}))


@pytest.mark.parametrize("target", ["cuda", pytest.param("opencl", marks=pytest.mark.thorough)])
def test_decoding_splits_its_keys_among_warps(target):
    inputs = heads("float16", 1, te.var("n"), 40, (1, 6, 2))
    func = tex.jit(inputs, [variants.attention(*inputs)], target)
    assert "split=True" in func.script()
    assert len(func.module.imported_modules[0].kernels) == 3
    for keys in 1, 1100:
        *_, v = arrays = drawn(inputs, {"n": keys})
        v[0, 1, -1, 3] = np.inf
        check(func, arrays)


@pytest.mark.thorough
def test_the_rows_of_a_sweep_on_plain_cores_take_different_banks_on_cuda():
    inputs = heads("float32", 300, 70, 32, (1, 1, 1))
    func = jitted(inputs, [variants.attention(*inputs)], on(80), sweep=True, tile="256x8 by 128")
    assert {x.conflicts for kernel in func.module.report() for x in kernel.accesses if x.conflicts} == {1}
    check(func, drawn(inputs))


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.thorough)])
def test_a_few_rows_of_weights_may_have_any_size_on_cuda(dtype):
    inputs = W, V = te.placeholder((4, 600)), te.placeholder((600, 40), dtype)
    k = te.reduce_axis((0, 600), "k")
    func = tex.jit(inputs, [te.compute((4, 40), lambda i, j: te.sum(W[i, k] * V[k, j].astype("float32"), k))], on(80))
    assert "left_in_registers=True" in func.script()
    w, v = drawn(inputs)
    w = rounded(w * [[1e-20], [1e30], [1], [1]] * np.geomspace(1e-3, 1e3, 600), "float32")
    for array, place in (w, (2, 7)), (v, (590, 5)):
        array[place] = np.inf
        (got,), is_finite = called(func, w, v), np.isfinite(want := (w[:, :, None] * v).sum(1))
        np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
        assert (abs(got - want) < 3e-5 * abs(w) @ abs(v))[is_finite].all()
        array[place] = 1


@pytest.mark.thorough
def test_a_checked_build_keeps_its_tensor_cores_on_cuda():
    inputs = heads("bfloat16", 100, 130, 32)
    func = tex.jit(inputs, [variants.causal(*inputs)], on(90), checked=True)
    assert instructions(func) == ["wgmma"]
    check(func, drawn(inputs))


@pytest.mark.thorough
def test_the_knob_gives_the_stored_form():
    inputs = heads("bfloat16", 256, 256)
    scripts = [jitted(inputs, [variants.causal(*inputs)], on(90), sweep=x).script() for x in (True, False)]
    assert ["s.chain(" in x for x in scripts] == [True, False]


def scratch_bytes(inputs, output, target):
    inputs, outputs = with_gradients(inputs, output)
    plan = plan_for(outputs, tex.target.Target(target))
    return size_in_bytes(scratch_of(tex.lower(plan.schedule, [*inputs, *outputs])["main"].body))


@pytest.mark.parametrize(
    ("dtype", "target"), [("bfloat16", "cuda -arch=sm_90"), ("float32", "opencl")], ids=["tensor", "plain"]
)
@pytest.mark.thorough
def test_training_attention_stores_no_scores(dtype, target):
    inputs = heads(dtype, 16384, 16384, counts=(1, 8, 8))
    assert 0 < scratch_bytes(inputs, topi.nn.attention(*inputs, causal=True), target) < 100e6


@pytest.mark.parametrize(
    ("dtype", "features"),
    [
        ("float32", 768),
        ("bfloat16", 4096),
        *(pytest.param("float32", x, marks=pytest.mark.thorough) for x in (1024, 4096)),
    ],
)
def test_training_a_cross_entropy_stores_no_logits(dtype, features):
    inputs = [te.placeholder((x, features), dtype) for x in (8192, 32768)] + [te.placeholder((8192,), "int32")]
    assert 0 < scratch_bytes(inputs, linear_cross_entropy(*inputs), "cuda -arch=sm_90") < 8192 * 32768 * 4 / 10


@pytest.mark.thorough
def test_the_inner_loop_of_attention_is_that_of_a_kernel_by_hand():
    inputs = Q, K, V = heads("bfloat16", 4096, 4096, counts=(4, 16, 16))
    scores = topi.nn.batch_matmul(*(topi.reshape(x, (64, 4096, 64)) for x in (Q, K)), out_dtype="float32")
    masked = te.compute(scores.shape, lambda b, i, j: te.if_then_else(j <= i, scores[b, i, j] / 8, -math.inf))
    weights = topi.cast(topi.nn.softmax(masked), "bfloat16")
    func = tex.jit(inputs, [topi.nn.batch_matmul(weights, topi.reshape(V, (64, 4096, 64)), transpose_b=False)], on(90))
    (*_, kernel), counts = func.module.report(), inner_loop(disassembled(func.module, "90a"), "HGMMA")
    assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)
    assert [counts[x] for x in ("HGMMA", "SHFL", "F2FP", "BAR")] == [8, 4, 16, 1]
    assert counts["MUFU"] <= 36
    assert counts.total() < 580  # of which the mask's, a fifth, run in one tile alone


@pytest.mark.thorough
def test_a_maximum_of_halves_rolls_on_tensor_cores():
    arrays = [np.random.default_rng(n).standard_normal((n, 16)).astype("float16") for n in (100, 130, 130)]
    inputs = Q, K, V = [te.placeholder(x.shape, "float16") for x in arrays]
    Y = tex.topi.matmul(tex.topi.nn.softmax(tex.topi.nn.dense(Q, K)), V)
    function, (q, k, v) = tex.jit(inputs, Y, "cuda -arch=sm_80"), (x.astype(float) for x in arrays)
    weights = np.exp((q @ k.T).astype("float16").astype(float))
    np.testing.assert_allclose(function(*arrays), weights / weights.sum(1, keepdims=True) @ v, atol=2e-2)
    assert "s.chain(" in function.script()


@pytest.mark.thorough
def test_statistics_that_need_one_another_are_not_joined():
    shapes = (100, 3), (130, 3), (130, 9), (100, 9)
    inputs = X, Y, V, Head = [te.placeholder(x) for x in shapes]
    S = tex.topi.nn.dense(X, Y)
    Mixed = tex.topi.matmul(tex.topi.nn.softmax(S, 0) * tex.topi.nn.softmax(S, 1), V)
    outputs, arrays = (
        [Mixed, *te.gradient(Mixed, [X, Y, V], Head)],
        [np.random.default_rng(x).random(x, "float32") for x in shapes],
    )
    for got, wanted in zip(*(tex.jit(inputs, outputs, x)(*arrays) for x in ("cuda", "c")), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize(("arch", "dtype"), [(90, "float16"), pytest.param(80, "bfloat16", marks=pytest.mark.thorough)])
def test_the_faintest_weight_keeps_an_infinity_on_cuda(arch, dtype):
    *inputs, bias = *heads(dtype, 100, 130, 16), te.placeholder((100, 130), name="Bias")
    output, head = topi.nn.attention(*inputs, mask=bias), te.placeholder(inputs[0].shape, dtype, "head")
    func = tex.jit([*inputs, bias, head], [output, *te.gradient(output, inputs[2:], head)], on(arch))
    assert len(instructions(func)) == 2
    q, k, v, b, h = drawn(func.inputs)
    b[:, 70], b[9] = -np.linspace(0, 95, 100), -np.linspace(0, 92, 130)
    v[..., 70, 3], v[..., 70, 4], h[..., 9, 5] = np.inf, -np.inf, np.inf
    check(func, arrays := [q / 8, k, v, b, h])
    mixed, gradient = called(func, *arrays)
    assert (mixed[..., 3:5] == [np.inf, -np.inf]).all()
    assert (gradient[..., 5] == np.inf).all()


@pytest.mark.thorough
def test_an_infinite_sum_outlasts_any_growth_of_its_weights_on_cuda():
    inputs = W, V = te.placeholder((b := te.var("b"), 2, 4200)), te.placeholder((b, 4200, 32), "float16")
    k = te.reduce_axis((0, 4200), "k")
    Y = te.compute((b, 2, 32), lambda n, i, j: te.sum(W[n, i, k] * V[n, k, j].astype("float32"), k))
    func, w, v = tex.jit(inputs, [Y], on(80)), np.full((1, 2, 4200), 1e-30), np.ones((1, 4200, 32))
    assert "left_in_registers=True" in func.script()
    w[..., -1], v[0, 0, 0] = 1e30, np.inf
    np.testing.assert_allclose(called(func, w, v)[0], w @ v, rtol=1e-4)


@pytest.mark.thorough
def test_quick_functions_stay_within_the_bound_on_sums_on_cuda():
    """Row i has the power x[i] in each column, and the divisor d[i]."""
    inputs = Q, K, X, D = [te.placeholder((n, 16), "float16") for n in (128, 96)] + [
        te.placeholder((128,)) for _ in "XD"
    ]
    S = topi.nn.dense(Q, K, out_dtype="float32")
    E = te.compute(S.shape, lambda i, j: te.exp(S[i, j] + X[i]) / D[i])
    q, k, x, d = np.zeros((128, 16)), np.zeros((96, 16)), rounded(np.linspace(-106, 84, 128), "float32"), np.ones(128)
    x[:8], d[:8] = [np.inf, -np.inf, np.nan, -80, 84, 0, 0, 89], [1, 1, 1, 2.0**-140, 2.0**127, 0, np.inf, 1]
    want = rounded(rounded(np.exp(x), "float32") / d, "float32")
    total = jitted(inputs, [topi.sum(E, 1)], on(80), sweep=True)
    assert "tex_quick_exp2" in total.module.imported_modules[0].get_source()
    np.testing.assert_allclose(called(total, q, k, x, d)[0] / 96, want, rtol=1e-5, atol=2.0**-149)
    for output, wanted in (topi.max(E, 1), want), (topi.sum(topi.abs(E - 1), 1), abs(want - 1) * 96):
        func = jitted(inputs, [output], on(80), sweep=True)
        assert instructions(func) == ["mma"]
        assert "tex_quick" not in func.module.imported_modules[0].get_source()
        np.testing.assert_allclose(called(func, q, k, x, d)[0], wanted, rtol=1e-6, atol=2.0**-149)


@pytest.mark.thorough
def test_heads_side_by_side_and_a_decay_take_sweeps():
    inputs = Q, K, V, G = [*(te.placeholder((128, 64), "float16", x) for x in "QKV"), te.placeholder((128,), name="G")]
    k, j = te.reduce_axis((0, 32)), te.reduce_axis((0, 128))

    def product(h, i, j):
        return te.sum(Q[i, h * 32 + k].astype("float32") * K[j, h * 32 + k].astype("float32"), axis=k)

    S = te.compute((2, 128, 128), product)
    W = te.compute(S.shape, lambda h, i, j: S[h, i, j] * te.sigmoid(G[i] - G[j]))
    Y = te.compute(Q.shape, lambda i, c: te.sum(W[c // 32, i, j] * V[j, c].astype("float32"), axis=j))
    func = jitted(inputs, [Y.astype("float16")], on(80))
    check(func, drawn(func.inputs))

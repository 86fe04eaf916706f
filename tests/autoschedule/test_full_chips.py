"""What is no product still fills a GPU: reductions, rows, windows, transposes and scatters."""

from functools import partial

import numpy as np
import pytest

import tex
from tests import gpu_sweep
from tests.support import workloads as w
from tests.support.optimizers import light_c
from tests.support.running import numbers, on_gpus
from tex import te, topi
from tex.autoschedule.gpu.chip import chip_for
from tex.autoschedule.schedule import plan_for
from tex.driver.lower import lower_schedule
from tex.tir.stmt import For, ForKind

pytestmark = pytest.mark.filterwarnings("error")
TOLERANCES = {"float32": 2e-5, "float16": 4e-3}


@pytest.fixture
def small_chip(monkeypatch):
    """Plan for two multiprocessors, on which small tensors get the schedules of large ones."""
    for module in ("autoschedule.schedule", "graph.compile"):
        monkeypatch.setattr(f"tex.{module}.chip_for", lambda target: chip_for(target)._replace(processors=2))


def arrays_for(workload):
    rng = np.random.default_rng(0)
    indices = iter(workload.indices(rng) if workload.indices else ())
    return [
        (rng.standard_normal([*map(int, x.shape)]) if x.dtype.is_float else next(indices)).astype(x.dtype)
        for x in workload.inputs
    ]


def results_of(workload, target, arrays, **options):
    results = tex.jit(workload.inputs, workload.outputs, target, **options)(*arrays)
    return results if isinstance(results, tuple) else (results,)


def assert_close(got, want, dtype):
    np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCES[dtype] * np.abs(want).max())


def widened(arrays):
    return [x.astype("float64") if x.dtype.kind == "f" else x for x in arrays]


def check_numbers(operator, dtype, sizes, target):
    """Hold an operator to NumPy. Its gradients are held to unscheduled loops in float64, and those to NumPy's slope."""
    workload, exact = operator(dtype, *sizes).with_gradients(), operator("float64", *sizes).with_gradients()
    got, *gradients = results_of(workload, target, arrays := arrays_for(workload))
    *inputs, head = widened(arrays)
    assert_close(got, workload.reference(*inputs), dtype)

    wanted, rng = [np.empty(x.shape) for x in gradients], np.random.default_rng(1)
    with light_c():
        tex.build(te.create_schedule(exact.outputs[1:]), [*exact.inputs, *exact.outputs[1:]])(*inputs, head, *wanted)
    for gradient, want in zip(gradients, wanted, strict=True):
        assert_close(gradient, want, dtype)
    if dtype == "float32":  # halves have ties, at which a maximum has no slope
        steps = [1e-7 * rng.standard_normal(x.shape) for x in wanted]
        moved = ([x + sign * step for x, step in zip(inputs, steps, strict=False)] for sign in (1, -1))
        above, below = (np.sum(head * workload.reference(*x, *inputs[len(steps) :])) for x in moved)
        np.testing.assert_allclose(sum(map(np.vdot, wanted, steps)), (above - below) / 2, rtol=1e-3)


def case(operator, dtype, *sizes, is_thorough=False):
    name = "-".join([operator.__name__, dtype, *map(str, sizes)]).replace(" ", "")
    return pytest.param(operator, dtype, sizes, id=name, marks=[pytest.mark.thorough] * is_thorough)


more = partial(case, is_thorough=True)
CASES = [
    case(w.sum_of_squares, "float32", (70_001,)),
    more(w.sum_of_squares, "float16", (40, 1000)),
    case(w.reduction, "float32", (1500, 36), 0),
    more(w.reduction, "float16", (900, 7), 0, "mean"),
    case(w.reduction, "float32", (9, 5, 1100), (0, 2), "max"),
    more(w.reduction, "float32", (300, 70), 1, "max"),
    more(w.reduction, "float32", (5, 40, 300), 1, "max"),
    case(w.softmax, "float16", (37, 200)),
    more(w.softmax, "float32", (3, 50, 33), 1),
    more(w.softmax, "float32", (300, 5)),
    more(w.log_softmax, "float32", (2, 50_001)),
    case(w.layer_norm, "float32", 150, 132),
    more(w.layer_norm, "float16", 1, 1992),
    more(w.layer_norm, "float16", 8, 155),
    more(w.rms_norm, "float16", 270, 256),
    more(w.group_norm, "float32", 2, 8, 8, 2),
    case(w.group_norm, "float32", 3, 10, 7, 2),
    more(w.batch_norm, "float32", 5, 6, 14),
    more(w.elementwise, "float16", 70, 136),
    case(w.transpose, "float16", (72, 136), (1, 0)),
    case(w.transpose, "float32", (3, 37, 5, 9), (0, 2, 3, 1)),
    more(w.transpose, "float32", (2, 6, 6, 20), (0, 3, 1, 2)),
    case(w.depthwise, "float32", 3, 6, 20, 3, 1),
    more(w.depthwise, "float16", 2, 5, 23, 5, 2),
    more(w.depthwise, "float32", 2, 3, 16, 13, 1),
    case(w.depthwise_nhwc, "float16", 2, 24, 13, 3, 2),
    case(w.pool, "float32", 2, 7, 22, 3, 2, "max"),
    more(w.pool, "float32", 2, 7, 22, 2, 2, "avg"),
    more(w.per_sample, "float32", 3, 3, 12, 2, 3),
    case(w.embedding, "float32", 20, 12, 700),
    more(w.embedding, "float16", 20, 130, 90),
    case(w.sparse_product, "float32", 150, 40, 900, 5),
]


@pytest.mark.thorough
@on_gpus
@pytest.mark.parametrize(("operator", "dtype", "sizes"), CASES)
def test_an_operator_and_its_gradients_on_a_full_chip(operator, dtype, sizes, target, small_chip):
    check_numbers(operator, dtype, sizes, target)


@pytest.mark.thorough
@pytest.mark.parametrize(("operator", "dtype", "sizes"), CASES)
def test_an_operator_and_its_gradients_with_little_work(operator, dtype, sizes):
    check_numbers(operator, dtype, sizes, "cuda")


@on_gpus
@pytest.mark.thorough
def test_symbolic_sizes_are_split_over_blocks_too(target, small_chip):
    X = te.placeholder((te.var("n"), te.var("m")), name="X")
    function = tex.jit(X, [topi.sum(X * X), topi.max(X, 0), topi.nn.softmax(X), topi.transpose(X)], target)
    assert "rfactor" in function.script()
    for shape in (1, 1), (700, 37), (3, 5000):
        x = np.random.default_rng(0).standard_normal(shape, "float32")
        wanted = np.sum(x * x), x.max(0), np.exp(x) / np.exp(x).sum(1, keepdims=True), x.T
        for got, want in zip(function(x), wanted, strict=True):
            assert_close(got, want, "float32")


@on_gpus
def test_a_split_argmax_finds_the_first_of_equals_and_the_first_nan(target, small_chip):
    X, x = te.placeholder((3, 40_000)), numbers(3, 40_000)
    x[1, [31_000, 17_000]] = np.nan
    function = tex.jit(X, topi.argmax(X, 1), target)
    assert "threadIdx" in function.script()
    np.testing.assert_array_equal(function(x), x.argmax(1))


@pytest.mark.parametrize(
    "workload",
    [w.layer_norm("float16", 6, 72), w.depthwise("float32", 2, 3, 9, 3, 1), w.sparse_product("float32", 9, 7, 80, 5)],
    ids=["norm", "depthwise", "sparse"],
)
def test_the_script_makes_the_same_schedule(workload, small_chip):
    inputs, outputs, *_ = workload.with_gradients()
    plan, names = plan_for(outputs, tex.target.Target("cuda")), {}
    exec(plan.script(), names)
    replayed, own = (str(tex.lower(s, inputs + outputs)) for s in (names["schedule"](outputs), plan.schedule))
    assert replayed == own


@pytest.mark.parametrize(
    ("operator", "sizes"),
    [(w.softmax, ((20, 96),)), (w.reduction, ((1500, 12), 0)), (w.transpose, ((16, 24), (1, 0)))],
    ids=["softmax", "columns", "transpose"],
)
def test_each_knob_keeps_the_numbers(operator, sizes):
    workload = operator("float32", *sizes)
    arrays, usual = arrays_for(workload), plan_for(workload.outputs, tex.target.Target("cuda")).choices
    for name, knob in usual.knobs.items():
        (got,) = results_of(workload, "cuda", arrays, config={name: knob.options[-1]})
        assert_close(got, workload.reference(*arrays), "float32")


@on_gpus
@pytest.mark.optimized
def test_an_idle_thread_computes_on_no_unwritten_register(target):
    """LLVM would conclude that there is no such thread, and drop the guard of its store."""
    a, b = numbers(3, 5), numbers(18, 5)
    A, B = te.placeholder(a.shape), te.placeholder(b.shape)
    function = tex.jit([A, B], topi.nn.dense_pack(A, B), target)
    assert "zeroed" in function.module.imported_modules[0].get_source()
    np.testing.assert_array_equal(function(a, b), a @ b.T)


@on_gpus
@pytest.mark.parametrize("shape", [(5, 0), (0, 5), (0, 0)])
def test_an_empty_tensor_less_its_sums(shape, target):
    X = te.placeholder(shape)
    centred, sums = tex.jit(X, [X - topi.sum(X, 0, keepdims=True), topi.sum(X, 0)], target)(np.ones(shape, "float32"))
    assert centred.shape == shape
    np.testing.assert_array_equal(sums, np.zeros(shape[1]))


def test_a_window_over_more_operands_than_a_thread_has_registers():
    arrays, k = numbers(120, 12), te.reduce_axis((0, 3))
    inputs = [te.placeholder((12,)) for _ in arrays]
    out = te.compute((10,), lambda i: te.sum(sum(x[i + k] for x in inputs), k))
    np.testing.assert_array_equal(tex.jit(inputs, out, "cuda")(*arrays), np.convolve(arrays.sum(0), [1] * 3, "valid"))


def copies_of_a_statement(stmt):
    inside = max(map(copies_of_a_statement, stmt.bodies), default=1)
    return inside * int(stmt.extent) if isinstance(stmt, For) and stmt.kind is ForKind.UNROLLED else inside


def test_a_term_with_many_tests_is_unrolled_only_a_few_times(small_chip):
    x, divisors = numbers(20_063), range(120, 140)
    X, k = te.placeholder(x.shape), te.reduce_axis((0, 64))
    out = te.compute((20_000,), lambda i: te.sum(X[i + k], k, where=te.all(*((i * 7 + k) % n > 0 for n in divisors))))
    function, (i, j) = tex.jit(X, out, "cuda"), np.ogrid[:20_000, :64]
    body = lower_schedule(plan_for([out], tex.target.Target("cuda")).schedule, [X, out], "main", None).body
    assert 1 < copies_of_a_statement(body) <= 64
    np.testing.assert_array_equal(function(x), (x[i + j] * np.all([(i * 7 + j) % n for n in divisors], 0)).sum(1))


def kernels_for_hopper(workload):
    return tex.jit(workload.inputs, workload.outputs, gpu_sweep.TARGET).module.imported_modules[0].report()


@pytest.mark.parametrize(
    ("workload", "launches"),
    [
        (w.sum_of_squares("float32", (1 << 24,)), 2),
        (w.reduction("float32", (16384, 1024), 0), 2),
        (w.reduction("float16", (64, 128, 28, 28), (0, 2, 3)), 1),
        (w.softmax("float16", (4096, 4096)), 1),
        (w.layer_norm("float32", 4096, 768), 1),
        (w.transpose("float16", (2048, 1024), (1, 0)), 1),
        (w.elementwise("float16", 2048, 1024), 1),
    ],
    ids=["all", "columns", "channels", "softmax", "norm", "transpose", "elementwise"],
)
def test_a_large_input_is_read_in_whole_sectors_and_16_bytes_at_a_time(workload, launches):
    first, *_ = kernels = kernels_for_hopper(workload)
    (read,) = (x for x in first.accesses if x.buffer == "X")
    assert (len(kernels), read.width, read.sectors) == (launches, 16, read.least_sectors)
    assert first.grid[0] >= 128
    assert not first.stack_bytes


@pytest.mark.parametrize(
    ("workload", "launches"), [(w.batch_norm("float32", 32, 128, 56), 4), (w.group_norm("float32", 32, 128, 56, 32), 5)]
)
def test_training_a_norm_takes_few_launches(workload, launches):
    both = workload.with_gradients()
    plan = plan_for(both.outputs, gpu_sweep.TARGET)
    assert len(gpu_sweep.kernels_of(tex.lower(plan.schedule, [*both.inputs, *both.outputs])["main"].body)) == launches


def test_a_window_stores_no_padding_and_gives_each_thread_several_results():
    (kernel,) = kernels_for_hopper(w.depthwise("float32", 8, 96, 56, 7, 1))
    assert 4 * kernel.grid[0] * kernel.block[0] <= 8 * 96 * 56 * 56
    assert not kernel.stack_bytes


@on_gpus
def test_a_deterministic_scatter_adds_in_the_order_of_its_source(target):
    workload = w.embedding("float32", 5, 40, 600).with_gradients()
    table, tokens, head = arrays = arrays_for(workload)
    np.add.at(want := np.zeros_like(table), tokens, head)
    usual, ordered = (tex.jit(workload.inputs, workload.outputs, x) for x in (target, f"{target} -deterministic"))
    assert ["atomic" in x.module.imported_modules[0].get_source() for x in (usual, ordered)] == [True, False]
    np.testing.assert_array_equal(ordered(*arrays)[1], want)


@on_gpus
@pytest.mark.parametrize("option", ["", " -deterministic"])
def test_a_scatter_takes_symbolic_sizes_and_reports_a_bad_index(target, option):
    workload = w.embedding("float32", *map(te.var, ("words", "length", "tokens"))).with_gradients()
    function = tex.jit(workload.inputs, workload.outputs[1], target + option)
    for words, length, count in (3, 1, 500), (40, 130, 9), (4, 5, 0):
        table, head, tokens = numbers(words, length), numbers(count, length), np.arange(count, dtype="int32") % words
        np.add.at(want := np.zeros_like(table), tokens, head)
        np.testing.assert_array_equal(function(table, tokens, head), want)
    with pytest.raises(tex.TexError, match=r"Table\.grad"):
        function(numbers(4, 5), np.array([1, 4], "int32"), numbers(2, 5))


@on_gpus
def test_terms_for_one_element_take_one_atomic_and_none_if_their_test_fails(target):
    @te.hybrid.script
    def totals(keys, x):
        c = output_tensor((7,), "int32")  # noqa: F821
        for j in range(x.shape[1]):
            for i in range(x.shape[0]):
                if keys[i] < 7 and x[i, j] > 0:
                    c[keys[i]] += x[i, j]
        return c

    keys, x = np.arange(20_000, dtype="int32") % 9 * 3, numbers(20_000, 6, dtype="int32")
    inputs = [te.placeholder(array.shape, "int32") for array in (keys, x)]
    function = tex.jit(inputs, totals(*inputs), f"{target} -deterministic")  # which integers are in any order
    assert "has_terms" in function.module.imported_modules[0].get_source()
    np.testing.assert_array_equal(function(keys, x), np.bincount(keys, np.maximum(x, 0).sum(1))[:7])


# Seed 39 is left out: it stores the gradient of a deformable convolution's samples, which is a product.
@pytest.mark.parametrize("seed", [*range(39), 40, 41, 533])
def test_a_sample_of_the_sweep_finds_no_bad_schedule(seed):
    name, faults = gpu_sweep.examine(seed)
    assert not faults, name

"""Kernels that write where data says: their loops run at once rightly, keep their order, or are refused."""

import numpy as np
import pytest

import tex
from tests.support.kernels import compiled, declare, from_cell
from tests.support.running import on_every_target, on_gpus, refused, spread
from tex import te
from tex.errors import TexWarning

each = pytest.mark.parametrize
COUNT = 60_000
KEYS = np.random.default_rng(0).integers(0, 5, COUNT).astype("int32")


def scatter(statement, shape="(5,)"):
    lines = [f"c = output_tensor({shape}, x.dtype)", "for i in range(key.shape[0]):", f"    {statement}", "return c"]
    return from_cell("def f(key, x):\n" + "".join(f"    {line}\n" for line in lines))


def at_once(target):
    def schedule(stage, *axes):
        return stage.parallel(axes[0]) if target == "c" else spread(stage, axes[0], target, 64)

    return schedule


UPDATES = {
    "c[key[i]] += x[i]": np.add,
    "c[key[i]] -= x[i]": np.subtract,
    "c[key[i]] = max(x[i], c[key[i]])": np.maximum,
    "c[key[i]] ^= x[i]": np.bitwise_xor,
}
CASES = [(0, "int32"), (0, "float32"), (1, "float64"), (0, "float16"), (0, "int8"), (1, "int64"), (2, "float32")]
CASES += [(2, "uint8"), (2, "int64"), (3, "uint32")]


@on_every_target
@each("number, dtype", CASES)
@pytest.mark.thorough
def test_an_accumulation_loses_no_update(target, number, dtype):
    statement, function = list(UPDATES.items())[number]
    x = (np.arange(COUNT) % 3 if number < 2 else np.arange(COUNT) * 7 % 251).astype(dtype)
    want = np.zeros(5, "float64" if x.dtype.kind == "f" else dtype)
    function.at(want, KEYS, x)
    (got,) = compiled(scatter(statement), KEYS, x, target=target, schedule=at_once(target))
    np.testing.assert_array_equal(got, want.astype(dtype))


@each("bins, way", [(5, "f_own["), (200_000, "atomic_add_f32(&f[")])
def test_the_cpus_threads_have_copies_of_a_small_result(bins, way):
    inputs, (c,) = declare(scatter("c[key[i]] += x[i]", f"({bins},)"), [KEYS, ones := np.ones(COUNT, "float32")])
    s, got = te.create_schedule(c.op), np.empty(bins, "float32")
    s[c].parallel(c.op.axis[0])
    (func := tex.build(s, [*inputs, c]))(KEYS, ones, got)
    np.testing.assert_array_equal(got, np.bincount(KEYS, minlength=bins))
    assert way in func.get_source()
    with refused("index-out-of-bounds", "was -1"):
        func(KEYS - 1, ones, got)


def test_hlsl_counts_atomically():
    (got,) = compiled(scatter("c[key[i]] += x[i]"), KEYS, KEYS * 0 + 1, target="hlsl", schedule=at_once("hlsl"))
    np.testing.assert_array_equal(got, np.bincount(KEYS))
    with refused("not-supported", "atomic"):
        compiled(scatter("c[key[i]] += x[i]"), KEYS, KEYS.astype("float32"), target="hlsl", schedule=at_once("hlsl"))


@on_gpus
def test_a_histogram_in_shared_memory(target):
    kernel = from_cell("""
def f(key):
    c = output_tensor((5,), "int32")
    for b in bind("blockIdx.x", 100):
        own = allocate((5,), "int32", "shared")
        for t in bind("threadIdx.x", 60):
            for i in range(10):
                own[key[b * 600 + i * 60 + t]] += 1
        for t in bind("threadIdx.x", 5):
            c[t + key[0] - key[0]] += own[t]
    return c
""")
    np.testing.assert_array_equal(compiled(kernel, KEYS, target=target)[0], np.bincount(KEYS))


def test_the_lanes_of_a_vector_lose_no_update():
    kernel, ones = scatter("c[key[i]] += x[i]"), np.ones(COUNT, "float32")
    (got,) = compiled(kernel, KEYS, ones, schedule=lambda stage, i: stage.vectorize(i))
    np.testing.assert_array_equal(got, np.bincount(KEYS))


@on_every_target
def test_of_equal_indices_one_store_wins(target):
    x = np.arange(COUNT, dtype="int64") * (2**32 + 1)
    (got,) = compiled(scatter("c[key[i]] = x[i]"), KEYS, x, target=target, schedule=at_once(target))
    np.testing.assert_array_equal(got, x[got >> 32])
    np.testing.assert_array_equal(KEYS[got >> 32], range(5))


@on_every_target
@pytest.mark.thorough
def test_of_equal_indices_one_row_wins_whole(target):
    kernel, x = scatter("for j in range(300): c[key[i], j] = x[i]", "(5, 300)"), np.arange(COUNT, dtype="int32")
    (got,) = compiled(kernel, KEYS, x, target=target, schedule=at_once(target))
    np.testing.assert_array_equal(got, got[:, :1] * np.ones(300, "int32"))
    np.testing.assert_array_equal(KEYS[got[:, 0]], range(5))


UNDECIDED = scatter("c[key[i]] = c[key[i]] * 3 + x[i]")


def test_an_undecided_loop_keeps_its_order():
    with pytest.warns(TexWarning, match="i of f keeps its order"):
        (got,) = compiled(UNDECIDED, KEYS[:500], KEYS[:500] + 1, schedule=at_once("c"))
    np.testing.assert_array_equal(got, UNDECIDED(KEYS[:500], KEYS[:500] + 1))


def test_an_undecided_reorder_keeps_the_order_of_the_source():
    kernel, keys = scatter("for j in range(3): c[key[i] + j] = c[key[i] + j] * 3 + x[i]", "(7,)"), KEYS[:50]
    with pytest.warns(TexWarning, match="keep their order"):
        (got,) = compiled(kernel, keys, keys + 1, schedule=lambda stage, i, j: stage.reorder(j, i))
    np.testing.assert_array_equal(got, kernel(keys, keys + 1))


@on_gpus
@pytest.mark.thorough
def test_an_undecided_loop_is_bound_only_at_the_users_risk(target):
    keys = np.array([4, 2, 0, 1, 3], "int32")
    with refused("data-race", "checked=False"):
        compiled(UNDECIDED, keys, keys + 1, target=target, schedule=at_once(target))
    (got,) = compiled(UNDECIDED, keys, keys + 1, target=target, schedule=at_once(target), checked=False)
    np.testing.assert_array_equal(got, [1, 2, 3, 4, 5])


@on_every_target
@each("dtype", ["float16", "bfloat16"])
@pytest.mark.thorough
def test_a_scatter_of_halves_adds_in_float32(target, dtype):
    program = tex.einstein("bins[key[I]] +=. 1", {"bins": f"{dtype}[2]", "key": "int32[4096]"})
    bins = tex.nd.empty(2, dtype, tex.device(target)).copyfrom([0, 8])
    got = tex.jit(program.inputs, program.outputs, target)(bins, np.zeros(4096, "int32"))
    np.testing.assert_array_equal(np.asarray(got.copyto(tex.cpu()), "float32"), [4096, 8])


@each("dtype, count", [("float16", 6000), ("float32", 1 << 21)])
def test_a_kernels_own_long_sum(dtype, count):
    x = np.full(count, 0.1, dtype)
    (got,) = compiled(scatter("c[0] += x[i]", "(1,)"), np.zeros(count, "int8"), x)
    np.testing.assert_array_equal(got, x.sum(dtype="float64").astype(dtype))


@each(
    "statement, want",
    [
        ("c[i // 4096] += x[i]", [4096, 4096]),
        ("c[i % 2] += x[i]", [4096, 4096]),
        ("c[key[i]] = c[key[i]] + x[i] + x[i] - x[0]", [8192, 0]),
        ("c[0] = c[0] + x[i] if i % 2 == 0 else c[0]", [4096, 0]),
    ],
)
def test_halves_add_in_float32_however_the_sum_is_spelt(statement, want):
    (got,) = compiled(scatter(statement, "(2,)"), np.zeros(8192, "int8"), np.ones(8192, "float16"))
    np.testing.assert_array_equal(got, want)


@each("place", [lambda K, i: K[i], lambda K, i: te.min(i, 0)])
def test_a_crowded_gradient_stays_accurate_on_the_cpu(place):
    X, K = te.placeholder((4,)), te.placeholder((count := 1 << 21,), "int8")
    (Slope,) = te.gradient(te.compute((count,), lambda i: X[place(K, i)]), [X], te.compute((count,), lambda i: 0.1))
    np.testing.assert_allclose(tex.jit([K], Slope)(np.zeros(count, "int8")), [count * 0.1, 0, 0, 0], rtol=1e-4)


def test_a_total_that_its_loop_also_reads_gets_no_copy():
    cumulative = from_cell("""def f(key):
    c = output_tensor((key.shape[0], 5), "int32")
    for b in parallel(key.shape[0]):
        for i in parallel(key.shape[1]):
            c[b, key[b, i]] += 1
        for j in range(1, 5):
            c[b, j] += c[b, j - 1]
    return c
""")
    (got,) = compiled(cumulative, keys := KEYS.reshape(2, -1))
    np.testing.assert_array_equal(got, [np.bincount(row).cumsum() for row in keys])


def test_a_parallel_product_of_zero_stays_zero():
    (got,) = compiled(scatter("c[key[i]] *= x[i]"), KEYS, np.full(COUNT, 2, "float32"), schedule=at_once("c"))
    np.testing.assert_array_equal(got, 0)


@each("fuses", [False, True])
def test_rows_keep_their_order_however_they_are_spelt(fuses):
    store = "for j in range(300): c[key[i], j] = x[i]"
    kernel = scatter(store if fuses else "row = key[i]\n        " + store.replace("key[i]", "row"), "(5, 300)")
    inputs, (c,) = declare(kernel, [KEYS, KEYS])
    s = te.create_schedule(c.op)
    s[c].parallel(s[c].fuse(*c.op.axis) if fuses else c.op.axis[0])
    assert "parallel" not in str(tex.lower(s, [*inputs, c]))


def test_a_clamp_of_what_overflows_writes_nothing_outside():
    inputs, (c,) = declare(scatter("c[min(max(key[i], 0) * 2, 4)] += x[i]"), [keys := np.array([2**63 - 2])] * 2)
    func, around = tex.build(te.create_schedule(c.op), [*inputs, c]), np.zeros(32, "int64")
    with refused("index-out-of-bounds", "was -4"):
        func(keys, keys, around[16:21])
    assert not around.any()

"""Products, mostly on a GPU, from their formulas: the numbers, and the cores that they run on."""

from functools import partial

import numpy as np
import pytest

import tex
from tests.support.contractions import called, check, instructions, jitted, on, product
from tests.support.running import numbers, on_every_target, on_gpus
from tex import te, topi
from tex.autoschedule.schedule import plan_for
from tex.base.chips import Chip
from tex.target import Target

FAMILIES = {75: "mma", 80: "mma", 90: "wgmma", 120: "mma"}
rarely = partial(pytest.param, marks=pytest.mark.thorough)


def operands(m, n, k, order="nn", batch=()):
    """Both operands as they are stored, and their product."""
    a, b = numbers(*batch, m, k, dtype="float64"), numbers(*batch, k, n, dtype="float64")
    return [x if letter == "n" else x.swapaxes(-1, -2) for x, letter in zip((a, b), order, strict=True)], a @ b


@pytest.mark.parametrize("order", ["nn", rarely("nt"), rarely("tn"), "tt"])
@pytest.mark.parametrize(
    ("arch", "dtype", "out", "sizes"),
    [
        (75, "float16", "float16", (72, 136, 200)),
        (75, "int8", "int32", (64, 80, 272)),
        (80, "bfloat16", "bfloat16", (131, 77, 93)),
        (80, "int8", "int32", (45, 67, 131)),
        (90, "float16", "float32", (136, 264, 328)),
        (90, "bfloat16", "bfloat16", (131, 77, 93)),
        (90, "int8", "int32", (80, 48, 400)),
        (120, "float16", "float16", (64, 64, 64)),
    ],
)
def test_cuda_multiplies_narrow_types_on_tensor_cores(arch, dtype, out, sizes, order):
    func = jitted(*product(*sizes, dtype, order, out=out), on(arch))
    check(func, *operands(*sizes, order))
    assert instructions(func) == [FAMILIES[arch]]


@pytest.mark.parametrize(("arch", "dtype"), [(70, "float16"), (75, "bfloat16"), (90, "float64"), (90, "int32")])
def test_cuda_keeps_other_types_on_plain_cores(arch, dtype):
    func = jitted(*product(70, 50, 90, dtype), on(arch))
    check(func, *operands(70, 50, 90))
    assert not instructions(func)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.thorough
def test_one_cuda_function_takes_any_sizes(arch, dtype):
    func = jitted(*product(*map(te.var, "mnk"), dtype, "nt", [te.var("b")]), on(arch), tensor_cores=True)
    for batch, *sizes in [(1, 1, 1, 1), (2, 130, 70, 65), (1, 9, 300, 8), (1, 3, 5, 0), (1, 0, 5, 7), (0, 4, 4, 4)]:
        check(func, *operands(*sizes, "nt", [batch]))
    assert instructions(func) == [FAMILIES[arch]]


@pytest.mark.parametrize("target", [80, 90, "opencl"])
@pytest.mark.thorough
def test_a_skinny_product_shares_its_reduction_among_cuda_or_opencl_blocks(target):
    func = jitted(*product(16, 64, 4100, "float16", "nt"), on(target) if target != "opencl" else target)
    check(func, *operands(16, 64, 4100, "nt"))
    assert func.config["C.splits"] > 4


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("arch", [80, 90])
def test_an_epilogue_is_in_the_cuda_kernel_of_its_product(arch, staged):
    (A, B), C = product(100, 72, 64, "float16", "nt", out="float32")
    Bias, Skip = te.placeholder((72,), name="Bias"), te.placeholder((100, 72), name="Skip")
    func = jitted([A, B, Bias, Skip], topi.nn.relu(C + Bias) + Skip, on(arch), staged=staged)
    (a, b), c = operands(100, 72, 64, "nt")
    check(func, [a, b, bias := numbers(72), skip := numbers(100, 72)], np.maximum(c + bias, 0) + skip)
    assert len(func.module.imported_modules[0].kernels) == 1


@pytest.mark.parametrize(
    ("arch", "dtype", "out"), [(80, "float16", None), (90, "float16", None), (90, "int8", "int32")]
)
@pytest.mark.parametrize("k", [196, 198, 200])
def test_cuda_copies_rows_in_the_widest_chunks_that_are_aligned(arch, dtype, out, k):
    func = jitted(*product(72, 40, k, dtype, "nt", out=out), on(arch))
    check(func, *operands(72, 40, k, "nt"))
    row_bytes = k * np.dtype(dtype).itemsize
    assert ("narrow" in func.config["C.feeds"]) == (row_bytes % 16 != 0 and row_bytes % 4 == 0)


@pytest.mark.parametrize(("arch", "dtype"), [(70, "float32"), (90, "float16")])
@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 1, 0)])
def test_a_transpose_is_in_the_cuda_kernel_of_its_product(arch, dtype, order):
    inputs, C = product(40, 72, 64, dtype, batch=[3])
    (a, b), c = operands(40, 72, 64, batch=[3])
    check(func := jitted(inputs, topi.transpose(C, order), on(arch)), [a, b], c.transpose(order))
    assert len(func.module.imported_modules[0].kernels) == 1


def gathered_rows(k):
    X, Rows, W = (
        te.placeholder((50, 72), "float16"),
        te.placeholder((90,), "int32"),
        te.placeholder((40, 72), "float16"),
    )
    x, rows, w = numbers(50, 72), np.arange(90) * 7 % 50, numbers(40, 72)
    return (
        [X, Rows, W],
        te.compute((90, 40), lambda i, j: te.sum(X[Rows[i], k] * W[j, k], axis=k)),
        [x, rows, w],
        x[rows] @ w.T,
    )


def dequantized_weights(k):
    X, Q, Scale = (
        te.placeholder((24, 72), "float16"),
        te.placeholder((80, 72), "int8"),
        te.placeholder((80, 3), "float16"),
    )
    W = te.compute(Q.shape, lambda j, c: Q[j, c].astype("float16") * Scale[j, c // 24])
    x, q, scale = numbers(24, 72), numbers(80, 72), numbers(80, 3)
    Y = te.compute((24, 80), lambda i, j: te.sum(X[i, k] * W[j, k], axis=k))
    return [X, Q, Scale], Y, [x, q, scale], x @ (q * scale.repeat(24, 1)).T


def a_matrix_with_itself(k):
    U, u = te.placeholder((70, 72), "float16"), numbers(70, 72)
    return [U], te.compute((70, 70), lambda i, j: te.sum(U[i, k] * U[j, k], axis=k)), [u], u @ u.T


def heads_in_the_middle(k):
    Q, K = (te.placeholder((2, 40, 3, 72), "float16") for _ in "QK")
    q, key = numbers(2, 40, 3, 72), numbers(2, 40, 3, 72)[::-1]
    S = te.compute((2, 3, 40, 40), lambda b, h, i, j: te.sum(Q[b, i, h, k] * K[b, j, h, k], axis=k))
    return [Q, K], S, [q, key], np.einsum("bihk,bjhk->bhij", q, key)


@pytest.mark.parametrize("formula", [gathered_rows, dequantized_weights, a_matrix_with_itself, heads_in_the_middle])
@pytest.mark.parametrize("arch", [80, 90])
def test_cuda_takes_any_expression_for_an_operand(arch, formula):
    inputs, output, arrays, want = formula(te.reduce_axis((0, 72), "k"))
    check(func := jitted(inputs, output, on(arch)), arrays, want)
    assert instructions(func) == [FAMILIES[arch]]


@on_gpus
@pytest.mark.parametrize("algebra", ["distances", "max-plus"])
@pytest.mark.thorough
def test_other_algebras_get_the_same_tiles(target, algebra):
    A, B, k = te.placeholder((70, 45), name="A"), te.placeholder((90, 45), name="B"), te.reduce_axis((0, 45), "k")
    a, b = numbers(70, 1, 45), numbers(1, 90, 45)
    rule, want = {
        "distances": (lambda i, j: te.sum(te.abs(A[i, k] - B[j, k]), axis=k), abs(a - b).sum(2)),
        "max-plus": (lambda i, j: te.max(A[i, k] + B[j, k] - 20, axis=k), (a + b - 20).max(2)),
    }[algebra]
    check(func := jitted([A, B], te.compute((70, 90), rule, "C"), target), [a[:, 0], b[0]], want)
    assert func.config["C.as_matrices"]


@on_gpus
@pytest.mark.parametrize("terms", [45, 2000])
@pytest.mark.thorough
def test_what_all_terms_share_is_read_once(target, terms):
    A, B, X = te.placeholder((70, terms)), te.placeholder((terms, 50)), te.placeholder((70, 50), name="X")
    k, (a, b, x) = te.reduce_axis((0, terms), "k"), (numbers(*map(int, t.shape)) for t in (A, B, X))
    C = te.compute(X.shape, lambda i, j: te.sum(A[i, k] * te.abs(X[i, j] - B[k, j]), axis=k, where=k != j), "C")
    want = (a[..., None] * abs(x[:, None] - b) * (1 - np.eye(terms, 50))).sum(1)
    check(func := jitted([A, B, X], C, target), [a, b, x], want)
    assert "s.reindex(X, " in func.script()


TERMS = {"last": lambda a, b: a * b * 0.125, "first": lambda a, b: -0.5 * a * b}


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize(("dtype", "place"), [("float16", "first"), ("bfloat16", "last"), ("float32", "last")])
@pytest.mark.thorough
def test_cuda_takes_a_constant_and_an_init_out_of_a_product(dtype, place, splits):
    inputs = A, B, Init = [te.placeholder(x, dtype) for x in [(70, 512), (40, 512), (70, 40)]]
    k, (a, b, init) = te.reduce_axis((0, 512), "k"), (numbers(*map(int, x.shape), dtype="float64") for x in inputs)
    C = te.compute(Init.shape, lambda i, j: te.sum(TERMS[place](A[i, k], B[j, k]), axis=k, init=Init[i, j]), "C")
    func = jitted(inputs, C, on(90), tensor_cores=True, splits=splits)
    check(func, [a, b, init], TERMS[place](a[:, None], b).sum(2) + init)
    assert ("in_pieces" in func.script()) == (dtype == "float32")


@on_every_target
def test_a_scaled_product_of_halves_is_not_rounded(target):
    (A, B), k = product(16, 16, 32, "float16")[0], te.reduce_axis((0, 32), "k")
    C = te.compute((16, 16), lambda i, j: te.sum(A[i, k] * B[k, j] * 0.125, axis=k))
    check(jitted([A, B], C, target), [a := np.full((16, 32), 301.0), a.T], a @ a.T / 8)


@on_gpus
@pytest.mark.thorough
def test_the_temporaries_of_a_chain_of_products_take_turns_in_memory(target):
    X, W = te.placeholder((40, 40), name="X"), te.placeholder((40, 40), name="W")
    Y, x, w = X, numbers(40, 40), np.roll(np.eye(40), 1, 0)
    for _ in range(6):
        Y = topi.nn.dense(Y, W)
    check(func := jitted([X, W], Y, target), [x, w], x @ np.linalg.matrix_power(w.T, 6))
    assert func.module.get_source().count("= scratch(") == 2


def test_a_product_between_two_others_has_room_for_its_pieces_on_cuda():
    X, U, V = (te.placeholder(x) for x in [(8192, 768), (3072, 768), (768, 3072)])
    plan = plan_for([topi.nn.dense(topi.nn.gelu(topi.nn.dense(X, U)), V)], tex.target.Target("cuda -arch=sm_90"))
    assert plan.script().count(".mma(") == 2


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 120])
@pytest.mark.thorough
def test_a_tile_of_wide_sums_fits_in_the_shared_memory_of_cuda(arch):
    inputs, C = product(8192, 8192, 1024, "float16", "nt", out="float32")
    func = jitted(inputs, topi.nn.gelu(C).astype("float16"), f"cuda -arch=sm_{arch}")
    assert all(x.shared_bytes <= Chip.of(arch).shared_bytes for x in func.module.report())


@pytest.mark.thorough
def test_cuda_blocks_go_in_bands_though_the_last_is_short():
    sizes = 17 * 16, 9 * 32, 16
    func = jitted(*product(*sizes, "float32"), "cuda", sums=4, threads_down=4, threads_across=8)
    check(func, *operands(*sizes))
    assert func.module.report()[0].grid[0] == 24 * 9


def error_of(func, a, b):
    """The largest error, as a share of the sum of the terms' magnitudes."""
    return (abs(called(func, a, b)[0] - a @ b) / (abs(a) @ abs(b))).max()


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("scale", [1, rarely(1e-30), rarely(1e30)])
@pytest.mark.parametrize("draw", ["standard_normal", "random"])
@pytest.mark.thorough
def test_float32_in_pieces_errs_no_more_than_on_plain_cuda_cores(arch, scale, draw):
    rng, formula = np.random.default_rng(0), product(32, 32, 2048, "float32")
    a, b = (getattr(rng, draw)(shape).astype("float32").astype("float64") for shape in ((32, 2048), (2048, 32)))
    a = (a * scale).astype("float32").astype("float64")
    pieces, plain = (jitted(*formula, on(arch), tensor_cores=x, splits=1) for x in (True, False))
    assert instructions(pieces) == [FAMILIES[arch]]
    assert error_of(pieces, a, b) <= error_of(plain, a, b) < 1e-5


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.thorough
def test_float32_in_pieces_keeps_unusual_numbers_on_cuda(splits):
    (a, b), _ = operands(40, 48, 256)
    a[0, 3], a[1, 4], a[2, 5], a[3], a[4] = np.inf, np.nan, -np.inf, 0, 0
    a[3, 0], a[4, 1], b[0] = np.finfo("float32").min, 2.0**-149, np.sign(b[0])
    func = jitted(*product(40, 48, 256, "float32"), on(90), tensor_cores=True, splits=splits)
    with np.errstate(invalid="ignore"):
        check(func, [a, b], (a[:, :, None] * b).sum(1))


def test_cuda_uses_tf32_only_when_asked():
    a, b = np.full((64, 64), 1 + 2.0**-15), np.eye(64)
    check(jitted(*product(64, 64, 64, "float32", "nt"), on(90), tensor_cores=True), [a, b], a)
    check(func := jitted(*product(64, 64, 64, "float32", "nt"), on(90, "-tf32")), [a, b], np.ones_like(a))
    assert instructions(func) == ["wgmma"]


def test_a_long_sum_of_halves_is_not_biased_on_cuda():
    a, b = (
        np.random.default_rng(n).random(x).astype("float16").astype("float64")
        for n, x in enumerate([(16, 40000), (40000, 16)])
    )
    assert error_of(jitted(*product(16, 16, 40000, "float16", out="float32"), on(80), splits=1), a, b) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.thorough
def test_the_script_of_a_cuda_product_makes_the_same_kernels(dtype):
    inputs, output = product(200, 136, 520, dtype)
    func, names = jitted(inputs, output, target := on(90), tensor_cores=True), {}
    exec(func.script(), names)
    again = tex.build(names["schedule"]([output]), [*inputs, output], target, name="jit")
    assert again.imported_modules[0].get_source() == func.module.imported_modules[0].get_source()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_costly_operand_is_computed_once(is_transposed):
    A, B, k = te.placeholder((2, 19, 21), name="A"), te.placeholder((21, 37), name="B"), te.reduce_axis((0, 21), "k")

    def rule(b, i, j):
        i, j = (j, i) if is_transposed else (i, j)
        return te.sum(te.tanh(A[b, i, k]) * B[k, j], axis=k)

    C = te.compute((2, 37, 19) if is_transposed else (2, 19, 37), rule, name="C")
    lines = str(tex.lower(plan_for([C], Target("c")).schedule, [A, B, C])).splitlines()
    assert not [x for x in lines if "tanh" in x and "+=" in x]
    a, b = (np.random.default_rng(0).standard_normal(x, "float32") for x in [(2, 19, 21), (21, 37)])
    right = np.tanh(a) @ b
    np.testing.assert_allclose(tex.jit([A, B], C)(a, b), right.swapaxes(1, 2) if is_transposed else right, atol=1e-4)

"""Sorting gives NumPy's stable order, with ties, NaN and both zeros, at any length and on every target."""

import numpy as np
import pytest

import tex
from tests.support.operators import ints, rng
from tex import te, topi

thorough = pytest.mark.thorough


def order_of(x, axis=-1, is_ascend=True):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(ranks if is_ascend else -ranks, axis, kind="stable")


def hard(*shape, dtype="float32"):
    """Many ties, and the ends of the type."""
    if np.dtype(dtype).kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny, 1, 1 + np.finfo(dtype).eps]
        plain = rng.standard_normal(shape)
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        special, plain = [least, least + 1, most - 1, most, 0, 1], rng.integers(least, most, shape, dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(np.array(special, dtype), shape), plain.astype(dtype))


def check_top(results, x, k, axis=-1, is_ascend=False):
    wanted = order_of(x, axis, is_ascend).take(range(k), axis)
    np.testing.assert_array_equal(results[1], wanted)
    assert results[0].tobytes() == np.take_along_axis(x, wanted, axis).tobytes()  # which tells the zeros apart


@pytest.mark.parametrize("target", ["c", pytest.param("cuda", marks=thorough)])
def test_one_build_sorts_rows_of_any_length(target):
    X = te.placeholder((te.var("m"), te.var("n")), name="X")
    func = tex.jit([X], topi.topk(X, 0, is_ascend=True), target)
    for shape in (2, 0), (0, 5), (3, 1), (2, 33), (3, 64), (2, 65), (1, 129), (2, 700), (1, 2049):
        check_top(func(x := hard(*shape)), x, shape[1], is_ascend=True)
    for x in np.arange(300.0), -np.arange(300.0), np.zeros(300):
        check_top(func(x := np.float32([x])), x, 300, is_ascend=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "k", "target"),
    [
        ("float32", (3, 1000), 1, 7, "c"),
        ("uint32", (19, 4), 0, 5, "c"),
        ("float16", (32,), 0, 0, "c"),
        ("int8", (3, 0), 1, 0, "c"),
        pytest.param("float64", (2, 300, 3), 1, 70, "c", marks=thorough),
        pytest.param("float32", (2, 500), 1, 3, "opencl", marks=thorough),
        pytest.param("uint64", (30,), 0, 30, "cuda", marks=thorough),
    ],
)
def test_topk_of_each_type(dtype, shape, axis, k, target):
    X, x = te.placeholder(shape, dtype), hard(*shape, dtype=dtype)
    check_top(tex.jit([X], topi.topk(X, k, axis), target)(x), x, k or shape[axis], axis)


@thorough
def test_the_least_key_does_not_lose_to_the_padding():
    X, k = te.placeholder((te.var("n"),), "int32"), te.var("k")
    fixed, symbolic = tex.jit([X], topi.topk(X, 3)), tex.jit([X, k], topi.topk(X, k))
    for x in np.full(3, -(2**31), "int32"), np.full(100, -(2**31), "int32"), hard(999, dtype="int32"):
        check_top(fixed(x), x, 3)
        check_top(symbolic(x, 2), x, 2)
    for call in lambda: fixed(x[:2]), lambda: symbolic(x[:5], 6):
        with pytest.raises(tex.TexError):
            call()


@pytest.mark.thorough
def test_tvms_defaults_and_a_plain_schedule():
    X, Counts = te.placeholder((3, 40)), te.placeholder((3,), "int32")
    outs = topi.sort(X), topi.argsort(X), topi.argsort(X, Counts, 1, False, "int32"), topi.topk(X, ret_type="indices")
    assert [x.dtype for x in outs] == ["float32", "float32", "int32", "int64"]
    x, counts = ints(3, 40), np.int32([0, 35, 50])
    results = [np.empty([*map(int, y.shape)], y.dtype) for y in outs]
    tex.build(te.create_schedule(outs), [X, Counts, *outs])(x, counts, *results)
    partly = [[*order_of(row[:n], 0, False), *range(n, 40)] for row, n in zip(x, counts, strict=True)]
    for got, wanted in zip(results, [np.sort(x), order_of(x), partly, x.argmax(1)[:, None]], strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("target", ["c -num-cores=4", "cuda"])
@pytest.mark.thorough
def test_one_long_row_is_shared_out(target):
    X = te.placeholder((1 << 18,), name="X")
    with tex.target.Target(target):
        s = topi.generic.schedule_sort(Y := topi.sort(X))
    levels = str(tex.lower(s, [X, Y])).partition("for level in range(13):")[2]
    assert levels.count("parallel(" if target != "cuda" else "blockIdx.x in") >= 2
    if target != "cuda":
        tex.build(s, [X, Y], target)(x := hard(1 << 18), y := np.empty_like(x))
        np.testing.assert_array_equal(y, np.sort(x))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda X: topi.topk(X, 4), "cannot take 4 of the 3"),
        (lambda X: topi.topk(X, X), "cannot be read from X"),
        (lambda X: topi.topk(X, 1.5), "must be an integer"),
        (lambda X: topi.topk(X, ret_type="index"), "unknown ret_type"),
        (lambda X: topi.sort(te.placeholder((2**32,))), "longer than"),
        (lambda X: topi.sort(te.placeholder((4,), "float32x4")), "have no order"),
        (lambda X: topi.argsort(X, te.placeholder((2,))), "valid_count must be an integer"),
        (lambda X: topi.argsort(te.placeholder((129,)), dtype="int8"), "positions in a row of 129 as int8"),
        (lambda X: topi.sort(X, 2), "no axis 2"),
        (lambda X: topi.argsort(X, 1), "needs a tensor"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tex.TexError, match=message):
        mistake(te.placeholder((2, 3), name="X"))

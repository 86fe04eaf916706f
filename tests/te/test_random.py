"""Random numbers are Threefry's on every target and under any schedule, and a gradient sees those of its value."""

import math

import numpy as np
import pytest

import tex
from tests.support.running import on_every_target, refused
from tex import te

ONES = 2**64 - 1
PUBLISHED = [  # the key, the counter and the result, in Random123's known answers for threefry2x32 with 20 rounds
    (0, 0, 0x6B200159_99BA4EFE),
    (ONES, ONES, 0x1CB996FC_BB002BE7),
    (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
]


@on_every_target
def test_the_published_vectors(target):
    keys, counters, results = np.array(PUBLISHED * 7, "uint64").T.copy()
    Keys, Counters = te.placeholder((21,), "uint64"), te.placeholder((21,), "uint64")
    Bits = te.compute((21,), lambda i: te.random.bits(Keys[i], Counters[i]))
    np.testing.assert_array_equal(tex.jit([Keys, Counters], Bits, target)(keys, counters), results)


def test_constants_give_the_published_vectors():
    for key, counter, result in PUBLISHED:
        assert int(te.random.bits(key, counter)) == int(te.random.bits(key, counter >> 32, counter)) == result


@on_every_target
def test_each_way_to_give_a_seed_and_indices(target):
    Seed, seed = te.placeholder((), "int64"), te.var("seed")
    rules = [
        lambda i, j: te.random.bits(Seed, i, j),
        lambda i, j: te.random.bits(seed, 7, i - 1, j),
        lambda i, j: te.random.bits(-5, (i + 1) * 2**30 * 3 + j),  # which an int32 cannot hold
    ]
    results = tex.jit([Seed, seed], [te.compute((2, 19), x) for x in rules], target)(np.array(-5), -5)
    for i, j in (0, 0), (1, 3), (1, 18):
        wanted = [te.random.bits(-5, *x) for x in [(i, j), (7, i - 1, j), ((i + 1) * 2**30 * 3 + j,)]]
        assert [int(x[i, j]) for x in results] == [*map(int, wanted)]


def distance(samples, cdf):
    """Kolmogorov and Smirnov's statistic, times √n. One sample in a thousand passes 1.95."""
    samples = np.sort(samples.astype(float), None)
    return abs(cdf(samples) - (np.arange(samples.size) + 0.5) / samples.size).max() * math.sqrt(samples.size)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_distributions(dtype):
    seed, draws = te.var("seed"), (te.random.uniform, te.random.normal)
    func = tex.jit([seed], [te.compute((200, 301), lambda *i, f=f: f(seed, *i, dtype=dtype)) for f in draws])
    (u, z), (other, _) = func(1), func(2)
    assert (u.dtype, z.dtype) == (dtype, dtype)
    assert distance(u, lambda x: x) < 1.95
    assert distance(z, np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)) < 1.95
    for a, b in (u, other), (u[1:], u[:-1]), (u[:, 1:], u[:, :-1]), (u[:, :200], u[:, :200].T):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.025


@pytest.mark.parametrize(("dtype", "digits"), [("float16", 11), ("bfloat16", 8)])
def test_a_half_never_rounds_up_to_one(dtype, digits):
    U = te.compute((50000,), lambda i: te.random.uniform(3, i, dtype=dtype).astype("float32"))
    np.testing.assert_array_equal(np.unique(tex.jit([], U)()), np.arange(2**digits) / 2**digits)


def test_a_gradient_draws_the_same_mask():
    X, Head, Seed = te.placeholder((5, 37)), te.placeholder((5, 37)), te.placeholder((1,), "int32")
    Y = te.compute(X.shape, lambda i, j: te.if_then_else(te.random.uniform(Seed, i, j) < 0.25, 0.0, X[i, j]))
    ones, seed = np.ones((5, 37), "float32"), np.int32([9])
    tex.build(te.create_schedule(Y.op), [X, Seed, Y])(ones, seed, y := np.empty_like(ones))
    np.testing.assert_array_equal(tex.jit([X, Seed, Head], te.gradient(Y, X, Head)[0])(ones, seed, ones), y)
    assert 0.65 < y.mean() < 0.85


def test_mistakes_are_named():
    with refused("wrong-type", "a seed must be an integer"):
        te.random.uniform(0.5, 0)
    with refused("wrong-type", "a seed is one integer"):
        te.random.uniform(te.placeholder((2,), "int32"), 0)
    with refused("wrong-type", "floats, not int32"):
        te.random.normal(1, 0, dtype="int32")

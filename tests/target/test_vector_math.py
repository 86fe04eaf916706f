"""Math functions in vector code: how far they are from the true values, and that they are vector code."""

import math
import re
from functools import cache

import mpmath
import numpy as np
import pytest

import tex
from tex import te
from tex.tir.api import rules

SSE, HOST = "llvm -mcpu=x86-64", "llvm"
on_each_level = pytest.mark.parametrize("target", [SSE, HOST], ids=["sse", "host"])
BLOCK = 4096  # a fixed size needs no tail and no strided version, which would double the time to compile

ROUNDED = {
    **{name: getattr(np, name) for name in ["exp", "exp2", "log", "log2", "log10", "expm1", "log1p"]},
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=["float64"]),
}
EXACT = {
    **{name: getattr(np, name) for name in ["sqrt", "abs", "floor", "ceil", "trunc"]},
    "nearbyint": np.rint,
    "round": lambda x: np.copysign(np.trunc(abs(x)) + (abs(x) - np.trunc(abs(x)) >= 0.5), x),
}
EXACT_OF_TWO = {"min": np.minimum, "max": np.maximum, "copysign": np.copysign}
ROUNDED_OF_TWO = {"power": np.power, "atan2": np.arctan2, "hypot": np.hypot}


def apply(name, *args):
    return tex.tir.call_intrin(args[0].dtype, "tir.expm1", *args) if name == "expm1" else getattr(te, name)(*args)


@cache
def kernel(dtype, target):
    """One function with an output for each name."""
    X, Y = (te.placeholder((BLOCK,), dtype, name) for name in "XY")
    arities = dict.fromkeys(ROUNDED | EXACT, 1) | dict.fromkeys(ROUNDED_OF_TWO | EXACT_OF_TWO, 2)
    outputs = te.compute(X.shape, lambda i: [apply(name, *(X[i], Y[i])[:arity]) for name, arity in arities.items()])
    s = te.create_schedule(outputs[0].op)
    s[outputs[0]].vectorize(outputs[0].op.axis[0])
    return tex.build(s, [X, Y, *outputs], target), list(arities)


def results(x, y, target):
    func, names = kernel(x.dtype.name, target)
    arrays = np.full((2 + len(names), len(x) + BLOCK), 77, x.dtype)
    arrays[:2, : len(x)] = x, y
    for start in range(0, len(x), BLOCK):
        func(*arrays[:, start : start + BLOCK])
    return dict(zip(names, arrays[2:, : len(x)], strict=True))


def special_values(dtype):
    limits = np.finfo(dtype)
    edges = [0, limits.smallest_subnormal, limits.tiny, limits.max, 0.5, 0.625, 1, 1.5, 2, 2.5, 3, 4, 10, 1e6, np.inf]
    edges += [2.0**limits.nmant, np.sqrt(2), np.pi, np.pi / 2, 29 * np.pi / 2, np.log(limits.max) + np.log(2)]
    edges += [abs(log(x)) for log in (np.log, np.log2) for x in edges[1:4]]
    x = np.array(edges, dtype)
    x = np.concatenate(
        [x, np.nextafter(x, np.inf, dtype=dtype), np.nextafter(x, 0, dtype=dtype), [np.nan]], dtype=dtype
    )
    return np.sort(x).repeat(2) * np.tile(np.array([1, -1], dtype), len(x))  # a huge angle takes its neighbours to libm


def samples(dtype, count=20_000):
    """The special values, bit patterns of every size, and the ranges where the functions change."""
    rng, reach = np.random.default_rng(0), 1.2 * np.finfo(dtype).maxexp
    dense = [rng.uniform(-size, size, count) for size in (1.5, 5, 40, reach, 1e6)]
    patterns = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.concatenate([special_values(dtype), *dense, patterns], dtype=dtype)


def assert_within(ulps, got, true, name):
    """`true` has more digits than `got`."""
    nearest = true.astype(got.dtype)
    is_finite = np.isfinite(nearest)
    np.testing.assert_array_equal(got[~is_finite], nearest[~is_finite], name)
    np.testing.assert_array_equal(np.signbit(got[is_finite]), np.signbit(nearest[is_finite]), name)
    unit = np.spacing(np.minimum(abs(nearest), np.finfo(got.dtype).max / 1.5))
    assert np.max((abs(got - true) / unit)[is_finite]) <= ulps, name


@cache
def true_values(dtype):
    x = samples(dtype).astype("float64" if dtype == "float32" else "longdouble")
    return {name: function(x) for name, function in ROUNDED.items() if (name, dtype) != ("erf", "float64")}


@on_each_level
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
@pytest.mark.thorough
def test_functions_are_within_two_ulp(dtype, target):
    x = samples(dtype)
    got = results(x, x, target)
    for name, true in true_values(dtype).items():
        assert_within(2, got[name], true, name)
    for name, function in EXACT.items():
        assert_within(0, got[name], function(x), name)


@on_each_level
@np.errstate(all="ignore")
def test_erf_in_float64(target):
    """NumPy has none in more digits."""
    x = np.concatenate([special_values("float64"), np.linspace(-1, 6.1, 500)])
    with mpmath.workdps(25):
        true = np.array([str(mpmath.erf(value)) for value in np.clip(x, -30, 30)], "longdouble")
    assert_within(2, results(x, x, target)["erf"], np.copysign(true, x), "erf")


@on_each_level
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_functions_of_two_operands(dtype, target):
    some, rng = samples(dtype)[::3], np.random.default_rng(0)
    bases = rng.uniform(0.6, 1.5, 10_000)  # whose large powers magnify the error of a logarithm most
    pairs = [
        [z.ravel() for z in np.meshgrid(special_values(dtype), special_values(dtype))],
        [some, rng.permutation(some)],
        [bases, rng.uniform(-1.1, 1.1, len(bases)) * np.finfo(dtype).maxexp / np.log2(bases)],
    ]
    x, y = np.concatenate(pairs, axis=1, dtype=dtype)
    got = results(x, y, target)
    for name, function in EXACT_OF_TWO.items():
        np.testing.assert_array_equal(got[name], function(x, y), name)
    for name, function in ROUNDED_OF_TWO.items():
        true = function(x, y, dtype="float64" if dtype == "float32" else "longdouble")
        assert_within(1 if name == "power" else 2, got[name], true, name)


@on_each_level
def test_whole_powers_are_exact(target):
    x, y = (z.ravel() for z in np.meshgrid(np.arange(-20, 21), np.arange(13)))
    np.testing.assert_array_equal(results(x.astype("float64"), y.astype("float64"), target)["power"], x**y)


@pytest.mark.parametrize(("name", "wanted"), [("sigmoid", 3), ("exp", 0.25)])
def test_sigmoid_follows_the_rules_of_users(monkeypatch, name, wanted):
    monkeypatch.setitem(rules._rules, (name, "llvm"), {10: lambda call: te.const(3, call.dtype)})
    X = te.placeholder((8,))
    Y = te.compute((8,), lambda i: te.sigmoid(X[i]))
    s = te.create_schedule(Y.op)
    s[Y].vectorize(Y.op.axis[0])
    y = np.empty(8, "float32")
    tex.build(s, [X, Y])(np.ones_like(y), y)
    np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize("lanes", [2, 4, 16])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_short_vectors_and_halves(dtype, lanes):
    def terms(x, f):
        return f.exp(x), f.log(x), f.tanh(x), f.sin(x), f.power(x, x), f.power(x, 3), f.floor(x), f.sqrt(x)

    X = te.placeholder((lanes,), dtype)
    Y = te.compute((lanes,), lambda i: sum(terms(X[i], te)) + te.sigmoid(X[i]))
    s = te.create_schedule(Y.op)
    s[Y].vectorize(Y.op.axis[0])
    x, y = np.linspace(0.5, 3, lanes).astype(dtype), np.empty(lanes, dtype)
    tex.build(s, [X, Y])(x, y)
    x = x.astype("float64")
    np.testing.assert_allclose(y, sum(terms(x, np)) + 1 / (1 + np.exp(-x)), rtol=4 * np.finfo(dtype).eps)


@on_each_level
def test_the_c_compiler_keeps_vectors_whole(target):
    X = te.placeholder((64,))
    names = ["exp", "exp2", "log", "log2", "log10", "tanh", "erf", "sigmoid", *EXACT]
    Y = te.compute((64,), lambda i: te.max(sum(apply(name, X[i]) for name in names), X[i]))
    s = te.create_schedule(Y.op)
    s[Y].vectorize(Y.op.axis[0])
    assembly = tex.build(s, [X, Y], target).get_source("asm")
    assert not re.search(rf"\b({'|'.join(names)}|rint)f\b", assembly)
    assert not re.search(r"\bv?(add|mul|div|sqrt|round|max|u?comi)ss\b", assembly)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_huge_angles_have_a_loop_over_lanes(dtype):
    source = kernel(dtype, HOST)[0].get_source()
    called = set(re.findall(r"\[l\] = (?:__builtin_)?(\w+?)f?\(\w\[l\]", source))
    assert called - {"sqrt", "rint", "floor", "ceil", "trunc"} == {"sin", "cos", "tan"}  # Clang vectorizes the former


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint32"])
def test_division_by_constants(dtype):
    limits, divisors = np.iinfo(dtype), (2, 7, 127)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 301, dtype)
    x[:3] = limits.min, limits.max, 0
    X = te.placeholder(x.shape, dtype)
    constants = [te.const(d, dtype) for d in divisors]
    outputs = te.compute(x.shape, lambda i: [y for d in constants for y in (X[i] // d, X[i] % d)])
    s = te.create_schedule(outputs[0].op)
    s[outputs[0]].vectorize(outputs[0].op.axis[0])
    got = [np.empty_like(x) for _ in outputs]
    tex.build(s, [X, *outputs])(x, *got)
    np.testing.assert_array_equal(got, [y for d in divisors for y in divmod(x, np.array(d, dtype))])

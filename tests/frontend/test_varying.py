"""One graph serves many sizes and floats, for as long as the definition's Python could not tell them apart."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import tex
from tex import te, topi
from tex.frontend.operators.calls import TensorSpec, taken_apart
from tex.frontend.operators.operator import FrameworkOp
from tex.tir.tracing import value_of


class Op(FrameworkOp):
    """An operator of NumPy's arrays, which notes the graphs that it runs."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.graphs = set()

    def kernel(self, *args, **named):
        arrays, forms = taken_apart(args, named, lambda x: isinstance(x, np.ndarray), lambda x: x)
        specs = tuple(TensorSpec(x.shape, tex.dtype.as_dtype(x.dtype.name)) for x in arrays)
        kernel = self.operator(forms).kernel(specs, "cpu")
        self.graphs.add(kernel.graph)
        return kernel, arrays

    def __call__(self, *args, **named):
        kernel, arrays = self.kernel(*args, **named)
        results = [np.empty(x.shape, x.dtype) for x in kernel.outputs]
        kernel.run(arrays, results, self._options, are_on_host=True)
        return results[0]


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def graphs_for(op, shapes):
    for own in shapes:
        op.kernel(*(ones(*x) for x in own))
    return len(op.graphs)


def test_a_dimension_that_changes_becomes_a_variable():
    op, w = Op(topi.nn.dense), np.random.default_rng(0).random((3, 5), "float32")
    for rows in (4, 5, 6, 3, 40, 4):
        x = np.random.default_rng(rows).random((rows, 5), "float32")
        np.testing.assert_allclose(op(x, w), x @ w.T, rtol=1e-5)
    assert len(op.graphs) == 2
    assert str(op.kernel(ones(9, 5), w)[0].graph.inputs[0].shape) == "[n, 5]"


def test_an_einstein_text_varies_too():
    op = Op("sums[I] +=! x[I, K] * w[K]; out[I] = sums[I] / x.val(1)")
    for rows in (4, 5, 6):
        np.testing.assert_array_equal(op(ones(rows, 2), ones(2)), ones(rows))
    assert len(op.graphs) == 2


@pytest.mark.parametrize(
    ("dynamic", "count"), [(None, 2), (True, 1), (False, 3), ({"a": 0, 1: [-2]}, 1), ({"a": 1, "b": 1}, 2)]
)
def test_what_varies_can_be_said_beforehand(dynamic, count):
    assert graphs_for(Op(lambda a, b: a + b, dynamic=dynamic), [[(n, 3), (n, 3)] for n in (4, 5, 6)]) == count


@pytest.mark.parametrize("dynamic", [3, {"a": "rows"}, {"c": 0}, {"a": 2}])
def test_bad_values_of_dynamic(dynamic):
    with pytest.raises(tex.TexError, match="dynamic"):
        Op(lambda a: a + 1, dynamic=dynamic).kernel(ones(2, 3))


def test_sizes_that_were_equal_or_multiples_by_chance():
    op = Op(lambda a, b: topi.nn.dense(a, b))
    assert graphs_for(op, [[(n, 3), (n, 3)] for n in (32, 64, 48)]) == 2
    assert graphs_for(op, [[(n, 3), (n + 1, 3)] for n in (32, 33, 34)] + [[(7, 3), (7, 3)]]) == 4


def test_a_large_call_far_from_the_hint_gets_a_variant():
    assert graphs_for(Op(lambda x: x + 1), [[(n, 64)] for n in (3, 5, 200, 5001, 7000, 9)]) == 3


def test_sizes_of_one_broadcast_and_wrong_sizes_are_refused():
    op = Op(lambda a, b: topi.squeeze(a + b))
    for n, m in (3, 3), (4, 4), (1, 4), (1, 1), (0, 0):
        assert op.kernel(ones(n, 2), ones(m, 2))[0].outputs[0].shape == (ones(n, 2) + ones(m, 2)).squeeze().shape
    with pytest.raises(tex.TexError, match="broadcast"):
        op.kernel(ones(3, 2), ones(4, 2))


def scalar_of(kernel):
    """Evaluate the factor of `x * factor` without a build."""
    values = kernel.variables
    return value_of(kernel.graph.outputs[0].op.body[0].b, values)


SEVEN = te.const(7)


def ten_for_seven(n):
    try:
        return 10 if vars(n)["value"] == 7 else 2
    except KeyError:
        return 2


SCALES = {
    "equal": (lambda n: 10 if n == 7 else 2, 3),
    "unequal": (lambda n: 10 if n != 7 else 2, 3),
    "less": (lambda n: 10 if n < 7 else 2, 3),
    "greatest": (lambda n: max(n, 7), 3),
    "in a tuple": (lambda n: 10 if n % 4 in (2, 3) else 2, 4),
    "in a set": (lambda n: 10 if n + 1 in {8, 9} else 2, 6),
    "looked up": (lambda n: {7: 10}.get(n, 2), 6),
    "as text": (lambda n: 10 if f"{n}" == "7" else 2, 6),
    "root": (math.sqrt, 6),
    "counted": (lambda n: len(range(n)), 6),
    "as a constant": (lambda n: 1 / topi.utils.get_const_tuple([n])[0], 6),
    "equal to a constant": (lambda n: 10 if topi.utils.equal_const_int(n, 7) else 2, 6),
    "a constant": (lambda n: 10 if isinstance(n, (int, tex.tir.IntImm)) else 2, 6),
    "with a value": (lambda n: getattr(n, "value", n if isinstance(n, int) else 0), 6),
    "of a class": (lambda n: 10 if type(n).__name__ == "IntImm" else 2, 6),
    "a constant of some value": (lambda n: 10 if isinstance(n, tex.tir.IntImm) and n.value == 7 else 2, 3),
    "the same object": (lambda n: 10 if n is SEVEN else 2, 3),
    "in a handler": (ten_for_seven, 3),
    "by its identity": (lambda n: {id(SEVEN): 10}.get(id(n), 2), 3),
    "in the kernel": (lambda n: n * n, 2),
}


@pytest.mark.parametrize("name", SCALES)
def test_python_that_looks_at_a_size(name):
    scale, count = SCALES[name]
    op = Op(lambda x: te.compute(x.shape, lambda i: x[i] * scale(x.shape[0])))
    for n in range(4, 10):
        assert scalar_of(op.kernel(ones(n))[0]) == pytest.approx(float(scale(te.const(n))))
    assert len(op.graphs) == count


def test_sizes_that_are_one_object_only_as_numbers():
    op = Op(lambda a, b, p: a * (p if a.shape[0] is b.shape[0] else -p))
    for n, m, p in (3, 5, 2.0), (4, 6, 2.0), (5, 7, 3.0), (6, 6, 2.0), (6, 6, 3.0), (7, 6, 3.0):
        np.testing.assert_array_equal(op(ones(n), ones(m), p), ones(n) * (p if n == m else -p))


def test_a_float_that_is_tested_only_if_a_size_is_a_constant():
    op = Op(lambda x, p: x * (-p if isinstance(x.shape[0], tex.tir.IntImm) and p > 2 else p))
    assert [scalar_of(op.kernel(ones(n), p)[0]) for n, p in [(4, 1.5), (5, 1.5), (5, 3.0)]] == [1.5, 1.5, -3]


def test_tensors_that_change_places_are_told_apart():
    op = Op(lambda a, b: a - b if a.shape[0] is SEVEN else b - a)
    for n in (4, 5, 7):
        np.testing.assert_array_equal(op(ones(n), 0 * ones(n)), ones(n) * (1 if n == 7 else -1))


@pytest.mark.parametrize(
    "definition",
    [
        lambda x: topi.cumsum(x, 3),
        lambda x: topi.topk(x, 2),
        lambda x: topi.mean(x.astype("int8"), 3),
        lambda x: topi.nn.adaptive_pool(x, np.array([2, 2]), "avg"),
        lambda x: topi.nn.upsampling(x, 2, 2, method="linear"),
        lambda x: te.compute(x.shape, lambda *i: x(*i[:3], topi.utils.simplify((i[3] + 3 + x.shape[3]) % x.shape[3]))),
        lambda x: x * SimpleNamespace(value=3).value,
    ],
)
def test_what_only_looks_different_on_numbers_still_varies(definition):
    assert graphs_for(Op(definition), [[(1, 2, 4, n)] for n in (5, 7, 8, 40)]) == 2


def test_a_product_of_sizes_does_not_wrap():
    op = Op(lambda x: x * (x.shape[0] * x.shape[0]))
    for n in (4, 5, 50_000):
        assert op(ones(n))[0] == np.float32(n * n)


def test_a_size_that_is_pinned_leaves_the_others_open():
    op = Op(lambda x: x / math.sqrt(x.shape[1]), dynamic=True)
    assert graphs_for(op, [[(n, 4)] for n in (3, 5, 6)]) == 1


FLOATS = {
    "plain": (lambda p: p, 1),
    "arithmetic": (lambda p: -(abs(1 / (3 - p)) ** 1.5), 1),
    "checked": (lambda p: p if isinstance(p, float) and 0 < p < 9 else None, 1),
    "equal": (lambda p: 3.0 if p == 2.0 else p, 2),
    "least": (lambda p: min(p, 1.7), 2),
    "root": (math.sqrt, 4),
    "NumPy's": (np.exp, 4),
    "method": (lambda p: 3.0 if p.is_integer() else 4.0, 4),
    "typed": (lambda p: p if type(p) is float else 9.0, 4),
    "rounded": (lambda p: round(p) + 0.5, 4),
}


@pytest.mark.parametrize("name", FLOATS)
def test_python_that_looks_at_a_float(name):
    scale, count = FLOATS[name]
    op = Op(lambda x, p: te.compute(x.shape, lambda i: x[i] * scale(p)))
    for p in (0.5, 1.5, 2.0, 2.5):
        assert scalar_of(op.kernel(ones(3), p=p)[0]) == pytest.approx(scale(p))
    assert len(op.graphs) == count


def test_floats_stay_open_in_constants_and_in_topi():
    op = Op(lambda x, p: topi.clip(topi.nn.leaky_relu(x, p), -p, te.const(p, x.dtype)))
    for p in (0.25, 0.5):
        np.testing.assert_array_equal(op(np.float32([-9, -0.5, 9]), p), [-p, -p / 2, p])
    assert len(op.graphs) == 1


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_an_open_float_rounds_as_a_constant_does(dtype):
    def blend(x, weights):
        return x * weights[0] + weights[1] / (1 - weights[0])

    x, varying, fixed = np.arange(5, dtype=dtype), Op(blend), Op(blend, dynamic=False)
    for weights in (0.1, 0.3), (0.7, -0.0):
        np.testing.assert_array_equal(varying(x, weights), fixed(x, weights), strict=True)
    assert len(varying.graphs) == 1
    with pytest.raises(ZeroDivisionError):
        varying(x, (1.0, 0.3))


def test_a_captured_value_that_only_a_guard_reads():
    limits = {"long": 100}
    op = Op(lambda x: te.compute(x.shape, lambda i: x[i] * (3 if x.shape[0] > limits["long"] else 2)))
    assert [scalar_of(op.kernel(ones(n))[0]) for n in (4, 5)] == [2, 2]
    limits["long"] = 10
    assert [scalar_of(op.kernel(ones(n))[0]) for n in (5, 11)] == [2, 3]


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (lambda x: topi.topk(x, x.shape[0] // 6, 0, "values"), lambda x: x[: len(x) // 6 or None]),
        (lambda x: topi.strided_slice(x, [x.shape[0] - 9], [x.shape[0]], [1]), lambda x: x[len(x) - 9 :]),
        (lambda x: topi.squeeze(te.compute([x.shape[0] // 4], lambda i: x[i])), lambda x: x[: len(x) // 4].squeeze()),
    ],
)
def test_an_operator_that_takes_a_small_number_for_a_sign_has_a_guard(definition, expected):
    op = Op(definition, dynamic=True)
    for n in (13, 12, 5, 4):
        assert op.kernel(ones(n))[0].outputs[0].shape == expected(ones(n)).shape
    assert len(op.graphs) == 2
    kernel = op.kernel(ones(13))[0]
    assert not all(value_of(x, dict.fromkeys(kernel.variables, 5)) for x in kernel.conditions)


def test_an_extent_that_is_rounded():
    op = Op(lambda x: te.compute([te.ceil(x.shape[0] * 0.5).astype("int32")], lambda i: x[i] + 1))
    for n in (5, 8, 11):
        np.testing.assert_array_equal(op(ones(n)), ones(-(-n // 2)) + 1, strict=True)

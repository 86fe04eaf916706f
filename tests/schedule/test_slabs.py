"""Loops on the host over slabs of rows, and factors that wait for a sum."""

import numpy as np
import pytest

import tex
from tests.support.running import refused
from tex import te

rng = np.random.default_rng(0)


def two_products(rows):
    X, W = te.placeholder((rows, 3), name="X"), te.placeholder((11, 3), name="W")
    d, k = te.reduce_axis((0, 3), "d"), te.reduce_axis((0, 11), "k")
    S = te.compute((rows, 11), lambda i, j: te.sum(X[i, d] * W[j, d], d), "S")
    G = te.compute((3, rows), lambda c, i: te.sum(te.tanh(S[i, k]) * W[k, c], k), "G")
    return te.create_schedule(G.op), X, W, S, G


def test_slabs_cover_any_number_of_rows():
    s, X, W, S, G = two_products(te.var("n"))
    first, _ = s.in_slabs(G, G.op.axis[1], 4, [S])
    assert str(first.shape) == "[min(n, 4), 11]"
    func = tex.build(s, [X, W, G], "c")
    for rows in 0, 3, 8, 10:
        x, w, g = (rng.standard_normal(shape).astype("float32") for shape in ((rows, 3), (11, 3), (3, rows)))
        func(x, w, g)
        np.testing.assert_allclose(g, (np.tanh(x @ w.T) @ w).T, atol=1e-5)


def test_slabs_that_would_give_other_numbers_are_refused():
    s, X, W, S, G = two_products(10)
    with refused("bad-schedule", "does not take one of its rows"):
        s.in_slabs(G, G.op.axis[0], 2, [S])
    s.in_slabs(G, G.op.axis[1], 4, [S])
    s[G].parallel(s[G].leaf_iter_vars[0])
    with refused("bad-schedule", "runs on the host"):
        tex.build(s, [X, W, G], "c")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_shared_factors_and_conditions_wait_for_the_sum():
    X, L, k = te.placeholder((4, 5), "float16", "X"), te.placeholder((4,), name="L"), te.reduce_axis((0, 5), "k")
    Y = te.compute((4,), lambda i: te.sum(X[i, k] / L[i] * X[0, k], k, where=i > 0, init=1.0), "Y")
    s = te.create_schedule(Y.op)
    assert s.factor_out(Y).op.input_tensors == [X]
    x, total, y = rng.standard_normal((4, 5)).astype("float16"), np.float32([0, 2, -3, 4]), np.empty(4, "float32")
    tex.build(s, [X, L, Y], "c")(x, total, y)
    np.testing.assert_allclose(y, [1, *(x.astype("float32") @ x[0] / total + 1)[1:]], rtol=1e-5)

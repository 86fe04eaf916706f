"""`reindex` and `winograd` change how a sum is computed, and keep its numbers."""

import numpy as np
import pytest

import tex
from tests.support.running import check, numbers, refused
from tex import te, topi


def convolution(stride=1, dtype="float32", taps=3):
    """Padded inside the sum, with the filters first and symbolic sizes."""
    channels, rows, columns, filters = map(te.var, "chwf")
    X, W = te.placeholder((channels, rows, columns), dtype, "X"), te.placeholder((filters, channels, 3, 3), dtype, "W")
    c, dy, dx = (te.reduce_axis((0, extent)) for extent in (channels, taps, taps))

    def pixel(y, x):
        return te.if_then_else(te.all(y >= 0, y < rows, x >= 0, x < columns), X[c, y, x], 0)

    def rule(f, y, x):
        return te.sum(W[f, c, dy, dx] * pixel(y * stride + dy - 1, x * stride + dx - 1), axis=[dx, c, dy])

    return X, W, te.compute((filters, rows, columns), rule, name="Y")


@pytest.mark.parametrize("tile", [2, 4])
def test_winograd_of_any_size(tile):
    X, W, Y = convolution(dtype="float64")
    s = te.create_schedule(Y.op)
    assert len(s.winograd(Y, tile)) == 9
    func = tex.build(s, [X, W, Y])
    for shape in [(3, 6, 9), (1, 1, 1)]:
        x, w = numbers(*shape, dtype="float64"), numbers(2, shape[0], 3, 3, dtype="float64")
        func(x, w, y := np.empty((2, *shape[1:])))
        np.testing.assert_allclose(y, topi.testing.conv2d_nchw_python(x[None], w, 1, 1)[0], atol=1e-11)


@pytest.mark.parametrize("unlike", [{"stride": 2}, {"dtype": "int32"}, {"taps": 2}])
def test_winograd_refuses_other_sums(unlike):
    *_, Y = convolution(**unlike)
    with refused("bad-schedule", "not a convolution"):
        te.create_schedule(Y.op).winograd(Y)


def test_reindex_is_im2col():
    x, w = numbers(21), numbers(5)
    X, W, k = te.placeholder((21,), name="X"), te.placeholder((5,), name="W"), te.reduce_axis((2, 5))
    Y = te.compute((9,), lambda i: te.sum(X[2 * i + k] * W[k], axis=k))
    s = te.create_schedule(Y.op)
    assert s.reindex(X, Y).shape == [3, 9]
    check(s, [X, W, Y], [x, w], np.correlate(x[2:], w[2:])[::2])


def test_reindex_reads_nothing_for_an_empty_result():
    n, m = te.var("n"), te.var("m")
    X, Y = te.placeholder((n,), name="X"), te.placeholder((m,), name="Y")
    Z = te.compute((m, 4), lambda i, j: X[j * 10**8] * Y[i])
    s = te.create_schedule(Z.op)
    s.reindex(X, Z)
    check(s, [X, Y, Z], [numbers(1), numbers(0)], numbers(0, 4))


def test_reindex_refuses_a_read_under_a_condition():
    X, _, Y = convolution()
    with refused("bad-schedule", "no need of a guard"):
        te.create_schedule(Y.op).reindex(X, Y)

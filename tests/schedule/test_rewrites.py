"""`reindex`, `winograd` and `compute_together` change how a sum is computed, and keep its numbers."""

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
@pytest.mark.thorough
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


def test_reductions_that_are_computed_together_share_their_loops():
    X, x = te.placeholder((9, 5), "float16", "X"), numbers(9, 5, dtype="float16")
    Sums, Largest = topi.sum(X, 0), topi.max(X, 0)
    s = te.create_schedule([Sums.op, Largest.op])
    first, second = s.compute_together([Sums, Largest])
    assert first.op is second.op
    assert str(tex.lower(s, [X, Sums, Largest])).count("range(9)") == 1
    check(s, [X, Sums, Largest], [x], x.sum(0), x.max(0))


def test_what_cannot_share_loops_is_not_computed_together():
    X = te.placeholder((9, 5), name="X")
    Twice = te.compute(X.shape, lambda i, j: X[i, j] * 2, "Twice")
    After = te.compute(X.shape, lambda i, j: Twice[i, j] + 1, "After")
    Columns, Rows = topi.sum(X, 0), topi.sum(X, 1)
    s = te.create_schedule([After.op, Columns.op, Rows.op])
    for tensors, why in [
        ([After, Twice], "After needs Twice"),
        ([Columns, Rows], "differ in the ranges"),
        ([Columns, Twice], "different numbers of axes"),
        ([Twice], "at least two"),
    ]:
        with pytest.raises(tex.TexError, match=why):
            s.compute_together(tensors)


def test_conditions_are_compared_as_they_are_once_simplified():
    def total(limit):
        k = te.reduce_axis((0, 9), "k")
        return te.compute((5,), lambda j: te.sum(X[k, j], axis=k, where=k + j + 1 < limit + 1))

    X = te.placeholder((9, 5), name="X")
    for limit in range(300, 340):  # the simplified forms are made for the comparison, and freed after it
        first, alike, other = total(te.var("n") + limit), total(7), total(8)
        s = te.create_schedule([first, alike, other, twin := total(7)])
        assert "differ" in s.why_apart([s[first], s[other]])
        assert "differ" in s.why_apart([s[alike], s[other]])
        assert s.why_apart([s[alike], s[twin]]) == ""


def test_an_indirect_cache_reaches_through_inlined_stages_for_its_readers_alone():
    X, x = te.placeholder((6,), name="X"), numbers(6)
    Twice = te.compute((6,), lambda i: X[i] * 2, "Twice")
    A, B = te.compute((6,), lambda i: Twice[i] + 1, "A"), te.compute((6,), lambda i: Twice[i] - 1, "B")
    s = te.create_schedule([A.op, B.op])
    s[Twice].compute_inline()
    s[s.cache_read(X, "local", [A], indirect=True)].compute_at(s[A], A.op.axis[0])
    text = str(tex.lower(s, [X, A, B]))
    assert "A[i] = X.local[0] * 2.0" in text
    assert "B[i] = X[i] * 2.0" in text
    check(s, [X, A, B], [x], 2 * x + 1, 2 * x - 1)

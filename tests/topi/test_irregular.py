"""Operators whose indices are data: scatters, sparse products and deformable convolutions."""

import numpy as np
import pytest

import tex
from tests.support.operators import ONLY, check, check_unscheduled, ints, rng
from tests.support.running import refused
from tex import te, topi

TARGETS = [ONLY] if ONLY else ["c", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("cuda", "opencl"))]
MODES = {"update": lambda a, b: b, "add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def scattered(data, indices, updates, mode):
    result = data.copy()
    for i in np.ndindex(indices.shape[1:]):
        place = tuple(indices[:, *i])
        result[place] = MODES[mode](result[place], updates[i])
    return result


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_scatter_nd_in_each_mode(target):
    data, indices, updates = ints(3, 4, 5), rng.integers(-3, 3, (2, 4, 6)), ints(4, 6, 5)
    updates[0, 0, :2], data[0, 0, 0] = (np.nan, np.inf), np.nan

    def cases(*inputs):
        return [(topi.scatter_nd(*inputs, mode), scattered(data, indices, updates, mode)) for mode in MODES]

    check(target, [data, indices, updates], cases)


def test_the_gradient_of_a_scattered_product_holds_at_zeros():
    x, at, new = np.float32([2, 3, 5, 7]), np.int32([[0, 0, 1, 1, 2, 2]]), np.float32([2, 4, 0, 4, 0, 0])
    X, At, New = (te.placeholder(y.shape, y.dtype.name) for y in (x, at, new))
    grads = te.gradient(topi.scatter_nd(X, At, New, "mul"), [X, New], Head := te.placeholder(x.shape))
    of_x, of_new = tex.jit([X, At, New, Head], grads)(x, at, new, np.float32([1, 10, 100, 1000]))
    np.testing.assert_array_equal(of_x, [8, 0, 0, 1000])
    np.testing.assert_array_equal(of_new, [8, 4, 120, 0, 0, 0])


@pytest.mark.parametrize("mode", ["update", "add", "max"])
def test_scatter_nd_of_symbolic_sizes(mode):
    n, m, count = te.var("n"), te.var("m"), te.var("count")
    inputs = (
        te.placeholder((n, m), "int32", "X"),
        te.placeholder((2, count), "int32"),
        te.placeholder((count,), "int32"),
    )
    func = tex.jit(inputs, topi.scatter_nd(*inputs, mode))
    for shape, size in ((3, 4), 30), ((3, 3), 0), ((0, 2), 0):
        arrays = ints(*shape, dtype="int32"), rng.integers(0, 3, (2, size), "int32"), ints(size, dtype="int32")
        np.testing.assert_array_equal(func(*arrays), scattered(*arrays, mode))
    with refused("index-out-of-bounds", "X"):  # its place in the flattened tensor would be inside
        func(ints(3, 4, dtype="int32"), np.int32([[0], [4]]), np.int32([1]))


def compressed(rows, columns, block):
    """The arrays of a sparse matrix with an empty row, and the same matrix whole."""
    mask = rng.random((rows, columns)) < 0.4
    mask[1] = False
    entries, whole = ints(mask.sum(), *block), np.zeros((rows, columns, *block))
    whole[mask] = entries
    whole = whole.swapaxes(1, 2).reshape(rows * block[0], -1) if block else whole
    return [entries, np.int32(mask.nonzero()[1]), np.int32([0, *mask.sum(1).cumsum()])], whole


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("block", [(), (3, 2)], ids=["csr", "bsr"])
def test_sparse_dense(target, block):
    arrays, whole = compressed(7, 9, block)
    x = ints(5, whole.shape[1])

    def cases(*inputs):
        return [(topi.nn.sparse_dense(*inputs), x @ whole.T), (topi.nn.sparse_dense(*inputs, True), whole @ x.T)]

    check(target, [x, *arrays], cases, None if block else ["mk", "e", "e", "r"])


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
def test_a_deformable_convolution(target):
    x, w, options = ints(2, 4, 6, 5), ints(6, 2, 3, 2), ((2, 1), (1, 0), (1, 2), 2, 2)
    offsets = np.float32(rng.integers(-8, 9, (2, 24, 3, 3)) / 4)
    offsets[0, 0, 0] = np.inf, -np.inf, 3e9
    wanted = topi.testing.deformable_conv2d_nchw_python(x, offsets, w, *options)
    check(target, [x, offsets, w], lambda *xs: [(topi.nn.deformable_conv2d_nchw(*xs, *options, "float32"), wanted)])


def test_a_deformable_convolution_with_no_offsets_is_a_plain_one():
    x, offsets, w = ints(2, 6, 5, 3), np.zeros((2, 6, 5, 18), "float32"), ints(3, 3, 3, 4)
    wanted = topi.testing.conv2d_nhwc_python(x, w, 1, 1)
    np.testing.assert_array_equal(topi.testing.deformable_conv2d_nhwc_python(x, offsets, w, 1, 1, 1, 1, 1), wanted)
    check_unscheduled(
        [x, offsets, w],
        lambda *xs: [(topi.nn.deformable_conv2d_nhwc(*xs, 1, 1, 1, 1, 1, None), wanted)],
        ["nhwc", "nhw.", "..cf"],
    )


def test_a_tap_fades_past_the_last_pixel_but_not_before_the_first():
    arrays = np.float32([[[[10, 20]]]]), np.float32([[[[0, 0]], [[-0.25, 0.25]]]]), np.ones((1, 1, 1, 1), "float32")
    check_unscheduled(arrays, lambda *xs: [(topi.nn.deformable_conv2d_nchw(*xs, 1, 0, 1, 1, 1, None), [[[[0, 15]]]])])


X, M, V = te.placeholder((1, 4, 8, 8), name="X"), te.placeholder((2, 3), name="M"), te.placeholder((3,), "int32", "V")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: topi.scatter_nd(M, V, M, "add"), "too many indices"),
        (lambda: topi.scatter_nd(X, V, M, "add"), r"M to have shape \[8\]"),
        (lambda: topi.scatter_nd(X, M, M, "sum"), "unknown mode"),
        (lambda: topi.nn.sparse_dense(M, M, V, V), r"\[entries\] or"),
        (lambda: topi.nn.sparse_dense(M, te.placeholder((3, 2, 2)), V, V), "blocks of 2 do not divide"),
        (lambda: topi.nn.deformable_conv2d_nchw(X, X, X, 1, 0, 1, 1, 1, None), r"to have shape \[1, 128, 1, 1\]"),
        (lambda: topi.nn.deformable_conv2d_nchw(X, X, X, 1, 0, 1, 3, 1, None), "3 deformable groups"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tex.TexError, match=message):
        mistake()

"""Matrix products by a real BLAS agree with NumPy, called directly or from compiled code."""

import numpy as np
import pytest

import tex
from tex.runtime import blas

TRANSPOSES = [(False, False), (False, True), (True, False), (True, True)]


def operands(shape_a, shape_b, transa, transb, dtype="float32"):
    """The two as they are passed, and their product."""
    a, b = (np.random.default_rng(0).random(shape).astype(dtype) for shape in (shape_a, shape_b))
    return a.swapaxes(-1, -2).copy() if transa else a, b.swapaxes(-1, -2).copy() if transb else b, a @ b


@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 3), (1, 7, 1), (5, 1, 3), (1, 1, 4), (5, 0, 3), (0, 7, 3)])
@pytest.mark.parametrize(("transa", "transb"), TRANSPOSES)
def test_the_packed_function_takes_any_extents(m, k, n, transa, transb):
    a, b, expected = operands((m, k), (k, n), transa, transb)
    c = tex.nd.array(np.full_like(expected, np.nan))
    tex.get_global_func("tvm.contrib.cblas.matmul")(tex.nd.array(a), tex.nd.array(b), c, transa, transb)
    np.testing.assert_allclose(c.numpy(), expected, rtol=1e-5)


def test_the_packed_function_scales_and_takes_strides_and_overlap():
    whole = np.random.default_rng(0).random((8, 8))
    a, c = whole[::2, ::-2], whole[:4, :4]
    expected = 2 * a @ c + 3 * c
    blas.matmul(*map(tex.nd.from_dlpack, (a, c, c)), False, False, 2, 3)
    np.testing.assert_allclose(c, expected)


@pytest.mark.parametrize(
    ("shapes", "dtype", "message"),
    [
        ([(2, 3), (4, 5), (2, 5)], "float32", r"cannot multiply shapes \(2, 3\) and \(4, 5\)"),
        ([(2, 3), (3, 5), (2, 4)], "float32", r"into \(2, 4\)"),
        ([(3,), (3, 5), (5,)], "float32", "2 dimensions"),
        ([(2, 2)] * 3, "int32", "float32 or float64"),
    ],
)
def test_the_packed_function_checks_its_arguments(shapes, dtype, message):
    with pytest.raises(tex.TexError, match=message):
        blas.matmul(*(tex.nd.empty(shape, dtype) for shape in shapes))


def test_a_missing_blas_is_explained(monkeypatch):
    monkeypatch.setenv("TEX_BLAS", "no-such-blas.so")
    blas._routine.cache_clear()
    with pytest.raises(tex.TexError, match=r"no-such-blas.so(.|\n)*apt install libopenblas0"):
        blas.matmul(*(tex.nd.empty((2, 2)) for _ in range(3)))

"""Products of bytes, of bfloat16 and of packed weights."""

import numpy as np
import pytest

import tex
from tex import te
from tex.target.instruction_sets import host_instruction_set

thorough = pytest.mark.thorough
WITHOUT_INSTRUCTIONS = "c -mcpu=haswell"


def product(left, right, layout, dtype, narrow=None):
    """The product of two matrices, of which those with a `t` in the layout are stored transposed."""
    (m, depth), n = left.shape, right.shape[1]
    arrays = [(x.T if letter == "t" else x).copy() for x, letter in zip((left, right), layout, strict=True)]
    A, B = (te.placeholder(x.shape, narrow or x.dtype.name, name) for x, name in zip(arrays, "AB", strict=True))
    k = te.reduce_axis((0, depth), "k")

    def element(i, j):
        a, b = A[k, i] if layout[0] == "t" else A[i, k], B[j, k] if layout[1] == "t" else B[k, j]
        return te.sum(a.astype(dtype) * b.astype(dtype), axis=k)

    return [A, B], te.compute((m, n), element, "C"), arrays


def cut_to_bfloat16(x):
    return (x.astype("float32").view("uint32") & 0xFFFF0000).view("float32")


def as_bfloat16(x):
    return tex.nd.empty(x.shape, "bfloat16").copyfrom(x)


def any_bytes(shape, dtype):
    return np.random.default_rng(shape).integers(0, 256, shape, "uint8").view(dtype)


@pytest.mark.parametrize(
    ("dtypes", "layout", "sizes", "target"),
    [
        (("int8", "int8"), "nt", (18, 70, 32), "c"),
        (("int8", "int8"), "nt", (1, 300, 9), "c"),
        pytest.param(("uint8", "int8"), "nn", (13, 67, 37), "c", marks=thorough),
        pytest.param(("uint8", "uint8"), "tn", (40, 64, 32), "c", marks=thorough),
        pytest.param(("int8", "uint8"), "nn", (12, 66, 21), WITHOUT_INSTRUCTIONS, marks=thorough),
    ],
)
def test_bytes_are_multiplied_four_at_a_time(dtypes, layout, sizes, target):
    left, right = any_bytes(sizes[:2], dtypes[0]), any_bytes(sizes[1:], dtypes[1])
    *graph, arrays = product(left, right, layout, "int32")
    func = tex.jit(*graph, target=target)
    np.testing.assert_array_equal(func(*arrays), left.astype("int32") @ right.astype("int32"))
    if target == "c" and host_instruction_set().multiplies_bytes:
        assert "dot_us" in func.module.get_source()


@pytest.mark.parametrize(("layout", "depth"), [("nn", 64), pytest.param("nt", 1601, marks=thorough)])
def test_pairs_of_bfloat16_keep_their_subnormals(layout, depth):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(12, depth)), rng.normal(size=(depth, 32))
    *graph, _ = product(left, right, layout, "float32", "bfloat16")
    func = tex.jit(*graph)
    assert ("dot_pairs_flushing" in func.module.get_source()) == host_instruction_set().multiplies_bfloat16

    early, one_row = np.arange(depth) < 40, (np.arange(12) == 11)[:, None]
    for of_left, of_right in [
        (1, 1),
        (np.where(one_row, 2.0**-129, 1), 2.0**100),  # subnormal factors
        (2.0**100, 2.0**-129),
        (2.0**-66, 2.0**-66),  # subnormal products
        (2.0**-66 * early, np.where(early, 2.0**-66, 1)[:, None]),  # and after those, blocks of zeros
    ]:
        a, b = cut_to_bfloat16(left * of_left), cut_to_bfloat16(right * of_right)
        got = func(*map(as_bfloat16, product(a, b, layout, "float32")[2])).numpy()
        a, b = a.astype("float64"), b.astype("float64")
        assert np.all(abs(got - a @ b) <= 1e-4 * (abs(a) @ abs(b)))

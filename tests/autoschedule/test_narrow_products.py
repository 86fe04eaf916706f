"""Products of bytes, of bfloat16 and of packed weights."""

import math

import numpy as np
import pytest

import tex
from tests.support.running import numbers, on_gpus
from tex import te
from tex.target.instruction_sets import host_instruction_set
from tex.tir.queries.memory import buffers_allocated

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


def low_first(word, place):
    return (word >> (place * 4).astype(word.dtype)) & 15


WAYS = {  # of taking a weight out of a word, each with the weight that its 4 bits stand for
    "shift": (low_first, lambda bits: bits),
    "choice": (lambda word, place: te.if_then_else(place == 0, word % 16, word // 16), lambda bits: bits),
    "signed": (lambda word, place: word << (28 - place * 4) >> 28, lambda bits: (bits ^ 8) - 8),
}


def four_bit_product(rows, depth, columns, word, way, axis, is_staged=True, group=32):
    """A product whose weights are stored with `axis` last, and packed along that; with its data and its result."""
    rng, per_word = np.random.default_rng(0), 2 * np.dtype(word).itemsize
    bits, x = rng.integers(0, 16, (depth, columns)), numbers(rows, depth)
    scales, zeros = rng.choice([0.5, 1, 2], (depth // group, columns)), rng.integers(0, 16, (depth // group, columns))
    take, meaning = WAYS[way]
    wanted = x @ ((meaning(bits) - zeros.repeat(group, 0)) * scales.repeat(group, 0))
    bits, scales, zeros = (x.T if axis == "k" else x for x in (bits, scales, zeros))
    words = sum(bits[:, n::per_word] << 4 * n for n in range(per_word))
    arrays = [
        np.ascontiguousarray(a).astype(b) for a, b in zip((x, words, scales, zeros), ("f", word, "f", "f"), strict=True)
    ]
    X, Words, Scales, Zeros = inputs = [te.placeholder(x.shape, x.dtype.name) for x in arrays]

    def weight(i, j):
        (row, place), shared = ((j, i), (j, i // group)) if axis == "k" else ((i, j), (i // group, j))
        return (take(Words[row, place // per_word], place % per_word).astype("float32") - Zeros[shared]) * Scales[
            shared
        ]

    W, k = te.compute((depth, columns), weight, "W") if is_staged else weight, te.reduce_axis((0, depth), "k")
    return inputs, te.compute((rows, columns), lambda t, j: te.sum(X[t, k] * W(k, j), axis=k), "Y"), arrays, wanted


@pytest.mark.parametrize(
    ("rows", "word", "way", "axis", "is_staged", "target"),
    [
        (1, "uint8", "shift", "k", True, WITHOUT_INSTRUCTIONS),
        (3, "int32", "signed", "k", True, "c"),
        (16, "uint8", "choice", "k", True, "c -num-cores=3"),
        pytest.param(1, "uint32", "shift", "j", True, "c", marks=thorough),
        pytest.param(2, "uint8", "choice", "k", False, "c -mcpu=x86-64", marks=thorough),
        pytest.param(70, "uint32", "shift", "k", False, "c", marks=thorough),
        pytest.param(20, "int32", "signed", "j", False, "c", marks=thorough),
    ],
)
def test_weights_of_four_bits_are_never_stored_whole(rows, word, way, axis, is_staged, target):
    inputs, Y, arrays, wanted = four_bit_product(rows, 1024, 1000, word, way, axis, is_staged)
    func = tex.jit(inputs, Y, target=target)
    np.testing.assert_array_equal(func(*arrays), wanted)
    temporaries = buffers_allocated(tex.lower(func.schedule, [*inputs, Y])["main"].body)
    assert max(math.prod(map(int, x.shape)) for x in temporaries) < 1024 * 1000 // 2
    is_one_word = tex.target.Target(target).instruction_set.vector_bits <= 64 * np.dtype(word).itemsize
    assert is_one_word or "fields" in func.module.get_source()


@on_gpus
@pytest.mark.parametrize("rows", [1, pytest.param(40, marks=thorough)])
def test_weights_of_four_bits_on_a_gpu(target, rows):
    inputs, Y, arrays, wanted = four_bit_product(rows, 352, 48, "uint32", "shift", "k")
    np.testing.assert_array_equal(tex.jit(inputs, Y, target=target)(*arrays), wanted)


def test_four_bits_may_pick_from_a_table():
    codes, words = np.linspace(-1, 1, 16, dtype="float32") ** 3, any_bytes((50,), "uint8")
    Codes, Words = te.placeholder((16,)), te.placeholder((50,), "uint8")
    Y = te.compute((100,), lambda i: Codes[low_first(Words[i // 2], i % 2)] * 3)
    wanted = codes[np.stack([words & 15, words >> 4], 1).ravel()] * 3
    np.testing.assert_array_equal(tex.jit([Codes, Words], Y)(codes, words), wanted)

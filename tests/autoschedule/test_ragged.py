"""Reductions whose limits are data, and gathered rows, with their gradients."""

import itertools

import numpy as np
import pytest

import tex
from tests.support.running import TARGETS, numbers, on_every_target, on_gpus
from tex import te

ROWS, WORDS = 70, 23
thorough = pytest.mark.thorough


def entries(Starts, i):
    return te.reduce_axis((Starts[i], Starts[i + 1]), "e")


def sparse_product(width, count, rows=ROWS, words=WORDS, index="int32", reducer=te.sum):
    Values, Columns = te.placeholder((count,), name="Values"), te.placeholder((count,), index, "Columns")
    Starts, X = te.placeholder((rows + 1,), index, "Starts"), te.placeholder((words, *width), name="X")

    def element(i, *c):
        e = entries(Starts, i)
        return reducer(Values[e] * X(Columns[e], *c), axis=e)

    return [Values, Columns, Starts, X], te.compute((rows, *width), element, "Y")


def sparse_data(width, index="int32", falls=False, longest=40):
    """Rows of which some are empty and one is long. Entries before the first and after the last belong to none."""
    rng = np.random.default_rng(1)
    lengths = rng.integers(0, 7, ROWS)
    lengths[5] = longest
    starts = np.cumsum([2, *lengths]).astype(index)
    count = int(starts[-1]) + 3
    if falls:
        starts[[9, 30]] = starts[[3, 20]]
    return numbers(count), rng.integers(0, WORDS, count).astype(index), starts, numbers(WORDS, *width)


def dense(values, columns, starts):
    matrix = np.zeros((ROWS, WORDS), "float32")
    for i in range(ROWS):
        np.add.at(matrix[i], columns[starts[i] : starts[i + 1]], values[starts[i] : starts[i + 1]])
    return matrix


@on_every_target
@pytest.mark.parametrize(
    ("width", "index"), [((), "int32"), ((37,), "int64"), pytest.param((3, 16), "int32", marks=thorough)]
)
def test_sparse_times_dense(target, width, index):
    *sparse, x = data = sparse_data(width, index, longest=1100 if target == "c" else 70)
    got = tex.jit(*sparse_product(width, len(sparse[0]), index=index), target=target)(*data)
    np.testing.assert_array_equal(got, np.tensordot(dense(*sparse), x, 1))


@on_every_target
@pytest.mark.thorough
def test_the_gradients_of_a_sparse_product_hold_even_if_rows_overlap(target):
    inputs, Y = sparse_product((37,), len(sparse_data(())[0]))
    Head, head = te.placeholder(Y.shape, name="Head"), numbers(ROWS, 37)
    gradients = tex.jit([*inputs, Head], te.gradient(Y, [inputs[0], inputs[3]], Head), target=target)
    for falls in (False, True):
        values, columns, starts, x = sparse_data((37,), falls=falls)
        wanted = np.zeros_like(values)
        for i in range(ROWS):
            wanted[starts[i] : starts[i + 1]] += x[columns[starts[i] : starts[i + 1]]] @ head[i]
        of_values, of_x = gradients(values, columns, starts, x, head)
        np.testing.assert_array_equal(of_values, wanted)
        np.testing.assert_array_equal(of_x, dense(values, columns, starts).T @ head)


@pytest.mark.thorough
def test_the_gradient_along_segments_has_a_gradient():
    values, _, starts, _ = sparse_data(())
    X, Starts = te.placeholder(values.shape, name="X"), te.placeholder(starts.shape, "int32", "Starts")
    Y = te.compute((ROWS,), lambda i: te.sum(X[e := entries(Starts, i)] * X[e], axis=e), "Y")
    Head, Other = te.placeholder(Y.shape, name="Head"), te.placeholder(X.shape, name="Other")
    (Second,) = te.gradient(te.gradient(Y, X, Head)[0], Head, Other)
    got = tex.jit([X, Starts, Head, Other], Second)(values, starts, numbers(ROWS), values + 1)
    np.testing.assert_array_equal(got, np.diff(np.cumsum([0, *(2 * values * (values + 1))])[starts]))


@thorough
@on_every_target
def test_the_largest_of_each_bag(target):
    values, columns, starts, x = data = sparse_data((20,))
    got = tex.jit(*sparse_product((20,), len(values), reducer=te.max), target=target)(*data)
    terms, full = values[:, None] * x[columns], np.flatnonzero(np.diff(starts))
    np.testing.assert_array_equal(got[full], [terms[starts[i] : starts[i + 1]].max(0) for i in full])


@pytest.mark.thorough
def test_a_large_table_is_prefetched_and_its_gradient_is_shared_by_threads():
    words, count, rng = 40_000, 3000, np.random.default_rng(0)
    inputs, Y = sparse_product((64,), count, rows=500, words=words)
    Head, head = te.placeholder(Y.shape, name="Head"), numbers(500, 64)
    both = tex.jit([*inputs, Head], [Y, *te.gradient(Y, inputs[3], Head)], target="c -num-cores=4")
    values, columns, x = numbers(count), rng.integers(0, words, count, "int32"), numbers(words, 64)
    rows = np.sort(rng.integers(0, 500, count))
    starts = np.searchsorted(rows, np.arange(501)).astype("int32")
    y, of_x = np.zeros_like(head), np.zeros_like(x)
    np.add.at(y, rows, values[:, None] * x[columns])
    np.add.at(of_x, columns, values[:, None] * head[rows])
    for got, wanted in zip(both(values, columns, starts, x, head), (y, of_x), strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert "__builtin_prefetch(&X[" in both.module.get_source()
    assert "__builtin_prefetch(&X_grad[" in both.module.get_source()
    assert both.script().count(".parallel(") == both.script().count(".vectorize(") - 1 == 2

    columns[1234] = words
    with pytest.raises(tex.TexError, match=f"outside its shape.*was {words}"):
        both(values, columns, starts, x, head)
    columns[1234], starts[-1] = 0, count + 1
    with pytest.raises(tex.TexError, match=f"outside its shape.*was {count}"):
        both(values, columns, starts, x, head)


@thorough
@on_gpus
@pytest.mark.parametrize(("width", "tag"), [((), "threadIdx.x"), ((64,), "threadIdx.y")])
def test_long_rows_are_shared_by_threads(target, width, tag):
    values, columns, x = numbers(900), np.arange(900, dtype="int32") % WORDS, numbers(WORDS, *width)
    starts = np.minimum(np.arange(ROWS + 1, dtype="int32") ** 3, 900)
    product = tex.jit(*sparse_product(width, 900), target=target)
    np.testing.assert_array_equal(product(values, columns, starts, x), dense(values, columns, starts) @ x)
    assert f'bind(ei, te.thread_axis("{tag}"))' in product.script()


@pytest.mark.parametrize("target", ["c", *(pytest.param(x, marks=thorough) for x in TARGETS[1:])])
def test_picks_that_all_channels_share_move_whole_vectors(target):
    x, weights, head = numbers(2, 48, 11), numbers(2, 40), numbers(2, 48, 40)
    picks = np.random.default_rng(0).integers(0, 11, (2, 40), "int32")
    X, Weights, Head, Picks = inputs = [te.placeholder(x.shape, x.dtype.name) for x in (x, weights, head, picks)]
    Y = te.compute(head.shape, lambda b, c, i: X[b, c, Picks[b, i]] * Weights[b, i], "Y")
    func = tex.jit(inputs, [Y, *te.gradient(Y, [X, Weights], Head)], target=target)
    chosen = (picks[:, :, None] == np.arange(11)).astype("float32")
    picked = x @ chosen.transpose(0, 2, 1)
    wanted = picked * weights[:, None], head * weights[:, None] @ chosen, (picked * head).sum(1)
    for got, want in zip(func(x, weights, head, picks), wanted, strict=True):
        np.testing.assert_array_equal(got, want)
    assert target != "c" or "gather_" not in func.module.get_source()
    picks[1, 7] = 11
    with pytest.raises(tex.TexError, match=r"outside its shape.*was 11"):
        func(x, weights, head, picks)


def test_rows_that_are_picked_into_columns_move_whole_vectors():
    x, picks = numbers(500, 24), np.random.default_rng(0).integers(0, 500, 70, "int32")
    X, Picks = te.placeholder(x.shape), te.placeholder(picks.shape, "int32")
    func = tex.jit([X, Picks], te.compute((24, 70), lambda c, i: X[Picks[i], c]))
    np.testing.assert_array_equal(func(x, picks), x[picks].T)
    assert "gather_" not in func.module.get_source()


def test_a_product_that_only_a_scatter_reads_is_made_with_its_channels_last():
    w, head, picks = numbers(5, 24), numbers(5, 2500), np.random.default_rng(0).integers(0, 11, 2500, "int32")
    W, Head, Picks = inputs = [te.placeholder(x.shape, x.dtype.name) for x in (w, head, picks)]
    X, k = te.placeholder((24, 11), name="X"), te.reduce_axis((0, 24), "k")
    Picked = te.compute((24, 2500), lambda c, i: X[c, Picks[i]], "Picked")
    Y = te.compute(head.shape, lambda f, i: te.sum(W[f, k] * Picked[k, i], axis=k), "Y")
    func = tex.jit(inputs, te.gradient(Y, X, Head)[0])
    np.testing.assert_array_equal(func(w, head, picks), w.T @ head @ (picks[:, None] == np.arange(11)))
    assert ".inline(s[Picked_grad])" in func.script()


@pytest.mark.parametrize("index", ["int64", pytest.param("int32", marks=thorough)])
def test_picks_may_be_close_together_or_not(index):
    runs = np.sort(np.random.default_rng(0).integers(0, 300, 1000))
    strays = [[5, *[4] * 14, 9], [5, *[10] * 14, 9], [9, *[7] * 14, 5], range(284, 300), [*range(15), 16]]
    x, picks = np.arange(300, dtype="float32"), np.concatenate([*strays, runs]).astype(index)
    X, Picks = te.placeholder(x.shape), te.placeholder(picks.shape, index)
    plain = te.compute(picks.shape, lambda i: X[Picks[i]])
    masked = te.compute(picks.shape, lambda i: te.if_then_else(Picks[i] > 4, X[Picks[i] - 5], -1))
    got = tex.jit([X, Picks], [plain, masked])(x, picks)
    np.testing.assert_array_equal(got, [picks, np.maximum(picks - 5, -1)])


@pytest.mark.parametrize("count", [900, 30_000], ids=["whole", "in shares"])
@pytest.mark.thorough
def test_a_batch_has_the_same_ragged_rows(count):
    x, starts = numbers(8, count), np.array([0, 3, 3, count - 40, count], "int32")
    X, Starts = te.placeholder(x.shape), te.placeholder(starts.shape, "int32")
    Y = te.compute((8, 4), lambda b, i: te.sum(X[b, e := entries(Starts, i)], axis=e))
    func = tex.jit([X, Starts], Y, target="c -num-cores=3")
    np.testing.assert_array_equal(func(x, starts).T, [y.sum(1) for y in np.split(x, starts[1:-1], 1)])
    assert ("nparts=12" in func.script()) == (count > 900)


def test_rows_of_about_one_block_of_terms():
    x, starts = numbers(5123, 20), np.cumsum([0, 1023, 1024, 3, 1025, 0, 2048], dtype="int32")
    X, Starts = te.placeholder(x.shape), te.placeholder(starts.shape, "int32")
    Y = te.compute((6, 20), lambda i, c: te.sum(X[e := entries(Starts, i), c], axis=e))
    np.testing.assert_array_equal(tex.jit([X, Starts], Y)(x, starts), [y.sum(0) for y in np.split(x, starts[1:-1])])


@pytest.mark.parametrize("reducer", ["sum", pytest.param("max", marks=thorough)])
def test_long_segments_of_single_numbers_run_in_vectors(reducer):
    x, starts = numbers(3000), np.array([0, 0, 1, 17, 1200, 1100, 2999, 3000], "int64")
    X, Starts = te.placeholder(x.shape), te.placeholder(starts.shape, "int64")
    Y = te.compute((7,), lambda i: getattr(te, reducer)(X[e := entries(Starts, i)] + 9, axis=e, init=0.0), "Y")
    func = tex.jit([X, Starts], Y)
    wanted = [getattr(np, reducer)(x[a:b] + 9, initial=0) for a, b in itertools.pairwise(starts)]
    np.testing.assert_array_equal(func(x, starts), wanted)
    assert "rfactor" in func.script()
    starts[-1] += 1
    with pytest.raises(tex.TexError, match=r"outside its shape.*was 3000"):
        func(x, starts)

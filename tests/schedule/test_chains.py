"""Chained reductions, stages that share loops, and loops that skip what is masked."""

from contextlib import nullcontext

import numpy as np
import pytest

import tex
from tests.support.optimizers import light_c
from tex import te

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
rng = np.random.default_rng(0)
both_forms = pytest.mark.parametrize("split", [False, True], ids=["rolling", "split"])


def numbers(*shape):
    return rng.standard_normal(shape).astype("float32")


def run(s, inputs, outputs, *arrays, shapes=None):
    results = [
        np.full(shape, -7, x.dtype)
        for x, shape in zip(outputs, shapes or [[*map(int, x.shape)] for x in outputs], strict=True)
    ]
    tex.build(s, [*inputs, *outputs], "c")(*arrays, *results)
    return results


def over(n, reducer, shape, term, name, where=None):
    """Reduce `term(*indices, j)` over j."""
    j = te.reduce_axis((0, n), "j")
    return te.compute(shape, lambda *i: reducer(term(*i, j), axis=j, where=where and where(*i, j)), name)


def attention(rows, terms, score=lambda x, i, j: x, where=None, guarded=False):
    X, V = te.placeholder((rows, terms), name="X"), te.placeholder((terms, 3), name="V")
    S = te.compute((rows, terms), lambda i, j: score(X[i, j], i, j), "S")
    M = over(terms, te.max, (rows,), lambda i, j: S[i, j], "M", where)
    R = te.compute((rows,), lambda i: te.if_then_else(M[i] == -np.inf, 0.0, M[i]), "R") if guarded else M
    E = te.compute((rows, terms), lambda i, j: te.exp(S[i, j] - R[i]), "E")
    L = over(terms, te.sum, (rows,), lambda i, j: E[i, j], "L", where)
    Y = over(
        terms, te.sum, (rows, 3), lambda i, c, j: E[i, j] / L[i] * V[j, c], "Y", where and (lambda i, c, j: where(i, j))
    )
    return [X, V], S, [M, L, Y]


def check_as_declared(s, inputs, outputs, *arrays, shapes=None):
    """Compare with the default schedule, NaN for NaN."""
    with light_c():
        wanted = run(te.create_schedule(outputs), inputs, outputs, *arrays, shapes=shapes)
    for got, right in zip(run(s, inputs, outputs, *arrays, shapes=shapes), wanted, strict=True):
        np.testing.assert_allclose(got, right, rtol=2e-5, atol=2e-6)


def hard_scores(rows, terms):
    x = numbers(rows, terms) * 30
    x[0], x[1, :-1], x[2, 1:], x[3] = -np.inf, -np.inf, -np.inf, x[3] - 1e6
    x[4, terms // 2], x[5, -1], x[6, : terms // 2] = np.inf, np.nan, np.finfo("float32").min
    return x


@both_forms
@pytest.mark.parametrize("terms", [1, 8, 21])
@pytest.mark.thorough
def test_attention_in_one_pass(split, terms):
    inputs, S, (M, L, Y) = attention(5, terms)
    s = te.create_schedule(Y.op)
    *_, last = s.chain([M, L, Y], 8, split)
    s[S].compute_at(s[last], s[last].leaf_iter_vars[0])
    x, v = numbers(5, terms) * 50, numbers(terms, 3)
    weights = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(run(s, inputs, [Y], x, v)[0], weights / weights.sum(1, keepdims=True) @ v, atol=1e-5)


@both_forms
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("where", [None, lambda i, j: j < 2 * i - 1, lambda i, j: j > 3 * i])
@pytest.mark.thorough
def test_masked_rows_and_infinities_give_what_was_declared(split, guarded, where):
    inputs, _, outputs = attention(9, 19, where=where, guarded=guarded)
    s = te.create_schedule(outputs)
    s.chain(outputs, 4, split)
    check_as_declared(s, inputs, outputs, hard_scores(9, 19), numbers(19, 3))


@pytest.mark.parametrize("terms", [0, 5, 33])
def test_a_rolled_chain_in_strips_of_symbolic_sizes(terms):
    inputs, S, (M, L, Y) = attention(te.var("m"), te.var("n"))
    s = te.create_schedule([Y, L])
    *_, last = s.chain([M, L, Y], 8)
    strip, _ = s[Y].split(s[Y].op.axis[0], 4)
    s[Y].parallel(strip)
    s[L].split(s[L].op.axis[0], 4)
    s[L].compute_with(s[Y], strip)
    s[last].compute_at(s[Y], strip)
    s[S].compute_at(s[last], s[last].leaf_iter_vars[0])
    check_as_declared(s, inputs, [Y, L], numbers(10, terms), numbers(terms, 3), shapes=[(10, 3), (10,)])


@both_forms
@pytest.mark.parametrize(
    ("first", "term"),
    [
        (lambda x, t: te.max(x[0], axis=x[1]), lambda x, r, t: te.exp((x - r) * t)),
        (lambda x, t: te.max(x[0], axis=x[1]), lambda x, r, t: te.exp2(x * 0.5 - r * 0.5) * x),
        (lambda x, t: te.min(x[0], axis=x[1], init=t), lambda x, r, t: te.exp(r - x)),
        (lambda x, t: te.max(te.abs(x[0]), axis=x[1]), lambda x, r, t: (x / r) * (x / r)),
        (lambda x, t: te.sum(x[0] * x[0], axis=x[1]), lambda x, r, t: te.abs(x) / te.sqrt(r)),
        (lambda x, t: te.max(x[0], axis=x[1]), lambda x, r, t: x * x / r),
    ],
    ids=["temperature", "base 2", "softmin", "scaled norm", "after a sum", "a plain factor"],
)
@pytest.mark.thorough
def test_corrections_come_from_the_formula(split, first, term):
    X, T = te.placeholder((4, 13), name="X"), te.placeholder((4,), name="T")
    R = te.compute((4,), lambda i: first((X[i, (j := te.reduce_axis((0, 13), "j"))], j), T[i]), "R")
    Y = over(13, te.sum, (4,), lambda i, j: term(X[i, j], R[i], T[i]), "Y")
    s = te.create_schedule(Y.op)
    s.chain([R, Y], 4, split)
    x = numbers(4, 13) * 3
    x[0, :5], x[1] = 0, 0
    check_as_declared(s, [X, T], [Y], x, np.float32([2, 1, -0.5, 0.25]))


@both_forms
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0)])
@pytest.mark.thorough
def test_the_last_that_is_listed_leads(split, order):
    inputs, S, outputs = attention(5, 21)
    s = te.create_schedule(outputs)
    *_, last = s.chain([outputs[n] for n in order], 8, split)
    assert not s[last].position
    s[S].compute_at(s[last], s[last].leaf_iter_vars[0])
    check_as_declared(s, inputs, outputs, numbers(5, 21), numbers(21, 3))


@pytest.mark.parametrize(
    ("first", "term", "start"),
    [
        (lambda x: x, lambda x, r: te.exp(x) / te.exp(r), -200),
        (lambda x: x, lambda x, r: te.exp2(x * 1.44 - r * 1.44), np.finfo("float32").min),
        (te.abs, lambda x, r: x * x / (r * r), 1e-30),
    ],
)
def test_an_early_extremum_far_from_the_last_spoils_nothing(first, term, start):
    X = te.placeholder((10,), name="X")
    R = over(10, te.max, (), lambda j: first(X[j]), "R")
    Y = over(10, te.sum, (), lambda j: term(X[j], R()), "Y")
    s = te.create_schedule(Y.op)
    s.chain([R, Y], 4)
    (x := numbers(10))[:4] = start
    check_as_declared(s, [X], [Y], x)


def test_an_extremum_may_keep_its_dimension_and_stop_its_gradient():
    X = te.placeholder((3, 10), name="X")
    Top = tex.topi.max(X, 1, keepdims=True)
    Total = tex.topi.sum(tex.topi.exp(X - te.stop_gradient(Top)), 1)
    s = te.create_schedule(Total.op)
    s.chain([Top, Total], 4)
    check_as_declared(s, [X], [Total], numbers(3, 10))


def test_a_scaled_norm_still_does_not_overflow():
    X = te.placeholder((2, 9), name="X")
    R = over(9, te.max, (2,), lambda i, j: te.abs(X[i, j]), "R")
    Y = over(9, te.sum, (2,), lambda i, j: (X[i, j] / R[i]) * (X[i, j] / R[i]), "Y")
    s = te.create_schedule(Y.op)
    s.chain([R, Y], 2)
    x = np.float32(np.arange(9) * [[1e30], [1e-30]])
    np.testing.assert_allclose(run(s, [X], [Y], x)[0], (np.arange(9) ** 2).sum() / 64, rtol=1e-5)


@pytest.mark.parametrize(
    ("first", "term", "reason"),
    [
        (te.sum, lambda x, y, r: (x - r) * (x - r), "needs a finished result"),
        (te.max, lambda x, y, r: te.tanh(x - r), "is no product"),
        (te.max, lambda x, y, r: te.exp(x - r) + 1, "is no product"),
        (te.max, lambda x, y, r: te.exp(y - r), "could overflow"),
        (te.max, lambda x, y, r: te.exp(x - te.abs(r)), "against its own terms"),
        (te.max, lambda x, y, r: te.exp(x - r.astype("float16").astype("float32")), "against its own terms"),
        (te.max, lambda x, y, r: te.exp(x - r) * te.exp(-r), "against its own terms"),
        (te.max, lambda x, y, r: (x / r) * (x / r), "may pass through 0"),
        (te.max, lambda x, y, r: te.if_then_else(x == r, y, 0.0), "needs the finished result"),
    ],
)
def test_a_chain_without_a_safe_correction_is_refused(first, term, reason):
    X, Z = te.placeholder((9,), name="X"), te.placeholder((9,), name="Z")
    R = over(9, first, (), lambda j: X[j], "R")
    Y = over(9, te.sum, (), lambda j: term(X[j], Z[j], R()), "Y")
    s = te.create_schedule(Y.op)
    with pytest.raises(tex.TexError, match=reason):
        s.chain([R, Y], 4)
    assert len(s.stages) == len(te.create_schedule(Y.op).stages)


@both_forms
def test_only_split_tiles_run_in_parallel(split):
    inputs, _, outputs = attention(5, 21)
    s = te.create_schedule(outputs)
    *_, last = s.chain(outputs, 4, split)
    s[last].parallel(s[last].leaf_iter_vars[0])
    with nullcontext() if split else pytest.raises(tex.TexError, match="in parallel"):
        check_as_declared(s, inputs, outputs, numbers(5, 21), numbers(21, 3))


def test_a_rolled_stage_keeps_its_first_loop():
    inputs, _, outputs = attention(4, 16)
    s = te.create_schedule(outputs)
    first, *_ = s.chain(outputs, 4)
    with pytest.raises(tex.TexError, match="which is rolled"):
        s.cache_write(first, "local")
    s[first].reorder(*s[first].leaf_iter_vars[::-1])
    with pytest.raises(tex.TexError, match="must share its first loop"):
        tex.build(s, [*inputs, *outputs])


@pytest.mark.parametrize(
    ("mask", "first", "count"),
    [
        (lambda i, j: j <= i, 0, 3),
        (lambda i, j: te.abs(i - j) < 2, 1, 3),
        (lambda i, j: ~((j > i) | (j < i - 3)), 1, 2),
    ],
)
@pytest.mark.thorough
def test_masked_tiles_are_skipped(mask, first, count):
    inputs, S, (M, L, Y) = attention(22, 22, lambda x, i, j: te.if_then_else(mask(i, j), x, -np.inf) * 0.5)
    s = te.create_schedule(Y.op)
    *_, last = s.chain([M, L, Y], 4)
    s[last].compute_at(s[Y], s[Y].split(s[Y].op.axis[0], 4)[0])
    s[S].compute_at(s[last], tiles := s[last].leaf_iter_vars[0])
    s[last].skip_masked(tiles)
    check_as_declared(s, inputs, [Y], x := numbers(22, 22), v := numbers(22, 3))
    seen = []  # a value that is not finite spoils the rows of just those strips that visit its tile
    for tile in range(6):
        (spoiled := v.copy())[tile * 4] = np.nan
        seen += [tile] if np.isnan(run(s, inputs, [Y], x, spoiled)[0][8:12]).any() else []
    assert seen == list(range(first, first + count))


def test_no_tile_of_a_result_is_skipped():
    inputs, S, (M, L, Y) = attention(9, 22, lambda x, i, j: te.if_then_else(j <= i, x, -np.inf))
    s = te.create_schedule([S.op, Y.op])
    *_, last = s.chain([M, L, Y], 4)
    s[S].compute_at(s[last], tiles := s[last].leaf_iter_vars[0])
    s[last].skip_masked(tiles)
    with pytest.raises(tex.TexError, match="S is computed in that loop, and all of it is wanted"):
        tex.build(s, [*inputs, S, Y])
    s[S].compute_root()
    s[s.recompute(S, [x.op for x in s.stages if S in x.op.input_tensors])].compute_at(s[last], tiles)
    check_as_declared(s, inputs, [S, Y], numbers(9, 22), numbers(22, 3))


def sums_both_ways(rows=10, columns=7):
    X = te.placeholder((rows, columns), name="X")
    E = te.compute((rows, columns), lambda i, j: te.exp(X[i, j]), "E")
    Rows = over(columns, te.sum, (rows,), lambda i, j: E[i, j], "Rows")
    Columns = over(rows, te.sum, (columns,), lambda j, i: E[i, j], "Columns")
    Twice = te.compute((rows,), lambda i: Rows[i] * 2, "Twice")
    s = te.create_schedule([Twice, Columns])
    strip, _ = s[Rows].split(Rows.op.axis[0], 4)
    s[Columns].reorder(*s[Columns].split(Columns.op.reduce_axis[0], 4), *Columns.op.axis)
    return s, strip, X, E, Rows, Columns, Twice


@pytest.mark.parametrize("rows", [10, 5000])
def test_stages_that_share_loops_share_what_is_attached(rows):
    s, strip, X, E, Rows, Columns, Twice = sums_both_ways(rows)
    s[Columns].compute_with(s[Rows], strip)
    s[Columns].sum_in_blocks()
    s[E].compute_at(s[Rows], strip)
    twice, columns = run(s, [X], [Twice, Columns], x := numbers(rows, 7))
    np.testing.assert_allclose(twice, np.exp(x).sum(1) * 2, rtol=1e-5)
    np.testing.assert_allclose(columns, np.exp(x.astype(float)).sum(0), rtol=1e-5)
    assert str(tex.lower(s, [X, Twice, Columns])).count("exp(") == 1


def test_sharing_that_would_give_other_numbers_is_refused():
    s, strip, X, _, Rows, Columns, Twice = sums_both_ways()
    s[Rows].parallel(strip)
    s[Columns].compute_with(s[Rows], strip)
    with pytest.raises(tex.TexError, match="is a reduce axis"):
        tex.build(s, [X, Twice, Columns])
    s[Columns].compute_root()
    s[Twice].compute_with(s[Rows], strip)
    with pytest.raises(tex.TexError, match="where it is not finished"):
        tex.build(s, [X, Twice, Columns])

    s, strip, X, _, Rows, Columns, Twice = sums_both_ways()
    s[Columns].compute_with(s[Twice], Twice.op.axis[0])
    with pytest.raises(tex.TexError, match="have the extents"):
        tex.build(s, [X, Twice, Columns])


def test_each_reader_may_have_its_own_copy_computed():
    s, strip, X, E, Rows, Columns, Twice = sums_both_ways()
    s[s.recompute(E, [Columns])].compute_at(s[Columns], s[Columns].leaf_iter_vars[0])
    s[E].compute_at(s[Rows], strip)
    check_as_declared(s, [X], [Twice, Columns], numbers(10, 7))

"""Gradients that leave out needless work, and `te.stop_gradient`."""

from types import SimpleNamespace

import numpy as np
import pytest

import tex
from tests.te.test_gradients import check_gradient, floats, plain
from tex import te, topi
from tex.frontend.operators.graphs import OperatorGraph
from tex.te.tensor import producers_first

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ROWS, TERMS, WIDTH = 4, 7, 3


def over(reducer, shape, term, name, where=None, extent=TERMS):
    j = te.reduce_axis((0, extent), "j")
    return te.compute(shape, lambda *i: reducer(term(*i, j), axis=j, where=where and where(i[0], j)), name)


def stages(tensors):
    return {op.name: op for op in producers_first(x.op for x in tensors)}


def has_winner(grads):
    return any("winner" in name for name in stages(grads))


def terms_of(op):
    return [int(axis.dom.extent) for axis in op.reduce_axis]


def attention(score=lambda x, i, j: x, where=None, adjust=None, sink=None, weight=None):
    X, V = floats(ROWS, TERMS), floats(TERMS, WIDTH, name="V")
    S = te.compute(X.shape, lambda i, j: score(X[i, j], i, j), "S")
    M = over(te.max, (ROWS,), lambda i, j: S[i, j], "M", where)
    R = te.compute((ROWS,), lambda i: adjust(M[i], i), "R") if adjust else M
    E = te.compute(X.shape, lambda i, j: te.exp(S[i, j] - R[i]), "E")
    L = over(te.sum, (ROWS,), lambda i, j: E[i, j], "L", where)
    T = te.compute((ROWS,), lambda i: L[i] + te.exp(sink[i] - R[i]), "T") if sink else L
    P = te.compute(X.shape, lambda i, j: (weight or (lambda e, t, j: e / t))(E[i, j], T[i], j), "P")
    return [X, V, *([sink] if sink else [])], over(te.sum, (ROWS, WIDTH), lambda i, c, j: P[i, j] * V[j, c], "Y", where)


SINK = floats(ROWS, name="Sink")
ATTENTIONS = {
    "plain": {},
    "causal": {"score": lambda x, i, j: te.if_then_else(j <= i, x, -np.inf)},
    "where": {"where": lambda i, j: j <= i},
    "empty rows": {
        "score": lambda x, i, j: te.if_then_else(j < i, x, -np.inf),
        "adjust": lambda m, i: te.if_then_else(m == -np.inf, 0, m),
        "weight": lambda e, t, j: te.if_then_else(t > 0, e / t, 0),
    },
    "soft cap and bias": {"score": lambda x, i, j: te.tanh(x / 3) * 3 + (j - i) * 0.5},
    "sink": {"sink": SINK, "adjust": lambda m, i: te.max(m, SINK[i])},
    "dropout": {"weight": lambda e, t, j: te.if_then_else(j % 3 == 1, 0, e / t / 0.7)},
    "reciprocal": {"weight": lambda e, t, j: e * (1 / t)},
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_needs_no_pass_for_its_row_statistics(name):
    made = stages(check_gradient(*attention(**ATTENTIONS[name])))
    assert not {"M.winner", "M.grad", "R.grad"} & {*made}
    assert terms_of(made["T.grad" if name == "sink" else "L.grad"]) == [WIDTH]


@pytest.mark.parametrize(
    "weight",
    [lambda e, t, j: e, lambda e, t, j: e / (t + 1), lambda e, t, j: e / t / t, lambda e, t, j: e / te.sqrt(t + j)],
    ids=["not normalized", "plus one", "twice", "no common factor"],
)
def test_an_extremum_that_matters_keeps_its_gradient(weight):
    assert has_winner(check_gradient(*attention(weight=weight)))


@pytest.mark.parametrize("is_stable", [True, False])
@pytest.mark.parametrize("kind", ["logsumexp", "temperature", "norm"])
def test_stabilisers_are_found_by_their_effect(kind, is_stable):
    X, T = floats(ROWS, TERMS), floats(ROWS, name="T")
    M = over(te.max, (ROWS,), lambda i, j: X[i, j], "M")
    term, result = {
        "logsumexp": (lambda x, m, t: te.exp2(x - m), lambda s, m, t: te.log2(s) + m),
        "temperature": (lambda x, m, t: te.exp((x - m) / t), lambda s, m, t: te.log(s) * t + m),
        "norm": (lambda x, m, t: (x / m) * (x / m), lambda s, m, t: te.sqrt(s) * m),
    }[kind]
    L = over(te.sum, (ROWS,), lambda i, j: term(X[i, j], M[i], T[i]), "L")
    Y = te.compute((ROWS,), lambda i: result(L[i], M[i if is_stable else ROWS - 1 - i], T[i]), "Y")
    assert has_winner(check_gradient([X, T], Y)) != is_stable


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("also", [None, "T_softmax_exp", "T_softmax_expsum"])
def test_shares_need_only_themselves_unless_their_parts_are_read(axis, also):
    Y = topi.nn.softmax(X := floats(ROWS, ROWS), axis)
    made = stages(check_gradient([X], Y * stages([Y])[also].output(0) * 0 + Y if also else Y))
    assert ("T_softmax_norm.grad.mean" in made) == (also is None)


def test_parts_of_sums_are_shared():
    X, Scale, Gamma = floats(2, 3, 9), floats(2, 3, name="Scale"), floats(3, name="Gamma")
    Y = te.compute(X.shape, lambda n, c, p: X[n, c, p] * Scale[n, c] * Gamma[c])
    made = producers_first(x.op for x in check_gradient([Scale, Gamma, X], Y))
    assert sum(9 in terms_of(op) for op in made if isinstance(op, te.ComputeOp)) == 1


@pytest.mark.parametrize(("target", "count"), [("c", 2), ("cuda", 0)])
def test_only_a_cpu_saves_the_statistics_of_a_norm(target, count):
    X = te.placeholder((4096, 768))
    graph = OperatorGraph([X], [topi.nn.layer_norm(X, None, None, [1])]).saving((0,), True, tex.target.Target(target))
    assert [graph.outputs[n].shape for n in graph.kept] == [[4096]] * count


def test_segment_softmax():
    X, Segment = floats(TERMS), te.placeholder((TERMS,), "int32", "Segment")
    M = over(te.max, (3,), lambda s, j: X[j], "M", lambda s, j: Segment[j] == s)
    E = te.compute(X.shape, lambda j: te.exp(X[j] - M[Segment[j]]), "E")
    L = over(te.sum, (3,), lambda s, j: E[j], "L", lambda s, j: Segment[j] == s)
    Y = te.compute(X.shape, lambda j: E[j] / L[Segment[j]], "Y")
    assert not has_winner(check_gradient([X], Y, fixed=[(Segment, np.int32([0, 2, 2, 1, 0, 0, 2]))]))


def test_weights_that_others_read_keep_the_plain_gradient():
    inputs, Y = attention()
    P = Y.op.input_tensors[0]
    check_gradient(inputs, te.compute(Y.shape, lambda i, c: Y[i, c] + P[i, c]))


@pytest.mark.parametrize("scale", [lambda x, s: x * s, lambda x, s: x * s * s / (s + 1), lambda x, s: x * te.abs(s)])
def test_a_multiplier_may_be_zero(scale):
    X, S, Head = floats(2, TERMS), floats(2, name="S"), floats(2, name="Head")
    grads = te.gradient(over(te.sum, (2,), lambda i, j: scale(X[i, j], S[i]), "Y"), S, Head)
    assert terms_of(grads[0].op) == [TERMS]
    (got,) = plain([X, S, Head], grads)(np.ones((2, TERMS)), np.zeros(2), np.ones(2), shapes=[2])
    assert np.isfinite(got).all()


@pytest.mark.parametrize("mask", ["where", "choice", "limit"])
def test_a_factor_gets_nothing_from_a_row_without_terms(mask):
    """Its slope is NaN in one such row, and the sum's own gradient is infinite in another."""
    X, Angle, Head = floats(ROWS, TERMS), floats(ROWS, name="Angle"), floats(ROWS, name="Head")
    Length = te.placeholder((ROWS,), "int32", "Length")

    def row(i):
        j = te.reduce_axis((0, Length[i] if mask == "limit" else TERMS), "j")
        term = X[i, j] * te.exp(te.asin(Angle[i]))
        term = te.if_then_else(j < Length[i], term, 0.0) if mask == "choice" else term
        return te.sum(term, axis=j, where=j < Length[i] if mask == "where" else None)

    Y = te.compute((ROWS,), row)
    slope = tex.jit([X, Angle, Head, Length], te.gradient(Y, Angle, Head)[0])
    given = np.ones((ROWS, TERMS)), [3, 0.5, 0, 0], [1, np.inf, 1, 2]
    found = slope(*(np.array(x, str(X.dtype)) for x in given), np.int32([0, 0, 3, 5]))
    np.testing.assert_allclose(found, [0, 0, 3, 10], rtol=1e-6)
    forward = OperatorGraph([X, Angle, Length], [Y]).tangent((1,))
    x, angle, tangent = (np.array(x, str(X.dtype)) for x in (*given[:2], [1, 1, 1, 2]))
    found = tex.jit(forward.inputs, forward.outputs[0])(x, angle, np.int32([0, 0, 3, 5]), tangent)
    np.testing.assert_allclose(found, [0, 0, 3, 10], rtol=1e-6)


def test_second_derivatives_of_attention():
    inputs, Y = attention(**ATTENTIONS["empty rows"])
    Head = te.compute(Y.shape, lambda i, c: (i - c).astype("float64"))
    check_gradient(inputs, te.gradient(Y, inputs, Head)[0])


def test_a_label_gives_a_test_and_no_scatter():
    X, Label = floats(ROWS, TERMS), te.placeholder((ROWS,), "int64", "Label")
    Total = topi.logsumexp(X, 1)
    Y = te.compute((ROWS,), lambda i: te.if_then_else(Label[i] == -100, 0, Total[i] - X[i, Label[i]]))
    grads = check_gradient([X], Y, fixed=[(Label, np.int64([6, -100, 0, 6]))])
    assert not any(isinstance(op, te.HybridOp) for op in stages(grads).values())
    run = tex.jit([X, Label, stages(grads)["Head"].output(0)], grads)
    with pytest.raises(tex.TexError, match="outside"):
        run(np.ones((ROWS, TERMS)), np.int64([0, TERMS, 0, 0]), np.ones(ROWS))


@pytest.mark.parametrize("stopped", [lambda X, i: te.stop_gradient(X)[i], lambda X, i: te.stop_gradient(X[i] * 1)])
def test_stop_gradient(stopped):
    X, Head, x = floats(3), floats(3, name="Head"), np.float64([1, 2, 3])
    Y = te.compute((3,), lambda i: X[i] * X[i] * stopped(X, i), "Y")
    (first,) = te.gradient(Y, X, Head)
    got = plain([X, Head], [Y, first, *te.gradient(first, X, Head)])(x, np.ones(3), shapes=[3] * 3)
    np.testing.assert_allclose(got, [x**3, 2 * x * x, 2 * x])
    assert "stopped" not in str(tex.lower(te.create_schedule(Y.op), [X, Y]))


@pytest.mark.parametrize(
    ("place", "is_seen"),
    [
        (lambda m, i, j: m.minimum(abs(i - j), 5), lambda i, j: abs(i - j) < 12),
        (lambda m, i, j: m.minimum(i - j, 5), lambda i, j: j <= i),  # which is outside the table where it is not seen
        (lambda m, i, j: m.sqrt(abs(j - i).astype("float32")).astype("int32"), lambda i, j: j + 9 > i),
    ],
)
def test_a_table_of_distances_gets_an_update_for_each_distance(place, is_seen):
    T, Head, functions = floats(2, 6), floats(2, 17, 20), SimpleNamespace(minimum=te.min, sqrt=te.sqrt)
    Y = te.compute(Head.shape, lambda h, i, j: te.if_then_else(is_seen(i, j), T[h, place(functions, i, j)], 0.0))
    grads = te.gradient(Y, T, Head)
    assert any("diagonals" in name for name in stages(grads))
    head, want, (i, j) = np.random.default_rng(0).random((2, 17, 20), "float32"), np.zeros((2, 6)), np.indices((17, 20))
    np.add.at(want.T, place(np, i, j)[is_seen(i, j)], head[:, is_seen(i, j)].T)
    np.testing.assert_allclose(tex.jit([Head], grads[0])(head.astype(Head.dtype)), want, rtol=1e-5)

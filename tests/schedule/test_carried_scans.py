"""Scans that run inside the loops of their readers, and keep only their last rows."""

import numpy as np
import pytest

import tex
from tests.support.running import check, numbers, on_every_target, on_gpus, refused
from tests.te.test_scan import First, State, X, n, scan, stepped, steps
from tex import te


def spread_columns(stage, step, column, target):
    """Put tiles of four columns outside the steps. On a GPU each column of a tile has a thread."""
    tile, lane = stage.split(column, 4)
    stage.reorder(tile, step, lane)
    if target == "c":
        stage.parallel(tile)
        stage.vectorize(lane)
    else:
        stage.bind(tile, te.thread_axis("blockIdx.x"))
        stage.bind(lane, te.thread_axis("threadIdx.x"))


def carried(Result, Reader, target="c", scope="local"):
    s = te.create_schedule(Reader)
    step = s[Reader].follow(Result)
    spread_columns(s[Reader], step, Reader.op.axis[-1], target)
    s[Result].carry_along(s[Reader], step)
    s[Result].set_scope(scope)
    return s


def running_sum():
    return scan(lambda t, i: State[t - 1, i] + X[t, i])[0]


@on_every_target
@pytest.mark.thorough
def test_a_stored_scan_is_one_launch_with_its_state_in_place(target):
    Sums = running_sum()
    s, x = te.create_schedule(Sums), numbers(9, 10)
    Local = s.cache_write(Sums, "local")
    t, i = s[Sums].op.axis
    spread_columns(s[Sums], t, i, target)
    s[Local].carry_along(s[Sums], s[Sums].split(t, 4)[1])
    func = check(s, [X, Sums], [x], x.cumsum(0), target=target)
    assert target != "cuda" or func.imported_modules[0].get_source().count("__global__") == 1
    assert f"[1, {4 if target == 'c' else 1}]" in str(tex.lower(s, [X, Sums]))


READERS = {
    "later": ((steps - 1, n), lambda H: lambda t, i: H[t + 1, i], lambda h: h[1:]),
    "backwards": ((steps - 1, n), lambda H: lambda t, i: H[steps - 2 - t, i], lambda h: h[-2::-1]),
    "last": ((n,), lambda H: lambda i: H[steps - 1, i] - H[steps - 2, i], lambda h: h[-1] - h[-2]),
    "padded": (
        (steps, n),
        lambda H: lambda t, i: te.if_then_else(t < 2, 0, H[t - 2, i]) + te.if_then_else(t == 0, H[0, i], H[t, i]),
        lambda h: np.pad(h, [(2, 0), (0, 0)])[:-2] + h,
    ),
}


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_follows_at_any_pace(reader, target):
    (shape, rule, want), Sums, x = READERS[reader], running_sum(), numbers(7, 6)
    Reader = te.compute(shape, rule(Sums))
    check(carried(Sums, Reader, target), [X, Reader], [x], want(x.cumsum(0)), target=target, checked=True)


@on_gpus
@pytest.mark.thorough
def test_steps_that_mix_columns_keep_their_state_in_a_block(target):
    k, W = te.reduce_axis((0, 4)), te.placeholder((4, 4))
    H, A = te.placeholder((5, 3, 4)), te.placeholder((5, 3, 4))
    Mixed = te.compute(H.shape, lambda t, b, i: te.sum(H[t - 1, b, k] * W[k, i], k))
    Start, Next = te.compute((1, 3, 4), A), te.compute(H.shape, lambda t, b, i: Mixed[t, b, 3 - i] + A[t, b, i])
    Result = te.scan(Start, Next, H)
    s, a, w = te.create_schedule(Result), numbers(5, 3, 4), numbers(4, 4)
    Shared, (t, b, _) = s.cache_write(Result, "shared"), s[Result].op.axis
    s[Result].reorder(b, t)
    s[Result].bind(b, te.thread_axis("blockIdx.x"))
    s[Shared].carry_along(s[Result], t)
    for x in (Start, Mixed, Next, Result):
        s[x].bind(s[x].op.axis[2], te.thread_axis("threadIdx.x"))
    check(s, [A, W, Result], [a, w], stepped(a, lambda h, t: (h[t - 1] @ w)[:, ::-1] + a[t]), target=target)
    s[Shared].set_scope("local")
    with refused("wrong-scope"):
        tex.build(s, [A, W, Result], target)


@on_every_target
def test_readers_share_the_steps_of_two_states(target):
    Start, Count = te.placeholder((2, n), name="Start"), te.placeholder((steps,), "int32", name="Count")
    Next = te.compute((steps, n), lambda t, i: State[t - 1, i] - State[t - 2, i] + X[t, i] * Count[t - 1])
    More = te.compute((steps,), lambda t: Count[t - 1] + t)
    Rows, _ = te.scan([Start, te.compute((2,), lambda _: 1)], [Next, More], [State, Count])
    k = te.reduce_axis((1, steps))
    Total, Twice = te.compute((n,), lambda i: te.sum(Rows[k, i], k)), te.compute(X.shape, lambda t, i: 2 * Rows[t, i])
    s, x = te.create_schedule([Total, Twice]), numbers(7, 6)
    for reader in (Total, Twice):
        spread_columns(s[reader], step := s[reader].follow(Rows), reader.op.axis[-1], target)
    s[Total].compute_with(s[Twice], step)
    s[Rows].carry_along(s[Twice], step)
    s[Rows].set_scope("local")
    want = stepped(x, lambda h, t: h[t - 1] - h[t - 2] + x[t] * (t * (t - 1) // 2), rows=2)
    check(s, [Start, X, Total, Twice], [x[:2].copy(), x], want[1:].sum(0), 2 * want, target=target)


def test_a_second_run_fills_a_strip_for_a_reader_that_goes_backwards():
    Sums = running_sum()
    Both = te.compute(X.shape, lambda t, i: Sums[t, i] * Sums[steps - 1 - t, i])
    Last = te.compute((n,), lambda i: Sums[steps - 1, i])
    s, x = te.create_schedule([Both, Last]), numbers(5, 9)
    Again = s.recompute(Sums, [Both])
    Strip = s.cache_read(Again, "local", [Both])
    spread_columns(s[Both], *Both.op.axis, "c")
    s[Strip].compute_at(s[Both], s[Both].leaf_iter_vars[0])
    s[Again].carry_along(s[Strip], s[Strip].follow(Again))
    check(s, [X, Both, Last], [x], x.cumsum(0) * x.cumsum(0)[::-1], x.sum(0))


def test_what_would_miss_a_row_is_refused():
    Sums = running_sum()
    Reader = te.compute(X.shape, lambda t, i: Sums[steps - 1 - t, i], name="Reader")
    t, i = Reader.op.axis

    def lower(axis, *more, prepare=lambda s: None):
        s = te.create_schedule([Reader, *more])
        prepare(s)
        s[Sums].carry_along(s[Reader], axis)
        tex.lower(s, [X, Reader, *more])

    for axis in (t, i):
        with refused("bad-scan", "follow"):
            lower(axis)
    with refused("bad-scan", "run in turn"):
        lower(t, prepare=lambda s: s[Reader].parallel(t))
    with refused("bad-scan", "all its rows are wanted"):
        lower(t, Sums)
    with refused("bad-scan", "Other reads scan outside"):
        lower(t, te.compute(X.shape, Sums, name="Other"))
    with refused("bad-scan", "not kept"):
        lower(t, te.compute((n,), lambda i: First[0, i]))
    with refused("bad-scan", "does not move by one"):
        Halved = te.compute(X.shape, lambda t, i: Sums[t // 2, i])
        te.create_schedule(Halved)[Halved].follow(Sums)
    k = te.reduce_axis((0, steps))
    History = scan(lambda t, i: te.sum(State[k, i], axis=k, where=k < t))[0]
    Copy = te.compute(X.shape, History)
    with refused("bad-scan", "keeps all its rows"):
        tex.lower(carried(History, Copy), [X, Copy])


def in_chunks(rule, x, size, dtype="float32"):
    A, H = te.placeholder(x.shape, dtype, "A"), te.placeholder(x.shape[1:], dtype, "H")
    Start = te.compute((1, x.shape[2]), lambda _, i: A[1, 0, i])
    Result = te.scan(Start, te.compute(H.shape, lambda t, i: rule(A[0, t, i], H[t - 1, i], A[1, t, i])), H)
    s, got = te.create_schedule(Result), np.full(x.shape[1:], 77, dtype)
    s.in_chunks(Result, size)
    tex.build(s, [A, Result], checked=True)(x, got)
    return got


def test_chunks_of_integers_are_exact():
    x = numbers(2, 43, 3, dtype="int32")
    got = in_chunks(lambda a, h, b: b - a * h, x, 8, "int32")
    np.testing.assert_array_equal(got, stepped(x[1], lambda h, t: x[1, t] - x[0, t] * h[t - 1]))


def test_a_chunk_that_overflows_or_vanishes_goes_the_plain_way():
    x = np.random.default_rng(0).uniform(-1, 1, (2, 50, 7)).astype("float32")
    x[:, :, 0] = [[1e30], [0]]  # an infinite slope, on a state of 0
    x[:, :, 1], x[1, 0, 1] = [[2], [-1]], 1  # a slope that cancels with its total
    x[:, :, 2], x[1, 0, 2], x[0, 1:3, 2] = [[1], [0]], 1e35, 1e-25  # a slope of 0, on a huge state
    x[:, :, 3], x[1, 0, 3], x[0, 1:3, 3], x[0, 3:5, 3] = [[1], [0]], 1e20, 1e-25, 1e25  # which then recovers
    x[1, 20, 4], x[1, 20, 5], x[0, 25, 5] = np.inf, np.nan, 7  # the last starts anew
    got = in_chunks(lambda a, h, b: te.if_then_else(a == 7, b, a * h + b), x, 32)
    want = stepped(x[1], lambda h, t: np.where(x[0, t] == 7, x[1, t], x[0, t] * h[t - 1] + x[1, t]))
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_only_an_affine_update_runs_in_chunks():
    for rule, words in [
        (lambda t, i: State[t - 1, i] * State[t - 1, i], "not of the form"),
        (lambda t, i: te.if_then_else(State[t - 1, i] > 0, State[t - 1, i], X[t, i]), "not of the form"),
        (lambda t, i: State[t - 1, n - 1 - i], "not just the element"),
    ]:
        Result, _ = scan(rule)
        with refused("bad-scan", words):
            te.create_schedule(Result).in_chunks(Result, 8)


@pytest.mark.parametrize("length", [1, 8, 10])
def test_a_reader_that_goes_backwards_has_one_chunk_at_a_time(length):
    Result, _ = scan(lambda t, i: te.min(State[t - 1, i] * X[t, i], 9) - te.if_then_else(t > 1, X[t - 2, i], 1))
    Reader = te.compute(X.shape, lambda t, i: Result[steps - 1 - t, i])
    s, x = te.create_schedule(Reader), numbers(length, 3)
    _, Chunks = s.checkpoint(Result, 4)
    Strip = s.cache_read(Chunks, "local", [Reader], indirect=True)
    s[Strip].compute_at(s[Reader], s[Reader].split(Reader.op.axis[0], 4)[0])
    s[Chunks].carry_along(s[Strip], s[Strip].follow(Chunks))
    want = stepped(x, lambda h, t: np.minimum(h[t - 1] * x[t], 9) - (x[t - 2] if t > 1 else 1))
    check(s, [X, Reader], [x], want[::-1], checked=True)
    assert "chunks.local = allocate(float32[4, 1, n]" in str(tex.lower(s, [X, Reader]))

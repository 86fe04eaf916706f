"""Stages that work on a product's sums in registers, in schedules that are written by hand."""

import numpy as np
import pytest

import tex
from tests.support.contractions import on
from tests.support.hard_data import rounded, stored
from tests.support.running import refused
from tex import te

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
THREAD, BLOCK = te.thread_axis("threadIdx.x"), te.thread_axis("blockIdx.x")
rng = np.random.default_rng(0)


def causal(i, j):
    return j <= i


def attention(m, n, dtype="bfloat16", mask=causal, rounds=True, width=64, where=False):
    Q, K, V = (te.placeholder((x, width), dtype, name) for x, name in zip((m, n, n), "QKV", strict=True))
    d, j1, j2, j3 = te.reduce_axis((0, width), "d"), *(te.reduce_axis((0, n), "j") for _ in range(3))
    S = te.compute((m, n), lambda i, j: te.sum(Q[i, d].astype("float32") * K[j, d].astype("float32"), d), "S")
    T = te.compute((m, n), lambda i, j: te.if_then_else(mask(i, j), S[i, j] * 0.125, -np.inf), "T")
    M = te.compute((m,), lambda i: te.max(T[i, j1], j1), "M")
    L = te.compute((m,), lambda i: te.sum(te.exp(T[i, j2] - M[i]), j2), "L")
    P = te.compute((m, n), lambda i, j: (te.exp(T[i, j] - M[i]) / L[i]).astype(dtype if rounds else "float32"), "P")

    def mixture(i, c):
        return te.sum(P[i, j3].astype("float32") * V[j3, c].astype("float32"), j3, mask(i, j3) if where else None)

    Y = te.compute((m, width), mixture, "Y")
    return Q, K, V, S, T, M, L, Y


def by_hand(m, n, family="mma", tile=(64, 32), warps=(4, 1), width=64, flush_every=None, **formula):
    Q, K, V, S, T, M, L, Y = attention(m, n, width=width, **formula)
    s = te.create_schedule([Y, L])
    *statistics, sums = s.chain([M, L, Y], tile[1])
    s[M].compute_inline()
    block, i = s[Y].split(s[Y].op.axis[0], tile[0])
    s[Y].bind(block, BLOCK)
    s[sums].compute_at(s[Y], block)
    tiles, k = s[sums].op.reduce_axis
    s[S].mma(*S.op.axis, *S.op.reduce_axis, (*tile, width), warps, family)
    shape = tile[0], width, tile[1]
    s[sums].mma(*s[sums].op.axis, k, shape, warps, family, left_in_registers=True, flush_every=flush_every)
    s[Y].distribute(i, s[Y].op.axis[1], s[sums])
    s[L].in_registers(s[L].split(s[L].op.axis[0], tile[0])[1], None, s[S])
    s[L].compute_with(s[Y], block)
    s[S].compute_at(s[sums], tiles)
    s[T].compute_at(s[sums], tiles)
    for stage in s.stages:
        if stage.name == "Y.weight":
            stage.compute_inline()
        elif stage.name == "Y.has_terms":
            stage.bind(stage.op.axis[0], BLOCK)
        elif (stage.attach_stage is s[sums] and stage is not s[S]) or stage in [s[x] for x in statistics]:
            loops = [x for x in stage.leaf_iter_vars if not x.name.endswith(".tile")]
            stage.in_registers(*[*loops, None][:2], s[S])
            stage.quick_math()
    for operand, reader, place in (Q, S, (s[Y], block)), (K, S, (s[sums], tiles)), (V, sums, (s[sums], tiles)):
        shared = s[s.cache_read(operand, "shared", [reader])]
        shared.compute_at(*place)
        chunk, vector = shared.split(shared.fuse(*shared.op.axis), 8)
        shared.vectorize(vector)
        shared.bind(shared.split(chunk, 32 * warps[0] * warps[1])[1], THREAD)
        shared.swizzle()
    s[sums].pipeline(tiles, 2)
    s[sums].skip_masked(tiles)
    for x in (*statistics, sums):
        s[x].sum_in_blocks()
    return s, [Q, K, V, Y, L]


def check(func, m, n, dtype="bfloat16", mask=causal, tolerance=1e-2, width=64, spoils=None):
    q, k, v = (rounded(rng.standard_normal((x, width)), dtype) for x in (m, n, n))
    for place, value in (spoils or {}).items():
        v[place] = value
    arrays = [tex.nd.empty(x.shape, dtype, tex.cuda()).copyfrom(stored(x, dtype)) for x in (q, k, v)]
    y, total = (tex.nd.empty(shape, "float32", tex.cuda()) for shape in ((m, width), (m,)))
    func(*arrays, y, total)
    scores = np.where(mask(*np.indices((m, n))), q @ k.T / 8, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    np.testing.assert_allclose(total.numpy(), weights.sum(1), rtol=2e-5)
    terms = (weights / weights.sum(1, keepdims=True))[:, :, None] * v
    np.testing.assert_allclose(y.numpy(), terms.sum(1, where=weights[:, :, None] != 0), atol=tolerance)


@pytest.mark.parametrize(("arch", "family", "dtype"), [(75, "mma", "float16"), (90, "wgmma", "bfloat16")])
@pytest.mark.thorough
def test_attention_in_one_kernel_on_cuda(arch, family, dtype):
    check(tex.build(*by_hand(100, 90, family, dtype=dtype), on(arch)), 100, 90, dtype)


def window(i, j):
    return (j > i - 50) & (j < i - 3)  # which leaves the first rows empty, and the first tiles of the last


@pytest.mark.thorough
def test_weights_in_pieces_with_flushes_and_any_sizes_on_cuda():
    dtype = "float16"
    options = {"mask": window, "rounds": False, "flush_every": 2, "dtype": dtype}
    func = tex.build(*by_hand(te.var("m"), te.var("n"), "wgmma", **options), on(90))
    for m, n in (1, 1), (200, 170), (70, 5):
        check(func, m, n, dtype, window, tolerance=5e-5)


@pytest.mark.thorough
def test_a_value_that_is_left_out_may_be_infinite_on_cuda():
    func = tex.build(*by_hand(100, 90, rounds=False, where=True), on(80))
    check(func, 100, 90, tolerance=5e-5, spoils={(40, 3): np.inf, (70, 9): np.nan})


def test_what_the_threads_cannot_hold_is_refused():
    with refused("bad-fragment", "warps one below the other"):
        tex.build(*by_hand(64, 64, warps=(2, 2)), on(80))
    with refused("bad-fragment", "whose only factor along c is a tensor of halves"):
        tex.build(*by_hand(64, 64, dtype="float32"), on(80))

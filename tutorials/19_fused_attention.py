# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 19. Attention in one pass
#
# In attention each token has a *query*, a *key* and a *value*. A token's result is a mean of the values, weighted by
# the softmax of its query's products with their keys. Here it is *causal*: a token sees none that come after it.
#
# That is a score for each pair of tokens. With 16,384 tokens the operands take 12 MB, and the scores 1 GB. In this
# lesson we change only the schedule, until the scores are never stored. The result is known as FlashAttention.

# %%
import math

import numpy as np

import tex
from tex import te

n, depth = 1024, 64
Q, K, V = (te.placeholder((n, depth), name=name) for name in "QKV")
d, k = te.reduce_axis((0, depth), name="d"), te.reduce_axis((0, n), name="k")

Products = te.compute((n, n), lambda i, j: te.sum(Q[i, d] * K[j, d], axis=d), name="Products")
Scores = te.compute((n, n), lambda i, j: te.if_then_else(j <= i, Products[i, j] / depth**0.5, -math.inf), name="Scores")
Top = te.compute((n,), lambda i: te.max(Scores[i, k], axis=k), name="Top")
Total = te.compute((n,), lambda i: te.sum(te.exp(Scores[i, k] - Top[i]), axis=k), name="Total")
Mixed = te.compute((n, depth), lambda i, c: te.sum(te.exp(Scores[i, k] - Top[i]) * V[k, c], axis=k), name="Mixed")
Y = te.compute((n, depth), lambda i, c: Mixed[i, c] / Total[i], name="Y")
tex.show(Y.op)

# %% [markdown]
# Subtracting a row's largest score changes nothing in exact arithmetic, but it keeps `exp` from overflowing.
#
# `measure` checks a schedule against NumPy. It prints the time, and the largest temporary in the lowered program.

# %%
queries, keys, values = np.random.default_rng(0).standard_normal((3, n, depth), "float32")
weights = np.tril(np.exp(queries.astype("float64") @ keys.T / depth**0.5))
weights /= weights.sum(1, keepdims=True)


def measure(label, s, repeat=1):
    sizes = []

    def note(node):
        if isinstance(node, tex.tir.Allocate):
            sizes.extend(math.prod(map(int, buffer.shape)) for buffer in node.buffers)

    tex.tir.stmt_functor.post_order_visit(tex.lower(s, [Q, K, V, Y])["main"].body, note)
    func, y = tex.build(s, [Q, K, V, Y]), np.empty((n, depth), "float32")
    timing = func.time_evaluator(func.entry_name, tex.cpu(), number=1, repeat=repeat)(queries, keys, values, y)
    np.testing.assert_allclose(y, weights @ values, atol=1e-5)
    print(f"{label}: {timing.min * 1e3:.2f} ms; the largest temporary has {max(sizes):,} elements")
    return max(sizes)


assert measure("as declared", te.create_schedule(Y.op)) == n * n

# %% [markdown]
# ## Chain the reductions
#
# The two sums need `Top`, which is known only after a pass over the whole row. So it seems that the scores must be
# kept for a second pass.
#
# But suppose that we have summed `exp(score - old)` so far, where `old` was the largest score until now, and that we
# meet a larger one, `new`. Since `exp(score - new)` is `exp(score - old) * exp(old - new)`, one multiplication corrects
# the whole sum. So all three reductions can *roll* along the row together, a tile at a time.
#
# `s.chain` works that correction out from the formula. It returns a new stage for each reduction, and those share one
# loop over the tiles. Attach the products to that loop, and only a tile of them exists at any time.


# %%
def chained(tile=64):
    s = te.create_schedule(Y.op)
    *_, rolled = s.chain([Top, Total, Mixed], tile)
    tiles = s[rolled].leaf_iter_vars[0]
    s[Products].compute_at(s[rolled], tiles)
    for stage in Scores, Total, Mixed:
        s[stage].compute_inline()
    return s, rolled, tiles


s, rolled, tiles = chained()
assert measure("chained", s) == n * 64

# %% [markdown]
# It knows nothing of softmax. Where no factor can correct a sum, it refuses. These squares, like those of a variance,
# need the finished result of the first reduction.

# %%
Spread = te.compute((n,), lambda i: te.sum((Scores[i, k] - Top[i]) ** 2, axis=k), name="Spread")
with tex.testing.refused("bad-chain"):
    te.create_schedule(Spread.op).chain([Top, Spread], 64)

# %% [markdown]
# ## A strip of rows at a time
#
# Rows need nothing from each other. Give each core a strip of them, and compute the chain there. No temporary then
# grows with `n`, and all fit in the core's cache. In the loops below, look for the two lines that multiply by the
# correction.


# %%
def in_strips():
    s, rolled, tiles = chained()
    strips, _ = s[Y].split(Y.op.axis[0], 32)
    s[Y].parallel(strips)
    s[rolled].compute_at(s[Y], strips)
    return s, rolled, tiles


s, rolled, tiles = in_strips()
tex.show(tex.lower(s, [Q, K, V, Y]))
assert measure("in strips", s) == 32 * 64

# %% [markdown]
# ## Tiles in registers
#
# Nearly all the time now goes to two small products of matrices, which lesson 9 made fast. The first needs the keys
# with `j` along memory, so it gets a transposed copy of them. The stages that `chain` added are in `s.stages`, to be
# scheduled like any others.


# %%
def in_registers(stage, i, j, terms):
    i_outer, j_outer, i_inner, j_inner = stage.tile(i, j, 4, 32)
    stage.reorder(i_outer, j_outer, terms, i_inner, j_inner)
    stage.unroll(i_inner)
    stage.vectorize(j_inner)


def in_vectors():
    s, rolled, tiles = in_strips()
    Keys = s.cache_read(K, "global", [Products])
    s[Keys].transform_layout(lambda j, d: [j // 64, d, j % 64])
    in_registers(s[Products], *Products.op.axis, d)
    in_registers(s[rolled], *rolled.op.axis, rolled.op.reduce_axis[1])
    (exponentials,) = (stage for stage in s.stages if stage.name.endswith(".weight"))
    exponentials.vectorize(exponentials.op.axis[1])
    return s, rolled, tiles


s, rolled, tiles = in_vectors()
measure("in vectors", s, repeat=10)

# %% [markdown]
# ## Skip what the mask empties
#
# In a tile above the diagonal every score is -inf, and adds nothing to any of the three reductions. `skip_masked`
# finds the condition `j <= i` in the formula, and ends each strip's loop at its last tile that matters. That is half of
# the work. (A NaN among the skipped values would no longer reach the result. With `if_finite=[V]` it still does.)

# %%
s, rolled, tiles = in_vectors()
s[rolled].skip_masked(tiles)
print(*(line.strip() for line in str(tex.lower(s, [Q, K, V, Y])).splitlines() if "for k.tile" in line))
measure("masked tiles skipped", s, repeat=10)

# %% [markdown]
# ## Or leave it to tex
#
# `tex.jit` sees a large intermediate that is only reduced, and takes these steps by itself. They are in its script.

# %%
attend = tex.jit([Q, K, V], Y)
print(*(line for line in attend.script().splitlines() if "chain(" in line or "skip_masked(" in line), sep="\n")
assert measure("tex.jit", attend.schedule, repeat=10) < n * n

# %% [markdown]
# ## The gradients
#
# Training needs the gradients of all three operands. `te.gradient` derives them from the formula as it was declared, so
# they too have a term for each pair of tokens. The scheduler makes those tile by tile as well: it keeps each row's
# `Top` and `Total`, and computes the scores a second time, which costs less than to store and load them.

# %%
Head = te.placeholder(Y.shape, name="Head")
backward = tex.jit([Q, K, V, Head], te.gradient(Y, [Q, K, V], Head))

head = np.random.default_rng(1).standard_normal((n, depth), "float32")
of_weights = head @ values.T
of_products = weights * (of_weights - (weights * of_weights).sum(1, keepdims=True)) / depth**0.5
by_hand = of_products @ keys, of_products.T @ queries, weights.T @ head
for derived, expected in zip(backward(queries, keys, values, head), by_hand, strict=True):
    np.testing.assert_allclose(derived, expected, atol=1e-4)

# %% [markdown]
# None of this depends on the formula being attention. The [gallery](gallery/README.md) has its variants, and other
# operators of the same kind, for PyTorch. [Large intermediates](../docs/fusion.md) has the rules.
#
# **Try it:** let each token see only the last 100, with `te.all(j <= i, i - j < 100)`, and change `weights` to match.
# Where does the loop over the tiles start now?

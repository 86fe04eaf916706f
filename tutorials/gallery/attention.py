"""Attention, and variants that each change its scores.

Each query takes a mean of the values, weighted by the softmax of its products with the keys. Written as here, that
has a score for every pair of a query and a key, which is far more than the operands hold. A fused kernel makes the
scores a tile at a time, and never stores them. Lesson 19 shows how.

The tensors are [batch, heads, tokens, depth]. Two more variants need no formula of their own. In *grouped* attention
the keys and values have fewer heads, each of which serves several of the queries'. In *decoding* there is one query.
"""

import math

from tex import te


def attention(Q, K, V, score=lambda x, h, i, j: x, dropped=lambda w, *indices: w):
    """`score` may change the product `x` of query `i` and key `j` in head `h`, and `dropped` its weight."""
    batch, heads, queries, depth = Q.shape
    _, key_heads, keys, width = V.shape
    rows, group = (batch, heads, queries), heads // key_heads
    d, k = te.reduce_axis((0, depth), "d"), te.reduce_axis((0, keys), "k")

    def product(b, h, i, j):
        return te.sum(Q[b, h, i, d].astype("float32") * K[b, h // group, j, d].astype("float32"), axis=d)

    def mixture(b, h, i, c):
        return te.sum(dropped(Weights[b, h, i, k], b, h, i, k) * V[b, h // group, k, c].astype("float32"), axis=k)

    scale = te.rsqrt(depth.astype("float32"))
    Products = te.compute((*rows, keys), product, "Products")
    Scores = te.compute((*rows, keys), lambda b, h, i, j: score(Products[b, h, i, j] * scale, h, i, j), "Scores")
    Top = te.compute(rows, lambda b, h, i: te.max(Scores[b, h, i, k], axis=k), "Top")
    Weights = te.compute((*rows, keys), lambda b, h, i, j: te.exp(Scores[b, h, i, j] - Top[b, h, i]), "Weights")
    Total = te.compute(rows, lambda b, h, i: te.sum(Weights[b, h, i, k], axis=k), "Total")
    Mixed = te.compute((*rows, width), mixture, "Mixed")
    return te.compute(Mixed.shape, lambda b, h, i, c: (Mixed[b, h, i, c] / Total[b, h, i]).astype(Q.dtype), "Attention")


def causal(Q, K, V):
    """A token sees only itself and those before it. A score of -inf has no weight."""
    return attention(Q, K, V, lambda x, h, i, j: te.if_then_else(j <= i, x, -math.inf))


def windowed(Q, K, V, window):
    """A token sees only the last `window` tokens, so the work grows with the length and not with its square."""
    return attention(Q, K, V, lambda x, h, i, j: te.if_then_else(te.all(j <= i, i - j < window), x, -math.inf))


def soft_capped(Q, K, V, cap):
    """Causal attention whose scores level off at ±`cap`, as in Gemma 2."""
    return attention(Q, K, V, lambda x, h, i, j: te.if_then_else(j <= i, cap * te.tanh(x / cap), -math.inf))


def alibi(Q, K, V, Slopes):
    """Causal attention whose scores fall with the distance between the tokens, at a slope for each head."""
    return attention(Q, K, V, lambda x, h, i, j: te.if_then_else(j <= i, x - Slopes[h] * (i - j), -math.inf))


def with_dropout(Q, K, V, Seed, rate):
    """Each weight is dropped at random. The mask is a function of the seed, so the gradient needs no copy of it."""
    return attention(Q, K, V, dropped=lambda w, *indices: w * kept(Seed, rate, *indices))


def kept(Seed, rate, *indices):
    """A weight that stays grows, so that the mean is the same."""
    return te.if_then_else(te.random.uniform(Seed, *indices) < rate, 0.0, 1 / (1 - rate))

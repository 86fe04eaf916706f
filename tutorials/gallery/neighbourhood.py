"""Neighbourhood attention: each pixel attends to the `size` × `size` pixels around it.

At an edge of the image the window slides inwards, so that it always has as many pixels. Neighbouring windows overlap.
PyTorch has to copy each of them, or else to attend to the whole image through a mask; the formula just reads them.

The tensors are [batch, heads, height, width, depth].
"""

from tex import te


def neighbourhood_attention(Q, K, V, size):
    *pixels, depth = Q.shape
    d, r, s = te.reduce_axis((0, depth), "d"), te.reduce_axis((0, size), "r"), te.reduce_axis((0, size), "s")

    def near(T, b, h, y, x, dy, dx, c):
        top, left = (te.max(te.min(i - size // 2, n - size), 0) for i, n in zip((y, x), pixels[2:], strict=True))
        return T[b, h, top + dy, left + dx, c].astype("float32")

    def product(b, h, y, x, dy, dx):
        return te.sum(Q[b, h, y, x, d].astype("float32") * near(K, b, h, y, x, dy, dx, d), axis=d)

    def mixture(b, h, y, x, c):
        return te.sum(Weights[b, h, y, x, r, s] * near(V, b, h, y, x, r, s, c), axis=[r, s])

    Scores = te.compute((*pixels, size, size), product, "Products") * te.rsqrt(depth.astype("float32"))
    Top = te.compute(pixels, lambda *i: te.max(Scores(*i, r, s), axis=[r, s]), "Top")
    Weights = te.compute(Scores.shape, lambda *i: te.exp(Scores(*i) - Top(*i[:4])), "Weights")
    Total = te.compute(pixels, lambda *i: te.sum(Weights(*i, r, s), axis=[r, s]), "Total")
    Mixed = te.compute(V.shape, mixture, "Mixed")
    return te.compute(V.shape, lambda *i: (Mixed(*i) / Total(*i[:4])).astype(Q.dtype), "Attention")

"""A deformable convolution, each of whose taps moves by an offset that the network has learnt.

A tap then lies between pixels, and takes a weighted mean of the four around it. Outside the image they are 0. The
offsets get their gradient through those weights, and the image gets its own by a scatter.

`X` is [batch, channels, height, width] and `W` is [filters, channels, size, size]. `Offsets` is
[batch, size, size, height, width, 2], with the step to the right first and the step down second.
"""

from tex import te


def deformable_convolution(X, Offsets, W):
    (batch, channels, height, width), (filters, _, size, _) = X.shape, W.shape
    k, r, s = te.reduce_axis((0, channels), "k"), te.reduce_axis((0, size), "r"), te.reduce_axis((0, size), "s")

    def around(start, offset):
        """The places on either side of `start + offset`, each with its weight."""
        whole = te.floor(offset)
        first = start + whole.astype("int32")
        return (first, 1 - (offset - whole)), (first + 1, offset - whole)

    def pixel(b, c, y, x):
        return te.if_then_else(te.all(y >= 0, y < height, x >= 0, x < width), X[b, c, y, x], 0)

    def sample(b, c, i, j, y, x):
        rows = around(y + i - size // 2, Offsets[b, i, j, y, x, 1])
        columns = around(x + j - size // 2, Offsets[b, i, j, y, x, 0])
        return sum(pixel(b, c, p, q) * (u * v) for p, u in rows for q, v in columns)

    def convolved(b, f, y, x):
        return te.sum(Samples[b, k, r, s, y, x] * W[f, k, r, s], axis=[k, r, s])

    Samples = te.compute((batch, channels, size, size, height, width), sample, "Samples")
    return te.compute((batch, filters, height, width), convolved, "Convolved")

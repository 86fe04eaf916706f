"""A linear layer whose weights have 4 bits each.

A language model that writes one token at a time spends that time reading its weights, so smaller weights are quicker.
But that holds only if they are unpacked on the way to the product, and never stored at their full size.

`Packed` is [outputs, inputs / 2] of uint8, with the earlier weight of each pair in the low bits. A weight is its four
bits less 8, times the scale of its group. `Scales` is [outputs, groups], and `X` is [tokens, inputs].
"""

from tex import te


def four_bit_linear(X, Packed, Scales):
    (tokens, inputs), (outputs, groups) = X.shape, Scales.shape
    k = te.reduce_axis((0, inputs), "k")

    def weight(j, i):
        bits = (Packed[j, i // 2] >> (i % 2 * 4)) & 15
        return (bits - 8).astype(X.dtype) * Scales[j, i // (inputs // groups)]

    W = te.compute((outputs, inputs), weight, "W")
    return te.compute((tokens, outputs), lambda t, j: te.sum(X[t, k] * W[j, k], axis=k), "Y")

"""A Gaussian kernel sum over two clouds of points.

Each target takes the values of all sources, weighted by how near they are. This is the heart of Gaussian processes,
kernel density estimates and optimal transport. It is a product with a matrix that is far too large to store, but each
of whose elements takes only a few operations to make.

`Targets` is [m, dimensions], `Sources` is [n, dimensions], and `Values` is [n, channels].
"""

from tex import te


def kernel_sum(Targets, Sources, Values, width):
    (m, dimensions), (n, channels) = Targets.shape, Values.shape
    d, k = te.reduce_axis((0, dimensions), "d"), te.reduce_axis((0, n), "k")
    Squares = te.compute((m, n), lambda i, j: te.sum((Targets[i, d] - Sources[j, d]) ** 2, axis=d), "Squares")
    Kernel = te.compute((m, n), lambda i, j: te.exp(Squares[i, j] * (-0.5 / width**2)), "Kernel")
    return te.compute((m, channels), lambda i, c: te.sum(Kernel[i, k] * Values[k, c], axis=k), "Sums")

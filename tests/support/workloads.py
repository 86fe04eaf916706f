"""The operators that a GPU's schedules are for, at any sizes, each with what NumPy makes of it."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tex import te, topi


class Workload(NamedTuple):
    inputs: list
    outputs: list
    reference: Callable  # of the first output, from the operator's own inputs
    indices: Callable | None = None  # from a generator to the arrays of its inputs that hold indices

    def with_gradients(self):
        """The same with the gradients of all its floats, and one more input: their head."""
        (output,), floats = self.outputs, [x for x in self.inputs if x.dtype.is_float]
        head = te.placeholder(output.shape, output.dtype, "Head")
        return self._replace(inputs=[*self.inputs, head], outputs=[output, *te.gradient(output, floats, head)])


def _placeholders(dtype, **shapes):
    return [te.placeholder(shape, dtype, name) for name, shape in shapes.items()]


def _windows(x, size, stride, fill=0.0):
    """[n, c, y, x, i, j] of an image in NCHW, with half a window of padding."""
    padded = np.pad(x, [(0, 0), (0, 0), *[((size - 1) // 2,) * 2] * 2], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def _taps(size):
    return te.reduce_axis((0, size), "i"), te.reduce_axis((0, size), "j")


def product(dtype, batch, m, n, k):
    A, B = _placeholders(dtype, A=(batch, m, k), B=(batch, n, k))
    return Workload([A, B], [topi.nn.batch_matmul(A, B)], lambda a, b: a @ b.transpose(0, 2, 1))


def convolution(dtype, n, c, side, filters, size, stride):
    X, W = _placeholders(dtype, X=(n, c, side, side), W=(filters, c, size, size))
    Y = topi.nn.conv2d_nchw(X, W, stride, (size - 1) // 2)
    return Workload([X, W], [Y], lambda x, w: np.einsum("ncyxij,fcij->nfyx", _windows(x, size, stride), w))


def reduction(dtype, shape, axis, kind="sum"):
    (X,) = _placeholders(dtype, X=shape)
    return Workload([X], [getattr(topi, kind)(X, axis)], partial(getattr(np, kind), axis=axis))


def sum_of_squares(dtype, shape):
    (X,) = _placeholders(dtype, X=shape)
    return Workload([X], [topi.sum(X * X)], lambda x: np.sum(x * x))


def softmax(dtype, shape, axis=-1):
    (X,) = _placeholders(dtype, X=shape)
    return Workload([X], [topi.nn.softmax(X, axis)], lambda x: np.exp(x) / np.exp(x).sum(axis, keepdims=True))


def log_softmax(dtype, shape, axis=-1):
    (X,) = _placeholders(dtype, X=shape)
    return Workload([X], [topi.nn.log_softmax(X, axis)], lambda x: x - np.log(np.exp(x).sum(axis, keepdims=True)))


def _standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def layer_norm(dtype, rows, length):
    inputs = _placeholders(dtype, X=(rows, length), Scale=(length,), Shift=(length,))
    return Workload(inputs, [topi.nn.layer_norm(*inputs, [1])], lambda x, a, b: _standardized(x, 1) * a + b)


def rms_norm(dtype, rows, length):
    inputs = _placeholders(dtype, X=(rows, length), Scale=(length,))
    Y = topi.nn.rms_norm(*inputs, [1])
    return Workload(inputs, [Y], lambda x, a: x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 1e-5) * a)


def group_norm(dtype, n, c, side, groups):
    def reference(x, a, b):
        return _standardized(x.reshape(n, groups, -1), 2).reshape(x.shape) * a[:, None, None] + b[:, None, None]

    inputs = _placeholders(dtype, X=(n, c, side, side), Scale=(c,), Shift=(c,))
    return Workload(inputs, [topi.nn.group_norm(*inputs, groups, 1, [2, 3])], reference)


def batch_norm(dtype, n, c, side):
    inputs = X, Scale, Shift = _placeholders(dtype, X=(n, c, side, side), Scale=(c,), Shift=(c,))
    Y = topi.nn.batch_norm(X, Scale, Shift, Scale, Shift, training=True)[0]
    return Workload(inputs, [Y], lambda x, a, b: _standardized(x, (0, 2, 3)) * a[:, None, None] + b[:, None, None])


def elementwise(dtype, rows, length):
    inputs = X, Bias = _placeholders(dtype, X=(rows, length), Bias=(length,))
    return Workload(inputs, [topi.tanh(X + Bias)], lambda x, bias: np.tanh(x + bias))


def transpose(dtype, shape, axes):
    (X,) = _placeholders(dtype, X=shape)
    return Workload([X], [topi.transpose(X, axes)], lambda x: x.transpose(axes))


def depthwise(dtype, n, c, side, size, stride):
    X, W = _placeholders(dtype, X=(n, c, side, side), W=(c, 1, size, size))
    Y = topi.nn.depthwise_conv2d_nchw(X, W, stride, (size - 1) // 2, 1)
    return Workload([X, W], [Y], lambda x, w: np.einsum("ncyxij,cij->ncyx", _windows(x, size, stride), w[:, 0]))


def depthwise_nhwc(dtype, n, c, side, size, stride):
    def reference(x, w):
        return np.einsum("ncyxij,ijc->nyxc", _windows(x.transpose(0, 3, 1, 2), size, stride), w[..., 0])

    X, W = _placeholders(dtype, X=(n, side, side, c), W=(size, size, c, 1))
    return Workload([X, W], [topi.nn.depthwise_conv2d_nhwc(X, W, stride, (size - 1) // 2, 1)], reference)


def pool(dtype, n, c, side, size, stride, kind):
    (X,) = _placeholders(dtype, X=(n, c, side, side))
    Y = topi.nn.pool2d(X, (size, size), (stride, stride), (1, 1), ((size - 1) // 2,) * 4, kind)
    combine, fill = (np.max, -np.inf) if kind == "max" else (np.mean, 0)
    return Workload([X], [Y], lambda x: combine(_windows(x, size, stride, fill), (4, 5)))


def per_sample(dtype, n, c, side, filters, size):
    """A convolution with weights for each sample."""
    X, W = _placeholders(dtype, X=(n, c, side, side), W=(n, filters, c, size, size))
    P, k, (i, j) = topi.nn.pad(X, (0, 0, size // 2, size // 2)), te.reduce_axis((0, c), "k"), _taps(size)
    shape = n, filters, side, side
    Y = te.compute(shape, lambda b, f, y, x: te.sum(P[b, k, y + i, x + j] * W[b, f, k, i, j], [k, i, j]), "Y")
    return Workload([X, W], [Y], lambda x, w: np.einsum("ncyxij,nfcij->nfyx", _windows(x, size, 1), w))


def adder(dtype, n, c, side, filters, size):
    """AdderNet's convolution, which has distances for products."""

    def reference(x, w):
        return np.abs(_windows(x, size, 1)[:, None] - w[:, :, None, None]).sum((2, 5, 6))

    X, W = _placeholders(dtype, X=(n, c, side, side), W=(filters, c, size, size))
    P, k, (i, j) = topi.nn.pad(X, (0, 0, size // 2, size // 2)), te.reduce_axis((0, c), "k"), _taps(size)
    shape = n, filters, side, side
    Y = te.compute(shape, lambda b, f, y, x: te.sum(te.abs(P[b, k, y + i, x + j] - W[f, k, i, j]), [k, i, j]), "Y")
    return Workload([X, W], [Y], reference)


def deformable(dtype, n, c, side, filters):
    """A 3 × 3 convolution whose taps move by offsets, and read between the pixels."""
    X, Offsets, W = _placeholders(dtype, X=(n, c, side, side), Offsets=(n, 9, 2, side, side), W=(filters, c, 3, 3))
    k, (i, j) = te.reduce_axis((0, c), "k"), _taps(3)

    def corners(at, floor):
        low = floor(at)
        return (low.astype("int32"), 1 - (at - low)), (low.astype("int32") + 1, at - low)

    def sampled(b, y, x):
        down, across = (corners(Offsets[b, 3 * i + j, d, y, x].astype("float32"), te.floor) for d in range(2))
        return sum(pixel(b, y + i - 1 + p, x + j - 1 + q) * (u * v).astype(dtype) for p, u in down for q, v in across)

    def pixel(b, y, x):
        return te.if_then_else(te.all(y >= 0, y < side, x >= 0, x < side), X[b, k, y, x], 0)

    def reference(image, offsets, w):
        b, tap, y, x = np.indices((n, 9, side, side), sparse=True)
        padded, samples = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), 0
        for p, u in corners(offsets[:, :, 0], np.floor):
            for q, v in corners(offsets[:, :, 1], np.floor):
                rows, columns = np.clip(y + tap // 3 + p, 0, side + 1), np.clip(x + tap % 3 + q, 0, side + 1)
                samples = samples + padded[b, :, rows, columns] * (u * v)[..., None]
        return np.einsum("ntyxc,fct->nfyx", samples, w.reshape(filters, c, 9))

    shape = n, filters, side, side
    Y = te.compute(shape, lambda b, f, y, x: te.sum(sampled(b, y, x) * W[f, k, i, j], [k, i, j]), "Y")
    return Workload([X, Offsets, W], [Y], reference)


def embedding(dtype, words, length, tokens):
    Table, Tokens = te.placeholder((words, length), dtype, "Table"), te.placeholder((tokens,), "int32", "Tokens")
    Y = te.compute((tokens, length), lambda t, c: Table[Tokens[t], c], "Y")
    return Workload([Table, Tokens], [Y], lambda table, at: table[at], lambda rng: [rng.integers(0, words, tokens)])


def sparse_product(dtype, rows, columns, entries, width):
    """A matrix in compressed rows times a dense one."""
    Values, X = _placeholders(dtype, Values=(entries,), X=(columns, width))
    Starts, Columns = _placeholders("int32", Starts=(rows + 1,), Columns=(entries,))

    def rule(i, j):
        k = te.reduce_axis((Starts[i], Starts[i + 1]), "k")
        return te.sum(Values[k] * X[Columns[k], j], k)

    def reference(values, x, starts, at):
        return np.stack([values[a:b] @ x[at[a:b]] for a, b in pairwise(starts)])

    def indices(rng):
        return [np.r_[0, np.sort(rng.integers(0, entries, rows - 1)), entries], rng.integers(0, columns, entries)]

    return Workload([Values, X, Starts, Columns], [te.compute((rows, width), rule, "Y")], reference, indices)

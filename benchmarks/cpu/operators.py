"""Operators that a library may lack or leave unfused, as a user would write them, beside NumPy and PyTorch."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.cpu.case import jitted
from tex import te, topi


def tensors(*shapes):
    return [te.placeholder(shape, name=name) for shape, name in zip(shapes, "XYZ", strict=False)]


def depthwise(channels, size, stride):
    X, W = tensors((1, channels, size, size), (channels, 1, 3, 3))
    return jitted(
        f"depthwise {channels} {size}² 3×3/{stride}",
        [X, W],
        topi.conv2d_nchw(X, W, stride, 1, groups=channels),
        18 * channels * (size // stride) ** 2,
        in_torch=lambda x, w: functional.conv2d(x, w, None, stride, 1, 1, channels),
    )


def pooling(how, kernel, padding):
    (X,), peer = tensors((1, 64, 112, 112)), getattr(functional, f"{how}_pool2d")
    Y = topi.nn.pool2d(X, kernel, 2, 1, padding, how)
    return jitted(f"{how} pool 64 112² {kernel}×{kernel}/2", [X], Y, in_torch=lambda x: peer(x, kernel, 2, padding))


def softmax(*shape):
    (X,) = tensors(shape)
    return jitted(f"softmax {shape}", [X], topi.nn.softmax(X), in_torch=lambda x: torch.softmax(x, -1))


def layer_norm(rows, n):
    X, Scale, Shift = inputs = tensors((rows, n), (n,), (n,))
    Centred = X - topi.sum(X, 1, keepdims=True) / n
    Y = Centred * topi.rsqrt(topi.sum(Centred * Centred, 1, keepdims=True) / n + 1e-5) * Scale + Shift
    return jitted(f"layer norm {rows, n}", inputs, Y, in_torch=lambda x, *more: functional.layer_norm(x, (n,), *more))


def transpose(*shape):
    (X,) = tensors(shape)
    peers = {"in_numpy": lambda x: np.ascontiguousarray(x.T), "in_torch": lambda x: x.T.contiguous()}
    return jitted(f"transpose {shape}", [X], topi.transpose(X), **peers)


def dense_gelu(m, n, k):
    inputs = tensors((m, k), (n, k), (n,))
    H = topi.nn.dense(*inputs)
    Y = te.compute(H.shape, lambda i, j: 0.5 * H[i, j] * (1 + te.erf(H[i, j] * 0.5**0.5)))
    name = f"matmul + bias + GELU {m, n, k}"
    return jitted(name, inputs, Y, 2 * m * n * k, in_torch=lambda *args: functional.gelu(functional.linear(*args)))


def distances(n, depth):
    (X, Y), k = tensors((n, depth), (n, depth)), te.reduce_axis((0, depth))
    D = te.compute((n, n), lambda i, j: te.sum(te.abs(X[i, k] - Y[j, k]), axis=k))
    return jitted(f"L1 distances {n, depth}", [X, Y], D, 3 * n * n * depth, in_torch=lambda x, y: torch.cdist(x, y, 1))


def conv1d(n, taps):
    (X, W), k = tensors((n + taps - 1,), (taps,)), te.reduce_axis((0, taps))
    Y = te.compute((n,), lambda i: te.sum(X[i + k] * W[k], axis=k))
    peers = {"in_numpy": np.correlate, "in_torch": lambda x, w: functional.conv1d(x[None, None], w[None, None])[0, 0]}
    return jitted(f"conv1d {n} by {taps}", [X, W], Y, 2 * n * taps, **peers)


def cases():
    yield from (depthwise(*layer) for layer in [(32, 112, 1), (128, 56, 2), (512, 14, 1)])
    yield from (pooling(*kind) for kind in [("max", 3, 1), ("avg", 2, 0)])
    yield from (softmax(*shape) for shape in [(12, 128, 128), (64, 30522)])
    yield layer_norm(512, 768)
    yield from (transpose(*shape) for shape in [(1024, 1024), (1000, 3001)])
    yield dense_gelu(128, 3072, 768)
    yield distances(512, 256)
    yield conv1d(1 << 18, 33)

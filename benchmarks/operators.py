"""Each operator twice: as a formula for tex, and as a user of PyTorch would write it."""

import torch
import torch.nn.functional as F

from benchmarks.cases import Case
from tex import te, topi


def product(dtype, m, n, k, batch=()):
    def formula(A, B):
        r = te.reduce_axis((0, k), "r")
        return te.compute((*batch, m, n), lambda *i: te.sum(A(*i[:-1], r) * B(*i[:-2], r, i[-1]), axis=r))

    label = "product " + " × ".join(map(str, (*batch, m, n, k)))
    return Case(label, formula, torch.matmul, [(*batch, m, k), (*batch, k, n)], dtype)


def linear(dtype, tokens, inputs, outputs, ending):
    """A transformer's layer, which ends in its "bias", in "gelu", or in adding the "residual"."""

    def formula(X, W, Bias, Residual=None):
        Y = topi.nn.dense(X, W, Bias)
        return topi.nn.gelu(Y, "tanh") if ending == "gelu" else Y + Residual if ending == "residual" else Y

    def peer(x, w, bias, residual=None):
        y = F.linear(x, w, bias)
        return F.gelu(y, approximate="tanh") if ending == "gelu" else y + residual if ending == "residual" else y

    shapes = [(tokens, inputs), (outputs, inputs), (outputs,), *[(tokens, outputs)] * (ending == "residual")]
    return Case(f"linear {tokens} × {inputs}→{outputs}, {ending}", formula, peer, shapes, dtype)


def convolution(dtype, n, c, side, f, taps, stride=1, layout="nchw", trains=False):
    """In "nhwc" the image and the filters both have their channels last, as under `torch.channels_last`."""
    pad, label = taps // 2, f"conv2d {n} × {c}→{f} {side}² {taps}×{taps}/{stride} {layout}"
    if layout == "nchw":
        pair = lambda X, W: topi.conv2d_nchw(X, W, stride, pad), lambda x, w: F.conv2d(x, w, None, stride, pad)
        return Case(label, *pair, [(n, c, side, side), (f, c, taps, taps)], dtype, trains)

    def formula(X, W):
        return topi.nn.conv2d_nhwc(X, topi.transpose(W, (1, 2, 3, 0)), stride, pad, 1, X.dtype)

    def peer(x, w):
        return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), None, stride, pad).permute(0, 2, 3, 1)

    return Case(label, formula, peer, [(n, side, side, c), (f, taps, taps, c)], dtype, trains)


def depthwise(dtype, n, c, side, taps, stride=1, trains=False):
    return Case(
        f"depthwise {n} × {c} {side}² {taps}×{taps}/{stride}",
        lambda X, W: topi.nn.depthwise_conv2d_nchw(X, W, stride, taps // 2, 1),
        lambda x, w: F.conv2d(x, w, None, stride, taps // 2, groups=c),
        [(n, c, side, side), (c, 1, taps, taps)],
        dtype,
        trains,
    )


def of_a_matrix(name, dtype, rows, columns):
    formula, peer, vectors = {
        "sum": (topi.sum, torch.sum, 0),
        "sum of squares": (lambda X: topi.sum(X * X), lambda x: (x * x).sum(), 0),
        "sums of rows": (lambda X: topi.sum(X, 1), lambda x: x.sum(1), 0),
        "sums of columns": (lambda X: topi.sum(X, 0), lambda x: x.sum(0), 0),
        "transpose": (topi.transpose, lambda x: x.T.contiguous(), 0),
        "softmax": (topi.nn.softmax, lambda x: x.softmax(1), 0),
        "layer norm": (lambda X, *G: topi.nn.layer_norm(X, *G, [1]), lambda x, *g: F.layer_norm(x, [columns], *g), 2),
        "rms norm": (lambda X, G: topi.nn.rms_norm(X, G, [1]), lambda x, g: F.rms_norm(x, [columns], g, 1e-5), 1),
    }[name]
    return Case(f"{name} {rows} × {columns}", formula, peer, [(rows, columns), *[(columns,)] * vectors], dtype)


def _window(c):
    return te.reduce_axis((0, c), "c"), te.reduce_axis((0, 3), "i"), te.reduce_axis((0, 3), "j")


def adder(dtype, n, c, side, f):
    """AdderNet's convolution: less the distance between a window and a filter."""

    def formula(X, W):
        P, (k, i, j) = topi.nn.pad(X, (0, 0, 1, 1)), _window(c)
        return te.compute(
            (n, f, side, side),
            lambda b, o, y, x: te.sum(-te.abs(P[b, k, y + i, x + j] - W[o, k, i, j]), axis=[k, i, j]),
        )

    def peer(x, w):
        windows = F.unfold(x, 3, padding=1)[:, None]
        return -(windows - w.reshape(f, -1, 1)).abs().sum(2).reshape(n, f, side, side)

    return Case(f"AdderNet {n} × {c}→{f} {side}²", formula, peer, [(n, c, side, side), (f, c, 3, 3)], dtype, True)


def per_sample(dtype, n, c, side, f):
    """A convolution with weights for each sample, as in StyleGAN2. PyTorch's users make it one of groups."""

    def formula(X, W):
        P, (k, i, j) = topi.nn.pad(X, (0, 0, 1, 1)), _window(c)
        return te.compute(
            (n, f, side, side), lambda b, o, y, x: te.sum(P[b, k, y + i, x + j] * W[b, o, k, i, j], axis=[k, i, j])
        )

    def peer(x, w):
        y = F.conv2d(x.reshape(1, -1, side, side), w.reshape(-1, c, 3, 3), padding=1, groups=n)
        return y.reshape(n, f, side, side)

    label = f"weights for each sample {n} × {c}→{f} {side}²"
    return Case(label, formula, peer, [(n, c, side, side), (n, f, c, 3, 3)], dtype, True)


def largest(dtype, rows, columns, k=0):
    """The `k` largest of each row, or all of it in order. Both sides find the positions too."""

    def peer(x):
        return (x.topk(k) if k else x.sort(descending=True)).values

    label = f"{f'top {k} of' if k else 'sort'} {rows} × {columns}"
    return Case(label, lambda X: topi.topk(X, k, ret_type="values"), peer, [(rows, columns)], dtype, ways=("eager",))

"""`te.gradient` of every differentiable operator of topi, beside PyTorch's autograd.

A case has the inputs, tex's operator and PyTorch's. An input is a shape, or an array if it takes no gradient.
"""

import importlib
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tex
from tex import te, topi
from tex.topi import image, nn, vision

pytestmark = pytest.mark.frameworks


class Late:
    """A module that is imported when a test first uses it."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        if name.startswith("_"):  # which pytest looks for as it collects
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


torch, F = Late("torch"), Late("torch.nn.functional")


def check(inputs, ours, theirs, target="c", dtype="float64"):
    rng = np.random.default_rng(0)
    arrays = [x if isinstance(x, np.ndarray) else rng.uniform(-0.9, 0.9, x).astype(dtype) for x in inputs]
    wanted = [n for n, x in enumerate(inputs) if not isinstance(x, np.ndarray)]
    tensors = [torch.tensor(x, requires_grad=n in wanted) for n, x in enumerate(arrays)]
    expected, placeholders = theirs(*tensors), [te.placeholder(x.shape, x.dtype.name) for x in arrays]
    head, Y = rng.normal(size=expected.shape).astype(dtype), ours(*placeholders)
    Head = te.placeholder(Y.shape, Y.dtype)
    grads = te.gradient(Y, [placeholders[n] for n in wanted], Head)
    got = tex.jit([*placeholders, Head], grads, target)(*arrays, head)
    want = torch.autograd.grad(expected, [tensors[n] for n in wanted], torch.tensor(head))
    for ours, theirs in zip(got if len(wanted) > 1 else [got], want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=False)


def joined(tensors):
    """One tensor of all their elements, so that one build checks several operators."""
    if isinstance(tensors[0], te.Tensor):
        return topi.concatenate([topi.reshape(x, [math.prod(map(int, x.shape))]) for x in tensors])
    return torch.cat([x.reshape(-1) for x in tensors])


def each(*cases):
    """One case of several, each with inputs of its own."""
    ends = np.cumsum([0, *(len(case[0]) for case in cases)])

    def run(side, *inputs):
        return joined([case[side](*inputs[a:b]) for case, a, b in zip(cases, ends, ends[1:], strict=False)])

    return [x for case in cases for x in case[0]], partial(run, 1), partial(run, 2)


def same(name, inputs, theirs=None, shift=0):
    """An operator that takes the same arguments in both, on numbers around `shift`."""
    return (
        inputs,
        lambda *xs: getattr(topi, name)(*(x + shift for x in xs)),
        lambda *xs: getattr(torch, theirs or name)(*(x + shift for x in xs)),
    )


def last(x):
    return x.movedim(1, -1)


def first(x):
    return x.movedim(-1, 1)


def filters_first(w):
    return w.movedim((-1, -2), (0, 1))


def in_blocks(x, size):
    return last(x.unflatten(1, (-1, size)).transpose(1, 2))


def out_of_blocks(x):
    return first(x).transpose(1, 2).flatten(1, 2)


def along_rows(x, positions):
    """Linear interpolation, as a matrix."""
    return (1 - (positions.clamp(0, x - 1)[:, None] - torch.arange(x)).abs()).clamp(min=0)


def roi_align(x, rois, reduce):
    """In 2 × 2 bins of 2 × 2 samples."""
    steps, results = (torch.arange(4, dtype=x.dtype) + 0.5) / 4, []
    for n, left, top, right, bottom in rois.tolist():
        down = along_rows(x.shape[2], top + steps * (bottom - top))
        across = along_rows(x.shape[3], left + steps * (right - left))
        results.append(reduce(down @ x[int(n)] @ across.T, 2))
    return torch.stack(results)


def roi_pool(x, rois):
    regions = (x[n, :, top : bottom + 1, left : right + 1] for n, left, top, right, bottom in rois.long().tolist())
    return torch.stack([F.adaptive_max_pool2d(region, 2) for region in regions])


def batch_norm(x, gamma, beta, mean, variance, training):
    count = x.numel() / x.shape[1]
    if not training:
        return (x - mean[:, None]) / (variance[:, None] + 1 + 1e-5).sqrt() * gamma[:, None] + beta[:, None]
    moved = 0.9 * mean + 0.1 * x.mean((0, 2)), 0.9 * variance + 0.1 * x.var((0, 2)) * (count - 1) / count
    return joined([F.batch_norm(x, None, None, gamma, beta, training=True), *moved])


def locally_connected(x, w):
    return torch.einsum("ncxk,fcxk->nfx", F.pad(x, (1, 1)).unfold(2, 3, 2), w)


def resized(rank, method, mode, theirs, **options):
    size, resize = [7, 3, 4][:rank], getattr(image, f"resize{rank}d")
    return (
        [(1, 2, 4, 5, 3)[: rank + 2]],
        lambda x: resize(x, None, size, method=method, coordinate_transformation_mode=mode, bicubic_alpha=-0.75),
        lambda x: F.interpolate(x, size, mode=theirs, **options),
    )


def pooled(rank, how, ceil_mode=False, counts=True):
    options, size = {"count_include_pad": counts} if how == "avg" else {}, [3, 2, 2][:rank]
    return (
        [(1, 1, 6, 5, 2)[: rank + 2]],
        lambda x: getattr(nn, f"pool{rank}d")(x, size, 2, 1, 1, how, ceil_mode, count_include_pad=counts),
        lambda x: getattr(F, f"{how}_pool{rank}d")(x, size, 2, 1, ceil_mode=ceil_mode, **options),
    )


def adaptive(rank, how):
    name, size = ["adaptive_pool1d", "adaptive_pool", "adaptive_pool3d"][rank - 1], [3, 2, 2][:rank]
    return (
        [(1, 1, 5, 4, 2)[: rank + 2]],
        lambda x: getattr(nn, name)(x, size, how),
        lambda x: getattr(F, f"adaptive_{how}_pool{rank}d")(x, size),
    )


V, M, PAIR, IMAGE = [(5,)], [(3, 4)], [(2, 3), (3,)], (2, 4, 6, 5)
PICKS, MASK = np.array([[2, 0, 2, 1], [1, 1, 0, 2]]), np.arange(12).reshape(3, 4) % 3 > 0
ROIS = np.array([[0, 1, 0, 4, 3], [1, 0, 1, 3, 5], [0, 0, 0, 2, 2]], "float64")
D = "float64"


def scattered(mode, theirs):
    inputs = [(4, 2), np.array([[1, 3, 1]]), (3, 2)]
    return inputs, partial(topi.scatter_nd, mode=mode), lambda x, i, u: x.scatter_reduce(0, i.T.expand(3, 2), u, theirs)


def sparse(*block):
    def whole(x, entries, columns, starts):
        rows, (height, width) = torch.repeat_interleave(starts.diff()), block or (1, 1)
        blocks = x.new_zeros(3, 4, height, width).index_put([rows, columns], entries.reshape(-1, height, width))
        return x @ blocks.transpose(1, 2).reshape(3 * height, -1).T

    inputs = [(2, 4 * (block or [1])[-1]), (4, *block), np.array([0, 2, 3, 2]), np.array([0, 3, 3, 4])]
    return inputs, nn.sparse_dense, whole


def deformed(image, steps, w):
    j, y, x = torch.meshgrid(*map(torch.arange, (2, 3, 4)), indexing="ij")
    down, across = (steps + 1).reshape(2, 2, 3, 4).unbind(1)
    grid = torch.stack([(x + j + across) / 2 - 1, y + down - 1], -1).reshape(1, 2, 12, 2)
    return (w.flatten(1) @ F.grid_sample(image, grid, align_corners=True).flatten(1, 2)).view(1, 3, 3, 4)


CASES = {
    "exponentials": each(*(same(x, V) for x in ("exp", "sigmoid", "erf", "sinh", "cosh", "tanh", "asinh", "atanh"))),
    "logarithms": each(*(same(x, V, shift=2) for x in ("log", "log2", "log10", "sqrt", "rsqrt", "acosh"))),
    "trigonometry": each(*(same(x, V) for x in ("sin", "cos", "tan", "asin", "acos", "atan"))),
    "steps": each(
        *(same(x, V) for x in ("abs", "floor", "ceil", "trunc", "round", "sign", "negative")),
        same("identity", V, "clone"),
        (V, lambda x: topi.clip(x, -0.3, 0.4), lambda x: x.clamp(-0.3, 0.4)),
        (V, lambda x: topi.cast(topi.cast(x, "float32"), D), lambda x: x.float().double()),
    ),
    "arithmetic": each(*(same(x, PAIR) for x in ("add", "subtract", "multiply", "divide", "maximum", "minimum"))),
    "remainders": each(
        same("power", PAIR, "pow", shift=1),
        same("mod", PAIR, "fmod"),
        same("floor_mod", PAIR, "remainder"),
        (PAIR, topi.floor_divide, lambda a, b: (a / b).floor()),
        ([MASK, (3, 4), (4,)], topi.where, lambda *xs: torch.where(*xs)),
        (V * 2, lambda a, b: topi.elemwise_sum([a, b, a]), lambda a, b: a + b + a),
    ),
    "reductions": each(
        ([(2, 3, 4)], lambda x: topi.sum(x, (0, 2), True), lambda x: x.sum((0, 2))),
        (M, lambda x: topi.prod(x, 1), lambda x: x.prod(1)),
        (M, lambda x: topi.min(x, 0), lambda x: x.amin(0)),
        (M, lambda x: topi.max(x, keepdims=True), lambda x: x.max()),
    ),
    "statistics": each(
        (M, lambda x: topi.mean(x, 0), lambda x: x.mean(0)),
        (M, lambda x: topi.variance(x, 1, unbiased=True), lambda x: x.var(1)),
        (M, lambda x: topi.logsumexp(x, 1), lambda x: x.logsumexp(1)),
        (M, lambda x: nn.log_softmax(topi.maximum(x, topi.flip(x, 1))), lambda x: x.maximum(x.flip(1)).log_softmax(1)),
    ),
    "batches": each(
        ([(2, 1, 3, 4), (3, 5, 4), (5,)], nn.dense, lambda a, b, c: a @ b.mT + c),
        ([(2, 3, 4)], lambda x: topi.collapse_sum(x, (3, 1)), lambda x: x.sum_to_size(3, 1)),
        (M, lambda x: topi.fast_exp(topi.fast_tanh(topi.fast_erf(x))), lambda x: x.erf().tanh().exp()),
        (M, nn.fast_softmax, lambda x: x.softmax(1)),
    ),
    "einsum": (
        [(2, 3), (3, 4), (4,)],
        lambda *xs: topi.einsum("ij,jk,k", *xs),
        lambda *xs: torch.einsum("ij,jk,k", *xs),
    ),
    "cumsum": each(
        ([(2, 37)], lambda x: topi.cumsum(x, 1), lambda x: x.cumsum(1)),
        (M, lambda x: topi.cumsum(x, exclusive=True), lambda x: x.flatten().cumsum(0) - x.flatten()),
    ),
    "cumprod": ([(19, 2)], lambda x: topi.cumprod(nn.relu(x + 0.7), 0), lambda x: (x + 0.7).relu().cumprod(0)),
    "matmul": each(
        ([(3, 4), (5, 4)], lambda a, b: topi.matmul(a, b, transp_b=True), lambda a, b: a @ b.T),
        ([(4, 3), (4, 5), (5,)], lambda *xs: nn.matmul(*xs, transpose_a=True), lambda a, b, c: a.T @ b + c),
    ),
    "tensordot": ([(2, 3, 4), (3, 4, 5)], lambda a, b: topi.tensordot(a, b, 2), lambda a, b: torch.tensordot(a, b)),
    "shapes": each(
        (M, lambda x: topi.reshape(x, (2, 6)), lambda x: x),
        ([(2, 3, 4)], lambda x: topi.transpose(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1)),
        (M, lambda x: topi.squeeze(topi.expand_dims(x, 1)), lambda x: x),
        ([(3,), MASK], lambda x, like: topi.expand_like(x, like, [1]), lambda x, like: x[:, None].expand(3, 4)),
        ([(3, 1)], lambda x: topi.broadcast_to(x, (2, 3, 4)), lambda x: x.expand(2, 3, 4)),
        ([(2, 3, 2)], nn.flatten, lambda x: x),
    ),
    "slices": each(
        (M, lambda x: topi.flip(x, 1), lambda x: x.flip(1)),
        ([(5, 7)], lambda x: topi.strided_slice(x, [1, 6], [5, 0], [3, -2]), lambda x: x[1::3, [6, 4, 2]]),
        ([(2, 8)], lambda x: topi.sliding_window(x, 1, [3], [2]), lambda x: x.unfold(1, 3, 2)),
        ([(2, 7)], lambda x: joined(topi.split(x, [2, 3], 1)), lambda x: joined(x.tensor_split([2, 3], 1))),
    ),
    "joining": each(
        ([*M, (3, 2)], lambda a, b: topi.concatenate([a, b, a], 1), lambda a, b: torch.cat([a, b, a], 1)),
        (V * 2, lambda a, b: topi.stack([a, b], 1), lambda a, b: torch.stack([a, b], 1)),
        (M, lambda x: topi.tile(x, (2, 3)), lambda x: x.tile(2, 3)),
        (M, lambda x: topi.repeat(x, 3, 1), lambda x: x.repeat_interleave(3, 1)),
        (
            [(3,), (2,)],
            lambda *xs: joined(topi.meshgrid(xs, "xy")),
            lambda *xs: joined(torch.meshgrid(xs, indexing="xy")),
        ),
    ),
    "gathering": each(
        ([*M, PICKS], lambda x, i: topi.take(x, i, 1), lambda x, i: x[:, i]),
        ([*M, PICKS], lambda x, i: topi.gather(x, 0, i), lambda x, i: x.gather(0, i)),
    ),
    "gather_nd": ([(3, 3, 2), PICKS], topi.gather_nd, lambda x, i: x[i[0], i[1]]),
    "masks": each(
        (M, lambda x: topi.trilu(x, 1, True), lambda x: x.triu(1)),
        ([*M, PICKS[0]], topi.sequence_mask, lambda x, lengths: x * (torch.arange(3)[:, None] < lengths)),
    ),
    "layouts": each(
        (
            [(1, 5, 2, 3)],
            lambda x: topi.layout_transform(x, "NCHW", "NCHW4c"),
            lambda x: in_blocks(F.pad(x, (0,) * 5 + (3,)), 4),
        ),
        ([(1, 2, 2, 3, 4)], nn.unpack_NCHWc_to_nchw, out_of_blocks),
        ([(1, 8, 2, 3)], lambda x: nn.depth_to_space(x, 2, mode="CRD"), lambda x: F.pixel_shuffle(x, 2)),
        ([(1, 1, 4, 6)], lambda x: nn.space_to_depth(x, 2), lambda x: F.pixel_unshuffle(x, 2)),
    ),
    "padding": each(
        (M, lambda x: nn.pad(x, (1, 0), (2, 3), 5.0), lambda x: F.pad(x, (0, 3, 1, 2), value=5)),
        (M, lambda x: nn.mirror_pad(x, (0, 2), (0, 3), "REFLECT"), lambda x: F.pad(x, (2, 3), "reflect")),
        (M, lambda x: nn.mirror_pad(x, (0, 2), (0, 1)), lambda x: x[:, [1, 0, 0, 1, 2, 3, 3]]),
        (V, lambda x: nn.dilate(x, [3]), lambda x: F.pad(x[:, None], (0, 2)).flatten()[:-2]),
    ),
    "conv1d": (
        [(2, 4, 9), (6, 2, 3)],
        lambda x, w: nn.conv1d(x, w, 2, 1, 2, 2),
        lambda x, w: F.conv1d(x, w, None, 2, 1, 2, 2),
    ),
    "conv1d_ncw": ([(2, 3, 9), (2, 3, 2)], lambda x, w: nn.conv1d_ncw(x, w, 3), lambda x, w: F.conv1d(x, w, None, 3)),
    "conv1d_nwc": (
        [(2, 7, 3), (3, 3, 2)],
        lambda x, w: nn.conv1d_nwc(x, w, 1, "SAME"),
        lambda x, w: last(F.conv1d(first(x), filters_first(w), padding=1)),
    ),
    "group_conv1d_ncw": (
        [(1, 4, 7), (2, 2, 3)],
        lambda x, w: nn.group_conv1d_ncw(x, w, groups=2),
        lambda x, w: F.conv1d(x, w, groups=2),
    ),
    "group_conv1d_nwc": (
        [(1, 7, 4), (3, 2, 6)],
        lambda x, w: nn.group_conv1d_nwc(x, w, 2, groups=2),
        lambda x, w: last(F.conv1d(first(x), filters_first(w), None, 2, groups=2)),
    ),
    "conv2d_nchw": (
        [IMAGE, (3, 4, 3, 3)],
        lambda x, w: nn.conv2d_nchw(x, w, 2, (1, 0, 2, 1)),
        lambda x, w: F.conv2d(F.pad(x, (0, 1, 1, 2)), w, None, 2),
    ),
    "conv": (
        [IMAGE, (2, 3, 4, 2)],
        lambda x, w: nn.conv(x, w, 1, 0, (2, 1), 1, "NCHW", "HWIO"),
        lambda x, w: F.conv2d(x, filters_first(w), dilation=(2, 1)),
    ),
    "conv2d_nhwc": (
        [(1, 5, 6, 3), (1, 1, 3, 2)],
        lambda x, w: nn.conv2d_nhwc(x, w, 2, 0, 1, None),
        lambda x, w: last(F.conv2d(first(x), filters_first(w), None, 2)),
    ),
    "conv2d_hwcn": (
        [(5, 4, 3, 2), (2, 2, 3, 2)],
        lambda x, w: nn.conv2d_hwcn(x, w, 1, 1, 1),
        lambda x, w: F.conv2d(filters_first(x), filters_first(w), padding=1).permute(2, 3, 1, 0),
    ),
    "group_conv2d_nchw": (
        [IMAGE, (6, 2, 2, 2)],
        lambda x, w: nn.group_conv2d_nchw(x, w, 1, 0, 1, 2),
        lambda x, w: F.conv2d(x, w, groups=2),
    ),
    "group_conv2d_nhwc": (
        [(1, 4, 5, 4), (2, 2, 2, 4)],
        lambda x, w: nn.group_conv2d_nhwc(x, w, 1, 0, 1, 2),
        lambda x, w: last(F.conv2d(first(x), filters_first(w), groups=2)),
    ),
    "conv3d_ncdhw": (
        [(1, 2, 4, 3, 5), (2, 2, 2, 2, 3)],
        lambda x, w: nn.conv3d_ncdhw(x, w, (2, 1, 2), 0, 1),
        lambda x, w: F.conv3d(x, w, None, (2, 1, 2)),
    ),
    "conv3d_ndhwc": (
        [(1, 3, 3, 4, 2), (2, 2, 2, 1, 2)],
        lambda x, w: nn.conv3d_ndhwc(x, w, 1, 0, 1, 2, None),
        lambda x, w: last(F.conv3d(first(x), filters_first(w), groups=2)),
    ),
    "depthwise_conv2d_nchw": (
        [IMAGE, (4, 2, 3, 3)],
        lambda x, w: nn.depthwise_conv2d_nchw(x, w, 2, 1, 1),
        lambda x, w: F.conv2d(x, w.reshape(8, 1, 3, 3), None, 2, 1, groups=4),
    ),
    "depthwise_conv2d_nhwc": (
        [(1, 5, 4, 3), (2, 2, 3, 2)],
        lambda x, w: nn.depthwise_conv2d_nhwc(x, w, 1, 0, 1),
        lambda x, w: last(F.conv2d(first(x), filters_first(w.reshape(2, 2, 1, 6)), groups=3)),
    ),
    "locally_connected": ([(2, 2, 7), (3, 2, 4, 3)], lambda x, w: nn.locally_connected(x, w, 2, 1), locally_connected),
    "conv1d_transpose_ncw": (
        [(2, 3, 5), (3, 2, 4)],
        lambda x, w: nn.conv1d_transpose_ncw(x, w, 3, 1, None, 2),
        lambda x, w: F.conv_transpose1d(x, w, None, 3, 1, 2),
    ),
    "conv2d_transpose_nchw": (
        [(1, 2, 3, 4), (2, 3, 3, 3)],
        lambda x, w: nn.conv2d_transpose_nchw(x, w, 2, 1),
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1),
    ),
    "conv3d_transpose_ncdhw": (
        [(1, 2, 2, 2, 3), (2, 1, 2, 1, 2)],
        lambda x, w: nn.conv3d_transpose_ncdhw(x, w, (1, 1, 2), 0),
        lambda x, w: F.conv_transpose3d(x, w, None, (1, 1, 2)),
    ),
    "group_conv1d_transpose_ncw": (
        [(1, 4, 5), (4, 3, 2)],
        lambda x, w: nn.group_conv1d_transpose_ncw(x, w, 2, 0, None, 0, 2),
        lambda x, w: F.conv_transpose1d(x, w, None, 2, groups=2),
    ),
    "group_conv2d_transpose_nchw": (
        [(1, 4, 2, 3), (4, 1, 2, 2)],
        lambda x, w: nn.group_conv2d_transpose_nchw(x, w, 1, 0, None, 0, 2),
        lambda x, w: F.conv_transpose2d(x, w, groups=2),
    ),
    "group_conv3d_transpose_ncdhw": (
        [(1, 2, 2, 2, 2), (2, 2, 1, 2, 1)],
        lambda x, w: nn.group_conv3d_transpose_ncdhw(x, w, 1, 0, None, 0, 2),
        lambda x, w: F.conv_transpose3d(x, w, groups=2),
    ),
    "conv2d_winograd_nchw": (
        [(1, 2, 3, 4), (2, 2, 3, 3)],
        lambda x, w: nn.conv2d_winograd_nchw(x, w, 1, 1, tile_size=2),
        lambda x, w: F.conv2d(x, w, padding=1),
    ),
    "conv2d_winograd_weight_transform": (
        [(1, 2, 4, 4), (2, 2, 3, 3)],
        lambda x, w: nn.conv2d_winograd_nchw_without_weight_transform(
            x, topi.transpose(nn.conv2d_winograd_weight_transform(w, 2), (0, 1, 3, 2)), 1, 0, 1
        ),
        lambda x, w: F.conv2d(x, w),
    ),
    "conv2d_NCHWc": (
        [(1, 2, 4, 5, 2), (1, 2, 2, 2, 2, 4)],
        lambda x, w: nn.conv2d_NCHWc(x, w, 1, 0, 1, out_dtype=D),
        lambda x, w: in_blocks(F.conv2d(out_of_blocks(x), w.permute(0, 5, 1, 4, 2, 3).reshape(4, 4, 2, 2)), 4),
    ),
    "dense": ([(3, 4), (5, 4), (5,)], nn.dense, lambda *xs: F.linear(*xs)),
    "dense_pack": ([(3, 4), (6, 4), (6,)], nn.dense_pack, lambda *xs: F.linear(*xs)),
    "batch_matmul": ([(1, 3, 4), (2, 5, 4)], nn.batch_matmul, lambda a, b: a @ b.mT),
    "bilinear": ([(2, 3), (2, 4), (5, 3, 4), (5,)], nn.bilinear, lambda *xs: F.bilinear(*xs)),
    "attention": (
        [(4, 3, 5), (2, 4, 5), (2, 4, 2), (3, 4)],
        nn.attention,
        lambda *xs: F.scaled_dot_product_attention(*xs, enable_gqa=True),
    ),
    "causal attention": (
        [(3, 2), (4, 2), (4, 3), MASK],
        lambda *xs: nn.attention(*xs, causal=True),
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask.tril()),
    ),
    "activations": each(
        (V, nn.relu, lambda x: x.relu()),
        (V, lambda x: nn.leaky_relu(x, 0.1), lambda x: F.leaky_relu(x, 0.1)),
        ([(2, 3, 2), (3,)], nn.prelu, lambda *xs: F.prelu(*xs)),
        (V, nn.gelu, lambda x: F.gelu(x)),
        (V, lambda x: nn.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    ),
    "softmax": ([(3, 7)], nn.softmax, lambda x: x.softmax(1)),
    "log_softmax": (M, lambda x: nn.log_softmax(x, 0), lambda x: x.log_softmax(0)),
    "layer_norm": (M + [(4,)] * 2, lambda *xs: nn.layer_norm(*xs, -1), lambda x, *ws: F.layer_norm(x, [4], *ws)),
    "rms_norm": ([*M, (4,)], lambda *xs: nn.rms_norm(*xs, -1), lambda x, w: F.rms_norm(x, [4], w, 1e-5)),
    "instance_norm": (
        [(2, 3, 5), (3,), (3,)],
        lambda *xs: nn.instance_norm(*xs, [2], channel_axis=1),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    ),
    "group_norm": (
        [(2, 4, 3), (4,), (4,)],
        lambda *xs: nn.group_norm(*xs, 2, 1, [2]),
        lambda x, *ws: F.group_norm(x, 2, *ws),
    ),
    "batch_norm": (
        [(2, 3, 4)] + [(3,)] * 4,
        lambda *xs: nn.batch_norm(*xs[:4], xs[4] + 1)[0],
        partial(batch_norm, training=False),
    ),
    "batch_norm in training": (
        [(2, 3, 4)] + [(3,)] * 4,
        lambda *xs: joined(nn.batch_norm(*xs, training=True)),
        partial(batch_norm, training=True),
    ),
    "lrn": ([(2, 5, 3)], lambda x: nn.lrn(x, 3, alpha=0.9), lambda x: F.local_response_norm(x, 3, 0.9, k=2)),
    "scale_shift": each(
        ([(1, 3, 2, 2), (3,), (3,)], nn.scale_shift_nchw, lambda x, a, b: first(last(x) * a + b)),
        ([(1, 2, 2, 3), (3,), (3,)], nn.scale_shift_nhwc, lambda x, a, b: x * a + b),
    ),
    "pool1d": each(pooled(1, "max", True), pooled(1, "avg", True)),
    "pool2d": each(pooled(2, "max"), pooled(2, "avg", counts=False)),
    "pool3d": each(pooled(3, "max"), pooled(3, "avg")),
    "global_pool": each(
        ([IMAGE], lambda x: nn.global_pool(x, "avg"), lambda x: x.mean((2, 3))),
        ([IMAGE], lambda x: nn.global_pool(x, "max", "NHWC"), lambda x: x.amax((1, 2))),
    ),
    **{f"adaptive_pool{rank}d": each(adaptive(rank, "max"), adaptive(rank, "avg")) for rank in (1, 2, 3)},
    "resize1d": each(
        resized(1, "linear", "align_corners", "linear", align_corners=True),
        resized(1, "nearest_neighbor", "asymmetric", "nearest"),
    ),
    "resize2d": resized(2, "linear", "half_pixel", "bilinear"),
    "grid_sample": (
        [(1, 2, 4, 5), (1, 2, 3, 3)],
        lambda x, grid: image.grid_sample(x, grid * 1.5, align_corners=False),
        lambda x, grid: F.grid_sample(x, grid.permute(0, 2, 3, 1) * 1.5, align_corners=False),
    ),
    "lstm": (
        [(4, 2, 3), (20, 3), (20, 2), (20,), (20,), (2, 2), (2, 5), (2, 5)],
        lambda *x: nn.lstm(*x, reverse=True)[0],
        lambda x, wi, wh, bi, bh, h, c, proj: torch.lstm(
            x.flip(0), (h[None], c[None]), (wi, wh, bi, bh, proj), True, 1, 0.0, False, False, False
        )[0],
    ),
    "cubic resize2d": resized(2, "cubic", "half_pixel", "bicubic"),
    "resize3d": resized(3, "linear", "half_pixel", "trilinear"),
    "upsampling": each(
        ([(1, 2, 3, 2)], lambda x: nn.upsampling(x, 2, 3), lambda x: F.interpolate(x, scale_factor=(2, 3))),
        (
            [(1, 1, 2, 3, 2)],
            lambda x: nn.upsampling3d(x, 2, 2, 2, coordinate_transformation_mode="asymmetric"),
            lambda x: F.interpolate(x, scale_factor=2),
        ),
    ),
    "sorting": each(
        ([(2, 40)], topi.sort, lambda x: x.sort()[0]),
        ([(5, 3)], lambda x: topi.topk(x, 2, 0, "values"), lambda x: x.topk(2, 0)[0]),
    ),
    "scatter_nd": each(
        *(scattered(mode, theirs) for mode, theirs in [("add", "sum"), ("max", "amax"), ("min", "amin")]),
        (
            [(4, 2), np.array([[1, 3, 1]]), (3, 2)],
            partial(topi.scatter_nd, mode="update"),
            lambda x, i, u: x.index_put([i[0, 1:]], u[1:]),
        ),
    ),
    "sparse_dense": each(sparse(), sparse(2, 3)),
    "deformable, which deformable_conv2d_nhwc only transposes": (
        [(1, 2, 3, 5), (1, 4, 3, 4), (3, 2, 1, 2)],
        lambda x, steps, w: nn.deformable_conv2d_nchw(x, steps + 1, w, 1, 0, 1, 1, 1, None),
        deformed,
    ),
    "roi_pool_nchw": ([IMAGE, ROIS], lambda x, rois: vision.roi_pool_nchw(x, rois, 2, 1), roi_pool),
    "roi_align_nchw": (
        [IMAGE, ROIS],
        lambda x, rois: vision.roi_align_nchw(x, rois, 2, 1, "max", 2),
        lambda x, rois: roi_align(x, rois, F.max_pool2d),
    ),
    "roi_align_nhwc": (
        [(2, 6, 5, 2), ROIS],
        lambda x, rois: vision.roi_align_nhwc(x, rois, 2, 1, "avg", 2),
        lambda x, rois: last(roi_align(first(x), rois, F.avg_pool2d)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_is_pytorchs(name):
    check(*CASES[name])


@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.parametrize("name", ["conv2d_nchw", "softmax", "pool2d", "gathering"])
def test_a_gradient_on_a_device(name, target):
    check(*CASES[name], target, "float32")


def test_every_operator_has_a_case_or_no_gradient():
    """The names above are searched for, so a new operator fails here until it has one."""
    of_integers = (
        "all any argmax argmin argsort equal not_equal less less_equal greater greater_equal isfinite isinf isnan"
    )
    others = "left_shift right_shift arange full full_like one_hot cuda generic image nn tag testing utils vision x86"
    others += " pool_grad reinterpret"
    words = set(re.findall(r"\w+", Path(__file__).read_text("utf-8").partition("@pytest.mark.parametrize")[0]))
    names = {name for package in (topi, nn, image, vision) for name in package.__all__}
    unchecked = names - words - {*of_integers.split(), *others.split()}
    assert {x for x in unchecked if not x.startswith(("bitwise_", "logical_", "get_pad_"))} == set()

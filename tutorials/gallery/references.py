"""The operators of the gallery in plain PyTorch, each under the name of its formula."""

import math

import torch
import torch.nn.functional as F

import tex
from tex import te
from tutorials.gallery.attention import kept


def attention(q, k, v, score=lambda x, distance: x, mask=None):
    """`distance` is i - j, for every pair of a query and a key."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape[1] < q.shape[1] else x for x in (k, v))
    distance = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    weights = score(q / math.sqrt(q.shape[3]) @ k.mT, distance).softmax(3)
    return (weights if mask is None else weights * mask).to(v.dtype) @ v


def causal(q, k, v):
    return attention(q, k, v, lambda x, distance: x.masked_fill(distance < 0, -math.inf))


def windowed(q, k, v, window):
    def score(x, distance):
        return x.masked_fill((distance < 0) | (distance >= window), -math.inf)

    return attention(q, k, v, score)


def soft_capped(q, k, v, cap):
    return attention(q, k, v, lambda x, distance: (cap * (x / cap).tanh()).masked_fill(distance < 0, -math.inf))


def alibi(q, k, v, slopes):
    def score(x, distance):
        return (x - slopes[:, None, None] * distance).masked_fill(distance < 0, -math.inf)

    return attention(q, k, v, score)


def with_dropout(q, k, v, seed, rate):
    """PyTorch's own generator would drop other weights, so tex draws the mask."""
    draw = tex.torch.op(lambda Seed, *shape: te.compute(shape, lambda *indices: kept(Seed, rate, *indices)))
    return attention(q, k, v, mask=draw(seed, *q.shape[:3], k.shape[2]))


def neighbourhood_attention(q, k, v, size):
    def windows(n):
        places = torch.arange(n, device=q.device)
        return (places - size // 2).clamp(0, n - size)[:, None] + places[:size]

    height, width, depth = q.shape[2:]
    near = (windows(height)[:, None, :, None] * width + windows(width)[:, None, :]).flatten()
    k, v = (x.flatten(2, 3).index_select(2, near).unflatten(2, (height, width, -1)) for x in (k, v))
    weights = ((q[..., None, :] * k).sum(-1) / math.sqrt(depth)).softmax(-1)
    return (weights[..., None] * v).sum(-2)


def linear_cross_entropy(x, w, labels):
    return F.cross_entropy(F.linear(x, w).float(), labels, reduction="none")


def kernel_sum(targets, sources, values, width):
    return torch.exp((targets[:, None] - sources).square().sum(2) * (-0.5 / width**2)) @ values


def selective_scan(xs, deltas, a, bs, cs):
    state, ys = 0, []
    for x, delta, b, c in zip(xs.unbind(1), deltas.unbind(1), bs.unbind(1), cs.unbind(1), strict=True):
        state = torch.exp(delta[:, :, None] * a) * state + (delta * x)[:, :, None] * b[:, None]
        ys.append(state @ c[:, :, None])
    return torch.stack(ys, 1).squeeze(3)


def deformable_convolution(image, offsets, w):
    (batch, _, height, width), size = image.shape, w.shape[2]
    r, s, y, x = torch.meshgrid(*(torch.arange(n, device=w.device) for n in offsets.shape[1:5]), indexing="ij")
    across, down = x + s - size // 2 + offsets[..., 0], y + r - size // 2 + offsets[..., 1]
    grid = torch.stack([(2 * across + 1) / width - 1, (2 * down + 1) / height - 1], -1)
    samples = F.grid_sample(image, grid.reshape(batch, size * size, -1, 2), align_corners=False)
    return (w.flatten(1) @ samples.flatten(1, 2)).unflatten(2, (height, width))


def sparse_times_dense(values, columns, starts, x):
    rows = torch.repeat_interleave(starts.diff(), output_size=len(values))
    return x.new_zeros(len(starts) - 1, x.shape[1]).index_add(0, rows, values[:, None] * x.index_select(0, columns))


def embedding_bag(table, words, starts):
    return F.embedding_bag(words, table, starts, mode="sum", include_last_offset=True)


def segment_softmax(x, rows, starts):
    zeros = x.new_zeros(len(starts) - 1, x.shape[1])
    top = zeros.scatter_reduce(0, rows[:, None].expand_as(x), x.detach(), "amax", include_self=False)
    weights = torch.exp(x - top.index_select(0, rows))
    return weights / zeros.index_add(0, rows, weights).index_select(0, rows)


def four_bit_linear(x, packed, scales):
    bits = torch.stack([packed & 15, packed >> 4], 2).reshape(*scales.shape, -1)
    return F.linear(x, ((bits.to(x.dtype) - 8) * scales[:, :, None]).flatten(1))

"""The inputs of each operator in `tutorials/gallery`, and the other ways in which PyTorch can compute it."""

import math
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.cases import Case, Fixed
from tutorials.gallery import attention as variants, ragged, references
from tutorials.gallery.cross_entropy import linear_cross_entropy
from tutorials.gallery.deformable import deformable_convolution
from tutorials.gallery.kernel_sum import kernel_sum as kernel_sum_formula
from tutorials.gallery.neighbourhood import neighbourhood_attention
from tutorials.gallery.quantized import four_bit_linear
from tutorials.gallery.selective_scan import selective_scan as selective_scan_formula


def _sizes(*numbers):
    return " × ".join(map(str, numbers))


def _with(formula, reference, **constants):
    return partial(formula, **constants), partial(reference, **constants)


def _flex(is_seen, score=None):
    """FlexAttention, whose mask of blocks is made once."""

    def rival(q, k, v, *_):
        blocks = create_block_mask(lambda b, h, i, j: is_seen(i, j), None, None, q.shape[2], k.shape[2], q.device)
        compiled = torch.compile(flex_attention, dynamic=False)
        return lambda q, k, v, *more: compiled(q, k, v, score and partial(score, *more), blocks)

    return rival


def _masked(mask_of):
    """`scaled_dot_product_attention` with a mask that is made once."""

    def rival(q, k, v, *more):
        i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
        mask = mask_of(i, j, *more)
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
        return lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v, mask)

    return rival


def _back_ends(fused, dtype):
    """For halves on a GPU, PyTorch's own choice is not always its fastest."""

    def by(back_end):
        return lambda *_: sdpa_kernel(back_end)(fused)

    others = {"cuDNN": by(SDPBackend.CUDNN_ATTENTION), "flash": by(SDPBackend.FLASH_ATTENTION)}
    return {"sdpa": lambda *_: fused} | (others if dtype != "float32" and torch.cuda.is_available() else {})


def _is_past(i, j):
    return j <= i


def attention(dtype, batch, heads, tokens, depth, causal=False, key_heads=None, queries=None):
    """The variants that `scaled_dot_product_attention` has."""
    kind = "decoding" if queries else "grouped" if key_heads else "causal" if causal else "plain"
    pair = (variants.causal, references.causal) if causal else (variants.attention, references.attention)
    shapes = [(batch, heads, queries or tokens, depth), *[(batch, key_heads or heads, tokens, depth)] * 2]
    fused = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=bool(key_heads))
    label = f"{kind} {_sizes(batch, f'{heads}/{key_heads}' if key_heads else heads, tokens, depth)}"

    def folded(q, k, v):
        """The heads of a group can stand for as many queries, which then share each read of the keys."""
        return F.scaled_dot_product_attention(q.reshape(batch, key_heads, -1, depth), k, v).reshape(q.shape)

    rivals = _back_ends(fused, dtype) | ({"sdpa of groups": lambda *_: folded} if key_heads and not causal else {})
    return Case(label, *pair, shapes, dtype, rivals=rivals, ways=())


def dropout(dtype, *shape, rate=0.1):
    pair = _with(variants.with_dropout, references.with_dropout, rate=rate)
    rivals = _back_ends(lambda q, k, v, seed: F.scaled_dot_product_attention(q, k, v, dropout_p=rate), dtype)
    inputs = [shape, shape, shape, Fixed(lambda: torch.tensor(18, dtype=torch.int32))]
    return Case(f"dropout {_sizes(*shape)}", *pair, inputs, dtype, rivals=rivals, ways=(), is_random=True)


def windowed(dtype, *shape, window):
    def is_seen(i, j):
        return (j <= i) & (i - j < window)

    pair = _with(variants.windowed, references.windowed, window=window)
    rivals = {"sdpa": _masked(is_seen), "compiled flex": _flex(is_seen)}
    return Case(f"windowed {_sizes(*shape)}, {window}", *pair, [shape] * 3, dtype, rivals=rivals)


def soft_capped(dtype, *shape, cap=30.0):
    pair = _with(variants.soft_capped, references.soft_capped, cap=cap)
    rivals = {"compiled flex": _flex(_is_past, lambda x, b, h, i, j: cap * torch.tanh(x / cap))}
    return Case(f"soft-capped {_sizes(*shape)}", *pair, [shape] * 3, dtype, rivals=rivals)


def alibi(dtype, *shape):
    slopes = Fixed(lambda: 2 ** (-8 * torch.arange(1, shape[1] + 1) / shape[1]))
    rivals = {
        "sdpa": _masked(lambda i, j, slopes: (slopes[None, :, None, None] * (j - i)).masked_fill(j > i, -math.inf)),
        "compiled flex": _flex(_is_past, lambda slopes, x, b, h, i, j: x - slopes[h] * (i - j)),
    }
    inputs = [shape, shape, shape, slopes]
    return Case(f"ALiBi {_sizes(*shape)}", variants.alibi, references.alibi, inputs, dtype, rivals=rivals)


def neighbourhood(dtype, batch, heads, height, width, depth, size):
    def is_seen(i, j):
        def is_near(a, b, n):
            return ((a - size // 2).clamp(0, n - size) + size // 2 - b).abs() <= size // 2

        return is_near(i // width, j // width, height) & is_near(i % width, j % width, width)

    def on_images(rival):
        def made(*images):
            attend = rival(*(x.flatten(2, 3) for x in images))
            return lambda *images: attend(*(x.flatten(2, 3) for x in images)).unflatten(2, (height, width))

        return made

    shape = batch, heads, height, width, depth
    pair = _with(neighbourhood_attention, references.neighbourhood_attention, size=size)
    rivals = {"sdpa": on_images(_masked(is_seen)), "compiled flex": on_images(_flex(is_seen))}
    return Case(f"neighbourhood {_sizes(*shape)}, {size}²", *pair, [shape] * 3, dtype, rivals=rivals)


def cross_entropy(dtype, tokens, depth, words):
    inputs = [
        (tokens, depth),
        lambda: torch.randn(words, depth) / depth**0.5,
        Fixed(lambda: torch.randint(words, [tokens])),
    ]
    label = f"cross-entropy {tokens} × {depth}→{words}"
    return Case(label, linear_cross_entropy, references.linear_cross_entropy, inputs, dtype)


def kernel_sum(targets, sources, dimensions, channels, width=1.0):
    def by_product(x, y, values):
        """|x - y|² is |x|² + |y|² - 2 x · y, which loses digits but needs no third dimension."""
        x, y = x / width, y / width
        return torch.addmm(-0.5 * (x.square().sum(1, True) + y.square().sum(1)), x, y.T).exp() @ values

    def by_sum(x, y, values):
        """With no call of BLAS in the way, torch.compile can fuse it all."""
        return (torch.exp((x[:, None] - y).square().sum(2, True) * (-0.5 / width**2)) * values).sum(1)

    shapes = [(targets, dimensions), (sources, dimensions), (sources, channels)]
    rivals = {"product": lambda *_: by_product, "compiled sum": lambda *_: torch.compile(by_sum, dynamic=False)}
    label = f"kernel sum {_sizes(targets, sources, dimensions)}, {channels}"
    return Case(label, *_with(kernel_sum_formula, references.kernel_sum, width=width), shapes, "float32", rivals=rivals)


def _some_steps(state, xs, deltas, a, bs, cs):
    ys = []
    for x, delta, b, c in zip(xs.unbind(1), deltas.unbind(1), bs.unbind(1), cs.unbind(1), strict=True):
        state = torch.exp(delta[:, :, None] * a) * state + (delta * x)[:, :, None] * b[:, None]
        ys.append((state * c[:, None]).sum(2))
    return state, torch.stack(ys, 1)


def _scan_in_parts(*_):
    """A loop in Python around four compiled steps."""
    some_steps = torch.compile(_some_steps, dynamic=False)

    def scan(xs, deltas, a, bs, cs):
        state, ys = xs.new_zeros(len(xs), *a.shape).requires_grad_(a.requires_grad), []
        for x, delta, b, c in zip(*(each.split(4, 1) for each in (xs, deltas, bs, cs)), strict=True):
            state, y = some_steps(state, x, delta, a, b, c)
            ys.append(y)
        return torch.cat(ys, 1)

    return scan


def _scan_by_doubling(xs, deltas, a, bs, cs):
    """Each pass joins runs of steps that are twice as long, so a GPU needs few launches."""
    decays, states = torch.exp(deltas[..., None] * a), (deltas * xs)[..., None] * bs[:, :, None]
    for n in range((xs.shape[1] - 1).bit_length()):
        widths = 0, 0, 0, 0, 1 << n, -1 << n
        decays, states = decays * F.pad(decays, widths), states + decays * F.pad(states, widths)
    return (states * cs[:, :, None]).sum(3)


def selective_scan(batch, steps, channels, states, doubling=False):
    wide, narrow = (batch, steps, channels), (batch, steps, states)
    deltas, decays = lambda: F.softplus(torch.randn(wide) - 3), lambda: -torch.rand(channels, states) * states
    rivals = {"compiled steps": _scan_in_parts}
    if doubling:
        rivals["compiled doubling"] = lambda *_: torch.compile(_scan_by_doubling, dynamic=False)
    return Case(
        f"selective scan {_sizes(*wide, states)}",
        selective_scan_formula,
        references.selective_scan,
        [wide, deltas, decays, narrow, narrow],
        "float32",
        rivals=rivals,
        ways=("eager",),
        note="the whole loop would take minutes to compile",
    )


def deformable(dtype, n, c, side, f):
    shapes = [(n, c, side, side), (n, 3, 3, side, side, 2), (f, c, 3, 3)]
    label = f"deformable {n} × {c}→{f} {side}²"
    return Case(label, deformable_convolution, references.deformable_convolution, shapes, dtype)


@cache
def _starts(rows, entries):
    """Where each row starts. Their lengths are log-normal, so that a few are long and some are empty."""
    ends = torch.randn(rows, generator=torch.Generator().manual_seed(0), dtype=torch.float64).exp().cumsum(0)
    return F.pad((ends / ends[-1] * entries).round().long(), (1, 0))


def _rows(rows, entries):
    return torch.repeat_interleave(_starts(rows, entries).diff())


def sparse_times_dense(nodes, edges, channels):
    def columns():
        """Those of a row rise, and all differ, as PyTorch's sparse tensors require."""
        rows, starts = _rows(nodes, edges), _starts(nodes, edges)
        gap = (nodes // starts.diff().clamp(min=1))[rows]
        return (torch.arange(edges) - starts[rows]) * gap + torch.randint(nodes, [edges]) % gap

    def compressed(values, columns, starts, x):
        return torch.sparse_csr_tensor(starts, columns, values, (nodes, nodes), check_invariants=False) @ x

    def as_bags(values, columns, starts, x):
        return F.embedding_bag(columns, x, starts, mode="sum", per_sample_weights=values, include_last_offset=True)

    inputs = [(edges,), Fixed(columns), Fixed(partial(_starts, nodes, edges)), (nodes, channels)]
    pair = ragged.sparse_times_dense, references.sparse_times_dense
    rivals = {"sparse": lambda *_: compressed, "bags": lambda *_: as_bags}
    return Case(f"sparse times dense {nodes}² ({edges}) × {channels}", *pair, inputs, "float32", rivals=rivals)


def embedding_bag(dtype, words, channels, bags, entries):
    inputs = [(words, channels), Fixed(lambda: torch.randint(words, [entries])), Fixed(partial(_starts, bags, entries))]
    label = f"bags {bags} ({entries}) of {words} × {channels}"
    return Case(label, ragged.embedding_bag, references.embedding_bag, inputs, dtype)


def segment_softmax(rows, entries, heads):
    inputs = [(entries, heads), Fixed(partial(_rows, rows, entries)), Fixed(partial(_starts, rows, entries))]
    label = f"segment softmax {rows} ({entries}) × {heads}"
    return Case(label, ragged.segment_softmax, references.segment_softmax, inputs, "float32")


def four_bits(dtype, tokens, inputs, outputs, group=128):
    packed = Fixed(lambda: torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8))
    made = [(tokens, inputs), packed, lambda: torch.rand(outputs, inputs // group) / 100]
    return Case(
        f"4-bit weights {tokens} × {inputs}→{outputs}", four_bit_linear, references.four_bit_linear, made, dtype
    )

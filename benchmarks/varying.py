"""Time kernels whose sizes and floats vary, beside those that are built for just one call.

    python -m benchmarks.varying [--only dense,causal] [--all-dimensions] [--by-cpu-time]

A varying kernel is built at a case's first size, and also runs at ragged sizes that are three times off. A ratio is its
time over the static kernel's.
"""

import argparse
import statistics
import time
from functools import partial

import torch

import tex
from benchmarks.cases import Case, Fixed, caller, error_of, inputs_of
from benchmarks.gallery import operators as gallery
from benchmarks.measuring import interleaved
from tex import te, topi
from tex.topi import nn
from tutorials.gallery import attention

F32 = "float32"


def case(formula, *inputs):
    return Case("", formula, None, [*inputs], F32)


def perceptron(X, W, V):
    return nn.dense(nn.relu(nn.dense(X, W)), V)


def embedding(Table, Words):
    return te.compute((*Words.shape, Table.shape[1]), lambda i, c: Table[Words[i], c], name="Rows")


def convolution(stride, padding):
    return lambda X, W: nn.conv2d_nchw(X, W, stride, padding)


def with_float(case, formula, value):
    """Pass a float as an argument, which the gallery's cases hold as a constant."""
    return case._replace(formula=formula, note=value)


def scaled(Q, K, V, scale):
    return attention.attention(Q, K, V, lambda x, h, i, j: x * scale)


# The first size, and the case at any size.
CASES = {
    "dense": (256, lambda n: case(nn.dense, (n, 512), (512, 512))),
    "dense of few rows": (16, lambda n: case(nn.dense, (n, 1024), (1024, 1024))),
    "perceptron": (256, lambda n: case(perceptron, (n, 256), (1024, 256), (256, 1024))),
    "batched product": (32, lambda n: case(nn.batch_matmul, (n, 96, 64), (n, 96, 64))),
    "scores": (256, lambda n: case(nn.batch_matmul, (8, n, 64), (8, n, 64))),
    "3 × 3 convolution": (8, lambda n: case(convolution(1, 1), (n, 64, 28, 28), (64, 64, 3, 3))),
    "3 × 3 convolution of any side": (32, lambda n: case(convolution(1, 1), (2, 64, n, n), (64, 64, 3, 3))),
    "1 × 1 convolution": (8, lambda n: case(convolution(1, 0), (n, 128, 14, 14), (256, 128, 1, 1))),
    "strided convolution": (8, lambda n: case(convolution(2, 1), (n, 32, 28, 28), (64, 32, 3, 3))),
    "softmax of rows": (512, lambda n: case(nn.softmax, (n, 768))),
    "softmax of any length": (512, lambda n: case(nn.softmax, (768, n))),
    "layer norm": (128, lambda n: case(lambda *xs: nn.layer_norm(*xs, axis=[2]), (4, n, 768), (768,), (768,))),
    "batch norm": (16, lambda n: case(lambda X: X - topi.mean(X, (0, 2, 3), keepdims=True), (n, 64, 28, 28))),
    "sums of rows": (512, lambda n: case(partial(topi.sum, axis=1), (2048, n))),
    "sums of columns": (2048, lambda n: case(partial(topi.sum, axis=0), (n, 512))),
    "embedding": (2048, lambda n: case(embedding, (4096, 256), Fixed(lambda: torch.randint(4096, [n])))),
    "causal attention": (256, lambda n: gallery.attention(F32, 2, 4, n, 64, causal=True)),
    "scaled attention": (256, lambda n: with_float(gallery.attention(F32, 2, 4, n, 64), scaled, 0.7)),
    "soft cap": (256, lambda n: with_float(gallery.soft_capped(F32, 2, 4, n, 64), attention.soft_capped, 30.0)),
    "dropout": (256, lambda n: with_float(gallery.dropout(F32, 2, 4, n, 64), attention.with_dropout, 0.1)),
    "decoding": (1024, lambda n: gallery.attention(F32, 2, 8, n, 64, key_heads=2, queries=1)),
    "neighbourhood": (4, lambda n: gallery.neighbourhood(F32, n, 2, 24, 24, 32, 7)),
    "cross-entropy": (256, lambda n: gallery.cross_entropy(F32, n, 128, 4096)),
    "kernel sum": (1024, lambda n: gallery.kernel_sum(n, n, 3, 4)),
    "selective scan": (256, lambda n: gallery.selective_scan(2, n, 128, 16)),
    "deformable": (4, lambda n: gallery.deformable(F32, n, 32, 20, 32)),
    "sparse times dense": (4096, lambda n: gallery.sparse_times_dense(n, 8 * n, 64)),
    "4-bit weights": (16, lambda n: gallery.four_bits(F32, n, 1024, 1024)),
}


def operator(case, dynamic):
    op, floats = tex.torch.op(case.formula, dynamic=dynamic), [case.note] * isinstance(case.note, float)
    return lambda *tensors: op(*tensors, *floats)


def changing_dimensions(one, other):
    pairs = zip(inputs_of(one, "cpu"), inputs_of(other, "cpu"), strict=True)
    return {n: [d for d in range(x.ndim) if x.shape[d] != y.shape[d]] for n, (x, y) in enumerate(pairs)}


def ratio(case, varying, by_cpu_time):
    inputs = inputs_of(case, "cpu")
    runs = {"varying": caller(case, varying, inputs), "static": caller(case, operator(case, False), inputs)}
    assert error_of(runs["varying"](), runs["static"]()) < 1e-4
    options = {"clock": time.process_time, "pick": min} if by_cpu_time else {}
    seconds = interleaved(runs, rounds=5, calls=2, rest=0, **options)
    return seconds["varying"] / seconds["static"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="parts of the cases' names, with commas between them")
    parser.add_argument("--all-dimensions", action="store_true", help="use dynamic=True")
    parser.add_argument("--by-cpu-time", action="store_true", help="take the least CPU time, for one thread")
    parser.add_argument("--first-size", action="store_true", help="leave out the other sizes, and their builds")
    options, every = parser.parse_args(), []
    torch.set_num_threads(1)
    print(f"{'':>30} {'forward':^20}   {'with gradients':^20}")
    for name, (size, make) in CASES.items():
        if not any(part in name for part in options.only.split(",")):
            continue
        sizes = [size] if options.first_size else [size, size // 3 | 1, size * 3 - 1]
        print(f"{name:>30}", end="", flush=True)
        for trains in (False, True):
            varying = operator(make(size), options.all_dimensions or changing_dimensions(make(size), make(size + 1)))
            every += (own := [ratio(make(n)._replace(trains=trains), varying, options.by_cpu_time) for n in sizes])
            print("", *(f"{x:6.2f}" for x in own), end="  ", flush=True)
        print("at", *sizes)
    print(f"geometric mean {statistics.geometric_mean(every):.2f}, worst {max(every):.2f}")


if __name__ == "__main__":
    main()

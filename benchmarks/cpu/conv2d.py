"""Every convolution of ResNet-18 and ResNet-50, and AlexNet's first, beside oneDNN. All take and give NCHW."""

import math
from functools import partial

import torch

from benchmarks.cpu.case import jitted
from tex import te, topi


def resnet_layers():
    """Channels, size, filters, kernel and stride."""
    layers = [(3, 224, 64, 7, 2), (64, 56, 64, 1, 1)]
    for width, size in (64, 56), (128, 28), (256, 14), (512, 7):
        layers += [(width, size, width, 3, 1), (width, size, 4 * width, 1, 1), (4 * width, size, width, 1, 1)]
        if width > 64:  # the first block of the stage, in each network
            layers += [(width // 2, 2 * size, width, kernel, 2) for kernel in (3, 1)]
            layers += [
                (2 * width, 2 * size, width, 1, 1),
                (width, 2 * size, width, 3, 2),
                (2 * width, 2 * size, 4 * width, 1, 2),
            ]
    return layers


def cases():
    resnets = [(batch, *layer, layer[3] // 2) for batch in (1, 8) for layer in resnet_layers()]
    for batch, channels, size, filters, kernel, stride, padding in [*resnets, (64, 3, 227, 96, 11, 4, 0)]:
        X = te.placeholder((batch, channels, size, size), name="X")
        W = te.placeholder((filters, channels, kernel, kernel), name="W")
        Y = topi.conv2d_nchw(X, W, stride, padding)
        name = f"{batch} × {channels}→{filters} {size}² {kernel}×{kernel}/{stride}"
        flops = 2 * math.prod(map(int, Y.shape)) * channels * kernel**2
        yield jitted(
            name, [X, W], Y, flops, in_torch=partial(torch.nn.functional.conv2d, stride=stride, padding=padding)
        )

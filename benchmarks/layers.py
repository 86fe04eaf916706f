"""Convolutions from ResNet and MobileNet."""

from tex import te, topi

# channels, size, filters, kernel, stride, groups
LAYERS = [
    (3, 224, 64, 7, 2, 1),
    (64, 56, 64, 3, 1, 1),
    (128, 28, 128, 3, 1, 1),
    (256, 14, 256, 3, 1, 1),
    (512, 7, 512, 3, 1, 1),
    (64, 56, 256, 1, 1, 1),
    (128, 56, 128, 3, 1, 128),
]


def declare(batch, channels, size, filters, kernel, stride, groups):
    """The layer's name, its tensors, and how many floating-point operations it takes."""
    X = te.placeholder((batch, channels, size, size), name="X")
    W = te.placeholder((filters, channels // groups, kernel, kernel), name="W")
    Y = topi.conv2d_nchw(X, W, stride, kernel // 2, groups=groups)
    name = f"{channels}→{filters} {size}² {kernel}×{kernel}/{stride}" + " depthwise" * (groups > 1)
    return name, [X, W, Y], 2 * batch * filters * int(Y.shape[2]) ** 2 * channels // groups * kernel**2

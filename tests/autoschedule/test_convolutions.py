"""Convolutions of all kinds on a GPU, with both of their gradients."""

import numpy as np
import pytest

from tests.support.contractions import check, convolution, convolved, instructions, jitted, on, with_gradients
from tests.support.running import numbers
from tex import te, topi

pytestmark = pytest.mark.thorough

# The batch, the channels, the image's side, the filters, their side, and the stride.
LAYERS = [
    (2, 16, 9, 24, 3, 1),
    (1, 24, 12, 16, 3, 2),
    (2, 16, 7, 32, 1, 2),
    (1, 8, 10, 16, 4, 2),
    (1, 11, 11, 19, 5, 3),
]


def arrays_for(inputs):
    return [numbers(*map(int, x.shape), dtype="float64") for x in inputs]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize(
    ("arch", "dtype", "layout"),
    [(90, "float16", "nchw"), (90, "bfloat16", "nhwc"), (90, "float32", "nchw"), (80, "float16", "nhwc")],
)
def test_cuda_runs_a_convolution_and_its_gradients_on_tensor_cores(arch, dtype, layout, layer):
    inputs, outputs = with_gradients(*convolution(*layer, dtype, layout))
    func, arrays = jitted(inputs, outputs, on(arch), tensor_cores=True), arrays_for(inputs)
    check(func, arrays, *convolved(*arrays, layer[-1], layout))
    assert len(instructions(func)) == 3


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("target", ["cuda -arch=sm_70", "opencl"])
def test_a_convolution_and_its_gradients_on_plain_cores(target, layer):
    inputs, outputs = with_gradients(*convolution(*layer, "float32"))
    check(jitted(inputs, outputs, target), arrays := arrays_for(inputs), *convolved(*arrays, layer[-1]))


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}], ids=str)
def test_cuda_takes_groups_and_dilation(options):
    inputs, outputs = with_gradients(*convolution(2, 32, 8, 48, 3, **options))
    check(func := jitted(inputs, outputs, on(90)), arrays := arrays_for(inputs), *convolved(*arrays, **options))
    assert len(instructions(func)) == 3


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_one_cuda_convolution_takes_any_batch_and_image(layout):
    func = jitted(*with_gradients(*convolution(te.var("n"), 16, te.var("size"), 16, 3, 2, layout=layout)), on(90))
    for n, size in [(1, 1), (3, 8), (2, 13)]:
        arrays = arrays_for(with_gradients(*convolution(n, 16, size, 16, 3, 2, layout=layout))[0])
        check(func, arrays, *convolved(*arrays, 2, layout))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("target", "dtype"),
    [(90, "float16"), (90, "float32"), ("cuda -arch=sm_70", "float32"), ("opencl", "float32"), ("c", "float32")],
)
def test_the_padding_of_a_gradient_meets_no_infinity_on_cuda_or_elsewhere(target, dtype, stride):
    inputs, (_, dX, _) = with_gradients(*convolution(1, 16, 8, 16, 3, stride, dtype))
    x, w, head = (abs(x) + 1 for x in arrays_for(inputs))
    w[0, 0, 0, 0], w[1, 1, 2, 2], head[0, 2, 1, 1] = np.inf, -np.inf, np.inf
    func = jitted(inputs, dX, on(90), tensor_cores=True) if target == 90 else jitted(inputs, dX, target)
    with np.errstate(invalid="ignore"):
        check(func, [x, w, head], convolved(x, w, head, stride)[1])


@pytest.mark.parametrize("layer", [(32, 128, 28, 128, 3, 1), (32, 128, 56, 128, 3, 2), (32, 64, 32, 64, 4, 2)], ids=str)
def test_the_gradient_of_an_image_is_one_cuda_kernel(layer):
    inputs, (_, dX, _) = with_gradients(*convolution(*layer, layout="nhwc"))
    assert len(jitted(inputs, dX, on(90)).module.imported_modules[0].kernels) == 1


def test_cuda_runs_a_convolution_with_weights_for_each_sample():
    X, W = te.placeholder((3, 16, 8, 8), "float16", "X"), te.placeholder((3, 24, 16, 3, 3), "float16", "W")
    padded, (c, r, s) = topi.nn.pad(X, [0, 0, 1, 1]), (te.reduce_axis((0, n)) for n in (16, 3, 3))
    Y = te.compute((3, 24, 8, 8), lambda n, f, y, x: te.sum(padded[n, c, y + r, x + s] * W[n, f, c, r, s], [c, r, s]))
    inputs, outputs = with_gradients([X, W], Y)
    x, w, head = arrays = arrays_for(inputs)
    y, dx, dw = zip(*(convolved(x[n, None], w[n], head[n, None]) for n in range(3)), strict=True)
    check(func := jitted(inputs, outputs, on(90)), arrays, np.concatenate(y), np.concatenate(dx), np.stack(dw))
    assert len(instructions(func)) == 3


@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_addernets_convolution_and_its_gradients(target):
    X, W = te.placeholder((2, 16, 8, 8), name="X"), te.placeholder((24, 16, 3, 3), name="W")
    padded, (c, r, s) = topi.nn.pad(X, [0, 0, 1, 1]), (te.reduce_axis((0, n)) for n in (16, 3, 3))
    Y = te.compute(
        (2, 24, 8, 8), lambda n, f, y, x: te.sum(te.abs(padded[n, c, y + r, x + s] - W[f, c, r, s]), [c, r, s])
    )
    inputs, outputs = with_gradients([X, W], Y)
    x, w, head = arrays = arrays_for(inputs)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    differences = windows[:, None] - w[None, :, :, None, None]
    terms, dx = np.sign(differences) * head[:, :, None, :, :, None, None], np.zeros((2, 16, 10, 10))
    for dy, dz in np.ndindex(3, 3):
        dx[:, :, dy : dy + 8, dz : dz + 8] += terms[..., dy, dz].sum(1)
    func = jitted(inputs, outputs, target)
    check(func, arrays, abs(differences).sum((2, 5, 6)), dx[:, :, 1:-1, 1:-1], -terms.sum((0, 3, 4)))
    assert [value for name, value in func.config.items() if name.endswith("as_matrices")] == [True] * 3

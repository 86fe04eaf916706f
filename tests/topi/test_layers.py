"""Normalization, attention, resizing and the poolings with uneven windows agree with their definitions."""

import math

import numpy as np
import pytest

import tex
from tests.support.operators import TARGETS, assert_agree, check, check_unscheduled, ints, rng
from tex import te, topi
from tex.topi import nn, testing


def standard(x, axes, epsilon=1e-5):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("shapes", [None, ["nchw", "c", "c", "hw"]])
@pytest.mark.thorough
def test_normalization(shapes):
    x, g, b, plane = ints(2, 4, 3, 5), ints(4) + 5, ints(4), ints(3, 5)
    gamma, beta = g[:, None, None], b[:, None, None]
    near = sum(np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])[:, k : k + 4] for k in range(3))
    trained = standard(x, (0, 2, 3)) * gamma, 0.75 * b + x.mean((0, 2, 3)) / 4, 0.75 * g + x.var((0, 2, 3)) / 4
    check_unscheduled(
        [x, g, b, plane],
        lambda X, G, B, P: [
            (nn.layer_norm(X, P, P, [2, -1]), standard(x, (2, 3)) * plane + plane),
            (nn.rms_norm(X, G, 1, 0.5), x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * gamma),
            (nn.instance_norm(X, G, B, (2, 3), channel_axis=1), standard(x, (2, 3)) * gamma + beta),
            (nn.group_norm(X, G, B, 2, 1, (2, 3)), standard(x.reshape(2, 2, -1), 2).reshape(x.shape) * gamma + beta),
            *zip(nn.batch_norm(X, G, B, B, G), [(x - beta) / np.sqrt(gamma + 1e-5) * gamma + beta, b, g], strict=True),
            *zip(nn.batch_norm(X, G, B, B, G, center=False, training=True, momentum=0.25), trained, strict=True),
            (nn.lrn(X, 3, alpha=0.3), x / (2 + 0.1 * near) ** 0.75),
            (nn.scale_shift_nchw(X, G, B), x * gamma + beta),
            (nn.prelu(X, B), np.where(x > 0, x, x * beta)),
        ],
        shapes,
        atol=1e-5,
    )


@pytest.mark.parametrize("target", TARGETS)
def test_large_means_and_narrow_types_lose_nothing(target):
    x, pixels = ints(2, 64) + 10000, np.full((1, 1, 2, 2), 200, "uint8")
    halves = np.tile(np.float16([300, -300]), (2, 8))  # whose squares overflow
    check(
        target,
        [x, halves, pixels],
        lambda X, H, P: [
            (nn.layer_norm(X, None, None, 1), standard(x, 1)),
            (nn.rms_norm(H, None, [1]), np.sign(halves)),
            (nn.global_pool(P, "avg"), pixels[..., :1, :1]),
            (nn.adaptive_pool(P, 1, "avg"), pixels[..., :1, :1]),
        ],
        atol=1e-5,
    )


@pytest.mark.parametrize("target", TARGETS)
def test_softmax_of_narrow_types(target):
    """A float16 cannot count past 2,048, and the differences of these bytes do not fit one."""
    halves, signed, unsigned = np.zeros((2, 8192), "float16"), np.int8([[-100, 99, 100]]), np.uint8([[1, 2, 3]])

    def logs(x):
        return x - np.logaddexp.reduce(x.astype(float), 1, keepdims=True)

    check(
        target,
        [halves, signed, unsigned],
        lambda H, S, U: [
            (nn.softmax(H), np.full(halves.shape, 1 / 8192)),
            (nn.log_softmax(H), logs(halves).astype("float16")),
            (nn.softmax(U), np.exp(logs(unsigned))),
            (nn.log_softmax(S), logs(signed)),
        ],
    )


def attend(q, k, v, bias, scale):
    weights = np.exp(q.astype(float) @ k.swapaxes(-1, -2) * scale + bias)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


@pytest.mark.parametrize("target", TARGETS)
def test_attention_and_gelu(target):
    q, k, v, bias = (rng.normal(size=shape).astype("float32") for shape in [(4, 3, 2), (2, 5, 2), (2, 5, 6), (3, 5)])
    bias[1] = -1  # so that the second query may attend to nothing
    shared, later = (k.repeat(2, 0), v.repeat(2, 0)), np.triu(np.full((3, 5), -np.inf), 1)

    def cases(Q, K, V, Bias):
        return [
            (nn.attention(Q, K, V, Bias, causal=True), attend(q, *shared, bias + later, 0.5**0.5)),
            (nn.attention(Q, K, V, Bias > 0, 2), attend(q, *shared, np.where(bias > 0, 0, -np.inf), 2)),
            (nn.gelu(V), v * (1 + np.vectorize(math.erf)(v / 2**0.5)) / 2),
            (nn.gelu(V, "tanh"), v * (1 + np.tanh((2 / np.pi) ** 0.5 * (v + 0.044715 * v**3))) / 2),
        ]

    if target == "c":
        check_unscheduled([q, k, v, bias], cases, [".le", ".se", ".sv", "ls"], atol=1e-5)
    else:
        check(target, [q, k, v, bias], lambda *inputs: cases(*inputs)[1:3], atol=1e-5)


def binned(x, counts, reduce):
    for axis, count in enumerate(counts, 2):
        n = x.shape[axis]
        windows = [range(i * n // count, math.ceil((i + 1) * n / count)) for i in range(count)]
        x = np.stack([reduce(x.take(window, axis), axis) for window in windows], axis)
    return x


@pytest.mark.parametrize("shapes", [None, ["n.hw"]])
def test_adaptive_pooling_and_blocks_of_channels(shapes):
    x = ints(1, 2, 6, 7)

    def cases(X):
        blocks = topi.layout_transform(X, "NCHW", "NCHW2c")
        return [
            (nn.adaptive_pool(X, (3, 4), "avg"), binned(x, (3, 4), np.mean)),
            (nn.adaptive_pool(X, (8, 5), "max"), binned(x, (8, 5), np.max)),
            (nn.adaptive_pool1d(topi.sum(X, 0), 3, "max"), binned(x[0], [3], np.max)),
            (nn.adaptive_pool3d(topi.expand_dims(X, 0), (1, 4, 2), "avg"), binned(x[None], (1, 4, 2), np.mean)),
            (nn.unpack_NCHWc_to_nchw(nn.global_pool(blocks, "max", "NCHW2c")), x.max((2, 3), keepdims=True)),
        ]

    check_unscheduled([x], cases, shapes)


def positions(mode, old, new):
    x = np.arange(new)
    return {
        "half_pixel": (x + 0.5) * old / new - 0.5,
        "pytorch_half_pixel": ((x + 0.5) * old / new - 0.5) * (new > 1),
        "tf_half_pixel_for_nn": (x + 0.5) * old / new,
        "asymmetric": x * old / new,
        "align_corners": np.linspace(0, old - 1, new),
    }[mode]


def linear(x, size, mode):
    for axis, new in enumerate(size, 2):
        old = x.shape[axis]
        x = np.apply_along_axis(lambda row: np.interp(positions(mode, old, new), range(old), row), axis, x)  # noqa: B023
    return x


def cubic(x, new, alpha, excludes):
    places = np.arange(-3, x.shape[-1] + 3)
    d = abs(positions("half_pixel", x.shape[-1], new) - places[:, None])
    weights = np.select(
        [d <= 1, d < 2], [(alpha + 2) * d**3 - (alpha + 3) * d**2 + 1, alpha * (d**3 - 5 * d**2 + 8 * d - 4)]
    )
    if excludes:
        weights[:3] = weights[-3:] = 0
    return x.take(places, -1, mode="clip") @ weights / weights.sum(0)


@pytest.mark.parametrize("shapes", [None, ["nchw", "ncl"]])
@pytest.mark.thorough
def test_resizing(shapes):
    x, line = ints(1, 2, 3, 5), rng.permutation(12).reshape(1, 2, 6).astype("float32")
    modes = ["half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners"]
    roundings = {
        "floor": np.floor,
        "ceil": np.ceil,
        "round_prefer_ceil": lambda p: np.floor(p + 0.5),
        "round_prefer_floor": lambda p: np.ceil(p - 0.5),
    }
    cropped = [[np.interp(np.linspace(1, 6, 5), range(6), row, right=-7) for row in line[0]]]
    resize1d, resize2d = topi.image.resize1d, topi.image.resize2d

    def cases(X, L):
        return [
            *((resize2d(X, [0] * 4, (1, 8), "NCHW", "linear", mode), linear(x, (1, 8), mode)) for mode in modes),
            *(
                (
                    resize1d(L, None, 8, "NCW", "nearest_neighbor", "asymmetric", name),
                    line.take(f(positions("asymmetric", 6, 8)).astype(int), 2, mode="clip"),
                )
                for name, f in roundings.items()
            ),
            (resize1d(L, None, 9, method="cubic"), cubic(line, 9, -0.5, False)),
            (resize1d(L, None, 9, method="cubic", bicubic_alpha=-0.75, bicubic_exclude=1), cubic(line, 9, -0.75, True)),
            (resize1d(L, (0.2, 1.2), 5, "NCW", "linear", "tf_crop_and_resize", extrapolation_value=-7), cropped),
            (nn.upsampling(X, 2, 3), x.repeat(2, 2).repeat(3, 3)),
            (nn.upsampling(X, 1.5, 1, method="bilinear", align_corners=True), linear(x, (5, 5), "align_corners")),
            (topi.image.resize(X, (4, 2), align_corners=False), linear(x, (4, 2), "asymmetric")),
            (
                nn.upsampling3d(topi.expand_dims(X, 0), 2, 1, 2, method="trilinear"),
                linear(x[None], (4, 3, 10), "half_pixel"),
            ),
        ]

    check_unscheduled([x, line], cases, shapes, atol=1e-5)


@pytest.mark.thorough
def test_resizing_keeps_a_flat_image_of_integers_flat():
    flat, ramp = np.full((1, 1, 3, 7), 255, "uint8"), np.uint8([[[200, 100, 0]]])
    ways = [{}, {"method": "cubic"}, {"method": "cubic", "bicubic_exclude": 1}]
    check_unscheduled(
        [flat, ramp],
        lambda X, R: [
            *((topi.image.resize2d(X, None, (7, 23), **way), np.full((1, 1, 7, 23), 255)) for way in ways),
            (topi.image.resize1d(R, None, 6), [[np.interp(np.arange(6) / 2 - 0.25, range(3), ramp[0, 0])]]),
        ],
    )


def test_resizing_a_long_signal_does_not_overflow():
    x = ints(1, 1, 48000)
    check("c", [x], lambda X: [(topi.image.resize1d(X, None, 44101), linear(x, [44101], "half_pixel"))], ["..w"], 1e-5)


def roi_pool(image, box, size):
    left, top, right, bottom = np.floor(box + 0.5).astype(int)
    height, width = max(bottom - top + 1, 1), max(right - left + 1, 1)
    result = np.zeros((len(image), *size))
    for i, j in np.ndindex(size):
        ys = np.clip([top + i * height // size[0], top + math.ceil((i + 1) * height / size[0])], 0, None)
        xs = np.clip([left + j * width // size[1], left + math.ceil((j + 1) * width / size[1])], 0, None)
        window = image[:, slice(*ys), slice(*xs)]
        result[:, i, j] = window.max((1, 2)) if window.size else 0
    return result


def roi_align(image, box, size, ratio, reduce):
    counts = []
    for axis, (low, high), bins in zip((1, 2), box.reshape(2, 2).T[::-1], size, strict=True):
        length, n = max(high - low, 1), image.shape[axis]
        counts += [bins, ratio or math.ceil(length / bins)]
        at = low + (np.arange(bins * counts[-1]) + 0.5) * length / (bins * counts[-1])
        weights = np.maximum(1 - abs(at.clip(0, n - 1) - np.arange(n)[:, None]), 0) * (at >= -1) * (at <= n)
        image = (image.swapaxes(axis, -1) @ weights).swapaxes(axis, -1)
    return reduce(image.reshape(-1, *counts), (2, 4))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.thorough
def test_regions_of_interest(target):
    x = ints(2, 2, 6, 7)
    rois = np.float32([[0, 1, 2, 11, 9.4], [1, -6, 3, 5.2, 21], [1, 4, 4, 3, 3], [1, 30, 0, 40, 5]])
    regions, size = [(x[int(r[0])], r[1:] / 2) for r in rois], (2, 3)

    def cases(X, R):
        last = topi.vision.roi_align_nhwc(topi.transpose(X, (0, 2, 3, 1)), R, size, 0.5, 1, 2)
        return [
            (topi.vision.rcnn.roi_pool_nchw(X, R, size, 0.5), [roi_pool(*r, size) for r in regions]),
            (topi.vision.roi_align_nchw(X, R, size, 0.5, b"avg"), [roi_align(*r, size, 0, np.mean) for r in regions]),
            (last, [roi_align(*r, size, 2, np.max).transpose(1, 2, 0) for r in regions]),
        ]

    check(target, [x, rois], cases, atol=1e-5)
    if target == "c":
        check_unscheduled([x, rois], cases, ["nchw", "r."], atol=1e-5)


def test_the_references():
    x, g, b = ints(2, 4, 6, 7), ints(4) + 5, ints(4)
    gamma, beta, last, later = (
        g[:, None, None],
        b[:, None, None],
        x.transpose(0, 2, 3, 1),
        np.triu(np.full((6, 6), -np.inf), 1),
    )
    near = sum(np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])[:, k : k + 4] for k in range(3))
    trained = standard(x, (0, 2, 3)) * gamma, 0.75 * b + x.mean((0, 2, 3)) / 4, 0.75 * g + x.var((0, 2, 3)) / 4
    rois = np.float32([[0, 1, 2, 11, 9.4], [1, -6, 3, 5.2, 21], [1, 30, 0, 40, 5]])
    regions = [(x[int(r[0])], r[1:] / 2, (2, 3)) for r in rois]
    assert_agree(
        (testing.softmax_python(x), np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (
            testing.attention_python(*[x.swapaxes(1, 2)] * 3, None, 0.1, "TopLeft"),
            attend(x, x, x, later, 0.1).swapaxes(1, 2),
        ),
        (testing.layer_norm_python(x, g, b, 1), standard(x, 1) * gamma + beta),
        (testing.rms_norm_python(x, g, [1], 0.5), x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * gamma),
        (
            testing.group_norm_python(x, g, None, 2, 1, (2, 3)),
            standard(x.reshape(2, 2, -1), 2).reshape(x.shape) * gamma,
        ),
        *zip(testing.batch_norm(x, g, b, b, g, 1, 1e-5, False, True, True, 0.25), trained, strict=True),
        (testing.lrn_python(x, 3, 1, 2, 0.3, 0.75), x / (2 + 0.1 * near) ** 0.75),
        (testing.adaptive_pool(last, (4, 3), "avg", "NHWC"), binned(x, (4, 3), np.mean).transpose(0, 2, 3, 1)),
        (testing.resize2d_python(x, (0.5, 2), "NCHW", "linear", "half_pixel"), linear(x, (3, 14), "half_pixel")),
        (testing.resize1d_python(x[0], [2], "NCW", "cubic", "half_pixel"), cubic(x[0], 14, -0.5, False)),
        (testing.upsampling_python(last, (2, 3), "NHWC"), last.repeat(2, 1).repeat(3, 2)),
        (testing.bilinear_resize_python(x, (5, 9), "NCHW"), linear(x, (5, 9), "align_corners")),
        (testing.roi_pool_nchw_python(x, rois, (2, 3), 0.5), [roi_pool(*r) for r in regions]),
        (testing.roi_align_nchw_python(x, rois, (2, 3), 0.5, -1), [roi_align(*r, 0, np.mean) for r in regions]),
        (
            testing.roi_align_nhwc_python(last, rois, (2, 3), 0.5, 2, 1),
            [roi_align(*r, 2, np.max).transpose(1, 2, 0) for r in regions],
        ),
    )


X, V, R = te.placeholder((1, 4, 6, 8), name="X"), te.placeholder((4,), name="V"), te.placeholder((3, 5), name="R")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.layer_norm(X, V, V, -1), r"V to have shape \[8\]"),
        (lambda: nn.layer_norm(X, V, V, []), "at least one axis"),
        (lambda: nn.rms_norm(X.astype("int32"), V, 1), "needs floats"),
        (lambda: nn.instance_norm(X, V, V, (2, 3)), "give channel_axis"),
        (lambda: nn.group_norm(X, V, V, 3, 1, (2, 3)), "do not make 3 groups"),
        (lambda: nn.group_norm(X, V, V, 2, 1, (1, 2)), "leave out the channels"),
        (lambda: nn.batch_norm(X, V, V, V, V, momentum=2), "from 0 to 1"),
        (lambda: nn.attention(X, R, R), "as many dimensions"),
        (lambda: nn.attention(X, X, X, R), "cannot broadcast R"),
        (lambda: nn.attention(X, *[te.placeholder((1, 3, 2, 8))] * 2), "not multiples"),
        (lambda: nn.gelu(X, "fast"), "unknown approximation"),
        (lambda: nn.adaptive_pool(X, 0, "max"), "output_size must be"),
        (lambda: topi.image.resize2d(X, None, 3, method="nearest"), "nearest_neighbor"),
        (lambda: topi.image.resize2d(X, None, 3, "NCHW", "linear", "halfpixel"), "did you mean"),
        (lambda: topi.image.resize2d(X, None, 3, "NCHW", "linear", "tf_crop_and_resize"), "roi must have 2 start"),
        (lambda: nn.upsampling(X, "2", 2), "must be a finite constant"),
        (lambda: topi.vision.roi_pool_nchw(X, topi.transpose(R), 2, 1), r"to have shape \[5, 5\]"),
        (lambda: topi.vision.roi_align_nchw(X, R, 2, 1, "mean"), "unknown mode"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tex.TexError, match=message):
        mistake()

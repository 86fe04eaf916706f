"""Every kind of convolution and product agrees with loops written from its definition."""

import numpy as np
import pytest

import tex
from tests.support.operators import TARGETS, assert_agree, check, check_unscheduled, ints
from tex import te, topi
from tex.tir.expr import Const, Mul
from tex.tir.node import find
from tex.topi import nn, testing


def direct(x, w, stride=1, widths=0, dilation=1, groups=1):
    """Channels first. `widths` is as for np.pad."""
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *np.broadcast_to(widths, (rank, 2))])
    stride, dilation = np.resize(stride, rank), np.resize(dilation, rank)
    counts = (np.array(x.shape[2:]) - (np.array(w.shape[2:]) - 1) * dilation - 1) // stride + 1
    y = np.zeros((len(x), len(w), *counts))
    for f, c, *tap in np.ndindex(w.shape):
        taken = [
            slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilation, counts, stride, strict=True)
        ]
        y[:, f] += x[:, f // (len(w) // groups) * w.shape[1] + c, *taken] * w[f, c, *tap]
    return y


def scattered(x, w, stride, widths, extra, groups=1):
    """A transposed convolution: each input adds a copy of the filter to the result, whose edges are then cut off."""
    rank = x.ndim - 2
    stride, widths = np.resize(stride, rank), np.broadcast_to(widths, (rank, 2))
    y = np.zeros((len(x), w.shape[1] * groups, *((np.array(x.shape[2:]) - 1) * stride + w.shape[2:] + extra)))
    for n, c, *place in np.ndindex(x.shape):
        first = c // (len(w) // groups) * w.shape[1]
        y[n, *(slice(a, a + b) for a, b in zip([first, *(place * stride)], w.shape[1:], strict=True))] += (
            x[n, c, *place] * w[c]
        )
    return y[:, :, *(slice(low, n - high) for (low, high), n in zip(widths, y.shape[2:], strict=True))]


def last(x):
    return np.moveaxis(x, 1, -1)


def filters_last(w):
    return np.moveaxis(w, (0, 1), (-1, -2))


def test_one_and_three_directions():
    x, w, volume, cube = ints(2, 4, 9), ints(6, 2, 3), ints(1, 2, 4, 3, 5), ints(3, 2, 2, 2, 3)
    line, solid = direct(x, w, 2, (1, 2), 2, 2), direct(volume, cube, (2, 1, 1), [(1, 1), (1, 0), (0, 2)])
    options = (2, 1, 1), (1, 1, 0, 1, 0, 2), 1
    check_unscheduled(
        [x, w, last(x), filters_last(w), volume, cube, last(volume), filters_last(cube)],
        lambda X, W, XL, WL, V, C, VL, CL: [
            (nn.group_conv1d_ncw(X, W, 2, (1, 2), 2, 2), line),
            (nn.group_conv1d_nwc(XL, WL, 2, (1, 2), 2, 2), last(line)),
            (nn.conv1d(XL, W, 2, (1, 2), 2, 2, "NWC", "OIW"), last(line)),
            (nn.conv1d_ncw(X, X, padding="SAME"), direct(x, x, widths=4)),
            (nn.conv1d_nwc(XL, topi.transpose(X)), last(direct(x, x))),
            (nn.conv3d_ncdhw(V, C, *options, 1), solid),
            (nn.conv3d_ndhwc(VL, CL, *options, 1), last(solid)),
            (nn.conv(V, CL, *options, 1, "NCDHW", "DHWIO"), solid),
        ],
    )


@pytest.mark.parametrize("target", TARGETS)
def test_grouped_depthwise_and_locally_connected(target):
    x, w, local = ints(2, 4, 5, 6), ints(4, 2, 3, 2), ints(3, 4, 3, 4, 3, 2)
    depthwise = direct(x, w.reshape(8, 1, 3, 2), 2, 1, groups=4)
    own = [[direct(x, local[:, :, i, j], 2, 1)[:, :, i, j] for j in range(4)] for i in range(3)]

    def cases(X, W, L):
        XL, WL = topi.transpose(X, (0, 2, 3, 1)), topi.transpose(W, (2, 3, 1, 0))
        return [
            (nn.group_conv2d_nhwc(XL, WL, 1, 0, (1, 2), 2), last(direct(x, w, 1, 0, (1, 2), 2))),
            (nn.depthwise_conv2d_nchw(X, W, 2, 1, 1), depthwise),
            (nn.depthwise_conv2d_nhwc(XL, WL, 2, 1, 1, "HWIO"), last(depthwise)),
            (nn.depthwise_conv2d_nhwc(XL, topi.transpose(W, (2, 3, 0, 1)), 2, 1, 1, "int32"), last(depthwise)),
            (nn.locally_connected(X, L, 2, 1), np.transpose(own, (2, 3, 0, 1))),
        ]

    if target == "c":
        check_unscheduled([x, w, local], cases, ["nchw", "cmrs", "......"])
    check(target, [x, w, local], lambda *inputs: cases(*inputs)[1:2])


@pytest.mark.parametrize("shapes", [None, ["n.hw", "....", "n.l", "..."]])
@pytest.mark.thorough
def test_transposed(shapes):
    x, w, line, taps = ints(2, 4, 3, 4), ints(4, 3, 3, 2), ints(2, 2, 5), ints(2, 3, 2)

    def cases(X, W, L, T):
        deep = scattered(x[:, :, None], w[:, :, None], 2, 0, 1)
        return [
            (
                nn.conv2d_transpose_nchw(X, W, (2, 3), (1, 0), "float32", (1, 2)),
                scattered(x, w, (2, 3), [[1], [0]], (1, 2)),
            ),
            (
                nn.group_conv2d_transpose_nchw(X, W, 1, "SAME", None, (0, 0), 2),
                scattered(x, w, 1, [(1, 1), (1, 0)], 0, 2),
            ),
            (nn.conv1d_transpose_ncw(L, T, 3, (3, 2), None, (1,)), scattered(line, taps, 3, (3, 2), 1)),  # crops
            (nn.group_conv1d_transpose_ncw(L, T, 2, 0, None, 0, 2), scattered(line, taps, 2, 0, 0, 2)),
            (
                nn.conv3d_transpose_ncdhw(
                    *(topi.reshape(t, [*t.shape[:2], 1, *t.shape[2:]]) for t in (X, W)), 2, 0, None, 1
                ),
                deep,
            ),
        ]

    check_unscheduled([x, w, line, taps], cases, shapes)


@pytest.mark.parametrize("shapes", [None, ["nchw", "fc.."]])
@pytest.mark.thorough
def test_winograd(shapes):
    x, w = ints(2, 3, 5, 7), ints(2, 3, 3, 3)

    def cases(X, W):
        ready = topi.transpose(nn.conv2d_winograd_weight_transform(W, 2), (0, 1, 3, 2))
        return [
            (nn.conv2d_winograd_nchw(X, W, 1, (1, 0, 2, 1), 1, "float32"), direct(x, w, 1, [(1, 2), (0, 1)])),
            (nn.conv2d_winograd_nchw(X, W, tile_size=2), direct(x, w)),
            (nn.conv2d_winograd_nchw_without_weight_transform(X, ready, 1, "SAME", 1), direct(x, w, 1, 1)),
        ][slice(1, 2) if shapes else slice(3)]  # symbolic tiles are slow to build

    check_unscheduled([x, w], cases, shapes, atol=1e-3)


@pytest.mark.parametrize("tile_size", [2, 4])
def test_winograd_reduces_only_over_channels_and_never_multiplies_by_0_or_1(tile_size):
    Y = nn.conv2d_winograd_nchw(te.placeholder((1, 5, 8, 8)), te.placeholder((7, 5, 3, 3)), tile_size=tile_size)
    ops = [stage.op for stage in te.create_schedule(Y.op).stages if isinstance(stage.op, te.ComputeOp)]
    assert [(op.name, k.dom.extent) for op in ops for k in op.reduce_axis] == [("bgemm", 5)]
    factors = {x.value for op in ops for m in find(op.body[0], Mul) for x in (m.a, m.b) if isinstance(x, Const)}
    assert factors
    assert not factors & {0, 1, -1}


@pytest.mark.parametrize("target", TARGETS)
def test_blocked_layouts(target):
    x, w, rows, weight, bias = ints(1, 8, 4, 5), ints(6, 4, 2, 2), ints(3, 5), ints(18, 5), ints(18)
    blocked = np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]).reshape(1, 3, 3, 4, 5).transpose(0, 3, 4, 1, 2)

    def cases(X, W, R, Weight, B):
        data, kernel = topi.layout_transform(X, "NCHW", "NCHW2c"), topi.layout_transform(W, "OIHW", "OIHW2i3o")
        return [
            (
                nn.unpack_NCHWc_to_nchw(nn.conv2d_NCHWc(data, kernel, 2, 1, 1, "NCHW2c", "NCHW3c")),
                direct(x, w, 2, 1, 1, 2),
            ),
            (topi.layout_transform(data, "NCHW2c", "NHWC3c"), blocked),
            (nn.dense_pack(R, Weight, B), rows @ weight.T + bias),
            (nn.dense_pack(R, topi.layout_transform(Weight, "NC", "NC6n")), rows @ weight.T),
        ]

    check(target, [x, w, rows, weight, bias], cases)


@pytest.mark.parametrize("shapes", [None, ["bmk", ".nk", "nk", "nm", "b"]])
def test_products(shapes):
    a, b, x, y, bias = ints(2, 3, 4), ints(1, 5, 4), ints(5, 4), ints(5, 3), ints(2)
    check_unscheduled(
        [a, b, x, y, bias],
        lambda A, B, X, Y, Bias: [
            (nn.batch_matmul(A, B), a @ b[0].T),
            (nn.batch_matmul(A, A, None, "int32", True, False), a.transpose(0, 2, 1) @ a),
            (topi.tensordot(Y, topi.transpose(A, (1, 2, 0)), 1), np.einsum("nm,bmk->nkb", y, a)),
            (topi.tensordot(B, X, [(2, 1), (1, 0)]), np.tensordot(b, x, [(2, 1), (1, 0)])),
            (topi.tensordot(Bias, Y, 0), np.tensordot(bias, y, 0)),
            (nn.bilinear(Y, X, A, Bias), np.einsum("ni,oij,nj->no", y, a, x) + bias),
            (nn.dense_pack(X, X), x @ x.T),
            (topi.einsum("...mk,...nk,nm->...", A, B, Y), np.einsum("...mk,...nk,nm->...", a, b, y)),
        ],
        shapes,
    )


def test_the_references():
    x, w, volume, cube = ints(2, 4, 5, 6), ints(4, 2, 3, 2), ints(1, 2, 4, 3, 5), ints(2, 2, 2, 2, 3)
    same, depthwise = [(1, 1), (1, 0)], direct(x, w.reshape(8, 1, 3, 2), 2, 1, groups=4)
    assert_agree(
        (testing.conv2d_nchw_python(x, w, (2, 1), "SAME", 2), direct(x, w, (2, 1), same, groups=2)),
        (testing.conv2d_nhwc_python(last(x), filters_last(w), 1, (1, 1, 1, 0), 2), last(direct(x, w, 1, same, 1, 2))),
        (testing.conv2d_hwcn_python(filters_last(x), filters_last(x), 1, 1), filters_last(direct(x, x, 1, 1))),
        (testing.conv1d_ncw_python(x[0], x[1, ..., :2], 2, (0, 3), 3), direct(x[0], x[1, ..., :2], 2, (0, 3), 3)),
        (testing.conv3d_ndhwc_python(last(volume), filters_last(cube), 2, 1), last(direct(volume, cube, 2, 1))),
        (testing.depthwise_conv2d_python_nchw(x, w, 2, 1), depthwise),
        (testing.depthwise_conv2d_python_nhwc(last(x), w.transpose(2, 3, 0, 1), 2, 1), last(depthwise)),
        (
            testing.conv2d_transpose_nchw_python(x, w, (2, 3), "SAME", (1, 2), 2),
            scattered(x, w, (2, 3), same, (1, 2), 2),
        ),
        (testing.conv2d_transpose_nhwc_python(last(x), filters_last(w), "HWOI", 2, 1), last(scattered(x, w, 2, 1, 0))),
        (testing.conv3d_transpose_ncdhw_python(volume, cube, 2, 0, 1), scattered(volume, cube, 2, 0, 1)),
        (testing.batch_matmul(x[0], x[1, :1]), x[0] @ x[1, 0].T),
        (testing.dense(x[0, 0], x[1, 1], 3, True, True), np.maximum(x[0, 0] @ x[1, 1].T + 3, 0)),
        (testing.dilate_python(x[0, 0, :2], (2, 1), 7), np.insert(x[0, 0, :2], 1, 7, axis=0)),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_finds_its_schedules(target):
    x, device = ints(3, 5), tex.device(target)
    testing.compare_numpy_tvm([x], x.sum(), target, device, topi.sum, testing.get_reduce_schedule(target))
    with pytest.raises(AssertionError, match="Not equal"):
        testing.compare_numpy_tvm([x], x + 1, target, device, topi.identity, testing.get_injective_schedule(target))
    package = topi.x86 if target == "c" else topi.cuda
    assert testing.get_conv2d_nchw_implement(target) == (nn.conv2d_nchw, package.schedule_conv2d_nchw)
    with pytest.raises(tex.TexError, match="no entry for the target"):
        testing.dispatch(target, {"mali": 0})


X, W, M = (
    te.placeholder((1, 4, 8, 8), name="X"),
    te.placeholder((4, 4, 3, 3), name="W"),
    te.placeholder((2, 3), name="M"),
)
BATCH = te.placeholder((2, 3, 4), name="B")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.conv1d(X, W), r"needs a tensor of shape \[N, C, W\]"),
        (lambda: nn.conv(X, W, 1, 0, 1, 0, "NCHW"), "groups must be a constant whole number of at least 1"),
        (lambda: nn.depthwise_conv2d_nchw(X, X, 1, 0, 1), "X has 4 channels, but X expects 1"),
        (lambda: nn.locally_connected(X, te.placeholder((2, 4, 5, 6, 3, 3))), r"shape \[2, 4, 6, 6, 3, 3\]"),
        (lambda: nn.conv2d_transpose_nchw(X, W, 2, 0, None, 2), "not less than the stride"),
        (lambda: nn.conv2d_transpose_nchw(X, W, 1, 5), "leaves nothing"),
        (lambda: nn.group_conv2d_transpose_nchw(X, W, 1, 0, None, 0, 3), "do not make 3 groups"),
        (lambda: nn.conv2d_winograd_nchw(X, W, 2), "a stride and a dilation of 1"),
        (lambda: nn.conv2d_winograd_nchw(X, X), "other sizes"),
        (lambda: nn.conv2d_winograd_nchw(X, W, tile_size=3), "size 2 or 4"),
        (lambda: nn.conv2d_winograd_nchw(X.astype("int8"), W), "needs floats"),
        (lambda: nn.conv2d_NCHWc(X, W, 1, 0, 1), "C / i"),
        (lambda: topi.layout_transform(X, "NCHW", "NCHWc"), "is not a layout"),
        (lambda: topi.layout_transform(X, "NCHW", "NHW"), "must have the letters"),
        (lambda: topi.layout_transform(X, "NCH4c", "NCH"), r"shape \[1, 4, 8, 4\]"),
        (lambda: nn.batch_matmul(BATCH, BATCH, transpose_b=False), "extents to sum over are 4 and 3"),
        (lambda: nn.batch_matmul(BATCH, te.placeholder((3, 3, 4))), "a batch of 2"),
        (lambda: topi.tensordot(M, M, [(0, 1), 0]), "as many axes"),
        (lambda: nn.bilinear(M, M, BATCH), r"shape \[2, 4\]"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tex.TexError, match=message):
        mistake()

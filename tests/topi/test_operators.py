"""The small operators of topi give NumPy's numbers, with the automatic schedules, on every target."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tex
from tests.support.operators import TARGETS, assert_agree, check, ints, rng
from tex import te, topi


@pytest.mark.parametrize("target", TARGETS)
def test_operators_on_two_tensors_broadcast(target):
    a, b = ints(3, 1, 19, dtype="int32"), np.array([[1], [2], [3]], "int32")
    same = "add subtract multiply floor_divide maximum minimum left_shift right_shift equal not_equal less less_equal"
    same += " greater greater_equal bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
    some = same.split()[:: 1 if target == "c" else 6]  # each is a kernel, and those are slow to compile
    names = {name: name for name in some} | {"mod": "fmod", "floor_mod": "mod"}
    check(
        target,
        [a, b],
        lambda A, B: [
            *((getattr(topi, ours)(A, B), getattr(np, theirs)(a, b)) for ours, theirs in names.items()),
            (topi.divide(A, B), np.trunc(a / b)),
            (topi.power(2.0, A), 2.0**a),
            (topi.where(A, B, -7), np.where(a, b, -7)),
            (topi.elemwise_sum([A, A * 2, A]), a * 4),
            (topi.logical_not(A), a == 0),
            (topi.bitwise_not(A), ~a),
        ],
    )


def test_operators_on_one_tensor():
    a = rng.uniform(0.1, 0.9, (2, 5)).astype("float32")
    b = np.array([-2.6, -0.0, 0.4, 1.7, np.inf], "float32")
    smooth = "exp log log2 log10 sqrt sin cos tan sinh cosh tanh"
    check(
        "c",
        [a, b],
        lambda A, B: [
            *((getattr(topi, name)(A), getattr(np, name)(a)) for name in smooth.split()),
            *((getattr(topi, f"a{x}")(A), getattr(np, f"arc{x}")(a)) for x in ["sin", "cos", "tan", "sinh", "tanh"]),
            *((getattr(topi, x)(B), getattr(np, x)(b)) for x in ["abs", "floor", "ceil", "trunc", "round", "sign"]),
            *((getattr(topi, x)(B), getattr(np, x)(b)) for x in ["negative", "isnan", "isinf", "isfinite"]),
            (topi.rsqrt(A), a**-0.5),
            (topi.sigmoid(A), 1 / (1 + np.exp(-a))),
            (topi.clip(B, -1, 1), b.clip(-1, 1)),
            (topi.cast(A * 100, "int8"), (a * 100).astype("int8")),
            (topi.full((2, 3), "int8", 5), np.full((2, 3), 5)),
            (topi.full_like(B, 2), np.full(5, 2)),
            (topi.nn.relu(B), b.clip(0)),
            (topi.nn.leaky_relu(B, 0.1), np.where(b > 0, b, b / 10)),
        ],
    )


def test_clip_takes_limits_that_the_type_cannot_hold():
    pixels, counts = np.uint8([0, 10, 200, 255]), np.int32([-1, 10, 2**31 - 1])
    check(
        "c",
        [pixels, counts],
        lambda P, C: [(topi.clip(P, -1, 300), pixels), (topi.clip(C, 0, 2**40), counts.clip(0))],
    )


def test_two_scalars_give_an_expression():
    n = te.var("n")
    assert topi.add(n, 1) is n + 1
    assert topi.maximum(2, 3).value == 3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.thorough
def test_reductions(target):
    a = ints(3, 150, 2)
    check(
        target,
        [a],
        lambda A: [
            (topi.sum(A), a.sum()),
            (topi.sum(A * 2, axis=(-1, 0), keepdims=True), 2 * a.sum((0, 2), keepdims=True)),
            (topi.max(A, 1) + 1, a.max(1) + 1),
            (topi.min(A, -1), a.min(-1)),
            (topi.prod(A, 0), a.prod(0)),
            (topi.all(A > -4, [0, 2]), (a > -4).all((0, 2))),
            (topi.any(A > 3, 2), (a > 3).any(2)),
        ],
    )


@pytest.mark.parametrize("target", TARGETS)
def test_argmax_breaks_ties_and_treats_nan_as_numpy_does(target):
    a = ints(4, 200)
    a[1], a[2, [7, 150]] = -np.inf, np.nan
    check(
        target,
        [a],
        lambda A: [
            (topi.argmax(A, 1), a.argmax(1)),
            (topi.argmin(A, 0, keepdims=True), a.argmin(0, keepdims=True)),
            (topi.argmax(A, 1, select_last_index=True), 199 - a[:, ::-1].argmax(1)),
            (topi.argmin(A), a.argmin()),
            (topi.argmin(topi.sum(A)), 0),
        ],
    )


@pytest.mark.parametrize("target", TARGETS)
def test_moving_elements(target):
    a, i = ints(2, 3, 5), np.array([[-2, 0, 9], [4, 1, 2]], "int64")
    check(
        target,
        [a, i],
        lambda A, index: [
            (topi.take(A, index), a.take(i, mode="clip")),
            (topi.take(A, index, 1), a.take(i, 1, mode="clip")),
            (topi.take(A, index, -1, mode="wrap"), a.take(i, -1, mode="wrap")),
            (topi.take(A, index, 2, batch_dims=1), [x.take(y, 1, mode="clip") for x, y in zip(a, i, strict=True)]),
            (topi.transpose(A, np.array([1, 2, 0])), a.transpose(1, 2, 0)),
            (topi.reshape(topi.transpose(A), (6, 5)), a.T.reshape(6, 5)),
            (topi.broadcast_to(topi.sum(A, 1, True), (4, 2, 7, 5)), np.broadcast_to(a.sum(1)[:, None], (4, 2, 7, 5))),
            (topi.nn.pad(A, [0, 1, 2], [1, 0, 3], 9), np.pad(a, [(0, 1), (1, 0), (2, 3)], constant_values=9)),
        ],
    )


@pytest.mark.parametrize("target", TARGETS)
def test_layers(target):
    x, w, bias = ints(3, 130) + 200, ints(5, 130), ints(5)

    def log_softmax(axis):
        return x - np.logaddexp.reduce(x.astype(float), axis, keepdims=True)

    check(
        target,
        [x, w, bias],
        lambda X, W, B: [
            (topi.nn.softmax(X), np.exp(log_softmax(-1))),
            (topi.nn.log_softmax(X, 0), log_softmax(0)),
            (topi.nn.dense(X, W, B), x @ w.T + bias),
        ],
    )


def windows(x, padding, overhang, outside=np.nan):
    """Windows of 3 × 2 taps, 1 and 2 apart, at a stride of 2. What hangs over the padding is NaN."""
    padded = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=outside)
    padded = np.pad(padded, [(0, 0), (0, 0), (0, overhang), (0, overhang)], constant_values=np.nan)
    return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2, :, ::2]


@pytest.mark.parametrize("target", TARGETS)
def test_pooling(target):
    x, padding, taps = ints(1, 2, 7, 9), [(1, 0), (0, 1)], (4, 5)

    def pool(X, how, **options):
        return topi.nn.pool2d(X, (3, 2), (2, 2), (1, 2), (1, 0, 0, 1), how, **options)

    check(
        target,
        [x],
        lambda X: [
            (pool(X, "max", ceil_mode=True), np.nanmax(windows(x, padding, 1), taps)),
            (pool(X, "avg"), windows(x, padding, 0, 0).mean(taps)),
            (pool(X, "avg", ceil_mode=True), np.nanmean(windows(x, padding, 1, 0), taps)),
            (pool(X, "avg", ceil_mode=True, count_include_pad=False), np.nanmean(windows(x, padding, 1), taps)),
            (topi.nn.global_pool(X, "avg", "NHWC"), x.mean((1, 2), keepdims=True)),
            (topi.nn.pool1d(topi.sum(X, 0), [3], [3], [1], [0, 0], "max"), x.reshape(2, 7, 3, 3).max(3)),
        ],
    )


def test_the_reference_for_pooling():
    x, padding, taps = ints(1, 2, 7, 9), [(1, 0), (0, 1)], (4, 5)

    def pool(*options):
        return topi.testing.poolnd_python(x, (3, 2), (2, 2), (1, 2), (1, 0), (0, 1), *options)

    assert_agree(
        (pool("max"), np.nanmax(windows(x, padding, 0), taps)),
        (pool("avg", True, True), np.nanmean(windows(x, padding, 1, 0), taps)),
        (pool("avg", False, True), np.nanmean(windows(x, padding, 1), taps)),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_convolutions_in_other_layouts(target):
    x, w = ints(2, 3, 6, 7), ints(4, 3, 2, 3)
    want = topi.testing.conv2d_nchw_python(x, w, (2, 1), (1, 0, 0, 2), dilation=(1, 2))
    options = (2, 1), (1, 0, 0, 2), (1, 2)
    check(
        target,
        [x.transpose(0, 2, 3, 1), x.transpose(2, 3, 1, 0), w.transpose(2, 3, 1, 0)],
        lambda NHWC, HWCN, W: [
            (topi.nn.conv2d(NHWC, W, *options, "NHWC", "HWIO"), want.transpose(0, 2, 3, 1)),
            (topi.nn.conv2d_hwcn(HWCN, W, *options), want.transpose(2, 3, 1, 0)),
        ],
    )


@pytest.mark.parametrize("target", TARGETS)
def test_one_softmax_serves_every_shape(target):
    X = te.placeholder((te.var("n"), te.var("m")))
    Y = topi.nn.softmax(X)
    func = tex.build((topi.x86 if target == "c" else topi.cuda).schedule_softmax(Y), [X, Y], target)
    for x in ints(1, 1), ints(5, 133):
        y = tex.nd.empty(x.shape, device=tex.device(target))
        func(tex.nd.array(x, y.device), y)
        np.testing.assert_allclose(y.numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


X = te.placeholder((1, 4, 8, 8), name="X")
M = te.placeholder((2, 3), name="M")


def test_traverse_inline_stops_at_what_is_not_injective():
    total = topi.sum(topi.exp(M), 1)
    out = topi.nn.relu(total + 1)
    s, seen = te.create_schedule(out.op), []
    topi.utils.traverse_inline(s, out.op, lambda op: seen.append(op.tag))
    assert seen == ["comm_reduce", "broadcast", "elemwise"]
    assert [stage.name for stage in s.stages if stage.is_inlined] == ["T_add"]


def test_helpers_for_shapes():
    n, utils = te.var("n"), topi.utils
    assert topi.nn.get_pad_tuple("SAME", (4, 3)) == (2, 1, 1, 1)
    assert utils.get_const_tuple(utils.unravel_index(utils.ravel_index((1, 2, 3), (2, 4, 5)), (2, 4, 5))) == (1, 2, 3)
    assert utils.unravel_index(33, np.array([2, 4, 5])) == [1, 2, 3]
    assert utils.equal_const_int(n + utils.prod(M.shape) - n, 6)
    assert utils.get_const_tuple([n + 2 - n, n, 3]) == (utils.get_const_int(n + 2 - n), n, 3) == (2, n, 3)
    assert not utils.equal_const_int(n, 6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: topi.exp(np.ones(3)), "exp needs a tensor, not ndarray"),
        (lambda: topi.add(M, X), "cannot broadcast"),
        (lambda: topi.elemwise_sum([M, X]), "use topi.add"),
        (lambda: topi.sum(M, 2), "M has 2 dimension.*no axis 2"),
        (lambda: topi.sum(M, te.reduce_axis((0, 2))), "give the number of a dimension"),
        (lambda: topi.sum(M, [1, -1]), "twice"),
        (lambda: topi.take(M, M), "must be an integer"),
        (lambda: topi.take(M, M, mode="clamp"), "did you mean 'clip'|use one of"),
        (lambda: topi.reshape(M, (4, 2)), "of another size"),
        (lambda: topi.transpose(M, (0, 0)), "each dimension of M once"),
        (lambda: topi.broadcast_to(M, (4, 3)), "cannot broadcast"),
        (lambda: topi.nn.pad(M, [1]), "pad_before must be 2 number"),
        (lambda: topi.nn.pool2d(X, 9, 1, 1, 0, "max"), "window is larger than X"),
        (lambda: topi.nn.pool2d(X, 2, 1, 1, 0, "mean"), "unknown pool_type"),
        (lambda: topi.nn.pool2d(X, 2, 1, 1, 0, "max", layout="NCW"), "must have the letters NCHW"),
        (lambda: topi.nn.conv2d(X, X, 1, 0, 1, "NHWC", "OIW"), "must have the letters HWIO"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tex.TexError, match=message):
        mistake()

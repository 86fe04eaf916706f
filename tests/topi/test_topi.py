"""The baselines give NumPy's numbers with their own schedules, on every target and on awkward shapes."""

import numpy as np
import pytest

import tex
from tex import te, topi
from tex.base.chips import ANY_CHIP

TARGETS = ["c", "opencl", "cuda"]
rng = np.random.default_rng(0)


def ints(*shape, dtype="float32"):
    return rng.integers(-4, 5, shape).astype(dtype)


def like(array, name):
    return te.placeholder(array.shape, array.dtype, name)


def build(target, schedule, args):
    with tex.target.Target(target):
        return tex.build(schedule([args[-1]]), args)


def check(func, target, inputs, want):
    device = tex.device(target)
    out = tex.nd.array(np.full_like(want, 111), device)
    func(*(tex.nd.array(x, device) if isinstance(x, np.ndarray) else x for x in inputs), out)
    np.testing.assert_array_equal(out.numpy(), want)


@pytest.mark.parametrize("target", [*TARGETS, "llvm -mcpu=x86-64"])
@pytest.mark.parametrize(
    ("m", "n", "k", "transpose_a", "transpose_b", "dtype"),
    [(70, 131, 37, False, False, "float32"), (1, 5, 1, True, False, "int32"), (33, 20, 19, True, True, "float64")],
)
def test_matmul(target, m, n, k, transpose_a, transpose_b, dtype):
    a, b = ints(m, k, dtype=dtype), ints(k, n, dtype=dtype)
    given = [a.T.copy() if transpose_a else a, b.T.copy() if transpose_b else b]
    A, B = like(given[0], "A"), like(given[1], "B")
    C = topi.matmul(A, B, transpose_a, transpose_b)
    check(build(target, topi.generic.schedule_matmul, [A, B, C]), target, given, a @ b)


@pytest.mark.parametrize("target", TARGETS)
def test_matmul_of_any_size_with_a_bias(target):
    m, n, k = te.var("m"), te.var("n"), te.var("k")
    A, B, bias = te.placeholder((m, k), "int8"), te.placeholder((k, n), "int8"), te.placeholder((n,), "int32")
    func = build(target, topi.generic.schedule_matmul, [A, B, bias, topi.nn.matmul(A, B, bias, "int32")])
    for m, n, k in [(1, 1, 1), (67, 70, 33), (3, 4, 0)]:
        a, b, c = ints(m, k, dtype="int8") * 30, ints(k, n, dtype="int8"), ints(n, dtype="int32")
        check(func, target, [a, b, c], a.astype("int32") @ b + c)


@pytest.mark.parametrize("target", TARGETS)
def test_gram_matrix_reads_one_tensor_twice(target):
    a = ints(150, 21)
    A = like(a, "A")
    check(build(target, topi.generic.schedule_matmul, [A, topi.matmul(A, A, transp_b=True)]), target, [a], a @ a.T)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("image", "weights", "stride", "padding", "dilation", "groups"),
    [
        ((2, 5, 17, 19), (37, 5, 3, 3), 1, 1, 1, 1),
        ((1, 3, 5, 61), (15, 3, 1, 3), (2, 1), 1, 1, 1),
        ((1, 3, 21, 18), (3, 3, 4, 2), (2, 3), (0, 1, 2, 3), (1, 2), 1),
        ((1, 6, 9, 9), (48, 2, 1, 1), 2, "VALID", 1, 3),
        ((2, 6, 10, 35), (12, 1, 2, 4), 1, "SAME", (2, 1), 6),
    ],
)
def test_conv2d(target, image, weights, stride, padding, dilation, groups):
    x, w = ints(*image), ints(*weights)
    X, W = like(x, "X"), like(w, "W")
    Y = topi.nn.conv2d_nchw(X, W, stride, padding, dilation, groups=groups)
    want = topi.testing.conv2d_nchw_python(x, w, stride, padding, groups, dilation)
    check(build(target, topi.generic.schedule_conv2d_nchw, [X, W, Y]), target, [x, w], want)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.thorough
def test_one_conv2d_with_a_relu_serves_every_shape(target):
    n, c, h, w, f, k, stride, pad = map(te.var, ["n", "c", "h", "w", "f", "k", "stride", "pad"])
    X, W = te.placeholder((n, c, h, w), name="X"), te.placeholder((f, c, k, k), name="W")
    Y = topi.conv2d_nchw(X, W, stride, pad)
    Z = te.compute(Y.shape, lambda *i: te.max(Y[i], 0), name="Z")
    func = build(target, topi.generic.schedule_conv2d_nchw, [X, W, stride, pad, Z])
    for image, weights, stride, pad in [((2, 3, 9, 20), (35, 3, 3, 3), 1, 1), ((1, 5, 12, 7), (2, 5, 5, 5), 2, 0)]:
        x, w = ints(*image), ints(*weights)
        check(func, target, [x, w, stride, pad], topi.testing.conv2d_nchw_python(x, w, stride, pad).clip(0))


@pytest.fixture
def largest_tiles(monkeypatch):
    """The GPU schedules take these only for operands that are too large to test."""
    for module in ("topi.cuda", "autoschedule.gpu.chip"):
        monkeypatch.setattr(f"tex.{module}.ANY_CHIP", ANY_CHIP._replace(processors=1))


@pytest.mark.usefixtures("largest_tiles")
@pytest.mark.parametrize("target", ["opencl", "cuda"])
@pytest.mark.parametrize(("n", "transpose_b", "dtype"), [(131, False, "float32"), (50, True, "float16")])
def test_matmul_in_the_largest_tiles(target, n, transpose_b, dtype):
    a, b = ints(133, 37, dtype=dtype), ints(37, n, dtype=dtype)
    given = [a, b.T.copy() if transpose_b else b]
    A, B = like(given[0], "A"), like(given[1], "B")
    C = topi.matmul(A, B, transp_b=transpose_b)
    check(build(target, topi.cuda.schedule_matmul, [A, B, C]), target, given, a @ b)


@pytest.mark.usefixtures("largest_tiles")
@pytest.mark.parametrize("target", ["opencl", "cuda"])
@pytest.mark.parametrize(
    ("image", "weights", "stride", "dilation", "groups", "dtype"),
    [
        ((3, 5, 13, 7), (70, 5, 3, 3), 1, 1, 1, "float32"),
        ((2, 19, 9, 35), (20, 19, 1, 1), 1, 1, 1, "float16"),
        ((2, 6, 11, 20), (32, 3, 5, 3), 2, (1, 2), 2, "float64"),
    ],
)
def test_conv2d_in_the_largest_tiles(target, image, weights, stride, dilation, groups, dtype):
    x, w = ints(*image, dtype=dtype), ints(*weights, dtype=dtype)
    X, W = like(x, "X"), like(w, "W")
    Y = topi.conv2d_nchw(X, W, stride, "SAME", dilation, groups=groups)
    want = topi.testing.conv2d_nchw_python(x, w, stride, "SAME", groups, dilation)
    check(build(target, topi.cuda.schedule_conv2d_nchw, [X, W, Y]), target, [x, w], want)


@pytest.mark.parametrize("schedule", ["schedule_conv2d_nchw_implicit_gemm", "schedule_conv2d_nchw_tensorcore"])
@pytest.mark.parametrize("image", [(1, 16, 4, 4), (16, 16, 1, 1), (2, 16, 8, 1)])
def test_conv2d_as_matrices_with_dimensions_of_one(schedule, image):
    x, w = ints(*image, dtype="float16"), ints(32, 16, 1, 1, dtype="float16")
    X, W = like(x, "X"), like(w, "W")
    func = build("cuda", getattr(topi.cuda, schedule), [X, W, topi.conv2d_nchw(X, W, out_dtype="float32")])
    check(func, "cuda", [x, w], np.einsum("ncyx,fc->nfyx", x, w[..., 0, 0], dtype="float32", order="C"))


def test_the_reference_convolution_is_the_textbook_sum():
    x, w = ints(1, 4, 6, 7), ints(2, 2, 2, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (2, 1)])
    got = topi.testing.conv2d_nchw_python(x, w, (2, 1), (1, 2, 0, 1), groups=2, dilation=(1, 2))
    assert got.shape == (1, 2, 3, 6)
    for _, f, i, j in np.ndindex(got.shape):
        assert got[0, f, i, j] == (padded[0, 2 * f : 2 * f + 2, 2 * i : 2 * i + 2, j : j + 5 : 2] * w[f]).sum()


X, W = te.placeholder((1, 4, 8, 8), name="X"), te.placeholder((6, 4, 3, 3), name="W")
M = te.placeholder((2, 3), name="M")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: topi.matmul(M, M), "extents to sum over are 3 and 2"),
        (lambda: topi.matmul(M, X), r"X has shape \[1, 4, 8, 8\]"),
        (lambda: topi.conv2d_nchw(X, W, 0), "stride must be .* at least 1"),
        (lambda: topi.conv2d_nchw(X, W, 1, (1, 2, 3)), "padding must be 1 or 2 or 4"),
        (lambda: topi.conv2d_nchw(X, W, 1, "FULL"), "unknown padding"),
        (lambda: topi.conv2d_nchw(X, W, 1, 0, 5), "reaches over 11 × 11"),
        (lambda: topi.conv2d_nchw(X, W, groups=2), "X has 4 channels, but W expects 8"),
        (lambda: topi.x86.schedule_matmul(topi.conv2d_nchw(X, W)), "is for one topi.matmul"),
        (lambda: topi.cuda.schedule_matmul_tensorcore(topi.matmul(M, M, transp_b=True)), "need several rows"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tex.TexError, match=message):
        mistake()

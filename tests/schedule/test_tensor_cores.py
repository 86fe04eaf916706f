"""The primitives for tensor cores in schedules that are written by hand, and what they refuse."""

import numpy as np
import pytest

import tex
from tests.support.contractions import on, product
from tests.support.running import numbers, refused
from tex import te, topi

THREAD = te.thread_axis("threadIdx.x")


def by_hand(sizes=(70, 90, 150), dtype="float16", tile=(64, 64, 64), warps=(4, 1), family="mma", without=(), **options):
    """A @ B.T with every primitive but those that it is `without`."""
    inputs, C = product(*sizes, dtype, "nt", out="float32")
    s = te.create_schedule(C.op)
    sums = s.cache_write(C, "local")
    i_block, j_block, i, j = s[C].tile(*C.op.axis, *tile[:2])
    s[C].bind(block := s[C].fuse(i_block, j_block), te.thread_axis("blockIdx.x"))
    s[sums].compute_at(s[C], block)
    step, k = s[sums].split(s[sums].op.reduce_axis[0], tile[2])
    if "reorder" not in without:
        s[sums].reorder(step, *s[sums].op.axis, k)
    s[sums].mma(*s[sums].op.axis, k, options.pop("shape", tile), warps, family, **options)
    threads = 32 * warps[0] * warps[1]
    if "distribute" in without:
        s[C].bind(s[C].split(s[C].fuse(i, j), threads)[1], THREAD)
    else:
        s[C].distribute(i, j, s[sums])
    for operand in () if "shared" in without else inputs:
        shared = s[s.cache_read(operand, "shared", [sums])]
        shared.compute_at(s[sums], step)
        shared.bind(shared.split(shared.fuse(*shared.op.axis), threads)[1], THREAD)
        if "swizzle" not in without:
            shared.swizzle()
    if "pipeline" not in without:
        s[sums].pipeline(step, 3)
    return s, [*inputs, C]


def check(s, args, target, sizes=(70, 90, 150)):
    (m, n, k), dtype = sizes, str(args[0].dtype)
    a, b, c = numbers(m, k), numbers(n, k)[::-1], tex.nd.empty((m, n), "float32", tex.cuda())
    tex.build(s, args, target)(*(tex.nd.array(x.astype(dtype), tex.cuda()) for x in (a, b)), c)
    np.testing.assert_array_equal(c.numpy(), a @ b.T)


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        (75, {"warps": (2, 2)}),
        (80, {"tile": (32, 48, 16), "warps": (1, 3), "without": ["swizzle", "pipeline"]}),
        (80, {"tile": (64, 64, 32), "dtype": "float32", "tf32": True}),
        (80, {"flush_every": 1}),
        (90, {"family": "wgmma"}),
        (90, {"family": "wgmma", "tile": (128, 48, 128), "warps": (8, 1), "without": ["pipeline"]}),
    ],
)
def test_a_ragged_product_by_hand_on_cuda(arch, options):
    check(*by_hand(**options), on(arch))


def test_a_product_by_hand_takes_any_sizes_on_cuda():
    s, args = by_hand([te.var(x) for x in "mnk"], family="wgmma")
    for sizes in (1, 1, 1), (65, 3, 129), (5, 130, 0):
        check(s, args, on(90), sizes)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"without": ["shared", "pipeline"]}, "its operand A is global"),
        ({"without": ["distribute"]}, "distribute"),
        ({"without": ["reorder", "pipeline"]}, "innermost loops"),
        ({"without": ["swizzle"], "family": "wgmma"}, "wgmma reads swizzled operands"),
        ({"dtype": "float32"}, "only 11 of the 24 bits"),
        ({"dtype": "int16"}, "products of int16"),
        ({"shape": (64, 64, 32)}, "a block needs 64"),
        ({"tile": (64, 64, 24), "without": ["swizzle"]}, "16 terms at a time"),
        ({"warps": (3, 1)}, "multiple of 48 rows"),
        ({"tile": (256, 256, 64)}, "512 sums"),
        ({"tile": (256, 256, 64), "warps": (16, 1)}, "have room for 96"),
        ({"warps": (2, 2), "family": "wgmma"}, "one below the other"),
    ],
)
def test_what_tensor_cores_cannot_do_is_refused(options, words):
    with refused("bad-fragment", words):
        tex.build(*by_hand(**options), "cuda -arch=sm_90")


def test_a_target_without_the_instruction_is_refused():
    for arch, family in (70, "mma"), (120, "wgmma"):
        with refused("bad-fragment", f"sm_{arch}"):
            tex.build(*by_hand(family=family), f"cuda -arch=sm_{arch}")
    with refused("not-supported", "only CUDA"):
        tex.build(*by_hand(), "rocm")


def test_wrong_arguments_are_named():
    with refused("unknown-name", "wgmma"):
        by_hand(family="wgma")
    with refused("wrong-type", "3 whole numbers"):
        by_hand(shape=(64, 64))
    s, (*_, C) = by_hand()
    with refused("wrong-type", "at least 2"):
        s[C].pipeline(s[C].leaf_iter_vars[0], 1)


def test_matrices_and_pieces_keep_the_numbers_on_the_cpu():
    """Both only rewrite stages, so they need no GPU."""
    X, W = te.placeholder((2, 3, 9), name="X"), te.placeholder((4, 3, 3), name="W")
    Y = topi.nn.conv1d_ncw(X, W, 1, 1)
    s, (n, f, x) = te.create_schedule(Y.op), Y.op.axis
    s[Y].reorder(f, n, x)
    left, right, sums, _ = s.as_matrices(Y, f, s[Y].fuse(n, x), s[Y].fuse(*Y.op.reduce_axis))
    assert [tuple(map(int, t.shape)) for t in (left, right, sums)] == [(4, 9), (9, 18), (4, 18)]
    s.in_pieces(sums, left, right)
    image, w = (np.random.default_rng(0).normal(size=t.shape).astype("float32") for t in (X, W))
    tex.build(s, [X, W, Y])(image, w, y := np.empty((2, 4, 9), "float32"))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1)]), 3, 2)
    np.testing.assert_allclose(y, np.einsum("ncxr,fcr->nfx", windows.astype("float64"), w), atol=2e-6)


def test_what_is_no_product_is_refused():
    A, k = te.placeholder((8, 8, 8), name="A"), te.reduce_axis((0, 8), "k")
    C = te.compute((8, 8), lambda i, j: te.max(A[i, j, k], axis=k), "C")
    s = te.create_schedule(C.op)
    with refused("bad-schedule", "C is no product of matrices"):
        s.as_matrices(C, *C.op.axis, k)
    with pytest.raises(tex.TexError, match="cannot cut C into pieces"):
        s.in_pieces(C, A, A)

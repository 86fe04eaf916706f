"""The operators that rearrange, join and index tensors agree with NumPy's."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tex
from tests.support.operators import TARGETS, assert_agree, check, check_unscheduled, ints
from tex import te, topi
from tex.topi import nn, testing

static_and_symbolic = pytest.mark.parametrize("shapes", [None, ["a.c"]])
a = np.arange(30, dtype="float32").reshape(2, 3, 5)


@static_and_symbolic
def test_shapes(shapes):
    check_unscheduled(
        [a],
        lambda A: [
            (topi.expand_dims(A, -2, 2), a[:, :, None, None]),
            (topi.expand_like(topi.sum(A, 1), A, [1]), np.broadcast_to(a.sum(1, keepdims=True), a.shape)),
            (topi.squeeze(topi.expand_dims(A, 0, 2), 1), a[None]),
            (topi.squeeze(topi.sum(A, (0, 2), True)), a.sum((0, 2))),
            (nn.flatten(A), a.reshape(2, 15)),
            (topi.flip(A, -1), a[..., ::-1]),
            (topi.tile(A, (2, 1, 1, 3)), np.tile(a, (2, 1, 1, 3))),
            (topi.tile(A, 2), np.tile(a, 2)),
            (topi.repeat(A, 3, 0), a.repeat(3, 0)),
            (topi.sliding_window(A, 1, (2, 3), (1, 2)), sliding_window_view(a, (2, 3), (1, 2))[:, :, ::2]),
            (topi.trilu(A, 1, True), np.triu(a, 1)),
            (topi.trilu(A, -1, False), np.tril(a, -1)),
        ],
        shapes,
    )


@static_and_symbolic
def test_slices_are_pythons(shapes):
    limits = [
        (1, 4, 2),
        (-2, 99, 1),
        (-99, -1, 3),
        (99, -99, -2),
        (3, 0, -1),
        (4, 1, 1),
        (0, 2**63 - 1, 1),
        (None, None, -1),
    ]
    check_unscheduled(
        [a],
        lambda A: [
            *((topi.strided_slice(A, *zip(x), axes=[2]), a[..., slice(*x)]) for x in limits),
            (topi.strided_slice(A, [1, 1], [2]), a[1:2, 1:]),
            (topi.strided_slice(A, [0, -2, 1], [-1, 1, 9], slice_mode="size"), a[:, 1:2, 1:]),
            (topi.strided_slice(A, [0], [A.shape[0]], axes=[-1]), a[..., :2]),
        ],
        shapes,
    )


@pytest.mark.parametrize("target", TARGETS)
def test_joining_and_padding(target):
    def cases(A):
        return [
            (topi.concatenate([A, topi.flip(A), topi.split(A, [2], 2)[1]], -1), np.dstack([a, a[::-1], a[..., 2:]])),
            (topi.stack([A, A + 1, A * 2], -2), np.stack([a, a + 1, a * 2], -2)),
            *zip(topi.split(A, 2), np.split(a, 2), strict=True),
            (nn.mirror_pad(A, [2, 0, 3], [0, 3, 1]), np.pad(a, [(2, 0), (0, 3), (3, 1)], "symmetric")),
            (nn.mirror_pad(A, [1, 0, 4], mode="REFLECT"), np.pad(a, [(1, 1), (0, 0), (4, 4)], "reflect")),
            (nn.dilate(A, [1, 1, 2], 7), np.insert(a, [1, 2, 3, 4], 7, axis=2)),
        ]

    check(target, [a], cases)
    if target == "c":
        check_unscheduled([a], cases, ["abc"])


def test_channels_and_pixels_change_places():
    x = np.arange(48, dtype="int32").reshape(1, 8, 2, 3)
    far = x.reshape(1, 2, 2, 2, 2, 3).transpose(0, 3, 4, 1, 5, 2).reshape(1, 2, 4, 6)
    near = x.reshape(1, 2, 2, 2, 2, 3).transpose(0, 4, 2, 5, 3, 1).reshape(1, 4, 6, 2)
    check_unscheduled(
        [x, far],
        lambda X, Far: [
            (nn.depth_to_space(X, 2), far),
            (nn.depth_to_space(topi.transpose(X, (0, 2, 3, 1)), 2, "NHWC", "CRD"), near),
            (nn.space_to_depth(Far, 2), x),
        ],
    )


@pytest.mark.parametrize("target", TARGETS)
def test_indexing(target):
    index = np.array([[[1, -1, 0]], [[2, 1, -3]]], "int64")
    lengths, v = np.array([2, 0], "int32"), np.arange(3.0)

    def cases(A, Index, Lengths):
        grids = topi.meshgrid([Lengths, topi.arange(3)], "xy")
        return [
            (topi.gather(A, 2, Index), np.take_along_axis(a[:, :1], index, 2)),
            (topi.gather_nd(A, Index), a[[[1, 1, 0]], [[2, 1, 0]]]),
            (topi.gather_nd(A, topi.expand_dims(Lengths, 0), 1), [a[0, 2], a[1, 0]]),
            (topi.one_hot(Index, 5, -1, 3, 1, "int8"), np.where(index[:, None] == v[:, None, None], 5, -1)),
            (topi.sequence_mask(A, Lengths, 9, 1), np.where((v < lengths[:, None])[..., None], a, 9)),
            (topi.arange(9, -1, -3, "int32"), [9, 6, 3, 0]),
            (topi.arange(0.5, 1.6, 0.25), np.arange(0.5, 1.6, 0.25)),
            *zip(grids, np.meshgrid(lengths, v), strict=True),
        ]

    check(target, [a, index, lengths], cases)


def test_take_reads_nothing_from_an_empty_tensor():
    check_unscheduled([ints(0), ints(2, dtype="int32")], lambda X, Index: [(topi.take(X, Index), [0, 0])], ["n", "."])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.thorough
def test_running_totals(target):
    x = ints(3, 100, dtype="int8")
    check(
        target,
        [x],
        lambda X: [
            (topi.cumsum(X, dtype="int32"), x.cumsum()),
            (topi.cumsum(X, 1, "float32", exclusive=True), x.cumsum(1) - x),
            (topi.cumprod(X, 0), x.cumprod(0)),
        ],
    )


def test_running_totals_and_ranges_of_any_length():
    x = ints(600)
    check_unscheduled(
        [x], lambda X: [(topi.cumsum(X, 0), x.cumsum()), (topi.arange(1, X.shape[0], 7), range(1, 600, 7))], ["n"]
    )


def test_an_inner_extent_may_be_zero():
    check_unscheduled(
        [np.zeros((2, 3, 0), "float32"), np.int32([-1, 4])],
        lambda X, picks: [
            (topi.reshape(X, (0, 3)), np.zeros((0, 3))),
            (nn.flatten(X), np.zeros((2, 0))),
            (topi.cumsum(X), np.zeros(0)),
            (topi.take(X, picks), np.zeros(2)),
            (topi.take(X, picks, 2, mode="wrap"), np.zeros((2, 3, 2))),
        ],
    )


def test_take_needs_the_same_batch_in_both_tensors():
    table = te.placeholder((2, 4))
    with pytest.raises(tex.TexError, match=r"take needs picks to have shape \[2, 1\]"):
        topi.take(table, te.placeholder((3, 1), "int32", "picks"), axis=1, batch_dims=1)
    with pytest.raises(tex.TexError, match="batch_dims must be a constant whole number"):
        topi.take(table, te.placeholder((2, 1), "int32"), axis=1, batch_dims=1.0)


def test_a_range_may_pass_what_an_int32_holds():
    ends = 2**31 - 2, 2**31 + 2
    up, down = (*ends, 1), (-ends[0], -ends[1], -1)
    check_unscheduled([], lambda: [(topi.arange(*x, dtype="int64") - x[0], np.arange(*x) - x[0]) for x in (up, down)])


def test_the_references():
    index, x = np.array([[[1, 0]], [[2, 1]]]), np.arange(8).reshape(1, 8, 1, 1)
    assert_agree(
        (testing.strided_slice_python(a, [4, 1], [0, 3], [-2], axes=[2, 1]), a[:, 1:3, 4:0:-2]),
        (testing.strided_slice_python(a, [1, -2], [-1, 2], None, "size"), a[1:, 1:]),
        (testing.gather_python(a, 2, index), [[[1, 0]], [[17, 16]]]),
        (testing.gather_nd_python(a, index), [[a[1, 2], a[0, 1]]]),
        (testing.one_hot(index[:, 0, 0], 5, 1, 3, 0, "int8"), [[1, 1], [5, 1], [1, 5]]),
        (testing.sequence_mask(a[..., 0], np.array([1, 0, 2]), -1, 0), [[0, -1, 10], [-1, -1, 25]]),
        (testing.depth_to_space_python(x, 2), [[[[0, 2], [4, 6]], [[1, 3], [5, 7]]]]),
        (testing.depth_to_space_python(x, 2, "CRD"), x.reshape(1, 2, 2, 2)),
        (testing.space_to_depth_python(testing.depth_to_space_python(x, 2), 2), x),
    )


A, M = te.placeholder((1, 3, 4, 6), name="A"), te.placeholder((2, 3), name="M")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: topi.expand_dims(M, 3), "from -3 to 2"),
        (lambda: topi.squeeze(M, 0), "cannot squeeze axis 0"),
        (lambda: topi.concatenate(M), "a list of one or more tensors"),
        (lambda: topi.concatenate([M, topi.transpose(M)]), r"to have shape \[3, 3\]"),
        (lambda: topi.stack([M, A], 0), r"A to have shape \[2, 3\]"),
        (lambda: topi.split(M, 2, 1), "2 equal sections"),
        (lambda: topi.split(M, [2, 1], 1), "must rise"),
        (lambda: topi.strided_slice(M, [0], [1], [0]), "cannot be 0"),
        (lambda: topi.strided_slice(M, [0, 0, 0], [1]), "limits for 3 axes"),
        (lambda: topi.repeat(M, 0, 0), "repeats must be"),
        (lambda: topi.gather(A, 0, M), "as many dimensions"),
        (lambda: topi.gather(M, 0, M), "must be an integer"),
        (lambda: topi.gather_nd(M, topi.transpose(M)), "too many indices"),
        (lambda: topi.arange(0, 5, 0), "cannot be 0"),
        (lambda: nn.mirror_pad(M, [2, 0], mode="REFLECT"), "more than M can mirror"),
        (lambda: nn.dilate(M, [2]), "strides must be 2 number"),
        (lambda: nn.depth_to_space(A, 2), "do not fill blocks"),
        (lambda: nn.space_to_depth(A, 4), "whole blocks of 4"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tex.TexError, match=message):
        mistake()

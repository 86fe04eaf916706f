"""Layouts, groups, hints and automatic inlining."""

import numpy as np
import pytest

import tex
from tests.support.running import check, numbers, on_every_target, on_gpus, refused, spread
from tex import te


def pipeline(rows=6, columns=8):
    A = te.placeholder((rows, columns), name="A")
    B = te.compute((rows, columns), lambda i, j: A[i, j] + 1, name="B")
    C = te.compute((rows, columns), lambda i, j: B[i, j] * 2, name="C")
    return A, B, C, te.create_schedule(C.op)


LAYOUTS = {
    "transposed": lambda i, j: [j, i],
    "blocked": lambda i, j: [j // 4, i, te.AXIS_SEPARATOR, j % 4],
    "three digits": lambda i, j: [j // 2 % 2, i // 3, j % 2, j // 4 * 3 + i % 3],
    "fused, then split": lambda i, j: [(8 * i + j) % 16, (8 * i + j) // 16, 0],
}


def laid_out(x, mapping):
    indices = [i + np.zeros(x.shape, int) for i in mapping(*np.indices(x.shape)) if i is not te.AXIS_SEPARATOR]
    out = np.empty([i.max() + 1 for i in indices], x.dtype)
    out[tuple(indices)] = x
    return out


@pytest.mark.parametrize("mapping", LAYOUTS.values(), ids=LAYOUTS)
def test_inputs_temporaries_and_outputs_take_a_layout(mapping):
    (A, B, C, s), a = pipeline(), numbers(6, 8)
    assert s[A].transform_layout(mapping) is None
    s[B].vectorize(s[B].transform_layout(mapping)[-1])
    loops = s[C].transform_layout(mapping)
    assert [int(x.dom.extent) for x in loops] == list(laid_out(a, mapping).shape)
    check(s, [A, C], [laid_out(a, mapping)], laid_out(a * 2 + 2, mapping))


@on_every_target
def test_layouts_compose_pad_and_attach(target):
    (A, B, C, s), a = pipeline(te.var("n"), te.var("m")), numbers(5, 7)
    s[B].transform_layout(lambda i, j: [j // 4, i, j % 4])
    s[B].transform_layout(lambda outer, i, inner: [i, inner, outer])
    s[B].compute_at(s[C], spread(s[C], s[C].split(C.op.axis[0], 2)[0], target))
    check(s, [A, C], [a], a * 2 + 2, target=target)


@pytest.mark.parametrize(
    "mapping",
    [
        lambda i, j: [i],
        lambda i, j: [i, j // 4],
        lambda i, j: [i, j, j],
        lambda i, j: [i + j],
        lambda i: [i],
        lambda i, j: [i, j // 2, j % 4],
    ],
)
def test_a_layout_that_loses_elements_is_refused(mapping):
    _, B, _, s = pipeline()
    with refused("bad-layout"):
        s[B].transform_layout(mapping)
    assert s[B].layout is None


@on_gpus
@pytest.mark.parametrize("scope", ["shared", "warp"])
def test_a_transpose_through_padded_memory(target, scope):
    A, a = te.placeholder((8, 8), name="A"), numbers(8, 8)
    B = te.compute((8, 8), lambda i, j: A[j, i], name="B")
    s = te.create_schedule(B.op)
    Tile = s.cache_read(A, scope, [B])
    block, row = s[B].split(B.op.axis[0], 4)
    s[B].bind(block, te.thread_axis("blockIdx.x"))
    s[B].bind(row, te.thread_axis("threadIdx.x"))
    s[Tile].compute_at(s[B], block)
    s[Tile].bind(s[Tile].op.axis[1], te.thread_axis("threadIdx.x"))
    s[Tile].storage_align(s[Tile].op.axis[0], 4, 1)
    s[Tile].double_buffer()
    assert "float32[8, 5]" in str(tex.lower(s))
    check(s, [A, B], [a], a.T.copy(), target=target)


def test_storage_align_pads_any_dimension():
    A, a = te.placeholder((2, 3, 5), name="A"), numbers(2, 3, 5)
    B = te.compute(A.shape, lambda *i: A[i] + 1, name="B")
    C = te.compute(A.shape, lambda *i: B[i] * 2, name="C")
    s = te.create_schedule(C.op)
    s[B].storage_align(B.op.axis[0], 16, 1)
    s[B].storage_align(B.op.axis[1], 2, 0)
    assert "float32[2, 33]" in str(tex.lower(s))
    check(s, [A, C], [a], a * 2 + 2)


def test_a_group_is_placed_as_one():
    (A, B, C, _), a = pipeline(), numbers(6, 8)
    D = te.compute(C.shape, lambda i, j: C[i, j] - B[i, 7 - j], name="D")
    s = te.create_schedule(D.op)
    inner = s.create_group(B, B, include_inputs=True)
    group = s.create_group(outputs=C, inputs=A)
    group.compute_at(s[D], D.op.axis[0])
    Cache = s.cache_write(C, "local")
    assert (s[B].group, inner.group, s[Cache].group, s[D].group) == (inner, group, group, None)
    assert str(tex.lower(s)).count("float32[1, 8]") == 3
    check(s, [A, D], [a], a * 2 + 1 - a[:, ::-1])
    with refused("bad-schedule", "cut through"):
        s.create_group(D, C, include_inputs=True)


@on_every_target
def test_prefetch_reaches_ahead_on_the_cpu(target):
    (A, B, C, s), a = pipeline(te.var("n"), 40), numbers(9, 40)
    s[B].compute_inline()
    rows, row = s[C].split(C.op.axis[0], 4)
    spread(s[C], rows, target)
    s[C].prefetch(A, row, 2)
    assert "prefetch(A[" in str(tex.lower(s))
    func = check(s, [A, C], [a], a * 2 + 2, target=target)
    assert ("__builtin_prefetch" in func.get_source()) == (target == "c")


@pytest.mark.parametrize(("rows", "ahead"), [(8, "row * 32 + k]"), (1, "k * 8]"), (te.var("n"), "// (n * 32)")])
def test_a_spread_prefetch_takes_the_next_panel_in_even_steps(rows, ahead):
    X, W, k = te.placeholder((rows, 32), name="X"), te.placeholder((3, 32, 8), name="W"), te.reduce_axis((0, 32), "k")
    Y = te.compute((3, rows, 8), lambda panel, row, j: te.sum(X[row, k] * W[panel, k, j], axis=k), "Y")
    s, x, w = te.create_schedule(Y.op), numbers(rows if isinstance(rows, int) else 5, 32), numbers(3, 32, 8)
    s[Y].reorder(k, Y.op.axis[2])
    s[Y].vectorize(Y.op.axis[2])
    s[Y].prefetch(W, Y.op.axis[0], 1, spread=True)
    (line,) = (x for x in str(tex.lower(s, [X, W, Y])).splitlines() if "prefetch" in x)
    assert "prefetch(W[panel + 1, 0, " in line
    assert ahead in line
    check(s, [X, W, Y], [x, w], x @ w)


def test_prefetch_in_a_shared_loop_follows_each_of_two_reads():
    A, a = te.placeholder((9, 16), name="A"), numbers(9, 16)
    B, C = te.compute(A.shape, lambda i, j: A[i, j] + 1), te.compute(A.shape, lambda i, j: A[8 - i, j] * 2)
    for hinted in (B, C):
        s = te.create_schedule([B.op, C.op])
        s[B].compute_with(s[C], C.op.axis[0])
        s[hinted].prefetch(A, hinted.op.axis[0], 2)
        assert str(tex.lower(s, [A, B, C])).count("prefetch(A[") == 2
    check(s, [A, B, C], [a], a + 1, a[::-1] * 2)


def test_unrolling_by_pragma_and_by_context():
    (A, _, C, s), a = pipeline(), numbers(6, 8)
    s[C].pragma(C.op.axis[0], "auto_unroll_max_step", 47)
    s[C].pragma(C.op.axis[0], "unroll_explicit", True)
    assert str(tex.lower(s)).count("unrolled") == 1
    with tex.transform.PassContext(config={"tir.UnrollLoop": {"auto_max_step": 48}}):
        assert str(tex.lower(s)).count("unrolled") == 3
        check(s, [A, C], [a], a * 2 + 2)
    s[C].pragma(C.op.axis[1], "auto_unrol_max_step", 4)
    with pytest.warns(tex.TexWarning, match="no effect.*auto_unroll_max_step"):
        tex.lower(s)


@pytest.mark.parametrize(("kind", "count"), [("ElemWise", 1), ("Broadcast", 2), ("Injective", 3)])
def test_automatic_inlining(kind, count):
    (A, B, _, _), a = pipeline(), numbers(6, 8)
    Row = te.compute((6, 8), lambda i, j: B[0, j], name="Row")
    Turned = te.compute((8, 6), lambda i, j: Row[j, i], name="Turned")
    Out = te.compute((8, 6), lambda i, j: Turned[i, j], name="Out")
    s = te.create_schedule(Out.op)
    getattr(te.schedule, f"AutoInline{kind}")(s)
    assert sum(stage.is_inlined for stage in s.stages) == count
    check(s, [A, Out], [a], np.tile(a[:1] + 1, (6, 1)).T.copy())


def test_the_steps_of_lowering_by_themselves():
    _, B, C, s = pipeline()
    outer, _ = s[C].split(C.op.axis[1], 3)
    s[B].compute_at(s[C], outer)
    bounds = te.schedule.InferBound(s.normalize())
    assert [bounds[x].extent.value for x in (outer, *B.op.axis)] == [3, 1, 3]
    assert str(te.schedule.ScheduleOps(s, bounds)) == str(tex.lower(s)["main"].body)

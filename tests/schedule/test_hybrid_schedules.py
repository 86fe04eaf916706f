"""A scheduled kernel computes what plain Python does, or it is refused with a counterexample."""

import numpy as np
import pytest

import tex
from tests.support.kernels import check, compiled, declare, from_cell, integers
from tex import te
from tex.errors import TexWarning

DEVICES = ["opencl", "cuda"]


def nest(*lines, marks_are_hints=False):
    """A kernel of `a`, whose result `c` has the same shape, (n, m)."""
    body = "".join(f"    {line}\n" for line in lines)
    kernel = from_cell(f"def f(a):\n    n, m = a.shape\n    c = output_tensor(a.shape, a.dtype)\n{body}    return c\n")
    return te.hybrid.Script(kernel.function, marks_are_hints)


def two_loops(statement, i="n", j="m"):
    return nest(f"for i in range({i}):", f"  for j in range({j}):", f"    {statement}")


def text(kernel, schedule=lambda *_: None):
    inputs, (c,) = declare(kernel, [A])
    s = te.create_schedule(c.op)
    schedule(s[c], *c.op.axis)
    return str(tex.lower(s, [*inputs, c]))


def bound(stage, **loops):
    for tag, loop in loops.items():
        stage.bind(loop, te.thread_axis({"b": "blockIdx.", "t": "threadIdx."}[tag[0]] + tag[1]))


A = integers(7, 10)
PREFIX_SUMS = two_loops("c[i, j] = a[i, j] + (c[i - 1, j] if i > 0 else 0)")
WAVE = two_loops("c[i, j] = a[i, j] + c[i - 1, j + 1]", "1, n", "m - 1")
TRIANGLE = two_loops("c[i, j] += a[i, j] + i", "1, n", "i - 1, i * 2 - 3")


def tiled(stage, i, j):
    _, j_outer, _, j_inner = stage.tile(i, j, 2, 4)
    stage.parallel(j_outer)
    stage.vectorize(j_inner)


def fused(stage, i, j):
    outer, inner = stage.split(stage.fuse(i, j), nparts=3)
    stage.unroll(outer)
    return outer, inner


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("schedule", [tiled, fused, lambda stage, i, j: stage.reorder(j, i)])
@pytest.mark.parametrize("kernel", [PREFIX_SUMS, TRIANGLE], ids=["sums", "triangle"])
def test_legal_schedules(kernel, schedule, symbolic):
    expected = A.cumsum(0) if kernel is PREFIX_SUMS else None
    check(kernel, A, expected=expected, schedule=schedule, symbolic=symbolic)


def test_the_schedule_is_what_runs():
    lowered = text(PREFIX_SUMS, tiled)
    loops = ["i.outer in range(4)", "j.outer in parallel(3)", "i.inner in range(2)", "j.inner in vectorized(4)"]
    assert [line.strip()[4:-1] for line in lowered.splitlines() if "for " in line] == loops
    assert "in unrolled(7)" in text(nest("for i in unroll(n): c[i, 0] = 1"))


def test_axes_are_in_tvms_order():
    kernel = nest(
        "for i in range(n):", "  for j in range(m): pass", "  for k in range(2, m): pass", "for z in range(1): pass"
    )
    axes = declare(kernel, [A])[1][0].op.axis
    assert [(x.name, int(x.dom.min), int(x.dom.extent)) for x in axes] == [
        ("z", 0, 1),
        ("i", 0, 7),
        ("k", 2, 8),
        ("j", 0, 10),
    ]


def test_a_fused_loop_of_any_sizes_is_parallel():
    kernel = two_loops("c[i, j] += a[i, j]", "n - 8", "m - 12")  # a product of two negative extents is positive
    for a in (A, integers(11, 14)):
        check(kernel, a, schedule=lambda stage, i, j: stage.parallel(fused(stage, i, j)[0]), symbolic=True)


@pytest.mark.parametrize(
    ("kernel", "schedule", "kind", "message"),
    [
        (PREFIX_SUMS, lambda s, i, j: s.parallel(i), "data-race", "i=0 writes c[0, 0], which i=1 reads"),
        (two_loops("c[i, 0] = a[i, j]"), lambda s, i, j: s.vectorize(j), "data-race", "j=0 and j=1 both write c[0, 0]"),
        (WAVE, lambda s, i, j: bound(s, tx=s.fuse(i, j)), "data-race", "i.j.fused=1 writes c[1, 1], which i.j.fused=9"),
        (
            WAVE,
            lambda s, i, j: s.reorder(j, i),
            "broken-dependence",
            "(i=1, j=1) writes c[1, 1] before (i=2, j=0) reads",
        ),
        (WAVE, lambda s, i, j: s.tile(i, j, 2, 2), "broken-dependence", "order i.outer, j.outer, i.inner, j.inner"),
        (two_loops("c[0, 0] += a[i, j]"), lambda s, i, j: s.reorder(j, i), "broken-dependence", "reduce(...)"),
        (nest("t = 0", "for i in parallel(n):", "  t = a[i, 0]", "  c[i, 0] = t"), None, "data-race", "both write t"),
    ],
)
def test_a_broken_dependence_is_shown(kernel, schedule, kind, message):
    with pytest.raises(tex.TexError) as caught:
        compiled(kernel, A, schedule=schedule)
    assert (caught.value.kind, message in str(caught.value)) == (kind, True), caught.value
    assert any(word in str(caught.value.at) for word in ("parallel", "vectorize", "bind", "reorder", "tile"))


@pytest.mark.parametrize("primitive", ["fuse", "reorder", "tile"])
def test_an_imperfect_nest_is_refused_at_once(primitive):
    (c,) = declare(nest("for i in range(n):", "  c[i, 0] = 1", "  for j in range(m): c[i, j] += 1"), [A])[1]
    stage, (i, j) = te.create_schedule(c.op)[c], c.op.axis
    with pytest.raises(tex.TexError, match=r"(?s)not a perfect nest.*c\[i, 0\] = 1"):
        getattr(stage, primitive)(j, i, *[2, 2] * (primitive == "tile"))
    assert stage.leaf_iter_vars == [i, j]
    with pytest.raises(tex.TexError, match="is a hybrid kernel"):
        stage.compute_inline()


def test_reduce_loops_may_be_reordered_but_not_shared():
    total = nest("for i in reduce(n):", "  for j in reduce(m): c[0, 0] += a[i, j]")
    check(total, A, schedule=lambda stage, i, j: stage.tile(i, j, 2, 3))
    with pytest.raises(tex.TexError, match=r"both write c\[0, 0\]"):
        compiled(total, A, schedule=lambda stage, i, j: stage.parallel(i))
    seen = nest("for i in reduce(n):", "  for j in reduce(m):", "    c[0, 0] += a[i, j]", "    c[i, j] += c[0, 0]")
    with pytest.raises(tex.TexError, match="swaps them"):
        compiled(seen, A, schedule=lambda stage, i, j: stage.reorder(j, i))


def test_an_assertion_about_sizes_can_rule_out_a_race():
    shift = "for j in parallel(3): c[0, j + n] = c[0, j] + a[0, j]"
    check(nest("assert n >= 3", shift), A, symbolic=True)
    with pytest.raises(tex.TexError, match="when n0=1"):
        check(nest(shift), A, symbolic=True)


def test_a_hint_that_would_race_keeps_the_order():
    lines = "for i in parallel(1, n):", "  for j in vectorize(m): c[i, j] = c[i - 1, j] + a[i, j]"
    with pytest.warns(TexWarning, match="i of f keeps its order: i=1 writes"):
        assert "vectorized" in (lowered := text(nest(*lines, marks_are_hints=True)))
    assert "parallel" not in lowered
    with pytest.raises(tex.TexError, match="cannot run i of f in parallel"):
        compiled(nest(*lines), A)


def test_each_lane_has_its_own_scalars_and_branches():
    kernel = nest(
        "for j in vectorize(m):",
        "  best, at = a[0, j], 0",
        "  for i in range(1, n):",
        "    if a[i, j] > best:",
        "      best = a[i, j]",
        "      at = i",
        "    else:",
        "      c[i, j] = 1",
        "  c[0, j] = at",
    )
    check(kernel, A)
    np.testing.assert_array_equal(kernel(A)[0], A.argmax(0))


# Blocks and threads

ON_DEVICES = {
    "threads beside threads": [
        "S = allocate((10,), a.dtype, 'shared')",
        "L = allocate((10,), a.dtype, 'local')",
        "for i in bind('threadIdx.x', 10): S[i] = a[0, i]",
        "for i in bind('threadIdx.x', 8): L[i] = a[1, i]",
        "for i in bind('threadIdx.x', 9): c[0, i] = S[9 - i] + L[i]",
    ],
    "scratch outside the loop": [
        "total = allocate((1,), a.dtype, 'local')",
        "for i in bind('threadIdx.x', n):",
        "  total[0] = 0",
        "  for k in const_range(3): total[0] += a[i, k]",
        "  c[i, 0] = total[0]",
    ],
    "a tree in each block": [
        "for b in bind('blockIdx.x', n):",
        "  S = allocate((16,), a.dtype)",
        "  for t in bind('threadIdx.x', m): S[t] = a[b, t]",
        "  for t in bind('threadIdx.x', 8): S[t] += S[t + 8]",
        "  if a[b, 0] > 0:",
        "    for t in bind('threadIdx.x', 4): S[t] += S[t + 4]",
        "  c[b, 0] = S[0] + S[1] + S[2] + S[3]",
        "  for t in bind('threadIdx.x', 3): c[b, t + 1] = c[b, 0] * t",
    ],
    "a launch for each row": [
        "first = a[0, 0] * 2",
        "for i in range(1, n):",
        "  for j in bind('blockIdx.x', m - i): c[i, j] = c[i - 1, j + 1] + a[i, j] + first",
        "c[0, 0] = c[n - 1, 0]",
    ],
    "a barrier for each row": [
        "for i in range(1, n):",
        "  for j in bind('threadIdx.x', m - i): c[i, j] = c[i - 1, j + 1] + a[i, j]",
    ],
    "ragged rows": [
        "for i in bind('threadIdx.y', n):",
        "  for k in range(abs(a[i, 0])):",
        "    for v in bind('vthread', 2):",
        "      for j in bind('threadIdx.x', 5): c[i, j * 2 + v] += k",
    ],
}


@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize("name", ON_DEVICES)
@pytest.mark.thorough
def test_bound_loops_mean_what_they_do_in_order(name, target):
    check(nest(*ON_DEVICES[name]), A, target=target, symbolic=name.startswith("a launch"))


@pytest.mark.parametrize("target", DEVICES)
def test_threads_wait_only_for_what_they_exchange(target):
    kernel = nest(
        "for i in bind('blockIdx.x', n):",
        "  row = allocate((m,), a.dtype, 'shared')",
        "  for j in bind('threadIdx.x', m): c[i, j] = a[i, j]",
        "  for j in bind('threadIdx.x', m): row[j] = c[i, j] * 2",
        "  for j in bind('threadIdx.x', m): c[i, j] += row[m - 1 - j]",
    )
    check(kernel, A, expected=A + 2 * A[:, ::-1], target=target)
    assert [x.strip() for x in text(kernel).split("\n") if "barrier" in x] == ["barrier()  # for row"]


@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.thorough
def test_binding_by_schedule(target):
    def schedule(stage, i, j):
        outer, inner = stage.split(j, 4)
        stage.reorder(outer, inner, i)
        bound(stage, bx=outer, tx=inner)

    check(PREFIX_SUMS, A, expected=A.cumsum(0), target=target, schedule=schedule, symbolic=True)
    two_nests = nest(
        "for k in range(m): c[0, k] = k", "for i in range(1, n):", "  for j in range(i): c[i, j] = c[0, i]"
    )
    check(two_nests, A, target=target, schedule=lambda stage, i, j, k: (bound(stage, bx=i, tx=j), bound(stage, tx=k)))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            [
                "L = allocate((10,), a.dtype, 'local')",
                *ON_DEVICES["threads beside threads"][3:4],
                "for t in bind('threadIdx.x', 8): c[0, t] = L[7 - t]",
            ],
            r"i=0 writes L\[0\], which t=7 reads; but each thread has its own L",
        ),
        (["t = 0", "for i in bind('threadIdx.x', n): t += a[i, 0]", "c[0, 0] = t"], "each thread has its own t"),
        (
            ["for y in bind('blockIdx.y', n):", "  for x in bind('blockIdx.x', 2): c[y, x] = x", "  c[y, 2] = c[y, 1]"],
            "blocks cannot wait for each other",
        ),
        (["for i in bind('threadIdx.x', n):", "  for j in bind('threadIdx.x', m): c[i, j] = 1"], "already runs a loop"),
        (["for i in bind('threadIdx.x', a[0, 0]): c[0, i] = 1"], "not known at the launch"),
        (
            [
                "for i in bind('threadIdx.y', n):",
                "  for k in range(i):",
                "    for j in bind('threadIdx.x', 2): c[i, j + k] += 1",
            ],
            "differs from thread to thread",
        ),
        (["for i in range(n): c[i, 0] = 1"], "no loop bound to a block or a thread"),
    ],
)
def test_what_a_device_cannot_do_is_refused(lines, message):
    with pytest.raises(tex.TexError, match=message):
        compiled(nest(*lines), A, target="cuda")

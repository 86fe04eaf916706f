"""What a newcomer is told of the mistakes in a first GPU schedule, and how that schedule prints."""

import re

import pytest

import tex
from tests.support.running import refused
from tex import te, topi

BLOCK, THREAD = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")


def doubled(*shape):
    A = te.placeholder(shape, name="A")
    B = te.compute(shape, lambda *i: A[i] * 2, name="B")
    return A, B, te.create_schedule(B.op)


def test_a_stage_is_found_by_the_name_that_advice_gives_it():
    A, B, s = doubled(8, 32)
    Copy = s.cache_read(A, "shared", [B])
    s[B].bind(B.op.axis[0], BLOCK)
    with refused("wrong-scope", re.escape('s["A.shared"].compute_at(')):
        tex.build(s, [A, B], "opencl")
    assert s["A.shared"] is s[Copy]
    with refused("unknown-name", "A.shared names the tensor that cache_read or cache_write returned"):
        s[A.shared]
    with refused("not-in-schedule", "cache_read or cache_write returned.*did you mean 'A.shared'"):
        s["A.share"]
    s.cache_read(A, "shared", [Copy])
    with refused("bad-schedule", "2 stages are named"):
        s["A.shared"]


def test_a_tag_is_not_a_thread_axis():
    _, B, s = doubled(8)
    with refused("bad-schedule", re.escape('te.thread_axis("blockIdx.y")')):
        s[B].bind(B.op.axis[0], "blockIdx.y")


@pytest.mark.parametrize(
    ("shape", "target", "kind", "line"),
    [
        ((8, 4, 32), None, "bound-on-cpu", "BLOCK"),
        ((8, 4, 2048), "cuda", "launch-limit", "THREAD"),
        ((8, 64, 32), "cuda", "launch-limit", "threadIdx.y"),
    ],
)
def test_the_bind_is_blamed(shape, target, kind, line):
    A, B, s = doubled(*shape)
    s[B].bind(B.op.axis[0], BLOCK)
    s[B].bind(B.op.axis[1], te.thread_axis("threadIdx.y"))
    s[B].bind(B.op.axis[2], THREAD)
    with pytest.raises(tex.TexError, match=rf"at: .*bind\(.*{line}") as caught:
        tex.build(s, [A, B], target)
    assert caught.value.kind == kind
    assert "llvm" not in str(caught.value)


def test_a_late_cache_write_is_told_to_come_first():
    A, B, s = doubled(64)
    Own = s.cache_write(B, "local")
    s[Own].compute_at(s[B], s[B].split(B.op.axis[0], 4)[0])
    s.cache_write(B, "shared")
    with refused("axis-replaced", "call cache_write before scheduling B"):
        tex.lower(s, [A, B])


def test_a_jitted_function_has_a_report():
    A, B, _ = doubled(64, 128)
    assert tex.jit(A, B, "hip").report()[0].global_bytes == 2 * 64 * 128 * 4
    with refused("bad-argument", "runs on the CPU"):
        tex.jit(A, B).report()


def test_a_tile_that_does_not_divide_prints_in_lines_that_can_be_read():
    X = te.placeholder((10, 27, 45), name="X")
    Padded = topi.nn.pad(X, (0, 1, 1))
    Y = te.compute(X.shape, lambda c, y, x: Padded[c, y, x] + Padded[c, y + 2, x + 2], name="Y")
    s = te.create_schedule(Y.op)
    (c, own), (y, x, *inner) = s[Y].split(Y.op.axis[0], 4), s[Y].tile(*Y.op.axis[1:], 8, 32)
    s[Y].reorder(c, y, x, own, *inner)
    for loop, direction in zip((c, y, x), "zyx", strict=True):
        s[Y].bind(loop, te.thread_axis(f"blockIdx.{direction}"))
    s[Padded].compute_at(s[Y], x)
    rest = s[Padded].fuse(*Padded.op.axis)
    for count, direction in zip((8, 8, 2), "xyz", strict=True):
        rest, part = s[Padded].split(rest, count)
        s[Padded].bind(part, te.thread_axis(f"threadIdx.{direction}"))
    text = str(tex.lower(s, [X, Y]))
    assert ":=" not in text
    assert text.count(" t = ") == 1
    assert max(len(line.strip()) for line in text.splitlines()) <= 200
    compile(re.sub(r"(?<=\w)\.(?=[a-z])", "_", text), "lowered", "exec")  # it is still Python

"""float16 on a GPU needs no _Float16 of the host's compiler, which GCC 11 lacks."""

import numpy as np
import pytest

import tex
from tests.support.running import check, on_gpus, spread
from tex import te


@pytest.fixture(autouse=True)
def _without_float16(monkeypatch):
    monkeypatch.setenv("TEX_CC", "cc -D_Float16=_Float16_is_unknown")


@on_gpus
@pytest.mark.thorough
def test_arrays_temporaries_and_scalars(target):
    A, factor = te.placeholder((5,), "float16", "A"), te.var("factor", "float16")
    B = te.compute((5,), lambda i: A[i] * factor, name="B")
    C = te.compute((5,), lambda i: B[4 - i], name="C")
    s = te.create_schedule(C.op)
    for x in (B, C):
        spread(s[x], x.op.axis[0], target)
    a = np.arange(5, dtype="float16")
    check(s, [A, factor, C], [a, 0.1], a[::-1] * np.float16(0.1), target=target)


def test_the_host_rounds_as_numpy_does():
    x, got = te.var("x", "float16"), []
    tex.register_func("tests.keep_half", got.append, override=True)
    Out = te.extern((1,), [], lambda ins, outs: tex.tir.call_packed("tests.keep_half", x), dtype="float16")
    func, out = tex.build(te.create_schedule(Out.op), [x, Out], "cuda"), tex.nd.empty(1, "float16", tex.cuda())
    below = np.r_[0:0x7BFF:61, 0x3FF, 0x400, 0x3BFF, 0x7BFE].astype("uint16")
    low, high = (bits.view("float16").astype("float64") for bits in (below, below + 1))
    ties = (low + high) / 2
    values = np.r_[low, high, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -0.0, -np.inf, np.nan]
    for value in values:
        func(value, out)
    np.testing.assert_array_equal(got, values.astype("float16"))
    np.testing.assert_array_equal(np.signbit(got), np.signbit(values))


def test_a_packed_function_is_given_the_value_of_a_bfloat16():
    x, got = te.var("x", "bfloat16"), []
    tex.register_func("tests.keep_bfloat", got.append, override=True)
    Out = te.extern((1,), [], lambda ins, outs: tex.tir.call_packed("tests.keep_bfloat", x), dtype="float32")
    tex.build(te.create_schedule(Out.op), [x, Out])(1.5, np.empty(1, "float32"))
    assert got == [1.5]

"""A value that several rules need at one place is computed once, and is not stored for that."""

from tex import te, topi
from tex.autoschedule.common.graph import inline_cheap_stages
from tex.autoschedule.common.plan import Plan


def test_an_epilogue_may_use_its_value_twice():
    A, B = te.placeholder((1, 8, 8)), te.placeholder((8, 8))
    scaled = (topi.einsum("bik,kj->bij", A, B) * 3 - A * 2 + 1) / 7
    shifted = scaled + 2
    out = shifted * topi.erf(shifted)
    assert len(inline_cheap_stages(Plan([out.op]))) == 2

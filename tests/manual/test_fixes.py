"""Every refusal says how to fix it, and the commonest ones point at the right line."""

import ast
import itertools
import sys
from types import ModuleType

import numpy as np
import pytest

import tex
from tests.support import ROOT
from tests.support.running import refused
from tex import te


def may_be_empty(x):
    if isinstance(x, ast.IfExp):
        return may_be_empty(x.body) or may_be_empty(x.orelse)
    if isinstance(x, ast.Call):
        return getattr(x.func, "id", "") == "did_you_mean" or any(map(may_be_empty, x.args))
    return isinstance(x, ast.Constant) and x.value == ""


def default_fix(parameters):
    pairs = [*zip(parameters.args[::-1], parameters.defaults[::-1], strict=False)]
    pairs += zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
    return next((default for x, default in pairs if x.arg == "fix"), None)


def test_every_refusal_in_the_source_has_a_fix():
    sources = {path: path.read_text("utf-8") for path in (ROOT / "tex").rglob("*.py")}
    nodes = [(path, x) for path, text in sources.items() if "Error" in text for x in ast.walk(ast.parse(text))]
    bases = {x.name: {ast.unparse(base) for base in x.bases} for _, x in nodes if isinstance(x, ast.ClassDef)}
    classes = {"TexError"}
    while more := {name for name in bases.keys() - classes if bases[name] & classes}:
        classes |= more
    assert {"ScheduleError", "WorkerTimedOut"} < classes

    lacking = []
    for path, x in nodes:
        if isinstance(x, ast.Call) and getattr(x.func, "id", None) in classes - {"InternalError"}:
            fixes = [word.value for word in x.keywords if word.arg == "fix"]
        elif isinstance(x, ast.FunctionDef) and x.name != "__init__" and may_be_empty(default_fix(x.args)):
            fixes = []  # a helper that lets its callers leave the fix out
        else:
            continue
        if not fixes or may_be_empty(fixes[0]):
            lacking.append(f"{path.relative_to(ROOT)}:{x.lineno}")
    assert lacking == []
    assert "fix: report it" in str(tex.errors.InternalError("a fault"))


def blur(n, margin, taps):
    A = te.placeholder((n,), name="A")
    Padded = te.compute(
        (n + margin,), lambda x: te.if_then_else(te.all(x >= margin, x < n + margin), A[x - margin], 0.0), name="Padded"
    )
    k = te.reduce_axis((0, taps), name="k")
    B = te.compute((n + 2 * margin - taps + 1,), lambda x: te.sum(Padded[x + k], axis=k), name="B")
    return tex.build(te.create_schedule(B.op), [A, B, *(x for x in (margin, taps) if not isinstance(x, int))])


def assert_blames_the_padding(error):
    assert "Padded = te.compute(" in str(error.at)
    assert "declare Padded with room for its padding" in error.fix
    assert len(str(error)) - len(error.at.filename) < 350


def test_a_padded_tensor_that_is_too_small_is_blamed_where_it_is_declared(tmp_path):
    with refused("read-out-of-bounds") as caught:
        blur(8, 1, 3)
    assert_blames_the_padding(caught.value)

    built, cached = (blur(*map(te.var, ["n", "margin", "taps"])) for _ in range(2))
    built.export_library(tmp_path / "blur.so")
    a, b = np.ones(8, "float32"), np.empty(8, "float32")
    for func in built, cached, tex.runtime.load_module(tmp_path / "blur.so"):
        with refused("argument-mismatch", "margin = 1") as caught:
            func(a, b, 1, 3)
        assert_blames_the_padding(caught.value)
        func(a, b[:6], 0, 3)
        np.testing.assert_array_equal(b[:6], 3)


@pytest.mark.parametrize("tests_indices", [False, True])
def test_a_call_that_does_not_fit_says_what_to_pass(tests_indices):
    A, Key = te.placeholder((4,), name="A"), te.placeholder((3,), "int32", name="Key")
    B = te.compute((3,), lambda i: A[Key[i]] if tests_indices else A[i] + Key[i], name="B")
    func = tex.build(te.create_schedule(B.op), [A, Key, B])
    a, key, b = np.ones(4, "float32"), np.zeros(3, "int32"), np.empty(3, "float32")
    for args, fix in [
        ((a, key), "pass A, Key, B, as they were listed for tex.build; an output is an array that you pass too"),
        ((a, key, b, b), "pass A, Key, B, as they were listed for tex.build"),
        ((b, key, a), "pass the arguments in that order, each with its dtype and its shape"),
        ((key, a, b), "convert it with astype, or check the order of the arguments"),
        ((np.ones(8, "float32")[::2], key, b), "pass a contiguous copy"),
        ((a, key, a[:3]), "give it an array of its own"),
    ]:
        with refused("argument-mismatch") as caught:
            func(*args)
        assert caught.value.fix == fix


def test_the_axes_after_rfactor_explain_themselves():
    A = te.placeholder((4, 5, 6), name="A")
    c, d = te.reduce_axis((0, 5), "c"), te.reduce_axis((0, 6), "d")
    B = te.compute((4,), lambda i: te.sum(A[i, c, d], axis=[c, d]), name="B")
    s = te.create_schedule(B.op)
    Parts = s.rfactor(B, c)
    s.cache_read(A, "local", [Parts])
    loops = (
        r"s\[.B.rf.\].op has axis \[c, i\] and reduce_axis \[d\]; s\[B\].op has axis \[ax0\] and reduce_axis \[c.v\]"
    )
    with refused("reduction-moved", loops):
        _, _ = s[B].op.reduce_axis
    with refused("reduction-moved", loops):
        _, _, *_ = s[Parts].op.reduce_axis
    with pytest.raises(ValueError, match=r"the axes of B.rf are now \[c, i\]"):
        (_,) = Parts.op.axis
    with pytest.raises(IndexError, match=loops):
        s[B].op.reduce_axis[1]
    first, *_ = s[Parts].op.axis
    _, _, last = itertools.chain(s[Parts].op.axis, s[Parts].op.reduce_axis)
    assert (first.name, last.name) == ("c", "d")


def test_a_line_is_quoted_while_ipython_is_only_half_there(monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", ModuleType("IPython"))
    assert "user_line()" in str(tex.errors.user_line())

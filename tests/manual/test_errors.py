"""The examples in docs/errors.md fail and work as it says, and diagnostics explain themselves."""

import linecache
import operator
import os
import pickle
import re
import sys
import warnings
from contextlib import contextmanager
from typing import get_args
from unittest import mock

import numpy as np
import pytest

import tex
from tests.support import ROOT
from tex import te, tir
from tex.errors import Kind, TexWarning
from tex.tir.symbolic import FOR_TENSORS

PAGE = (ROOT / "docs" / "errors.md").read_text("utf-8")
PREAMBLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
ENTRIES = dict(re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))
KINDS = [kind for kind in get_args(Kind) if kind != "internal"]


def example(kind, sign):
    """One side of an entry's diff."""
    lines = re.search(r"```diff\n(.*?)```", ENTRIES[kind], re.DOTALL)[1].splitlines()
    return "\n".join(line[2:] for line in lines if line[0] in (" ", sign))


@contextmanager
def _own_extras():
    """An example may pretend that one is missing."""
    before = dict(sys.modules)
    try:
        yield
    finally:
        for name in [name for name, module in sys.modules.items() if module is None]:
            del sys.modules[name]
            sys.modules.update({name: before[name]} if name in before else {})


def run(code):
    """Run the preamble and `code` as a notebook runs a cell: from no file, with the source in `linecache`."""
    source = PREAMBLE + code + "\n"
    cell = {"<cell>": (len(source), None, source.splitlines(keepends=True), "<cell>")}
    with mock.patch.dict(linecache.cache, cell), mock.patch.dict(os.environ), _own_extras():
        exec(compile(source, "<cell>", "exec"), {"tir": tir})


def refusal(code):
    """The error that `code` raises, which must quote a line of the cell."""
    with pytest.raises(tex.TexError) as caught:
        run(code)
    error = caught.value
    line = (PREAMBLE + code).splitlines()[error.at.line - 1]
    assert f"at:  <cell>:{error.at.line}: {line.strip()}" in str(error)
    return error


def test_every_kind_has_an_entry():
    assert sorted(ENTRIES) == sorted(get_args(Kind))


@pytest.mark.parametrize("kind", KINDS)
def test_the_failing_example_raises_its_kind(kind):
    error = refusal(example(kind, "-"))
    assert error.kind == kind
    assert str(error).endswith(f"see: docs/errors.md#{kind}")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.kind, copy.at) == (type(error), str(error), kind, error.at)


@pytest.mark.parametrize("kind", KINDS)
def test_the_mended_example_works(kind):
    run(example(kind, "+"))


def test_the_page_opens_with_a_real_message():
    shown = re.search(r"```text\n(.*?)\n```", PAGE, re.DOTALL)[1]
    assert re.sub(r"<cell>:\d+", "rows.py:12", str(refusal(example("reduction-race", "-")))) == shown


def test_a_bare_error_is_just_its_text():
    error = tex.TexError("text")
    assert (str(error), error.kind, error.at) == ("text", None, None)


@pytest.mark.parametrize(
    ("schedule", "clash"),
    [
        ("s[C].vectorize(k)", "k=0 and k=1 both update C[0]"),
        ("s[C].bind(k, block)", "k=0 and k=1 both update C[0]"),
        ("s[C].parallel(s[C].split(k, 3)[0])", "k.outer=0 and k.outer=1 both update C[0]"),
        ("s[C].parallel(s[C].fuse(i, k))", "i.k.fused=0 and i.k.fused=1 both update C[0]"),
        ("s[C].reorder(k, i); s[C].parallel(s[C].fuse(k, i))", "k.i.fused=0 and k.i.fused=8 both update C[0]"),
    ],
)
def test_a_race_has_a_counterexample_and_can_still_be_drawn(schedule, clash):
    error = refusal(f"{schedule}\ntex.build(s, [A, C])")
    assert clash in error.why
    assert schedule in str(error)
    with pytest.warns(TexWarning, match=re.escape(clash)):
        run(f"{schedule}\ntex.lower(s, [A, C])")


def test_a_counterexample_starts_where_its_axis_does():
    r = te.reduce_axis((2, te.var("n")), name="r")
    Total = te.compute((), lambda: te.sum(r, axis=r), name="Total")
    s = te.create_schedule(Total.op)
    s[Total].parallel(r)
    with pytest.warns(TexWarning, match=re.escape("r=2 and r=3 both update Total[()]")):
        tex.lower(s)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("A[0, 0] + None", "cannot combine `A[0, 0]` with None"),
        ("'a' < A[0, 0]", "with this str"),
        ("A[0, 0] * np.ones(3)", "te.placeholder"),
        ("round(A[0, 0])", "not a Python number"),
        ("sum(A[0, k])", "use te.sum"),
        ("te.compute((8,), lambda j: np.ones(8)[j + 1])", "must be an argument: write def f(x, w)"),
        ("te.sum(A, 1)", "use topi.sum(A, axis=1)"),
        ("te.exp(A)", "topi's functions take whole tensors"),
        ("tex.jit([A], te.compute((8,), lambda j: A[j, -1]))", "negative indices do not wrap"),
        ("len(A)", "A.shape[0]"),
        ("tir.Var('x')", "Var needs its dtype"),
        ("C.op.output('a')", "no output 'a'"),
        ("te.placeholder(None, name='P')", "an extent of P must be an integer"),
        ("te.compute((8,), lambda j: j, attrs=3)", "must be a dict"),
        ("te.compute((8,), lambda j: A[i, j], name='D')", "D uses the axis i"),
        ("te.compute((8,), lambda j: te.sum(A[j, k], axis=k, init=A[j, k]), name='D')", "D uses the axis k"),
        ("te.comm_reducer(1, 2)", "must both be functions"),
        ("te.comm_reducer(lambda a: a, lambda t: 0)", "fcombine of reduce must take 2 argument(s)"),
        ("te.comm_reducer(te.max, lambda: 0)(A[0, k], axis=k)", "fidentity of reduce must take 1 argument(s)"),
        ("te.comm_reducer(lambda a, b: te.min(a + b, A[0, 1]), lambda t: 0)(A[0, k], axis=k)", "reduce uses A[0, 1]"),
        ("te.comm_reducer(te.max, lambda t: A[0, 1])(A[0, k], axis=k)", "reduce uses A[0, 1]"),
        ("te.comm_reducer(lambda a, b: a + b * k, lambda t: 0)(A[0, k], axis=k)", "reduce uses k"),
        ("s[C].split(i, 2.5)", "must be a whole number, not 2.5"),
        ("s[B].tile(y, x, 4.0, np.float32(1.5))", "must be a whole number, not 1.5"),
        ("s[C].split(i, '4')", "the size of a split of i must be an integer"),
        ("s[C].split(i, k)", "known before the kernel runs"),
        ("s[C].reorder([k, i])", "*axes"),
        ("s[C].unroll(te.reduce_axis((0, 8), 'k'))", "only shares its name"),
        ("s.cache_write(C, 'local'); s[C].op.reduce_axis[0]", "moved its reduction to C.local"),
    ],
)
def test_plain_misuse_is_explained(code, words):
    assert words in str(refusal(code))


@pytest.mark.parametrize(
    ("code", "expected", "words"),
    [
        ("np.exp(A[0, 0])", TypeError, "use te.exp("),
        ("np.maximum(0, A[0, 0])", TypeError, "use te.max("),
        ("np.arctan(A)", TypeError, "use te.atan("),
        ("np.cbrt(k)", TypeError, "the functions of tex.te"),
        ("te.compute((8,), lambda j: A[j[0], 0])", TypeError, "`j` is one number"),
        ("A[0, 0].exp()", AttributeError, "use te.exp("),
        ("(A[0, 0] + 1).sqrt()", AttributeError, "use te.sqrt("),
        ("A[0, 0].relu()", AttributeError, "te.max(x[i], 0) for an element"),
        ("te.where", AttributeError, "use te.if_then_else("),
        ("te.mean", AttributeError, "topi.mean(x, axis=1)"),
        ("te.relu", AttributeError, "topi.nn.relu(x)"),
        ("te.sum(A[0, k], dim=k)", TypeError, "te.sum(..., axis=k)"),
        ("A.sum(1)", AttributeError, "use topi.sum(A, axis=1)"),
        ("A.size(0)", AttributeError, "use A.shape[0]"),
        ("A.T", AttributeError, "use topi.transpose(A)"),
        ("C.split(i, 2)", AttributeError, "s[C].split("),
        ("k.as_type('float32')", AttributeError, "did you mean 'astype'?"),
        ("A.shpae", AttributeError, "did you mean 'shape'?"),
        ("s[C].vectorise(i)", AttributeError, "did you mean 'vectorize'?"),
        ("s.cache_raed(A, 'local', [B])", AttributeError, "did you mean 'cache_read'?"),
    ],
)
def test_some_refusals_are_also_what_python_expects(code, expected, words):
    error = refusal(code)
    assert isinstance(error, expected)
    assert words in str(error)


@pytest.mark.parametrize(
    "name",
    "add sub mul floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne".split(),  # noqa: SIM905
)
def test_numpy_scalars_count_as_pythons(name):
    x, apply = te.var("x"), getattr(operator, name)
    assert apply(np.int64(3), x) is apply(3, x)


def test_python_still_compares_and_repeats():
    x = te.var("x")
    assert x not in [None, "x", [x]]
    assert [0] * te.const(2) == [0, 0]
    assert round(te.const(2.5, "float32")) == 2
    assert np.zeros(te.const(2)).shape == np.zeros([te.const(2)]).shape == (2,)
    assert str(np.prod([x, x + 1])) == "x * (x + 1)"
    assert (np.float32(1) / x).dtype == (np.float32(1) * te.placeholder((2,))).dtype == "float32"
    assert (x + np.float32(1)).dtype == "float32"


@pytest.mark.parametrize(
    "mistake",
    [
        "s[B].tile(y, x, 2, 0)",
        "s[B].tile(y, y, 2, 2)",
        "s[B].reorder(x, y, i)",
        "s[B].fuse(y, x, k)",
        "s[B].bind(y, x)",
        "s[B].compute_at(s[C], y)",
        "s[C].compute_inline()",
        "s.cache_read(A, 'local', [B, C])",
        "s.cache_write(C, 'locla')",
        "s.rfactor(C, k, 2)",
    ],
)
def test_a_failed_primitive_changes_nothing(mistake):
    names = {}
    exec(PREAMBLE, names)
    before = str(tex.lower(names["s"]))
    with pytest.raises(tex.TexError):
        exec(mistake, names)
    assert str(tex.lower(names["s"])) == before


def test_the_advice_for_whole_tensors_runs():
    x, y = te.placeholder((1, 1), name="x"), te.placeholder((1, 1), name="y")
    names = {"topi": tex.topi, "x": x, "y": y, "shape": (1,), "low": 0, "high": 1, "condition": x > 0, "a": x, "b": y}
    for spelling in set(FOR_TENSORS.values()):
        assert isinstance(eval(spelling.format(x="x"), names), te.Tensor | tir.IntImm | int), spelling


def test_a_sum_with_a_plain_integer_adds_it_and_warns():
    x = te.placeholder((4,), name="x")
    with pytest.warns(TexWarning, match=r"te.sum\(x\[0\], 1\) only adds 1.*reduce_axis"):
        assert te.sum(x[0], 1) is x[0] + 1
    with warnings.catch_warnings(action="error"):
        assert te.sum(x[0], 1.0) is x[0] + 1
        assert isinstance(te.max(x[0], 0), tir.Max)

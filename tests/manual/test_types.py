"""A user's program keeps its types: mypy passes it, and knows what each step gives."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.thorough

# It also runs. A line that ends in a comment is a mistake, which mypy must report under that code.
PROGRAM = """
from typing import TYPE_CHECKING, assert_type

import tex
from tex import te, tir, topi
from tex.graph.jit import Jitted
from tex.te import Schedule, Stage, Tensor
from tex.tir import IterVar, PrimExpr

n = assert_type(te.var("n"), tir.Var)
A = assert_type(te.placeholder((n, 8), name="A"), Tensor)
k = assert_type(te.reduce_axis((0, 8)), IterVar)
for element in A[0, 1], A[0][1], 2 * A[0, k] - 1, te.exp(A[0, 0]).astype("int8"), A[0, 0] < n, te.max(n, 1):
    assert_type(element, PrimExpr)
for whole in A + A, 1 - A, -A, A.astype("int8"), topi.add(1, A), topi.exp(A), topi.sum(A, 1), topi.cast(A, "int8"):
    assert_type(whole, Tensor)
assert_type(topi.add(n, 1), PrimExpr)
assert_type(topi.split(A, 2, axis=1), list[Tensor])
assert_type(topi.nn.relu(topi.nn.dense(A, A)), Tensor)

B = assert_type(te.compute((n,), lambda i: te.sum(A[i, k] * A[i, k], axis=k)), Tensor)
both = te.comm_reducer(lambda x, y: (x[0] + y[0], x[1] * y[1]), lambda a, b: (0, 1))
Sum, Product = assert_type(te.compute((n,), lambda i: both((A[i, k], A[i, k]), axis=k)), tuple[Tensor, ...])
assert_type(te.gradient(B, [A]), list[Tensor])
assert_type(te.extern(A.shape, [A], lambda ins, outs: tir.call_packed("f", *ins, *outs)), Tensor)
state, first = te.placeholder((n, 8)), te.compute((1, 8), lambda _, j: A[0, j])
assert_type(te.scan(first, te.compute((n, 8), lambda t, j: state[t - 1, j] + A[t, j]), state), Tensor)

s = assert_type(te.create_schedule(B.op), Schedule)
assert_type(s[B], Stage)
local = assert_type(s.cache_write(B, "local"), Tensor)
assert_type(s.cache_read(A, "local", [local]), Tensor)
assert_type(s.rfactor(local, s[local].op.reduce_axis[0]), Tensor)
outer, inner = assert_type(s[B].split(B.op.axis[0], factor=4), tuple[IterVar, IterVar])
assert_type(s[B].fuse(outer, inner), IterVar)
assert_type(te.create_schedule(Sum.op).cache_write([Sum, Product], "local"), list[Tensor])
assert_type(tex.lower(s, [A, B]), tex.IRModule)
assert_type(tex.build(s, [A, B]), tex.runtime.Module)
assert_type(tex.jit([A], B), Jitted)
assert_type(tex.nd.empty((2,)), tex.nd.NDArray)

if TYPE_CHECKING:
    s[B].split(B, factor=4)  # arg-type
    s[B].paralel(outer)  # attr-defined
    s.cache_read(A, "local", ["B"])  # list-item
    te.placehodler((n,))  # attr-defined
"""


def test_mypy_knows_the_types_of_a_program(tmp_path):
    pytest.importorskip("mypy")
    exec(PROGRAM, {})
    _, readme = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    lessons = {f"lesson{x.stem}": x.read_text("utf-8") for x in (ROOT / "tutorials").glob("0[1-4]_*.py")}
    for name, text in {"program": PROGRAM, "readme": readme, **lessons}.items():
        (tmp_path / f"{name}.py").write_text(f"{text}\n# mypy: allow-untyped-defs, allow-untyped-calls\n", "utf-8")
    command = [sys.executable, "-m", "mypy", *tmp_path.iterdir()]  # with the settings, and so the cache, of `make lint`
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    reported = re.findall(r"(\w+)\.py:(\d+): error: .*\[([\w-]+)\]", done.stdout)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert reported == [("program", str(n), x.split("  # ")[1]) for n, x in lines if "  # " in x], done.stdout

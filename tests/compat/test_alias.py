"""`python -m tex.compat` runs a program as Python does, and in it `tvm` is tex."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tex

RUNNER = ["-m", "tex.compat"]


@pytest.fixture
def python(tmp_path):
    def run(*words, files=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        env = {**os.environ, "PYTHONPATH": str(Path(tex.__file__).parent.parent)}
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


INTROSPECTION = """
import atexit, pickle, sys
import neighbour
class Own: size: int
print(__name__, __file__, sys.argv, sys.path[0], Own.__annotations__)
atexit.register(lambda: print(len(pickle.dumps(Own()))))
sys.exit(3)
"""


@pytest.mark.parametrize(
    ("source", "status"),
    [(INTROSPECTION, 3), ("def f(): 1 / 0\nf()", 1), ("def f(:", 1), ("raise KeyboardInterrupt", -signal.SIGINT)],
    ids=["exit", "exception", "syntax", "interrupt"],
)
def test_a_script_cannot_tell_the_runner_from_python(python, source, status):
    words = "work/main.py", "-m", "two words"
    plain = python(*words, files={"work/main.py": source, "work/neighbour.py": ""})
    assert plain[0] == status
    assert python(*RUNNER, *words) == plain


def test_a_module_runs_as_main(python):
    source = "import sys, tvm\nprint(__name__, tvm.__name__, sys.argv[0] == __file__, sys.argv[1:])\n1 / 0"
    status, out, err = python(*RUNNER, "-m", "work", "-h", files={"work/__main__.py": source})
    assert (status, out) == (1, "__main__ tex True ['-h']\n")
    assert err.count("File ") == 1


@pytest.mark.parametrize(("words", "message"), [([], "usage:"), (["-m"], "usage:"), (["gone.py"], "cannot open")])
def test_a_bad_command_line_is_explained(python, words, message):
    status, _, err = python(*RUNNER, *words)
    assert status == 2
    assert message in err


SAME_OBJECTS = """
import sys
import topi.generic.nn, topi.testing, tvm.driver.generate, tvm.ndarray, tvm.te.operation, tvm.testing, tvm.topi.nn
import tvm.relay.testing.resnet, tvm.relay.op.contrib.tensorrt, tvm.relay.testing.vgg, vta.testing
import tvm.runtime.executor, tvm.runtime.params, tvm.tir.ir_builder
from topi.nn.pad import pad
from topi.nn.util import get_pad_tuple
from topi.util import get_const_tuple
from tvm._ffi.base import TVMError
from tvm.autotvm.tuner import XGBTuner
from tvm.contrib import graph_runtime, util, utils
from tvm.contrib.util import tempdir
from tvm.relay.expr import If, TupleWrapper
from tvm.relay.op.nn import conv2d
from tvm.script import tir as T
from tvm.tir.expr import Add, IterVar, PrimExpr
from tvm.topi.einsum import einsum
import tex, tex.contrib.util, tex.relax.frontend

assert tvm is tex and topi is tex.topi and util is utils and tvm.ndarray is tex.nd
assert conv2d is tvm.relay.nn.conv2d and graph_runtime is tex.contrib.graph_executor
assert einsum is topi.einsum and callable(einsum)
assert pad is topi.nn.pad and callable(pad) and TVMError is tex.TexError and PrimExpr is tex.tir.PrimExpr
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("tvm", "topi"):
        assert module.__name__.startswith("tex"), name
assert tex.te.__spec__.name == "tex.te" and "pytest" not in sys.modules
try:
    import tvm.nothing
except ModuleNotFoundError as error:
    print(error)
"""


def test_every_alias_is_the_module_itself(python):
    assert python(*RUNNER, "main.py", files={"main.py": SAME_OBJECTS}) == (0, "No module named 'tvm.nothing'\n", "")


def test_a_real_tvm_is_shadowed_only_on_request(python):
    real = {"tvm.py": "", "topi.py": ""}
    status, out, err = python("-c", "import tex.compat, tvm; print(tvm.__name__); tex.compat.install()", files=real)
    assert (status, out) == (1, "tvm\n")
    assert "another tvm is already imported" in err
    source = "from tex.compat import install; install(); import tvm; install(); print(tvm.__name__)"
    assert python("-c", source) == (0, "tex\n", "")


SUITE = """
import pytest, tvm.testing
from tvm.testing import fixture, parameter, parameters

n = parameter(1, 2)
rows, dtype = parameters((3, "int8"), (4, "int32"), ids=["small", "large"])
made = []

@fixture(cache_return_value=True)
def data(n):
    made.append(n)
    return [n]

def test_every(target, dev): assert dev == tvm.device(target)
def test_rows(rows, dtype): assert (rows, dtype) in [(3, "int8"), (4, "int32")]
def test_cached(data, n, rows): assert data.pop() == n and made.count(n) == 1

@tvm.testing.parametrize_targets("c", "opencl", "metal")
def test_chosen(target, dev): assert dev.exist

@pytest.mark.parametrize("k,target", [(1, "c"), (2, "vulkan")])
def test_own(k, target): assert k == 1

@tvm.testing.exclude_targets("llvm")
@tvm.testing.known_failing_targets("cuda")
def test_failing(target): assert False

class TestInside:
    m = parameter(by_dict={"five": 5})
    @tvm.testing.requires_gpu
    @tvm.testing.requires_llvm()
    @tvm.testing.uses_gpu
    def test_needs(self, m): assert m == 5

@tvm.testing.requires_opencl
def test_unwanted(): assert False

if __name__ == "__main__":
    tvm.testing.main()
"""


@pytest.mark.thorough
def test_the_pytest_plugin(python, monkeypatch):
    monkeypatch.setenv("TVM_TEST_TARGETS", "llvm; cuda")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    files = {"test_it.py": SUITE, "conftest.py": "pytest_plugins = ['tvm.testing.plugin']"}
    for words in ["-m", "pytest"], ["test_it.py"]:
        status, out, err = python(*RUNNER, *words, "-v", "-Werror", files=files)
        assert status == 0, out + err
        outcomes = dict(line.split("::")[-1].split()[:2] for line in out.splitlines() if "::" in line)
        passed = "every[llvm] every[cuda] rows[small] rows[large] chosen[c] own[1-c] needs[five]"
        assert {name.removeprefix("test_"): x for name, x in outcomes.items() if "cached" not in name} == {
            **dict.fromkeys(passed.split(), "PASSED"),
            **dict.fromkeys(["chosen[opencl]", "chosen[metal]", "own[2-vulkan]", "unwanted"], "SKIPPED"),
            "failing[cuda]": "XFAIL",
        }
        assert [x for name, x in outcomes.items() if "cached" in name] == ["PASSED"] * 4

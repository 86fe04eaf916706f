import compileall
import gc
import os
import re
import shutil
import sys
from contextlib import ExitStack

import pytest

import tex
from tests.support.optimizers import light_c, light_gpus
from tex.tir.api import rules

# With a GPU the CUDA tests run on it. Without one they use the emulator, which is asked for so that it does not warn.
if "TEX_CUDA" not in os.environ:
    os.environ["TEX_CUDA"] = "gpu" if tex.cuda().exist else "emulate"
os.environ.setdefault("TEX_HIP", "emulate")

# Many images set PYTHONDONTWRITEBYTECODE. Each process would then compile all of tex anew, and each run all the tests.
if sys.dont_write_bytecode:
    compileall.compile_dir(os.path.dirname(tex.__file__), quiet=2)
    sys.dont_write_bytecode = False

# A build makes many objects that live until it ends, so the collector would mostly look at them in vain.
gc.set_threshold(50_000, 5, 10)


@pytest.fixture(autouse=True)
def _own_intrinsic_rules(monkeypatch):
    """A rule that a test or a tutorial registers ends with it."""
    monkeypatch.setattr(rules, "_rules", {key: dict(levels) for key, levels in rules._rules.items()})


@pytest.fixture(autouse=True)
def _own_records(monkeypatch, tmp_path_factory, request):
    """Tests neither read the user's committed records, nor each other's."""
    monkeypatch.setenv("TEX_RECORDS", str(tmp_path_factory.getbasetemp() / f"records-{id(request.node)}.jsonl"))


# The tests of what values mean, of compilers' faults, and of random programs: an optimizer may expose those.
OPTIMIZED = re.compile(
    r"tests/(te|target|runtime|passes|driver|timing|tune|cli|manual)/|test_schedules|accuracy|random|wild"
)
# These only translate to operators, whose own tests compile them in full.
FRONT_ENDS = re.compile(r"tests/(frontend|relay|compat)/")


@pytest.fixture(autouse=True)
def _optimizers_only_where_they_matter(request):
    with ExitStack() as stack:
        if not (OPTIMIZED.search(request.node.nodeid) or request.node.get_closest_marker("optimized")):
            stack.enter_context(light_gpus())
            if FRONT_ENDS.search(request.node.nodeid):
                stack.enter_context(light_c())
        yield


@pytest.fixture(autouse=True)
def _own_kernels():
    """A folder of kernels that a test loads is forgotten after it."""
    yield
    if ahead := sys.modules.get("tex.frontend.operators.ahead"):
        ahead._folders.clear()
        ahead.recorded_calls.clear()


FRAMEWORKS = ("torch", "tensorflow")


@pytest.fixture(autouse=True)
def _only_marked_tests_have_frameworks(monkeypatch, request):
    """The other tests must pass before the frameworks are installed, so they do not find them after that either."""
    if not request.node.get_closest_marker("frameworks"):
        for name in FRAMEWORKS:
            monkeypatch.setitem(sys.modules, name, None)


def pytest_collection_finish():
    if loaded := [name for name in FRAMEWORKS if name in sys.modules]:
        raise pytest.UsageError(f"a file of tests imports {loaded[0]}, which only a test or a fixture may do")
    gc.freeze()  # the modules and the tests stay to the end


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item):
    """A test with "opencl" or "hlsl" in its name or its parameters needs a driver, and one with "julia" needs Julia."""
    if "julia" in item.name and not shutil.which(os.environ.get("TEX_JULIA") or "julia"):
        pytest.skip("there is no Julia on the PATH or in TEX_JULIA (conda-forge's package is julia)")
    if "opencl" in item.name and not tex.opencl().exist:
        pytest.skip("there is no OpenCL driver (Debian's is pocl-opencl-icd)")
    if "hlsl" in item.name and not (tex.hlsl().exist and shutil.which("glslangValidator")):
        pytest.skip("HLSL cannot run (Debian's packages are glslang-tools and mesa-vulkan-drivers)")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has everything but a GPU, so there any other skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("TEX_TEST_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only a test that needs a GPU may skip: {report.longrepr}"
    return report

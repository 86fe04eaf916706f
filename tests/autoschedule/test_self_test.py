"""A family of instructions that fails on the machine's GPU is left out. The emulator plays that GPU."""

import os
import re
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tex
from tests.support import stand_in_driver
from tex import te, topi
from tex.autoschedule.gpu import self_test
from tex.base.chips import Chip
from tex.base.worker import Worker
from tex.errors import DeviceError, TexWarning
from tex.runtime.call import packed

pytestmark = pytest.mark.filterwarnings("error::tex.errors.TexWarning")

WRONG_WGMMA, WRONG_MMA = ("64ull << 32", "32ull << 32"), (r"\.x4\.trans", ".x4")


def edit_kernels(*edits):
    def edited(source):
        for edit in edits:
            source = edit(source) if callable(edit) else re.sub(*edit, source)
        return source

    tex.register_func("tvm_callback_cuda_postproc", edited, override=True)


def edit_the_first_case(*edits):
    """One product is enough to show what follows a failure."""
    self_test._CASES = self_test._CASES[:1]
    edit_kernels(*edits)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """It has an sm_90. `restart` begins a new process there, whose tests have these edits made to their kernels."""
    state = SimpleNamespace(name=str(tmp_path), compute_version="9.0", tests=0)

    def worker(setup):
        state.tests += 1
        return Worker(setup)

    def restart(*edits, setup=edit_the_first_case):
        self_test._verdict.cache_clear()
        monkeypatch.setattr(self_test, "Worker", partial(worker, partial(setup, *edits)))

    monkeypatch.setenv("TEX_CUDA", "emulate")
    monkeypatch.setattr(self_test, "real_device", lambda _: state)
    state.restart = restart
    restart(setup=edit_kernels)
    return state


def families(target="cuda -arch=sm_90", terms=64):
    A, B = te.placeholder((128, terms), "float16", "A"), te.placeholder((terms, 64), "float16", "B")
    product = tex.jit([A, B], topi.nn.matmul(A, B, out_dtype="float32"), target)
    result = product(np.ones((128, terms), "float16"), np.ones((terms, 64), "float16"))
    assert (np.asarray(result if isinstance(result, np.ndarray) else result.numpy()) == terms).all()
    return [x for kernel in product.module.imported_modules[0].kernels for x in kernel.instructions]


@pytest.mark.thorough
def test_a_family_is_tested_once_for_each_driver(machine, monkeypatch):
    assert (families(), machine.tests) == (["wgmma"], 1)
    machine.restart(WRONG_WGMMA, setup=edit_kernels)
    assert self_test.works("wgmma", Chip.of(90))
    assert machine.tests == 1

    monkeypatch.setattr(self_test.libcuda, "version", lambda: 13990)  # the source cache has the first schedule
    for _ in range(2):
        with pytest.warns(TexWarning, match="(?s)wgmma instructions failed.*differs from that of plain cores"):
            assert (families(), machine.tests) == (["mma"], 3)
        machine.restart()
    assert self_test.known_failures(Chip.of(90))[-1] == "wgmma"


@pytest.mark.thorough
def test_plain_cores_remain_if_no_family_works(machine):
    machine.restart(("wgmma.fence", "wgmma.hedge"), WRONG_MMA)
    with pytest.warns(TexWarning, match="failed their self-test") as caught:
        assert families() == []
    first, second = (str(x.message) for x in caught)
    assert "wgmma.hedge" in first
    assert second.startswith("the mma instructions")


@pytest.mark.thorough
def test_threads_copy_if_the_copy_engine_fails(machine, monkeypatch):
    assert (families(terms=384), machine.tests) == (["wgmma", "tma"], 2)
    monkeypatch.setattr(self_test.libcuda, "version", lambda: 13990)
    machine.restart((r"tex_wait_for_boxes\(&.*", ""))
    with pytest.warns(TexWarning, match="tma instructions failed"):
        assert families(terms=384) == ["wgmma"]
    assert self_test.known_failures(Chip.of(90))[-1] == "tma"


def test_only_what_would_run_here_is_tested(machine):
    A = te.placeholder((64,), name="A")
    assert "__global__" in tex.jit([A], topi.exp(A), "cuda -arch=sm_90").module.imported_modules[0].get_source()
    assert (families("cuda -arch=sm_80"), machine.tests) == (["mma"], 0)


@pytest.mark.parametrize(
    ("mishap", "words"),
    [(os.abort, "SIGABRT"), pytest.param(partial(time.sleep, 600), "more than 1 s", marks=pytest.mark.thorough)],
)
def test_a_crash_or_a_hang_costs_only_the_family(machine, monkeypatch, mishap, words):
    def hurried(worker, function, *args, timeout=None, call=Worker.call):
        return call(worker, function, *args, timeout=timeout and 1 if function is self_test._compared else timeout)

    if mishap is not os.abort:
        monkeypatch.setattr(Worker, "call", hurried)
    machine.restart(lambda source: mishap() if "wgmma" in source else source)
    with pytest.warns(TexWarning, match=words):
        assert not self_test.works("wgmma", Chip.of(90))


def test_a_gpu_that_admits_no_second_process_is_tested_in_this_one(machine, monkeypatch):
    def refuse(source):
        raise DeviceError("the device is busy")

    machine.restart(refuse)
    monkeypatch.setattr(self_test, "_CASES", self_test._CASES[:1])
    monkeypatch.setattr(packed, "_functions", dict(packed._functions))
    edit_kernels(WRONG_WGMMA)
    with pytest.warns(TexWarning, match="differs from that of plain cores"):
        assert not self_test.works("wgmma", Chip.of(90))


def test_no_verdict_is_kept_if_plain_cores_fail_too(machine):
    machine.restart(lambda source: os.abort())
    with pytest.warns(TexWarning, match="self-test cannot run"):
        assert self_test.works("wgmma", Chip.of(90))
    machine.restart()
    assert (self_test.works("wgmma", Chip.of(90)), machine.tests) == (True, 2)


def a_capture_sees_nothing_of_the_test(driver):
    A, B = te.placeholder((128, 64), "float16", "A"), te.placeholder((64, 64), "float16", "B")
    self_test.Worker = partial(Worker, partial(exec, "import os; os.environ['TEX_CUDA'] = 'emulate'", {}))
    tex.cuda().backend.name = f"Stand-in {time.time()}"
    a, b = (tex.nd.empty(x.shape, x.dtype, tex.cuda()) for x in (A, B))
    tex.cuda().set_raw_stream(0x88)
    with driver.capture(0x88):
        tex.jit([A, B], topi.nn.matmul(A, B), "cuda")(a, b)
    assert (self_test._verdict.cache_info().misses, len(driver.calls("cuLaunchKernel"))) == (1, 1)


@stand_in_driver.needs_x86_linux
def test_against_a_stand_in_driver():
    stand_in_driver.run_alone(__name__)


if __name__ == "__main__":
    stand_in_driver.play([a_capture_sees_nothing_of_the_test])

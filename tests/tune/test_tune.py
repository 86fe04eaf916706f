"""Searching: strategies, trials that fail in each way, runs that are cut short, and clusters."""

import functools
import os
import pickle
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

import tex
from tests.support import ROOT
from tests.support.running import numbers, refused
from tex import autotvm, te, topi, tune
from tex.tune.engine import Engine, as_strategy
from tex.tune.measure import trials
from tex.tune.measure.bench import Outcome
from tex.tune.measure.serialization import pack, unpack

QUICK = tune.Timing(repeat=2, min_repeat_ms=0)
search = functools.partial(tune.search, timing=QUICK, progress=False)


def product(target="c"):
    n = te.var("n")
    A, B = te.placeholder((n if target != "c" else 8, 16), name="A"), te.placeholder((16, 16), name="B")
    return tune.Task([A, B], topi.matmul(A, B), target, sizes={"n": 8} if target != "c" else None)


@pytest.mark.parametrize("target", ["c", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("cuda", "opencl"))])
@pytest.mark.thorough
def test_a_search_starts_untuned_never_loses_and_goes_on_from_its_log(target, tmp_path, capsys):
    task, log = product(target), tmp_path / "new folder" / "log.jsonl"
    first, gains = search(task, 3, log=log), []
    result = search(task, 5, log=log, progress=True, on_best=lambda record, number: gains.append((number, record)))
    times = [x.seconds for x in result.trials]
    assert gains == [(n + 1, result.trials[n]) for n in (3, 4) if times[n] < min(times[:n])]
    assert "GFLOP/s" in capsys.readouterr().err
    assert result.trials[:3] == first.trials
    assert result.trials == tune.read_records(log)
    assert len({str(x.config) for x in result.trials if not x.failure}) == 5
    assert result.trials[0].config == result.untuned.config == tex.jit(task.inputs, task.outputs, target).config
    assert result.speedup >= 1

    result.commit()
    func, a, b = tex.jit(task.inputs, task.outputs, target), numbers(8, 16), numbers(16, 16)
    assert func.config == result.config
    np.testing.assert_array_equal(func(a, b), a @ b)
    assert len(result.plot(tmp_path / "plot.svg").axes[0].collections[0].get_offsets()) == 5
    assert (tmp_path / "plot.svg").read_text().startswith("<?xml")


@autotvm.template("tests/faulty")
def faulty(faults):
    cfg = autotvm.get_config()
    cfg.define_knob("fault", faults)
    A, fault = te.placeholder((8,), name="A"), cfg["fault"].val
    if fault == "invalid":
        raise ValueError("not this one")
    B = te.compute((8,), lambda i: tex.tir.call_pure_extern("float32", "twice", A[i]), name="B")
    s = te.create_schedule(B.op)
    code = {"crash": "*(volatile int *)0 = 0;", "hang": "for (volatile int n = 0; !n;);", "build": "?", "wrong": "x++;"}
    s[B].pragma(B.op.axis[0], "import_c", f"static float twice(float x) {{ {code.get(fault, '')} return 2 * x; }}")
    return s, [A, B]


@pytest.mark.thorough
def test_a_trial_that_fails_costs_only_itself():
    task = autotvm.task.create(faulty, [["none", "wrong", "crash", "invalid", "hang", "build", "other"]], "c")
    tuner, results = autotvm.tuner.GridSearchTuner(task), {}
    option = autotvm.measure_option("local", autotvm.LocalRunner(timeout=1.5))
    tuner.tune(9, option, callbacks=[lambda _, ins, outs: results.update({ins[0].config["fault"].val: outs[0]})])
    errors = {fault: autotvm.MeasureErrorNo(x.error_no).name for fault, x in results.items() if x.error_no}
    assert results.keys() - errors.keys() == {"none", "other"}
    assert errors == {
        "wrong": "WRONG_ANSWER",
        "crash": "RUNTIME_DEVICE",
        "invalid": "INSTANTIATION_ERROR",
        "hang": "RUN_TIMEOUT",
        "build": "COMPILE_HOST",
    }
    assert "SIGSEGV" in results["crash"].costs[0]
    assert "B[0] is" in results["wrong"].costs[0]


@pytest.mark.thorough
def test_if_every_trial_fails_the_search_says_why():
    with refused("tuning-failed", "SIGSEGV"):
        search(autotvm.task.create(faulty, [["crash"]], "c"), 3)


@autotvm.template("tests/bowl")
def bowl(size):
    cfg, A = autotvm.get_config(), te.placeholder((1,))
    for name in "abcd":
        cfg.define_knob(name, [2**n for n in range(size)])
    B = te.compute((1,), lambda i: A[i], name=" ".join(str(cfg[name].val) for name in cfg))
    return te.create_schedule(B.op), [A, B]


class Formula:
    """A bench whose times are a function of the config, which the template has put in a name."""

    device, machine, batch = "a formula", None, 8

    def measure(self, candidates, to_beat):
        for number, candidate in enumerate(list(candidates)):
            steps = np.log2([*map(int, unpack(candidate.sample).results[0].name.split())]) - [7, 2, 5, 9]
            yield number, Outcome((1 + np.abs(steps).sum(),))


def trials_of(strategy, size, count, seed=0):
    return list(Engine(autotvm.task.create(bowl, [size], "c"), Formula(), as_strategy(strategy), seed).run(count))


@pytest.mark.parametrize("strategy", ["random", "grid", "genetic", "learned"])
def test_a_small_space_is_measured_once_and_whole(strategy):
    measured = trials_of(strategy, 2, 100)
    assert len(measured) == len({tuple(x.config.values()) for x in measured}) == 16


@pytest.mark.thorough
def test_learning_beats_breeding_beats_chance():
    def mean_best(strategy):
        return np.mean([min(x.seconds for x in trials_of(strategy, 12, 64, seed)) for seed in range(8)])

    assert mean_best("learned") < mean_best("genetic") < mean_best("random")


@pytest.mark.thorough
def test_the_grid_follows_knobs_that_depend_on_others():
    space = tune.Space(product())
    configs = [space.completed(x) for x in tune.Grid(space, random.Random()).configs()]
    assert len({str(x) for x in configs}) == len(configs) > 20
    assert len({tuple(x) for x in configs}) > 1


@pytest.mark.thorough
def test_a_strategy_of_the_users_own():
    knob = product().candidate({}).knobs["T_matmul.rows"]
    first, second, *_ = (x for x in knob.options if x != knob.value)  # which depend on the machine's vectors

    class Rows(tune.Strategy):
        def configs(self):
            yield from ({"T_matmul.rows": rows} for rows in (first, second, first))

    assert [x.config["T_matmul.rows"] for x in search(product(), 9, Rows).trials[1:]] == [first, second]


@pytest.mark.thorough
def test_what_the_user_has_registered_reaches_the_workers():
    tex.register_func("tests.negate", lambda a, b: b.copyfrom(-a.numpy()), override=True)
    tex.ir.register_intrin_lowering("tir.halve", "default", f=lambda call: call.args[0] / 2)
    A = te.placeholder((8,), name="A")
    B = te.extern((8,), [A], lambda ins, outs: tex.tir.call_packed("tests.negate", ins[0], outs[0]))
    C = te.compute((8,), lambda i: tex.tir.call_intrin("float32", "tir.halve", B[i]))
    assert [x.failure for x in search(tune.Task(A, C), 2).trials] == [""]


def test_a_deep_graph_can_be_sent():
    A = te.placeholder((8,), name="A")
    B = te.compute((8,), lambda i: sum(A[i] * n for n in range(3000)))
    assert unpack(pack(tune.Task(A, B).candidate({})).sample).results[0].op.body[0].dtype == "float32"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tune.search("C"), "Task"),
        (lambda: tune.search(product(), 0), "at least 1"),
        (lambda: tune.search(product(), 1, "lerned"), "did you mean 'learned'"),
        (lambda: tune.search(product(), 1, client="localhost"), "distributed.Client"),
        (lambda: tune.Timing(repeat=0), "repeat"),
        (lambda: tune.Task(A := te.placeholder((te.var("n"),)), A + 1), "sizes={'n': 1024}"),
        (lambda: tune.Task(A := te.placeholder((4,), name="A"), A + 1, arrays={"A": np.ones(3)}), r"has \(3,\)"),
        (lambda: tune.Task(A := te.placeholder((4,)), A + 1, sizes={"m": 3}), "no variable 'm'"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(tex.TexError, match=words):
        call()


def test_without_xgboost_the_search_is_genetic(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.warns(tex.TexWarning, match=r"pip install .tex-compiler\[tune\]"):
        assert as_strategy("learned") is tune.Genetic


INTERRUPTED = """
import os, sys
from tests.tune.test_tune import *

def on_trial(record, count=iter(range(9))):
    print(record.config, flush=True)
    if next(count) == 2 and sys.argv[1:]:
        os.kill(os.getpid(), int(sys.argv[1]))

print(len(search(product(), 5, "random", seed=os.getppid(), on_trial=on_trial).trials))
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.thorough
def test_a_search_that_is_cut_short_loses_no_trial(how):
    def lines(*args):
        command = [sys.executable, "-c", INTERRUPTED, *args]  # it returns once no worker holds its pipes
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()

    before, (*after, total) = lines(str(int(how))), lines()
    assert (len(before), len(after), len({*before, *after}), total) == (3, 2, 5, "5")


@pytest.mark.thorough
def test_a_cluster_measures_though_a_worker_is_killed():
    from distributed import Client, LocalCluster

    def kill_one(record, count=iter(range(99))):  # noqa: B008
        if next(count) == 1:
            os.kill(next(iter(processes.values())), signal.SIGKILL)

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(**options, silence_logs=100) as cluster, Client(cluster) as client:
        processes = client.run(os.getpid)
        result = search(product(), 10, "random", client=client, on_trial=kill_one)
        assert set(client.run(os.getpid).values()) != set(processes.values())
    assert [x.failure for x in result.trials] == [""] * 10


def test_a_value_that_stands_twice_is_measured_once_and_two_lambdas_are_two():
    @autotvm.template("tests/twice")
    def twice():
        autotvm.get_config().define_knob("f", [8, 4, 8, lambda: 0, lambda: 1])
        A = te.placeholder((1,))
        return te.create_schedule(B := te.compute((1,), lambda i: A[i], name="1 1 1 1")), [A, B]

    measured = Engine(autotvm.task.create(twice, (), "c"), Formula(), tune.Genetic, 0).run(5)
    assert sorted(x.notes["index"] for x in measured) == [0, 1, 3, 4]


def test_trials_at_other_sizes_do_not_count():
    A = te.placeholder((te.var("n"),))
    small, large = (Engine(tune.Task(A, A + 1, sizes={"n": n}), Formula(), tune.Grid, 0) for n in (4, 40000))
    history = [small.record({}, Outcome((1,)))]
    assert [len(Engine(x.task, Formula(), tune.Grid, 0, history).space.records) for x in (small, large)] == [1, 0]


def test_a_program_that_the_cpu_cannot_run_is_not_said_to_match_it():
    A = te.placeholder((4,))
    B = te.compute((4,), lambda i: tex.tir.call_pure_extern("float32", "__expf", A[i]))
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    trials.load_sample(pack(tune.Task(A, B).candidate({})).sample, "cuda")
    trials.time_module(pickle.dumps(tex.build(s, [A, B], "cuda")), 1, 1, {})
    assert trials.find_wrong_result() == ""
    with pytest.raises(tex.TexError, match="cannot be checked"):
        trials.find_wrong_result(needs_the_cpu=True)

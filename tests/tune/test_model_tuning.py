"""Tuning whole models: which records reach a kernel, where the trials go, and TVM's two ways to do it."""

import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

import tex
from tests.support.running import numbers, refused
from tex import auto_scheduler, autotvm, relay, te, topi, tune
from tex.autotvm.graph_tuner import DPTuner
from tex.graph import compile as compiling
from tex.graph.model import tuning
from tex.graph.model.tuning import kernels_of
from tex.target import Target
from tex.tune.budget import Budget, weighted_sum
from tex.tune.committed import commit
from tex.tune.engine import Engine, as_strategy
from tex.tune.keys import device_key
from tex.tune.measure import trials
from tex.tune.measure.bench import Outcome
from tex.tune.measure.serialization import pack

QUICK = tune.Timing(repeat=1, min_repeat_ms=0)
RANDOM = np.random.default_rng(0)
X_VALUES, W_VALUES = (RANDOM.standard_normal(shape, "float32") for shape in [(12, 32), (32, 32)])


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The knobs of each kernel that is planned for a build, which no cache spares."""
    knobs, plan_for = [], compiling.plan_for

    def noted(*args, **named):
        plan = plan_for(*args, **named)
        knobs.append({name.rpartition(".")[2]: x.value for name, x in plan.choices.knobs.items()})
        return plan

    monkeypatch.setattr(compiling, "plan_for", noted)
    monkeypatch.setattr(compiling.SourceCache, "function", lambda self, name, make: make())
    monkeypatch.setattr(compiling.SourceCache, "value", lambda self, name, make, *_: make())
    return knobs


def aspects(config):
    return {name.rpartition(".")[2]: value for name, value in config.items()}


def layer(x="x", w="w", k="k"):
    X, W, r = te.placeholder((12, 32), name=x), te.placeholder((32, 32), name=w), te.reduce_axis((0, 32), k)
    return X, W, te.compute((12, 32), lambda i, j: te.sum(X[i, r] * W[j, r], r), name=f"{x} by {w}")


def unusual(task):
    """A config that differs from the scheduler's own in every knob that can."""
    config = {}
    while open_knobs := [(name, x) for name, x in task.knobs(config).items() if name not in config]:
        name, knob = open_knobs[0]
        config[name] = knob.options[-1]
    return config


def record_of(task, config, seconds=1e-6):
    return tune.Record(task.program, "c", device_key(Target("c")), config, (seconds,), notes=task.notes(config))


@pytest.mark.thorough
def test_a_record_reaches_a_kernel_whose_tensors_and_axes_have_other_names(built):
    X, W, Y = layer("left side", "weights.0", "depth")
    task = tune.Task([X, W], Y, constants=[W])
    commit(record_of(task, config := unusual(task)))
    X, W, Y = layer()
    result = tex.Graph([X], [Y], {W: W_VALUES}).compile()(X_VALUES)
    np.testing.assert_allclose(result, X_VALUES @ W_VALUES.T, rtol=1e-4, atol=1e-4)
    renamed = {"left side": "in0", "weights.0": "in1", "depth": "k"}
    wanted = json.dumps(aspects(config))
    for old, new in renamed.items():
        wanted = wanted.replace(old, new)
    assert built[-1] == json.loads(wanted)
    assert tex.jit([X, W], Y).config == tex.jit([X, W], Y, config={}).config


@pytest.mark.parametrize("is_released", [False, True])
def test_a_record_of_the_same_graph_without_constants_reaches_a_kernel_too(built, is_released):
    X, W, Y = layer()
    task = tune.Task([X, W], Y)
    name, knob = next((name, x) for name, x in task.knobs({}).items() if name.endswith(".rows"))
    record = record_of(task, tune.Space(task).completed({name: knob.options[-1]}))
    commit(replace(record, notes={}) if is_released else record)
    X, W, Y = layer() if is_released else layer("a", "b")
    tex.Graph([X, W], [Y]).compile()
    assert built[-1]["rows"] == knob.options[-1] != knob.value


def test_a_trial_packs_the_constants_beforehand():
    X, W, Y = layer()
    candidate = tune.Task([X, W], Y, constants=[W]).candidate({})
    assert candidate.prepared
    assert W not in [x for stage in candidate.schedule.stages for x in stage.op.input_tensors]
    trials.load_sample((packed := pack(candidate)).sample, "cpu")
    trials.time_module(trials.build_program(packed.program, 0), 1, 1, {})
    assert trials.find_wrong_result() == ""
    with refused("bad-argument", "is not an input"):
        tune.Task([X, W], Y, constants=[Y])


@pytest.mark.thorough
def test_a_recurrence_is_tried_on_weights_that_do_not_magnify_its_rounding():
    X, W, H = te.placeholder((200, 64), name="x"), te.placeholder((64, 64), name="w"), te.placeholder((200, 64))
    k = te.reduce_axis((0, 64))
    Mixed = te.compute(X.shape, lambda t, i: te.sum(H[t - 1, k] * W[i, k], k))
    Y = te.scan(
        te.compute((1, 64), lambda t, i: X[0, i]), te.compute(X.shape, lambda t, i: te.tanh(Mixed[t, i] + X[t, i])), H
    )
    trials.load_sample((packed := pack(tune.Task([X, W], Y, constants=[W]).candidate({}))).sample, "cpu")
    trials.time_module(trials.build_program(packed.program, 0), 1, 1, {})
    assert trials.find_wrong_result() == ""


class PretendBench:
    """Each trial takes what `seconds` says for its number."""

    device, machine, batch = "none", None, 8

    def __init__(self, seconds):
        self.seconds, self.count = seconds, 0

    def measure(self, candidates, to_beat):
        for number, _ in enumerate(list(candidates)):
            self.count += 1
            yield number, Outcome((self.seconds(self.count),))


def shares(count, weights, *times, **options):
    X, W, Y = layer()
    engines = [Engine(tune.Task([X, W], Y), PretendBench(x), as_strategy("grid"), 0) for x in times]
    for _, records in Budget(engines, weighted_sum(weights), **options).rounds(count):
        list(records)
    return [len(x.space.records) for x in engines]


def test_trials_go_where_time_is_spent_and_where_they_have_gained():
    slow, quick, often = shares(15, [1, 1, 100], lambda n: 1, lambda n: 0.01, lambda n: 0.01)
    assert slow + quick + often == 15
    assert quick == 1
    assert min(slow, often) > 4
    stuck, gaining = shares(14, [1, 1], lambda n: 1, lambda n: 0.9**n)
    assert gaining > 2 * stuck
    assert shares(14, [1, 1], lambda n: 1, lambda n: 0.01, takes_turns=True) == [7, 7]
    assert shares(14, [1, 1], lambda n: 1, lambda n: 0.01, patience=2) == [3, 3]


def two_layers():
    X, W, V = te.placeholder((12, 32), name="x"), *(te.placeholder((32, 32), name=x) for x in "wv")
    Y = topi.nn.relu(topi.nn.dense(topi.nn.relu(topi.nn.dense(X, W)), V))
    return tex.Graph([X], [Y], {W: W_VALUES, V: W_VALUES})


def test_kernels_that_are_alike_are_one_task():
    assert [(x.kind, x.uses, len(x.task.constants)) for x in kernels_of([two_layers()], Target("c"))] == [
        ("dense", 2, 1)
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("is_faster", [True, False])
def test_a_graph_commits_what_it_found_unless_the_whole_is_slower(built, monkeypatch, tmp_path, is_faster):
    def last_is_best(engine, in_use):
        return engine.space.records[-1], engine.space.records[0]

    def pretend(*args, timed=tuning._time_without_and_with):
        assert not is_faster or all(0 < x < math.inf for x in timed(*args))
        return 1, 0.5 if is_faster else 2

    monkeypatch.setattr(tuning, "best_and_untuned", last_is_best)
    monkeypatch.setattr(tuning, "_time_without_and_with", pretend)
    graph, log = two_layers(), tmp_path / "log"
    result = graph.tune(1, strategy="grid", timing=QUICK, progress=False, log=log)
    assert [x.failure for x in result.trials] == ["", ""]
    assert len(tune.read_records(log)) == 2
    assert f"{int(is_faster)} record(s) committed" in repr(result)
    wanted = np.maximum(np.maximum(X_VALUES @ W_VALUES.T, 0) @ W_VALUES.T, 0)
    np.testing.assert_allclose(graph.compile()(X_VALUES), wanted, rtol=1e-4, atol=1e-3)
    assert built[-1] == aspects(result.trials[is_faster].config)


@pytest.mark.thorough
def test_a_symbolic_size_is_tuned_at_its_hint_or_as_asked():
    n = te.var("n", hint=12)
    X, W = te.placeholder((n, 32), name="x"), te.placeholder((32, 32), name="w")
    graph = tex.Graph([X], [topi.nn.dense(X, W)], {W: W_VALUES})
    assert kernels_of([graph], Target("c"))[0].task.notes({})["conditions"] == {"sizes": {"n": 12}}
    result = graph.tune(1, sizes={"n": 5}, strategy="grid", timing=QUICK, progress=False)
    assert [(x.failure, x.conditions) for x in result.trials] == [("", {"sizes": {"n": 5}})] * 2
    np.testing.assert_allclose(graph.compile()(X_VALUES), X_VALUES @ W_VALUES.T, rtol=1e-4, atol=1e-4)


def test_bad_options_are_refused_before_any_trial():
    with refused("bad-argument", "trials"):
        two_layers().tune(-1)
    with refused("unknown-name", "no size 'n'"):
        two_layers().tune(1, sizes={"n": 3})


def network():
    data, filters, weight = relay.var("data", shape=(1, 4, 6, 6)), relay.var("filters"), relay.var("weight")
    x = relay.nn.relu(relay.nn.conv2d(data, filters, channels=16, kernel_size=(1, 1)))
    x = relay.nn.dense(relay.nn.batch_flatten(x), weight, units=8)
    return relay.testing.create_workload(relay.Function([data, filters, weight], x))


def check_network(mod, params, target="llvm"):
    data = numbers(1, 4, 6, 6)
    x = np.maximum(np.einsum("nchw,fc->nfhw", data, params["filters"].numpy()[:, :, 0, 0]), 0)
    result = relay.build(mod, target, params=params)(data)
    np.testing.assert_allclose(result, x.reshape(1, -1) @ params["weight"].numpy().T, rtol=1e-4, atol=1e-4)


def test_tasks_are_the_kernels_of_the_operators_that_are_asked_for():
    mod, params = network()
    extract = autotvm.task.extract_from_program
    assert [x.name for x in extract(mod["main"], params, "llvm")] == ["conv", "dense"]
    assert [x.name for x in extract(mod, params, "llvm", ops=[relay.op.get("nn.dense")])] == ["dense"]
    conv, _ = autotvm.task.extract_from_multiple_program([mod, mod], [params, params], "llvm")
    assert conv.flop > 0
    assert 1 < len(conv.config_space) <= 500
    assert pickle.loads(pickle.dumps(conv)).workload == conv.workload
    tex.lower(*conv.instantiate(conv.config_space.get(len(conv.config_space) - 1)))
    with refused("bad-argument", "not an operator"):
        extract(mod, params, "llvm", ops=["conv2d"])


def test_a_remote_runner_says_how_to_use_dask():
    task = autotvm.task.extract_from_program(*network(), "llvm")[0]
    option = autotvm.measure_option("local", autotvm.RPCRunner("key", "tracker", 0, number=3))
    with refused("not-supported", "dask worker"):
        autotvm.tuner.RandomTuner(task).tune(1, option)


def keep_last(log):
    """Make the last trial of each task the fastest."""
    lines = [json.loads(x) for x in log.read_text().splitlines()]
    assert not any(x["failure"] for x in lines)
    log.write_text("".join(json.dumps(x | {"times": [1 / n]}) + "\n" for n, x in enumerate(lines, 1)))
    return [aspects(x) for x in {x["program"]: x["config"] for x in lines}.values()]


@pytest.mark.thorough
@pytest.mark.parametrize("tuner", ["RandomTuner", "XGBTuner"])
def test_a_build_uses_what_autotvm_found(built, tmp_path, tuner):
    (mod, params), log, best = network(), tmp_path / "log", tmp_path / "best"
    task = autotvm.task.extract_from_program(mod, params, "llvm")[0]
    option = autotvm.measure_option("local", autotvm.LocalRunner(number=1, repeat=1))
    getattr(autotvm.tuner, tuner)(task).tune(2, option, callbacks=[autotvm.callback.log_to_file(log)])
    (wanted,) = keep_last(log)
    check_network(mod, params)
    assert wanted not in built
    assert aspects(tune.read_records(log)[0].config) in built
    DPTuner(mod["main"], {}, log, [], "llvm").write_opt_sch2record_file(best)
    for context in (autotvm.apply_history_best(autotvm.record.load_from_file(log)), autotvm.apply_graph_best(best)):
        built.clear()
        with context:
            check_network(mod, params)
        assert wanted in built


@pytest.mark.thorough
def test_a_build_uses_what_the_auto_scheduler_found(built, tmp_path):
    (mod, params), log = network(), tmp_path / "log"
    tasks, weights = auto_scheduler.extract_tasks(mod["main"], params, "llvm")
    latency = auto_scheduler.task_scheduler.LogEstimatedLatency(tmp_path / "latency")
    scheduler = auto_scheduler.TaskScheduler(tasks, weights, callbacks=[latency])
    runner, callbacks = auto_scheduler.LocalRunner(min_repeat_ms=0), [auto_scheduler.RecordToFile(log)]
    scheduler.tune(auto_scheduler.TuningOptions(3, runner=runner, measure_callbacks=callbacks, verbose=0))
    assert sorted(scheduler.task_cts) == [1, 2]
    assert 0 < scheduler.cur_score < math.inf
    assert latency.log_file.read_text().endswith("Trials\t3\n")
    wanted = keep_last(log)
    for records in (log, auto_scheduler.load_records(log)):
        built.clear()
        with auto_scheduler.ApplyHistoryBest(records):
            check_network(mod, params)
        assert all(x in built for x in wanted)
    built.clear()
    check_network(mod, params)
    assert not all(x in built for x in wanted)


def test_a_log_of_tvms_gives_the_untuned_schedule(tmp_path):
    X, W, Y = layer()
    task, log = auto_scheduler.SearchTask(lambda: [X, W, Y], (), target="llvm"), tmp_path / "log"
    line = {"i": [[task.workload_key, "llvm -keys=cpu -link-params=0"], [[], []]], "r": [[0.1], 0, 1, 2], "v": "v0.6"}
    log.write_text(json.dumps(line) + "\n")
    with pytest.warns(tex.TexWarning, match="cannot replay"):
        inp, result = auto_scheduler.load_best(log, task.workload_key)
    out = np.empty((12, 32), "float32")
    tex.build(*task.compute_dag.apply_steps_from_state(inp.state))(X_VALUES, W_VALUES, out)
    np.testing.assert_allclose(out, X_VALUES @ W_VALUES.T, rtol=1e-4, atol=1e-4)
    assert result.costs == (0.1,)
    with pytest.warns(tex.TexWarning, match="there is no log"):
        auto_scheduler.ApplyHistoryBest(tmp_path / "missing")

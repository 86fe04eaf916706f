"""TVM's two tuners."""

import json

import numpy as np
import pytest
from tex.autotvm.task.space import SplitEntity

import tex
from tests.support.running import check, numbers, refused
from tex import auto_scheduler, autotvm, te
from tex.tune import Record
from tex.tune.committed import records_file
from tex.tune.keys import device_key
from tex.tune.records import append_records

OPTION = autotvm.measure_option("local", autotvm.LocalRunner(number=1, repeat=1))


@auto_scheduler.register_workload
def declared(n, dtype="float32"):
    A, B, k = te.placeholder((n, n), dtype, "A"), te.placeholder((n, n), dtype, "B"), te.reduce_axis((0, n), "k")
    return [A, B, te.compute((n, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")]


@autotvm.template("tests/product")
def product(n, dtype):
    A, B, C = declared(n, dtype)
    s, cfg, (i, j), (k,) = te.create_schedule(C.op), autotvm.get_config(), C.op.axis, C.op.reduce_axis
    jo, ji = cfg.define_split("tile", j, num_outputs=2, filter=lambda x: x.size[-1] <= 4)
    cfg.define_reorder("order", [jo, k, ji], "candidate", candidate=[[jo, k, ji], [jo, ji, k]])
    cfg.define_knob("rows", [(1, "a"), (2, "b")])
    if cfg.is_fallback:
        cfg.fallback_split("tile", [-1, 3])
    jo, ji = cfg["tile"].apply(s, C, j)
    cfg["order"].apply(s, C, [jo, k, ji])
    s[C].split(i, {(1, "a"): 1, (2, "b"): 2}[cfg["rows"].val])
    return s, [A, B, C]


def loops(s, args):
    return [(x.name, int(tex.te.schedule.InferBound(s)[x].extent)) for x in s[args[-1]].leaf_iter_vars]


def values(define):
    define(space := autotvm.ConfigSpace())
    return [str(space.get(n)["x"]) for n in range(len(space))]


@pytest.mark.parametrize(
    ("define", "wanted"),
    [
        (lambda cfg: cfg.define_split("x", 4, num_outputs=3), "-1 1 1|-1 2 1|-1 4 1|-1 1 2|-1 2 2|-1 1 4"),
        (lambda cfg: cfg.define_split("x", cfg.axis(6), "power2", num_outputs=2), "-1 1|-1 2|-1 4"),
        (lambda cfg: cfg.define_split("x", 6, "verbose", num_outputs=2, max_factor=4), "-1 1|-1 2|-1 3|-1 4"),
        (lambda cfg: cfg.define_split("x", 6, "power2", num_outputs=2, no_tail=True), "-1 1|-1 2"),
        (lambda cfg: cfg.define_split("x", te.var(), "candidate", num_outputs=2, candidate=[[-1, 5]]), "-1 5"),
        (lambda cfg: cfg.define_reorder("x", "abc", "interval_all", interval=(1, 3)), "0 1 2|0 2 1"),
        (lambda cfg: cfg.define_reorder("x", "abcde", "interleave", spatial=["ab", "cd"], reduce=["e"]), "0 2 1 3 4"),
        (lambda cfg: cfg.define_annotate("x", "ab", "try_vec"), "none none|none vec|vec none"),
        (lambda cfg: cfg.define_annotate("x", "abc", "bind_gpu"), "fuse blockIdx.x threadIdx.x"),
    ],
)
def test_the_values_of_a_knob(define, wanted):
    assert "|".join(x.translate(dict.fromkeys(b"[],'")) for x in values(define)) == wanted


def test_a_task_has_a_space_and_a_fallback():
    task = autotvm.task.create("tests/product", (8, "float32"), "llvm")
    assert (len(task.config_space), task.flop, task.workload) == (12, 1024, ("tests/product", 8, "float32"))
    assert loops(*task.instantiate(task.config_space.get(5)))[2:] == [("j.outer", 2), ("j.inner", 4), ("k", 8)]
    assert loops(*product(8, dtype="float32"))[-1] == ("j.inner", 2)
    task.config_space.multi_filter(lambda x: x["tile"].size[1] > x["rows"].val[0])
    assert len(task.config_space) == 6
    with refused("unknown-name", "did you mean 'tile'"):
        task.config_space["tiles"]
    with refused("unknown-name", "did you mean 'tests/product'"):
        autotvm.task.create("test/product", (), "llvm")
    with refused("dynamic-extent"):
        autotvm.task.create(product, (te.var("n"), "float32"), "llvm")


@pytest.mark.parametrize(
    "name",
    ["XGBTuner", *(pytest.param(f"{x}Tuner", marks=pytest.mark.thorough) for x in ("Random", "GridSearch", "GA"))],
)
def test_a_tuner_logs_and_the_best_is_applied(name, tmp_path):
    task, log = autotvm.task.create(product, (8, "float32"), "llvm"), tmp_path / "log"
    tuner, callbacks = getattr(autotvm.tuner, name)(task), [autotvm.callback.log_to_file(log)]
    tuner.tune(3, OPTION, callbacks=[*callbacks, autotvm.callback.progress_bar(3)])
    resumed = getattr(autotvm.tuner, name)(task)
    resumed.load_history(autotvm.record.load_from_file(log))
    resumed.tune(100, OPTION, callbacks=callbacks)
    pairs = list(autotvm.record.load_from_file(log))
    assert sorted(inp.config.index for inp, result in pairs if not result.error_no) == list(range(12))
    best = min(pairs, key=lambda pair: np.mean(pair[1].costs))[0].config
    assert best.index in (tuner.best_config.index, resumed.best_config.index)

    autotvm.record.pick_best(log, log)
    assert len(log.read_text().splitlines()) == 1
    with autotvm.apply_history_best(str(log)) as context, tex.target.Target("c"):
        s, args = product(8, "float32")
        assert context.query("cuda", task.workload).is_fallback
    assert loops(s, args) == loops(*task.instantiate(task.config_space.get(best.index)))
    check(s, args, [a := numbers(8, 8), a], a @ a)


KNOBS = [["tile", "sp", [-1, 8]], ["order", "re", [0, 2, 1]], ["rows", "ot", [2, "b"]]]
NAMED = ["llvm -keys=cpu -link-params=0", "tests/product", [8, "float32"], {}]


@pytest.mark.parametrize(
    "line",
    [
        {"input": NAMED, "config": {"index": 7, "code_hash": None, "entity": KNOBS}, "result": [[1e-6], 0, 1, 1.6e9]},
        {"i": [*NAMED, [], {"i": 7, "t": "", "c": None, "e": KNOBS}], "r": [[1e-6], 0, 1, 1.5e9], "v": 0.1},
    ],
)
def test_logs_that_tvm_wrote_load(line, tmp_path):
    failed = json.dumps(line).replace("[1e-06], 0", "[1e9], 4").replace("[-1, 8]", "[-1, 1]")
    (tmp_path / "log").write_text(f"# a comment\r\n{failed}\r\n{json.dumps(line)}\r\n{{}}", "utf-8-sig")
    with pytest.warns(tex.TexWarning, match="line 4"), autotvm.apply_history_best(tmp_path / "log"):
        assert loops(*product(8, "float32")) == [
            ("i.outer", 4),
            ("i.inner", 2),
            ("j.outer", 1),
            ("j.inner", 8),
            ("k", 8),
        ]
    with refused("not-supported", "pickle"):
        autotvm.record.decode("", "pickle")


@pytest.mark.parametrize(("saved", "kept"), [("cp1252", "cp1252"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-8")])
def test_pick_best_damages_no_line_that_it_keeps(saved, kept, tmp_path):
    best = Record("p", "c", "Xeon® Größe", {}, (1,)).as_line().encode().decode("unicode_escape")
    (log := tmp_path / "log").write_text(f"# café\n{best}\n{best.replace('[1]', '[2]')}\n", saved)
    autotvm.record.pick_best(log, log)
    assert log.read_bytes() == f"# café\n{best}\n".encode(kept)


def test_an_operator_and_its_schedule_share_a_config():
    @autotvm.register_topi_compute("tests/doubled")
    def doubled(cfg, A):
        cfg.define_split("tile", A.shape[0], num_outputs=2)
        if cfg.is_fallback:
            cfg["tile"] = SplitEntity([-1, 4])
        return A * 2

    @autotvm.register_topi_schedule("tests/doubled")
    def schedule(cfg, outs):
        cfg["tile"].apply(s := te.create_schedule(outs), outs[0], outs[0].op.axis[0])
        return s

    A = te.placeholder((8,))
    B = doubled(A)
    assert [n for _, n in loops(schedule([B]), [B])] == [2, 4]
    assert len(autotvm.task.create("tests/doubled", [A], "llvm").config_space) == 4


@pytest.mark.thorough
def test_the_auto_scheduler_tunes_resumes_and_prints(tmp_path):
    task, log = auto_scheduler.SearchTask(func=declared, args=(16,), target="llvm"), str(tmp_path / "log.json")
    runner, callbacks = auto_scheduler.LocalRunner(min_repeat_ms=0), [auto_scheduler.RecordToFile(log)]
    options = auto_scheduler.TuningOptions(2, runner=runner, measure_callbacks=callbacks, verbose=0)
    task.tune(options)
    preload = [auto_scheduler.PreloadMeasuredStates(log)]
    task.tune(options, auto_scheduler.SketchPolicy(task, auto_scheduler.XGBModel(), init_search_callbacks=preload))
    assert len({str(inp.state) for inp, _ in auto_scheduler.load_records(log)}) == 4
    assert "C(i, j) = " in str(task.compute_dag)

    s, args = auto_scheduler.SearchTask(workload_key=task.workload_key, target="llvm").apply_best(log)
    check(s, args, [a := numbers(16, 16), a], a @ a)
    exec(task.print_best(log), names := {})
    assert str(tex.lower(names["schedule"](args[-1:]), args)) == str(tex.lower(s, args))
    inp, _ = auto_scheduler.load_best_record(log, task.workload_key)
    assert task.compute_dag.print_python_code_from_state(inp.state) == task.print_best(log)
    with pytest.warns(tex.TexWarning, match="untuned"):
        auto_scheduler.SearchTask(declared, (8,), target="llvm").apply_best(log)
    with refused("bad-argument", "cannot read"):
        task.apply_best(tmp_path / "missing")


@pytest.mark.parametrize(
    ("trials", "winner"),
    [
        ([{"times": (2, 2, 2)}, {"times": (1, 1, 10)}, {"times": (3,)}], 1),
        ([{"times": (2,)}, {"times": (1,), "failure": "wrong-result"}], 0),
        ([{"times": (1,)}, {"times": (3,), "forced": True}, {"times": (4,)}], 1),
        ([{"times": (1,), "conditions": 8}, {"times": (2,), "conditions": 9}, {"times": (3,), "conditions": 9}], 1),
        ([{"times": (1,), "graph": "old"}, {"times": (3,), "graph": "new"}, {"times": (2,), "graph": "new"}], 2),
        ([{"times": (2,)}, {"times": (1,), "device": "another"}], 0),
    ],
    ids=["median", "failed", "forced", "conditions", "edited", "device"],
)
def test_every_route_takes_the_same_record(trials, winner, tmp_path):
    task = auto_scheduler.SearchTask(declared, (64,), target="c")
    records, own, workload = [], device_key(task.target), ("tests/any", 64)
    for date, trial in enumerate(map(dict, trials)):
        device, times, failure = trial.pop("device", own), trial.pop("times"), trial.pop("failure", "")
        notes = {"workload": workload, "kinds": {"C.rows": "ot"}, "workload_key": task.workload_key, **trial}
        records.append(Record(task.program, "c", device, {"C.rows": date + 2}, times, failure, "", date, notes))
    append_records(log := records_file(), records)
    wanted = records[winner].config

    assert tex.jit(task.inputs, task.outputs).config["C.rows"] == wanted["C.rows"]
    assert task.print_best(log) == tex.jit(task.inputs, task.outputs, config=wanted).script()
    autotvm.record.pick_best(log, tmp_path / "best")
    for path in (log, tmp_path / "best"):
        assert autotvm.apply_history_best(path).query("c", workload).get_other_option() == wanted
        assert auto_scheduler.load_best_record(path, task.workload_key, "c")[0].state.config == wanted


def test_results_made_by_hand_need_no_date():
    task = autotvm.task.create("tests/product", args=(8, "float32"), target="llvm")
    inputs = [autotvm.MeasureInput(task.target, task, task.config_space.get(index)) for index in range(3)]
    pairs = [
        (x, autotvm.MeasureResult((seconds,), 0, None, None)) for x, seconds in zip(inputs, (3, 1, 2), strict=True)
    ]
    assert autotvm.apply_history_best(pairs).query(task.target, task.workload).index == 1

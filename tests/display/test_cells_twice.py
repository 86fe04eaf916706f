"""A notebook's cell may run again, edited or not, and its new text is the one that counts."""

import json
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

import tex
from tests.support.running import refused
from tex import auto_scheduler, autotvm, te, tune
from tex.autotvm.record import from_pair
from tex.base.worker import Worker
from tex.tune.engine import Engine
from tex.tune.measure.bench import Outcome
from tex.tune.records import append_records

FIRST_CELL = """
import numpy as np
import tex
from tex import auto_scheduler, autotvm, relay, te, tir

A, a = te.placeholder((12,), name="A"), np.ones(12, "float32")

def result(B, target="c"):
    tex.build(te.create_schedule(B.op), [A, B], target)(a, b := np.zeros_like(a))
    return b[0]
"""

# Each runs with 2 for EDIT, again unchanged, and then with 3. Its last line comes to that number.
CELLS = {
    "register_func": """
        @tex.register_func("cells.scale")
        def scale(x, y):
            y.copyfrom(x.numpy() * EDIT)
        result(te.extern(A.shape, [A], lambda ins, outs: tir.call_packed("cells.scale", ins[0], outs[0])))
    """,
    "register_func of what is no def": """
        import functools
        tex.register_func("cells.number", functools.partial(int, EDIT))
        tex.get_global_func("cells.number")()
    """,
    "register_func in a module that is reloaded": """
        import pathlib, runpy
        pathlib.Path("mine.py").write_text("import tex; tex.register_func('cells.mine', lambda: EDIT)")
        runpy.run_path("mine.py", run_name="mine")
        tex.get_global_func("cells.mine")()
    """,
    "register_intrin_lowering": """
        tex.ir.register_intrin_lowering("tir.scale", "default", f=lambda call: call.args[0] * EDIT)
        tex.jit(A, te.compute(A.shape, lambda i: tir.call_intrin("float32", "tir.scale", A[i])))(a)[0]
    """,
    "register_op_attr": """
        kinds = {2: tir.CallEffectKind.Opaque, 3: tir.CallEffectKind.Pure}
        tex.ir.register_op_attr("tir.effect", "TCallEffectKind", kinds[EDIT])
        3 if type(tir.call_intrin("float32", "tir.effect")) is tir.Call else 2
    """,
    "register_target": """
        tex.target.register_target("mine", build=lambda function, target: EDIT)
        tex.build(te.create_schedule((B := A + 1).op), [A, B], "mine")
    """,
    "jit": "tex.jit(A, A * EDIT)(a)[0]",
    "a library": """
        tex.build(te.create_schedule((B := A * EDIT).op), [A, B]).export_library("scale.so")
        tex.runtime.load_module("scale.so")(a, b := np.zeros_like(a))
        b[0]
    """,
    "a kernel": """
        @tex.custom_info_register(tex.CustomRegOp().attr("by", "optional", "int", EDIT).get_op_info())
        @tex.kernel
        def scale(x, by):
            y = output_tensor(x.shape, x.dtype)
            for i in range(x.shape[0]):
                y[i] = x[i] * (by + EDIT) / 2
            return y
        tex.Custom(scale)(a)[0]
    """,
    "a pyfunc": """
        def scale(x):
            return x * EDIT
        tex.Custom(scale, lambda x: x, lambda x: x, "pyfunc")(a)[0]
    """,
    "a C function": """
        import pathlib
        pathlib.Path("scale.c").write_text("int Scale(int n, float **x) { *x[1] = *x[0] * EDIT; return 0; }")
        tex.Custom("scale.c:Scale", lambda x: x, lambda x: x, "aot")(a)[0]
    """,
    "a template": """
        @autotvm.template("cells/split")
        def split():
            (cfg := autotvm.get_config()).define_split("tile", 12, num_outputs=2)
            if EDIT == 2:
                cfg.fallback_split("tile", [-1, 2])
            return cfg["tile"].size[1]
        {2: 2, 1: 3}[split()]
    """,
    "what a template reads": """
        candidates = [EDIT, 4]
        if "choice" not in globals():
            @autotvm.template("cells/choice")
            def choice():
                (cfg := autotvm.get_config()).define_knob("n", candidates)
                return cfg["n"].val
        choice()
    """,
    "the schedule of an operator": """
        if "doubled" not in globals():
            doubled = autotvm.register_topi_compute("cells/doubled", lambda cfg, x: x * 2)
        @autotvm.register_topi_schedule("cells/doubled")
        def loops(cfg, outs):
            cfg.define_split("tile", 12, num_outputs=EDIT)
            return cfg["tile"].size
        len(loops(doubled(A)))
    """,
    "a workload": """
        @auto_scheduler.register_workload
        def scaled():
            return [A, A * EDIT]
        result(auto_scheduler.SearchTask("scaled", target="llvm").compute_dag.outputs[0])
    """,
    "relay": """
        x = relay.var("x", shape=(12,))
        relay.create_executor().evaluate(relay.Function([x], x * relay.const(EDIT, "float32")))(a).numpy()[0]
    """,
    "an operator of relay": """
        from tex.relay.operator import operator
        @operator("scale")
        def scale(data: "Tensor"):
            return data * EDIT
        result(relay.op.get("scale").rule(A))
    """,
    "the alias": """
        tex.compat.install()
        import tvm
        tvm.jit(A, A * EDIT)(a)[0]
    """,
}
TAKING_ANOTHERS_NAME = 'tex.register_func("tvm.contrib.cblas.matmul", len)', 'tex.register_func("cells.mine", len)'

SHELL = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell()
runs = [shell.run_cell(cell) for cell in json.load(sys.stdin)]
with open("results.json", "w") as file:
    json.dump([x.result if x.success else repr(x.error_in_exec) for x in runs], file, default=float)
"""


@pytest.mark.thorough
def test_each_cell_runs_again(tmp_path, monkeypatch):
    """It is one test, so that one shell is started."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    edited = [textwrap.dedent(cell).replace("EDIT", edit) for cell in CELLS.values() for edit in "223"]
    cells = json.dumps([FIRST_CELL, *edited, *TAKING_ANOTHERS_NAME])
    subprocess.run([sys.executable, "-c", SHELL], input=cells, text=True, cwd=tmp_path, check=True)
    _, *results, of_tex, of_a_module = json.loads((tmp_path / "results.json").read_text())
    assert {name: results[3 * n :][:3] for n, name in enumerate(CELLS)} == {name: [2, 2, 3] for name in CELLS}
    assert "already registered" in of_tex
    assert "already registered" in of_a_module


def test_a_target_with_a_pass_that_no_module_holds_reaches_a_worker():
    tex.target.register_target("of_a_cell", passes=[lambda stmt: stmt])
    with closing(Worker()) as worker:
        assert worker.call(str, tex.target.Target("of_a_cell")) == "of_a_cell"


def test_a_script_still_may_not_register_a_name_twice():
    tex.register_func("cells.once", len, override=True)
    with refused("bad-argument", "override=True"):
        tex.register_func("cells.once", max)


class Steady:
    """A bench on which every trial takes the same time."""

    device, machine, batch = "a formula", None, 8

    def __init__(self, seconds):
        self.seconds = seconds

    def measure(self, parcels, to_beat):
        return [(number, Outcome((self.seconds,))) for number, _ in enumerate(parcels)]


def edited_task(factor=2, loops=2, knobs=()):
    @autotvm.template("cells/edited")
    def edited():
        A, cfg = te.placeholder((12,), name="A"), autotvm.get_config()
        cfg.define_split("tile", 12, num_outputs=loops)
        for name in knobs:
            cfg.define_knob(name, [0, 1])
        return te.create_schedule((B := A * factor).op), [A, B]

    return autotvm.task.create(edited, (), "c")


@pytest.mark.parametrize(
    ("edit", "still_counts"), [({}, True), ({"knobs": ["unroll"]}, True), ({"factor": 3}, False), ({"loops": 3}, False)]
)
def test_the_log_of_a_template_outlives_only_edits_that_leave_it_true(edit, still_counts, tmp_path):
    old, log = list(Engine(edited_task(), Steady(1), tune.Grid, 0).run(2)), tmp_path / "log"
    engine = Engine(task := edited_task(**edit), Steady(2), tune.Grid, 0, old)
    assert engine.space.records == old * still_counts
    append_records(log, [*old, *engine.run(2)])
    assert all(from_pair(*pair).notes["graph"] for pair in autotvm.record.load_from_file(log))

    autotvm.record.pick_best(log, tmp_path / "best")
    for path in (log, tmp_path / "best"):
        assert autotvm.apply_history_best(path).query("c", task.workload).cost == (1 if still_counts else 2)


def test_a_log_that_names_no_graph_still_counts():
    (record,) = Engine(edited_task(), Steady(1), tune.Grid, 0).run(1)
    del record.notes["graph"]
    assert Engine(edited_task(), Steady(1), tune.Grid, 0, [record]).space.records == [record]


def test_the_best_record_of_a_workload_is_of_its_last_graph(tmp_path):
    for factor in 1, 2:

        @auto_scheduler.register_workload
        def scaled(factor=factor):
            return [A := te.placeholder((12,), name="A"), A * (factor + 1)]

        task = auto_scheduler.SearchTask(scaled, target="c")
        append_records(tmp_path / "log", Engine(task, Steady(factor), tune.Grid, 0).run(1))
    assert auto_scheduler.load_best_record(tmp_path / "log", task.workload_key)[1].costs == (2,)

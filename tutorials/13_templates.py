# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 13. Templates, and TVM's two tuners
#
# Lesson 12 tuned the automatic scheduler's decisions. To tune a schedule of your own, write it as a *template*: where
# you would guess a number, define a knob. This is TVM's AutoTVM.

# %%
import tempfile
from pathlib import Path

import numpy as np

import tex
from tex import auto_scheduler, autotvm, te


def declare(n):
    A, B = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
    k = te.reduce_axis((0, n), name="k")
    return A, B, te.compute((n, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")


@autotvm.template("lesson/product")
def product(n):
    A, B, C = declare(n)
    (i, j), (k,) = C.op.axis, C.op.reduce_axis
    s, cfg = te.create_schedule(C.op), autotvm.get_config()
    cfg.define_split("rows", i, num_outputs=2, max_factor=8)
    cfg.define_split("columns", j, num_outputs=2, filter=lambda split: 8 <= split.size[-1] <= 64)
    cfg.define_knob("unroll", [False, True])

    io, ii = cfg["rows"].apply(s, C, i)
    jo, ji = cfg["columns"].apply(s, C, j)
    s[C].reorder(io, jo, k, ii, ji)
    s[C].vectorize(ji)
    if cfg["unroll"].val:
        s[C].unroll(ii)
    return s, [A, B, C]


task = autotvm.task.create("lesson/product", args=(128,), target="llvm")
print(task.config_space)

# %% [markdown]
# ## Tuning the template
#
# The tuner runs the template once for each config, and checks the numbers of what it builds. A config that is refused,
# crashes or takes too long costs one trial, and no more.

# %%
folder = Path(tempfile.mkdtemp())
tuner = autotvm.tuner.XGBTuner(task)
tuner.tune(
    n_trial=10,
    measure_option=autotvm.measure_option("local", autotvm.LocalRunner(min_repeat_ms=5)),
    callbacks=[autotvm.callback.log_to_file(folder / "template.log"), autotvm.callback.progress_bar(10)],
)
print({knob: tuner.best_config[knob] for knob in task.config_space.space_map})

# %% [markdown]
# Inside `apply_history_best`, a call of the template gets the best config in the log. Outside, each knob takes its
# first value.

# %%
a, b = np.random.default_rng(0).random((2, 128, 128), "float32")


def check(s, args):
    c = np.empty_like(a)
    tex.build(s, args, "llvm")(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)


with autotvm.apply_history_best(folder / "template.log"), tex.target.Target("llvm"):
    check(*product(128))

# %% [markdown]
# ## With no template
#
# TVM's `auto_scheduler` needs only the declaration. In tex it is another face of lesson 12's search. `print_best` gives
# the winner as Python, which is a good start for a template.

# %%
auto_scheduler.register_workload(declare)
search, log = auto_scheduler.SearchTask(func=declare, args=(128,), target="llvm"), folder / "automatic.json"
search.tune(auto_scheduler.TuningOptions(num_measure_trials=4, measure_callbacks=[auto_scheduler.RecordToFile(log)]))
tex.show(search.print_best(log), language="python")
check(*search.apply_best(log))

# %% [markdown]
# **Try it:** give the template a knob that splits `k`, and use `define_reorder` to let the tuner order `io`, `jo` and
# the outer part of `k`. Does the best order change between n = 128 and n = 1024?

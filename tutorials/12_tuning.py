# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 12. Tuning
#
# `tex.jit` picks a schedule by reasoning about the machine. Reasoning misses things, so a tuner measures instead. Here
# is a product with a few rows and an odd number of columns, for which the best tile is not obvious.

# %%
import os
import tempfile
from pathlib import Path

import numpy as np

import tex
from tex import te, tune

A, B = te.placeholder((20, 300), name="A"), te.placeholder((300, 203), name="B")
k = te.reduce_axis((0, 300), name="k")
C = te.compute((20, 203), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")

folder = Path(tempfile.mkdtemp())
untuned = tex.jit([A, B], C, config={})
print(untuned.config)

# %% [markdown]
# ## Knobs
#
# Each of those entries is a *knob*: a decision that could have gone another way. `vectors` and `rows` give the tile of
# sums that stays in registers, as in lesson 9. Set one by hand, and the scheduler fits the rest around it.

# %%
tex.show(tex.jit([A, B], C, config={"C.vectors": 1}).script(), language="python")

# %% [markdown]
# ## A search
#
# A *trial* builds one config and times it. The first is the untuned schedule, so the search can only gain. Each trial
# goes into the log as it ends: stop the cell, run it again, and it goes on from there. A real search takes about 200
# trials.

# %%
task = tune.Task([A, B], C, "c")
result = tune.search(task, trials=8, log=folder / "product.jsonl")
tex.show(result)

# %% [markdown]
# ## Keeping the result
#
# Once a result is *committed*, `tex.jit` uses it whenever it meets the same program on the same kind of device, in any
# process. `TEX_RECORDS` names the file; this lesson uses one of its own, and leaves yours alone.

# %%
os.environ["TEX_RECORDS"] = str(folder / "committed.jsonl")
result.commit(force=True)  # even if an earlier run of this cell committed a faster one
tuned = tex.jit([A, B], C)
assert tuned.config == result.config

a, b = np.random.default_rng(0).random((20, 300), "float32"), np.random.default_rng(1).random((300, 203), "float32")
np.testing.assert_allclose(tuned(a, b), a @ b, rtol=1e-5)

# %% [markdown]
# ## A strategy of your own
#
# A strategy yields configs, and may look at the trials so far. This one changes one knob of the best config at a time.
# It shares the log, so it starts from all that the first search found.


# %%
class Climb(tune.Strategy):
    def configs(self):
        while True:
            yield self.space.mutate(self.space.best()[0].config, self.random)


print(tune.search(task, trials=11, strategy=Climb, log=folder / "product.jsonl"))

# %% [markdown]
# **Try it:** tune the product for 64 trials with `strategy="random"` and with `"learned"`, each with a log of its own,
# and compare their `result.plot()`. Then tune a convolution from `topi`: which knobs does it have that this lacks?

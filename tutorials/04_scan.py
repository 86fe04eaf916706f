# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 4. Scan
#
# The elements of a `compute` are independent: none can read another. In a *recurrence*, each row is made from earlier
# rows. `te.scan` declares one.
#
# Our example is a set of leaky tanks. Each day a tank keeps 90% of its water, and gets that day's inflow:
#
# ```python
# level[0] = inflow[0]
# level[t] = 0.9 * level[t - 1] + inflow[t]
# ```
#
# The second line mentions the result before it exists. So a placeholder, the *state*, stands in for it. `te.scan` ties
# the first row, the rule for the other rows and the state together. Time is always the first index.

# %%
import numpy as np

import tex
from tex import te
from tex.testing import refused

days, tanks = 30, 16
Inflow = te.placeholder((days, tanks), name="Inflow")
State = te.placeholder((days, tanks), name="State")
First = te.compute((1, tanks), lambda t, i: Inflow[0, i], name="First")
Next = te.compute((days, tanks), lambda t, i: 0.9 * State[t - 1, i] + Inflow[t, i], name="Next")
Level = te.scan(First, Next, State, inputs=[Inflow], name="Level")

s = te.create_schedule(Level.op)
tex.show(Level.op, tex.lower(s, [Inflow, Level]))

# %% [markdown]
# `First`, `Next` and `State` have no memory of their own: all three are `Level`. The loop over `t` starts at 1,
# after the row that `First` gives. In NumPy, the same is a Python loop.

# %%
rng = np.random.default_rng(0)
inflow = rng.random((days, tanks), "float32")
expected = inflow.copy()
for t in range(1, days):
    expected[t] += 0.9 * expected[t - 1]

level = np.full_like(inflow, np.nan)
tex.build(s, [Inflow, Level], target="c")(inflow, level)
np.testing.assert_allclose(level, expected, rtol=1e-5)

# %% [markdown]
# ## Time runs in order
#
# A day needs the day before, so the loop over days cannot be parallel.

# %%
with refused("bad-scan"):
    s[Level].parallel(Level.op.scan_axis)

# %% [markdown]
# Within one day, the tanks are independent. Schedule `First` and `Next` like any other stage.

# %%
s = te.create_schedule(Level.op)
s[First].vectorize(First.op.axis[1])
s[Next].vectorize(Next.op.axis[1])
tex.show(tex.lower(s, [Inflow, Level]))

level = np.full_like(inflow, np.nan)
tex.build(s, [Inflow, Level], target="c")(inflow, level)
np.testing.assert_allclose(level, expected, rtol=1e-5)

# %% [markdown]
# ## Only the past can be read
#
# Forget the `- 1`, and a row is made from itself.

# %%
Circular = te.compute((days, tanks), lambda t, i: 0.9 * State[t, i] + Inflow[t, i], name="Circular")
with refused("bad-scan"):
    Wrong = te.scan(First, Circular, State, inputs=[Inflow], name="Wrong")
    tex.build(te.create_schedule(Wrong.op), [Inflow, Wrong], target="c")

# %% [markdown]
# ## A step of several stages
#
# Now join the tanks with pipes: each day, the share `Pipes[j, i]` of tank `j` flows to tank `i`. That is a sum, and a
# sum needs a stage of its own. Every stage between the state and the update runs inside the loop over days. Attached
# to the loop over tanks, `Piped` needs room for just one number.

# %%
Pipes = te.placeholder((tanks, tanks), name="Pipes")
j = te.reduce_axis((0, tanks), name="j")
Piped = te.compute((days, tanks), lambda t, i: te.sum(State[t - 1, j] * Pipes[j, i], axis=j), name="Piped")
Next = te.compute((days, tanks), lambda t, i: Piped[t, i] + Inflow[t, i], name="Next")
Level = te.scan(First, Next, State, inputs=[Inflow], name="Level")

s = te.create_schedule(Level.op)
s[Piped].compute_at(s[Next], Next.op.axis[1])
tex.show(s, tex.lower(s, [Inflow, Pipes, Level]))

pipes = rng.dirichlet(np.ones(tanks), size=tanks).astype("float32")  # each row sums to 1
expected = inflow.copy()
for t in range(1, days):
    expected[t] += expected[t - 1] @ pipes

level = np.full_like(inflow, np.nan)
tex.build(s, [Inflow, Pipes, Level], target="c")(inflow, pipes, level)
np.testing.assert_allclose(level, expected, rtol=1e-5)

# %% [markdown]
# **Try it:** let the water take two days through the pipes. How many rows must `First` have?

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 1. First steps
#
# A tex program has two parts. The *declaration* says what each element of a result is. The *schedule* says in which
# order the elements are computed. This lesson takes one declaration all the way to a function that you can call.
#
# ## Declare
#
# We add two vectors. A `placeholder` is an input: it has a shape and a type, but no numbers yet. `compute` takes a
# shape and a rule, which gives the element at index `i`.
#
# In a notebook, whatever a cell ends with shows itself. `tex.show` does that from anywhere, and in a script it prints.

# %%
import numpy as np

import tex
from tex import te
from tex.testing import refused

A = te.placeholder((8,), "float32", name="A")
B = te.placeholder((8,), "float32", name="B")
C = te.compute((8,), lambda i: A[i] + B[i], name="C")
tex.show(C.op)

# %% [markdown]
# Nothing was computed. Python called the rule once, with a symbol for `i`, and tex kept the formula.
#
# ## Schedule and look
#
# The default schedule has one loop for each dimension. `tex.lower` writes the loops out. Its list names the arguments
# of the function, and the result is one of them.

# %%
s = te.create_schedule(C.op)
tex.show(s, tex.lower(s, [A, B, C]))

# %% [markdown]
# ## Build, call and check
#
# `tex.build` writes those loops as C and compiles them. The caller provides the memory for the result. Fill it with NaN
# first: then an element that the function forgot cannot look right by luck.

# %%
add = tex.build(s, [A, B, C], target="c")

a, b = np.arange(8, dtype="float32"), np.full(8, 10, "float32")
c = np.full(8, np.nan, "float32")
add(a, b, c)
np.testing.assert_array_equal(c, a + b)
tex.show(add, c)

# %% [markdown]
# The function checks its arguments. NumPy makes `float64` arrays unless it is told otherwise, so sooner or later you
# will meet this refusal. Every refusal is a `tex.TexError`; `refused` prints one and lets the lesson go on.

# %%
with refused("argument-mismatch"):
    add(a, b, np.empty(8))

# %% [markdown]
# ## Any length
#
# A size may be a `te.var`. Each call takes its value from the arrays. Let us use one for the change in temperature
# since yesterday. The first attempt has a bug: day 0 has no yesterday. NumPy would read index -1 as the last day, and C
# would read whatever lies before the array. tex refuses to build it.

# %%
days = te.var("days")
Heat = te.placeholder((days,), name="Heat")
Change = te.compute((days,), lambda day: Heat[day] - Heat[day - 1], name="Change")
with refused("read-out-of-bounds"):
    tex.build(te.create_schedule(Change.op), [Heat, Change], target="c")

# %% [markdown]
# ## Conditions
#
# Python's `if` cannot mend it, because it would have to decide while `day` is still a symbol. `te.if_then_else` decides
# when the function runs, and evaluates only the side that it chooses.

# %%
Change = te.compute((days,), lambda day: te.if_then_else(day > 0, Heat[day] - Heat[day - 1], 0), name="Change")
changes = tex.build(te.create_schedule(Change.op), [Heat, Change], target="c")
tex.show(Change.op)

for size in (1, 7, 3650):
    heat, change = np.random.default_rng(0).random(size, "float32"), np.full(size, np.nan, "float32")
    changes(heat, change)
    np.testing.assert_array_equal(change, np.diff(heat, prepend=heat[0]))

# %% [markdown]
# ## Time it
#
# One call is too short to time from Python. A `time_evaluator` calls the function many times from C, and reports the
# time of one call.

# %%
timer = changes.time_evaluator(changes.entry_name, tex.cpu(), repeat=3, min_repeat_ms=10)
tex.show(timer(heat, change))

# %% [markdown]
# **Try it:** declare the mean of each day and its two neighbours, with `days - 2` elements so that it needs no
# condition.

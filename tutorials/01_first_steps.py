# %% [markdown]
# # 1. First steps
#
# A tex program has two parts. The *declaration* says what each element of a result is. The *schedule* says in which
# order the elements are computed. This lesson takes one declaration all the way to a function that you can call.
#
# ## Declare
#
# We convert a week of temperatures from Fahrenheit to Celsius. A `placeholder` is an input: it has a shape and a type,
# but no numbers yet. `compute` takes a shape and a rule, which gives the element at index `day`.

# %%
import numpy as np

import tex
from tex import te

Fahrenheit = te.placeholder((7,), "float32", name="Fahrenheit")
Celsius = te.compute((7,), lambda day: (Fahrenheit[day] - 32) / 1.8, name="Celsius")
print(Celsius.op.body[0])

# %% [markdown]
# Nothing was computed. Python called the rule once, with a symbol for `day`, and tex kept the formula.
#
# ## Schedule and look
#
# The default schedule has one loop for each dimension. `tex.lower` shows the loops. Its list names the arguments of
# the function, and the result is one of them.

# %%
s = te.create_schedule(Celsius.op)
print(tex.lower(s, [Fahrenheit, Celsius]))

# %% [markdown]
# ## Build, call and check
#
# `tex.build` writes those loops as C and compiles them. The caller provides the memory for the result. Fill it with NaN
# first: then an element that the function forgot cannot look right by luck.

# %%
convert = tex.build(s, [Fahrenheit, Celsius], target="c")

week = np.array([50, 59, 68, 77, 68, 41, 32], "float32")
celsius = np.full(7, np.nan, "float32")
convert(week, celsius)
np.testing.assert_allclose(celsius, (week - 32) / 1.8, rtol=1e-6)
print(celsius)

# %% [markdown]
# The function checks its arguments. NumPy makes `float64` arrays unless it is told otherwise, so sooner or later you
# will meet this refusal. Every refusal is a `tex.TexError`.

# %%
try:
    convert(week, np.empty(7))
except tex.TexError as error:
    print(error)
else:
    raise AssertionError("tex should have refused")

# %% [markdown]
# ## Any number of days
#
# A size may be a `te.var`. Each call takes its value from the arrays. Let us use one for the change since yesterday.
# The first attempt has a bug: day 0 has no yesterday. NumPy would read index -1 as the last day, and C would read
# whatever lies before the array. tex refuses to build it.

# %%
days = te.var("days")
Heat = te.placeholder((days,), name="Heat")
Change = te.compute((days,), lambda day: Heat[day] - Heat[day - 1], name="Change")
try:
    tex.build(te.create_schedule(Change.op), [Heat, Change], target="c")
except tex.TexError as error:
    print(error)
else:
    raise AssertionError("tex should have refused")

# %% [markdown]
# ## Conditions
#
# Python's `if` cannot mend it, because it would have to decide while `day` is still a symbol. `te.if_then_else` decides
# when the function runs, and evaluates only the side that it chooses.

# %%
Change = te.compute((days,), lambda day: te.if_then_else(day > 0, Heat[day] - Heat[day - 1], 0), name="Change")
s = te.create_schedule(Change.op)
print(tex.lower(s, [Heat, Change]))
changes = tex.build(s, [Heat, Change], target="c")

for size in (1, 7, 365):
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
print(f"{len(heat)} days take {timer(heat, change).median * 1e9:.0f} ns")

# %% [markdown]
# **Try it:** declare the mean of each day and its two neighbours, with `days - 2` elements so that it needs no
# condition.

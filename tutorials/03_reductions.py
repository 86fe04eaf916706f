# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 3. Reductions
#
# A reduction combines many values into one. It has a loop that is not an index of the result: a *reduce axis*.
#
# We have the rainfall of each hour at a few weather stations, and want each station's total. `run` builds a schedule
# and calls it on our data.

# %%
import numpy as np

import tex
from tex import te
from tex.testing import refused

stations, hours = 3, 1024
Rain = te.placeholder((stations, hours), name="Rain")
hour = te.reduce_axis((0, hours), name="hour")
Total = te.compute((stations,), lambda i: te.sum(Rain[i, hour], axis=hour), name="Total")

rain = np.random.default_rng(0).exponential(size=(stations, hours)).astype("float32")


def run(s, Result, target="c"):
    device = tex.device(target)
    result = tex.nd.array(np.full(stations, np.nan, "float32"), device)
    tex.build(s, [Rain, Result], target)(tex.nd.array(rain, device), result)
    return result.numpy()


s = te.create_schedule(Total.op)
tex.show(Total.op, tex.lower(s, [Rain, Total]))
np.testing.assert_allclose(run(s, Total), rain.sum(axis=1), rtol=1e-5)

# %% [markdown]
# The loops show two steps: set the total to zero, then add to it. `te.min` and `te.max` work in the same way.
#
# ## A reduction is a whole stage
#
# A mean is a sum and then a division. The division can happen only after the loop has ended, so it cannot be in the
# same rule.

# %%
with refused("nested-reduction"):
    te.compute((stations,), lambda i: te.sum(Rain[i, hour], axis=hour) / hours, name="Mean")

Mean = te.compute((stations,), lambda i: Total[i] / hours, name="Mean")
np.testing.assert_allclose(run(te.create_schedule(Mean.op), Mean), rain.mean(axis=1), rtol=1e-5)

# %% [markdown]
# ## Your own reduction
#
# `comm_reducer` takes a way to combine two values, and the value to start from. The order of combining must not matter,
# because a schedule may change it. `where` leaves values out. Together they give the length of the vector of all heavy
# showers.

# %%
length = te.comm_reducer(lambda a, b: te.sqrt(a * a + b * b), lambda dtype: te.const(0, dtype), name="length")
Heavy = te.compute((stations,), lambda i: length(Rain[i, hour], axis=hour, where=Rain[i, hour] > 3), name="Heavy")
s = te.create_schedule(Heavy.op)
tex.show(tex.lower(s, [Rain, Heavy]))
np.testing.assert_allclose(run(s, Heavy), np.linalg.norm(rain * (rain > 3), axis=1), rtol=1e-5)

# %% [markdown]
# ## A reduce axis cannot simply run in parallel
#
# Three stations are too few to keep many cores busy, so it is tempting to share out the hours. But then two cores would
# read the same old total, each add to it, and one would overwrite the other. That is a *race*.

# %%
s = te.create_schedule(Total.op)
with refused("reduction-race"):
    s[Total].parallel(hour)
    run(s, Total)

# %% [markdown]
# ## rfactor
#
# Give each core a total of its own, and add those up at the end. `rfactor` does this: it makes a new stage in which one
# reduce axis has become an ordinary index, the first. An ordinary index may be parallel.
#
# The additions now happen in another order, so the last digits of a float may change. That is why we compare with a
# tolerance.

# %%
s = te.create_schedule(Total.op)
part, _ = s[Total].split(hour, nparts=8)
Parts = s.rfactor(Total, part)
s[Parts].parallel(s[Parts].op.axis[0])
tex.show(tex.lower(s, [Rain, Total]))
np.testing.assert_allclose(run(s, Total), rain.sum(axis=1), rtol=1e-5)

# %% [markdown]
# ## On a GPU
#
# A GPU runs *blocks* of *threads*, and `bind` gives a loop's iterations to them (lesson 10 has more). The threads of
# one block can exchange values, so a reduce axis may be bound to `threadIdx`. Here each station gets a block. Each of
# its 32 threads sums every 32nd hour, and tex combines their results. Without a GPU, this runs in an emulator.
#
# `rfactor` gives the stage new axes. Take them from `s[Total].op`: `Total.op` still has the old ones.

# %%
s = te.create_schedule(Total.op)
_, lane = s[Total].split(hour, factor=32)
Parts = s.rfactor(Total, lane)
(station,), (lane,) = s[Total].op.axis, s[Total].op.reduce_axis
s[Total].bind(station, te.thread_axis("blockIdx.x"))
s[Total].bind(lane, te.thread_axis("threadIdx.x"))
s[Parts].compute_at(s[Total], lane)
tex.show(s, tex.lower(s, [Rain, Total]))
np.testing.assert_allclose(run(s, Total, "cuda"), rain.sum(axis=1), rtol=1e-5)

# %% [markdown]
# **Try it:** on the CPU, factor out `lane` with `factor_axis=1`, move it innermost in `Parts`, and vectorize it.

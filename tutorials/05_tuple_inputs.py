# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 5. Tuple inputs
#
# Some results belong together: the two coordinates of a point, or a best score and who scored it. A rule may return a
# tuple, and a reduction may combine tuples.
#
# ## One stage, two results
#
# We turn points by a quarter of a right angle. The rule returns both new coordinates, so `compute` returns two tensors.
# They share one operation, and therefore one loop and one schedule.

# %%
import numpy as np

import tex
from tex import te
from tex.testing import refused

n = 100
X, Y = te.placeholder((n,), name="X"), te.placeholder((n,), name="Y")
cos, sin = np.cos(np.pi / 8).item(), np.sin(np.pi / 8).item()
U, V = te.compute((n,), lambda i: (cos * X[i] - sin * Y[i], sin * X[i] + cos * Y[i]), name="Turned")
assert U.op.same_as(V.op)

s = te.create_schedule(U.op)
tex.show(tex.lower(s, [X, Y, U, V]))

x, y = np.random.default_rng(0).standard_normal((2, n), "float32")
u, v = np.full((2, n), np.nan, "float32")
tex.build(s, [X, Y, U, V], target="c")(x, y, u, v)
np.testing.assert_allclose(u + 1j * v, (x + 1j * y) * np.exp(1j * np.pi / 8), rtol=1e-5)

# %% [markdown]
# ## Reducing pairs
#
# Which point is nearest to the origin, for a taxi that drives along the axes? `te.min` would give the distance, but
# forget the point. So we reduce pairs of a distance and an index. The reducer says which of two pairs wins, and which
# pair to start from: one that loses to all.
#
# A schedule may combine the pairs in any order. If equal distances went to whichever pair came first, the answer would
# depend on the schedule. So a tie goes to the lower index.


# %%
def nearer(a, b):
    (distance_a, index_a), (distance_b, index_b) = a, b
    a_wins = te.any(distance_a < distance_b, te.all(distance_a == distance_b, index_a < index_b))
    return te.if_then_else(a_wins, distance_a, distance_b), te.if_then_else(a_wins, index_a, index_b)


def farthest(distance_type, index_type):
    return te.max_value(distance_type), te.max_value(index_type)


nearest = te.comm_reducer(nearer, farthest, name="nearest")
k = te.reduce_axis((0, n), name="k")
Distance, Index = te.compute((), lambda: nearest((te.abs(X[k]) + te.abs(Y[k]), k), axis=k), name="Nearest")

s = te.create_schedule(Index.op)
tex.show(tex.lower(s, [X, Y, Distance, Index]))

# %% [markdown]
# Both new values are worked out before either is stored, since each depends on the old distance.
#
# To test the rule for ties, we put two points equally near. Then `rfactor` deals the points out to four partial
# results, in such a way that the later point is met first. The answer stays NumPy's.

# %%
x[[7, 40]], y[[7, 40]] = 0.001, 0.002
dealt = te.create_schedule(Index.op)
dealt.rfactor(Index, dealt[Index].split(k, factor=4)[1])

for schedule in (s, dealt):
    distance, index = np.array(np.nan, "float32"), np.array(-1, "int32")
    tex.build(schedule, [X, Y, Distance, Index], target="c")(x, y, distance, index)
    assert (distance, index) == (np.min(abs(x) + abs(y)), np.argmin(abs(x) + abs(y)))
    print(f"point {index} is nearest")

# %% [markdown]
# ## One stage has one reduction
#
# The left and right ends of the points are a `min` and a `max`. Those are two reductions, so they cannot share a stage.

# %%
with refused("bad-reduction"):
    te.compute((), lambda: (te.min(X[k], axis=k), te.max(X[k], axis=k)), name="Ends")

# %% [markdown]
# One reduction of pairs finds both, and reads the points only once.

# %%
span = te.comm_reducer(
    lambda a, b: (te.min(a[0], b[0]), te.max(a[1], b[1])),
    lambda low_type, high_type: (te.max_value(low_type), te.min_value(high_type)),
    name="span",
)
Left, Right = te.compute((), lambda: span((X[k], X[k]), axis=k), name="Ends")

left, right = np.array(np.nan, "float32"), np.array(np.nan, "float32")
tex.build(te.create_schedule(Left.op), [X, Left, Right], target="c")(x, left, right)
assert (left, right) == (x.min(), x.max())

# %% [markdown]
# **Try it:** find the whole bounding box of the points with one reduction of four values.

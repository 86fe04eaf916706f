# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 15. Custom operators
#
# A new operator usually starts as a few loops, and ends inside a larger graph that must be fast and must train.
# `tex.Custom` takes it the whole way.
#
# ## Loops first
#
# Here is the distance from each point to each centre. On NumPy arrays a kernel is plain Python, so you can `print` in
# it, or step through it.

# %%
# ruff: noqa: F821  (a kernel's own names need no import)
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tex
from tex import te, topi
from tex.testing import refused


@tex.kernel
def distances(points, centres):
    d = output_tensor((points.shape[0], centres.shape[0]), points.dtype)
    for p, c in grid(d.shape):
        total = 0.0
        for k in reduce(points.shape[1]):
            gap = points[p, k] - centres[c, k]
            total += gap * gap
        d[p, c] = sqrt(total)
    return d


rng = np.random.default_rng(0)
points, centres = rng.standard_normal((6, 5), "float32"), rng.standard_normal((3, 5), "float32")
gaps = points[:, None] - centres
wanted = np.sqrt((gaps**2).sum(axis=2))
np.testing.assert_allclose(distances(points, centres), wanted, rtol=1e-5)

# %% [markdown]
# As an operator it is compiled, once for each set of shapes and dtypes that it meets.

# %%
op = tex.Custom(distances)
np.testing.assert_allclose(op(points, centres), wanted, rtol=1e-5)

# %% [markdown]
# ## In a graph
#
# On tensors, the operator gives a tensor. Its loops write each element once, after a sum, so tex turns them into
# `te.compute` stages. Nothing shows where the kernel ends: its square root and the exponential are one statement.

# %%
Points, Centres = te.placeholder((6, 5), name="Points"), te.placeholder((3, 5), name="Centres")
Nearness = topi.exp(-op(Points, Centres))
nearness = tex.jit([Points, Centres], Nearness)
tex.show(tex.lower(nearness.schedule, [Points, Centres, Nearness]))
np.testing.assert_allclose(nearness(points, centres), np.exp(-wanted), rtol=1e-5)

# %% [markdown]
# Such stages have gradients too. Which way should each centre move, to be nearer to all the points?

# %%
Head = te.placeholder((6, 3), name="Head")
pull = tex.jit([Points, Centres, Head], te.gradient(Nearness, [Centres], Head))
by_hand = ((np.exp(-wanted) / wanted)[:, :, None] * gaps).sum(axis=0)
np.testing.assert_allclose(pull(points, centres, np.ones((6, 3), "float32")), by_hand, atol=1e-5)

# %% [markdown]
# ## A hint that is false
#
# Each step of a running sum needs the one before, so `parallel` is wrong here. In a `tex.kernel` it is only a hint: tex
# shows the two iterations that clash, and keeps the order.


# %%
@tex.kernel
def running_sum(x):
    for i in parallel(1, x.shape[0]):
        x[i] += x[i - 1]
    return x


x = np.arange(5, dtype="float32")
with warnings.catch_warnings(record=True, action="always") as caught:
    assert tex.Custom(running_sum)(x).tolist() == [0, 1, 3, 6, 10]
print(caught[0].message)
assert x.tolist() == [0, 1, 2, 3, 4]

# %% [markdown]
# ## Code that tex cannot read
#
# The same running sum, in C. tex cannot infer its shape, so we say that it is the input's, and so is its dtype.

# %%
folder = tempfile.TemporaryDirectory()
source = Path(folder.name, "sums.c")
source.write_text("""
#include <stdint.h>

int RunningSum(int nparam, void **params, int *ndims, int64_t **shapes, const char **dtypes,
               void *stream, void *extra) {
  const float *x = params[0];
  float *y = params[1], total = 0;
  for (int64_t i = 0; i < shapes[0][0]; ++i) y[i] = total += x[i];
  return 0;
}
""")
in_c = tex.Custom(f"{source}:RunningSum", out_shape=lambda x: x, out_dtype=lambda x: x)
assert in_c(x).tolist() == [0, 1, 3, 6, 10]

X, Weights = te.placeholder((5,), name="X"), te.placeholder((5,), name="Weights")
with refused("no-gradient"):
    te.gradient(in_c(X), [X], Weights)

# %% [markdown]
# Nor can it derive the gradient, so we supply that as a `bprop`. It is a running sum from the other end. A registration
# also keeps other dtypes away from code that assumes `float`.

# %%
F32 = tex.DataType.F32_Default
in_c = tex.Custom(
    f"{source}:RunningSum",
    out_shape=lambda x: x,
    out_dtype=lambda x: x,
    bprop=lambda x, out, dout: (topi.flip(in_c(topi.flip(dout, 0)), 0),),
    reg_info=tex.CustomRegOp().input(0, "x").output(0, "y").dtype_format(F32, F32).get_op_info(),
)
backward = tex.jit([X, Weights], te.gradient(in_c(X), [X], Weights))
assert backward(x, np.ones(5, "float32")).tolist() == [5, 4, 3, 2, 1]

with refused("argument-mismatch"):
    in_c(x.astype("float64"))

# %% [markdown]
# **Try it:** put a `print(p, c, total)` in `distances`, and run the graph with `func_type="pyfunc"`. Why does
# the cell after that one then have no gradient?

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 11. Einstein strings
#
# Most operators are a line of index notation. `tex.einstein` reads such a line, and declares the tensors that you would
# have written with `te.compute`.
#
# ## One statement
#
# Names in capitals are axes. `I` and `J` stand on the left, so they are the result's. `K` does not, so `+=!` sums over
# it. Each axis is as long as the dimensions that it indexes.

# %%
import numpy as np

import tex
from tex.testing import refused

rng = np.random.default_rng(0)
product = tex.einstein("c[I, J] +=! a[I, K] * b[K, J]", {"a": "float32[6, 5]", "b": "float32[5, 7]"})
tex.show(product.outputs[0].op)

# %% [markdown]
# These are ordinary tensors, and every earlier lesson applies to them. Here we leave the schedule to `tex.jit`.

# %%
a, b = rng.standard_normal((6, 5), "float32"), rng.standard_normal((5, 7), "float32")
np.testing.assert_allclose(tex.jit(product.inputs, product.outputs)(a, b), a @ b, atol=1e-5)

# %% [markdown]
# ## Ranges and edges
#
# Let us smooth a signal with a window of three. `T + K - 1` is not an axis alone, so it says nothing of how far `T`
# runs: `where` does. But the first window starts before the signal.

# %%
inputs = {"signal": "float32[10]", "window": "float32[3]"}
with refused("read-out-of-bounds"):
    tex.einstein("smooth[T] +=! signal[T + K - 1] * window[K] where T in 10", inputs)

# %% [markdown]
# `a.when(conditions, b)` evaluates `a` only where the conditions hold, so it pads without a padded copy.

# %%
smoothing = tex.einstein(
    "smooth[T] +=! signal[T + K - 1].when([T + K >= 1, T + K < 11], 0) * window[K] where T in 10", inputs
)
signal, window = rng.standard_normal(10, "float32"), np.array([0.25, 0.5, 0.25], "float32")
smooth = tex.jit(smoothing.inputs, smoothing.outputs)(signal, window)
np.testing.assert_allclose(smooth, np.convolve(signal, window, "same"), atol=1e-6)
tex.show(smoothing.outputs[0].op)

# %% [markdown]
# ## Several statements
#
# A softmax takes three. `>=!` is the maximum. Only the last result is an output, so the scheduler is free to compute
# the other two inside its loop over the rows, as its picture and its script show.

# %%
softmax = tex.einstein(
    """
    top[R] >=! x[R, C];
    total[R] +=! (x[R, C] - top[R]).call(`exp`);
    share[R, C] = (x[R, C] - top[R]).call(`exp`) / total[R]
    """,
    {"x": "float32[8, 100]"},
)
shares = tex.jit(softmax.inputs, softmax.outputs)
tex.show(shares.schedule, shares.script(), language="python")

x = rng.standard_normal((8, 100), "float32")
np.testing.assert_allclose(shares(x), np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-5)

# %% [markdown]
# ## Indices from data
#
# An element can be an index. On the right, as in `table[word[T], C]`, that gathers. On the left it scatters, with a
# sign that ends in a dot. This is the gradient of that lookup: each position adds to the row of its word, and a word
# may come twice. The input is left as it was, and the output is an updated copy.

# %%
gradient = tex.einstein(
    "table[word[T], C] +=. delta[T, C]", {"table": "float32[5, 4]", "word": "int32[3]", "delta": "float32[3, 4]"}
)
table, word, delta = np.zeros((5, 4), "float32"), np.array([3, 0, 3], "int32"), np.ones((3, 4), "float32")
updated = tex.jit(gradient.inputs, gradient.outputs)(table, word, delta)
assert updated[:, 0].tolist() == [1, 0, 0, 2, 0]
assert not table.any()

# %% [markdown]
# ## A program in one line
#
# The wrapper form holds the inputs too, which suits a shell variable or a request to a server. It looks like Python,
# but tex only parses it.

# %%
print(product.wrapper)
again = tex.einstein(product.wrapper)
np.testing.assert_allclose(tex.jit(again.inputs, again.outputs)(a, b), a @ b, atol=1e-5)

# %% [markdown]
# **Try it:** write a 2 × 2 max pooling of an 8 × 8 image. Which axes need a `where`?

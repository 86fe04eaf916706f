# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Extern and intrinsics
#
# Not everything is a formula for one element. This lesson shows four ways out: a stage written in Python, a stage
# whose loops you write, a call of a C function, and a math function of your own.
#
# ## A stage in Python
#
# Sorting is no formula, and NumPy has it already. Register a Python function under a name. `te.extern` declares a stage
# that calls it: its rule gets the *buffers* of the inputs and outputs, and returns what to do with them.

# %%
import warnings

import numpy as np

import tex
from tex import te, tir
from tex.testing import refused


@tex.register_func("lesson.sort")
def sort(unsorted, out):
    out.copyfrom(np.sort(unsorted.numpy()))


n = 64
Marks = te.placeholder((n,), name="Marks")  # from 0 up to 100
Sorted = te.extern((n,), [Marks], lambda ins, outs: tir.call_packed("lesson.sort", ins[0], outs[0]), name="Sorted")
Best = te.compute((3,), lambda place: Sorted[n - 1 - place], name="Best")

marks = np.random.default_rng(0).uniform(0, 100, n).astype("float32")


def run(s, Result, target="c"):
    device = tex.device(target)
    result = tex.nd.array(np.full(Result.shape, -1, Result.dtype), device)
    tex.build(s, [Marks, Result], target)(tex.nd.array(marks, device), result)
    return result.numpy()


s = te.create_schedule(Best.op)
tex.show(tex.lower(s, [Marks, Best]))
np.testing.assert_array_equal(run(s, Best), np.sort(marks)[::-1][:3])

# %% [markdown]
# Ordinary stages may read an extern stage, and be scheduled as usual. But tex cannot see into it, so it cannot compute
# just a part of it: the stage stays where it is, with a warning.

# %%
with warnings.catch_warnings(record=True, action="always") as caught:
    s[Sorted].compute_at(s[Best], Best.op.axis[0])
print(caught[0].message)

# %% [markdown]
# ## Loops of your own
#
# In a histogram, the data decides which element is written. A `compute` cannot say that. With an `ir_builder` you write
# the statements yourself, and they are compiled with the rest. Staying inside the buffers is now your job.


# %%
def count_marks(ins, outs):
    ib = tir.ir_builder.create()
    marks, counts = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
    with ib.for_range(0, 10, name="band") as band:
        counts[band] = 0
    with ib.for_range(0, n, name="i") as i, ib.if_scope(te.all(marks[i] >= 0, marks[i] < 100)):
        counts[marks[i].astype("int32") // 10] += 1
    return ib.get()


Counts = te.extern((10,), [Marks], count_marks, dtype="int32", name="Counts")
s = te.create_schedule(Counts.op)
tex.show(tex.lower(s, [Marks, Counts]))
np.testing.assert_array_equal(run(s, Counts), np.histogram(marks, bins=10, range=(0, 100))[0])

# %% [markdown]
# ## A C function in a rule
#
# `call_pure_extern` calls a function of the target's language by name. *Pure* is your promise that it only returns a
# value, so that tex may move or repeat the call. C's cube root of a `float` is `cbrtf`.

# %%
Root = te.compute((n,), lambda i: tir.call_pure_extern("float32", "cbrtf", Marks[i]), name="Root")
np.testing.assert_allclose(run(te.create_schedule(Root.op), Root), np.cbrt(marks), rtol=1e-6)

# %% [markdown]
# ## An intrinsic of your own
#
# That name ties the declaration to one language. An *intrinsic*, such as `te.exp`, leaves the choice until the target
# is known. Let us add one for the inverse of the cube root. A *rule* turns the call into something that a target has:
# CUDA has this very function, `rcbrtf`, and on the CPU a power will do. Without a GPU, CUDA runs in an emulator.

# %%
tex.ir.register_op_attr("tir.inverse_cbrt", "TCallEffectKind", tir.CallEffectKind.Pure)
tex.ir.register_intrin_lowering("tir.inverse_cbrt", "c", f=lambda call: te.power(call.args[0], -1 / 3))
tex.ir.register_intrin_lowering(
    "tir.inverse_cbrt", "cuda", f=lambda call: tir.call_pure_extern("float32", "rcbrtf", call.args[0])
)

Inverse = te.compute((n,), lambda i: tir.call_intrin("float32", "tir.inverse_cbrt", Marks[i]), name="Inverse")
s = te.create_schedule(Inverse.op)
np.testing.assert_allclose(run(s, Inverse), 1 / np.cbrt(marks), rtol=1e-5)

s[Inverse].bind(Inverse.op.axis[0], te.thread_axis("threadIdx.x"))
tex.show(tex.build(s, [Marks, Inverse], "cuda"))
np.testing.assert_allclose(run(s, Inverse, "cuda"), 1 / np.cbrt(marks), rtol=1e-5)

# %% [markdown]
# A target that has no rule is refused. A rule for `"default"` would serve all the others.

# %%
with refused("bad-target"):
    tex.build(s, [Marks, Inverse], "opencl")

# %% [markdown]
# **Try it:** make the CUDA rule look at `call.dtype`, and call `rcbrt` for `float64`.

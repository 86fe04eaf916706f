# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 10. A convolution on the GPU, step by step
#
# A GPU runs a *kernel* as many *blocks*, each of many *threads*. A thread has its own registers (`local` memory). The
# threads of a block have a little fast `shared` memory, and can wait for each other. Blocks can do neither. The tensors
# are in `global` memory, which is large and slow.
#
# We schedule one layer of a neural network: 3 × 3 filters slide over images that have a border of zeros. Without a GPU
# the kernels run in an emulator, on a smaller layer. The numbers are then real, but the timings say nothing of a GPU.

# %%
import numpy as np

import tex
from tex import te
from tex.testing import refused

device = tex.cuda()
batch, channels, filters, size = (1, 16, 32, 48) if device.emulated else (16, 128, 128, 64)

Image = te.placeholder((batch, channels, size, size), name="Image")
Weights = te.placeholder((filters, channels, 3, 3), name="Weights")
Padded = te.compute(
    (batch, channels, size + 2, size + 2),
    lambda n, c, y, x: te.if_then_else(te.all(y >= 1, y <= size, x >= 1, x <= size), Image[n, c, y - 1, x - 1], 0),
    name="Padded",
)
c, dy, dx = te.reduce_axis((0, channels), "c"), te.reduce_axis((0, 3), "dy"), te.reduce_axis((0, 3), "dx")
Out = te.compute(
    (batch, filters, size, size),
    lambda n, f, y, x: te.sum(Padded[n, c, y + dy, x + dx] * Weights[f, c, dy, dx], axis=[c, dy, dx]),
    name="Out",
)
n, f, y, x = Out.op.axis
args = [Image, Weights, Out]
tex.show(Padded.op, Out.op)

# %% [markdown]
# `measure` checks a schedule against NumPy and times it. Small whole numbers add up exactly in any order.

# %%
rng = np.random.default_rng(0)
image, weights = (rng.integers(-4, 5, t.shape).astype("float32") for t in (Image, Weights))
windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
expected = np.einsum("ncyxij,fcij->nfyx", windows, weights, optimize=True)


def measure(label, s):
    func = tex.build(s, args, "cuda")
    arrays = [tex.nd.array(a, device) for a in (image, weights, np.full(Out.shape, np.nan, "float32"))]
    timing = func.time_evaluator(func.entry_name, device, number=1, repeat=3)(*arrays)
    np.testing.assert_array_equal(arrays[2].numpy(), expected)
    rate = 2 * expected.size * channels * 9 / timing.min / 1e9
    note = "emulated, so not a GPU's time" if timing.emulated else f"{rate:.0f} GFLOP/s"
    print(f"{label}: {timing.min * 1e3:.2f} ms ({note})")


# %% [markdown]
# ## Mistake: a stage without threads
#
# `bind` gives a loop's iterations to blocks or to threads. It is easy to bind the output and forget the padding. But
# every stage that is neither inlined nor attached is a kernel of its own.

# %%
block_x, block_y, block_z = (te.thread_axis(f"blockIdx.{direction}") for direction in "xyz")
thread_x, thread_y, thread_z = (te.thread_axis(f"threadIdx.{direction}") for direction in "xyz")

s = te.create_schedule(Out.op)
s[Out].bind(s[Out].fuse(n, f, y), block_x)
s[Out].bind(x, thread_x)
with refused("unbound-stage"):
    tex.build(s, args, "cuda")

# %% [markdown]
# Inline it, and we have a first kernel: a block for each row of the output, and a thread for each element. Neighbouring
# threads read neighbouring pixels, which global memory serves in one go.

# %%
s[Padded].compute_inline()
tex.show(tex.lower(s, args))
measure("a thread for each element", s)

# %% [markdown]
# ## Mistake: too many threads
#
# Why not a block for each whole picture? Because a block has at most 1,024 threads, in all directions together.

# %%
s = te.create_schedule(Out.op)
s[Padded].compute_inline()
s[Out].bind(s[Out].fuse(n, f), block_x)
s[Out].bind(y, thread_y)
s[Out].bind(x, thread_x)
with refused("launch-limit"):
    tex.build(s, args, "cuda")

# %% [markdown]
# ## Mistake: a reduce axis on blocks
#
# The channels look like more work to share out. But all channels add to the same element, and blocks cannot take turns.

# %%
s = te.create_schedule(Out.op)
s[Padded].compute_inline()
s[Out].bind(s[Out].fuse(n, f, y), block_x)
s[Out].bind(x, thread_x)
s[Out].bind(c, block_y)
with refused("reduction-race"):
    tex.build(s, args, "cuda")

# %% [markdown]
# ## Mistake: the reduce axes after cache_write
#
# The first kernel loads two numbers for each multiplication. As on the CPU, the cure is a tile of sums in registers,
# and `cache_write` makes the stage for it. The reduction *moves* to that stage. `Out` only copies, so it has no reduce
# axes left.

# %%
s = te.create_schedule(Out.op)
Sums = s.cache_write(Out, "local")
with refused("reduction-moved"):
    c, dy, dx = s[Out].op.reduce_axis
c, dy, dx = s[Sums].op.reduce_axis

# %% [markdown]
# ## A tile for each thread
#
# Give each thread 8 filters at 4 pixels, one above the other. One channel then takes 288 multiplications, among only
# 72 weights and 18 pixels. A block has 16 × 4 × 4 threads, so it covers 16 columns, 16 rows and 32 filters. Threads
# still stand side by side along a row.


# %%
def tiled():
    s = te.create_schedule(Out.op)
    s[Padded].compute_inline()
    Sums = s.cache_write(Out, "local")

    f_block, f_rest = s[Out].split(f, 32)
    y_block, x_block, y_rest, x_thread = s[Out].tile(y, x, 16, 16)
    f_thread, f_own = s[Out].split(f_rest, 8)
    y_thread, y_own = s[Out].split(y_rest, 4)
    s[Out].reorder(n, f_block, y_block, x_block, f_thread, y_thread, x_thread, f_own, y_own)
    s[Out].bind(s[Out].fuse(n, f_block), block_z)
    s[Out].bind(y_block, block_y)
    s[Out].bind(x_block, block_x)
    s[Out].bind(f_thread, thread_z)
    s[Out].bind(y_thread, thread_y)
    s[Out].bind(x_thread, thread_x)

    s[Sums].compute_at(s[Out], x_thread)
    step, channel = s[Sums].split(c, 4)
    s[Sums].reorder(step, channel, dy, dx, *s[Sums].op.axis)
    for loop in (dy, dx, *s[Sums].op.axis):
        s[Sums].unroll(loop)
    return s, Sums, step


s, Sums, step = tiled()
tex.show(s)
measure("tiles in registers", s)

# %% [markdown]
# ## Mistake: a shared stage that is not attached
#
# The threads of a block read the same weights and overlapping pixels from global memory, and test for the border at
# every read. Better to fetch those once, into shared memory. But `cache_read` alone makes a stage at the root, outside
# every block, and shared memory exists only inside one.

# %%
s, Sums, step = tiled()
for tensor in (Padded, Weights):
    s.cache_read(tensor, "shared", [Sums])
with refused("wrong-scope"):
    tex.build(s, args, "cuda")

# %% [markdown]
# ## Fetch together, a slice at a time
#
# Shared memory is too small for all the channels of a large layer. That is why we split them into steps of 4: attached
# at `step`, a shared stage holds one slice. Its loops must be bound to the block's threads too, or one thread fetches
# everything while the others wait. Fuse them, and deal the elements out, neighbours to neighbours. tex adds the
# *barriers*, at which threads wait for each other.

# %%
s, Sums, step = tiled()
for tensor in (Padded, Weights):
    Slice = s.cache_read(tensor, "shared", [Sums])
    s[Slice].compute_at(s[Sums], step)
    rest = s[Slice].fuse(*s[Slice].op.axis)
    for thread, count in [(thread_x, 16), (thread_y, 4), (thread_z, 4)]:
        rest, share = s[Slice].split(rest, count)
        s[Slice].bind(share, thread)
    s[Slice].unroll(rest)

tex.show(s)
measure("slices in shared memory", s)

# %% [markdown]
# `tex/topi/cuda.py` has this schedule for any shape, with tiles that suit it.
#
# **Try it:** end a cell with `tex.build(s, args, "cuda")`, and find the barriers in its source. What would go wrong
# without each?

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
# the kernels run in an emulator, on a smaller layer. The numbers are then real, but timings would say nothing of a GPU.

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
# `judge` checks a schedule against NumPy; small whole numbers add up exactly in any order. Then it prints the kernel's
# `report()`, which needs no GPU. Threads run in *warps* of 32, and the report counts their *requests* to memory:
#
# - Global memory comes in *sectors* of 32 bytes. A request should touch no more of them than its data would fill.
# - Shared memory has 32 *banks*. Threads that want different words of one bank take *turns*, which is a *conflict*.
# - Its last line adds those up, so judge each step by that line. A sector costs about as much as a turn.
# - *Occupancy* is how full of warps the GPU can be. While one warp waits for memory, another can work.

# %%
rng = np.random.default_rng(0)
image, weights = (rng.integers(-4, 5, t.shape).astype("float32") for t in (Image, Weights))
windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
expected = np.einsum("ncyxij,fcij->nfyx", windows, weights, optimize=True)


def judge(s):
    func = tex.build(s, args, "cuda", name="conv")
    arrays = [tex.nd.array(a, device) for a in (image, weights, np.full(Out.shape, np.nan, "float32"))]
    func(*arrays)
    np.testing.assert_array_equal(arrays[2].numpy(), expected)
    (kernel,) = func.report()
    print(kernel)
    if not device.emulated:
        seconds = func.time_evaluator(func.entry_name, device, repeat=3)(*arrays).min
        print(f"{seconds * 1e3:.2f} ms, {2 * expected.size * channels * 9 / seconds / 1e9:.0f} GFLOP/s")
    return {(access.kind, access.buffer): access for access in kernel.accesses}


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
accesses = judge(s)
assert "running sum" in accesses["store", "Out"].advice

# %% [markdown]
# Each request takes about as few sectors as it can. But there are far too many requests: every multiplication loads a
# pixel and a weight, and even the running sum is loaded and stored, as the `fix` says.
#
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
# As on the CPU, the cure for so many loads is a tile of sums in registers, and `cache_write` makes the stage for it.
# The reduction *moves* to that stage. `Out` only copies, so it has no reduce axes left.

# %%
s = te.create_schedule(Out.op)
Sums = s.cache_write(Out, "local")
with refused("reduction-moved"):
    c, dy, dx = s[Out].op.reduce_axis
c, dy, dx = s[Sums].op.reduce_axis

# %% [markdown]
# ## A tile for each thread
#
# First share out the pixels. A block takes 16 × 16 of them, and each of its threads takes 4, one above the other. Here
# is that schedule on one small picture, of two blocks. Thread `t0` owns the first four pixels of column 0, and `t1`
# those of column 1. So at each step, neighbouring threads still touch neighbouring pixels.


# %%
def share_pixels(stage, y, x):
    y_block, x_block, y_rest, x_thread = stage.tile(y, x, 16, 16)
    y_thread, y_own = stage.split(y_rest, 4)
    stage.reorder(x_thread, y_own)
    for loop, index in [(y_block, block_y), (x_block, block_x), (y_thread, thread_y), (x_thread, thread_x)]:
        stage.bind(loop, index)
    return y_block, x_block, y_thread, x_thread, y_own


Pixels = te.compute((16, 32), lambda y, x: Image[0, 0, y, x], name="Pixels")
pixels = te.create_schedule(Pixels.op)[Pixels]
share_pixels(pixels, *Pixels.op.axis)
tex.show(pixels)

# %% [markdown]
# Now give each thread 8 filters at its 4 pixels. One channel then takes 288 multiplications, among only 72 weights and
# 18 pixels. A block has 16 × 4 × 4 threads, so it covers 32 filters.


# %%
def tiled():
    s = te.create_schedule(Out.op)
    s[Padded].compute_inline()
    Sums = s.cache_write(Out, "local")

    f_block, f_rest = s[Out].split(f, 32)
    f_thread, f_own = s[Out].split(f_rest, 8)
    y_block, x_block, y_thread, x_thread, y_own = share_pixels(s[Out], y, x)
    s[Out].reorder(n, f_block, y_block, x_block, f_thread, y_thread, x_thread, f_own, y_own)
    s[Out].bind(s[Out].fuse(n, f_block), block_z)
    s[Out].bind(f_thread, thread_z)

    s[Sums].compute_at(s[Out], x_thread)
    step, channel = s[Sums].split(c, 4)
    s[Sums].reorder(step, channel, dy, dx, *s[Sums].op.axis)
    for loop in (dy, dx, *s[Sums].op.axis):
        s[Sums].unroll(loop)
    return s, Sums, step


s, Sums, step = tiled()
tex.show(s)
accesses = judge(s)
assert ("load", "Out") not in accesses

# %% [markdown]
# `Out` is now only stored, which saves over half of the bytes. No registers have *spilled*, so the tile fits.
# The price of more registers is a lower occupancy. That is a good trade, as each thread has 32 sums to work on.
#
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
def sliced():
    s, Sums, step = tiled()
    slices = [s.cache_read(tensor, "shared", [Sums]) for tensor in (Padded, Weights)]
    for Slice in slices:
        s[Slice].compute_at(s[Sums], step)
        rest = s[Slice].fuse(*s[Slice].op.axis)
        for thread, count in [(thread_x, 16), (thread_y, 4), (thread_z, 4)]:
            rest, share = s[Slice].split(rest, count)
            s[Slice].bind(share, thread)
        s[Slice].unroll(rest)
    return s, slices[0]


s, Patch = sliced()
tex.show(s)
accesses = judge(s)
assert accesses["load", "Padded.shared"].conflicts == 2

# %% [markdown]
# Less than a fiftieth of the bytes is left. `Image` takes extra sectors, as its rows of 18 pixels start inside one, but
# its requests are too few to earn a `fix`. The conflicts earn one, because that load is in the innermost loop.
#
# ## Pad the rows
#
# A warp is two rows of 16 threads, whose pixels are 4 rows apart. With rows of 18 words that is 72 words, or 8 banks,
# so half of their banks coincide. With rows of 20 it is 16 banks, and none do. `storage_align` sets the *stride* of an
# axis, which is how far one step along it moves. A step along `y` skips a row, so we name `y`, and ask for 20 more than
# a multiple of 32.

# %%
s, Patch = sliced()
_, _, patch_y, _ = s[Patch].op.axis
s[Patch].storage_align(patch_y, 32, 20)
accesses = judge(s)
assert accesses["load", "Padded.shared"].conflicts == 1

# %% [markdown]
# A third of the turns are gone. The store has a conflict now, but it runs once for each pixel, and not at each use.
# `tex/topi/cuda.py` has this schedule for any shape, with tiles that suit it.
#
# **Try it:** end a cell with `tex.build(s, args, "cuda")`, and find the barriers in its source. What would go wrong
# without each?

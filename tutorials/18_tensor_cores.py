# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 18. A convolution, from plain cores to tensor cores
#
# In lesson 10 each thread multiplied its own numbers, on the GPU's *plain cores*. An NVIDIA GPU also has *tensor
# cores*, which do just one thing, and do it up to sixteen times as fast: they multiply small matrices of narrow
# numbers, such as `float16`. So we must turn our convolution into a product of matrices, and then keep those cores fed.
#
# Here the channels come last in memory. Without a GPU the kernels run in the emulator, on a smaller layer.

# %%
import numpy as np

import tex
from tex import te, topi
from tex.testing import refused

device = tex.cuda()
batch, size, channels, filters = (1, 14, 64, 128) if device.emulated else (32, 28, 128, 128)

Image = te.placeholder((batch, size, size, channels), "float16", "Image")
Weights = te.placeholder((filters, 3, 3, channels), "float16", "Weights")
Padded = topi.nn.pad(Image, (0, 1, 1, 0), name="Padded")
dy, dx, c = te.reduce_axis((0, 3), "dy"), te.reduce_axis((0, 3), "dx"), te.reduce_axis((0, channels), "c")
Out = te.compute(
    (batch, size, size, filters),
    lambda n, y, x, f: te.sum(Padded[n, y + dy, x + dx, c] * Weights[f, dy, dx, c], axis=[dy, dx, c]),
    name="Out",
)
n, y, x, f = Out.op.axis
args = [Image, Weights, Out]

rng = np.random.default_rng(0)
image, weights = (rng.integers(-2, 3, t.shape).astype("float16") for t in (Image, Weights))
windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
expected = np.einsum("nyxcij,fijc->nyxf", windows.astype("float32"), weights, optimize=True).astype("float16")


def measure(label, func):
    arrays = [tex.nd.array(a, device) for a in (image, weights, np.full(Out.shape, np.nan, "float16"))]
    timing = func.time_evaluator(func.entry_name, device, number=1, repeat=3)(*arrays)
    np.testing.assert_array_equal(arrays[2].numpy(), expected)
    rate = 2 * expected.size * channels * 9 / timing.min / 1e12
    note = "emulated, so not a GPU's time" if timing.emulated else f"{rate:.0f} TFLOP/s"
    print(f"{label}: {timing.min * 1e3:.2f} ms ({note})")


# %% [markdown]
# ## A convolution is a product of matrices
#
# Give the left matrix a row for each place of the window, with the window's numbers side by side. Give the right one
# the same numbers of each filter. Their product has a row for each pixel and a column for each filter.
#
# `as_matrices` writes those stages, given three loops: the rows, the columns and the terms. The left matrix is nine
# times as large as the image, but we will never store more than a tile of it.
#
# Each block takes 128 × 128 results, and walks the terms in steps of 64. The 196 pixels of the small layer do not fill
# two tiles, and tex takes care of that.


# %%
def tiled():
    s = te.create_schedule(Out.op)
    s[Padded].compute_inline()
    pixel, term = s[Out].fuse(n, y, x), s[Out].fuse(dy, dx, c)
    Left, Right, Sums, Rounded = s.as_matrices(Out, pixel, f, term, transposed=(False, True))
    s[Rounded].compute_inline()

    row_block, column_block, row, column = s[Out].tile(s[Out].fuse(n, y, x), f, 128, 128)
    s[Out].bind(block := s[Out].fuse(row_block, column_block), te.thread_axis("blockIdx.x"))
    step, k = s[Sums].split(s[Sums].op.reduce_axis[0], 64)
    s[Sums].reorder(step, *s[Sums].op.axis, k)
    return s, (Left, Right, Sums), (block, row, column), (step, k)


def fetch(stage, sums, step):
    """Have 256 threads copy a step's tile into shared memory, 16 bytes at a time."""
    stage.set_scope("shared")
    stage.compute_at(sums, step)
    chunk, vector = stage.split(stage.op.axis[1], 8)
    turn, thread = stage.split(stage.fuse(stage.op.axis[0], chunk), 256)
    stage.bind(thread, te.thread_axis("threadIdx.x"))
    stage.unroll(turn)
    stage.vectorize(vector)


s, (Left, Right, Sums), _, _ = tiled()
tex.show(Left.op, Right.op, Sums.op)

# %% [markdown]
# ## On plain cores
#
# This is the schedule of lesson 10: each of 16 × 16 threads has 8 × 8 sums in its registers. The sums of halves are
# float32, and are rounded once at the end.

# %%
s, (Left, Right, Sums), (block, row, column), (step, k) = tiled()
row_thread, column_thread, _, _ = s[Out].tile(row, column, 8, 8)
s[Out].bind(thread := s[Out].fuse(row_thread, column_thread), te.thread_axis("threadIdx.x"))
s[Sums].compute_at(s[Out], thread)
s[Sums].reorder(k, *s[Sums].op.axis)
for matrix in (Left, Right):
    fetch(s[matrix], s[Sums], step)
measure("plain cores", tex.build(s, args, "cuda"))

# %% [markdown]
# ## On tensor cores
#
# Tensor cores are used by a *warp*, which is 32 threads that run together. `mma` hands them the three innermost loops
# of a stage. Here 4 × 2 warps share the tile, so each has 32 × 64 sums. The stage belongs to the whole block, so we
# attach it outside the threads.
#
# The hardware decides which thread holds which sum. `distribute` splits the reader's loops to match.


# %%
def on_tensor_cores(warps=(4, 2), instruction="mma"):
    s, (Left, Right, Sums), (block, row, column), (step, k) = tiled()
    s[Sums].compute_at(s[Out], block)
    s[Sums].mma(*s[Sums].op.axis, k, (128, 128, 64), warps, instruction)
    s[Out].vectorize(s[Out].distribute(row, column, s[Sums]))
    return s, Left, Right, Sums, step


# %% [markdown]
# ## Mistake: operands that are not shared
#
# Tensor cores take their operands from shared memory, and from nowhere else.

# %%
s, Left, Right, Sums, step = on_tensor_cores()
for matrix in (Left, Right):
    s[matrix].set_scope("local")
    s[matrix].compute_at(s[Sums], step)
with refused("bad-fragment"):
    tex.build(s, args, "cuda")

# %% [markdown]
# ## Swizzle the tiles
#
# Shared memory has 32 *banks*, each of which serves four bytes at a time. A warp reads the same 16 bytes of eight rows
# at once. Our rows are 128 bytes long, so those all lie in the same four banks, and must take turns. `swizzle` stores
# the chunks of each row in another order, and they no longer meet. The report counts the turns.

# %%
for is_swizzled in (False, True):
    s, Left, Right, Sums, step = on_tensor_cores()
    for matrix in (Left, Right):
        fetch(s[matrix], s[Sums], step)
        if is_swizzled:
            s[matrix].swizzle()
    func = tex.build(s, args, "cuda")
    print(func.report())
    measure("swizzled" if is_swizzled else "tensor cores", func)

# %% [markdown]
# ## Fetch ahead
#
# Now a step's arithmetic is over long before the next step's tiles arrive. `pipeline` keeps several copies of each
# tile, and has later steps copied in the background while this one is multiplied. tex places the waits and the
# barriers.


# %%
def pipelined(*arguments):
    s, Left, Right, Sums, step = on_tensor_cores(*arguments)
    for matrix in (Left, Right):
        fetch(s[matrix], s[Sums], step)
        s[matrix].swizzle()
    s[Sums].pipeline(step, 3)
    return s


func = tex.build(pipelined(), args, "cuda")
tex.show(func)
measure("three steps in flight", func)

# %% [markdown]
# ## On a Hopper
#
# The GPUs of the architecture sm_90, such as the H100, have a faster instruction. `wgmma` is run by four warps, one
# below the other, and works in the background too. Only that architecture has it.

# %%
with refused("bad-fragment"):
    tex.build(pipelined((8, 1), "wgmma"), args, "cuda -arch=sm_80")
if device.emulated or device.compute_version == "9.0":
    measure("wgmma", tex.build(pipelined((8, 1), "wgmma"), args, "cuda -arch=sm_90"))

# %% [markdown]
# ## From the formula alone
#
# `tex.jit` does all of this by itself, with tiles that suit the shape and the GPU. Its script is a schedule like ours,
# to read and to change.

# %%
automatic = tex.jit([Image, Weights], Out, "cuda")
print(automatic.script())
measure("tex.jit", automatic.module)

# %% [markdown]
# **Try it:** declare the tensors as `float32`, and read the script that `tex.jit` makes for `"cuda -arch=sm_90"` and
# the large layer. How does it get float32 results from tensor cores? Then make the term `te.abs` of a difference.

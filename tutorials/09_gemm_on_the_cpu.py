# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 9. A matrix product on the CPU, step by step
#
# The product of two matrices is one line to declare. We change only its schedule, until it is about as fast as NumPy,
# which calls a library that experts have tuned for this processor.
#
# `measure` checks a schedule's numbers, and prints its speed in GFLOP/s: billions of additions and multiplications a
# second. Other programs disturb a timing, so it takes the best of a few. It keeps each function for a last comparison.

# %%
import numpy as np

import tex
from tex import te

n = 576
A, B = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
k = te.reduce_axis((0, n), name="k")
C = te.compute((n, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
i, j = C.op.axis

target = tex.target.Target("c")
a, b = np.random.default_rng(0).random((2, n, n), "float32")
expected = a.astype("float64") @ b
steps = {}


def measure(label, s, repeat=10):
    func, c = tex.build(s, [A, B, C], target), tex.nd.array(np.full((n, n), np.nan, "float32"))
    timing = func.time_evaluator(func.entry_name, tex.cpu(), number=1, repeat=repeat)(a, b, c)
    np.testing.assert_allclose(c.numpy(), expected, rtol=1e-5)
    print(f"{label}: {2 * n**3 / timing.min / 1e9:.1f} GFLOP/s")
    steps[label] = func


s = te.create_schedule(C.op)
tex.show(C.op, tex.lower(s, [A, B, C]))
measure("as declared", s, repeat=1)

# %% [markdown]
# ## Walk along memory
#
# The innermost loop goes down a column of `B`. Memory arrives in *cache lines* of 16 neighbouring floats, and that loop
# uses one of each. Each addition also waits for the one before it. With `j` innermost, the loop goes along rows of `B`
# and `C`, and its iterations are independent, so they can be vectors.
#
# The target knows how many floats a vector holds, and how many vectors fit in the processor's *registers*.

# %%
lanes, registers = target.instruction_set.vector_bits // 32, target.instruction_set.registers
print(f"this processor has {registers} registers of {lanes} floats")

s = te.create_schedule(C.op)
j_outer, j_inner = s[C].split(j, lanes)
s[C].reorder(i, k, j_outer, j_inner)
s[C].vectorize(j_inner)
measure("along rows", s, repeat=3)

# %% [markdown]
# ## Keep the sums in registers
#
# Now each multiplication loads a vector of `B`, loads one of `C`, and stores that again. The processor can multiply
# much faster than it can do all this.
#
# So take a small *tile* of `C`, and keep it in registers for the whole loop over `k`. One step loads a few vectors from
# a row of `B`, and one number of `A` for each row of the tile. Each loaded value is then used several times. The tile
# should be as large as fits, after leaving registers for those vectors of `B` and for one number of `A`.

# %%
vectors = registers // 8
rows, columns = (registers - vectors - 1) // vectors, vectors * lanes
print(f"a tile is {rows} × {columns}: {rows * vectors} multiplications for {rows + vectors} loads")

# %% [markdown]
# `cache_write` moves the sum to a new stage, `Sums`, and leaves `C` to copy the results. Attached to a tile, `Sums` is
# just that tile. A register has no index, so the loops over the tile must vanish: unroll one and vectorize the other.


# %%
def tiled():
    s = te.create_schedule(C.op)
    Sums = s.cache_write(C, "local")
    i_tile, j_tile, _, j_inner = s[C].tile(i, j, rows, columns)
    s[C].vectorize(j_inner)

    s[Sums].compute_at(s[C], j_tile)
    row, column = s[Sums].op.axis
    s[Sums].reorder(k, row, column)
    s[Sums].unroll(row)
    s[Sums].vectorize(column)
    return s, Sums, i_tile, j_tile


s, Sums, i_tile, j_tile = tiled()
tex.show(tex.lower(s, [A, B, C]))
measure("tiles in registers", s)

# %% [markdown]
# ## Keep a panel of B in the cache
#
# A tile reads a tall, narrow *panel* of `B`. The tile to its right reads another panel, so every row of tiles goes
# through all of `B`. But the tile below it reads the same panel. So visit the tiles column by column, and copy each
# panel once into a dense array. In `B` its rows are far apart; *packed* together, they stay in the cache.
#
# The copying costs time, and is included in what we measure. Each copied number is used `n` times.


# %%
def packed():
    s, Sums, i_tile, j_tile = tiled()
    s[C].reorder(j_tile, i_tile)
    s[Sums].compute_at(s[C], i_tile)  # which is now the inner of the two

    Panel = s.cache_read(B, "local", [Sums])
    s[Panel].compute_at(s[C], j_tile)
    s[Panel].vectorize(s[Panel].op.axis[1])
    return s, j_tile


s, j_tile = packed()
tex.show(s)
measure("packed panels", s)

# %% [markdown]
# ## Use every core
#
# Columns of tiles are independent, and each has its own panel.

# %%
s, j_tile = packed()
s[C].parallel(j_tile)
measure("in parallel", s, repeat=30)

# %% [markdown]
# ## How far is there to go?
#
# `tex.compare` times all the steps in turns, beside NumPy. In a notebook it also measures the machine's *roofline*. No
# kernel computes faster than the flat part, or gets its data faster than the slope allows. A matrix product does many
# operations for each byte, so it belongs under the flat part; each step brought it nearer.

# %%
tex.show(tex.compare({**steps, "NumPy": np.matmul}, a, b, repeat=3))

# %% [markdown]
# `tex/topi/x86.py` has this schedule for any shape. It also divides the rows when there are more cores than panels.
#
# **Try it:** double `rows`, so that the tile no longer fits in the registers. Then try the target
# `"llvm -mcpu=core-avx2"`, and see which tile it chooses.

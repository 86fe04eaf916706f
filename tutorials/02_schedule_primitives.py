# %% [markdown]
# # 2. Schedule primitives
#
# A schedule rearranges loops, and never changes what they compute. Each kind of rearrangement is a *primitive*.
#
# Our program has two *stages*, one for each `compute`. The first squares the pixels of an image. The second subtracts
# from each square the one above it. `show` prints a schedule's loops, and checks its numbers.

# %%
import numpy as np

import tex
from tex import te

Image = te.placeholder((13, 32), name="Image")
Square = te.compute((13, 32), lambda y, x: Image[y, x] * Image[y, x], name="Square")
Edge = te.compute((12, 32), lambda y, x: Square[y + 1, x] - Square[y, x], name="Edge")
y, x = Edge.op.axis  # the loops of Edge

image = np.random.default_rng(0).integers(0, 256, (13, 32)).astype("float32")


def show(s):
    print(tex.lower(s, [Image, Edge]))
    edge = np.full((12, 32), np.nan, "float32")
    tex.build(s, [Image, Edge], target="c")(image, edge)
    np.testing.assert_array_equal(edge, np.diff(image**2, axis=0))


show(te.create_schedule(Edge.op))

# %% [markdown]
# ## Where a stage is computed
#
# By default all of `Square` is stored before `Edge` starts. For a large image, its first rows have left the cache by
# then. `compute_inline` is the other extreme: it puts the formula where it is read. Nothing is stored, but most squares
# are now computed twice.

# %%
s = te.create_schedule(Edge.op)
s[Square].compute_inline()
show(s)

# %% [markdown]
# `compute_at` lies between the two. It computes a stage inside a loop of its reader, and only the part that one
# iteration reads. tex works out that part: here, two rows.

# %%
s = te.create_schedule(Edge.op)
s[Square].compute_at(s[Edge], y)
show(s)

# %% [markdown]
# ## split
#
# `split` makes two loops of one, and `factor` is the length of the inner one. That alone changes no order, but it gives
# a new place to attach to. Four rows of `Edge` need five of `Square`, so much less is computed twice.

# %%
s = te.create_schedule(Edge.op)
band, row = s[Edge].split(y, factor=4)
s[Square].compute_at(s[Edge], band)
show(s)

# %% [markdown]
# After the split, the loop `y` is gone. Go on with the two loops that `split` returned.

# %%
try:
    s[Edge].parallel(y)
except tex.TexError as error:
    print(error)
else:
    raise AssertionError("tex should have refused")

# %% [markdown]
# ## reorder and tile
#
# Split both loops, put the two outer ones first, and the image is visited tile by tile. This is so common that
# `s[Edge].tile(y, x, 5, 8)` does all three steps. A factor need not divide its loop: 12 rows make three tiles of 5, and
# tex adds an `if` for the last. (`t` and `t_1` only name long expressions that are used twice.)

# %%
s = te.create_schedule(Edge.op)
s[Square].compute_inline()
y_outer, y_inner = s[Edge].split(y, factor=5)
x_outer, x_inner = s[Edge].split(x, factor=8)
s[Edge].reorder(y_outer, x_outer, y_inner, x_inner)
show(s)

# %% [markdown]
# ## fuse and parallel
#
# `parallel` shares a loop's iterations among the processor's cores. Three rows of tiles would keep only three cores
# busy, so first `fuse` the two outer loops into one loop over all twelve tiles.

# %%
tile = s[Edge].fuse(y_outer, x_outer)
s[Edge].parallel(tile)
show(s)

# %% [markdown]
# ## vectorize and unroll
#
# `vectorize` does a loop's iterations at once, with the processor's vector instructions. It works best on a loop that
# walks along memory, which is the last index. `unroll` writes out a short loop's body once for each iteration.

# %%
s[Edge].vectorize(x_inner)
s[Edge].unroll(y_inner)
show(s)

# %% [markdown]
# ## cache_read
#
# `cache_read` adds a stage that copies a tensor, for the readers that you name. Attach it, and it copies just the piece
# that is needed next into a small, dense array. Lessons 9 and 10 get much of their speed from this, and from its
# counterpart for results, `cache_write`.

# %%
s = te.create_schedule(Edge.op)
Patch = s.cache_read(Image, "local", [Square])
s[Square].compute_inline()
y_outer, x_outer, y_inner, x_inner = s[Edge].tile(y, x, 4, 8)
s[Patch].compute_at(s[Edge], x_outer)
show(s)

# %% [markdown]
# **Try it:** attach `Patch` at `y_outer`, and then at `y_inner`. Predict its shape before you look.

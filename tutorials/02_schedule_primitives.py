# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 2. Schedule primitives
#
# A schedule rearranges loops, and never changes what they compute. Each kind of rearrangement is a *primitive*.
#
# Our program has two *stages*, one for each `compute`. The first squares the pixels of an image. The second subtracts
# from each square the one above it. `check` compares a schedule's numbers with NumPy's.
#
# A schedule shows itself as its stages and their loops. The grid gives the step at which each element is computed.

# %%
import numpy as np

import tex
from tex import te
from tex.testing import refused

Image = te.placeholder((9, 16), name="Image")
Square = te.compute((9, 16), lambda y, x: Image[y, x] * Image[y, x], name="Square")
Edge = te.compute((8, 16), lambda y, x: Square[y + 1, x] - Square[y, x], name="Edge")
y, x = Edge.op.axis  # the loops of Edge

image = np.random.default_rng(0).integers(0, 256, (9, 16)).astype("float32")


def check(s):
    edge = np.full((8, 16), np.nan, "float32")
    tex.build(s, [Image, Edge], target="c")(image, edge)
    np.testing.assert_array_equal(edge, np.diff(image**2, axis=0))


plain = te.create_schedule(Edge.op)
check(plain)
tex.show(plain, tex.lower(plain, [Image, Edge]))

# %% [markdown]
# ## Where a stage is computed
#
# By default all of `Square` is stored before `Edge` starts. For a large image, its first rows have left the cache by
# then. `compute_inline` is the other extreme: it puts the formula where it is read. Nothing is stored, but most squares
# are now computed twice.

# %%
s = te.create_schedule(Edge.op)
s[Square].compute_inline()
check(s)
tex.show(tex.diff(plain, s))

# %% [markdown]
# `compute_at` lies between the two. It computes a stage inside a loop of its reader, and only the part that one
# iteration reads. tex works out that part: here, two rows. The picture of one stage marks the elements that are
# computed twice.

# %%
s = te.create_schedule(Edge.op)
s[Square].compute_at(s[Edge], y)
check(s)
tex.show(tex.lower(s, [Image, Edge]), s[Square])

# %% [markdown]
# ## split
#
# `split` makes two loops of one, and `factor` is the length of the inner one. That alone changes no order, but it gives
# a new place to attach to. Four rows of `Edge` need five of `Square`, so much less is computed twice.

# %%
s = te.create_schedule(Edge.op)
band, row = s[Edge].split(y, factor=4)
s[Square].compute_at(s[Edge], band)
check(s)
tex.show(s[Square])

# %% [markdown]
# After the split, the loop `y` is gone. Go on with the two loops that `split` returned. Primitives change a schedule in
# place, so each cell here starts with a new one: then it can be edited and run again.

# %%
with refused("axis-replaced"):
    s[Edge].parallel(y)

# %% [markdown]
# ## reorder and tile
#
# Split both loops, put the two outer ones first, and the image is visited tile by tile. This is so common that
# `s[Edge].tile(y, x, 3, 8)` does all three steps. A factor need not divide its loop: 8 rows make three tiles of 3, and
# tex adds an `if` for the last. (`t` and `t_1` only name long expressions that are used twice.)

# %%
s = te.create_schedule(Edge.op)
s[Square].compute_inline()
y_outer, y_inner = s[Edge].split(y, factor=3)
x_outer, x_inner = s[Edge].split(x, factor=8)
s[Edge].reorder(y_outer, x_outer, y_inner, x_inner)
check(s)
tex.show(tex.lower(s, [Image, Edge]), s[Edge])

# %% [markdown]
# ## fuse and parallel
#
# `parallel` shares a loop's iterations among the processor's cores. Three rows of tiles would keep only three cores
# busy, so first `fuse` the two outer loops into one loop over all six tiles.


# %%
def in_parallel():
    s = te.create_schedule(Edge.op)
    s[Square].compute_inline()
    y_outer, x_outer, y_inner, x_inner = s[Edge].tile(y, x, 3, 8)
    s[Edge].parallel(s[Edge].fuse(y_outer, x_outer))
    return s, y_inner, x_inner


s, y_inner, x_inner = in_parallel()
check(s)
tex.show(s[Edge])

# %% [markdown]
# ## vectorize and unroll
#
# `vectorize` does a loop's iterations at once, with the processor's vector instructions. It works best on a loop that
# walks along memory, which is the last index. `unroll` writes out a short loop's body once for each iteration.

# %%
s, y_inner, x_inner = in_parallel()
before = tex.lower(s, [Image, Edge])
s[Edge].vectorize(x_inner)
s[Edge].unroll(y_inner)
check(s)
tex.show(tex.diff(before, s), s[Edge])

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
check(s)
tex.show(s)

# %% [markdown]
# **Try it:** attach `Patch` at `y_outer`, and then at `y_inner`. Predict its shape before you look.

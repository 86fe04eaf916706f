# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 7. Tensorize
#
# Some instructions do the work of a whole loop. x86 has one that takes two rows of 16 bytes, and sums the absolute
# differences between them. `tensorize` replaces loops of a schedule with such a piece of code.
#
# Our program compares a small picture with each one in an album. The lower the score, the more alike they are.

# %%
import numpy as np

import tex
from tex import te, tir
from tex.testing import refused


def gap(a, b):
    return te.abs(a.astype("int32") - b.astype("int32"))  # as bytes, the difference would wrap around


pictures, pixels = 100, 1024
Album = te.placeholder((pictures, pixels), "uint8", name="Album")
Query = te.placeholder((pixels,), "uint8", name="Query")
k = te.reduce_axis((0, pixels), name="k")
Score = te.compute((pictures,), lambda i: te.sum(gap(Album[i, k], Query[k]), axis=k), name="Score")

# %% [markdown]
# ## The code
#
# This C function uses the instruction where there is one. The instruction leaves two sums, one for each 8 bytes.

# %%
CODE = """
#ifdef __SSE2__
#include <emmintrin.h>
static inline int gaps16(const unsigned char *a, const unsigned char *b) {
  __m128i sums = _mm_sad_epu8(_mm_loadu_si128((const __m128i *)a), _mm_loadu_si128((const __m128i *)b));
  return _mm_extract_epi16(sums, 0) + _mm_extract_epi16(sums, 4);
}
#else
static inline int gaps16(const unsigned char *a, const unsigned char *b) {
  int sum = 0;
  for (int k = 0; k < 16; ++k) sum += a[k] > b[k] ? a[k] - b[k] : b[k] - a[k];
  return sum;
}
#endif
"""

# %% [markdown]
# ## What the code computes
#
# tex cannot read C. So describe the function with a small declaration of its own: the *pattern* to look for.

# %%
a, b = te.placeholder((16,), "uint8", name="a"), te.placeholder((16,), "uint8", name="b")
r = te.reduce_axis((0, 16), name="r")
total = te.compute((), lambda: te.sum(gap(a[r], b[r]), axis=r), name="total")

# %% [markdown]
# ## How to call it
#
# A *tensor intrinsic* joins the pattern to the statements that replace it. They get buffers that are windows on the
# real tensors, and `access_ptr` is the address of a window. `offset_factor=1` lets a window start at any element.
#
# A picture has more than 16 pixels, so one call is only a part of the sum. A reduction therefore has three statements:
# the *body* does a whole sum, the *reset* sets it to zero, and the *update* adds to it.


# %%
def statements(ins, outs):
    gaps = tir.call_extern("int32", "gaps16", ins[0].access_ptr("r"), ins[1].access_ptr("r"))
    (out,) = outs
    return out.vstore([], gaps), out.vstore([], 0), out.vstore([], out.vload([]) + gaps)


windows = {t: tir.decl_buffer(t.shape, t.dtype, t.name, offset_factor=1) for t in (a, b, total)}
gaps16 = te.decl_tensor_intrin(total.op, statements, name="gaps16", binds=windows)

# %% [markdown]
# ## Use it
#
# Split until the innermost loop looks like the pattern, and `tensorize` that loop. The pragma `import_c` puts our C
# into the generated source.


# %%
def tensorized(Result, factor):
    s = te.create_schedule(Result.op)
    _, inner = s[Result].split(k, factor)
    s[Result].tensorize(inner, gaps16)
    s[Result].pragma(Result.op.axis[0], "import_c", CODE)
    return s


s = tensorized(Score, 16)
tex.show(tex.lower(s, [Album, Query, Score]))

album = np.random.default_rng(0).integers(0, 256, (pictures, pixels), "uint8")
query, score = album[42] ^ 1, np.full(pictures, -1, "int32")  # picture 42, with a little noise
tex.build(s, [Album, Query, Score], target="c")(album, query, score)
np.testing.assert_array_equal(score, abs(album.astype("int32") - query).sum(axis=1))
print(f"picture {score.argmin()} is the most alike")

# %% [markdown]
# ## The loops must match
#
# tex compares the loops that you replace with the pattern. They must have the same lengths.

# %%
with refused("intrinsic-mismatch"):
    tex.build(tensorized(Score, 32), [Album, Query, Score], target="c")

# %% [markdown]
# They must also compute the same thing. Here the absolute value is forgotten, and the message shows both formulas.

# %%
Signed = te.compute((pictures,), lambda i: te.sum(Album[i, k].astype("int32") - Query[k], axis=k), name="Signed")
with refused("intrinsic-mismatch"):
    tex.build(tensorized(Signed, 16), [Album, Query, Signed], target="c")

# %% [markdown]
# One thing tex must take on trust: that the C does what the pattern says. Only the comparison with NumPy tests that.
#
# **Try it:** remove one of the two sums from the C, and see which line of this lesson notices.

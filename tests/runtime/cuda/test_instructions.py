"""Each instruction of inline PTX gives what the manual says, in the emulator or on a GPU that has it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.ptx import TensorMap, bound, draw, encoded, fragments, operands, run, sum_fragments, swizzled

thorough = pytest.mark.thorough


def sums_of(kind):
    """The type of a product's sums in PTX, C and NumPy, and the constraint of their registers."""
    return ("s32", "int", "int32", "r") if kind in ("s8", "u8") else ("f32", "float", "float32", "f")


# ---- Statements and scalars ----


def test_operands_are_taken_from_the_statements_own_text():
    text = r"""
    KERNEL(int *out) {
      // Neither this asm("trap;") nor the next is a statement.
      const int quoted = sizeof "asm(", pair[2][2] = {{1, 2}, {3, 4}};
      asm volatile("{\n\t.reg .pred less;\n"
                   "setp.lt.s32 less, %3, -0x2;  // as signed numbers\n"
                   "selp.b32 %0, %2, %1, less; }"
                   : "=r"(out[threadIdx.x]) /* a comment: with, marks) */
                   : "r"(pair[min(1, 2)][true ? 0 : 1]), "n"(7), "r"(-2 * (int)threadIdx.x));
      out[3] = quoted, out[4] = __LINE__;
    }"""
    assert list(run(text, "75", 3, np.zeros(5, "int32"))) == [3, 3, 7, 5, 10]


def test_conversions_round_as_their_names_say():
    text = """
    KERNEL(const float *in, unsigned (*out)[5]) {
      const float x = in[threadIdx.x];
      unsigned *own = out[threadIdx.x];
      unsigned short narrow[2];
      asm("cvt.rn.bf16x2.f32 %0, 0f3F800000, %1;" : "=r"(own[0]) : "f"(x));
      asm("cvt.rn.f16x2.f32 %0, %1, 0f00000000;" : "=r"(own[1]) : "f"(x));
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(own[2]) : "f"(x));
      asm("cvt.rn.bf16.f32 %0, %2; cvt.rn.f16.f32 %1, %2;" : "=h"(narrow[0]), "=h"(narrow[1]) : "f"(x));
      own[3] = narrow[0], own[4] = narrow[1];
    }"""
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-11, np.inf], "float32")
    bf16, f16 = np.array([0x3F80, 0x3F82, 0xBF80, 0x7F80]), x.astype("float16").view("uint16").astype(int)
    tf32 = np.array([x[0], x[1], -1 - 2**-10, np.inf], "float32").view("uint32")
    got = run(text, "80", 4, x, np.zeros((4, 5), "uint32"))
    assert_array_equal(got.T, [0x3F800000 | bf16, f16 << 16, tf32, bf16, f16])


def test_a_power_of_two_is_flushed_only_on_request():
    text = """KERNEL(float (*x)[2]) {
      asm("ex2.approx.f32 %0, %0; ex2.approx.ftz.f32 %1, %1;" : "+f"(x[threadIdx.x][0]), "+f"(x[threadIdx.x][1]));
    }"""
    got = run(text, "75", 2, np.array([[1.5, 1.5], [-130, -130]], "float32"))
    np.testing.assert_allclose(got, [[2**1.5, 2**1.5], [2**-130, 0]], rtol=1e-5)


def test_a_named_barrier_holds_only_its_own_threads():
    text = """KERNEL(int *out) {
      __shared__ int numbers[128];
      if (threadIdx.x >= 128) return;
      numbers[threadIdx.x] = threadIdx.x;
      asm volatile("bar.sync %0, 64;" :: "r"(1 + threadIdx.x / 64) : "memory");
      out[threadIdx.x] = numbers[threadIdx.x ^ 63];
    }"""
    assert_array_equal(run(text, "75", 160, np.zeros(128, "int32")), np.arange(128) ^ 63)


# ---- cp.async ----


@pytest.mark.parametrize(("cache", "size"), [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)])
def test_a_copy_fills_with_zeros_after_any_number_of_bytes(cache, size):
    text = f"""KERNEL(const unsigned char *in, unsigned char *out) {{
      __shared__ __align__(16) unsigned char room[17 * 16];
      const int first = threadIdx.x * {size};
      asm volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2;"
                   :: "r"(shared(room + first)), "l"(in + first), "r"(threadIdx.x) : "memory");
      asm volatile("cp.async.wait_all;" ::: "memory");
      for (int i = first; i < first + {size}; ++i) out[i] = room[i];
    }}"""
    x = draw("u8", size + 1, size).astype("uint8") | 1
    assert_array_equal(run(text, "80", size + 1, x, np.ones_like(x)), np.tril(x, -1))


def test_a_predicate_makes_a_copy_ignore_its_source():
    text = """KERNEL(const int *in, int *out) {
      asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 1; cp.async.ca.shared.global [%0+16], [%1 + 4], 4, p; }"
                   :: "r"(shared(tex_shared) + 4 * threadIdx.x), "l"(in), "r"(threadIdx.x) : "memory");
      asm volatile("cp.async.wait_all;" ::: "memory");
      out[threadIdx.x] = ((int *)tex_shared)[4 + threadIdx.x];
    }"""
    assert list(run(text, "80", 2, np.array([5, 6], "int32"), np.ones(2, "int32"), shared_bytes=24)) == [6, 0]


# ---- ldmatrix and mma.sync ----


@pytest.mark.parametrize(("count", "transposed"), [(1, False), (2, True), (4, False), (4, True)])
def test_ldmatrix_deals_the_rows_that_lanes_name(count, transposed):
    text = f"""KERNEL(const uint4 *in, unsigned (*out)[{count}]) {{
      __shared__ uint4 rows[32];
      rows[threadIdx.x] = in[threadIdx.x];
      __syncwarp();
      asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 {operands(0, count)}, "
                   "[%{count}];" : {bound("=r", "out[threadIdx.x]", count)} : "r"(shared(rows + 31 - threadIdx.x)));
    }}"""
    x = np.arange(256, dtype="uint16").reshape(32, 8)
    wanted = [fragments(matrix.T if transposed else matrix) for matrix in np.split(x[::-1], 4)[:count]]
    assert_array_equal(run(text, "75", 32, x, np.zeros((32, count), "uint32")), np.hstack(wanted))


def mma(arch, a, b, c, a_kind, b_kind):
    """The registers of `a @ b.T + c`, given the registers of each."""
    (total, c_type, _, letter), (na, nb, nc) = sums_of(a_kind), (x.shape[1] for x in (a, b, c))
    shape = f"m{4 * nc}n8k{nb * 16 // encoded(np.zeros(1), a_kind).itemsize}"
    text = f"""KERNEL(const unsigned *a, const unsigned *b, {c_type} *c) {{
      a += threadIdx.x * {na}, b += threadIdx.x * {nb}, c += threadIdx.x * {nc};
      asm volatile("mma.sync.aligned.{shape}.row.col.{total}.{a_kind}.{b_kind}.{total} "
                   "{operands(0, nc)}, {operands(nc, na)}, {operands(nc + na, nb)}, {operands(0, nc)};"
                   : {bound("+" + letter, "c", nc)} : {bound("r", "a", na)}, {bound("r", "b", nb)});
    }}"""
    return run(text, arch, 32, a, b, c)


@pytest.mark.parametrize(
    ("arch", "m", "k", "a_kind", "b_kind"),
    [
        ("75", 16, 8, "f16", "f16"),
        ("75", 8, 16, "s8", "u8"),
        ("80", 16, 16, "f16", "f16"),
        ("80", 16, 16, "bf16", "bf16"),
        ("80", 16, 8, "tf32", "tf32"),
        ("80", 16, 32, "u8", "s8"),
        pytest.param("80", 16, 8, "bf16", "bf16", marks=thorough),
        pytest.param("80", 16, 4, "tf32", "tf32", marks=thorough),
        pytest.param("80", 16, 16, "u8", "u8", marks=thorough),
        pytest.param("120", 16, 32, "s8", "s8", marks=thorough),
    ],
)
def test_mma_multiplies(arch, m, k, a_kind, b_kind):
    a, b, c, dtype = draw(a_kind, m, k), draw(b_kind, 8, k)[::-1], draw("f32", m, 8), sums_of(a_kind)[2]
    if dtype == "int32":
        c = 2**31 - 1 - abs(c)  # so that half of the sums wrap
    registers = fragments(encoded(a, a_kind)), fragments(encoded(b, b_kind)), sum_fragments(c.astype(dtype))
    assert_array_equal(mma(arch, *registers, a_kind, b_kind), sum_fragments((a @ b.T + c).astype(dtype)))


def test_sums_are_truncated_and_tf32_ignores_its_low_bits():
    cases = [  # a term of the left factor, which is multiplied by 2; the sum before; and the sum after
        (1 + 2**-10 - 2**-23, 0, 2),
        (3 * 2**-26, 1, 1),
        (-3 * 2**-26, -1, -1),
        (-(2**-25), 1.5, 1.5 - 2**-23),
        (2**127, 2**127, np.inf),
        (-np.inf, 1, -np.inf),
        (np.inf, -np.inf, np.nan),
    ]
    a, b, c = (np.zeros((rows, 8), "float32") for rows in (16, 8, 16))
    wanted, b[:, 0] = c.copy(), 2
    for row, case in enumerate(cases):
        a[row, 0], c[row], wanted[row] = case
    assert_array_equal(mma("80", fragments(a), fragments(b), sum_fragments(c), "tf32", "tf32"), sum_fragments(wanted))


# ---- wgmma ----


def tile(matrix, is_transposed):
    """A factor of 128 bytes of terms in shared memory, and its descriptor for the last quarter of them."""
    form = 1 << 62 | 1024 >> 4 << 32
    if not is_transposed:
        return swizzled(matrix), form | 96 >> 4
    padded = np.pad(matrix, [(0, -len(matrix) % 64), (0, 0)])
    return swizzled(padded.reshape(-1, 64, 64).transpose(0, 2, 1)), form | 8192 >> 4 << 16 | 48 * 128 >> 4


def wgmma(a_kind, b_kind, a, b, c, options, accumulates=True):
    """The registers of the sums. A factor is its tile and its descriptor, or the left one its registers and None."""
    (total, c_type, _, letter), count = sums_of(a_kind), c.shape[1]
    shape = f"m64n{2 * count}k{32 // encoded(np.zeros(1), a_kind).itemsize}"
    (a_bytes, a_form), (b_bytes, b_form) = a, b
    image = np.concatenate([np.ascontiguousarray(a_bytes).view("uint8").ravel(), b_bytes])
    left = f"%{count + 2}" if a_form else operands(count + 3, 4)
    text = f"""KERNEL(const uint4 *image, {c_type} *c) {{
      __shared__ __align__(1024) uint4 room[{image.size // 16}];
      for (int i = threadIdx.x; i < {image.size // 16}; i += 128) room[i] = image[i];
      asm volatile("fence.proxy.async;" ::: "memory");
      __syncthreads();
      unsigned a[4];
      {c_type} d[{count}];
      for (int i = 0; i < 4; ++i) a[i] = ((const unsigned *)image)[4 * threadIdx.x + i];
      for (int i = 0; i < {count}; ++i) d[i] = c[threadIdx.x * {count} + i];
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; "
                   "wgmma.mma_async.sync.aligned.{shape}.{total}.{a_kind}.{b_kind} "
                   "{operands(0, count)}, {left}, %{count}, p{"".join(f", {x}" for x in options)}; }}"
                   : {bound("+" + letter, "d", count)}
                   : "l"({b_form}ull + (shared(room) + {a_bytes.nbytes}) / 16), "r"({int(accumulates)}),
                     "l"({a_form or 0}ull + shared(room) / 16), {bound("r", "a", 4)});
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
      for (int i = 0; i < {count}; ++i) asm volatile("" : "+{letter}"(d[i]) :: "memory");
      for (int i = 0; i < {count}; ++i) c[threadIdx.x * {count} + i] = d[i];
    }}"""
    return run(text, "90a", 128, image, c)


@pytest.mark.parametrize(
    ("n", "a_kind", "b_kind", "ways"),
    [
        (256, "bf16", "bf16", ""),
        (136, "f16", "f16", "a.T b.T -a"),
        (8, "bf16", "bf16", "registers b.T anew"),
        (24, "tf32", "tf32", "-a -b"),
        (48, "u8", "s8", "registers"),
        pytest.param(72, "bf16", "bf16", "a.T -b", marks=thorough),
        pytest.param(64, "f16", "f16", "registers -a", marks=thorough),
        pytest.param(128, "tf32", "tf32", "registers anew", marks=thorough),
        pytest.param(24, "s8", "u8", "", marks=thorough),
        pytest.param(256, "s8", "s8", "anew", marks=thorough),
    ],
)
def test_wgmma_multiplies(n, a_kind, b_kind, ways):
    ways, dtype, itemsize = ways.split(), sums_of(a_kind)[2], encoded(np.zeros(1), a_kind).itemsize
    a, b, c = draw(a_kind, 64, 128 // itemsize), draw(b_kind, n, 128 // itemsize)[::-1], draw("f32", 64, n)
    terms, scales = np.s_[:, 96 // itemsize :], [-1 if x in ways else 1 for x in ("-a", "-b")]
    left, right = tile(encoded(a, a_kind), "a.T" in ways), tile(encoded(b, b_kind), "b.T" in ways)
    transposes = [int("a.T" in ways), int("b.T" in ways)]
    if "registers" in ways:
        left = np.concatenate([fragments(x) for x in np.split(encoded(a[terms], a_kind), 4)]), None
        del transposes[0]
    options = {1: [], 2: scales + transposes, 4: scales}[itemsize]
    got = wgmma(a_kind, b_kind, left, right, sum_fragments(c.astype(dtype)), options, "anew" not in ways)
    assert_array_equal(got, sum_fragments(np.prod(scales) * a[terms] @ b[terms].T + c * ("anew" not in ways)))


# ---- The copy engine ----


@pytest.mark.parametrize(
    ("dtype", "shape", "box", "corner"),
    [
        ("uint8", (100,), (128,), (-16,)),
        ("uint16", (20, 72), (24, 64), (-3, 16)),
        ("float32", (3, 5, 40), (2, 4, 32), (2, -1, -4)),
        pytest.param("uint16", (2, 3, 4, 64), (1, 3, 3, 64), (1, 1, 2, 64), marks=thorough),
        ("float64", (2, 3, 2, 4, 18), (2, 2, 3, 2, 16), (0, 2, -1, 1, 4)),
    ],
)
def test_a_box_is_swizzled_and_has_zeros_outside_its_tensor(dtype, shape, box, corner):
    nbytes, rank = int(np.prod(box[:-1])) * 128, len(box)
    text = f"""KERNEL(const __grid_constant__ TensorMap map, unsigned char *out) {{
      __shared__ unsigned long long full;
      const int corner[] = {{{", ".join(map(str, corner[::-1]))}}};
      if (threadIdx.x == 0) {{
        asm volatile("prefetch.tensormap [%0];" :: "l"(&map));
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                     :: "r"(shared(&full)) : "memory");
      }}
      __syncthreads();
      const unsigned skip = -shared(tex_shared) % 1024;
      if (threadIdx.x == 63)
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], {nbytes};"
                     "cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {operands(3, rank)}], [%2];"
                     :: "r"(shared(tex_shared) + skip), "l"(&map), "r"(shared(&full)), {bound("r", "corner", rank)}
                     : "memory");
      for (int is_over = 0; !is_over;)
        asm volatile("{{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }}"
                     : "=r"(is_over) : "r"(shared(&full)) : "memory");
      for (int i = threadIdx.x; i < {nbytes}; i += 64) out[i] = tex_shared[skip + i];
    }}"""
    x = (draw("u8", *shape) | 1).astype(dtype)
    padded = np.pad(x, [(size, size) for size in box])
    wanted = padded[tuple(slice(size + first, 2 * size + first) for size, first in zip(box, corner, strict=True))]
    got = run(text, "90", 64, TensorMap(x, box), np.ones(nbytes, "uint8"), shared_bytes=nbytes + 1024)
    assert_array_equal(got, swizzled(wanted))

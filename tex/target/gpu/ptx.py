"""The helper functions that hold NVIDIA's instructions. The emulator runs this very text."""

from __future__ import annotations

from collections.abc import Sequence

from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType, as_dtype
from tex.target.c.helpers import Helpers, short_name
from tex.target.c.printer import listed
from tex.tir.gpu.instructions import STEP_BYTES, Queue

_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32", INT8: "s8", UINT8: "u8"}  # of operands

_START_COPY = """\
#if __CUDA_ARCH__ >= 800 && !defined(TEX_UNALIGNED)
asm volatile("cp.async.{cache}.shared.global [%0], [%1], {bytes}, %2;"
             :: "r"({address}(to)), "l"(from), "r"(valid * {size}) : "memory");
#else
if (valid == {count}) {otherwise}(to, from);
else for (int i = 0; i < {count}; ++i) to[i] = i < valid ? from[i] : {zero};
#endif"""
_FROM_SM_80 = '#if __CUDA_ARCH__ >= 800\nasm volatile("{}" ::: "memory");\n#endif'
_LOAD_MATRICES = """\
asm volatile("ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
             : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"({}(row)) : "memory");"""
_DESCRIPTOR = """\
// In units of 16 bytes: the start, the distance between panels, and that between groups of 8 rows. Then the swizzle.
return {}(start) >> 4 & 0x3fff | (panel_bytes ? panel_bytes >> 4 : 1) << 16 | 64ull << 32 | 1ull << 62;"""

_QUICK = 'asm("{}.approx.ftz.f32 %0, %1;" : "=f"(a) : "f"(a));\nreturn a;'
_TAINT = 'asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(b), "r"(0u), "r"(a));\nreturn a;'
_EXTREMUM = """\
#if __CUDA_ARCH__ >= 800
asm("{0}.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
return a;
#else
return b {1} a || b != b ? b : a;
#endif"""
_PACK = """\
#if __CUDA_ARCH__ >= 800
unsigned both;
asm("cvt.rn.{0}x2.f32 %0, %1, %2;" : "=r"(both) : "f"(b), "f"(a));
return both;
#else
unsigned short low, high;
asm("cvt.rn.f16.f32 %0, %1;" : "=h"(low) : "f"(a));
asm("cvt.rn.f16.f32 %0, %1;" : "=h"(high) : "f"(b));
return low | (unsigned)high << 16;
#endif"""


def shared_address(helpers: Helpers) -> str:
    return helpers.function("unsigned", "tex_shared_address", "const void *p", "return __cvta_generic_to_shared(p);")


def zero(dtype: DType) -> str:
    return "__float2half(0)" if dtype is FLOAT16 else "0"


def start_copy(helpers: Helpers, dtype: DType, count: int, otherwise: str) -> str:
    """Define a copy in the background. On a GPU without those, and for unaligned arrays, it is done at once."""
    element, nbytes = helpers.type(dtype), dtype.itemsize * count
    body = _START_COPY.format(
        cache="cg" if nbytes == 16 else "ca",
        bytes=nbytes,
        address=shared_address(helpers),
        size=dtype.itemsize,
        count=count,
        otherwise=otherwise,
        zero=zero(dtype),
    )
    params = f"{element} *to, const {element} *from, int valid"
    return helpers.function("void", f"start_copy{count}_{short_name(dtype)}", params, body)


def commit(helpers: Helpers, queue: Queue) -> str:
    copies, products = _FROM_SM_80.format("cp.async.commit_group;"), _statement("wgmma.commit_group.sync.aligned")
    return helpers.function("void", f"tex_commit_{queue}", "", copies if queue == "copies" else products)


def wait(helpers: Helpers, queue: Queue, pending: int) -> str:
    copies = _FROM_SM_80.format(f"cp.async.wait_group {pending};")
    body = copies if queue == "copies" else _statement(f"wgmma.wait_group.sync.aligned {pending}")
    return helpers.function("void", f"tex_wait_for_{queue}" + (f"_but_{pending}" if pending else ""), "", body)


def begin_products(helpers: Helpers) -> str:
    return helpers.function("void", "tex_begin_products", "", _statement("wgmma.fence.sync.aligned"))


def publish(helpers: Helpers) -> str:
    """Define the fence after which products may read what this thread wrote to shared memory."""
    return helpers.function("void", "tex_publish", "", _statement("fence.proxy.async.shared::cta"))


def pin(helpers: Helpers, dtype: DType, count: int) -> str:
    """Define a mark past which the compiler moves no use of some sums. It is no instruction."""
    body = (
        f'#pragma unroll\nfor (int i = 0; i < {count}; ++i) asm volatile("" : "+{_letter(dtype)}"(d[i]) :: "memory");'
    )
    return helpers.function("void", f"tex_pin{count}_{short_name(dtype)}", f"{helpers.type(dtype)} *d", body)


def load_matrices(helpers: Helpers, transposes: bool) -> str:
    name, suffix = ("tex_load_transposed", ".trans") if transposes else ("tex_load_matrices", "")
    body = _LOAD_MATRICES.format(suffix, shared_address(helpers))
    return helpers.function("void", name, "unsigned *to, const void *row", body)


def warp_mma(helpers: Helpers, sums: DType, operands: Sequence[str]) -> str:
    """Define a product of 16 × 8 sums. On sm_75 it takes several smaller instructions."""
    left, right = map(as_dtype, operands)
    depth, types = STEP_BYTES // left.itemsize, f"{_types(sums, left, right)}.{_sums_type(sums)}"

    def instruction(rows: int, terms: int, d: Sequence[int], a: Sequence[int], b: Sequence[int]) -> str:
        own = group(0, len(d))
        places = f"{own}, {group(len(d), len(a))}, {group(len(d) + len(a), len(b))}, {own}"
        outputs = ", ".join(f'"+{_letter(sums)}"(d[{n}])' for n in d)
        inputs = ", ".join([*(f'"r"(a[{n}])' for n in a), *(f'"r"(b[{n}])' for n in b)])
        name = f"mma.sync.aligned.m{rows}n8k{terms}.row.col.{types}"
        return f'asm volatile("{name} {places};"\n             : {outputs} : {inputs});'

    body = instruction(16, depth, range(4), range(4), range(2))
    if left is FLOAT16:
        parts = [instruction(16, depth // 2, range(4), [2 * k, 2 * k + 1], [k]) for k in (0, 1)]
    else:
        parts = [instruction(8, depth // 2, [2 * i, 2 * i + 1], [2 * k + i], [k]) for k in (0, 1) for i in (0, 1)]
    if left is FLOAT16 or left.is_integer:
        body = "\n".join(["#if __CUDA_ARCH__ >= 800", body, "#else", *parts, "#endif"])
    params = f"{helpers.type(sums)} *d, const unsigned *a, const unsigned *b"
    return helpers.function("void", f"tex_mma_{_TYPES[left]}_{_TYPES[right]}", params, body)


def descriptor(helpers: Helpers) -> str:
    body = _DESCRIPTOR.format(shared_address(helpers))
    return helpers.function("unsigned long long", "tex_descriptor", "const void *start, int panel_bytes", body)


def warpgroup_mma(
    helpers: Helpers, types: Sequence[DType], columns: int, transposed: Sequence[bool | None], may_replace: bool
) -> str:
    """Define a product of 64 × `columns` sums. The `types` are those of the sums and of the two operands.

    A left operand in registers has None for `transposed`. One more parameter says if a product that `may_replace` adds.
    """
    (sums, left, right), count, is_held = types, columns // 2, transposed[0] is None
    transposes = [str(int(x)) for x in transposed if x is not None and left.itemsize == 2]
    flags = [] if left.is_integer else ["1", "1", *transposes]
    shape = f"m64n{columns}k{STEP_BYTES // left.itemsize}"
    registers = listed("{", [f"%{n}" for n in range(count)], "}, ")
    inputs = [*(f'"r"(a[{n}])' for n in range(4)), '"l"(b)'] if is_held else ['"l"(a)', '"l"(b)']
    operands = [group(count, 4) if is_held else f"%{count}", f"%{count + len(inputs) - 1}"]
    text = [f"wgmma.mma_async.sync.aligned.{shape}.{_types(sums, left, right)} ", *(f"{x.strip()} " for x in registers)]
    text.append(", ".join([*operands, "p" if may_replace else "1", *flags]) + ";")
    params = (
        f"{helpers.type(sums)} *d, {'const unsigned *' if is_held else 'unsigned long long '}a, unsigned long long b"
    )
    if may_replace:
        text = [f"{{ .reg .pred p; setp.ne.b32 p, %{count + len(inputs)}, 0; ", *text, "}"]
        inputs, params = [*inputs, '"r"(adds)'], f"{params}, int adds"
    outputs = listed("  : ", [f'"+{_letter(sums)}"(d[{n}])' for n in range(count)], "")
    body = "\n".join(["asm volatile(", *(f'  "{x}"' for x in text), *outputs, f"  : {', '.join(inputs)});"])
    orders = "".join({None: "r", False: "n", True: "t"}[x] for x in transposed) + "_if" * may_replace
    return helpers.function("void", f"tex_wgmma{columns}_{_TYPES[left]}_{_TYPES[right]}_{orders}", params, body)


def device_function(helpers: Helpers, name: str) -> str:
    """Define a `DeviceFunction`."""
    if instruction := {"exp2": "ex2", "inverse": "rcp"}.get(name):
        return helpers.function("float", f"tex_quick_{name}", "float a", _QUICK.format(instruction))
    if name == "taint":
        return helpers.function("unsigned", "tex_taint", "unsigned a, unsigned b", _TAINT)
    if name in ("max", "min"):
        body = _EXTREMUM.format(name, ">" if name == "max" else "<")
        return helpers.function("float", f"tex_{name}", "float a, float b", body)
    kind = _TYPES[as_dtype(name)]
    return helpers.function("unsigned", f"tex_pack_{kind}", "float a, float b", _PACK.format(kind))


def _statement(instruction: str) -> str:
    return f'asm volatile("{instruction};" ::: "memory");'


def group(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"


def _letter(sums: DType) -> str:
    return "f" if sums is FLOAT32 else "r"


def _sums_type(sums: DType) -> str:
    return "f32" if sums is FLOAT32 else "s32"


def _types(sums: DType, left: DType, right: DType) -> str:
    return f"{_sums_type(sums)}.{_TYPES[left]}.{_TYPES[right]}"

"""What differs between the C-family languages. A dialect is data; `printer` does the work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tex.dtype import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    SCALAR_TYPES,
    UINT16,
    UINT32,
    UINT64,
    DType,
)


def _types(names: str) -> dict[DType, str]:
    """Pair SCALAR_TYPES with their names, in order. A bool is stored as a byte, and the last, bfloat16, as its bits."""
    types = dict(zip(SCALAR_TYPES[:-1], names.split(", "), strict=True))
    return types | {BFLOAT16: types[UINT16]}


@dataclass(frozen=True)
class Dialect:
    types: Mapping[DType, str]
    inline: str  # what a helper function is declared with
    restrict: str
    float_suffix: str  # of the float32 math functions
    long_suffix: str  # of 64-bit literals
    infinity: str
    nan: str
    popcount: str = ""  # of a 64-bit `a`
    # The bodies of `a * b + c`, fused where that is quick, and of an `a * b` that nothing may fuse with an addition.
    # {T} is the type, {t} its first letter, and {f} the suffix of its functions. A name alone is built in.
    multiply_add: str = "fma{f}"
    rounded_product: str = ""
    # The bodies of float16's conversions, given `a`.
    half_to_float: str = ""
    float_to_half: str = ""
    float_to_bfloat: str = "{}"  # around the portable body
    pointer: Mapping[str, str] = field(default_factory=dict)  # the qualifier for each scope
    needs: Mapping[str, str] = field(default_factory=dict)  # the line that a file starts with if it uses a dtype
    math_header: str = ""
    atomic_add: str = ""
    atomic_sums: tuple[DType, ...] = ()  # the types that it takes
    atomic_load: str = "0"  # given a pointer. A guess will do
    compare_and_swap: Mapping[int, str] = field(default_factory=dict)  # by the bits of its word
    unroll: str = ""
    unlikely: str = ""  # given a condition
    declares_externs: bool = False  # whether they are linked; if not, they are built in or imported
    # Kernels only.
    kernel: str = ""
    launch_bounds: str = ""
    index: Mapping[str, str] = field(default_factory=dict)
    shared: str = ""
    barrier: str = ""
    global_barrier: str = ""
    dynamic_shared_declaration: str = ""  # with its {alignment}
    dynamic_shared_parameter: str = ""
    sized_shared_declaration: str = ""  # in place of either, with {bytes} or {words} of 8 bytes
    aligned: str = ""  # an array, to a number of bytes
    shuffle: str = ""  # given its name and its arguments
    has_wide_copies: bool = False
    has_tensor_cores: bool = False
    has_pointers: bool = True
    prelude: str = ""


HAS_FMA = "defined __FMA__ || defined __ARM_FEATURE_FMA"

C = Dialect(
    types=_types(
        "uint8_t, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, _Float16, float, double"
    ),
    inline="static inline",
    restrict="restrict",
    float_suffix="f",
    long_suffix="ll",
    infinity="INFINITY",
    nan="NAN",
    popcount="__builtin_popcountll(a)",
    multiply_add=f"#if {HAS_FMA}\nreturn __builtin_fma{{f}}(a, b, c);\n#else\nreturn a * b + c;\n#endif",
    half_to_float="return a;",
    float_to_half="return a;",
    math_header="#include <math.h>",
    atomic_add="__sync_fetch_and_add",
    atomic_sums=(INT32, UINT32, INT64, UINT64),
    atomic_load="__atomic_load_n({}, __ATOMIC_RELAXED)",
    compare_and_swap=dict.fromkeys([32, 64], "__sync_val_compare_and_swap"),
    unlikely="__builtin_expect({}, 0)",
    declares_externs=True,
)

# The host of a GPU only passes float16 on, so it keeps the bits, and needs no compiler that has _Float16.
LAUNCHER = replace(
    C,
    types={**C.types, FLOAT16: C.types[UINT16]},
    half_to_float=(
        "const int exponent = a >> 10 & 31, fraction = a & 1023, sign = a >> 15 ? -1 : 1;\n"
        'if (exponent == 31) return fraction ? __builtin_nanf("") : sign * __builtin_inff();\n'
        "return sign * (exponent ? (1024 + fraction) * 0x1p-25f * (1 << exponent) : fraction * 0x1p-24f);"
    ),
    float_to_half=(  # of a double too. Adding 2^52 rounds to a whole number, and from a tie to the even
        "const double size = __builtin_fabs(a);\n"
        "int sign = __builtin_signbit(a) ? 0x8000 : 0, steps = 0;\n"
        "if (!(size < 65520)) return sign | (size == size ? 0x7c00 : 0x7e00);\n"
        "while (size * 0x1p13 >= 1 << steps) ++steps;\n"
        "return sign | ((steps << 10) + (int)(size * 0x1p24 / (1 << steps) + 0x1p52 - 0x1p52));"
    ),
)

CUDA = Dialect(
    types=_types(
        "unsigned char, signed char, short, int, long long, "
        "unsigned char, unsigned short, unsigned, unsigned long long, half, float, double"
    ),
    inline="static __device__ __forceinline__",
    restrict="__restrict__",
    float_suffix="f",
    long_suffix="ll",
    infinity="__int_as_float(0x7f800000)",
    nan="__int_as_float(0x7fc00000)",
    popcount="__popcll(a)",
    rounded_product="__{t}mul_rn",
    half_to_float="return __half2float(a);",
    float_to_half="return __float2half(a);",
    float_to_bfloat=(
        "#if __CUDA_ARCH__ >= 800\nunsigned short bits;\n"
        'asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(a));\nreturn bits;\n#else\n{}\n#endif'
    ),
    needs={"float16": "#include <cuda_fp16.h>"},
    atomic_add="atomicAdd",
    atomic_sums=(INT32, UINT32, UINT64, FLOAT32, FLOAT64),
    compare_and_swap=dict.fromkeys([32, 64], "atomicCAS"),
    unroll="#pragma unroll",
    kernel='extern "C" __global__ void',
    launch_bounds="__launch_bounds__({threads})",
    index={"blockIdx": "blockIdx.{axis}", "threadIdx": "threadIdx.{axis}"},
    shared="__shared__",
    barrier="__syncthreads();",
    global_barrier="__syncthreads();",
    dynamic_shared_declaration="extern __shared__ __align__({alignment}) unsigned char tex_shared[];",
    sized_shared_declaration="__shared__ __align__({alignment}) unsigned char tex_shared[{bytes}];",
    aligned="__align__({})",
    shuffle="__{}_sync(0xffffffff, {})",
    has_wide_copies=True,
    has_tensor_cores=True,
)

HIP = replace(
    CUDA,
    prelude="#include <hip/hip_runtime.h>",
    needs={"float16": "#include <hip/hip_fp16.h>"},
    multiply_add="__builtin_fma{f}",
    rounded_product="#pragma clang fp contract(off)\nreturn a * b;",
    aligned="__attribute__((aligned({})))",
    dynamic_shared_declaration="extern __shared__ __attribute__((aligned(32))) unsigned char tex_shared[];",
    sized_shared_declaration="__shared__ __attribute__((aligned(32))) unsigned char tex_shared[{bytes}];",
    shuffle="__{}({})",
    float_to_bfloat="{}",
    has_tensor_cores=False,
)

# Not every device has cl_khr_fp16, so float16 is kept as its bits.
OPENCL = Dialect(
    types=_types("uchar, char, short, int, long, uchar, ushort, uint, ulong, ushort, float, double"),
    inline="static inline",
    restrict="restrict",
    float_suffix="",
    long_suffix="l",
    infinity="INFINITY",
    nan="NAN",
    popcount="popcount(a)",
    rounded_product="#pragma OPENCL FP_CONTRACT OFF\nreturn a * b;",
    half_to_float="return vload_half(0, (const half *)&a);",
    float_to_half="ushort h; vstore_half(a, 0, (half *)&h); return h;",
    pointer={"global": "__global ", "shared": "__local "},
    needs={
        "float64": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
        "atomics64": "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable",
    },
    atomic_add="atomic_add",
    atomic_sums=(INT32, UINT32),
    compare_and_swap={32: "atomic_cmpxchg", 64: "atom_cmpxchg"},
    unroll="#pragma unroll",
    kernel="__kernel void",
    index={"blockIdx": "get_group_id({number})", "threadIdx": "get_local_id({number})"},
    shared="__local",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    global_barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    dynamic_shared_parameter="__local ulong *tex_shared",
    sized_shared_declaration="__local ulong tex_shared[{words}];",
    has_wide_copies=True,
)

# `hlsl.py` refuses all but 32-bit types. An int64 is then an index, which fits 32 bits since every buffer does.
HLSL = Dialect(
    types={BOOL: "bool", INT32: "int", INT64: "int", UINT32: "uint", UINT64: "uint", FLOAT32: "float"},
    inline="inline",
    restrict="",
    float_suffix="",
    long_suffix="",
    infinity="asfloat(0x7f800000u | tex_group.z >> 31)",  # which adds 0, since wgpu refuses an infinite constant
    nan="asfloat(0x7fc00000u | tex_group.z >> 31)",
    multiply_add="mad",
    rounded_product="precise {T} product = a * b; return product;",
    unroll="[unroll]",
    index={"blockIdx": "(int)tex_group.{axis}", "threadIdx": "(int)tex_thread.{axis}"},
    shared="groupshared",
    barrier="GroupMemoryBarrierWithGroupSync();",
    global_barrier="AllMemoryBarrierWithGroupSync();",
    has_pointers=False,
)

BY_DEVICE = {"cuda": CUDA, "rocm": HIP, "opencl": OPENCL, "hlsl": HLSL}

"""Dot products of the two bfloat16 that each lane of a vector of float32 holds."""

from __future__ import annotations


def pair_products(lanes: int) -> dict[str, str]:
    """Write the recipes that add them to `sum`. Compilers disagree about the types of the instruction's builtin."""
    low, high = "($V)(($U){} << 16)".format, "($V)(($U){} & 0xffff0000)".format
    plain = "return $dot_pairs(x, y, sum);"
    instruction = '__asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));\nreturn sum;'
    return {
        "dot_pairs": f"return $fma({high('x')}, {high('y')}, $fma({low('x')}, {low('y')}, sum));",
        "dot_pairs_flushing": f"#ifdef __AVX512BF16__\n{instruction}\n#else\n{plain}\n#endif" if lanes >= 4 else plain,
    }

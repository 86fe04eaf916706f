"""Integer division, and dot products of bytes."""

from __future__ import annotations


def for_integers() -> dict[str, str]:
    """Write the recipes for integers. C compilers divide a vector by a constant most cheaply if it is unsigned."""
    return {
        "min": "return $select(y < x, y, x);",
        "max": "return $select(y > x, y, x);",
        "lookup": """
            #ifdef __clang__
            return __builtin_ia32_permvarsi512(x, y);
            #else
            return __builtin_shuffle(x, y);
            #endif""",
        "floordiv_positive": "const $V flip = x < 0; return ($V)(($U)(x ^ flip) / ($U)y) ^ flip;",
        "floormod_positive": "return x - $floordiv_positive(x, y) * y;",
    }


def dot_products(lanes: int) -> dict[str, str]:
    """Write the recipes that add to `sum` the products of each lane's four bytes, signed (s) or unsigned (u)."""
    bits = 32 * lanes

    def by_compiler(gcc: str, clang: str) -> str:
        return f"#ifdef __clang__\nreturn __builtin_ia32_{clang};\n#else\nreturn __builtin_ia32_{gcc};\n#endif"

    def where(condition: str, special: str, otherwise: str) -> str:
        return f"#if {condition}\n{special}\n#else\n{otherwise}\n#endif" if bits in (128, 256, 512) else otherwise

    has_vnni = "defined __AVX512VNNI__" + (" && defined __AVX512VL__ || defined __AVXVNNI__" if bits < 512 else "")
    has_pairs = "defined " + {256: "__AVX2__", 512: "__AVX512BW__"}.get(bits, "__SSE2__")
    pairs = f"return __builtin_ia32_pmaddwd{bits}(($S)x, ($S)y);"
    if bits == 512:
        pairs = by_compiler("pmaddwd512_mask(($S)x, ($S)y, x, -1)", "pmaddwd512(($S)x, ($S)y)")
    low = "(($V)(($U){0} << 16) >> 16)".format

    def dot(signs: str, with_vnni: str) -> str:
        # In halves, or GCC would mask a scalar and broadcast it a second time, from its register.
        even = {"s": "($V)(($S)(($H){} << 8) >> 8)", "u": "($V)(($H){} & 0xff)"}
        odd = {"s": "($V)(($S){} >> 8)", "u": "($V)(($H){} >> 8)"}
        sums = (f"$pairs({half[signs[0]].format('x')}, {half[signs[1]].format('y')})" for half in (even, odd))
        return where(has_vnni, with_vnni, f"return sum + ({' + '.join(sums)});")

    # VNNI multiplies unsigned bytes by signed ones. Flipping a byte's top bit moves it by 128, from one to the other.
    flip = "const $V top = $broadcast(0x80808080), zero = {0};\n"
    hidden = where(has_vnni, '__asm__("" : "+v"(top));', "")  # or GCC flips a scalar, and broadcasts from its register
    return {
        "flip_bytes": f"$V top = $broadcast(0x80808080);\n{hidden}\nreturn x ^ top;",
        "pairs": where(has_pairs, pairs, f"return {low('x')} * {low('y')} + (x >> 16) * (y >> 16);"),
        "dot_us": dot("us", by_compiler(f"vpdpbusd_v{lanes}si(sum, x, y)", f"vpdpbusd{bits}(sum, x, y)")),
        "dot_ss": dot("ss", f"{flip}return $dot_us(x ^ top, y, sum) - $dot_us(top, y, zero);"),
        "dot_uu": dot("uu", f"{flip}return $dot_us(x, y ^ top, sum) - $dot_us(x, top, zero);"),
    }

"""Math functions on vectors, as C text. Each is within 2 ulp everywhere, whether or not multiply-adds fuse.

In a recipe the operands are `x`, `y` and `sum`. `$V` is their type, `$I` and `$U` are the integer vectors of the same
shape, and `$S` is as many bits of int16. Any other `$name` is the recipe of that name for the same type.
`$wide_name` is the one for float64.

The polynomials are minimax fits by Remez's exchange, on 300 Chebyshev points in 40 digits. Each fit is weighted so that
it minimizes the relative error of the whole function, and has the fewest terms that bring that under 0.1 ulp.
"""

from __future__ import annotations

import math
import struct
from functools import cache
from textwrap import dedent
from typing import NamedTuple

from tex.dtype import FLOAT32, FLOAT64, INT32, DType

# Coefficients, from the constant term up. The two keys are the bits of a float.
_EXP = {  # (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2
    32: "0.49999994 0.1666652 0.041668396 0.008368855 0.0013814558",
    64: """0.5000000000000011 0.16666666666666408 0.04166666666652804 0.008333333333496484 0.001388888894427063
        0.00019841269503969339 2.48014923619354e-05 2.755758710424375e-06 2.7630534040058036e-07
        2.500033896555501e-08""",
}
_LOG = {  # (2 atanh(s) / s - 2) / z for z = s^2 and |s| <= 3 - sqrt(8)
    32: "0.66666776 0.39977494 0.29873082",
    64: """0.6666666666666735 0.3999999999941105 0.2857142874326945 0.2222219847547194 0.1818356975973609
        0.1531390287123719 0.1479751039754828""",
}
_TANH = "-0.3333328 0.13331442 -0.053739715 0.020639095 -0.005704998"  # (tanh(x) / x - 1) / z for z = x^2, x <= 5 / 8
# erf(x) / x - 1 for z = x^2 <= 1, and ln(erfc(1 + t)) for t <= 3
_ERF = "0.12837917 -0.37612626 0.112835854 -0.026853811 0.0051883273 -0.00080101914 7.8538535e-05"
_ERFC = "-1.8496056 -2.6389668 -0.8431183 -0.041500673 0.009890861 -0.0018261384 0.00018556707"
# (sin(r) / r - 1) / z for z = r^2 and |r| <= pi / 2, as closely as float32 needs
_SIN = "-0.16666659491824087 0.008333064609715246 -0.00019809474733568528 2.6054810291999624e-06"

# Constants as sums of two floats. The first is so short that its product with a count of steps is exact.
_LN_2 = {32: (0.693115234375, 3.1946184945309415e-05), 64: (0.6931471806019545, -4.2009150726810846e-11)}
_LOG10_2 = {32: (0.301025390625, 4.605038981195214e-06), 64: (0.30102999554947019, 1.1451100898021838e-10)}
_PI = (3.1415926534682512, 1.2154201013012384e-10)


class _Format(NamedTuple):
    """A binary floating-point format."""

    bits: int
    fraction: int  # bits
    bias: int
    suffix: str  # of C's literals and functions

    def number(self, value: float) -> str:
        """The shortest literal."""
        roundings = (float(f"{value:.{digits}e}") for digits in range(17))
        return f"{next(x for x in roundings if self.pattern(x) == self.pattern(value))}{self.suffix}"

    def pattern(self, value: float) -> int:
        return int.from_bytes(struct.pack("<f" if self.bits == 32 else "<d", value), "little")

    def polynomial(self, x: str, coefficients: str) -> str:
        *lower, top = (self.number(float(c)) for c in coefficients.split())
        return "".join(f"{c} + {x} * (" for c in lower[:-1]) + f"{lower[-1]} + {x} * {top}" + ")" * (len(lower) - 1)

    @property
    def sign(self) -> str:
        return f"{1 << self.bits - 1:#x}"

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to a whole one, which is then in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction


_FORMATS = {FLOAT32: _Format(32, 23, 127, "f"), FLOAT64: _Format(64, 52, 1023, "")}


def recipe(name: str, dtype: DType, register_bits: int) -> str | None:
    """The body of the C function that computes `name`, if there is a better one than a loop over the lanes."""
    body = _recipes(dtype, register_bits).get(name)
    return body and dedent(body).strip()


@cache
def _recipes(dtype: DType, register_bits: int) -> dict[str, str]:
    if dtype.is_integer:
        return _for_integers() | (_dot_products(dtype.lanes) if dtype.element is INT32 else {})
    if (form := _FORMATS.get(dtype.element)) is None:
        return {}
    recipes = _exact(form, dtype.lanes, register_bits) | _exponentials(form) | _logarithms(form)
    return recipes | (_for_float32(form, dtype.lanes, register_bits) if form.bits == 32 else _in_float64(form))


def _for_integers() -> dict[str, str]:
    """C compilers divide a vector by a constant with multiplications, most cheaply if it is unsigned."""
    return {
        "min": "return $select(y < x, y, x);",
        "max": "return $select(y > x, y, x);",
        "floordiv_positive": "const $V flip = x < 0; return ($V)(($U)(x ^ flip) / ($U)y) ^ flip;",
        "floormod_positive": "return x - $floordiv_positive(x, y) * y;",
    }


def _dot_products(lanes: int) -> dict[str, str]:
    """`sum` plus the four products of the bytes in each lane of `x` and `y`, which are signed (s) or unsigned (u)."""
    bits = 32 * lanes

    def by_compiler(gcc: str, clang: str) -> str:
        return f"#ifdef __clang__\nreturn __builtin_ia32_{clang};\n#else\nreturn __builtin_ia32_{gcc};\n#endif"

    def where(condition: str, special: str, otherwise: str) -> str:
        return f"#if {condition}\n{special}\n#else\n{otherwise}\n#endif" if bits in (128, 256, 512) else otherwise

    has_vnni = "defined __AVX512VNNI__" + " && defined __AVX512VL__ || defined __AVXVNNI__" * (bits < 512)
    has_pairs = "defined " + {256: "__AVX2__", 512: "__AVX512BW__"}.get(bits, "__SSE2__")
    pairs = f"return __builtin_ia32_pmaddwd{bits}(($S)x, ($S)y);"
    if bits == 512:
        pairs = by_compiler("pmaddwd512_mask(($S)x, ($S)y, x, -1)", "pmaddwd512(($S)x, ($S)y)")
    low = "(($V)(($U){0} << 16) >> 16)".format

    def dot(signs: str, with_vnni: str) -> str:
        even = {"s": "($V)(($S)(($U){} << 8) >> 8)", "u": "{} & 0xff00ff"}
        odd = {"s": "($V)(($S){} >> 8)", "u": "{} >> 8 & 0xff00ff"}
        sums = (f"$pairs({half[signs[0]].format('x')}, {half[signs[1]].format('y')})" for half in (even, odd))
        return where(has_vnni, with_vnni, f"return sum + ({' + '.join(sums)});")

    # VNNI multiplies unsigned bytes by signed ones. Flipping a byte's top bit moves it by 128, from one to the other.
    flip = "const $V top = $broadcast(0x80808080), zero = {0};\n"
    return {
        "pairs": where(has_pairs, pairs, f"return {low('x')} * {low('y')} + (x >> 16) * (y >> 16);"),
        "dot_us": dot("us", by_compiler(f"vpdpbusd_v{lanes}si(sum, x, y)", f"vpdpbusd{bits}(sum, x, y)")),
        "dot_ss": dot("ss", f"{flip}return $dot_us(x ^ top, y, sum) - $dot_us(top, y, zero);"),
        "dot_uu": dot("uu", f"{flip}return $dot_us(x, y ^ top, sum) - $dot_us(x, top, zero);"),
    }


def _exact(form: _Format, lanes: int, register_bits: int) -> dict[str, str]:
    """What x86 has instructions for. GCC needs to be told them; Clang finds them from the plain form."""
    bits, n = form.bits * lanes, form.number

    def instruction(name: str, args: str, otherwise: str, older: str = "") -> str:
        if not 128 <= bits <= register_bits:
            return otherwise
        kind = "ps" if form.bits == 32 else "pd"
        macro = {128: "SSE4_1" if older else "SSE2", 256: "AVX", 512: "AVX512F"}[bits]
        call = f"{name}{kind}{'256' * (bits == 256)}({args})"
        if bits == 512:
            call = f"{f'rndscale{kind}' if older else f'{name}{kind}512'}_mask({args}, x, -1, 4)"
        lines = [f"#if defined __{macro}__ && !defined __clang__", f"return __builtin_ia32_{call};"]
        lines += ["#elif defined __SSE2__ && !defined __SSE4_1__", older] if older and bits == 128 else []
        return "\n".join([*lines, "#else", otherwise, "#endif"])

    def each_lane(name: str) -> str:
        return f"for (int l = 0; l < {lanes}; ++l) x[l] = __builtin_{name}{form.suffix}(x[l]);\nreturn x;"

    def rounding(name: str, mode: int, older: str) -> str:
        return instruction("round", f"x, {8 + mode}", each_lane(name), older)

    whole, one = n(2.0**form.fraction), "($I)$broadcast(1)"  # from `whole` on, every number is whole
    nearest = f"const $V a = $fabs(x); return $copysign($select(a < {whole}, a + {whole} - {whole}, a), x);"
    return {
        "fabs": f"return ($V)(($U)x & ~{form.sign});",
        "copysign": f"return ($V)((($U)x & ~{form.sign}) | (($U)y & {form.sign}));",
        "sqrt": instruction("sqrt", "x", each_lane("sqrt")),
        # These two give `y` if either is NaN. With all bits set, a float is NaN too.
        "lesser": instruction("min", "x, y", "return $select(x < y, x, y);"),
        "greater": instruction("max", "x, y", "return $select(x > y, x, y);"),
        "min": "return ($V)(($I)$lesser(y, x) | (y != y));",
        "max": "return ($V)(($I)$greater(y, x) | (y != y));",
        "rint": rounding("rint", 0, nearest),
        "floor": rounding("floor", 1, f"const $V r = $rint(x); return r - ($V)((r > x) & {one});"),
        "ceil": rounding("ceil", 2, "return -$floor(-x);"),
        "trunc": rounding("trunc", 3, "return $copysign($floor($fabs(x)), x);"),
        "round": f"return $trunc(x + $copysign($broadcast({n(0.5 - 2.0 ** -(form.fraction + 2))}), x));",
        "square": "return x * x;",
        "cube": "return x * x * x;",
    }


def _exponentials(form: _Format) -> dict[str, str]:
    """e^x = 2^k e^r, where k is whole and r is small."""
    n, (high, low), shift = form.number, _LN_2[form.bits], form.fraction
    least, most = -form.bias - form.fraction - 1, form.bias + 2  # 2 to these powers rounds to 0 and to infinity

    def reduced(bias: int) -> str:
        return f"""
            const $V t = x * {n(1 / math.log(2))} + {n(form.rounder + bias)}, k = t - {n(form.rounder + bias)};
            const $V r = x - k * {n(high)} - k * {n(low)};"""

    def clamped(unit: float) -> str:
        return f"x = $lesser($broadcast({n(most * unit)}), $greater($broadcast({n(least * unit)}), x));"

    return {
        "exp_small": f"return 1 + (x + x * x * ({form.polynomial('x', _EXP[form.bits])}));",
        # x 2^k, where the low bits of y hold k and twice the bias. Two factors reach the denormals, and round once.
        "scale": f"const $U half = ($U)y >> 1; return x * ($V)(half << {shift}) * ($V)((($U)y - half) << {shift});",
        "exp": f"""
            {clamped(math.log(2))}{reduced(2 * form.bias)}
            return $scale($exp_small(r), t);""",
        "exp2": f"""
            {clamped(1)}
            const $V t = x + {n(form.rounder + 2 * form.bias)}, k = t - {n(form.rounder + 2 * form.bias)};
            return $scale($exp_small((x - k) * {n(math.log(2))}), t);""",
        # For a result that is known to be a normal number.
        "exp_normal": f"""{reduced(form.bias)}
            return $exp_small(r) * ($V)(($U)t << {shift});""",
    }


def _logarithms(form: _Format) -> dict[str, str]:
    """x = 2^k (1 + f), where 1 + f is within sqrt(2) of 1. With s = f / (2 + f), ln(1 + f) = 2 atanh(s) = f - d."""
    n, shift, root = form.number, form.fraction, form.pattern(math.sqrt(0.5))
    whole, moved = 2.0**shift, f"(($U)x + {form.pattern(1) - root:#x})"  # the exponent then steps at sqrt(2)

    def logarithm(result: str) -> str:
        return f"""
            const $I is_tiny = x < {n(2.0 ** (1 - form.bias))};
            const $V normal = $select(is_tiny, x * {n(whole)}, x);
            const $V k = $exponent(normal) - ($V)(is_tiny & {form.pattern(shift):#x});
            const $V f = $significand(normal) - 1, s = f / (2 + f), z = s * s;
            const $V d = s * (f - z * ({form.polynomial("z", _LOG[form.bits])}));
            const $V infinity = $broadcast(__builtin_inf()), finite = {result};
            return $select(x == 0, -infinity, ($V)(($I)$select(x < infinity, finite, x) | (x < 0)));"""

    # The largest term is f times a power of two, which is exact.
    high, low = map(n, _LN_2[form.bits])
    high10, low10 = map(n, _LOG10_2[form.bits])
    rest10 = f"k * {low10} - f * {n(0.06570551809674817)} - d * {n(math.log10(math.e))}"
    return {
        "exponent": f"return ($V)({moved} >> {shift} | {form.pattern(whole):#x}) - {n(whole + form.bias)};",
        "significand": f"return ($V)(({moved} & {(1 << shift) - 1:#x}) + {root:#x});",
        "log": logarithm(f"k * {high} + (f + (k * {low} - d))"),
        "log2": logarithm(f"k + (f + (f * {n(0.4426950408889634)} - d * {n(math.log2(math.e))}))"),
        "log10": logarithm(f"k * {high10} + (f * {n(0.5)} + ({rest10}))"),
    }


def _for_float32(form: _Format, lanes: int, register_bits: int) -> dict[str, str]:
    def in_float64(name: str, operands: str) -> str:
        if 64 * lanes <= register_bits:
            args = ", ".join(f"__builtin_convertvector({x}, $wide_V)" for x in operands)
            return f"return __builtin_convertvector($wide_{name}({args}), $V);"
        halves = [
            ", ".join(f"($wide_V){{{', '.join(f'{x}[{start + n}]' for n in range(lanes // 2))}}}" for x in operands)
            for start in (0, lanes // 2)
        ]
        results = ", ".join(f"{half}[{n}]" for half in "ab" for n in range(lanes // 2))
        lines = [f"const $wide_V {half} = $wide_{name}({args});" for half, args in zip("ab", halves, strict=True)]
        return "\n".join([*lines, f"return ($V){{{results}}};"])

    def periodic(name: str) -> str:
        far = f"#pragma GCC unroll 1\n  for (int l = 0; l < {lanes}; ++l) x[l] = __builtin_{name}f(x[l]);\n  return x;"
        return f"if ($any($fabs(x) > 1e6f)) {{\n  {far}\n}}\n{in_float64(f'rough_{name}', 'x')}"

    return {
        "tanh": f"""
            const $V a = $lesser($broadcast(10), $fabs(x)), z = a * a;
            const $V near = a + a * z * ({form.polynomial("z", _TANH)});
            return $copysign($select(a >= 0.625f, 1 - 2 / ($exp_normal(a + a) + 1), near), x);""",
        "erf": f"""
            const $V a = $lesser($broadcast(4), $fabs(x)), z = a * a, t = a - 1;
            const $V near = a + a * ({form.polynomial("z", _ERF)});
            const $V far = 1 - $exp_normal({form.polynomial("t", _ERFC)});
            return $copysign($select(a >= 1, far, near), x);""",
        "sin": periodic("sin"),
        "cos": periodic("cos"),
        "pow_positive": in_float64("rough_pow", "xy"),
        # An infinite exponent stands in for the infinite logarithms of 0 and of infinity.
        "pow": """
            const $V one = $broadcast(1), infinity = $broadcast(__builtin_inf()), a = $fabs(x);
            const $V size = $pow_positive(a, $select(($U)a - 1 < 0x7f7fffff, y, y * (a + infinity)));
            const $V of_whole = $copysign(size, $select(2 * $rint(y * 0.5f) == y, one, x));
            const $V of_fraction = ($V)(($I)size | ((x < 0) & (a < infinity)));
            const $I is_one = (y == 0) | (x == 1) | ((a == 1) & ($fabs(y) == infinity));
            return $select(is_one, one, $select($rint(y) == y, of_whole, of_fraction));""",
    }


def _in_float64(form: _Format) -> dict[str, str]:
    """The float32 functions whose steps need more digits. They are too rough to serve float64 itself."""

    def sine(phase: float) -> str:
        """sin(x + phase pi), for fewer than 2^20 turns."""
        return f"""
            const $V t = x * {1 / math.pi} + {phase} + {form.rounder}, k = t - {form.rounder} - {phase};
            const $V r = x - k * {_PI[0]} - k * {_PI[1]}, z = r * r;
            return ($V)(($U)(r * (1 + z * ({form.polynomial("z", _SIN)}))) ^ ($U)t << 63);"""

    return {
        "rough_sin": sine(0),
        "rough_cos": sine(0.5),
        # For the floats that are normal numbers here, as all those of float32 are but 0 and infinity.
        "rough_pow": f"""
            const $V f = $significand(x) - 1, s = f / (2 + f), z = s * s;
            const $V logarithm = y * ($exponent(x) * {math.log(2)} + s * (2 + z * ({form.polynomial("z", _LOG[64])})));
            return $exp_normal($lesser($broadcast(200), $greater($broadcast(-200), logarithm)));""",
    }

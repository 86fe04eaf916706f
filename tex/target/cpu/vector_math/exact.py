"""The operations on floats that round at most once: signs, extremes, roundings and roots."""

from __future__ import annotations

from tex.target.c.dialects import HAS_FMA
from tex.target.cpu.vector_math.formats import Format


def exact(form: Format, lanes: int, register_bits: int) -> dict[str, str]:
    """Write the recipes that x86 has instructions for. GCC must be told those; Clang finds them from the plain form."""
    bits, n = form.bits * lanes, form.number

    def instruction(name: str, args: str, otherwise: str, older: str = "") -> str:
        if not 128 <= bits <= register_bits:
            return otherwise
        kind = "ps" if form.bits == 32 else "pd"
        macro = {128: "SSE4_1" if older else "SSE2", 256: "AVX", 512: "AVX512F"}[bits]
        call = f"{name}{kind}{'256' if bits == 256 else ''}({args})"
        if bits == 512:
            call = f"{f'rndscale{kind}' if older else f'{name}{kind}512'}_mask({args}, x, -1, 4)"
        lines = [f"#if defined __{macro}__ && !defined __clang__", f"return __builtin_ia32_{call};"]
        lines += ["#elif defined __SSE2__ && !defined __SSE4_1__", older] if older and bits == 128 else []
        return "\n".join([*lines, "#else", otherwise, "#endif"])

    def each_lane(name: str) -> str:
        return f"for (int l = 0; l < {lanes}; ++l) x[l] = __builtin_{name}{form.suffix}(x[l]);\nreturn x;"

    def rounding(name: str, mode: int, older: str) -> str:
        return instruction("round", f"x, {8 + mode}", each_lane(name), older)

    def multiply_add() -> str:
        kind, fused = "ps" if form.bits == 32 else "pd", f"__builtin_fma{form.suffix}(x[l], y[l], sum[l])"
        call = {128: f"{kind}(x, y, sum)", 256: f"{kind}256(x, y, sum)", 512: f"{kind}512_mask(x, y, sum, -1, 4)"}
        lines = ["#if defined __clang__", "#pragma clang fp contract(on)", "return x * y + sum;"]
        if 128 <= bits <= register_bits:
            lines += ["#elif defined __FMA__", f"return __builtin_ia32_vfmadd{call[bits]};"]
        if register_bits == 128 or not 128 <= bits <= register_bits:  # as on Arm, where GCC vectorizes this
            lines += [f"#elif {HAS_FMA}", f"for (int l = 0; l < {lanes}; ++l) x[l] = {fused};", "return x;"]
        return "\n".join([*lines, "#else", "return x * y + sum;", "#endif"])

    def scale() -> str:
        """Write x 2^k, where y is k plus the rounder and twice the bias. Two factors reach the denormals as well."""
        kind, shift = "ps" if form.bits == 32 else "pd", form.fraction
        plain = f"const $U half = ($U)y >> 1; return x * ($V)(half << {shift}) * ($V)((($U)y - half) << {shift});"
        if not bits == register_bits == 512:
            return plain
        call = f"__builtin_ia32_scalef{kind}512_mask(x, y - {n(form.rounder + 2 * form.bias)}, x, -1, 4)"
        return "\n".join(["#ifdef __AVX512F__", f"return {call};", "#else", plain, "#endif"])

    whole, one = n(2.0**form.fraction), "($I)$broadcast(1)"  # from `whole` on, every number is whole
    nearest = f"const $V a = $fabs(x); return $copysign($select(a < {whole}, a + {whole} - {whole}, a), x);"
    return {
        "fabs": f"return ($V)(($U)x & ~{form.sign});",
        "copysign": f"return ($V)((($U)x & ~{form.sign}) | (($U)y & {form.sign}));",
        "fma": multiply_add(),
        "scale": scale(),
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

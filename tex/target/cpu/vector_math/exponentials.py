"""e^x = 2^k e^r, where k is whole and r is small."""

from __future__ import annotations

import math

from tex.target.cpu.vector_math.formats import Format

_EXP = {  # (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2
    32: "0.49999994 0.1666652 0.041668396 0.008368855 0.0013814558",
    64: """0.5000000000000011 0.16666666666666408 0.04166666666652804 0.008333333333496484 0.001388888894427063
        0.00019841269503969339 2.48014923619354e-05 2.755758710424375e-06 2.7630534040058036e-07
        2.500033896555501e-08""",
}
# The first part is so short that its product with a count of steps is exact.
LN_2 = {32: (0.693115234375, 3.1946184945309415e-05), 64: (0.6931471806019545, -4.2009150726810846e-11)}


def reduced(form: Format, bias: int, x: str = "x") -> str:
    """Define k, and r with its parts: `head`, which is exact, less `tail`. The low bits of t hold k + bias."""
    n, fma, (high, low) = form.number, form.fma, LN_2[form.bits]
    return f"""
            const $V t = {fma(x, 1 / math.log(2), form.rounder + bias)}, k = t - {n(form.rounder + bias)};
            const $V head = {fma("k", -high, x)}, tail = k * {n(low)}, r = {fma("k", -low, "head")};"""


def clamped(form: Format, least: float, most: float) -> str:
    return f"$lesser($broadcast({form.number(most)}), $greater($broadcast({form.number(least)}), x))"


def exponentials(form: Format) -> dict[str, str]:
    n, shift, ln_2 = form.number, form.fraction, math.log(2)
    least, most = -form.bias - form.fraction - 1, form.bias + 2  # 2 to these powers rounds to 0 and to infinity
    curve = form.polynomial("x", _EXP[form.bits])
    return {
        "exp_curve": f"return x * x * {curve};",  # e^x - 1 - x
        "exp_small": f"return 1 + $fma(x * x, {curve}, x);",
        "exp": f"""
            x = {clamped(form, least * ln_2, most * ln_2)};{reduced(form, 2 * form.bias)}
            return $scale($exp_small(r), t);""",
        "exp2": f"""
            x = {clamped(form, least, most)};
            const $V t = x + {n(form.rounder + 2 * form.bias)}, k = t - {n(form.rounder + 2 * form.bias)};
            return $scale($exp_small((x - k) * {n(ln_2)}), t);""",
        # For a result that is known to be a normal number.
        "exp_normal": f"""{reduced(form, form.bias)}
            return $exp_small(r) * ($V)(($U)t << {shift});""",
        # In halves, as 2^k overflows before the result does.
        "expm1": f"""
            const $V a = {clamped(form, -40, (form.bias + 1.25) * ln_2)};{reduced(form, form.bias - 1, "a")}
            const $V half = ($V)(($U)t << {shift});
            const $V result = 2 * $fma(half, $exp_curve(r) - tail, $fma(half, head, half - {n(0.5)}));
            return $select($fabs(x) < {n(1e-20)}, x, result);""",
    }

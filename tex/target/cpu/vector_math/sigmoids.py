"""The S-shaped functions of neural networks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tex.target.cpu.vector_math.exponentials import clamped, reduced
from tex.target.cpu.vector_math.formats import Format

_TANH = {  # (tanh(x) / x - 1) / z for z = x^2 and x <= 5 / 8
    32: "-0.3333328 0.13331442 -0.053739715 0.020639095 -0.005704998",
    64: """-0.33333333333332854 0.1333333333326222 -0.053968253931318155 0.0218694875770619 -0.008863221013190333
        0.003591989244689331 -0.0014549591808133782 0.0005863173666645331 -0.00022856560548650245
        7.714569223569727e-05 -1.6073112510134185e-05""",
}
_ERF = {  # erf(x) / x - 1 for z = x^2 <= 1
    32: "0.12837917 -0.37612626 0.112835854 -0.026853811 0.0051883273 -0.00080101914 7.8538535e-05",
    64: """0.12837916709551256 -0.3761263890318352 0.11283791670944153 -0.02686617064310676 0.005223977606082509
        -0.0008548325927707431 0.00012055293531876079 -1.492471148715498e-05 1.6447122048827798e-06
        -1.62062443611403e-07 1.3710693581294304e-08 -7.778955141826514e-10""",
}
_ERFC = {  # ln(erfc(1 + t)), until erf rounds to 1
    32: "-1.8496056 -2.6389668 -0.8431183 -0.041500673 0.009890861 -0.0018261384 0.00018556707",
    64: """-1.8496055099332482 -2.6389675142347775 -0.8431072563593318 -0.041561098026647016 0.010033825194748432
        -0.0019779013082929908 0.00023731678801698343 2.6295408829086485e-05 -2.7197291268481008e-05
        9.669157766544081e-06 -2.1298014190061343e-06 2.0330067521049098e-07 5.879177617334942e-08
        -3.368127745564003e-08 8.59417087785646e-09 -1.3320839853328822e-09 1.2065283485790413e-10
        -4.925880116577154e-12""",
}


def sigmoids(form: Format) -> dict[str, str]:
    n, least = form.number, (-form.bias - form.fraction - 1) * math.log(2)
    tanh_is_one, erf_is_one = {32: (10, 4), 64: (20, 6)}[form.bits]
    return {
        # s / (s + e^-r) for s = 2^k, which may be denormal. Adding the small terms first rounds the divisor only once.
        "sigmoid": f"""
            x = {clamped(form, least, 40)};{reduced(form, form.bias + 64)}
            const $V s = ($V)(($U)t << {form.fraction}) * {n(2.0**-64)}, large = 1 + s;
            return s / (large + ($exp_curve(-r) + (tail + (s - (large - 1))) - head));""",
        "tanh": f"""
            const $V a = $lesser($broadcast({tanh_is_one}), $fabs(x)), z = a * a;
            const $V near = $fma(a * z, {form.polynomial("z", _TANH[form.bits])}, a);
            return $copysign($select(a >= {n(0.625)}, 1 - 2 / ($exp_normal(a + a) + 1), near), x);""",
        "erf": f"""
            const $V a = $lesser($broadcast({erf_is_one}), $fabs(x)), z = a * a, t = a - 1;
            const $V near = $fma(a, {form.polynomial("z", _ERF[form.bits])}, a);
            const $V far = 1 - $exp_normal({form.polynomial("t", _ERFC[form.bits])});
            return $copysign($select(a >= 1, far, near), x);""",
    }


def erf_by_table(form: Format) -> dict[str, str]:
    """Write erf for AVX-512, which picks among 32 floats in one step: a Taylor series around the nearest eighth.

    That takes half the time of the two polynomials. From the last eighth on, erf is 1.
    """

    def series(x: float) -> list[float]:
        derivatives = [math.erf(x), 2 / math.sqrt(math.pi) * math.exp(-x * x)]
        for n in range(4):
            derivatives.append(-2 * (x * derivatives[-1] + n * derivatives[-2]))
        return [y / math.factorial(n) for n, y in enumerate(derivatives)]

    def picked(table: Sequence[float]) -> str:
        low, high = (f"($V){{{', '.join(map(form.number, half))}}}" for half in (table[:16], table[16:]))
        return f"$pick({low}, {high}, k)"

    rows = [*(series(n / 8) for n in range(31)), [1.0, *[0.0] * 5]]
    terms, rounder = [*map(picked, zip(*rows, strict=True))], form.number(form.rounder / 8)
    return {
        "erf": f"""
            const $V a = $lesser($broadcast(3.875f), $fabs(x)), k = a + {rounder}, t = a - (k - {rounder});
            $V curve = {terms[5]};
            curve = $fma(t, curve, {terms[4]});
            curve = $fma(t, curve, {terms[3]});
            curve = $fma(t, curve, {terms[2]});
            const $V level = $fma(t * t, curve, {terms[0]});
            return $copysign($fma(t, {terms[1]}, level), x);""",
        "pick": """
            #ifdef __clang__
            return __builtin_ia32_vpermi2varps512(x, ($I)sum, y);
            #else
            return __builtin_shuffle(x, y, ($I)sum);
            #endif""",
    }

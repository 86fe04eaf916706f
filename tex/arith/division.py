"""Floor division and remainder of polynomials: what undoes a split or a fuse.

(8 * i + j) // 8  =>  i            (8 * i + j) % 16  =>  (i % 2) * 8 + j        for 0 <= j < 8
(f // n) * n + f % n  =>  f
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, chain, permutations
from math import gcd

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.tir.expr import Expr, FloorDiv, FloorMod, IntImm
from tex.tir.node import walk


def floor_div(a: Poly, b: Poly, facts: Facts) -> Poly:
    return _divmod(a, b, facts)[0]


def floor_mod(a: Poly, b: Poly, facts: Facts) -> Poly:
    return _divmod(a, b, facts)[1]


def _opaque(a: Poly, b: Poly) -> tuple[Poly, Poly]:
    operands = a.expr(), b.expr()
    return Poly.atom(FloorDiv(*operands)), Poly.atom(FloorMod(*operands))


def _divmod(a: Poly, b: Poly, facts: Facts) -> tuple[Poly, Poly]:
    if a.value == 0 or b.value == 0:
        return Poly.number(0), Poly.number(0)
    if b.value is not None:
        if b.value > 0:
            return _divmod_by_constant(a, b.value, facts)
        quotient, rest = _divmod_by_constant(-a, -b.value, facts)
        return quotient, -rest
    if not facts.is_nonnegative(b - 1):
        return _opaque(a, b)
    whole, rest = Poly.number(0), a
    if (divisor := b.only_atom) is not None:
        whole, rest = a.split(divisor)
    if facts.is_nonnegative(rest) and facts.proves_less(rest, b):
        return whole, rest
    if whole.value != 0 and facts.is_nonnegative(rest):  # else taking the multiples out would lose the sign
        quotient, remainder = _opaque(rest, b)
        return whole + quotient, remainder
    return _opaque(a, b)


def _divmod_by_constant(a: Poly, c: int, facts: Facts) -> tuple[Poly, Poly]:
    multiples = a.select(lambda _, coefficient: coefficient % c == 0) + (a.constant - a.constant % c)
    whole, rest = multiples.exact_div(c), a - multiples
    low, high = facts.interval(rest)
    if low // c == high // c:
        return whole + low // c, rest - low // c * c
    if low >= 0 and facts.is_nonnegative(-rest + (c - 1), 0):  # by the guard of a tail
        return whole, rest
    if low < 0 <= facts.interval(a)[0]:  # keep a dividend whole whose sign is known, so that C's / will do
        return _opaque(a, Poly.number(c))
    if (found := split_off_small_terms(rest, c, facts)) is not None:
        scale, large, small = found
        quotient, remainder = _divmod_by_constant(large, c // scale, facts)
        return whole + quotient, remainder * scale + small
    match (rest - rest.constant).only_atom:
        case FloorDiv(x, IntImm(_, d)) if d > 0:
            quotient, _ = _divmod_by_constant(Poly.of(x) + rest.constant * d, c * d, facts)
            return whole + quotient, Poly.atom(FloorMod(rest.expr(), integer(c)))
        case FloorMod(x, IntImm(_, d)) if d > 0 and d % c == 0 and not rest.constant:
            quotient, remainder = _divmod_by_constant(Poly.of(x), c, facts)
            return whole + _divmod_by_constant(quotient, d // c, facts)[1], remainder
    quotient, remainder = _opaque(rest, Poly.number(c))
    if (unwrapped := rest.replace(lambda atom: _dividend_modulo(atom, c))) is not rest:
        remainder = _divmod_by_constant(unwrapped, c, facts)[1]
    return whole + quotient, remainder


def _dividend_modulo(atom: Expr, c: int) -> Poly | None:
    """Find the x of an atom `x % d`, which stands for it modulo c if c divides d."""
    match atom:
        case FloorMod(x, IntImm(_, d)) if d > 0 and d % c == 0:
            return Poly.of(x)
    return None


def split_off_small_terms(p: Poly, multiple: int, facts: Facts) -> tuple[int, Poly, Poly] | None:
    """Write p as `scale * large + small`, with 0 <= small < scale and scale > 1, and return those three.

    The scale divides `multiple`; 0 leaves it free.
    """
    coefficients = sorted(map(abs, p.terms.values()), reverse=True)
    for scale in dict.fromkeys(accumulate(coefficients, gcd, initial=multiple)):
        if scale > 1 and scale != multiple:
            small = p.select(lambda _, c, scale=scale: c % scale != 0) + p.constant  # type: ignore[misc]
            low, high = facts.interval(small)
            if low // scale == high // scale:
                small -= low // scale * scale
                return scale, (p - small).exact_div(scale), small
    return None


def recombine(p: Poly, facts: Facts) -> Poly:
    """Use `a == b * (a // b) + a % b` where the quotient and the remainder then cancel."""
    for joined in chain(_joinings(p, facts), _joined_digits(p, facts)) if len(p.terms) > 1 else ():
        if count_divisions(joined) < count_divisions(p):
            return recombine(joined, facts)
    return p


def _joinings(p: Poly, facts: Facts) -> Iterator[Poly]:
    """Rewrite p from each remainder and each quotient, as simplifying may have left either a dividend of its own."""
    for atom in p.atoms:
        if isinstance(atom, FloorMod) and facts.is_nonnegative((b := Poly.of(atom.b)) - 1, 0):
            a, (factor, rest) = Poly.of(atom.a), p.split(atom)
            quotient = floor_div(a, b, facts)
            joined = factor * (a - b * quotient) + rest
            if set(joined.atoms).isdisjoint(set(quotient.atoms) - set(a.atoms)):
                yield joined
    for atom in p.atoms if any(isinstance(x, FloorMod) for x in p.atoms) else ():
        if isinstance(atom, FloorDiv) and isinstance(atom.b, IntImm) and (c := atom.b.value) > 0:
            a, (factor, rest) = Poly.of(atom.a), p.split(atom)
            if factor.value is not None and factor.value % c == 0:
                remainder = floor_mod(a, Poly.number(c), facts)
                joined = (a - remainder) * (factor.value // c) + rest
                if set(joined.atoms).isdisjoint(set(remainder.atoms) - set(a.atoms)):
                    yield joined


def _joined_digits(p: Poly, facts: Facts) -> Iterator[Poly]:
    """Rewrite each `a // c % d * c + a % c` in p as `a % (c * d)`."""
    digits = [(x, x.b.value) for x in p.atoms if isinstance(x, FloorMod) and isinstance(x.b, IntImm) and x.b.value > 0]
    for (low, c), (high, d) in permutations(digits, 2):
        factor, rest = p.split(low)
        above, rest = rest.split(high)
        if (above - factor * c).value == 0:
            a = recombine(Poly.of(high.a) * c + Poly.atom(low), facts)
            yield factor * floor_mod(a, Poly.number(c * d), facts) + rest


def count_divisions(p: Poly) -> int:
    """Count the divisions in p, with those inside others."""
    return sum(isinstance(x, FloorDiv | FloorMod) for atom in p.atoms for x in walk(atom))

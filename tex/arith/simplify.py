"""The simplifier.

Index arithmetic goes to its normal form. Values keep the form that their author gave them, apart from constant
folding, so that rounding and wrapping stay as declared.
"""

from __future__ import annotations

from tex.arith.division import floor_div, floor_mod, recombine, split_off_small_terms
from tex.arith.facts import Facts, opposite, slack
from tex.arith.poly import Poly, integer, rank
from tex.dtype import INT32, INT64
from tex.tir import expr as e
from tex.tir.expr import FALSE, TRUE, Expr
from tex.tir.node import Recursion, descend
from tex.tir.queries.conditions import compare_indices, is_index_comparison

# Each nested choice that adds facts makes its branches be simplified anew, so the nesting that does so is limited.
_DEEPEST_BRANCH = 4

_ARITHMETIC = e.Add | e.Sub | e.Mul | e.FloorDiv | e.FloorMod | e.Div | e.Mod | e.Min | e.Max


def simplify(x: Expr, facts: Facts) -> Expr:
    """Simplify a value or a condition."""
    if isinstance(x, e.Const):
        return x
    known = facts.simplified.get(x)
    return descend(_simplified(x, facts, _DEEPEST_BRANCH)) if known is None else known


def simplify_index(x: Expr, facts: Facts) -> Expr:
    """Simplify a subscript, a loop bound or a size."""
    if isinstance(x, e.IntImm):
        return x if x.dtype is INT32 else integer(x.value)
    if x not in facts.indices:
        facts.indices[x] = normalize(x, facts).expr()
    return facts.indices[x]


def normalize(x: Expr, facts: Facts) -> Poly:
    if isinstance(x, e.IntImm):
        return Poly.number(x.value)
    if x not in facts.normalized:
        facts.normalized[x] = recombine(Poly.of(x).replace(lambda atom: _normalized_atom(atom, facts)), facts)
    return facts.normalized[x]


def _normalized_atom(atom: Expr, facts: Facts) -> Poly | None:
    if isinstance(atom, e.Var):
        result = None
    elif (result := facts.normalized.get(atom)) is None:
        result = facts.normalized[atom] = _apply_rules(atom, facts)
    if (single := atom if result is None else result.only_atom) is not None:
        low, high = facts.atom_interval(single)
        if low == high:
            return Poly.number(low)
    return None if single is atom else result


def _apply_rules(atom: Expr, facts: Facts) -> Poly:
    match atom:
        case e.ShiftLeft(x, e.IntImm(_, bits)) if 0 <= bits < 31 and not x.reads:
            return normalize(x, facts) * int(1 << bits)
        case e.ShiftRight(x, e.IntImm(_, bits)) if 0 <= bits < 31 and not x.reads:
            return floor_div(normalize(x, facts), Poly.number(1 << bits), facts)
        case e.BitAnd(x, e.IntImm(_, mask)) if mask >= 0 and mask & (mask + 1) == 0:
            return floor_mod(normalize(x, facts), Poly.number(mask + 1), facts)
        case e.Select(condition, yes, no):
            condition = simplify(condition, facts)
            if isinstance(condition, e.IntImm):
                return normalize(yes if condition.value else no, facts)
            return Poly.of(e.fold(e.Select(condition, simplify_index(yes, facts), simplify_index(no, facts))))
    if not isinstance(atom, _ARITHMETIC):
        simpler = simplify(atom, facts)
        return normalize(simpler, facts) if isinstance(simpler, e.Index) else Poly.of(simpler)
    a, b = normalize(atom.a, facts), normalize(atom.b, facts)
    if isinstance(atom, e.Min | e.Max):
        return (minimum if isinstance(atom, e.Min) else maximum)(a, b, facts)
    rounds_down = isinstance(atom, e.Div | e.Mod) and facts.is_nonnegative(a) and facts.is_nonnegative(b)
    if rounds_down or isinstance(atom, e.FloorDiv | e.FloorMod):
        return (floor_div if isinstance(atom, e.Div | e.FloorDiv) else floor_mod)(a, b, facts)
    return Poly.of(e.fold(type(atom)(a.expr(), b.expr())))


def minimum(a: Poly, b: Poly, facts: Facts) -> Poly:
    return a if facts.is_nonnegative(b - a) else b if facts.is_nonnegative(a - b) else _undecided(e.Min, a, b)


def maximum(a: Poly, b: Poly, facts: Facts) -> Poly:
    return a if facts.is_nonnegative(a - b) else b if facts.is_nonnegative(b - a) else _undecided(e.Max, a, b)


def _undecided(kind: type[e.Binary], a: Poly, b: Poly) -> Poly:
    first, second = sorted([a.expr(), b.expr()], key=rank, reverse=True)
    return Poly.atom(kind(first, second))


def nonnegative(p: Poly, facts: Facts) -> Expr:
    """Build the condition p >= 0: decided if it can be, and otherwise with the loop variables on its left."""
    if facts.is_nonnegative(p):
        return TRUE
    if facts.is_nonnegative(-p - 1):
        return FALSE
    if (found := split_off_small_terms(p, 0, facts)) is not None:
        return nonnegative(found[1], facts)
    left = _moving_terms(p, facts)
    is_upper_bound = _leading_coefficient(left) < 0
    match (-left if is_upper_bound else left).only_atom:
        case e.FloorDiv(x, divisor) if facts.is_nonnegative(Poly.of(divisor) - 1):
            a, b, rest = Poly.of(x), Poly.of(divisor), p - left
            return nonnegative(rest * b + (b - 1 - a if is_upper_bound else a), facts)
    if is_upper_bound:
        return compare_indices(e.LT, (-left).expr(), (p - left + 1).expr())
    return compare_indices(e.GE, left.expr(), (left - p).expr())


def _moving_terms(p: Poly, facts: Facts) -> Poly:
    """Pick the terms that change with a loop or, failing that, all but the constant."""
    moving = p.select(lambda monomial, _: any(not facts.loops.keys().isdisjoint(x.variables) for x in monomial))
    return moving if moving.terms else p - p.constant


def _leading_coefficient(p: Poly) -> int:
    return p.terms[max(p.terms, key=lambda monomial: (abs(p.terms[monomial]), [*map(rank, monomial)]))]


def _compared(x: e.Compare, facts: Facts) -> Expr:
    a, b = normalize(x.a, facts), normalize(x.b, facts)
    if (p := slack(compare_indices(type(x), a.expr(), b.expr()))) is not None:
        return nonnegative(p, facts)
    difference = a - b
    if difference.value == 0 or facts.proves_less(a, b) or facts.proves_less(b, a):
        return TRUE if (difference.value == 0) == isinstance(x, e.EQ) else FALSE
    left = _moving_terms(difference, facts)
    sign = 1 if _leading_coefficient(left) > 0 else -1
    return compare_indices(type(x), (left * sign).expr(), ((left - difference) * sign).expr())


def _as_value(x: e.Index, facts: Facts) -> Expr:
    value = simplify_index(x.value, facts)
    if isinstance(value, e.IntImm):
        return e.const(value.value, x.dtype, wrap=True)
    return value if isinstance(value, e.Var) and value.dtype is x.dtype else e.Index(x.dtype, value)


def _simplified(x: Expr, facts: Facts, branches: int) -> Recursion[Expr]:
    if isinstance(x, e.Const):
        return x
    if x in facts.simplified:
        return facts.simplified[x]

    def under(condition: Expr, branch: Expr) -> Recursion[Expr]:
        known = facts.assuming(condition) if branches else facts
        return _simplified(branch, known, branches - (known is not facts))

    result: Expr
    match x:
        case e.Var():
            result = _as_value(e.Index(x.dtype, x), facts) if x in facts.loops else x
        case e.Index():
            result = _as_value(x, facts)
        case e.Compare() if is_index_comparison(x):
            result = _compared(x, facts)
        case e.ProducerLoad(_, indices) | e.BufferLoad(_, indices):
            result = x.replace(indices=tuple(simplify_index(index, facts) for index in indices))
        case e.Select(condition, yes, no):
            condition = yield _simplified(condition, facts, branches)
            if condition is not FALSE:
                yes = yield under(condition, yes)
            if condition is not TRUE:
                no = yield under(opposite(condition), no)
            result = e.fold(e.Select(condition, yes, no))
        case e.And(a, b) | e.Or(a, b):
            a = yield _simplified(a, facts, branches)
            b = yield under(a if isinstance(x, e.And) else opposite(a), b)
            result = e.fold(type(x)(a, b))
        case e.Not(a):
            result = opposite((yield _simplified(a, facts, branches)))
        case _:
            parts = {}
            for child in x.children:
                parts[id(child)] = yield _simplified(child, facts, branches)  # type: ignore[arg-type]
            result = _folded(e.fold(x.map(lambda child: parts[id(child)])), facts)
    facts.simplified[x] = result
    return result


def _folded(x: Expr, facts: Facts) -> Expr:
    """Treat arithmetic on indices that cannot wrap as index arithmetic."""
    if isinstance(x, e.Cast) and x.value.dtype is x.dtype and not isinstance(x.value, _ARITHMETIC | e.Select):
        return x.value
    is_arithmetic = isinstance(x, _ARITHMETIC | e.Cast) and x.dtype in (INT32, INT64) and not x.reads
    operands = (e.Index, e.Var, e.IntImm)
    if is_arithmetic and all(isinstance(y, operands) and y.dtype in (INT32, INT64) for y in x.children):
        exact = x.value if isinstance(x, e.Cast) else x
        if all(map(x.dtype.holds, facts.interval(Poly.of(exact)))):
            return _as_value(e.Index(x.dtype, exact), facts)
    return x

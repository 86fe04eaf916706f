"""The normal form of index arithmetic: a polynomial with integer coefficients.

Its unknowns are *atoms*: variables, and whatever is not a sum or a product, such as `f // 7`, `min(a, b)` or a read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Set
from functools import lru_cache, reduce

from tex.dtype import INT32, INT64
from tex.tir.expr import Add, Cast, Const, Expr, Index, IntImm, Mul, Read, Sub, Var
from tex.tir.node import Node, walk

Monomial = tuple[Expr, ...]  # atoms, sorted by `rank`

_POLYNOMIAL = Add, Sub, Mul, Index
_LARGEST_EXPANSION = 256  # a product with more terms than this stays an atom


def rank(atom: Expr) -> tuple[int, str]:
    """Give an atom a sort key that does not depend on addresses, so that one program always prints alike."""
    if isinstance(atom, Var):
        return atom.serial, ""
    if "rank" not in vars(atom):
        words = (str(x.value) if isinstance(x, Const) else _word(x) for x in walk(atom))
        vars(atom)["rank"] = max((var.serial for var in atom.variables), default=0), " ".join(words)
    key: tuple[int, str] = vars(atom)["rank"]
    return key


def _word(node: Node) -> str:
    if isinstance(node, Read):
        return str(node.fields()[0].name)
    return node.name if isinstance(node, Var) else type(node).__name__


@lru_cache(1024, typed=True)
def integer(value: int) -> IntImm:
    return IntImm(INT32 if INT32.holds(value) else INT64, value)


class Poly:
    """An immutable polynomial, whose arithmetic accepts plain ints too."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[Monomial, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    @staticmethod
    def number(value: int) -> Poly:
        return Poly({}, value)

    @staticmethod
    def atom(x: Expr) -> Poly:
        return Poly({(x,): 1})

    @staticmethod
    def of(root: Expr) -> Poly:
        """Multiply an expression out. Atoms stay as they are: simplifying them needs facts."""
        if (known := root.__dict__.get("poly")) is not None:
            return known  # type: ignore[no-any-return]
        if _is_polynomial(root):
            for node in walk(root, lambda x: "poly" in vars(x) or not _is_polynomial(x)):
                vars(node)["poly"] = _expand(node)
        return _known(root)

    def __add__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return Poly(self.terms, self.constant + other)
        terms = dict(self.terms)
        for monomial, coefficient in other.terms.items():
            if total := terms.get(monomial, 0) + coefficient:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Poly(terms, self.constant + other.constant)

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return Poly({m: c * other for m, c in self.terms.items()} if other else {}, self.constant * other)
        product = self * other.constant
        for monomial, coefficient in other.terms.items():
            scaled = {tuple(sorted(m + monomial, key=rank)): c * coefficient for m, c in self._all_terms()}
            product += Poly(scaled)
        return product

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | int) -> Poly:
        return self + -other

    def _all_terms(self) -> Iterator[tuple[Monomial, int]]:
        yield from self.terms.items()
        if self.constant:
            yield (), self.constant

    @property
    def value(self) -> int | None:
        """The polynomial's value, if it is a constant."""
        return None if self.terms else self.constant

    @property
    def atoms(self) -> list[Expr]:
        return list({atom: None for monomial in self.terms for atom in monomial})

    @property
    def only_atom(self) -> Expr | None:
        """The atom, if this is one atom and nothing more."""
        if len(self.terms) != 1 or self.constant:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if len(monomial) == 1 and coefficient == 1 else None

    def mentions(self, variables: Set[Var]) -> bool:
        return any(not variables.isdisjoint(atom.variables) for monomial in self.terms for atom in monomial)

    def select(self, keep: Callable[[Monomial, int], bool]) -> Poly:
        """Keep the terms that `keep` picks, and drop the constant."""
        return Poly({m: c for m, c in self.terms.items() if keep(m, c)})

    def split(self, atom: Expr) -> tuple[Poly, Poly]:
        """Write this as `factor * atom + rest`, where no term of `rest` has the atom, and return those two."""
        factor: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            for position, other in enumerate(monomial):
                if other is atom:
                    factor[monomial[:position] + monomial[position + 1 :]] = coefficient
                    break
            else:
                rest[monomial] = coefficient
        constant = factor.pop((), 0)
        return Poly(factor, constant), Poly(rest, self.constant)

    def slope(self, var: Var) -> int | None:
        """Find what each step of `var` adds, if that is always the same number."""
        factor, rest = self.split(var)
        return None if rest.mentions({var}) else factor.value

    def exact_div(self, divisor: int) -> Poly:
        """Divide by a divisor of every coefficient. The constant is rounded down."""
        return Poly({m: c // divisor for m, c in self.terms.items()}, self.constant // divisor)

    def divide(self, divisor: Poly) -> tuple[Poly, Poly]:
        """Write this as `whole * divisor + rest`, by long division, and return those two."""
        lead, scale = max(divisor._all_terms(), key=lambda term: _order(term[0]))
        whole, rest = Poly({}), self
        while multiples := [(m, c) for m, c in rest._all_terms() if c % scale == 0 and Counter(lead) <= Counter(m)]:
            monomial, coefficient = max(multiples, key=lambda term: _order(term[0]))
            atoms = (Counter(monomial) - Counter(lead)).elements()
            step = reduce(Poly.__mul__, map(Poly.atom, atoms), Poly.number(coefficient // scale))
            whole, rest = whole + step, rest - step * divisor
        return whole, rest

    def replace(self, f: Callable[[Expr], Poly | None]) -> Poly:
        """Put `f(atom)` for each atom; None keeps it."""
        changed = {atom: new for atom in self.atoms if (new := f(atom)) is not None}
        if not changed:
            return self
        result = self.select(lambda monomial, _: changed.keys().isdisjoint(monomial)) + self.constant
        for monomial, coefficient in self.terms.items():
            if not changed.keys().isdisjoint(monomial):
                result += reduce(Poly.__mul__, (changed.get(x) or Poly.atom(x) for x in monomial)) * coefficient
        return result

    def expr(self) -> Expr:
        """Write this as a person would: common factors taken out, larger strides first, subtractions last."""
        if not self.terms:
            return integer(self.constant)
        added, subtracted, rest = list[Expr](), list[Expr](), self
        while (common := rest._common_factor()) is not None:
            factor, rest = rest.split(common)
            if max(factor.constant, *factor.terms.values()) > 0:
                added.append(Mul(factor.expr(), common))
            else:
                subtracted.append(Mul((-factor).expr(), common))
        for monomial, c in sorted(rest.terms.items(), key=lambda t: (-len(t[0]), -abs(t[1]), [*map(rank, t[0])])):
            factors = [*reversed(monomial), *([integer(abs(c))] if abs(c) != 1 else [])]
            (added if c > 0 else subtracted).append(reduce(Mul, factors))
        constant = self.constant
        if not added:
            added, constant = [integer(constant) if constant else Mul(subtracted.pop(0), integer(-1))], 0
        total = reduce(Sub, subtracted, reduce(Add, added))
        return (Add if constant > 0 else Sub)(total, integer(abs(constant))) if constant else total

    def _common_factor(self) -> Expr | None:
        if all(len(monomial) == 1 for monomial in self.terms):
            return None
        counts = Counter(atom for monomial in self.terms for atom in dict.fromkeys(monomial))
        best = min(counts, key=lambda atom: (-counts[atom], rank(atom)))
        return best if counts[best] > 1 else None

    def __repr__(self) -> str:
        return repr(self.expr())


def _order(monomial: Monomial) -> tuple[int, list[tuple[int, str]]]:
    """Rank a monomial by its degree and then by its atoms. Multiplying two by a third keeps their order."""
    return len(monomial), [*map(rank, monomial)]


def _is_polynomial(x: Node) -> bool:
    if isinstance(x, Cast):
        return x.dtype is INT64 and x.value.dtype is INT32
    return isinstance(x, _POLYNOMIAL)


def _known(x: Node) -> Poly:
    assert isinstance(x, Expr)
    return x.__dict__.get("poly") or (Poly({}, x.value) if isinstance(x, IntImm) else Poly({(x,): 1}))


def _expand(x: Node) -> Poly:
    if len(x.children) == 1:
        return _known(x.children[0])
    a, b = map(_known, x.children)
    if not isinstance(x, Mul):
        return a + b if isinstance(x, Add) else a - b
    degree = max(map(len, a.terms), default=0) + max(map(len, b.terms), default=0)
    return a * b if len(a.terms) * len(b.terms) <= _LARGEST_EXPANSION and degree <= 16 else Poly.atom(x)

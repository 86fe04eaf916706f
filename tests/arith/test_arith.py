"""What `tex.arith` claims about integers, against brute force over small loop nests."""

import itertools
import random

import pytest

from tex import te
from tex.arith.extremes import highest, invariant_bound, lowest
from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify, simplify_index
from tex.arith.solve import solve
from tex.tir import expr as e
from tex.tir.node import substitute, walk

pytestmark = pytest.mark.thorough
n, shift = te.size_var("n"), te.var("shift")
i, j, k = map(te.var, "ijk")


def value(x, state):
    match x:
        case e.Var():
            return state[x]
        case e.Const():
            return x.value
        case e.Binary(a, b):
            return type(x).evaluate(value(a, state), value(b, state))
        case e.Select(condition, yes, no):
            return value(yes if value(condition, state) else no, state)
        case e.Not(a):
            return not value(a, state)
    return value(x.value, state)  # an Index or a widening


class Nest:
    """Three random loops and perhaps a guard: their facts, and the states that they reach."""

    def __init__(self, seed):
        self.rng, self.facts = random.Random(seed), Facts()
        self.states = [{n: size, shift: offset} for size in (0, 1, 2, 3, 5) for offset in (-2, 0, 3)]
        for var, outer in ((i, n), (j, i), (k, j)):
            start = e.convert(self.rng.choice([0, 0, 0, 0, -2, 1, shift, outer]))
            extent = e.convert(self.rng.choice([1, 2, 3, 4, 4, 8, n, n, outer + 1, (n + 1) // 2, n - outer]))
            self.facts = self.facts.within(var, start, extent)
            self.states = [x | {var: value(start, x) + t} for x in self.states for t in range(value(extent, x))]
        if self.rng.random() < 0.5:
            guard = self.condition(1)
            self.facts, self.states = self.facts.assuming(guard), [x for x in self.states if value(guard, x)]
        self.states = self.rng.sample(self.states, min(len(self.states), 60))

    def linear(self):
        terms = (x * self.rng.choice([1, 1, 2, 4, 8, -1, 3, n]) for x in self.rng.sample([i, j, k, n, shift], 3))
        return sum(itertools.islice(terms, self.rng.randint(1, 3))) + self.rng.choice([0, 0, 1, -1, 4, -7])

    def index(self, depth=2):
        if not depth:
            return self.linear()
        a, b = self.index(depth - 1), self.index(self.rng.randrange(depth))
        c = e.convert(self.rng.choice([2, 2, 3, 4, 4, 8, 16, -3, n, n, n + 1, shift, j]))
        return self.rng.choice(
            [
                *(a // c, a % c, a // c * c + a % c, (a + k) // c - a // c, a // c + b, a % c * 2 - b),
                *(e.Div(a, c), e.Mod(a, c), e.Min(a, b), e.Max(a, c), a + b, a - b, a * c, a >> 1, a & 3),
                e.Select(self.condition(0), a, b),
            ]
        )

    def condition(self, depth=2):
        kind = self.rng.choice([e.LT, e.LT, e.LE, e.GT, e.GE, e.EQ, e.NE])
        x = kind(self.index(self.rng.randint(0, depth)), self.rng.choice([self.linear(), n, integer(3), e.ZERO]))
        if depth and self.rng.random() < 0.4:
            return self.rng.choice([e.And, e.And, e.Or])(x, self.condition(depth - 1))
        return e.Not(x) if self.rng.random() < 0.1 else x


def cases(count):
    """Pairs of a nest and an index."""
    return ((nest, nest.index(nest.rng.randint(0, 2))) for nest in map(Nest, range(count)) for _ in range(4))


def test_simplifying_keeps_the_value():
    for nest, x in cases(70):
        condition = nest.condition()
        for old, new in ((x, simplify_index(x, nest.facts)), (condition, simplify(condition, nest.facts))):
            assert all(value(old, state) == value(new, state) for state in nest.states), (old, new)


def test_what_is_proved_is_true():
    for nest, x in cases(120):
        if values := [value(x, state) for state in nest.states]:
            for p in (Poly.of(x), normalize(x, nest.facts)):
                low, high = nest.facts.interval(p)
                assert low <= min(values) <= max(values) <= high, x
                assert not nest.facts.is_nonnegative(p - min(values) - 1), x
                assert not nest.facts.is_nonnegative(-p + max(values) - 1), x


def test_a_quotient_cancels_against_that_of_a_guard():
    size = te.size_var("size")
    start, end = i * size // 3, ((i + 1) * size + 2) // 3
    facts = Facts().within_extents({i: integer(3), j: size}).assuming(j < end - start)
    assert facts.proves_less(Poly.of(start + j), Poly.of(size))
    assert not facts.proves_less(Poly.of(start + j + 1), Poly.of(size))


def test_a_repeated_minimum_is_taken_once():
    facts, left = Facts().within_extents({i: n * 8}), n - i % (n + 1) * 4
    once = simplify_index(e.Min(left, integer(16)), facts)
    assert simplify_index(e.Min(once, left), facts) is once


def test_extremes_enclose_the_index_and_name_no_running_loop():
    for nest, x in cases(70):
        p, running = normalize(x, nest.facts), set([i, j, k][nest.rng.randrange(3) :])
        low, high = (end(p, running, nest.facts).expr() for end in (lowest, highest))
        most = invariant_bound(p, nest.facts).expr()
        assert running.isdisjoint(low.variables | high.variables), x
        assert most.variables <= {n, shift}, x
        for state in nest.states:
            assert value(low, state) <= value(x, state) <= min(value(high, state), value(most, state)), x


def test_extremes_do_not_fall_back_on_the_width_of_a_type():
    facts = Facts().within(i, e.ZERO, n)
    for x, end in itertools.product((i // shift, i % shift), (lowest, highest)):
        assert all(abs(y.value) < 9 for y in walk(end(Poly.of(x), {i}, facts).expr()) if isinstance(y, e.Const))


@pytest.mark.parametrize(
    "extent", [n + 2, 3 * n - 1, n * shift + shift, n * n, n * (n + 1), 2 * n * n + shift], ids=str
)
def test_solving_an_extent_recovers_the_size(extent):
    actual = te.var("actual", "int64")
    formula = solve(extent, n, actual)
    for size in (1, 2, 7, 1000):
        state = {shift: 3, actual: value(extent, {n: size, shift: 3})}
        assert solved(substitute(formula, {var: e.const(x, var.dtype) for var, x in state.items()})) == size


def solved(x):
    """A formula without variables, which may take roots."""
    match x:
        case e.Call(_, name, args):
            return {"rint": round, "pow": pow, "sqrt": lambda a: a**0.5}[name](*map(solved, args))
        case e.Binary(a, b):
            return type(x).evaluate(solved(a), solved(b))
    return x.value if isinstance(x, e.Const) else solved(x.value)


def test_an_extent_that_rounds_cannot_be_solved():
    assert solve(n // 2, n, te.var("actual")) is None


@pytest.mark.parametrize(
    ("index", "text"),
    [
        ((i * 8 + j) // 8, "i"),
        ((i * 8 + j) % 8, "j"),
        ((i * 8 + j) % 16, "i % 2 * 8 + j"),
        (i // 4 // 2, "i // 8"),
        (k // n * n + k % n, "k"),
        ((k * n + i) // n, "k"),
        (te.min(j, 7) + te.max(i, 0), "i + j"),
        ((i + 1) * (i - 1) - i * i, "-1"),
    ],
    ids=str,
)
def test_normal_forms(index, text):
    facts = Facts().within(i, e.ZERO, n).within(j, e.ZERO, integer(8)).within(k, e.ZERO, n * n)
    assert str(simplify_index(index, facts)) == text

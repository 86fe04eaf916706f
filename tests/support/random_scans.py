"""Seeded random recurrences with their readers. Each rule is written once, and runs on tensors or on NumPy's arrays."""

import math
import random

import numpy as np

from tex import te


class OnTensors:
    tanh, where = staticmethod(te.tanh), staticmethod(te.if_then_else)

    def __init__(self, dtype, sizes):
        self.dtype, self.sizes, self.inputs = dtype, sizes, []

    def input(self, dims):
        self.inputs.append(te.placeholder(self.shape(dims), self.dtype, f"X{len(self.inputs)}"))
        return self.inputs[-1]

    def shape(self, dims):
        return [self.sizes[x] if isinstance(x, str) else x for x in dims]

    def stage(self, dims, rule):
        return te.compute(self.shape(dims), rule, "Stage")

    def reduce(self, name, dims, term):
        axes = [te.reduce_axis((0, x), "k") for x in self.shape(dims)]
        return getattr(te, name)(term(*axes), axis=axes) if axes else term()

    def scan(self, first, dims, inits, cell):
        states = [te.placeholder(self.shape(["t", *x]), self.dtype, "State") for x in dims]
        starts = [self.stage([first, *x], init) for x, init in zip(dims, inits, strict=True)]
        made = te.scan(starts, cell(states, lambda dims, rule: self.stage(["t", *dims], rule)), states)
        return made if isinstance(made, list) else [made]


class Array:
    """An array that is read by calling it. An index outside it is clamped, as a guard then drops the element."""

    def __init__(self, values):
        self.values = values

    def __call__(self, *indices):
        return self.values[tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, self.values.shape, strict=True))]


class OnArrays(OnTensors):
    tanh, where = staticmethod(np.tanh), staticmethod(np.where)

    def __init__(self, sizes, arrays=None):
        self.sizes, self.inputs, self._given = sizes, [], arrays

    def input(self, dims):
        drawn = np.random.default_rng(len(self.inputs)).uniform(-1, 1, self.shape(dims)).astype("float32")
        self.inputs.append(self._given[len(self.inputs)] if self._given else drawn.astype("float64"))
        return Array(np.asarray(self.inputs[-1]))

    def stage(self, dims, rule):
        return Array(rule(*np.indices(self.shape(dims), sparse=True)) + np.zeros(self.shape(dims)))

    def reduce(self, name, dims, term):
        return getattr(np, name)(np.broadcast_arrays(*(term(*k) for k in np.ndindex(*self.shape(dims)))), axis=0)

    def scan(self, first, dims, inits, cell):
        states = [Array(np.zeros(self.shape(["t", *x]))) for x in dims]
        for state, own, init in zip(states, dims, inits, strict=True):
            state.values[:first] = self.stage([first, *own], init).values
        for t in range(first, self.sizes["t"]):

            def row(dims, rule, t=t):
                values = self.stage(dims, lambda *i: rule(t, *i))
                return lambda _, *i: values(*i)

            for state, own, update in zip(states, dims, cell(states, row), strict=True):
                state.values[t] = update(t, *np.indices(self.shape(own), sparse=True))
        return states


def random_sizes(seed):
    chance = random.Random(seed)
    while True:
        sizes = {"t": chance.choice([2, 5, 9, 17, 40, 70, 600])}
        sizes |= {name: chance.choice([1, 2, 3, 4, 5, 16, 19, 40, 70]) for name in "abc"[: chance.randint(0, 3)]}
        if math.prod(sizes.values()) < 20_000:
            return sizes


def random_program(seed, on):
    """The results of a random scan's readers, and whether they are smooth enough for differences."""
    chance, sizes = random.Random(seed), on.sizes
    columns, kind = (
        [x for x in sizes if x != "t"],
        chance.choice(["affine"] * 3 + ["tanh", "lag", "mix", "side", "two"]),
    )
    first = 2 if kind == "lag" else chance.choice([1, 1, 1, 1, 2])

    def operand(dims, least=0):
        """A function of the indices for `dims`, which reads an input with some of them in any order."""
        own = chance.sample(dims, chance.randint(min(least, len(dims)), len(dims)))
        tensor = on.input(own)
        return lambda *i: tensor(*(i[dims.index(x)] for x in own))

    every, late = ["t", *columns], chance.choice([0, 1])
    a, b, c, start = operand(every), operand(every, 4), operand(every), operand(columns)
    weights = on.input(columns[-1:] * 2) if kind == "mix" else None
    dims = [columns, columns[: chance.choice([-1, 4])]][: 1 + (kind == "two")]

    def cell(states, stage):
        h = states[0]

        def before(t, *i):
            return h(t - 1, *i)

        if kind == "mix" and columns:
            mixed = stage(
                columns,
                lambda t, *i: on.reduce("sum", columns[-1:], lambda k: h(t - 1, *i[:-1], k) * weights(k, i[-1])),
            )
            return [stage(columns, lambda t, *i: on.tanh(mixed(t, *i) * 0.2 + b(t - late, *i)))]
        if kind == "two":
            pad = [0] * (len(columns) - len(dims[1]))
            other = stage(dims[1], lambda t, *i: states[1](t - 1, *i) * 0.5 + c(t, *i, *pad))
            return [stage(columns, lambda t, *i: before(t, *i) * a(t, *i) + other(t, *i[: len(dims[1])])), other]
        more = {
            "tanh": lambda t, *i: on.tanh(before(t, *i) * c(t, *i)) * 0.3,
            "lag": lambda t, *i: h(t - 2, *i) * 0.3,
            "side": lambda t, *i: on.where(i[-1] > 0, h(t - 1, *i[:-1], i[-1] - 1), 0.0) * 0.3 if i else 0.0,
        }.get(kind, lambda *_: 0.0)
        return [stage(columns, lambda t, *i: before(t, *i) * a(t - late, *i) * 0.7 + b(t - late, *i) + more(t, *i))]

    inits = [lambda t, *i: start(*i), lambda t, *i: start(*i, *[0] * (len(columns) - len(i)))]
    states = on.scan(first, dims, inits[: len(dims)], cell)
    last, is_smooth = sizes["t"] - 1, True

    def reader(h, own):
        nonlocal is_smooth
        rows, pace = chance.choice(
            [
                ("t", lambda t, *i: h(t, *i)),
                (last, lambda t, *i: h(t + 1, *i)),
                ("t", lambda t, *i: h(last - t, *i)),
                ("t", lambda t, *i: h(t, *i) - on.where(t > 0, h(t - 1, *i), 0.0)),
                (None, lambda t, *i: h(last, *i)),
                ("t", lambda t, *i: h(t // 2, *i)),
            ]
        )
        names, name = ["t", *own], chance.choice(["sum", "sum", "sum", "max"])
        kept = [x for x in chance.sample(names, len(names)) if chance.random() < 0.7 and (x != "t" or rows is not None)]
        reduced, weight = [x for x in names if x not in kept], operand(names)
        is_smooth &= name == "sum"

        def rule(*i):
            def term(*k):
                at = dict(zip(kept + reduced, i + k, strict=True))
                return pace(*map(at.get, names)) * weight(*map(at.get, names))

            return on.reduce(name, [x if x != "t" else 1 if rows is None else rows for x in reduced], term)

        return on.stage([rows if x == "t" else x for x in kept], rule)

    results = [reader(*chance.choice([*zip(states, dims, strict=True)])) for _ in range(chance.choice([0, 1, 1, 2, 3]))]
    return (results if results and chance.random() < 0.9 else [*results, *states]), is_smooth

"""Seeded contractions in any layout, with windows, groups, epilogues and gradients, under any knobs of any GPU.

For more of them: TEX_TEST_SEEDS=0:1000 pytest tests/autoschedule/test_random_contractions.py
"""

import math
import os
import random

import numpy as np
import pytest

import tex
from tests.support.contractions import check, on, with_gradients
from tex import te
from tex.tune import Space, Task

TYPES = [("float16",) * 2, ("bfloat16",) * 2, ("float16", "float32"), ("float32",) * 2, ("int8", "int32")]


def random_axes(chance):
    """The extent of each axis. A name's letter says whether it is of the batch, the rows, the columns or the terms."""
    while True:
        counts = {"b": chance.choice([0, 0, 1]), **{letter: chance.choice([1, 1, 2, 3]) for letter in "mnk"}}
        sizes = {1: [8, 16, 24, 33, 64, 72, 130], 2: [1, 2, 3, 5, 8, 12, 16], 3: [1, 2, 3, 4, 7, 8]}
        extents = {
            f"{x}{n}": chance.choice(sizes[count + 2 * (x == "b")]) for x, count in counts.items() for n in range(count)
        }
        if math.prod(extents.values()) < 600_000:
            return extents


def random_dimensions(chance, extents, letters):
    """For each dimension of an operand, its size and the function from the axes to its index, which may be outside."""
    names = [x for x in extents if x[0] in letters]
    chance.shuffle(names) if chance.random() < 0.6 else None
    dimensions = []
    for name in names:
        if name is None:
            continue
        taps = [x for x in names[names.index(name) :] if x and x[0] == "k" and extents[x] < 6]
        if name[0] in "mn" and taps and chance.random() < 0.6:
            names[names.index(tap := taps[0])] = None
            stride, pad = chance.choice([1, 1, 2, 3]), chance.randrange(extents[tap])
            size = max((extents[name] - 1) * stride + extents[tap] - 2 * pad + chance.randrange(stride), 1)
            dimensions.append((size, lambda at, x=name, tap=tap, s=stride, pad=pad: at[x] * s + at[tap] - pad))
        else:
            offset = chance.choice([0] * 6 + [1, 8])
            dimensions.append((extents[name] + offset, lambda at, x=name, offset=offset: at[x] + offset))
    others = [x for x, n in extents.items() if x[0] not in letters and n % 8 == 0 and n > 8]
    if others and chance.random() < 0.15:
        dimensions.insert(0, (2, lambda at, x=others[0]: at[x] // (extents[x] // 2)))
    return dimensions


def random_case(chance):
    extents, (dtype, wide) = random_axes(chance), chance.choice(TYPES)
    spatial, terms = [x for x in extents if x[0] != "k"], [x for x in extents if x[0] == "k"]
    chance.shuffle(spatial) if chance.random() < 0.5 else None
    dimensions = [random_dimensions(chance, extents, letters) for letters in ("bmk", "bnk")]
    variables = {n: te.var(f"size{n}") for n in set(extents.values()) if n > 8 and chance.random() < 0.1}
    inputs = [
        te.placeholder([variables.get(n, n) for n, _ in x], dtype, name)
        for x, name in zip(dimensions, "AB", strict=True)
    ]
    variables = {n: x for n, x in variables.items() if any(n == size for own in dimensions for size, _ in own)}
    axes = {x: te.reduce_axis((0, variables.get(extents[x], extents[x])), x) for x in terms}

    def rule(*own):
        at, factors = axes | dict(zip(spatial, own, strict=True)), []
        for tensor, parts in zip(inputs, dimensions, strict=True):
            indices = [index(at) for _, index in parts]
            is_inside = te.all(*(te.all(x >= 0, x < n) for x, n in zip(indices, tensor.shape, strict=True)))
            factors.append(te.if_then_else(is_inside, tensor(*indices), te.const(0, dtype)).astype(wide))
        return te.sum(factors[0] * factors[1], axis=list(axes.values()))

    output = te.compute([variables.get(extents[x], extents[x]) for x in spatial], rule, "C")

    rng, order = np.random.default_rng(chance.randrange(99)), spatial + terms
    grid = dict(zip(order, np.indices([extents[x] for x in order]), strict=True))
    arrays = [rng.integers(-2, 3, [n for n, _ in x]).astype("float64") for x in dimensions]
    places = [
        tuple(np.where((index(grid) >= 0) & (index(grid) < n), index(grid), n) for n, index in x) for x in dimensions
    ]
    padded = [np.pad(x, (0, 1)) for x in arrays]
    factors = [x[place] for x, place in zip(padded, places, strict=True)]
    want = (factors[0] * factors[1]).sum(tuple(range(len(spatial), len(order))))
    if dtype != "int8" and chance.random() < 0.5:
        head, gradients = rng.integers(-2, 3, want.shape), [np.zeros_like(x) for x in padded]
        for gradient, place, other in zip(gradients, places, factors[::-1], strict=True):
            np.add.at(gradient, place, other * head.reshape(head.shape + (1,) * len(terms)))
        return *with_gradients(inputs, output), [*arrays, head], [want, *(x[(slice(-1),) * x.ndim] for x in gradients)]
    if wide in ("float32", "int32") and chance.random() < 0.6:
        inputs, arrays = (
            [*inputs, te.placeholder(output.shape[-1:], wide)],
            [*arrays, rng.integers(-9, 9, want.shape[-1:])],
        )
        narrow = chance.choice([wide, "float16"])
        ending = te.compute(output.shape, lambda *i: te.max(output(*i) + inputs[2][i[-1]], 0).astype(narrow), "D")
        return inputs, [ending], arrays, [np.maximum(want + arrays[2], 0)]
    return inputs, [output], arrays, [want]


SEEDS = range(*map(int, os.environ.get("TEX_TEST_SEEDS", "0:40").split(":")))
TAILS = [59, 75, 92]  # whose groups end inside a tile


@pytest.mark.parametrize("seed", sorted({*SEEDS, *TAILS}))
@pytest.mark.thorough
def test_any_contraction_on_cuda(seed):
    chance = random.Random(seed)
    target, (inputs, outputs, arrays, wanted) = on(chance.choice([70, 75, 80, 90, 90, 90])), random_case(chance)
    shapes = (zip(x.shape, array.shape, strict=True) for x, array in zip(inputs, arrays, strict=True))
    sizes = {x.name: n for shape in shapes for x, n in shape if isinstance(x, tex.tir.Var)}
    space, config = Space(Task(inputs, outputs, target, sizes=sizes)), {}
    for _ in range(chance.choice([0, 3])):
        config = space.completed(space.mutate(config, chance, 4))
    # Half of the cases take what only large sizes would get.
    for knob, value in [("tensor_cores", True), ("copy_engine", True), ("rounds", 2)] * (seed % 2):
        config = space.completed(config | {x: value for x in space.completed(config) if x.endswith(knob)})
    check(tex.jit(inputs, outputs, target, config=config), arrays, *wanted)

"""Any scan with any readers, and its gradients, under the automatic schedule with any knobs, gives NumPy's numbers.

`TEX_TEST_SEEDS=100:300` runs those seeds instead of the usual few.
"""

import os
import random

import numpy as np
import pytest

import tex
from tests.support.random_scans import OnArrays, OnTensors, random_program, random_sizes
from tex import te
from tex.autoschedule.schedule import plan_for

SEEDS = range(*map(int, os.environ.get("TEX_TEST_SEEDS", "0:12").split(":")))
TARGETS = ["c -num-cores=2", "cuda", "c -num-cores=8", "c -num-cores=1", "cuda", "opencl"]


def with_random_knobs(outputs, target, chance):
    config = {}
    for _ in range(chance.choice([0, 1, 3])):
        knobs = plan_for(outputs, target, config=config).choices.knobs
        config |= {
            name: chance.choice(x.options) for name, x in knobs.items() if "scan" in name and chance.random() < 0.4
        }
    return plan_for(outputs, target, config=config)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS)
def test_any_scan_with_its_gradients(seed):
    chance, sizes, target = random.Random(-seed), random_sizes(seed), tex.target.Target(TARGETS[seed % len(TARGETS)])
    symbols = {name: te.var(name) for name in sizes if chance.random() < 0.15}
    tensors, arrays = OnTensors("float32", sizes | symbols), OnArrays(sizes)
    (outputs, is_smooth), (results, _) = random_program(seed, tensors), random_program(seed, arrays)
    inputs, values, wanted = [*tensors.inputs], [*arrays.inputs], [x.values for x in results]
    if trains := is_smooth and chance.random() < 0.6:
        head = np.random.default_rng(seed).uniform(-1, 1, wanted[0].shape)
        inputs, values = [*inputs, te.placeholder(outputs[0].shape, name="Head")], [*values, head]
        outputs = [*outputs, *te.gradient(outputs[0], tensors.inputs, inputs[-1])]
        wanted += arrays.inputs

    script = {}
    exec(with_random_knobs(outputs, target, chance).script(), script)
    func = tex.build(script["schedule"](outputs), [*symbols.values(), *inputs, *outputs], target)
    filled = [*values, *(np.full(np.shape(x), np.nan) for x in wanted)]
    given = [tex.nd.array(np.asarray(x, "float32"), tex.device(target.kind.name)) for x in filled]
    func(*(sizes[x] for x in symbols), *given)
    got = [x.numpy() for x in given[len(values) :]]

    for x, result in zip(got, results, strict=False):
        np.testing.assert_allclose(x, result.values, atol=1e-4 * (1 + abs(result.values).max()))
    if trains:
        steps = [np.random.default_rng(n).uniform(-1, 1, np.shape(x)) for n, x in enumerate(arrays.inputs)]
        moved = ([x + sign * 1e-6 * step for x, step in zip(arrays.inputs, steps, strict=True)] for sign in (1, -1))
        high, low = (random_program(seed, OnArrays(sizes, x))[0][0].values for x in moved)
        terms = np.concatenate([np.ravel(x * step) for x, step in zip(got[len(results) :], steps, strict=True)])
        np.testing.assert_allclose(terms.sum(), ((high - low) * head).sum() / 2e-6, atol=2e-5 * (1 + abs(terms).sum()))

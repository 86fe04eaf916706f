"""Any scan with any readers gives NumPy's numbers: under the automatic schedule, or any other that is not refused.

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

SEEDS = range(*map(int, os.environ.get("TEX_TEST_SEEDS", "0:8").split(":")))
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


def carry_at_random(s, target, chance):
    """Give the readers of a scan loops that are mostly alike, and carry it along one that is mostly the right one."""
    (scan,) = (x.op for x in s.stages if isinstance(x.op, te.ScanOp))
    readers = [x for x in s.stages if any(y.op is scan for y in x.op.input_tensors)]
    if scan in s.outputs:
        readers, scan = [s[scan]], s.cache_write(scan.output(0), "local").op
    tiles, unrolled, mark = chance.choice([0, 1, 3]), chance.choice([1, 1, 3]), chance.choice(["parallel", "vectorize"])
    for stage in readers:
        step = stage.follow(scan.output(0)) if chance.random() < 0.9 else chance.choice(stage.leaf_iter_vars or [None])
        others = [x for x in stage.leaf_iter_vars if x is not step]
        outer = [*stage.split(chance.choice(others), tiles)] if tiles and others else []
        stage.reorder(*outer[:1], step, *(x for x in stage.leaf_iter_vars if x not in {step, *outer[:1]}))
        if target == "cuda":
            for axis, tag in zip(outer or [stage.fuse()], ["blockIdx.x", "threadIdx.x"], strict=False):
                stage.bind(axis, te.thread_axis(tag))
        elif outer:
            getattr(stage, mark)(outer[mark == "vectorize"])
        step = stage.split(step, unrolled)[1] if unrolled > 1 else step
    for stage in readers[:-1]:
        stage.compute_with(readers[-1], step)
    s[scan].carry_along(readers[-1], step if chance.random() < 0.8 else chance.choice(readers[-1].leaf_iter_vars))
    s[scan].set_scope(chance.choice(["local", "shared"]))
    for stage in (x for x in s.stages if isinstance(x.op, te.ComputeOp) and x not in readers and chance.random() < 0.6):
        outer, inner = stage.split(chance.choice(stage.leaf_iter_vars), chance.choice([2, 3]))
        if chance.random() < 0.5:
            stage.bind(inner, te.thread_axis("threadIdx.x")) if target == "cuda" else stage.vectorize(inner)
        if chance.random() < 0.3:
            stage.set_scope(chance.choice(["local", "shared"]))
        for source in (x for x in stage.op.input_tensors if isinstance(x.op, te.ComputeOp) and chance.random() < 0.5):
            s[source].compute_at(stage, outer)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS)
def test_any_way_to_carry_a_scan_is_right_or_refused(seed):
    chance, target = random.Random(-seed), ["c", "cuda"][seed % 2]
    sizes = {name: min(size, 9) for name, size in random_sizes(seed).items()}
    tensors, arrays = OnTensors("float32", sizes), OnArrays(sizes)
    (outputs, _), (results, _) = random_program(seed, tensors), random_program(seed, arrays)
    for _ in range(4):
        try:
            carry_at_random(s := te.create_schedule(outputs), target, chance)
            func = tex.build(s, [*tensors.inputs, *outputs], target)
        except tex.errors.ScheduleError:
            continue
        filled = [*arrays.inputs, *(np.full(x.values.shape, np.nan) for x in results)]
        func(*(given := [tex.nd.array(np.asarray(x, "float32"), tex.device(target)) for x in filled]))
        for x, result in zip(given[len(arrays.inputs) :], results, strict=True):
            np.testing.assert_allclose(x.numpy(), result.values, atol=1e-4 * (1 + abs(result.values).max()))

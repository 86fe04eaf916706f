"""Checking many operators of topi in one build.

With `TEX_TEST_TARGET`, every operator is scheduled for that target alone, even those that are usually left unscheduled.
"""

import os

import numpy as np

import tex
from tests.support.optimizers import light_c
from tex import te, topi

ONLY = os.environ.get("TEX_TEST_TARGET")
TARGETS = [ONLY] if ONLY else ["c", "opencl", "cuda"]
rng = np.random.default_rng(0)


def ints(*shape, dtype="float32"):
    return rng.integers(-4, 5, shape).astype(dtype)


def check(target, arrays, cases, shapes=None, atol=1e-6, schedule=topi.generic.schedule_injective):
    """`cases` maps the placeholders to pairs of a tensor and its values. One build computes them all.

    Each of `shapes` is that of an input, with a letter for each extent: a symbolic size, or "." for the array's own.
    """
    if ONLY:
        target, schedule = ONLY, topi.generic.schedule_injective
    sizes = {letter: te.var(letter) for shape in shapes or [] for letter in shape if letter != "."}
    inputs = [
        te.placeholder([sizes.get(*pair) for pair in zip(letters, x.shape, strict=True)], x.dtype)
        for x, letters in zip(arrays, shapes or ["." * x.ndim for x in arrays], strict=True)
    ]
    outputs, wanted = zip(*cases(*inputs), strict=True)
    with tex.target.Target(target):
        func = tex.build(schedule(outputs), [*inputs, *outputs], checked=schedule is te.create_schedule)
    device = tex.device(target)
    blanks = [np.full(np.shape(want), 111).astype(x.dtype) for x, want in zip(outputs, wanted, strict=True)]
    results = [tex.nd.array(x, device) for x in blanks]
    func(*(tex.nd.array(x, device) for x in arrays), *results)
    for n, (tensor, got, want) in enumerate(zip(outputs, results, wanted, strict=True)):
        message = f"case {n}, {tensor.name}"
        np.testing.assert_allclose(got.numpy().astype(float), want, rtol=1e-5, atol=atol, err_msg=message)


def check_unscheduled(arrays, cases, shapes=None, atol=1e-6):
    """`check` with the stages as they are declared, which is quick to build. Reads that are not proved are tested."""
    with light_c():
        check("c", arrays, cases, shapes, atol, te.create_schedule)


def assert_agree(*pairs):
    for n, (got, want) in enumerate(pairs):
        assert got.shape == np.shape(want), f"case {n}"
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=f"case {n}")

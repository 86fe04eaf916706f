"""Formulas that are contractions, each beside the same in NumPy, and a way to run them as scheduled for one GPU."""

import itertools

import numpy as np
import pytest

import tex
from tests.support.hard_data import rounded, stored
from tex import te, topi
from tex.autoschedule.schedule import plan_for
from tex.driver.parameters import checked_graph
from tex.runtime.backends.cuda.devices import real_device
from tex.runtime.devices.conversion import from_bits


def on(arch, options=""):
    """The target of an architecture. Only a real GPU can lack its instructions."""
    device = real_device(0)
    present = int(device.compute_version.replace(".", "")) if device else arch
    if present < arch or (arch == 90 and present != 90):
        pytest.skip(f"this GPU cannot run what is scheduled for sm_{arch}")
    return f"cuda -arch=sm_{arch} {options}"


def jitted(inputs, outputs, target, **knobs):
    """`tex.jit`, with each knob such as `splits=2` set in every stage that has it."""
    config = {}
    for aspect, value in knobs.items():
        plan = plan_for(checked_graph(inputs, outputs)[1], tex.target.Target(target), True, config)
        own = {name: value for name in plan.choices.knobs if name.endswith(f".{aspect}")}
        assert own, f"no stage has the knob {aspect}"
        config |= own
    return tex.jit(inputs, outputs, target, config=config or None)


def called(func, *arrays):
    """The list of a function's results, in float64, for arrays that are first converted to its inputs' types."""
    device = tex.device(func.target.kind.device)
    types = [str(x.dtype) for x in func.inputs]
    results = func(
        *(tex.nd.empty(x.shape, t, device).copyfrom(stored(x, t)) for x, t in zip(arrays, types, strict=True))
    )
    results = results if isinstance(results, tuple | list) else [results]
    return [(from_bits(x.numpy()) if x.dtype == "bfloat16" else x.numpy()).astype("float64") for x in results]


def check(func, arrays, *wanted):
    """Its results are the `wanted` ones, each rounded once."""
    for got, want, output in zip(called(func, *arrays), wanted, func.outputs, strict=True):
        np.testing.assert_array_equal(got, rounded(np.asarray(want, "float64"), str(output.dtype)))


def instructions(func):
    """For each kernel that uses tensor cores, the family of its instructions."""
    return [x for kernel in func.module.imported_modules[0].kernels for x in kernel.instructions if x != "tma"]


def tensor_maps(func):
    """How many operands the copy engine fetches."""
    return sum(kernel.params.count("tensor_map") for kernel in func.module.imported_modules[0].kernels)


def with_gradients(inputs, output):
    """The inputs and the outputs of a graph that also has the gradient of each input of floats."""
    head = te.placeholder(output.shape, output.dtype, "head")
    return [*inputs, head], [output, *te.gradient(output, [x for x in inputs if x.dtype.is_float], head)]


def product(m, n, k, dtype, order="nn", batch=(), out=None):
    """A @ B. The letters of `order` say whether each operand is stored as it is, or transposed."""
    A = te.placeholder((*batch, *((m, k) if order[0] == "n" else (k, m))), dtype, "A")
    B = te.placeholder((*batch, *((k, n) if order[1] == "n" else (n, k))), dtype, "B")
    r, out = te.reduce_axis((0, k), "r"), out or dtype

    def rule(*at):
        *b, i, j = at
        left = A(*b, *((i, r) if order[0] == "n" else (r, i)))
        right = B(*b, *((r, j) if order[1] == "n" else (j, r)))
        return te.sum(left.astype(out) * right.astype(out), axis=r)

    return [A, B], te.compute((*batch, m, n), rule, "C")


def convolution(n, c, size, f, taps, stride=1, dtype="float16", layout="nchw", groups=1, dilation=1):
    pad = dilation * (taps // 2)
    if layout == "nhwc":
        X, W = te.placeholder((n, size, size, c), dtype, "X"), te.placeholder((taps, taps, c, f), dtype, "W")
        return [X, W], topi.nn.conv2d_nhwc(X, W, stride, pad, dilation, dtype)
    X, W = te.placeholder((n, c, size, size), dtype, "X"), te.placeholder((f, c // groups, taps, taps), dtype, "W")
    return [X, W], topi.nn.group_conv2d_nchw(X, W, stride, pad, dilation, groups)


def convolved(x, w, head, stride=1, layout="nchw", groups=1, dilation=1):
    """That convolution and its two gradients, in float64."""
    if layout == "nhwc":
        y, dx, dw = convolved(
            *(a.transpose(p) for a, p in zip((x, w, head), _FROM_NHWC, strict=True)), stride, dilation=dilation
        )
        return y.transpose(0, 2, 3, 1), dx.transpose(0, 2, 3, 1), dw.transpose(2, 3, 1, 0)
    taps, size, pad = w.shape[-1], head.shape[-1], dilation * (w.shape[-1] // 2)
    x = np.pad(x.astype("float64"), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    y, dx, dw = np.zeros(head.shape), np.zeros(x.shape), np.zeros(w.shape)
    c, f = w.shape[1], w.shape[0] // groups
    for g, r, s in itertools.product(range(groups), range(taps), range(taps)):
        rows, columns = (slice(t * dilation, t * dilation + (size - 1) * stride + 1, stride) for t in (r, s))
        window, own = np.s_[:, g * c : (g + 1) * c, rows, columns], slice(g * f, (g + 1) * f)
        weights, grad = w[own, :, r, s].astype("float64"), head[:, own].astype("float64")
        y[:, own] += np.einsum("nchw,fc->nfhw", x[window], weights)
        dx[window] += np.einsum("nfhw,fc->nchw", grad, weights)
        dw[own, :, r, s] = np.einsum("nfhw,nchw->fc", grad, x[window])
    return y, dx[:, :, pad : dx.shape[2] - pad, pad : dx.shape[3] - pad], dw


_FROM_NHWC = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)

"""`tex.jit` schedules any hybrid kernel, as it must for a scatter."""

import numpy as np
import pytest

import tex
from tests.support.running import numbers, on_every_target, on_gpus
from tex import te, topi

# ruff: noqa: F821, SIM113
pytestmark = pytest.mark.filterwarnings("error")


@te.hybrid.script
def running_sums(a):
    c = output_tensor(a.shape, a.dtype)
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            c[i, j] = a[i, j] + (c[i - 1, j] if i > 0 else 0)
    return c


@te.hybrid.script
def row_shares(a):
    c = output_tensor(a.shape, a.dtype)
    for i in range(a.shape[0]):
        total = a[i, 0]
        for j in range(1, a.shape[1]):
            total += a[i, j]
        for j in range(a.shape[1]):
            c[i, j] = total - a[i, j]
    return c


@te.hybrid.script
def histogram(a):
    c = output_tensor((9,), "int32")
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            c[a[i, j] + 4] += 1
    return c


@te.hybrid.script
def less_the_largest(a):
    c = output_tensor(a.shape, a.dtype)
    best = a[0, 0]
    for i in range(a.shape[0]):
        best = max(best, a[i, 1])
    for i in parallel(a.shape[0]):
        for j in range(a.shape[1]):
            c[i, j] = a[i, j] - best
    return c


@te.hybrid.script
def reversed_rows(a):
    c = output_tensor(a.shape, a.dtype)
    count = 0
    for i in range(a.shape[0]):
        row = allocate((a.shape[1],), a.dtype)
        count += 1
        for j in range(a.shape[1]):
            row[j] = a[i, j]
        for j in range(a.shape[1]):
            c[i, j] = row[a.shape[1] - 1 - j] + count
    return c


@te.hybrid.script
def triangle(a):
    c = output_tensor(a.shape, a.dtype)
    for i in range(1, a.shape[0]):
        for j in range(min(i, a.shape[1])):
            c[i, j] = a[i, j]
    return c


def jitted(kernel, shape, target):
    A = te.placeholder(shape, "int32", name="A")
    return tex.jit([A], kernel(A), target)


@on_every_target
@pytest.mark.parametrize("symbolic", [pytest.param(False, marks=pytest.mark.thorough), True])
@pytest.mark.parametrize("kernel", [running_sums, row_shares, histogram, less_the_largest, reversed_rows, triangle])
def test_a_kernel_computes_what_it_does_in_python(kernel, symbolic, target):
    a = numbers(7, 150, dtype="int32")
    shape = (te.var("n"), te.var("m")) if symbolic else a.shape
    function = jitted(kernel, shape, "c -num-cores=4" if target == "c" else target)
    np.testing.assert_array_equal(function(a), kernel(a))


@pytest.mark.parametrize(
    ("kernel", "shape", "line"),
    [
        (running_sums, (400, 400), "parallel(jo)"),
        (row_shares, (400, 400), "parallel(i)"),
        (row_shares, (4, 4), None),
        (histogram, (400, 400), None),
        (less_the_largest, (400, 400), None),  # which has a mark of its own
    ],
)
def test_the_cpu_shares_out_a_free_loop_if_that_pays(kernel, shape, line):
    script = jitted(kernel, shape, "c -num-cores=4").script()
    assert line in script if line else "parallel" not in script


@on_gpus
def test_the_columns_of_a_scatter_get_threads_and_its_script_replays(target):
    inputs = {"rows": "float32[6, 200]", "slot": "int32[9]", "x": "float32[9, 200]"}
    program = tex.einstein("rows[slot[U], C] +=. x[U, C]", inputs)
    function, names = tex.jit(program.inputs, program.outputs, target), {}
    assert 'bind(Ci, te.thread_axis("threadIdx.x"))' in function.script()
    exec(function.script(), names)
    args = [*program.inputs, *program.outputs]
    assert str(tex.lower(names["schedule"](program.outputs), args)) == str(tex.lower(function.schedule, args))
    rows, slot, x = numbers(6, 200), np.arange(9, dtype="int32") % 4, numbers(9, 200)
    got = function(rows, slot, x)
    np.add.at(rows, slot, x)
    np.testing.assert_array_equal(got, rows)


@on_gpus
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.thorough
def test_a_narrow_scatter_of_several_dimensions_is_rounded_at_its_end(dtype, is_symbolic, target):
    @te.hybrid.script
    def largest(keys, x):
        c = output_tensor((7, x.shape[1], x.shape[2]), x.dtype)
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                for k in range(x.shape[2]):
                    c[keys[i], j, k] = max(c[keys[i], j, k], x[i, j, k])
        return c

    keys, x = np.arange(40, dtype="int32") % 7, numbers(40, 5, 6, dtype=dtype)
    shape = [*map(te.var, "nmp")] if is_symbolic else x.shape
    inputs = [te.placeholder(shape[:1], "int32"), te.placeholder(shape, dtype)]
    np.maximum.at(want := np.zeros((7, 5, 6), dtype), keys, x)
    np.testing.assert_array_equal(tex.jit(inputs, largest(*inputs), target)(keys, x), want)


@on_gpus
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.thorough
def test_the_gradient_of_bilinear_upsampling(batch, target):
    x, head = numbers(batch, 3, 9, 7), numbers(batch, 3, 18, 14)
    inputs = X, Head = te.placeholder(x.shape), te.placeholder(head.shape)
    (gradient,) = te.gradient(topi.nn.upsampling(X, 2, 2, method="bilinear"), X, Head)
    np.testing.assert_array_equal(*(tex.jit(inputs, gradient, own)(x, head) for own in (target, "c")))


@on_gpus
def test_the_gradient_of_a_clamped_shift_fills_the_chip(target):
    inputs = X, Head = te.placeholder((5000,)), te.placeholder((5000,))
    function = tex.jit(inputs, te.gradient(te.compute(X.shape, lambda i: X[te.min(i + 9, 4999)]), X, Head), target)
    np.add.at(want := np.zeros(5000, "float32"), np.minimum(np.arange(5000) + 9, 4999), head := numbers(5000))
    np.testing.assert_array_equal(function(head, head), want)
    assert "atomic" in function.module.imported_modules[0].get_source()

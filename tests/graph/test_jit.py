"""`tex.jit` gives NumPy's numbers for any graph, and a script that makes its schedule anew."""

import os
import pickle

import numpy as np
import pytest

import tex
from tests.support.random_programs import Declared, Evaluated, Program
from tests.support.running import TARGETS, check, numbers, on_every_target, refused
from tex import te, topi

# Tiles depend on the vectors and on the threads.
CPUS = ["c -num-cores=1", "c -num-cores=3", "llvm -mcpu=x86-64 -num-cores=2"]


def like(array, name="X"):
    return te.placeholder(array.shape, array.dtype, name)


def rebuilt(func):
    names = {}
    exec(func.script(), names)
    return names["schedule"](func.outputs)


def loops(func):
    return str(tex.lower(func.schedule, [*func.inputs, *func.outputs]))


def same(func, arrays, *wanted, tolerance=0):
    got = func(*arrays)
    for result, want in zip(got if len(wanted) > 1 else [got], wanted, strict=True):
        assert isinstance(result, np.ndarray)
        np.testing.assert_allclose(result, want, rtol=tolerance, atol=tolerance, strict=not tolerance)
    assert str(tex.lower(rebuilt(func), [*func.inputs, *func.outputs])) == loops(func)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TEX_TEST_SEEDS", "0:16").split(":"))))
@pytest.mark.thorough
def test_any_program(seed):
    program, target = Program(seed, Declared()), [*CPUS, "cuda"][seed % 4]
    func = tex.jit([*program.scalars, *program.inputs], program.tensors[-1], target)
    for trial in range(3):
        reference = Program(seed, Evaluated(np.random.default_rng([seed, trial])))
        same(func, [*reference.scalars, *reference.inputs], reference.tensors[-1])


@pytest.mark.parametrize(
    ("target", "rows", "columns", "depth", "transposed"),
    [
        (CPUS[0], 61, 53, 131, False),
        (CPUS[1], 50, 70, 140, True),
        (CPUS[1], 1, 300, 259, False),
        (CPUS[2], 3, 41, 300, True),
        ("cuda", 37, 70, 19, False),
        ("opencl", 20, 9, 33, True),
    ],
)
def test_a_product_takes_its_neighbours_along(target, rows, columns, depth, transposed):
    a, b, bias = numbers(rows, depth), numbers(depth, columns), numbers(columns)
    given = a, b.T if transposed else b, bias
    A, B, Bias = map(like, given, "ABC")
    func = tex.jit([A, B, Bias], topi.nn.relu(topi.matmul(A, B * 2, False, transposed) + Bias), target)
    same(func, given, np.maximum(a @ b * 2 + bias, 0))
    assert f"allocate(float32[{rows}, {columns}], 'global')" not in loops(func)


@pytest.mark.parametrize(
    ("target", "kernel", "stride", "groups"),
    [(CPUS[0], 3, 2, 1), (CPUS[1], 1, 1, 1), (CPUS[1], 3, 1, 16), (CPUS[2], 3, 1, 2), ("cuda", 3, 1, 1)],
)
def test_convolutions(target, kernel, stride, groups):
    x, w = numbers(2, 16, 9, 11), numbers(32 if groups < 16 else 16, 16 // groups, kernel, kernel)
    X, W = like(x), like(w, "W")
    func = tex.jit([X, W], topi.conv2d_nchw(X, W, stride, kernel // 2, groups=groups), target)
    same(func, [x, w], topi.testing.conv2d_nchw_python(x, w, stride, kernel // 2, groups=groups))


@pytest.mark.parametrize(
    ("target", "layout", "shape", "filters", "blocks"),
    [(CPUS[0], "NCHW", (1, 43, 14, 15), 44, "f.outer"), (CPUS[2], "NHWC", (2, 16, 16, 20), 16, "parallel(2)")],
)
@pytest.mark.thorough
def test_winograd_takes_its_neighbours_along(target, layout, shape, filters, blocks):
    x, w = numbers(*shape), numbers(filters, shape[1], 3, 3)
    want = np.maximum(topi.testing.conv2d_nchw_python(x * 2, w, 1, 1), 0)
    if layout == "NHWC":
        x, w, want = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), want.transpose(0, 2, 3, 1)
    X, W = like(x), like(w, "W")
    Y = topi.nn.relu(topi.nn.conv(X * 2, W, 1, 1, 1, 1, layout))
    func = tex.jit([X, W], Y, target)
    same(func, [x, w], want, tolerance=2e-3)
    assert "s.winograd(" in func.script()
    assert blocks in loops(func)


def test_winograd_can_be_turned_off():
    X, W = te.placeholder((1, 32, 16, 16)), te.placeholder((32, 32, 3, 3))
    assert "winograd" not in tex.jit([X, W], topi.conv2d_nchw(X, W), CPUS[2], winograd=False).script()


def test_a_strided_operand_is_gathered_first():
    x, w = numbers(2, 5, 9, 11), numbers(17, 5, 1, 1)
    X, W = like(x), like(w, "W")
    func = tex.jit([X, W], topi.conv2d_nchw(X, W, 2, 0), CPUS[1])
    same(func, [x, w], topi.testing.conv2d_nchw_python(x, w, 2, 0))
    assert "gather_f32" not in func.module.get_source()  # the copy's rows are read as whole vectors
    assert "s.reindex(" in func.script()


def test_a_program_that_was_built_before_is_not_scheduled_again(monkeypatch, tmp_path):
    def scaled(factor):
        X = te.placeholder((te.var("n"),), name="X")
        return tex.jit(X, te.compute(X.shape, lambda i: X[i] * factor))

    x, first = numbers(5), scaled(2)
    same(scaled(3), [x], x * 3)
    with monkeypatch.context() as patch:
        patch.setattr("tex.graph.compile.plan_for", None)
        again = scaled(2)
    same(again, [x], x * 2)
    assert again.module.get_source() == first.module.get_source()
    again.module.export_library(tmp_path / "scaled.so", instruction_sets=["sse"])
    tex.runtime.load_module(tmp_path / "scaled.so")(x, y := np.empty_like(x))
    np.testing.assert_array_equal(y, x * 2)
    nothing = tex.tir.transform.Apply(lambda f: f.with_body(tex.tir.Evaluate(0)))
    with tex.transform.PassContext(config={"tir.add_lower_pass": [(1, nothing)]}):
        assert scaled(2).module.get_source() != first.module.get_source()


@pytest.mark.thorough
def test_a_large_intermediate_is_computed_in_strips_and_every_product_is_tiled():
    x, a, b = numbers(1000, 8), numbers(1100, 8), numbers(9, 1100)
    X, A, B = map(like, (x, a, b), "XAB")
    func = tex.jit([X, A, B], topi.nn.dense(topi.nn.relu(topi.nn.dense(X, A)), B), CPUS[1])
    same(func, [x, a, b], np.maximum(x @ a.T, 0) @ b.T)
    assert "[1000, 1100]" not in loops(func)
    chained = tex.jit(
        [X, A, B], topi.matmul(B, topi.nn.relu(topi.nn.dense(A, topi.strided_slice(X, [0], [64])))), CPUS[0]
    )
    assert all(stage.marks for stage in chained.schedule.stages if getattr(stage.op, "reduce_axis", None))


def test_a_reducer_that_treats_its_operands_differently_keeps_its_order():
    x, k = numbers(1000), te.reduce_axis((0, 1000))
    count = te.comm_reducer(lambda a, b: a + (b > 0).astype("float32"), lambda _: 0.0)
    X = like(x)
    same(tex.jit(X, te.compute((), lambda: count(X[k], axis=k))), [x], np.float32((x > 0).sum()))


@pytest.mark.parametrize("rule", [lambda x: x + 1, topi.flip])
def test_an_input_may_be_the_result(rule):
    x = numbers(1, 5)
    X, want = like(x), x + 1 if rule is not topi.flip else x[::-1].copy()
    func = pickle.loads(pickle.dumps(tex.jit(X, rule(X))))
    np.testing.assert_array_equal(func(x, out=x), want)


@on_every_target
@pytest.mark.thorough
def test_softmax_of_any_size_works_row_by_row(target):
    X = te.placeholder((te.var("n"), te.var("m")), name="X")
    func = tex.jit(X, topi.nn.softmax(X), target)
    for x in (numbers(5, 301), numbers(2, 3)):
        same(func, [x], np.exp(x) / np.exp(x).sum(1, keepdims=True), tolerance=1e-6)
    assert ("allocate(float32[1, m]" in loops(func)) == (target == "c")


def test_a_stencil_is_computed_in_overlapping_tiles():
    x = numbers(72, 600)
    X = like(x)
    Across = te.compute((72, 598), lambda y, x: X[y, x] + 2 * X[y, x + 1] + X[y, x + 2], name="Across")
    func = tex.jit(X, te.compute((70, 598), lambda y, x: Across[y, x] + Across[y + 1, x] + Across[y + 2, x]), CPUS[1])
    across = x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
    same(func, [x], across[:-2] + across[1:-1] + across[2:])
    assert "Across = allocate(float32[34, 512]" in loops(func)


@pytest.mark.parametrize("target", [CPUS[1], *TARGETS[1:]])
@pytest.mark.thorough
def test_several_outputs(target):
    x = numbers(300, 257)
    X = like(x)
    func = tex.jit([X], [topi.sum(X), topi.argmax(X, 1), topi.max(X, 0), topi.transpose(X)], target)
    same(func, [x], x.sum(), x.argmax(1).astype("int32"), x.max(0), x.T)


@on_every_target
def test_arrays_in_and_out(target):
    n, times = te.var("n"), te.var("times")
    X = te.placeholder((n + 2,), name="X")
    func, x = tex.jit([X, times], te.compute((n * times,), lambda i: X[i % n + 1]), target), numbers(10)
    want, device = np.tile(x[2:-2:2], 2), tex.device(target)
    same(func, [x[::2], 2], want)
    result = func(tex.nd.array(x[::2], device), 2)
    assert result.device == device
    np.testing.assert_array_equal(result.numpy(), want)
    out = np.empty(6, "float32")
    assert func(x[::2], 2, out=out) is out
    np.testing.assert_array_equal(out, want)
    check(rebuilt(func), [X, times, *func.outputs], [x[::2].copy(), 2], want, target=target)
    for args, words in [
        ((x,), "but 1 were given"),
        ((x.astype("float64"), 1), "dtype"),
        ((x[None], 1), "dimension"),
        ((x, 1.5), "float"),
    ]:
        with refused("argument-mismatch", words):
            func(*args)


@pytest.mark.parametrize("shape", [(100_003,), (300, 257), (2, 40_001)])
def test_threads_share_one_long_reduction(shape):
    x = numbers(*shape)
    X = like(x)
    func = tex.jit(X, topi.sum(X * X) + 1, CPUS[1])
    same(func, [x], (x * x).sum() + 1)
    assert "parallel(12)" in loops(func)


def test_what_cannot_be_a_function_is_refused():
    X = te.placeholder((4,), name="X")
    with refused("missing-argument"):
        tex.jit([], X + 1)
    with refused("bad-argument", "computed tensors"):
        tex.jit(X, X)
    with refused("undetermined-variable", "add n to the inputs"):
        tex.jit(X, te.compute((te.var("n"),), lambda i: X[0]))


@pytest.mark.parametrize(
    ("shape", "rule", "wanted", "width"),
    [
        ((301, 223), topi.nn.relu, lambda x: np.maximum(x, 0), 16),
        ((300, 224), lambda X: te.compute(X.shape, lambda i, j: X[i, j] + X[0, j]), lambda x: x + x[0], 16),
        ((64, 96), topi.transpose, np.transpose, 16),
        ((3, 37, 2, 45), lambda X: topi.transpose(X, (3, 0, 2, 1)), lambda x: x.transpose(3, 0, 2, 1), None),
    ],
)
def test_a_gpu_moves_memory_in_whole_sectors(shape, rule, wanted, width):
    x = numbers(*shape)
    func = tex.jit(X := like(x), rule(X), "cuda")
    same(func, [x], wanted(x))
    accesses = [access for kernel in func.module.imported_modules[0].report() for access in kernel.accesses]
    assert not any(access.advice for access in accesses)
    assert width is None or {access.width for access in accesses} == {width}


@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.thorough
def test_a_gpu_finds_matrices_in_any_layout(target):
    a, b, x, w = numbers(50, 2, 21), numbers(2, 21, 1, 68), numbers(2, 6, 5, 3), numbers(3, 3, 3, 49)
    A, B, X, W = map(like, (a, b, x, w), "ABXW")
    k = te.reduce_axis((1, 21))
    Far = te.compute((68, 2, 1, 50), lambda j, n, z, i: te.max(te.abs(A[i, n, k] - B[n, k, z, j]), axis=k))
    func = tex.jit([A, B, X, W], [Far, topi.nn.relu(topi.nn.conv2d_nhwc(X, W, 1, 1, 1))], target)
    far = np.abs(a[None, :, :, 1:] - b[:, 1:, 0].transpose(2, 0, 1)[:, None]).max(3).transpose(0, 2, 1)[:, :, None]
    same(func, [a, b, x, w], far, np.maximum(topi.testing.conv2d_nhwc_python(x, w, 1, 1), 0).astype("float32"))
    assert func.script().count("double_buffer") == 4

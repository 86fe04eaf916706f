"""The text of `tex.lower` and of generated code: readable, safe for any name, the same in every run, and never huge."""

import os
import re
import subprocess
import sys
from functools import partial, reduce
from textwrap import dedent

import numpy as np
import pytest

import tex
from tex import te
from tex.dtype import SCALAR_TYPES
from tex.runtime.backends.cuda import compiler

TARGETS = ["c", "opencl", "cuda"]

needs_cuda_compiler = pytest.mark.skipif(not compiler.available(), reason="there is neither NVRTC nor nvcc")


def schedule_for(target, output):
    """Threads on a GPU, and threads and vectors on the CPU, over the only axis."""
    s = te.create_schedule(output.op)
    outer, inner = s[output].split(output.op.axis[0], 8)
    if target == "c":
        s[output].parallel(outer)
        s[output].vectorize(inner)
    else:
        s[output].bind(outer, te.thread_axis("blockIdx.x"))
        s[output].bind(inner, te.thread_axis("threadIdx.x"))
    return s


def call(func, target, *inputs, size):
    device = tex.device(target)
    result = tex.nd.array(np.full(size, np.nan, "float32"), device)
    func(*[tex.nd.array(x, device) if isinstance(x, np.ndarray) else x for x in inputs], result)
    return result.numpy()


def source_of(func):
    return (func.imported_modules or [func])[0].get_source()


def row_sums():
    n = te.var("n")
    A, k = te.placeholder((n, 5), name="A"), te.reduce_axis((0, 5), name="k")
    return A, te.compute((n,), lambda row: te.sum(A[row, k] * 0.1, axis=k), name="Sum")


def test_lower_prints_plain_loops():
    A, Sum = row_sums()
    assert str(tex.lower(te.create_schedule(Sum.op), [A, Sum])) == dedent("""\
        def main(A: float32[n, 5], Sum: float32[n]):
            for row in range(n):
                Sum[row] = 0.0
                for k in range(5):
                    Sum[row] += A[row, k] * 0.1""")


def test_lower_tells_apart_things_of_one_name():
    A, B = te.placeholder((4,)), te.placeholder((4,))
    C = te.compute((4,), lambda i: A[i] - B[i])
    D = te.compute((4,), lambda i: -C[i])
    text = str(tex.lower(te.create_schedule(D.op), [A, B, D]))
    assert "compute_1[i] = placeholder[i] - placeholder_1[i]" in text
    assert "compute[i] = -compute_1[i]" in text


def test_lower_finds_the_arguments_by_itself():
    n, scale = te.var("n"), te.var("scale", "float32")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] * scale, name="B")
    lowered = tex.lower(te.create_schedule(B.op))
    assert str(lowered).startswith("def main(A: float32[n], scale: float32, B: float32[n]):")
    assert tex.lower(lowered) is lowered
    np.testing.assert_array_equal(call(tex.build(lowered), "c", np.ones(3, "float32"), 2.5, size=3), [2.5] * 3)


def test_expressions_print_as_they_are_written():
    names = {"te": te, **{name: te.var(name) for name in "abc"}}
    for text in [
        "a - (b - c)",
        "a - b - c",
        "(a + b) * c",
        "a // (b * c) % 4",
        "-(a + b)",
        "(a | b) & c",
        "a << b + 1",
    ]:
        assert str(eval(text, names)) == text


@pytest.mark.parametrize("target", TARGETS)
def test_generated_code_keeps_the_users_names(target):
    A, Sum = row_sums()
    source = source_of(tex.build(schedule_for(target, Sum), [A, Sum], target, name="row_sums"))
    assert re.search(r"\brow_sums_(task|kernel)\(", source)
    assert re.search(r"for \([\w ]+ k = 0; k < 5; \+\+k\)", source)
    assert all(word in source for word in ("A[", "Sum[", "0.1f"))


@pytest.mark.parametrize("target", ["opencl", "cuda"])
def test_values_wrap_but_indices_use_plain_operators(target):
    A = te.placeholder((17,), "int32", name="A")
    B = te.compute((16,), lambda i: A[i + 1] + 1, name="B")
    assert "B[bx * 8 + tx] = add_i32(A[bx * 8 + tx + 1], 1);" in source_of(
        tex.build(schedule_for(target, B), [A, B], target)
    )


# Names

ORDINARY = ["A_shared", "BX", "X_T", "C_local", "count", "status", "x_t", "A_i8", "i16", "y1", "I", "main", "min"]
WORDS = r"""
    int */ // %s %n " ' \ ??/ größe 矩阵 1st _ __global__ M_PI M_PI FLT_MAX INT32_MAX NAN float4 int32_t f32x8
    image2d_t INTTYPE CLK_R
    tx bx begin end lane t runtime args params layout closure done scratch scalar tex_shared tex_arg twin twin
    exp expf load_f32x8 max_f32 add_i32 kernel local half class threadIdx barrier linux f_task f_kernel a_b a.b
"""
NAMES = [*WORDS.split(), "", "a b", "line\nbreak", "nul\0", "x" * 500, *ORDINARY]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("role", ["input", "scalar", "stage and axis"])
@pytest.mark.thorough
def test_any_name_is_safe(target, role):
    """The program adds a 1 for each name."""
    X = te.placeholder((8,), name="X")
    inputs, stages = {X: np.zeros(8, "float32")}, []
    if role == "input":
        inputs |= {te.placeholder((8,), name=name): np.ones(8, "float32") for name in NAMES}
    elif role == "scalar":
        inputs |= {te.var(name, "float32"): 1.0 for name in NAMES}
    else:
        axes = [te.reduce_axis((0, 2), name) for name in NAMES]
        stages = [te.compute((1,), lambda i, k=k: te.sum(X[k] + k, axis=k), name=k.name) for k in axes]

    def rule(i):
        terms = [x[i] if isinstance(x, te.Tensor) else x for x in inputs] + [Stage[0] for Stage in stages]
        return te.max(te.exp(X[i]), -np.inf) * sum(terms)

    Y = te.compute((8,), rule, name="Y")
    s = schedule_for(target, Y)
    for Stage in stages if target != "c" else []:
        s[Stage].compute_at(s[Y], s[Y].leaf_iter_vars[1])
    func = tex.build(s, [*inputs, Y], target, name="f")
    np.testing.assert_array_equal(call(func, target, *inputs.values(), size=8), [len(NAMES)] * 8)
    assert set(ORDINARY) <= set(re.findall(r"\w+", source_of(func)))
    if target == "cuda" and compiler.available():
        assert ".entry f_kernel" in func.imported_modules[0].get_source("ptx")


@pytest.mark.parametrize(
    ("target", "name"),
    [*(("c", x) for x in ("main", "tex", "*/ größe")), ("opencl", "cl"), ("opencl", ""), ("cuda", "tex_run")],
)
def test_any_name_is_safe_for_a_function(target, name):
    A = te.placeholder((9,), name="A")
    B = te.compute((9,), lambda i: A[i] + 1, name="B")
    func = tex.build(schedule_for(target, B), [A, B], target, name=name)
    assert func.entry_name == name
    np.testing.assert_array_equal(call(func[name], target, np.ones(9, "float32"), size=9), [2] * 9)


def test_messages_quote_names_as_they_are():
    name = '100%s "größe" \\n??/'
    A = te.placeholder((te.var(name),), name=name)
    B = te.compute(A.shape, lambda i: A[i], name=f"B{name}")
    func = tex.build(te.create_schedule(B.op), [A, B])
    with pytest.raises(tex.TexError, match=re.escape(f"argument {name} must have dtype")):
        func(np.ones(2), np.ones(2, "float32"))
    with pytest.raises(tex.TexError, match=re.escape(f"({name} = 2 from {name}), but it is 3")):
        func(np.ones(2, "float32"), np.ones(3, "float32"))


@needs_cuda_compiler
def test_cuda_source_compiles_for_every_dtype_and_intrinsic():
    functions = "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan sinh cosh tanh"
    functions += " asinh acosh atanh floor ceil trunc round nearbyint isnan isinf abs"
    inputs = [te.placeholder((8,), dtype) for dtype in SCALAR_TYPES]
    scalars = [te.var("x", dtype) for dtype in SCALAR_TYPES]

    def results(a, b):
        yield from (a + b, a * b, a - b, a // b, a % b, te.min(a, b), te.max(a, te.min_value(a.dtype)), a < b)
        yield from (a.astype(dtype) for dtype in ("bool", "uint8", "float16", "float64"))
        if "float" in a.dtype:
            yield from (getattr(te, name)(a) for name in functions.split())
            yield from (te.power(a, b), te.atan2(a, b), te.hypot(a, b), te.copysign(a, b), a + np.nan)
        elif a.dtype != "bool":
            yield from (a << b, a >> b, te.popcount(a), te.truncdiv(a, b), te.truncmod(a, b))

    Y = te.compute((8,), lambda i: sum(y for X, x in zip(inputs, scalars, strict=True) for y in results(X[i], x)))
    func = tex.build(schedule_for("cuda", Y), [*inputs, *scalars, Y], "cuda -arch=sm_90")
    assert ".target sm_90" in func.imported_modules[0].get_source("ptx")


# Size


def long_sum(A):
    return te.compute((8,), lambda i: sum([A[i]] * 5000)), 5000 * np.arange(8)


def nested_choices(A, depth=500):
    """So many nested in the true side, and as many again in the false side."""

    def rule(i):
        x = A[i]
        for n in range(depth):
            x = te.if_then_else(A[i] != 2 * n, x, -2 * n)
        for n in range(depth):
            x = te.if_then_else(A[i] == 2 * n + 1, -2 * n - 1, x)
        return x

    return te.compute((8,), rule), -np.arange(8)


def diamonds(A):
    for _ in range(30):
        Left, Right = (te.compute((8,), lambda i, A=A, c=c: A[i] * c) for c in (1.5, 0.5))
        A = te.compute((8,), lambda i, Left=Left, Right=Right: Left[i] - Right[i])
    return A, np.arange(8)


def diamonds_of_choices(A):
    for _ in range(30):
        A = te.compute((8,), lambda i, A=A: te.if_then_else(A[i] > 4, A[i] - 4, A[i] + 5))
    return A, reduce(lambda a, _: np.where(a > 4, a - 4, a + 5), range(30), np.arange(8))


@pytest.mark.parametrize(
    ("target", "program"),
    [
        *(("c", program) for program in (long_sum, nested_choices, diamonds, diamonds_of_choices)),
        ("opencl", partial(nested_choices, depth=300)),  # its compiler allows 256 brackets
    ],
)
@pytest.mark.thorough
def test_deep_and_shared_expressions_stay_small(target, program):
    A = te.placeholder((8,), name="A")
    Y, want = program(A)
    s = schedule_for(target, Y)
    for stage in s.stages[1:-1]:
        stage.compute_inline()
    lowered = tex.lower(s, [A, Y])
    func = tex.build(lowered, target=target)
    assert max(len(str(lowered)), len(source_of(func))) < 1_000_000
    np.testing.assert_array_equal(call(func, target, np.arange(8, dtype="float32"), size=8), want)


@pytest.mark.thorough
def test_a_pipeline_of_a_thousand_stages():
    Y = A = te.placeholder((2,), name="A")
    for _ in range(1000):
        Y = te.compute((2,), lambda i, Y=Y: Y[i] + 1)
    lowered = tex.lower(te.create_schedule(Y.op), [A, Y])
    assert str(lowered).count("for ") == 1000
    np.testing.assert_array_equal(call(tex.build(lowered), "c", np.zeros(2, "float32"), size=2), [1000] * 2)


def test_a_shared_read_stays_behind_its_guard():
    A, At = te.placeholder((1,), name="A"), te.placeholder((2,), "int64", name="At")

    def rule(i):
        x = (A[At[i]] + 1) * (A[At[i]] + 2)
        return te.if_then_else(At[i] < 1, x * x, -1)

    B = te.compute((2,), rule, name="B")
    func = tex.build(te.create_schedule(B.op), [A, At, B])
    np.testing.assert_array_equal(call(func, "c", np.ones(1, "float32"), np.array([0, 1 << 44]), size=2), [36, -1])


PRINT_SOURCES = """
import sys, tex
from tex import te
earlier = [te.var() + n for n in range(int(sys.argv[1]))]
n, m, k = map(te.var, "nmk")
A, B, r = te.placeholder((n, k + 1)), te.placeholder((k, m)), te.reduce_axis((0, k))
C = te.compute((n, m), lambda i, j: te.sum(te.if_then_else(te.all(j > 0, i < m), A[i, r], 1) * B[r, j], axis=r))
for target in ("c", "cuda"):
    s = te.create_schedule(C.op)
    copy = s.cache_read(B, "shared", [C])
    outer, inner = s[C].split(s[C].fuse(*C.op.axis), 16)
    s[copy].compute_at(s[C], outer)
    if target == "c":
        s[C].parallel(outer), s[C].vectorize(inner)
    else:
        s[C].bind(outer, te.thread_axis("blockIdx.x")), s[C].bind(inner, te.thread_axis("threadIdx.x"))
    func = tex.build(s, [A, B, C], target)
    print(tex.lower(s, [A, B, C]), *(x.get_source() for x in [func, *func.imported_modules]))
"""


@pytest.mark.thorough
def test_source_is_the_same_in_every_process():
    """The compile cache is keyed by it, so it must not depend on hashes, addresses or what was declared before."""
    first, second = (
        subprocess.check_output([sys.executable, "-c", PRINT_SOURCES, seed], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in ("1", "777")
    )
    assert first == second


def test_long_shared_parts_are_named_on_lines_of_their_own():
    A, k = te.placeholder((7, 9, 11), name="A"), te.reduce_axis((0, 7), name="k")
    Copy = te.compute(A.shape, lambda *i: A[i], name="Copy")
    ends = te.comm_reducer(
        lambda a, b: tuple(te.if_then_else(a[0] < b[0], x, y) for x, y in zip(a, b, strict=True)),
        lambda *dtypes: tuple(map(te.max_value, dtypes)),
    )
    Low, Place = te.compute((), lambda: ends((Copy[k, 0, 0] + Copy[k, 1, 1], k), axis=k), name="Low")
    s = te.create_schedule(Low.op)
    rest = s[Copy].fuse(*Copy.op.axis)
    for factor in (2, 4, 8):
        rest, _ = s[Copy].split(rest, factor)
    text = str(tex.lower(s, [A, Copy, Low, Place]))
    assert ":=" not in text
    assert "t // 11 % 9, t % 11] = A[" in text
    assert "t = Copy[k, 0, 0] + Copy[k, 1, 1]" in text
    assert ":=" not in str((A[0, 0, 0] - A[1, 1, 1]) * (A[0, 0, 0] - A[1, 1, 1]))

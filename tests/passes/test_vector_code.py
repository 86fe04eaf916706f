"""Schedules that must stay in vector code and in registers: their numbers, and what the C compiler makes of them."""

import ctypes
import mmap
import re
import shutil
import subprocess
from itertools import pairwise

import numpy as np
import pytest

import tex
from tests.support.running import check, numbers
from tex import te
from tex.driver.generate import generate
from tex.target import instruction_sets as cpu

SSE, HOST = "llvm -mcpu=x86-64", "llvm"
on_each_level = pytest.mark.parametrize("target", [SSE, HOST], ids=["sse", "host"])


def compute_text(func):
    """The function for contiguous arguments."""
    return re.search(r"^static \w+ \w+_compute\(.*?^}", func.get_source(), re.S | re.M)[0]


def run_on_host(s, args, inputs, wanted, target):
    func, got = tex.build(s, args, target), np.full_like(wanted, 77)
    func(*inputs, got)
    np.testing.assert_array_equal(got, wanted)
    return compute_text(func)


def fenced(array, side):
    """A copy that starts or ends at a page which no one may read."""
    page, size = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), "uint8")
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + size - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(("n", "is_changed"), [(24, False), (21, False), (24, True)])
def test_neighbouring_nests_share_a_function_unless_its_argument_changes(n, is_changed):
    def body(ins, outs):
        ib = tex.tir.ir_builder.create()
        a, b, c, d = (ib.buffer_ptr(x) for x in (*ins, *outs))
        with ib.for_range(0, n) as i:
            b[i] = a[i]
        with ib.for_range(0, 3) as row:
            for out in (b if is_changed else c, d):
                with ib.for_range(0, 8, kind="vectorize") as i, ib.if_scope(row * 8 + i < n):
                    out[row * 8 + i] = te.exp(b[row * 8 + i]) / 2
        return ib.get()

    A, a = te.placeholder((n,)), np.linspace(-1, 1, n, dtype="float32")
    outs = te.extern([(n,)] * 3, [A], body, dtype="float32")
    func, got = tex.build(te.create_schedule(outs[0].op), [A, *outs]), np.zeros((3, n), "float32")
    func(a, *got)
    np.testing.assert_allclose(got[2], np.exp(np.exp(a) / 2 if is_changed else a) / 2, rtol=1e-6)
    assert ("shared" in compute_text(func)) != is_changed


# Accumulators


def tiled_matmul(m, n, depth, order):
    A, B, k = (
        te.placeholder((m, depth), name="A"),
        te.placeholder((depth, n), name="B"),
        te.reduce_axis((0, depth), "k"),
    )
    C = te.compute((m, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s = te.create_schedule(C.op)
    axes = dict(
        zip(["io", "jo", "ii", "ji", "ko", "ki"], [*s[C].tile(*C.op.axis, 2, 16), *s[C].split(k, 5)], strict=True)
    )
    s[C].reorder(*(axes[name] for name in order.split()))
    s[C].unroll(axes["ii"])
    s[C].vectorize(axes["ji"])
    return s, [A, B, C]


@pytest.mark.parametrize(
    ("order", "is_symbolic"), [("io jo ko ki ii ji", False), ("ko io jo ki ii ji", True), ("io jo ji ko ki ii", False)]
)
def test_accumulators_stay_in_registers_without_cache_write(order, is_symbolic):
    s, args = tiled_matmul(*(map(te.var, "mnk") if is_symbolic else (7, 43, 13)), order)
    for m, n, depth in [(7, 43, 13), *[(1, 3, 0), (4, 32, 10)] * is_symbolic]:
        a, b = numbers(m, depth), numbers(depth, n)
        text = run_on_host(s, args, [fenced(a, "end"), fenced(b, "end")], a @ b, HOST)
    updates = [line.strip() for line in text.splitlines() if "B + " in line]
    assert updates
    assert all(re.match(r"C_tile\w*\[\d\] \+?= |const ", line) and "C + " not in line for line in updates)


@pytest.mark.parametrize(
    ("index", "condition"),
    [
        (lambda k, j: j // 2, lambda k, j: True),  # lanes share elements
        (lambda k, j: j, lambda k, j: j <= k),  # later steps store more elements than the first
        (lambda k, j: j, lambda k, j: j + k < 6),  # the other elements do not exist
    ],
)
def test_a_tile_holds_only_what_the_loop_stores(index, condition):
    def body(ins, outs):
        ib = tex.tir.ir_builder.create()
        a, b = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
        with ib.for_range(0, 6) as j:
            b[j] = 0.0
        with ib.for_range(0, 5) as k, ib.for_range(0, 8, kind="unroll") as j, ib.if_scope(condition(k, j)):
            b[index(k, j)] += a[k * 8 + j]
        return ib.get()

    A = te.placeholder((40,))
    B = te.extern((6,), [A], body)
    a, wanted, got = numbers(40), np.zeros(6, "float32"), fenced(np.ones(6, "float32"), "end")
    for k, j in np.ndindex(5, 8):
        if condition(k, j):
            wanted[index(k, j)] += a[k * 8 + j]
    tex.build(te.create_schedule(B.op), [A, B])(a, got)
    np.testing.assert_array_equal(got, wanted)


# Strides


@on_each_level
@pytest.mark.parametrize("dtype", ["float32", "uint8", "float64"])
def test_short_strides_are_shuffles_that_stay_inside(dtype, target):
    n, strides = 64 if target == SSE else 67, [2, 3, 4, -1, -2, -3]
    inputs = [te.placeholder(((n - 1) * abs(step) + 1,), dtype) for step in strides]
    reads = list(zip(inputs, strides, strict=True))
    zero = te.const(0, dtype)
    B = te.compute((n,), lambda i: sum((A[(i if step > 0 else i - n + 1) * step] for A, step in reads), zero))
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    arrays = [abs(numbers(int(A.shape[0]))).astype(dtype) for A in inputs]
    wanted = sum(a[::step] for a, step in zip(arrays, strides, strict=True))
    for side in ("start", "end"):
        text = run_on_host(s, [*inputs, B], [fenced(a, side) for a in arrays], wanted, target)
    assert "load_strided_" not in text.replace("strided_masked", "") or (dtype, target) == ("float64", SSE)


@pytest.mark.parametrize("n", [16, 21])
def test_a_reversed_store(n):
    def body(ins, outs):
        ib = tex.tir.ir_builder.create()
        with ib.for_range(0, n, kind="vectorize") as i:
            ib.buffer_ptr(outs[0])[n - 1 - i] = ib.buffer_ptr(ins[0])[i]
        return ib.get()

    A = te.placeholder((n,))
    B = te.extern((n,), [A], body)
    a = np.arange(n, dtype="float32")
    assert "store_back1" in run_on_host(te.create_schedule(B.op), [A, B], [a], a[::-1], HOST)


@pytest.mark.parametrize("vectorized", ["row", "column"])
@pytest.mark.parametrize(
    ("size", "dtype", "shape", "target"),
    [
        (8, "float32", (24, 16), HOST),
        (8, "float32", None, HOST),
        (8, "float32", (19, 21), SSE),
        (4, "float64", (19, 21), HOST),
        (16, "int16", (32, 16), HOST),
        (8, "uint8", (24, 16), HOST),
    ],
)
def test_tiles_are_transposed_in_registers(size, dtype, shape, target, vectorized):
    A = te.placeholder(shape or (te.var("m"), te.var("n")), dtype)
    B = te.compute(A.shape[::-1], lambda i, j: A[j, i] + te.const(1, dtype))
    s = te.create_schedule(B.op)
    inner = s[B].tile(*B.op.axis, size, size)[2:][:: 1 if vectorized == "row" else -1]
    s[B].reorder(*inner)
    s[B].unroll(inner[0])
    s[B].vectorize(inner[1])
    a = np.random.default_rng(0).integers(0, 200, shape or (19, 21)).astype(dtype)
    text = run_on_host(s, [A, B], [fenced(a, "end")], np.ascontiguousarray(a.T + 1), target)
    assert "transpose" in text
    assert shape is None or shape[0] % size or "strided" not in text


@on_each_level
@pytest.mark.parametrize("shape", [(2, 3, 13), (2, 5, 5), None])
def test_fused_axes_are_read_contiguously(shape, target):
    c, h, w = shape or map(te.var, "chw")
    A, Bias = te.placeholder((c, h + 1, w + 2)), te.placeholder((c,))
    B = te.compute((c, h, w), lambda z, y, x: A[z, y + 1, x + 1] + Bias[z])
    s = te.create_schedule(B.op)
    s[B].vectorize(s[B].split(s[B].fuse(*B.op.axis), 8)[1])
    for c, h, w in [shape] if shape else [(2, 3, 13), (3, 4, 1), (2, 2, 16)]:
        a, bias = numbers(c, h + 1, w + 2), numbers(c)
        text = run_on_host(s, [A, Bias, B], [fenced(a, "end"), bias], a[:, 1:, 1:-1] + bias[:, None, None], target)
    assert "gather" not in text


def padded_convolution(channels, size, stride, fused):
    X, W = te.placeholder((channels, size, size), name="X"), te.placeholder((channels, channels, 3, 3), name="W")
    Pad = te.compute(
        (channels, size + 2, size + 2),
        lambda c, y, x: te.if_then_else(te.all(y >= 1, y <= size, x >= 1, x <= size), X[c, y - 1, x - 1], 0.0),
    )
    c, p, q = (te.reduce_axis((0, extent)) for extent in (channels, 3, 3))
    Y = te.compute(
        (channels, *[(size - 1) // stride + 1] * 2),
        lambda o, y, x: te.sum(Pad[c, y * stride + p, x * stride + q] * W[o, c, p, q], axis=[c, p, q]),
        name="Y",
    )
    s = te.create_schedule(Y.op)
    s[Pad].compute_inline()
    o, y, x = Y.op.axis
    (oo, oi), (xo, xi) = s[Y].split(o, 2), s[Y].split(s[Y].fuse(y, x) if fused else x, 8)
    s[Y].reorder(oo, *[y] * (not fused), xo, c, p, q, oi, xi)
    s[Y].unroll(oi)
    s[Y].vectorize(xi)
    return s, [X, W, Y]


@pytest.mark.parametrize(("stride", "fused"), [(1, False), (2, False), (1, True)])
def test_a_convolution_with_its_padding_inlined(stride, fused):
    x, w = numbers(4, 37, 37), numbers(4, 4, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    wanted = np.ascontiguousarray(np.einsum("cyxpq,ocpq->oyx", windows[:, ::stride, ::stride], w))
    text = run_on_host(*padded_convolution(4, 37, stride, fused), [fenced(x, "start"), w], wanted, HOST)
    assert "gather" not in text
    assert not re.search(r"\(Y_tile\w* \+", text)  # which would be an access to memory


def test_an_index_is_divided_by_a_constant():
    B = te.compute((100,), lambda i: i // 3 * 10 + i % 3)
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    i = np.arange(100, dtype="int32")
    assert not re.search(r"i64x\d+\) *[/%]", compute_text(check(s, [B], [], i // 3 * 10 + i % 3)))


# Bytes


@on_each_level
@pytest.mark.parametrize("source", ["int8", "uint8", "int16", "uint32", "int64"])
def test_integers_convert_to_every_width(source, target):
    a = np.random.default_rng(0).integers(np.iinfo(source).min, np.iinfo(source).max, 67, source)
    A, dtypes = te.placeholder(a.shape, source), ["int8", "uint16", "int32", "uint64", "float32", "float64"]
    outputs = [te.compute(a.shape, lambda i, dtype=dtype: A[i].astype(dtype)) for dtype in dtypes]
    s = te.create_schedule([B.op for B in outputs])
    for B in outputs:
        s[B].vectorize(B.op.axis[0])
    got = [np.empty(a.shape, dtype) for dtype in dtypes]
    tex.build(s, [A, *outputs], target)(a, *got)
    for b in got:
        np.testing.assert_array_equal(b, a.astype(b.dtype))


@pytest.mark.parametrize(("source", "result"), [("uint8", "float32"), ("int8", "int32"), ("float32", "uint8")])
def test_bytes_convert_in_vector_code(source, result):
    A = te.placeholder((256,), source)
    B = te.compute(A.shape, lambda i: A[i].astype(result))
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    assert not re.search("pinsr[bd]|pextr[bd]|cvtsi2ss", tex.build(s, [A, B]).get_source("asm"))


def byte_matmul(first, second, n, is_packed, m=4, depth=16):
    A = te.placeholder((m, depth), first, "A")
    B = te.placeholder((depth // 4, n, 4) if is_packed else (depth, n), second, "B")
    k = te.reduce_axis((0, depth))

    def product(i, j):
        return A[i, k].astype("int32") * (B[k // 4, j, k % 4] if is_packed else B[k, j]).astype("int32")

    C = te.compute((m, n), lambda i, j: te.sum(product(i, j), axis=k), name="C")
    s = te.create_schedule(C.op)
    io, jo, ii, ji = s[C].tile(*C.op.axis, 4, 16)
    s[C].reorder(io, jo, *s[C].split(k, 4), ii, ji)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    return s, [A, B, C]


@pytest.mark.parametrize(
    ("first", "second", "is_packed", "target"),
    [
        ("uint8", "int8", True, HOST),
        ("int8", "int8", True, HOST),
        ("uint8", "uint8", True, HOST),
        ("int8", "uint8", True, SSE),
        ("uint8", "int8", False, HOST),
    ],
)
def test_bytes_are_summed_four_at_a_time(first, second, is_packed, target):
    rng = np.random.default_rng(0)
    a, b = (rng.choice([0, 1, 77, 127, 128, 129, 255], x).astype(y) for x, y in [((4, 16), first), ((16, 21), second)])
    stored = b.reshape(4, 4, 21).transpose(0, 2, 1) if is_packed else b
    inputs = [fenced(a, "end"), fenced(stored, "end")]
    text = run_on_host(*byte_matmul(first, second, 21, is_packed), inputs, a.astype("int32") @ b, target)
    assert "dot_" in text
    assert "strided" not in text


# Other compilers and machines

NEON, AVX2, AVX512 = cpu.InstructionSet("neon", 128, 32, ()), *cpu._X86[1:]


@pytest.fixture
def assemble(monkeypatch):
    """The assembly of a schedule for a machine that need not be this one."""

    def assembly(s, args, instructions, compiler, *flags):
        if not shutil.which(compiler):
            pytest.skip(f"there is no {compiler}")
        monkeypatch.setattr(tex.target.Target, "instruction_set", instructions)
        sections, usual, _ = generate(tex.lower(s, args)["main"], tex.target.Target("llvm"))
        source = sections.text
        command = [compiler, *usual, *flags, "-ffreestanding", "-S", "-xc", "-", "-o-"]
        return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout

    return assembly


def mixture():
    """Most of the helpers that differ between machines."""
    A, Bytes = te.placeholder((64, 64)), te.placeholder((32,), "uint8")

    def rule(i, j):
        x = te.max(te.floor(A[j, i]), te.sqrt(A[i, 63 - j])) + Bytes[2 * j]
        return te.erf(x) + te.sin(x) + te.power(te.log(x), te.exp(x))

    B = te.compute((16, 16), rule)
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[1])
    return s, [A, Bytes, B]


@pytest.mark.parametrize(
    ("instructions", "compiler", "flags", "multiply_add"),
    [
        (AVX2, "clang", [], r"vfmadd\d+ps.*ymm"),
        (AVX512, "clang", [], r"vfmadd\d+ps.*zmm"),
        (AVX512, "gcc", [], r"vfmadd\d+ps.*zmm"),
        (NEON, "clang", ["--target=aarch64-linux-gnu"], r"fmla\s+v\d+\.4s"),
    ],
    ids=["clang-avx2", "clang-avx512", "gcc-avx512", "clang-neon"],
)
@pytest.mark.thorough
def test_other_compilers_and_machines_get_vector_code(assemble, instructions, compiler, flags, multiply_add):
    for program in (tiled_matmul(2, 27, 10, "io jo ko ki ii ji"), mixture()):
        assembly = assemble(*program, instructions, compiler, *flags)
        assert re.search(multiply_add, assembly)
        assert not re.search(r"vfmadd\d+ss|fmadd\s+s\d|\b(exp|log|erf|pow|floor|sqrt)f\b", assembly)
    assembly = assemble(*byte_matmul("int8", "int8", 21, True), instructions, compiler, *flags)
    assert re.search(r"(mla|mul)\s+v\d+\.4s" if instructions is NEON else "vpmaddwd", assembly)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(("instructions", "model"), [(AVX512, "cascadelake"), (AVX2, "alderlake")])
def test_bytes_use_vnni_where_there_is_one(assemble, instructions, model, compiler):
    for first, second in [("uint8", "int8"), ("int8", "int8")]:
        assert "vpdpbusd" in assemble(*byte_matmul(first, second, 32, True), instructions, compiler, f"-march={model}")


@pytest.mark.parametrize("target", ["c", "llvm -mcpu=x86-64"])
def test_the_edges_of_a_transposed_tile_are_turned_in_registers(target):
    x = np.arange(15 * 23, dtype="float32").reshape(15, 23)
    X = te.placeholder(x.shape, name="X")
    Loaded, Stored = (te.compute((23, 15), lambda i, j: X[j, i]) for _ in range(2))
    s = te.create_schedule([Loaded.op, Stored.op])
    for T, order in (Loaded, 1), (Stored, -1):
        side = tex.target.Target(target).instruction_set.vector_bits // 32
        *_, rows, lanes = s[T].tile(*T.op.axis[::order], side, side)
        s[T].unroll(rows)
        s[T].vectorize(lanes)
    source = check(s, [X, Loaded, Stored], [x], x.T, x.T, target=target).get_source()
    assert "load_strided" not in source
    assert "store_strided" not in source


def test_a_long_function_is_compiled_in_parts():
    x = numbers(3, 5)
    tensors = [te.placeholder(x.shape, name="X")]
    for _ in range(30):
        tensors.append(te.compute(x.shape, lambda i, j: tensors[-1][2 - i, j] + 1))
    source = check(te.create_schedule(tensors[-1].op), [tensors[0], tensors[-1]], [x], x + 30).get_source()
    assert source.count("noinline))\nstatic void") == 30


@pytest.mark.parametrize(("reducer", "dtype"), [(te.max, "int32"), (te.min, "int64"), (te.sum, "int8")])
def test_an_unrolled_reduction_of_truth_values(reducer, dtype):
    """GCC 12, left to itself, vectorizes these with -1 for true."""
    A, k = te.placeholder((16,), dtype), te.reduce_axis((0, 16))
    B = te.compute((1,), lambda _: reducer((A[k] > 6).astype(dtype), axis=k))
    s, b = te.create_schedule(B.op), np.empty(1, dtype)
    s[B].unroll(k)
    tex.build(s, [A, B])(np.arange(16, dtype=dtype), b)
    assert b[0] == getattr(np, reducer.name)(np.arange(16) > 6)


@pytest.mark.parametrize("depth", [8, 22])
def test_gcc_is_spared_the_induction_variables_of_a_deep_nest(depth):
    chain = [te.placeholder((depth + 2,), "float64")]
    for size in range(depth + 1, 1, -1):
        chain.append(te.compute((size,), lambda x: chain[-1][x] + chain[-1][x + 1]))
    s, x = te.create_schedule(chain[-1].op), np.ones(depth + 2)
    for stage, reader in pairwise(chain[1:]):
        s[stage].compute_at(s[reader], reader.op.axis[0])
    func = check(s, [chain[0], chain[-1]], [x], np.full(2, 2.0**depth))
    assert ("no-ivopts" in func.get_source()) == (depth > 20)


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 16), ("int32", 8), ("float64", 8), ("int64", 16)])
@pytest.mark.thorough
def test_a_gather_under_a_condition_reads_only_its_lanes(dtype, lanes):
    A, Places = te.placeholder((9,), dtype), te.placeholder((37,), "int64")
    B = te.compute((37,), lambda i: te.if_then_else(te.all(Places[i] >= 0, Places[i] < 9), A[Places[i]], -1))
    s = te.create_schedule(B.op)
    s[B].vectorize(s[B].split(B.op.axis[0], lanes)[1])
    a, places = np.arange(9, dtype=dtype) * 3, np.random.default_rng(0).choice([*range(9), -(2**40), 2**40, 9], 37)
    tex.build(s, [A, Places, B])(a, places, b := np.empty(37, dtype))
    np.testing.assert_array_equal(b, np.where((places >= 0) & (places < 9), places * 3, -1))


@pytest.mark.parametrize(("rows", "size"), [(9, 7), (6, 4), (5, 13)])
@pytest.mark.thorough
def test_short_dot_products_finish_as_one_vector(rows, size):
    Q, K, d = te.placeholder((rows, 40)), te.placeholder((rows + size, 40)), te.reduce_axis((0, 40))
    Dots = te.compute((rows, size), lambda i, j: te.sum(Q[i, d] * K[i + j, d], axis=d))
    q, k = numbers(rows, 40), numbers(rows + size, 40)
    want = np.array([k[i : i + size] @ q[i] for i in range(rows)])
    np.testing.assert_array_equal(tex.jit([Q, K], Dots)(q, k), want)
    np.testing.assert_allclose(tex.jit([Q, K], tex.topi.exp(Dots / 4096))(q, k), np.exp(want / 4096), rtol=1e-6)


@pytest.mark.thorough
def test_a_short_vector_is_not_blended_with_unwritten_memory():
    """GCC would take the whole blend for undefined. The rows' maxima and sums are such vectors."""
    X, x = te.placeholder((2, 20, 16)), np.random.default_rng(0).standard_normal((2, 20, 16), "float32")
    weights = np.exp(x @ x.transpose(0, 2, 1) / 2)
    got = tex.jit(X, tex.topi.nn.attention(X, X * 2, X + 1))(x)
    np.testing.assert_allclose(got, weights / weights.sum(2, keepdims=True) @ (x + 1), atol=1e-4)

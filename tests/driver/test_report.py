"""`report` on kernels whose answers are known, and on the library's."""

import re

import pytest

import tex
from tests.support.running import refused
from tex import te, topi
from tex.base.chips import Chip
from tex.runtime.backends.cuda import compiler

needs_compiler = pytest.mark.skipif(not compiler.available(), reason="there is no CUDA compiler")
BLOCK, THREAD = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")


def accesses(kernel):
    return {(x.buffer, x.kind): x for x in kernel.accesses}


def elementwise(rule, *others):
    n = te.var("n")
    A = te.placeholder((n * 40,), name="A")
    B = te.compute((n,), lambda i: rule(A, i), name="B")
    s = te.create_schedule(B.op)
    block, thread = s[B].split(B.op.axis[0], 64)
    s[B].bind(block, BLOCK)
    s[B].bind(thread, THREAD)
    return tex.build(s, [n, A, *others, B], "opencl")


@pytest.mark.parametrize(
    ("rule", "sectors"),
    [(lambda A, i: A[i], 4), (lambda A, i: A[i + 1], 5), (lambda A, i: A[2 * i], 8), (lambda A, i: A[40 * i], 32)],
)
def test_sectors_of_a_stride(rule, sectors):
    (kernel,) = elementwise(rule).report(n=640)
    load = accesses(kernel)["A", "load"]
    assert (kernel.grid, kernel.block, load.sectors, load.least_sectors) == ((10, 1, 1), (64, 1, 1), sectors, 4)
    assert bool(load.advice) == (sectors > 5)


def test_what_cannot_be_known_is_said():
    Table = te.placeholder((4,), "int32")
    func = elementwise(lambda A, i: A[Table[i % 4]], Table)
    assert "load of A, 4 bytes a thread: its addresses depend on data" in str(func.report(n=64))
    with refused("bad-argument", r"report\(n=...\)"):
        func.report()
    with refused("unknown-name"):
        func.report(m=3)


@pytest.mark.parametrize(("padding", "ways"), [(0, 32), (2, 2), (1, 1)])
def test_bank_conflicts_of_a_transpose(padding, ways):
    A = te.placeholder((32, 32), name="A")
    B = topi.transpose(A)
    s = te.create_schedule(B.op)
    Tile = s.cache_read(A, "shared", [B])
    block, _ = s[B].split(B.op.axis[0], 32)
    s[B].bind(block, BLOCK)
    s[Tile].compute_at(s[B], block)
    s[Tile].storage_align(Tile.op.axis[0], 32, padding)
    for tensor in (B, Tile):
        s[tensor].bind(tensor.op.axis[1], THREAD)
    own = accesses(*tex.build(s, [A, B], "opencl").report())
    assert (own["A.shared", "store"].conflicts, own["A.shared", "load"].conflicts) == (1, ways)
    assert ("storage_align(s[A.shared].op.axis[0], 32, " in own["A.shared", "load"].advice) == (ways > 1)


def through_a_tile(shape, place, dtype="float32", lanes=1, slots=1, follow=""):
    """Reports a kernel whose thread `t` often reads each tile at `place(t)`, after the call that `follow` advises."""
    A, k, use = te.placeholder((6, *shape), dtype, "A"), te.reduce_axis((0, 6)), te.reduce_axis((0, 16))
    Tile = te.compute(A.shape, lambda *i: A[i], name="Tile")
    Own = te.compute((6, 32, 16, lanes), lambda k, t, _, v: Tile[k, *place(t)[:-1], place(t)[-1] + v], name="Own")
    Corners = Tile[k, *[0] * len(shape)] + Tile[k, *(n - 1 for n in shape)]  # so that the whole tile is fetched
    Sums = te.compute((32, lanes), lambda t, v: te.sum(Own[k, t, use, v] + Corners, axis=[k, use]))
    s = te.create_schedule(Sums.op)
    s[Sums].reorder(Sums.op.axis[0], k, use, Sums.op.axis[1])
    s[Sums].bind(Sums.op.axis[0], THREAD)
    for tensor, scope in ((Tile, "shared"), (Own, "local")):
        s[tensor].set_scope(scope)
        s[tensor].compute_at(s[Sums], k)
    s[Own].vectorize(Own.op.axis[3])
    vectors, lane = s[Tile].split(s[Tile].fuse(*Tile.op.axis), lanes)
    s[Tile].vectorize(lane)
    s[Tile].bind(s[Tile].split(vectors, 32)[1], THREAD)
    if slots > 1:
        s[Tile].double_buffer()
    exec(follow.removeprefix("call ").split(";")[0], {"s": s, "Tile": Tile})
    return accesses(*tex.build(s, [A, Sums], "cuda").report())


@pytest.mark.parametrize(
    ("shape", "place", "options", "cure"),
    [
        ((8, 18), lambda t: (t // 16 * 4, t % 16), {}, "axis[1], 32, 20)"),
        ((7, 19), lambda t: (t // 16 * 4, t % 16), {"slots": 2}, "axis[1], 32, 20)"),
        ((4, 32), lambda t: (t // 8, t % 8), {}, "axis[1], 32, 8)"),
        ((2, 2, 32), lambda t: (t // 16, 0, t % 16), {}, "axis[1], 32, 16)"),
        ((32, 64), lambda t: (t, 0), {"dtype": "float16"}, "axis[1], 64, 2)"),
        ((32, 16), lambda t: (t, 0), {"lanes": 4}, "axis[1], 32, 20)"),
        ((32, 32), lambda t: (t, 0), {"lanes": 4}, "swizzle()"),
    ],
)
def test_the_advised_layout_ends_the_conflicts(shape, place, options, cure):
    load = through_a_tile(shape, place, **options)["Tile", "load"]
    assert load.conflicts > 1
    assert cure in load.advice
    after = through_a_tile(shape, place, **options, follow=load.advice)
    assert after["Tile", "load"].conflicts == 1
    assert (after["Tile", "store"].conflicts > 1) == ("stores will have conflicts" in load.advice)
    assert "call" not in after["Tile", "store"].advice  # which would bring the first conflicts back


@pytest.mark.parametrize(
    ("shape", "place", "advice"),
    [
        ((256,), lambda t: (t * 8,), "no padding ends them"),
        ((2, 128), lambda t: (t // 16, t % 16 * 8), "no padding ends them"),
        ((2, 64), lambda t: (0, t * 2), "vectorize"),
    ],
)
def test_no_padding_is_advised_for_conflicts_within_a_row(shape, place, advice):
    assert advice in through_a_tile(shape, place)["Tile", "load"].advice


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_double_buffer_that_has_no_effect_is_named(in_a_loop):
    A = te.placeholder((32, 32), name="A")
    B = topi.sum(A, 0)
    s = te.create_schedule(B.op)
    Sums = s.cache_write(B, "local")
    Tile = s.cache_read(A, "shared", [Sums])
    s[B].bind(B.op.axis[0], THREAD)
    s[Sums].compute_at(s[B], B.op.axis[0])
    s[Tile].compute_at(*(s[Sums], s[Sums].op.reduce_axis[0]) if in_a_loop else (s[B], B.op.axis[0]))
    s[Tile].bind(Tile.op.axis[1], THREAD)
    s[Tile].double_buffer()
    assert ("no effect on A.shared" in str(tex.build(s, [A, B], "opencl").report())) != in_a_loop


def test_occupancy():
    assert Chip.of(80).occupancy(256, 32, 0) == (1, "threads")
    assert Chip.of(80).occupancy(256, 128, 0) == (0.25, "registers")
    assert Chip.of(86).occupancy(128, 32, 48 << 10) == (8 / 48, "shared memory")
    assert Chip.of(90).occupancy(32, 16, 0) == (0.5, "blocks")
    assert [Chip.of(arch).occupancy(32, 16, 0)[0] for arch in (70, 88, 107, 110)] == [
        32 / 64,
        16 / 48,
        16 / 32,
        24 / 48,
    ]
    assert [Chip.of(arch).occupancy(64, 16, 48 << 10)[0] for arch in (70, 88, 103)] == [4 / 64, 4 / 48, 8 / 64]
    assert Chip.of(75).occupancy(32, 16, 4993) == Chip.of(75).occupancy(32, 16, 5120) == (12 / 32, "shared memory")


@needs_compiler
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("operator", ["matmul", "dense", "conv2d"])
@pytest.mark.thorough
def test_the_library_wastes_nothing(operator, arch):
    if operator == "matmul":
        A, B = te.placeholder((4096, 4096)), te.placeholder((4096, 4096))
        s = topi.cuda.schedule_matmul(C := topi.matmul(A, B))
    elif operator == "dense":
        A, B = te.placeholder((4096, 4096)), te.placeholder((4096, 4096))
        s = topi.cuda.schedule_dense(C := topi.nn.dense(A, B))
    else:
        A, B = te.placeholder((32, 128, 28, 28)), te.placeholder((128, 128, 3, 3))
        s = topi.cuda.schedule_conv2d_nchw_implicit_gemm(C := topi.conv2d_nchw(A, B, 1, 1))
    func = tex.build(s, [A, B, C], f"cuda -arch={arch}")
    (kernel,) = func.report()
    assert (kernel.arch, kernel.stack_bytes) == (arch, 0)
    assert 64 < kernel.registers < 176
    assert not any(x.advice for x in kernel.accesses)
    if operator == "matmul":
        loops = re.findall(r"^(\$L\w+):(?=(.*)bra\s+\1;)", func.imported_modules[0].get_source("ptx"), re.S | re.M)
        loop = min((text for _, text in loops if "fma" in text), key=len)
        instructions = re.findall(r"^\s*[^.\s/].*;$", loop, re.M)
        assert sum("fma" in x for x in instructions) >= 0.8 * len(instructions)

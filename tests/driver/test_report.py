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
    assert (load.requests, kernel.global_bytes, kernel.shared_turns) == (20, 20 * (sectors + 4) * 32, 0)


def test_what_cannot_be_known_is_said():
    Table = te.placeholder((4,), "int32")
    func = elementwise(lambda A, i: A[Table[i % 4]], Table)
    assert "load of A, 4 bytes a thread: 2 requests, its addresses depend on data" in str(func.report(n=64))
    assert "in all: at least " in str(func.report(n=64))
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
    assert ('storage_align(s["A.shared"].op.axis[0], 32, ' in own["A.shared", "load"].advice) == (ways > 2)


def through_a_tile(shape, place, dtype="float32", lanes=1, slots=1, follow=""):
    """Reports a kernel whose thread `t` often reads each tile at `place(t)`, after the call that `follow` advises."""
    A, k, use = te.placeholder((6, *shape), dtype, "A"), te.reduce_axis((0, 6)), te.reduce_axis((0, 16))
    Tile = te.compute(A.shape, lambda *i: A[i], name="Tile")
    Own = te.compute((6, 32, 16, lanes), lambda k, t, _, v: Tile[k, *place(t)[:-1], place(t)[-1] + v], name="Own")
    Corners = Tile[k, *[0] * len(shape)] + Tile[k, *(n - 1 for n in shape)]  # so that the whole tile is fetched
    Sums = te.compute((32, lanes), lambda t, v: te.sum(Own[k, t, use, v] + Corners, axis=[k, use]))
    s = te.create_schedule(Sums.op)
    Local = s.cache_write(Sums, "local")
    s[Sums].bind(Sums.op.axis[0], THREAD)
    s[Local].compute_at(s[Sums], Sums.op.axis[0])
    s[Local].reorder(k, use, *s[Local].op.axis)
    for tensor, scope in ((Tile, "shared"), (Own, "local")):
        s[tensor].set_scope(scope)
        s[tensor].compute_at(s[Local], k)
    s[Own].vectorize(Own.op.axis[3])
    vectors, lane = s[Tile].split(s[Tile].fuse(*Tile.op.axis), lanes)
    s[Tile].vectorize(lane)
    s[Tile].bind(s[Tile].split(vectors, 32)[1], THREAD)
    if slots > 1:
        s[Tile].double_buffer()
    exec(follow.removeprefix("call ").split(";")[0], {"s": s})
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


def convolution(block=(8, 8), own=4, tiled=True, fills_together=True, through_shared=False, channels=10, then=None):
    """Reports a convolution whose tiles do not divide it, and in which a thread has `own` neighbouring pixels."""
    X, W = te.placeholder((channels, 29, 47), name="X"), te.placeholder((channels, 3, 3), name="W")
    c, dy, dx = (te.reduce_axis((0, n)) for n in W.shape)
    Y = te.compute((27, 45), lambda y, x: te.sum(X[c, y + dy, x + dx] * W[c, dy, dx], axis=[c, dy, dx]), name="Y")
    s, threads = te.create_schedule(Y.op), (THREAD, te.thread_axis("threadIdx.y"))
    Tile = s.cache_write(Y, "shared") if through_shared else Y
    Sums = s.cache_write(Tile, "local") if tiled else Y

    def share(stage):
        rest = stage.fuse(*stage.op.axis)
        for thread, count in zip(threads, block, strict=True):
            rest, part = stage.split(rest, count)
            stage.bind(part, thread)

    *blocks, y, x = s[Y].tile(*s[Y].op.axis, block[1], block[0] * own)
    s[Y].bind(blocks := s[Y].fuse(*blocks), BLOCK)
    if through_shared:
        s[Y].bind(y, threads[1])
        s[Y].bind(s[Y].split(x, block[0])[1], THREAD)
        s[Tile].compute_at(s[Y], blocks)
        y, x = s[Tile].op.axis
    x, pixel = s[Tile].split(x, own)
    s[Tile].bind(y, threads[1])
    s[Tile].bind(x, THREAD)
    if tiled:
        s[Sums].compute_at(s[Tile], x)
        s[Sums].reorder(c, dy, dx, *s[Sums].op.axis)
        s[Patch := s.cache_read(X, "shared", [Sums])].compute_at(s[Sums], c)
        if fills_together:
            share(s[Patch])
    if then:
        then(s[Tile], pixel)
    return tex.build(s, [X, W, Y], "hip").report()[0]


def fixes(kernel):
    return re.findall("fix: (.*)", str(kernel))


def test_the_worst_schedules_are_told_why_and_cost_most():
    good, naive = convolution(), convolution((32, 2), 1, tiled=False)
    alone, unbound = convolution((1, 1), 1), convolution(fills_together=False)
    assert [x[:35] for x in fixes(naive)] == ["the running sum is in global memory"]
    assert [x[:39] for x in fixes(alone)] == ["a block of 1 thread uses 1/32 of a warp"]
    assert fixes(unbound)[0].startswith("only 1 of 64 threads fills X.shared")
    assert all(x.startswith('call s["X.shared"].storage_align(') for x in fixes(good))
    assert all(x.global_bytes > 1.5 * good.global_bytes for x in (naive, alone, unbound))


def test_requests_are_counted_where_tiles_do_not_divide():
    assert accesses(convolution((1, 1), 1))["X.shared", "load"].requests == 27 * 45 * 90
    pixels = accesses(convolution((32, 2), 1, tiled=False))["X", "load"]
    assert pixels.requests == pytest.approx(27 * 2 * 90, rel=0.05)  # two warps for each row, and none past the last


def test_only_what_is_not_done_yet_is_advised():
    plain, wide = (accesses(convolution(channels=1, then=x)) for x in (None, lambda stage, x: stage.vectorize(x)))
    assert not re.search("bind|cache_read", plain["X", "load"].advice)
    assert re.search(
        "4 elements apart: either .*vthread; or vectorize .*; or .*cache_write", plain["Y", "store"].advice
    )
    assert "vectorize" not in wide["Y", "store"].advice
    assert "no effect here: rows of 45 elements" in str(wide["Y", "store"])
    staged = accesses(convolution(channels=1, through_shared=True))["Y", "store"]
    assert staged.traffic < 0.6 * plain["Y", "store"].traffic
    assert not re.search("bind|cache_write", staged.advice)


def test_a_local_stage_that_was_moved_is_named():
    A = te.placeholder((64, 2000), name="A")
    B = topi.sum(A, 1)
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], THREAD)
    s[s.cache_read(A, "local", [B])].compute_at(s[B], B.op.axis[0])
    assert "fix: A.local was moved to global memory" in str(tex.build(s, [A, B], "hip").report())


def test_what_tensor_cores_and_the_copy_engine_read(monkeypatch):
    monkeypatch.setattr(compiler, "available", lambda: False)
    A, B = (te.placeholder((128, 128), "float16", name) for name in "AB")
    func = tex.jit([A, B], C := topi.matmul(A, B), "cuda -arch=sm_80")
    names = {}
    exec(re.sub(r".*\.swizzle\(\)\n", "", func.script()), names)
    (kernel,) = tex.build(names["schedule"]([C]), [A, B, C], "cuda -arch=sm_80").report()
    assert fixes(kernel)
    assert all(".swizzle()" in x for x in fixes(kernel))
    assert kernel.shared_turns > 2 * func.report()[0].shared_turns
    (kernel,) = tex.jit([A, B], C, "cuda -arch=sm_90").report()
    assert kernel.global_bytes >= 3 * 128 * 128 * 2


def test_a_kernel_without_threads_costs_nothing():
    assert elementwise(lambda A, i: A[i]).report(n=0)[0].global_bytes == 0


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

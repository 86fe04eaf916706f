"""`bulk_copy` gives the numbers that threads would copy, or is refused. The emulator looks for races throughout."""

import pickle
import re

import numpy as np
import pytest

import tex
from tests.support.contractions import called, check, convolution, convolved, jitted, on, product, tensor_maps
from tex import te
from tex.cli.backends import find_backend
from tex.cli.standalone import make_listing
from tex.errors import DeviceError, ScheduleError
from tex.runtime.backends.cuda import compiler
from tex.runtime.backends.cuda.devices import real_device
from tex.runtime.call import packed
from tex.runtime.devices.backend import SECOND_BUILD

needs_the_emulator = pytest.mark.skipif(real_device(0) is not None, reason="a GPU may hide a race")


@pytest.fixture(autouse=True)
def finding_races(monkeypatch):
    monkeypatch.setenv("TEX_CUDA_RACES", "1")


def drawn(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape)


# ---- A schedule of one's own ----


def row_sums(X, stage=None, stages=3, tile=(16, 32), rounds=1):
    """Sum the rows of X, or of a stage made from it. Each block takes its `rounds` of tiles in turn."""
    source = X if stage is None else stage
    k = te.reduce_axis((0, source.shape[1]), "k")
    Y = te.compute(source.shape[:1], lambda i: te.sum(source[i, k] * (k % 7).astype(X.dtype), axis=k), "Y")
    s = te.create_schedule(Y.op)
    sums = s.cache_write(Y, "local")
    S = s.cache_read(X, "shared", [sums]) if stage is None else stage
    block, thread = s[Y].split(Y.op.axis[0], tile[0])
    step, _ = s[sums].split(s[sums].op.reduce_axis[0], tile[1])
    s[Y].bind(s[Y].split(block, rounds)[0], te.thread_axis("blockIdx.x"))
    s[Y].bind(thread, te.thread_axis("threadIdx.x"))
    s[S].set_scope("shared")
    s[sums].compute_at(s[Y], thread)
    s[S].compute_at(s[sums], step)
    s[S].bulk_copy()
    if stages > 1:
        s[sums].pipeline(step, stages)
    return s, [X, Y]


def check_sums(func, x, matrix=None):
    matrix = x if matrix is None else matrix
    y = tex.nd.empty(matrix.shape[:1], str(x.dtype), tex.cuda())
    func(tex.nd.array(x, tex.cuda()), y)
    np.testing.assert_array_equal(y.numpy(), (matrix @ (np.arange(matrix.shape[1]) % 7)).astype(x.dtype))


@pytest.mark.parametrize(
    ("dtype", "width", "stages", "rounds"),
    [("float32", 32, 3, 1), ("float64", 48, 1, 1), ("int8", 128, 2, 2), ("int16", 64, 6, 3)],
)
def test_any_type_and_any_pipeline(dtype, width, stages, rounds):
    X = te.placeholder((70, 304), dtype, "X")
    func = tex.build(*row_sums(X, None, stages, (16, width), rounds), on(90))
    assert func.imported_modules[0].kernels[0].instructions == ("tma",)
    check_sums(func, drawn(70, 304).astype(dtype))


def test_the_second_build_takes_the_sizes_that_the_engine_cannot(tmp_path):
    X = te.placeholder((te.size_var("m"), te.size_var("n")), name="X")
    tex.build(*row_sums(X, tile=(16, 64)), on(90)).export_library(path := str(tmp_path / "sums.so"))
    func = tex.runtime.load_module(path)
    for shape in (21, 400), (21, 4), (5, 203), (3, 0), (0, 8):
        check_sums(func, drawn(*shape).astype("float32"))


def padded(X):
    return lambda i, k: te.if_then_else(te.all(i >= 3, i < 13, k >= 8, k < 77), X[i - 3, k - 8], 0.0)


@pytest.mark.parametrize(
    ("shape", "view", "rule", "matrix"),
    [
        ((40, 100), (19, 70), lambda X: lambda i, k: X[2 * i + 1, k + 12], lambda x: x[1:39:2, 12:82]),
        ((10, 72), (20, 99), padded, lambda x: np.pad(x[:, :69], [(3, 7), (8, 22)])),
        (
            (3, 7, 5, 20),
            (21, 100),
            lambda X: lambda i, k: X[i // 7, i % 7, k // 20, k % 20],
            lambda x: x.reshape(21, -1),
        ),
        ((160,), (20, 84), lambda X: lambda i, k: X[4 * i + k], lambda x: x[np.add.outer(np.r_[:80:4], np.r_[:84])]),
    ],
    ids=["slice", "padding", "reshape", "windows"],
)
def test_a_view_is_a_box(shape, view, rule, matrix):
    X, x = te.placeholder(shape, name="X"), drawn(*shape).astype("float32")
    lowered = tex.lower(*row_sums(X, te.compute(view, rule(X), "S")))
    assert "S = copy_box(view(X, " in str(lowered)
    check_sums(tex.build(pickle.loads(pickle.dumps(lowered)), target=on(90)), x, matrix(x))


def test_a_temporary_keeps_its_strides_though_only_a_part_is_read():
    X, x = te.placeholder((16, 48), name="X"), drawn(16, 48).astype("float32")
    T = te.compute(X.shape, lambda i, j: X[i, j] + 1, "T")
    s, args = row_sums(X, te.compute((16, 32), lambda i, k: T[i, k + 4], "S"))
    s[T].bind(T.op.axis[0], te.thread_axis("threadIdx.x"))
    check_sums(tex.build(s, args, on(90)), x, x[:, 4:36] + 1)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda X, i, k: X[i, k] + 1, "is not an element of a tensor"),
        (lambda X, i, k: te.if_then_else(k < 50, X[i, k], -0.0), "is not an element of a tensor"),
        (lambda X, i, k: te.if_then_else(k < i, X[i, k], 0.0), "no limit of one axis"),
        (lambda X, i, k: X[k, i], "does not go through neighbours along k"),
        (lambda X, i, k: X[i // 2, k], "fixed stride along i"),
        (lambda X, i, k: X[63 - i, k], "fixed stride along i"),
        (lambda X, i, k: X[0, k], "fixed stride along i"),
        (lambda X, i, k: X[i, k + 2], "multiple of 16 bytes"),
        (lambda X, i, k: te.if_then_else(k >= 3, X[i, k - 3], 0.0), "may be no multiple of 16 bytes"),
    ],
)
def test_what_is_no_box_is_refused(rule, words):
    X = te.placeholder((128, 128), name="X")
    with pytest.raises(ScheduleError, match=f"(?s)copy engine cannot fill S.*bulk_copy.*{words}") as caught:
        tex.lower(*row_sums(X, te.compute((64, 64), lambda i, k: rule(X, i, k), "S")))
    assert caught.value.kind == "bad-box"


def test_tiles_places_and_targets_that_do_not_suit_are_refused():
    X = te.placeholder((600, 128), name="X")
    for tile in (12, 32), (16, 16), (512, 32):
        with pytest.raises(ScheduleError, match=f"(?s)its tile is {tile[0]} × {tile[1]}.*multiple of 8 rows"):
            tex.lower(*row_sums(X, tile=tile))
    for target in "cuda -arch=sm_89", "cuda -copy_engine=0", "opencl", "rocm":
        with pytest.raises(ScheduleError, match=r"has no copy engine to fill X\.shared"):
            tex.build(*row_sums(X), target)

    T = te.compute(X.shape, lambda i, j: X[i, j] + 1, "T")
    s, args = row_sums(X, S := te.compute(X.shape, lambda i, k: T[i, k], "S"))
    s[T].compute_at(s[S].attach_stage, s[S].attach_ivar)
    with pytest.raises(ScheduleError, match="its kernel makes T"):
        tex.lower(s, args)
    s[T].compute_root()
    s[S].set_scope("local")
    with pytest.raises(ScheduleError, match="not a plain shared stage"):
        tex.lower(s, args)


# ---- Automatic schedules ----


def matrices(m, n, k, order, batch=()):
    a, b = drawn(*batch, m, k), drawn(*batch, k, n)
    return [x if letter == "n" else x.swapaxes(-1, -2) for x, letter in zip((a, b), order, strict=True)], a @ b


@pytest.mark.parametrize(
    ("sizes", "dtype", "out", "order", "batch", "knobs"),
    [
        ((136, 264, 328), "bfloat16", None, "nn", (), {"tile": "128x256 by 8x1", "stages": 4}),
        ((72, 40, 203), "float16", None, "tt", (2,), {"stages": 3}),
        ((70, 50, 1000), "float16", "float32", "nt", (), {"splits": 8}),
        ((70, 33, 528), "int8", "int32", "nt", (), {}),
        ((70, 50, 56), "float16", None, "nt", (2, 1, 2), {}),
    ],
)
@pytest.mark.thorough
def test_products(sizes, dtype, out, order, batch, knobs):
    func = jitted(*product(*sizes, dtype, order, batch, out), on(90), **knobs, copy_engine=True)
    assert tensor_maps(func) >= 1 + (sizes[2] % 8 == 0)
    check(func, *matrices(*sizes, order, batch))


@pytest.mark.parametrize(
    ("sizes", "out", "tile", "knobs"),
    [
        ((300, 200, 264), None, "128x256 by 8x1", {"stages": 4}),  # three tiles, staged in four parts
        ((206, 128, 136), None, "128x256 by 8x1", {"stages": 3}),  # staged whole, beside the slots
        ((130, 256, 136), "float32", "128x192 by 8x1", {"stages": 4, "staged": True}),
        ((200, 40, 72), "float32", "64x32 by 4x1", {"stages": 3}),
    ],
)
@pytest.mark.thorough
def test_a_block_fetches_its_next_tile_before_it_stores_this_one(sizes, out, tile, knobs):
    func = jitted(*product(*sizes, "float16", "nt", out=out), on(90), tile=tile, **knobs, copy_engine=True, rounds=2)
    source = func.module.imported_modules[0].get_source()
    assert re.search(r"(?s)tex_close_mbarriers\(&.*tex_start_box.*&C\[", source)
    check(func, *matrices(*sizes, "nt"))


@pytest.mark.thorough
def test_symbolic_sizes():
    m, n, k = (te.size_var(x) for x in "mnk")
    func = tex.jit(*product(m, n, k, "float16"), on(90))
    assert tensor_maps(func) == 2
    for sizes in (70, 50, 331), (3, 5, 7), (9, 9, 0):
        check(func, *matrices(*sizes, "nn"))


def test_rows_that_may_be_unaligned_are_left_to_the_threads():
    func = jitted(
        *product(70, 64, te.size_var("k"), "float16", "nt"), on(90), feeds="stored, computed", copy_engine=True
    )
    assert tensor_maps(func) == 1
    check(func, *matrices(70, 64, 75, "nt"))


@pytest.mark.thorough
def test_pieces_of_float32():
    func = jitted(*product(70, 50, 200, "float32"), on(90), tensor_cores=True, copy_engine=True)
    assert tensor_maps(func) == 2
    check(func, *matrices(70, 50, 200, "nn"))


@pytest.mark.parametrize(("taps", "maps"), [(1, 2), (3, 1)])
def test_threads_gather_the_windows_beside_it(taps, maps):
    func = jitted(
        *convolution(2, 72, 7, 64, taps, layout="nhwc"), on(90), feeds="direct, direct transposed", copy_engine=True
    )
    x, w = drawn(2, 7, 7, 72), drawn(taps, taps, 72, 64)
    assert tensor_maps(func) == maps
    check(func, [x, w], convolved(x, w, np.zeros((2, 7, 7, 64)), layout="nhwc")[0])


def test_it_is_a_knob_after_sm_90():
    func = jitted(*product(70, 48, 328, "float16", "nt"), on(120), copy_engine=True)
    assert tensor_maps(func) == 2
    check(func, *matrices(70, 48, 328, "nt"))


@pytest.mark.thorough
def test_where_it_is_the_default():
    def uses(target, terms=4096):
        return ".bulk_copy()" in tex.jit(*product(4096, 4096, terms, "float16"), target).script()

    assert uses("cuda -arch=sm_90")
    assert not uses("cuda -arch=sm_90", terms=64)
    rounds = [tex.jit(*product(4096, 4096, x, "float16"), "cuda -arch=sm_90").config["C.rounds"] for x in (768, 4096)]
    assert rounds[0] > rounds[1] == 1
    assert not any(uses(f"cuda -arch={x}") for x in ("sm_80", "sm_120", "sm_90 -copy_engine=0"))


def test_a_listing_takes_only_pointers():
    shapes = dict.fromkeys("ab", "float16[256, 2048]")
    program = tex.einstein("c[M, N] +=! a[M, K].cast(`float32`) * b[N, K].cast(`float32`)", shapes)
    source = make_listing(program, find_backend("cuda -arch=sm_90"), {"c.splits": 1}).source
    assert "wgmma" in source
    assert "tensor_map" not in source


@pytest.mark.skipif(not compiler.available(), reason="there is no CUDA compiler")
def test_nvidias_compiler_takes_both_builds():
    source = tex.jit(*product(4000, 4096, 4000, "float16"), "cuda -arch=sm_90").module.imported_modules[0].get_source()
    first, second = (compiler.ptx(x + source, "90a") for x in ("", SECOND_BUILD))
    assert ["cp.async.bulk.tensor.2d" in x for x in (first, second)] == [True, False]
    assert ["ld.global" in x or "ld.u16" in x for x in (first, second)] == [False, True]


@needs_the_emulator
@pytest.mark.parametrize(
    "edit",
    [
        (r"tex_wait_for_boxes\(&.*", ""),
        (r"(?<=wait_for_boxes)(\(&.*), .*\)", r"\1, 0)"),
        (r"__syncthreads\(\);.*(?=\s+if \(k_outer)", "if (!k_outer) __syncthreads();"),
        (r"tex_wait_for_products_but_1\(\);", ""),
    ],
    ids=["wait for boxes", "parity", "barrier", "wait for products"],
)
def test_a_lost_wait_shows(edit, monkeypatch):
    def edited(source):
        assert re.search(edit[0], source)
        return re.sub(*edit, source)

    monkeypatch.setattr(packed, "_functions", dict(packed._functions))
    tex.register_func("tvm_callback_cuda_postproc", edited, override=True)
    func = jitted(*product(128, 64, 512, "float16", "nt"), on(90), tile="128x64 by 8x1", splits=1, stages=3)
    with pytest.raises(DeviceError, match=r"between them|mbarrier|wgmma|deadlock"):
        called(func, *matrices(128, 64, 512, "nt")[0])

"""Arrays, devices, targets and modules; what a call accepts and refuses; threads, processes and the compile cache."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tex
from tex import te
from tex.dtype import SCALAR_TYPES
from tex.target import Target
from tex.tir.node import _forget_the_dead

TARGETS = ["c", "opencl", "cuda"]

needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's /proc")


def floats(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype="float32").reshape(shape)


def build(outputs, args, target="c", **options):
    s = te.create_schedule([T.op for T in outputs])
    for stage in (stage for stage in s.stages if isinstance(stage.op, te.ComputeOp)):
        if target == "c":
            stage.parallel(stage.op.axis[0])
        else:
            stage.bind(stage.op.axis[0], te.thread_axis("blockIdx.x"))
    return tex.build(s, args, target, **options)


@cache
def axpy(target="c"):
    """Y = alpha * X + Z on matrices of any shape, through a temporary."""
    shape, alpha = (te.var("n"), te.var("m")), te.var("alpha", "float32")
    X, Z = te.placeholder(shape, name="X"), te.placeholder(shape, name="Z")
    Scaled = te.compute(shape, lambda i, j: alpha * X[i, j], name="Scaled")
    Y = te.compute(shape, lambda i, j: Scaled[i, j] + Z[i, j], name="Y")
    return build([Y], [alpha, X, Z, Y], target, name="axpy")


@cache
def transpose():
    """Of a fixed shape, plus an integer."""
    A, shift = te.placeholder((3, 3), name="A"), te.var("shift", "uint8")
    B = te.compute((3, 3), lambda i, j: A[j, i] + shift, name="B")
    return build([B], [A, shift, B])


# Arrays, devices and targets


@pytest.mark.parametrize("target", TARGETS)
def test_arrays_copy_and_keep_their_dtype(target):
    device = tex.device(target)
    for source in [
        *(floats(2, 3).T.astype(dtype) for dtype in SCALAR_TYPES if dtype != "bfloat16"),
        floats(0, 3),
        floats(),
    ]:
        array = tex.nd.array(source, device)
        assert (array.shape, array.dtype, array.device) == (source.shape, str(source.dtype), device)
        want = source.copy()
        source[...] = array.numpy()[...] = 1
        np.testing.assert_array_equal(array.numpy(), want, strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_copies_between_arrays_and_devices(target):
    device = tex.device(target)
    array = tex.nd.empty((2,), device=device).copyfrom([1, 2])
    copies = [array.copyto(tex.cpu()), array.copyto(tex.nd.empty(2, "float32", device)), tex.nd.array(array)]
    copies += [copy.deepcopy(array), pickle.loads(pickle.dumps(array))]
    array[:] = 7
    assert [x.numpy().tolist() for x in copies] == [[1, 2]] * 5
    assert np.asarray(array).tolist() == [7, 7]


def test_arrays_share_memory_through_dlpack():
    source = floats(4, 3)
    shared = np.from_dlpack(tex.nd.from_dlpack(source[::2, 1:]))
    assert np.shares_memory(shared, source)
    np.testing.assert_array_equal(shared, source[::2, 1:])


def test_devices():
    assert tex.device("llvm -mcpu=core-avx2") == tex.device(Target("c")) == tex.device(1) == tex.cpu(0)
    assert tex.device("cuda -arch=sm_80", 1) == tex.device("cuda:1") == tex.cuda(1) != tex.cuda()
    assert tex.cl() == tex.opencl() == tex.device("opencl", 0)
    assert (tex.cpu().exist, tex.cuda().exist, tex.cuda(999).exist, tex.opencl(999).exist) == (True, True, False, False)
    assert float(tex.cuda().compute_version) >= 5
    assert tex.cuda().max_shared_memory_per_block >= 48 << 10
    tex.cpu().sync()
    tex.cuda().sync()


def test_targets():
    cpu = Target("llvm -mcpu=core-avx2 -mattr=+avx2,+fma -libs=cblas")
    assert (cpu.kind.name, cpu.keys, cpu.mcpu, cpu.mattr, cpu.libs) == (
        "llvm",
        ["cpu"],
        "core-avx2",
        ["+avx2", "+fma"],
        ["cblas"],
    )
    gpu = Target(tex.target.cuda(arch="sm_90"), host=cpu)
    assert (gpu.kind.name, gpu.keys, gpu.max_num_threads, gpu.thread_warp_size) == ("cuda", ["cuda", "gpu"], 1024, 32)
    assert (str(gpu), str(Target(gpu).host)) == ("cuda -arch=sm_90", str(cpu))
    assert Target({"kind": "opencl", "max_num_threads": 64, "host": "c"}).max_num_threads == 64


def test_the_current_target_is_the_default_of_build():
    A = te.compute((2,), lambda i: i)
    with Target("cuda") as outer:
        with Target("c") as inner:
            assert Target.current() is inner
        assert Target.current() is outer
        assert build([A], [A], None).imported_modules[0].type_key == "cuda"
    assert Target.current() is None


# Modules


@pytest.mark.parametrize("target", TARGETS)
def test_a_module_is_called_read_timed_and_pickled(target):
    func, device = axpy(target), tex.device(target)
    assert (func.entry_name, len(func.imported_modules)) == ("axpy", target != "c")
    assert "axpy" in func.get_source()
    x, y = tex.nd.array(floats(3, 5), device), tex.nd.empty((3, 5), device=device)
    timer = func.time_evaluator("axpy", device, number=2, repeat=3, min_repeat_ms=1)
    for alpha, run in enumerate([func, func["axpy"], pickle.loads(pickle.dumps(func)), timer]):
        timing = run(alpha, x, x, y)
        np.testing.assert_array_equal(y.numpy(), (alpha + 1) * floats(3, 5))
    assert len(timing.results) == 3
    assert 0 < timing.min <= min(timing.median, timing.mean) <= timing.max
    assert ("emulated" in str(timing)) == (target == "cuda" and os.environ["TEX_CUDA"] == "emulate")


@pytest.mark.parametrize("target", TARGETS)
def test_one_array_may_be_an_elementwise_input_and_the_output(target):
    x = tex.nd.array(floats(3, 5), tex.device(target))
    axpy(target)(2, x, x, x)
    np.testing.assert_array_equal(x.numpy(), 3 * floats(3, 5))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_arrays(target, shape):
    axpy(target)(2, *(tex.nd.empty(shape, device=tex.device(target)) for _ in range(3)))


class Foreign:
    """Another library's tensor, which speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, Foreign, np.ndarray.__dlpack__, tex.nd.from_dlpack])
def test_foreign_arrays_are_used_where_they_are_with_any_strides(wrap):
    x, z, whole = floats(5, 3).T, floats(3, 5)[::-1], np.zeros((3, 11), "float32")
    axpy()(2, wrap(x), wrap(z), wrap(whole[:, 1::2]))
    np.testing.assert_array_equal(whole[:, 1::2], 2 * x + z)
    assert not whole[:, ::2].any()


def test_an_input_may_be_read_only_and_broadcast():
    x, y = np.broadcast_to(floats(5), (3, 5)), np.empty((3, 5), "float32")
    axpy()(np.float16(2), x, x, y)
    np.testing.assert_array_equal(y, 3 * x)


@pytest.mark.parametrize(
    ("extent", "fits", "misfit"),
    [
        (lambda n, m: n + 2, 7, 1),
        (lambda n, m: 2 * n, 10, 11),
        (lambda n, m: n * m, 15, 16),
        (lambda n, m: n * n, 25, 26),
    ],
    ids=["n + 2", "2 * n", "n * m", "n * n"],
)
def test_sizes_are_solved_from_extents_and_later_arguments(extent, fits, misfit):
    n, m = te.size_var("n"), te.var("m")
    A, B = te.placeholder((extent(n, m),), name="A"), te.compute((1,), lambda i: n, name="B")
    func, b = build([B], [A, B, m]), np.zeros(1, "int32")
    func(floats(fits), b, 3)
    assert b == [5]
    with pytest.raises(tex.TexError, match=r"argument A must have shape|n is a size"):
        func(floats(misfit), b, 3)


def test_a_size_beyond_int32_is_refused():
    huge = np.broadcast_to(np.float32(0), (1, 1 << 31))
    with pytest.raises(tex.TexError, match="m = 2147483648, which does not fit int32"):
        axpy()(1, huge, huge, floats(1, 1))


def test_arguments_of_one_name_are_told_apart():
    A, B = te.placeholder((2,)), te.placeholder((2,))
    C = A + B
    func = build([C], [A, B, C])
    for wrong in (np.ones(2), floats(3), None):
        with pytest.raises(tex.TexError, match="argument placeholder_1"):
            func(floats(2), wrong, floats(2))


def read_only(array):
    array.flags.writeable = False
    return array


def declared():
    A = te.placeholder((te.var("n") * te.var("m"),), name="A")
    B = te.compute((1,), lambda i: A[0], name="B")
    return te.create_schedule(B.op), A, B


a, b, c = floats(3, 3), floats(3, 3), floats(4, 3)
s, A, B = declared()
MISUSES = {
    # Calls
    r"3 argument\(s\) are needed, but 2": lambda: transpose()(a, 1),
    r"3 argument\(s\) are needed, but 0": lambda: transpose()(),
    "argument A must have dtype float32, but it has float64": lambda: transpose()(a.astype(float), 1, b),
    "argument A: tex has no dtype >f4": lambda: transpose()(a.astype(">f4"), 1, b),
    "argument A: expected an array or a number, not list": lambda: transpose()(a.tolist(), 1, b),
    "argument A: .* not Tensor": lambda: transpose()(A, 1, b),
    "argument A must be an array": lambda: transpose()(1, 1, b),
    "argument A must have 2 dimension": lambda: transpose()(a.ravel(), 1, b),
    "argument A: .* at most 16 dimensions": lambda: transpose()(floats(*[1] * 17), 1, b),
    "argument A must be contiguous": lambda: transpose()(a.T, 1, b),
    "argument A is not aligned": lambda: transpose()(np.zeros(37, "uint8")[1:].view("float32").reshape(3, 3), 1, b),
    r"argument A is on cuda\(0\)": lambda: transpose()(tex.nd.array(a, tex.cuda()), 1, b),
    r"argument X is on cpu\(0\)": lambda: axpy("cuda")(1, a, a, b),
    "argument shift must be a scalar": lambda: transpose()(a, a, b),
    "argument shift must be of type uint8, but the float 1.5": lambda: transpose()(a, 1.5, b),
    "argument shift .* cannot hold 256": lambda: transpose()(a, 256, b),
    "argument shift .* cannot hold -1": lambda: transpose()(a, -1, b),
    "argument shift: .* does not fit 64 bits": lambda: transpose()(a, 1 << 64, b),
    "argument B must have shape .* dimension 0 must be 3, but it is 4": lambda: transpose()(a, 1, c),
    r"argument Z must have shape .* \(n = 3 from X\), but it is 4": lambda: axpy()(1, a, c, b),
    "argument B is an output, but it is read-only": lambda: transpose()(a, 1, read_only(floats(3, 3))),
    "argument Y is an output, but it is broadcast": lambda: axpy()(1, a, a, np.ndarray((3, 3), "f", b, strides=(0, 4))),
    "arguments A and B share memory": lambda: transpose()(a, 1, a),
    "arguments X and Y share memory": lambda: axpy()(1, c[1:], a, c[:3]),
    "arguments Z and Y share memory": lambda: axpy()(1, a, b.T, b),
    # Modules
    "no function 'axpi'": lambda: axpy()["axpi"],
    "no source format 'bc'": lambda: axpy().get_source("bc"),
    "no function 'main'": lambda: axpy().time_evaluator("main", tex.cpu()),
    "cannot be timed on cuda": lambda: axpy().time_evaluator("axpy", tex.cuda()),
    "number must be a whole number": lambda: axpy().time_evaluator("axpy", tex.cpu(), number=0),
    "min_repeat_ms must be a number": lambda: axpy().time_evaluator("axpy", tex.cpu(), min_repeat_ms=np.nan),
    "argument Y must be an array": lambda: axpy().time_evaluator("axpy", tex.cpu())(1, a, a, 1),
    # Building
    "expected a schedule": lambda: tex.build(B, [A, B]),
    "args must be a list": lambda: tex.build(s),
    "'A' cannot be an argument": lambda: tex.build(s, ["A", B]),
    "B is in args twice": lambda: tex.build(s, [A, B, B]),
    "A uses n, which no argument determines": lambda: tex.build(s, [A, B]),
    # Arrays
    "whole numbers that are not negative": lambda: tex.nd.empty((2, -1)),
    r"whole numbers .* not \[n \* m\]": lambda: tex.nd.empty(A.shape),
    "cannot allocate .* on cpu": lambda: tex.nd.empty((1 << 30, 1 << 29)),
    "'cuda' is not a device": lambda: tex.nd.array(a, "cuda"),
    "no dtype complex": lambda: tex.nd.array([1j]),
    "cannot make an array of this list": lambda: tex.nd.array([[1], [2, 3]]),
    r"cannot copy shape \(4, 3\)": lambda: tex.nd.array(a).copyfrom(c),
    "read-only array": lambda: tex.nd.from_dlpack(read_only(floats(1))).copyfrom([1]),
    "can only be set whole": lambda: tex.nd.array(a).__setitem__(0, 1),
    # Devices and targets
    "unknown device 'tpu'": lambda: tex.device("tpu"),
    "'x' is not the number of a device": lambda: tex.device("cuda:x"),
    "-1 is not the number of a device": lambda: tex.cuda(-1),
    "999": lambda: tex.nd.array(a, tex.cuda(999)),
    "(?s)unknown target 'CUDA'.*did you mean 'cuda'": lambda: Target("CUDA"),
    "'' is not a target": lambda: Target(""),
    "(?s)no option -mcpus.*did you mean 'mcpu'": lambda: Target("llvm -mcpus=skylake"),
    "must look like sm_80": lambda: Target("cuda -arch=80"),
    "the host must be a CPU": lambda: Target("cuda", host="cuda"),
    "does not cross-compile": lambda: Target("llvm -mtriple=wasm32-unknown").instruction_set,
    "no target is set": lambda: Target.current(allow_none=False),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_refused_with_its_cause(message):
    with pytest.raises(tex.TVMError, match=message):
        MISUSES[message]()
    np.testing.assert_array_equal([a, b], [floats(3, 3)] * 2)


def test_a_temporary_that_is_too_large_is_named():
    n = te.var("n", "int64")
    Huge = te.compute((n, n), lambda i, j: i + j, name="Huge")
    Corner = te.compute((1,), lambda i: Huge[0, 0] + Huge[n - 1, n - 1], name="Corner")
    func = build([Corner], [n, Corner])
    for size in (1 << 29, 1 << 31, 1 << 32):  # the last two have more bytes, and more elements, than 64 bits count
        with pytest.raises(tex.TexError, match="Huge"):
            func(size, np.zeros(1, "int64"))


# Threads and memory


@pytest.mark.parametrize("target", TARGETS)
def test_calls_from_several_threads(target):
    func, device = axpy(target), tex.device(target)

    def work(number):
        x, y = (tex.nd.array(floats(9 + number, 7), device) for _ in range(2))
        for alpha in range(30):
            func(alpha, x, x, y)
            np.testing.assert_array_equal(y.numpy(), (alpha + 1) * x.numpy())
            with pytest.raises(tex.TexError, match=f"but {5 + number} were given"):
                func(*[x] * (5 + number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_builds_from_several_threads():
    def work(number):
        B = te.compute((5,), lambda i: i + number % 2)
        build([B], [B])(result := np.zeros(5, "int32"))
        return result[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [0, 1] * 4


@needs_proc
@pytest.mark.thorough
def test_calls_and_builds_leave_nothing_behind():
    def work():
        axpy.__wrapped__()(1, a, a, out := floats(3, 3))
        for _ in range(20):
            axpy()(1, a, Foreign(a), tex.nd.array(out))
            axpy("cuda")(1, *(tex.nd.array(a, tex.cuda()) for _ in range(3)))

    def usage():
        gc.collect()
        _forget_the_dead()
        libraries = Path("/proc/self/maps").read_text().count(".so")
        return tracemalloc.get_traced_memory()[0], libraries, len(os.listdir("/proc/self/fd"))

    work()
    tracemalloc.start()
    try:
        work()
        memory, *handles = usage()
        growth = []
        for _ in range(2):  # a table that is resized shows in one round; a leak, in both
            for _ in range(8):
                work()
            later_memory, *later_handles = usage()
            growth, memory = [*growth, later_memory - memory], later_memory
    finally:
        tracemalloc.stop()
    assert min(growth) < 50_000
    assert np.all(np.array(later_handles) <= handles)


# Processes

PROGRAM = """
import os, time, numpy as np, tex
from tex import te
B = te.compute((99,), lambda i: i * 2)
s = te.create_schedule(B.op)
s[B].parallel(B.op.axis[0])
func = tex.build(s, [B])
def check():
    func(b := np.zeros(99, "int32"))
    assert (b == np.arange(99) * 2).all()
check()
"""


def start(script=PROGRAM, **variables):
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", script], env=env, start_new_session=True, **pipes)


def finish(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return output


@needs_proc
def test_the_pool_has_the_size_asked_for_and_survives_fork():
    forks = """
threads = lambda: len(os.listdir("/proc/self/task"))
for _ in range(1000):  # a thread that helped to build may linger for a moment
    if threads() > 3: time.sleep(0.01)
assert threads() == tex.runtime.num_threads() == 3
if not os.fork():
    check()
    os._exit(threads() != 3)
assert os.wait()[1] == 0
check()
"""
    finish(start(PROGRAM + forks, TEX_NUM_THREADS=3))


def test_a_bad_number_of_threads_is_refused(monkeypatch):
    monkeypatch.setenv("TEX_NUM_THREADS", "0")
    with pytest.raises(tex.TexError, match="TEX_NUM_THREADS must be a whole number from 1"):
        tex.runtime.num_threads.__wrapped__()


def test_a_module_runs_without_the_compiler(tmp_path):
    (tmp_path / "axpy").write_bytes(pickle.dumps(axpy()))
    script = f"""
import pickle, sys, tex
x = tex.nd.array([[1.0]]).numpy().astype("float32")
pickle.load(open({str(tmp_path / "axpy")!r}, "rb"))(2, x, x, x)
assert x == 3
print(*sys.modules)
"""
    compiler = {
        "islpy",
        "sympy",
        *(f"tex.{x}" for x in ("tir", "arith", "te", "schedule", "passes", "target", "driver")),
    }
    assert compiler.isdisjoint(finish(start(script)).split())


@pytest.mark.thorough
def test_the_cache_survives_a_kill_a_race_and_damage(tmp_path):
    folder, stall, stalled = tmp_path / "cache", tmp_path / "stall", tmp_path / "stalled"
    cc = tmp_path / "cc"  # a compiler that can be made to hang with its output half written
    cc.write_text(f"""#!/bin/sh
if [ -e '{stall}' ] && [ "$2" = -o ]; then echo half > "$3"; touch '{stalled}'; sleep 120; fi
exec cc "$@"
""")
    cc.chmod(0o755)
    settings = {"TEX_CACHE_DIR": folder, "TEX_CC": cc}

    stall.touch()
    victim = start(**settings)
    while not stalled.exists() and victim.poll() is None:
        time.sleep(0.01)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    stall.unlink()

    for racer in [start(**settings) for _ in range(2)]:
        finish(racer)
    libraries = list(folder.glob("*/*.so"))
    assert len(libraries) == 2  # the runtime and the program
    for library in libraries:
        library.write_bytes(library.read_bytes()[:5000])
    finish(start(**settings))


def test_the_cache_spares_the_second_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("TEX_CACHE_DIR", str(tmp_path))
    transpose.__wrapped__()
    made = {path: path.stat().st_ino for path in tmp_path.glob("*/*.so")}
    transpose.__wrapped__()
    assert made
    assert made == {path: path.stat().st_ino for path in tmp_path.glob("*/*.so")}


def test_a_compiler_that_crashes_is_asked_to_optimize_less(tmp_path, monkeypatch):
    cc = tmp_path / "cc"
    cc.write_text("""#!/bin/sh
case "$*" in *--version*|*-fno-tree-vectorize*) exec cc "$@";; esac
echo "internal compiler error" >&2; exit 1
""")
    cc.chmod(0o755)
    monkeypatch.setenv("TEX_CC", str(cc))
    transpose.__wrapped__()(a, 0, result := floats(3, 3))
    np.testing.assert_array_equal(result, a.T)


def test_an_unusable_cache_folder_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TEX_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(tex.TexWarning, match="set TEX_CACHE_DIR to a writable folder"):
        transpose.__wrapped__()(a, 0, result := floats(3, 3))
    np.testing.assert_array_equal(result, a.T)


@pytest.mark.parametrize(
    ("variable", "setting", "message"),
    [
        ("PATH", "", "no C compiler was found"),
        ("TEX_CC", "no-such-cc", "TEX_CC names the compiler 'no-such-cc', which was not found"),
        ("TEX_CC", "false", "failed with status 1"),
        ("TEX_CC", "true", "wrote no output"),
    ],
)
def test_a_missing_or_broken_compiler_is_named(monkeypatch, variable, setting, message):
    for name in ("CC", "TEX_CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("tex.runtime.toolchain.linking.find_zig", lambda: None)
    monkeypatch.setenv(variable, setting)
    with pytest.raises(tex.TexError, match=message):
        transpose.__wrapped__()

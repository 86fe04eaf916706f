"""Ctrl-C ends a kernel that would run for years, and everything works afterwards."""

import sys
import time

import pytest

from tests.runtime import test_forks
from tests.runtime.test_deployment import CALL_AFFINE, build, c_program, run

HEAD = """
from tex import te, tir
FOREVER = 1 << 60

def scrambled(n, step=lambda x: x * x + 1, dtype="uint32"):
    '''Each element is `step` applied `n` times, in one inner loop.'''
    k = te.reduce_axis((0, n))
    fold = te.comm_reducer(lambda x, y: step(x) + y, lambda dtype: tir.const(1, dtype))
    return te.compute((64,), lambda i: fold((i * 0).astype(dtype), axis=k))

def kernel(arrange=lambda stage, axis: None, target="c", **options):
    '''A function of the number of steps.'''
    T = scrambled(n := te.var("n", "int64"), **options)
    B = te.compute((64,), lambda i: T[63 - i])
    s = te.create_schedule(B.op)
    for X in (T, B):
        arrange(s[X], X.op.axis[0])
    return called(tex.build(s, [n, B], target, name="f"), B.dtype, target)

def called(module, dtype="uint32", target="c"):
    def call(steps):
        module(steps, out := tex.nd.empty((64,), dtype, tex.device(target)))
        return out.numpy()
    call.module = module
    return call

def imported(text):
    B = te.compute((1,), lambda i: tir.call_extern("int32", "f"))
    s = te.create_schedule(B.op)
    s[B].pragma(B.op.axis[0], "import_c", text)
    return tex.build(s, [B])

def in_parallel(stage, axis):
    stage.parallel(axis)

def in_blocks(stage, axis):
    stage.bind(axis, te.thread_axis("blockIdx.x"))

def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)

def interrupt(work, send=ctrl_c, raised=KeyboardInterrupt):
    '''The signal is sent once the main thread has spent some time in the work.'''
    def sender(begun=time.process_time()):
        while time.process_time() < begun + 0.03:
            time.sleep(0.01)
        send()
    thread = start(sender)
    try:
        work()
    except raised:
        return thread.join()
    raise AssertionError

def survives(call):
    for _ in range(2):
        interrupt(lambda: call(FOREVER))
        assert (call(3) == 26).all()

signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def passes(script, folder, **variables):
    """A kernel that is not stopped is ended by the system, after a minute on the processors."""
    limit = "import resource; resource.setrlimit(resource.RLIMIT_CPU, (60, 60))"
    whole = f"{HEAD}{limit}\n{script}\nprint('passed')"
    return test_forks.printed(whole, folder, TEX_NUM_THREADS="3", **variables) == "passed"


@pytest.mark.thorough
def test_ctrl_c_ends_a_kernel_a_timing_and_the_emulator(tmp_path):
    script = """
for call in (serial := kernel(), kernel(in_parallel), kernel(in_blocks, "cuda")):
    survives(call)
for steps, number in ((FOREVER, 1), (1, FOREVER)):
    interrupt(lambda: serial.module.time_evaluator("f", tex.cpu(), number)(steps, np.empty(64, "uint32")))
"""
    assert passes(script, tmp_path)


@pytest.mark.thorough
def test_pythons_handlers_run_as_they_would_in_python(tmp_path):
    script = """
import _thread
flag, out, call = np.zeros(1, "int32"), np.zeros(1, "int32"), kernel(in_parallel)
waiting = imported(f"static int f() {{ while (!*(volatile int *){flag.ctypes.data}) continue; return 7; }}")

def handler(*_):
    flag[0] = call(3)[0]
signal.signal(signal.SIGINT, handler)
threading.Timer(0.05, ctrl_c).start()
waiting(out)
assert (flag, out) == (26, 7)

flag[0] = out[0] = 0
signal.signal(signal.SIGINT, signal.SIG_IGN)
start(lambda: (time.sleep(0.05), ctrl_c(), time.sleep(0.2), flag.fill(1)))
waiting(out)
assert out == 7

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
interrupt(lambda: call(FOREVER), lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit)
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt(lambda: call(FOREVER), _thread.interrupt_main)

flag[0] = out[0] = 0
other = start(lambda: waiting(out))
interrupt(lambda: call(FOREVER))
assert other.is_alive()
flag[0] = 1
other.join()
assert out == 7
"""
    assert passes(script, tmp_path)


CASES = {
    "a worker's long chunk": """
for long_one in range(4):
    n = te.var("n", "int64")
    fold = te.comm_reducer(lambda x, y: x * x + 1 + y, lambda dtype: tir.const(1, dtype))
    steps = lambda i: te.reduce_axis((0, te.if_then_else(i == 2 * long_one, n, 3)))
    B = te.compute((64,), lambda i: fold(tir.const(0, "uint32"), axis=steps(i)))
    s = te.create_schedule(B.op)
    s[B].parallel(B.op.axis[0])
    survives(called(tex.build(s, [n, B])))
""",
    "the math library": """
call = kernel(step=lambda x: te.fmod((x + 1) * 1e300, 3.1), dtype="float64")
interrupt(lambda: call(FOREVER))
""",
    "barriers": """
n = te.var("n", "int64")
k, j = te.reduce_axis((0, n)), te.reduce_axis((0, 32))
A = te.compute((32,), lambda i: i.astype("uint32"))
B = te.compute((64,), lambda i: te.sum(A[j] * (k < 1).astype("uint32"), axis=[k, j]))
s = te.create_schedule(B.op)
outer, inner = s[B].split(B.op.axis[0], 32)
s[B].bind(outer, te.thread_axis("blockIdx.x"))
s[B].bind(inner, thread := te.thread_axis("threadIdx.x"))
s[A].compute_at(s[B], k)
s[A].set_scope("shared")
s[A].bind(A.op.axis[0], thread)
call = called(module := tex.build(s, [n, B], "cuda"), target="cuda")
assert module.imported_modules[0].kernels[0].has_barrier
for _ in range(3):
    interrupt(lambda: call(FOREVER))
    assert (call(3) == 496).all()
signal.signal(signal.SIGINT, lambda *_: call(3))
interrupt(lambda: call(FOREVER), raised=tex.TexError)
""",
    "scratch memory": """
n, m = te.var("n", "int64"), te.var("m")
k = te.reduce_axis((0, n))
A = te.placeholder((m,), "uint32")
T = te.compute((m,), lambda j: A[j] + 1)
U = te.compute((4, m), lambda i, j: T[j] + i)
fold = te.comm_reducer(lambda x, y: x * x + y, lambda dtype: tir.const(1, dtype))
B = te.compute((4,), lambda i: fold(U[i, k % m], axis=k))
a, b = np.ones(1 << 21, "uint32"), np.empty(4, "uint32")
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
for arrange in (lambda *_: None, in_parallel):
    s = te.create_schedule(B.op)
    s[U].compute_at(s[B], B.op.axis[0])
    arrange(s[B], B.op.axis[0])
    module, before = tex.build(s, [n, A, B]), resident()
    for _ in range(12):
        interrupt(lambda: module(FOREVER, a, b))
    assert resident() - before < 6 * a.nbytes
""",
    "a model, an export and a packed function": """
X = te.placeholder((1,), "uint32", name="x")
k = te.reduce_axis((0, 2_000_000_000))
fold = te.comm_reducer(lambda x, y: x * x + y, lambda dtype: tir.const(1, dtype))
model = tex.Graph([X], [te.compute((4096,), lambda i: fold(X[0] + i, axis=k))]).compile()
for _ in range(2):
    interrupt(lambda: model(np.ones(1, "uint32")))
(call := kernel(in_parallel)).module.export_library("f.so")
survives(called(tex.runtime.load_module("f.so")))
tex.register_func("outer", lambda out: call(FOREVER))
B = te.extern((1,), [], lambda ins, outs: tir.call_packed("outer", outs[0]), dtype="int32")
outer = tex.build(te.create_schedule(B.op), [B])
interrupt(lambda: outer(np.empty(1, "int32")))
""",
    "a custom operator": """
open("spin.c", "w").write('''
int Spin(int n, void **params, int *ndims, long **shapes, const char **dtypes, void *stream, void *extra) {
  while (*(volatile int *)params[0]) continue;
  return *(int *)params[1] = 7, 0;
}''')
spin = tex.Custom("spin.c:Spin", lambda x: x, lambda x: x)
assert spin(np.zeros(1, "int32")) == 7
interrupt(lambda: spin(np.ones(1, "int32")))
assert spin(np.zeros(1, "int32")) == 7
""",
    "code that takes a lock runs to its end": """
flag = np.zeros(1, "int32")
module = imported(f'''#include <pthread.h>
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int f() {{
  if (pthread_mutex_trylock(&lock)) return 0;
  while (!*(volatile int *){flag.ctypes.data}) continue;
  return pthread_mutex_unlock(&lock), 7;
}}''')
module.export_library("locked.so")
for each in (module, tex.runtime.load_module("locked.so")):
    flag[0], out = 0, np.zeros(1, "int32")
    interrupt(lambda: each(out), lambda: (ctrl_c(), time.sleep(0.3), flag.fill(1)))
    assert out == 7
""",
    "a forked child": """
survives(call := kernel(in_parallel))
assert in_child(lambda: survives(call) or True)
results = []
start(lambda: results.append(in_child(lambda: survives(call) or True))).join()
assert results == [True]
""",
    "the modes of floating point": """
import ctypes
fenv = ctypes.CDLL(None)
call = kernel()
fenv.fesetround(0x400 if os.uname().machine == "x86_64" else 0x800000)  # downwards
tenth = np.float64(1) / np.float64(10)
interrupt(lambda: call(FOREVER))
assert np.float64(1) / np.float64(10) == tenth and not signal.pthread_sigmask(signal.SIG_BLOCK, [])
""",
}


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("case", CASES)
def test_ctrl_c_with(case, tmp_path):
    assert passes(CASES[case], tmp_path)


@pytest.mark.thorough
def test_a_thread_stands_in_where_the_system_has_no_timers(tmp_path):
    script = "survives(call := kernel(in_parallel))\nassert in_child(lambda: survives(call) or True)"
    assert passes(script, tmp_path, TEX_CC="cc -DTEX_NO_TIMERS")


@pytest.mark.thorough
def test_jupyters_interrupt_ends_a_cell():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    try:
        client.execute_interactive(f"{test_forks.HEAD}{HEAD}call = kernel(in_parallel)")
        for _ in range(2):
            cell = client.execute("print('begun', flush=True); call(FOREVER)", stop_on_error=False)
            while client.get_iopub_msg(timeout=60)["content"].get("text", "").strip() != "begun":
                continue
            time.sleep(0.2)
            manager.interrupt_kernel()
            reply = client.get_shell_msg(timeout=60)
            assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (cell, "KeyboardInterrupt")
        assert client.execute_interactive("assert call(3)[0] == 26", timeout=60)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_library_that_c_calls_installs_no_handler(tmp_path):
    build().export_library(tmp_path / "affine.so")
    count = """
    struct sigaction found;
    for (int n = 1; n < 32; ++n)
      if (!sigaction(n, 0, &found) && found.sa_handler != SIG_DFL && found.sa_handler != SIG_IGN) printf("%d", n);
    """
    program = c_program(tmp_path, ["affine.h", "signal.h"], CALL_AFFINE + count, [tmp_path / "affine.so"])
    assert run(program, TEX_NUM_THREADS="3") == "1 153\n"

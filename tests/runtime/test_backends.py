"""The device back ends, on kernels written by hand."""

import gc
import os
import shutil
import subprocess
import sys
import textwrap
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tex
from tests.support import ROOT
from tex import te
from tex.errors import DeviceError, TargetError, TexWarning, ToolchainError
from tex.runtime.backends import opencl
from tex.runtime.backends.cuda import compiler, devices
from tex.runtime.devices.backend import KernelInfo

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
ONE = (1, 1, 1)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each kernel is written once, in words that `load` spells in either language.
CUDA_WORDS = {
    "KERNEL": 'extern "C" __global__ void',
    "GLOBAL": "",
    "SHARED_POINTER": "",
    "SHARED": "__shared__",
    "BARRIER": "__syncthreads()",
    "DYNAMIC_PARAMETER": "",
    "DYNAMIC_DECLARATION": "extern __shared__ __align__(16) unsigned char tex_shared[];",
    "INT64": "long long",
}
OPENCL_WORDS = {
    "KERNEL": "__kernel void",
    "GLOBAL": "__global",
    "SHARED_POINTER": "__local",
    "SHARED": "__local",
    "BARRIER": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    "DYNAMIC_PARAMETER": ", __local ulong *tex_shared",
    "DYNAMIC_DECLARATION": "",
    "INT64": "long",
}
QUERIES = {"threadIdx": "local_id", "blockIdx": "group_id", "blockDim": "local_size", "gridDim": "num_groups"}
for cuda_name, query in QUERIES.items():
    OPENCL_WORDS |= {f"{cuda_name}.{axis}": f"get_{query}({i})" for i, axis in enumerate("xyz")}

SCALE = """
KERNEL k(GLOBAL const float *__restrict__ A, GLOBAL float *__restrict__ C, INT64 n, float alpha) {
  const int i = blockIdx.x * 64 + threadIdx.x;
  if (i < n) C[i] = alpha * A[i];
}"""

ROW_SUMS = """
KERNEL k(GLOBAL const int *A, GLOBAL int *C) {
  SHARED int partial[1024];
  const int t = threadIdx.x;
  partial[t] = A[blockIdx.x * blockDim.x + t];
  for (int step = 512; step; step /= 2) {
    BARRIER;
    if (t < step && t + step < blockDim.x) partial[t] += partial[t + step];
  }
  if (t == 0) C[blockIdx.x] = partial[0];
}"""

WIDEN = """#include <cuda_fp16.h>
KERNEL k(const half *A, float *C, half last) {
  C[blockIdx.x] = __half2float(blockIdx.x + 1 < gridDim.x ? A[blockIdx.x] : last);
}"""


def spell(text, words=CUDA_WORDS):
    for word, spelling in words.items():
        text = text.replace(word, spelling)
    return text


def load(device, text, *params):
    """The kernel `k` as a function of a grid, a block and NumPy values. It returns the arrays as it left them."""
    info = KernelInfo("k", params, "BARRIER" in text, "DYNAMIC" in text, stage="Out")
    program = device.load(spell(text, OPENCL_WORDS if isinstance(device, opencl._Device) else CUDA_WORDS), [info])

    def run(grid, block, *values, shared_bytes=0):
        handles = {i: device.allocate(v.nbytes) for i, v in enumerate(values) if isinstance(v, np.ndarray)}
        results = [np.empty_like(values[i]) for i in handles]
        for i, handle in handles.items():
            device.upload(handle, values[i])
        args = [(np.uint64(handles[i]) if i in handles else v).tobytes() for i, v in enumerate(values)]
        run.seconds = device.time(lambda: program.launch(info, grid, block, shared_bytes, args))
        for handle, result in zip(handles.values(), results, strict=True):
            device.download(handle, result)
            device.free(handle)
        return results

    return run


def check_row_sums(run, rows, threads):
    a = np.random.default_rng(rows).integers(-99, 99, (rows, threads), "int32")
    _, c = run((rows, 1, 1), (threads, 1, 1), a, np.full(rows, -1, "int32"))
    np.testing.assert_array_equal(c, a.sum(axis=1))


def run_script(script, **environment):
    """Run Python in a new process that has this module's names, and return what it printed."""
    prelude = f"import runpy; globals().update(runpy.run_path({__file__!r}))\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def open_backend(kind, monkeypatch):
    if kind == "opencl":
        try:
            with warnings.catch_warnings(action="ignore", category=TexWarning):
                return opencl.open_device(0)
        except DeviceError as error:
            pytest.skip(error.what)
    monkeypatch.setenv("TEX_CUDA", "emulate" if kind == "emulator" else "gpu")
    if not devices.exists(0):
        pytest.skip("there is no GPU")
    return devices.open_device(0)


@pytest.fixture(params=["opencl", "emulator", GPU])
def device(request, monkeypatch):
    return open_backend(request.param, monkeypatch)


@pytest.fixture(params=["emulator", GPU])
def cuda(request, monkeypatch):
    return open_backend(request.param, monkeypatch)


@pytest.fixture
def emulator(monkeypatch):
    return open_backend("emulator", monkeypatch)


@pytest.fixture
def opencl_device(monkeypatch):
    return open_backend("opencl", monkeypatch)


# ---- Every back end ----


@pytest.mark.parametrize("n", [1, 64, 1001])
def test_a_guarded_kernel_writes_every_element(device, n):
    run = load(device, SCALE, "pointer", "pointer", "int64", "float32")
    a = np.random.default_rng(0).random(n, "float32")
    a.flags.writeable = False
    _, c = run((-(-n // 64), 1, 1), (64, 1, 1), a, np.full_like(a, np.nan), np.int64(n), np.float32(3))
    np.testing.assert_array_equal(c, 3 * a)
    assert 0 < run.seconds < 30


def test_scalars_of_mixed_widths_arrive_intact(device):
    text = """KERNEL k(unsigned char a, GLOBAL INT64 *C, short b, INT64 c, unsigned char d, float e, int f) {
      C[0] = a, C[1] = b, C[2] = c, C[3] = d, C[4] = (INT64)e, C[5] = f;
    }"""
    a, *rest = np.uint8(200), np.int16(-300), np.int64(-(2**40)), np.uint8(7), np.float32(1e6), np.int32(-5)
    run = load(device, text, "uint8", "pointer", *(value.dtype.name for value in rest))
    (c,) = run(ONE, ONE, a, np.zeros(6, "int64"), *rest)
    assert c.tolist() == [a, *rest]


@pytest.mark.parametrize("barrier", ["", "BARRIER;"])
def test_every_thread_has_its_own_place_in_three_dimensions(device, barrier):
    text = f"""KERNEL k(GLOBAL int *C) {{
      {barrier}
      const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      const int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      C[i] += i;
    }}"""
    (c,) = load(device, text, "pointer")((2, 3, 5), (7, 4, 3), np.ones(2520, "int32"))
    np.testing.assert_array_equal(c, np.arange(2520) + 1)


@pytest.mark.parametrize("threads", [1, 37, 1024])
def test_barriers_order_shared_memory(device, threads):
    check_row_sums(load(device, ROW_SUMS, "pointer", "pointer"), 77, min(threads, device.limits.threads))


def test_barriers_order_global_memory(device):
    text = """KERNEL k(GLOBAL int *__restrict__ A, GLOBAL int *__restrict__ C) {
      A[threadIdx.x] = 0;
      const int before = A[threadIdx.x];
      BARRIER;
      A[threadIdx.x ^ 1] = threadIdx.x;
      BARRIER;
      C[threadIdx.x] = A[threadIdx.x] + before;
    }"""
    _, c = load(device, text, "pointer", "pointer")(ONE, (8, 1, 1), np.ones(8, "int32"), np.ones(8, "int32"))
    np.testing.assert_array_equal(c, np.arange(8) ^ 1)


@pytest.mark.parametrize("nbytes", [0, 400, 100 << 10, 1 << 30])
def test_dynamic_shared_memory_goes_up_to_the_limit(device, nbytes):
    text = """KERNEL k(GLOBAL int *A, int n DYNAMIC_PARAMETER) {
      SHARED int offsets[32];
      DYNAMIC_DECLARATION
      SHARED_POINTER int *staged = (SHARED_POINTER int *)tex_shared;
      offsets[threadIdx.x] = 1;
      for (int i = threadIdx.x; i < n; i += 32) staged[i] = A[i];
      BARRIER;
      for (int i = threadIdx.x; i < n; i += 32) A[i] = staged[n - 1 - i] + offsets[31 - threadIdx.x];
    }"""
    n = min(nbytes, device.limits.shared_bytes - 128) // 4
    a = np.arange(n + 1, dtype="int32")
    (c,) = load(device, text, "pointer", "int32")(ONE, (32, 1, 1), a, np.int32(n), shared_bytes=4 * n)
    np.testing.assert_array_equal(c[:n], a[:n][::-1] + 1)


def test_threads_may_share_a_program(device):
    run = load(device, ROW_SUMS, "pointer", "pointer")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: check_row_sums(run, rows, 32), range(1, 100)))


def test_a_program_may_be_dropped_by_another_thread(device, capfd):
    held = [load(device, ROW_SUMS, "pointer", "pointer")]
    check_row_sums(held[0], 3, 32)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (held.clear(), gc.collect())).result()
    device.synchronize()
    assert capfd.readouterr().err == ""


def test_empty_allocations_have_distinct_handles(device):
    handles = {device.allocate(0), device.allocate(0)}
    assert len(handles - {0}) == 2
    for handle in handles:
        device.free(handle)


@pytest.mark.parametrize("nbytes", [1 << 55, 1 << 70])
def test_an_impossible_allocation_is_refused(device, nbytes):
    with pytest.raises(DeviceError, match=f"cannot allocate {nbytes:,} bytes"):
        device.allocate(nbytes)


def test_a_compile_error_quotes_the_compiler(device):
    with pytest.raises(ToolchainError, match="misspelt"):
        load(device, "KERNEL k(GLOBAL int *C) { *C = misspelt; }", "pointer")


@pytest.mark.parametrize("kind", ["opencl", GPU])
@pytest.mark.thorough
def test_a_forked_child_is_refused_and_exits_cleanly(kind, monkeypatch):
    open_backend(kind, monkeypatch)
    printed = run_script(f"""
        warnings.simplefilter("ignore")
        device = open_backend({kind!r}, pytest.MonkeyPatch())
        run, handle = load(device, ROW_SUMS, "pointer", "pointer"), device.allocate(8)
        if os.fork() == 0:
            device.free(handle)
            with pytest.raises(DeviceError, match="forked"):
                check_row_sums(run, 3, 32)
            del run
            gc.collect()
            sys.exit()
        print(os.wait()[1])
        check_row_sums(run, 3, 32)
    """)
    assert printed == "0\n"


# ---- CUDA's vocabulary ----


def test_every_half_widens_exactly(cuda):
    a = np.arange(1 << 16, dtype="uint16").view("float16")
    run = load(cuda, WIDEN, "pointer", "pointer", "float16")
    _, c = run((a.size + 1, 1, 1), ONE, a, np.zeros(a.size + 1, "float32"), np.float16(2.5))
    np.testing.assert_array_equal(c, np.append(a, np.float16(2.5)).astype("float32"))


@pytest.mark.parametrize(("c_type", "dtype"), [("float", "float32"), ("double", "float64")])
def test_narrowing_to_half_rounds_ties_to_even(cuda, c_type, dtype):
    text = f"""#include <cuda_fp16.h>
    KERNEL k(const {c_type} *A, half *C) {{ C[blockIdx.x] = __{c_type}2half(A[blockIdx.x]); }}"""
    exact = np.append(np.arange(0x7C00, dtype="uint16").view("float16").astype(dtype), 65536).astype(dtype)
    ties = (exact[1:] + exact[:-1]) / 2
    a = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.inf, np.nan]], dtype=dtype)
    a = np.concatenate([a, -a])
    _, c = load(cuda, text, "pointer", "pointer")((a.size, 1, 1), ONE, a, np.zeros(a.size, "float16"))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(c, a.astype("float16"))


@pytest.mark.parametrize(("c_type", "suffix", "dtype"), [("float", "f", "float32"), ("double", "", "float64")])
def test_the_math_functions_agree_with_numpy(cuda, c_type, suffix, dtype):
    unary = "exp exp2 log log2 log10 log1p sqrt tanh sin cos tan sinh cosh floor ceil rint trunc fabs"
    cases = {f"{name}{suffix}(x)": getattr(np, name)(0.75) for name in unary.split()}
    cases |= {f"a{f}{suffix}(x)": getattr(np, f"arc{f}")(0.75) for f in ("sin", "cos", "tan", "sinh", "tanh")}
    binary = {"pow": np.power, "atan2": np.arctan2, "hypot": np.hypot, "copysign": np.copysign, "fmod": np.fmod}
    cases |= {f"{name}{suffix}(x, -x / 3)": f(0.75, -0.25) for name, f in binary.items()}
    cases |= {f"rsqrt{suffix}(x)": 0.75**-0.5, f"exp10{suffix}(x)": 10**0.75, f"erf{suffix}(x)": 0.7111556336535151}
    cases |= {f"acosh{suffix}(1 + x)": np.arccosh(1.75), "min(-1, 2) + max(1LL, 5LL) + min(3u, 4u)": 7}
    cases |= {"__popc(7u) + __popcll(~0ull)": 67, "__int_as_float(0x7f800000)": np.inf, "__longlong_as_double(0)": 0}
    body = "".join(f"C[{i}] = {call};\n" for i, call in enumerate(cases))
    run = load(cuda, f"KERNEL k({c_type} *C, {c_type} x) {{ {body} }}", "pointer", dtype)
    (c,) = run(ONE, ONE, np.full(len(cases), np.nan, dtype), np.dtype(dtype).type(0.75))
    np.testing.assert_allclose(c, list(cases.values()), rtol=8 * np.finfo(dtype).eps)


# ---- The emulator ----


@pytest.mark.parametrize(
    "body",
    [
        "if (threadIdx.x == 0) return;\nBARRIER;",
        "if (threadIdx.x == 7 && blockIdx.x == 40) return;\nBARRIER;",
        "if (threadIdx.x < 4) BARRIER;\nelse BARRIER;",
        "for (int i = 0; i <= threadIdx.x; ++i)\nBARRIER;",
    ],
)
def test_a_divergent_barrier_is_an_error(emulator, body):
    with pytest.raises(DeviceError, match=r"(?s)only some threads .* in k \(stage Out\).* line 2 "):
        load(emulator, f"KERNEL k() {{ {body} }}")((50, 1, 1), (8, 1, 1))
    check_row_sums(load(emulator, ROW_SUMS, "pointer", "pointer"), 50, 8)


@linux_only
@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("S[t] = t; C[t] = S[7 - t];", r"\(4, 0, 0\) writes what thread \(3, 0, 0\) reads"),
        ("S[t / 2] = t; BARRIER; C[t] = S[0];", r"\(0, 0, 0\) writes what thread \(1, 0, 0\) writes"),
        ("S[t] = t; BARRIER; C[t] = S[0]; S[t] = 0;", r"\(0, 0, 0\) writes what thread \(1, 0, 0\) reads"),
        (
            "DYNAMIC_DECLARATION tex_shared[t] = t; BARRIER; C[t] = tex_shared[7]; if (t == 7) tex_shared[7] = 0;",
            r"\(7, 0, 0\) writes what thread \(0, 0, 0\) reads",
        ),
    ],
)
def test_a_race_for_shared_memory_is_an_error_on_request(emulator, monkeypatch, body, why):
    monkeypatch.setenv("TEX_CUDA_RACES", "1")
    run = load(emulator, f"KERNEL k(int *C) {{ SHARED int S[8]; const int t = threadIdx.x; {body} }}", "pointer")
    with pytest.raises(DeviceError, match=rf"(?s)race for shared memory in k \(stage Out\).*{why}"):
        run(ONE, (8, 1, 1), np.zeros(8, "int32"), shared_bytes=8)
    run((50, 1, 1), ONE, np.zeros(8, "int32"), shared_bytes=8)  # nor does a block race with the one before it
    check_row_sums(load(emulator, ROW_SUMS, "pointer", "pointer"), 50, 100)


def test_each_fiber_has_room_for_64_kb(emulator):
    text = """KERNEL k(int *C) {
      volatile int own[16384];
      for (int i = 0; i < 16384; ++i) own[i] = threadIdx.x;
      BARRIER;
      for (int i = 0; i < 16384; ++i) C[threadIdx.x] += own[i];
    }"""
    (c,) = load(emulator, text, "pointer")(ONE, (1024, 1, 1), np.zeros(1024, "int32"))
    np.testing.assert_array_equal(c, 16384 * np.arange(1024))


def test_the_c_librarys_names_are_free_for_variables(emulator):
    names = ["linux", "unix", "errno", "NAN", "M_PI", "NULL", "EOF", "I", "y1", "size_t", "block", "args", "barrier"]
    text = f"KERNEL k(int *C) {{ int {', '.join(f'{name} = 1' for name in names)}; *C = {' + '.join(names)}; }}"
    assert load(emulator, text, "pointer")(ONE, ONE, np.zeros(1, "int32")) == [len(names)]


def test_emulated_memory_is_aligned_as_on_a_gpu(emulator):
    for handle in [emulator.allocate(nbytes) for nbytes in range(20)]:
        assert handle % 256 == 0
        emulator.free(handle)


@linux_only
@pytest.mark.thorough
def test_loading_and_unloading_programs_takes_no_memory():
    printed = run_script(
        """
        for turn in range(300):
            run = load(devices.open_device(0), ROW_SUMS, "pointer", "pointer")
            with ThreadPoolExecutor(1) as pool:
                pool.submit(check_row_sums, run, 40, 256).result()
            del run
            gc.collect(0)
            if turn in (99, 299):
                gc.collect()
                print(open("/proc/self/statm").read().split()[1], open("/proc/self/maps").read().count(".so"))
        """,
        TEX_CUDA="emulate",
    )
    pages, libraries, later_pages, later_libraries = map(int, printed.split())
    assert later_libraries == libraries
    assert later_pages - pages < 1024


@pytest.mark.thorough
def test_the_portable_fibers_give_the_same_sums():
    script = """
        for threads in (1, 37):
            check_row_sums(load(devices.open_device(0), ROW_SUMS, "pointer", "pointer"), 9, threads)
    """
    run_script(script, TEX_CUDA="emulate", TEX_CC="cc -DTEX_UCONTEXT")


# ---- Choosing a device ----


def test_without_a_gpu_auto_emulates_and_warns_once():
    script = """
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert not devices.exists(0) and devices.real_device(0) is None and not caught
            assert devices.open_device(0) is devices.open_device(0) and devices.open_device(0).emulated
        assert ["TEX_CUDA=emulate" in str(warning.message) for warning in caught] == [True]
        os.environ["TEX_CUDA"] = "gpu"
        with pytest.raises(DeviceError, match="no GPU was found"):
            devices.open_device(0)
    """
    run_script(script, TEX_CUDA="auto", CUDA_VISIBLE_DEVICES="")


def test_the_emulator_exists_when_it_is_asked_for(emulator):
    assert (devices.exists(0), devices.exists(1), devices.real_device(0)) == (True, False, None)
    assert emulator.compute_version == "8.0"
    with pytest.raises(DeviceError, match="no CUDA device 1"):
        devices.open_device(1)


def test_a_misspelt_setting_gets_a_suggestion(monkeypatch):
    monkeypatch.setenv("TEX_CUDA", "emulat")
    with pytest.raises(DeviceError, match="did you mean 'emulate'"):
        devices.open_device(0)


def test_a_missing_pyopencl_is_named():
    run_script(r"""
        sys.modules["pyopencl"] = None
        with pytest.raises(DeviceError, match=r"pip install .*\[opencl\]"):
            opencl.open_device(0)
    """)


def test_a_broken_opencl_device_is_passed_over(opencl_device, monkeypatch):
    driver = opencl._Driver(opencl._driver().cl)
    driver._untried = [opencl_device._device] * 2
    build, outcomes = opencl._Device._build, iter(["not OpenCL", opencl._PROBE])
    monkeypatch.setattr(opencl._Device, "_build", lambda self, _: build(self, next(outcomes)))
    with pytest.warns(TexWarning, match="does not work"):
        assert driver.open(0).name == opencl_device.name
    with pytest.raises(DeviceError, match=r"(?s)no OpenCL device 1.*does not work"):
        driver.open(1)


def test_an_opencl_device_offers_only_the_local_memory_that_a_launch_can_have(opencl_device, monkeypatch):
    cl, stated = opencl._driver().cl, 16 << 10
    memory, sizes = cl.LocalMemory, []

    def as_nvidia(nbytes):
        sizes.append(nbytes)
        if nbytes + 8 + 12 > stated:  # the probe's own, and the driver's
            raise cl.Error("OUT_OF_RESOURCES")
        return memory(nbytes)

    monkeypatch.setattr(cl, "LocalMemory", as_nvidia)
    monkeypatch.setattr(cl.Device, "local_mem_size", stated)
    monkeypatch.setattr(cl.Device, "local_mem_type", cl.device_local_mem_type.LOCAL)
    assert opencl._Device(opencl._driver(), opencl_device._device).limits.shared_bytes == stated - 32 == sizes[-1] + 8


def test_opencl_times_on_apples_processors_are_in_ticks(opencl_device, monkeypatch):
    cl = opencl._driver().cl
    monkeypatch.setattr(cl.Platform, "name", "Apple")
    monkeypatch.setattr(cl.Device, "vendor", "Apple")
    monkeypatch.setattr(cl.Event, "profile", types.SimpleNamespace(start=0, end=24_000))
    run = load(opencl._Device(opencl._driver(), opencl_device._device), "KERNEL k(int n) {}", "int32")
    run(ONE, ONE, np.int32(0))
    assert run.seconds == pytest.approx(1e-3)


def test_a_block_too_large_for_an_opencl_kernel_is_explained(opencl_device):
    with pytest.raises(DeviceError, match=r"stage Out has \d+ threads in a block"):
        load(opencl_device, "KERNEL k(int n) {}", "int32")(ONE, (opencl_device.limits.threads, 2, 1), np.int32(0))


# ---- The CUDA compilers ----


@pytest.fixture(params=["NVRTC", "nvcc"])
def _each_compiler(request, monkeypatch):
    if not (any(compiler._nvrtcs()) if request.param == "NVRTC" else shutil.which("nvcc")):
        pytest.skip(f"no {request.param}")
    if request.param == "nvcc":
        monkeypatch.setattr(compiler, "_nvrtcs", tuple)


@pytest.mark.usefixtures("_each_compiler")
@pytest.mark.thorough
def test_cuda_with_halves_compiles_without_a_gpu():
    assert compiler.available()
    assert compiler.cubin(spell(WIDEN), 90).startswith(b"\x7fELF")
    assert ".target sm_80" in compiler.ptx(spell(WIDEN), 80)


@pytest.mark.usefixtures("_each_compiler")
def test_an_old_architecture_is_raised_and_an_unknown_one_refused():
    with pytest.warns(TexWarning, match="cannot compile for sm_20"):
        assert "\0" not in compiler.ptx(spell(SCALE), 20)
    with pytest.raises(TargetError, match="sm_999"):
        compiler.cubin(spell(SCALE), 999)


@pytest.mark.usefixtures("_each_compiler")
def test_a_cuda_compile_error_is_quoted():
    with pytest.raises(ToolchainError, match="misspelt"):
        compiler.cubin("__global__ void k() { misspelt(); }", 80)


def test_an_opencl_device_without_float64_says_so(monkeypatch):
    monkeypatch.setattr("pyopencl.Device.extensions", "cl_khr_byte_addressable_store")
    A = te.placeholder((4,), name="A")
    B = te.compute((4,), lambda i: te.exp(A[i].astype("float64")).astype("float32"), name="B")
    with pytest.raises(DeviceError, match="cannot compute in float64"):
        tex.jit([A], [B], "opencl")(np.ones(4, "float32"))

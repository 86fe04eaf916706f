"""HIP and HLSL give NumPy's numbers. HIP also compiles for AMD's processors."""

import math
import shutil
import subprocess

import numpy as np
import pytest

import tex
from tests.support.running import check, numbers, refused
from tex import te, topi

on_both = pytest.mark.parametrize("target", ["hip", "hlsl"])

# As much of ROCm's header as the kernels here use, in terms of the compiler's own built-ins.
HIP_RUNTIME = """
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(n) __attribute__((amdgpu_flat_work_group_size(1, n)))
#define INDEX(of) dim3{__builtin_amdgcn_##of##_id_x(), __builtin_amdgcn_##of##_id_y(), __builtin_amdgcn_##of##_id_z()}
#define threadIdx INDEX(workitem)
#define blockIdx INDEX(workgroup)
#define __syncthreads __builtin_amdgcn_s_barrier
#define __int_as_float(x) __builtin_bit_cast(float, x)
#define expf __builtin_expf
struct dim3 { unsigned x, y, z; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
__device__ inline float __shfl(float x, int lane, int width) {
  const int own = __builtin_amdgcn_mbcnt_hi(-1, __builtin_amdgcn_mbcnt_lo(-1, 0));
  const int source = own / width * width + lane % width;
  return __int_as_float(__builtin_amdgcn_ds_bpermute(source * 4, __builtin_bit_cast(int, x)));
}
__device__ inline float __shfl_down(float x, int n, int width) { return __shfl(x, threadIdx.x + n, width); }
"""


def check_compiles(func, target, folder):
    if target == "hip":
        if not shutil.which("clang"):
            pytest.skip("there is no clang")
        (folder / "hip").mkdir()
        (folder / "hip" / "hip_runtime.h").write_text(HIP_RUNTIME)
        flags = "-x hip --offload-arch=gfx90a --cuda-device-only -nogpuinc -nogpulib -std=c++17 -O1 -S -o - -"
        source = func.imported_modules[0].get_source()
        done = subprocess.run(["clang", f"-I{folder}", *flags.split()], input=source, capture_output=True, text=True)
        assert "amdgcn-amd-amdhsa--gfx90a" in done.stdout, done.stderr
        assert "ds_" in done.stdout  # an instruction on shared memory


@on_both
@pytest.mark.thorough
def test_matmul(target, tmp_path):
    a, b = numbers(70, 33), numbers(33, 92)
    A, B = te.placeholder((te.var("n"), 33), name="in"), te.placeholder(b.shape, name="float4x4")
    C = topi.matmul(A, B)
    check_compiles(check(topi.cuda.schedule_matmul(C), [A, B, C], [a, b], a @ b, target=target), target, tmp_path)


@on_both
@pytest.mark.thorough
def test_conv2d(target, tmp_path):
    x, w = numbers(2, 3, 9, 11), numbers(6, 3, 3, 3)
    X, W = te.placeholder(x.shape), te.placeholder(w.shape)
    Y, want = topi.conv2d_nchw(X, W, 2, 1), topi.testing.conv2d_nchw_python(x, w, 2, 1)
    check_compiles(check(topi.cuda.schedule_conv2d_nchw(Y), [X, W, Y], [x, w], want, target=target), target, tmp_path)


@on_both
@pytest.mark.thorough
def test_softmax(target, tmp_path):
    X, x = te.placeholder((te.var("n"), 600)), numbers(5, 600)
    func = tex.jit(X, topi.nn.softmax(X), target)
    np.testing.assert_allclose(func(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    check_compiles(func.module, target, tmp_path)


def test_the_functions_that_hlsl_lacks_and_a_block_of_any_size():
    x, X = np.float32([-2.5, -0.5, -0.01, 0.02, 1.5, 3]), te.placeholder((te.var("n"),))
    functions = {
        te.round: np.copysign(np.floor(abs(x) + 0.5), x),
        te.asinh: np.arcsinh(x),
        te.erf: list(map(math.erf, x)),
        (lambda a: te.power(a, te.floor(te.abs(a)))): x ** np.floor(abs(x)),
        (lambda a: te.log1p(a * a)): np.log1p(x * x),
        (lambda a: a.astype("int32") % 2 + te.hypot(a, 2)): x.astype("int32") % 2 + np.hypot(x, 2),
    }
    Ys = te.compute(X.shape, lambda i: [f(X[i]) for f in functions])
    s = te.create_schedule(Ys[0].op)
    s[Ys[0]].bind(Ys[0].op.axis[0], te.thread_axis("threadIdx.x"))
    arrays = [tex.nd.array(x, tex.hlsl()) for _ in range(len(Ys) + 1)]
    tex.build(s, [X, *Ys], "hlsl")(*arrays)
    np.testing.assert_allclose([y.numpy() for y in arrays[1:]], list(functions.values()), rtol=1e-4, atol=1e-6)


def test_what_a_target_lacks_is_refused():
    X = te.placeholder((4,), "float64", "X")
    with refused("not-supported", "float64 of X"):
        tex.jit(X, X + 1, "hlsl")
    for name in ("graphcore", "ascend"):
        with refused("not-supported", "toolchain"):
            tex.jit(X, X + 1, name)

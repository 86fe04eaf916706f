"""Custom operators in C, CUDA and Julia."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tex
from tests.support.kernels import floats
from tests.support.running import on_every_target, refused
from tex import te
from tex.contrib import cc

PARAMETERS = "int nparam, void **params, int *ndims, int64_t **shapes, const char **dtypes, void *stream, void *extra"
ADD = f"""
#include <stdint.h>
#include <string.h>
#ifdef __cplusplus
extern "C"
#endif
int Add({PARAMETERS}) {{
  if (nparam != 3 || ndims[2] != 2 || stream || extra) return 1;
  if (strcmp(dtypes[0], "float32")) return 42;
  for (int64_t i = 0; i < shapes[2][0] * shapes[2][1]; ++i)
    ((float *)params[2])[i] = ((float *)params[0])[i] + ((float *)params[1])[i];
  return 0;
}}
"""
ROW_SUMS = f"""
#include <cuda_runtime.h>
#include <cmath>
#include <vector>

template <class T> __global__ void add_row(const T *x, T *sums, int width) {{
  extern __shared__ float parts[];
  parts[threadIdx.x] = threadIdx.x < width ? x[blockIdx.x * width + threadIdx.x] : 0;
  __syncthreads();
  if (threadIdx.x < 16) atomicAdd(&sums[blockIdx.x], parts[threadIdx.x] + parts[31 - threadIdx.x]);
}}

extern "C" int RowSums({PARAMETERS}) {{
  const cudaStream_t queue = static_cast<cudaStream_t>(stream);
  cudaMemsetAsync(params[1], 0, shapes[1][0] * sizeof(float), queue);
  add_row<float><<<dim3(shapes[0][0]), 32, 32 * sizeof(float), queue>>>(
      (float *)params[0], (float *)params[1], shapes[0][1]);
  return cudaGetLastError();
}}
"""
x, y = floats(3, 4), floats(3, 4, seed=1)
X, Y = te.placeholder((3, 4), name="X"), te.placeholder((3, 4), name="Y")


def first(*values):
    return values[0]


@pytest.fixture
def write(tmp_path):
    """Into a folder whose name would trip a shell, a C string, or a careless split."""
    (folder := tmp_path / 'a: "b" $(c)').mkdir()

    def write(name, text):
        (folder / name).write_text(text)
        return folder / name

    return write


def prebuilt(source):
    cc.create_shared(library := source.with_suffix(".so"), [source])
    return library


@pytest.mark.parametrize("suffix", ["c", "cc", "cpp", "so"])
def test_a_function_comes_from_source_or_a_library(suffix, write):
    path = prebuilt(write("add.c", ADD)) if suffix == "so" else write(f"add.{suffix}", ADD)
    op = tex.Custom(f"{path}:Add", first, first, "aot")
    np.testing.assert_array_equal(op(x, y), x + y)
    np.testing.assert_array_equal(op(x.T, y.T), x.T + y.T)


@on_every_target
def test_c_runs_between_other_stages(target, write):
    op = tex.Custom(f"{write('add.c', ADD)}:Add", first, first)
    np.testing.assert_allclose(tex.jit([X, Y], op(X * 2, Y) + 1, target)(x, y), x * 2 + y + 1, atol=1e-6)


@on_every_target
def test_cuda_runs_between_other_stages(target, write):
    op = tex.Custom(f"{write('sums.cu', ROW_SUMS)}:RowSums", lambda a: a[:1], first)
    np.testing.assert_allclose(tex.jit([X], op(X * 2) + 1, target)(x), x.sum(1) * 2 + 1, atol=1e-5)


@pytest.mark.parametrize("is_prebuilt", [False, True])
def test_a_changed_file_makes_a_new_operator(is_prebuilt, write):
    ops = []
    for sign in "+-":
        write("sign.h", f"#define SIGN {sign}")
        source = write("add.c", '#include "sign.h"' + ADD.replace("] + (", "] SIGN ("))
        ops.append(tex.Custom(f"{prebuilt(source) if is_prebuilt else source}:Add", first, first))
    np.testing.assert_array_equal([op(x, y) for op in ops], [x + y, x - y])


def test_a_relative_path_is_settled_at_once(write, monkeypatch):
    monkeypatch.chdir(write("add.c", ADD).parent)
    op = tex.Custom("./add.c:Add", first, first)
    monkeypatch.chdir("..")
    np.testing.assert_array_equal(op(x, y), x + y)


def test_a_failure_has_the_symbol_and_the_code(write):
    with refused("operator-failed", "Add of .* failed with the code 42"):
        tex.Custom(f"{write('add.c', ADD)}:Add", first, first)(x.astype("int32"), y)


@pytest.mark.parametrize(
    ("name", "text", "func", "kind", "words"),
    [
        ("add.c", ADD, "{}", "bad-file", "there is no file"),
        ("add.c", ADD, "{}:", "bad-operator", "path/lib.so:Symbol"),
        ("add.c", ADD, "{}c:Add", "bad-file", r"there is no file .*add\.cc"),
        ("add.c", ADD, "{}:Sum", "unknown-name", 'has no function Sum(.|\n)*extern "C"'),
        ("add.c", ADD + "int AddInit() { return 0; }", "{}:Add", "not-supported", "exports the hook AddInit"),
        ("add.c", "AotExtra *extra;", "{}:Add", "compiler-failed", "add.c does not compile(.|\n)*no AotExtra"),
        ("add.so", ADD, "{}:Add", "bad-file", "cannot load"),
        ("add.jl", "", "{}:Add:", "bad-operator", "file.jl:Module:function"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(name, text, func, kind, words, write):
    with refused(kind, words):
        tex.Custom(func.format(write(name, text)), first, first)


def test_c_takes_no_attributes(write):
    with refused("argument-mismatch", "only tensors or arrays, not 0.5"):
        tex.Custom(f"{write('add.c', ADD)}:Add", first, first)(x, y, 0.5)


def test_a_library_for_a_gpu_is_not_given_emulated_memory(write, monkeypatch):
    monkeypatch.setenv("TEX_CUDA", "emulate")
    library = prebuilt(write("add.c", ADD + "void __cudaRegisterFatBinary(void) {}"))
    with refused("device-unavailable", "needs a real GPU"):
        tex.Custom(f"{library}:Add", first, first)(x, y)
    on_the_cpu = tex.Custom(f"{library}:Add", first, first, reg_info=tex.CustomRegOp().target("CPU").get_op_info())
    np.testing.assert_array_equal(on_the_cpu(x, y), x + y)


@pytest.mark.thorough
def test_an_exported_program_finds_its_c_in_another_process(write, tmp_path):
    op = tex.Custom(f"{write('add.c', ADD)}:Add", first, first)
    tex.jit([X], op(X, X)).module.export_library(tmp_path / "twice.so")
    script = """import sys, numpy as np, tex
tex.runtime.load_module(sys.argv[1])(np.ones((3, 4), "float32"), out := np.empty((3, 4), "float32"))
print(out.sum())"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "twice.so"], text=True) == "24.0\n"


# Julia

MODULE = """
module Ops
const calls = Ref(0)
multiply(a, b, c) = (println("chatter"); c .= a * b; "ignored")
count(a, n) = (a .= 0; n[] = calls[] += 1)
corners(a, b, positive) = (b .= a[:, 1, :]; positive .= a .> 0)
fail(a, b) = throw(DomainError(-1, "no good"))
leave(a, b) = exit(3)
end
"""


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    (path := tmp_path_factory.mktemp('a: "b" $(c)') / "ops.jl").write_text(MODULE)
    return f"{path}:Ops"


@on_every_target
@pytest.mark.thorough
def test_julia_indexes_as_numpy_does(target, ops):
    op, W = tex.Custom(f"{ops}:multiply", lambda a, b: (a[0], b[1]), first), te.placeholder((4, 5))
    w = floats(4, 5)
    np.testing.assert_allclose(tex.jit([X, W], op(X * 2, W) + 1, target)(x, w), x * 2 @ w + 1, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float64"])
def test_julia_takes_any_dtype_and_several_outputs(dtype, ops):
    a = np.arange(24).reshape(2, 3, 4).astype(dtype)
    corner, positive = tex.Custom(f"{ops}:corners", ((2, 4), first), (first, "bool"), "julia")(a)
    np.testing.assert_array_equal(corner, a[:, 0], strict=True)
    np.testing.assert_array_equal(positive, a > 0, strict=True)


def test_julia_lives_on_through_calls_and_exceptions(ops):
    count, a = tex.Custom(f"{ops}:count", (), "int32"), x.copy()
    before = count(a)
    for name, words in (("fail", "DomainError(.|\n)*no good"), ("absent", "UndefVarError.*absent")):
        with refused("operator-failed", f"Ops.{name} of(.|\n)*{words}"):
            tex.Custom(f"{ops}:{name}", first, first)(x)
    assert count(a) == before + 1
    np.testing.assert_array_equal(a, x)


@pytest.mark.thorough
def test_julia_starts_again_if_it_ends(ops):
    with refused("operator-failed", "Julia ended"):
        tex.Custom(f"{ops}:leave", first, first)(x)
    assert tex.Custom(f"{ops}:count", (), "int32")(x) == 1


@pytest.mark.thorough
def test_julia_reads_a_changed_file_again(write):
    op = tex.Custom(f"{write('f.jl', 'module M; f(a, b) = (')}:M:f", first, first)
    with refused("operator-failed", "LoadError"):
        op(x)
    for factor in (2, 3):
        write("f.jl", f"module M; f(a, b) = b .= {factor} .* a; end")
        np.testing.assert_array_equal(op(x), x * factor)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_julia(ops):
    count = tex.Custom(f"{ops}:count", (), "int32")
    before = count(x)
    if not (child := os.fork()):
        try:
            os._exit(int(count(x)))
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert count(x) == before + 1


def test_a_jl_file_needs_its_interpreter_and_cannot_be_exported(ops, monkeypatch, tmp_path):
    function = tex.jit([X], tex.Custom(f"{ops}:fail", first, first)(X))
    with refused("not-supported", "cannot be exported, as it runs the Julia operator fail"):
        function.module.export_library(tmp_path / "fail.so")
    monkeypatch.setenv("TEX_JULIA", "no-such-program")
    with refused("missing-compiler", "TEX_JULIA names 'no-such-program'"):
        function(x)

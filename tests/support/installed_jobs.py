"""What test_install.py runs in a clean environment: `python installed_jobs.py main_job`, in an empty folder."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import tex
from tex import te, topi
from tex.cli.main import main


def numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype("float32")


def product():
    A, B = te.placeholder((24, 40), name="A"), te.placeholder((40, 33), name="B")
    return [A, B], topi.matmul(A, B)


def check_product(function):
    np.testing.assert_array_equal(function(a := numbers(24, 40), b := numbers(40, 33)), a @ b)


def check_doubles(module, device):
    a, b = tex.nd.array(numbers(77), device), tex.nd.empty((77,), "float32", device)
    module(a, b)
    np.testing.assert_array_equal(b.numpy(), 2 * numbers(77))


def doubling(target):
    """In parallel and vector loops, or through shared memory and a barrier."""
    A = te.placeholder((77,), name="A")
    B = te.compute(A.shape, lambda i: A[i] * 2, name="B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[0], factor=16)
    if target == "c":
        s[B].parallel(outer)
        s[B].vectorize(inner)
    else:
        s[B].bind(outer, te.thread_axis("blockIdx.x"))
        s[B].bind(inner, te.thread_axis("threadIdx.x"))
        s[s.cache_read(A, "shared", [B])].compute_at(s[B], outer)
    return tex.build(s, [A, B], target, name="twice")


def doctor():
    printed = subprocess.check_output([Path(sys.executable).with_name("tex"), "doctor", "--json"])
    return {part: {x["name"]: x for x in json.loads(printed)[part]} for part in ("compilers", "extras")}


def main_job():
    assert Path(tex.__file__).is_relative_to(sys.prefix)
    os.environ["TEX_CUDA"] = "emulate"
    check_doubles(module := doubling("c"), tex.cpu())
    check_doubles(doubling("cuda"), tex.cuda())
    check_product(tex.jit(*product()))
    module.export_library("twice.so")
    check_doubles(tex.runtime.load_module("twice.so"), tex.cpu())
    assert doctor()["compilers"]["C"]["found"]


NEGATE = """
#include <stdint.h>
int Negate(int count, void **params, int *ndims, int64_t **shapes, const char **dtypes, void *stream, void *extra) {
  for (int64_t i = 0; i < shapes[0][0]; ++i) ((float *)params[1])[i] = -((float *)params[0])[i];
  return 0;
}
"""
CLIENT = """
#include <assert.h>
#include <stdio.h>
#include "twice.h"
int main(void) {
  float a[77] = {21}, b[77] = {0};
  assert(!tex_twice(a, b));
  printf("%g", b[0]);
}
"""


def all_that_compiles():
    assert not any(map(shutil.which, ("cc", "gcc", "clang", "c++", "g++", "ld", "ar", "as")))
    main_job()
    assert all("zig" in doctor()["compilers"][x]["detail"] for x in ("C", "C++", "LLVM IR"))

    X, W = te.placeholder((1, 8, 10, 10)), te.placeholder((16, 8, 3, 3))
    x, w = numbers(1, 8, 10, 10), numbers(16, 8, 3, 3)
    got = tex.jit([X, W], topi.nn.conv2d(X, W, 1, 1, 1))(x, w)
    np.testing.assert_allclose(got, topi.testing.conv2d_nchw_python(x, w, 1, 1), atol=1e-3)

    module = doubling("c")
    module.export_library(
        "twice.tar", instruction_sets=["sse", "avx2", "avx512"] if os.uname().machine == "x86_64" else None
    )
    check_doubles(tex.runtime.load_module("twice.tar"), tex.cpu())
    module.save("twice.o")
    Path("client.c").write_text(CLIENT)
    tex.contrib.cc.create_executable("client", ["client.c", "twice.o"])
    assert subprocess.check_output("./client") == b"42"

    (A, B), C = product()
    tex.Graph([A], [C], {B: numbers(40, 33)}).compile().export_library("model.so")
    check_product(lambda a, _: tex.runtime.load_module("model.so")(a))

    Path("negate.c").write_text(NEGATE)
    np.testing.assert_array_equal(tex.Custom("negate.c:Negate", lambda x: x, lambda x: x)(numbers(5)), -numbers(5))

    X = te.placeholder((77,))
    Y = te.compute(X.shape, lambda i: tex.tir.call_extern("float32", "doubled", X[i]))
    s = te.create_schedule(Y.op)
    outer, inner = s[Y].split(Y.op.axis[0], factor=7)
    s[Y].pragma(outer, "import_c", "float doubled(float x) { return 2 * x; }")
    s[Y].pragma(inner, "import_llvm", 'extern "C" float doubled(float x) { return x + x; }')
    check_doubles(tex.build(s, [X, Y]), tex.cpu())

    result = tex.tune.search(tex.tune.Task(*product()), 2, "random", progress=False)
    assert not [x.message for x in result.trials if x.failure]


def refusal(call):
    try:
        call()
    except tex.TexError as error:
        return str(error)
    raise AssertionError("it was not refused")


def without_a_compiler():
    print(refusal(lambda: doubling("c")))


def without_extras():
    """For each extra, what its entry points say."""
    task = tex.tune.Task(*product())

    def on_a_gpu():
        os.environ["TEX_CUDA"] = "gpu"
        tex.nd.array([1.0], tex.cuda())

    def without_nvcc():
        with mock.patch("shutil.which", return_value=None):
            kernels.get_source("ptx")

    def learned():
        with warnings.catch_warnings(action="error", category=tex.TexWarning):
            try:
                tex.tune.search(task, 1, "learned")
            except tex.TexWarning as warning:
                return str(warning)

    def command(*words):
        with contextlib.redirect_stderr(printed := io.StringIO()):
            assert main(list(words)) == 1
        return printed.getvalue()

    kernels, result = doubling("cuda").imported_modules[0], tex.tune.search(task, 1, "random", progress=False)
    calls = {
        "opencl": [lambda: tex.nd.array([1.0], tex.opencl()), lambda: tex.opencl().device_name],
        "hlsl": [lambda: tex.nd.array([1.0], tex.hlsl())],
        "tune": [lambda: result.plot("history.png")],
        "cluster": [lambda: tex.tune.search(task, 1, "random", client="a client")],
        "onnx": [lambda: tex.from_onnx(b"a model"), lambda: tex.relay.frontend.from_onnx(b"a model")],
        "torch": [lambda: tex.torch.op, lambda: tex.torch.CustomOp],
        "tensorflow": [lambda: tex.tensorflow.op, lambda: tex.tensorflow.make_op],
        "cuda": [without_nvcc, on_a_gpu],
    }
    said = {extra: list(map(refusal, own)) for extra, own in calls.items()}
    os.environ["TEX_CUDA"] = "emulate"
    said["tune"].append(learned())
    said["serve"] = [command("serve", "--port", "0")]
    for extra in ("opencl", "hlsl"):
        said[extra].append(command("run", "b[I] = a[I] + 1", "-i", "a=float32[4]", "-b", extra))
    for extra, found in doctor()["extras"].items():
        said.setdefault(extra, []).append(found["fix"])
    print(json.dumps(said))


if __name__ == "__main__":
    globals()[sys.argv[1]]()

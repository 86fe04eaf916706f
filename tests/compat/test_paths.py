"""TVM's paths lead to what tex has, and its other imports explain themselves when they are used."""

import importlib
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tex as tvm
from tests.support import ROOT
from tex import te, tir, topi
from tex.compat.modules import MODULES

PATHS = """
runtime.module.load_module runtime.ndarray.device runtime.object_generic.const target.target.create te.autodiff.gradient
te.schedule.AXIS_SEPARATOR tir.expr.Any tir.transform.function_pass.prim_func_pass ir.type.TupleType
topi.cuda.pooling.schedule_pool topi.cuda.dense.schedule_dense topi.x86.conv2d.conv2d_nchw topi.image.resize.resize2d
topi.nn.local_response_norm.lrn topi.testing.common.dispatch topi.vision.rcnn.roi_align.roi_align_nchw
topi.arm_cpu.injective.schedule_injective relay.frontend.onnx.from_onnx
"""


@pytest.mark.parametrize("path", PATHS.split())
def test_a_path_resolves_as_attributes_and_as_an_import(path):
    module, _, name = path.rpartition(".")
    found = eval(f"tvm.{path}")
    assert getattr(importlib.import_module(f"tex.{module}"), name) is found
    assert found.__module__.startswith("tex.") if callable(found) else found is te.AXIS_SEPARATOR


def test_each_module_in_the_table_has_the_names_of_its_package():
    for path, names in MODULES.items():
        package = importlib.import_module(path)
        public = next(x for x in sorted(dir(package)) if x[0] != "_" and x not in names)
        assert all(getattr(getattr(package, name), public) is getattr(package, public) for name in names), path


IMPORTS = """
import types, tex.compat
tex.compat.install()
import tvm.topi.nn.batch_norm, tvm.topi.sort, tvm.driver.tvmc.compiler, tvm.tir._ffi_api
from tvm import topi
from tvm.topi.nn.conv2d import conv2d, conv2d_nchw
from tvm.topi.testing.conv2d_nchw_python import conv2d_nchw_python
from tvm.topi.cuda.conv2d_int8 import schedule_conv2d_nchw, conv2d_NCHWc_int8
from tvm.arith.bound import deduce_bound
from tvm.contrib.nvcc import compile_cuda
from tvm.tir.expr import EqualOp
from tvm.te import placeholdr

assert conv2d is topi.nn.conv2d and conv2d_nchw is topi.nn.conv2d_nchw
assert schedule_conv2d_nchw is topi.cuda.schedule_conv2d_nchw
assert {type(x) for x in (conv2d, topi.nn.batch_norm, topi.sort, conv2d_nchw_python)} == {types.FunctionType}
assert type(topi) is type(topi.nn) is types.ModuleType
for absent in conv2d_NCHWc_int8, deduce_bound, compile_cuda, EqualOp, placeholdr:
    try:
        absent()
    except tex.TexError as error:
        print(error.what.split()[4], error.fix.split()[0])
try:
    from tvm.runtime import tensor
except ImportError:
    print("before 0.20")
"""


def test_every_import_succeeds_and_no_module_replaces_a_function():
    lines = subprocess.check_output([sys.executable, "-c", IMPORTS], cwd=ROOT, text=True).splitlines()
    parts = "topi.cuda.conv2d_int8, arith.bound, contrib.nvcc.compile_cuda tir.expr.EqualOp te.placeholdr before"
    assert [x.split()[0] for x in lines] == parts.split()
    assert lines[4].endswith(" did")


@pytest.mark.parametrize(
    ("namespace", "name", "target"),
    [
        ("arm_cpu", "dense", "llvm"),
        ("x86", "dense_nopack", "llvm"),
        pytest.param("mali", "dense", "opencl -device=mali", marks=pytest.mark.thorough),
        pytest.param("gpu", "dense_small_batch", "cuda", marks=pytest.mark.thorough),
    ],
)
def test_a_target_has_each_operator_with_a_schedule(namespace, name, target):
    X, W, own = te.placeholder((3, 5)), te.placeholder((4, 5)), getattr(topi, namespace)
    with tvm.target.Target(target):
        Y = getattr(own, name)(X, W)
        func = tvm.build(getattr(own, f"schedule_{name}")([Y]), [X, W, Y])
    x, w = np.random.default_rng(0).random((3, 5), "float32"), np.arange(20, dtype="float32").reshape(4, 5)
    arrays = [tvm.nd.array(a, tvm.device(target)) for a in (x, w, np.zeros((3, 4), "float32"))]
    func(*arrays)
    np.testing.assert_allclose(arrays[2].numpy(), x @ w.T, rtol=1e-5)


def test_the_operators_of_a_target_have_their_own_keywords():
    X, W = te.placeholder((1, 2, 7, 7)), te.placeholder((3, 2, 3, 3))
    assert topi.cuda.conv2d_nchw(data=X, kernel=W, strides=2, padding=0, dilation=1).shape == [1, 3, 3, 3]
    assert pickle.loads(pickle.dumps(topi.cuda.dense)) is topi.cuda.dense
    assert not hasattr(topi.x86, "dense_int8")  # whose weight is packed


@pytest.mark.thorough
def test_the_argsort_of_a_target_can_give_the_values_too():
    X, x = te.placeholder((3, 2)), np.float32([[1, 5], [3, 4], [2, 6]])
    results = tvm.jit([X], [*topi.cuda.argsort(X, 0, False, "int32", "both"), topi.cuda.argsort(X, None, 0)])(x)
    for got, wanted in zip(results, [-np.sort(-x, 0), np.argsort(-x, 0), np.argsort(x, 0)], strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.thorough)])
def test_one_stage_of_an_existing_schedule_is_spread(target):
    A = te.placeholder((3, 101))
    B, a = A + 1, np.arange(303, dtype="float32").reshape(3, 101)
    with tvm.target.Target(target):
        func = tvm.build(topi.cuda.injective.schedule_injective_from_existing(te.create_schedule(B.op), B), [A, B])
    func(tvm.nd.array(a, tvm.device(target)), b := tvm.nd.array(a, tvm.device(target)))
    np.testing.assert_array_equal(b.numpy(), a + 1)


def test_each_any_is_an_extent_of_its_own():
    A = te.placeholder((tir.Any(), tir.Any()))
    a = np.arange(6, dtype="float32").reshape(2, 3)
    np.testing.assert_array_equal(tvm.jit([A], topi.transpose(A))(a), a.T)
    assert str(tvm.relay.TensorType((tir.Any(), 3))) == "Tensor[(?, 3), float32]"


def test_schedule_to_module_runs_no_pass_of_the_users():
    A = te.placeholder((4,))
    B, a = A * 2, np.arange(4, dtype="float32")
    with tvm.build_config(add_lower_pass=[(1, pytest.fail)]):
        module = tvm.driver.build_module.schedule_to_module(te.create_schedule(B.op), [A, B], "twice")
    tvm.build(module)["twice"](a, b := a * 0)
    np.testing.assert_array_equal(b, a * 2)


def test_a_target_may_be_json():
    Target = tvm.target.Target
    given = {"kind": "cuda", "tag": "", "arch": "sm_86", "libs": ["cublas"], "tf32": False, "host": {"kind": "llvm"}}
    for target in Target(given), Target(json.dumps(given)), Target(json.dumps(Target(given).export())):
        assert (str(target), str(target.host)) == ("cuda -arch=sm_86 -libs=cublas -tf32=0", "llvm")
    assert tvm.device(given) == tvm.device(json.dumps(given)) == tvm.cuda()
    assert Target({"tag": "nvidia/nvidia-a100"}).arch == "sm_80"
    assert tvm.target.mali("g76").keys == ["mali", "opencl", "gpu"]
    for bad, message in [('{"kind": llvm}', "is not JSON"), ({"mcpu": "skylake"}, "has no kind")]:
        with pytest.raises(tvm.TexError, match=message):
            Target(bad)


def test_set_cuda_target_arch_is_the_default_of_later_targets(request):
    set_arch, Target = tvm.autotvm.measure.measure_methods.set_cuda_target_arch, tvm.target.Target
    request.addfinalizer(lambda: set_arch(None))
    set_arch("sm_86")
    assert [Target(x).arch for x in ("cuda", "cuda -arch=sm_90", "opencl")] == ["sm_86", "sm_90", ""]
    set_arch(["-gencode", "arch=compute_100,code=sm_100", "-gencode", "arch=compute_75,code=sm_75"])
    assert Target("cuda").arch == "sm_75"
    with pytest.raises(tvm.TexError, match="names no architecture"):
        set_arch("ampere")


def test_the_functions_of_kernels_can_be_imported():
    from tex.te.hybrid.runtime import allocate, ninf, popcount, sigmoid

    @te.hybrid.script
    def squash(a):
        b = allocate(a.shape, a.dtype)
        for i in range(a.shape[0]):
            b[i] = sigmoid(a[i])
        return b

    A, a = te.placeholder((3,)), np.float32([-2, 0, 5])
    for got in tvm.jit([A], squash(A))(a), squash(a), sigmoid(a):
        np.testing.assert_allclose(got, 1 / (1 + np.exp(-a)), rtol=1e-6)
    assert (popcount(np.int8([-1, 5])).tolist(), ninf("int64")) == ([8, 2], -(2**63))

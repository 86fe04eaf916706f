"""Where each of TVM's other spellings leads. A package asks here for any name that it does not have itself."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from tex.base.lazy_imports import export, fetch
from tex.compat.absent import ADVICE, Absent, advice_for
from tex.compat.modules import MODULES, TARGET_NAMESPACES, FunctionAndModule
from tex.errors import TexError, did_you_mean


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


def _all_mean(path: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), path)


_DEVICES = {
    "gpu": "tex.runtime:cuda",
    "context": "tex.runtime:device",
    **_from("tex", "rocm"),
    **_from("tex.compat.devices", "ext_dev hexagon metal mtl opengl vpi vulkan"),
}
_ARITHMETIC = _from("tex.compat.functions", "add subtract multiply")
_ERROR = "tex.errors:TexError"
_SEE_THE_PAGE = "docs/compatibility.md lists the parts of TVM that tex has"
_OF_TEX_ALONE = "tex.tune", "tex.torch", "tex.tensorflow"
_OF_LATER_VERSIONS = "tex.runtime.tensor", "tex.runtime.Tensor"  # programs import these to learn which TVM they have

# For each package, its other names. A key that is no module of tex's is a module that has just these names.
SPELLINGS: dict[str, dict[str, str]] = {
    "tex": {
        **_from("tex.te", "var size_var placeholder compute scan extern reduce_axis thread_axis create_schedule"),
        **_from("tex.te", "comm_reducer sum min max decl_tensor_intrin tag_scope hybrid"),
        **_from("tex.te", "if_then_else all any min_value max_value div indexdiv indexmod floordiv floormod truncdiv"),
        **_from("tex.te", "truncmod abs exp log sqrt rsqrt power sigmoid tanh erf sin cos atan floor ceil round trunc"),
        **_from("tex.te", "nearbyint isnan fmod popcount"),
        **_from("tex.tir", "const decl_buffer call_packed call_extern call_pure_extern call_intrin ir_builder"),
        **_from("tex.compat.lowering", "build_config call_pure_intrin register_intrin_rule"),
        **_from("tex.compat.functions", "int8 int32 float32 handle"),
        **_DEVICES,
        "TVMType": "tex.dtype:as_vector_dtype",
        **_all_mean("tex.tir", "expr stmt intrin"),
        **_all_mean("tex.te", "tensor tensor_intrin tag"),
        "convert": "tex.runtime:convert",
        "select": "tex.te:if_then_else",
        "TVMContext": "tex.runtime:Device",
        "ndarray": "tex.nd",
        "api": "tex",
    },
    "tex._ffi": _from("tex", "register_func get_global_func"),
    "tex._ffi.runtime_ctypes": _from("tex.runtime", "DataType Device"),
    "tex._ffi.base": {"TVMError": _ERROR},
    "tex.auto_scheduler": {
        **_from("tex.autotvm", "MeasureErrorNo MeasureResult"),
        "MeasureInput": "tex.auto_scheduler.logs:MeasureInput",
        "PythonBasedMeasureCallback": "builtins:object",
        "load_best": "tex.auto_scheduler:load_best_record",
    },
    "tex.autotvm": _all_mean("tex.topi.utils", "util utils"),
    "tex.autotvm.measure": {
        **_from("tex.autotvm", "MeasureErrorNo MeasureInput MeasureResult"),
        **_from("tex.compat.targets", "set_cuda_target_arch"),
    },
    "tex.autotvm.task": {
        **_from("tex.autotvm", "ApplyHistoryBest ConfigEntity FallbackContext"),
        "dispatcher": "tex.autotvm.dispatch",
    },
    "tex.autotvm.task.space": {
        **_from("tex.autotvm.configs", "ConfigEntity ConfigSpace FallbackConfigEntity"),
        **_from("tex.autotvm.entities", "AnnotateEntity OtherOptionEntity ReorderEntity SplitEntity"),
        **_from("tex.autotvm.entities", "InstantiationError"),
        "get_factors": "tex.autotvm.policies:factors_of",
    },
    "tex.autotvm.tuner": {"callback": "tex.autotvm.callback"},
    "tex.build_module": _from("tex", "build lower build_config") | _from("tex.compat.lowering", "schedule_to_module"),
    "tex.container": {"Array": "builtins:list", "Map": "builtins:dict", "Range": "tex.ir:Range"},
    "tex.contrib": {"util": "tex.contrib.utils", "graph_runtime": "tex.contrib.graph_executor"},
    "tex.contrib.debugger": {"debug_runtime": "tex.contrib.debugger.debug_executor"},
    "tex.contrib.pickle_memoize": _from("tex.compat.functions", "memoize"),
    "tex.driver": {"build_module": "tex:build_module"},
    "tex.error": _all_mean(_ERROR, "TVMError InternalError DiagnosticError OpError OpNotImplemented"),
    "tex.generic": {**_ARITHMETIC, **_from("tex.compat.functions", "cast divide"), **_from("tex.tir", "floordiv")},
    "tex.ir": {
        **_from("tex", "container transform"),
        **_from("tex.compat.equality", "structural_equal assert_structural_equal"),
        **_from("tex.relay.ty", "Type TensorType TupleType FuncType"),
        "RelayExpr": "tex.relay.expr:Expr",
        "Range": "tex.compat.functions:Range",
        "Array": "builtins:list",
        "Map": "builtins:dict",
    },
    "tex.ir_pass": {
        **_all_mean("tex.compat.lowering:simplified", "Simplify CanonicalSimplify"),
        "IRTransform": "tex.tir.stmt_functor:ir_transform",
        "PostOrderVisit": "tex.tir.stmt_functor:post_order_visit",
        "Substitute": "tex.tir.stmt_functor:substitute",
        "Equal": "tex.compat.equality:structural_equal",
    },
    "tex.make": {
        **_from("tex.tir", "Add Sub Mul Div Mod FloorDiv FloorMod Min Max EQ NE LT LE GT GE And Or Not Select Cast"),
        **_from("tex.tir", "IntImm FloatImm StringImm Ramp Broadcast For IfThenElse LetStmt AttrStmt Evaluate"),
        **_from("tex.compat.functions", "range_by_min_extent"),
        "Block": "tex.compat.functions:stmt_seq",
    },
    "tex.module": {**_from("tex.runtime", "Module enabled"), "load": "tex.runtime:load_module"},
    "tex.nd": _DEVICES,
    "tex.relay": _all_mean("tex.relay:Expr", "RelayExpr ExprWithOp"),
    "tex.relay.build_module": _from("tex.relay", "create_executor build_config"),
    "tex.runtime": {
        **_DEVICES,
        "convert": "tex.compat.functions:convert_all",
        "enabled": "tex.compat.devices:enabled",
        "cl": "tex.runtime:opencl",
        "const": "tex.tir:const",
        "DataType": "tex.dtype:as_vector_dtype",
        "String": "builtins:str",
        "ShapeTuple": "builtins:tuple",
        "executor": "tex.runtime.deploy.executor",
        "params": "tex.runtime.deploy.params",
    },
    "tex.schedule": {
        **_from("tex.te", "create_schedule Schedule Stage AXIS_SEPARATOR"),
        **_from("tex.tir", "IterVar Buffer"),
        **_from("tex.schedule.relations", "Split Fuse"),
    },
    "tex.target": {
        **_from("tex", "build_config register_intrin_rule"),
        **_from("tex.compat.targets", "adreno bifrost intel_graphics mali rocm"),
        **_from("tex.target.target", "TargetKind"),
        "create": "tex.target:Target",
        "current_target": "tex.compat.functions:current_target",
    },
    "tex.te": _ARITHMETIC,
    "tex.te.autodiff": _from("tex.te", "gradient"),
    "tex.te.hybrid": {"runtime": "tex.compat.hybrid_runtime"},
    "tex.tir": {
        **_ARITHMETIC,
        **_from("tex.tir.expr", "Ramp Broadcast CommReducer Expr"),
        **_from("tex.compat.functions", "bitwise_and bitwise_or bitwise_xor bitwise_not shift_left shift_right"),
        **_from("tex.compat.functions", "infinity likely stmt_seq stmt_list"),
        **_from("tex", "call_pure_intrin convert generic ir_pass"),
        **_all_mean("tex.tir:BufferStore", "Store Provide ProducerStore"),
        "Let": "tex.compat.functions:let",
        "Load": "tex.tir:BufferLoad",
        "UIntImm": "tex.tir:IntImm",
        "ConstExpr": "tex.tir.expr:Const",
        "BinaryOpExpr": "tex.tir.expr:Binary",
        "CmpExpr": "tex.tir.expr:Compare",
        "pow": "tex.tir:power",
        "Any": "tex.compat.functions:any_extent",
    },
    "tex.tir.transform": {"Simplify": "tex.compat.lowering:simplifying_pass"},
    "tex.topi": {
        **_all_mean("tex.topi.generic", "adreno arm_cpu bifrost hexagon hls intel_graphics mali rocm"),
        "util": "tex.topi.utils",
        "gpu": "tex.topi.cuda",
    },
    **{x: _from("tex.compat.target_operators", "schedule_injective_from_existing") for x in TARGET_NAMESPACES},
    "tex.topi.image": _from("tex.topi.ops.nn.resampling", "resize"),
    "tex.topi.nn": {
        "conv2d": "tex.topi.ops.nn.convolution:conv2d",
        "pool": "tex.topi.ops.nn.pooling:pool",
    },
}


class UnknownNameError(TexError, AttributeError):
    """A name that a package lacks, which is also the AttributeError that `hasattr` expects."""


def find(package: ModuleType, name: str) -> object:
    """Find what `package.name` means in TVM, given that the package does not say."""
    found, path = _spelled(package, name), f"{package.__name__}.{name}"
    if name in MODULES.get(package.__name__, ()):
        return FunctionAndModule(package, name, found) if callable(found) else found or package
    if found is not None:
        return found
    if path in SPELLINGS:
        return sys.modules.get(path) or _new_module(path)
    fix = _nearest(package, name)
    if advice := advice_for(path):
        return Absent(path, f"{fix} {advice}" if fix and path not in ADVICE else advice)
    error = UnknownNameError(
        f"module {package.__name__!r} has no attribute {name!r}", fix=fix or _SEE_THE_PAGE, kind="unknown-name"
    )
    error.name = ""  # or Python appends a guess of its own
    raise error


def is_of_tvm(module: ModuleType) -> bool:
    """Tell whether a module stands for one inside TVM. A folder does only if it has called `export`."""
    is_plain_folder = getattr(module, "__path__", None) and not hasattr(module, "__getattr__")
    return module.__name__.startswith("tex.") and not (module.__name__.startswith(_OF_TEX_ALONE) or is_plain_folder)


def stand_in(package: ModuleType, name: str) -> Absent | None:
    """Make what an import gets for a name that a package lacks. If that is a module, it has the package's names."""
    path = f"{package.__name__}.{name}"
    if name.startswith("__") or path in _OF_LATER_VERSIONS:
        return None
    return Absent(path, f"{_nearest(package, name)} {_SEE_THE_PAGE}".strip(), package=package)


def _spelled(package: ModuleType, name: str) -> Any:
    if path := SPELLINGS.get(package.__name__, {}).get(name):
        return fetch(path)
    if package.__name__ in TARGET_NAMESPACES:
        return fetch("tex.compat.target_operators:find_for_target")(package, name)
    return None


def _nearest(package: ModuleType, name: str) -> str:
    if package.__name__ == "tex.te" and (spelling := fetch("tex.tir.symbolic:spelling_of")(name)):
        return str(spelling)
    parts = [key.removeprefix(f"{package.__name__}.") for key in (*SPELLINGS, *ADVICE)]
    known = *getattr(package, "__all__", dir(package)), *SPELLINGS.get(package.__name__, ()), *parts
    return did_you_mean(name, [x for x in known if "." not in x and x[0] != "_"])


def _new_module(name: str) -> ModuleType:
    package = sys.modules[name] = ModuleType(name)
    export(name)
    vars(package).update(__all__=list(SPELLINGS[name]), __dir__=lambda: SPELLINGS[name])
    return package

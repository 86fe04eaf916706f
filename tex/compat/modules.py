"""TVM's modules that tex has no file for.

A package of TVM's offers all that its modules define. So here such a module is the package itself, and
`topi.cuda.pooling.schedule_pool` is `topi.cuda.schedule_pool`. An import needs no entry in the table, which lists the
modules that a program may reach as attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tex.base.lazy_imports import fetch

TARGET_NAMESPACES = "tex.topi.generic", "tex.topi.x86", "tex.topi.cuda"

_OF_A_TARGET = """batch_matmul concat conv1d conv2d conv2d_spatial_pack conv2d_transpose conv2d_winograd conv3d
    conv3d_transpose default deformable_conv2d dense depthwise_conv2d extern group_conv2d image injective nn
    pooling reduction roi_align scan scatter search softmax sort sparse transform vision"""

_MODULES = {
    "tex._ffi": "registry",
    "tex.auto_scheduler": """compute_dag cost_model dispatcher measure measure_record relay_integration search_policy
        search_task task_scheduler workload_registry xgb_model""",
    "tex.autotvm.measure": "measure measure_methods",
    "tex.autotvm.task": "relay_integration task topi_integration",
    "tex.autotvm.tuner": "ga_tuner index_based_tuner tuner xgboost_tuner",
    "tex.ir": "base expr module op tensor_type type",
    "tex.relay": "function module param_dict",
    "tex.relay.analysis": "analysis",
    "tex.relay.frontend": "onnx pytorch",
    "tex.relay.image": "image",
    "tex.relay.nn": "nn",
    "tex.relay.op": "algorithm op reduce tensor transform",
    "tex.relay.transform": "transform",
    "tex.runtime": "container object_generic packed_func",
    "tex.target": "tag",
    "tex.te": "operation tag",
    "tex.te.hybrid": "module",
    "tex.testing": "utils",
    "tex.tir": "op",
    "tex.tir.transform": "function_pass transform",
    "tex.topi": "broadcast math reduction scan scatter tensor transform",
    "tex.topi.image": "resize",
    "tex.topi.nn": """conv1d_transpose conv2d_transpose conv3d conv3d_transpose deformable_conv2d depthwise_conv2d
        elemwise local_response_norm mapping pooling sparse util utils""",
    "tex.topi.testing": """adaptive_pool_python common conv2d_transpose_python deformable_conv2d_python depth_to_space
        depthwise_conv2d_python pool_grad_python resize_python roi_align_python roi_pool_python sequence_mask_python
        space_to_depth""",
    "tex.topi.vision": "rcnn roi_align roi_pool",
    **dict.fromkeys(TARGET_NAMESPACES, _OF_A_TARGET),
    "tex.topi.generic": f"{_OF_A_TARGET} math",
}
MODULES = {package: names.split() for package, names in _MODULES.items()}


class FunctionAndModule(ModuleType):
    """A name that is a function in some versions of TVM and a module in others, as `topi.cuda.dense` is."""

    def __init__(self, package: ModuleType, name: str, function: Callable[..., Any]) -> None:
        super().__init__(f"{package.__name__}.{name}", function.__doc__)
        self._package, self.__wrapped__ = package, function
        self.__path__, self.__spec__ = [], ModuleSpec(self.__name__, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._package, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return fetch, (":".join(self.__name__.rsplit(".", 1)),)

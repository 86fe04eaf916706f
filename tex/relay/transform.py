"""Passes over modules of Relay functions. They only infer types: `relay.build` does all the optimizing by itself."""

from __future__ import annotations

from collections.abc import Iterable

from tex.base.lazy_imports import export
from tex.errors import ArgumentError
from tex.relay.expr import Function
from tex.relay.inference import infer_types
from tex.tir.function import FunctionLike, IRModule
from tex.tir.transform import Pass, PassContext, Sequential

# TVM's passes after which a function takes and gives what it did before.
_LEFT_TO_BUILD = """AlterOpLayout AnnotateSpans BackwardFoldScaleAxis BatchingOps CanonicalizeCast CanonicalizeOps
    CombineParallelBatchMatmul CombineParallelConv2D CombineParallelDense ConvertLayout DeadCodeElimination DefuseOps
    DivToMul DynamicToStatic EliminateCommonSubexpr FastMath FlattenAtrousConv FoldConstant FoldExplicitPadding
    FoldScaleAxis ForwardFoldScaleAxis FuseOps Inline LambdaLift Legalize PartialEvaluate RemoveUnusedFunctions
    SimplifyExpr SimplifyInference ToANormalForm ToBasicBlockNormalForm ToGraphNormalForm""".split()  # noqa: SIM905

__all__ = ["InferType", "Pass", "PassContext", "Sequential", "build_config"]
__all__ += _LEFT_TO_BUILD


class Module(IRModule):
    """The module of TVM 0.6, which infers the types of each function that it is given."""

    def __setitem__(self, name: str, function: FunctionLike) -> None:
        super().__setitem__(name, function)
        if isinstance(self.functions[name], Function):
            self.functions[name] = infer_types(self.functions[name])


class InferType(Pass):
    """The pass that checks every shape, and gives one to each weight that has none."""

    def __init__(self) -> None:
        super().__init__("InferType", 0)

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            fix = "make one with tex.IRModule.from_expr"
            raise ArgumentError(f"{self.name} takes a module, not {type(mod).__name__}", fix=fix)
        return IRModule(Module(mod))


class _LeftToBuild(InferType):
    """A pass that `relay.build` makes needless. It takes TVM's options, and only infers types."""

    def __init__(self, *args: object, **options: object) -> None:
        Pass.__init__(self, type(self).__name__, 0)


def build_config(
    opt_level: int = 2,
    fallback_device: object = None,
    required_pass: Iterable[str] | None = None,
    disabled_pass: Iterable[str] | None = None,
) -> PassContext:
    """Make a PassContext in the old way. A graph is optimized in the same way at every level."""
    return PassContext(opt_level, required_pass, disabled_pass)


export(__name__, also={name: type(name, (_LeftToBuild,), {"__doc__": _LeftToBuild.__doc__}) for name in _LEFT_TO_BUILD})

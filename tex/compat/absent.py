"""The parts of TVM that tex does not have. Programs import names that they never call, so only using one raises."""

from __future__ import annotations

from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from tex.errors import TexError

_BY_HAND = "tune with tex.tune or auto_scheduler, or write the schedule with te.create_schedule"
_IN_TE = "declare the computation with te.compute or te.hybrid.script, and schedule it with te.create_schedule"
_GRAPHS = "compose the operators of topi into a tex.Graph, or use relay"
_TARGETS = 'use the target "llvm", "cuda", "opencl", "rocm" or "hlsl"'
_REMOTE = "write the function out with export_library, and load it on the other machine"
_PASSES = "tex.build runs all the passes that a program needs; add your own with tir.transform.prim_func_pass"
_LIBRARIES = "use the operators of topi, or call the library from te.extern"
_RELAY = "docs/compatibility.md#relay lists the part of Relay that tex has"
_REWRITES = "relay.build optimizes by itself; for other types, shapes or operators, declare the network with those"
_NODES = "tex's loop nests have no such node; print(tex.lower(...)) shows what they have"

_TVM_PASSES = """BF16Legalize CommonSubexprElimTIR CompactBufferAllocation ConvertBlocksToOpaque FlattenBuffer
    HoistIfThenElse InjectCopyIntrin InjectDoubleBuffer InjectPrefetch InjectVirtualThread InstrumentBoundCheckers
    LiftAttrScope LoopPartition LowerIntrin LowerThreadAllreduce LowerTVMBuiltin LowerWarpMemory MakePackedAPI
    NarrowDataType RemoveNoOp RewriteUnsafeSelect SplitHostDevice StorageFlatten StorageRewrite ThreadSync UnrollLoop
    VectorizeLoop VerifyGPUCode VerifyMemory"""
_MEMORY_POOLS = """PoolInfo PoolInfoProperties WorkspacePoolInfo ConstantPoolInfo WorkspaceMemoryPools
    ConstantMemoryPools"""

# A package, some names in it, and what to do instead. A name that the package itself has is never looked up here.
_TABLE = [
    ("tex", "script parser", _IN_TE),
    ("tex", "relax", _GRAPHS),
    ("tex", "meta_schedule dlight", _BY_HAND),
    ("tex", "rpc micro", _REMOTE),
    ("tex.autotvm", "tophub feature database", "use tex.jit, and tune with tex.tune"),
    ("tex", "call_llvm_intrin", "call a C function with call_extern, and supply it with the pragma import_c"),
    ("tex.te", "create_prim_func extern_primfunc", "use te.create_schedule, and give that to tex.lower or tex.build"),
    ("tex.tir", "Schedule schedule TensorIntrin tensor_intrin Block BlockRealize", _IN_TE),
    ("tex.tir", "vscale get_active_lane_mask", "vectorize a loop of any extent: tex cuts it to the machine's width"),
    ("tex.tir", "call_llvm_intrin call_llvm_pure_intrin", "use call_extern, with the pragma import_c"),
    ("tex.tir", "ProducerConsumer ProducerRealize BufferRealize Realize Prefetch Shuffle AssertStmt", _NODES),
    ("tex.tir.transform", _TVM_PASSES, _PASSES),
    ("tex.ir_pass", _TVM_PASSES + " Inline MakeAPI", _PASSES),
    ("tex.make", "Load Store Provide Allocate Call", "write the statement with tir.ir_builder"),
    ("tex.target", "arm_cpu hexagon rasp riscv_cpu stm32 vta", _TARGETS),
    ("tex.contrib", "cudnn cutlass dnnl miopen mkl mps nnpack rocblas thrust", _LIBRARIES),
    ("tex.contrib", "emcc hexagon ndk rocm spirv xcode", _TARGETS),
    ("tex.contrib", "rpc", _REMOTE),
    ("tex.contrib", "dlpack", "pass the other library's tensors as they are, or through tex.nd.from_dlpack"),
    ("tex.contrib", "random sparse", "prepare the arrays with NumPy or SciPy"),
    ("tex.te", "TensorComputeOp", "write the rule element by element, and call s[C].tensorize(axis, intrinsic)"),
    ("tex.te", "trace", "print from a registered function, with te.extern and tir.call_packed"),
    ("tex.tir", "analysis", "walk the program with tir.stmt_functor.post_order_visit"),
    ("tex.tir", "layout bijective_layout", "rearrange a tensor with topi.transpose, or a stage with transform_layout"),
    ("tex.target", "generic_func", "choose by tex.target.Target.current().keys"),
    ("tex", "instrument", "add a pass that prints its function"),
    ("tex", "support", "ask tex.runtime.enabled whether a target can run"),
    ("tex", "vta", _TARGETS),
    ("tex", "exec", _REMOTE),
    ("tex", "utils", "use tex.compare, which measures a roofline"),
    ("tex", "Object register_object register_extension", "use a Python class: all of tex's objects are Python's"),
    ("tex", _MEMORY_POOLS, "leave it out: a model plans its own memory"),
]
ADVICE = {f"{package}.{name}": advice for package, names, advice in _TABLE for name in names.split()}


def advice_for(path: str) -> str | None:
    """Say what to use in place of an absent name. Relay is too large to list, so all that tex lacks of it is absent."""
    package, _, name = path.rpartition(".")
    if not path.startswith("tex.relay.") or name.startswith("_"):
        return ADVICE.get(path)
    return _REWRITES if package == "tex.relay.transform" else _RELAY


class Absent(ModuleType):
    """A stand-in for a missing module, class or function, and for everything inside it that `package` lacks too."""

    def __init__(self, name: str, fix: str, part: str | None = None, package: ModuleType | None = None) -> None:
        super().__init__(name)
        self._fix, self._part, self._package = fix, part or name, package
        self.__path__, self.__spec__ = [], ModuleSpec(name, None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools probe objects for such names
            raise AttributeError(name)
        inner = getattr(self._package, name, None) or Absent(f"{self.__name__}.{name}", self._fix, self._part)
        vars(self)[name] = inner
        return inner

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        part, used = self._part.removeprefix("tex."), self.__name__.removeprefix("tex.")
        what = f"tex does not have {part}" if used == part else f"tex does not have {part}, so {used} cannot be used"
        raise TexError(what, fix=self._fix, kind="not-supported")

    __call__ = __getitem__ = __iter__ = __enter__ = __exit__ = __instancecheck__ = __mro_entries__ = _refuse

    def __repr__(self) -> str:
        return f"<{self.__name__}, which tex does not have>"

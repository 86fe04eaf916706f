"""The intermediate representation: immutable expressions and statements, their traversal, and their text."""

from typing import TYPE_CHECKING

import tex.tir.text  # noqa: F401  (it gives the nodes their text form)
from tex.base.lazy_imports import export
from tex.tir import stmt_functor as stmt_functor, transform as transform
from tex.tir.api import ir_builder as ir_builder
from tex.tir.api.declared_buffer import decl_buffer as decl_buffer
from tex.tir.api.intrinsics import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    all as all,
    any as any,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    ceil as ceil,
    ceildiv as ceildiv,
    clz as clz,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    div as div,
    erf as erf,
    exp as exp,
    exp2 as exp2,
    exp10 as exp10,
    floor as floor,
    floordiv as floordiv,
    floormod as floormod,
    fmod as fmod,
    hypot as hypot,
    if_then_else as if_then_else,
    indexdiv as indexdiv,
    indexmod as indexmod,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    max_value as max_value,
    min_value as min_value,
    nearbyint as nearbyint,
    popcount as popcount,
    power as power,
    reinterpret as reinterpret,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    truncdiv as truncdiv,
    truncmod as truncmod,
)
from tex.tir.api.reduction import comm_reducer as comm_reducer, max as max, min as min, sum as sum
from tex.tir.api.rules import CallEffectKind as CallEffectKind, call_intrin as call_intrin
from tex.tir.axis import IterVar as IterVar
from tex.tir.buffer import Buffer as Buffer
from tex.tir.expr import (
    EQ as EQ,
    GE as GE,
    GT as GT,
    LE as LE,
    LT as LT,
    NE as NE,
    Add as Add,
    And as And,
    BufferLoad as BufferLoad,
    Call as Call,
    Cast as Cast,
    Div as Div,
    Expr,
    FloatImm as FloatImm,
    FloorDiv as FloorDiv,
    FloorMod as FloorMod,
    IntImm as IntImm,
    Max as Max,
    Min as Min,
    Mod as Mod,
    Mul as Mul,
    Not as Not,
    Or as Or,
    ProducerLoad as ProducerLoad,
    Reduce as Reduce,
    Select as Select,
    SizeVar as SizeVar,
    StringImm as StringImm,
    Sub as Sub,
    Var as Var,
    const as const,
)
from tex.tir.external import (
    address_of as address_of,
    call_extern as call_extern,
    call_packed as call_packed,
    call_pure_extern as call_pure_extern,
)
from tex.tir.gpu.wmma import (
    tvm_fill_fragment as tvm_fill_fragment,
    tvm_load_matrix_sync as tvm_load_matrix_sync,
    tvm_mma_sync as tvm_mma_sync,
    tvm_store_matrix_sync as tvm_store_matrix_sync,
)
from tex.tir.stmt import (
    Allocate as Allocate,
    AttrStmt as AttrStmt,
    BufferStore as BufferStore,
    Evaluate as Evaluate,
    For as For,
    ForKind as ForKind,
    IfThenElse as IfThenElse,
    LetStmt as LetStmt,
    SeqStmt as SeqStmt,
    Stmt as Stmt,
    While as While,
)

PrimExpr = Expr

if TYPE_CHECKING:
    from tex.compat.by_hand import PrimFunc as PrimFunc

export(__name__, inner=["buffer", "expr", "function", "stmt"])

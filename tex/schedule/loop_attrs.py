"""What a schedule has said about each loop of a stage, in the form that TVM's programs read."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tex.schedule.hints import Pragma
from tex.te.tensor_intrin import TensorIntrin
from tex.tir.axis import IterVar
from tex.tir.expr import Expr, StringImm
from tex.tir.stmt import ForKind

if TYPE_CHECKING:
    from tex.schedule.stage import Stage

_TYPES: dict[ForKind | None, int] = {
    ForKind.UNROLLED: IterVar.Unrolled,
    ForKind.VECTORIZED: IterVar.Vectorized,
    ForKind.PARALLEL: IterVar.Parallelized,
}


class LoopAttrs(NamedTuple):
    iter_type: int
    bind_thread: IterVar | None
    tensor_intrin: TensorIntrin | None
    pragma_keys: list[StringImm]
    pragma_values: list[Expr]


def loop_attrs(stage: Stage, leaf: IterVar) -> LoopAttrs:
    intrinsic = stage.intrinsics.get(leaf)
    number = IterVar.Tensorized if intrinsic else _TYPES.get(stage.marks.get(leaf), IterVar.DataPar)
    pragmas = [hint for hint in stage.hints.get(leaf, ()) if isinstance(hint, Pragma)]
    keys, values = [StringImm(x.name) for x in pragmas], [x.value for x in pragmas]
    return LoopAttrs(number, stage.bindings.get(leaf), intrinsic, keys, values)

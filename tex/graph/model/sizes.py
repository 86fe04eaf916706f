"""The sizes of a model that vary, and its extents as the data that the runtime works them out from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.errors import ArgumentError
from tex.runtime.deploy.extents import OPERATORS, Extent, Formula
from tex.runtime.deploy.program import SizeRequirement
from tex.te.opaque import OpaqueOp
from tex.te.tensor import ComputeOp, Operation, Tensor
from tex.tir import expr as e
from tex.tir.expr import AxisVar, Expr, Var
from tex.tir.node import find
from tex.tir.queries.memory import free_names
from tex.tir.text import distinct_names


def sizes_in(ops: Iterable[Operation]) -> list[Var]:
    """List the variables that some operations must be given, for their shapes or for their rules."""
    found: dict[Var, None] = {}
    for op in ops:
        parts = [extent for x in op.outputs for extent in x.shape]
        parts += op.expressions if isinstance(op, ComputeOp) else ()
        parts += (x for x in free_names(op.body) if isinstance(x, Var)) if isinstance(op, OpaqueOp) else ()
        for part in (x for x in parts if not all(isinstance(var, AxisVar) for var in x.variables)):
            bound = {var for x in find(part, e.Let) for var in x.names}
            found |= {var: None for var in find(part, Var) if not isinstance(var, AxisVar) and var not in bound}
    return list(found)


class ModelSizes:
    """The variables that are, by themselves, extents of a model's inputs. Each has a name of its own."""

    def __init__(self, inputs: Sequence[Tensor], requirements: Mapping[Expr, str]) -> None:
        sizes = list({x: None for tensor in inputs for x in map(_plain, tensor.shape) if isinstance(x, Var)})
        self.names = dict(zip(sizes, distinct_names(x.name for x in sizes), strict=True))
        self.requirements = tuple(self._requirement(*pair) for pair in requirements.items())

    def _requirement(self, condition: Expr, why: str) -> SizeRequirement:
        if not isinstance(condition, Expr) or not condition.variables <= self.names.keys():
            what = f"the requirement {condition!r} is not a condition on the sizes of the graph's inputs"
            raise ArgumentError(what, fix='write it as in {length <= 512: "the reason"}', kind="undetermined-variable")
        return SizeRequirement(self._extent(condition, f"the graph requires {condition}"), str(condition), str(why))

    def check_determine(self, op: Operation) -> None:
        """Refuse an operation that a call could not work out the sizes of."""
        if unknown := [x.name for x in sizes_in([op]) if x not in self.names]:
            raise ArgumentError(
                f"{op.name} depends on {unknown[0]}, which is not an extent of any input of the graph",
                why="a call takes each size from an extent that is that variable alone",
                fix=f"give an input the extent {unknown[0]}, or pass the number in an array",
                kind="undetermined-variable",
            )
        for x in op.outputs:
            self.shape(x)

    def shape(self, tensor: Tensor) -> tuple[Extent, ...]:
        return tuple(self._extent(_plain(x), f"{tensor.name} has the shape {tensor.shape}") for x in tensor.shape)

    def _extent(self, x: Expr, owner: str) -> Extent:
        def formula(operator: str, *operands: Expr | Extent) -> Formula:
            return Formula(operator, tuple(self._extent(y, owner) if isinstance(y, Expr) else y for y in operands))

        match x:
            case e.IntImm():
                return int(x.value)
            case Var():
                return self.names[x]
            case e.Cast() | e.Index() if x.dtype.is_integer and not x.value.dtype.is_float:
                return self._extent(x.value, owner)
            case e.Select(condition, a, b) | e.Blend(condition, a, b):
                return formula("select", condition, a, b)
            case e.Not(a):
                return formula("==", a, 0)
            case e.NE(a, b):
                return formula("==", formula("==", a, b), 0)
            case e.GT(a, b):
                return formula("<", b, a)
            case e.LE(a, b) | e.GE(b, a):
                return formula("==", formula("<", b, a), 0)
            case e.And(a, b) | e.Or(a, b):
                return formula("min" if isinstance(x, e.And) else "max", a, b)
            case e.ShiftLeft(a, e.IntImm() as b) | e.ShiftRight(a, e.IntImm() as b) if 0 <= b.value < 63:
                return formula("*" if isinstance(x, e.ShiftLeft) else "//", a, 1 << b.value)
            case e.Binary(a, b) if x.symbol in OPERATORS:
                return formula(x.symbol, a, b)
        raise ArgumentError(
            f"{owner}, and a model cannot work out {x}",
            fix="write the extent with whole numbers, +, -, *, //, %, min and max",
            kind="dynamic-extent",
        )


def _plain(extent: Expr) -> Expr:
    """Simplify an extent, which layer after layer has built on the one before."""
    simple = simplify_index(extent, Facts())
    return simple.value if isinstance(simple, e.Cast | e.Index) and isinstance(simple.value, Var) else simple

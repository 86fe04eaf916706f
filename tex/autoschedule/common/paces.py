"""Reads that stay in place for several steps of an axis, as those of packed weights and of their scales do."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from tex.autoschedule.common.graph import FAR, Stored, TensorAccess
from tex.tir.axis import IterVar
from tex.tir.expr import FloorDiv, IntImm


class Pace(NamedTuple):
    """A read that moves by `stride` elements once in every `period` steps of an axis."""

    period: int
    stride: int


def pace(access: TensorAccess, axis: IterVar) -> Pace:
    match [atom for atom in access.offset.atoms if axis.var in atom.variables]:
        case [FloorDiv(var, IntImm(_, period)) as atom] if var is axis.var and period > 0:
            return Pace(period, access.offset.split(atom)[0].value or FAR)
    return Pace(1, access.stride(axis))


def periods(stage: Stored, axis: IterVar) -> list[int]:
    """List the numbers of steps for which some reads stay in place, if each divides the next."""
    found = sorted({pace(x, axis).period for x in stage.accesses} - {1})
    return found if all(b % a == 0 for a, b in pairwise(found)) else []

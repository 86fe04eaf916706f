"""How the reads of ragged and packed data move with an axis."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

from tex.arith.hints import guess, is_foreseen
from tex.autoschedule.common.graph import FAR, Stored, TensorAccess, ceil_div, estimate
from tex.tir.axis import IterVar
from tex.tir.expr import FloorDiv, FloorMod, IntImm

_MOST_INTERLEAVED = 4


class Pace(NamedTuple):
    """A read that moves by `stride` elements once in every `period` steps of an axis."""

    period: int
    stride: int


def pace(access: TensorAccess, axis: IterVar) -> Pace:
    match [atom for atom in access.offset.atoms if axis.var in atom.variables]:
        case [FloorDiv(var, IntImm(_, period)) as atom] if var is axis.var and period > 0:
            return Pace(period, access.offset.split(atom)[0].value or FAR)
    return Pace(1, access.stride(axis))


def interleaving(stage: Stored, axis: IterVar) -> int:
    """Count the rows that a stage interleaves along an axis, as `A[i % 2, i // 2]` does two. Most have just one."""
    atoms = (atom for x in stage.accesses for atom in x.offset.atoms)
    counts = {x.b.value for x in atoms if isinstance(x, FloorMod) and x.a is axis.var and isinstance(x.b, IntImm)}
    return count if len(counts) == 1 and 1 < (count := counts.pop()) <= _MOST_INTERLEAVED else 1


def mean_length(stage: Stored, k: IterVar) -> int:
    """Guess the length of a ragged axis. Its rows, taken together, pass once over a tensor that it runs along."""
    rows = (x for x in stage.op.axis if x.var in k.dom.min.variables)
    lists = (x.tensor.shape[n] for x in stage.accesses for n, index in enumerate(x.indices) if index.slope(k.var))
    entries = next(map(guess, filter(is_foreseen, lists)), None)
    return stage.extents[k] if entries is None else max(ceil_div(entries, math.prod(map(estimate, rows))), 1)


def periods(stage: Stored, axis: IterVar) -> list[int]:
    """List the numbers of steps for which some reads stay in place, if each divides the next."""
    found = sorted({pace(x, axis).period for x in stage.accesses} - {1})
    return found if all(b % a == 0 for a, b in pairwise(found)) else []

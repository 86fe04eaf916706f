"""Which of a host function's temporaries can take turns in the same memory."""

from __future__ import annotations

from tex.tir.buffer import Buffer
from tex.tir.expr import IntImm
from tex.tir.gpu.instructions import TensorMap
from tex.tir.queries.memory import free_names
from tex.tir.stmt import Allocate, Launch, parts_of, statements


def taking_turns(scope: Allocate) -> list[dict[Buffer, int]]:
    """Group the buffers of constant size, with their bytes, so that no two of a group are needed together.

    The first of each group is its largest.
    """
    sizes = zip(scope.buffers, scope.sizes, strict=True)
    nbytes = {x: size.value * x.dtype.itemsize for x, size in sizes if isinstance(size, IntImm)}
    uses: dict[Buffer, list[int]] = {}
    for n, step in enumerate(parts_of(scope.body)):
        args = (x for launch in statements(step) if isinstance(launch, Launch) for x in launch.args)
        launched = (x.source if isinstance(x, TensorMap) else x for x in args)
        for buffer in (x for x in (*launched, *free_names(step)) if isinstance(x, Buffer) and x in nbytes):
            uses.setdefault(buffer, []).append(n)
    groups: list[dict[Buffer, int]] = []
    for buffer in sorted(uses, key=lambda x: -nbytes[x]):
        first, last = uses[buffer][0], uses[buffer][-1]
        free = (x for x in groups if all(uses[other][-1] < first or last < uses[other][0] for other in x))
        if (group := next(free, None)) is None:
            groups.append(group := {})
        group[buffer] = nbytes[buffer]
    return groups

"""The loop that `in_slabs` leaves to the host. It has a stage's kernel, and all those that depend on its variable."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tex.errors import ScheduleError
from tex.schedule.lower.placement import Placed, Placement
from tex.schedule.stage import Stage
from tex.tir.expr import Expr
from tex.tir.stmt import Stmt, loop, seq


def in_host_loops(
    roots: Sequence[Placed | Stage],
    program: Placement,
    build: Callable[[Placed | Stage], Stmt],
    count: Callable[[Placed], Expr],
) -> Iterator[Stmt]:
    """Build the roots in their order, but for those that wait for such a loop. `count` gives its extent."""
    owners = {inner: x for x in program.stages if x.stage.host_loop for inner in _roots_inside(x, program)}
    for root in (x for x in roots if x not in owners):
        if isinstance(root, Placed) and root.stage.host_loop:
            kernels = (build(x) for x in roots if x is root or (isinstance(x, Placed) and owners.get(x) is root))
            yield loop(root.stage.host_loop.number, count(root), seq(kernels))
        else:
            yield build(root)


def _roots_inside(owner: Placed, program: Placement) -> list[Placed]:
    assert owner.stage.host_loop is not None
    (leaf, number, span), stage = owner.stage.host_loop, owner.stage
    inside = [x for x in program.stages if any(number in part.variables for part in x.expressions)]
    for known in inside:
        inside += (x for x in known.readers if x is not owner and x not in inside)
    is_plain = owner.parent is None and owner.shared is None and owner.scan is None and not stage.is_inlined
    if not is_plain or stage.leaf_iter_vars[0] is not leaf or leaf in stage.marks or leaf in stage.bindings:
        why = f"{leaf.name} runs on the host, so it must stay the first loop of a root stage, with no mark"
    elif whole := next((x for x in inside if x.is_result), None):
        why = f"{whole.name} holds just one slab, and is wanted whole"
    else:
        return [x.root.head for x in inside if x.root is not owner]
    raise ScheduleError(
        f"cannot compute {owner.name} in slabs",
        at=span,
        why=why,
        fix="keep the loop over slabs first and unmarked, and leave the stages inside it out of args",
        kind="bad-schedule",
    )

"""Let a function say which of its root stages it starts, while `runtime/call/marks.py` listens.

for i in range(n): B[i] = ...          if tex_has_listener(): call_packed("tex.stage", "B")
for i in range(n): C[i] = ...    =>    for i in range(n): B[i] = ...
                                       if tex_has_listener(): call_packed("tex.stage", "C")
                                       for i in range(n): C[i] = ...
                                       if tex_has_listener(): call_packed("tex.stage", "")

It comes after all other passes, so the loops are those of a function without marks.
"""

from __future__ import annotations

from collections.abc import Collection

from tex.dtype import INT32
from tex.tir.buffer import Buffer
from tex.tir.expr import NE, ZERO, StringImm
from tex.tir.external import ExternCall, PackedCall
from tex.tir.faults import unlikely
from tex.tir.queries.kernels import steps_of
from tex.tir.queries.memory import buffers_allocated, buffers_written
from tex.tir.stmt import Allocate, Evaluate, SeqStmt, Stmt, guard, map_bodies, seq
from tex.tir.text import distinct_names

HAS_LISTENER = """\
__attribute__((weak, visibility("default"))) int32_t tex_listeners;
static inline int32_t tex_has_listener(void) { return tex_listeners; }"""


def stages_of_steps(body: Stmt, among: Collection[str]) -> dict[Stmt, str]:
    """Name each outermost nest after the last buffer with such a name that it leaves. Namesakes get numbers.

    A nest that leaves none, such as the sum into a local cache, prepares the next that does, and has its name.
    """
    results: dict[Stmt, Buffer] = {}
    waiting = []
    for step in steps_of(body):
        own, written = buffers_allocated(step), buffers_written(step)
        waiting += [step] if written else []
        if left := [x for x in written if x.name in among and x not in own]:
            results |= dict.fromkeys(waiting, left[-1])
            waiting.clear()
    buffers = dict.fromkeys(results.values())
    names = dict(zip(buffers, distinct_names(x.name for x in buffers), strict=True))
    return {step: names[x] for step, x in results.items()}


def mark_stages(body: Stmt, among: Collection[str]) -> Stmt:
    stages, started = stages_of_steps(body, among), [""]

    def marked(stmt: Stmt) -> Stmt:
        if isinstance(stmt, SeqStmt):
            return seq(map(marked, stmt.seq))
        if isinstance(stmt, Allocate):
            return map_bodies(stmt, marked)
        if stages.get(stmt, started[-1]) == started[-1]:
            return stmt
        started.append(stages[stmt])
        return seq([_mark(stages[stmt]), stmt])

    def ended(stmt: Stmt) -> Stmt:
        return map_bodies(stmt, ended) if isinstance(stmt, Allocate) else seq([stmt, _mark("")])

    return ended(marked(body))


def _mark(stage: str) -> Stmt:
    has_listener = NE(ExternCall(INT32, "tex_has_listener", ()), ZERO)
    return guard(unlikely(has_listener), Evaluate(PackedCall(INT32, "tex.stage", (StringImm(stage),))))

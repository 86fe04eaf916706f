"""Give VNNI the signs that it takes, unsigned bytes times signed ones, and make up the difference after the loop.

                                        for k in range(n):
for k in range(n):                          C[0] = dot_us(a ^ 0x80, b, C[0]);  C[1] = dot_us(c ^ 0x80, b, C[1])
    C[0] = dot_ss(a, b, C[0])    =>         excess = dot_us(0x80, b, excess)
    C[1] = dot_ss(c, b, C[1])           C[0] -= excess;  C[1] -= excess

Flipping a byte's top bit moves it by 128, from one kind to the other.
"""

from __future__ import annotations

from tex.arith.poly import integer
from tex.passes.cpu.runs import tile_updates
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, const
from tex.tir.node import find
from tex.tir.stmt import BufferStore, For, Prefetch, Stmt, allocate, rewrite_statements, seq

_TOP_BITS = 0x80808080 - (1 << 32)


def mix_byte_signs(stmt: Stmt) -> Stmt:
    return rewrite_statements(stmt, lambda x: _mixed(_mixed(x, "dot_ss"), "dot_uu"))


def _mixed(loop: Stmt, name: str) -> Stmt:
    if not isinstance(loop, For) or not (updates := tile_updates(loop, name)):
        return loop
    dtype, calls = updates[0][1].dtype, [call for _, call in updates]
    if any(x.dtype is not dtype for x in calls) or len({x.indices[0] for x, _ in updates}) < len(updates):
        return loop
    side = min((0, 1), key=lambda n: len({x.args[n] for x in calls}))  # which stays as it is
    kept = [*dict.fromkeys(x.args[side] for x in calls)]
    excess, tops = Buffer("excess", dtype, (integer(len(kept)),), "local"), const(_TOP_BITS, dtype)
    slots = {x: BufferLoad(excess, (integer(n),)) for n, x in enumerate(kept)}

    def product(moved: Expr, same: Expr, total: Expr) -> Expr:
        return e.Call(dtype, "dot_us", (moved, same, total) if name == "dot_ss" else (same, moved, total))

    def flipped(x: Expr) -> Expr:
        return e.Call(dtype, "flip_bytes", (x,))

    body = [x.replace(value=product(flipped(y.args[1 - side]), y.args[side], y.args[2])) for x, y in updates]
    body += [BufferStore(excess, product(tops, x, slot), slot.indices) for x, slot in slots.items()]
    before = (BufferStore(excess, const(0, dtype), slot.indices) for slot in slots.values())
    after = (x.replace(value=e.Sub(y.args[2], slots[y.args[side]])) for x, y in updates)
    return allocate([excess], seq([*before, loop.replace(body=seq([*find(loop, Prefetch), *body])), *after]))

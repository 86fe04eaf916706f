"""Turn the local arrays that tensor cores work on into arrays of fragments, and refuse what the hardware cannot do.

A = allocate([512], "local")                          A = fragments([2], "matrix_a", 16 × 16 × 16, "row_major")
tvm_load_matrix_sync(&A[0], i, 16, 16, 16, ...)  =>   tvm_load_matrix_sync(&A[i], ...)

What an array is for follows from its place in `tvm_mma_sync`, and its sizes and its layout from the other calls.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize
from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8
from tex.errors import ScheduleError
from tex.passes.common.context import map_in_context
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, Add, BufferLoad, Expr, FloorDiv, FloorMod, IntImm, StringImm
from tex.tir.external import Address
from tex.tir.gpu.wmma import MATRIX_BYTES, MATRIX_LANES, MatrixCall, WmmaTiles, uses_tensor_cores
from tex.tir.node import Node, find, rewrite, walk
from tex.tir.queries.conditions import conjuncts
from tex.tir.queries.divergence import Divergence
from tex.tir.queries.kernels import kernel_parts, map_kernels, tag_of
from tex.tir.queries.memory import buffers_allocated
from tex.tir.stmt import Allocate, BufferStore, Evaluate, For, IfThenElse, Stmt, While, statements

_SIZES = (16, 16, 16), (32, 8, 16), (8, 32, 16)
_SUMS = {FLOAT16: (FLOAT32, FLOAT16), BFLOAT16: (FLOAT32,), INT8: (INT32,), UINT8: (INT32,)}  # by the operands' type
_USES = "accumulator", "matrix_a", "matrix_b", "accumulator"  # in tvm_mma_sync
_STRIDE_BYTES = 16  # of which a matrix's stride must be a multiple


def _refusal(buffer: Buffer, why: str, fix: str) -> ScheduleError:
    what = f"tensor cores cannot work on {buffer.name}"
    return ScheduleError(what, at=buffer.span, why=why, fix=fix, kind="bad-fragment")


def _arrays(call: MatrixCall) -> list[Buffer]:
    starts = call.args[::2] if call.name == "tvm_mma_sync" else call.args[:1]
    return [start.buffer for start in starts if isinstance(start, Address)]


def fragment_arrays(root: Stmt) -> set[Buffer]:
    return {buffer for call in find(root, MatrixCall) for buffer in _arrays(call)} if root.calls_out else set()


def declare_fragments(stmt: Stmt, facts: Facts) -> Stmt:
    if not uses_tensor_cores(stmt):
        return stmt
    return _checked(map_kernels(stmt, lambda x: _declared(x) if uses_tensor_cores(x) else x), facts)


def _declared(kernel: For) -> Stmt:
    calls = find(kernel, MatrixCall)
    _check_whole_warps(kernel, calls)
    arrays = {buffer: _described(buffer, calls) for call in calls for buffer in _arrays(call)}
    _check_only_calls_touch(kernel, arrays)
    for call in (call for call in calls if call.name == "tvm_mma_sync"):
        d, a, b, c = (arrays[buffer] for buffer in _arrays(call))
        if len({x.sizes for x in (d, a, b, c)}) > 1:
            why = f"it is for a product of {d.sizes}, {a.name} for {a.sizes} and {b.name} for {b.sizes}"
            raise _refusal(d, why, "give all three the same m, n and k")
        if a.dtype is not b.dtype or not {c.dtype, d.dtype} <= {*_SUMS.get(a.dtype, ())}:
            fix = "multiply float16 or bfloat16 into float32, float16 into float16, or int8 or uint8 into int32"
            raise _refusal(d, f"it sums products of {a.dtype} and {b.dtype} as {d.dtype}", fix)

    def slot(start: Expr, index: Expr) -> Expr:
        """Point at a fragment. `start` is past the array's start if virtual threads have made copies of it."""
        assert isinstance(start, Address)
        array = arrays[start.buffer]
        first = FloorDiv(start.indices[0], integer(_elements(array.use, array.sizes)))
        return Address(array, (normalize(Add(first, index), Facts()).expr(),))

    def rule(node: Node) -> Node:
        if isinstance(node, Allocate):
            sizes = (arrays[x].size if x in arrays else n for x, n in zip(node.buffers, node.sizes, strict=True))
            return Allocate(tuple(arrays.get(x, x) for x in node.buffers), tuple(sizes), node.body)
        if not isinstance(node, MatrixCall):
            return node
        if node.name == "tvm_mma_sync":
            return node.replace(args=tuple(map(slot, node.args[::2], node.args[1::2])))
        return node.replace(args=(slot(*node.args[:2]), *node.args[5:]))

    return rewrite(kernel, rule)


def _elements(use: str, sizes: tuple[int, ...]) -> int:
    m, n, k = sizes
    return {"matrix_a": m * k, "matrix_b": k * n, "accumulator": m * n}[use]


def _described(buffer: Buffer, calls: list[MatrixCall]) -> WmmaTiles:
    products = (zip(_arrays(call), _USES, strict=True) for call in calls if call.name == "tvm_mma_sync")
    uses = {use for operands in products for x, use in operands if x is buffer} or {"accumulator"}
    own = [call for call in calls if call.name != "tvm_mma_sync" and _arrays(call) == [buffer]]
    sizes = {tuple(map(int, call.args[2:5])) for call in own}
    layouts = {x.value for call in own for x in call.args if isinstance(x, StringImm) and uses != {"accumulator"}}
    if several := next((x for x in (uses, set(map(str, sizes)), layouts) if len(x) > 1), None):
        why = f"it is used as {' and as '.join(sorted(several))}"
        raise _refusal(buffer, why, "give each use a cache of its own")
    if not sizes:
        raise _refusal(buffer, "nothing fills it", "tensorize its stage with tvm_load_matrix_sync or tvm_fill_fragment")
    (use,), (size,) = uses, sizes
    if size not in _SIZES:
        raise _refusal(buffer, f"its m, n and k are {size}", f"use one of {', '.join(map(str, _SIZES))}")
    if use != "accumulator" and any(call.name == "tvm_store_matrix_sync" for call in own):
        raise _refusal(
            buffer, "it is an operand of a product, and only sums can be stored", "store the wmma.accumulator"
        )
    if (count := Poly.of(buffer.size).value) is None:
        raise _refusal(buffer, f"its size is {buffer.size}", "attach it where it has a constant size")
    shape = (integer(math.ceil(count / _elements(use, size))),)
    layout = "" if use == "accumulator" else min(layouts, default="row_major")
    return WmmaTiles(buffer.name, buffer.dtype, shape, "local", span=buffer.span, use=use, sizes=size, layout=layout)


def _check_only_calls_touch(kernel: For, arrays: dict[Buffer, WmmaTiles]) -> None:
    if buffer := next((x for x in arrays if x.scope != "local" or x not in buffers_allocated(kernel)), None):
        raise _refusal(buffer, f"it is {buffer.scope}", 'give it a scope such as "wmma.accumulator", and attach it')
    for access in walk(kernel, lambda x: isinstance(x, MatrixCall)):
        if isinstance(access, BufferLoad | BufferStore) and access.buffer in arrays:
            why = (
                "a warp holds its elements in an order that only the hardware knows, but a stage takes them one by one"
            )
            raise _refusal(access.buffer, why, "tensorize each stage that reads or writes it")


def _check_whole_warps(kernel: For, calls: list[MatrixCall]) -> None:
    first, threads = _arrays(calls[0])[0], {tag_of(loop): loop for loop in kernel_parts(kernel)[0]}
    along = threads.get("threadIdx.x")
    if along is None or not isinstance(along.extent, IntImm) or along.extent.value % MATRIX_LANES:
        why = f"threadIdx.x has {along.extent if along else 1} threads, which are not whole warps"
        raise _refusal(first, why, f"bind loops of {MATRIX_LANES} to threadIdx.x, and the warps to threadIdx.y and z")
    for control in filter(Divergence(kernel, [along.loop_var]).affects, _controls(kernel)):
        if not (isinstance(control, LT) and control.a is along.loop_var and Poly.of(control.b).value == MATRIX_LANES):
            why = f"the lanes of a warp must make each call together, but `{control}` differs between them"
            raise _refusal(first, why, "leave threadIdx.x unbound in the tensorized stages")


def _controls(kernel: For) -> Iterator[Expr]:
    """List the expressions that decide whether the calls are made, and with what."""
    for stmt in filter(uses_tensor_cores, statements(kernel)):
        match stmt:
            case IfThenElse(condition) | While(condition):
                yield from conjuncts(condition)
            case For(_, start, extent):
                yield from (start, extent)
            case Evaluate(value):
                yield value


def _checked(stmt: Stmt, facts: Facts) -> Stmt:
    """Check the places and strides of the calls. What depends on data is left to the hardware."""
    if not isinstance(stmt, Evaluate) or not isinstance(stmt.value, MatrixCall):
        return map_in_context(stmt, facts, _checked) if stmt.calls_out else stmt
    for place, pointer in enumerate(stmt.value.args):
        if not isinstance(pointer, Address):
            continue
        buffer, (index,) = pointer.buffer, pointer.indices
        if isinstance(buffer, WmmaTiles):
            low, high = facts.interval(normalize(index, facts))
            if low < 0 or high >= int(buffer.size):
                raise _refusal(
                    buffer,
                    f"it has {buffer.size} fragment(s), but their index runs from {low} to {high}",
                    "count whole fragments in that index",
                )
        elif buffer.scope == "local":
            raise _refusal(buffer, "a matrix is loaded from, and stored to, memory that a warp shares", 'use "shared"')
        else:
            _check_multiple(buffer, "a matrix starts at", index, MATRIX_BYTES, facts)
            _check_multiple(buffer, "its stride is", stmt.value.args[place + 1], _STRIDE_BYTES, facts)
    return stmt


def _check_multiple(buffer: Buffer, what: str, x: Expr, nbytes: int, facts: Facts) -> None:
    unit = nbytes // buffer.dtype.itemsize
    rest = normalize(FloorMod(x, integer(unit)), facts)
    if rest.value != 0 and not x.reads:
        why = f"{what} {normalize(x, facts).expr()}, which must be a multiple of {unit} elements"
        fix = "copy it to a shared stage, and pad that with storage_align"
        is_symbolic = not rest.expr().variables <= facts.loops.keys()
        raise _refusal(buffer, why, f"declare its size as {unit} * n; or {fix}" if is_symbolic else fix)

"""Give each thread its own part of a block's sums, and turn each product into the instructions of its family.

C = allocate([64, 64], distributed)         C = allocate([1, 8, 2, 2], "local")
C += mma(A, B.T)                      =>    for k in unrolled(4):
D[i, j] = C[i, j]                               load_matrices(a, A[.., k * 16 + ..]); load_matrices(b, B[..])
                                                for j in unrolled(8): warp_mma(C[0, j], a, b[j])
                                            D[i, j] = C[0, j // 8, i // 8 % 2, j % 2]

Each access of a sum is proved to be made by the thread that holds it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize
from tex.base.chips import WARP
from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT32, DType
from tex.errors import ScheduleError, stage_in_code
from tex.passes.common.context import map_in_context
from tex.schedule.tensor_cores import SIDE, refusal
from tex.tir.api.intrinsics import reinterpret
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ONE, TRUE, ZERO, BufferLoad, Expr, Select, Var, const, convert
from tex.tir.external import Address
from tex.tir.gpu.instructions import (
    STEP_BYTES,
    WARPGROUP,
    BeginProducts,
    Commit,
    DeviceFunction,
    LoadMatrices,
    Mma,
    Wait,
    WarpgroupMma,
    WarpMma,
    whole,
)
from tex.tir.gpu.layouts import ROW_BYTES, Digit, Distributed, Swizzled
from tex.tir.node import Node, rewrite
from tex.tir.queries.kernels import hardware_loops, tag_of
from tex.tir.queries.memory import buffers_allocated
from tex.tir.stmt import NOTHING, Allocate, BufferStore, For, ForKind, Stmt, allocate, loop, seq, statements

_LEADING = {BFLOAT16: 0xFFFF0000, FLOAT16: 0xFFFFE000}  # the bits of a float32 that each half has


def lower_products(stmt: Stmt, facts: Facts) -> Stmt:
    if not stmt.calls_out:
        return stmt
    if not isinstance(stmt, For) or not stmt.is_hardware:
        return map_in_context(stmt, facts, lower_products)
    distributed = [x for x in buffers_allocated(stmt) if isinstance(x, Distributed)]
    return _Block(stmt, distributed).lowered(stmt, facts) if distributed else stmt


def _refusal(buffer: Buffer, why: str, fix: str) -> ScheduleError:
    return refusal(buffer.name, why, fix, buffer.span)


def _unrolled(extents: dict[Var, int], body: Stmt) -> Stmt:
    for var, extent in reversed(extents.items()):
        body = loop(var, integer(extent), body, ForKind.UNROLLED)
    return body


def _at(buffer: Buffer, indices: Iterable[Expr | int], access: str) -> Address:
    return Address(buffer, tuple(map(convert, indices)), None, access)


class _Operand:
    """An operand in shared memory, whose elements are named by their row or column, and their term."""

    def __init__(self, start: Address, ends_in_k: bool, depth: int) -> None:
        self.buffer, self.ends_in_k = start.buffer, ends_in_k
        self.depth, self.step = depth, STEP_BYTES // self.buffer.dtype.itemsize
        if not ends_in_k and self.buffer.dtype.itemsize != 2:
            why = f"its rows do not run along the terms, and only halves can be transposed, not {self.buffer.dtype}"
            raise _refusal(self.buffer, why, "store it with the terms for its last dimension")

    def at(self, own: Expr, term: Expr) -> Address:
        return _at(self.buffer, (own, term) if self.ends_in_k else (term, own), "r")

    def load(self, to: Address, own: Expr, term: Expr, lane: Expr, is_left: bool) -> Stmt:
        """Load 16 rows or columns. The second matrix has a left operand's next rows, or a right one's next terms."""
        second, third = lane // 8 % 2, lane // 16
        own += (second if is_left else third) * 8
        term += (third if is_left else second) * (self.step // 2)
        row = self.at(own + lane % 8, term) if self.ends_in_k else self.at(own, term + lane % 8)
        return LoadMatrices(to, row, not self.ends_in_k)

    def panel_bytes(self, width: int) -> int:
        """Give what a descriptor says of this operand, of which a warpgroup takes `width` rows or columns."""
        if not isinstance(self.buffer, Swizzled):
            raise _refusal(
                self.buffer, "wgmma reads swizzled operands", f"call {stage_in_code(self.buffer.name)}.swizzle()"
            )
        if not self.ends_in_k and width % self.buffer.panel_width:
            why = f"wgmma transposes {self.buffer.panel_width} columns at a time, and a warp has {width}"
            raise _refusal(self.buffer, why, "store it with the terms for its last dimension, or widen the tile")
        return 0 if self.ends_in_k else self.depth * ROW_BYTES


class _Block:
    def __init__(self, kernel: For, distributed: Sequence[Distributed]) -> None:
        threads = [x for x in statements(kernel) if isinstance(x, For) and x.level in ("threadIdx", "vthread")]
        along = next(x for x in hardware_loops(kernel) if tag_of(x) == "threadIdx.x")
        for buffer in distributed:
            has_others = any(x is not along and x.extent is not ONE for x in threads)
            if has_others or Poly.of(along.extent).value != buffer.layout.threads:
                given = ", ".join(f"{x.extent} of {tag_of(x)}" for x in threads)
                why = f"its warps are {buffer.layout.threads} threads of threadIdx.x, but the block has {given}"
                raise _refusal(buffer, why, f"bind only threadIdx.x, to loops of at most {buffer.layout.threads}")
        self._thread = along.loop_var
        self._arrays: dict[Buffer, Buffer] = {x: _array_for(x) for x in distributed}

    def lowered(self, stmt: Stmt, facts: Facts) -> Stmt:
        def in_registers(node: Node) -> Node:
            if isinstance(node, BufferLoad | BufferStore) and isinstance(buffer := node.buffer, Distributed):
                self._check_is_own(buffer, node, facts)
                place = dict(zip(buffer.sides, node.indices, strict=True))
                indices = tuple(digit.of(place) for digit in _register_digits(buffer))
                return node.replace(buffer=self._arrays[buffer], indices=indices)
            return node

        if isinstance(stmt, Mma):
            return self._product(stmt)
        stmt = map_in_context(stmt, facts, self.lowered)
        if isinstance(stmt, Allocate):
            return allocate([self._arrays.get(x, x) for x in stmt.buffers], stmt.body)
        return rewrite(stmt, in_registers, lambda x: x is not stmt and (isinstance(x, Stmt) or not x.reads))

    def _check_is_own(self, buffer: Distributed, access: BufferLoad | BufferStore, facts: Facts) -> None:
        owns = buffer.layout.digits_of_thread(self._thread).items()
        place = dict(zip(buffer.sides, access.indices, strict=True))
        gaps = (normalize(digit.of(place) - own, facts) for digit, own in owns if digit.dimension in place)
        if isinstance(access, Address) or not all(facts.is_nonnegative(x) and facts.is_nonnegative(-x) for x in gaps):
            why = f"a thread takes {buffer.name}[{', '.join(map(str, access.indices))}], which another one may hold"
            raise _refusal(buffer, why, f"call s[reader].distribute(rows, columns, {stage_in_code(buffer.name)})")

    def _product(self, mma: Mma) -> Stmt:
        matrix = mma.sums.buffer
        assert isinstance(matrix, Distributed)
        layout, sums, lane = matrix.layout, self._arrays[matrix], self._thread % WARP
        right = _Operand(mma.right, mma.right_ends_in_k, mma.depth)
        digits = layout.digits_of_thread(self._thread)
        warp_column, warp_row, *_ = (digits[x] for x in layout.thread_digits)
        k, piece, i, j = (Var(name, INT32) for name in ("k", "piece", "i", "j"))
        rows, columns, steps = int(sums.shape[0]), layout.warp_width, mma.depth // right.step
        first_row, first_column, term = i * SIDE * layout.warps[0], warp_column * columns, k * right.step
        each = ({piece: mma.pieces} if mma.pieces > 1 else {}) | {i: rows}
        if is_held := isinstance(mma.left.buffer, Distributed):
            a, packing = _packed(self._arrays[mma.left.buffer], right.buffer.dtype, mma.pieces)
            own_a = _at(a, (piece if mma.pieces > 1 else 0, i, k * 4), "r")
        else:
            left = _Operand(mma.left, mma.left_ends_in_k, mma.depth)
            own_a, packing = _at(a := _registers(left.buffer, rows), (i, ZERO), "r"), NOTHING

        if mma.family == "wgmma":
            height, held = WARPGROUP * SIDE, (whole(sums, "rw"),)
            start = own_a if is_held else left.at(first_row + warp_row // WARPGROUP * height, term)
            strides = 0 if is_held else left.panel_bytes(height), right.panel_bytes(columns)
            adds = LT(ZERO, k + (piece if mma.pieces > 1 else 0)) if mma.is_first else TRUE
            product: Stmt = WarpgroupMma(
                _at(sums, (i, 0, 0, 0), "rw"), start, right.at(first_column, term), columns, *strides, adds
            )
            begin = BeginProducts((*held, whole(a, "r")) if is_held else held)
            body = seq([begin, _unrolled({k: steps} | each, product), Commit("products"), Wait("products", 0, held)])
        else:
            b = _registers(right.buffer, columns // SIDE)
            load_b = right.load(_at(b, (j, ZERO), "w"), first_column + j * SIDE, term, lane, is_left=False)
            loads = [_unrolled({j: columns // SIDE}, load_b)]
            if not is_held:
                load_a = left.load(_at(a, (i, ZERO), "w"), first_row + warp_row * SIDE, term, lane, is_left=True)
                loads.insert(0, _unrolled({i: rows}, load_a))
            types = (right if is_held else left).buffer.dtype, right.buffer.dtype
            product = WarpMma(_at(sums, (i, j, 0, 0), "rw"), own_a, _at(b, (j // 2, j % 2 * 2), "r"), types)
            step = allocate([b] if is_held else [a, b], seq([*loads, _unrolled(each | {j: columns // 8}, product)]))
            body = seq([_zeros(sums) if mma.is_first else NOTHING, _unrolled({k: steps}, step)])
        return allocate([a], seq([packing, body])) if is_held else body


def _packed(numbers: Buffer, dtype: DType, pieces: int) -> tuple[Buffer, Stmt]:
    """Round a thread's part of a left operand, two neighbours to a register. Two tiles of 16 × 8 make one operand."""
    rows, columns = map(int, numbers.shape[:2])
    packed = Buffer(f"{numbers.name}.packed", UINT32, tuple(map(integer, (pieces, rows, columns * 2))), "local")
    i, n = Var("i", INT32), Var("n", INT32)
    pair: list[Expr] = [BufferLoad(numbers, (i, n // 2, n % 2, integer(neighbour))) for neighbour in (0, 1)]
    stores, leading = [], const(_LEADING[dtype], UINT32)
    for piece in range(pieces):
        own = pair if piece == pieces - 1 else [reinterpret(FLOAT32, reinterpret(UINT32, x) & leading) for x in pair]
        stores.append(BufferStore(packed, DeviceFunction(UINT32, str(dtype), tuple(own)), (integer(piece), i, n)))
        pair = [Select(abs(x) < math.inf, x - part, x) for x, part in zip(pair, own, strict=True)]
    return packed, _unrolled({i: rows, n: columns * 2}, seq(stores))


def _zeros(array: Buffer) -> Stmt:
    extents = {Var("n", INT32): int(extent) for extent in array.shape}
    return _unrolled(extents, BufferStore(array, const(0, array.dtype), tuple(extents)))


def _register_digits(matrix: Distributed) -> list[Digit]:
    return [digit for digit in matrix.layout.register_digits if digit.dimension in matrix.sides]


def _array_for(matrix: Distributed) -> Buffer:
    shape = tuple(integer(digit.extent) for digit in _register_digits(matrix))
    return Buffer(matrix.name, matrix.dtype, shape, "local", span=matrix.span, is_cold=matrix.is_cold)


def _registers(operand: Buffer, count: int) -> Buffer:
    return Buffer(f"{operand.name}.fragments", UINT32, (integer(count), integer(4)), "local", span=operand.span)

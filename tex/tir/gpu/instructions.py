"""A GPU's copies and products, and the waits for those that run in the background.

Each names its memory by an `Address`, which says whether it is read or written. So the passes that place barriers,
look for races or move buffers need know none of them.
"""

from __future__ import annotations

from typing import Literal

from tex.base.chips import Family
from tex.dtype import FLOAT32, INT32
from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, Call, Expr, Var, cast, const, convert
from tex.tir.external import Address, ExternCall
from tex.tir.stmt import Instruction

Queue = Literal["copies", "products"]

STEP_BYTES = 32  # of the terms in a row of an operand, that one instruction takes
WARPGROUP = 4  # warps


class WarpShuffle(ExternCall):
    """An exchange `(value, n, width)` in groups of `width` lanes.

    The value comes from lane `n` ("shfl"), from `n` lanes on ("shfl_down"), or from lane `own ^ n` ("shfl_xor").
    """


def shuffled(how: str, x: Expr, number: Expr | int, width: int) -> Expr:
    """Take a value from another lane. Narrow ones travel as 32 bits."""
    carrier = x.dtype if x.dtype.bits >= 32 else FLOAT32 if x.dtype.is_float else INT32
    return cast(WarpShuffle(carrier, how, (cast(x, carrier), convert(number), const(width))), x.dtype)


def in_any_thread(flags: Expr) -> Expr:
    """Tell whether an integer is not 0 in some thread of the block. It is a barrier, so all of them must ask."""
    return ExternCall(INT32, "__syncthreads_or", (flags,)) != 0


class DeviceFunction(Call):
    """A function of floats that is one instruction.

    It is "max" or "min"; "exp2" or "inverse", which have no subnormals; "float16" or "bfloat16", which rounds two
    numbers and packs them into 32 bits; or "taint", which is `a + 0 * b` for two such pairs of float16.
    """


class Copy(Instruction):
    """A copy of `count` neighbouring elements in one access. Both places are multiples of `count`."""

    to: Address
    source: Address
    count: int


class StartCopy(Copy):
    """A copy from global to shared memory, in the background. It reads the first `valid` elements, and adds zeros."""

    valid: Expr


class CopyBox(Instruction):
    """A copy that fills a swizzled buffer with the `box` at `corner` in a view of `source`, and with zeros outside it.

    The view starts at `offset`, and is the same in all blocks. All the threads of a block make the copy together, as
    they do the five statements that it turns into.
    """

    to: Address
    source: Address
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    corner: tuple[Expr, ...]
    box: tuple[int, ...]


class TensorMap(Var):
    """The parameter by which a kernel knows such a view. The host makes it, so no pass sees these fields."""

    source: Buffer
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]  # of one panel


class OpenMbarriers(Instruction):
    """Make `count` mbarriers. No thread may wait for them before the next barrier."""

    first: Address
    count: int


class ExpectBytes(Instruction):
    """Begin a phase of an mbarrier, which ends once boxes of so many bytes have landed."""

    full: Address
    nbytes: int


class StartBox(Instruction):
    """Have the copy engine fill one panel in the background. A barrier must stand between this and its wait."""

    to: Address
    tensor: TensorMap
    corner: tuple[Expr, ...]
    full: Address


class WaitForBoxes(Instruction):
    """Wait for the end of a phase, whose number has this `parity`."""

    full: Address
    parity: Expr


class CloseMbarriers(Instruction):
    """Give up the memory of mbarriers. A barrier must stand between their last wait and this."""

    first: Address
    count: int


class Commit(Instruction):
    """Make a group of the copies, or the products, that this thread has started since its last."""

    queue: Queue


class Wait(Instruction):
    """Wait for all but the last `pending` groups. Only then may the `sums` of those products be touched."""

    queue: Queue
    pending: int
    sums: tuple[Address, ...] = ()


class Mma(Instruction):
    """sums += left @ right, by all the threads of a block. Each is the whole of a buffer with two dimensions.

    An operand that `ends_in_k` has the terms for its last dimension. A left one in registers is float32, and is the sum
    of so many `pieces` of the right one's type.
    """

    sums: Address
    left: Address
    right: Address
    left_ends_in_k: bool
    right_ends_in_k: bool
    depth: int  # the terms
    family: Family
    pieces: int = 1
    is_first: bool = False  # whether the sums have no value yet


class LoadMatrices(Instruction):
    """Fill four registers in each lane from four matrices of 8 rows of 16 bytes. Each lane names one `row`."""

    to: Address
    row: Address
    transposes: bool


class WarpMma(Instruction):
    """Add to 16 × 8 sums the product of two operands in a warp's registers, whose elements are of the `types`."""

    sums: Address
    left: Address
    right: Address
    types: tuple[str, ...]


class BeginProducts(Instruction):
    """Hand the `sums` to the products that follow."""

    sums: tuple[Address, ...]


class WarpgroupMma(Instruction):
    """Start to add to 64 × `columns` sums the product of two operands in swizzled shared memory.

    An operand's `panel_bytes` are 0 if it ends in the terms, and otherwise the distance between its panels. The left
    one may be four registers instead. Unless the product `adds`, it replaces the sums.
    """

    sums: Address
    left: Address
    right: Address
    columns: int
    left_panel_bytes: int
    right_panel_bytes: int
    adds: Expr


def whole(buffer: Buffer, access: str) -> Address:
    """Point at the start of a buffer."""
    return Address(buffer, (ZERO,) * len(buffer.shape), None, access)

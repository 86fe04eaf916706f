"""The stages that `in_pieces` adds: a float32 product as several of bfloat16. Nothing here changes a schedule.

    x = x0 + x1 + x2        x0 = bfloat16(x),  x1 = bfloat16(x - x0),  x2 = x - x0 - x1
    x * y ≈ x2 * y0 + x1 * y1 + x1 * y0 + x0 * y2 + x0 * y1 + x0 * y0

Each piece is at most 2⁻⁸ of the one before, so the three products that are left out are below a float32's last bit.
The small products come first, so that only the last needs its sums flushed.

The numbers are scaled first, which makes even the pieces of the smallest float32 normal numbers. Whatever is then too
large, or was not finite, gives a result that is huge or NaN. Those results are computed again, the plain way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product

from tex.arith.poly import integer
from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from tex.errors import ScheduleError
from tex.schedule.matrices import narrowed, on_own_axes
from tex.te.contraction import as_contraction
from tex.te.fallbacks import FALLBACK
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import TRUE, ZERO, Const, Expr, Index, ProducerLoad, Select, cast, const, fold, negate
from tex.tir.queries.conditions import conjoin

PIECES = {BFLOAT16: 1, FLOAT16: 2, FLOAT32: 3}  # that hold a number of each type
_SCALE = 2.0**23  # from the least float32 to the least normal one
_LARGEST = 2.0**126  # of a scaled sum that cannot have overflowed


def products_of(left: DType, right: DType) -> list[tuple[int, int]]:
    """List the pairs of pieces that are multiplied, with the leading one last."""
    return [(a, b) for a, b in product(range(PIECES[left]), range(PIECES[right])) if a + b < 3][::-1]


def as_copy(value: Expr) -> tuple[Expr, ProducerLoad] | None:
    """Write a value as `read if condition else 0`, if it is that."""
    conditions = []
    while (
        isinstance(value, Select)
        and isinstance(value.false_value, Const)
        and value.false_value is const(0, value.dtype)
    ):
        conditions.append(value.condition)
        value = value.true_value
    return (conjoin(conditions), value) if isinstance(value, ProducerLoad) else None


def in_pieces(
    op: ComputeOp, name: str, sources: Sequence[Tensor], rules: Mapping[Operation, Operation]
) -> tuple[list[Operation], ComputeOp]:
    """Build the new stages, and the new rule of `op`. `rules` has what each stage computes now."""
    found, whole = as_contraction(op), op.reduction
    is_plain = found is not None and found.is_sum_of_products and whole is not None and whole.condition is TRUE
    reads = [narrowed(x) for x in (found.left, found.right)] if found is not None and is_plain else []
    if whole is None or not op.axis or whole.dtype is not FLOAT32 or [type(x) for x in reads] != [ProducerLoad] * 2:
        why = "it is not a float32 sum of the products of two tensors' elements"
        raise ScheduleError(f"cannot cut {name} into pieces", why=why, fix="call s.as_matrices first")
    left, right = sorted(
        (x for x in reads if isinstance(x, ProducerLoad)), key=lambda x: op.axis[-1].var in x.variables
    )
    pairs = products_of(left.dtype, right.dtype)
    number = new_axis("product", Range(ZERO, integer(len(pairs))), AxisKind.REDUCE)
    made = [_operand_pieces(read_tensor(x), source, rules) for x, source in zip((left, right), sources, strict=True)]
    a, b = (
        cast(pieces[-1](_looked_up(number, [pair[side] for pair in pairs]), *read.indices), FLOAT32)
        for side, (read, pieces) in enumerate(zip((left, right), made, strict=True))
    )
    scaled = whole.replace(source=(a * b,), axis=(number, *whole.axis))
    quick = on_own_axes(ComputeOp(f"{name}.scaled", op.axis, [scaled]))
    is_ordinary = abs(quick) < _LARGEST
    plain = on_own_axes(
        ComputeOp(f"{name}.plain", op.axis, [whole.replace(condition=negate(is_ordinary))], "", FALLBACK)
    )
    tensors = [*(x[0] for x in made), *(y for x in made for y in x[1:]), read_tensor(quick), read_tensor(plain)]
    for tensor in tensors:
        tensor.op.span = op.span
    return [x.op for x in tensors], op.with_body([Select(is_ordinary, quick * _SCALE**-2, plain)])


def _looked_up(number: IterVar, table: Sequence[int]) -> Expr:
    entry: Expr = integer(table[-1])
    for place in (n for n in reversed(range(1, len(table))) if table[n - 1] != table[n]):
        entry = Select(number.var < place, integer(table[place - 1]), entry)
    return Index(entry.dtype, entry)


def _operand_pieces(operand: Tensor, source: Tensor, rules: Mapping[Operation, Operation]) -> list[Tensor]:
    """Declare the pieces of `source`, and then those of the operand if that is another tensor."""
    if source is operand:
        return [_pieces_of(operand)]
    rule = rules[operand.op]
    copy = as_copy(rule.body[0]) if isinstance(rule, ComputeOp) else None
    if copy is None or copy[1].producer is not source:
        what = f"cannot make the pieces of {operand.name} from those of {getattr(source, 'name', source)}"
        raise ScheduleError(what, why="it does not only copy that tensor's elements", fix=f"give {operand.name} itself")
    (condition, read), pieces = copy, _pieces_of(source)
    piece = new_axis("piece", Range(ZERO, pieces.shape[0]), AxisKind.SPATIAL)
    value = fold(Select(condition, pieces(piece, *read.indices), const(0, BFLOAT16)))
    return [pieces, read_tensor(on_own_axes(ComputeOp(f"{operand.name}.pieces", [piece, *rule.axis], [value])))]


def _pieces_of(tensor: Tensor) -> Tensor:
    names = [x.name for x in tensor.op.root_axes[: tensor.ndim]] or [f"ax{n}" for n in range(tensor.ndim)]
    extents = {"piece": integer(PIECES[tensor.dtype])}.items(), zip(names, tensor.shape, strict=True)
    piece, *axes = (new_axis(name, Range(ZERO, n), AxisKind.SPATIAL) for part in extents for name, n in part)
    rest, parts = cast(tensor(*axes), FLOAT32) * _SCALE, []
    for _ in range(PIECES[tensor.dtype]):
        parts.append(cast(rest, BFLOAT16))
        rest -= cast(parts[-1], FLOAT32)
    value = parts[-1]
    for number in reversed(range(len(parts) - 1)):
        value = Select(piece.var < number + 1, parts[number], value)
    return ComputeOp(f"{tensor.name}.pieces", [piece, *axes], [value]).output(0)

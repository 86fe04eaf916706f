"""C with the vector types of GCC and Clang.

A vector of bools is one of int32, with -1 for true. Masked accesses use the instructions that x86 has for them,
and whatever has no vector form is a loop over the lanes in a helper.
"""

from __future__ import annotations

from collections.abc import Iterator

from tex.dtype import FLOAT64, INT32, DType
from tex.target.c.helpers import Helpers
from tex.target.c.printer import UNARY, Printer, call, combine, helper_for, operator_for
from tex.target.cpu.vector_casts import cast_vector, converted
from tex.target.cpu.vector_helpers import VectorHelpers, mask_like
from tex.target.cpu.vector_math.recipes import recipe
from tex.target.cpu.vector_memory import (
    fields,
    from_nearby,
    gathered,
    in_pieces,
    masked,
    short_load,
    shuffled,
    unmasked,
    words,
)
from tex.target.instruction_sets import InstructionSet
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr
from tex.tir.stmt import BufferStore, Stmt, Transpose, WordStore
from tex.tir.text import Text
from tex.tir.vectors import FieldLoad, WordLoad, active_lanes, per_word

# Loops over lanes that the C compiler may turn into a few instructions.
_VECTORIZED_BY_CC = ("shl", "shr", "popcount")


def _is_positive_constant(x: Expr) -> bool:
    return isinstance(x, e.Broadcast) and isinstance(x.value, e.IntImm) and x.value.value > 0


class VectorPrinter(Printer):
    def __init__(self, helpers: Helpers, instructions: InstructionSet) -> None:
        super().__init__(helpers)
        self.instructions, self.vectors = instructions, VectorHelpers(helpers, instructions)

    def type(self, dtype: DType) -> str:
        return self.vectors.type(dtype)

    def array(self, buffer: Buffer, size: int) -> str:
        is_wide = buffer.dtype.lanes == 1 and size * buffer.dtype.itemsize >= 64
        return super().array(buffer, size) + (" __attribute__((aligned(64)))" if is_wide else "")

    def spell(self, x: Expr) -> Text:
        match x:
            case _ if x.calls_out:
                return super().spell(x)
            case e.Call(_, "any", (mask,)):
                return call(self.vectors.any(mask.dtype), self.text(mask))
            case e.Call(_, "first_lane", (vector,)):
                return Text(f"{self.text(vector)}[0]")
            case e.Call(dtype, "first_lanes", (count,)):
                numbers, most = self._ramp(e.Ramp(e.ZERO, e.ONE, dtype.lanes)), dtype.lanes
                body = f"return {numbers} < (int32_t)(n < 0 ? 0 : n < {most} ? n : {most});"
                return call(
                    self.vectors.function(self.type(dtype), "first_lanes", dtype, "int64_t n", body), self.bare(count)
                )
            case WordLoad(buffer, (index,), mask):
                return self._words(buffer, index, mask, None)
            case FieldLoad(buffer, (index,)):
                name, body = f"fields{'_'.join(map(str, x.starts))}_of{x.span}", fields(self.vectors, x.starts, x.span)
                helper = self.vectors.function(self.type(x.dtype), name, x.dtype, "const void *p", body)
                return call(helper, self._address(buffer, index))
            case e.Call(_, "has_tiny", (e.BufferLoad(buffer, (start,)), count)):
                return call(self.vectors.has_tiny(), self._address(buffer, start), self.bare(count))
            case _ if x.dtype.lanes == 1:
                return super().spell(x)
            case e.Broadcast(value):
                return call(self.vectors.broadcast(x.dtype), self.bare(value))
            case e.Ramp():
                return self._ramp(x)
            case e.BufferLoad(buffer, (index,), mask) if index.dtype.lanes > 1:
                return self._access(buffer, index, mask, None)
            case e.Binary():
                return self._lanewise_binary(x)
            case e.Not(a):
                return Text(f"~{self.text(a).above(UNARY)}", UNARY)
            case e.Select(condition, yes, no) | e.Blend(condition, yes, no) if condition.dtype.lanes > 1:
                picks = converted(self.vectors, self.text(condition), condition.dtype, mask_like(x.dtype))
                return call(self.vectors.select(x.dtype), picks, self.text(yes), self.text(no))
            case e.Cast(dtype, value):
                return cast_vector(self.vectors, self.text(value), value.dtype, dtype)
            case e.Call(dtype, "reinterpret", (value,)):
                return self.cast(dtype, self.text(value))  # which between vectors keeps the bits
            case e.Call(dtype, "pow", (base, e.Broadcast(e.FloatImm(_, 2 | 3 as exponent)))):
                return self._function("square" if exponent == 2 else "cube", dtype, (base,))
            case e.Call(dtype, name, args):
                return self._function(name, dtype, args)
        return super().spell(x)

    def statement(self, stmt: Stmt) -> Iterator[str]:
        if isinstance(stmt, Transpose):
            yield f"{self.vectors.transpose(stmt.square.dtype, stmt.rows)}({self.names[stmt.square]});"
        else:
            yield from super().statement(stmt)

    def store(self, stmt: BufferStore) -> Iterator[str]:
        if stmt.indices[0].dtype.lanes == 1:
            yield from super().store(stmt)
            return
        masks = [] if stmt.predicate is None else [stmt.predicate]
        lines, (index, value, *masks) = self.prepare(stmt.indices[0], stmt.value, *masks)
        yield from lines
        access = self._words if isinstance(stmt, WordStore) else self._access
        yield f"{access(stmt.buffer, index, masks[0] if masks else None, value)};"

    # Arithmetic

    def _ramp(self, x: e.Ramp) -> Text:
        step = x.stride.value if isinstance(x.stride, e.IntImm) else 1
        steps = (self.bare(e.const(lane * step, x.base.dtype, wrap=True)).text for lane in range(x.lanes))
        result = Text(f"({self.type(x.dtype)}){{{', '.join(steps)}}}", UNARY)
        if not isinstance(x.stride, e.IntImm):
            result = combine(result, "*", self.text(e.Broadcast(x.stride, x.lanes)))
        is_zero = isinstance(x.base, e.IntImm) and x.base.value == 0
        return result if is_zero else combine(self.text(e.Broadcast(x.base, x.lanes)), "+", result)

    def _lanewise_binary(self, x: e.Binary) -> Text:
        dtype = x.a.dtype
        if (symbol := operator_for(x)) is None:
            is_positive = isinstance(x, e.FloorDiv | e.FloorMod) and _is_positive_constant(x.b)
            return self._function(helper_for(x) + ("_positive" if is_positive else ""), dtype, (x.a, x.b))
        if isinstance(x, e.Compare) and dtype.bits == 64 and dtype.itemsize * 8 == 2 * self.instructions.vector_bits:
            return call(
                self.vectors.comparison(type(x).__name__.lower(), symbol, dtype), self.text(x.a), self.text(x.b)
            )
        # C broadcasts a scalar operand by itself, unless it promotes it, or may tell `long` from `long long`.
        is_plain = dtype.bits == 32 or dtype.element is FLOAT64
        takes_scalar = is_plain and not (isinstance(x.a, e.Broadcast) and isinstance(x.b, e.Broadcast))
        a, b = (self.bare(y.value) if takes_scalar and isinstance(y, e.Broadcast) else self.text(y) for y in (x.a, x.b))
        result = combine(a, {"&&": "&", "||": "|"}.get(symbol, symbol), b)
        return converted(self.vectors, result, mask_like(dtype), x.dtype) if isinstance(x, e.Compare) else result

    def _function(self, name: str, dtype: DType, args: tuple[Expr, ...]) -> Text:
        if recipe(name, dtype, self.instructions.vector_bits):
            return call(self.vectors.from_recipe(name, dtype), *map(self.text, args))
        vector, names = self.type(dtype), "ab"[: len(args)]
        lanes = self.vectors.each_lane(dtype, unrolled=name in _VECTORIZED_BY_CC and dtype.bits >= 32)
        scalar = self.helpers.call(name, dtype.element, dtype.element)
        body = f"{lanes} a[l] = {scalar}({', '.join(f'{x}[l]' for x in names)});\nreturn a;"
        params = ", ".join(f"{vector} {name}" for name in names)
        return call(self.vectors.function(vector, name, dtype, params, body), *map(self.text, args))

    # Memory

    def _access(self, buffer: Buffer, index: Expr, mask: Expr | None, value: Expr | None) -> Text:
        """Print a load, or a store of `value`."""
        dtype, is_store = buffer.dtype.with_lanes(index.dtype.lanes), value is not None
        vector, name = self.type(dtype), self.names[buffer]
        pointer = f"{self.type(buffer.dtype)} *p"
        operation, pointer = ("store", pointer) if is_store else ("load", f"const {pointer}")
        args: dict[str, object]  # by the declarations of their parameters
        shortcut, body, is_contiguous, is_strided = "", None, False, False
        match index:
            case e.Ramp(base, e.IntImm(_, 1)):
                place, args = "p[l]", {pointer: self._address(buffer, base)}
                is_contiguous = dtype.kind != "bool"
            case e.Ramp(base, e.IntImm(_, step)) if body := shuffled(
                self.vectors, dtype, step, mask is not None, is_store
            ):
                operation, place = f"{operation}_{'back' if step < 0 else 'every'}{abs(step)}", ""
                args = {pointer: self._address(buffer, base)}
            case e.Ramp(base, stride):
                operation, place, is_strided = f"{operation}_strided", "p[l * stride]", True
                args = {pointer: self._address(buffer, base), "int64_t stride": self.bare(stride)}
            case _:
                operation, place = "scatter" if is_store else "gather", "p[at[l]]"
                args = {pointer: name, f"{self.type(index.dtype)} at": self.text(index)}
                body = None if is_store or mask is None else gathered(self.vectors, dtype, index.dtype)
                shortcut = "" if is_store else from_nearby(self.vectors, dtype, index.dtype, mask is not None)
        if value is not None:
            args[f"{vector} v"] = self.text(value)
        count = active_lanes(mask, dtype.lanes)
        has_quick_masks = self.instructions.name == "avx512" and (
            dtype.bits >= 32 or (dtype.bits * dtype.lanes >= 128 and dtype.lanes <= 16)
        )
        if is_store and is_contiguous and mask is not None and count and not has_quick_masks:
            operation, body = f"store_first{count}", in_pieces(self.vectors, dtype, count)
        elif (
            not is_store
            and is_contiguous
            and mask is not None
            and count
            and (body := short_load(self.vectors, dtype, count))
        ):
            operation = f"load_first{count}"
        elif mask is not None:
            operation += "_masked"
            args[f"{self.type(mask.dtype)} m"] = self.text(mask)

        if is_contiguous and body is None:
            body = unmasked(self.vectors, dtype, is_store) if mask is None else masked(self.vectors, dtype, is_store)
        if body is None:
            # A branch for each lane is slow to compile, and strides under a varying mask come only at the edges.
            # So do masked stores to one place, which write down faults.
            is_one_place = is_store and mask is not None and isinstance(index, e.Broadcast)
            is_unrolled = count is not None or (dtype.bits >= 32 and not is_strided and not is_one_place)
            operation += "_fixed" if mask is not None and count is not None else ""
            lanes = self.vectors.each_lane(dtype, is_unrolled) + (" if (m[l])" if mask is not None else "")
            sign = "-" if dtype.kind == "bool" else ""
            if is_store:
                body = f"{lanes} {place} = {sign}v[l];"
            else:
                body = f"{vector} v = {{0}};\n{lanes} v[l] = {sign}{place};\nreturn v;"
        helper = self.vectors.function(
            "void" if is_store else vector, operation, dtype, ", ".join(args), shortcut + body
        )
        return call(helper, *args.values())

    def _address(self, buffer: Buffer, offset: Expr) -> str:
        """Print a pointer with its constant added last, so that GCC lets neighbouring accesses share one register."""
        if isinstance(offset, e.Add) and isinstance(offset.b, e.IntImm):
            return f"{self._address(buffer, offset.a)} + {self.bare(offset.b).above(12)}"
        return f"{self.names[buffer]} + {self.bare(offset).above(12)}"

    def _words(self, buffer: Buffer, index: Expr, mask: Expr | None, value: Expr | None) -> Text:
        """Print a load of words, or a store of `value`."""
        dtype, is_store = INT32.with_lanes(index.dtype.lanes), value is not None
        base, stride = (index.base, index.stride) if isinstance(index, e.Ramp) else (index, None)
        vector, operation = self.type(dtype), "store_words" if is_store else "load_words"
        args: dict[str, object] = {"void *p" if is_store else "const void *p": self._address(buffer, base)}
        step = "4"
        if stride is not None and getattr(stride, "value", None) != per_word(buffer.dtype):
            operation, step = f"{operation}_strided", "stride"
            args["int64_t stride"] = combine(self.bare(stride), "*", Text(str(buffer.dtype.itemsize)))
        if value is not None:
            args[f"{vector} v"] = self.text(value)
        if mask is not None:
            operation += "_masked"
            args[f"{self.type(mask.dtype)} m"] = self.text(mask)
        body = words(self.vectors, dtype, step, mask is not None, is_store)
        helper = self.vectors.function("void" if is_store else vector, operation, dtype, ", ".join(args), body)
        return call(helper, *args.values())

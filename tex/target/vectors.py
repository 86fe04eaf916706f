"""C with the vector types of GCC and Clang.

A vector of bools is one of int32, with -1 for true. Masked accesses use the instructions that x86 has for them,
and whatever has no vector form is a loop over the lanes in a helper.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tex.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT16, INT32, UINT32, DType, as_dtype
from tex.target.cpu import InstructionSet
from tex.target.helpers import Helpers, short_name
from tex.target.printer import UNARY, Printer, call, combine, helper_for, operator_for
from tex.target.vector_math import recipe
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr
from tex.tir.stmt import BufferStore
from tex.tir.text import Text
from tex.tir.vector_nodes import Shuffle, WordLoad

# Loops over lanes that the C compiler may turn into a few instructions.
_VECTORIZED_BY_CC = ("shl", "shr", "popcount")
_WIDEST_STRIDE = 4  # beyond this, shuffles gain nothing over a load for each lane
_SHUFFLE = """\
#ifdef __clang__
#define tex_shuffle(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define tex_shuffle(type, a, b, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif"""


def _is_positive_constant(x: Expr) -> bool:
    return isinstance(x, e.Broadcast) and isinstance(x.value, e.IntImm) and x.value.value > 0


def _mask_like(dtype: DType) -> DType:
    """The integer vector that comparing two of these gives."""
    return as_dtype(f"int{32 if dtype.kind == 'bool' else dtype.bits}").with_lanes(dtype.lanes)


class VectorPrinter(Printer):
    def __init__(self, helpers: Helpers, instructions: InstructionSet) -> None:
        super().__init__(helpers)
        self.instructions = instructions
        self._oversized: set[str] = set()  # the vector types that are wider than a register

    def type(self, dtype: DType) -> str:
        if dtype.lanes == 1:
            return super().type(dtype)
        dtype = _mask_like(dtype) if dtype.kind == "bool" else dtype
        name, element = short_name(dtype), self.type(dtype.element)
        if dtype.itemsize * 8 > self.instructions.vector_bits:
            self._oversized.add(name)
        return self.helpers.define(name, f"typedef {element} {name} __attribute__((vector_size({dtype.itemsize})));")

    def array(self, buffer: Buffer, size: int) -> str:
        is_wide = buffer.dtype.lanes == 1 and size * buffer.dtype.itemsize >= 64
        return super().array(buffer, size) + " __attribute__((aligned(64)))" * is_wide

    def spell(self, x: Expr) -> Text:
        match x:
            case _ if x.calls_out:
                return super().spell(x)
            case e.Call(_, "any", (mask,)):
                return call(self._any(mask.dtype), self.text(mask))
            case e.Call(dtype, "first_lanes", (count,)):
                numbers, most = self._ramp(e.Ramp(e.ZERO, e.ONE, dtype.lanes)), dtype.lanes
                body = f"return {numbers} < (int32_t)(n < 0 ? 0 : n < {most} ? n : {most});"
                return call(self._helper(self.type(dtype), "first_lanes", dtype, "int64_t n", body), self.bare(count))
            case WordLoad():
                return self._words(x)
            case _ if x.dtype.lanes == 1:
                return super().spell(x)
            case e.Broadcast(value):
                return call(self._broadcast(x.dtype), self.bare(value))
            case e.Ramp():
                return self._ramp(x)
            case e.BufferLoad(buffer, (index,), mask) if index.dtype.lanes > 1:
                return self._access(buffer, index, mask, None)
            case Shuffle(a, b):
                return self._shuffle(x.dtype, self.text(a), self.text(b), x.picks)
            case e.Binary():
                return self._lanewise_binary(x)
            case e.Not(a):
                return Text(f"~{self.text(a).above(UNARY)}", UNARY)
            case e.Select(condition, yes, no) | e.Blend(condition, yes, no) if condition.dtype.lanes > 1:
                picks = self._converted(self.text(condition), condition.dtype, _mask_like(x.dtype))
                return call(self._select(x.dtype), picks, self.text(yes), self.text(no))
            case e.Cast(dtype, value) if dtype.kind == "bool":
                return self._converted(combine(self.text(value), "!=", Text("0")), _mask_like(value.dtype), dtype)
            case e.Cast(dtype, value) if value.dtype.kind == "bool":
                return self._converted(Text(f"-{self.text(value).above(UNARY)}", UNARY), value.dtype, dtype)
            case e.Cast(dtype, value) if BFLOAT16 in (dtype.element, value.dtype.element):
                return call(self._bfloat_conversion(value.dtype, dtype), self.text(value))
            case e.Cast(dtype, value) if self._has_half_instruction(value.dtype, dtype):
                return call(self._half_conversion(value.dtype, dtype), self.text(value))
            case e.Cast(dtype, value) if dtype.is_integer and value.dtype.is_float:
                return call(self._saturating_conversion(value.dtype, dtype), self.text(value))
            case e.Cast(dtype, value):
                return self._converted(self.text(value), value.dtype, dtype)
            case e.Call(dtype, "reinterpret", (value,)):
                return self.cast(dtype, self.text(value))  # which between vectors keeps the bits
            case e.Call(dtype, "pow", (base, e.Broadcast(e.FloatImm(_, 2 | 3 as exponent)))):
                return self._function("square" if exponent == 2 else "cube", dtype, (base,))
            case e.Call(dtype, name, args):
                return self._function(name, dtype, args)
        return super().spell(x)

    def store(self, stmt: BufferStore) -> Iterator[str]:
        if stmt.indices[0].dtype.lanes == 1:
            yield from super().store(stmt)
            return
        masks = [] if stmt.predicate is None else [stmt.predicate]
        lines, (index, value, *masks) = self.prepare(stmt.indices[0], stmt.value, *masks)
        yield from lines
        yield f"{self._access(stmt.buffer, index, masks[0] if masks else None, value)};"

    # Arithmetic

    def _helper(self, result: str, operation: str, dtype: DType, params: str, body: str) -> str:
        if not self._oversized.isdisjoint([result, *params.split()]):
            result = f"__attribute__((always_inline)) {result}"  # GCC 12 can misalign these in a real call, and crash
        return self.helpers.function(result, f"{operation}_{short_name(dtype)}", params, body)

    def _each_lane(self, dtype: DType, unrolled: bool = True) -> str:
        """Left to itself, the C compiler unrolls this loop at each use, which takes long if it has branches."""
        return "#pragma GCC unroll 1\n" * (not unrolled) + f"for (int l = 0; l < {dtype.lanes}; ++l)"

    def _converted(self, value: Text, source: DType, result: DType) -> Text:
        is_same = self.type(source) == self.type(result)
        return value if is_same else call("__builtin_convertvector", value, self.type(result))

    def _has_half_instruction(self, source: DType, result: DType) -> bool:
        fills_register = source.lanes >= 8 and 32 * source.lanes <= self.instructions.vector_bits
        return fills_register and {source.element, result.element} == {FLOAT16, FLOAT32}

    def _half_conversion(self, source: DType, result: DType) -> str:
        """GCC would convert lane by lane. Clang needs no help, and has other builtins."""
        vector, shorts = self.type(result), self.type(INT16.with_lanes(source.lanes))
        instruction = {
            (FLOAT32, 8): f"vcvtph2ps256(({shorts})a)",
            (FLOAT16, 8): "vcvtps2ph256(a, 0)",
            (FLOAT32, 16): f"vcvtph2ps512_mask(({shorts})a, ({vector}){{0}}, -1, 4)",
            (FLOAT16, 16): f"vcvtps2ph512_mask(a, 0, ({shorts}){{0}}, -1)",
        }[result.element, result.lanes]
        lines = ["#if defined __F16C__ && !defined __clang__", f"return ({vector})__builtin_ia32_{instruction};"]
        body = "\n".join([*lines, "#else", f"return __builtin_convertvector(a, {vector});", "#endif"])
        return self._helper(vector, f"{short_name(source.element)}_to", result, f"{self.type(source)} a", body)

    def _saturating_conversion(self, source: DType, result: DType) -> str:
        """Lanes that are too large, or NaN, convert as 0; the former then get all the bits of the largest integer."""
        low, high, largest = self.helpers.saturation_limits(source.element, result.element)
        floats, mask = self.type(source), _mask_like(source)
        wide = result if result.bits >= source.bits or result.bits == 32 else INT32.with_lanes(source.lanes)
        fitting = self._converted(
            call(self._select(source), f"a < {low}", f"({floats}){{0}} + {low}", "b"), source, wide
        )
        above = self._converted(Text(f"(a >= {high})"), mask, wide)
        total = self._converted(Text(f"{fitting} | ({above} & {largest})"), wide, result)
        body = f"const {floats} b = ({floats})(({self.type(mask)})a & (a < {high}));\nreturn {total};"
        return self._helper(self.type(result), f"{short_name(source.element)}_to", result, f"{floats} a", body)

    def _bfloat_conversion(self, source: DType, result: DType) -> str:
        """The scalar helpers' arithmetic, on all lanes."""
        vector, words = self.type(result), self.type(UINT32.with_lanes(source.lanes))
        body = f"return ({vector})(__builtin_convertvector(a, {words}) << 16);"
        if result.element is BFLOAT16:
            rounded = "(((x | 0x400000) & nan) | ((x + 0x7fff + (x >> 16 & 1)) & ~nan)) >> 16"
            body = f"const {words} x = ({words})a, nan = ({words})(a != a);\n"
            body += f"return __builtin_convertvector({rounded}, {vector});"
        return self._helper(vector, f"{short_name(source.element)}_to", result, f"{self.type(source)} a", body)

    def _ramp(self, x: e.Ramp) -> Text:
        step = x.stride.value if isinstance(x.stride, e.IntImm) else 1
        steps = (self.bare(e.const(lane * step, x.base.dtype, wrap=True)).text for lane in range(x.lanes))
        result = Text(f"({self.type(x.dtype)}){{{', '.join(steps)}}}", UNARY)
        if not isinstance(x.stride, e.IntImm):
            result = combine(result, "*", self.text(e.Broadcast(x.stride, x.lanes)))
        is_zero = isinstance(x.base, e.IntImm) and x.base.value == 0
        return result if is_zero else combine(self.text(e.Broadcast(x.base, x.lanes)), "+", result)

    def _broadcast(self, dtype: DType) -> str:
        body = f"return ({self.type(dtype)}){{{', '.join(['-x' if dtype.kind == 'bool' else 'x'] * dtype.lanes)}}};"
        return self._helper(self.type(dtype), "broadcast", dtype, f"{self.type(dtype.element)} x", body)

    def _any(self, dtype: DType) -> str:
        mask, bits = BOOL.with_lanes(dtype.lanes), 32 * dtype.lanes
        body = f"int32_t a = 0; {self._each_lane(mask)} a |= m[l]; return a != 0;"
        if 256 <= bits <= self.instructions.vector_bits:
            floats = self.type(FLOAT32.with_lanes(dtype.lanes))
            body = f"return __builtin_ia32_{f'movmskps256(({floats})m)' if bits == 256 else 'cvtd2mask512(m)'} != 0;"
        return self._helper("int", "any", mask, f"{self.type(mask)} m", body)

    def _select(self, dtype: DType) -> str:
        vector, mask = self.type(dtype), self.type(_mask_like(dtype))
        body = f"return ({vector})((m & ({mask})a) | (~m & ({mask})b));"
        return self._helper(vector, "select", dtype, f"{mask} m, {vector} a, {vector} b", body)

    def _shuffle(self, dtype: DType, a: object, b: object, picks: Sequence[int]) -> Text:
        return call(self.helpers.define("tex_shuffle", _SHUFFLE), self.type(_mask_like(dtype)), a, b, *picks)

    def _lanewise_binary(self, x: e.Binary) -> Text:
        dtype = x.a.dtype
        if (symbol := operator_for(x)) is None:
            is_positive = isinstance(x, e.FloorDiv | e.FloorMod) and _is_positive_constant(x.b)
            return self._function(helper_for(x) + "_positive" * is_positive, dtype, (x.a, x.b))
        # C broadcasts a scalar operand by itself, unless it promotes it, or may tell `long` from `long long`.
        is_plain = dtype.bits == 32 or dtype.element is FLOAT64
        takes_scalar = is_plain and not (isinstance(x.a, e.Broadcast) and isinstance(x.b, e.Broadcast))
        a, b = (self.bare(y.value) if takes_scalar and isinstance(y, e.Broadcast) else self.text(y) for y in (x.a, x.b))
        result = combine(a, {"&&": "&", "||": "|"}.get(symbol, symbol), b)
        return self._converted(result, _mask_like(dtype), x.dtype) if isinstance(x, e.Compare) else result

    def _function(self, name: str, dtype: DType, args: tuple[Expr, ...]) -> Text:
        if recipe(name, dtype, self.instructions.vector_bits):
            return call(self._from_recipe(name, dtype), *map(self.text, args))
        vector, names = self.type(dtype), "ab"[: len(args)]
        lanes = self._each_lane(dtype, unrolled=name in _VECTORIZED_BY_CC and dtype.bits >= 32)
        scalar = self.helpers.call(name, dtype.element, dtype.element)
        body = f"{lanes} a[l] = {scalar}({', '.join(f'{x}[l]' for x in names)});\nreturn a;"
        params = ", ".join(f"{vector} {name}" for name in names)
        return call(self._helper(vector, name, dtype, params, body), *map(self.text, args))

    def _from_recipe(self, name: str, dtype: DType) -> str:
        """Define what `$name` stands for in a recipe, after all that it uses."""
        match name:
            case "V" | "I" | "U":
                unsigned = as_dtype(f"uint{dtype.bits}").with_lanes(dtype.lanes)
                return self.type({"V": dtype, "I": _mask_like(dtype), "U": unsigned}[name])
            case "S":
                return self.type(INT16.with_lanes(dtype.itemsize // 2))
            case "select" | "broadcast" | "any":
                return {"select": self._select, "broadcast": self._broadcast, "any": self._any}[name](dtype)
            case _ if name.startswith("wide_"):
                wide = FLOAT64.with_lanes(min(dtype.lanes, self.instructions.vector_bits // 64))
                return self._from_recipe(name.removeprefix("wide_"), wide)
        text, vector = recipe(name, dtype, self.instructions.vector_bits), self.type(dtype)
        assert text is not None
        body = re.sub(r"\$(\w+)", lambda found: self._from_recipe(found[1], dtype), text)
        params = ", ".join(f"{vector} {x}" for x in ("x", "y", "sum") if re.search(rf"\b{x}\b", text))
        return self._helper(vector, name, dtype, params, body)

    # Memory

    def _access(self, buffer: Buffer, index: Expr, mask: Expr | None, value: Expr | None) -> Text:
        """A load, or a store of `value`."""
        dtype, is_store = buffer.dtype.with_lanes(index.dtype.lanes), value is not None
        vector, name = self.type(dtype), self.names[buffer]
        operation, pointer = "store" if is_store else "load", f"{'const ' * (not is_store)}{self.type(buffer.dtype)} *p"
        args: dict[str, object]  # by the declarations of their parameters
        body = None
        match index:
            case e.Ramp(base, e.IntImm(_, 1)):
                place, args = "p[l]", {pointer: f"{name} + {self.bare(base).above(12)}"}
            case e.Ramp(base, e.IntImm(_, step)) if body := self._shuffled(dtype, step, mask is not None, is_store):
                operation, place = f"{operation}_{'back' if step < 0 else 'every'}{abs(step)}", ""
                args = {pointer: f"{name} + {self.bare(base).above(12)}"}
            case e.Ramp(base, stride):
                operation, place = f"{operation}_strided", "p[l * stride]"
                args = {pointer: f"{name} + {self.bare(base).above(12)}", "int64_t stride": self.bare(stride)}
            case _:
                operation, place = "scatter" if is_store else "gather", "p[at[l]]"
                args = {pointer: name, f"{self.type(index.dtype)} at": self.text(index)}
        if value is not None:
            args[f"{vector} v"] = self.text(value)
        if mask is not None:
            operation += "_masked"
            args[f"{self.type(mask.dtype)} m"] = self.text(mask)

        if place == "p[l]" and dtype.kind != "bool":
            body = self._unmasked(dtype, is_store) if mask is None else self._masked(dtype, is_store)
        if body is None:
            lanes = self._each_lane(dtype, mask is None or dtype.bits >= 32) + " if (m[l])" * (mask is not None)
            sign = "-" * (dtype.kind == "bool")
            if is_store:
                body = f"{lanes} {place} = {sign}v[l];"
            else:
                body = f"{vector} v = {{0}};\n{lanes} v[l] = {sign}{place};\nreturn v;"
        helper = self._helper("void" if is_store else vector, operation, dtype, ", ".join(args), body)
        return call(helper, *args.values())

    def _shuffled(self, dtype: DType, stride: int, is_masked: bool, is_store: bool) -> str | None:
        """The body of an access with a short stride, made of contiguous ones between its first and last lane."""
        lanes, vector, bools = dtype.lanes, self.type(dtype), BOOL.with_lanes(dtype.lanes)
        is_short = stride == -1 if is_store else 0 < abs(stride) <= _WIDEST_STRIDE
        if not is_short or lanes < 4 or dtype.kind == "bool":
            return None
        if (whole := self._masked(dtype, is_store) if is_masked else self._unmasked(dtype, is_store)) is None:
            return None
        params = [f"{'const ' * (not is_store)}{self.type(dtype.element)} *p", *[f"{vector} v"] * is_store]
        operation = ("store" if is_store else "load") + "_masked" * is_masked
        params += [f"{self.type(bools)} m"] if is_masked else []
        access = self._helper("void" if is_store else vector, operation, dtype, ", ".join(params), whole)

        places, lines = [lane * stride for lane in range(lanes)], list[str]()
        for start in (min(x, max(places) + 1 - lanes) for x in range(min(places), max(places) + 1, lanes)):
            users = [places.index(x) if x in places else lanes for x in range(start, start + lanes)]
            args: list[object] = [f"p {'-' if start < 0 else '+'} {abs(start)}"]
            args += [self._shuffle(dtype, "v", "v", users)] if is_store else []
            args += [self._shuffle(bools, "m", f"({self.type(bools)}){{0}}", users)] if is_masked else []
            part = call(access, *args)
            if is_store:
                return f"{part};"
            # The first part waits as it is, so that one shuffle takes from both it and the second.
            earlier = [(x - min(places)) % lanes for x in places] if len(lines) == 1 else range(lanes)
            picks = [
                lanes + x - start if 0 <= x - start < lanes else old for x, old in zip(places, earlier, strict=True)
            ]
            first = f"{vector} v = {part};"
            if stride == -1:
                return f"{first}\nreturn {self._shuffle(dtype, 'v', 'v', users)};"
            lines.append(f"v = {self._shuffle(dtype, 'v', part, picks)};" if lines else first)
        return "\n".join([*lines, "return v;"])

    def _words(self, load: WordLoad) -> Text:
        (index,), dtype, mask = load.indices, load.dtype, load.predicate
        base = index.base if isinstance(index, e.Ramp) else index
        args: dict[str, object] = {"const void *p": f"{self.names[load.buffer]} + {self.bare(base).above(12)}"}
        vector = self.type(dtype)
        if mask is None:
            body = f"{vector} v; __builtin_memcpy(&v, p, sizeof v); return v;"
        else:
            args[f"{self.type(mask.dtype)} m"] = self.text(mask)
            copy = "if (m[l]) __builtin_memcpy((int32_t *)&v + l, (const char *)p + 4 * l, 4);"
            body = self._masked(dtype, False) or f"{vector} v = {{0}};\n{self._each_lane(dtype)} {copy}\nreturn v;"
        operation = "load_words" + "_masked" * (mask is not None)
        return call(self._helper(vector, operation, dtype, ", ".join(args), body), *args.values())

    def _unmasked(self, dtype: DType, is_store: bool) -> str:
        """The body of a contiguous access. Arguments are aligned only to their elements."""
        vector = self.type(dtype)
        loose = self.helpers.define(f"any_{vector}", f"typedef {vector} any_{vector} __attribute__((aligned(1)));")
        return f"*({loose} *)p = v;" if is_store else f"return *(const {loose} *)p;"

    def _masked(self, dtype: DType, is_store: bool) -> str | None:
        """The body of a contiguous access under a mask, if the machine has an instruction for it."""
        vector, bits, widest = self.type(dtype), dtype.bits * dtype.lanes, self.instructions.vector_bits
        if dtype.bits < 32 or not 128 <= bits <= widest or widest < 256:
            return None
        floats = self.type(as_dtype(f"float{dtype.bits}").with_lanes(dtype.lanes))
        suffix = "ps" if dtype.bits == 32 else "pd"
        if self.instructions.name == "avx512" and dtype.lanes >= 4:
            mask = f"__builtin_ia32_cvtd2mask{INT32.bits * dtype.lanes}(m)"
            store = f"storeu{suffix}{bits}_mask((void *)p, ({floats})v, {mask})"
            load = f"loadu{suffix}{bits}_mask((const void *)p, ({floats}){{0}}, {mask})"
        else:
            suffix += "256" * (bits == 256)
            mask = self._converted(Text("m"), BOOL.with_lanes(dtype.lanes), _mask_like(dtype)).text
            store = f"maskstore{suffix}((void *)p, {mask}, ({floats})v)"
            load = f"maskload{suffix}((const void *)p, {mask})"
        return f"__builtin_ia32_{store};" if is_store else f"return ({vector})__builtin_ia32_{load};"

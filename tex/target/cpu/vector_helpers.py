"""The vector types of a source file, and the small functions on them that its other helpers are made of."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tex.dtype import BOOL, FLOAT32, FLOAT64, INT16, UINT16, DType, as_dtype
from tex.target.c.helpers import Helpers, short_name
from tex.target.c.printer import call
from tex.target.cpu.vector_math.recipes import recipe
from tex.target.instruction_sets import InstructionSet
from tex.tir.text import Text

_BLOCK_BITS = 128  # shuffles are cheapest if they stay within blocks of this size
_SHUFFLE = """\
#ifdef __clang__
#define tex_shuffle(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define tex_shuffle(type, a, b, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif"""
_HAS_TINY = """\
typedef uint16_t run __attribute__((vector_size(64), aligned(1)));
run signs = {0};
int64_t i = 0;
for (; i + 32 <= n; i += 32) {
  const run magnitudes = *(const run *)(p + i) & 0x7fff;
  signs |= (magnitudes - 0x2380) & -magnitudes;
}
uint16_t any = 0;
for (; i < n; ++i) any |= ((p[i] & 0x7fff) - 0x2380) & -(p[i] & 0x7fff);
for (int l = 0; l < 32; ++l) any |= signs[l];
return any >> 15;"""


def mask_like(dtype: DType) -> DType:
    """Give the type of integer vector that comparing two of `dtype` makes."""
    return as_dtype(f"int{32 if dtype.kind == 'bool' else dtype.bits}").with_lanes(dtype.lanes)


class VectorHelpers:
    """A source file's vector helpers. Each method defines what it is asked for, and returns its name."""

    def __init__(self, helpers: Helpers, instructions: InstructionSet) -> None:
        self.helpers, self.instructions = helpers, instructions
        self._oversized: set[str] = set()  # the vector types that are wider than a register

    def type(self, dtype: DType) -> str:
        if dtype.lanes == 1:
            return self.helpers.type(dtype)
        dtype = mask_like(dtype) if dtype.kind == "bool" else dtype
        name, element = short_name(dtype), self.type(dtype.element)
        if dtype.itemsize * 8 > self.instructions.vector_bits:
            self._oversized.add(name)
        return self.helpers.define(name, f"typedef {element} {name} __attribute__((vector_size({dtype.itemsize})));")

    def function(self, result: str, operation: str, dtype: DType, params: str, body: str) -> str:
        if not self._oversized.isdisjoint([result, *params.split()]):
            result = f"__attribute__((always_inline)) {result}"  # GCC 12 can misalign these in a real call, and crash
        return self.helpers.function(result, f"{operation}_{short_name(dtype)}", params, body)

    def each_lane(self, dtype: DType, unrolled: bool = True) -> str:
        """Open a loop over the lanes.

        Left to itself, the C compiler unrolls it, which takes long if it has branches.
        """
        header = f"for (int l = 0; l < {dtype.lanes}; ++l)"
        return header if unrolled else f"#pragma GCC unroll 1\n{header}"

    def broadcast(self, dtype: DType) -> str:
        body = f"return ({self.type(dtype)}){{{', '.join(['-x' if dtype.kind == 'bool' else 'x'] * dtype.lanes)}}};"
        return self.function(self.type(dtype), "broadcast", dtype, f"{self.type(dtype.element)} x", body)

    def any(self, dtype: DType) -> str:
        mask, bits = BOOL.with_lanes(dtype.lanes), 32 * dtype.lanes
        body = f"int32_t a = 0; {self.each_lane(mask)} a |= m[l]; return a != 0;"
        if 256 <= bits <= self.instructions.vector_bits:
            floats = self.type(FLOAT32.with_lanes(dtype.lanes))
            body = f"return __builtin_ia32_{f'movmskps256(({floats})m)' if bits == 256 else 'cvtd2mask512(m)'} != 0;"
        return self.function("int", "any", mask, f"{self.type(mask)} m", body)

    def has_tiny(self) -> str:
        """Look for a bfloat16 below 2⁻⁵⁶ that is not 0. Both its differences from those are then negative."""
        return self.helpers.function("int", "has_tiny_bf16", "const uint16_t *p, int64_t n", _HAS_TINY)

    def select(self, dtype: DType) -> str:
        vector, mask = self.type(dtype), self.type(mask_like(dtype))
        body = f"return ({vector})((m & ({mask})a) | (~m & ({mask})b));"
        return self.function(vector, "select", dtype, f"{mask} m, {vector} a, {vector} b", body)

    def comparison(self, name: str, symbol: str, dtype: DType) -> str:
        """Compare 64-bit lanes that fill two registers by halves, where GCC would take them one by one."""
        vector, half = self.type(dtype), self.type(dtype.with_lanes(dtype.lanes // 2))
        mask = BOOL.with_lanes(dtype.lanes)
        lanes = (range(dtype.lanes // 2), range(dtype.lanes // 2, dtype.lanes))
        sides = ([f"({half}){{{', '.join(f'{x}[{n}]' for n in own)}}}" for x in "ab"] for own in lanes)
        low, high = (f"({self.type(mask)})({a} {symbol} {b})" for a, b in sides)
        body = f"const {self.type(mask)} low = {low};\nconst {self.type(mask)} high = {high};\n"
        body += f"return {self.shuffle(mask, 'low', 'high', range(0, 2 * dtype.lanes, 2))};"
        return self.function(self.type(mask), f"is_{name}", dtype, f"{vector} a, {vector} b", body)

    def shuffle(self, dtype: DType, a: object, b: object, picks: Sequence[int]) -> Text:
        return call(self.helpers.define("tex_shuffle", _SHUFFLE), self.type(mask_like(dtype)), a, b, *picks)

    def transpose(self, dtype: DType, rows: int) -> str:
        """Transpose vectors by zipping the first half of them with the second, log2(count) times over.

        That is done to the elements within each block, and then to the blocks.
        """
        lanes, block = dtype.lanes, min(dtype.lanes, _BLOCK_BITS // dtype.bits)
        vectors, lines = [f"v[{n % rows}]" for n in range(lanes)], list[str]()
        within = [(range(start, start + block), 1, block) for start in range(0, lanes, block)]
        across = [(range(start, lanes, block), block, lanes) for start in range(block)]
        for group, unit, span in within + across:
            for _ in range(len(group).bit_length() - 1):
                old = [vectors[n] for n in group]
                for place, n in enumerate(group):
                    half = place % 2 * span // 2
                    starts = (x + y for x in range(0, lanes, span) for y in range(half, half + span // 2, unit))
                    picks = [side + start + k for start in starts for side in (0, lanes) for k in range(unit)]
                    zipped = self.shuffle(dtype, old[place // 2], old[(place + len(old)) // 2], picks)
                    vectors[n] = f"t{len(lines)}"
                    lines.append(f"const {self.type(dtype)} {vectors[n]} = {zipped};")
        lines += (f"v[{n}] = {vector};" for n, vector in enumerate(vectors))
        result, name = "__attribute__((always_inline)) void", f"transpose{rows}_{short_name(dtype)}"
        return self.helpers.function(result, name, f"{self.type(dtype)} *v", "\n".join(lines))

    def from_recipe(self, name: str, dtype: DType) -> str:
        """Define what `$name` stands for in a recipe, after all that it uses."""
        match name:
            case "V" | "I" | "U":
                unsigned = as_dtype(f"uint{dtype.bits}").with_lanes(dtype.lanes)
                return self.type({"V": dtype, "I": mask_like(dtype), "U": unsigned}[name])
            case "S" | "H":
                return self.type((INT16 if name == "S" else UINT16).with_lanes(dtype.itemsize // 2))
            case "B":
                return self.type(BOOL.with_lanes(dtype.lanes))
            case "select" | "broadcast" | "any":
                return {"select": self.select, "broadcast": self.broadcast, "any": self.any}[name](dtype)
            case _ if name.startswith("wide_"):
                wide = FLOAT64.with_lanes(min(dtype.lanes, self.instructions.vector_bits // 64))
                return self.from_recipe(name.removeprefix("wide_"), wide)
        text, vector = recipe(name, dtype, self.instructions.vector_bits), self.type(dtype)
        assert text is not None
        body = re.sub(r"\$(\w+)", lambda found: self.from_recipe(found[1], dtype), text)
        params = ", ".join(f"{vector} {x}" for x in ("x", "y", "sum") if re.search(rf"\b{x}\b", text))
        return self.function(vector, name, dtype, params, body)

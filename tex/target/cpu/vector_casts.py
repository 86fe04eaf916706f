"""Conversions between vectors of different elements."""

from __future__ import annotations

from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, INT16, INT32, UINT16, UINT32, DType, as_dtype
from tex.target.c.helpers import short_name
from tex.target.c.printer import UNARY, call, combine
from tex.target.cpu.vector_helpers import VectorHelpers, mask_like
from tex.tir.text import Text

_SIZE_LETTERS = {8: "b", 16: "w", 32: "d", 64: "q"}  # in the names of x86 instructions


def cast_vector(vectors: VectorHelpers, value: Text, source: DType, result: DType) -> Text:
    """Print a Cast of a vector."""
    if result.kind == "bool":
        return converted(vectors, combine(value, "!=", Text("0")), mask_like(source), result)
    if source.kind == "bool":
        return converted(vectors, Text(f"-{value.above(UNARY)}", UNARY), source, result)
    if BFLOAT16 in (source.element, result.element):
        return call(_bfloat_conversion(vectors, source, result), value)
    if _has_half_instruction(vectors, source, result):
        return call(_half_conversion(vectors, source, result), value)
    if result.is_integer and source.element is FLOAT32 and result.bits <= 16:
        return call(_clamping_conversion(vectors, source, result), value)
    if result.is_integer and source.is_float:
        return call(_saturating_conversion(vectors, source, result), value)
    return converted(vectors, value, source, result)


def converted(vectors: VectorHelpers, value: Text, source: DType, result: DType) -> Text:
    """Convert as C does, in steps. GCC goes lane by lane if one step more than doubles or halves the width."""
    source, result = (mask_like(x) if x.kind == "bool" else x for x in (source, result))
    if vectors.type(source) == vectors.type(result):
        return value
    if source.is_integer and result.is_integer and _has_extension(vectors, source, result):
        return call(_extension(vectors, source, result), value)
    if _has_truncation(vectors, source, result):
        truncation = f"pmovdb512_mask(a, ({vectors.type(result)}){{0}}, -1)"
        return call(_by_instruction(vectors, source, result, "#ifndef __clang__", truncation), value)
    step = None
    if source.is_integer and result.is_float and source.bits < 32:
        step = "int32"
    elif source.is_integer and result.is_integer and max(source.bits, result.bits) > 2 * min(source.bits, result.bits):
        step = f"{source.kind}{source.bits * 2 if source.bits < result.bits else source.bits // 2}"
    if step is None:
        return call("__builtin_convertvector", value, vectors.type(result))
    between = as_dtype(step).with_lanes(source.lanes)
    return converted(vectors, converted(vectors, value, source, between), between, result)


def _conversion(vectors: VectorHelpers, source: DType, result: DType, body: str) -> str:
    name = f"{short_name(source.element)}_to"
    return vectors.function(vectors.type(result), name, result, f"{vectors.type(source)} a", body)


def _by_instruction(vectors: VectorHelpers, source: DType, result: DType, directive: str, instruction: str) -> str:
    """Define a conversion that is x86's `instruction` where the preprocessor's `directive` holds."""
    vector = vectors.type(result)
    special, plain = f"({vector})__builtin_ia32_{instruction}", f"__builtin_convertvector(a, {vector})"
    return _conversion(vectors, source, result, f"{directive}\nreturn {special};\n#else\nreturn {plain};\n#endif")


def _has_truncation(vectors: VectorHelpers, source: DType, result: DType) -> bool:
    """Whether AVX-512 makes bytes of these words in one instruction."""
    is_register = source.itemsize * 8 == vectors.instructions.vector_bits == 512
    return is_register and source.is_integer and (source.bits, result.bits) == (32, 8)


def _has_extension(vectors: VectorHelpers, source: DType, result: DType) -> bool:
    return source.bits < result.bits and 256 <= result.itemsize * 8 <= vectors.instructions.vector_bits


def _extension(vectors: VectorHelpers, source: DType, result: DType) -> str:
    """Widen integers by one instruction, where GCC would widen each half. Its operand is a whole register."""
    vector, bits, operand = vectors.type(result), result.itemsize * 8, "a"
    if source.itemsize < 16:
        word = as_dtype(f"int{source.itemsize * 8}")
        operand = f"({vectors.type(word.with_lanes(128 // word.bits))}){{({vectors.type(word)})a}}"
    name = f"pmov{'s' if source.kind == 'int' else 'z'}x{_SIZE_LETTERS[source.bits]}{_SIZE_LETTERS[result.bits]}{bits}"
    instruction = f"{name}_mask({operand}, ({vector}){{0}}, -1)" if bits == 512 else f"{name}({operand})"
    return _by_instruction(vectors, source, result, "#ifndef __clang__", instruction)


def _has_half_instruction(vectors: VectorHelpers, source: DType, result: DType) -> bool:
    fills_register = source.lanes >= 8 and 32 * source.lanes <= vectors.instructions.vector_bits
    return fills_register and {source.element, result.element} == {FLOAT16, FLOAT32}


def _half_conversion(vectors: VectorHelpers, source: DType, result: DType) -> str:
    """Convert float16 by one instruction, where GCC would go lane by lane. Clang needs no help."""
    vector, shorts = vectors.type(result), vectors.type(INT16.with_lanes(source.lanes))
    instruction = {
        (FLOAT32, 8): f"vcvtph2ps256(({shorts})a)",
        (FLOAT16, 8): "vcvtps2ph256(a, 0)",
        (FLOAT32, 16): f"vcvtph2ps512_mask(({shorts})a, ({vector}){{0}}, -1, 4)",
        (FLOAT16, 16): f"vcvtps2ph512_mask(a, 0, ({shorts}){{0}}, -1)",
    }[result.element, result.lanes]
    return _by_instruction(vectors, source, result, "#if defined __F16C__ && !defined __clang__", instruction)


def _clamping_conversion(vectors: VectorHelpers, source: DType, result: DType) -> str:
    """Convert floats to integers whose limits they hold exactly. NaN becomes the lower limit, unless it is made 0."""
    floats, words = vectors.type(source), INT32.with_lanes(source.lanes)
    low, high = (f"{vectors.broadcast(source)}({x})" for x in result.limits)
    number = f"({floats})(({vectors.type(words)})a & (a == a))" if result.kind == "int" else "a"
    clamped = call(
        vectors.from_recipe("lesser", source), call(vectors.from_recipe("greater", source), number, low), high
    )
    whole = converted(vectors, converted(vectors, clamped, source, words), words, result)
    return _conversion(vectors, source, result, f"return {whole};")


def _saturating_conversion(vectors: VectorHelpers, source: DType, result: DType) -> str:
    """Convert floats to integers: too large ones and NaN as 0, and then set the former to the largest integer."""
    low, high, largest = vectors.helpers.saturation_limits(source.element, result.element)
    floats, mask = vectors.type(source), mask_like(source)
    wide = result if result.bits >= source.bits or result.bits == 32 else INT32.with_lanes(source.lanes)
    fitting = converted(
        vectors, call(vectors.select(source), f"a < {low}", f"({floats}){{0}} + {low}", "b"), source, wide
    )
    above = converted(vectors, Text(f"(a >= {high})"), mask, wide)
    total = converted(vectors, Text(f"{fitting} | ({above} & {largest})"), wide, result)
    body = f"const {floats} b = ({floats})(({vectors.type(mask)})a & (a < {high}));\nreturn {total};"
    return _conversion(vectors, source, result, body)


def _bfloat_conversion(vectors: VectorHelpers, source: DType, result: DType) -> str:
    """Convert bfloat16 with the scalar helpers' arithmetic, on all lanes."""
    vector, words = vectors.type(result), vectors.type(UINT32.with_lanes(source.lanes))
    bits = converted(vectors, Text("a"), UINT16.with_lanes(source.lanes), UINT32.with_lanes(source.lanes))
    body = f"return ({vector})({bits} << 16);"
    if result.element is BFLOAT16:
        rounded = "(((x | 0x400000) & nan) | ((x + 0x7fff + (x >> 16 & 1)) & ~nan)) >> 16"
        body = f"const {words} x = ({words})a, nan = ({words})(a != a);\n"
        body += f"return __builtin_convertvector({rounded}, {vector});"
    return _conversion(vectors, source, result, body)

"""The bodies of the functions that load or store a vector `v` at a pointer `p`, under a mask `m` if there is one."""

from __future__ import annotations

from collections.abc import Sequence

from tex.dtype import BOOL, FLOAT32, INT32, UINT32, UINT64, DType, as_dtype
from tex.target.c.printer import call
from tex.target.cpu.vector_casts import converted
from tex.target.cpu.vector_helpers import VectorHelpers, mask_like
from tex.tir.text import Text

_WIDEST_STRIDE = 4  # beyond this, shuffles gain nothing over a load for each lane


def shuffled(vectors: VectorHelpers, dtype: DType, stride: int, is_masked: bool, is_store: bool) -> str | None:
    """Write an access with a short stride as contiguous ones between its first and last lane."""
    lanes, vector, bools = dtype.lanes, vectors.type(dtype), BOOL.with_lanes(dtype.lanes)
    is_short = stride == -1 if is_store else 0 < abs(stride) <= _WIDEST_STRIDE
    if not is_short or lanes < 4 or dtype.kind == "bool":
        return None
    if (whole := masked(vectors, dtype, is_store) if is_masked else unmasked(vectors, dtype, is_store)) is None:
        return None
    pointer = f"{vectors.type(dtype.element)} *p"
    params = [pointer, f"{vector} v"] if is_store else [f"const {pointer}"]
    operation = ("store" if is_store else "load") + ("_masked" if is_masked else "")
    params += [f"{vectors.type(bools)} m"] if is_masked else []
    access = vectors.function("void" if is_store else vector, operation, dtype, ", ".join(params), whole)

    places, lines = [lane * stride for lane in range(lanes)], list[str]()
    for start in (min(x, max(places) + 1 - lanes) for x in range(min(places), max(places) + 1, lanes)):
        users = [places.index(x) if x in places else lanes for x in range(start, start + lanes)]
        args: list[object] = [f"p {'-' if start < 0 else '+'} {abs(start)}"]
        args += [vectors.shuffle(dtype, "v", "v", users)] if is_store else []
        args += [vectors.shuffle(bools, "m", f"({vectors.type(bools)}){{0}}", users)] if is_masked else []
        part = call(access, *args)
        if is_store:
            return f"{part};"
        # The first part waits as it is, so that one shuffle takes from both it and the second.
        earlier = [(x - min(places)) % lanes for x in places] if len(lines) == 1 else range(lanes)
        picks = [lanes + x - start if 0 <= x - start < lanes else old for x, old in zip(places, earlier, strict=True)]
        first = f"{vector} v = {part};"
        if stride == -1:
            return f"{first}\nreturn {vectors.shuffle(dtype, 'v', 'v', users)};"
        lines.append(f"v = {vectors.shuffle(dtype, 'v', part, picks)};" if lines else first)
    return "\n".join([*lines, "return v;"])


def unmasked(vectors: VectorHelpers, dtype: DType, is_store: bool) -> str:
    """Write a contiguous access."""
    loose = _unaligned(vectors, dtype)
    return f"*({loose} *)p = v;" if is_store else f"return *(const {loose} *)p;"


def masked(vectors: VectorHelpers, dtype: DType, is_store: bool) -> str | None:
    """Write a contiguous access under a mask, if the machine has an instruction for it."""
    vector, bits, widest = vectors.type(dtype), dtype.bits * dtype.lanes, vectors.instructions.vector_bits
    if not 128 <= bits <= widest or widest < 256:
        return None
    if dtype.bits < 32:
        return _masked_narrow(vectors, dtype, is_store)
    floats = vectors.type(as_dtype(f"float{dtype.bits}").with_lanes(dtype.lanes))
    suffix = "ps" if dtype.bits == 32 else "pd"
    if vectors.instructions.name == "avx512" and dtype.lanes >= 4:
        mask = f"__builtin_ia32_cvtd2mask{INT32.bits * dtype.lanes}(m)"
        store = f"storeu{suffix}{bits}_mask((void *)p, ({floats})v, {mask})"
        load = f"loadu{suffix}{bits}_mask((const void *)p, ({floats}){{0}}, {mask})"
    else:
        suffix += "256" if bits == 256 else ""
        mask = converted(vectors, Text("m"), BOOL.with_lanes(dtype.lanes), mask_like(dtype)).text
        store = f"maskstore{suffix}((void *)p, {mask}, ({floats})v)"
        load = f"maskload{suffix}((const void *)p, {mask})"
    return f"__builtin_ia32_{store};" if is_store else f"return ({vector})__builtin_ia32_{load};"


def _masked_narrow(vectors: VectorHelpers, dtype: DType, is_store: bool) -> str | None:
    if vectors.instructions.name != "avx512" or dtype.lanes > 16:
        return None
    name, whole = (
        f"dqu{'qi' if dtype.bits == 8 else 'hi'}{dtype.bits * dtype.lanes}_mask",
        vectors.type(mask_like(dtype)),
    )
    mask = f"__builtin_ia32_cvtd2mask{INT32.bits * dtype.lanes}(m)"
    if is_store:
        return f"__builtin_ia32_store{name}((void *)p, ({whole})v, {mask});"
    return f"return ({vectors.type(dtype)})__builtin_ia32_load{name}((const void *)p, ({whole}){{0}}, {mask});"


def short_load(vectors: VectorHelpers, dtype: DType, count: int) -> str | None:
    """Write a load of the first few lanes by a narrower instruction. A wide one waits for lines that its mask hides."""
    words = count * dtype.bits // 32
    if vectors.instructions.name != "avx512" or dtype.bits < 32 or dtype.itemsize != 64 or words > 8:
        return None
    lanes = 4 if words <= 4 else 8
    part, whole = (f"({vectors.type(FLOAT32.with_lanes(n))}){{0}}" for n in (lanes, 16))
    few = call(f"__builtin_ia32_loadups{32 * lanes}_mask", "(const void *)p", part, (1 << words) - 1)
    picks = ", ".join(str(min(n, lanes)) for n in range(16))
    return f"""\
#ifdef __clang__
return ({vectors.type(dtype)})__builtin_shufflevector({few}, {part}, {picks});
#else
return ({vectors.type(dtype)})__builtin_ia32_insertf32x{lanes}_mask({whole}, {few}, 0, {whole}, -1);
#endif"""


def from_nearby(vectors: VectorHelpers, dtype: DType, index: DType, is_masked: bool) -> str:
    """Write the start of a gather, which is one load and a shuffle if its places `at` are close, as sorted keys are.

    It reads only what lies between the first lane's element and the last one's.
    """
    if vectors.instructions.name != "avx512" or (dtype.lanes, dtype.bits, index.bits) != (16, 32, 64):
        return ""
    words, half = vectors.type(INT32.with_lanes(16)), vectors.type(index.with_lanes(8))
    halves = (", ".join(f"at[{start + n}]" for n in range(8)) for start in (0, 8))
    near = (f"__builtin_ia32_ucmpq512_mask(({half}){{{x}}} - at[0], ({half}){{0}} + span, 2, -1)" for x in halves)
    tests = [*["__builtin_ia32_cvtd2mask512(m) == 0xffff"] * is_masked, "(uint64_t)span < 16"]
    floats, lookup = vectors.type(FLOAT32.with_lanes(16)), vectors.from_recipe("lookup", INT32.with_lanes(16))
    run = call("__builtin_ia32_loadups512_mask", "(const void *)(p + at[0])", f"({floats}){{0}}", "(2 << span) - 1")
    picks = f"__builtin_convertvector(at, {words}) - (int32_t)at[0]"
    return (
        "const int64_t span = at[15] - at[0];\n"
        f"if ({' && '.join(tests)} && ({' & '.join(near)}) == 0xff)\n"
        f"  return ({vectors.type(dtype)}){lookup}(({words}){run}, {picks});\n"
    )


def gathered(vectors: VectorHelpers, dtype: DType, index: DType) -> str | None:
    """Write a load from the places `at` under a mask, if the machine has an instruction that saves a branch a lane."""
    if vectors.instructions.name != "avx512" or dtype.lanes not in (8, 16) or index.bits != 64:
        return None
    if dtype.kind == "bool" or dtype.bits < 32:
        return None
    floats, places = (vectors.type(x.with_lanes(8)) for x in (as_dtype(f"float{dtype.bits}"), index))
    name = "__builtin_ia32_gatherdiv" + ("16sf" if dtype.bits == 32 else "8df")
    lines, lanes = [f"const unsigned mask = __builtin_ia32_cvtd2mask{INT32.bits * dtype.lanes}(m);"], list[str]()
    for start in range(0, dtype.lanes, 8):
        own = f"({places}){{{', '.join(f'at[{start + n}]' for n in range(8))}}}"
        part = call(name, f"({floats}){{0}}", "p", own, f"mask >> {start}", dtype.bits // 8)
        lines.append(f"const {floats} v{start} = {part};")
        lanes += (f"v{start}[{n}]" for n in range(8))
    whole = vectors.type(as_dtype(f"float{dtype.bits}").with_lanes(dtype.lanes))
    return "\n".join([*lines, f"return ({vectors.type(dtype)})({whole}){{{', '.join(lanes)}}};"])


def words(vectors: VectorHelpers, dtype: DType, step: str, is_masked: bool, is_store: bool) -> str:
    """Write an access to words that are `step` bytes apart, and may lie anywhere."""
    if step == "4" and not is_masked:
        return unmasked(vectors, dtype, is_store)
    if step == "4" and (body := masked(vectors, dtype, is_store)) is not None:
        return body
    lanes = vectors.each_lane(dtype) + (" if (m[l])" if is_masked else "")
    word = f"*({_unaligned(vectors, INT32)} *)((char *)p + l * {step})"
    if is_store:
        return f"{lanes} {word} = v[l];"
    return f"{vectors.type(dtype)} v = {{0}};\n{lanes} v[l] = {word};\nreturn v;"


def fields(vectors: VectorHelpers, starts: Sequence[int], span: int) -> str:
    """Write a load of `span` bits, which each lane gets shifted down by its own count."""
    dtype, load = UINT32.with_lanes(len(starts)), f"uint{span}_t bits;\n__builtin_memcpy(&bits, p, sizeof bits);\n"
    vector, result = vectors.type(dtype), vectors.type(INT32.with_lanes(dtype.lanes))
    shifts = f"({vector}){{{', '.join(str(x % 32) for x in starts)}}}"
    if span <= 32:
        return f"{load}return ({result})({vectors.broadcast(dtype)}(bits) >> {shifts});"
    load += f"const {vector} v = ({vector}){vectors.broadcast(UINT64.with_lanes(dtype.lanes // 2))}(bits);\n"
    halves = vectors.shuffle(dtype, "v", "v", [lane - lane % 2 + x // 32 for lane, x in enumerate(starts)])
    plain = f"return ({result})({halves} >> {shifts});"
    if dtype.lanes != 16:
        return load + plain
    picks = f"({vector}){{{', '.join(map(str, starts))}}}"
    picked = f'{result} x;\n__asm__("vpmultishiftqb %2, %1, %0" : "=v"(x) : "v"({picks}), "v"(v));\nreturn x;'
    return f"{load}#ifdef __AVX512VBMI__\n{picked}\n#else\n{plain}\n#endif"


def in_pieces(vectors: VectorHelpers, dtype: DType, count: int) -> str:
    """Write a store of the first `count` lanes. On AMD, a masked store without AVX-512 takes 20 times as long."""
    lines, start = [], 0
    for size in (1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1):
        lanes, piece = ", ".join(f"v[{start + n}]" for n in range(size)), dtype.with_lanes(size)
        if size == 1:
            lines.append(f"p[{start}] = {lanes};")
        else:
            lines.append(f"*({_unaligned(vectors, piece)} *)(p + {start}) = ({vectors.type(piece)}){{{lanes}}};")
        start += size
    return "\n".join(lines)


def _unaligned(vectors: VectorHelpers, dtype: DType) -> str:
    """Define a vector type that may lie anywhere, as arguments are aligned only to their elements."""
    vector = vectors.type(dtype)
    return vectors.helpers.define(f"any_{vector}", f"typedef {vector} any_{vector} __attribute__((aligned(1)));")

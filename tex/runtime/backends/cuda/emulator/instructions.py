"""The PTX instructions that the emulator knows: the architectures that have each, and the C++ that carries it out."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Sequence
from functools import partial

# An expression of C++; a vector, which PTX puts in braces; or the parts of an address, which it puts in brackets.
Operand = str | tuple[str, ...] | list["Operand"]
_Rule = Callable[[re.Match[str], list[Operand]], str | None]  # None if the operands do not fit

_RULES: list[tuple[str, Container[int], _Rule]] = []
_SHARED = r"shared(?:::cta)?"
_PER_REGISTER = {"f16": 2, "bf16": 2, "tf32": 1, "s8": 4, "u8": 4}


class Unsupported(Exception):
    """Says why a statement cannot run."""


def translator_of(opcode: str, arch: int) -> Callable[[list[Operand]], str]:
    """Find what turns the operands of an instruction into C++."""
    for pattern, archs, rule in _RULES:
        if found := re.fullmatch(pattern, opcode):
            if arch not in archs:
                raise Unsupported(f"sm_{arch} does not have the instruction {opcode}")
            return partial(_apply, rule, found)
    raise Unsupported(f"the emulator does not know the instruction {opcode}")


def _apply(rule: _Rule, opcode: re.Match[str], operands: list[Operand]) -> str:
    if (text := rule(opcode, operands)) is None:
        raise Unsupported(f"the operands do not fit the instruction {opcode[0]}")
    return text


def _since(arch: int) -> range:
    return range(arch, 1000)


_ALL, _HOPPER = _since(0), (90,)


def _instruction(pattern: str, archs: Container[int]) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.append((pattern, archs, rule))
        return rule

    return register


def _plain(pattern: str, archs: Container[int], form: str, template: str) -> None:
    """Add an instruction whose `form` names each operand, in brackets if it is an address."""

    def rule(opcode: re.Match[str], operands: list[Operand]) -> str | None:
        if len(operands) != len(names := form.split()):
            return None
        values = opcode.groupdict()
        for name, operand in zip(names, operands, strict=True):
            match name[0] == "[", operand:
                case (True, [str(value)]) | (False, str(value)) if not isinstance(operand, tuple):
                    values[name.strip("[]")] = f"({value})"
                case _:
                    return None
        return template.format(**values)

    _RULES.append((pattern, archs, rule))


def _places(registers: Sequence[str]) -> str:
    return f"{{{', '.join(f'&{x}' for x in registers)}}}"


def _bits(registers: Sequence[str]) -> str:
    return f"{{{', '.join(f'tex_bits_as<unsigned>({x})' for x in registers)}}}"


# ---- Scalars ----

for _name, _operator in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _plain(rf"setp\.{_name}\.[bu]32", _ALL, "p a b", f"{{p}} = (unsigned){{a}} {_operator} (unsigned){{b}};")
    _plain(rf"setp\.{_name}\.s32", _ALL, "p a b", f"{{p}} = (int){{a}} {_operator} (int){{b}};")
_plain(r"selp\.[bsu]32", _ALL, "d a b p", "{d} = {p} ? {a} : {b};")
_plain(r"max\.NaN\.f32", _since(80), "d a b", "{d} = {b} > {a} || {b} != {b} ? {b} : {a};")
_plain(r"min\.NaN\.f32", _since(80), "d a b", "{d} = {b} < {a} || {b} != {b} ? {b} : {a};")
_plain(r"ex2\.approx\.f32", _ALL, "d a", "{d} = exp2f({a});")
_plain(r"ex2\.approx\.ftz\.f32", _ALL, "d a", "{d} = tex_flushed(exp2f({a}));")
_plain(r"rcp\.approx\.ftz\.f32", _ALL, "d a", "{d} = tex_flushed(1 / tex_flushed({a}));")
_plain(
    r"fma\.rn\.f16x2",
    _ALL,
    "d a b c",
    "{d} = tex_fma_f16({a} >> 16, {b} >> 16, {c} >> 16) << 16 | tex_fma_f16({a}, {b}, {c});",
)
_plain(r"cvt\.rna\.tf32\.f32", _since(80), "d a", "{d} = tex_to_tf32({a});")
_plain(r"cvt\.rn\.f16\.f32", _ALL, "d a", "{d} = tex_to_f16({a});")
_plain(r"cvt\.rn\.bf16\.f32", _since(80), "d a", "{d} = tex_to_bf16({a});")
_plain(r"cvt\.rn\.(?P<to>b?f16)x2\.f32", _since(80), "d a b", "{d} = tex_to_{to}({a}) << 16 | tex_to_{to}({b});")

# ---- Barriers and fences ----

_MBARRIER = rf"(?:\.release)?(?:\.cta)?\.{_SHARED}\.b64"
_plain(r"bar(?:\.cta)?\.sync|barrier(?:\.cta)?\.sync\.aligned", _ALL, "a b", "tex_do(sync_some, {a}, {b});")
_plain(rf"fence\.proxy\.async(?:\.{_SHARED})?", _since(90), "", "tex_do(fence_proxy);")
_plain(r"fence\.mbarrier_init\.release\.cluster", _since(90), "", "tex_do(fence_mbarriers);")
_plain(rf"mbarrier\.init\.{_SHARED}\.b64", _since(80), "[at] count", "tex_do(init_mbarrier, {at}, {count});")
_plain(rf"mbarrier\.inval\.{_SHARED}\.b64", _since(80), "[at]", "tex_do(invalidate_mbarrier, {at});")
_plain(rf"mbarrier\.arrive{_MBARRIER}", _since(80), "state [at]", "tex_do(arrive, {at}, 0);")
_plain(rf"mbarrier\.arrive\.expect_tx{_MBARRIER}", _since(90), "state [at] bytes", "tex_do(arrive, {at}, {bytes});")
_plain(
    rf"mbarrier\.try_wait\.parity(?:\.acquire)?(?:\.cta)?\.{_SHARED}\.b64",
    _since(90),
    "p [at] parity",
    "{p} = tex_do(try_wait, {at}, {parity});",
)

# ---- Copies ----

_plain(r"cp\.async\.commit_group", _since(80), "", "tex_do(commit_copies);")
_plain(r"cp\.async\.wait_group", _since(80), "n", "tex_do(wait_for_copies, {n});")
_plain(r"cp\.async\.wait_all", _since(80), "", "tex_do(commit_copies), tex_do(wait_for_copies, 0);")
_plain(r"prefetch\.tensormap", _since(90), "[map]", "")


@_instruction(rf"cp\.async\.(ca|cg)\.{_SHARED}\.global(?:\.L2::(?:64|128|256)B)?", _since(80))
def _copy(opcode: re.Match[str], operands: list[Operand]) -> str | None:
    match operands:
        case [list([to]), list([source]), str(size), *rest] if len(rest) <= 1:
            refusal = f'if ({size} != 16) tex_do(refuse, "cp.async.cg copies 16 bytes alone"); ' * (opcode[1] == "cg")
            read = rest[0] if rest else size
            if str(read).startswith("tex_pred_"):  # which says to ignore the source
                read = f"{read} ? 0 : {size}"
            return f"{refusal}tex_do(start_copy, {to}, (const void *)({source}), {size}, {read});"
    return None


@_instruction(
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::(?:cluster|cta)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes",
    _since(90),
)
def _copy_box(opcode: re.Match[str], operands: list[Operand]) -> str | None:
    match operands:
        case [list([to]), list([tensor_map, tuple(corner)]), list([mbarrier])] if len(corner) == int(opcode[1]):
            arguments = f"{to}, (const void *)({tensor_map}), {len(corner)}, tex_corner, {mbarrier}"
            return f"const unsigned tex_corner[] = {_bits(corner)}; tex_do(start_box, {arguments});"
    return None


# ---- Tensor cores ----

_plain(r"wgmma\.fence\.sync\.aligned", _HOPPER, "", "tex_do(fence_products);")
_plain(r"wgmma\.commit_group\.sync\.aligned", _HOPPER, "", "tex_do(commit_products);")
_plain(r"wgmma\.wait_group\.sync\.aligned", _HOPPER, "n", "tex_do(wait_for_products, {n});")
_plain(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", _HOPPER, "count", "")


@_instruction(rf"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.{_SHARED}\.b16", _since(75))
def _load_matrices(opcode: re.Match[str], operands: list[Operand]) -> str | None:
    match operands:
        case [tuple(registers), list([row])] if len(registers) == int(opcode[1]):
            arguments = f"{len(registers)}, {int(bool(opcode[2]))}, {row}, tex_registers"
            return f"void *const tex_registers[] = {_places(registers)}; tex_do(load_matrices, {arguments});"
    return None


def _mma(shapes: str, total: str, factors: str) -> str:
    return (
        rf"mma\.sync\.aligned\.(?=(?:{shapes})\.)m(\d+)n8k(\d+)\.row\.col\.{total}\.({factors})\.({factors})\.{total}"
    )


@_instruction(_mma("m16n8k8", "f32", "f16"), _since(75))
@_instruction(_mma("m16n8k16", "f32", "f16"), _since(80))
@_instruction(_mma("m16n8k8|m16n8k16", "f32", "bf16"), _since(80))
@_instruction(_mma("m16n8k4|m16n8k8", "f32", "tf32"), _since(80))
@_instruction(_mma("m8n8k16", "s32", "[su]8"), _since(75))
@_instruction(_mma("m16n8k16|m16n8k32", "s32", "[su]8"), _since(80))
def _multiply(opcode: re.Match[str], operands: list[Operand]) -> str | None:
    m, k, a_type, b_type = int(opcode[1]), int(opcode[2]), opcode[3], opcode[4]
    b_count = k // 4 // _PER_REGISTER[b_type]
    match operands:
        case [tuple(d), tuple(a), tuple(b), tuple(c)]:
            if (len(d), len(a), len(b), len(c)) == (m // 4, m // 8 * b_count, b_count, m // 4):
                form = f"{m}, {k}, TEX_{a_type.upper()}, TEX_{b_type.upper()}"
                registers = f"{_places(d)}, {_bits(a)}, {_bits(b)}, {_bits(c)}"
                return f"const tex_mma tex_product = {{{form}, {registers}}}; tex_do(multiply, &tex_product);"
    return None


def _wgmma(widths: Sequence[int], k: int, total: str, factors: str) -> str:
    return (
        rf"wgmma\.mma_async\.sync\.aligned\.m64n({'|'.join(map(str, widths))})k{k}\.{total}\.({factors})\.({factors})"
    )


_WIDTHS = range(8, 257, 8)


@_instruction(_wgmma(_WIDTHS, 16, "f32", "f16"), _HOPPER)
@_instruction(_wgmma(_WIDTHS, 16, "f32", "bf16"), _HOPPER)
@_instruction(_wgmma(_WIDTHS, 8, "f32", "tf32"), _HOPPER)
@_instruction(_wgmma([n for n in _WIDTHS if n < 32 or n % 16 == 0], 32, "s32", "[su]8"), _HOPPER)
def _start_product(opcode: re.Match[str], operands: list[Operand]) -> str | None:
    """Floats have a scale for each factor. Those of 16 bits go on to say which in shared memory are transposed."""
    n, a_type, b_type = int(opcode[1]), opcode[2], opcode[3]
    match operands:
        case [tuple(d), str() | tuple([_, _, _, _]) as a, str(b), str(accumulates), *rest] if len(d) == n // 2:
            pass
        case _:
            return None
    match _PER_REGISTER[a_type], a, rest:
        case (4, _, []):
            a_options = b_options = "1, 0"
        case (1, _, [a_scale, b_scale]):
            a_options, b_options = f"{a_scale}, 0", f"{b_scale}, 0"
        case (2, tuple(), [a_scale, b_scale, b_transposed]):
            a_options, b_options = f"{a_scale}, 0", f"{b_scale}, {b_transposed}"
        case (2, str(), [a_scale, b_scale, a_transposed, b_transposed]):
            a_options, b_options = f"{a_scale}, {a_transposed}", f"{b_scale}, {b_transposed}"
        case _:
            return None
    descriptor, registers = (a, "0, {}") if isinstance(a, str) else ("0", f"1, {_bits(a)}")
    factors = f"{{TEX_{a_type.upper()}, {descriptor}, {a_options}}}, {{TEX_{b_type.upper()}, {b}, {b_options}}}"
    fields = f"{n}, {factors}, !!{accumulates}, {registers}, {_places(d)}"
    return f"const tex_wgmma tex_product = {{{fields}}}; tex_do(start_product, &tex_product);"

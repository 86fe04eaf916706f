"""Turns each `asm` statement of CUDA source into C++, on the same lines.

    asm volatile("cp.async.wait_group %0;" :: "n"(N));
        =>    tex_asm(__LINE__, [&] { const auto tex_0 = (long long)(N); { tex_do(wait_for_copies, tex_0); } });

A statement that cannot be translated is refused only if it runs, as the preprocessor may yet drop it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from tex.runtime.backends.cuda.emulator.instructions import Operand, Unsupported, translator_of

_COMMENT, _STRING = r"//[^\n]*|/\*.*?\*/", r'"(?:\\.|[^"\\\n])*"'
_OPAQUE = rf"{_COMMENT}|{_STRING}|'(?:\\.|[^'\\\n])'"
_START = re.compile(rf"{_OPAQUE}|\b(?P<asm>(?:asm|__asm__)(?:\s+(?:volatile|__volatile__))?\s*\()", re.DOTALL)
_TOKEN = re.compile(rf"{_OPAQUE}|\\\n|\w+|.", re.DOTALL)
_BINDING = re.compile(r'"([=+]?)&?(\w)"\s*(\(.*\))', re.DOTALL)
_CONSTRAINTS = {"h": "unsigned short", "r": "unsigned", "l": "unsigned long long", "f": "float", "n": "long long"}
_REGISTER_TYPES = {"pred": "bool", "f32": "float"} | {
    f"{kind}{bits}": _CONSTRAINTS[letter] for kind in "bsu" for bits, letter in ((16, "h"), (32, "r"), (64, "l"))
}
# PTX is a sequence of braces, labels, and statements that end with a semicolon.
_PTX = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>\w+):(?!:)|(?:@(?P<guard>!?\w+)\s+)?(?P<statement>[^;]+);)")


def has_inline_ptx(source: str) -> bool:
    """Tell whether source has an asm statement, or makes a shared address for one."""
    has_statement = "asm" in source and any(found["asm"] for found in _START.finditer(source))
    return has_statement or "__cvta_generic_to_shared" in source


def translate_inline_ptx(source: str, arch: int) -> str:
    parts, done = [], 0
    for found in _START.finditer(source):
        if found["asm"] and found.start() >= done:
            sections, end = _read_sections(source, found.end())
            line_breaks = re.findall(r"\\?\n", source[found.start() : end])
            parts += [source[done : found.start()], _statement(sections, arch), *line_breaks]
            done = end
    return "".join([*parts, source[done:]])


def _read_sections(source: str, start: int) -> tuple[list[list[str]], int]:
    """Split a statement at its own colons and commas, and find its end."""
    sections, depth = [[""]], 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth < 0:
            return sections, token.end()
        if depth == 0 and token[0] == ":":
            sections.append([""])
        elif depth == 0 and token[0] == ",":
            sections[-1].append("")
        else:
            sections[-1][-1] += " " if token[0].startswith(("//", "/*", "\n", "\\\n")) else token[0]
    return sections, len(source)


def _statement(sections: list[list[str]], arch: int) -> str:
    try:
        if not (text := _template(sections[0][0])):
            return "(void)0"  # it only pins registers, and these are in memory
        operands = [x.strip() for section in sections[1:3] for x in section if x.strip()]
        body = " ".join([*map(_binding, range(len(operands)), operands), *_program(text, len(operands), arch)])
    except Unsupported as reason:
        body = f"tex_do(refuse, {json.dumps(str(reason))});"
    return f"tex_asm(__LINE__, [&] {{ {body} }})"


def _template(literals: str) -> str:
    if re.sub(_STRING, "", literals).strip():
        raise Unsupported("the text of an asm statement is not made of string literals alone")
    text = "".join(x[1:-1] for x in re.findall(_STRING, literals)).replace(r"\n", "\n").replace(r"\t", " ")
    return re.sub(_COMMENT, " ", text).replace("%=", "").strip()


def _binding(number: int, operand: str) -> str:
    """Name an output by reference and an input by value."""
    if not (found := _BINDING.fullmatch(operand)) or found[2] not in _CONSTRAINTS:
        raise Unsupported(f"the emulator does not know the operand {operand}")
    if found[1]:
        return f"auto &tex_{number} = {found[3]};"
    return f"const auto tex_{number} = ({_CONSTRAINTS[found[2]]}){found[3]};"


def _program(text: str, operand_count: int, arch: int) -> Iterator[str]:
    names, done = {f"%{number}": f"tex_{number}" for number in range(operand_count)}, 0
    while done < len(text):
        if not (found := _PTX.match(text, done)):
            raise Unsupported(f"the emulator cannot read the PTX `{text[done:].strip()}`")
        done = found.end()
        if not found["statement"]:
            yield found["brace"] or f"tex_label_{found['label']}:;"
            continue
        opcode, _, rest = " ".join(found["statement"].split()).partition(" ")
        if found["guard"]:
            yield f"if ({'!' * found['guard'].startswith('!')}{_scalar(found['guard'].lstrip('!'), names)})"
        if opcode.startswith(".reg"):
            yield _declaration(f"{opcode} {rest}", names)
        elif opcode in ("bra", "bra.uni"):
            yield f"goto tex_label_{rest};"
        else:
            translate = translator_of(opcode, arch)
            yield f"{{ {translate(_operands(rest, names))} }}"


def _declaration(statement: str, names: dict[str, str]) -> str:
    found = re.fullmatch(r"\.reg ?\.(\w+) (\w+(?: ?, ?\w+)*)", statement)
    if not found or found[1] not in _REGISTER_TYPES:
        raise Unsupported(f"the emulator does not know the declaration `{statement}`")
    declared = {name: f"tex_{found[1]}_{name}" for name in re.findall(r"\w+", found[2])}
    names.update(declared)
    return f"{_REGISTER_TYPES[found[1]]} {', '.join(declared.values())};"


def _operands(text: str, names: dict[str, str]) -> list[Operand]:
    operands: list[Operand] = []
    for item in filter(None, map(str.strip, re.findall(r"(?:\[[^]]*]|{[^}]*}|[^,])+", text))):
        if item[0] == "{":
            operands.append(tuple(_scalar(x, names) for x in item[1:-1].split(",")))
        elif item[0] == "[":
            operands.append(_operands(item[1:-1], names))
        else:
            operands.append(" + ".join(_scalar(x, names) for x in item.split("+")))
    return operands


def _scalar(text: str, names: dict[str, str]) -> str:
    if (text := text.strip()) in names:
        return names[text]
    if re.fullmatch(r"0[fF][\da-fA-F]{8}", text):
        return f"__uint_as_float(0x{text[2:]})"
    if re.fullmatch(r"_|-?(\d+|0[xX][\da-fA-F]+)", text):
        return text
    raise Unsupported(f"the emulator does not know the PTX operand `{text}`")

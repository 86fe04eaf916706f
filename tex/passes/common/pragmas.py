"""Carry out the pragmas, and remove all attributes.

with pragma("auto_unroll_max_step", 16):         for i in range(8):
    for i in range(8):                     =>        for j in unrolled(4):
        for j in range(4):
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tex.base.foreign_code import Import
from tex.errors import ScheduleError, suggest, warn
from tex.tir.expr import IntImm, StringImm
from tex.tir.stmt import AttrStmt, For, ForKind, Stmt, map_bodies, statements

_IMPORTS = ("import_c", "import_llvm")
_WITHOUT_EFFECT = (
    "unroll_explicit",
    "parallel_launch_point",
    "parallel_stride_pattern",
    "parallel_barrier_when_finish",
)
_KNOWN = ("auto_unroll_max_step", *_IMPORTS, *_WITHOUT_EFFECT)


class _Unrolling(NamedTuple):
    """The limits for unrolling from the inside out: loops within `extent`, or copies within `steps` statements."""

    steps: int
    depth: int
    extent: int


def _attributes(stmt: Stmt) -> Iterator[tuple[str, AttrStmt]]:
    return ((x.attr_key.removeprefix("pragma_"), x) for x in statements(stmt) if isinstance(x, AttrStmt))


def find_imports(stmt: Stmt) -> tuple[tuple[Import, ...], tuple[str, ...]]:
    """Find the code to link, and the code to include. Generated code for the CPU is C, so it cannot include C++."""
    linked, included = dict[Import, None](), dict[str, None]()
    for name, attribute in (entry for entry in _attributes(stmt) if entry[0] in _IMPORTS):
        if not isinstance(attribute.value, StringImm):
            raise ScheduleError(
                f"the pragma {name} needs the text of the code, not {attribute.value}",
                fix="pass the source as a string, after the pragma's name",
            )
        text = attribute.value.value
        if name == "import_llvm":
            linked[Import.from_llvm_pragma(text)] = None
        elif 'extern "C"' in text and "__cplusplus" not in text and "__device__" not in text:
            linked[Import("c++", text)] = None
        else:
            included[text] = None
    return tuple(linked), tuple(included)


def warn_of_unknown_pragmas(stmt: Stmt) -> None:
    for name in {name: None for name, _ in _attributes(stmt) if name not in _KNOWN}:
        warn(f"the pragma {name!r} has no effect, unless a pass of your own reads it: {suggest(name, _KNOWN)}")


def apply_pragmas(stmt: Stmt, config: Mapping[str, Any]) -> Stmt:
    """Unroll as the pragmas and the PassContext's `config` ask, and remove all attributes."""
    options = config.get("tir.UnrollLoop", {})
    defaults = {"auto_max_step": 0, "auto_max_depth": 8, "auto_max_extent": 0}
    limits = (int(options.get(key, default)) for key, default in defaults.items())

    def applied(part: Stmt, unrolling: _Unrolling) -> Stmt:
        if isinstance(part, AttrStmt):
            if part.attr_key == "pragma_auto_unroll_max_step":
                if not isinstance(part.value, IntImm):
                    raise ScheduleError(
                        f"auto_unroll_max_step must be a whole number, not {part.value}",
                        fix="give the most statements to unroll, such as 64",
                    )
                unrolling = unrolling._replace(steps=part.value.value)
            return applied(part.body, unrolling)
        part = map_bodies(part, lambda inner: applied(inner, unrolling))
        if isinstance(part, For) and part.kind is ForKind.VECTORIZED and config.get("tir.disable_vectorize"):
            part = part.replace(kind=ForKind.SERIAL)
        return part.replace(kind=ForKind.UNROLLED) if isinstance(part, For) and _is_small(part, unrolling) else part

    return applied(stmt, _Unrolling(*limits))


def _is_small(loop: For, unrolling: _Unrolling) -> bool:
    is_wanted = unrolling.steps or unrolling.extent
    if not is_wanted or loop.kind is not ForKind.SERIAL or not isinstance(loop.extent, IntImm):
        return False
    if any(isinstance(x, For) and x.kind not in (ForKind.UNROLLED, ForKind.VECTORIZED) for x in statements(loop.body)):
        return False
    steps, depth = _measure(loop.body)
    is_short = loop.extent.value * steps <= unrolling.steps or loop.extent.value <= unrolling.extent
    return is_short and depth < unrolling.depth


def _measure(stmt: Stmt) -> tuple[int, int]:
    """Count the statements of `stmt` once it is unrolled, and how deep its unrolled loops are."""
    inner = [_measure(part) for part in stmt.bodies] or [(1, 0)]
    steps, depth = sum(x for x, _ in inner), max(x for _, x in inner)
    is_unrolled = isinstance(stmt, For) and stmt.kind is ForKind.UNROLLED and isinstance(stmt.extent, IntImm)
    return (steps * int(stmt.extent), depth + 1) if is_unrolled else (steps, depth)  # type: ignore[attr-defined]

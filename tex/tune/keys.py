"""What a record is filed under. Records outlive releases, so these texts must never change."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tex.base import cpuinfo
from tex.runtime.call.library import num_threads
from tex.runtime.devices.device import device
from tex.target.target import Target
from tex.te.hybrid.op import HybridOp
from tex.te.tensor import ComputeOp, Tensor, producers_first
from tex.tir.expr import Call, Const, Expr, Read, Var
from tex.tir.node import walk
from tex.tir.stmt import statements


def program_key(outputs: Iterable[Tensor]) -> str:
    """Name a graph by its last output and a digest of its names, shapes and rules.

    Two programs that it confuses, such as two extern stages of one name, share only the setting of their knobs.
    """
    ordered = sorted(outputs, key=lambda x: x.name)
    return f"{ordered[-1].name}-{digest(*graph_lines(ordered, lambda x: x.name))}"


def graph_lines(outputs: Iterable[Tensor], name_of: Callable[[Any], str]) -> list[str]:
    """Spell a graph's shapes and rules, with `name_of` each tensor and variable."""
    lines, words = [], partial(_words, name_of=name_of)
    for op in producers_first(x.op for x in outputs):
        lines += [f"{name_of(x)} {x.dtype} {words(x.shape)}" for x in op.outputs]
        if isinstance(op, HybridOp):
            lines += [words(node for node in stmt.children if isinstance(node, Expr)) for stmt in statements(op.body)]
        elif isinstance(op, ComputeOp):
            lines += [words(op.reduction.source if op.reduction is not None else op.body)]
            lines += [f"{name_of(axis.var)} {words(axis.dom)}" for axis in op.root_axes]
            lines += [op.reduction.combiner.name] if op.reduction is not None else []
    return lines


def _words(parts: Iterable[Expr], name_of: Callable[[Any], str]) -> str:
    """Spell each distinct node, with the numbers of its operands."""
    numbers: dict[int, int] = {}
    words = []
    for node in (node for part in parts for node in walk(part)):
        numbers.setdefault(id(node), len(numbers))
        if isinstance(node, Var | Read):
            label = name_of(node.fields()[0] if isinstance(node, Read) else node)
        else:
            label = node.name if isinstance(node, Call) else getattr(node, "symbol", "")
        words.append(f"{node.value if isinstance(node, Const) else label}{[numbers[id(x)] for x in node.children]}")
    return " ".join(words)


def digest(*lines: str) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:16]


def target_key(target: Target) -> str:
    """Spell a target so that its synonyms, and any order of its options, come out the same."""
    name = {"llvm": "c", "stackvm": "c", "hip": "rocm"}.get(target.kind.name, target.kind.name)
    return str(Target({"kind": name, **dict(sorted(target.attrs.items()))}))


def device_key(target: Target) -> str:
    """Name the hardware that runs the target's code in this process."""
    if target.kind.device == "cpu":
        return f"{cpuinfo.name()}, {num_threads()} threads"
    return device(target.kind.device).device_name

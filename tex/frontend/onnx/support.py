"""The operators that tex imports, and whether those are all that a model has, which is asked before any work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from tex.frontend.onnx.operators import (
    constants,
    dequantized_products,
    elementwise,
    indexing,
    integer_products,
    movement,
    norms,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    selection,
    windows,
)
from tex.frontend.onnx.protos import Proto, damaged, domain_of
from tex.frontend.onnx.values import unsupported

_FAMILIES = (
    constants,
    elementwise,
    indexing,
    movement,
    norms,
    products,
    recurrent,
    reductions,
    resize,
    selection,
    windows,
)
_QUANTIZED = quantized, integer_products, dequantized_products
TRANSLATORS = {
    name: translator for family in (*_FAMILIES, *_QUANTIZED) for name, translator in family.OPERATORS.items()
}

# These are replaced by the functions that the standard defines them as.
DEFINED = {"Attention", "CenterCropPad", "GeGLU", "RotaryEmbedding", "SwiGLU"}

SUPPORTED = {*TRANSLATORS, *DEFINED, "If"}


Functions: TypeAlias = Mapping[tuple[str, str, str], Proto]  # by domain, name and overload


def functions_of(model: Proto) -> Functions:
    return {(domain_of(x), x.name, x.overload): x for x in model.functions}


def callee(node: Proto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def check_supported(nodes: Iterable[Proto], functions: Functions) -> None:
    """Refuse all missing operators in one error, in branches and functions too. A function counts for each call."""
    in_functions: dict[tuple[str, str, str], Counter[str] | None] = {}  # None while its body is being read

    def missing(nodes: Iterable[Proto]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for node in nodes:
            domain, name, _ = key = callee(node)
            if key in functions:
                counts += missing_from(key)
            elif domain or name not in SUPPORTED:
                counts[f"{domain}.{name}" if domain else str(name)] += 1
            counts += missing(inner for attribute in node.attribute for inner in attribute.g.node)
        return counts

    def missing_from(key: tuple[str, str, str]) -> Counter[str]:
        if key not in in_functions:
            in_functions[key] = None
            in_functions[key] = missing(functions[key].node)
        if (counts := in_functions[key]) is None:
            raise damaged(f"the function {key[1]} calls itself")
        return counts

    if counts := missing(nodes):
        listed = ", ".join(f"{name} ×{count}" for name, count in sorted(counts.items()))
        fix = "docs/onnx.md lists those it has"
        if any(name.startswith("com.microsoft.") for name in counts):
            fix += ". Those of com.microsoft are ONNX Runtime's: import the model as it was before that optimized it"
            fix += ", or quantize it with QuantFormat.QDQ"
        raise unsupported(f"the model has operators that tex lacks: {listed}", fix=fix)

"""The shapes of a call's results, while PyTorch traces it on tensors that have no elements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import add, floordiv, mod, mul, sub
from typing import Any

from tex.dtype import INT32
from tex.frontend.operators.functions import Specs, TensorFunction
from tex.tir import expr as e
from tex.torch.tensors import TORCH_DTYPES, device_of, example, specs_of, torch


def empty_results(operator: TensorFunction, tensors: Sequence[Any]) -> list[Any]:
    """Make results whose shapes are as symbolic as the definition allows. PyTorch fixes any size that is read."""
    device, given, examples = device_of(tensors), specs_of(tensors, lambda size: size), specs_of(tensors, example)
    with torch.utils._python_dispatch._disable_current_modes():  # the definition may read a real tensor
        outputs = operator.outputs(examples, device)
        expected = [x.shape for x in outputs]
        shapes = _symbolic_shapes(operator, given, device, expected)
        shapes = shapes or _symbolic_shapes(operator, _with_equal_sizes_joined(given), device, expected)
        shapes = shapes or [x.shape for x in operator.outputs(_resized(given, int), device)]
    return [tensors[0].new_empty(shape, dtype=TORCH_DTYPES[x.dtype]) for shape, x in zip(shapes, outputs, strict=True)]


def _resized(specs: Specs, size: Callable[[Any], Any]) -> Specs:
    return tuple(x._replace(shape=tuple(map(size, x.shape))) for x in specs)


def _with_equal_sizes_joined(specs: Specs) -> Specs:
    """Make equal sizes one variable, as a definition may need. Comparing them makes PyTorch keep them equal."""
    first = {size: size for x in specs for size in x.shape if isinstance(size, int)}
    return _resized(specs, lambda size: other if size == (other := first.setdefault(example(size), size)) else size)


def _symbolic_shapes(operator: TensorFunction, specs: Specs, device: str, expected: list[Any]) -> list[Any] | None:
    """Find the outputs' shapes, if the definition takes variables for sizes and agrees with itself on numbers."""
    symbolic = {str(size): size for x in specs for size in x.shape if not isinstance(size, int)}
    variables = {name: e.SizeVar(name, INT32) for name in symbolic}
    shapes = operator.shapes(_resized(specs, lambda x: variables.get(str(x), x)), device) if symbolic else None
    sizes: dict[e.Var, Any] = {variables[name]: size for name, size in symbolic.items()}
    examples = {var: example(size) for var, size in sizes.items()}
    with suppress(KeyError):
        if shapes and [tuple(_evaluated(x, examples) for x in shape) for shape in shapes] == expected:
            return [[_evaluated(x, sizes) for x in shape] for shape in shapes]
    return None


_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    e.Add: add,
    e.Sub: sub,
    e.Mul: mul,
    e.FloorDiv: floordiv,
    e.FloorMod: mod,
    e.Min: torch.sym_min,
    e.Max: torch.sym_max,
}


def _evaluated(size: Any, values: Mapping[e.Var, Any]) -> Any:
    """Evaluate a size on numbers or `SymInt`s. A KeyError means that the size has a step that those lack."""
    match size:
        case int() | e.IntImm():
            return int(size)
        case e.Var():
            return values[size]
        case e.Cast(_, value):
            return _evaluated(value, values)
    return _ARITHMETIC[type(size)](_evaluated(size.a, values), _evaluated(size.b, values))

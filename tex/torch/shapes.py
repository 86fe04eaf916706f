"""A call while PyTorch traces it on tensors that have no elements, and whose sizes may be symbols.

The shapes of the results come from a graph. What that graph takes for granted becomes PyTorch's guards.
"""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from tex.dtype import INT32
from tex.frontend.operators.frozen import Frozen
from tex.frontend.operators.functions import Gradient, Specs, TensorFunction
from tex.frontend.operators.graphs import SizedGraph
from tex.frontend.operators.sizes import Dimension
from tex.frontend.operators.variants import is_about_width
from tex.frontend.operators.versions import Forward
from tex.tir import expr as e
from tex.tir.tracing import value_of
from tex.torch.strides import new_empty, result_orders
from tex.torch.tensors import TORCH_DTYPES, device_of, example, specs_of, torch


def without_modes() -> AbstractContextManager[None]:
    """Give the context in which a definition may run, and read a real tensor."""
    return torch.utils._python_dispatch._disable_current_modes()  # type: ignore[no-any-return]


class TracedCall(NamedTuple):
    examples: Specs
    device: str
    symbols: Mapping[Dimension, str]  # of the sizes that are no numbers
    is_exported: bool

    @staticmethod
    def of(tensors: Sequence[Any], is_exported: bool = False) -> TracedCall:
        sizes = {(t, d): n for t, x in enumerate(tensors) for d, n in enumerate(x.shape) if not isinstance(n, int)}
        symbols = {place: str(n) for place, n in sizes.items() if n.node.expr.free_symbols}
        is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # as PyTorch 2.4 has it
        return TracedCall(specs_of(tensors, example), device_of(tensors), symbols, is_exported or is_exporting())

    def general(self, forward: Forward) -> SizedGraph | None:
        """Declare a graph with variables for the symbols. An export may not assume that two of those are equal."""
        return forward.general(self.examples, self.device, self.symbols, may_join=not self.is_exported)


def empty_results(operator: TensorFunction, tensors: Sequence[Any]) -> list[Any]:
    """Make results whose shapes are as symbolic as the definition allows. PyTorch fixes any size that is read."""
    call, shapes = TracedCall.of(tensors), None
    with without_modes():
        if type(operator) is Gradient:  # which is not derived until it runs
            outputs = operator.outputs(specs_of(tensors, lambda size: size), call.device)
        else:
            outputs = operator.outputs(call.examples, call.device)
            shapes = _symbolic_shapes(operator, call, tensors) if call.symbols else None
        orders = result_orders(operator, tensors, call.examples, outputs)
    shapes, dtypes = shapes or [x.shape for x in outputs], [TORCH_DTYPES[x.dtype] for x in outputs]
    return [new_empty(tensors[0], *x) for x in zip(shapes, orders, dtypes, strict=True)]


def _symbolic_shapes(operator: TensorFunction, call: TracedCall, tensors: Sequence[Any]) -> list[Any] | None:
    """Find the outputs' shapes, or else fix every size."""
    is_general = isinstance(operator, Forward) and not operator.version.must_see_each_size
    if is_general or isinstance(operator.root, Frozen):
        general = call.general(operator) if isinstance(operator, Forward) else None
        with suppress(KeyError):
            return _guarded_shapes(general or operator.kernel(call.examples, call.device), tensors)
    specs_of(tensors)
    return None


def _guarded_shapes(kernel: SizedGraph, tensors: Sequence[Any]) -> list[Any]:
    symbols: dict[e.Var, Any] = {}

    def variable(size: Any) -> Any:
        return size if isinstance(size, int) else (symbols.update({(var := e.SizeVar("n", INT32)): size}) or var)

    solved = kernel.graph.sizes.variables(kernel.arguments([[*map(variable, x.shape)] for x in tensors]))
    values = {var: _evaluated(x, symbols) for var, x in solved.items() if not var.dtype.is_float}
    examples = {var: example(x) for var, x in values.items()}
    for declared, x in zip(kernel.graph.tensors, tensors, strict=True):
        for extent, size in zip(declared.shape, x.shape, strict=True):
            if not extent.variables and int(extent) == example(size):
                int(size)
            elif value_of(extent, examples) == example(size):  # or else it is the run that says what is wrong
                torch._check(size == _evaluated(extent, values))
    for condition in (x for x in kernel.conditions if not is_about_width(x)):  # the run tests them all again
        holds = _evaluated(condition, values)
        if isinstance(holds, torch.SymBool) and holds.node.has_hint():
            torch._check(holds)
    return [
        [_evaluated(n, values) if (value_of(n, examples) or 0) >= 0 else 0 for n in x.shape]
        for x in kernel.graph.outputs
    ]


_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    **{x: x.evaluate for x in (e.Add, e.Sub, e.Mul, e.EQ, e.NE, e.LT, e.LE, e.GT, e.GE, e.And, e.Or)},
    e.FloorDiv: python.floordiv,
    e.FloorMod: python.mod,
    e.Min: torch.sym_min,
    e.Max: torch.sym_max,
}


def _evaluated(x: Any, values: Mapping[e.Var, Any]) -> Any:
    """Translate a size or a condition into `SymInt`s. A KeyError means that it has a step that those lack."""
    match x:
        case int():
            return x
        case e.IntImm(dtype, value):
            return value if dtype.is_integer else bool(value)
        case e.Var():
            return values[x]
        case e.Cast(dtype, value) | e.Index(dtype, value) if dtype.is_integer and value.dtype.is_integer:
            return _evaluated(value, values)
        case e.Not(condition):
            return torch.sym_not(_evaluated(condition, values))
    return _ARITHMETIC[type(x)](_evaluated(x.a, values), _evaluated(x.b, values))

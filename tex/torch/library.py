"""The one operator that tex registers, `tex::call(tensors, key)`, with its shapes and its gradient.

The key names an `Operator`. So defining one again registers nothing, and a gradient is a call like any other. Keys are
never used twice, as the caches of torch.compile would take a later operator for an earlier one of that name.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from tex.dtype import INT32
from tex.frontend.operators.operator import Layouts, Operator
from tex.tir.expr import SizeVar, Var
from tex.torch.tensors import TORCH_DTYPES, device_of, evaluated, layouts_of, shared, torch

_STAND_IN = 840  # which every number up to 8 divides

_operators: WeakValueDictionary[str, Operator] = WeakValueDictionary()
_keys: WeakKeyDictionary[Operator, str] = WeakKeyDictionary()
_traced: set[Operator] = set()  # kept, since a compiled graph holds only their keys


def key_of(operator: Operator) -> str:
    if (key := _keys.get(operator)) is None:
        key = f"{operator.options.name}-{uuid.uuid4().hex[:12]}"
        _operators[key], _keys[operator] = operator, key
    return key


def _run(tensors: Sequence[Any], key: str) -> list[Any]:
    """A kernel that is given PyTorch's tensors runs on PyTorch's current stream."""
    operator, device, first = _operators[key], device_of(tensors), tensors[0]
    kernel = operator.kernel(layouts_of(tensors), device)
    results = [first.new_empty(x.shape, dtype=TORCH_DTYPES[x.dtype]) for x in kernel.outputs]
    arrays = [shared(x.contiguous()) for x in tensors]
    with torch.cuda.device(first.device) if device == "cuda" else nullcontext():
        kernel.run(arrays, [*map(shared, results)], operator.options, are_on_host=device == "cpu")
    return results


def _fake(tensors: Sequence[Any], key: str) -> list[Any]:
    """The shapes stay symbolic as far as the definition allows. Taking a size for a number makes PyTorch fix it."""
    _traced.add(operator := _operators[key])
    device, given = device_of(tensors), layouts_of(tensors, lambda size: size)
    outputs = operator.outputs(layouts_of(tensors, _example), device)
    expected = [x.shape for x in outputs]
    shapes = _symbolic_shapes(operator, given, device, expected)
    shapes = shapes or _symbolic_shapes(operator, _with_equal_sizes_joined(given), device, expected)
    shapes = shapes or [x.shape for x in operator.outputs(layouts_of(tensors), device)]
    return [tensors[0].new_empty(shape, dtype=TORCH_DTYPES[x.dtype]) for shape, x in zip(shapes, outputs, strict=True)]


def _example(size: Any) -> int:
    """What the size is in the call that is being traced, without fixing it. One that depends on data has no value."""
    return size if isinstance(size, int) else size.node.hint or _STAND_IN


def _resized(layouts: Layouts, size: Callable[[Any], Any]) -> Layouts:
    return tuple(x._replace(shape=tuple(map(size, x.shape))) for x in layouts)


def _with_equal_sizes_joined(layouts: Layouts) -> Layouts:
    """A definition may need two sizes to be the same variable. Comparing them makes PyTorch keep them equal."""
    first = {size: size for x in layouts for size in x.shape if isinstance(size, int)}
    return _resized(layouts, lambda size: other if size == (other := first.setdefault(_example(size), size)) else size)


def _symbolic_shapes(operator: Operator, layouts: Layouts, device: str, expected: list[Any]) -> list[Any] | None:
    """None unless the definition takes variables for sizes, and then gives the shapes that it does for numbers."""
    symbolic = {str(size): size for x in layouts for size in x.shape if not isinstance(size, int)}
    variables = {name: SizeVar(name, INT32) for name in symbolic}
    shapes = operator.shapes(_resized(layouts, lambda x: variables.get(str(x), x)), device) if symbolic else None
    sizes: dict[Var, Any] = {variables[name]: size for name, size in symbolic.items()}
    examples = {var: _example(size) for var, size in sizes.items()}
    with suppress(KeyError):
        if shapes and [tuple(evaluated(x, examples) for x in shape) for shape in shapes] == expected:
            return [[evaluated(x, sizes) for x in shape] for shape in shapes]
    return None


def _remember(ctx: Any, inputs: tuple[Sequence[Any], str], output: object) -> None:
    tensors, key = inputs
    ctx.operator = _operators[key]
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, heads: Sequence[Any]) -> tuple[list[Any], None]:
    tensors = ctx.saved_tensors
    wanted = tuple(n for n, is_needed in enumerate(ctx.needs_input_grad[0]) if is_needed)
    used = {n: head for n, head in enumerate(heads) if head is not None and head.is_floating_point()}
    grads = call([*tensors, *used.values()], key_of(ctx.operator.gradient(wanted, tuple(used)))) if used else []
    found = dict(zip(wanted, grads, strict=False))
    return [found.get(n) for n in range(len(tensors))], None


call = torch.library.custom_op("tex::call", _run, mutates_args=(), schema="(Tensor[] tensors, str key) -> Tensor[]")
call.register_fake(_fake)
call.register_autograd(_backward, setup_context=_remember)

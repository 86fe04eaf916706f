"""The one operator that tex registers, `tex::call(tensors, key)`, with its shapes and its derivatives.

The key names a `TensorFunction`. So defining one again registers nothing, and a derivative is a call like any other.
Keys are never used twice, as the caches of torch.compile would take a later operator for an earlier one of that name.

`torch.library.custom_op` has no place for a forward-mode rule, and takes a missing one for zeros. So the operator has
its own kernels for autograd and for `torch.func`, which also serve compiled and exported graphs.
"""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from tex.errors import ArgumentError
from tex.frontend.operators.functions import TensorFunction
from tex.torch.plans import Plan, plan_for
from tex.torch.shapes import empty_results
from tex.torch.tensors import torch

forward_ad, profiler = torch.autograd.forward_ad, torch.autograd.profiler

_operators: WeakValueDictionary[str, TensorFunction] = WeakValueDictionary()
_keys: WeakKeyDictionary[TensorFunction, str] = WeakKeyDictionary()
_traced: set[TensorFunction] = set()  # kept, since a compiled graph holds only their keys


def key_of(operator: TensorFunction) -> str:
    if (key := _keys.get(operator)) is None:
        key = f"{operator.options.name}-{uuid.uuid4().hex[:12]}"
        _operators[key], _keys[operator] = operator, key
    return key


def run_eagerly(operator: TensorFunction, tensors: Sequence[Any]) -> Sequence[Any]:
    """Call an operator outside torch.compile. If nothing would notice, this goes around PyTorch's dispatcher."""
    if _is_observed() or not (plan := plan_for(operator, tensors)):
        return call(tensors, key_of(operator))  # type: ignore[no-any-return]
    if torch.is_grad_enabled():
        for x in tensors:
            if x.requires_grad:
                return _apply_as_given(key_of(operator), *tensors)  # type: ignore[no-any-return]
    return plan.run(tensors)


def _is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler is to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def _call(operator: TensorFunction, tensors: Sequence[Any]) -> Sequence[Any]:
    is_traced = torch.compiler.is_dynamo_compiling()
    return call(tensors, key_of(operator)) if is_traced else _untraced(operator, tensors)  # type: ignore[no-any-return]


def _run(tensors: Sequence[Any], key: str) -> list[Any]:
    operator, tensors = _operators[key], [x.contiguous() for x in tensors]
    return (plan_for(operator, tensors) or Plan(operator, tensors)).run(tensors)


def _fake(tensors: Sequence[Any], key: str) -> list[Any]:
    _traced.add(operator := _operators[key])
    return empty_results(operator, tensors)


def _with_autograd(tensors: Sequence[Any], key: str) -> list[Any]:
    if others := [x for x in tensors if x.layout is not torch.strided or x.is_nested]:
        what = f"tex takes dense tensors, not {'nested ones' if others[0].is_nested else others[0].layout}"
        raise ArgumentError(what, fix="convert it with .to_dense() or .to_padded_tensor()", kind="not-supported")
    if (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or _have_tangents(tensors):
        return _differentiable(tensors, key)
    with torch._C._AutoDispatchBelowAutograd():
        return call(tensors, key)  # type: ignore[no-any-return]


def _have_tangents(tensors: Sequence[Any]) -> bool:
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def _differentiable(tensors: Sequence[Any], key: str) -> list[Any]:
    return list(_Call.apply(key, *tensors))


def _transformed(tensors: Sequence[Any], key: str) -> list[Any]:
    """Call an operator under `torch.func`, whose transforms all take an autograd function but `functionalize`."""
    interpreter = torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter()
    if interpreter.key().name != "Functionalize":
        return _differentiable(tensors, key)
    wrapping = torch._subclasses.functional_tensor.FunctorchFunctionalizeAPI(interpreter)
    plain = wrapping.unwrap_tensors(tensors)
    with wrapping.redispatch_to_next():
        results = call(plain, key)
    return wrapping.wrap_tensors(results)  # type: ignore[no-any-return]


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(key: str, *tensors: Any) -> tuple[Any, ...]:
        return tuple(_call(_operators[key], tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Any]) -> None:
        key, *tensors = inputs
        ctx.operator, ctx.are_floats = _operators[key], [x.is_floating_point() for x in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        wanted = tuple(n for n, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed)
        used = {n: head for n, head in enumerate(heads) if head is not None and ctx.are_floats[n]}
        grads = _call(ctx.operator.gradient(wanted, tuple(used)), [*tensors, *used.values()]) if used else []
        found = dict(zip(wanted, grads, strict=False))
        return None, *(found.get(n) for n in range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        moved = {n: x.to(tensors[n].dtype) for n, x in enumerate(tangents) if x is not None}
        key = key_of(ctx.operator.tangent(tuple(moved)))
        found = iter(call([*tensors, *moved.values()], key) if any(ctx.are_floats) else [])
        return tuple(next(found) if is_float else None for is_float in ctx.are_floats)

    @staticmethod
    def vmap(info: Any, places: Sequence[int | None], key: str, *tensors: Any) -> tuple[tuple[Any, ...], int]:
        """Make a call for each sample."""
        batched = [
            x.expand(info.batch_size, *x.shape) if place is None else x.movedim(place, 0)
            for x, place in zip(tensors, places[1:], strict=True)
        ]
        if not info.batch_size:
            like = empty_results(_operators[key], [x.new_empty(x.shape[1:]) for x in batched])
            return tuple(x.new_empty((0, *x.shape)) for x in like), 0
        samples = [call(sample, key) for sample in zip(*batched, strict=True)]
        return tuple(map(torch.stack, zip(*samples, strict=True))), 0


_Call.forward.__signature__ = inspect.signature(_Call.forward)  # type: ignore[attr-defined]  # `apply` asks each time
_apply_as_given = super(torch.autograd.Function, _Call).apply  # without that asking, and without `torch.func`
_untraced = torch.compiler.disable(run_eagerly)

_library = torch.library.Library("tex", "DEF")
_library.define("call(Tensor[] tensors, str key) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("call", torch.compiler.disable(_run), "CompositeExplicitAutograd")
_library.impl("call", _with_autograd, "Autograd")
_library.impl("call", _transformed, "FuncTorchDynamicLayerFrontMode")
torch.library.register_fake("tex::call", _fake, lib=_library)
call = torch.ops.tex.call.default

"""The operator that tex registers, `tex::call(tensors, key, scalars)`, with its shapes and its derivatives.

The key names a `TensorFunction`. So defining one again registers nothing, and a derivative is a call like any other.
`scalars` is None, or a tensor of values in the place of its graph's own, as `floats.py` makes.

`torch.library.custom_op` has no place for a forward-mode rule, and takes a missing one for zeros. So the operator has
its own kernels for autograd and for `torch.func`, which also serve compiled and exported graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tex.errors import ArgumentError
from tex.frontend.operators.frozen import Frozen
from tex.frontend.operators.functions import Saving, TensorFunction, WithScalars
from tex.frontend.operators.graphs import Places, SavingGraph
from tex.torch.keys import is_dense, key_for, key_of, operator_of, traced
from tex.torch.plans import PLAIN, Plan, plan_for
from tex.torch.profiling import run_with_events
from tex.torch.records import Scalars
from tex.torch.shapes import empty_results, without_modes
from tex.torch.tensors import device_of, example, specs_of, torch
from tex.torch.vmap import for_each_gradient, without_samples

_C, forward_ad, profiler = torch._C, torch.autograd.forward_ad, torch.autograd.profiler
functorch = _C._functorch


def run_eagerly(operator: TensorFunction, tensors: Sequence[Any], scalars: Scalars = None) -> Sequence[Any]:
    """Call an operator outside torch.compile. If nothing would notice, this goes around PyTorch's dispatcher."""
    if is_observed() or not (plan := eager_plan(operator, tensors)):
        return _dispatched(WithScalars(operator, scalars) if scalars else operator, tensors)
    return plan.run(tensors, scalars) if plan.operator is operator else record((plan, scalars), *tensors)


def eager_plan(operator: TensorFunction, tensors: Sequence[Any]) -> Plan | None:
    """Find a call's plan, which is that of `operator.saving` if a gradient is wanted."""
    return plan_for(operator.saving(wanted, True) if (wanted := _wanted(tensors)) else operator, tensors)


def _wanted(tensors: Sequence[Any]) -> Places:
    return tuple([n for n, x in enumerate(tensors) if x.requires_grad]) if is_recording() else ()


def is_recording() -> bool:
    """Whether autograd records calls. In inference mode it does not, even inside `enable_grad`."""
    return _C.is_grad_enabled() and not _C.is_inference_mode_enabled()


def is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler is to see each operator."""
    return (  # type: ignore[no-any-return]
        _C._len_torch_dispatch_stack() > 0
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def _call(operator: TensorFunction, tensors: Sequence[Any], scalars: Any = None) -> Sequence[Any]:
    """`scalars` are those of an eager call, or the tensor of a compiled one."""
    if isinstance(scalars, torch.Tensor):
        return _dispatched(operator, tensors, scalars)
    is_traced = torch.compiler.is_dynamo_compiling() and not scalars
    return call(tensors, key_of(operator)) if is_traced else _untraced(operator, tensors, scalars)  # type: ignore[no-any-return]


def _dispatched(operator: TensorFunction, tensors: Sequence[Any], scalars: Any = None) -> Sequence[Any]:
    return call(tensors, key_for(operator, tensors), scalars)  # type: ignore[no-any-return]


def _run(tensors: Sequence[Any], key: str, scalars: Any = None) -> list[Any]:
    operator = operator_of(key)
    plan = plan_for(operator, tensors) or Plan(operator, tensors)
    values = None if scalars is None else plan.scalars_in(scalars)
    return run_with_events(plan, tensors, values) if profiler._is_profiler_enabled else plan.run(tensors, values)


def _fake(tensors: Sequence[Any], key: str, scalars: Any = None) -> list[Any]:
    traced[key] = operator = operator_of(key)
    return empty_results(operator, tensors)


def _with_autograd(tensors: Sequence[Any], key: str, scalars: Any = None) -> list[Any]:
    if others := [x for x in tensors if not is_dense(x)]:
        what = f"tex takes dense tensors, not {'nested ones' if others[0].is_nested else others[0].layout}"
        raise ArgumentError(what, fix="convert it with .to_dense() or .to_padded_tensor()", kind="not-supported")
    wanted, has_tangents = _wanted(tensors), _have_tangents(tensors)
    has_one_graph = isinstance(operator_of(key), Frozen) or all(isinstance(n, int) for x in tensors for n in x.shape)
    if wanted and not has_tangents and has_one_graph:
        # A traced graph cannot tell later whether its caller has changed an output.
        is_eager = not torch._C._len_torch_dispatch_stack() and all(type(x) in PLAIN for x in tensors)
        saving = operator_of(key).saving(wanted, is_eager)
        with without_modes():
            graph = saving.graph(specs_of(tensors, example), device_of(tensors))
        if graph.kept:
            return list(_SavingCall.apply((_Dispatched(saving, graph), scalars), *tensors))
    if wanted or has_tangents:
        return list(_differentiable((key, scalars, None), *map(functorch.unwrap_if_dead, tensors)))
    with torch._C._AutoDispatchBelowAutograd():
        return call(tensors, key, scalars)  # type: ignore[no-any-return]


def _have_tangents(tensors: Sequence[Any]) -> bool:
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def _transformed(tensors: Sequence[Any], key: str, scalars: Any = None) -> list[Any]:
    """Take the innermost transform of `torch.func` off a call.

    PyTorch would do so for an autograd function, but then it defines a class and walks a dozen trees at every call.
    """
    interpreter = torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter()
    kind, tensors = interpreter.key(), [*map(functorch.unwrap_if_dead, tensors)]
    if kind == functorch.TransformType.Vmap:
        return without_samples(partial(_call, scalars=scalars), operator_of(key), tensors, interpreter)
    if kind == functorch.TransformType.Functionalize:
        wrapping = torch._subclasses.functional_tensor.FunctorchFunctionalizeAPI(interpreter)
        plain, scalars = wrapping.unwrap_tensors((tensors, scalars))
        with wrapping.redispatch_to_next():
            results = call(plain, key, scalars)
        return wrapping.wrap_tensors(results)  # type: ignore[no-any-return]
    with torch._functorch.utils.enable_single_level_autograd_function():
        return list(_differentiable((key, scalars, interpreter), *map(interpreter._cptr.lift, tensors)))


def _below(interpreter: Any, tensors: Sequence[Any], key: str, scalars: Any) -> list[Any]:
    """Call an operator on what a transform that differentiates has wrapped. The levels below may differentiate too."""
    level = interpreter.level()
    tensors = [functorch._unwrap_for_grad(x, level) for x in tensors]
    scalars = None if scalars is None else functorch._unwrap_for_grad(scalars, level)
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), interpreter.lower():
        if _C._are_functorch_transforms_active():
            results = _transformed(tensors, key, scalars)
        else:
            results = _differentiable((key, scalars, None), *tensors)
    return [functorch._wrap_for_grad(x, level) for x in results]


def _batched(tensors: Sequence[Any], key: str, scalars: Any = None) -> list[Any]:
    return for_each_gradient(partial(_dispatched, scalars=scalars), operator_of(key), tensors)


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """A call that can be differentiated in any way, by plain autograd or by one transform's interpreter."""

    @staticmethod
    def forward(ctx: Any, named: tuple[str, Any, Any], *tensors: Any) -> tuple[Any, ...]:
        key, ctx.scalars, interpreter = named
        ctx.operator = operator_of(key)
        if interpreter:
            results: Sequence[Any] = _below(interpreter, tensors, key, ctx.scalars)
        else:
            results = _call(ctx.operator, tensors, ctx.scalars)
        ctx.are_floats = [x.is_floating_point() for x in results]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> tuple[Any, ...]:
        return _backward(ctx, ctx.operator.gradient, ctx.saved_tensors, heads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        moved = {n: x.to(tensors[n].dtype) for n, x in enumerate(tangents) if x is not None}
        tangent, given = ctx.operator.tangent(tuple(moved)), [*tensors, *moved.values()]
        found = iter(_dispatched(tangent, given, ctx.scalars) if any(ctx.are_floats) else [])
        return tuple(next(found) if is_float else None for is_float in ctx.are_floats)


class _Dispatched(NamedTuple):
    """What stands for a plan where the call has to go through the dispatcher."""

    operator: Saving
    graph: SavingGraph

    def run(self, tensors: Sequence[Any], scalars: Scalars) -> Sequence[Any]:
        return _call(self.operator, tensors, scalars)


class _SavingCall(torch.autograd.Function):  # type: ignore[misc]
    """A call in reverse mode alone. What it saves only spares work, so the gradient can also do without."""

    @staticmethod
    def forward(ctx: Any, planned: tuple[Any, Scalars], *tensors: Any) -> tuple[Any, ...]:
        plan, scalars = planned
        results, graph, saved = plan.run(tensors, scalars), plan.graph, []
        ctx.operator, ctx.scalars, ctx.watched = plan.operator, scalars, []
        for place in graph.kept:
            if place >= graph.count:
                saved.append(results[place])
            else:  # an output, which a traced graph cannot watch
                saved.append(
                    _watched(results[place], ctx.watched) if plan.operator.keeps_outputs else results[place].clone()
                )
        ctx.save_for_backward(*tensors, *saved)
        ctx.set_materialize_grads(False)
        return tuple(results[: graph.count])

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> tuple[Any, ...]:
        tensors, count, saving = ctx.saved_tensors, len(ctx.needs_input_grad) - 1, ctx.operator
        if _may_be_differentiated() or any(x._version != old for x, old in ctx.watched):
            return _backward(ctx, saving.original.gradient, tensors[:count], heads)
        saved = tensors[count:]
        return _backward(ctx, partial(saving.resumed, saved=len(saved)), tensors[:count], heads, saved)


def _watched(output: Any, watched: list[tuple[Any, int]]) -> Any:
    """Return an alias of an output that autograd does not refuse after a change in place, and note its version."""
    witness = output.detach()
    witness.data = output.new_empty(0)  # so it shares the count of changes, and holds no memory
    watched.append((witness, output._version))
    return output.data


def _may_be_differentiated() -> bool:
    is_transformed = torch._C._are_functorch_transforms_active()
    return bool(torch.is_grad_enabled() or is_transformed or forward_ad._current_level >= 0)


def _backward(
    ctx: Any,
    gradient: Callable[[Places, Places], TensorFunction],
    inputs: Sequence[Any],
    heads: Sequence[Any],
    saved: Sequence[Any] = (),
) -> tuple[Any, ...]:
    """Call the gradient of the inputs that need one, from the heads that there are."""
    wanted = tuple([n for n, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed])
    used = {n: head for n, head in enumerate(heads) if head is not None and head.is_floating_point()}
    grads: list[Any] = [None] * (1 + len(inputs))
    if used:
        results = _call(gradient(wanted, tuple(used)), [*inputs, *used.values(), *saved], ctx.scalars)
        for n, grad in zip(wanted, results, strict=True):
            grads[1 + n] = grad.expand_as(inputs[n]) if 1 in grad.shape else grad
    return tuple(grads)


_differentiable = super(torch.autograd.Function, _Call).apply
record = super(torch.autograd.Function, _SavingCall).apply  # without a look for `torch.func`
_untraced = torch.compiler.disable(run_eagerly)

_library = torch.library.Library("tex", "DEF")
_library.define("call(Tensor[] tensors, str key, Tensor? scalars=None) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("call", torch.compiler.disable(_run), "CompositeExplicitAutograd")
_library.impl("call", _with_autograd, "Autograd")
_library.impl("call", _transformed, "FuncTorchDynamicLayerFrontMode")
_library.impl("call", _batched, "Batched")
torch.library.register_fake("tex::call", _fake, lib=_library)
call = torch.ops.tex.call.default

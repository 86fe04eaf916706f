"""`tex.torch.op`. All that a call does before it reaches `tex::call` is code that torch.compile can trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tex.base.lazy_imports import fetch
from tex.dtype import DType
from tex.errors import ArgumentError
from tex.frontend.operators.calls import Forms, taken_apart
from tex.frontend.operators.inspection.examples import Example
from tex.frontend.operators.mixed_precision import LowProducts
from tex.frontend.operators.operator import FrameworkOp
from tex.frontend.operators.sizes import Dynamic
from tex.target.target import Target
from tex.torch import guards
from tex.torch.autocast import check_rule, choice_for, is_enabled
from tex.torch.examples import example_of
from tex.torch.floats import as_tensor, scalars_of
from tex.torch.keys import key_of
from tex.torch.library import call, run_eagerly
from tex.torch.parameters import WatchParameters
from tex.torch.shortcuts import note_shortcut, take_shortcut
from tex.torch.tensors import device_of, elements_of, specs_of, torch

if TYPE_CHECKING:
    from tex.tune.result import Result

comptime = fetch("torch._dynamo.comptime:comptime")
# This is set while torch.compile looks at the functions that run. PyTorch 2.4 does not tell.
_frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True)


class TorchOp(FrameworkOp):
    """Make a differentiable operator of PyTorch from a definition.

    It takes tensors and constants, and returns a tensor or a tuple of them. With options alone it gives a decorator.

    Args:
        definition: a function of `te.Tensor`s and constants, an einstein text or program, or what `tex.jit` returns.
            Or it is a schedule, a pair of a schedule and its arguments, or a function that returns such a pair.
        args: the arguments of the schedule, if `definition` is one.
        target: what to build for. By default it follows the tensors: "c" or "cuda".
        name: what messages and generated code call it, by default the definition's.
        checked: whether to test indices as the kernel runs, as in `tex.jit`.
        winograd: whether convolutions may use Winograd's algorithm, as in `tex.jit`.
        dynamic: which sizes vary, so that one build serves them all: True for all, or the dimensions of each argument,
            as in `{"x": [0, 2]}`. By default those that change do. False builds for each size and each float.
        autocast: the types under `torch.autocast`. With "auto", products are in its low type and other sums in
            float32. "low" and "float32" convert all the floats to that, and "off" converts nothing.
    """

    _while_defining = WatchParameters

    def __init__(
        self,
        definition: Any,
        args: Any = None,
        *,
        target: Target | str | None = None,
        name: str | None = None,
        checked: bool | None = None,
        winograd: bool = True,
        dynamic: Dynamic = None,
        autocast: str = "auto",
        _scripts: Any = (None, None),
    ) -> None:
        check_rule(autocast)
        super().__init__(
            definition,
            args,
            target=target,
            name=name,
            checked=checked,
            winograd=winograd,
            dynamic=dynamic,
            _scripts=_scripts,
        )
        self._autocast, self._recipe = autocast, partial(self._recipe, autocast=autocast)
        self._with_low_products: dict[DType, TorchOp] = {}

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            results = self._run_apart(args, named) if _frame_hook() else self._run(args, named)
        else:
            tensors, forms = self._taken_apart(args, named, _fixed_unless_float)
            label, floats = self.label, taken_apart(args, named, _is_float, type)[0]
            if torch._C._is_any_autocast_enabled():
                comptime(guards.note_arguments)
                label, dtypes = guards.under_autocast(label, forms)
                tensors = [x.to(dtype) for x, dtype in zip(tensors, dtypes)]  # noqa: B905
            comptime(guards.note_arguments)
            name, places = guards.name_in_keys(label, forms)
            if places:
                scalars = scalars_of([as_tensor(floats[n]) for n in places], getattr(guards.keys, "scalars_" + name))
                results = call(tensors, getattr(guards.keys, "key_" + name), scalars)
            else:
                results = call(tensors, getattr(guards.keys, "key_" + name)) if name else self._run_apart(args, named)
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if (results := take_shortcut(self.shortcuts, args, named)) is None:
            if proxies := taken_apart(args, named, _is_proxy, lambda x: x)[0]:  # torch.fx is tracing, with no shapes
                return [proxies[0].tracer.create_proxy("call_function", self, args, named)]
            op, tensors, forms = self._converted(args, named)
            results = run_eagerly(forward := op.operator(forms), tensors)
            note_shortcut(op.shortcuts, args, named, forward, tensors)
        return results

    _run_apart = torch.compiler.disable(_run)  # which would add a tenth to a short call

    def _converted(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[TorchOp, list[Any], Forms]:
        """Take a call apart, into the operator and the tensors that autocast makes of it."""
        tensors, forms = self._taken_apart(args, named, _fixed)
        if not is_enabled():
            return self, tensors, forms
        op, dtypes = self._under_autocast(forms, tensors)
        return op, [x if x.dtype is dtype else x.to(dtype) for x, dtype in zip(tensors, dtypes, strict=True)], forms

    def _under_autocast(self, forms: Forms, tensors: list[Any]) -> tuple[TorchOp, tuple[Any, ...]]:
        dtypes, low = choice_for(self, self._autocast, forms, tensors)
        if low is not None and low not in self._with_low_products:
            options: dict[str, Any] = self._recipe.keywords | {"autocast": "off"}
            self._with_low_products[low] = twin = TorchOp(LowProducts(self.definition, low), **options)
            twin._notices = self._notices
        return self if low is None else self._with_low_products[low], dtypes

    def as_call(self, /, *args: Any, **named: Any) -> tuple[Any, tuple[list[Any], str]]:
        """The registered operator that this call comes to, and its arguments: what `torch.library.opcheck` takes."""
        op, tensors, forms = self._converted(args, named)
        return call, (tensors, key_of(op.operator(forms)))

    def tune(self, trials: int, /, *args: Any, **named: Any) -> list[Result]:
        """Tune this call, and its gradient if any of the tensors requires one, and commit the results.

        Args:
            trials: how many schedules to measure for each kernel.
            args: the arguments of the call.
            named: its named arguments.
        """
        op, tensors, forms = self._converted(args, named)
        wanted = tuple(n for n, x in enumerate(tensors) if x.requires_grad)
        specs, arrays = specs_of(tensors), [*map(elements_of, tensors)]
        return op._tune(forms, specs, device_of(tensors), arrays, trials, wanted)

    def _example(self, args: tuple[Any, ...], named: dict[str, Any]) -> Example:
        op, tensors, forms = self._converted(args, named)
        return example_of(op.operator(forms), tensors)

    def _taken_apart(
        self, args: tuple[Any, ...], named: dict[str, Any], fixed: Callable[[Any], Any]
    ) -> tuple[list[Any], Forms]:
        tensors, forms = taken_apart(args, named, _is_tensor, fixed)
        if not tensors:
            what = f"{self.__name__} was given none of PyTorch's tensors"
            raise ArgumentError(what, fix="convert arrays with torch.as_tensor", kind="argument-mismatch")
        if self.definition.takes_scalars_as_vectors:
            tensors = [x if x.ndim else x.reshape(1) for x in tensors]
        return tensors, forms


def _is_proxy(x: Any) -> bool:
    return isinstance(x, torch.fx.Proxy)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, torch.Tensor)


def _is_float(x: Any) -> bool:
    return isinstance(x, (float, torch.SymFloat))


def _fixed_unless_float(constant: Any) -> Any:
    return 0.0 if _is_float(constant) else _fixed(constant)


def _fixed(constant: Any) -> Any:
    """Fix a number that torch.compile has made a variable of. Each of its versions does for these two functions."""
    if type(constant) in (int, torch.SymInt):
        return operator.index(constant)
    return math.ldexp(constant, 0) if type(constant) in (float, torch.SymFloat) else constant

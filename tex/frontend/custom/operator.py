"""`tex.Custom`. A call on tensors declares the body's stages, and a call on arrays gives those to `tex.jit`."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import DType
from tex.errors import ArgumentError, OperatorError, suggest
from tex.frontend.captured.watch import Watch
from tex.frontend.custom.bodies import FOR_ASCEND, AotBody, Body, EinsteinBody, HybridBody, tensor_function
from tex.frontend.custom.calls import Invocation, declared_specs
from tex.frontend.custom.host import PyFuncBody
from tex.frontend.custom.julia import JuliaBody
from tex.frontend.custom.registration import Registration, check_dtypes, for_target, read_registrations
from tex.graph.jit import Jitted, jit
from tex.runtime.devices.views import element_type
from tex.runtime.ndarray import from_dlpack
from tex.target.target import Target
from tex.te.autodiff.rules import with_gradient
from tex.te.declare import placeholder
from tex.te.fingerprint import identity
from tex.te.tensor import Tensor


class Custom:
    """Make an operator of a kernel, a function, an einstein string, or code in C, CUDA or Julia.

    On `te.Tensor`s it gives tensors, and on arrays it gives arrays. Several outputs are a tuple.

    Args:
        func: a kernel ("hybrid"), a function of tensors ("te") or of NumPy arrays ("pyfunc"), an einstein string
            ("einstein"), "path/lib.so:Symbol" ("aot") or "path/file.jl:Module:function" ("julia").
        out_shape: the outputs' shapes, or a function of the inputs' shapes that gives them.
        out_dtype: the outputs' dtypes, or a function of the inputs' dtypes that gives them.
        func_type: which of those kinds `func` is. A string needs none.
        bprop: a function of the inputs, the output and its gradient, which returns a tuple of the inputs' gradients.
        reg_info: the dtypes and attributes that it allows, from `tex.CustomRegOp`.
    """

    def __init__(
        self,
        func: Any,
        out_shape: Any = None,
        out_dtype: Any = None,
        func_type: str = "hybrid",
        bprop: Callable[..., Any] | None = None,
        reg_info: object = None,
    ) -> None:
        self.func, self.out_shape, self.out_dtype, self.bprop = func, out_shape, out_dtype, bprop
        self.func_type = _type_of_text(func) if func_type == "hybrid" and isinstance(func, str) else func_type
        if self.func_type == "aicpu":
            raise OperatorError("an 'aicpu' operator needs an Ascend chip", fix=FOR_ASCEND)
        self._registrations = read_registrations(getattr(func, "reg_info", None) if reg_info is None else reg_info)
        self._body = _body(func, self.func_type, self._registrations)
        self.name, self._built = self._body.name, dict[Hashable, tuple[Watch, Jitted]]()
        if bprop is not None and not callable(bprop):
            raise OperatorError(
                f"the bprop of {self.name} must be a function, not {bprop!r}",
                fix="pass a function of (*inputs, out, dout), or None",
            )
        if self._body.needs_specs and (out_shape is None or out_dtype is None):
            raise OperatorError(
                f"{self.name} needs out_shape and out_dtype",
                why=f"tex cannot read what a body of type {self.func_type!r} returns",
                fix="give values, or functions of the inputs' shapes and dtypes, such as `lambda x, y: x`",
            )

    def __call__(self, *args: Any, **attributes: Any) -> Any:
        call = Invocation(self.name, args, attributes)
        inputs, constants = call.inputs, call.constants
        if all(isinstance(x, Tensor) for x in inputs):
            return _one_or_tuple(self._declare(call, Target.current()))
        if any(isinstance(x, Tensor) for x in inputs):
            fix = "pass only arrays to run it now, or only tensors to put it in a graph"
            raise ArgumentError(f"{self.name} is given both arrays and tensors", fix=fix)
        types = [*map(_ArrayType.of, inputs)]
        target = _target_for(types)
        built = self._built.get(key := (*types, constants, str(target)))
        if built is None or not built[0].holds():
            function = self._build(call, types, Target(target), built and built[1])
            built = self._built[key] = Watch([*self._sources_of_outputs, *call.attributes]), function
        return built[1](*inputs)

    @property
    def _sources_of_outputs(self) -> list[object]:
        return [*self._body.sources, self.out_shape, self.out_dtype]

    @property
    def sources(self) -> list[object]:
        """The user's code that a declaration of this operator runs."""
        return [*self._sources_of_outputs, self.bprop]

    def _build(self, call: Invocation, types: Sequence[_ArrayType], target: Target, old: Jitted | None) -> Jitted:
        """Build a function for arrays of these types. The `old` one serves if the program is the same."""
        inputs = [placeholder(x.shape, x.dtype, f"input{place}") for place, x in enumerate(types)]
        with target:
            outputs = self._declare(call.with_inputs(inputs), target, is_differentiable=False)
        if old is not None and identity(old.inputs, old.outputs) == identity(inputs, outputs):
            return old
        return jit(inputs, outputs, target, name=self.name)

    def _declare(self, call: Invocation, target: Target | None, is_differentiable: bool = True) -> list[Tensor]:
        processor = None if target is None else "CPU" if target.kind.device == "cpu" else "GPU"
        registrations = for_target(self._registrations, self._body.runs_on or processor, self.name)
        if registrations:
            call = registrations[0].bound(call, self._body.function)
        check_dtypes(registrations, call)
        specs = declared_specs(call, self.out_shape, self.out_dtype)
        outputs = self._body.declare(call, specs)
        specs.check(outputs, self.name)
        check_dtypes(registrations, call, outputs)
        if self.bprop is None or not is_differentiable:
            return outputs
        return with_gradient(self.name, call.inputs, outputs, partial(_backward, self.bprop, call))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the built functions, since a copy builds its own."""
        return vars(self) | {"_built": {}}

    def __repr__(self) -> str:
        return f"Custom({self.name}, func_type={self.func_type!r})"


def _type_of_text(text: str) -> str:
    if re.search(r"\.jl:[^:/\[]*(:[^:/\[]*)?$", text):
        return "julia"
    return "einstein" if "=" in text and "[" in text else "aot"


def _body(func: Any, func_type: object, registrations: Sequence[Registration]) -> Body:
    match func_type:
        case "hybrid":
            return HybridBody(func)
        case "te" | "tbe" | "akg":
            return tensor_function(func)
        case "einstein":
            return EinsteinBody(func, registrations[0].inputs if registrations else ())
        case "aot":
            return AotBody(func, [x.target for x in registrations if x.target])
        case "pyfunc":
            return PyFuncBody(func)
        case "julia":
            return JuliaBody(func)
    fix = suggest(func_type, ["hybrid", "te", "einstein", "aot", "pyfunc", "julia"])
    raise OperatorError(f"unknown func_type {func_type!r}", fix=fix)


def _one_or_tuple(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _backward(bprop: Callable[..., Any], call: Invocation, outputs: list[Tensor], gradients: list[Tensor]) -> Any:
    """Ask `bprop` for the inputs' gradients. By MindSpore's convention it may add an entry for each attribute."""
    found = call.ask(bprop, "bprop", call.inputs, _one_or_tuple(outputs), _one_or_tuple(gradients))
    is_longer = isinstance(found, tuple | list) and len(found) == len(call.inputs) + len(call.attributes)
    return found[: len(call.inputs)] if is_longer else found


class _ArrayType(NamedTuple):
    """What a build depends on, of an array."""

    shape: tuple[int, ...]
    dtype: DType
    device: str

    @staticmethod
    def of(array: Any) -> _ArrayType:
        if isinstance(array, np.ndarray):
            return _ArrayType(array.shape, element_type(array.dtype), "cpu")
        shared = from_dlpack(array)
        return _ArrayType(shared.shape, shared.dtype, shared.device.kind)


def _target_for(arrays: Sequence[_ArrayType]) -> str | Target:
    """Pick the current target, unless an array is on a GPU that it is not for."""
    device, current = next((x.device for x in arrays if x.device != "cpu"), None), Target.current()
    return current if current is not None and device in (None, current.kind.device) else device or "c"

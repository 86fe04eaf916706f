"""Operators that run Python on the host, wherever the program around them keeps its arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tex.dtype import BFLOAT16
from tex.errors import ArgumentError, OperatorError
from tex.frontend.custom.bodies import Body, check_is_function, name_of, opaque_stage
from tex.frontend.custom.calls import Invocation, OutputSpecs
from tex.runtime.call.packed import register_for_this_process
from tex.runtime.ndarray import NDArray
from tex.te.hybrid.decorator import Script
from tex.te.hybrid.statements import outline_operation
from tex.te.tensor import Tensor
from tex.tir.expr import Const, Operand

Array: TypeAlias = "np.ndarray[Any, Any]"
ArraySpec: TypeAlias = "tuple[tuple[int, ...], np.dtype[Any]]"

# From the inputs and the spec of each output to the outputs. A bfloat16 array comes and goes as float32.
HostFunction: TypeAlias = Callable[[list[Array], list[ArraySpec]], Sequence[Array]]


def register(name: str, function: HostFunction) -> str:
    """Register, and name, a packed function that takes the number of inputs, the inputs and the outputs."""
    return register_for_this_process(name, partial(_serve, function))


def _serve(function: HostFunction, count: int, *arrays: NDArray) -> None:
    """Call a host function on copies of the inputs, which it may keep, and store its results."""
    inputs, outputs, device = arrays[:count], arrays[count:], arrays[-1].device
    device.sync()
    copies = [np.array(x, _dtype(x)) for x in inputs]
    for copy in copies:
        copy.flags.writeable = False
    for output, result in zip(outputs, function(copies, [(x.shape, _dtype(x)) for x in outputs]), strict=True):
        output.copyfrom(result)
    device.sync()


def _dtype(array: NDArray) -> np.dtype[Any]:
    return np.dtype("float32" if array.dtype is BFLOAT16 else array.dtype)


_AN_INPUT = np.empty(0)  # which keeps the place of one, so that a registered function keeps no graph alive


class PyFuncBody(Body):
    """A Python function of NumPy arrays."""

    function: Any
    runs_on = "CPU"

    def __init__(self, func: object) -> None:
        check_is_function(func, "pyfunc")
        self.function, self.name, self.needs_specs = func, name_of(func), not isinstance(func, Script)
        self._packed: dict[Hashable, str] = {}  # by the attributes

    @property
    def sources(self) -> list[object]:
        """The function, only if it is a kernel that gives the specs. Otherwise it reads its values at each call."""
        return [] if self.needs_specs else [self.function]

    def declare(self, call: Invocation, specs: OutputSpecs) -> list[Tensor]:
        call.check_fits(self.function)
        if varying := [x for x in call.attributes if isinstance(x, Operand) and not isinstance(x, Const)]:
            what = f"an attribute of {self.name} must be a constant, not {varying[0]}"
            raise ArgumentError(what, fix="pass it as a tensor")
        if None in specs:
            specs = OutputSpecs.of(outline_operation(self.function, self.function.bind(call.args, call.named)).outputs)
        if (key := call.constants) not in self._packed:
            bare = call.with_inputs([_AN_INPUT] * len(call.inputs))
            run = partial(_run, self.function, Invocation(self.name, _snapshot(bare.args), _snapshot(bare.named)))
            self._packed[key] = register(f"the pyfunc operator {self.name}", run)
        return opaque_stage(call, specs, self._packed[key], len(call.inputs))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": {}}


def _snapshot(value: Any) -> Any:
    """Copy lists and dicts, which the caller may change after they have become constants of the build."""
    if type(value) is dict:
        return {key: _snapshot(x) for key, x in value.items()}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


def _run(function: Callable[..., Any], call: Invocation, inputs: list[Array], specs: list[ArraySpec]) -> list[Array]:
    returned = function(*call.with_inputs(inputs).args, **call.named)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) != len(specs):
        raise OperatorError(
            f"{call.name} returned {len(results)} result(s), but it has {len(specs)} output(s)",
            fix="return an array for each entry of out_shape",
        )
    return [_checked(x, *specs[place], f"result {place} of {call.name}") for place, x in enumerate(results)]


def _checked(result: Any, shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> Array:
    """Check a result's shape and dtype. One of Python's numbers takes any dtype that is not of a lesser kind."""
    if type(result) in (bool, int, float):
        result = np.asarray(result, dtype if np.result_type(result, dtype).kind == dtype.kind else None)
    if not hasattr(result, "__array__"):
        raise OperatorError(f"{what} must be an array, not {result!r}", fix="return np.asarray(result)")
    array = np.asarray(result)
    if array.shape != shape:
        raise OperatorError(
            f"{what} has the shape {array.shape}, but its out_shape gives {shape}",
            fix="mend out_shape, or reshape the result",
        )
    if array.dtype != dtype:
        fix = f'convert it with .astype("{dtype}"), or mend out_dtype'
        raise OperatorError(f"{what} is {array.dtype}, but its out_dtype gives {dtype}", fix=fix)
    return array

"""One thing to time, with its own copy of the data: a compiled kernel, or any callable."""

from __future__ import annotations

import inspect
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tex.dtype import BFLOAT16
from tex.errors import ArgumentError
from tex.runtime.devices import Device, cpu
from tex.runtime.ndarray import NDArray, array, empty, from_dlpack
from tex.runtime.timing import measure
from tex.timing.problem import Kernel, Problem

_UNWRITTEN = 77  # in an output that cannot hold NaN


class Contender:
    """Making one runs it once. `results` are what it computed; a callable that returns nothing has none."""

    device: Device
    results: list[NDArray]

    def seconds(self, least: float) -> float:
        """Of one call, from as many as fill `least` seconds."""
        raise NotImplementedError


class CompiledKernel(Contender):
    """It is timed as `time_evaluator` does: from C, or by the GPU's own events."""

    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        self._function, self.device = kernel.function, _device_for(kernel, problem.inputs)
        if not problem.outputs:
            what = f"cannot tell which arguments of {kernel.function.entry.signature} are its outputs"
            raise ArgumentError(what, why="it was loaded or copied", fix="give arrays like them, with out=")
        self.results = [_unwritten(x, self.device) for x in problem.outputs]
        inputs = [array(_as_array(x), self.device) if _is_array(x) else x for x in problem.inputs]
        self._args = kernel.arguments(inputs, self.results)
        self._function(*self._args)

    def seconds(self, least: float) -> float:
        return self._function.time(self._args, 1, 1, least, lambda: None).mean


class PlainCallable(Contender):
    """It takes the inputs and returns the results; or also takes the outputs, and fills them; or takes nothing."""

    def __init__(self, function: Callable[..., Any], problem: Problem) -> None:
        inputs = [np.asarray(array(x)) if isinstance(x, np.ndarray | NDArray) else x for x in problem.inputs]
        outputs = [_unwritten(x, cpu()) for x in problem.outputs]
        ways = [inputs, [*inputs, *map(np.asarray, outputs)], []]
        if (args := next((way for way in ways if _takes(function, way)), None)) is None:
            what = f"it takes {inspect.signature(function)}, and there are {len(inputs)} input(s)"
            raise ArgumentError(what, fix="give the inputs after the dict, as in tex.compare({...}, a, b)")
        self._function, self._args = function, args
        returned = function(*args)
        parts = returned if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        found = outputs if args is ways[1] and outputs else [*map(_as_array, parts)]
        self.device = next((x.device for x in found if x.device.kind != "cpu"), cpu())
        self.results = [array(x) for x in found]  # it may return one array every time, and so may the next contender

    def seconds(self, least: float) -> float:
        return measure(self._run, 1, 1, least, lambda: self._run(1))[0]

    def _run(self, number: int) -> float:
        function, args, start = self._function, self._args, time.perf_counter()
        for _ in range(number):
            function(*args)
        self.device.sync()
        return time.perf_counter() - start


def _takes(function: Callable[..., Any], args: Sequence[object]) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except ValueError:  # a built-in may not tell
        return True
    except TypeError:
        return False
    return True


def _is_array(x: object) -> bool:
    return hasattr(x, "shape") and not isinstance(x, numbers.Number | np.generic)


def _as_array(x: Any) -> NDArray:
    """A number, or an array of any library, where it is."""
    if isinstance(x, np.ndarray) or not (hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")):
        return array(x)
    return from_dlpack(x.detach().contiguous() if hasattr(x, "detach") else x)


def _unwritten(like: Any, device: Device) -> NDArray:
    """So that an element that a contender forgets cannot be right by luck."""
    template = _as_array(like)
    result = empty(template.shape, template.dtype, device)
    result[:] = np.nan if template.dtype.is_float else _UNWRITTEN
    return result


def _device_for(kernel: Kernel, inputs: Sequence[Any]) -> Device:
    kind = kernel.function.entry.device
    return next((x.device for x in inputs if isinstance(x, NDArray) and x.device.kind == kind), Device(kind, 0))


def as_numbers(x: NDArray) -> np.ndarray[Any, Any]:
    return np.asarray(x, "float32" if x.dtype is BFLOAT16 else None)


def bytes_in(things: Sequence[Any]) -> int:
    arrays = (_as_array(x) if not isinstance(x, np.ndarray) else x for x in things if _is_array(x))
    return sum(int(np.prod(x.shape)) * x.dtype.itemsize for x in arrays)

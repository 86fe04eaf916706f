"""A model on a device, with memory of its own. Its methods are those of TVM's graph executor."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tex.errors import ArgumentError, suggest
from tex.runtime.call.interludes import Interlude
from tex.runtime.call.timing import BenchmarkResult, measure
from tex.runtime.deploy.extents import Extent, shape_text
from tex.runtime.deploy.inputs import as_input
from tex.runtime.deploy.params import load_param_dict
from tex.runtime.deploy.program import ModelProgram, fingerprint
from tex.runtime.deploy.runner import Frame, Runner, copy_within
from tex.runtime.devices.device import Device
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray, empty


class Executor:
    """A model on a device, for one thread at a time. Its inputs of constant shapes are zeros until they are set.

    Args:
        program: the model's arrays and calls.
        module: its kernels.
        device: the device to run on.
        params: its weights, by name.
    """

    def __init__(
        self, program: ModelProgram, module: Module, device: Any, params: Mapping[str, NDArray] | None = None
    ) -> None:
        device = device[0] if isinstance(device, list | tuple) and device else device
        if not isinstance(device, Device) or device.kind != program.device:
            raise ArgumentError(
                f"a model built for {program.device} cannot run on {device!r}", fix=f"use tex.{program.device}(0)"
            )
        self._program, self.device = program, device
        self._runner = Runner(program, module, device, params or {})
        self._places = {program.values[n].name: n for n in (*program.params, *program.inputs)}
        self._arrays: dict[int, NDArray] = {}  # of the inputs and the outputs
        for number in (n for n in (*program.inputs, *program.outputs) if program.values[n].is_static):
            shape = program.values[number].shape_at({})
            self._shaped(number, shape).copyfrom(np.zeros(shape, bool))

    def _shaped(self, place: int, shape: tuple[int, ...]) -> NDArray:
        if place not in self._arrays or self._arrays[place].shape != shape:
            self._arrays[place] = self._runner.port(place, shape)
        return self._arrays[place]

    def _place(self, key: Any) -> int:
        if isinstance(key, numbers.Integral) and 0 <= int(key) < len(self._program.inputs):
            return self._program.inputs[int(key)]
        if not isinstance(key, str) or key not in self._places:
            why = "it was made a constant when the model was built" if key in self._program.folded else ""
            names = [self._program.values[n].name for n in self._program.inputs]
            raise ArgumentError(
                f"the model has no input {key!r}", why=why, fix=suggest(key, names), kind="unknown-name"
            )
        return self._places[key]

    def set_input(self, key: Any = None, value: Any = None, **params: Any) -> None:
        """Copy arrays in. A constant of the build may be given again, but not changed.

        Args:
            key: the name or the number of one input.
            value: its array.
            params: more arrays, by name.
        """
        if isinstance(key, str | numbers.Integral):
            params[key] = value  # type: ignore[index]
        else:  # inputs that have these very names
            params |= {name: x for name, x in (("key", key), ("value", value)) if x is not None}
        self._set(params)

    def _set(self, arrays: Mapping[Any, Any]) -> None:
        for name, x in arrays.items():
            known = self._program.folded.get(name) if name not in self._places else None
            if known is not None and fingerprint(x, known.split()[0]) == known:
                continue
            declared = self._program.values[place := self._place(name)]
            source = as_input(x, declared, self.device)
            declared.check_admits(source.shape)
            if place in self._program.params:  # whose old array other executors may share
                self._runner.set_param(place, own := empty(source.shape, declared.dtype, self.device))
            else:
                own = self._shaped(place, source.shape)
            if isinstance(source, NDArray):
                with self._runner.placed([source, own]) as launcher:
                    copy_within(launcher, own, source)
            else:
                own.copyfrom(source)

    def get_input(self, index: Any, out: NDArray | None = None) -> NDArray:
        """Return the array of an input or of a parameter.

        Args:
            index: its name or its number.
            out: an array to copy it to.
        """
        self._runner.check_has_params()
        return self._given(self._place(index), out)

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        """Return the array of an output, which the next run overwrites.

        Args:
            index: its number.
            out: an array to copy it to.
        """
        if not isinstance(index, numbers.Integral) or not 0 <= index < len(self._program.outputs):
            raise ArgumentError(
                f"the model has {len(self._program.outputs)} output(s), and no output {index!r}",
                fix="number the outputs from 0",
            )
        return self._given(self._program.outputs[index], out)

    def _given(self, place: int, out: NDArray | Device | None) -> NDArray:
        if (array := self._arrays.get(place, self._runner.params.get(place))) is None:
            value, is_input = self._program.values[place], place in self._program.inputs
            raise ArgumentError(
                f"{value.name} has no array yet",
                why=f"its shape is {shape_text(value.shape)}, which varies",
                fix=f"call set_input({value.name!r}, array) first" if is_input else "call run first",
            )
        return array if out is None else array.copyto(out)

    def get_num_inputs(self) -> int:
        return len(self._program.inputs)

    def get_num_outputs(self) -> int:
        return len(self._program.outputs)

    def get_input_index(self, name: str) -> int:
        """Find the number of an input, or -1 if there is none.

        Args:
            name: its name.
        """
        return self._program.inputs.index(n) if (n := self._places.get(name, -1)) in self._program.inputs else -1

    def get_input_info(self) -> tuple[dict[str, tuple[Extent, ...]], dict[str, str]]:
        inputs = [self._program.values[n] for n in self._program.inputs]
        return {x.name: x.shape for x in inputs}, {x.name: x.dtype for x in inputs}

    def load_params(self, params_bytes: bytes | bytearray) -> None:
        """Set parameters from bytes.

        Args:
            params_bytes: what `save_param_dict` returned.
        """
        self._set(load_param_dict(params_bytes))

    def _ready(self) -> tuple[Frame, list[NDArray]]:
        """Find the frame for the inputs that are set, and the arrays of the inputs and the outputs."""
        inputs = [self._given(n, None) for n in self._program.inputs]
        frame = self._runner.frame(tuple([x.shape for x in inputs]))
        return frame, [*inputs, *map(self._shaped, self._program.outputs, frame.output_shapes)]

    def run(self, /, **input_dict: Any) -> None:
        """Run the model once.

        Args:
            input_dict: inputs to set first, by name.
        """
        if input_dict:
            self._set(input_dict)
        self._run()

    def _run(self) -> None:
        self._runner.run(*self._ready())

    def benchmark(
        self,
        device: Device | None = None,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        end_to_end: bool = False,
        **kwargs: Any,
    ) -> BenchmarkResult:
        """Time the model.

        Args:
            device: accepted as in TVM. The model runs on its own.
            func_name: "run".
            repeat: the number of measurements.
            number: the runs in one measurement.
            min_repeat_ms: the least length of a measurement.
            end_to_end: whether the copies in and out are timed too.
            kwargs: inputs, by name; and the later parameters of a module's `time_evaluator`.
        """
        if func_name != "run" or min(repeat, number) < 1:
            raise ArgumentError(
                'a model times its function "run", with a number and a repeat of at least 1',
                fix="call benchmark(device, number=10, repeat=3)",
            )
        inputs = {name: x for name, x in kwargs.items() if name in self._places or not hasattr(Interlude, name)}
        prepare = Interlude(**{name: x for name, x in kwargs.items() if name not in inputs}).on(self.device)

        def seconds(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                self._set(inputs if end_to_end else {})
                self._run()
                for index in range(self.get_num_outputs() if end_to_end else 0):
                    self.get_output(index).numpy()
            self.device.sync()
            return time.perf_counter() - start

        self._set(inputs)
        seconds(1)
        return BenchmarkResult(
            measure(seconds, number, repeat, (min_repeat_ms or 0) / 1e3, prepare), self.device.emulated
        )

    def time_evaluator(
        self,
        func_name: str,
        dev: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        *later: Any,
        ctx: Device | None = None,
        **named: Any,
    ) -> Callable[[], BenchmarkResult]:
        options = vars(Interlude(*later, **named))
        return lambda: self.benchmark(dev, func_name, repeat, number, min_repeat_ms, **options)

    @property
    def module(self) -> Executor:
        """The executor itself, whose functions in TVM are those of a module."""
        return self

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str) or name.startswith("_") or not callable(getattr(self, name, None)):
            raise ArgumentError(
                f"an executor has no function {name!r}",
                fix="use its methods, such as set_input, run and get_output",
                kind="unknown-name",
            )
        return getattr(self, name)

"""A compiled model: its kernels, the program that calls them, and its weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tex.base.forks import open_in_child
from tex.dtype import as_dtype
from tex.errors import ArgumentError
from tex.runtime.deploy.executor import Executor
from tex.runtime.deploy.graph_json import as_json
from tex.runtime.deploy.inputs import as_input, shared
from tex.runtime.deploy.model_export import export_model
from tex.runtime.deploy.program import ALIGNMENT, ModelProgram, Value
from tex.runtime.deploy.runner import Runner, view_in
from tex.runtime.devices.device import Device, device
from tex.runtime.devices.faults import awaited
from tex.runtime.files import AnyPath, as_path
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray, empty, from_dlpack, numpy_empty

_HUGE_PAGE = 2 << 20


def empty_weights(program: ModelProgram) -> NDArray:
    """Allocate one block for all parameters, in order.

    A large one lies on whole huge pages, which NumPy asks for. They spare the TLB, and fill a cache's sets evenly.
    """
    size = sum(program.values[n].nbytes for n in program.params)
    page = _HUGE_PAGE if size >= _HUGE_PAGE // 4 else ALIGNMENT
    memory = np.empty(size + -size % page + page, np.uint8)
    weights = memory[-memory.ctypes.data % page :][:size]
    weights.fill(0)
    return from_dlpack(weights)


class Model:
    """A compiled model, which takes an array for each input, by position or by name.

    It returns new arrays: NumPy's, unless it runs on a GPU and is given any that are there.
    As TVM's `relay.build` has it, `model["default"](device)` is an executor, and it unpacks as `graph, lib, params`.
    """

    def __init__(self, program: ModelProgram, module: Module, weights: NDArray) -> None:
        self._program, self.lib, self._weights = program, module, weights
        self._lock = open_in_child(threading.Lock())
        places = ((program.values[n], at) for n, at in program.weight_offsets.items())
        self.params = {x.name: view_in(weights, x.shape_at({}), x.dtype, at) for x, at in places}
        self._inputs, self._dtypes = self.inputs, [as_dtype(x.dtype) for x in self.outputs]
        self._device, self._runners = device(program.device), dict[Device, Runner]()

    @property
    def inputs(self) -> list[Value]:
        """The name, the shape and the dtype of each input."""
        return [self._program.values[n] for n in self._program.inputs]

    @property
    def outputs(self) -> list[Value]:
        """The name, the shape and the dtype of each output."""
        return [self._program.values[n] for n in self._program.outputs]

    def executor(self, *devices: Device) -> Executor:
        """Make an executor, of which each thread that runs the model needs its own.

        On the CPU, executors share the weights.

        Args:
            devices: the device to run on; by default the first of the target's kind.
        """
        return Executor(self._program, self.lib, devices or self._device, self.params)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named or len(arrays) != len(self._inputs):
            arrays = self._in_order(arrays, named)
        with self._lock:
            results = self._run_on_cpu(arrays) if self._device.kind == "cpu" else self._run_on_gpu(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def _in_order(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = [x.name for x in self._inputs]
        given = {**dict(zip(names, arrays, strict=False)), **named}
        if len(arrays) + len(named) != len(names) or given.keys() != set(names):
            actual = ", ".join([f"{len(arrays)} array(s)", *named])
            what = f"the model takes {', '.join(names) or 'nothing'}, but is given {actual}"
            raise ArgumentError(what, fix="give each input once, by position or by name", kind="argument-mismatch")
        return tuple(map(given.get, names))

    def _runner(self, place: Device) -> Runner:
        if place not in self._runners:
            self._runners[place] = Runner(self._program, self.lib, place, self.params)
        return self._runners[place]

    def _run_on_cpu(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Let the kernels read the caller's own arrays, and write the ones that it will get."""
        runner = self._runner(self._device)
        inputs = [*map(as_input, arrays, self._inputs, repeat(self._device))]
        frame = runner.frame(tuple([x.shape for x in inputs]))
        results = [*map(numpy_empty, frame.output_shapes, self._dtypes)]
        runner.run(frame, [*inputs, *results])
        return results

    def _run_on_gpu(self, arrays: Sequence[Any]) -> Sequence[Any]:
        arrays = [*map(shared, arrays)]
        there = [x.device for x in arrays if isinstance(x, NDArray) and x.device.kind == self._device.kind]
        runner = self._runner(place := there[0] if there else self._device)
        given = [*map(as_input, arrays, self._inputs, repeat(place))]
        frame = runner.frame(tuple([x.shape for x in given]))
        inputs = [
            x if isinstance(x, NDArray) else runner.port(number, x.shape).copyfrom(x)
            for number, x in zip(self._program.inputs, given, strict=True)
        ]
        if there:
            results = [*map(empty, frame.output_shapes, self._dtypes, repeat(place))]
            runner.run(frame, [*inputs, *results])
            return results
        results = [*map(runner.port, self._program.outputs, frame.output_shapes)]
        with awaited():
            runner.run(frame, [*inputs, *results])
        return [x.numpy() for x in results]

    def export_library(
        self,
        file_name: AnyPath,
        fcompile: Callable[..., object] | None = None,
        addons: Sequence[AnyPath] | None = None,
        **options: Any,
    ) -> None:
        """Write one library with the kernels and the weights, and for the CPU a C header.

        `load_module` reads it.

        Args:
            file_name: the path of the library.
            fcompile: a linker of your own, as in `Module.export_library`.
            addons: more files to link.
            options: `instruction_sets` and the linker's options, as in `Module.export_library`.
        """
        export_model(
            as_path(file_name), self._program, self.lib, np.asarray(self._weights), fcompile, addons or (), options
        )

    def __getitem__(self, name: str) -> Callable[..., Executor]:
        if name == "debug_create" != self._program.name:  # TVM's way to the executor that `GraphModuleDebug` takes
            return lambda own, *devices: self[own](*devices)
        if name not in ("default", self._program.name):
            raise ArgumentError(
                f"the model is named {self._program.name!r}, not {name!r}",
                fix='use lib["default"]',
                kind="unknown-name",
            )
        return self.executor

    graph_json = property(lambda self: as_json(self._program))
    module = property(lambda self: self)
    libmod_name = property(lambda self: self._program.name)

    def get_graph_json(self) -> str:
        """Describe the arrays and the calls of the model as JSON, in the layout of TVM's graphs."""
        return as_json(self._program)

    get_json = get_executor_config = get_graph_json

    def get_lib(self) -> Module:
        """Return the module that holds the kernels."""
        return self.lib

    def get_params(self) -> dict[str, NDArray]:
        """Return the weights by name, as the kernels take them."""
        return self.params

    def __iter__(self) -> Iterator[Any]:
        return iter((self.get_graph_json(), self.lib, self.params))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._program, self.lib, self._weights)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, xs)) for xs in (self.inputs, self.outputs))
        return f"Model({inputs} -> {outputs}; {len(self._program.steps)} steps on {self._program.device})"

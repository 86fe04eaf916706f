"""A compiled model: its kernels, the program that calls them, and its weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tex.base.cached_property import cached_property
from tex.base.forks import open_in_child
from tex.errors import ArgumentError
from tex.runtime.deploy.executor import Executor, view_in
from tex.runtime.deploy.model_export import export_model
from tex.runtime.deploy.program import ModelProgram, Value
from tex.runtime.devices.device import Device, device
from tex.runtime.devices.faults import awaited
from tex.runtime.files import AnyPath, as_path
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray, empty


def empty_weights(program: ModelProgram) -> NDArray:
    """Allocate one block for all parameters, in order: large pages then spare the processor's TLB."""
    weights = empty((sum(program.values[n].nbytes for n in program.params),), "uint8")
    np.asarray(weights).fill(0)
    return weights


class Model:
    """A compiled model, which takes an array for each input, by position or by name, and returns NumPy arrays.

    As TVM's `relay.build` has it, `model["default"](device)` is an executor, and it unpacks as `graph, lib, params`.
    """

    def __init__(self, program: ModelProgram, module: Module, weights: NDArray) -> None:
        self._program, self.lib, self._weights = program, module, weights
        self._lock = open_in_child(threading.Lock())
        values = [program.values[n] for n in program.params]
        offsets = accumulate((x.nbytes for x in values), initial=0)
        self.params = {x.name: view_in(weights, x, offset) for x, offset in zip(values, offsets, strict=False)}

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
        return Executor(self._program, self.lib, devices or device(self._program.device), self.params)

    @cached_property
    def _own(self) -> Executor:
        return self.executor()

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        names = [x.name for x in self.inputs]
        given: Mapping[str, Any] = dict(zip(names, arrays, strict=False)) | named
        if len(arrays) + len(named) != len(names) or given.keys() != set(names):
            actual = ", ".join([f"{len(arrays)} array(s)", *named])
            what = f"the model takes {', '.join(names) or 'nothing'}, but is given {actual}"
            raise ArgumentError(what, fix="give each input once, by position or by name", kind="argument-mismatch")
        with self._lock:
            for x in self.inputs:
                self._own.set_input(x.name, given[x.name])
            with awaited():
                self._own.run()
            results = [self._own.get_output(n).numpy() for n in range(len(self._program.outputs))]
        return results[0] if len(results) == 1 else tuple(results)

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
        if name not in ("default", self._program.name):
            raise ArgumentError(
                f"the model is named {self._program.name!r}, not {name!r}",
                fix='use lib["default"]',
                kind="unknown-name",
            )
        return self.executor

    graph_json = property(lambda self: self._program.as_json())
    module = property(lambda self: self)
    libmod_name = property(lambda self: self._program.name)

    def get_graph_json(self) -> str:
        """Describe the arrays and the calls of the model as JSON."""
        return self._program.as_json()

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
        inputs, outputs = (
            ", ".join(f"{x.name}: {x.dtype}{list(x.shape)}" for x in xs) for xs in (self.inputs, self.outputs)
        )
        return f"Model({inputs} -> {outputs}; {len(self._program.steps)} steps on {self._program.device})"

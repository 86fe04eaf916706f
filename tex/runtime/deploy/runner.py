"""Running a model's steps on one device, on arrays of any sizes.

All that follows from the shapes of the inputs is a *frame*: the sizes, and a table with the record of each array and
size. A step is a function and some rows of that table, so a run has only to fill in its inputs and its outputs.
"""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import as_dtype
from tex.errors import ArgumentError, DeviceError, TexError
from tex.runtime.call.arguments import integer_record
from tex.runtime.call.function import CompiledFunction
from tex.runtime.call.library import ffi, native
from tex.runtime.call.placing import placed
from tex.runtime.deploy.program import ModelProgram, Shape, sizes_text
from tex.runtime.devices.backend import Replay
from tex.runtime.devices.device import Device
from tex.runtime.devices.device_code import Launcher
from tex.runtime.devices.faults import raise_arrived, unread
from tex.runtime.devices.streams import identity
from tex.runtime.devices.views import RECORD, compact_layout, compact_strides, numpy_record
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray, empty

_KEPT_FRAMES = 32
_ROW = RECORD.size


def view_in(memory: NDArray, shape: Shape, dtype: str, offset: int = 0) -> NDArray:
    """Make an array inside a block of memory. Only the CPU's can be entered at an offset."""
    element, whole = as_dtype(dtype), memory._view
    strides = compact_strides(shape, element.itemsize)
    return NDArray(
        whole._replace(address=whole.address + offset, dtype=element, shape=shape, strides=strides, owner=memory)
    )


@dataclass(eq=False)
class Frame:
    sizes: dict[str, int]
    output_shapes: list[Shape]
    table: bytearray
    has_run: bool = False
    replay: Replay | None = None  # of all the steps, on the `ports`
    ports: Sequence[NDArray] = ()


class _Step(NamedTuple):
    name: str
    function: CompiledFunction
    rows: list[int]


class _Stretch(NamedTuple):
    """Steps that follow each other. If they have `code`, the CPU runs them with no return to Python."""

    steps: list[_Step]
    code: bytes


class Runner:
    """A model's kernels, its weights and its memory on a device, for one thread at a time.

    The memory grows to what the largest sizes need.
    """

    def __init__(self, program: ModelProgram, module: Module, device: Device, params: Mapping[str, NDArray]) -> None:
        self.program, self.device, self._on_cpu = program, device, device.kind == "cpu"
        self._module, self.params = module, dict[int, NDArray]()
        self._ports = [*program.inputs, *program.outputs]
        self._storage: dict[int, NDArray] = {}
        self._port_memory: dict[int, NDArray] = {}
        self._frames: dict[tuple[Shape, ...], Frame] = {}  # the latest last
        self._stream: int | None = None  # of the last run

        # A model has many arrays but few shapes, and each of those is worked out once for a frame.
        kinds: dict[object, int] = {}
        self._kind = [kinds.setdefault((x.shape, x.dtype), n) for n, x in enumerate(program.values)]
        self._passing = [(n, self._kind[n], x.storage) for n, x in enumerate(program.values) if x.storage is not None]
        self._tenants = list({(kind, storage): None for _, kind, storage in self._passing})
        self._needed = list({*(kind for kind, _ in self._tenants), *(self._kind[n] for n in program.outputs)})
        self._needed.sort()  # so that a message names the first array that cannot be
        self._rows = [bytes(_ROW)] * len(program.values)
        for number in (n for n in program.params if program.values[n].name in params):
            x = params[program.values[number].name]  # which is only read, so that all runners can share it
            self.set_param(number, x if x.device == device else x.copyto(device))

        rows = {name: len(program.values) + n for n, name in enumerate(program.sizes)}
        self._steps = [
            _Step(
                x.name, module.get_function(x.function, query_imports=True), [*map(rows.__getitem__, x.sizes), *x.args]
            )
            for x in program.steps
        ]
        self._stretches = [_stretch([*steps], is_plain) for is_plain, steps in groupby(self._steps, _is_plain)]
        entries = (x.function.entry for x in self._steps)
        self._may_capture = not any(x.packed_calls or (x.checked_reads and x.waits) for x in entries)

    def __reduce__(self) -> tuple[Any, ...]:
        """Let a copy start afresh, as the frames and the stretches hold addresses."""
        params = {self.program.values[n].name: x for n, x in self.params.items()}
        return Runner, (self.program, self._module, self.device, params)

    def set_param(self, number: int, x: NDArray) -> None:
        self.params[number], self._rows[number] = x, x._record
        self._frames.clear()

    def check_has_params(self) -> None:
        if missing := [self.program.values[n].name for n in self.program.params if n not in self.params]:
            fix = "call set_input(**params), with the params that relay.build returned"
            raise ArgumentError(f"{len(missing)} of the model's parameters are not set, such as {missing[0]}", fix=fix)

    def port(self, number: int, shape: Shape) -> NDArray:
        """Give an input or an output an array, which has the same memory for as long as that is large enough."""
        dtype = self.program.values[number].dtype
        self._reserve(self._port_memory, number, math.prod(shape) * as_dtype(dtype).itemsize)
        return view_in(self._port_memory[number], shape, dtype)

    def passing(self, frame: Frame, number: int) -> NDArray:
        """Find a value that lives between two kernels. Later steps overwrite it."""
        value = self.program.values[number]
        assert value.storage is not None
        return view_in(self._storage[value.storage], value.shape_at(frame.sizes), value.dtype)

    def _reserve(self, blocks: dict[int, NDArray], key: int, nbytes: int) -> None:
        """Make a block large enough. It grows by at least half, as a decoder asks for a little more at each call."""
        if key in blocks and nbytes <= blocks[key].shape[0]:
            return
        roomy = max(nbytes, blocks.pop(key).shape[0] * 3 // 2) if key in blocks else nbytes
        if blocks is self._storage:
            self._frames.clear()
        try:
            blocks[key] = empty((roomy,), "uint8", self.device)
        except DeviceError:
            if roomy == nbytes:
                blocks.clear()  # of those that have grown for this call alone
                raise
            self._reserve(blocks, key, nbytes)

    def frame(self, shapes: tuple[Shape, ...]) -> Frame:
        """Find or make the frame for the shapes of the inputs."""
        frame = self._frames.pop(shapes, None) or self._new_frame(shapes)
        self._frames[shapes] = frame
        if len(self._frames) > _KEPT_FRAMES:
            del self._frames[next(iter(self._frames))]
        return frame

    def _new_frame(self, input_shapes: tuple[Shape, ...]) -> Frame:
        if len(self.params) < len(self.program.params):
            self.check_has_params()
        values, sizes = self.program.values, self.program.solve(input_shapes)
        shapes = {kind: values[kind].shape_at(sizes) for kind in self._needed}
        dtypes = {kind: as_dtype(values[kind].dtype) for kind in shapes}
        needs: dict[int, int] = {}
        for kind, storage in self._tenants:
            needs[storage] = max(needs.get(storage, 0), math.prod(shapes[kind]) * dtypes[kind].itemsize)
        for storage, nbytes in needs.items():
            self._reserve(self._storage, storage, nbytes)
        addresses = {n: block._view.address.to_bytes(8, sys.byteorder) for n, block in self._storage.items()}
        layouts = {kind: compact_layout(dtypes[kind], shape, self.device) for kind, shape in shapes.items()}
        rows = [*self._rows, *map(integer_record, sizes.values())]
        for number, kind, storage in self._passing:
            rows[number] = addresses[storage] + layouts[kind]
        return Frame(sizes, [shapes[self._kind[n]] for n in self.program.outputs], bytearray().join(rows))

    def run(self, frame: Frame, ports: Sequence[Any]) -> None:
        """Run the model on contiguous arrays for its inputs and then its outputs. The CPU takes NumPy's too."""
        if unread:
            raise_arrived()
        if self._on_cpu:
            self._run_steps(frame, ports, None)
            return
        with self.placed(ports) as launcher:
            if not (self._may_capture and frame.has_run and self._replay(frame, ports, launcher)):
                self._run_steps(frame, ports, launcher)
        frame.has_run = True

    @contextmanager
    def calls(self, frame: Frame, ports: Sequence[NDArray]) -> Iterator[list[Callable[[], None]]]:
        """Lend a function for each step. They must be called in order, and each may be repeated."""
        with self.placed(ports) as launcher:
            self._fill_in(frame, ports)
            yield [self._bound(step, frame, ports, launcher) for step in self._steps]

    @contextmanager
    def placed(self, arrays: Sequence[NDArray]) -> Iterator[Any]:
        """Choose the launcher for work on these arrays and on the model's own memory. The CPU has none."""
        if self._on_cpu:
            yield None
            return
        with placed(self._steps[0].function._kernels(), arrays) as launcher:
            if launcher.capture is not None:
                for thing in (self._steps, *self._storage.values(), *self.params.values()):
                    launcher.capture.keep(thing)
            else:
                if self._stream not in (None, stream := identity(launcher.stream)):  # which may still use the memory
                    launcher.backend.synchronize()
                self._stream = stream
            yield launcher

    def _fill_in(self, frame: Frame, ports: Sequence[Any]) -> None:
        for number, x in zip(self._ports, ports, strict=True):
            frame.table[number * _ROW : (number + 1) * _ROW] = numpy_record(x) if type(x) is np.ndarray else x._record

    def _run_steps(self, frame: Frame, ports: Sequence[Any], launcher: Launcher | None) -> None:
        self._fill_in(frame, ports)
        for steps, code in self._stretches:
            if not code:
                for step in steps:
                    try:
                        self._bound(step, frame, ports, launcher)()
                    except ArgumentError as error:
                        raise _explained(error, step, frame) from error.__cause__
            elif (done := native().tex_python_steps(code, len(steps), ffi.from_buffer(frame.table))) < len(steps):
                failed = steps[done]
                raise _explained(failed.function._failure(len(failed.rows)), failed, frame)

    def _bound(self, step: _Step, frame: Frame, ports: Sequence[Any], launcher: Launcher | None) -> Callable[[], None]:
        records = b"".join([frame.table[n * _ROW : (n + 1) * _ROW] for n in step.rows])
        owners = (*ports, *self._storage.values(), self.params)  # for a view that a packed function keeps
        return partial(step.function.run_packed, records, [owners] * len(step.rows), launcher)

    def _replay(self, frame: Frame, ports: Sequence[NDArray], launcher: Launcher) -> bool:
        """Run the steps as one graph, if the device can. It has fixed addresses, so other arrays are copied."""
        backend, count = launcher.backend, len(self.program.inputs)
        if launcher.capture is not None or not backend.can_record:
            return False
        if frame.replay is None:
            frame.ports = [self.port(number, x.shape) for number, x in zip(self._ports, ports, strict=True)]
            try:
                frame.replay = backend.record(self.device, partial(self._run_steps, frame, frame.ports))
            except TexError:  # the steps have run before, so it is the capture that is at fault
                self._may_capture = False
                return False
        pairs = [*zip(frame.ports, ports, strict=True)]
        for own, given in pairs[:count]:
            copy_within(launcher, own, given)
        frame.replay.launch(launcher.stream)
        for own, given in pairs[count:]:
            copy_within(launcher, given, own)
        return True


def copy_within(launcher: Launcher, destination: NDArray, source: NDArray) -> None:
    """Queue a copy between two contiguous arrays of one device, unless they are the same."""
    nbytes = math.prod(source.shape) * source.dtype.itemsize
    if nbytes and destination._view.address != source._view.address:
        launcher.backend.copy(destination._view.address, source._view.address, nbytes, launcher.stream)


def _is_plain(step: _Step) -> bool:
    """Whether a step needs nothing of Python's. The runtime of an older library, which may stand in, runs none so."""
    entry = step.function.entry
    needs_python = entry.device != "cpu" or entry.checked_reads or entry.packed_calls
    return not needs_python and isinstance(step.function._pointer, ffi.CData) and hasattr(native(), "tex_python_steps")


def _stretch(steps: list[_Step], is_plain: bool) -> _Stretch:
    """Write the code that native/call.c reads: for each step its function, the number of its rows, and those."""
    code = array("Q")
    for step in steps if is_plain else ():
        code.extend([int(ffi.cast("uintptr_t", step.function._pointer)), len(step.rows), *step.rows])
    return _Stretch(steps, code.tobytes())


def _explained(error: BaseException, step: _Step, frame: Frame) -> BaseException:
    """Say which step has refused the sizes, as a kernel knows its arrays only by their places."""
    if not frame.sizes or not isinstance(error, ArgumentError) or error.kind != "argument-mismatch":
        return error
    what = f"the model's step {step.name} cannot run with {sizes_text(frame.sizes)}"
    return ArgumentError(
        what, at=error.at, why=error.what, fix="pass inputs of sizes that the model allows", kind=error.kind
    )

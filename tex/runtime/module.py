"""Modules: compiled functions that can be called, read and timed."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tex.errors import ArgumentError, suggest, user_line
from tex.imports import Import
from tex.runtime.arguments import pack
from tex.runtime.backend import Backend
from tex.runtime.calls import cpu_services, take_error
from tex.runtime.device_code import DeviceCall, DeviceModule
from tex.runtime.devices import Device
from tex.runtime.library import compile_and_load, last_error, native
from tex.runtime.timing import BenchmarkResult, measure
from tex.runtime.toolchain import find_compiler


class EntryPoint(NamedTuple):
    """A generated function, as its callers see it."""

    name: str
    symbol: str  # in the library
    signature: str  # for messages
    parameters: tuple[str, ...]


class Module:
    """What `tex.build` returns. Calling it checks the arguments and runs the function, which writes to its outputs.

    A call on a GPU returns once its kernels are queued; reading an array waits for them.
    """

    type_key = "c"

    def __init__(
        self,
        entry: EntryPoint,
        source: str,
        flags: Sequence[str],
        device_code: DeviceModule | None,
        imports: Sequence[Import] = (),
    ) -> None:
        self._point, self._source, self._flags, self._device_code = entry, source, flags, device_code
        self._library, self._imports = compile_and_load(source, flags, imports), imports
        self._runtime = cpu_services()
        self._entry = self._library.function(entry.symbol, "tex_entry")

    @property
    def entry_name(self) -> str:
        return self._point.name

    @property
    def imported_modules(self) -> list[DeviceModule]:
        """The device's code, on a GPU target."""
        return [self._device_code] if self._device_code else []

    def get_source(self, fmt: str = "") -> str:
        """The C that runs on the CPU, or with `fmt="asm"` its assembly."""
        if fmt in ("asm", "s"):
            return find_compiler().assembly(self._source, self._flags)
        if fmt not in ("", "c"):
            raise ArgumentError(
                f"there is no source format {fmt!r}", why="CPU code is C", fix='use "c" or "asm"', kind="unknown-name"
            )
        return self._source

    def __call__(self, *args: Any) -> None:
        if self._device_code:
            self._run_on_device(*pack(args, self._point.parameters))
            return
        try:
            records = b"".join([arg._record for arg in args])
        except AttributeError:
            records = b""
        if not records:
            records, _arrays = pack(args, self._point.parameters)
        if self._entry(self._runtime, records, len(args)):
            raise self._refusal()

    def _run_on_device(self, records: bytes, arrays: list[object]) -> None:
        assert self._device_code
        if DeviceCall(self._device_code, arrays).run(self._entry, records, len(arrays)):
            raise self._refusal()

    def _backend_of(self, arrays: list[object]) -> Backend:
        assert self._device_code
        return DeviceCall(self._device_code, arrays).backend

    def _refusal(self) -> BaseException:
        if (error := take_error()) is not None:
            return error
        return ArgumentError(
            last_error(), at=user_line(), why=f"the function is {self._point.signature}", kind="argument-mismatch"
        )

    def get_function(self, name: str, query_imports: bool = False) -> Callable[..., None]:
        if name not in (self.entry_name, "__tvm_main__"):
            raise ArgumentError(
                f"the module has no function {name!r}",
                at=user_line(),
                fix=suggest(name, [self.entry_name]),
                kind="unknown-name",
            )
        return self.__call__

    __getitem__ = get_function

    @property
    def entry_func(self) -> Callable[..., None]:
        return self.__call__

    def time_evaluator(
        self,
        func_name: str,
        dev: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        *,
        ctx: Device | None = None,
    ) -> Callable[..., BenchmarkResult]:
        """A function that takes the same arguments as this module's, and times it.

        After one call to warm up, it makes `repeat` measurements of `number` calls each, or of as many more as fill
        `min_repeat_ms`. The CPU's loop is in C; a GPU is timed by its own events.
        """
        self.get_function(func_name)
        dev, kind = dev or ctx, self._device_code.type_key if self._device_code else "cpu"
        if not isinstance(dev, Device) or (dev.kind != kind and dev.kind != "cpu"):
            raise ArgumentError(f"a function built for {kind} cannot be timed on {dev!r}", at=user_line())
        for name, count in (("number", number), ("repeat", repeat)):
            if not isinstance(count, numbers.Integral) or not 1 <= count < 1 << 62:
                raise ArgumentError(f"{name} must be a whole number of at least 1, not {count!r}", at=user_line())
        if not isinstance(min_repeat_ms, numbers.Real) or not 0 <= min_repeat_ms < float("inf"):
            raise ArgumentError(f"min_repeat_ms must be a number of at least 0, not {min_repeat_ms!r}", at=user_line())

        def evaluate(*args: Any) -> BenchmarkResult:
            records, arrays = self._pack(args)
            run = partial(self._time_on_device if self._device_code else self._time_on_cpu, records, arrays)
            self(*args)  # warms up, and refuses bad arguments before any device is opened
            results = measure(run, int(number), int(repeat), min_repeat_ms / 1e3)
            return BenchmarkResult(results, emulated=bool(self._device_code) and self._backend_of(arrays).emulated)

        return evaluate

    def _pack(self, args: Sequence[object]) -> tuple[bytes, list[object]]:
        return pack(args, self._point.parameters)

    def _time_on_cpu(self, records: bytes, arrays: list[object], number: int) -> float:
        seconds: float = native().tex_time(self._entry, records, len(arrays), number)
        if seconds < 0:
            raise self._refusal()
        return seconds

    def _time_on_device(self, records: bytes, arrays: list[object], number: int) -> float:
        def work() -> None:
            for _ in range(number):
                self._run_on_device(records, arrays)

        return self._backend_of(arrays).time(work)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is compiled anew from the source, or found in the cache."""
        return Module, (self._point, self._source, self._flags, self._device_code, self._imports)

    def __repr__(self) -> str:
        return f"Module({self._point.signature})"

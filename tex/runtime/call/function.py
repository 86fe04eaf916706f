"""One compiled function: calling it, and timing it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

from numpy import ndarray

from tex.errors import AliasingError, ArgumentError, DeviceError, Span
from tex.runtime.call.arguments import pack
from tex.runtime.call.borrowed_arrays import keep_for_stale_views, stale_views
from tex.runtime.call.callbacks import interruptible, take_error
from tex.runtime.call.host_code import HostCode, LibraryImage
from tex.runtime.call.library import ENTRY, last_error, native
from tex.runtime.call.placing import placed, quickly_placed
from tex.runtime.call.services import cpu_services
from tex.runtime.call.timing import BenchmarkResult, measure
from tex.runtime.devices.device_code import Launcher
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.devices.faults import awaited, raise_arrived, unread
from tex.runtime.devices.views import numpy_record
from tex.runtime.toolchain.system import check_runs_code, system

_OUT_OF_MEMORY, _SHARED_ARGUMENTS, _WRONG_DTYPE, _WRONG_COUNT = 1, 2, 3, 4  # causes of a failure, from native/check.c


class EntryPoint(NamedTuple):
    """A generated function, as its callers see it."""

    name: str
    symbol: str  # in the library
    signature: str  # for messages
    parameters: tuple[str, ...]
    device: str
    device_code_id: str  # which device code it launches; empty on the CPU
    checked_reads: tuple[tuple[str, Span], ...]  # a message and a line for each test that the code makes as it runs
    waits: bool = True  # for the device, so that the call itself raises what a test found
    packed_calls: tuple[str, ...] = ()  # the registered functions that it calls
    # For each condition on the sizes: how its message starts, how to fix it, and the declaration to blame, if any.
    advice: tuple[tuple[str, str, Span | None], ...] = ()


def _refuse(*args: object) -> Any:
    check_runs_code()


class CompiledFunction:
    """One function of a module, whose call checks the arguments and runs the code, which writes the outputs.

    A call on a GPU returns once its kernels are queued; reading an array waits for them. If an earlier call there has
    met a bad index meanwhile, this one raises that instead of running.
    """

    declared: tuple[object, ...] = ()  # the tensors and variables that it was built for; a copy leaves them behind

    def __init__(self, entry: EntryPoint, code: HostCode | LibraryImage, device_code: DeviceModule | None) -> None:
        self.entry, self.code, self.device_code = entry, code, device_code
        self._on_cpu, self._on_cuda = entry.device == "cpu", entry.device == "cuda"
        if not system().runs_code:  # it still has its source
            self._pointer = self._call = self._first = cast(Any, _refuse)
            return
        self._library = code.load()
        self._pointer = self._library.function(entry.symbol, ENTRY)
        self._call, self._first = interruptible(self._pointer, cpu_services())

    def __call__(self, *args: Any) -> None:
        self.run(args)

    def run(self, args: Sequence[Any]) -> None:
        if not self._on_cpu:
            self._run_on_device(args)
            return
        if unread:
            raise_arrived()
        try:
            parts = []
            for x in args:  # a comprehension would cost Python 3.11 a call
                parts.append(numpy_record(x) if type(x) is ndarray else x._record)
            records = b"".join(parts)
        except (AttributeError, ArgumentError):  # `pack` takes the rest, and explains
            records = b""
        if not records:
            records, args = pack(args, self.entry.parameters)
        if (failed := self._call(self._first, records, len(args))) or stale_views:
            self._settle(failed, args)

    def run_packed(self, records: bytes, args: Sequence[object], launcher: Launcher | None = None) -> None:
        """Run on the records of these arguments: with a launcher that is ready for them, or else on the CPU."""
        if unread:
            raise_arrived()
        count = len(args)
        failed = self._launch(launcher, records, count) if launcher else self._call(self._first, records, count)
        if failed or stale_views:
            self._settle(failed, args)

    def variable(self, name: str, c_type: str) -> Any:
        """Point to a global variable of the function's library."""
        return self._library.function(name, c_type)

    def _run_on_device(self, args: Sequence[object]) -> None:
        if self._on_cuda and (found := quickly_placed(args)):
            self.run_packed(found[0], args, found[1])
            return
        records, arrays = pack(args, self.entry.parameters)
        with placed(self._kernels(), arrays) as launcher:
            self.run_packed(records, arrays, launcher)

    def _launch(self, launcher: Launcher, records: bytes, count: int) -> bool:
        return launcher.run(self.device_code or self._kernels(), self._pointer, records, count)

    def _kernels(self) -> DeviceModule:
        if self.device_code is None:
            raise ArgumentError(
                f"{self.entry.name} was loaded without its {self.entry.device} kernels",
                why="save writes the host's code and the device's to different files",
                fix="join them with module.import_module(tex.runtime.load_module(path)), or use export_library",
            )
        return self.device_code

    def _settle(self, failed: int, args: Sequence[object]) -> None:
        keep_for_stale_views(args)
        if failed:
            raise self._failure(len(args))

    def _failure(self, count: int) -> BaseException:
        if (error := take_error()) is not None:
            return error
        what, why = last_error(), f"the function is {self.entry.signature}"
        cause = native().tex_last_cause() if hasattr(native(), "tex_last_cause") else None
        if cause == _OUT_OF_MEMORY:
            fix = "make that temporary smaller, with compute_at or compute_inline"
            return DeviceError(what, why=why, fix=fix, kind="out-of-memory")
        if cause == _WRONG_COUNT:
            return self._miscounted(count)
        for start, fix, at in self.entry.advice:
            if what.startswith(start):
                return ArgumentError(what, at=at, why="" if at else why, fix=fix, kind="argument-mismatch")
        what, _, advice = what.partition("; ")  # as native/check.c words them
        if cause == _WRONG_DTYPE:
            advice = "convert it with astype, or check the order of the arguments"
        fix = advice or "pass the arguments in that order, each with its dtype and its shape"
        refusal = AliasingError if cause == _SHARED_ARGUMENTS else ArgumentError
        return refusal(what, why=why, fix=fix, kind="argument-mismatch")

    def _miscounted(self, count: int) -> ArgumentError:
        names = self.entry.parameters
        fix = f"pass {', '.join(names) or 'nothing'}, as they were listed for tex.build"
        return ArgumentError(
            f"{len(names)} argument(s) are needed, but {count} were given",
            why=f"the function is {self.entry.signature}",
            fix=fix + ("; an output is an array that you pass too" if count < len(names) else ""),
            kind="argument-mismatch",
        )

    def time(
        self, args: Sequence[object], number: int, repeat: int, least_seconds: float, prepare: Callable[[], object]
    ) -> BenchmarkResult:
        records, arrays = pack(args, self.entry.parameters)
        with awaited():  # this warms up, and refuses bad arguments before any device is opened
            self.run([given if array is None else array for given, array in zip(args, arrays, strict=True)])
        with awaited(), nullcontext() if self._on_cpu else placed(self._kernels(), arrays) as launcher:
            timer = partial(self._time_on_device, launcher) if launcher else self._time_on_cpu
            results = measure(partial(timer, records, arrays), number, repeat, least_seconds, prepare)
        return BenchmarkResult(results, emulated=launcher is not None and launcher.backend.emulated)

    def _time_on_cpu(self, records: bytes, arrays: list[object], number: int) -> float:
        seconds: float = native().tex_time(self._pointer, records, len(arrays), number)
        self._settle(seconds < 0, arrays)
        return seconds

    def _time_on_device(self, launcher: Launcher, records: bytes, arrays: list[object], number: int) -> float:
        def work() -> None:
            for _ in range(number):
                if (failed := self._launch(launcher, records, len(arrays))) or stale_views:
                    self._settle(failed, arrays)

        launcher.backend.use_stream(launcher.stream)
        return launcher.backend.time(work)

    def __reduce__(self) -> tuple[Any, ...]:
        """Let a copy be compiled anew from the source, or found in the cache."""
        return type(self), (self.entry, self.code, self.device_code)

    def __repr__(self) -> str:
        return f"Function({self.entry.signature})"

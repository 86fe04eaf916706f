"""The steps of a trial, as they run in workers: building, timing and checking."""

from __future__ import annotations

import pickle
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tex.autoschedule.common.machine import Machine
from tex.base.cached_property import cached_property
from tex.driver.build import build
from tex.driver.parameters import free_inputs
from tex.errors import TexError
from tex.runtime.backends.cuda import compiler
from tex.runtime.devices.device import Device, device
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray, empty
from tex.schedule.schedule import create_schedule
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tune.keys import device_key
from tex.tune.measure.checks import Check, checks_of
from tex.tune.measure.samples import Sample
from tex.tune.measure.serialization import unpack, unpack_sample

_HOPELESS = 2  # times the best so far; such a candidate is timed only once


def describe(target: Target) -> tuple[str, Machine | None, int]:
    """Give the device's name; the CPU to plan for; and the architecture of a real CUDA GPU, or 0."""
    place = device(target.kind.device)
    arch = int(place.compute_version.replace(".", "")) if place.kind == "cuda" and not place.emulated else 0
    return device_key(target), Machine.of(target) if place.kind == "cpu" else None, arch


def build_program(program: bytes, arch: int) -> bytes:
    """Build a module and pickle it. Its machine code stays in the disk cache, for the process that times."""
    schedule, args, prepared, given, target, context = unpack(program)
    with context:
        module = build(schedule, args, target)
    if (kernels := module.entry_func.device_code) is not None and kernels.kernels:
        if arch:  # without opening the GPU, where each process would take memory
            compiler.cubin(kernels.get_source(), arch)
        else:
            kernels.program_for(device(target.kind.device).backend)
    return pickle.dumps(_Prepared.of(module, args, prepared, given) if prepared else module)


class _Prepared(NamedTuple):
    """A module that takes packed forms of its constants, after some of the sample's arguments."""

    module: Module
    kept: list[int]  # the places of those arguments
    prepare: Module
    sources: list[int]
    layouts: list[tuple[list[int], str]]

    @staticmethod
    def of(module: Module, args: Sequence[Any], prepared: Sequence[Tensor], given: Sequence[Any]) -> _Prepared:
        places, sources = {x: n for n, x in enumerate(given)}, free_inputs(schedule := create_schedule(prepared))
        kept, prepare = [places[x] for x in args if x in places], build(schedule, [*sources, *prepared], "c")
        layouts = [([*map(int, x.shape)], str(x.dtype)) for x in prepared]
        return _Prepared(module, kept, prepare, [places[x] for x in sources], layouts)

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        packed = [empty(*layout) for layout in self.layouts]
        self.prepare(*(given[n] for n in self.sources), *packed)
        return [*(given[n] for n in self.kept), *packed]


class _Arguments:
    """The arrays that this process times modules on, and what it timed last."""

    built: Module | _Prepared

    def __init__(self, sample: Sample, place: Device) -> None:
        self.sample, self.place, self._inputs = sample, place, sample.inputs()
        self.arrays = sample.arrays_on(place, self._inputs)

    @cached_property
    def checks(self) -> list[Check]:
        return checks_of(self.sample, self._inputs)

    def call_on(self, arrays: Mapping[Tensor, NDArray]) -> tuple[Module, list[Any]]:
        """Give the module with its arguments, for which any constants have been packed."""
        built, given = self.built, self.sample.listed(arrays)
        return (built.module, built.arguments(given)) if isinstance(built, _Prepared) else (built, given)

    def faults(self, narrow: bool) -> Iterator[str]:
        """Run each check on fresh arrays, as a wrong module may have spoilt its inputs."""
        for check in self.checks:
            arrays = self.sample.arrays_on(self.place, check.inputs)
            module, args = self.call_on(arrays)
            yield check.find_fault([arrays[x] for x in self.sample.results], partial(module, *args), narrow)


_loaded: _Arguments


def load_sample(sample: bytes, kind: str, arrays: Sequence[Any] = ()) -> None:
    global _loaded
    _loaded = _Arguments(unpack_sample(sample, arrays), device(kind))


def time_module(built: bytes, to_beat: float, repeat: int, options: dict[str, Any]) -> tuple[float, ...]:
    """Time a module on the sample that was loaded last. `options` are those of `time_evaluator`."""
    _loaded.built = pickle.loads(built)
    module, args = _loaded.call_on(_loaded.arrays)

    def times(count: int) -> tuple[float, ...]:
        timer = module.time_evaluator(module.entry_name, _loaded.place, repeat=count, **options)
        return tuple(timer(*args).results)

    first = times(min(repeat, 2))
    is_done = len(first) == repeat or statistics.median_low(first) > _HOPELESS * to_beat
    return first if is_done else first + times(repeat - len(first))


def find_wrong_result(narrow: bool = False, needs_the_cpu: bool = False) -> str:
    """Say what is wrong with the results of the module that was timed last, if anything is."""
    if needs_the_cpu and (refusal := _loaded.checks[0].refusal) is not None:
        raise TexError(
            "the results cannot be checked, as the CPU cannot run this program",
            why=refusal.what,
            fix="run it without the check",
        )
    return next(filter(None, _loaded.faults(narrow)), "")

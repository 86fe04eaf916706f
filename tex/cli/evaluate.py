"""`tex eval`: a client of a saved kernel. It runs the text of the file, edits included, by its comments."""

from __future__ import annotations

import ctypes
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tex.cli.backends import find_backend
from tex.cli.console import Console
from tex.cli.listing import Array, Listing, read_listing
from tex.cli.settings import Settings
from tex.cli.standalone import BAD_INDEX, c_flags, listed_outputs
from tex.cli.timing import LEAST_SECONDS, REPEATS, time_apart
from tex.errors import ArgumentError, DeviceError, ToolchainError
from tex.frontend.einstein.program import einstein
from tex.runtime.call.timing import measure
from tex.runtime.devices.backend import Backend, KernelInfo
from tex.runtime.devices.device_code import check_launch
from tex.runtime.files import as_path, read_text
from tex.runtime.ndarray import empty
from tex.runtime.toolchain.linking import find_compiler
from tex.target.target import Target
from tex.tune.measure.checks import Check
from tex.tune.tasks import Task

Arrays = Mapping[Array, np.ndarray]
Run = Callable[[int], float]  # it fills the outputs that many times, and gives the seconds


def evaluate(flags: Namespace, console: Console) -> None:
    listing = read_listing(read_text(as_path(flags.file)))
    program = einstein(listing.expression)
    task = Task(program.inputs, program.outputs, find_backend(listing.backend).target)
    measured = time_apart(task, listing.config or {}, Settings(flags).checks, _trial, listing)
    console.result(str(measured), measured.document())


def _trial(listing: Listing, checks: bool) -> tuple[tuple[float, ...], str]:
    program, backend = einstein(listing.expression), find_backend(listing.backend)
    arrays = {x: empty(x.shape, x.dtype) for x in listing.arrays}
    named, outputs = {x.name: array for x, array in arrays.items()}, listed_outputs(program)
    for name, x in [*((x.name, x) for x in program.inputs), *outputs.items()]:
        if Array(name, str(x.dtype), (*map(int, x.shape),)) not in arrays:
            raise ArgumentError(
                f"GLOBALS and COMPUTE_V1 disagree about {name}",
                fix="undo your edit of those comments, or save the kernel again",
                kind="bad-file",
            )
    sample = Task(program.inputs, program.outputs).sample
    for x, values in (inputs := sample.inputs()).items():
        named[x.name].copyfrom(values)
    memory = {x: np.asarray(array) for x, array in arrays.items()}
    on_cpu = backend.device.kind == "cpu"
    run = _on_cpu(listing, memory, backend.target) if on_cpu else _on_device(listing, memory, backend.device.backend)
    run(1)
    times = measure(run, 1, REPEATS, LEAST_SECONDS, lambda: None)
    if not checks:
        return times, ""
    if (check := Check(sample, inputs)).refusal is not None:
        raise check.refusal
    return times, check.find_fault([named[name] for name in outputs], lambda: run(1))


def _on_cpu(listing: Listing, arrays: Arrays, target: Target) -> Run:
    compiler, library = find_compiler(), None
    with suppress(ToolchainError):  # Clang often comes without OpenMP
        library = compiler.shared_library(listing.source, [*c_flags(target), "-fopenmp"])
    code = ctypes.CDLL(str(library or compiler.shared_library(listing.source, c_flags(target))))
    if missing := [x.name for x in listing.kernels if not hasattr(code, x.name)]:
        raise ArgumentError(
            f"the source does not define {missing[0]}",
            fix="keep each function's name as its LOCAL comment has it",
            kind="bad-file",
        )
    calls = [(code[x.name], [ctypes.c_void_p(arrays[y].ctypes.data) for y in x.params]) for x in listing.kernels]

    def run(count: int) -> float:
        start = time.perf_counter()
        for function, args in (call for _ in range(count) for call in calls):
            if (status := function(*args)) == BAD_INDEX:
                raise ArgumentError(
                    "an index from data was outside its tensor",
                    fix="clamp that index, or guard it with .when(condition, other)",
                    kind="index-out-of-bounds",
                )
            if status:
                raise DeviceError(
                    "the kernel could not allocate its temporaries", fix="use smaller shapes", kind="out-of-memory"
                )
        return time.perf_counter() - start

    return run


def _on_device(listing: Listing, arrays: Arrays, device: Backend) -> Run:
    infos = [
        KernelInfo(x.name, ("pointer",) * len(x.params), True, x.shared_bytes > 0, stage=x.name)
        for x in listing.kernels
    ]
    program, handles = device.load(listing.source, infos), {x: device.allocate(x.nbytes) for x in arrays}
    launches: list[Any] = []
    for x, info in zip(listing.kernels, infos, strict=True):
        check_launch(info, [*x.grid, *x.block, x.shared_bytes], device.limits, device.name)
        pointers = [handles[array].to_bytes(8, sys.byteorder) for array in x.params]
        launches.append((info, x.grid, x.block, x.shared_bytes, pointers))

    def launch(count: int) -> None:
        for each in (each for _ in range(count) for each in launches):
            program.launch(*each)

    def run(count: int) -> float:
        for array, handle in handles.items():
            device.upload(handle, arrays[array])
        seconds = device.time(lambda: launch(count))
        for array in listing.outputs:
            device.download(handles[array], arrays[array])
        return seconds

    return run

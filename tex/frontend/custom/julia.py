"""Operators that are Julia functions. One Julia process serves them all, through a pair of pipes.

A request is three texts (the file, the module and the function), the numbers of inputs and of outputs, and for each
array its type, its shape and, for an input, its elements. A reply is a text, which is empty unless it describes an
exception, and then the elements of the outputs. Elements travel in column-major order, so both agree on `a[i, j]`.
"""

from __future__ import annotations

import atexit
import math
import os
import shutil
import struct
import subprocess
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tex.base.forks import forks_postponed
from tex.errors import OperatorError, ToolchainError
from tex.frontend.custom import host
from tex.frontend.custom.bodies import Body, opaque_stage
from tex.frontend.custom.calls import Invocation, OutputSpecs
from tex.runtime.files import existing_file
from tex.te.tensor import Tensor

_SERVER = r"""
const requests, replies = fdio(parse(Int, ARGS[1])), fdio(parse(Int, ARGS[2]))
const loaded = Dict{String, Tuple{String, Module}}()  # by its path, a file's text and all that it defines

number() = read(requests, Int64)
text() = String(read(requests, number()))

function array(is_input)
    element = getfield(Base, Symbol(text()))
    elements = zeros(element, [number() for _ in 1:number()]...)
    is_input ? read!(requests, elements) : elements
end

function definitions(path)
    source = read(path, String)
    if !haskey(loaded, path) || loaded[path][1] != source
        home = Core.eval(Main, :(module $(gensym()) end))
        Base.include(home, path)
        loaded[path] = source, home
    end
    loaded[path][2]
end

member(home, name) = Base.invokelatest(getfield, home, Symbol(name))

while !eof(requests)
    path, home, name, count, results = text(), text(), text(), number(), number()
    inputs, outputs = [array(true) for _ in 1:count], [array(false) for _ in 1:results]
    sizes, failure = map(size, outputs), ""
    try
        f = foldl(member, [split(home, "."); name], init=definitions(path))
        Base.invokelatest(f, inputs..., outputs...)
        map(size, outputs) == sizes || error("it changed the size of an output")
    catch exception
        failure = "$(nameof(typeof(exception))): " * Base.invokelatest(sprint, showerror, exception)
    end
    flush(stdout)
    write(replies, Int64(sizeof(failure)), failure)
    isempty(failure) && foreach(x -> write(replies, x), outputs)
    flush(replies)
end
"""


class JuliaBody(Body):
    runs_on, needs_specs = "CPU", True

    def __init__(self, func: object) -> None:
        if not isinstance(func, str) or len(parts := func.rsplit(":", 2)) != 3 or not all(parts):
            raise OperatorError(
                f"the func of a 'julia' operator is \"file.jl:Module:function\", not {func!r}",
                fix="join the path, the module and the function with colons",
            )
        self._path, self._module, self.name = existing_file(parts[0]), parts[1], parts[2]
        self._packed = ""

    def declare(self, call: Invocation, specs: OutputSpecs) -> list[Tensor]:
        call.check_has_no_attributes("a Julia function is given just the inputs and the outputs")
        run = partial(_run, self._path, self._module, self.name)
        self._packed = self._packed or host.register(f"the Julia operator {self.name}", run)
        return opaque_stage(call, specs, self._packed, len(call.inputs))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": ""}


def find_julia() -> str:
    """Find the program that `TEX_JULIA` names, or else the one on the PATH."""
    setting = os.environ.get("TEX_JULIA", "").strip()
    if path := shutil.which(setting or "julia"):
        return path
    what = f"TEX_JULIA names {setting!r}, which was not found" if setting else "Julia was not found on the PATH"
    fix = "install Julia (conda-forge and julialang.org have it), and put it on the PATH or name it in TEX_JULIA"
    raise ToolchainError(what, fix=fix, kind="missing-compiler")


def _numbers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def _text(value: str) -> bytes:
    return _numbers(len(encoded := os.fsencode(value))) + encoded


def _header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    return _text(dtype.name.title().replace("Uint", "UInt")) + _numbers(len(shape), *shape)


class _Process:
    """A running Julia. It ends when its requests do, so it cannot outlive this process."""

    @forks_postponed()  # a child would keep Julia's ends of the pipes open
    def __init__(self, program: str) -> None:
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(ours_out, "wb"), os.fdopen(ours_in, "rb")
        try:
            self._child = subprocess.Popen(
                [program, "--startup-file=no", "-e", _SERVER, str(theirs_in), str(theirs_out)],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs_in, theirs_out),
                start_new_session=True,  # or Ctrl-C at a prompt would end it
            )
        except OSError as error:
            raise ToolchainError(
                f"cannot run {program}",
                why=str(error),
                fix="set TEX_JULIA to the path of a Julia that runs",
                kind="missing-compiler",
            ) from None
        finally:
            os.close(theirs_in)
            os.close(theirs_out)

    def exchange(self, request: list[bytes], specs: list[host.ArraySpec]) -> list[host.Array] | str:
        """Send a request, and return the outputs or what was thrown."""
        self._requests.writelines(request)
        self._requests.flush()
        if failure := self._read(*struct.unpack("q", self._read(8))):
            return failure.decode(errors="replace")
        return [
            np.frombuffer(self._read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape, order="F")
            for shape, dtype in specs
        ]

    def _read(self, count: int) -> bytes:
        if len(content := self._replies.read(count)) < count:
            raise EOFError
        return content

    def end(self) -> None:
        self._child.kill()
        self._child.wait()
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()


# By the process that started it, since a forked child must not share its parent's; and by its program.
_running: dict[tuple[int, str], _Process] = {}
_turns: dict[int, threading.Lock] = {}


def _run(path: Path, module: str, name: str, inputs: list[host.Array], specs: list[host.ArraySpec]) -> list[host.Array]:
    request = [*map(_text, (str(path), module, name)), _numbers(len(inputs), len(specs))]
    request += [part for x in inputs for part in (_header(x.shape, x.dtype), x.tobytes("F"))]
    request += [_header(*spec) for spec in specs]
    key, what = (os.getpid(), find_julia()), f"the Julia function {module}.{name} of {path} failed"
    with _turns.setdefault(os.getpid(), threading.Lock()):
        process = _running.pop(key, None) or _Process(key[1])
        try:
            reply = process.exchange(request, specs)
        except BaseException as error:  # the pipes are out of step, so the next call starts afresh
            process.end()
            if isinstance(error, EOFError | BrokenPipeError):
                raise OperatorError(
                    what,
                    why="Julia ended before it answered",
                    fix="look for a crash or a call of exit in the function",
                    kind="operator-failed",
                ) from None
            raise
        _running[key] = process
    if isinstance(reply, str):
        raise OperatorError(
            what,
            why=reply[:4000],
            fix="mend the Julia function, or the arrays that it is given",
            kind="operator-failed",
        )
    return reply


@atexit.register
def _end_all() -> None:
    for key in [key for key in _running if key[0] == os.getpid()]:
        _running.pop(key).end()

"""A Python process that runs functions for this one, so that a crash or a hang costs a single call.

It is started afresh and not forked, as a GPU's driver requires, and it does not run the user's script again.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import LifoQueue, SimpleQueue
from typing import IO, Any, TypeVar

import cloudpickle

from tex.base.forks import forks_postponed
from tex.errors import InternalError, TexError

_Result = TypeVar("_Result")


class WorkerDied(TexError):
    """A worker's process crashed, or was killed."""


class WorkerTimedOut(WorkerDied):
    pass


class Worker:
    """A process that starts at its first call, and again after it has died. One thread may call it at a time."""

    def __init__(self, setup: Callable[[], object] | None = None) -> None:
        self._setup = setup
        self._process: subprocess.Popen[bytes] | None = None
        self.state: object = None  # the caller's note of what the process holds, which is lost with it

    def call(self, function: Callable[..., _Result], *args: Any, timeout: float | None = None) -> _Result:
        """Run a function in the worker, and raise its TexError here. Starting up does not count towards `timeout`."""
        process = self._process or self._start()
        message, is_late = cloudpickle.dumps((function, args)), threading.Event()

        def expire() -> None:
            is_late.set()
            _kill(process)

        timer = threading.Timer(timeout or threading.TIMEOUT_MAX / 2, expire)
        timer.daemon = True
        timer.start()
        try:
            _send(process.stdin, message)
            result, error = pickle.loads(_receive(process.stdout))
        except (EOFError, OSError, ValueError):
            self.close()
            if is_late.is_set():
                raise WorkerTimedOut(
                    f"it took more than {timeout:g} s", fix="allow it more time, or use smaller sizes"
                ) from None
            raise WorkerDied(
                f"its process {_describe_exit(process.returncode)}",
                fix="run the same work in your own process, to see why it ends",
            ) from None
        except BaseException:  # such as Ctrl-C, after which the answer would reach the next call
            self.close()
            raise
        finally:
            timer.cancel()
        if is_late.is_set():  # just as it answered
            self.close()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def _start(self) -> subprocess.Popen[bytes]:
        folders = [os.path.dirname(os.path.dirname(os.path.dirname(__file__))), *map(os.path.abspath, sys.path)]
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([*folders[1:], folders[0]])}
        pipe = subprocess.PIPE  # In a session of its own, it does not get the Ctrl-C that is meant for this process.
        with forks_postponed():  # a child would keep the worker's ends of the pipes open
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
        self._process = process
        self.call(self._setup or int)
        return process

    def close(self) -> None:
        """End the process, and any call that it is in. Any thread may do this."""
        process, self._process, self.state = self._process, None, None
        if process is not None:
            _kill(process)
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()


class WorkerPool:
    """Several workers that take calls from one queue. The one that was used last is asked first, as it has started."""

    def __init__(self, count: int, setup: Callable[[], object]) -> None:
        self._workers = [Worker(setup) for _ in range(count)]
        self._threads, self._idle = ThreadPoolExecutor(count), LifoQueue[Worker]()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., _Result], *args: Any, timeout: float) -> Future[_Result]:
        def call() -> _Result:
            worker = self._idle.get()
            try:
                return worker.call(function, *args, timeout=timeout)
            finally:
                self._idle.put(worker)

        return self._threads.submit(call)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a worker, with the compilers that it has started."""
    with suppress(OSError):
        if sys.platform != "win32" and process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()


def _describe_exit(status: int | None) -> str:
    with suppress(ValueError):
        return f"was ended by {signal.Signals(-(status or 0)).name}"
    return f"ended with status {status}"


def _send(pipe: IO[bytes] | None, message: bytes) -> None:
    assert pipe is not None
    pipe.write(len(message).to_bytes(8) + message)
    pipe.flush()


def _receive(pipe: IO[bytes] | None) -> bytes:
    assert pipe is not None
    size = int.from_bytes(pipe.read(8))
    if not size or len(message := pipe.read(size)) < size:
        raise EOFError
    return message


def serve() -> None:
    """Answer calls, as the worker. It ends with its parent, even in the middle of a call."""
    requests, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # for kernels that print
    warnings.simplefilter("ignore")
    calls = SimpleQueue[bytes]()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                calls.put(_receive(requests))
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, args = pickle.loads(calls.get())
            answer = pickle.dumps((function(*args), None))
        except TexError as error:
            answer = pickle.dumps((None, error))
        except Exception as error:
            answer = pickle.dumps((None, InternalError(repr(error), why=traceback.format_exc(limit=-3))))
        _send(answers, answer)

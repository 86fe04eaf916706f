"""Running the contenders: once to see that they agree, and then in turns to time them."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Mapping
from typing import Any

from tex.dtype import FLOAT32, FLOAT64
from tex.errors import ArgumentError, TexError
from tex.runtime.library import num_threads
from tex.runtime.timing import BenchmarkResult
from tex.timing.comparison import Comparison, Entry
from tex.timing.contenders import CompiledKernel, Contender, PlainCallable, as_numbers, bytes_in
from tex.timing.problem import Kernel, Problem
from tex.tir.indices import as_list
from tex.tune.samples import count_operations
from tex.tune.tolerance import difference_between, tolerance_for, tolerance_of

_REST = 0.12  # seconds, in which the threads of the last contender stop spinning
_TERMS = 4096  # that a sum is taken to have, where no declaration says


def compare(
    contenders: Mapping[str, Any],
    *args: Any,
    out: Any = None,
    flops: float | None = None,
    check: bool = True,
    rtol: float | None = None,
    repeat: int = 5,
    min_repeat_ms: float = 20,
) -> Comparison:
    """Check that kernels and callables agree with the first of them, and time them in turns.

    `args` are the inputs, or a kernel's whole list of arguments; without any, the inputs are random. A contender that
    needs others is a tuple, `(function, a, b)`. A plain callable takes the inputs and returns the results, or takes the
    outputs too, or takes nothing. `out` has arrays like the outputs and `flops` counts one call's operations, for
    when no kernel's declaration tells.
    """
    _check_options(contenders, repeat, flops=flops, rtol=rtol, min_repeat_ms=min_repeat_ms)
    kernels = (Kernel.of(x) for x in contenders.values())
    problem = Problem.of(args, [] if out is None else as_list(out), next((x for x in kernels if x and x.outputs), None))
    running, problems = dict[str, Contender](), list[Problem]()
    for name, thing in contenders.items():
        running[str(name)], own = _started(str(name), thing, problem)
        problems.append(own)
    problem = next((x for x in problems if x.results), problems[0])
    producers = [name for name, x in running.items() if x.results]
    for name in producers[1:] if check else ():
        _check_agree(name, producers[0], running, problem, rtol)

    times: dict[str, list[float]] = {name: [] for name in running}
    for _ in range(repeat):
        for name, contender in running.items():
            time.sleep(_REST * (len(running) > 1 and num_threads() > 1))
            times[name].append(contender.seconds(min_repeat_ms / 1e3))

    checked = producers if check and len(producers) > 1 else []
    entries = {
        name: Entry(BenchmarkResult(tuple(times[name]), x.device.emulated), x.device, name in checked)
        for name, x in running.items()
    }
    results = running[producers[0]].results if producers else []
    dtype = FLOAT64 if any(x.dtype is FLOAT64 for x in problem.results or results) else FLOAT32
    operations = count_operations(problem.results, problem.sizes) if flops is None else flops
    return Comparison(entries, operations, bytes_in([*problem.inputs, *(problem.outputs or results)]), dtype)


def _check_options(contenders: object, repeat: object, **amounts: object) -> None:
    if not isinstance(contenders, Mapping) or not contenders or len({*map(str, contenders)}) < len(contenders):
        fix = 'write tex.compare({"mine": func, "NumPy": np.matmul}, a, b)'
        raise ArgumentError("compare takes a dict that has a name for each contender", fix=fix)
    if not isinstance(repeat, numbers.Integral) or int(repeat) < 1:
        raise ArgumentError(f"repeat must be a whole number of at least 1, not {repeat!r}")
    for name, amount in amounts.items():
        is_omitted = amount is None and name != "min_repeat_ms"
        if not is_omitted and not (isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf):
            raise ArgumentError(f"{name} must be a number of at least 0, not {amount!r}")


def _started(name: str, thing: Any, problem: Problem) -> tuple[Contender, Problem]:
    function, *own = thing if isinstance(thing, tuple) and thing else (thing,)
    if not callable(function):
        fix = "give what tex.build or tex.jit returns, or a function"
        raise ArgumentError(f"cannot time {name!r}, which is a {type(function).__name__}", fix=fix)
    kernel = Kernel.of(function)
    try:
        if own:
            problem = Problem.of(own, [] if kernel and kernel.outputs else problem.outputs, kernel)
        elif kernel and kernel.outputs and len(kernel.outputs) == len(problem.outputs):  # which may be of other dtypes
            problem = problem.with_dtypes_of(kernel)
        return CompiledKernel(kernel, problem) if kernel else PlainCallable(function, problem), problem
    except ArgumentError as error:
        what = f"cannot run {name!r}: {error.what}"
        raise ArgumentError(what, at=error.at, why=error.why, fix=error.fix, kind=error.kind) from None


def _check_agree(name: str, first: str, running: Mapping[str, Contender], problem: Problem, rtol: float | None) -> None:
    def refusal(why: str) -> TexError:
        fix = "mend the one that is wrong; rtol= allows for rounding, and check=False times them as they are"
        return TexError(f"{name!r} does not agree with {first!r}", why=why, fix=fix, kind="results-differ")

    got, wanted = running[name].results, running[first].results
    if len(got) != len(wanted):
        raise refusal(f"it gives {len(got)} result(s), and not {len(wanted)}")
    if rtol is None:
        dtypes = {x.dtype for x in (*got, *wanted) if x.dtype.is_float}
        declared = tolerance_of(problem.results, problem.sizes)
        rtol = max(declared, tolerance_for(dtypes, 1 if problem.results else _TERMS))
    labels = [x.name for x in problem.results] if len(problem.results) == len(got) else ["result"] * len(got)
    for label, ours, theirs in zip(labels, got, wanted, strict=True):
        if ours.shape != theirs.shape:
            raise refusal(f"its {label} has the shape {ours.shape}, and not {theirs.shape}")
        if difference := difference_between(label, as_numbers(ours), as_numbers(theirs), rtol):
            raise refusal(difference)

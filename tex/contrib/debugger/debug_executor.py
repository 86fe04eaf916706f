"""An executor that times each kernel, and shows what each computes. Its old name is `debug_runtime`."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from tex.contrib import graph_executor
from tex.contrib.debugger.report import Report
from tex.errors import ArgumentError, suggest
from tex.runtime.call.timing import BenchmarkResult, check_amounts, check_counts, measure
from tex.runtime.deploy.executor import Executor
from tex.runtime.deploy.model import Model
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray

__all__ = ["GraphModuleDebug", "create"]


class GraphModuleDebug(Executor):
    """An executor whose `run` prints the time of each step.

    A *node* is an input, a parameter or a step, with the name and the number that it has in the graph's JSON. TVM's
    options for cooling down are accepted, and have no effect.

    Args:
        module: an executor, whose inputs and memory this one shares.
        device: accepted as in TVM, like `graph_json_str` and `dump_root`. No files are written.
    """

    def __init__(
        self, module: Executor, device: Any = None, graph_json_str: str | None = None, dump_root: Any = None
    ) -> None:
        self._plain = graph_executor.GraphModule(module).module
        vars(self).update(vars(self._plain))
        self._given_nodes = [*self._program.inputs, *self._program.params]

    @property
    def module(self) -> Executor:
        """The executor that runs without timing."""
        return self._plain

    def run(
        self,
        /,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 1,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        sort_by_time: bool = True,
        **input_dict: Any,
    ) -> None:
        """Run the model, and print the time of each step. The arguments are those of `benchmark`."""
        self._set(input_dict)
        print(self._report(number, repeat, min_repeat_ms).table(sort_by_time, aggregate=False))

    def profile(self, collectors: Any = None, **input_dict: Any) -> Report:
        """Run the model, and report the time of each step."""
        if collectors:
            raise ArgumentError("tex reads no hardware counters", fix="leave out collectors", kind="not-supported")
        self._set(input_dict)
        return self._report(number=1, repeat=3, min_repeat_ms=1)

    def run_individual(
        self,
        number: int,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
    ) -> list[list[float]]:
        """Give the seconds of each node, in each repeat. An input or a parameter takes none."""
        steps = self._time(range(len(self._program.steps)), number, repeat, min_repeat_ms)
        return [*([0.0] * repeat for _ in self._given_nodes), *(list(x.results) for x in steps)]

    def run_individual_node(
        self,
        index: int | str,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
    ) -> BenchmarkResult:
        """Time one node."""
        timed = self._time([self._node(index) - len(self._given_nodes)], number, repeat, min_repeat_ms)
        return timed[0] if timed else BenchmarkResult((0.0,) * repeat)

    def debug_get_output(self, node: int | str, out: NDArray | None = None) -> NDArray:
        """Run the model up to a node, and return a copy of its first array, in the layout that the kernels use."""
        if (last := (place := self._node(node)) - len(self._given_nodes)) < 0:
            return self._given(self._given_nodes[place], out or self.device)
        frame, ports = self._ready()
        with self._runner.calls(frame, ports) as calls:
            for call in calls[: last + 1]:
                call()
        number = self._program.results[last][0]
        result = self._arrays[number] if number in self._arrays else self._runner.passing(frame, number)
        return result.copyto(out or self.device)

    def exit(self) -> None:
        """Do nothing, as there are no files to remove."""

    def _node(self, node: object) -> int:
        names = [*(self._program.values[n].name for n in self._given_nodes), *(x.name for x in self._program.steps)]
        if isinstance(node, numbers.Integral) and 0 <= int(node) < len(names):
            return int(node)
        if not isinstance(node, str) or node not in names:
            raise ArgumentError(f"the model has no node {node!r}", fix=suggest(node, names), kind="unknown-name")
        return names.index(node)

    def _time(self, steps: Collection[int], number: int, repeat: int, min_repeat_ms: float) -> list[BenchmarkResult]:
        """Time some steps during a run, while their operands are still there."""
        check_counts(number=number, repeat=repeat)
        check_amounts(min_repeat_ms=min_repeat_ms)
        self._run()
        results = []
        with self._runner.calls(*self._ready()) as calls:
            for place, call in enumerate(calls):
                call()
                if place in steps:
                    seconds = measure(partial(self._seconds, call), number, repeat, min_repeat_ms / 1e3, int)
                    results.append(BenchmarkResult(seconds, self.device.emulated))
        return results

    def _seconds(self, call: Callable[[], None], count: int) -> float:
        def work() -> None:
            for _ in range(count):
                call()

        if self.device.kind != "cpu":
            return self.device.backend.time(work)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def _report(self, number: int, repeat: int, min_repeat_ms: float) -> Report:
        program = self._program
        times = [x.median for x in self._time(range(len(program.steps)), number, repeat, min_repeat_ms)]
        sizes, total = self._ready()[0].sizes, sum(times) or 1
        calls = [
            {
                "Name": step.name,
                "Duration (us)": seconds * 1e6,
                "Percent": seconds / total * 100,
                "Count": 1,
                "Argument Shapes": ", ".join(
                    f"{x.dtype}{list(x.shape_at(sizes))}" for x in map(program.values.__getitem__, step.args)
                ),
                "Function": step.function,
            }
            for step, seconds in zip(program.steps, times, strict=True)
        ]
        return Report(calls, self.device.emulated)


def create(
    graph_json_str: str, libmod: Module | Model, device: Any = None, dump_root: Any = None, *, ctx: Any = None
) -> GraphModuleDebug:
    """Make such an executor, from what `graph_executor.create` takes."""
    return GraphModuleDebug(graph_executor.create(graph_json_str, libmod, device or ctx))

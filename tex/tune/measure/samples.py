"""The arguments on which candidates are timed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tex.arith.facts import Facts
from tex.arith.simplify import normalize
from tex.autoschedule.schedule import plan_for
from tex.base.cached_property import cached_property
from tex.driver.build import build
from tex.driver.parameters import find_parameters
from tex.dtype import BFLOAT16
from tex.errors import ArgumentError, TexError, suggest
from tex.runtime.devices.device import Device, cpu
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray, empty
from tex.schedule.schedule import Schedule, create_schedule
from tex.target.target import Target
from tex.te.fallbacks import is_fallback
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, producers_first
from tex.tir.buffer import Buffer
from tex.tir.expr import Binary, Call, Expr, ProducerLoad, Var, const
from tex.tir.node import substitute, walk
from tex.tune.keys import digest, program_key
from tex.tune.measure.draws import Arrays, RandomInputs

_SYMBOLIC_GUESS = 256  # for an extent that depends on data, or on another axis
_MOST_PLAIN_OPERATIONS = 4e8  # which take about a second with no schedule


@dataclass(frozen=True)
class Sample:
    """A description of the arrays to time on, which the process that times makes for itself."""

    key: str
    args: Sequence[Tensor | Var]
    shapes: dict[Tensor, tuple[int, ...]]
    values: dict[Var, float]
    arrays: Arrays  # the user's own

    @staticmethod
    def of(schedule: Schedule, args: Any, sizes: Mapping[str, float], arrays: Mapping[Any, Any]) -> Sample:
        parameters = find_parameters(schedule, args, None)
        buffers = {x: y for x, y in parameters.items() if isinstance(x, Tensor) and isinstance(y, Buffer)}
        variables = [x for x in parameters if isinstance(x, Var)]
        variables += [var for x in buffers.values() for extent in x.shape for var in extent.variables]
        inputs = {x.name: x for x in buffers if isinstance(x.op, PlaceholderOp)}
        if not isinstance(arrays, Mapping):
            raise ArgumentError(
                "arrays must be a dict, with an array for each input's name", fix='write, for example, arrays={"A": a}'
            )
        _check_names("variable", sizes, {x.name for x in variables})
        _check_names("input", (getattr(x, "name", x) for x in arrays), inputs)
        if missing := sorted({x.name for x in variables} - sizes.keys()):
            fix = f"give a typical value, as in sizes={dict.fromkeys(missing, 1024)}"
            raise ArgumentError(f"the time of the program depends on {', '.join(missing)}", fix=fix)
        values = {x: sizes[x.name] for x in variables}
        shapes = {x: tuple(extent_at(n, values) for n in buffer.shape) for x, buffer in buffers.items()}
        own = {inputs.get(key, key): np.asarray(array) for key, array in arrays.items()}
        for x, array in own.items():
            if array.shape != shapes[x]:
                raise ArgumentError(
                    f"{x.name} has the shape {shapes[x]}, but its array has {array.shape}",
                    fix="reshape the array, or give the task sizes= that fit it",
                )
        results = [x for x in buffers if not isinstance(x.op, PlaceholderOp)]
        if not results:
            raise ArgumentError(
                "none of the arguments is computed, so there is nothing to time",
                fix="include the outputs among the arguments",
            )
        contents = (digest(x.tobytes().hex()) for x in own.values())
        key = digest(program_key(results), repr([*parameters, *shapes.values(), *values.values()]), *contents)
        return Sample(key, list(parameters), shapes, values, own)

    @property
    def results(self) -> list[Tensor]:
        return [x for x in self.shapes if not isinstance(x.op, PlaceholderOp)]

    def inputs(self) -> Arrays:
        """Give the user's own inputs, and random ones for the rest."""
        return self._draws.of({x: n for x, n in self.shapes.items() if x not in self.results}, self.arrays, self._runs)

    def redrawn(self, inputs: Arrays) -> Arrays | None:
        """Replace the user's own inputs by random ones too, but for indices; or give None if that changes nothing."""
        shapes = {x: self.shapes[x] for x in self.arrays if not self._draws.is_index(x)}
        return inputs | self._draws.of(shapes, {}, self._runs) if shapes else None

    @cached_property
    def _draws(self) -> RandomInputs:
        return RandomInputs(self.results, lambda extent: extent_at(extent, self.values))

    def arrays_on(self, place: Device, inputs: Arrays) -> dict[Tensor, NDArray]:
        """Allocate an array for each argument, and fill those of the inputs."""
        arrays = {x: empty(shape, x.dtype.element, place) for x, shape in self.shapes.items()}
        for x, values in inputs.items():
            arrays[x].copyfrom(values)
        return arrays

    def listed(self, arrays: Mapping[Tensor, NDArray]) -> list[Any]:
        return [arrays[x] if isinstance(x, Tensor) else self.values[x] for x in self.args]

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """Compute the results as declared, on the CPU."""
        self._plain(*self.listed(arrays := self.arrays_on(cpu(), inputs)))
        return [values_of(arrays[x]) for x in self.results]

    def _runs(self, inputs: Arrays) -> bool:
        try:
            self.run(inputs)
        except TexError:
            return False
        return True

    @cached_property
    def _plain(self) -> Module:
        """The program for the CPU, with no schedule if that is quick enough."""
        is_small = count_operations(self.results, self.values) <= _MOST_PLAIN_OPERATIONS
        schedule = create_schedule(self.results) if is_small else plan_for(self.results, Target("c")).schedule
        return build(schedule, self.args, "c", checked=True)


def values_of(array: NDArray) -> np.ndarray:
    """Copy an array to the host, with bfloat16 as float32."""
    return np.array(np.asarray(array, "float32" if array.dtype is BFLOAT16 else None))


def _check_names(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted({*given} - {*known}, key=str):
        fix = suggest(unknown[0], known) if known else "leave it out"
        raise ArgumentError(f"the program has no {kind} {unknown[0]!r}", fix=fix, kind="unknown-name")


def extent_at(x: Expr, values: Mapping[Var, float]) -> int:
    value = normalize(substitute(x, {var: const(value, var.dtype) for var, value in values.items()}), Facts()).value
    return _SYMBOLIC_GUESS if value is None else max(value, 0)


def count_operations(outputs: Iterable[Tensor], values: Mapping[Var, float]) -> int:
    """Count the arithmetic on elements, as declared. A multiply-add is two operations."""
    total = 0
    for op in (
        op for op in producers_first(x.op for x in outputs) if isinstance(op, ComputeOp) and not is_fallback(op)
    ):
        nodes = {id(x): x for part in op.body for x in walk(part, lambda x: isinstance(x, ProducerLoad))}
        each = sum(isinstance(x, Binary | Call) and x.reads for x in nodes.values()) + (op.reduction is not None)
        total += each * math.prod(extent_at(axis.dom.extent, values) for axis in op.root_axes)
    return total

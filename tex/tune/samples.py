"""The arguments on which candidates are timed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tex.arith.facts import Facts
from tex.arith.simplify import normalize
from tex.driver.parameters import find_parameters
from tex.errors import ArgumentError, suggest
from tex.schedule.schedule import Schedule
from tex.te.opaque import OpaqueOp
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, producers_first, read_tensor, reads_in
from tex.tir.buffer import Buffer
from tex.tir.expr import Binary, Call, Div, Expr, ProducerLoad, Var, const
from tex.tir.node import substitute, walk
from tex.tune.keys import digest, program_key

_SYMBOLIC_GUESS = 256  # for an extent that depends on data, or on another axis
_TOTAL = ("exp", "fabs", "tanh", "erf", "sigmoid", "sin", "cos")  # functions that take any float


class Sample(NamedTuple):
    """It describes arrays, which the process that times makes for itself."""

    key: str
    args: Sequence[Tensor | Var]
    shapes: dict[Tensor, tuple[int, ...]]
    values: dict[Var, float]
    arrays: dict[Tensor, np.ndarray]  # the user's own

    @staticmethod
    def of(schedule: Schedule, args: Any, sizes: Mapping[str, float], arrays: Mapping[Any, Any]) -> Sample:
        parameters = find_parameters(schedule, args, None)
        buffers = {x: y for x, y in parameters.items() if isinstance(x, Tensor) and isinstance(y, Buffer)}
        variables = [x for x in parameters if isinstance(x, Var)]
        variables += [var for x in buffers.values() for extent in x.shape for var in extent.variables]
        inputs = {x.name: x for x in buffers if isinstance(x.op, PlaceholderOp)}
        if not isinstance(arrays, Mapping):
            raise ArgumentError("arrays must be a dict, with an array for each input's name")
        _check_names("variable", sizes, {x.name for x in variables})
        _check_names("input", (getattr(x, "name", x) for x in arrays), inputs)
        if missing := sorted({x.name for x in variables} - sizes.keys()):
            fix = f"give a typical value, as in sizes={dict.fromkeys(missing, 1024)}"
            raise ArgumentError(f"the time of the program depends on {', '.join(missing)}", fix=fix)
        values = {x: sizes[x.name] for x in variables}
        shapes = {x: tuple(extent_at(n, values) for n in buffer.shape) for x, buffer in buffers.items()}
        own = {inputs.get(key, key): np.asarray(array) for key, array in arrays.items()}
        for x in (x for x, array in own.items() if array.shape != shapes[x]):
            raise ArgumentError(f"{x.name} has the shape {shapes[x]}, but its array has {own[x].shape}")
        results = [x for x in buffers if not isinstance(x.op, PlaceholderOp)]
        if not results:
            raise ArgumentError("none of the arguments is computed, so there is nothing to time")
        contents = (digest(x.tobytes().hex()) for x in own.values())
        key = digest(program_key(results), repr([*parameters, *shapes.values(), *values.values()]), *contents)
        return Sample(key, list(parameters), shapes, values, own)

    @property
    def results(self) -> list[Tensor]:
        return [x for x in self.shapes if not isinstance(x.op, PlaceholderOp)]

    def inputs(self) -> dict[Tensor, np.ndarray]:
        """Sums of both signs show a missing term, but roots and divisions need positive floats. An index is 0."""
        random, indices, least = np.random.default_rng(0), _tensors_in_indices(self.results), _least_float(self.results)

        def made(x: Tensor) -> np.ndarray:
            shape = self.shapes[x]
            return (
                random.uniform(least, 1, shape)
                if x.dtype.is_float
                else random.integers(0, 1 if x in indices else 5, shape)
            )

        return {x: self.arrays[x] if x in self.arrays else made(x) for x in self.shapes if x not in self.results}


def _check_names(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted({*given} - {*known}, key=str):
        fix = suggest(name, known) if known else ""
        raise ArgumentError(f"the program has no {kind} {name!r}", fix=fix, kind="unknown-name")


def extent_at(x: Expr, values: Mapping[Var, float]) -> int:
    value = normalize(substitute(x, {var: const(value, var.dtype) for var, value in values.items()}), Facts()).value
    return _SYMBOLIC_GUESS if value is None else max(value, 0)


def count_operations(outputs: Iterable[Tensor], values: Mapping[Var, float]) -> int:
    """Of arithmetic on elements, as declared. A multiply-add is two."""
    total = 0
    for op in (op for op in producers_first(x.op for x in outputs) if isinstance(op, ComputeOp)):
        nodes = {id(x): x for part in op.body for x in walk(part, lambda x: isinstance(x, ProducerLoad))}
        each = sum(isinstance(x, Binary | Call) and x.reads for x in nodes.values()) + (op.reduction is not None)
        total += each * math.prod(extent_at(axis.dom.extent, values) for axis in op.root_axes)
    return total


def _least_float(outputs: Iterable[Tensor]) -> float:
    computes = (op for op in producers_first(x.op for x in outputs) if isinstance(op, ComputeOp))
    nodes = [node for op in computes for part in op.body for node in walk(part)]
    is_partial = any(
        (isinstance(x, Call) and x.name not in _TOTAL) or (isinstance(x, Div) and x.b.reads) for x in nodes
    )
    return 0.05 if is_partial else -1


def _tensors_in_indices(outputs: Iterable[Tensor]) -> set[Tensor]:
    """Those that may decide which elements are touched."""
    ops = producers_first(x.op for x in outputs)
    computes = [op for op in ops if isinstance(op, ComputeOp)]
    places = [x for op in computes for part in op.expressions for read in reads_in(part) for x in read.indices]
    places += [limit for op in computes for axis in op.reduce_axis for limit in axis.dom]
    direct = [read_tensor(read) for place in places for read in reads_in(place)]
    direct += [x for op in ops if isinstance(op, OpaqueOp) for x in op.input_tensors]
    return {x for op in producers_first(x.op for x in direct) for x in op.outputs}

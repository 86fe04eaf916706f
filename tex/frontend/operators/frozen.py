"""Calls as a framework's tracer records them: one graph, with a *key* from which any process can declare it again.

Equal keys mean equal results, so a framework may cache what it compiles by them.
"""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from tex.driver.source_cache import compiler_version
from tex.errors import ArgumentError, TexError
from tex.frontend.operators.functions import Gradient, Specs, TensorFunction
from tex.frontend.operators.graphs import Declaring, OperatorGraph, Places, SizedGraph
from tex.graph.compile import Options
from tex.graph.stored import NotStorable, StoredGraph, damaged
from tex.graph.strides import Order
from tex.target.target import Target
from tex.te.fingerprint import fingerprint
from tex.te.tensor import producers_first
from tex.tir.expr import Expr, ProvisionalSize, Var
from tex.tir.tracing import value_of


class Frozen(TensorFunction):
    """A graph with its scalars, for sizes that meet the `conditions`. With no `target`, that follows the tensors."""

    def __init__(
        self,
        graph: OperatorGraph,
        scalars: Mapping[Var, Any],
        conditions: Sequence[Expr],
        target: Target | None,
        options: Options,
        like: Places = (),
        declaring: Declaring = nullcontext,
    ) -> None:
        """`like` has, for a gradient, the input whose order in memory each output takes."""
        super().__init__(options)
        self.graph, self._scalars, self._conditions, self._target = graph, scalars, conditions, target
        self._like, self._declaring = like, declaring

    @staticmethod
    def of(function: TensorFunction, kernel: SizedGraph) -> Frozen:
        target = None if str(kernel.target) == "c" else kernel.target
        like = function._wanted if isinstance(function, Gradient) else ()
        return Frozen(
            kernel.graph, kernel.scalars, kernel.conditions, target, function.options, like, function.declaring
        )

    def _kernel(self, specs: Specs, device: str) -> SizedGraph:
        name, tensors = self.options.name, self.graph.tensors
        if [(x.ndim, x.dtype) for x in tensors] != [(len(x.shape), x.dtype) for x in specs]:
            what = f"{name} was recorded for tensors of {', '.join(f'{x.dtype}{x.shape}' for x in tensors)}"
            raise ArgumentError(what, fix="trace or export the model again", kind="argument-mismatch")
        kernel = SizedGraph(self.graph, self._scalars, specs, target_for(self._target, device), self._conditions)
        values = kernel.variables
        if broken := [x for x in self._conditions if not value_of(x, values)]:
            what = f"{name} was recorded for sizes with {broken[0]}, unlike {[list(x.shape) for x in specs]}"
            raise ArgumentError(what, fix="trace or export the model again with such sizes", kind="argument-mismatch")
        return kernel

    def orders(self, specs: Specs, device: str, given: Sequence[Order]) -> list[Order]:
        return [given[n] for n in self._like] or super().orders(specs, device, given)

    def declaring(self) -> AbstractContextManager[Any]:
        return self._declaring()

    def key(self) -> str:
        """Write it as JSON, or raise `NotStorable`. `origin` only keeps apart what the graph does not describe."""
        graph, options = self.graph, self.options
        origin = [_compiler_digest()]  # which may derive other gradients than the last
        if (has_python := graph.has_bprops or graph.has_scripts) or graph.schedule is not None:
            found = None if has_python else fingerprint(graph.schedule)
            origin.append(found.digest[:16] if found else uuid.uuid4().hex)
        content = {
            "name": options.name,
            "checked": options.checked,
            "winograd": options.winograd,
            "target": self._target and str(self._target),
            "scalars": [repr(_number_for(x)(self._scalars[x])) for x in graph.inputs if isinstance(x, Var)],
            "graph": StoredGraph(graph.inputs, graph.outputs, self._conditions).description(),
            "like": self._like,
            "origin": origin,
        }
        return _as_json(content | {"checksum": _digest(_as_json(content))})

    @staticmethod
    def from_key(key: str) -> Frozen:
        try:
            content = json.loads(key)
            if content.pop("checksum") != _digest(_as_json(content)):
                raise ValueError("it is damaged")
            inputs, outputs, conditions = StoredGraph.from_description(content["graph"])
            given = zip((x for x in inputs if isinstance(x, Var)), content["scalars"], strict=True)
            scalars = {x: _number_for(x)(text) for x, text in given}
            target = None if content["target"] is None else Target(content["target"])
            checked = None if content["checked"] is None else bool(content["checked"])
            options = Options(str(content["name"]), checked, bool(content["winograd"]))
            graph, like = OperatorGraph(inputs, outputs), tuple(content["like"])
            if like and [graph.tensors[n].ndim for n in like] != [x.ndim for x in outputs]:
                raise ValueError("its outputs are unlike its inputs")
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise damaged(str(error)) from None
        return Frozen(graph, scalars, conditions, target, options, like)


def target_for(own: Target | None, device: str) -> Target:
    """Any target can take tensors from the host, but only CUDA those on a GPU."""
    return own if own and device in ("cpu", own.kind.device) else Target("c" if device == "cpu" else device)


def _number_for(var: Var) -> type:
    return float if var.dtype.is_float else int


def _as_json(content: object) -> str:
    return json.dumps(content, separators=(",", ":"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@cache
def _compiler_digest() -> str:
    return _digest(compiler_version())


_unchanged: WeakKeyDictionary[OperatorGraph, dict[str, int]] = WeakKeyDictionary()
_settled: WeakKeyDictionary[OperatorGraph, OperatorGraph] = WeakKeyDictionary()


def settled(kernel: SizedGraph) -> SizedGraph:
    """Make numbers of the provisional sizes that have been the same in all of a graph's calls."""
    graph, is_empty = kernel.graph, any(0 in x.shape for x in kernel.inputs)
    if (
        not any(isinstance(x, ProvisionalSize) for x in graph.sizes.solved)
        or graph.schedule is not None
        or graph.has_scripts
        or is_empty
    ):
        return kernel
    sizes = {var.name: n for var, n in kernel.variables.items() if isinstance(var, ProvisionalSize)}
    before = _unchanged.get(graph)
    _unchanged[graph] = same = sizes if before is None else {x: n for x, n in before.items() if sizes[x] == n}
    if same != before:
        _settled.pop(graph, None)
        with suppress(NotStorable, TexError):  # the variables serve as well
            _settled[graph] = _with_sizes(graph, same)
    own = _settled.get(graph, graph)
    own.occasion = graph.occasion
    scalars = {x: kernel.scalars[y] for x, y in zip(own.inputs, graph.inputs, strict=True) if isinstance(x, Var)}  # type: ignore[index]
    return replace(kernel, graph=own, scalars=scalars, conditions=())


def _with_sizes(graph: OperatorGraph, sizes: Mapping[str, int]) -> OperatorGraph:
    inputs, outputs, _ = StoredGraph.from_description(StoredGraph(graph.inputs, graph.outputs).description(), sizes)
    lines = {op.name: op.span for op in producers_first(x.op for x in graph.outputs)}
    for op in producers_first(x.op for x in outputs):
        op.span = lines.get(op.name, op.span)
    return OperatorGraph(inputs, outputs)

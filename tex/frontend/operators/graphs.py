"""A graph with its builds and its gradients, and one use of it on arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tex.arith.hints import guess
from tex.base.cached_property import cached_property
from tex.driver.build import build, build_function
from tex.frontend.operators.ahead import found_or_built, keep_if_building
from tex.frontend.operators.calls import TensorSpec
from tex.frontend.operators.notices import Occasion, noticed
from tex.graph.compile import Options, compile_graph
from tex.graph.saving import reading_saved, worth_saving
from tex.graph.sizes import Sizes
from tex.runtime.devices.device import device
from tex.runtime.module import Module
from tex.runtime.ndarray import array, empty, from_dlpack
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.autodiff.backward import pulled_back
from tex.te.autodiff.forward import pushed_forward
from tex.te.autodiff.rules import CustomGradient, step_of
from tex.te.autodiff.stages import stage_over
from tex.te.declare import compute, placeholder
from tex.te.fingerprint import identity
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, producers_first
from tex.tir.expr import ONE, Expr, Var
from tex.tir.tracing import Formula

Places = tuple[int, ...]  # of some tensors, among the inputs or the outputs
ScalarsFor = Callable[[Sequence[float]], Mapping[Var, Any] | None]
Declaring = Callable[[], AbstractContextManager[object]]  # entered while the user's code runs

_WORTH_A_VIEW = 1 << 14  # elements


class OpenFloats(NamedTuple):
    """The `places` of a call's floats that may have any values for which the `guards` give their answers."""

    places: Places
    guards: Sequence[tuple[Formula, bool]]
    formulas: Sequence[Formula]  # of the graph's scalars, in their order


class OperatorGraph:
    """A graph with its derivatives, and its builds by target. Without a `schedule`, it gets the automatic one."""

    occasion: Occasion | None = None  # why an operator has declared it
    as_written: OperatorGraph | None = None  # what the definition declared, if this has other types
    has_scripts = False  # which may schedule its gradient too
    open_floats: OpenFloats | None = None  # of a variant, unless a condition ties its floats to its sizes

    def __init__(
        self, inputs: Sequence[Tensor | Var], outputs: Sequence[Tensor], schedule: Schedule | None = None
    ) -> None:
        self.inputs, self.schedule = list(inputs), schedule
        self.tensors = [x for x in inputs if isinstance(x, Tensor)]
        self.outputs = [
            compute(x.shape, x, f"{x.name}.copy") if isinstance(x.op, PlaceholderOp) or x in outputs[:n] else x
            for n, x in enumerate(outputs)
        ]
        self.modules: dict[str, Module] = {}
        self.may_add_outputs = schedule is None  # which would take another build
        self.follows_sizes = schedule is None  # so that those which change become variables
        self.transformed: dict[object, Any] = {}  # what other modules make of it, such as its batched forms
        self._gradients: dict[tuple[Places, Places], OperatorGraph] = {}
        self._tangents: dict[Places, OperatorGraph] = {}
        self._savings: dict[tuple[Places, bool, bool], SavingGraph] = {}

    def module(self, target: Target, options: Options) -> Module:
        built = partial(self._built, target, options._replace(marks=True))
        if (key := str(target)) not in self.modules:
            with noticed(self.occasion):
                self.modules[key] = found_or_built(self, target, options, built)
        keep_if_building(self, target, options, built)
        return self.modules[key]

    def _built(self, target: Target, options: Options) -> Module:
        if self.schedule is None:
            return compile_graph(self.inputs, self.outputs, target, options._replace(is_compact=True)).module
        args = [*self.inputs, *self.outputs]
        if target.kind.build:
            return build(self.schedule, args, target, name=options.name, checked=options.checked)
        return Module([build_function(self.schedule, args, target, options.name, None, options.checked, options.marks)])

    def taking(self, scalars: Sequence[Var]) -> OperatorGraph:
        """Make the same graph with more inputs."""
        graph = OperatorGraph([*self.inputs, *scalars], self.outputs, self.schedule)
        graph.as_written = self.as_written
        return graph

    def check_fits(self, target: Target) -> None:
        """Refuse a graph whose schedules were written for another, as `scripts.py` may find."""

    def gradient_to_run(self, wanted: Places, used: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        """Derive the `gradient`, with the user's schedule for it if there is one."""
        return self.gradient(wanted, used, declaring)

    def gradient(self, wanted: Places, used: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        """Derive the graph from the inputs and the gradients of the `used` outputs to those of the `wanted` tensors."""
        if (wanted, used) not in self._gradients:
            every = floats_among(self.tensors)
            if self.has_bprops and (whole := self._gradients.get((every, used))):
                inputs, grads = whole.inputs, [whole.outputs[every.index(n)] for n in wanted]
            else:
                heads = {x: placeholder(x.shape, x.dtype, f"{x.name}.head") for x in (self.outputs[n] for n in used)}
                with declaring() if self.has_bprops else nullcontext():
                    grads = pulled_back(heads, [self.tensors[n] for n in wanted])
                inputs = [*self.inputs, *heads.values()]
            self._gradients[wanted, used] = OperatorGraph(inputs, grads)
        return self._gradients[wanted, used]

    def tangent(self, moved: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        """Derive the graph from the inputs and the tangents of the `moved` tensors to those of the float outputs."""
        if moved not in self._tangents:
            gradient = self.gradient(moved, floats_among(self.outputs), declaring)
            given = [placeholder(x.shape, x.dtype, f"{x.name}.tangent") for x in (self.tensors[n] for n in moved)]
            tangents, heads = dict(zip(gradient.outputs, given, strict=True)), gradient.tensors[len(self.tensors) :]
            with declaring() if gradient.has_bprops else nullcontext():
                self._tangents[moved] = OperatorGraph([*self.inputs, *given], pushed_forward(tangents, heads))
        return self._tangents[moved]

    def saving(
        self, wanted: Places, keeps_outputs: bool, target: Target, declaring: Declaring = nullcontext
    ) -> SavingGraph:
        """Derive the graph that also gives what the gradients of the `wanted` tensors had better not compute again.

        Unless it `keeps_outputs`, such an output is given twice, so that the caller may change the first.
        """
        if (key := (wanted, keeps_outputs, on_a_gpu := target.kind.device != "cpu")) not in self._savings:
            saved, at_hand = [], self.outputs if keeps_outputs else []
            with suppress(Exception):  # a gradient that fails says so when it is needed
                grads = self.gradient(wanted, floats_among(self.outputs), declaring).outputs
                saved = worth_saving(
                    self.outputs, grads, at_hand=at_hand, may_add_outputs=self.may_add_outputs, on_a_gpu=on_a_gpu
                )
            self._savings[key] = SavingGraph(self, saved, at_hand)
        return self._savings[key]

    @cached_property
    def has_bprops(self) -> bool:
        ops = producers_first(x.op for x in self.outputs)
        return any(isinstance(step_of(x), CustomGradient) for op in ops for x in op.outputs)

    def call_bprops(self) -> None:
        """Run the users' bprops while they capture what the forward pass did. One that fails says so when needed."""
        if self.has_bprops:
            with suppress(Exception):
                self.gradient(floats_among(self.tensors), floats_among(self.outputs))

    @cached_property
    def _identity(self) -> object:
        return identity(self.inputs, self.outputs, self.schedule)

    def is_like(self, new: OperatorGraph) -> bool:
        """Whether `new` computes the same, and has the same gradients as far as this one's have been declared."""
        if (self._identity, self.has_bprops) != (new._identity, new.has_bprops):
            return False
        return not self.has_bprops or (
            all(x.is_like(new.gradient(*key)) for key, x in list(self._gradients.items()))
            and all(x.is_like(new.tangent(key)) for key, x in list(self._tangents.items()))
        )

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.inputs, self.outputs)

    @property
    def without_saved(self) -> OperatorGraph:
        return self


class SavingGraph(OperatorGraph):
    """A graph with its `count` outputs, and then more. Those in the `kept` places are saved for the backward pass."""

    def __init__(self, original: OperatorGraph, saved: Sequence[Tensor], at_hand: Sequence[Tensor]) -> None:
        added = [x for x in saved if x not in at_hand]
        super().__init__(original.inputs, [*original.outputs, *added], original.schedule)
        self.count, self._original, self._saved = len(original.outputs), original, saved
        self.kept = tuple(self.count + added.index(x) if x in added else at_hand.index(x) for x in saved)
        self.may_add_outputs = original.may_add_outputs
        self._resumed: dict[tuple[Places, Places], OperatorGraph] = {}
        if not added:
            self.modules = original.modules

    @property
    def without_saved(self) -> OperatorGraph:
        return self._original

    def resumed(self, wanted: Places, used: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        """Derive the original's gradient, which takes the saved tensors after its other inputs.

        A result has just one index in each dimension along which it is the same, as that of a sum is.
        """
        if (wanted, used) not in self._resumed:
            plain = self._original.gradient(wanted, used, declaring)
            given = {x: placeholder(x.shape, x.dtype, x.name) for x in self._saved}
            grads = [*map(_without_repeats, reading_saved(plain.outputs, given))]
            is_plain = not given and grads == plain.outputs
            self._resumed[wanted, used] = plain if is_plain else OperatorGraph([*plain.inputs, *given.values()], grads)
        return self._resumed[wanted, used]


def _without_repeats(x: Tensor) -> Tensor:
    if not isinstance(op := x.op, ComputeOp) or op.reduction is not None:
        return x
    body, sizes = op.body[x.value_index], {axis.var: guess(axis.dom.extent, unknown=1) or 1 for axis in op.axis}
    repeats = {var: size for var, size in sizes.items() if var not in body.variables and size > 1}
    if math.prod(sizes.values()) < _WORTH_A_VIEW or not repeats:
        return x
    extents = {axis.var: ONE if axis.var in repeats else axis.dom.extent for axis in op.axis}
    return stage_over(extents, [body], op.name)[0]


def floats_among(tensors: Sequence[Tensor | TensorSpec]) -> Places:
    return tuple(n for n, x in enumerate(tensors) if x.dtype.is_float)


@dataclass
class SizedGraph:
    """A graph with values for its scalar inputs, at some sizes. It is built when it first runs.

    If the sizes do not fit each other, it is the run that says how.
    """

    graph: OperatorGraph
    scalars: Mapping[Var, Any]
    inputs: Sequence[TensorSpec]
    target: Target
    conditions: Sequence[Expr] = ()  # that other sizes must meet, for the graph to serve them
    scalars_for: ScalarsFor | None = None  # a call with other floats, if the graph serves that

    @property
    def variables(self) -> dict[Var, Any]:
        """The value of each variable of the graph."""
        return self.graph.sizes.variables(self.arguments([x.shape for x in self.inputs]))

    @cached_property
    def outputs(self) -> list[TensorSpec]:
        shapes = self.graph.sizes.of_outputs(self.arguments([x.shape for x in self.inputs]))
        return [TensorSpec(shape, x.dtype) for shape, x in zip(shapes, self.graph.outputs, strict=True)]

    def derived(self, graph: OperatorGraph, inputs: Sequence[TensorSpec], purpose: str = "") -> SizedGraph:
        """Give a graph that is made from this one the same scalars and target."""
        if (occasion := self.graph.occasion) and not graph.occasion:
            graph.occasion = occasion._replace(purpose=purpose or occasion.purpose)
        return SizedGraph(graph, self.scalars, inputs, self.target, self.conditions)

    def run(self, arrays: Sequence[Any], results: Sequence[Any], options: Options, are_on_host: bool) -> None:
        """Fill the results from contiguous arrays. Those on the host are copied to a target that is not, and back."""
        if all(0 in x.shape for x in self.outputs) and any(0 in x.shape for x in self.inputs):
            return
        module, kind = self.graph.module(self.target, options), self.target.kind.device
        if kind == "cpu" or not are_on_host:
            module(*self.arguments(arrays), *results)
            return
        copies = [array(from_dlpack(x), device(kind)) for x in arrays]
        made = [empty(x.shape, x.dtype, device(kind)) for x in self.outputs]
        module(*self.arguments(copies), *made)
        for result, own in zip(results, made, strict=True):
            from_dlpack(result).copyfrom(own)

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        """List the arguments of a call, with the scalars in their places among the tensors."""
        rest = iter(tensors)
        return [next(rest) if isinstance(x, Tensor) else self.scalars[x] for x in self.graph.inputs]

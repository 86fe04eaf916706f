"""Schedules that a user hands back to an operator, as the functions that `explain` has printed.

    def forward(outputs, saved=("max", "sum")): ...
    def backward(outputs, gradients=("x",), saved=("max", "sum")): ...

A script unpacks the stages of one graph. Its defaults say which that is, so that it stays the same at all sizes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from tex.driver.build import check_can_build
from tex.driver.lower import lower_schedule
from tex.errors import ArgumentError, ScheduleError, Span, TexError, suggest
from tex.frontend.operators.calls import CallSpec
from tex.frontend.operators.definitions import Definition
from tex.frontend.operators.graphs import Declaring, OperatorGraph, Places, SavingGraph, SizedGraph, floats_among
from tex.graph.compile import Options
from tex.graph.saving import reading_saved
from tex.runtime.ndarray import empty, from_dlpack
from tex.schedule.schedule import Schedule, create_schedule
from tex.target.target import Target
from tex.te.declare import placeholder
from tex.te.tensor import PlaceholderOp, Tensor, producers_first
from tex.tir.expr import Var
from tex.tir.text import distinct_names

_PRINT_AGAIN = "print it again with .explain(...) on the operator without schedules, for such a call, and edit that"


class Script(NamedTuple):
    role: str  # "forward" or "backward"
    function: Callable[..., Any]

    def default(self, name: str) -> Sequence[str] | None:
        parameter = inspect.signature(self.function).parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            return None
        return [parameter.default] if isinstance(parameter.default, str) else [*parameter.default]

    def pick(self, name: str, tensors: Mapping[str, Tensor]) -> list[Tensor] | None:
        """Find the tensors that a default names."""
        if (names := self.default(name)) is None:
            return None
        for unknown in (x for x in names if x not in tensors):
            why = f"it has {unknown!r} in {name}=, which is not among {', '.join(tensors)}"
            raise self._misfit(why, f"{suggest(unknown, tensors)}. Or {_PRINT_AGAIN}")
        return [tensors[x] for x in dict.fromkeys(names)]

    def schedule(self, outputs: Sequence[Tensor]) -> Schedule:
        with self.blamed(outputs):
            schedule = self.function([*outputs])
        if not isinstance(schedule, Schedule):
            raise self._misfit(f"it returns {schedule!r}", "end it with `return s`")
        if not {x.op for x in outputs} <= {x.origin_op for x in schedule.stages}:
            raise self._misfit("it schedules other tensors", "start it with `s = te.create_schedule(outputs)`")
        return schedule

    @contextmanager
    def blamed(self, outputs: Sequence[Tensor]) -> Iterator[None]:
        """Say which script has failed, on which stages."""
        try:
            yield
        except (ScheduleError, ValueError, LookupError, AttributeError, TypeError) as error:
            stages = ", ".join(x.op.name for x in create_schedule(outputs).stages)
            if isinstance(error, TexError):
                why = "; ".join(filter(None, [error.what, error.why, f"the stages are {stages}"]))
                fix = f"{error.fix}. Or {_PRINT_AGAIN}" if error.fix else _PRINT_AGAIN
                raise self._misfit(why, fix, error.at) from error
            raise self._misfit(f"{error}; the stages are now {stages}", _PRINT_AGAIN) from error

    def _misfit(self, why: str, fix: str, at: Span | None = None) -> ScheduleError:
        code = getattr(self.function, "__code__", None)
        at = at or (Span(code.co_filename, code.co_firstlineno) if code else None)
        what = f"the schedule of the {self.role} pass does not fit this call"
        return ScheduleError(what, at=at, why=why, fix=fix, kind="bad-schedule")


def as_script(role: str, function: Any) -> Script | None:
    if function is not None and (not callable(function) or isinstance(function, Schedule)):
        what = f"the schedule of the {role} pass must be a function of the outputs, not a {type(function).__name__}"
        fix = "copy the function that .explain(...) prints into your program, and give that. tex runs no text"
        raise ArgumentError(what, fix=fix, kind="wrong-type")
    return None if function is None else Script(role, function)


def by_name(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip(distinct_names(x.name for x in tensors), tensors, strict=True))


def computed_in(graph: OperatorGraph) -> dict[str, Tensor]:
    ops = producers_first(x.op for x in graph.outputs)
    return by_name([x for op in ops if not isinstance(op, PlaceholderOp) for x in op.outputs])


def printed(role: str, script: str, **defaults: Sequence[str]) -> str:
    """Give the script of a plan the head that an operator reads."""
    head = "".join(f", {name}={list(names)!r}" for name, names in defaults.items())
    return f"def {role}(outputs{head}):{script.partition('def schedule(outputs):')[2]}"


class Scripted(Definition):
    """Another definition, whose passes have these scripts."""

    def __init__(self, definition: Definition, forward: Script | None, backward: Script | None) -> None:
        self._definition, self._scripts = definition, (forward, backward)
        self.name, self.input_names, self.may_vary = definition.name, definition.input_names, definition.may_vary
        self.takes_scalars_as_vectors = definition.takes_scalars_as_vectors
        self.sources = (*definition.sources, *(x.function for x in self._scripts if x))
        self._made: WeakKeyDictionary[OperatorGraph, ScriptedGraph] = WeakKeyDictionary()

    def kernel(self, call: CallSpec) -> SizedGraph:
        kernel = self._definition.kernel(call)
        return replace(kernel, graph=self._scripted(kernel.graph))

    def graph(self, call: CallSpec) -> OperatorGraph:
        return self._scripted(self._definition.graph(call))

    def _scripted(self, graph: OperatorGraph) -> ScriptedGraph:
        forward, _ = self._scripts
        new = ScriptedGraph(
            graph.inputs, graph.outputs, forward.schedule(graph.outputs) if forward else graph.schedule, *self._scripts
        )
        new.follows_sizes = graph.follows_sizes
        if graph not in self._made or not self._made[graph].is_like(new):  # a fixed graph keeps its one build
            self._made[graph] = new
        return self._made[graph]


class _Blaming(OperatorGraph):
    """A graph whose schedule may be that of a script."""

    script: Script | None = None

    def following(self, script: Script | None) -> Self:
        if script is not None:
            self.script, self.schedule, self.may_add_outputs = script, script.schedule(self.outputs), False
        return self

    def module(self, target: Target, options: Options) -> Any:
        with self.script.blamed(self.outputs) if self.script else nullcontext():
            return super().module(target, options)

    def check_fits(self, target: Target) -> None:
        if self.script is not None:
            check_can_build(lower_schedule(self.schedule, [*self.inputs, *self.outputs], "", None), target)


class ScriptedGraph(_Blaming):
    def __init__(
        self,
        inputs: Sequence[Tensor | Var],
        outputs: Sequence[Tensor],
        schedule: Schedule | None,
        forward: Script | None,
        backward: Script | None,
    ) -> None:
        super().__init__(inputs, outputs, schedule)
        self.script, self._backward, self.has_scripts = forward, backward, True
        self._backwards: dict[Places, _Blaming] = {}
        self._by_hand: dict[Places, _ScriptedSaving] = {}
        self._in_two_passes: dict[Places, OperatorGraph] = {}

    def taking(self, scalars: Sequence[Var]) -> OperatorGraph:
        return ScriptedGraph([*self.inputs, *scalars], self.outputs, self.schedule, self.script, self._backward)

    def check_fits(self, target: Target) -> None:
        super().check_fits(target)
        if self._backward and (wanted := self._served()) is not None:
            self.backward(wanted).check_fits(target)
            self.scripted_saving(wanted).check_fits(target)

    def _served(self) -> Places | None:
        """Find the inputs whose gradients the backward script names, if it does."""
        named = self._backward and self._backward.pick("gradients", by_name(self.tensors))
        return None if named is None else tuple(sorted(map(self.tensors.index, named)))

    def serves(self, wanted: Places, used: Places) -> bool:
        return bool(self._backward) and self._served() in (None, wanted) and used == floats_among(self.outputs)

    def _saved(self) -> list[Tensor] | None:
        named = (x.pick("saved", computed_in(self)) for x in (self._backward, self.script) if x)
        return next((x for x in named if x is not None), [] if self._backward else None)

    def scripted_saving(self, wanted: Places) -> _ScriptedSaving:
        if wanted not in self._by_hand:
            self._by_hand[wanted] = _ScriptedSaving(self, self._saved() or [])
        return self._by_hand[wanted]

    def backward(self, wanted: Places, declaring: Declaring = nullcontext) -> _Blaming:
        """Derive the gradient that takes the saved tensors last, with the script's schedule."""
        if wanted not in self._backwards:
            plain = super().gradient(wanted, floats_among(self.outputs), declaring)
            given = {x: placeholder(x.shape, x.dtype, x.name) for x in self._saved() or []}
            with declaring():
                graph = _Blaming([*plain.inputs, *given.values()], reading_saved(plain.outputs, given))
                self._backwards[wanted] = graph.following(self._backward)
        return self._backwards[wanted]

    def saving(
        self, wanted: Places, keeps_outputs: bool, target: Target, declaring: Declaring = nullcontext
    ) -> SavingGraph:
        """Save what the scripts say. No output is given twice, which would add a stage."""
        if self._saved() is None:
            return super().saving(wanted, True, target, declaring)
        with declaring():
            return self.scripted_saving(wanted)

    def gradient_to_run(self, wanted: Places, used: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        plain = self.gradient(wanted, used, declaring)
        if self.serves(wanted, used) and wanted not in self._in_two_passes:
            self._in_two_passes[wanted] = _InTwoPasses(
                plain, self.scripted_saving(wanted), self.backward(wanted, declaring)
            )
        return self._in_two_passes[wanted] if self.serves(wanted, used) else plain

    def is_like(self, new: OperatorGraph) -> bool:
        return (
            isinstance(new, ScriptedGraph)
            and super().is_like(new)
            and all(x.is_like(new.backward(wanted)) for wanted, x in list(self._backwards.items()))
        )


class _ScriptedSaving(SavingGraph, _Blaming):
    def __init__(self, original: ScriptedGraph, saved: Sequence[Tensor]) -> None:
        super().__init__(original, saved, original.outputs)
        self._scripted = original
        self.following(original.script)

    def resumed(self, wanted: Places, used: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        if self._scripted.serves(wanted, used):
            return self._scripted.backward(wanted, declaring)
        return super().resumed(wanted, used, declaring)


class _InTwoPasses(OperatorGraph):
    """A gradient for which nothing was saved, while its script needs that. So the forward pass runs again first."""

    def __init__(self, plain: OperatorGraph, forward: SavingGraph, backward: OperatorGraph) -> None:
        super().__init__(plain.inputs, plain.outputs, None if forward.kept else backward.schedule)
        self._forward, self._backward, self.may_add_outputs = forward, backward, False
        if not forward.kept:
            self.modules = backward.modules

    def module(self, target: Target, options: Options) -> Any:
        self._forward.occasion = self._backward.occasion = self.occasion
        backward = self._backward.module(target, options)
        return partial(self._run, self._forward.module(target, options), backward) if self._forward.kept else backward

    def _run(self, forward: Callable[..., None], backward: Callable[..., None], *args: Any) -> None:
        graph, given, grads = self._forward, args[: len(self.inputs)], args[len(self.inputs) :]
        inputs, place = given[: len(graph.inputs)], from_dlpack(grads[0]).device
        shapes = graph.sizes.of_outputs(graph.sizes.given_by(inputs))
        results = [empty(shape, x.dtype, place) for shape, x in zip(shapes, graph.outputs, strict=True)]
        forward(*inputs, *results)
        backward(*given, *(results[n] for n in graph.kept), *grads)

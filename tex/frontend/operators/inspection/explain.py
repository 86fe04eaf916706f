"""`op.explain`: the kernels that a call runs, with their schedules and their costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import NamedTuple

from tex.base.notebook_hooks import notebook_hook
from tex.display.units import duration, figure, size
from tex.driver.lower import lower_schedule
from tex.frontend.operators.graphs import SizedGraph
from tex.frontend.operators.inspection.costs import Kernel, kernels_of, scratch_of, seconds_of_stages
from tex.frontend.operators.inspection.examples import Example, Pass
from tex.frontend.operators.scripts import by_name, computed_in, printed
from tex.graph.compile import compile_graph
from tex.runtime.devices.device import device
from tex.runtime.module import Module
from tex.tir.expr import Var

_HAND_BACK = "To change a schedule, copy its function, edit it, and give it to .with_schedule(forward, backward)."


class ExplainedPass(NamedTuple):
    """The forward or the backward pass. Its `script` is empty if the schedule is the user's own."""

    role: str
    kernels: list[Kernel]
    scratch: list[tuple[str, int]]  # each temporary, with its bytes
    script: str

    @property
    def title(self) -> str:
        seconds = sum(x.seconds or 0 for x in self.kernels)
        return f"{self.role} pass" + (f", {duration(seconds)} in all" if seconds else "")

    @property
    def table(self) -> list[list[str]]:
        rows = [["kernel", "operations", "memory", "time", "of the roofline"]]
        for x in self.kernels:
            timing = [duration(x.seconds), f"{x.share:.0%}"] if x.seconds else ["", ""]
            rows.append([x.stage, figure(x.operations), size(x.nbytes), *timing])
        return rows if any(x.seconds for x in self.kernels) else [row[:3] for row in rows]

    @property
    def remarks(self) -> list[str]:
        return [f"scratch memory: {_listed(self.scratch)}", *([] if self.script else ["the schedule is your own"])]

    def __repr__(self) -> str:
        first, *widths = (max(map(len, column)) for column in zip(*self.table, strict=True))
        rows = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in self.table]
        return f"{self.title}\n" + indent("\n".join([*rows, *self.remarks]), "  ")


@dataclass(repr=False)
class Explanation:
    title: str
    variables: dict[str, float]  # the sizes and the floats that the kernels take as they run, with their values now
    saved: list[tuple[str, int]]  # each tensor beside the inputs, with its bytes
    forward: ExplainedPass
    backward: ExplainedPass | None
    notes: list[str]

    @property
    def passes(self) -> list[ExplainedPass]:
        return [self.forward, self.backward] if self.backward else [self.forward]

    @property
    def remarks(self) -> list[str]:
        variables = ", ".join(f"{name} = {value:g}" for name, value in self.variables.items())
        saved = f"saved for the backward pass, beside the inputs: {_listed(self.saved)}"
        return [
            f"variables: {variables or 'none, so every size is a constant'}",
            saved if self.backward else "there is no backward pass, as no gradient is required",
        ]

    def __repr__(self) -> str:
        head, scripts = "\n  ".join([self.title, *self.remarks]), [x.script.rstrip() for x in self.passes if x.script]
        return "\n\n".join([head, *map(repr, self.passes), "\n".join(self.notes), *scripts])

    _repr_html_ = notebook_hook("explanations:explanation_html")


def _listed(tensors: Sequence[tuple[str, int]]) -> str:
    each = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in tensors)
    return f"{size(sum(n for _, n in tensors))} ({each})" if len(tensors) > 1 else each or "none"


def explain(example: Example) -> Explanation:
    wanted = example.wanted if example.used else ()
    forward, call = example.forward(wanted), example.function.kernel(example.specs, example.device)
    graph, place = call.graph, device(call.target.kind.device)
    notes = ["The emulator's times say nothing of a GPU, so there are none."] if place.emulated else []
    notes += ["These are the kernels for contiguous tensors, which the example's are not."] if example.strided else []
    arguments = ", ".join(f"{x.name}: {x.dtype}{x.shape}" for x in graph.tensors)
    title = f"{example.function.options.name}({arguments}) on {forward.kernel.target}"
    if not wanted:
        return Explanation(title, _variables(call), [], _explained("forward", forward), None, [*notes, _HAND_BACK])
    names, outputs = {x: name for name, x in computed_in(graph).items()}, forward.kernel.outputs
    saving = example.function.saving(wanted, True).graph(example.specs, example.device)
    saved = {names[saving.outputs[n]]: math.prod(outputs[n].shape) * outputs[n].dtype.itemsize for n in saving.kept}
    first, inputs = _explained("forward", forward, saved=[*saved]), [*by_name(graph.tensors)]
    backward = example.backward(wanted, forward)
    second = _explained("backward", backward, gradients=[inputs[n] for n in wanted], saved=[*saved])
    return Explanation(title, _variables(call), [*saved.items()], first, second, [*notes, _HAND_BACK])


def _variables(call: SizedGraph) -> dict[str, float]:
    return {var.name: value for var, value in call.variables.items() if isinstance(var, Var)}


def _explained(role: str, own: Pass, **defaults: Sequence[str]) -> ExplainedPass:
    own.run()
    graph, target, values = own.kernel.graph, own.kernel.target, own.kernel.variables
    schedule, script = graph.schedule, ""
    if schedule is None:
        plan = compile_graph(graph.inputs, graph.outputs, target, own.options).plan
        schedule, script = plan.schedule, printed(role, plan.script(), **defaults)
    function = lower_schedule(schedule, [*graph.inputs, *graph.outputs], own.options.name, None, own.options.checked)
    kernels, place, module = kernels_of(function, values), device(target.kind.device), graph.modules.get(str(target))
    if isinstance(module, Module) and not place.emulated:
        seconds = seconds_of_stages(own, module, place)
        kernels = [x.timed(seconds.get(x.stage), place) for x in kernels]
    return ExplainedPass(role, kernels, scratch_of(function.body, values), script)

"""Three pictures of a schedule, in Graphviz's DOT language.

Each function writes its picture to `dot_file_path`, shows it in a notebook with `show_svg`, and returns its text with
`output_dot_string`.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Hashable
from typing import Protocol

from tex.errors import ArgumentError, ToolchainError
from tex.runtime.files import AnyPath, as_path, write
from tex.schedule.relations import Split
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.tir.axis import IterVar

__all__ = ["viz_dataflow_graph", "viz_itervar_relationship_graph", "viz_schedule_tree"]


class _Graph:
    """Nodes are numbered, so users' names reach the text only as escaped labels."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._lines: list[str] = []

    def _name(self, key: Hashable) -> str:
        return f"n{self._numbers.setdefault(key, len(self._numbers))}"

    def node(self, key: Hashable, *lines: str, shape: str = "box") -> None:
        label = "<br/>".join(html.escape(line) or " " for line in lines)
        self._lines.append(f"{self._name(key)} [shape={shape}, label=<{label}>];")

    def edge(self, start: Hashable, end: Hashable) -> None:
        self._lines.append(f"{self._name(start)} -> {self._name(end)};")

    def __str__(self) -> str:
        return "\n  ".join(["digraph {", *self._lines]) + "\n}\n"


class _Picture(Protocol):
    def __call__(
        self, sch: Schedule, show_svg: bool = False, dot_file_path: AnyPath = "", output_dot_string: bool = False
    ) -> str | None: ...


def _picture(draw: Callable[[Schedule, _Graph], None]) -> _Picture:
    def viz(
        sch: Schedule, show_svg: bool = False, dot_file_path: AnyPath = "", output_dot_string: bool = False
    ) -> str | None:
        if not isinstance(sch, Schedule):
            raise ArgumentError(f"{draw.__name__} draws a schedule, not {sch!r}")
        draw(sch, graph := _Graph())
        if dot_file_path:
            write(as_path(dot_file_path), str(graph))
        if show_svg:
            _show(str(graph))
        return str(graph) if output_dot_string else None

    viz.__name__, viz.__qualname__, viz.__doc__ = draw.__name__, draw.__qualname__, draw.__doc__
    return viz


def _show(dot: str) -> None:
    try:
        import graphviz
        from IPython.display import SVG, display

        display(SVG(graphviz.Source(dot).pipe(format="svg")))
    except (ImportError, RuntimeError) as error:  # the latter if there is no `dot`
        raise ToolchainError(
            "show_svg needs IPython and Graphviz",
            why=str(error),
            fix="pip install ipython graphviz, and install the program `dot` (apt install graphviz)",
        ) from None


def _title(stage: Stage) -> str:
    notes = ", ".join(filter(None, [stage.scope, "inlined" if stage.is_inlined else ""]))
    return f"{stage.name} ({notes})" if notes else stage.name


def _loop(stage: Stage, axis: IterVar) -> str:
    if axis in stage.bindings:
        return f"{axis.name}: {stage.bindings[axis].thread_tag}"
    if axis in stage.intrinsics:
        return f"{axis.name}: tensorized"
    return f"{axis.name}: {stage.marks[axis].name.lower()}" if axis in stage.marks else axis.name


@_picture
def viz_dataflow_graph(sch: Schedule, graph: _Graph) -> None:
    """Each stage with its results, and an arrow to each stage that reads them."""
    for stage in sch.stages:
        results = (f"{x.dtype}[{', '.join(map(str, x.shape))}]" for x in stage.op.outputs)
        graph.node(stage, _title(stage), *results)
        for source in dict.fromkeys(sch[tensor] for tensor in stage.op.input_tensors):
            graph.edge(source, stage)


@_picture
def viz_schedule_tree(sch: Schedule, graph: _Graph) -> None:
    """Each stage with its loops from the outermost down, hung from the loop at which it is computed."""
    graph.node(sch, "root", shape="plain")
    for stage in sch.stages:
        graph.node(stage, _title(stage))
        place = stage.position
        graph.edge((place.stage, place.axis.var) if place else sch, stage)
        outer: Hashable = stage
        for axis in [] if stage.is_inlined else stage.leaf_iter_vars:
            graph.node(loop := (stage, axis.var), _loop(stage, axis), shape="ellipse")
            graph.edge(outer, loop)
            outer = loop


@_picture
def viz_itervar_relationship_graph(sch: Schedule, graph: _Graph) -> None:
    """How each stage's loops derive from its axes, by splits and fusions."""
    for stage in (x for x in sch.stages if x.all_iter_vars):
        graph.node(stage, _title(stage))
        for axis in stage.all_iter_vars:
            graph.node((stage, axis.var), _loop(stage, axis), shape="ellipse")
        for axis in stage.op.root_axes:
            graph.edge(stage, (stage, axis.var))
        for step in stage.relations:
            size = f"{'into' if step.by_parts else 'by'} {step.size}" if isinstance(step, Split) else ""
            graph.node(step, f"split {size}" if size else "fuse", shape="plain")
            for axis in step.sources:
                graph.edge((stage, axis.var), step)
            for axis in step.results:
                graph.edge(step, (stage, axis.var))

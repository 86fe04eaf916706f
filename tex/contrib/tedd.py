"""Three pictures of a schedule.

Each function writes its picture in Graphviz's DOT language to `dot_file_path`, and returns that text with
`output_dot_string`. With `show_svg` it shows the picture in a notebook, which needs no Graphviz.
"""

from __future__ import annotations

from collections.abc import Callable

from tex.base.extras import need
from tex.display import schedules
from tex.display.graphs import Diagram
from tex.display.loop_tree import draw_loops
from tex.display.outline import Outline
from tex.display.svg import Picture
from tex.errors import ArgumentError
from tex.runtime.files import AnyPath, as_path, write
from tex.schedule.schedule import Schedule

__all__ = ["viz_dataflow_graph", "viz_itervar_relationship_graph", "viz_schedule_tree"]


def viz_dataflow_graph(
    sch: Schedule, show_svg: bool = False, dot_file_path: AnyPath = "", output_dot_string: bool = False
) -> str | None:
    """Draw each stage with its memory, and an arrow to each stage that reads it."""
    return _visualize(schedules.dataflow, sch, show_svg, dot_file_path, output_dot_string)


def viz_schedule_tree(
    sch: Schedule, show_svg: bool = False, dot_file_path: AnyPath = "", output_dot_string: bool = False
) -> str | None:
    """Draw each stage with its loops from the outermost down, hung from the loop at which it is computed."""
    return _visualize(schedules.schedule_tree, sch, show_svg, dot_file_path, output_dot_string)


def viz_itervar_relationship_graph(
    sch: Schedule, show_svg: bool = False, dot_file_path: AnyPath = "", output_dot_string: bool = False
) -> str | None:
    """Draw how each stage's loops derive from its axes, by splits and fusions."""
    return _visualize(schedules.axis_relations, sch, show_svg, dot_file_path, output_dot_string)


def _visualize(
    make: Callable[[Outline], Diagram], sch: object, shows: bool, path: AnyPath, returns: bool
) -> str | None:
    if not isinstance(sch, Schedule):
        raise ArgumentError(f"tedd draws a schedule, not {sch!r}", fix="pass what te.create_schedule returns")
    graph = make(outline := Outline(sch))
    if path:
        write(as_path(path), graph.dot())
    if shows:
        picture = Picture([draw_loops(outline) if make is schedules.schedule_tree else graph.drawing()])
        need("IPython.display", "notebook", "show_svg").display(picture)
    return graph.dot() if returns else None

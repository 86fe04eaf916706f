"""The picture of a schedule or of a stage, and the graphs that `contrib.tedd` offers too."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from tex.display.graphs import Diagram
from tex.display.loop_tree import draw_loops
from tex.display.markup import frame
from tex.display.order import draw_order, find_order
from tex.display.outline import Outline
from tex.display.svg import Drawing, Picture
from tex.errors import ArgumentError
from tex.schedule.relations import Split
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.te.tensor import PlaceholderOp, Tensor
from tex.tir.axis import IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import Var

_MOST_STAGES, _MOST_ARROWS = 120, 300  # in a picture that was not asked for


def draw(thing: Schedule | Stage, args: Sequence[Tensor | Var | Buffer] | None = None) -> Picture:
    """Draw a schedule's dataflow and loops, or the loops around a stage.

    The picture also shows the order of the elements, if they are few. It has `save(path)`.

    Args:
        thing: a schedule or a stage.
        args: the function's arguments. They matter only if other stages read one, as all of it is then stored.
    """
    if not isinstance(thing, Schedule | Stage):
        raise ArgumentError(f"cannot draw this {type(thing).__name__}", fix="give a schedule s, or a stage s[C]")
    outline = Outline(thing if isinstance(thing, Schedule) else thing.schedule, args)
    remarks = [f"The stages cannot be placed: {outline.problem}"] if outline.problem else []
    if isinstance(thing, Schedule):
        results = [thing[op] for op in thing.outputs[:2]]
        return Picture([dataflow(outline).drawing(), draw_loops(outline), *_orders(outline, results)], remarks)
    if outline.runs(thing):
        return Picture([draw_loops(outline, thing), *_orders(outline, [thing])], remarks)
    nature = "an input" if isinstance(thing.op, PlaceholderOp) else "inlined into its readers"
    return Picture([], [f"{thing.name} is {nature}, so it has no loops."])


def picture_html(thing: Schedule | Stage) -> str | None:
    stages = (thing if isinstance(thing, Schedule) else thing.schedule).stages
    is_huge = len(stages) > _MOST_STAGES or sum(len(x.op.input_tensors) for x in stages) > _MOST_ARROWS
    return None if is_huge else frame(draw(thing).html())


def _orders(outline: Outline, stages: Iterable[Stage]) -> list[Drawing]:
    orders = ((stage, find_order(outline, stage)) for stage in stages)
    return [draw_order(stage.name, order) for stage, order in orders if order and order.rows * order.columns > 1]


def _add_stage(graph: Diagram, outline: Outline, stage: Stage) -> None:
    lines = outline.title(stage), *outline.shapes(stage), outline.memory(stage)
    graph.node(stage, *lines, colour=outline.colour(stage), is_dashed=stage.is_inlined)


def _add_loop(graph: Diagram, outline: Outline, stage: Stage, axis: IterVar) -> Hashable:
    loop = outline.loop(stage, axis)
    name = f"{loop.name}: {loop.kind}" if loop.kind else loop.name
    graph.node(key := (stage, id(axis)), name, f"extent {loop.extent}", shape="ellipse", colour=loop.colour)
    return key


def dataflow(outline: Outline) -> Diagram:
    graph, schedule = Diagram("dataflow"), outline.schedule
    for stage in schedule.stages:
        _add_stage(graph, outline, stage)
        for source in dict.fromkeys(schedule[tensor] for tensor in stage.op.input_tensors):
            graph.edge(source, stage)
    return graph


def schedule_tree(outline: Outline) -> Diagram:
    graph = Diagram("loops")
    graph.node(root := outline.schedule, "root", shape="plain")
    for stage in root.stages:
        _add_stage(graph, outline, stage)
        place = stage.position
        graph.edge((place.stage, id(place.axis)) if place else root, stage)
        outer: Hashable = stage
        for axis in [] if stage.is_inlined else stage.leaf_iter_vars:
            graph.edge(outer, outer := _add_loop(graph, outline, stage, axis))
    return graph


def axis_relations(outline: Outline) -> Diagram:
    graph = Diagram("axes")
    for stage in (x for x in outline.schedule.stages if x.all_iter_vars):
        graph.node(stage, outline.title(stage), colour=outline.colour(stage))
        keys = {axis: _add_loop(graph, outline, stage, axis) for axis in stage.all_iter_vars}
        for axis in stage.op.root_axes:
            graph.edge(stage, keys[axis])
        for step in stage.relations:
            size = f"{'into' if step.by_parts else 'by'} {step.size}" if isinstance(step, Split) else ""
            graph.node(step, f"split {size}" if size else type(step).__name__.lower(), shape="plain")
            for axis in step.sources:
                graph.edge(keys[axis], step)
            for axis in step.results:
                graph.edge(step, keys[axis])
    return graph

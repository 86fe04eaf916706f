"""A stage's elements as a grid: the number says when each is computed, and the colour by whom."""

from __future__ import annotations

from tex.display.markup import BLUE, GRAY, PALETTE
from tex.display.order import Order, Visit
from tex.display.svg import INK, LINE, Drawing, shortened, width_of

_SMALL = 9  # pixels, of the labels
_RULER = 18


def draw_order(name: str, order: Order) -> Drawing:
    firsts = {element: visits[0] for element, visits in order.visits.items()}
    threads, blocks = ({getattr(x, part) for x in firsts.values()} for part in ("thread", "block"))
    last = max((x.step for x in firsts.values()), default=0)
    labels = {x: _label(visits, len(threads) > 1) for x, visits in order.visits.items()}
    widest = max([width_of(str(last), 11), *(width_of(x, _SMALL) for x in labels.values())])
    width, height = max(widest + 7, 24), 30 if any(labels.values()) else 24
    drawing = Drawing(f"the order of {shortened(name)}")

    def corner(row: int, column: int) -> tuple[float, float]:
        return _RULER + column * width, _RULER - 4 + row * height

    for row in range(order.rows if order.rows > 1 else 0):
        drawing.text(_RULER - 5, corner(row, 0)[1] + height / 2, str(row), GRAY, _SMALL, text_anchor="end")
    for column in range(order.columns):
        drawing.text(corner(0, column)[0] + width / 2, 5, str(column), GRAY, _SMALL, text_anchor="middle")
    for element in ((row, column) for row in range(order.rows) for column in range(order.columns)):
        x, y = corner(*element)
        if (first := firsts.get(element)) is None:
            drawing.box(x + 1, y + 1, width - 2, height - 2, GRAY, "never needed", fill="none", rx=2, opacity=0.3)
            continue
        colour = PALETTE[(first.thread + first.thread // len(PALETTE)) % len(PALETTE)] if len(threads) > 1 else BLUE
        depth = 0.22 if len(threads) > 1 else 0.06 + 0.5 * first.step / max(last, 1)
        tip = _tip(element, order)
        drawing.box(x + 1, y + 1, width - 2, height - 2, colour, tip, fill_opacity=depth, stroke=None, rx=2)
        drawing.text(x + width / 2, y + (11 if height > 24 else 12), str(first.step), size=11, text_anchor="middle")
        if labels[element]:
            drawing.text(x + width / 2, y + 22, labels[element], size=_SMALL, text_anchor="middle", opacity=0.75)
    for (row, column), first in firsts.items():
        for down, across in ((1, 0), (0, 1)):
            if firsts.get((row + down, column + across), first).block != first.block:
                ends = [corner(row + down, column + across), corner(row + 1, column + 1)]
                drawing.line(ends, INK, stroke_width=2, stroke_linecap="square")

    drawing.width, drawing.height = corner(order.rows, order.columns)
    worker = "thread" if order.is_on_gpu else "parallel iteration"
    legend = [f"number: the step of its {worker}" if len(threads | blocks) > 1 else "number: the step"]
    legend += [f"colour and t: the {worker}"] * (len(threads) > 1) + ["lines: the edges of blocks"] * (len(blocks) > 1)
    legend += ["×: how often it is computed"] * any(len(visits) > 1 for visits in order.visits.values())
    for line in legend:
        drawing.text(_RULER, drawing.height + LINE - 4, line, size=11, opacity=0.7)
        drawing.width, drawing.height = max(drawing.width, _RULER + width_of(line, 11)), drawing.height + LINE - 2
    drawing.height += 6
    return drawing


def _label(visits: list[Visit], has_threads: bool) -> str:
    return f"t{visits[0].thread}" * has_threads + f"×{len(visits)}" * (len(visits) > 1)


def _tip(element: tuple[int, int], order: Order) -> str:
    def words(x: Visit) -> str:
        return f"step {x.step}" + (f" of thread {x.thread} in block {x.block}" if order.is_on_gpu else "")

    visits = order.visits[element]
    return f"{list(element)}: {'; '.join(map(words, visits[:4]))}{' …' * (len(visits) > 4)}"

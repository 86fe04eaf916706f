"""Changes in place that PyTorch's exporter would silently lose, as in `y.view(-1).add_(1); return y`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tex.errors import TexError

_SLICES = {"__getitem__", "select", "slice"}  # through which the exporter does follow a change
_PARTITIONS = {"chunk", "split", "split_with_sizes", "unbind"}


class _View(NamedTuple):
    source: int
    maker: str  # the name of a function


class Aliases:
    """Which of a module's tensors share memory, and which the exporter has an old value of. Each has a number."""

    def __init__(self, name: str) -> None:
        self._name, self._views, self._outdated = name, dict[int, _View](), set[int]()

    def note_view(self, view: int, source: int, maker: str) -> None:
        if view not in self._views and view != self._root(source):
            self._views[view] = _View(source, maker)

    def note_change(self, x: int) -> None:
        own, root = self._views.get(x), self._root(x)
        right = {x, *(y for y, view in self._views.items() if view == own and view.maker in _PARTITIONS)}
        while (view := self._views.get(x)) and view.maker in _SLICES:
            self._views[x] = view._replace(maker="")  # it follows only the first change
            right.add(x := view.source)
        self._outdated |= {root, *(y for y in self._views if self._root(y) == root)} - right

    def check_current(self, tensors: Iterable[int]) -> None:
        if not self._outdated.isdisjoint(tensors):
            raise TexError(
                f"{self._name} reads a tensor after changing it in place, through another that shares its memory",
                why="PyTorch's exporter would lose the change",
                fix="compute a new tensor, as in y = y + 1",
                kind="not-supported",
            )

    def _root(self, x: int) -> int:
        while x in self._views:
            x = self._views[x].source
        return x


def check_script(torch: Any, module: Any) -> None:
    """Check a traced or scripted module by its operators' schemas.

    What may be a view is taken for one. A loop, or a branch that may not run, is not looked into.
    """
    aliases = Aliases(getattr(module, "original_name", None) or module.name)
    same: dict[int, int] = {}  # the result of a change in place is its operand
    lists: dict[int, tuple[int, str]] = {}  # of views

    def numbers(values: Iterable[Any]) -> list[int]:
        return [same.get(x.unique(), x.unique()) for x in values]

    def visit(block: Any) -> None:
        for node in block.nodes():
            name, operands, results = node.kind().partition("::")[2], numbers(node.inputs()), numbers(node.outputs())
            aliases.check_current(operands if name not in ("size", "dim", "dtype", "device") else ())
            if name == "If" and (condition := node.input().toIValue()) is not None:
                visit(taken := [*node.blocks()][not condition])
                same.update(zip(results, numbers(taken.outputs()), strict=True))
            elif name == "ListUnpack" and operands[0] in lists:
                for x in results:
                    aliases.note_view(x, *lists[operands[0]])
            elif operands and results and node.schema() != "(no schema)":
                result = torch._C.parse_schema(node.schema()).returns[:1]
                if not result or not result[0].alias_info or node.inputsAt(0).type().kind() != "TensorType":
                    continue
                if result[0].alias_info.is_write:
                    aliases.note_change(same.setdefault(results[0], operands[0]))
                elif result[0].type.kind() == "ListType":
                    lists[results[0]] = operands[0], name
                else:
                    aliases.note_view(results[0], operands[0], name)
        aliases.check_current(numbers(block.outputs()))

    visit(module.inlined_graph)

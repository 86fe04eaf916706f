"""Operators that are einstein strings."""

from __future__ import annotations

from collections.abc import Sequence

from tex.errors import ArgumentError, OperatorError, limited_depth
from tex.frontend.custom.body import Body
from tex.frontend.custom.calls import Call
from tex.frontend.custom.layouts import Layouts
from tex.frontend.einstein import syntax
from tex.frontend.einstein.blend import Blend
from tex.frontend.einstein.declarations import Declared, checked_extent
from tex.frontend.einstein.parser import parse
from tex.frontend.einstein.statements import declare_stages
from tex.frontend.einstein.text import plain
from tex.frontend.einstein.wrapper import Wrapper, is_wrapper, parse_wrapper
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.expr import IntImm


class Einstein(Body):
    """`names` are those of the registered inputs. If the text has the same, they give the order."""

    @limited_depth()
    def __init__(self, text: str, names: Sequence[str]) -> None:
        self._wrapper = parse_wrapper(text) if is_wrapper(text) else Wrapper(text, {})
        statements = parse(plain(self._wrapper.expression))
        self.name = self._wrapper.name or statements[-1].target.tensor
        used = syntax.input_names(statements, by=syntax.Element | syntax.Size)
        self._inputs = [*self._wrapper.inputs] or (list(names) if {*names} == {*used} else used)
        self._outputs = {*self._wrapper.extra_outputs, statements[-1].target.tensor}
        for name in sorted(self._outputs - {x.target.tensor for x in statements}):
            raise OperatorError(f"no statement defines the extra output {name}")

    @limited_depth()
    def declare(self, call: Call, layouts: Layouts) -> list[Tensor]:
        call.check_has_no_attributes("an einstein string has no parameters")
        if len(call.inputs) != len(self._inputs):
            what = f"{self.name} takes the input(s) {', '.join(self._inputs)}, but it is given {len(call.inputs)}"
            raise ArgumentError(what, kind="argument-mismatch")
        inputs = {name: _declared(x) for name, x in zip(self._inputs, call.inputs, strict=True)}
        stages = declare_stages(parse(plain(self._wrapper.expression)), inputs, Blend("", self._wrapper.defines))
        return [x for x in stages if x.name in self._outputs or x is stages[-1]]


def _declared(x: Tensor) -> Declared:
    """In that language a scalar has the shape (1,)."""
    if not x.ndim:
        return Declared(compute((1,), lambda _: x(), x.name), x.dtype, (1,))
    sizes = (checked_extent(int(n) if isinstance(n, IntImm) else str(n), f"a size of {x.name}") for n in x.shape)
    return Declared(x, x.dtype, tuple(sizes))

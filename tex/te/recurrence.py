"""Recurrences along the first dimension, such as a running sum or the cell of a recurrent network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, overload

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify_index
from tex.errors import ExpressionError
from tex.te.declare import checked_labels, compute
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import Expr
from tex.tir.indices import as_list


class ScanOp(Operation):
    """The operation that `te.scan` declares.

    Each output starts with the rows of its `init`. Each later row is that of its `update`, which reads the earlier rows
    through a `state_placeholder`. All four are one buffer.
    """

    def __init__(
        self,
        name: str,
        init: Sequence[Tensor],
        update: Sequence[Tensor],
        state: Sequence[Tensor],
        inputs: Sequence[Tensor],
        tag: str,
        attrs: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(name, [(x.shape, x.dtype) for x in state], tag, attrs)
        self.init, self.update, self.state_placeholder, self.inputs = (
            list(init),
            list(update),
            list(state),
            list(inputs),
        )
        first, end = init[0].shape[0], state[0].shape[0]
        self.scan_axis = new_axis(f"{name}.idx", Range(first, simplify_index(end - first, Facts())), AxisKind.ORDERED)

    @property
    def input_tensors(self) -> list[Tensor]:
        return [*self.init, *self.update]

    @property
    def root_axes(self) -> list[IterVar]:
        return [self.scan_axis]

    @property
    def parts(self) -> dict[Tensor, Tensor]:
        """The output that each init, update and state lives in."""
        groups = (self.init, self.update, self.state_placeholder)
        return {part: output for group in groups for part, output in zip(group, self.outputs, strict=True)}

    def __repr__(self) -> str:
        return f"scan({self.name}, update=[{', '.join(x.name for x in self.update)}])"


@overload
def scan(init: Tensor, update: Tensor, state_placeholder: Tensor, *more: Any, **named: Any) -> Tensor: ...
@overload
def scan(init: Sequence[Tensor], *more: Any, **named: Any) -> list[Tensor]: ...
def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Tensor | list[Tensor]:
    """Declare a recurrence along the first dimension.

    Lists for the first three parameters give a list of tensors that advance together.

    Args:
        init: the first rows.
        update: a tensor whose row `t` is that of the result, and which reads the rows before `t` from the state.
        state_placeholder: the placeholder that stands for the result inside `update`.
        inputs: accepted as in TVM. tex finds the inputs by itself.
        name: the name that printed programs, generated code and errors show.
        tag: a label by which a schedule function can recognise the operation.
        attrs: notes on the operation, as a dict. "import_c" has C code that it needs.
    """
    name = str(name)
    starts, steps, states, given = (
        _tensors(x, name) for x in (init, update, state_placeholder, [] if inputs is None else inputs)
    )
    if not states or not len(starts) == len(steps) == len(states):
        raise ExpressionError(
            f"{name} needs one init and one update for each state",
            fix="give three tensors, or three lists of equal length",
            kind="bad-scan",
        )
    for start, step, state in zip(starts, steps, states, strict=True):
        _check_state(name, start, step, state, starts[0], states)
    taken: set[Operation] = set()
    starts, steps = ([_own(x, group, taken) for x in group] for group in (starts, steps))
    op = ScanOp(name, starts, steps, states, given, *checked_labels(name, tag, attrs))
    return op.outputs[0] if op.num_outputs == 1 else list(op.outputs)


def _tensors(value: Any, name: str) -> list[Tensor]:
    tensors = as_list(value)
    if not all(isinstance(x, Tensor) for x in tensors):
        raise ExpressionError(
            f"{name} takes tensors or lists of them, not {value!r}",
            fix="call te.scan(init, update, state), with a placeholder as the state",
            kind="wrong-type",
        )
    return tensors


def _same(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    return len(a) == len(b) and all((Poly.of(x) - Poly.of(y)).value == 0 for x, y in zip(a, b, strict=True))


def _check_state(
    name: str, start: Tensor, step: Tensor, state: Tensor, first_start: Tensor, states: list[Tensor]
) -> None:
    def refuse(why: str) -> ExpressionError:
        return ExpressionError(
            f"{state.name} cannot be a state of {name}",
            why=why,
            fix="give the placeholder the shape and dtype of its update, and let the init be its first rows",
            kind="bad-scan",
        )

    if not isinstance(state.op, PlaceholderOp) or not state.ndim or states.count(state) > 1:
        raise refuse("each state is a te.placeholder of its own, whose first dimension counts the steps")
    if not _same(step.shape, state.shape) or not start.ndim or not _same(start.shape[1:], state.shape[1:]):
        raise refuse(f"its shape is {state.shape}, that of its update {step.shape}, and that of its init {start.shape}")
    if not start.dtype == step.dtype == state.dtype:
        raise refuse(f"it is {state.dtype}, its update {step.dtype}, and its init {start.dtype}")
    if not _same(state.shape[:1], states[0].shape[:1]) or not _same(start.shape[:1], first_start.shape[:1]):
        raise refuse("all states have one number of steps, and all inits one number of rows")
    if Facts().proves_less(Poly.of(state.shape[0]), Poly.of(start.shape[0])):
        raise refuse(f"it has {state.shape[0]} row(s), and its init has {start.shape[0]}")


def _own(tensor: Tensor, group: list[Tensor], taken: set[Operation]) -> Tensor:
    """Return an init or an update that can be computed straight into the result: itself, or else a copy."""
    is_whole = all(group.count(output) == 1 for output in tensor.op.outputs)
    if isinstance(tensor.op, ComputeOp) and is_whole and (tensor.op.num_outputs > 1 or tensor.op not in taken):
        taken.add(tensor.op)
        return tensor
    return compute(tensor.shape, lambda *indices: tensor(*indices), f"{tensor.name}.copy")

"""The cell of a scan, declared again as ordinary stages that have one row for each step and read the finished result.

    Next[t] = f(State[t - 1], X[t])      =>      Next[step] = f(H[step], X[step + 1])

The stages of a cell make sense only at the steps that the scan takes. These make sense everywhere, so their gradients
are ordinary too, and that of a weight is one product over all steps.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from tex.arith.extremes import highest, lowest
from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import INT32
from tex.errors import ExpressionError
from tex.te.autodiff.derivatives import only_where
from tex.te.autodiff.rules import CustomGradient, step_of, with_gradient
from tex.te.autodiff.stages import stage_over
from tex.te.guarded_reads import guarded_reads, map_guarded_reads
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, Tensor, producers_first, read_tensor
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.expr import TRUE, Expr, ProducerLoad, Reduce, Select, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin, conjuncts, is_inside


class Replay:
    """The cell of a scan as ordinary stages. `sources` has the tensors from outside that those read."""

    def __init__(self, op: ScanOp, inputs: Container[Tensor]) -> None:
        self.op, self.step = op, Var(op.update[0].op.axis[0].name, INT32)  # which counts from 0
        self.sources = dict.fromkeys(op.outputs)
        self.rows: dict[Tensor, Tensor] = {}  # the copies through which it reads the results, each with its result
        self._facts = Facts().within_extents({self.step: op.scan_axis.dom.extent})
        self._made: dict[object, Sequence[Tensor]] = {}
        self._stateful = {x.op for x in (*op.state_placeholder, *op.update)}
        self._partial: set[Operation] = set()  # what reads outside a tensor at rows that no step needs
        for stage in producers_first(x.op for x in op.update):
            producers = {x.op for x in stage.input_tensors}
            if stage in self._stateful or not producers.isdisjoint(self._stateful):
                self._stateful.add(stage)
                self._check_is_no_input(stage, inputs)
            elif isinstance(stage, ComputeOp) and not any(x in inputs for x in stage.outputs):
                self._partial |= {stage} if producers & self._partial or _strays(stage) else set()

    def _check_is_no_input(self, stage: Operation, inputs: Container[Tensor]) -> None:
        if any(x in inputs for x in stage.outputs):
            raise ExpressionError(
                f"{stage.name} has no gradient, as it exists only while {self.op.name} runs",
                at=stage.span,
                fix=f"add a placeholder of zeros to {stage.name}, and take the gradient of that",
                kind="no-gradient",
            )

    def at_steps(self, update: Tensor) -> Tensor:
        row = simplify_index(self.step + self.op.scan_axis.dom.min, Facts())
        return self._replayed(update, {0: row}, TRUE)

    def _replayed(self, tensor: Tensor, moving: Mapping[int, Expr], guard: Expr) -> Tensor:
        """Declare what each step reads of a tensor: the `moving` dimensions at these indices, where `guard` holds.

        One dimension for the steps then stands in front, in the place of those. With none, it is the whole tensor.
        """
        rule = step_of(tensor)
        if (key := (rule, *moving.items(), guard)) not in self._made:
            is_custom = isinstance(rule, CustomGradient) and not moving
            self._made[key] = self._by_rule(rule) if is_custom else self._stage(tensor, moving, guard)
        return self._made[key][rule.outputs.index(tensor)]

    def _stage(self, tensor: Tensor, moving: Mapping[int, Expr], guard: Expr) -> Sequence[Tensor]:
        op = tensor.op
        if tensor in self.op.state_placeholder:
            return [self._rows(self.op.parts[tensor], moving, guard)]
        if not isinstance(op, ComputeOp):
            raise ExpressionError(
                f"{op.name} needs the state of {self.op.name}, but is no te.compute",
                fix="write that stage with te.compute, or move it out of the scan",
                kind="bad-scan",
            )
        values = {op.axis[n].var: index for n, index in moving.items()}
        extents = {self.step: self.op.scan_axis.dom.extent} if moving else {}
        extents |= {axis.var: axis.dom.extent for axis in op.axis if axis.var not in values}
        facts = self._facts.within_extents({x: extent for x, extent in extents.items() if x is not self.step})
        own = {*extents, *(axis.var for axis in op.reduce_axis)} - {self.step}
        is_checked = tensor in self.op.update  # on just these rows

        def replayed(x: Expr, facts: Facts) -> Expr:
            def read(load: ProducerLoad, condition: Expr) -> Expr:
                inside = TRUE if is_checked else _inside(load, facts.assuming(condition))
                of_step = conjoin(x for x in conjuncts(conjoin([condition, inside])) if x.variables.isdisjoint(own))
                return only_where(inside, self._read(load, simplify(of_step, self._facts), own))

            return map_guarded_reads(x, read)

        if isinstance(step_of(tensor), CustomGradient):
            indices = [values.get(axis.var, axis.var) for axis in op.axis]
            body = [only_where(guard, self._replayed(x, {}, TRUE)(*indices)) for x in step_of(tensor).outputs]
            return [stage_over(extents, [x], tensor.name)[0] for x in body]
        if op.reduction is None:
            body = [replayed(only_where(guard, with_values(x, values)), facts) for x in op.body]
            return stage_over(extents, body, op.name, op.attrs)
        axes, inner = [], facts
        for axis in op.reduce_axis:
            dom = Range(*(replayed(with_values(x, values), inner) for x in axis.dom))
            axes.append(new_axis(axis.name, dom, AxisKind.REDUCE))
            values[axis.var], inner = axes[-1].var, inner.within(axes[-1].var, *dom)
            own.add(axes[-1].var)
        whole = with_values(op.reduction, values)
        assert isinstance(whole, Reduce)
        init = tuple(replayed(only_where(guard, x), facts) for x in whole.init)
        whole = whole.replace(axis=tuple(axes), condition=conjoin([guard, whole.condition]), init=())
        terms = replayed(whole, inner)
        body = [terms.replace(init=init, value_index=n) for n in range(op.num_outputs)]
        return stage_over(extents, body, op.name, op.attrs)

    def _rows(self, result: Tensor, moving: Mapping[int, Expr], guard: Expr) -> Tensor:
        indices = [moving[n] if n in moving else Var(f"i{n}", INT32) for n in range(result.ndim)]
        extents = {self.step: self.op.scan_axis.dom.extent} if moving else {}
        extents |= {
            x: size for x, size in zip(indices, result.shape, strict=True) if isinstance(x, Var) and x is not self.step
        }
        inside = _inside(ProducerLoad(result, tuple(indices)), Facts().within_extents(extents).assuming(guard))
        (copy,) = stage_over(extents, [only_where(conjoin([guard, inside]), result(*indices))], f"{result.name}.rows")
        self.rows[copy] = result
        return copy

    def _by_rule(self, rule: Operation | CustomGradient) -> list[Tensor]:
        """Replay a step that has a gradient of its own, which takes and gives whole tensors."""
        assert isinstance(rule, CustomGradient)

        def backward(outputs: list[Tensor], grads: list[Tensor]) -> list[Tensor | None]:
            made = rule.backward(outputs, grads)
            for op in producers_first(x.op for x in made if isinstance(x, Tensor)):
                if op is not self.op and any(x.op in self._stateful for x in op.input_tensors):
                    self._stateful.add(op)
            return [self._whole(x) if isinstance(x, Tensor) else x for x in made]

        outputs = [self._whole(x.op.input_tensors[0]) for x in rule.outputs]
        return with_gradient(rule.name, [*map(self._whole, rule.input_tensors)], outputs, backward)

    def _whole(self, tensor: Tensor) -> Tensor:
        if tensor in self.op.update:
            own = [Var(f"i{n}", INT32) for n in range(tensor.ndim)]
            value = self._read(ProducerLoad(tensor, tuple(own)), TRUE, own)
            return stage_over(dict(zip(own, tensor.shape, strict=True)), [value], tensor.name)[0]
        if tensor.op in self._stateful or tensor.op in self._partial:
            return self._replayed(tensor, {}, TRUE)
        self.sources[tensor] = None
        return tensor

    def _read(self, read: ProducerLoad, guard: Expr, own: Container[Var]) -> Expr:
        """Replay a read. `guard` says at which steps it is made, and `own` has the reader's other variables."""
        tensor = read_tensor(read)
        indices = [x if x.reads else simplify_index(x, Facts()) for x in read.indices]
        if tensor in self.op.update:
            step = simplify_index(indices[0] - self.op.scan_axis.dom.min, Facts())
            made, state = self.at_steps(tensor)(step, *indices[1:]), self.op.parts[tensor].value_index
            if step is self.step:
                return made
            return Select(step >= 0, made, self._whole(self.op.state_placeholder[state])(*indices))
        moving = {
            n: x
            for n, x in enumerate(indices)
            if self.step in x.variables and not x.reads and not any(var in own for var in x.variables)
        }
        if moving and tensor.op in self._stateful | self._partial:
            rest = (x for n, x in enumerate(indices) if n not in moving)
            return self._replayed(tensor, moving, guard)(self.step, *rest)
        return self._whole(tensor)(*indices)


def _inside(read: ProducerLoad, facts: Facts) -> Expr:
    """Make what is left to test of a read's subscripts, but for those that are data."""
    pairs = [(x, size) for x, size in zip(read.indices, read_tensor(read).shape, strict=True) if not x.reads]
    return simplify(is_inside([x for x, _ in pairs], [size for _, size in pairs]), facts)


def _strays(op: ComputeOp) -> bool:
    """Tell whether a rule plainly reads outside a tensor somewhere, as `X[t - 1]` does."""
    facts = Facts().within_axes(op.root_axes)
    for read, condition in (x for part in op.body for x in guarded_reads(part)):
        for index, size in zip(map(Poly.of, read.indices), read_tensor(read).shape, strict=True):
            low, high = (extreme(index, facts.loops.keys(), facts) for extreme in (lowest, highest))
            leaves = (low.value or 0) < 0 or ((high - Poly.of(size) + 1).value or 0) > 0
            if leaves and _inside(read, facts.assuming(condition)) is not TRUE:
                return True
    return False

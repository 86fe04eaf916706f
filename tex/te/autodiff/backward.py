"""`te.gradient`: from the output back, each step passes its tensors' gradients on to the tensors that it reads."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize, simplify
from tex.dtype import FLOAT32, HALVES, INT32
from tex.errors import ExpressionError
from tex.te.autodiff.common_factors import common_factors
from tex.te.autodiff.derivatives import Flow, flows_into_reads, only_where
from tex.te.autodiff.diagonals import along_diagonals
from tex.te.autodiff.gathers import gathered
from tex.te.autodiff.inverse import preimage
from tex.te.autodiff.operands import is_summed_first, summed_first
from tex.te.autodiff.partial_sums import PartialSums
from tex.te.autodiff.picks import picked
from tex.te.autodiff.reducers import through_reduction
from tex.te.autodiff.rules import CustomGradient, GradientStep, step_of
from tex.te.autodiff.scans import through_scan
from tex.te.autodiff.scatters import ScatterAdd, scattered, updates_of
from tex.te.autodiff.segments import Segments
from tex.te.autodiff.shares import as_shares
from tex.te.autodiff.stabilisers import stabilisers
from tex.te.autodiff.stages import stage_over
from tex.te.contraction import as_contraction
from tex.te.declare import as_tensor, compute
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.stops import stops_gradient
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor
from tex.tir.axis import Range
from tex.tir.expr import TRUE, ZERO, Cast, Const, Expr, ProducerLoad, Select, Var, const
from tex.tir.halves import widened
from tex.tir.indices import as_list, with_values
from tex.tir.queries.conditions import conjoin, is_inside


def gradient(output: Any, inputs: Any, head: Tensor | None = None) -> list[Tensor]:
    """Declare the gradient of `sum(head * output)` with respect to each input, as an ordinary tensor.

    Args:
        output: a tensor of floats.
        inputs: a tensor that it is computed from, or a list of them.
        head: a tensor with the shape of `output`, perhaps after more dimensions, which the gradients then have too.
            Without it they are whole Jacobians, of shape `output.shape + input.shape`.
    """
    output, inputs = as_tensor(output), as_list(inputs)
    for x in [output, *inputs] if head is None else [output, *inputs, head]:
        if not isinstance(x, Tensor):
            raise ExpressionError(
                f"te.gradient takes tensors, not {x!r}",
                fix="pass what te.placeholder or te.compute returns",
                kind="wrong-type",
            )
        if not x.dtype.is_float or x.dtype.lanes > 1:
            raise ExpressionError(
                f"{x.name} is {x.dtype}, and only floats have gradients",
                fix="leave it out, or declare it with a scalar type of floats",
                kind="no-gradient",
            )
    head = _identity(output) if head is None else head
    leading = head.shape[: max(head.ndim - output.ndim, 0)]
    if not _are_equal(head.shape[len(leading) :], output.shape):
        what = f"the head has the shape {head.shape}, which does not end in {output.name}'s {output.shape}"
        raise ExpressionError(what, fix="declare the head as te.placeholder(output.shape)", kind="bad-shape")
    return _Backward({output: head}, inputs, leading).results


def pulled_back(heads: Mapping[Tensor, Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Declare the gradients of several outputs at once, each with a head of its own shape."""
    return _Backward(heads, inputs, []).results


def _identity(output: Tensor) -> Tensor:
    def rule(*indices: Expr) -> Expr:
        pairs = zip(indices[: output.ndim], indices[output.ndim :], strict=True)
        return only_where(conjoin(a.equal(b) for a, b in pairs), const(1, output.dtype))

    return compute(output.shape * 2, rule, "identity")


def _as_term(value: Expr, x: Tensor) -> Expr:
    """Convert a term of the gradient of `x` to the type of its sum. That of halves is float32, and is rounded once."""
    return value.astype(FLOAT32 if x.dtype in HALVES else x.dtype)


def _are_equal(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    return len(a) == len(b) and all(normalize(x - y, Facts()).value == 0 for x, y in zip(a, b, strict=True))


def _steps_to(outputs: Iterable[Tensor], ends: Container[Tensor]) -> list[GradientStep]:
    """List the steps that lead from `ends` to `outputs`, each after all that it reads."""
    order: dict[GradientStep, None] = {}
    stack = [(step_of(x), False) for x in outputs]
    while stack:
        step, is_expanded = stack.pop()
        if is_expanded:
            order[step] = None
        elif step not in order:
            stack += [(step, True), *((step_of(x), False) for x in step.input_tensors if x not in ends)]
    return list(order)


def _active(
    steps: list[GradientStep], inputs: list[Tensor], constants: Container[Tensor] = ()
) -> tuple[set[Tensor], list[GradientStep]]:
    """Find the tensors that vary with the inputs, and the steps that make them."""
    active, kept = set(inputs), []
    for step in steps:
        is_constant = step.outputs[0] in constants or (isinstance(step, Operation) and stops_gradient(step))
        if not is_constant and not active.isdisjoint(step.input_tensors):
            active |= {x for x in step.outputs if x.dtype.is_float}
            kept.append(step)
    return active, kept


def _without_padding(read: ProducerLoad) -> ProducerLoad:
    """See through a stage that only puts a constant around a tensor, so that the border gets no gradient."""
    op = step_of(read_tensor(read))
    match op:
        case ComputeOp(body=[Select(condition, ProducerLoad() as inner, Const())]) if not condition.reads:
            pass
        case ComputeOp(body=[ProducerLoad() as inner]):
            condition = TRUE
        case _:
            return read
    own, facts = [axis.var for axis in op.axis], Facts().within_axes(op.axis)
    if len(inner.indices) != len(own) or any(
        Poly.of(x - y).mentions({*own}) for x, y in zip(inner.indices, own, strict=True)
    ):
        return read
    if simplify(condition, facts.assuming(is_inside(inner.indices, read_tensor(inner).shape))) is not TRUE:
        return read
    return inner.replace(
        indices=tuple(with_values(x, dict(zip(own, read.indices, strict=True))) for x in inner.indices)
    )


class _Backward:
    def __init__(
        self, heads: Mapping[Tensor, Tensor], inputs: list[Tensor], leading: list[Expr], ends: Container[Tensor] = ()
    ) -> None:
        self.leading = {Var(f"h{n}", INT32): extent for n, extent in enumerate(leading)}
        self._inputs = set(inputs)
        _, steps = _active(_steps_to(heads, ends), inputs)
        self.active, steps = _active(steps, inputs, stabilisers(steps, heads))
        self._order = {step: n for n, step in enumerate(steps)}
        self._readers: dict[Tensor, list[GradientStep | None]] = defaultdict(list, {x: [None] for x in heads})
        for step in steps:
            for x in step.input_tensors:
                self._readers[x].append(step)
        self._served: dict[Operation, set[Tensor]] = defaultdict(set)  # the common factors that each stage reads
        self._elements: dict[Tensor, dict[Var, Expr]] = {}
        self._terms: dict[Tensor, list[Expr]] = defaultdict(list)  # of each gradient, at its element
        self._totals: dict[Tensor, Tensor] = {}
        self._segments = Segments()
        self._owners: dict[Tensor, Tensor] = {}  # of each sum, the tensor whose gradient it is a term of
        for output, head in heads.items():
            self._add(output, head)
        for step in (step for step in reversed(steps) if any(self._terms[x] for x in step.outputs)):
            if isinstance(step, CustomGradient):
                self._through_rule(step)
            elif isinstance(step, ComputeOp):
                self._through_compute(step)
            elif isinstance(step, ScanOp):
                self._through_scan(step)
            elif (updates := updates_of(step)) is not None:
                self._through_updates(step.outputs[0], updates)
            else:
                kind = type(step).__name__.removesuffix("Op").lower()
                fix = "write it with te.compute, or make it a tex.Custom with a bprop"
                raise ExpressionError(
                    f"{step.name} has no gradient, as it is {'an' if kind == 'extern' else 'a'} {kind} operation",
                    at=step.span,
                    fix=fix,
                    kind="no-gradient",
                )
        self.results = [self._stage(x) if inputs.index(x) < n else self._total(x) for n, x in enumerate(inputs)]

    def _element(self, x: Tensor) -> dict[Var, Expr]:
        """Return a variable and an extent for each dimension of the gradient of `x`."""
        if x not in self._elements:
            names = (
                [axis.name for axis in x.op.axis] if isinstance(x.op, ComputeOp) else [f"i{n}" for n in range(x.ndim)]
            )
            own = {Var(name, INT32): extent for name, extent in zip(names, x.shape, strict=True)}
            self._elements[x] = {Var(var.name, INT32): extent for var, extent in self.leading.items()} | own
        return self._elements[x]

    def _add(self, x: Tensor, grad: Tensor) -> None:
        self._terms[x].append(_as_term(grad(*self._element(x)), x))

    def _stage(self, x: Tensor) -> Tensor:
        total = reduce(operator.add, self._terms[x]) if self._terms[x] else const(0, x.dtype)
        return stage_over(self._element(x), [total.astype(x.dtype)], f"{x.name}.grad")[0]

    def _total(self, x: Tensor) -> Tensor:
        """Declare the whole gradient of `x`. A lone term needs no copy, unless a result would be another's tensor."""
        if x not in self._totals:
            alone = self._terms[x][0] if len(self._terms[x]) == 1 else None
            alone = alone.value if isinstance(alone, Cast) else alone
            is_whole = isinstance(alone, ProducerLoad) and alone.indices == tuple(self._element(x))
            made = read_tensor(alone) if isinstance(alone, ProducerLoad) and is_whole else None
            is_free = made is not None and (x not in self._inputs or self._owners.get(made) is x)
            is_alike = (
                made is not None and made.dtype is x.dtype and _are_equal(made.shape, [*self._element(x).values()])
            )
            self._totals[x] = made if made is not None and is_free and is_alike else self._stage(x)
        return self._totals[x]

    def _through_compute(self, op: ComputeOp) -> None:
        spatial = {var: Range(ZERO, extent) for var, extent in self.leading.items()} | {x.var: x.dom for x in op.axis}
        for factor in common_factors(op, self._order, self._readers, self.active):
            for value, flow in factor.flows(widened(self._total(op.output(0))(*spatial)), spatial):
                self._through_value(value, flow, spatial, {factor.tensor})
            for reader in factor.readers:
                self._served[reader].add(factor.tensor)
        wanted = self.active.intersection(op.input_tensors) - self._served[op]
        for part, result in enumerate(op.outputs):
            if not self._terms[result]:
                continue
            grad = widened(self._total(result)(*spatial))
            if not self._served[op] and (shares := as_shares(op, self._is_private)) is not None:
                self._through_value(shares.exponent, Flow(TRUE, shares.gradient(grad, spatial)), spatial)
                continue
            if (whole := op.reduction) is None:
                own = None if result.dtype in HALVES else result(*op.axis)  # a half has lost digits
                self._through_value(op.body[part], Flow(TRUE, grad), spatial, wanted, own)
                continue
            of_term, of_init = through_reduction(op, part, grad)
            where = TRUE if is_fallback(op) else whole.condition  # it stands for the quick way too
            if where is not TRUE or is_fallback(op) or not self._through_product(op, of_term, spatial, wanted):
                terms = {x.var: x.dom for x in whole.axis}
                self._through_value(whole.source[part], Flow(where, of_term), spatial | terms, wanted)
            if whole.init:
                self._through_value(whole.init[part], Flow(TRUE, of_init), spatial, wanted)

    def _is_private(self, x: Tensor, readers: Container[Operation]) -> bool:
        """Tell whether a tensor is one result of an ordinary step, whose gradient comes from these readers alone."""
        is_ordinary = x.op in self._order and x.op.num_outputs == 1 and x not in self._inputs
        return is_ordinary and all(reader in readers for reader in self._readers[x])

    def _through_product(
        self, op: ComputeOp, grad: Expr, spatial: Mapping[Var, Range], wanted: Container[Tensor]
    ) -> bool:
        """Pass on the gradient of a sum of products, if that of either operand is better summed first."""
        if (found := as_contraction(op)) is None or not found.is_sum_of_products:
            return False
        terms, operands = {x.var: x.dom for x in op.reduce_axis}, (found.left, found.right)
        domains = {var: dom for var, dom in {**spatial, **terms}.items() if var not in self.leading}
        if not any(summed := [is_summed_first(x, domains, wanted) for x in operands]):
            return False
        for operand, other, is_summed in zip(operands, operands[::-1], summed, strict=True):
            if is_summed:
                own, name = operand.variables | {*self.leading}, f"{op.name}.operand.grad"
                self._through_value(operand, *summed_first(grad * other, own, spatial, terms, name), wanted)
            else:
                self._through_value(operand, Flow(TRUE, grad * other), {**spatial, **terms}, wanted)
        return True

    def _through_scan(self, op: ScanOp) -> None:
        def pull(heads: Mapping[Tensor, Tensor], inputs: list[Tensor], ends: Container[Tensor]) -> list[Tensor]:
            return _Backward(heads, inputs, list(self.leading.values()), ends).results

        heads = {x: self._total(x) for x in op.outputs if self._terms[x]}
        for x, grad in through_scan(op, heads, self._inputs, self.active, pull):
            self._add(x, grad)
            self._owners[grad] = x

    def _through_updates(self, result: Tensor, updates: list[ScatterAdd]) -> None:
        leading = {var: Range(ZERO, extent) for var, extent in self.leading.items()}
        for domains, indices, (guard, value) in updates:
            self._through_value(value, Flow(guard, widened(self._total(result)(*leading, *indices))), leading | domains)

    def _through_value(
        self,
        value: Expr,
        flow: Flow,
        domains: Mapping[Var, Range],
        wanted: Container[Tensor] | None = None,
        result: Expr | None = None,
    ) -> None:
        """Pass on the gradient of `value` to the tensors that it reads: the `wanted` ones, or all that are active."""
        updates: dict[Tensor, list[tuple[Sequence[Expr], Flow]]] = defaultdict(list)
        sums = PartialSums(domains)
        for read, whole in flows_into_reads(value, flow, self.active if wanted is None else wanted, result).items():
            is_kept = read_tensor(read) in self._inputs or self._served[read_tensor(read).op]
            source = read if is_kept else _without_padding(read)
            x, indices = read_tensor(source), (*self.leading, *source.indices)
            element, name = self._element(x), f"{x.name}.grad"
            own, rest = sums.summed(whole, indices, element.values(), f"{name}.part")
            if (found := preimage(rest, indices, element)) is not None:
                self._terms[x].append(term := gathered(own, found, element, name))
                self._owners |= {read_tensor(term): x} if found.free and isinstance(term, ProducerLoad) else {}
            elif (along := self._segments.gathered(own, rest, indices, element, name)) is not None:
                self._terms[x].append(along)
            elif (test := picked(own, rest, indices, element, name)) is not None:
                self._terms[x].append(test)
            elif source is read and (few := along_diagonals(own, rest, indices, f"{name}.diagonals")) is not None:
                self._add(x, scattered([(few.indices, few.flow)], few.domains, [*element.values()], name))
            else:
                updates[read_tensor(read)].append(((*self.leading, *read.indices), whole))
        for x, listed in updates.items():
            self._add(x, total := scattered(listed, domains, list(self._element(x).values()), f"{x.name}.grad"))
            self._owners[total] = x

    def _through_rule(self, rule: CustomGradient) -> None:
        if not _are_equal(list(self.leading.values()), [const(1)] * len(self.leading)):
            fix = "give a head of the output's own shape"
            raise ExpressionError(f"the bprop of {rule.name} gives no whole Jacobian", fix=fix, kind="no-gradient")
        for x, grad in self._checked(rule, rule.backward(list(rule.outputs), [*map(self._plain, rule.outputs)])):
            self._terms[x].append(_as_term(grad(*list(self._element(x))[len(self.leading) :]), x))

    def _plain(self, x: Tensor) -> Tensor:
        """Return the gradient of `x` without the leading dimensions, which are 1."""
        total, zeros = self._total(x), [0] * len(self.leading)
        return compute(x.shape, lambda *i: total(*zeros, *i), total.name) if zeros else total

    def _checked(self, rule: CustomGradient, grads: object) -> Iterator[tuple[Tensor, Tensor]]:
        if not isinstance(grads, tuple | list) or len(grads) != len(rule.input_tensors):
            what = (
                f"the bprop of {rule.name} must return a tuple of {len(rule.input_tensors)} gradient(s), not {grads!r}"
            )
            raise ExpressionError(what, fix="give one for each input, as in `return (dx,)`", kind="no-gradient")
        for x, grad in zip(rule.input_tensors, grads, strict=True):
            grad = as_tensor(grad, "grad")
            if grad is not None and x in self.active:
                if not isinstance(grad, Tensor) or not _are_equal(grad.shape, x.shape):
                    what = f"the bprop of {rule.name} gives {grad!r} for {x.name}, which has the shape {x.shape}"
                    raise ExpressionError(what, fix="return a tensor of each input's shape, or None", kind="bad-shape")
                yield x, grad

"""Which stages of a sweep are only factors of the terms of sums. The bound on sums has room for their errors."""

from __future__ import annotations

from tex.autoschedule.common.graph import described
from tex.autoschedule.gpu.sweeps.kernel import Kernel
from tex.schedule.gpu.quick_math import beside_factors, factors_in, is_exponential
from tex.te.tensor import Tensor, read_tensor, reads_in
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import Add, Expr, ProducerLoad, Reduce, Rolled

_MOST_EXPONENTIALS = 2  # in a term, whose errors fit beside those of the tensor cores


def only_summed(kernel: Kernel) -> set[Tensor]:
    """Find the sums, and the stages that only those take, as factors. When unsure, a stage is left out."""
    bodies = {x: described(kernel.plan, x).expanded.body[0] for x in (*kernel.roots, *kernel.members, *kernel.inside)}

    def exponentials(value: Expr) -> int:
        factors = list(factors_in(value))
        reads = (read_tensor(x) for x in factors if isinstance(x, ProducerLoad))
        return sum(map(is_exponential, factors)) + sum(exponentials(bodies[x]) for x in reads if x in kernel.inside)

    found, exact = set[Tensor](), set(kernel.roots)
    for tensor in (*kernel.roots, *kernel.members, *reversed(kernel.inside)):
        value, others = _term_of(bodies[tensor]) if tensor in kernel.members else (bodies[tensor], [])
        is_term = tensor in kernel.members or tensor not in exact
        if is_term and not isinstance(value, Reduce) and exponentials(value) <= _MOST_EXPONENTIALS:
            found.add(tensor)
            others += [*beside_factors(value), *(x for x in factors_in(value) if not isinstance(x, ProducerLoad))]
        else:
            others.append(value)
        exact.update(read_tensor(x) for part in others for x in reads_in(part))
    return found


def _term_of(whole: Expr) -> tuple[Expr, list[Expr]]:
    """Split a sum into its term and the rest. Any other reduction stays whole."""
    if not isinstance(whole, Reduce) or plain_reducer(whole.combiner) is not Add:
        return whole, []
    return whole.source[0], [whole.condition, *whole.init, *([whole.correction] if isinstance(whole, Rolled) else [])]

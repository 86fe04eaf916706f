"""Lower an operation that is given as statements: put its stand-ins on real memory, and its threads in kernels."""

from __future__ import annotations

from tex.arith.facts import Facts
from tex.arith.simplify import normalize
from tex.dtype import no_vector_here
from tex.errors import ScheduleError
from tex.schedule.gpu.launches import gather_kernels
from tex.schedule.lower.checked_accesses import Checks, depending_on_data, with_tests
from tex.schedule.lower.stand_ins import Unknowns
from tex.schedule.lower.storage import Storage
from tex.schedule.stage import Stage
from tex.te.opaque import OpaqueOp
from tex.te.tensor import Tensor
from tex.tir.api.declared_buffer import BufferWindow, rebind
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, Var
from tex.tir.queries.memory import buffers_exposed, free_names
from tex.tir.stmt import Allocate, For, LetStmt, Stmt, rewrite_statements, statements


def lower_opaque(stage: Stage, storage: Storage, facts: Facts, checks: Checks) -> Stmt:
    op = stage.op
    assert isinstance(op, OpaqueOp)
    body = op.body if checks.trusts_data else with_tests(op.name, op.body, checks, op.span, depending_on_data(op.body))
    body = on_real_memory(body, stage, storage, facts)
    _check_sizes_are_known(body, op)
    return rewrite_statements(gather_kernels(body, op.name, op.span), _with_fixed_limits)


def on_real_memory(body: Stmt, stage: Stage, storage: Storage, facts: Facts) -> Stmt:
    op = stage.op
    assert isinstance(op, OpaqueOp)
    unknowns, exposed = Unknowns(facts), buffers_exposed(body)
    views = {}
    for stand_in, tensor in zip(
        op.input_buffers + op.output_buffers, [*op.inputs, *stage.origin_op.outputs], strict=True
    ):
        if tensor.dtype.lanes > 1:
            raise no_vector_here(tensor.dtype)
        views[stand_in] = view = _view(tensor, storage, is_input=stand_in not in op.output_buffers)
        if why := _misfit(stand_in, tensor, unknowns) or unknowns.disagreement(stand_in, view, stand_in in exposed):
            raise ScheduleError(
                f"{op.name} cannot be given {tensor.name}",
                at=op.span,
                why=why,
                fix="declare its buffer with the tensor's own dtype, shape and strides",
                kind="bad-layout",
            )
        if stand_in in exposed and storage.is_rearranged(tensor):
            why = "its code is given a pointer, and knows nothing of the new layout"
            fix = f'give it a plain copy, from s.cache_read({tensor.name}, "global", [{op.name}])'
            raise ScheduleError(
                f"{op.name} cannot be given {tensor.name}", at=op.span, why=why, fix=fix, kind="bad-layout"
            )
    return rebind(body, views, unknowns.values)


def _check_sizes_are_known(body: Stmt, op: OpaqueOp) -> None:
    known = free_names(body)
    for scope in (stmt for stmt in statements(body) if isinstance(stmt, Allocate)):
        for buffer, size in zip(scope.buffers, scope.sizes, strict=True):
            if size.reads or not all(var in known for var in size.variables):
                what = f"the size of {buffer.name} is not known when {op.name} starts"
                fix = "allocate the most that it can need"
                raise ScheduleError(what, at=buffer.span, why=f"it is `{size}`", fix=fix, kind="dynamic-extent")


def _view(tensor: Tensor, storage: Storage, is_input: bool) -> BufferWindow:
    buffer = storage.element(tensor, tensor.shape).buffer
    return BufferWindow(buffer, lambda indices: storage.element(tensor, indices).indices, is_input)


def _misfit(stand_in: Buffer, tensor: Tensor, unknowns: Unknowns) -> str:
    fits = stand_in.dtype is tensor.dtype and len(stand_in.shape) == tensor.ndim
    if fits and all(
        unknowns.agree(a, normalize(b, unknowns.facts)) for a, b in zip(stand_in.shape, tensor.shape, strict=True)
    ):
        return ""
    return f"it is {tensor.dtype}{tensor.shape}, and its buffer is declared as {stand_in}"


def _with_fixed_limits(stmt: Stmt) -> Stmt:
    """Make a loop read its limits once, whatever its body then stores."""
    if not isinstance(stmt, For):
        return stmt
    limits: dict[str, Expr] = {name: x for name, x in (("min", stmt.min), ("extent", stmt.extent)) if x.reads}
    names = {name: Var(f"{stmt.loop_var.name}.{name}", x.dtype) for name, x in limits.items()}
    fixed: Stmt = stmt.replace(**names)
    for name, var in names.items():
        fixed = LetStmt(var, limits[name], fixed)
    return fixed

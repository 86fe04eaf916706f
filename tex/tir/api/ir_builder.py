"""Write statements in order, as Python runs: `with ib.for_range(0, n) as i: B[i] = A[i]`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tex.dtype import as_dtype, promote
from tex.errors import ExpressionError, suggest
from tex.tir.api.declared_buffer import DeclaredBuffer, decl_buffer
from tex.tir.api.intrinsics import as_condition
from tex.tir.axis import IterVar
from tex.tir.buffer import checked_scope
from tex.tir.expr import Expr, ThreadVar, Var, convert
from tex.tir.indices import as_extent
from tex.tir.stmt import AttrStmt, For, ForKind, IfThenElse, LetStmt, Stmt, While, allocate, as_stmt, loop, seq

__all__ = ["BufferVar", "IRBuilder", "create"]

_KINDS = {
    "serial": ForKind.SERIAL,
    "parallel": ForKind.PARALLEL,
    "vectorize": ForKind.VECTORIZED,
    "unroll": ForKind.UNROLLED,
}

Opening = Callable[[Stmt], Stmt]  # an allocation, a name or an attribute, which covers the rest of its scope


class BufferVar:
    """A buffer whose elements can be assigned. Each assignment is a statement of the builder."""

    def __init__(self, builder: IRBuilder, buffer: DeclaredBuffer) -> None:
        self._builder, self._buffer = builder, buffer
        self.dtype, self.shape, self.element_strides = buffer.dtype, buffer.shape, buffer.element_strides
        self.access_ptr = buffer.access_ptr

    def asobject(self) -> DeclaredBuffer:
        return self._buffer

    def __getitem__(self, index: Any) -> Expr:
        return self._buffer.vload(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._builder.emit(self._buffer.vstore(index, value))

    def __iter__(self) -> Any:
        return iter(self._buffer)


class IRBuilder:
    def __init__(self) -> None:
        self._scopes: list[list[Stmt | Opening]] = [[]]

    def emit(self, stmt: Any) -> None:
        """Add a statement or a call."""
        self._scopes[-1].append(as_stmt(stmt))

    def get(self) -> Stmt:
        """Return all that was emitted. The builder is then empty."""
        if len(self._scopes) > 1:
            raise ExpressionError("get() is called inside a `with` block of the builder", fix="call it after the block")
        self._scopes.insert(0, [])
        return self._close()

    def _close(self) -> Stmt:
        rest: list[Stmt] = []
        for item in reversed(self._scopes.pop()):
            if isinstance(item, Stmt):
                rest.append(item)
            else:
                rest = [item(seq(reversed(rest)))]
        return seq(reversed(rest))

    @contextmanager
    def _scope(self, enclose: Opening, value: Any = None) -> Iterator[Any]:
        self._scopes.append([])
        try:
            yield value
        finally:
            body = self._close()
        self.emit(enclose(body))

    def new_scope(self) -> Any:
        """Open a block that limits the reach of the allocations and attributes made inside it."""
        return self._scope(lambda body: body)

    def for_range(
        self, begin: Any, end: Any, name: str = "i", dtype: object = None, kind: str = "serial", *, for_type: str = ""
    ) -> Any:
        """Open a loop, whose `kind` is "serial", "parallel", "vectorize" or "unroll", and is taken on trust."""
        if (kind := for_type or kind) not in _KINDS:
            raise ExpressionError(f"unknown kind of loop {kind!r}", fix=suggest(kind, _KINDS), kind="unknown-name")
        start, stop = (as_extent(limit, f"a limit of {name}") for limit in (begin, end))
        var = Var(str(name), as_dtype(dtype or promote(start.dtype, stop.dtype)))
        return self._scope(partial(For, var, start, stop - start, _KINDS[kind]), var)

    def while_loop(self, condition: Any) -> Any:
        """Open a loop that evaluates `condition` anew before each iteration."""
        return self._scope(partial(While, as_condition(condition)))

    def if_scope(self, cond: Any) -> Any:
        return self._scope(partial(IfThenElse, as_condition(cond)))

    def else_scope(self) -> Any:
        last = self._scopes[-1][-1] if self._scopes[-1] else None
        if not isinstance(last, IfThenElse) or last.else_case is not None:
            raise ExpressionError(
                "else_scope must come directly after an if_scope", fix="put the two `with` blocks one after the other"
            )
        self._scopes[-1].pop()
        return self._scope(partial(IfThenElse, last.condition, last.then_case))

    def let(self, var_name: str, value: Any) -> Var:
        """Evaluate `value` here, once, and name it."""
        var = Var(str(var_name), convert(value).dtype)
        if var.dtype.lanes > 1:
            raise ExpressionError(f"{var.name} cannot name a vector", fix="store it in a buffer", kind="wrong-type")
        self._scopes[-1].append(partial(LetStmt, var, convert(value)))
        return var

    def likely(self, expr: Any) -> Expr:
        return convert(expr)

    def allocate(
        self, dtype: object, shape: Any, name: str = "buf", axis_separators: object = None, scope: str | None = ""
    ) -> BufferVar:
        """Allocate uninitialized memory, for the rest of this block."""
        buffer = decl_buffer(shape, dtype, name, scope=checked_scope(scope or "global"))
        self._scopes[-1].append(partial(allocate, [buffer]))
        return BufferVar(self, buffer)

    def buffer_ptr(self, buf: DeclaredBuffer | BufferVar, shape: Any = None) -> BufferVar:
        buffer = buf.asobject() if isinstance(buf, BufferVar) else buf
        if not isinstance(buffer, DeclaredBuffer):
            fix = "inside te.extern, use the buffers that its function is given"
            raise ExpressionError(f"buffer_ptr needs a buffer, not {buf!r}", fix=fix, kind="wrong-type")
        return BufferVar(self, buffer if shape is None else decl_buffer(shape, buffer.dtype, buffer.name, buffer.data))

    def scope_attr(self, node: Any, attr_key: str, value: Any) -> None:
        """Put a note on the rest of this block. With "thread_extent", that many of the thread axis `node` run it."""
        if attr_key not in ("thread_extent", "virtual_thread"):
            self._scopes[-1].append(partial(AttrStmt, node, str(attr_key), value))
        elif isinstance(node, IterVar) and isinstance(node.var, ThreadVar):
            extent = as_extent(value, f"the extent of {node.thread_tag}")
            self._scopes[-1].append(partial(loop, node.var, extent, kind=ForKind.THREAD_BINDING))
        else:
            raise ExpressionError(
                f"{attr_key} is an attribute of a te.thread_axis, not of {node!r}",
                fix='pass one such as te.thread_axis("threadIdx.x")',
                kind="wrong-type",
            )


def create() -> IRBuilder:
    return IRBuilder()

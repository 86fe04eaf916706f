"""Read a kernel's statements, and make an operation of them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify_index
from tex.dtype import BOOL, promote
from tex.errors import ArgumentError, TexError, limited_depth, too_large
from tex.te.declare import thread_axis
from tex.te.hybrid.arithmetic import is_number
from tex.te.hybrid.expressions import LOOPS, Expressions, Row, is_scalar, is_sequence
from tex.te.hybrid.nodes import Assert, Located, fill
from tex.te.hybrid.op import HybridOp
from tex.te.hybrid.scopes import Emitter, NameScope, Scalar
from tex.te.hybrid.source import Source, not_in_language
from tex.te.tensor import Tensor
from tex.tir import expr as e
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Operand
from tex.tir.indices import as_index
from tex.tir.node import Node, rewrite
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import NOTHING, BufferStore, For, ForKind, IfThenElse, LetStmt, Stmt, seq

_KINDS = {"unroll": ForKind.UNROLLED, "parallel": ForKind.PARALLEL, "vectorize": ForKind.VECTORIZED}
_INSTEAD: dict[type, str] = {
    ast.While: "loop over a range that is long enough, with the body under an `if`",
    ast.Break: "set a flag, and put the loop's body under an `if` that tests it",
    ast.Continue: "put the rest of the loop's body under an `if`",
    ast.Return: "make `return` the function's last statement",
}
_MOST_EXPANDED = 20_000  # iterations of const_range


def declare_operation(source: Source, arguments: Mapping[str, Any]) -> HybridOp:
    return _operation(source, arguments, Statements)


def outline_operation(source: Source, arguments: Mapping[str, Any]) -> HybridOp:
    """Declare a kernel's outputs, with no loops. It is for a kernel that runs as Python, and so may `print`."""
    return _operation(source, arguments, _Outline)


@limited_depth()
def _operation(source: Source, arguments: Mapping[str, Any], reader: type[Statements]) -> HybridOp:
    emitter, inputs = Emitter(source.span(source.definition)), dict[Buffer, Tensor]()

    def stand_in(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            inputs[buffer := Buffer(name, value.dtype, tuple(value.shape), span=value.op.span)] = value
            return buffer
        if isinstance(value, Operand) and (value := value.as_expr()).reads:
            raise ArgumentError(f"{source.name} is given the element {value}", fix="pass the tensor and the index")
        return value

    given = {name: _map_leaves(value, partial(stand_in, name)) for name, value in arguments.items()}
    try:
        outputs = _checked_outputs(reader(source, emitter, ()).run(given))
    except TexError as error:  # whatever raised it, the mistake is in the line being read
        raise type(error)(error.what, at=emitter.span, why=error.why, fix=error.fix, kind=error.kind) from None
    kernel = emitter.allocated(emitter.parts, outputs)
    return HybridOp(source.name, inputs, outputs, kernel, emitter.axes, emitter.hints)


def _checked_outputs(result: Any) -> list[Buffer]:
    outputs = list(result) if is_sequence(result) else [result]
    if not outputs or not all(isinstance(x, Buffer) and x.scope == "global" for x in outputs):
        raise not_in_language(
            "a kernel must return a tensor, or a tuple of them",
            fix="store the result in an output_tensor(shape, dtype), and return that",
        )
    if len(set(outputs)) < len(outputs):
        raise not_in_language("a tensor is returned twice")
    return outputs


def _map_leaves(value: Any, f: Callable[[Any], Any]) -> Any:
    return tuple(_map_leaves(part, f) for part in value) if is_sequence(value) else f(value)


class Statements(Expressions):
    def __init__(self, source: Source, emitter: Emitter, callers: tuple[Source, ...]) -> None:
        super().__init__(source, emitter)
        self.callers = (*callers, source)
        self.skipped: set[ast.AST] = set()  # in the branches that a constant condition rules out

    def inline(self, callee: Source, arguments: Mapping[str, Any]) -> Any:
        if callee in self.callers:
            raise not_in_language(f"{callee.name} calls itself", fix="write the recursion as a loop")
        span = self.emitter.span
        result = type(self)(callee, self.emitter, self.callers).run(arguments)
        self.emitter.span = span
        return result

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """Emit the function's statements, and give what it returns. A tensor that it writes or returns is a copy."""
        definition, emitter = self.source.definition, self.emitter
        originals: dict[Buffer, Buffer] = {}

        def own(name: str, value: Any) -> Any:
            if isinstance(value, Buffer):
                originals[copy := replace(value, name=name, scope="global", span=emitter.span)] = value
                return copy
            return value.item() if is_number(value) and hasattr(value, "item") else value

        *body, last = definition.body
        self.scopes.append(NameScope(definition.body))
        with emitter.aside() as parts:
            emitter.span = self.source.span(definition)
            for name, value in arguments.items():
                self._declare(name, _map_leaves(value, partial(own, name)), definition)
            self._block(body if isinstance(last, ast.Return) else definition.body)
            emitter.span, emitter.next_name = self.source.span(last), "result"
            if not isinstance(last, ast.Return) or last.value is None:
                raise not_in_language(f"{self.source.name} does not end by returning its results")
            result = self.value(last.value)
        kept = set(buffers_written(seq(parts)))
        _map_leaves(result, lambda x: isinstance(x, Buffer) and kept.add(x))  # type: ignore[func-returns-value]
        for copy in (copy for copy in originals if copy in kept):
            emitter.storage[copy] = False
            emitter.parts.append(Located(self.source.span(definition), fill(copy, originals[copy])))
        emitter.span = self.source.span(last)
        return self._hand_back(parts, result, {x: y for x, y in originals.items() if x not in kept})

    def _hand_back(self, parts: list[Stmt], result: Any, originals: Mapping[Buffer, Buffer]) -> Any:
        def rule(node: Node) -> Node:
            is_moved = isinstance(node, BufferLoad) and node.buffer in originals
            return node.replace(buffer=originals[node.buffer]) if is_moved else node  # type: ignore[attr-defined]

        self.emitter.parts += (rewrite(part, rule) for part in parts)
        return _map_leaves(result, lambda x: rewrite(x, rule) if isinstance(x := self._not_a_row(x), Expr) else x)

    def _not_a_row(self, value: Any) -> Any:
        return self.scalar(value) if isinstance(value, Row) else value

    def _block(self, body: Sequence[ast.stmt]) -> None:
        for node in body:
            self.emitter.span, self.emitter.next_name = self.source.span(node), "result"
            self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                self._assign_all(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign_all([target], value)
            case ast.AugAssign(target, op, value):
                new = self.apply(op, self.value(target), self.value(value))
                self._assign(target, _map_leaves(new, self._kept) if is_sequence(new) else new, is_update=True)
            case ast.If():
                self._choose(node)
            case ast.For(orelse=[]):
                self._loop(node)
            case ast.Assert(test, message):
                self._assert(self.condition(test), message)
            case ast.Expr(ast.Call() as call):
                self.value(call)
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                text = "for ... else" if isinstance(node, ast.For) else ast.unparse(node).partition("\n")[0].rstrip(":")
                raise not_in_language(
                    f"`{text}` cannot stand in a kernel here",
                    fix=_INSTEAD.get(type(node), "do that outside the kernel"),
                )

    # Assignments

    def _assign_all(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        if isinstance(targets[0], ast.Name):
            self.emitter.next_name = targets[0].id
        value = self.value(node)
        if len(targets) > 1 or is_sequence(value):  # as in `a[i], a[j] = a[j], a[i]`, all is read before any is written
            value = _map_leaves(value, self._kept)
        for target in targets:
            self._assign(target, value)

    def _kept(self, value: Any) -> Any:
        if not isinstance(value := self._not_a_row(value), Expr) or not value.reads:
            return value
        scalar = self._new_scalar("value", value)
        self._store(scalar.element, value)
        return scalar.element

    def _assign(self, target: ast.expr, value: Any, is_update: bool = False) -> None:
        match target:
            case ast.Name(name):
                self._assign_name(name, self._not_a_row(value), target, is_update)
            case ast.Tuple(parts) | ast.List(parts):
                if not is_sequence(value) or len(value) != len(parts):
                    raise not_in_language(f"cannot unpack {value!r} into `{ast.unparse(target)}`")
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item)
            case ast.Subscript(owner, key) if isinstance(tensor := self.value(owner), Buffer | Row):
                self._store(self.element(tensor, self.subscript(key)), self.scalar(value))
            case _:
                what = f"cannot assign to `{ast.unparse(target)}`"
                raise not_in_language(what, fix="assign to a name, or to an element of a tensor from allocate")

    def _store(self, element: BufferLoad, value: Any) -> None:
        self.emitter.emit(BufferStore(element.buffer, e.cast(value, element.dtype), element.indices))

    def _assign_name(self, name: str, value: Any, node: ast.expr, is_update: bool) -> None:
        scope = self.binding(name)
        if scope is not None and name in scope.counters:
            raise not_in_language(f"the loop variable {name} cannot be assigned", fix="give the new value its own name")
        if scope is None or (scope is self.scopes[-1] and not isinstance(scope.names[name], Scalar)):
            return self._declare(name, value, node)
        if not isinstance(scalar := scope.names[name], Scalar):
            raise not_in_language(
                f"{name} cannot be assigned again inside a loop or an `if`",
                why="only a scalar can change as the kernel runs",
                fix="copy the elements, or use a new name",
            )
        value, dtype = self.scalar(value), scalar.element.dtype
        given = e.convert(value).dtype
        if is_number(value):
            is_narrowed = not dtype.is_float and (given.is_float or not dtype.holds(value))
        else:
            is_narrowed = promote(dtype, given) is not dtype
        if is_narrowed and not (is_update and scalar.is_typed):  # plain Python could not follow
            raise not_in_language(
                f"{name} is {dtype}, but it is given a value of {given}",
                why=f"a scalar keeps the dtype of its first assignment, at {scalar.element.buffer.span}",
                fix=f"start it as {given}(...), or convert this value with {dtype}(...)",
            )
        self._store(scalar.element, value)
        self.unset.discard(scalar)

    def _declare(self, name: str, value: Any, node: ast.expr | ast.stmt) -> None:
        block = next(scope for scope in reversed(self.scopes) if scope.body)
        if is_scalar(value) and (getattr(value, "reads", False) or self._is_assigned_later(name, node, block)):
            self.scopes[-1].names.pop(name, None)
            block.names[name] = scalar = self._new_scalar(name, value)
            self._store(scalar.element, value)
        else:
            self.scopes[-1].names[name] = value

    def _is_assigned_later(self, name: str, node: ast.expr | ast.stmt, block: NameScope) -> bool:
        stores = (x for part in block.body for x in ast.walk(part) if isinstance(x, ast.Name) and x.id == name)
        return any(
            isinstance(x.ctx, ast.Store) and (x.lineno, x.col_offset) > (node.lineno, node.col_offset)
            for x in stores
            if x not in self.skipped
        )

    def _new_scalar(self, name: str, first: Any) -> Scalar:
        buffer = Buffer(name, e.convert(first).dtype, (), "local", span=self.emitter.span)
        self.emitter.storage[buffer] = False
        return Scalar(BufferLoad(buffer, ()), is_typed=not is_number(first))

    # Conditions

    def _scalars(self) -> set[Scalar]:
        return {x for scope in self.scopes for x in scope.names.values() if isinstance(x, Scalar)}

    def _choose(self, node: ast.If) -> None:
        if isinstance(condition := self.condition(node.test), bool):
            taken, other = (node.body, node.orelse) if condition else (node.orelse, node.body)
            outer, self.skipped = self.skipped, self.skipped | {x for part in other for x in ast.walk(part)}
            self._block(taken)
            self.skipped = outer
            return
        before, branches, assigned = self._scalars() - self.unset, [], []
        for body in (node.body, node.orelse):
            self.unset = self._scalars() - before
            self.scopes.append(NameScope())
            with self.emitter.aside() as parts:
                self._block(body)
            self.scopes.pop()
            branches.append(seq(parts))
            assigned.append(self._scalars() - self.unset)
        self.unset = self._scalars() - set.intersection(*assigned)
        self.emitter.emit(IfThenElse(condition, branches[0], None if branches[1] is NOTHING else branches[1]))

    def _assert(self, condition: Expr | bool, message: ast.expr | None) -> None:
        if condition is not True:
            text = str(message.value if isinstance(message, ast.Constant) else message and ast.unparse(message))
            what = f"an assertion of {self.source.name} failed" + ("" if message is None else f": {text}")
            self.emitter.emit(Assert(e.cast(condition, BOOL), what, self.emitter.span))

    # Loops

    def _loop(self, node: ast.For) -> None:
        call = node.iter
        if not isinstance(call, ast.Call) or (kind := self.language_name(call.func)) not in LOOPS or call.keywords:
            raise not_in_language(f"cannot loop over `{ast.unparse(call)}`", fix=f"use one of {', '.join(LOOPS)}")
        args, name = [*map(self.value, call.args)], ast.unparse(node.target)
        if len(args) not in {"grid": [1], "bind": [2]}.get(kind, [1, 2]):
            usage = {"grid": "(shape)", "bind": "(tag, extent)"}.get(kind, "(stop) or (start, stop)")
            fix = "count the steps, and work out the index from the count" if len(args) == 3 else f"write {kind}{usage}"
            raise not_in_language(f"{kind} takes {usage}", fix=fix)
        if kind == "const_range":
            return self._expand(node, args)
        unset = set(self.unset)
        if kind == "grid":
            self._grid(node, args[0] if is_sequence(args[0]) else (args[0],), ())
        else:
            tag, limits = (args[0], args[1:]) if kind == "bind" else ("", args)
            with self._repeated(name, kind, limits, tag) as var:
                self._iteration(node, var)
        self.unset = unset  # the loop may not run

    def _expand(self, node: ast.For, limits: Sequence[Any]) -> None:
        steps = range(*(self.known(as_index(self.scalar(x), "a limit"), "a limit of const_range") for x in limits))
        self.emitter.expanded += len(steps)
        if self.emitter.expanded > _MOST_EXPANDED:
            raise too_large(f"const_range is expanded more than {_MOST_EXPANDED:,} times", "use range or unroll")
        for step in steps:
            with self.emitter.block() as body:
                self._iteration(node, step)
            self.emitter.emit(seq(body))

    def _grid(self, node: ast.For, shape: Sequence[Any], outer: tuple[Expr, ...]) -> None:
        if len(outer) == len(shape):
            return self._iteration(node, outer)
        names = [*map(ast.unparse, node.target.elts)] if isinstance(node.target, ast.Tuple) else []
        name = names[len(outer)] if len(outer) < len(names) else f"{ast.unparse(node.target)}{len(outer)}"
        with self._repeated(name, "range", [shape[len(outer)]], "") as var:
            self._grid(node, shape, (*outer, var))

    def _iteration(self, node: ast.For, value: Any) -> None:
        is_unpacked = isinstance(node.target, ast.Tuple) and is_sequence(value)
        targets, values = (node.target.elts, value) if is_unpacked else ([node.target], [value])  # type: ignore[attr-defined]
        names = [x.id for x in targets if isinstance(x, ast.Name)]
        if not len(names) == len(targets) == len(values):
            raise not_in_language(f"`{ast.unparse(node.target)}` does not name the variables of this loop")
        if taken := [name for name in names if self.binding(name) is not None and name != "_"]:
            raise not_in_language(f"the name {taken[0]} is in use", fix="give the loop variable a name of its own")
        self.scopes.append(NameScope(node.body, dict(zip(names, values, strict=True)), frozenset(names)))
        self._block(node.body)
        self.scopes.pop()

    @contextmanager
    def _repeated(self, name: str, kind: str, limits: Sequence[Any], tag: Any) -> Iterator[Expr]:
        """Emit a loop around what is emitted meanwhile. As in Python, its limits are read once, before it starts."""
        emitter, outside = self.emitter, self.emitter.facts
        ends = [as_index(self.scalar(x), f"a limit of {name}") for x in (0, *limits)[-2:]]
        read = {x: e.Var(f"{name}.{end}", x.dtype) for end, x in zip(("start", "stop"), ends, strict=True) if x.reads}
        start, stop = (read.get(x, x) for x in ends)
        extent = simplify_index((Poly.of(stop) - Poly.of(start)).expr(), Facts())
        axis = new_axis(name, Range(start, stop), AxisKind.REDUCE if kind == "reduce" else AxisKind.SPATIAL)
        axis.dom = Range(start, e.ZERO if (Poly.of(extent).value or 0) < 0 else extent)
        var, mark = axis.var, _KINDS.get(kind, ForKind.SERIAL)
        if kind == "bind":
            var, mark = e.ThreadVar(name, var.dtype, thread_axis(tag=tag).thread_tag), ForKind.THREAD_BINDING
        else:
            emitter.axes[var] = axis
            if self.source.marks_are_hints:
                emitter.hints.append(axis)
        for named in read.values():
            emitter.facts = emitter.facts.within(named, e.const(-(1 << 31)), e.const(1 << 32))
        emitter.facts = emitter.facts.within(var, *axis.dom)
        with emitter.block() as body:
            yield var
        emitter.facts = outside
        stmt: Stmt = For(var, *axis.dom, mark, seq(body))
        for value, named in reversed(read.items()):
            stmt = LetStmt(named, value, stmt)
        emitter.emit(stmt)


class _Outline(Statements):
    """A reader that skips the statements which cannot decide a shape."""

    def _statement(self, node: ast.stmt) -> None:
        if not isinstance(node, ast.For | ast.While | ast.Expr | ast.Assert | ast.Import | ast.ImportFrom):
            super()._statement(node)

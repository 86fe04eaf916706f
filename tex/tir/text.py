"""The text form of the IR: Python-like, with the user's names."""

from __future__ import annotations

import re
import struct
from collections.abc import Container, Iterable, Iterator
from itertools import count
from typing import NamedTuple

from tex.dtype import BOOL, FLOAT32, INT32
from tex.tir import expr as e, stmt as s
from tex.tir.buffer import Buffer
from tex.tir.external import Address, ArrayView, PackedCall
from tex.tir.function import PrimFunc
from tex.tir.gpu.instructions import CopyBox, Mma
from tex.tir.node import Node, find, rewrite_originals, show, walk
from tex.tir.queries.sharing import name_shared

ATOM = 100
_FITS_A_LINE = 60  # nodes, with every repeat counted
_LONGEST_CHOICE = 200  # characters, of an assignment whose condition stays in its line
_LONGEST_AXES = 8  # characters, that a fused loop's name spends on its parts
_PRECEDENCE = {"or": 2, "and": 3, "|": 6, "^": 7, "&": 8, "<<": 9, ">>": 9, "+": 10, "-": 10}
_PRECEDENCE |= dict.fromkeys(["==", "!=", "<", "<=", ">", ">="], 5) | dict.fromkeys(["*", "/", "//", "%"], 11)
_LOOPS = {
    s.ForKind.SERIAL: "range",
    s.ForKind.PARALLEL: "parallel",
    s.ForKind.VECTORIZED: "vectorized",
    s.ForKind.UNROLLED: "unrolled",
    s.ForKind.PIPELINED: "pipelined",
}
_THREAD_LOOPS = {"blockIdx": "blocks", "threadIdx": "threads", "vthread": "virtual_threads"}


class Text(NamedTuple):
    """An expression as written, and how tightly its outermost operator binds."""

    text: str
    precedence: int = ATOM

    def __str__(self) -> str:
        return self.text

    def above(self, precedence: int) -> str:
        """Return the text in brackets, unless it binds more tightly than `precedence`."""
        return self.text if self.precedence > precedence else f"({self.text})"


def infix(a: Text, symbol: str, b: Text, precedence: int, chains: bool = True) -> Text:
    return Text(f"{a.above(precedence - 1 if chains else precedence)} {symbol} {b.above(precedence)}", precedence)


def shortest(x: e.Const) -> str:
    """Return the shortest decimal that reads back as this float."""
    if x.dtype.bits <= 32:
        for digits in range(1, 10):
            near = float(f"{x.value:.{digits}g}")
            if abs(near) < 3.4028235677973366e38 and struct.pack("f", near) == struct.pack("f", x.value):
                return repr(near)
    return repr(x.value)


def assignment(store: s.BufferStore) -> tuple[str, e.Expr]:
    """Return a store's operator, "=" or "+=", and what stands to the right of that."""
    match store.value:
        case e.Add(old, more) if old is e.BufferLoad(store.buffer, store.indices, store.predicate):
            return "+=", more
    return "=", store.value


def short_name(name: str) -> str:
    """Shorten the name of a fused loop for print. The loop keeps its whole name, by which a pass may look it up.

    i.outer.j.outer.fused             =>    i.j.fused
    ax0.ax1.fused.ax2.fused.inner     =>    fused.inner
    """
    parts, found, splits = name.rpartition(".fused")
    if not found or splits[:1] not in ("", "."):
        return name
    axes = ".".join(dict.fromkeys(x for x in parts.split(".") if x not in ("outer", "inner", "fused")))
    return f"{axes}.fused{splits}" if 0 < len(axes) <= _LONGEST_AXES else f"fused{splits}"


def _unused(name: str, taken: Container[str]) -> str:
    return next(option for n in count() if (option := f"{name}_{n}" if n else name) not in taken)


def distinct_names(names: Iterable[str]) -> list[str]:
    """Return the names by which a signature and its messages tell parameters apart: A, A_1, A_2 ..."""
    chosen: dict[str, None] = {}
    for name in names:
        chosen[_unused(name, chosen)] = None
    return list(chosen)


def _with_names_if_long(root: e.Expr) -> e.Expr:
    sizes: dict[int, int] = {}
    for node in walk(root):
        sizes[id(node)] = 1 + sum(sizes[id(child)] for child in node.children)
        if sizes[id(node)] > _FITS_A_LINE:
            return name_shared(root)
    return root


def _repeated_index(condition: e.Expr) -> e.Expr | None:
    """Find arithmetic that a long condition would name within its line. It reads nothing, so it may stand before it."""
    own = set(walk(condition))
    values = (x for let in find(_with_names_if_long(condition), e.Let) for x in let.values)
    return next((x for x in values if x in own and not x.reads and not x.calls_out), None)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}  # of the variables and buffers in scope

    def declare(self, thing: e.Var | Buffer) -> str:
        """Give a variable or a buffer a name that nothing else in scope has."""
        self.names[thing] = _unused(short_name(thing.name), set(self.names.values()))
        return self.names[thing]

    def name(self, thing: e.Var | Buffer | e.Producer) -> str:
        return self.names.get(thing, thing.name)

    def expr(self, root: e.Expr) -> str:
        """Write an expression. Names within a line are hard to read, so only a long expression gets them."""
        return self.written_out(_with_names_if_long(root))

    def written_out(self, root: Node) -> str:
        outer, texts = dict(self.names), dict[int, Text]()
        for node in walk(root):
            if isinstance(node, e.Let):
                for name in node.names:
                    self.declare(name)
        for node in walk(root):
            texts[id(node)] = self.spell(node, [texts[id(child)] for child in node.children])
        self.names = outer
        return texts[id(root)].text

    def spell(self, node: Node, parts: list[Text]) -> Text:
        def call(name: str) -> Text:
            return Text(f"{name}({', '.join(map(str, parts))})")

        match node:
            case e.Var():
                return Text(self.name(node))
            case e.Const(dtype, value):
                number = shortest(node) if dtype.is_float else str(bool(value) if dtype is BOOL else value)
                is_plain = dtype in (BOOL, INT32, FLOAT32) or not INT32.holds(value)
                return Text(number if is_plain else f"{dtype}({number})")
            case e.Mul(_, e.Const(_, -1)):
                return Text(f"-{parts[0].above(12)}", 12)
            case e.Binary() if node.symbol in _PRECEDENCE:
                return infix(parts[0], node.symbol, parts[1], _PRECEDENCE[node.symbol], not isinstance(node, e.Compare))
            case e.Binary():
                return call(node.symbol)
            case e.Not():
                return Text(f"not {parts[0].above(5)}", 4)
            case e.Index():
                return parts[0]
            case e.Cast(dtype):
                return call(dtype)
            case e.Select() | e.Blend():
                return Text(f"{parts[1].above(1)} if {parts[0].above(1)} else {parts[2]}", 1)
            case e.StringImm(value):
                return Text(repr(value if len(value) < 40 else f"{value.strip()[:36]}..."))
            case Address(buffer):
                return Text(f"address({self.name(buffer)}[{', '.join(map(str, parts)) or '()'}])")
            case ArrayView(_, shape):
                return Text(f"array({parts[0]}, [{', '.join(map(str, parts[1 : 1 + len(shape)]))}])")
            case PackedCall(_, name):
                parts.insert(0, Text(repr(name)))
                return call("call_packed")
            case e.Call(_, name):
                return call(name)
            case e.Let(names):
                bindings = (f"{name} := {value}" for name, value in zip(parts, parts[len(names) : -1], strict=False))
                return Text(f"({', '.join(bindings)}, {parts[-1]})[-1]")
            case e.Ramp(lanes=lanes) | e.Broadcast(lanes=lanes):
                parts.append(Text(str(lanes)))
                return call(type(node).__name__.lower())
            case e.ProducerLoad(source, indices) | e.BufferLoad(source, indices):
                mask = "".join(f", where={part}" for part in parts[len(indices) :])
                return Text(f"{self.name(source)}[{', '.join(map(str, parts[: len(indices)])) or '()'}{mask}]")
            case e.Reduce(combiner, source, axis, condition, init):
                words = [*map(str, parts[: len(source)]), f"axis=[{', '.join(x.name for x in axis)}]"]
                if condition is not e.TRUE:
                    words.append(f"where={parts[len(source)]}")
                words += [f"init={part}" for part in parts[len(parts) - len(init) :]]
                return Text(f"{combiner.name}({', '.join(words)})")
        return call(type(node).__name__)

    def block(self, header: str, body: s.Stmt) -> Iterator[str]:
        yield header
        yield from (f"    {line}" for line in list(self.lines(body)) or ["pass"])

    def lines(self, stmt: s.Stmt) -> Iterator[str]:
        match stmt:
            case s.SeqStmt(parts):
                for part in parts:
                    yield from self.lines(part)
            case s.For(var, start, extent, kind, body):
                span = self.expr(extent) if start is e.ZERO else f"{self.expr(start)}, {self.expr(stmt.end)}"
                iterate = _THREAD_LOOPS.get(stmt.level) or _LOOPS[kind]
                yield from self.block(f"for {self.declare(var)} in {iterate}({span}):", body)
                del self.names[var]
            case s.While(condition, body):
                yield from self.block(f"while {self.expr(condition)}:", body)
            case s.IfThenElse(condition) if (index := _repeated_index(condition)) is not None:
                name = e.Var("t", index.dtype)
                named = rewrite_originals(stmt, lambda old, new: name if old is index else new)
                yield from self.lines(s.LetStmt(name, index, named))
            case s.IfThenElse(condition, then_case, else_case):
                yield from self.block(f"if {self.expr(condition)}:", then_case)
                if else_case is not None:
                    yield from self.block("else:", else_case)
            case s.LetStmt(var, value, body):
                self.declare(var)
                yield from self.assigned(var, "=", value)
                yield from self.lines(body)
                del self.names[var]
            case s.Allocate(buffers, _, body):
                yield from (f"{self.declare(x)} = allocate({self.layout(x)}, {x.scope!r})" for x in buffers)
                yield from self.lines(body)
                for buffer in buffers:
                    del self.names[buffer]
            case s.BufferStore(buffer, _, indices, predicate):
                yield from self.assigned(e.BufferLoad(buffer, indices, predicate), *assignment(stmt))
            case s.Evaluate(value):
                yield self.expr(value)
            case s.Prefetch(element):
                yield f"prefetch({self.expr(element)})"
            case s.AttrStmt(_, key, value, body):
                yield from self.block(f"with attribute({key!r}, {self.expr(value)}):", body)
            case s.Barrier(buffers):
                yield f"barrier()  # for {', '.join(map(self.name, buffers))}" if buffers else "barrier()"
            case s.ThreadReduce(combiner, accumulators, threads):
                values, across = ", ".join(map(self.expr, accumulators)), ", ".join(map(self.expr, threads))
                yield f"{values} = {combiner.name}({values}, across=[{across}])"
            case Mma(sums, left, right, left_ends_in_k, right_ends_in_k, _, family):
                a, b = self.name(left.buffer), self.name(right.buffer)
                product = f"{a}{'' if left_ends_in_k else '.T'}, {b}{'.T' if right_ends_in_k else ''}"
                yield f"{self.name(sums.buffer)} += {family}({product})"
            case CopyBox(to, source, offset, shape, strides, corner):
                sizes, steps, place = (", ".join(map(self.expr, x)) for x in (shape, strides, corner))
                view = f"view({self.name(source.buffer)}, {self.expr(offset)}, shape=[{sizes}], strides=[{steps}])"
                yield f"{self.name(to.buffer)} = copy_box({view}, corner=[{place}])"
            case s.Instruction():
                operands = (x for field in stmt.fields() for x in (field if isinstance(field, tuple) else [field]))
                words = (self.expr(x) if isinstance(x, e.Expr) else repr(x) for x in operands)
                yield f"{re.sub('(?<=.)(?=[A-Z])', '_', type(stmt).__name__).lower()}({', '.join(words)})"
            case s.Launch(function, args, sizes):
                yield f"launch({function}, [{', '.join(map(self.expr, sizes))}])({', '.join(map(self.name, args))})"

    def assigned(self, target: e.Expr, symbol: str, value: e.Expr) -> Iterator[str]:
        """Write an assignment, after a line for each thing that it uses more than once."""
        indices = [child for child in target.children if isinstance(child, e.Expr)]
        parts, outer = name_shared(e.Call(value.dtype, "tuple", (*indices, value))), dict(self.names)
        if isinstance(parts, e.Let):
            for name, part in zip(parts.names, parts.values, strict=True):
                yield f"{self.declare(name)} = {self.written_out(part)}"
            parts = parts.body
        supply = iter(parts.children)
        head, (right,) = f"{self.written_out(target.map(lambda _: next(supply)))} {symbol}", supply
        if len(line := f"{head} {self.written_out(right)}") > _LONGEST_CHOICE and isinstance(right, e.Select):
            condition, yes, no = (self.written_out(x) for x in right.children)
            yes, condition = (f"({x})" if " if " in x else x for x in (yes, condition))
            yield from (f"{head} (", f"    {yes}", f"    if {condition}", f"    else {no}", ")")
        else:
            yield line
        self.names = outer

    def layout(self, buffer: Buffer) -> str:
        return f"{buffer.dtype}[{', '.join(map(self.expr, buffer.shape)) or '()'}]"

    def signature(self, function: PrimFunc) -> str:
        parts = [part for x in function.params for part in (x.shape if isinstance(x, Buffer) else [x])]
        for thing in dict.fromkeys([*function.params, *(var for part in parts for var in find(part, e.Var))]):
            self.declare(thing)
        params = (f"{self.name(x)}: {self.layout(x) if isinstance(x, Buffer) else x.dtype}" for x in function.params)
        return f"{function.name}({', '.join(params)})"


def signature(function: PrimFunc) -> str:
    return _Printer().signature(function)


@show.register
def _show_expr(node: e.Expr) -> str:
    return _Printer().expr(node)


@show.register
def _show_stmt(node: s.Stmt) -> str:
    return "\n".join(_Printer().lines(node))


@show.register
def _show_function(function: PrimFunc) -> str:
    printer = _Printer()
    return "\n".join(printer.block(f"def {printer.signature(function)}:", function.body))

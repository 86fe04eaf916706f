"""A graph of tensors as plain data, which JSON can hold.

    Y = compute((4,), lambda i: X[i] * X[i])     0 ["AxisVar", "i", "int32"]       5 ["ProducerLoad", 4, [0]]
                                                 1 ["IntImm", "int32", 4]          6 ["Mul", 5, 5]
                                                 …                                 …

Each item is a kind with its fields, and refers to earlier items by their places. `_KINDS` is the whole format. It has
no place for code: neither C, nor the name of a function that is not built in, nor a gradient's rule in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

from tex.dtype import BOOL, as_dtype
from tex.errors import ArgumentError, ExpressionError, TexError, user_line
from tex.te.autodiff.rules import CustomGradient
from tex.te.hybrid.nodes import Assert, Fill, Located
from tex.te.hybrid.op import HybridOp
from tex.te.recurrence import ScanOp, scan
from tex.te.stops import stops_gradient
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tex.tir import expr as e, stmt as s
from tex.tir.api.rules import BUILT_IN
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.buffer import Buffer, checked_scope
from tex.tir.expr import CommReducer, Expr, Var
from tex.tir.node import Recursion, descend

FORMAT = 1

_FUNCTIONS = BUILT_IN | {"rsqrt", "sigmoid", "exp10"}


class NotStorable(Exception):
    """A graph holds what the format has no place for, which the message names."""


class _Kind(NamedTuple):
    cls: type
    types: Sequence[str]  # of the fields. "X*" is a list of X, and "X?" may be null
    fields: Callable[[Any], Sequence[Any]]
    make: Callable[..., Any]


def _node(cls: Any, types: str, make: Callable[..., Any] | None = None) -> _Kind:
    return _Kind(cls, types.split(), cls.fields, make or cls)


def _record(cls: type, fields: str, make: Callable[..., Any]) -> _Kind:
    names, types = zip(*(x.split(":") for x in fields.split()), strict=True)
    return _Kind(cls, types, attrgetter(*names), make)


def _check(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _are_integers(indices: Sequence[Expr]) -> bool:
    return not any(x.dtype.is_float for x in indices)


def _load(cls: type[Expr]) -> Callable[..., Expr]:
    def make(source: Tensor | Buffer, indices: Sequence[Expr], *rest: Any) -> Expr:
        _check(len(indices) == len(source.shape) and _are_integers(indices), f"a read does not fit {source.name}")
        return cls(source, indices, *rest)  # type: ignore[call-arg]

    return make


def _store(buffer: Buffer, value: Expr, indices: tuple[Expr, ...], predicate: Expr | None) -> s.Stmt:
    _check(len(indices) == len(buffer.shape) and _are_integers(indices), f"a store does not fit {buffer.name}")
    return s.BufferStore(buffer, value, indices, predicate)


def _call(dtype: Any, name: str, args: tuple[Expr, ...]) -> Expr:
    _check(name in _FUNCTIONS and args, f"there is no function {name!r}")
    return e.Call(dtype, name, args)


def _reduce(*fields: Any) -> Expr:
    x = e.Reduce(*fields)
    counts = {len(part) for part in (x.source, x.init or x.source, x.combiner.result)}
    _check(len(counts) == 1 and x.value_index >= 0 and x.condition.dtype is BOOL, "a reduction's parts do not fit")
    return x


def _reducer(name: str, *parts: tuple[Any, ...]) -> CommReducer:
    _check(len({*map(len, parts)}) == 1, f"the parts of {name} do not fit")
    return CommReducer(name, *parts)


def _placeholder(name: str, shape: Sequence[Expr], dtype: Any) -> Operation:
    _check(_are_integers(shape), f"the shape of {name} is not whole")
    return PlaceholderOp(name, shape, dtype)


def _compute_fields(op: ComputeOp) -> Sequence[Any]:
    gradient = "stopped" if stops_gradient(op) else "lost" if "gradient" in op.attrs else "derived"
    return op.name, op.axis, op.body, op.tag, gradient


def _compute(name: str, axis: Sequence[IterVar], body: Sequence[Expr], tag: str, gradient: str) -> Operation:
    def refuse(*_: object) -> NoReturn:
        what = f"{name} has no gradient in a stored graph"
        why, fix = "its rule is a Python function", "train the model from its source, or let tex derive the gradient"
        raise ExpressionError(what, why=why, fix=fix, kind="no-gradient")

    _check(
        not any(isinstance(n := x.dom.extent, e.IntImm) and n.value < 0 for x in axis), f"{name} has a negative extent"
    )
    op = ComputeOp(name, axis, body, tag, {"stopped": {"stops_gradient": True}, "lost": {}, "derived": {}}[gradient])
    if gradient == "lost":
        op.attrs["gradient"] = CustomGradient(name, op.input_tensors, refuse, [*op.outputs])
    return op


def _scan(name: str, *parts: Sequence[Tensor]) -> Operation:
    made: Any = scan(*parts, name=name)
    return (made if isinstance(made, Tensor) else made[0]).op


def _hybrid_fields(op: HybridOp) -> Sequence[Any]:
    return op.name, op.input_buffers, op.inputs, op.output_buffers, op.kernel, [*op.loops], [*op.hints]


def _hybrid(name: str, buffers: Any, inputs: Any, outputs: Any, kernel: s.Stmt, axes: Any, hints: Any) -> Operation:
    tensors = dict(zip(buffers, inputs, strict=True))
    _check(all((x.dtype, len(x.shape)) == (y.dtype, y.ndim) for x, y in tensors.items()), f"{name}'s inputs do not fit")
    return HybridOp(name, tensors, outputs, kernel, {x.var: x for x in axes}, hints)


_BINARY = (
    "Add Sub Mul Div Mod FloorDiv FloorMod Min Max BitAnd BitOr BitXor ShiftLeft ShiftRight EQ NE LT LE GT GE And Or"
)
_KINDS = {
    kind.cls.__name__: kind
    for kind in (
        *(_node(cls, "text dtype") for cls in (Var, e.SizeVar, e.AxisVar)),
        *(_node(cls, "text dtype int") for cls in (e.HintedSize, e.ProvisionalSize)),
        *(_node(getattr(e, name), "Expr Expr") for name in _BINARY.split()),
        *(_node(cls, "dtype Expr") for cls in (e.Cast, e.Index)),
        *(_node(cls, "Expr Expr Expr") for cls in (e.Select, e.Blend)),
        _node(e.IntImm, "dtype int", lambda dtype, value: e.const(value, dtype)),
        _node(e.FloatImm, "dtype float", lambda dtype, value: e.const(value, dtype)),
        _node(e.Not, "Expr"),
        _node(e.Call, "dtype text Expr*", _call),
        _node(e.Let, "Var* Expr* Expr"),
        _node(e.ProducerLoad, "Tensor Expr*", _load(e.ProducerLoad)),
        _node(e.BufferLoad, "Buffer Expr* Expr?", _load(e.BufferLoad)),
        _node(e.Reduce, "CommReducer Expr* IterVar* Expr Expr* int", _reduce),
        _node(s.For, "Var Expr Expr loop Stmt"),
        _node(s.While, "Expr Stmt"),
        _node(s.BufferStore, "Buffer Expr Expr* Expr?", _store),
        _node(s.IfThenElse, "Expr Stmt Stmt?"),
        _node(s.SeqStmt, "Stmt*", lambda parts: s.SeqStmt(parts) if parts else s.NOTHING),
        _node(s.LetStmt, "Var Expr Stmt"),
        _node(s.Allocate, "Buffer* Expr* Stmt", lambda buffers, _, body: s.allocate(buffers, body)),
        _node(s.Evaluate, "Expr"),
        _node(Located, "line Stmt"),
        _node(Assert, "Expr text line"),
        _node(Fill, "BufferStore"),
        _record(CommReducer, "name:text lhs:Var* rhs:Var* result:Expr* identity_element:Expr*", _reducer),
        _record(
            IterVar,
            "dom.min:Expr dom.extent:Expr var:Var kind:axis",
            lambda start, extent, var, kind: IterVar(Range(start, extent), var, kind),
        ),
        _record(Buffer, "name:text dtype:dtype shape:Expr* scope:scope", Buffer),
        _record(Tensor, "op:Operation value_index:int", Operation.output),
        _record(PlaceholderOp, "name:text shape:Expr* dtype:dtype", _placeholder),
        _record(ScanOp, "name:text init:Tensor* update:Tensor* state_placeholder:Tensor*", _scan),
        _Kind(ComputeOp, ["text", "IterVar*", "Expr*", "text", "text"], _compute_fields, _compute),
        _Kind(
            HybridOp, ["text", "Buffer*", "Tensor*", "Buffer*", "Stmt", "IterVar*", "IterVar*"], _hybrid_fields, _hybrid
        ),
    )
}
_ITEMS: dict[str, Any] = {x.__name__: x for x in (Expr, Var, s.Stmt, s.BufferStore, Buffer, Tensor, Operation)}
_ITEMS |= {"IterVar": IterVar, "CommReducer": CommReducer, "Input": Tensor | Var}

# For each type of field that is no item: its type in JSON, the way there, and the way back.
_PLAIN: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "text": (str, str, str),
    "int": (int, int, int),
    "float": (str, lambda x: repr(float(x)), float),  # as JSON has no infinity
    "dtype": (str, str, as_dtype),
    "scope": (str, str, checked_scope),
    "axis": (str, attrgetter("value"), AxisKind),
    "loop": (int, int, s.ForKind),
    "line": (int, lambda _: 0, lambda _: user_line()),  # so a program may move
}
_PARTS = {"inputs": "Input*", "outputs": "Tensor*", "conditions": "Expr*"}


class StoredGraph(NamedTuple):
    inputs: Sequence[Tensor | Var]
    outputs: Sequence[Tensor]
    conditions: Sequence[Expr] = ()  # on its sizes

    def description(self) -> dict[str, Any]:
        """Describe it in the same words in any process, or raise `NotStorable`."""
        found = _Writer([]).described(self)[1]
        # The compiler orders terms by the age of their variables, so these come first, and in that order.
        return _Writer(sorted((x for x in found if isinstance(x, Var)), key=attrgetter("serial"))).described(self)[0]

    @staticmethod
    def from_description(description: Any, sizes: Mapping[str, int] | None = None) -> StoredGraph:
        """Declare the graph again, with numbers for those of its provisional `sizes` that are named."""
        try:
            if (version := description["format"]) != FORMAT:
                raise ValueError(f"it has the format {version!r}, and this tex knows only {FORMAT}")
            reader = _Reader(description["items"], sizes or {})
            graph = StoredGraph(*(reader.field(own, description[name]) for name, own in _PARTS.items()))
            _check(graph.outputs, "it has no output")
            _check(all(isinstance(x, Var) or type(x.op) is PlaceholderOp for x in graph.inputs), "an input is computed")
        except (LookupError, TypeError, ValueError, ArithmeticError, TexError) as error:
            raise damaged(error.what if isinstance(error, TexError) else str(error)) from None
        return graph


def damaged(why: str) -> ArgumentError:
    fix = "export the model again, with this version of tex"
    return ArgumentError("cannot read the stored graph of an operator", why=why, fix=fix, kind="bad-file")


class _Writer:
    def __init__(self, first: Sequence[object]) -> None:
        self._items: list[list[Any]] = []
        self._written: list[object] = []
        self._places: dict[int, int] = {}
        descend(self._field("Var*", first))

    def described(self, graph: StoredGraph) -> tuple[dict[str, Any], list[object]]:
        parts = {name: descend(self._field(own, getattr(graph, name))) for name, own in _PARTS.items()}
        return {"format": FORMAT, "items": self._items, **parts}, self._written

    def _field(self, own: str, value: Any) -> Recursion[Any]:
        if own.endswith("*"):
            parts = []
            for part in value:
                parts.append((yield self._field(own[:-1], part)))
            return parts
        if own in _PLAIN or value is None:
            return None if value is None else _PLAIN[own][1](value)
        if id(value) not in self._places:
            kind, item = _kind_of(value), [type(value).__name__]
            for field in zip(kind.types, kind.fields(value), strict=True):
                item.append((yield self._field(*field)))
            self._places[id(value)] = len(self._items)
            self._items.append(item)
            self._written.append(value)
        return self._places[id(value)]


def _kind_of(x: Any) -> _Kind:
    if isinstance(x, Operation) and x.imported_code:
        raise NotStorable(f"the C code that {x.name} imports")
    if isinstance(x, e.Call) and (type(x) is not e.Call or x.name not in _FUNCTIONS):
        raise NotStorable(f"the call of {x.name}")
    kind = _KINDS.get(type(x).__name__)
    if not kind or kind.cls is not type(x) or (isinstance(x, Expr) and x.dtype.lanes > 1):
        raise NotStorable(f"the statements of {x.name}" if isinstance(x, Operation) else f"a {type(x).__name__}")
    return kind


class _Reader:
    def __init__(self, items: Any, sizes: Mapping[str, int]) -> None:
        self._made: list[Any] = []
        for name, *fields in items:
            _check(name in _KINDS and len(fields) == len(_KINDS[name].types), f"there is no such item as this {name!r}")
            made = _KINDS[name].make(*map(self.field, _KINDS[name].types, fields))
            if isinstance(made, e.ProvisionalSize) and made.name in sizes:
                made = e.const(sizes[made.name], made.dtype)
            self._made.append(e.fold(made) if sizes and isinstance(made, Expr) else made)

    def field(self, own: str, value: Any) -> Any:
        if own.endswith("*"):
            _check(type(value) is list, f"{value!r} is no list")
            return tuple(self.field(own[:-1], x) for x in value)
        if own.endswith("?"):
            return None if value is None else self.field(own[:-1], value)
        if own in _PLAIN:
            _check(type(value) is _PLAIN[own][0], f"{value!r} is no {own}")
            return _PLAIN[own][2](value)
        is_known = type(value) is int and 0 <= value < len(self._made)
        _check(is_known and isinstance(self._made[value], _ITEMS[own]), f"item {value!r} is no {own}")
        return self._made[value]

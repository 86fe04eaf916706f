"""Functions, and the module that `tex.lower` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

from tex.base.foreign_code import Import
from tex.base.notebook_hooks import notebook_hook, show
from tex.errors import ArgumentError, Span, TexError
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, Var
from tex.tir.node import show as text_of
from tex.tir.stmt import Stmt


class ArgumentExtent(Var):
    """An extent of the array that a call is given."""

    position: int
    dimension: int


class ArgumentStride(ArgumentExtent):
    """A stride of that array, in elements."""


class Requirement(NamedTuple):
    """A condition that a call checks before any loop runs."""

    condition: Expr
    message: tuple[str | Expr, ...]  # text, and integers to be shown with their values at the call
    advice: str = ""  # how to fix it, unless an argument simply lacks its declared shape
    at: Span | None = None  # the declaration to blame, if not the call


@dataclass(frozen=True, eq=False, repr=False)
class PrimFunc:
    name: str
    params: tuple[Buffer | Var, ...]
    body: Stmt
    # The sizes that are not parameters, each in terms of the arguments and of those before it.
    sizes: Mapping[Var, Expr] = field(default_factory=dict)
    requirements: tuple[Requirement, ...] = ()
    # For an input that may be the very same array as an output, that output.
    in_place: Mapping[Buffer, Buffer] = field(default_factory=dict)
    # Why it must not be built. `lower` draws an illegal schedule all the same.
    problems: tuple[TexError, ...] = ()
    # Other people's code, which is linked with this function's.
    imports: tuple[Import, ...] = ()
    # And that which goes into the source of its loops, where the compiler can inline it.
    included: tuple[str, ...] = ()
    # By the number of each Fault in the body, what it means and its line.
    fault_sites: tuple[tuple[str, Span], ...] = ()
    # For a root stage's name and each tag of its kernel, the line that bound the longest loop.
    bound_at: Mapping[str, Mapping[str, Span]] = field(default_factory=dict)
    # The root stages that are to be told apart as it runs: by marks, and by the names of their kernels.
    marked: tuple[str, ...] = ()
    # Whether its callers pass only contiguous arrays, so that it needs no version for others.
    is_compact: bool = False
    # For users' own passes to read.
    notes: Mapping[str, Any] = field(default_factory=dict)
    # The tensors and variables that the parameters stand for.
    declared: tuple[object, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the tensors out of a copy, since their graph may be deep, and hold anything."""
        return vars(self) | {"declared": ()}

    @property
    def attrs(self) -> dict[str, Any]:
        return {"global_symbol": self.name, **self.notes}

    def with_attr(self, attr_key: str, attr_value: Any) -> PrimFunc:
        """Make a copy with one more note. The note "global_symbol" is the function's name."""
        if attr_key == "global_symbol":
            return replace(self, name=str(attr_value))
        return replace(self, notes={**self.notes, attr_key: attr_value})

    @property
    def buffer_map(self) -> dict[Buffer, Buffer]:
        """The buffer behind each parameter that has one. In TVM the parameter is a handle; here it is the buffer."""
        return {param: param for param in self.params if isinstance(param, Buffer)}

    @property
    def assumptions(self) -> list[Expr]:
        """What the requirements say of the sizes, which the body may take for granted."""
        conditions = (requirement.condition for requirement in self.requirements)
        return [x for x in conditions if not any(isinstance(var, ArgumentExtent) for var in x.variables)]

    def with_body(self, body: Stmt, span: object = None) -> PrimFunc:
        return replace(self, body=body)

    def as_function(self) -> PrimFunc:
        return self

    def definition(self, name: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return text_of(self)

    def script(self, **styles: object) -> str:
        return repr(self)

    def show(self, **styles: object) -> None:
        show(self)

    _repr_html_ = notebook_hook("code:source_html")


class FunctionLike(Protocol):
    """What a module takes: a PrimFunc, or an expression of Relay's."""

    def as_function(self) -> Any:
        """Return the function to keep, which has a `name`, and whose text in a module is `definition(name)`."""


class IRModule(Mapping[str, PrimFunc]):
    """What `tex.lower` returns: functions by name, which print as loops.

    Relay keeps its own kind here too, and reads them through `functions`.
    """

    def __init__(self, functions: Mapping[str, FunctionLike] | None = None) -> None:
        self.functions: dict[str, Any] = {}
        self.update(functions or {})

    @property
    def body(self) -> Stmt:
        """The body of the module's only function."""
        if len(self) != 1:
            raise ArgumentError(f"the module has {len(self)} functions", fix='choose one, as in module["main"].body')
        return next(iter(self.values())).body

    def update(self, other: Mapping[str, FunctionLike]) -> None:
        for name, function in other.items():
            self[name] = function

    def __setitem__(self, name: str, function: FunctionLike) -> None:
        self.functions[name] = _as_function(function)

    def __getitem__(self, name: str) -> PrimFunc:
        function: PrimFunc = self.functions[name]
        return function

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    def __repr__(self) -> str:
        return "\n\n".join(function.definition(name) for name, function in self.items())

    def script(self, **styles: object) -> str:
        return repr(self)

    def show(self, **styles: object) -> None:
        show(self)

    _repr_html_ = notebook_hook("code:source_html")

    def astext(self, show_meta_data: bool = True) -> str:
        return repr(self)

    @classmethod
    def from_expr(cls, expr: FunctionLike) -> Self:
        function = _as_function(expr)
        return cls({function.name: function})


def _as_function(x: FunctionLike) -> Any:
    if not hasattr(x, "as_function"):
        raise ArgumentError(
            f"a module holds lowered functions or those of Relay, not {type(x).__name__}",
            fix='pass tex.lower(s, args)["main"], or a relay.Function',
        )
    return x.as_function()

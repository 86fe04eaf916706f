"""The ways to define an operator. Each turns a call into a graph with sizes."""

from __future__ import annotations

import inspect
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from tex.dtype import DType
from tex.errors import ArgumentError, EinsteinError
from tex.frontend.captured.watch import Watch
from tex.frontend.einstein import syntax
from tex.frontend.einstein.blend import BlendText
from tex.frontend.einstein.declarations import Declared
from tex.frontend.einstein.parser import parse
from tex.frontend.einstein.program import EinsteinProgram, einstein
from tex.frontend.einstein.ranges import infer_extents
from tex.frontend.einstein.statements import declare_stages
from tex.frontend.einstein.text import plain
from tex.frontend.einstein.wrapper import is_wrapper
from tex.frontend.operators.calls import CallSpec, TensorSpec
from tex.frontend.operators.graphs import Declaring, OperatorGraph, SizedGraph
from tex.graph.jit import Jitted
from tex.schedule.schedule import Schedule
from tex.te.declare import as_tensor, compute, placeholder
from tex.te.recurrence import ScanOp
from tex.te.tensor import PlaceholderOp, Tensor, producers_first
from tex.tir.expr import Expr, Var, const
from tex.tir.indices import as_list
from tex.tir.symbolic import AS_AN_ARGUMENT

_OF_A_METHOD = f". An operator gets no self, so define it outside the class; {AS_AN_ARGUMENT}"


class Definition(ABC):
    name = "op"
    takes_scalars_as_vectors = False  # as an einstein text does, in which no tensor has fewer than one dimension
    sources: tuple[object, ...] = ()  # the user's code that it runs

    input_names: Sequence[str] = ()  # of its first arguments
    may_vary = False  # whether `graph` may get variables for sizes
    dtypes: Sequence[DType] | None = None  # of its tensors, if it takes no others

    @abstractmethod
    def kernel(self, call: CallSpec) -> SizedGraph: ...

    def graph(self, call: CallSpec) -> OperatorGraph:
        return self.kernel(call).graph


def as_definition(source: Any, args: Any = None, around: Declaring = nullcontext) -> Definition:
    """Recognise how an operator is defined. `args` are a schedule's arguments, or the names of a text's inputs.

    A function of tensors runs inside the context that `around` makes.
    """
    match source, args:
        case (Definition(), None):
            return source
        case (Schedule(), _):
            return Fixed(_scheduled(source, args))
        case ([Schedule(), own], None):
            return Fixed(_scheduled(source[0], own))
        case (Jitted(), None):
            graph = OperatorGraph(source.inputs, source.outputs)
            graph.modules[str(source.target)], graph.may_add_outputs = source.module, False
            return Fixed(graph)
        case (EinsteinProgram(), None):
            return Fixed(OperatorGraph(source.inputs, source.outputs), takes_scalars_as_vectors=True)
        case (str(), _):
            return as_definition(einstein(source), args) if is_wrapper(source) else Einstein(source, args)
        case (_, None) if callable(source) and not isinstance(source, Tensor):
            function = PythonFunction(source, around)
            return function if function.takes_arguments else Recipe(source, function.name)
    fix = "give a function of te.Tensors, an einstein text or program, what tex.jit returns, or a schedule and its args"
    given = repr(source) if args is None else f"{source!r} and {args!r}"
    raise ArgumentError(f"cannot make an operator of {given}", fix=fix)


def _has_schedule(made: Any) -> bool:
    return isinstance(made, list | tuple) and len(made) == 2 and isinstance(made[0], Schedule)


def _scheduled(schedule: Schedule, args: Any, inputs: Sequence[Tensor] | None = None) -> OperatorGraph:
    if not isinstance(args, list | tuple) or not all(isinstance(x, Tensor | Var) for x in args):
        what = f"a schedule needs the list of its tensors and variables, not {args!r}"
        raise ArgumentError(what, fix="give what tex.build takes, as in op(s, [A, B, C])")
    own = [x for x in args if isinstance(x, Var) or isinstance(x.op, PlaceholderOp)]
    if not (outputs := [x for x in args if isinstance(x, Tensor) and not isinstance(x.op, PlaceholderOp)]):
        raise ArgumentError(f"there is no computed tensor among {args!r}", fix="list the outputs too")
    for x in args:
        if isinstance(x, Tensor) and (x.dtype.lanes > 1 or schedule.layout_of(x) is not None):
            raise ArgumentError(
                f"{x.name} has vectors or a layout of its own, unlike a framework's",
                fix="declare it with a scalar dtype, and without transform_layout",
                kind="bad-layout",
            )
    return OperatorGraph(own if inputs is None else inputs, outputs, schedule)


def _by_name(owner: str, names: Sequence[str], call: CallSpec) -> dict[str, Any]:
    """Pair each name with its spec or its constant, in the order of the call."""
    args, named = call.arguments(names, lambda _, spec: spec)
    given = dict(zip(names, args, strict=False)) | named
    if len(args) + len(named) != len(names) or given.keys() != set(names):
        actual = f"{len(args)} value(s)" + "".join(f" and {name}=" for name in named)
        raise ArgumentError(
            f"{owner} takes {', '.join(names)}, but it was given {actual}",
            fix="give each of those once, by position or by name",
            kind="argument-mismatch",
        )
    return given


class PythonFunction(Definition):
    """A function of tensors, called anew for each signature on placeholders that are named after its parameters."""

    may_vary = True

    def __init__(self, function: Callable[..., Any], around: Declaring) -> None:
        self._function, self.sources, self._around = function, (function,), around
        self.name = str(getattr(function, "__name__", getattr(function, "name", self.name))).strip("<>")
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # as some functions that are written in C have none
            self._signature = inspect.signature(lambda *args, **named: None)
        parameters = self._signature.parameters.values()
        self.input_names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self.takes_arguments = any(x.default is x.empty or x.default is None for x in parameters)

    def kernel(self, call: CallSpec) -> SizedGraph:
        inputs: list[Tensor] = []

        def declared(name: str, spec: TensorSpec) -> Tensor:
            inputs.append(placeholder(*spec, name))
            return inputs[-1]

        args, named = call.arguments(self.input_names, declared)
        try:
            self._signature.bind(*args, **named)
        except TypeError as error:
            what = f"the arguments do not fit {self.name}{self._signature}"
            fix = "pass one value for each of its parameters" + (_OF_A_METHOD if self._is_unbound_method else "")
            raise ArgumentError(what, why=str(error), fix=fix, kind="argument-mismatch") from None
        with call.target, self._around():
            made = self._function(*args, **named)
        graph = (
            _scheduled(made[0], made[1], inputs)
            if _has_schedule(made)
            else OperatorGraph(inputs, self._outputs(made, inputs))
        )
        return SizedGraph(graph, {}, call.specs, call.target)

    @property
    def _is_unbound_method(self) -> bool:
        owner = self._function.__qualname__.rpartition(".")[0] if inspect.isfunction(self._function) else ""
        return bool(owner) and not owner.endswith(">") and self.name != "lambda"

    def _outputs(self, made: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not (parts := as_list(made)) or not all(isinstance(x, Tensor | Expr) for x in parts):
            what = f"{self.name} must return te.Tensors, or a schedule and its args, not {made!r}"
            raise ArgumentError(what, fix="return the result of te.compute", kind="wrong-type")
        outputs = [*map(as_tensor, parts)]
        ops = producers_first(x.op for x in outputs)
        known = {*inputs, *(x for op in ops if isinstance(op, ScanOp) for x in op.state_placeholder)}
        for op in (x for x in ops if isinstance(x, PlaceholderOp) and x.output(0) not in known):
            what = f"{self.name} reads the placeholder {op.name}, to which no call gives values"
            raise ArgumentError(what, at=op.span, fix=AS_AN_ARGUMENT, kind="missing-argument")
        return outputs


class Fixed(Definition):
    """One graph, and so one build for all the sizes that its variables allow."""

    def __init__(self, graph: OperatorGraph, takes_scalars_as_vectors: bool = False) -> None:
        self._graph, self.name, self.takes_scalars_as_vectors = graph, graph.outputs[-1].name, takes_scalars_as_vectors
        self.dtypes = [x.dtype for x in graph.tensors]

    def kernel(self, call: CallSpec) -> SizedGraph:
        inputs = self._graph.inputs
        given, named = call.arguments([], lambda _, spec: spec)
        if named or len(given) != len(inputs):
            what = f"{self.name} takes {len(inputs)} value(s) by position: {', '.join(x.name for x in inputs)}"
            raise ArgumentError(
                what,
                why=f"it was given {len(given) + len(named)}",
                fix="pass exactly those, in that order and without names",
                kind="argument-mismatch",
            )
        for x, value in zip(inputs, given, strict=True):
            if isinstance(x, Var):
                wanted, fits = f"a number of type {x.dtype}", isinstance(value, _number_for(x))
            else:
                wanted = f"a tensor of {x.dtype}{x.shape}"
                fits = isinstance(value, TensorSpec) and (len(value.shape), value.dtype) == (x.ndim, x.dtype)
            if not fits:
                raise ArgumentError(
                    f"{x.name} must be {wanted}, not {_shown(value)}",
                    fix="convert or reshape it, or check the order of the arguments",
                    kind="argument-mismatch",
                )
        scalars = {x: value for x, value in zip(inputs, given, strict=True) if isinstance(x, Var)}
        reals = [x for x, value in scalars.items() if isinstance(value, float)]

        def scalars_for(floats: Sequence[float]) -> dict[Var, Any]:
            return scalars | dict(zip(reals, floats, strict=True))

        return SizedGraph(self._graph, scalars, call.specs, call.target, scalars_for=scalars_for)


class Recipe(Definition):
    """A function of nothing that returns a schedule and its args. It is called again if what it captures changes."""

    def __init__(self, function: Callable[[], Any], name: str) -> None:
        self._function, self.sources, self._own_name = function, (function,), name
        self._make()
        self.name, self.dtypes = self._fixed.name, self._fixed.dtypes

    def _make(self) -> None:
        if not _has_schedule(made := self._function()):
            what = f"{self._own_name} takes no tensors, so it must return a schedule and its args, not {made!r}"
            raise ArgumentError(what, fix="end it with `return s, [A, B, C]`, or give it tensors as parameters")
        self._fixed, self._watch = Fixed(_scheduled(*made)), Watch(self.sources)

    def kernel(self, call: CallSpec) -> SizedGraph:
        if not self._watch.holds():
            self._make()
        return self._fixed.kernel(call)


def _number_for(var: Var) -> type:
    return numbers.Real if var.dtype.is_float else numbers.Integral


def _shown(value: Any) -> str:
    return f"a tensor of {value.dtype}{list(value.shape)}" if isinstance(value, TensorSpec) else repr(value)


class Einstein(Definition):
    """A text, whose inputs take their shapes from each call. Its outputs are in the order of their names."""

    takes_scalars_as_vectors = may_vary = True

    def __init__(self, text: str, names: Any = None, extra_outputs: Sequence[str] = ()) -> None:
        self._text, self._extra_outputs, self._statements = text, extra_outputs, parse(plain(text))
        self.name = self._statements[-1].target.tensor
        if names is not None and not (isinstance(names, list | tuple) and all(isinstance(x, str) for x in names)):
            raise ArgumentError(
                f"an einstein text takes the list of its inputs' names, not {names!r}",
                fix='list them in the order of the call, as in ["x", "w"]',
            )
        self.input_names = syntax.input_names(self._statements, by=syntax.Element) if names is None else list(names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Einstein, (self._text, self.input_names, self._extra_outputs)

    def _inputs(self, call: CallSpec) -> dict[str, TensorSpec]:
        given = _by_name(self.name, self.input_names, call)
        for name, x in given.items():
            if not isinstance(x, TensorSpec):
                raise ArgumentError(
                    f"{name} must be a tensor, not {x!r}",
                    fix="make a tensor of it, or write a constant into the text",
                    kind="argument-mismatch",
                )
        return given

    def _declared(self, inputs: Mapping[str, TensorSpec]) -> OperatorGraph:
        described = {name: {"dtype": str(x.dtype), "shape": list(x.shape)} for name, x in inputs.items()}
        program = einstein(self._text, described, self._extra_outputs)
        return OperatorGraph(program.inputs, sorted(program.outputs, key=lambda x: x.name))

    def graph(self, call: CallSpec) -> OperatorGraph:
        inputs = {name: Declared(placeholder(*x, name), x.dtype, x.shape) for name, x in self._inputs(call).items()}
        stages = {x.name: x for x in declare_stages(self._statements, inputs, BlendText("", {}))}
        outputs = [stages[name] for name in sorted({*self._extra_outputs, self.name})]
        return OperatorGraph([x.tensor for x in inputs.values()], outputs)

    def kernel(self, call: CallSpec) -> SizedGraph:
        inputs = self._inputs(call)
        graph = self._empty_graph(inputs) if any(0 in x.shape for x in call.specs) else self._declared(inputs)
        return SizedGraph(graph, {}, call.specs, call.target)

    def _empty_graph(self, inputs: Mapping[str, TensorSpec]) -> OperatorGraph:
        """Declare the outputs for an empty batch. The language has no empty tensors, but those need no rule."""
        filled = self._declared({name: x._replace(shape=tuple(n or 1 for n in x.shape)) for name, x in inputs.items()})
        shapes = self._all_shapes(inputs)
        for x in filled.outputs:
            if 0 not in shapes[x.name]:
                raise EinsteinError(
                    f"an input is empty, and {x.name} is not", fix="write this operator with te.compute"
                )
        outputs = [compute(shapes[x.name], lambda *_, x=x: const(0, x.dtype), x.name) for x in filled.outputs]
        return OperatorGraph([placeholder(*x, name) for name, x in inputs.items()], outputs)

    def _all_shapes(self, inputs: Mapping[str, TensorSpec]) -> dict[str, tuple[int, ...]]:
        """Find every tensor's shape. Each size is one of the text's, or one of an input's."""
        tensors: dict[str, Any] = dict(inputs)
        for statement in (x for x in self._statements if not x.scatters):
            extents = infer_extents(statement, tensors)
            shape = tuple(extents[x.name] for x in statement.target.indices if isinstance(x, syntax.Axis))
            tensors[statement.target.tensor] = next(iter(inputs.values()))._replace(shape=shape or (1,))
        return {name: x.shape for name, x in tensors.items()}

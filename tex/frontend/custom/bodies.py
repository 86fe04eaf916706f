"""The ways of writing an operator, and `tex.kernel`. Those that run Python or Julia are in `host.py` and `julia.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, overload

from tex.errors import ArgumentError, OperatorError, limited_depth
from tex.frontend.custom.calls import Invocation, OutputSpecs
from tex.frontend.custom.registration import custom_info_register
from tex.frontend.einstein import syntax
from tex.frontend.einstein.blend import BlendText
from tex.frontend.einstein.declarations import Declared, checked_extent
from tex.frontend.einstein.parser import parse
from tex.frontend.einstein.statements import declare_stages
from tex.frontend.einstein.text import plain
from tex.frontend.einstein.wrapper import Wrapper, is_wrapper, parse_wrapper
from tex.runtime.files import existing_file
from tex.runtime.libraries.aot import find_function, uses_cuda, version_of
from tex.schedule.hybrid.computes import as_computes
from tex.te.declare import as_tensor, compute
from tex.te.hybrid.decorator import Script
from tex.te.hybrid.statements import declare_operation
from tex.te.opaque import extern
from tex.te.tensor import PlaceholderOp, Tensor
from tex.tir.expr import Expr, IntImm
from tex.tir.external import call_packed
from tex.tir.indices import as_list


class Body(ABC):
    """What each way of writing an operator provides."""

    name: str
    function: Callable[..., Any] | None = None  # which takes the attributes
    runs_on: str | None = None  # "CPU" or "GPU", if that does not follow the target of the program around it
    needs_specs = False  # as it cannot be read

    @property
    def sources(self) -> list[object]:
        """The user's code that `declare` runs."""
        return [self.function]

    @abstractmethod
    def declare(self, call: Invocation, specs: OutputSpecs) -> list[Tensor]:
        """Declare the outputs of a call on tensors."""


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def check_is_function(func: object, func_type: str) -> None:
    if not callable(func):
        raise OperatorError(
            f"the func of a {func_type!r} operator must be a function, not {func!r}",
            fix="pass the function itself, or choose another func_type",
        )


def opaque_stage(call: Invocation, specs: OutputSpecs, packed: str, *constants: object) -> list[Tensor]:
    """Declare an extern stage that gives a packed function the `constants`, the inputs and the outputs."""

    def statement(ins: list[Any], outs: list[Any]) -> Expr:
        return call_packed(packed, *constants, *ins, *outs)

    return as_list(extern(specs.shapes or [], call.inputs, statement, call.name, specs.dtypes))


@overload
def kernel(fn: Callable[..., Any], reg_info: object = None, compile_attrs: object = None) -> Script: ...
@overload
def kernel(fn: None = None, reg_info: object = None, compile_attrs: object = None) -> Callable[..., Script]: ...
def kernel(fn: Callable[..., Any] | None = None, reg_info: object = None, compile_attrs: object = None) -> Any:
    """Make a hybrid kernel of a function, for `tex.Custom` or to call on tensors.

    It is as `te.hybrid.script`, but `parallel` and `vectorize` are hints: a loop that would race keeps its order.

    Args:
        fn: the function. Without one, the result is a decorator.
        reg_info: the operator's registration, from `tex.CustomRegOp`.
        compile_attrs: options of MindSpore's compiler, which have no effect.
    """
    if fn is None:
        return partial(kernel, reg_info=reg_info)
    script = Script(fn, marks_are_hints=True)
    return script if reg_info is None else custom_info_register(reg_info)(script)


class HybridBody(Body):
    """A hybrid kernel."""

    function: Script

    def __init__(self, func: object) -> None:
        if not isinstance(func, Script):
            raise OperatorError(
                f"the func of a 'hybrid' operator must be a kernel, not {func!r}",
                fix='decorate it with @tex.kernel; or give func_type="te" for tensors, or "pyfunc" for arrays',
            )
        self.function, self.name = func, func.name

    def declare(self, call: Invocation, specs: OutputSpecs) -> list[Tensor]:
        op = declare_operation(self.function, self.function.bind(call.args, call.named))
        return as_computes(op) or list(op.outputs)


FOR_ASCEND = 'write it with te.compute, as func_type="te"; or in C or CUDA, as func_type="aot"'


def tensor_function(func: Any) -> Body:
    """Make the body of a "te" operator. As in AKG, a function that uses `output_tensor` is a kernel anyway."""
    check_is_function(func, "te")
    names = set(getattr(getattr(func, "__code__", None), "co_names", ()))
    if {"lang", "cce"} <= names or "te.lang.cce" in names:
        raise OperatorError(f"{name_of(func)} uses te.lang.cce, which needs an Ascend chip", fix=FOR_ASCEND)
    if "output_tensor" in names and "output_tensor" not in func.__globals__:
        func = kernel(func)
    return HybridBody(func) if isinstance(func, Script) else TensorBody(func)


class TensorBody(Body):
    """A function from tensors to tensors."""

    function: Any

    def __init__(self, func: object) -> None:
        self.function, self.name = func, name_of(func)

    def declare(self, call: Invocation, specs: OutputSpecs) -> list[Tensor]:
        """Declare a computed tensor for each output, even if the function returns an input, or one tensor twice."""
        call.check_fits(self.function)
        returned, outputs = self.function(*call.args, **call.named), list[Tensor]()
        if not as_list(returned) or not all(isinstance(x, Tensor | Expr) for x in as_list(returned)):
            what = f"{self.name} must return a tensor or a tuple of them, not {returned!r}"
            raise OperatorError(what, fix='for a function of NumPy arrays, give func_type="pyfunc"')
        for x in as_list(returned):
            if isinstance(x, Expr):
                x = as_tensor(x, self.name)
            elif isinstance(x.op, PlaceholderOp) or x in {*call.inputs, *outputs}:
                x = compute(x.shape, x, self.name)
            outputs.append(x)
        return outputs


class EinsteinBody(Body):
    """An einstein string. If it has the `names` of the registered inputs, those give their order."""

    @limited_depth()
    def __init__(self, text: str, names: Sequence[str]) -> None:
        self._wrapper = parse_wrapper(text) if is_wrapper(text) else Wrapper(text, {})
        statements = parse(plain(self._wrapper.expression))
        self.name = self._wrapper.name or statements[-1].target.tensor
        used = syntax.input_names(statements, by=syntax.Element | syntax.Size)
        self._inputs = [*self._wrapper.inputs] or (list(names) if {*names} == {*used} else used)
        self._outputs = {*self._wrapper.extra_outputs, statements[-1].target.tensor}
        if missing := self._outputs - {x.target.tensor for x in statements}:
            raise OperatorError(
                f"no statement defines the extra output {min(missing)}",
                fix="define it, or remove it from the extra outputs",
            )

    @limited_depth()
    def declare(self, call: Invocation, specs: OutputSpecs) -> list[Tensor]:
        call.check_has_no_attributes("an einstein string has no parameters")
        if len(call.inputs) != len(self._inputs):
            what = f"{self.name} takes the input(s) {', '.join(self._inputs)}, but it is given {len(call.inputs)}"
            raise ArgumentError(what, fix="pass one array or tensor for each, in that order", kind="argument-mismatch")
        inputs = {name: _declared(x) for name, x in zip(self._inputs, call.inputs, strict=True)}
        stages = declare_stages(parse(plain(self._wrapper.expression)), inputs, BlendText("", self._wrapper.defines))
        return [x for x in stages if x.name in self._outputs or x is stages[-1]]


def _declared(x: Tensor) -> Declared:
    """Describe a tensor for an einstein string, in which a scalar has the shape (1,)."""
    if not x.ndim:
        return Declared(compute((1,), lambda _: x(), x.name), x.dtype, (1,))
    sizes = (checked_extent(int(n) if isinstance(n, IntImm) else str(n), f"a size of {x.name}") for n in x.shape)
    return Declared(x, x.dtype, tuple(sizes))


class AotBody(Body):
    """A function of C or CUDA. Its registered `targets` say whose memory it takes; with none, its file does."""

    needs_specs = True

    def __init__(self, func: object, targets: Collection[str]) -> None:
        if not isinstance(func, str) or len(parts := func.rsplit(":", 1)) != 2 or not all(parts):
            raise OperatorError(
                f"the func of an 'aot' operator is \"path/lib.so:Symbol\", not {func!r}",
                fix="put a colon between the file's path and the function's name",
            )
        self._path, self.name = existing_file(parts[0]), parts[1]
        self._version = version_of(self._path)
        if self._path.suffix == ".cu" or not targets:
            targets = ["GPU" if uses_cuda(self._path) else "CPU"]
        self.runs_on = next(iter(targets)) if len(targets) == 1 else None
        find_function(str(self._path), self._version, self.name)

    def declare(self, call: Invocation, specs: OutputSpecs) -> list[Tensor]:
        call.check_has_no_attributes("the C interface has no place for attributes")
        constants = str(self._path), self._version, self.name, self.runs_on or "", len(call.inputs)
        return opaque_stage(call, specs, "tex.aot", *constants)

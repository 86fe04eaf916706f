"""An operator as users hold it, copy it and pickle it."""

from __future__ import annotations

import copy
import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, Self, cast
from weakref import WeakValueDictionary

import cloudpickle

from tex.errors import ArgumentError
from tex.frontend.operators.ahead import Build
from tex.frontend.operators.calls import Forms, floats_in, with_floats
from tex.frontend.operators.definitions import as_definition
from tex.frontend.operators.functions import MOST_KEPT, Specs, TensorFunction
from tex.frontend.operators.graphs import Places
from tex.frontend.operators.notices import Notices
from tex.frontend.operators.scripts import Script, Scripted, as_script
from tex.frontend.operators.sizes import Dynamic, VaryingSizes, check_dynamic
from tex.frontend.operators.versions import Forward, Setting, Version, Versions
from tex.graph.compile import Options
from tex.graph.jit import Jitted
from tex.runtime.files import AnyPath
from tex.target.target import Target

if TYPE_CHECKING:
    from tex.frontend.operators.inspection.check import CheckReport
    from tex.frontend.operators.inspection.examples import Example
    from tex.frontend.operators.inspection.explain import Explanation
    from tex.tune.result import Result

_serials = itertools.count()

by_label: WeakValueDictionary[str, FrameworkOp] = WeakValueDictionary()


class FrameworkOp:
    """What `op` returns, but for the call, which each framework adds. Their classes describe the parameters."""

    _while_defining: Callable[[], AbstractContextManager[Any]] = nullcontext  # a framework's watch on its tensors

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """With options alone, give a decorator, as in `@op(dynamic=True)`."""
        return super().__new__(cls) if args or "definition" in options else partial(cls, **options)

    def __init__(
        self,
        definition: Any,
        args: Any = None,
        *,
        target: Target | str | None = None,
        name: str | None = None,
        checked: bool | None = None,
        winograd: bool = True,
        dynamic: Dynamic = None,
        _scripts: tuple[Script | None, Script | None] = (None, None),
    ) -> None:
        check_dynamic(dynamic)
        self._recipe = partial(
            type(self), definition, args, target=target, name=name, checked=checked, winograd=winograd, dynamic=dynamic
        )
        self.definition = as_definition(definition, args, type(self)._while_defining)
        if any(_scripts):
            self._recipe = partial(self._recipe, _scripts=_scripts)
            self.definition = Scripted(self.definition, *_scripts)
        self.__name__ = self.definition.name if name is None else str(name)
        target = definition.target if target is None and isinstance(definition, Jitted) else target
        self._target = None if target is None else Target(target)
        self._options = Options(self.__name__, checked, bool(winograd))
        self._dynamic, self._notices = dynamic, Notices(self.__name__)
        self._versions = lru_cache(MOST_KEPT)(self._new_versions)
        self._settings = lru_cache(MOST_KEPT)(self._new_setting)
        self.shortcuts: dict[object, Any] = {}  # what a framework keeps for each signature of its calls
        self.label = str(next(_serials))  # text, which torch.compile takes for a constant, as it may not an object
        by_label[self.label] = self

    @property
    def builds(self) -> int:
        """How many forward and backward passes it has built so far, or has loaded from the cache."""
        return self._notices.builds

    def _new_versions(self, forms: Forms, text: str) -> Versions:
        varying = VaryingSizes(self._dynamic, forms, self.definition.input_names)
        return Versions(partial(Version, self.definition, forms, self._target, self._options, varying, self._notices))

    def _new_setting(self, forms: Forms, text: str) -> Setting:
        floats = floats_in(forms)
        places = with_floats(forms, [0.0] * len(floats))
        return Setting(self._versions(places, repr(places)), floats, repr(floats))

    def operator(self, forms: Forms) -> Forward:
        """Find the version for these constants, and the values that the definition captures now."""
        return self.setting(forms).current()

    def setting(self, forms: Forms) -> Setting:
        try:
            return self._settings(forms, repr(forms))  # the text tells 1 from 1.0, and 0.0 from -0.0
        except TypeError:
            what = f"an argument of {self.__name__} is neither one of the framework's tensors nor a constant"
            fix = "convert arrays to tensors; a constant is a number, a text, a list of such, or anything hashable"
            raise ArgumentError(what, fix=fix, kind="argument-mismatch") from None

    def check(self, /, *examples: Any, **named: Any) -> CheckReport:
        """Compare a call's results and gradients with the unscheduled formula in float64, and raise if they differ.

        The gradients are those that the tensors require, or all if none does. A `bprop` meets finite differences too.

        Args:
            examples: the arguments of the call.
            named: its named arguments.
        """
        from tex.frontend.operators.inspection.check import check

        return check(self._example(examples, named))

    def explain(self, /, *examples: Any, **named: Any) -> Explanation:
        """Describe a call: its kernels and their times, their schedules, what is saved, and the scratch memory.

        Args:
            examples: the arguments of the call. There is a backward pass if one of them requires a gradient.
            named: its named arguments.
        """
        from tex.frontend.operators.inspection.explain import explain

        return explain(self._example(examples, named))

    def _example(self, args: tuple[Any, ...], named: dict[str, Any]) -> Example:
        raise NotImplementedError

    def with_schedule(
        self, forward: Callable[..., Any] | None = None, backward: Callable[..., Any] | None = None
    ) -> Self:
        """Make an operator like this one, with schedules that `explain` has printed and that you may have edited.

        Args:
            forward: the function that schedules the forward pass. By default it stays as it is.
            backward: the same for the backward pass.
        """
        old = self._recipe.keywords.get("_scripts", (None, None))
        scripts = as_script("forward", forward) or old[0], as_script("backward", backward) or old[1]
        return cast("Self", self._recipe(_scripts=scripts))

    def _tune(
        self, forms: Forms, specs: Specs, device: str, arrays: Sequence[Any], trials: int, wanted: Places
    ) -> list[Result]:
        """Tune the call, and the gradient of the `wanted` inputs, with the forward pass that saves for it."""
        if self._dynamic is None and self.definition.may_vary:  # another process first meets these sizes as numbers
            results = self._recipe(dynamic=False)._tune(forms, specs, device, arrays, trials, wanted)
            self._forget_calls()
            return results
        operator = self.operator(forms)
        heads = {n: x for n, x in enumerate(operator.outputs(specs, device)) if x.dtype.is_float}
        calls: list[tuple[TensorFunction, Specs]] = [(operator, specs)]
        if wanted and heads:
            saving = operator.saving(wanted, True)
            graph = saving.graph(specs, device)
            saved = [saving.outputs(specs, device)[n] for n in graph.kept]
            calls.append((saving.resumed(wanted, tuple(heads), saved=len(saved)), (*specs, *heads.values(), *saved)))
            calls += [(saving, specs)] if len(graph.outputs) > graph.count else []
        return [function.tune(own, device, arrays, trials, math.inf) for function, own in calls]

    def _forget_calls(self) -> None:
        self._versions.cache_clear()
        self._settings.cache_clear()
        self.shortcuts.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the recipe: builds are found again in the disk cache."""
        return _reduced(self._recipe, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return the operator itself, unless its definition holds an object that is being copied, such as a layer."""
        definition, args = self._recipe.args
        if not _is_copied(definition, memo):
            return self
        return type(self)(copy.deepcopy(definition, memo), args, **self._recipe.keywords)

    def __repr__(self) -> str:
        return f"op({self.__name__})"


@contextmanager
def build_ahead(folder: AnyPath, *, instruction_sets: Sequence[str] | None = None) -> Iterator[None]:
    """Write each kernel that an operator runs inside this `with` block to a folder, for `load_kernels`.

    Args:
        folder: where to write. It is made if it is missing.
        instruction_sets: any of "sse", "avx2" and "avx512", by default all. The best that a processor has is used.
    """
    if Build.current is not None:
        raise ArgumentError("build_ahead is already writing to a folder", fix="end that `with` block first")
    Build.current = build = Build(folder, instruction_sets)
    try:
        for op in list(by_label.values()):  # as another process has seen none
            op._forget_calls()
        yield
        build.finish()
    finally:
        Build.current = None


def _is_copied(definition: Any, memo: dict[int, Any]) -> bool:
    if isinstance(definition, partial):
        parts = [definition.func, *definition.args, *definition.keywords.values()]
    else:
        parts = [definition.__self__] if isinstance(definition, MethodType) else []
    return id(definition) in memo or any(_is_copied(x, memo) for x in parts)


def _reduced(recipe: Callable[[], object], op: object) -> tuple[Any, ...]:
    """Pickle an operator. Lambdas and the functions of a notebook travel by value, in a pickle of their own.

    What holds the operator stays in the outer pickle, so that a loaded layer's operator reads that layer.
    """
    holders: list[object] = []

    class Inner(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, x: object) -> int | None:
            members = {} if isinstance(x, type | FunctionType | ModuleType) else getattr(x, "__dict__", {})
            if not any(member is op for member in members.values()):
                return None
            holders.append(x)
            return len(holders) - 1

    Inner(file := io.BytesIO()).dump(recipe)
    return _made_anew, (file.getvalue(), *holders)


def _made_anew(recipe: bytes, *holders: object) -> Any:
    class Inner(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return holders[place]

    return Inner(io.BytesIO(recipe)).load()()

"""An operator as users hold it, and the functions of tensors alone that its calls and their gradients come to."""

from __future__ import annotations

import itertools
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

import cloudpickle

from tex.errors import ArgumentError
from tex.frontend.jit import Jitted
from tex.frontend.operators.calls import Call, Forms, Layout
from tex.frontend.operators.definitions import Definition, Shapes, as_definition
from tex.frontend.operators.kernels import Kernel, Options, Places
from tex.target.target import Target

if TYPE_CHECKING:
    from tex.tune.result import Result

Layouts = tuple[Layout, ...]

_MOST_KEPT = 256  # of the constants of one operator, and of the signatures of each of those
_serials = itertools.count()

by_label: WeakValueDictionary[str, Op] = WeakValueDictionary()


class Operator(ABC):
    """From a list of tensors to another. `device` is where they are: "cpu" or "cuda"."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.kernel = lru_cache(_MOST_KEPT)(self._kernel)
        self.gradient = lru_cache(None)(partial(Gradient, self))

    @abstractmethod
    def _kernel(self, layouts: Layouts, device: str) -> Kernel: ...

    @abstractmethod
    def shapes(self, layouts: Layouts, device: str) -> Shapes | None:
        """Those of the outputs, where the inputs' sizes may be variables. None if that takes numbers."""

    def outputs(self, layouts: Layouts, device: str) -> Sequence[Layout]:
        """It builds nothing."""
        return self.kernel(layouts, device).outputs

    def tune(self, layouts: Layouts, device: str, trials: int, seconds: float = float("inf")) -> Result:
        """Search, commit the result, and use it from the next call on."""
        from tex.tune.session import search  # which only tuning needs
        from tex.tune.tasks import Task

        kernel, end, done = self.kernel(layouts, device), time.monotonic() + seconds, list[object]()
        if kernel.graph.schedule is not None:
            raise ArgumentError(
                f"{self.options.name} has a schedule of its own", fix="tune that as an AutoTVM template"
            )
        sizes = {var.name: x for var, x in kernel.variables.items()}
        task = Task(
            kernel.graph.inputs, kernel.graph.outputs, kernel.target, sizes=sizes, winograd=self.options.winograd
        )

        def watch_the_time(record: object) -> None:
            done.append(record)
            if time.monotonic() > end:
                raise _TimeIsUp

        try:
            result = search(task, trials, on_trial=watch_the_time)
        except _TimeIsUp:  # the journal has those trials, so this only compares the fastest
            result = search(task, len(done), progress=False)
        result.commit()
        kernel.graph.modules.pop(str(kernel.target), None)
        return result


class _TimeIsUp(Exception):
    pass


class Forward(Operator):
    """A definition, with the constants of a call."""

    def __init__(self, definition: Definition, forms: Forms, target: Target | None, options: Options) -> None:
        super().__init__(options)
        self._definition, self._forms, self._target = definition, forms, target

    def _call(self, layouts: Layouts, device: str) -> Call:
        """Any target can take tensors from the host, but only CUDA those on a GPU."""
        own = self._target if self._target and device in ("cpu", self._target.kind.device) else None
        return Call(self._forms, layouts, own or Target("c" if device == "cpu" else device))

    def _kernel(self, layouts: Layouts, device: str) -> Kernel:
        return self._definition.kernel(self._call(layouts, device))

    def shapes(self, layouts: Layouts, device: str) -> Shapes | None:
        return self._definition.shapes(self._call(layouts, device))


class Gradient(Operator):
    """It takes another's inputs and then the gradients of its `used` outputs, and gives those of the `wanted` inputs.

    Nothing is differentiated until it runs, so a framework may trace one that does not exist and is never needed.
    """

    def __init__(self, original: Operator, wanted: Places, used: Places) -> None:
        super().__init__(original.options._replace(name=f"{original.options.name}_grad"))
        self._original, self._wanted, self._used = original, wanted, used

    def _kernel(self, layouts: Layouts, device: str) -> Kernel:
        kernel = self._original.kernel(layouts[: -len(self._used)], device)
        return Kernel(kernel.graph.gradient(self._wanted, self._used), kernel.scalars, layouts, kernel.target)

    def shapes(self, layouts: Layouts, device: str) -> Shapes:
        return [x.shape for x in self.outputs(layouts, device)]

    def outputs(self, layouts: Layouts, device: str) -> Sequence[Layout]:
        return [layouts[n] for n in self._wanted]


class Op:
    """What `op` returns, but for the call, which each framework adds."""

    def __init__(
        self,
        definition: Any,
        args: Any = None,
        *,
        target: Target | str | None = None,
        name: str | None = None,
        checked: bool = False,
        winograd: bool = True,
    ) -> None:
        """`definition` is a function of te.Tensors and constants, an einstein text or program, or what `tex.jit`
        returns. Or it is a schedule with its `args`, that pair, or a function that returns it.

        By default the `target` follows the tensors: "c" or "cuda". `checked` and `winograd` are as in `tex.jit`.
        """
        self._recipe = partial(
            type(self), definition, args, target=target, name=name, checked=checked, winograd=winograd
        )
        self.definition = as_definition(definition, args)
        self.__name__ = self.definition.name if name is None else str(name)
        target = definition.target if target is None and isinstance(definition, Jitted) else target
        self._target = None if target is None else Target(target)
        self._options = Options(self.__name__, bool(checked), bool(winograd))
        self._forward = lru_cache(_MOST_KEPT)(self._new_forward)
        self.label = str(next(_serials))  # text, which torch.compile takes for a constant, as it may not an object
        by_label[self.label] = self

    def _new_forward(self, forms: Forms, text: str) -> Operator:
        return Forward(self.definition, forms, self._target, self._options)

    def operator(self, forms: Forms) -> Operator:
        with suppress(TypeError):
            return self._forward(forms, repr(forms))  # the text tells 1 from 1.0, and 0.0 from -0.0
        what = f"an argument of {self.__name__} is neither one of the framework's tensors nor a constant"
        fix = "convert arrays to tensors; a constant is a number, a text, a list of such, or anything hashable"
        raise ArgumentError(what, fix=fix, kind="argument-mismatch")

    def _tune(self, forms: Forms, layouts: Layouts, device: str, trials: int, wanted: Sequence[Places]) -> list[Result]:
        """The call, and a gradient for each group of `wanted` inputs."""
        operator = self.operator(forms)
        heads = {n: x for n, x in enumerate(operator.outputs(layouts, device)) if x.dtype.is_float}
        gradients = [operator.gradient(group, tuple(heads)) for group in wanted if heads]
        results = [operator.tune(layouts, device, trials)]
        return results + [x.tune((*layouts, *heads.values()), device, trials) for x in gradients]

    def __reduce__(self) -> tuple[Any, ...]:
        """Lambdas and the functions of a notebook travel by value. Builds are found again in the disk cache."""
        return _made_anew, (cloudpickle.dumps(self._recipe),)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"op({self.__name__})"


def _made_anew(recipe: bytes) -> Any:
    return pickle.loads(recipe)()

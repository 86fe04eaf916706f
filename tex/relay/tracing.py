"""Watching PyTorch trace a plain module, to refuse what the trace would silently get wrong.

    x if x.sum() > 0 else -x          the trace keeps the branch that its example takes
    y.view(-1).add_(1); return y      the exporter loses a change that is made through another tensor

Sizes are fixed, so a module may decide by those.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tex.errors import TexError

# Functions that hand a tensor's values to Python, and those that ask only for its size.
_ESCAPES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__contains__", "__format__"}
_ESCAPES |= {"__bool__", "__int__", "__float__", "__complex__", "__index__"}
_SIZES = {"size", "numel", "nelement", "shape", "__len__", "new_zeros", "new_ones", "zeros_like", "ones_like"}
_SIZES |= {"dim", "ndim", "dtype", "device"}
_SLICES = {"__getitem__", "select"}  # through which the exporter does follow a change
_PARTITIONS = {"chunk", "split", "unbind"}


class _View(NamedTuple):
    tensor: Any
    source: Any
    maker: str  # the name of a function


class _Flow:
    """What a module's calls have done with its inputs. Tensors are kept, so that their ids and memory stay theirs."""

    def __init__(self, torch: Any, name: str) -> None:
        self._torch, self._name = torch, name
        self._varying: dict[int, Any] = {}  # by their memory
        self._views: dict[int, _View] = {}
        self._outdated: dict[int, Any] = {}

    def tensors_in(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple | Mapping):
            parts = value.values() if isinstance(value, Mapping) else value
            return [x for part in parts for x in self.tensors_in(part)]
        return [value] if isinstance(value, self._torch.Tensor) else []

    def note_varying(self, value: Any) -> None:
        self._varying.update((_memory(x), x) for x in self.tensors_in(value))

    def check_current(self, value: Any) -> None:
        if any(id(x) in self._outdated for x in self.tensors_in(value)):
            raise TexError(
                f"{self._name} reads a tensor after changing it in place, through another that shares its memory",
                why="PyTorch's exporter would lose the change",
                fix="compute a new tensor, as in y = y + 1",
                kind="not-supported",
            )

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in _SIZES:
            return function(*args, **kwargs)
        self.check_current(operands := self.tensors_in([args, kwargs]))
        varying = [x for x in operands if _memory(x) in self._varying]
        is_listed = name.endswith("tensor") and any(isinstance(x, list | tuple) for x in args)
        if varying and (name in _ESCAPES or is_listed):
            raise self._escape(name)
        versions = [*map(_version, operands)]
        run = args[0].detach if name == "data" else partial(function, *args, **kwargs)  # `data` would leave the trace
        result = self._without_conversions(name, run) if any(x.ndim == 0 for x in varying) else run()
        changed = [x for x, version in zip(operands, versions, strict=True) if _version(x) != version]
        if varying:
            self.note_varying([result, changed])
        if changed:  # a later operand may be a view of the first, and share its version
            self._outdate_around(changed[0])
        for x in self.tensors_in(result):
            if operands and x is not operands[0] and _memory(x) == _memory(operands[0]):
                self._views.setdefault(id(x), _View(x, operands[0], name))
        return result

    def _without_conversions(self, name: str, run: Callable[[], Any]) -> Any:
        """Call a function that may take a tensor for a number, which only the tracer's warning tells."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = run()
        if any(str(x.message).startswith("Converting a tensor to a Python") for x in caught):
            raise self._escape(name)
        return result

    def _outdate_around(self, x: Any) -> None:
        """Mark all that share the memory of a tensor that has changed, but for those that the exporter gets right."""
        right, own = {id(x)}, self._views.get(id(x))
        while (view := self._views.get(id(x))) and view.maker in _SLICES:
            self._views[id(x)] = view._replace(maker="")  # it follows only the first change
            right.add(id(x := view.source))
        for view in (y for y in self._views.values() if _memory(y.tensor) == _memory(x)):
            if own and own.maker in _PARTITIONS and view.maker == own.maker and view.source is own.source:
                right.add(id(view.tensor))
            self._outdated |= {id(y): y for y in (view.tensor, view.source) if id(y) not in right}

    def _escape(self, name: str) -> TexError:
        return TexError(
            f"{self._name} takes a value from its inputs into Python, by {name}",
            why="a trace would keep what that is for one example, and be wrong for others",
            fix="use torch.where; or if it never changes, pass torch.jit.trace(module, example)",
            kind="not-supported",
        )


def _memory(x: Any) -> int:
    return id(x) if x.is_sparse else int(x.untyped_storage()._cdata)


def _version(x: Any) -> int:
    return 0 if x.is_inference() else int(x._version)


def watch(torch: Any, module: Any) -> None:
    """Replace the `forward` of a module by one that is watched."""
    flow = _Flow(torch, type(module).__name__)

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
            return flow.call(name, function, args, kwargs or {})

    def forward(*args: Any) -> Any:
        flow.note_varying(args)
        with Watch():
            results = call(*args)
        flow.check_current(results)
        return results

    call, module.forward = module.forward, forward  # without defaults, which the exporter would make into tensors

"""Watching PyTorch trace a plain module, to refuse what the trace would silently get wrong.

    x if x.sum() > 0 else -x          the trace keeps the branch that its example takes
    y.view(-1).add_(1); return y      the exporter loses a change that is made through another tensor

Sizes are fixed, so a module may decide by those.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tex.errors import TexError
from tex.relay.aliases import Aliases

# Functions that hand a tensor's values to Python, and those that ask only for its size.
_ESCAPES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__contains__", "__format__"}
_ESCAPES |= {"__bool__", "__int__", "__float__", "__complex__", "__index__"}
_SIZES = {"size", "numel", "nelement", "shape", "__len__", "new_zeros", "new_ones", "zeros_like", "ones_like"}
_SIZES |= {"dim", "ndim", "dtype", "device"}


class _Flow:
    """What a module's calls have done with its inputs. Tensors are kept, so that their ids and memory stay theirs."""

    def __init__(self, torch: Any, name: str) -> None:
        self._torch, self._name = torch, name
        self._varying: dict[int, Any] = {}  # by their memory
        self._aliases, self._kept = Aliases(name), list[Any]()

    def tensors_in(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple | Mapping):
            parts = value.values() if isinstance(value, Mapping) else value
            return [x for part in parts for x in self.tensors_in(part)]
        return [value] if isinstance(value, self._torch.Tensor) else []

    def note_varying(self, value: Any) -> None:
        self._varying.update((_memory(x), x) for x in self.tensors_in(value))

    def check_current(self, value: Any) -> None:
        self._aliases.check_current(map(id, self.tensors_in(value)))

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
            self._aliases.note_change(id(changed[0]))
        for x in self.tensors_in(result):
            if operands and x is not operands[0] and _memory(x) == _memory(operands[0]):
                self._aliases.note_view(id(x), id(operands[0]), name)
                self._kept += x, operands[0]
        return result

    def _without_conversions(self, name: str, run: Callable[[], Any]) -> Any:
        """Call a function that may take a tensor for a number, which only the tracer's warning tells."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = run()
        if any(str(x.message).startswith("Converting a tensor to a Python") for x in caught):
            raise self._escape(name)
        return result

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

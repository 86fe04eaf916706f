"""The key of a call under torch.compile, which must compile anew when a value that the definition captures changes.

The compiler guards each attribute of a module that traced code reads. So the key of a call is such an attribute, which
is worked out whenever a guard asks for it.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tex.errors import TexError
from tex.frontend.captured.watch import Watch
from tex.frontend.operators.calls import Forms
from tex.frontend.operators.operator import by_label
from tex.frontend.operators.versions import Forward, Setting
from tex.torch.class_attributes import let_the_tracer_find_operators
from tex.torch.keys import is_dense, key_of, traced_key
from tex.torch.shapes import TracedCall
from tex.torch.tensors import torch


class _Site:
    """A call that has been traced. It has a key for each version of the definition."""

    def __init__(self, setting: Setting, call: TracedCall | None) -> None:
        self._setting, self._call, self._keys = setting, call, WeakKeyDictionary[Forward, str]()

    def key(self) -> str:
        if (key := self._keys.get(forward := self._setting.current())) is None:
            key = key_of(forward)
            with suppress(Exception):  # the call itself will say what is wrong with it
                key = traced_key(forward, self._call) if self._call else key
            self._keys[forward] = key
        return key


_sites: dict[str, _Site] = {}
_noted = threading.local()


def _current_key(name: str) -> str:
    if name not in _sites:
        raise AttributeError(name)
    return _sites[name].key()


keys: Any = ModuleType("keys")
keys.__getattr__ = _current_key
let_the_tracer_find_operators()


def note_tensors(compiler: Any) -> None:
    """Look at the `tensors` of the traced function. As arguments of a constant, they would be computed."""
    _noted.tensors = [x.node.meta["example_value"] for x in compiler.get_local("tensors").as_proxy()]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def under_autocast(label: str, forms: Forms) -> tuple[str, tuple[Any, ...]]:
    """Give the label of the operator to call, and the dtype for each of the noted tensors."""
    op, dtypes = by_label[label]._under_autocast(forms, vars(_noted).pop("tensors"))  # type: ignore[attr-defined]
    return op.label, dtypes


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def name_in_keys(label: str, forms: Forms) -> str:
    """Name the attribute of `keys` that holds the key of a call.

    The name is empty if the function that is being compiled has itself changed a captured value, so that the call must
    run apart.

    Call this by way of this module: PyTorch 2.4 stores the result in the caller's globals, under this function's name.
    """
    setting = by_label[label].setting(forms)
    graph, tensors = (
        torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output,
        vars(_noted).pop("tensors"),
    )
    try:
        call = TracedCall.of(tensors, graph.export) if all(map(is_dense, tensors)) else None
    except TexError:  # which the call will raise again: by itself if the graph may break, or else in the compiler
        if not graph.root_tx.one_graph:
            return ""
        call = None
    name, watch = f"key_{id(setting)}_{abs(hash(repr(call)))}", setting.versions.current().watch
    _sites.setdefault(name, _Site(setting, call))
    return "" if _has_set(graph.side_effects, watch) or _has_written(graph.graphargs, watch) else name


def _has_set(effects: Any, watch: Watch) -> bool:
    """Whether the traced code has set a watched value, which the compiler puts off until its graph has run."""
    changed = {identity: x for identity, x in effects.id_to_variable.items() if effects.is_modified(x)}
    if watch.is_blind:
        return any(x.source is not None for x in changed.values())  # the others were made by the traced code
    return watch.would_see(changed, {name for names in effects.store_attr_mutations.values() for name in names})


def _has_written(inputs: Sequence[Any], watch: Watch) -> bool:
    """Whether the graph so far changes the elements of a captured array."""
    written = [x.example.untyped_storage() for x in inputs if x.is_tensor and x.fake_tensor._version]
    if not written or watch.is_blind:
        return bool(written)
    addresses = [x.ctypes.data for x in watch.objects if isinstance(x, np.ndarray)]
    addresses += [x.data_ptr() for x in watch.objects if isinstance(x, torch.Tensor)]
    return any(0 <= address - x.data_ptr() < x.nbytes() for x in written for address in addresses)

"""The key of a call under torch.compile, which must compile anew when a value that the definition captures changes.

The compiler guards each attribute of a module that traced code reads. So the key of a call is such an attribute, which
is worked out whenever a guard asks for it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tex.errors import TexError
from tex.frontend.captured.watch import Watch
from tex.frontend.operators.calls import Forms, with_floats
from tex.frontend.operators.graphs import OpenFloats, Places
from tex.frontend.operators.operator import by_label
from tex.frontend.operators.versions import Forward, Setting
from tex.torch.class_attributes import let_the_tracer_find_operators
from tex.torch.floats import example_of, left_open, name_for
from tex.torch.keys import is_dense, kernel_to_freeze, key_of, key_with
from tex.torch.shapes import TracedCall, without_modes
from tex.torch.tensors import torch


class _Site:
    """A call that has been traced. It has a key for each version of the definition."""

    def __init__(self, setting: Setting, call: TracedCall | None) -> None:
        self._setting, self._call = setting, call
        self._frozen = WeakKeyDictionary[Forward, tuple[str, OpenFloats | None]]()

    def frozen(self) -> tuple[str, OpenFloats | None]:
        """Give the key, and the floats that its graph leaves open."""
        if (found := self._frozen.get(forward := self._setting.current())) is None:
            found = key_of(forward), None
            with suppress(Exception), without_modes():  # the call itself will say what is wrong with it
                if self._call and (kernel := kernel_to_freeze(forward, self._call)):
                    found = key_with(forward, kernel), None if self._call.is_exported else kernel.graph.open_floats
            self._frozen[forward] = found
        return found

    def key(self) -> str:
        return self.frozen()[0]

    def scalars(self, places: Places) -> str:
        return name_for(allowed, places, self._setting) if (allowed := self.frozen()[1]) else ""


_sites: dict[str, _Site] = {}
_attributes: dict[str, Callable[[], str]] = {}
_noted = threading.local()


def _current_value(name: str) -> str:
    if name not in _attributes:
        raise AttributeError(name)
    return _attributes[name]()


keys: Any = ModuleType("keys")
keys.__getattr__ = _current_value
let_the_tracer_find_operators()


def note_arguments(compiler: Any) -> None:
    """Look at the `tensors` and `floats` of the traced function. As arguments of a constant, they would be computed."""
    for name in "tensors", "floats":
        proxies = compiler.get_local(name).as_proxy()
        setattr(_noted, name, [x if isinstance(x, float) else x.node.meta["example_value"] for x in proxies])


def _noted_call(forms: Forms) -> tuple[Forms, list[Any], list[Any]]:
    """Take the noted tensors and floats. The floats in `forms` only mark their places, until they get examples."""
    tensors, floats = vars(_noted).pop("tensors"), vars(_noted).pop("floats")
    return with_floats(forms, map(example_of, floats)), tensors, floats


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def under_autocast(label: str, forms: Forms) -> tuple[str, tuple[Any, ...]]:
    """Give the label of the operator to call, and the dtype for each of the noted tensors."""
    forms, tensors, _ = _noted_call(forms)
    op, dtypes = by_label[label]._under_autocast(forms, tensors)  # type: ignore[attr-defined]
    return op.label, dtypes


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def name_in_keys(label: str, forms: Forms) -> tuple[str, Places]:
    """Name the attributes of `keys` for a call's key and its scalars, and give the places of the floats that vary.

    The name is empty if the function that is being compiled has itself changed a captured value, or has computed a
    float that the definition must know, so that the call must run apart.

    Call this by way of this module: PyTorch 2.4 stores the result in the caller's globals, under this function's name.
    """
    forms, tensors, floats = _noted_call(forms)
    setting = by_label[label].setting(forms)
    graph = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    try:
        call = TracedCall.of(tensors, graph.export) if all(map(is_dense, tensors)) else None
    except TexError:  # which the call will raise again: by itself if the graph may break, or else in the compiler
        if not graph.root_tx.one_graph:
            return "", ()
        call = None
    watch = setting.versions.current().watch
    if _has_set(graph.side_effects, watch) or _has_written(graph.graphargs, watch):
        return "", ()
    site = _sites.setdefault(name := f"{id(setting)}_{abs(hash(repr(call)))}", _Site(setting, call))
    try:
        places = left_open(floats, site.frozen()[1])
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode:
        if graph.root_tx.one_graph:
            raise
        return "", ()
    if places:
        setting.versions.current().note_other_sizes()
    name = "_".join(map(str, (name, *places)))
    _attributes.update({f"key_{name}": site.key, f"scalars_{name}": partial(site.scalars, places)})
    return name, places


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

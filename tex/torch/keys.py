"""The keys of `tex::call`, each of which names a `TensorFunction`.

While PyTorch traces a call, that is frozen, and its key is its whole graph. So an exported file or a cache of
torch.compile holds all that another process needs. Any other key is a name that only this process knows. It is
never used twice, as those caches would take a later operator for an earlier one.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from tex.errors import ArgumentError
from tex.frontend.operators.frozen import Frozen
from tex.frontend.operators.functions import TensorFunction
from tex.frontend.operators.graphs import SizedGraph
from tex.frontend.operators.versions import Forward
from tex.graph.stored import NotStorable
from tex.torch.shapes import TracedCall, without_modes
from tex.torch.tensors import torch

_operators: WeakValueDictionary[str, TensorFunction] = WeakValueDictionary()
_keys: WeakKeyDictionary[TensorFunction, str] = WeakKeyDictionary()
traced: dict[str, TensorFunction] = {}  # kept, since a compiled graph holds only their keys


def key_of(operator: TensorFunction, note: str = "") -> str:
    if (key := _keys.get(operator)) is None:
        key = f"tex {operator.options.name}{note} {uuid.uuid4().hex[:12]}"
        _operators[key], _keys[operator] = operator, key
    return key


def operator_of(key: str) -> TensorFunction:
    if (operator := _operators.get(key)) is not None:
        return operator
    if key.startswith("tex "):
        raise ArgumentError(
            f"the operator {key[4:].rpartition(' ')[0]} runs only in the process that traced it",
            why="an exported graph holds formulas, and never foreign code",
            fix="write it with te.compute, te.scan or te.hybrid.script, or ship the model as Python",
            kind="not-supported",
        )
    return operator_of(_registered(key, Frozen.from_key(key)))


def _registered(key: str, frozen: Frozen) -> str:
    traced[key] = _operators[key] = frozen
    _keys[frozen] = key
    return key


def key_for(operator: TensorFunction, tensors: Sequence[Any]) -> str:
    """Give the key for a call that goes through the dispatcher."""
    if isinstance(operator, Frozen) or not any(map(_is_traced, tensors)):
        return key_of(operator)
    return traced_key(operator, TracedCall.of(tensors)) if all(map(is_dense, tensors)) else key_of(operator)


def _is_traced(tensor: Any) -> bool:
    is_wrapped = isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor)  # which 2.4 does not unwrap
    return bool(torch._subclasses.fake_tensor.is_fake(tensor.elem if is_wrapped else tensor))


def is_dense(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def traced_key(operator: TensorFunction, call: TracedCall) -> str:
    with without_modes():
        if isinstance(operator, Forward):
            return key_with(operator, kernel_to_freeze(operator, call))
        if not isinstance(operator.root, Frozen):
            return key_of(operator)
        try:
            kernel = operator.kernel(call.examples, call.device)
        except Exception:  # a derivative that fails says so if it is ever needed
            return key_of(operator)
    return _frozen_key(operator, kernel)


def key_with(forward: Forward, kernel: SizedGraph | None) -> str:
    return _frozen_key(forward, kernel) if kernel else key_of(forward)


def kernel_to_freeze(forward: Forward, call: TracedCall) -> SizedGraph | None:
    """Choose the graph of an eager call, or one with a variable for each of PyTorch's symbols.

    What is built for each size is not frozen while sizes vary, as PyTorch would then compile for each too.
    """
    kernel, varying = forward.kernel(call.examples, call.device), forward.version.varying
    if not call.symbols:
        return kernel
    if kernel.graph.has_bprops:  # which run later, where nothing guards them
        return kernel if call.is_exported else None
    if forward.version.must_see_each_size:
        return forward.plain(call.examples, call.device) if call.is_exported else None
    if (call.is_exported or not varying.is_told) and (general := call.general(forward)):
        is_scheduled = general.graph.schedule is not None or general.graph.has_scripts
        if not call.is_exported and (is_scheduled or not _is_storable(forward, general)):
            return None
        kernel = general
    forward.version.note_other_sizes()
    return kernel


def _is_storable(operator: TensorFunction, kernel: SizedGraph) -> bool:
    return not _frozen_key(operator, kernel).startswith("tex ")


def _frozen_key(operator: TensorFunction, kernel: SizedGraph) -> str:
    frozen = Frozen.of(operator, kernel)
    try:
        return _registered(frozen.key(), frozen)
    except NotStorable as foreign:
        return _registered(key_of(frozen, f", with {foreign},"), frozen)

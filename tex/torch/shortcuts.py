"""The short way for an eager call that is like an earlier one: from its arguments to its plan, in one lookup.

A call's *signature* has all of it but the elements of its tensors and the values of its floats.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tex.frontend.operators.graphs import ScalarsFor
from tex.frontend.operators.versions import Forward, Version
from tex.torch.library import eager_plan, is_observed, is_recording, record
from tex.torch.plans import PLAIN, Plan, make_room, shared_copy
from tex.torch.switches import Switches, switches
from tex.torch.tensors import device_of, specs_of, torch

_MOST_ALIKE = 8  # of one signature, which differ in what the definition captures, pins or tests
_EXACT = {int, bool, str, type(None)}  # which are the same if they are equal
_is_autocast_enabled = torch._C._is_any_autocast_enabled


class _Shortcut(NamedTuple):
    version: Version
    floats: list[float]
    scalars_for: ScalarsFor | None  # other floats
    switches: Switches | None  # unless the target ignores them
    plan: Plan
    is_recorded: bool  # for a gradient


Shortcuts = dict[object, list[_Shortcut]]  # by signature


def take_shortcut(known: Shortcuts, args: tuple[Any, ...], named: dict[str, Any]) -> Sequence[Any] | None:
    """Give the results, or None if the call must go the long way."""
    try:
        signature, tensors, floats = _taken_apart(args, named)
        alike = known[signature]
    except (KeyError, TypeError, RuntimeError):
        return None
    for version, own, scalars_for, settings, plan, is_recorded in alike:
        scalars = None
        if settings and settings != switches():
            continue
        if (floats == own or (scalars_for and (scalars := scalars_for(floats)) is not None)) and version.watch.holds():
            return record((plan, scalars), *tensors) if is_recorded else plan.run(tensors, scalars)
    return None


def note_shortcut(
    known: Shortcuts, args: tuple[Any, ...], named: dict[str, Any], forward: Forward, given: Sequence[Any]
) -> None:
    """Note a call that has run. It is of no use if the operator was `given` other tensors than the call's own."""
    with suppress(TypeError, RuntimeError):
        signature, tensors, floats = _taken_apart(args, named)
        is_direct = [*map(id, tensors)] == [*map(id, given)] and not forward.version.watch.is_blind
        if is_direct and (plan := eager_plan(forward, tensors)):
            kernel = forward.kernel(specs_of(tensors), device_of(tensors))
            settings = None if kernel.target.kind.device == "cpu" else switches()
            new = _Shortcut(forward.version, floats, kernel.scalars_for, settings, plan, plan.operator is not forward)
            make_room(known, (x.plan for alike in [*known.values()] for x in alike))
            signature = tuple([shared_copy(x) if type(x) in (tuple, torch.Size) else x for x in signature])
            known[signature] = [new, *known.get(signature, ())][:_MOST_ALIKE]


def _taken_apart(args: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any], list[float]]:
    """Give a call's signature, tensors and floats, or raise if PyTorch has a say in it."""
    if is_observed():
        raise TypeError
    signature: list[object] = [is_recording(), _is_autocast_enabled() and _autocast_types()]
    tensors: list[Any] = []
    floats: list[float] = []
    if named:
        signature += named
        args += tuple(named.values())
    _add(args, signature, tensors, floats)
    return tuple(signature), tensors, floats


def _autocast_types() -> object:
    return tuple([torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")])


def _add(values: Iterable[Any], signature: list[object], tensors: list[Any], floats: list[float]) -> None:
    for x in values:
        if (kind := type(x)) in PLAIN and x.data_ptr() and not x.is_neg():  # a sparse or a nested one raises
            tensors.append(x)
            signature += x.shape, x.stride(), x.dtype, x.is_cpu or x.device, x.requires_grad
        elif kind is float:
            floats.append(x)
            signature += kind, not x and repr(x)  # which tells 0.0 from -0.0
        elif kind in _EXACT:
            signature += kind, x
        elif isinstance(x, (list, tuple)):
            signature += kind, len(x)
            _add(x, signature, tensors, floats)
        elif isinstance(x, (torch.Tensor, float)):
            raise TypeError
        else:
            signature += kind, x, repr(x)

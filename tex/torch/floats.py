"""Floats that torch.compile has made variables of, which a compiled graph hands on as tensors.

    op(x, rate)    =>    scalars = tex::scalars([rate], name)         what the definition works out, as `1 - rate`
                         tex::call([x], key, scalars)

What the definition tests of them becomes PyTorch's guards, and one whose number it needs is fixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tex.errors import ArgumentError
from tex.frontend.operators.graphs import OpenFloats, Places
from tex.frontend.operators.versions import Setting
from tex.torch.tensors import torch

_STAND_IN = 0.3  # which suits a rate, a temperature or an exponent

_named: list[tuple[OpenFloats, Places, Setting]] = []  # kept, since a compiled graph holds only their places


def example_of(number: Any) -> float:
    """What a float is in the call that is being traced, without fixing it. One that depends on data has no value."""
    if isinstance(number, float):
        return number
    return float(number.node.hint) if number.node.has_hint() else _STAND_IN


def left_open(floats: Sequence[Any], allowed: OpenFloats | None) -> Places:
    """Choose the variables among a traced call's floats that stay so, under guards. This fixes the others."""
    places = allowed.places if allowed and not torch._inductor.config.triton.cudagraphs else ()  # which replay a value
    floats = [x if n in places else float(x) for n, x in enumerate(floats)]
    for holds, _ in allowed.guards if allowed else ():
        holds(floats)
    return tuple(n for n in places if isinstance(floats[n], torch.SymFloat) and floats[n].node.expr.free_symbols)


def name_for(allowed: OpenFloats, places: Places, setting: Setting) -> str:
    """Name the scalars of calls that have the floats of the `setting`, but for those in the `places`."""
    if (entry := (allowed, places, setting)) not in _named:
        _named.append(entry)
    return str(_named.index(entry))


def as_tensor(number: float) -> Any:
    """PyTorch keeps a float a variable only as an operand of arithmetic, and fixes one in `torch.tensor`."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _scalars(tensors: Sequence[Any], name: str) -> Any:
    allowed, places, setting = _named[int(name)]
    floats = list(setting.floats)
    for place, x in zip(places, tensors, strict=True):
        floats[place] = x.item()
    try:
        if all(holds(floats) is answer for holds, answer in allowed.guards):  # PyTorch's own may round otherwise
            return tensors[0].new_tensor([formula(floats) for formula in allowed.formulas])
        why = "its definition takes another branch than the compiler foresaw"
    except (ArithmeticError, TypeError) as error:
        why = f"its definition cannot work with them: {error}"
    what = f"a compiled operator cannot take the floats {floats}"
    fix = "give other values, or compile for each value with dynamic=False"
    raise ArgumentError(what, why=why, fix=fix, kind="argument-mismatch")


def _fake(tensors: Sequence[Any], name: str) -> Any:
    return tensors[0].new_empty(len(_named[int(name)][0].formulas))


_library = torch.library.Library("tex", "FRAGMENT")
_library.define("scalars(Tensor[] floats, str name) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("scalars", torch.compiler.disable(_scalars), "CompositeExplicitAutograd")
torch.library.register_fake("tex::scalars", _fake, lib=_library)
scalars_of = torch.ops.tex.scalars.default

"""How to compute: stages and their primitives, bound inference, and the loop nest that results."""

from typing import TYPE_CHECKING

from tex.face import lazy

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy(__name__, {})

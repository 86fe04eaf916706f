"""`lower` and `build`: the only place that joins the other packages."""

from typing import TYPE_CHECKING

from tex.face import lazy

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy(__name__, {})

"""Targets, and the printers that write their source."""

from tex.base.lazy_imports import export
from tex.target.target import Target as Target, cuda as cuda, register_target as register_target

export(__name__, inner=["target"])

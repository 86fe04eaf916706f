"""Gradients of compute graphs, in reverse mode. `backward.py` is the way in."""

from tex.base.lazy_imports import export

export(__name__)

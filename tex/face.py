"""Lets a package's `__init__.py` name things that it imports only on first use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable


def lazy(package: str, homes: dict[str, str]) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The module-level `__getattr__` and `__dir__` of `package`.

    `homes` maps each name to its place: "module" for a module, "module:attribute" for something in it.
    """
    namespace = vars(sys.modules[package])

    def resolve(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, _, attribute = homes[name].partition(":")
        found = importlib.import_module(module)
        namespace[name] = getattr(found, attribute) if attribute else found
        return namespace[name]

    return resolve, lambda: sorted({*namespace, *homes})

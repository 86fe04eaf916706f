"""Importing tex's modules under other names. An alias is the very same module object, never a second copy."""

from __future__ import annotations

import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from tex.base.lazy_imports import fetch
from tex.compat.names import is_of_tvm, stand_in
from tex.errors import TexError

_ROOTS = {"tvm": "tex", "topi": "tex.topi", "vta": "tex:vta"}
_ANTARES = {
    "antares_core.frameworks.pytorch.custom_op": "tex.torch",
    "torch.contrib.antares.custom_op": "tex.torch",
    "tensorflow.contrib.antares": "tex.tensorflow",
}


class _Alias(Loader):
    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def exec_module(self, module: ModuleType) -> None:
        """Put the real module in `sys.modules`, where an import looks for its result."""
        sys.modules[module.__name__] = self.module
        if is_of_tvm(self.module):
            vars(self.module).setdefault("__path__", [])  # so that a name which it lacks can be imported


class _Namesake(_Alias):
    """The loader of a module that has the name of a function in it, as in `from topi.nn.pad import pad`."""

    def exec_module(self, module: ModuleType) -> None:
        """Make the package ignore the one assignment by which the import would put a module in the function's place."""
        super().exec_module(module)
        package, usual = self.module, type(self.module)

        def ignore(*assignment: object) -> None:
            ModuleType.__setattr__(package, "__class__", usual)

        package.__class__ = type(usual.__name__, (usual,), {"__setattr__": ignore})


def alias_spec(name: str) -> ModuleSpec | None:
    """Make `import a.b` give what the attribute `a.b` is, if that is a module. Inside TVM's packages it never fails."""
    if name in _ROOTS:
        return ModuleSpec(name, _Alias(fetch(_ROOTS[name])))
    parent_name, _, child = name.rpartition(".")
    parent = sys.modules[parent_name]
    module = getattr(parent, child, None)
    if module is None and PathFinder.find_spec(child, parent.__path__):  # in a package that does not call `export`
        module = fetch(f"{parent.__name__}.{child}")
    if isinstance(module, ModuleType):
        return ModuleSpec(name, _Alias(module))
    if not is_of_tvm(parent):
        return None
    if module is not None:
        return ModuleSpec(name, _Namesake(parent))
    absent = stand_in(parent, child)
    return None if absent is None else ModuleSpec(name, _Alias(absent))


class _TvmFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return alias_spec(name) if name.partition(".")[0] in _ROOTS else None


class _AntaresFinder:
    """The finder of Antares's paths. It comes last, so it makes up only the packages that are not installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _ANTARES:
            return ModuleSpec(name, _Alias(fetch(_ANTARES[name])))
        is_on_the_way = name not in ("torch", "tensorflow") and any(x.startswith(f"{name}.") for x in _ANTARES)
        return ModuleSpec(name, None, is_package=True) if is_on_the_way else None


def install() -> None:
    """Make `tvm`, `topi` and their submodules tex's for the rest of this process, even if TVM is installed."""
    for root, own in _ROOTS.items():
        if sys.modules.get(root) is not None and sys.modules[root] is not fetch(own):
            raise TexError(
                f"another {root} is already imported: {sys.modules[root]!r}",
                why="the objects of two compilers cannot be mixed",
                fix=f"call tex.compat.install() before the first `import {root}`",
                kind="not-supported",
            )
    if not any(isinstance(finder, _TvmFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TvmFinder())
        sys.meta_path.append(_AntaresFinder())

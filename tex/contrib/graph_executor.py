"""Running what `relay.build` returns. Its old name is `graph_runtime`."""

from __future__ import annotations

from typing import Any

from tex.errors import ArgumentError
from tex.runtime.deploy.executor import Executor
from tex.runtime.deploy.graph_json import from_json
from tex.runtime.deploy.model import Model
from tex.runtime.module import Module

__all__ = ["GraphModule", "create"]


def GraphModule(module: Executor) -> Executor:
    """Return `lib["default"](device)` as it is, since it already has the methods that this adds in TVM."""
    if not isinstance(module, Executor):
        raise ArgumentError(f"expected an executor, not {module!r}", fix='write GraphModule(lib["default"](device))')
    return module


def create(graph_json_str: str, libmod: Module | Model, device: Any = None, *, ctx: Any = None) -> Executor:
    """Make an executor from the first two of `graph, lib, params`. Give it the third with `set_input(**params)`.

    A whole model in the place of `lib` brings its parameters along.
    """
    module, params = (libmod.lib, libmod.params) if isinstance(libmod, Model) else (libmod, None)
    if not isinstance(module, Module):
        raise ArgumentError(
            f"expected the library that relay.build returned, not {libmod!r}",
            fix="pass the lib of graph, lib, params = relay.build(...)",
        )
    return Executor(from_json(graph_json_str), module, device or ctx, params)

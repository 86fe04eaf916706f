"""Letting PyTorch's tracer find an operator that is an attribute of a module's class.

The tracer of a strict export, and in PyTorch 2.4 that of torch.compile, takes any object from a module itself. From
its class it takes only functions and constants. This adds tex's operators, and changes nothing else.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

from tex.frontend.operators.operator import FrameworkOp
from tex.torch.tensors import torch


def let_the_tracer_find_operators() -> None:
    with suppress(AttributeError):  # a PyTorch that has no such tracer needs no help
        dynamo = torch._dynamo
        usual, sources = dynamo.variables.NNModuleVariable.var_getattr, dynamo.source

        def var_getattr(module: Any, tracer: Any, name: str) -> Any:
            real = tracer.output.get_submodule(module.module_key)
            found = inspect.getattr_static(real, name, None)
            op = found.__func__ if isinstance(found, staticmethod) else found
            if not isinstance(op, FrameworkOp) or name in vars(real) or not module.source:
                return usual(module, tracer, name)
            source = sources.NNModuleSource(sources.AttrSource(module.source, name))
            return dynamo.variables.builder.VariableBuilder(tracer, source)(op)

        dynamo.variables.NNModuleVariable.var_getattr = var_getattr

"""Compiling a Relay function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tex.base.lazy_imports import export
from tex.errors import ArgumentError
from tex.graph.model.graph import Graph
from tex.relay.expr import Constant, Function, Var, bind, const
from tex.relay.lowering import as_graph
from tex.relay.ty import TensorType
from tex.runtime.deploy.model import Model
from tex.target.target import Target
from tex.tir.function import IRModule

export(__name__)

__all__ = ["bind_params_by_name", "build"]


def build(
    ir_mod: IRModule | Function | None = None,
    target: Any = None,
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
    *,
    mod: IRModule | Function | None = None,
) -> Model:
    """Compile a function, or a module's "main". The parameters that `params` names become constants.

    The result is a factory, as in `model["default"](device)`, and also unpacks as `graph, lib, params`.
    """
    with Target(target or Target.current() or "llvm", target_host) as chosen:  # whose -libs the operators heed
        return graph_of(mod if ir_mod is None else ir_mod, params).compile(chosen, mod_name)


def graph_of(program: object, params: Mapping[str, Any] | None) -> Graph:
    return as_graph(bind_params_by_name(main_of(program), params or {}))


def main_of(program: object) -> Function:
    function = program.functions.get("main") if isinstance(program, IRModule) else program
    if not isinstance(function, Function):
        given = f"a module of {list(program)}" if isinstance(program, IRModule) else type(program).__name__
        fix = "make one of an expression with tex.IRModule.from_expr; schedules are built by tex.build"
        raise ArgumentError(f'expected a Relay function, or a module with one named "main", not {given}', fix=fix)
    return function


def bind_params_by_name(func: Function, params: Mapping[str, Any]) -> Function:
    """Put constants in the place of a function's parameters. Names that it does not have are passed over."""
    named = [x for x in main_of(func).params if x.name_hint in params]
    if len({x.name_hint for x in named}) < len(named):
        raise ArgumentError("two parameters of the function have one name", fix="give each variable its own")
    bound: Function = bind(main_of(func), {x: value_for(x, params[x.name_hint]) for x in named})
    return bound


def value_for(variable: Var, given: Any) -> Constant:
    """Make an array into a constant of the variable's dtype, if it has one. Floats are never made into integers."""
    declared, values = variable.type_annotation, given.data if isinstance(given, Constant) else given
    constant = const(values, declared.dtype if isinstance(declared, TensorType) else None)
    constant.name = variable.name_hint
    if declared is None:
        return constant
    own = TensorType(constant.data.shape, getattr(values, "dtype", None) or np.asarray(values).dtype)
    if (
        not isinstance(declared, TensorType)
        or not declared.admits(own.concrete_shape)
        or own.dtype.is_float > declared.dtype.is_float
    ):
        raise ArgumentError(
            f"{variable.name_hint} is {declared}, but it is given {own}",
            fix="convert or reshape the array, or mend the variable's type",
            kind="argument-mismatch",
        )
    return constant

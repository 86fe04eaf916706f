"""The hooks into lowering as TVM 0.6 had them, when a pass was a function from a statement to a statement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tex.arith.analyzer import Analyzer
from tex.driver.lower import as_schedule, lower
from tex.errors import ArgumentError, suggest
from tex.passes.common.simplify import simplify_statements
from tex.tir.api.rules import Rule, call_intrin, register_intrin_lowering, register_op_attr
from tex.tir.axis import Range
from tex.tir.expr import Expr, Var
from tex.tir.function import IRModule, PrimFunc
from tex.tir.stmt import Stmt, as_stmt
from tex.tir.transform import Apply, Pass, PassContext

# Each option of `build_config`, with its place in a PassContext's config.
_PLACES = {
    "auto_unroll_max_step": ("tir.UnrollLoop", "auto_max_step"),
    "auto_unroll_max_depth": ("tir.UnrollLoop", "auto_max_depth"),
    "auto_unroll_max_extent": ("tir.UnrollLoop", "auto_max_extent"),
    "unroll_explicit": ("tir.UnrollLoop", "explicit_unroll"),
    "offset_factor": ("tex.buffer_defaults", "offset_factor"),
    "data_alignment": ("tex.buffer_defaults", "data_alignment"),
}
_WITHOUT_EFFECT = """detect_global_barrier disable_assert disable_select_rewriting double_buffer_split_loop dump_pass_ir
    instrument_bound_checkers partition_const_loop restricted_func"""


def build_config(*, add_lower_pass: Any = None, disable_vectorize: bool = False, **options: Any) -> PassContext:
    """Make a PassContext from the options of TVM 0.6. `add_lower_pass` is a list of (phase, pass)."""
    config: dict[str, Any] = {"tir.disable_vectorize": disable_vectorize}
    for name, value in options.items():
        if name in _PLACES:
            group, key = _PLACES[name]
            config.setdefault(group, {})[key] = value
        elif name not in _WITHOUT_EFFECT.split():
            fix = suggest(name, ["add_lower_pass", "disable_vectorize", *_PLACES])
            raise ArgumentError(f"build_config has no option {name!r}", fix=fix, kind="unknown-name")
    entries = add_lower_pass or []
    if not isinstance(entries, list | tuple) or not all(map(_is_phase_and_pass, entries)):
        raise ArgumentError("add_lower_pass must be a list of (phase, function)", fix="write [(1, my_pass)]")
    return PassContext(config=config | {"tir.add_lower_pass": [(phase, _as_pass(f)) for phase, f in entries]})


def _is_phase_and_pass(entry: object) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and callable(entry[1])


def _as_pass(transform: Callable[[Stmt], object]) -> Pass:
    return Apply(lambda function: function.with_body(as_stmt(transform(function.body))))


def simplified(x: Any, vrange: dict[Var, Range] | None = None) -> Any:
    """Simplify an expression, a statement, or what `lower` returns. `vrange` gives the ranges of some variables."""
    analyzer = Analyzer()
    for var, extent in (vrange or {}).items():
        analyzer.bind(var, extent)
    match x:
        case IRModule():
            return IRModule({name: simplified(function, vrange) for name, function in x.items()})
        case PrimFunc():
            return x.with_body(simplified(x.body, vrange))
        case Stmt():
            return simplify_statements(x, analyzer.facts())
    return analyzer.simplify(x)


def simplifying_pass() -> Pass:
    return Apply(simplified)


def schedule_to_module(sch: Any, args: Any = None, name: str = "main", binds: Any = None) -> IRModule:
    """Write out a schedule's loops with none of the current PassContext's passes and options."""
    with PassContext():
        return lower(as_schedule(sch), args, name, binds)


def call_pure_intrin(dtype: object, func_name: str, *args: Any) -> Expr:
    """Call an intrinsic as TVM 0.6 did, when it needed no declaration and its rule could come later."""
    register_op_attr(func_name, "TCallEffectKind")  # with no value, which leaves an effect that was declared
    return call_intrin(dtype, func_name, *args)


def register_intrin_rule(target: str, intrin: str, f: Rule | None = None, override: bool = False) -> Any:
    """Add a rule for an intrinsic. The latest rule holds, with or without `override`."""
    return register_intrin_lowering(intrin, target, f=f)

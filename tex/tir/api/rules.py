"""Intrinsics that users add, and the rules that say what an intrinsic becomes on each target."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, ContextVar, copy_context
from enum import IntEnum
from typing import Any

from tex.errors import ArgumentError, ExpressionError, suggest
from tex.tir.api import intrinsics
from tex.tir.expr import Call, Expr, const, convert
from tex.tir.external import ImpureIntrinsic, address_of, call_extern
from tex.tir.gpu.wmma import MATRIX_INTRINSICS

Rule = Callable[[Call], Any]

# What every target can compute by itself.
_MATH = """
    exp exp2 expm1 log log2 log10 log1p sqrt pow erf fabs fmod hypot copysign floor ceil trunc round rint
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
"""
MATH = frozenset(_MATH.split())
BUILT_IN = MATH | {"popcount", "reinterpret"}
_WITH_FUNCTION = MATH | {"popcount", "clz", "if_then_else", "isnan"}  # `intrinsics` builds these
_OTHER_NAMES = {"pow": "power", "fabs": "abs", "rint": "nearbyint"}  # C's, and those of `intrinsics`

_rules: dict[tuple[str, str], dict[int, Rule]] = {}  # by intrinsic and target, and then by level
_earlier_rules: ContextVar[dict[tuple[str, str], dict[int, Rule]]] = ContextVar("earlier_rules")
_declared = {*MATH, "popcount", "tvm_storage_sync"}
_impure: set[str] = set()  # of those that users declare


class CallEffectKind(IntEnum):
    ExprAnnotation = 0
    Pure = 1
    ReadState = 2
    UpdateState = 3
    Opaque = 3


def _bare(op_name: object) -> str:
    name = str(getattr(op_name, "name", op_name)).removeprefix("tir.")
    return "rint" if name == "nearbyint" else name


def register_op_attr(op_name: str, attr_key: str, value: Any = None, level: int = 10) -> Any:
    """Declare an intrinsic, as in `register_op_attr("tir.mylog", "TCallEffectKind", CallEffectKind.Pure)`.

    Args:
        op_name: the intrinsic's name, such as "tir.mylog".
        attr_key: "TCallEffectKind" says whether it has effects. Other keys only declare it.
        value: a `CallEffectKind`. Without it, this is a decorator.
        level: accepted as in TVM, with no effect.
    """
    if attr_key == "TCallEffectKind" and value is not None:
        is_pure = value in (CallEffectKind.Pure, CallEffectKind.ExprAnnotation)
        (_impure.discard if is_pure else _impure.add)(_bare(op_name))
    _declared.add(_bare(op_name))
    return (lambda given: given) if value is None else value


def register_intrin_lowering(op_name: str, target: str, *, f: Rule | None = None, level: int = 10) -> Any:
    """Add a rule that says what an intrinsic becomes on a target.

    Args:
        op_name: the intrinsic's name, such as "tir.mylog".
        target: a kind of target, or "default" for all.
        f: a function from the call to what replaces it. If it returns the call itself, the next rule is tried. Without
            `f`, this is a decorator.
        level: the rule with the highest goes first.
    """
    if f is None:
        return lambda rule: register_intrin_lowering(op_name, target, f=rule, level=level)
    if not callable(f) or not isinstance(level, int):
        raise ArgumentError(
            f"the rule for {op_name} must be a function, and its level a whole number",
            fix="write, for example, f=lambda call: ..., level=99",
        )
    _declared.add(_bare(op_name))
    _rules.setdefault((_bare(op_name), "llvm" if target == "c" else str(target)), {})[level] = f
    return f


def settings_now() -> Context:
    """Capture the open contexts and the registered rules, for code that is generated on behalf of this build later."""
    settings = copy_context()
    settings.run(_earlier_rules.set, {key: dict(levels) for key, levels in _earlier_rules.get(_rules).items()})
    return settings


def rules_for(name: str, targets: Sequence[str]) -> Iterator[Rule]:
    """Yield an intrinsic's rules in the order to try them.

    `targets` goes from the most particular to the most general.
    """
    for target in targets:
        levels = _earlier_rules.get(_rules).get((name, target), {})
        yield from (levels[level] for level in sorted(levels, reverse=True))


def is_users(rule: Rule) -> bool:
    return getattr(rule, "__module__", "") != __name__


def users_rules() -> list[tuple[str, str, int, Rule]]:
    """List the rules that users have added, each with its intrinsic, its target and its level."""
    return [(*key, level, rule) for key, levels in _rules.items() for level, rule in levels.items() if is_users(rule)]


def call_intrin(dtype: object, func_name: str, *args: Any, span: object = None) -> Expr:
    """Call an intrinsic by its name.

    Args:
        dtype: the type of the result.
        func_name: a name such as "tir.exp", or one that `register_op_attr` has declared.
        args: its arguments.
    """
    name = _bare(func_name)
    if name in ("address_of", "likely") and len(args) == 1:
        return address_of(args[0]) if name == "address_of" else convert(args[0])
    if name == "reinterpret" and len(args) == 1:
        return intrinsics.reinterpret(dtype, args[0])
    if intrinsic := MATRIX_INTRINSICS.get(name):
        if len(args) != len(names := inspect.signature(intrinsic).parameters):
            raise ExpressionError(f"{name} is given {len(args)} arguments", fix=f"give {', '.join(names)}")
        return intrinsic(*args)  # type: ignore[no-any-return]
    if name in _WITH_FUNCTION and (own := getattr(intrinsics, _OTHER_NAMES.get(name, name), None)):
        return own(*args).astype(dtype)  # type: ignore[no-any-return]
    if name not in _declared:
        fix = f"{suggest(name, sorted(_declared))}; or declare it with tex.ir.register_op_attr"
        raise ExpressionError(f"unknown intrinsic {func_name!r}", fix=fix, kind="unknown-name")
    return (ImpureIntrinsic if name in (*_impure, "atomic_add") else Call)(dtype, name, args)  # type: ignore[arg-type]


def _derived(name: str, rule: Callable[[Expr, Expr], Expr]) -> None:
    register_intrin_lowering(name, "default", f=lambda call: rule(call.args[0], const(1, call.dtype)), level=0)


_derived("rsqrt", lambda x, one: one / intrinsics.sqrt(x))
_derived("sigmoid", lambda x, one: one / (one + intrinsics.exp(-x)))
_derived("exp10", lambda x, one: intrinsics.power(one * const(10, x.dtype), x))


def _in_c(function: str) -> Rule:
    return lambda call: call_extern(call.dtype, function, *call.args)


register_intrin_lowering("atomic_add", "cuda", f=_in_c("atomicAdd"), level=0)
register_intrin_lowering("atomic_add", "rocm", f=_in_c("atomicAdd"), level=0)
register_intrin_lowering("atomic_add", "opencl", f=_in_c("atomic_add"), level=0)

"""A call, taken apart into the tensors that vary and the constants that a build depends on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tex.dtype import DType
from tex.target.target import Target

# An argument without its tensors: ("tensor", None), ("constant", value), or "list" or "tuple" with the items' forms.
# These are plain tuples because torch.compile traces the code that makes them, and then takes them for constants.
Form = tuple[str, Any]
Forms = tuple[tuple[Form, ...], tuple[tuple[str, Form], ...]]  # of the positional arguments, and of the named ones


class TensorSpec(NamedTuple):
    """A tensor without its elements. While a framework traces, an extent may be an expression."""

    shape: tuple[Any, ...]
    dtype: DType


def taken_apart(
    args: Sequence[Any], named: Mapping[str, Any], is_tensor: Callable[[Any], bool], fixed: Callable[[Any], Any]
) -> tuple[list[Any], Forms]:
    """Separate the tensors, also those in lists, from all else. `fixed` gives the value of a constant."""
    tensors: list[Any] = []
    positional = tuple([_form(x, tensors, is_tensor, fixed) for x in args])
    return tensors, (positional, tuple([(name, _form(x, tensors, is_tensor, fixed)) for name, x in named.items()]))


def _form(x: Any, tensors: list[Any], is_tensor: Callable[[Any], bool], fixed: Callable[[Any], Any]) -> Form:
    """Were this a closure that calls itself, PyTorch 2.4 would make the tensors outputs of its compiled graph."""
    if is_tensor(x):
        tensors.append(x)
        return "tensor", None
    if isinstance(x, (list, tuple)):  # PyTorch 2.4 cannot trace a union
        return "list" if isinstance(x, list) else "tuple", tuple([_form(y, tensors, is_tensor, fixed) for y in x])
    return "constant", fixed(x)


def constants_in(forms: Forms) -> list[Any]:
    def within(form: Form) -> list[Any]:
        kind, content = form
        return [x for item in content for x in within(item)] if kind in ("list", "tuple") else [content]

    return [x for form in (*forms[0], *(form for _, form in forms[1])) for x in within(form)]


def floats_in(forms: Forms) -> tuple[float, ...]:
    return tuple(x for x in constants_in(forms) if isinstance(x, float))


def with_floats(forms: Forms, floats: Iterable[Any]) -> Forms:
    """Put other values in the places of a call's floats."""
    rest = iter(floats)

    def replaced(form: Form) -> Form:
        kind, content = form
        if kind in ("list", "tuple"):
            return kind, tuple(map(replaced, content))
        return (kind, next(rest)) if isinstance(content, float) else form

    return tuple(map(replaced, forms[0])), tuple((name, replaced(form)) for name, form in forms[1])


class CallSpec(NamedTuple):
    """All of a call that a build depends on."""

    forms: Forms
    specs: tuple[TensorSpec, ...]
    target: Target

    def arguments(
        self, names: Sequence[str], tensor: Callable[[str, TensorSpec], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild the arguments, with what `tensor` makes in each tensor's place. `names` are the first few's."""
        specs, (positional, named) = iter(self.specs), self.forms

        def filled(name: str, form: Form) -> Any:
            kind, content = form
            if kind in ("list", "tuple"):
                items = [filled(f"{name}{n}", item) for n, item in enumerate(content)]
                return items if kind == "list" else tuple(items)
            return tensor(name, next(specs)) if kind == "tensor" else content

        args = [filled(names[n] if n < len(names) else f"input{n}", form) for n, form in enumerate(positional)]
        return args, {name: filled(name, form) for name, form in named}

"""Marks and fixtures for pytest. Those that concern `target`, and `parameters`, rely on `tex.testing.plugin`."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import pytest

from tex.errors import ArgumentError
from tex.testing.checks import device_enabled

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class RequiresTarget:
    """A decorator, with or without parentheses, that skips a test unless one of `targets` is enabled."""

    name: str
    targets: tuple[str, ...]

    def marks(self) -> list[pytest.MarkDecorator]:
        is_met = any(map(device_enabled, self.targets))
        return [pytest.mark.skipif(not is_met, reason=f"{self.name} is not enabled")]

    def __call__(self, func: Any = None) -> Any:
        return self if func is None else self.marks()[0](func)


requires_llvm, requires_cuda, requires_opencl, requires_metal, requires_rocm, requires_vulkan = (
    RequiresTarget(kind, (kind,)) for kind in ("llvm", "cuda", "opencl", "metal", "rocm", "vulkan")
)
requires_gpu = RequiresTarget("a GPU", ("cuda", "opencl"))
requires_tensorcore = RequiresTarget("a tensor core", ("cuda",))


def uses_gpu(func: Any = None) -> Any:
    """Mark a test that uses a GPU if there is one. It always runs."""
    return uses_gpu if func is None else func


def parametrize_targets(*args: Any) -> Any:
    """Run a test for each of these targets, or with none for each that is wanted. Those not enabled are skipped."""
    if len(args) == 1 and callable(args[0]):
        return args[0]
    return _noting("tex_targets", args)


def exclude_targets(*args: str) -> Callable[[F], F]:
    return _noting("tex_excluded_targets", args)


def known_failing_targets(*args: str) -> Callable[[F], F]:
    return _noting("tex_failing_targets", args)


def _noting(attribute: str, targets: Sequence[object]) -> Callable[[F], F]:
    def decorate(test: F) -> F:
        setattr(test, attribute, targets)
        return test

    return decorate


def _parameter_fixture(**options: Any) -> Any:
    def value(*owner: object, request: pytest.FixtureRequest) -> object:  # in a class, it is given an instance
        return request.param

    return value, pytest.fixture(value, **options)


def parameter(*values: object, ids: Sequence[str] | None = None, by_dict: Mapping[str, object] | None = None) -> Any:
    """Declare a fixture of several values: after `n = parameter(1, 8)`, a test that takes `n` runs for each value."""
    if by_dict is not None:
        if values or ids:
            raise ArgumentError(
                "parameter takes either by_dict, or values and their ids", fix="leave out one of the two"
            )
        ids, values = list(by_dict), tuple(by_dict.values())
    return _parameter_fixture(params=values, ids=ids)[1]


@dataclass(frozen=True, eq=False)
class Table:
    """The rows that `parameters` was given."""

    rows: Sequence[Sequence[object]]
    ids: Sequence[str] | None


def parameters(*value_sets: Sequence[object], ids: Sequence[str] | None = None) -> list[Any]:
    """Declare fixtures whose values go together.

    After `n, dtype = parameters((1, "int8"), (8, "int32"))`, a test runs for each row, not for each combination.
    """
    if len({len(row) for row in value_sets}) != 1:
        raise ArgumentError(
            "parameters needs one or more rows of values, all of one length", fix="pass tuples of equal length"
        )
    table, fixtures = Table(value_sets, ids), []
    for column in range(len(value_sets[0])):
        function, declared = _parameter_fixture()
        function.tex_column = table, column
        fixtures.append(declared)
    return fixtures


def fixture(func: Callable[..., Any] | None = None, *, cache_return_value: bool = False) -> Any:
    """Declare a pytest fixture.

    With `cache_return_value` it runs once for each set of arguments, and tests get copies.
    """
    if func is None:
        return functools.partial(fixture, cache_return_value=cache_return_value)
    return pytest.fixture(_cached(func) if cache_return_value else func)


def _cached(function: Callable[..., Any]) -> Callable[..., Any]:
    results: dict[object, tuple[object, object]] = {}

    def key(value: object) -> object:
        """Identify an argument, not by equality, which takes 1 for 1.0, and which arrays lack."""
        return repr(value) if isinstance(value, str | int | float) else id(value)

    @functools.wraps(function)
    def cached(*owner: object, **arguments: object) -> object:
        which = tuple(map(key, arguments.values()))
        if which not in results:
            results[which] = function(*owner, **arguments), arguments  # kept alive, for their ids
        return copy.deepcopy(results[which][0])

    return cached


def main() -> NoReturn:
    """Run the calling file's tests, with the command line's options."""
    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))

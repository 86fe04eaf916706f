"""A package's public names, some of which are imported only on first use.

A package says each name once, in the form that type checkers take for public:

    from tex.te.declare import compute as compute          # imported at once
    if TYPE_CHECKING:
        from tex.schedule.stage import Stage as Stage      # imported on first use
    PrimExpr = Expr                                        # a second name

`export` reads those statements from the package's source, when a name is first missed.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _prepare_for_forks() -> None:
    """Make forks wait for imports, or a child forked during another thread's import would wait for ever."""
    importlib.import_module("tex.base.forks")


def fetch(path: str) -> Any:
    """Import what the path "module" or "module:attribute" names."""
    _prepare_for_forks()
    module, _, attribute = path.partition(":")
    found = importlib.import_module(module)
    return getattr(found, attribute) if attribute else found


@cache
def _public_paths(package: ModuleType) -> dict[str, str]:
    """Find the path, for `fetch`, of each name that a package's source makes public."""
    if package.__spec__ is None:  # one that `tex.compat` made up
        return {}
    _prepare_for_forks()
    import ast  # here, as it would add half to the time of `import tex`

    imported, public = dict[str, str](), dict[str, str]()
    for top in ast.parse(package.__spec__.loader.get_source(package.__name__)).body:  # type: ignore[union-attr]
        for statement in top.body if isinstance(top, ast.If) else [top]:
            match statement:
                case ast.ImportFrom(module, names):
                    separator = "." if module == package.__name__ else ":"
                    imported |= {x.name: f"{module}{separator}{x.name}" for x in names}
                    public |= {x.name: imported[x.name] for x in names if x.asname == x.name}
                case ast.Assign([ast.Name(alias)], ast.Name(name)) if name in imported:
                    public[alias] = imported[name]
    return public


def export(name: str, inner: Iterable[str] = (), also: Mapping[str, object] | None = None) -> None:
    """Give a package its lazy imports, an `__all__` if it has none, and TVM's other spellings.

    Args:
        name: the package's `__name__`.
        inner: submodules, already imported, whose namesakes in TVM hold more. They get all the package's names.
        also: public things, by name, that no import statement lists.
    """
    if "threading" in sys.modules:  # or else there are no threads yet, and `import tex` need not pay
        _prepare_for_forks()
    package = sys.modules[name]
    folders = vars(package).setdefault("__path__", [])  # in TVM it may be a package, whose parts are imported

    def public_names() -> list[str]:
        return sorted([*_public_paths(package), *(also or ())])

    def find(attribute: str) -> object:
        if attribute == "__all__" and public_names():
            return public_names()
        if attribute.startswith("__"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        if attribute in _public_paths(package):
            return fetch(_public_paths(package)[attribute])
        if attribute.isidentifier() and PathFinder.find_spec(f"{name}.{attribute}", folders):
            return fetch(f"{name}.{attribute}")
        return fetch("tex.compat.names:find")(package, attribute)

    def resolve(attribute: str) -> object:
        vars(package)[attribute] = found = find(attribute)
        return found

    vars(package).update(also or {}, __getattr__=resolve, __dir__=lambda: {*public_names(), *vars(package)})
    for module in inner:
        lend_names(name, to=f"{name}.{module}")


def lend_names(package: str, to: str) -> None:
    """Give a module, whose namesake in TVM holds more, each name of a package that it lacks."""

    def from_package(attribute: str) -> object:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(fetch(package), attribute)

    vars(sys.modules[to]).setdefault("__path__", [])
    vars(sys.modules[to])["__getattr__"] = from_package


class OtherSpellings:
    """Python's last resort for an import such as `tex.contrib.util`, which has no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return fetch("tex.compat.aliases:alias_spec")(name) if name.startswith("tex.") else None

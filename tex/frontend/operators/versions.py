"""A definition with the constants of a call has a version for each setting of the values that it captures."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tex.errors import ArgumentError
from tex.frontend.captured.watch import Watch
from tex.frontend.operators.ahead import Build, RecordedCall, digest_of, recorded_calls
from tex.frontend.operators.calls import CallSpec, Forms, constants_in, floats_in, with_floats
from tex.frontend.operators.definitions import Definition
from tex.frontend.operators.frozen import target_for
from tex.frontend.operators.functions import MOST_KEPT, Specs, TensorFunction
from tex.frontend.operators.graphs import OperatorGraph, SizedGraph
from tex.frontend.operators.notices import Notices
from tex.frontend.operators.sizes import Dimension, VaryingSizes
from tex.frontend.operators.variants import Variants
from tex.graph.compile import Options
from tex.target.target import Target
from tex.tune.committed import best_committed

_MOST_VERSIONS = 8
_LATEST_RUNS = 2  # that are kept, since autocast and tracers ask about a call before it is made
_MOST_CONFIRMED = 8  # signatures, beyond which a new version is cheaper


class Version:
    """A definition with the values that it captures. It never changes, so a backward pass has its forward pass's."""

    def __init__(
        self,
        definition: Definition,
        forms: Forms,
        target: Target | None,
        options: Options,
        varying: VaryingSizes,
        notices: Notices,
    ) -> None:
        """The floats in `forms` only mark their places."""
        self.definition, self.forms, self._target, self.options = definition, forms, target, options
        self._sources = [*definition.sources, *constants_in(forms)] if definition.sources else []
        self.watch, self.notices = Watch(self._sources), notices
        self.varying, self._variants = varying, Variants(definition, varying, self.watch.words)
        self.declared: deque[tuple[CallSpec, OperatorGraph | None]] = deque(maxlen=MOST_KEPT)
        self._rehearsed = 0  # of the recorded calls
        self.casts: dict[object, Any] = {}  # what a framework has chosen for mixed precision
        self._run = lru_cache(_LATEST_RUNS)(self._new_run)
        self.with_floats = lru_cache(MOST_KEPT)(self._with_floats)

    def _with_floats(self, floats: tuple[float, ...], text: str) -> Forward:
        return Forward(self, with_floats(self.forms, floats))

    def _call(self, forms: Forms, specs: Specs, device: str) -> CallSpec:
        return CallSpec(forms, specs, target_for(self._target, device))

    def plain(self, forms: Forms, specs: Specs, device: str) -> SizedGraph:
        """Run the definition on the numbers of a call."""
        return self._run(forms, repr(forms), specs, device)

    def _new_run(self, forms: Forms, text: str, specs: Specs, device: str) -> SizedGraph:
        with self.declaring():
            kernel = self.definition.kernel(call := self._call(forms, specs, device))
            kernel.graph.call_bprops()
        self.declared.append((call, kernel.graph))
        return kernel

    def kernel(self, forms: Forms, specs: Specs, device: str) -> tuple[SizedGraph, bool]:
        """Find a call's graph, and tell whether it is a variant. The definition sees all new sizes, and may refuse."""
        call = self._call(forms, specs, device)
        if found := self._variants.find(call):
            self.declared.append((call, None))
            return found, True
        self.varying.note(specs)
        if not self._may_vary(plain := self.plain(forms, specs, device)):
            return plain, False
        if not (found := self._variants.find(call, plain)):
            with self.declaring():
                found = self._variants.make(call, plain)
        # Other floats come back here once, so that the version knows of calls that its definition has not seen.
        return (plain, False) if found is None else (replace(found, scalars_for=None), True)

    def kind_of(self, forms: Forms, specs: Specs, device: str) -> Hashable:
        """Give a key that calls share only if the same guards hold for them. A known kind takes no run."""
        if variant := self._variants.nearest(self._call(forms, specs, device)):
            return variant.graph
        with suppress(Exception):  # if the call itself is wrong, it will say so
            kernel, is_variant = self.kernel(forms, specs, device)
            if is_variant:
                return kernel.graph
        return specs, device, repr(forms)

    @property
    def must_see_each_size(self) -> bool:
        """Whether no variant may be recorded for sizes that the definition will not run on, and so not confirm."""
        return self._variants.asks_about_nodes

    def general(
        self, forms: Forms, usual: SizedGraph, device: str, symbols: Mapping[Dimension, Hashable], may_join: bool
    ) -> SizedGraph | None:
        """Find a graph for the `usual` one's call, with variables where a framework has `symbols`."""
        if not self.definition.may_vary:
            return None
        call = self._call(forms, tuple(usual.inputs), device)
        groupings = self.varying.groupings(call.specs, symbols, may_join)
        changed = {x for group in self.varying.groups(call.specs, True) for x in group}
        plain = self.plain(forms, call.specs, device)
        with self.declaring():
            if found := self._variants.general(call, plain, groupings, symbols.keys() - changed):
                found.graph.occasion = found.graph.occasion or usual.graph.occasion
        return found

    def rehearse(self) -> None:
        """Declare the calls whose kernels were built ahead, so that later calls come to the same graphs."""
        calls, self._rehearsed = recorded_calls[self._rehearsed :], len(recorded_calls)
        for call in (x for x in calls if x.name == self.options.name and len(x.floats) == len(floats_in(self.forms))):
            with suppress(Exception):  # it may be another operator's, or have other constants
                forward = self.with_floats(call.floats, repr(call.floats))
                if forward.recorded(call.specs, call.device) == call:
                    self._variants.are_built_ahead = True
                    forward.kernel(call.specs, call.device)

    def note_other_sizes(self) -> None:
        """Note that a graph will serve sizes that the definition never sees, so that no run can confirm it."""
        self.declared.extend([(call, None) for call, _ in self.declared][-1:])

    def _may_vary(self, plain: SizedGraph) -> bool:
        """A bprop runs later, where nothing guards it. And what has been tuned for its sizes keeps them."""
        is_general = self.definition.may_vary and not plain.graph.has_bprops
        return is_general and not best_committed(plain.graph.outputs, plain.target)

    @contextmanager
    def declaring(self) -> Iterator[None]:
        """Let the definition run. What it changes itself, such as a count of its calls, is no change."""
        if not self.watch.holds() and not self.is_confirmed():
            raise ArgumentError(
                f"a value that {self.options.name} captures has changed since this call was recorded",
                why="new sizes or a new gradient need the definition to run again, and it would read the new value",
                fix="trace or export the model again, or pass the value as a tensor",
            )
        yield
        self._watch_anew()

    def is_confirmed(self) -> bool:
        """Whether the definition still declares all that it did. If so, the present values count as its own."""
        with suppress(Exception):  # the next call of it will raise that
            if all(graph and graph.is_like(self.definition.graph(call)) for call, graph in list(self.declared)):
                self._variants.forget()  # for other sizes, it may now declare something else
                self._watch_anew()
                return True
        return False

    def _watch_anew(self) -> None:
        self.watch = self.watch if self.watch.is_blind else Watch(self._sources)


class Forward(TensorFunction):
    """A version with the floats of a call."""

    def __init__(self, version: Version, forms: Forms) -> None:
        super().__init__(version.options)
        self.version, self._forms = version, forms
        # A call never changes its graph, as its backward pass takes what that saved. None stands for the plain one.
        self._chosen: dict[tuple[Specs, str], SizedGraph | None] = {}
        self.kind_of = lru_cache(MOST_KEPT)(partial(version.kind_of, forms))

    def plain(self, specs: Specs, device: str) -> SizedGraph:
        return self.version.plain(self._forms, specs, device)

    def recorded(self, specs: Specs, device: str) -> RecordedCall:
        digest = digest_of(self.plain(specs, device).graph)
        return RecordedCall(self.options.name, specs, floats_in(self._forms), device, digest)

    def _kernel(self, specs: Specs, device: str) -> SizedGraph:
        if Build.current is None:
            self.version.rehearse()
        elif (specs, device) not in self._chosen:
            Build.current.calls.append(self.recorded(specs, device))
        if (specs, device) in self._chosen:
            return self._chosen[specs, device] or self.plain(specs, device)
        kernel, is_variant = self.version.kernel(self._forms, specs, device)
        self._chosen[specs, device] = kernel if is_variant else None
        self.version.notices.note(CallSpec(self._forms, specs, kernel.target), kernel.graph)
        return kernel

    def general(
        self, specs: Specs, device: str, symbols: Mapping[Dimension, Hashable], may_join: bool
    ) -> SizedGraph | None:
        """Find a graph with variables where a framework has `symbols`, if the definition takes any."""
        return self.version.general(self._forms, self.kernel(specs, device), device, symbols, may_join)

    def declaring(self) -> AbstractContextManager[None]:
        return self.version.declaring()


class Versions:
    """The latest few versions of a definition, since a value such as `training` changes back."""

    def __init__(self, make: Callable[[], Version]) -> None:
        self._make, self._kept = make, [make()]

    def current(self) -> Version:
        if (kept := self._kept)[0].watch.holds():
            return kept[0]
        found = (
            next((x for x in kept[1:] if x.watch.holds()), None)
            or next((x for x in kept if len(x.declared) <= _MOST_CONFIRMED and x.is_confirmed()), None)
            or self._make()
        )
        self._kept = [found, *(x for x in kept if x is not found)][:_MOST_VERSIONS]
        return found


class Setting(NamedTuple):
    """The constants of a call. Calls that differ only in their floats have the same versions."""

    versions: Versions
    floats: tuple[float, ...]
    text: str  # of the floats, which tells 0.0 from -0.0

    def current(self) -> Forward:
        return self.versions.current().with_floats(self.floats, self.text)

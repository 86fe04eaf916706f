"""The `cfg` of a template: a whole space while the knobs are collected, and otherwise one point of it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tex.autotvm import policies
from tex.autotvm.entities import BY_KIND, AnnotateEntity, Entity, OtherOptionEntity, ReorderEntity, SplitEntity, plain
from tex.errors import ArgumentError, ScheduleError, did_you_mean
from tex.tir.axis import IterVar
from tex.tir.expr import Expr, IntImm


class VirtualAxis:
    """A stand-in for a loop while knobs are defined, whose length is None if that depends on the config."""

    def __init__(self, of: Any = None) -> None:
        length = (
            of.length if isinstance(of, VirtualAxis) else of.dom and of.dom.extent if isinstance(of, IterVar) else of
        )
        self.length: int | None = int(length) if isinstance(length, numbers.Integral | IntImm) else None


@dataclass(frozen=True)
class KnobSpace:
    entities: list[Entity]
    description: str
    product: int = 0  # the length that a split divides

    num_output = property(lambda self: 0 if self[0].kind == "ot" else len(self[0].plain))

    @property
    def values(self) -> list[Any]:
        return [x.plain for x in self.entities]

    def __len__(self) -> int:
        return len(self.entities)

    def __getitem__(self, index: Any) -> Any:
        return self.entities[index]

    def __repr__(self) -> str:
        return f"{self.description} len={len(self)}"


class _NoKnob(ScheduleError, KeyError):
    """The refusal of an unknown knob, which is also the `KeyError` that Python expects."""


class _OutsideSpace(ArgumentError, IndexError):
    pass


class ConfigSpace:
    """All configs of a template. While its knobs are being defined, each reads as its first value."""

    is_fallback = False

    def __init__(self) -> None:
        self.space_map: dict[str, KnobSpace] = {}
        self._entity_map: dict[str, Entity] = {}
        self._filter: Callable[[Mapping[str, Entity]], object] | None = None
        self.errors: list[str] = []
        self.flop, self.code_hash = 0.0, None
        self.cost: float | None = None  # the seconds that a log has for it

    axis = reduce_axis = staticmethod(VirtualAxis)

    def _define(self, name: str, outputs: int, make: Callable[[], KnobSpace]) -> list[VirtualAxis]:
        self.space_map[name] = space = make()
        if not space.entities:
            raise ScheduleError(f"the knob {name} has no values", fix="loosen its filter, or give it candidates")
        self._entity_map[name] = copy(space[0])
        return [VirtualAxis() for _ in range(outputs)]

    def define_knob(self, name: str, candidate: Iterable[Any]) -> list[VirtualAxis]:
        """Define a knob whose `val` is one of a list.

        Args:
            name: the knob's name.
            candidate: its values.
        """
        if not isinstance(candidate, Iterable):
            raise ScheduleError(
                f"the candidates of {name} must be a list, not {candidate!r}", fix="list them, as in [1, 2, 4]"
            )
        entities, alike = list[Entity](), dict[str, list[int]]()
        for x in list(candidate):
            earlier = alike.setdefault(str(plain(x)), [])
            if callable(x) and id(x) not in earlier:
                earlier.append(id(x))
            entities.append(OtherOptionEntity(x, earlier.index(id(x)) if callable(x) else 0))
        axes = self._define(name, 0, lambda: KnobSpace(entities, f"OtherOption({entities})"))
        # A log holds a tuple as a list, and other objects as text.
        self._entity_map[name] = next((x for x in entities if x.plain == self[name].plain), self[name])
        return axes

    def define_split(
        self, name: str, axis: IterVar | VirtualAxis | Expr | int, policy: str = "factors", **kwargs: Any
    ) -> list[VirtualAxis]:
        """Define a knob that splits a loop, and return stand-ins for the new loops.

        Args:
            name: the knob's name.
            axis: the loop, or its length.
            policy: "factors", "power2", "verbose" for both, or "candidate".
            kwargs: `num_outputs`, the number of loops; and `filter`, `max_factor`, `no_tail` or `candidate`.
        """
        count, length = _option(name, kwargs, "num_outputs"), VirtualAxis(axis).length
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ScheduleError(
                f"num_outputs of {name} must be a whole number of at least 1, not {count!r}",
                fix="give the number of loops to make, as in num_outputs=2",
            )

        def make() -> KnobSpace:
            if policy == "candidate":
                sizes: Iterable[Any] = _option(name, kwargs, "candidate")
            elif length is None or length < 1:
                fix = "give an axis of the operation that has a constant extent, or its length as a number"
                raise ScheduleError(f"the length that {name} splits is not known", fix=fix, kind="dynamic-extent")
            else:
                sizes = policies.splits(
                    length, int(count), policy, kwargs.get("max_factor", length), kwargs.get("no_tail")
                )
            entities = [x for x in map(SplitEntity, sizes) if (kwargs.get("filter") or bool)(x)]
            if any(len(x.size) != count for x in entities):
                raise ScheduleError(
                    f"each candidate of {name} must have {count} sizes",
                    fix="give a size for each loop, or change num_outputs",
                )
            return KnobSpace([*entities], f"Split(policy={policy}, product={length}, num_outputs={count})", length or 0)

        return self._define(name, int(count), make)

    def define_reorder(
        self, name: str, axes: Sequence[IterVar | VirtualAxis], policy: str, **kwargs: Any
    ) -> list[VirtualAxis]:
        """Define a knob that orders loops.

        Args:
            name: the knob's name.
            axes: the loops.
            policy: "identity", "all", "interval_all", "candidate", "interleave" or "interleave_cuda".
            kwargs: what the policy needs: `interval`, `candidate`, or `spatial` and `reduce`.
        """

        def make() -> KnobSpace:
            orders = policies.orders(list(axes), policy, partial(_option, name, kwargs))
            return KnobSpace([*map(ReorderEntity, orders)], f"Reorder(policy={policy})")

        return self._define(name, len(axes), make)

    def define_annotate(
        self, name: str, axes: Sequence[IterVar | VirtualAxis], policy: str, **kwargs: Any
    ) -> list[VirtualAxis]:
        """Define a knob that unrolls, vectorizes or binds loops, or places caches at them.

        Args:
            name: the knob's name.
            axes: the loops.
            policy: "try_unroll", "try_vec", "try_unroll_vec", "bind_gpu", "bind_gpu_virtual" or "locate_cache".
            kwargs: `num_anchor`, the number of caches for "locate_cache".
        """

        def make() -> KnobSpace:
            choices = policies.markings(len(axes), policy, partial(_option, name, kwargs))
            return KnobSpace([*map(AnnotateEntity, choices)], f"Annotate(policy={policy})")

        return self._define(name, len(axes), make)

    def multi_filter(self, filter: Callable[[Mapping[str, Entity]], object]) -> None:
        """Keep only the configs that pass a test.

        Args:
            filter: the test, which is given the value of each knob by name.
        """
        self._filter = filter

    def add_flop(self, flop: float | Expr) -> None:
        """Count operations of the template, in place of tex's own count.

        Args:
            flop: how many to add.
        """
        self.flop += float(flop)

    def raise_error(self, msg: str) -> None:
        """Refuse this config, once the template has returned.

        Args:
            msg: the reason.
        """
        self.errors.append(msg)

    def valid(self) -> bool:
        """Tell whether the template has let this config pass, with no call of `raise_error`."""
        return not self.errors

    @property
    def dims(self) -> list[int]:
        return [len(space) for space in self.space_map.values()]

    @property
    def range_length(self) -> int:
        return math.prod(self.dims)

    def point2knob(self, point: int) -> list[int]:
        """Turn a config's index into the place of each knob's value. The first knob changes most often.

        Args:
            point: the index.
        """
        return [int(point) // math.prod(self.dims[:n]) % size for n, size in enumerate(self.dims)]

    def knob2point(self, knob: Sequence[int]) -> int:
        """Turn the place of each knob's value into a config's index.

        Args:
            knob: the places.
        """
        return sum(int(place) * math.prod(self.dims[:n]) for n, place in enumerate(knob))

    def _entities_at(self, index: int) -> dict[str, Entity]:
        return {name: x[n] for (name, x), n in zip(self.space_map.items(), self.point2knob(index), strict=True)}

    def is_index_valid(self, index: int) -> bool:
        """Tell whether an index names a config that passes the filter.

        Args:
            index: the index.
        """
        return 0 <= index < self.range_length and (self._filter is None or bool(self._filter(self._entities_at(index))))

    def get(self, index: int) -> ConfigEntity:
        """Look up a config.

        Args:
            index: its number in the space.
        """
        if not isinstance(index, numbers.Integral) or not self.is_index_valid(index):
            raise _OutsideSpace(
                f"{index!r} is not the index of a config",
                why=f"there are {self.range_length}",
                fix="use an index for which is_index_valid holds",
            )
        return ConfigEntity(index, None, self._entities_at(index))

    def __len__(self) -> int:
        return self.range_length if self._filter is None else sum(map(self.is_index_valid, range(self.range_length)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._entity_map)

    def __getitem__(self, name: str) -> Any:
        if name not in self._entity_map:
            fix = did_you_mean(name, self._entity_map) or "define it before its use"
            raise _NoKnob(f"there is no knob {name!r}", fix=fix, kind="unknown-name")
        return self._entity_map[name]

    def __setitem__(self, name: str, entity: Entity) -> None:
        self._entity_map[name] = entity

    def __repr__(self) -> str:
        knobs = "".join(f"  {n:2} {name}: {space}\n" for n, (name, space) in enumerate(self.space_map.items()))
        return f"ConfigSpace (len={len(self)}, range_length={self.range_length}, space_map=\n{knobs})"


def _option(knob: str, options: Mapping[str, Any], name: str) -> Any:
    if name not in options:
        raise ScheduleError(
            f"the knob {knob} needs the argument {name}=", fix=f"add {name}=... where the knob is defined"
        )
    return options[name]


class ConfigEntity(ConfigSpace):
    """One config. A knob that the template has gained since it was logged takes its first value.

    Args:
        index: its number in the space, or -1.
        code_hash: kept as in TVM, with no effect.
        entity_map: the value of each knob.
        constraints: accepted as in TVM, with no effect.
    """

    def __init__(self, index: int, code_hash: Any, entity_map: Mapping[str, Entity], constraints: object = ()) -> None:
        super().__init__()
        self.index, self.code_hash, self._entity_map = index, code_hash, dict(entity_map)

    def _define(self, name: str, outputs: int, make: Callable[[], KnobSpace]) -> list[VirtualAxis]:
        return (
            [VirtualAxis() for _ in range(outputs)]
            if name in self._entity_map
            else super()._define(name, outputs, make)
        )

    def get_flatten_feature(self) -> np.ndarray:
        """Collect the numbers among the knobs' values."""
        parts = (part for x in self._entity_map.values() for part in np.ravel(np.array(x.plain, object)))
        return np.array([part for part in parts if isinstance(part, int | float)], "float32")

    def get_other_option(self) -> dict[str, Any]:
        """Collect the values of the knobs that `define_knob` made, by name."""
        return {name: x.val for name, x in self._entity_map.items() if isinstance(x, OtherOptionEntity)}

    def to_json_dict(self) -> dict[str, Any]:
        """Describe the config in plain data, which `from_json_dict` reads."""
        entities = [(name, x.kind, x.plain) for name, x in self._entity_map.items()]
        return {"index": plain(self.index), "code_hash": self.code_hash, "entity": entities}

    @staticmethod
    def from_json_dict(json_dict: Mapping[str, Any]) -> ConfigEntity:
        """Make a config from its description.

        Args:
            json_dict: what `to_json_dict` returned.
        """
        try:
            entities = {str(name): BY_KIND[kind](value) for name, kind, value in json_dict["entity"]}
        except (KeyError, TypeError, ValueError) as error:
            raise ArgumentError(
                "this is not what to_json_dict gives", why=repr(error), fix="pass a config's to_json_dict() unchanged"
            ) from None
        return ConfigEntity(json_dict.get("index", -1), json_dict.get("code_hash"), entities)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{list(self._entity_map.items())},{self.code_hash},{self.index}"


class FallbackConfigEntity(ConfigEntity):
    """The config when no log has one. A template may set its knobs to a good guess."""

    is_fallback = True

    def __init__(self) -> None:
        super().__init__(-1, None, {})

    def _define(self, name: str, outputs: int, make: Callable[[], KnobSpace]) -> list[VirtualAxis]:
        """Define a knob afresh if its values have changed, as a fallback outlives a run of the template."""
        if name in self.space_map and self.space_map[name].values != make().values:
            self._entity_map.pop(name, None)
        return super()._define(name, outputs, make)

    def fallback_split(self, name: str, constraints: Sequence[int]) -> None:
        """Set a split to the largest factors within limits, from the innermost loop out.

        Args:
            name: the knob.
            constraints: a limit for each loop, or -1 for none.
        """
        if len(self[name].size) != len(constraints):
            raise ScheduleError(
                f"{name} has {len(self[name].size)} loops, but {len(constraints)} limits are given",
                fix="give one limit for each loop, with -1 for no limit",
            )
        rest, sizes = self.space_map[name].product, list[int]()
        for limit in reversed(constraints):
            sizes.insert(0, max(n for n in policies.factors_of(rest) if n <= max(limit, 1) or limit == -1))
            rest //= sizes[0]
        self[name] = SplitEntity(sizes)

"""A schedule that writes down its own script: each primitive is applied, and noted as a line of Python."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from tex.autoschedule.common.choices import Choices
from tex.schedule.hybrid.stage import HybridStage
from tex.schedule.schedule import TensorsOrOps, create_schedule
from tex.schedule.stage import Stage
from tex.target.c.names import identifier
from tex.te.declare import thread_axis
from tex.te.tensor import Tensor
from tex.tir.axis import AxisKind, IterVar

_RESERVED = ("s", "te", "outputs", "schedule", "stage", *keyword.kwlist)
_SHORT_SUFFIXES = {".outer": "o", ".inner": "i", ".fused": "", ".c": ""}  # of axes
_Value = TypeVar("_Value")
_Args = ParamSpec("_Args")


class Plan:
    """A schedule, with the choices that led to it and the script that makes it.

    Its primitives are those of `Schedule`. Where those make a stage of several tensors, the first stands for them all.
    """

    def __init__(
        self, outputs: TensorsOrOps, config: Mapping[str, Any] | None = None, constants: Collection[Tensor] = ()
    ) -> None:
        self.constants = constants  # inputs that are the same in every call
        self.precomputed: list[Tensor] = []  # stages made from those alone, which the caller must run beforehand
        self.schedule, self.choices = create_schedule(outputs), Choices(config)
        self._names: dict[object, str] = {}
        self._taken = set(_RESERVED)
        self._lines = ["s = te.create_schedule(outputs)"]
        tensors = [stage.op.output(0) for stage in self.schedule.stages]
        self._assign(tensors, "(stage.op.output(0) for stage in s.stages)")

    def __getitem__(self, tensor: Tensor) -> PlannedStage:
        return PlannedStage(self, tensor)

    def script(self) -> str:
        body = "".join(f"    {line}\n" if line else "\n" for line in [*self._lines, "return s"])
        return f"from tex import te\n\n\ndef schedule(outputs):\n{body}"

    def choose(self, tensor: Tensor, aspect: str, pick: _Value, others: Iterable[_Value]) -> _Value:
        """Return `pick`, unless the config asks for one of the others. Tuning records hold these names and values."""
        return self.choices.choose(f"{self._arguments(tensor, tensor.op.output(0))}.{aspect}", pick, others)

    def readers_of(self, tensor: Tensor) -> list[Tensor]:
        """List the stages whose own rules read a tensor now."""
        return [x.origin_op.output(0) for x in self.schedule.stages if tensor in x.op.input_tensors]

    def paragraph(self) -> None:
        if self._lines[-1]:
            self._lines.append("")

    def cache_read(self, tensor: Tensor, scope: str, readers: list[Tensor], **options: bool) -> Tensor:
        return self._add_stage("cache_read", tensor, scope, readers, **options)

    def recompute(self, tensor: Tensor, readers: list[Tensor]) -> Tensor:
        return self._add_stage("recompute", tensor, readers)

    def chain(self, tensors: list[Tensor], factor: int, split: bool = False) -> list[Tensor]:
        arguments = self._arguments(tensors[0], tensors, factor, **({"split": True} if split else {}))
        self._assign(members := self.schedule.chain(tensors, factor, split), f"s.chain({arguments})")
        return members

    def compute_together(self, tensors: list[Tensor]) -> Tensor:
        joined = self.schedule.compute_together(tensors)[0]
        self._assign(joined, f"s.compute_together({self._arguments(joined, tensors)})[0]")
        return joined

    def cache_write(self, tensor: Tensor, scope: str, **options: bool) -> Tensor:
        return self._add_stage("cache_write", tensor, scope, **options)

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int) -> Tensor:
        parts = self._add_stage("rfactor", tensor, axis, factor_axis)
        for kept in parts.op.reduce_axis:  # at sizes with a tail these are new axes, so the script asks for them again
            self._names.pop(kept, None)
        return parts

    def factor_out(self, tensor: Tensor) -> Tensor:
        return self._add_stage("factor_out", tensor)

    def reindex(self, tensor: Tensor, reader: Tensor) -> Tensor:
        return self._add_stage("reindex", tensor, reader)

    def as_matrices(
        self, tensor: Tensor, rows: IterVar, columns: IterVar, terms: IterVar, transposed: tuple[bool, bool]
    ) -> list[Tensor]:
        return self._add_stages("as_matrices", tensor, rows, columns, terms, transposed=transposed)

    def in_slabs(self, tensor: Tensor, axis: IterVar, factor: int, through: list[Tensor]) -> list[Tensor]:
        made = self._add_stages("in_slabs", tensor, axis, factor, through)
        self._assign(self.schedule[tensor].leaf_iter_vars, f"s[{self._names[tensor]}].leaf_iter_vars")
        return made

    def in_pieces(self, tensor: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
        return self._add_stages("in_pieces", tensor, left, right)

    def in_chunks(self, tensor: Tensor, factor: int) -> list[Tensor]:
        return self._add_stages("in_chunks", tensor, factor)

    def checkpoint(self, tensor: Tensor, factor: int, offset: int) -> list[Tensor]:
        return self._add_stages("checkpoint", tensor, factor, offset)

    def winograd(self, tensor: Tensor, tile_size: int, guarded: bool) -> list[Tensor]:
        return self._add_stages("winograd", tensor, tile_size, guarded)

    def _add_stages(self, primitive: str, tensor: Tensor, *args: object, **named: object) -> list[Tensor]:
        source = f"s.{primitive}({self._arguments(tensor, tensor, *args, **named)})"
        made: list[Tensor] = getattr(self.schedule, primitive)(tensor, *args, **named)
        self._assign(made, source)
        return made

    def _add_stage(self, primitive: str, tensor: Tensor, *args: object, **named: object) -> Tensor:
        source = f"s.{primitive}({self._arguments(tensor, tensor, *args, **named)})"
        made: Tensor | list[Tensor] = getattr(self.schedule, primitive)(tensor, *args, **named)
        if isinstance(made, list):
            made, source = made[0], f"{source}[0]"
        self._assign(made, source)
        return made

    def _arguments(self, owner: Tensor, /, *args: object, **named: object) -> str:
        """Spell arguments for the script. An axis that has no name yet is one of the `owner`'s own."""

        def text(value: object) -> str:
            match value:
                case list():
                    return f"[{', '.join(map(text, value))}]"
                case Stage():
                    return f"s[{text(value.origin_op.output(0))}]"
                case Tensor(op=op, value_index=index):
                    if op.output(0) not in self._names:  # a stage that a primitive added beside those that it returned
                        place = self.schedule.stages.index(self.schedule[op])
                        self._assign(op.output(0), f"s.stages[{place}].origin_op.output(0)")
                    return f"{self._names[op.output(0)]}.op.output({index})" if index else self._names[value]
                case IterVar(thread_tag=tag, name=name) if tag:
                    return f'te.thread_axis("{tag}")' if name == tag else f'te.thread_axis("{tag}", name="{name}")'
                case IterVar():
                    if value not in self._names:
                        op = self.schedule[owner].op
                        part = "axis" if value in set(op.axis) else "reduce_axis"
                        self._assign(getattr(op, part), f"s[{text(owner)}].op.{part}")
                    return self._names[value]
            return f'"{value}"' if isinstance(value, str) else str(value)

        return ", ".join([*map(text, args), *(f"{key}={text(value)}" for key, value in named.items())])

    def _assign(self, result: Any, source: str) -> None:
        if isinstance(result, list | tuple):
            names = ", ".join(map(self._name, result))
            source = f"({names},) = {source}" if len(result) == 1 else f"{names} = {source}"
        elif result is not None:
            source = f"{self._name(result)} = {source}"
        self._lines.append(source)

    def _name(self, thing: Tensor | IterVar) -> str:
        name = thing.op.name if isinstance(thing, Tensor) else thing.name
        if isinstance(thing, IterVar):
            for long, short in _SHORT_SUFFIXES.items():
                name = name.replace(long, short)
        stem = identifier(name)[:24].rstrip("_")
        options = (f"{stem}_{n}" if n else stem for n in count())
        self._names[thing] = chosen = next(x for x in options if x not in self._taken)
        self._taken.add(chosen)
        return chosen


def _recorded(
    primitive: Callable[Concatenate[Any, _Args], _Value],
) -> Callable[Concatenate[PlannedStage, _Args], _Value]:
    """Make a method that has the signature of a stage's primitive, and also notes each call in the script."""
    return lambda self, /, *args, **named: self._apply(primitive.__name__, self.tensor, *args, **named)


class PlannedStage:
    """A stage of a plan, with the primitives of `Stage`. It names stages by their tensors, and threads by tags."""

    def __init__(self, plan: Plan, tensor: Tensor) -> None:
        self._plan, self._stage = plan, plan.schedule[tensor]
        self.tensor, self.op = tensor, self._stage.op

    split = _recorded(Stage.split)
    fuse = _recorded(Stage.fuse)
    tile = _recorded(Stage.tile)
    reorder = _recorded(Stage.reorder)
    unroll = _recorded(Stage.unroll)
    vectorize = _recorded(Stage.vectorize)
    parallel = _recorded(Stage.parallel)
    alternate = _recorded(Stage.alternate)
    prefetch = _recorded(Stage.prefetch)
    tensorize = _recorded(Stage.tensorize)
    compute_inline = _recorded(Stage.compute_inline)
    set_scope = _recorded(Stage.set_scope)
    storage_align = _recorded(Stage.storage_align)
    swizzle = _recorded(Stage.swizzle)
    bulk_copy = _recorded(Stage.bulk_copy)
    pipeline = _recorded(Stage.pipeline)
    mma = _recorded(Stage.mma)
    double_buffer = _recorded(Stage.double_buffer)
    sum_in_blocks = _recorded(Stage.sum_in_blocks)
    reverse_blocks = _recorded(Stage.reverse_blocks)
    quick_math = _recorded(Stage.quick_math)
    skip_masked = _recorded(Stage.skip_masked)
    inline = _recorded(HybridStage.inline)

    @property
    def leaves(self) -> list[IterVar]:
        """Its spatial loops, from the outermost in."""
        return [x for x in self._stage.leaf_iter_vars if x.kind is AxisKind.SPATIAL]

    def bind(self, axis: IterVar, tag: str, name: str = "") -> None:
        self._apply("bind", self.tensor, axis, thread_axis(tag, name=name or tag))

    def compute_at(self, parent: Tensor, axis: IterVar) -> None:
        self._apply("compute_at", parent, self._plan.schedule[parent], axis)

    def compute_with(self, leader: Tensor, axis: IterVar) -> None:
        self._apply("compute_with", leader, self._plan.schedule[leader], axis)

    def follow(self, scan: Tensor) -> IterVar:
        step: IterVar = self._apply("follow", self.tensor, scan)
        return step

    def carry_along(self, host: Tensor, axis: IterVar) -> None:
        self._apply("carry_along", host, self._plan.schedule[host], axis)

    def distribute(self, rows: IterVar, columns: IterVar, like: Tensor) -> IterVar:
        pair: IterVar = self._apply("distribute", self.tensor, rows, columns, self._plan.schedule[like])
        return pair

    def in_registers(self, rows: IterVar | None, columns: IterVar | None, like: Tensor) -> None:
        self._apply("in_registers", self.tensor, rows, columns, self._plan.schedule[like])

    def fused(self, axes: Sequence[IterVar]) -> IterVar:
        """Make one loop of these axes. A single one takes no line of the script."""
        return self.fuse(*axes) if len(axes) > 1 else axes[0]

    def _apply(self, primitive: str, owner: Tensor, /, *args: object, **named: object) -> Any:
        stage, arguments = self._plan._arguments(owner, self._stage), self._plan._arguments(owner, *args, **named)
        result = getattr(self._stage, primitive)(*args, **named)
        self._plan._assign(result, f"{stage}.{primitive}({arguments})")
        return result


def rearranged(plan: Plan, tensor: Tensor, order: Sequence[IterVar], scope: str) -> Tensor:
    """Move a tensor's computation to a stage that is stored in this order of its loops, as `cache_write` does."""
    plan[tensor].reorder(*order)
    cache = plan.cache_write(tensor, scope)
    plan[tensor].compute_inline()
    return cache

"""A model as a graph of tensors, and the steps that compile it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tex.driver.parameters import free_inputs
from tex.errors import ArgumentError
from tex.graph.model.assembly import assemble
from tex.graph.model.constants import Constants
from tex.graph.model.fusion import Group, find_groups
from tex.graph.model.layouts import put_filters_last
from tex.graph.model.scales import fold_scales
from tex.graph.model.sizes import ModelSizes
from tex.runtime.deploy.model import Model
from tex.runtime.devices.conversion import converted
from tex.schedule.schedule import create_schedule
from tex.target.target import Target
from tex.te.declare import as_tensor, compute
from tex.te.tensor import PlaceholderOp, Tensor, producers_first
from tex.tir.expr import Expr, IntImm
from tex.tir.indices import as_list

if TYPE_CHECKING:
    from distributed import Client

    from tex.graph.model.tuning import ModelResult
    from tex.runtime.files import AnyPath
    from tex.tune.engine import StrategyMaker
    from tex.tune.measure.bench import Timing


class Graph:
    """A whole model, which `compile` makes ready to run.

    Its extents may be expressions of `te.var`s, each of which is by itself an extent of some input.

    Args:
        inputs: the placeholders for which a call gives an array.
        outputs: the tensors that it returns.
        constants: an array for each other placeholder, such as a weight.
        output_names: the names of the outputs, by default those of the tensors.
        requirements: conditions on the sizes, each with the reason to give a call that breaks it.
    """

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        constants: Mapping[Tensor, Any] | None = None,
        output_names: Sequence[str] | None = None,
        *,
        requirements: Mapping[Expr, str] | None = None,
    ) -> None:
        self.inputs: list[Tensor] = as_list(inputs)
        self.outputs: list[Tensor] = [as_tensor(x) for x in as_list(outputs)]
        for x in (*self.inputs, *self.outputs, *(constants or {})):
            if not isinstance(x, Tensor):
                raise ArgumentError(
                    f"a graph is made of tensors, not of {x!r}",
                    fix="declare it with te.placeholder, and put its array in constants",
                )
        self.constants = {x: np.asarray(array) for x, array in (constants or {}).items()}
        self.output_names = list(output_names or (x.name for x in self.outputs))
        self.requirements = dict(requirements or {})
        self._check()

    def _check(self) -> None:
        if not self.outputs or len(self.output_names) != len(self.outputs):
            raise ArgumentError(
                "a graph needs at least one output, and a name for each",
                fix="list the outputs, with as many output_names or none",
            )
        given = [*self.inputs, *self.constants]
        for x in given:
            if not isinstance(x.op, PlaceholderOp) or (x in self.constants and x in self.inputs):
                raise ArgumentError(
                    f"{x.name} must be a placeholder, and either an input or a constant",
                    fix="list only placeholders, each in inputs or in constants",
                )
        if len({x.name for x in self.inputs}) < len(self.inputs):
            raise ArgumentError("two inputs of the graph have one name", fix="give te.placeholder a name for each")
        if missing := set(free_inputs(create_schedule(self.outputs))).difference(given):
            what = f"the graph reads {missing.pop().name}, which is neither an input nor a constant"
            raise ArgumentError(what, fix="add it to inputs, or give its array in constants", kind="missing-argument")
        sizes = ModelSizes(self.inputs, self.requirements)
        for op in producers_first(x.op for x in (*given, *self.outputs)):
            sizes.check_determine(op)
            if vectors := [x for x in op.outputs if x.dtype.lanes > 1]:
                what = f"{vectors[0].name} is {vectors[0].dtype}, but a graph needs plain elements"
                raise ArgumentError(what, fix="give the lanes a dimension of their own", kind="dynamic-extent")
        for x, array in self.constants.items():
            if not all(isinstance(extent, IntImm) for extent in x.shape) or array.shape != tuple(map(int, x.shape)):
                raise ArgumentError(
                    f"the constant {x.name} has the shape {x.shape}, but its array has {array.shape}",
                    fix="reshape the array, or mend the placeholder",
                )
            converted(array, x.dtype, f"the constant {x.name}")  # to refuse now what its dtype cannot hold

    def compile(self, target: Target | str = "c", name: str = "default", *, winograd: bool = True) -> Model:
        """Compile the graph into a model, with a kernel for each fused group of stages.

        Args:
            target: the target, as in `tex.build`.
            name: the model's name.
            winograd: whether a convolution may use Winograd's algorithm, as in `tex.jit`.
        """
        groups, outputs, constants = self._in_groups(target := Target(target))
        named = [*zip(self.output_names, outputs, strict=True)]
        sizes = ModelSizes(self.inputs, self.requirements)
        return assemble(groups, self.inputs, sizes, named, constants, target, str(name), winograd)

    def tune(
        self,
        trials: int = 200,
        target: Target | str = "c",
        *,
        sizes: Mapping[str, float] | None = None,
        winograd: bool = True,
        strategy: str | StrategyMaker = "learned",
        log: AnyPath | None = None,
        seed: int | None = 0,
        timing: Timing | None = None,
        client: Client | None = None,
        progress: bool = True,
    ) -> ModelResult:
        """Search for faster kernels where the time goes, and commit the records that `compile` then uses.

        Args:
            trials: the most schedules to measure besides the untuned ones, those in the log included.
            target: the target, as in `compile`.
            sizes: the value of each symbolic size to time at, by name; by default its hint.
            winograd: as in `compile`.
            strategy: as in `tex.tune.search`.
            log: a file that gets each trial as it ends, and from which the same call resumes.
            seed: the strategy's seed, or None for a new one each time.
            timing: how a trial is measured.
            client: a Dask client, whose workers then measure.
            progress: whether to show a bar.
        """
        from tex.graph.model.tuning import Search, tune_model  # here, as compiling needs no tuner

        search = Search(trials, strategy, log, seed, timing, client, progress)
        return tune_model(self, Target(target), winograd, sizes, search)

    def _in_groups(self, target: Target) -> tuple[list[Group], list[Tensor], Constants]:
        """Run the passes. Give the group of each kernel, the outputs as they are then, and the constants."""
        constants = Constants(self.constants)
        # Each output gets memory of its own, even one that is an input, a constant or another output.
        outputs = [
            compute(x.shape, x, x.name) if x in self.outputs[:n] or x in self.inputs or constants.has(x) else x
            for n, x in enumerate(self.outputs)
        ]
        outputs = fold_scales(outputs, constants)
        outputs = put_filters_last(outputs, constants) if target.kind.device == "cpu" else outputs
        return find_groups(outputs, constants), outputs, constants

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{x.name}{x.shape}" for x in group) for group in (self.inputs, self.outputs))
        return f"Graph({inputs} -> {outputs}, {len(self.constants)} constants)"

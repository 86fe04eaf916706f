"""`tex.jit`: from tensors to a function of arrays, with no schedule from the user."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from tex.autoschedule.common.choices import Config
from tex.base.cached_property import cached_property
from tex.base.notebook_hooks import notebook_hook
from tex.driver.parameters import checked_graph
from tex.driver.report.report import KernelReport
from tex.dtype import BFLOAT16
from tex.errors import AliasingError, ArgumentError
from tex.graph.compile import CompiledGraph, Options, compile_graph
from tex.graph.contiguous import contiguous
from tex.graph.sizes import Sizes
from tex.runtime.call.placing import quickly_placed
from tex.runtime.call.results import ResultLayout
from tex.runtime.devices.device import cuda, device
from tex.runtime.devices.faults import awaited
from tex.runtime.devices.streams import library_of
from tex.runtime.devices.views import ON_HOST
from tex.runtime.ndarray import NDArray, array, empty, from_dlpack, numpy_empty
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tir.indices import as_list


def jit(
    inputs: Any,
    outputs: Any,
    target: Target | str = "c",
    *,
    name: str = "jit",
    checked: bool | None = None,
    winograd: bool = True,
    config: Mapping[str, Any] | None = None,
) -> Jitted:
    """Schedule and compile a graph, into a function that takes arrays and returns the outputs.

    Args:
        inputs: the placeholders and variables for which a call gives an array or a number, in that order.
        outputs: the tensor to compute, or several.
        target: the target, as in `tex.build`.
        name: the function's name.
        checked: how indices from data are tested, as in `tex.build`.
        winograd: whether a convolution may use Winograd's algorithm. Without it, each sums the products it declares.
        config: the knobs of the schedule. By default they are those of the best record that tuning has committed, and
            with `{}` the scheduler's own picks.
    """
    options = Options(str(name), checked, bool(winograd), config)
    return Jitted(compile_graph(*checked_graph(inputs, outputs), Target(target), options))


class Jitted:
    """A function from `tex.jit`. It returns NumPy's arrays, unless it is given tex's own, or any on a GPU."""

    def __init__(self, graph: CompiledGraph) -> None:
        self._graph, self.inputs, self.outputs, self.target = graph, graph.inputs, graph.outputs, graph.target
        self.module, args = graph.module, [*self.inputs, *self.outputs]
        self._on_cpu = self.target.kind.device == "cpu"
        self._on_cuda = self.target.kind.device == "cuda" and not self.target.kind.build
        self._output_sizes = Sizes(self.inputs, self.outputs)
        self._has_scalars = not all(isinstance(x, Tensor) for x in self.inputs)
        self._dtypes = [x.dtype for x in self.outputs]
        is_ordinary = all(isinstance(x, Tensor) and x.dtype.lanes == 1 and x.dtype is not BFLOAT16 for x in args)
        self._takes_numpy = self._on_cpu and is_ordinary  # as it is, with nothing to convert

    @property
    def config(self) -> Config:
        """The value of each knob of the schedule."""
        return {name: knob.value for name, knob in self._graph.plan.choices.knobs.items()}

    @property
    def schedule(self) -> Schedule:
        """The schedule that tex chose."""
        return self._graph.plan.schedule

    @cached_property
    def _shapes(self) -> Callable[[tuple[Any, ...]], list[list[int]]]:
        return lru_cache(64)(self._output_shapes)

    @cached_property
    def _layouts(self) -> Callable[[tuple[Any, ...], int], list[ResultLayout]]:
        def layouts(key: tuple[Any, ...], index: int) -> list[ResultLayout]:
            return [ResultLayout(*x, cuda(index)) for x in zip(self._shapes(key), self._dtypes, strict=True)]

        return lru_cache(64)(layouts)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_shapes", "_layouts", "_output_sizes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _output_sizes=Sizes(state["inputs"], state["outputs"]))

    def script(self) -> str:
        """Write Python that defines `schedule(outputs)`, which makes this schedule anew. It is yours to edit."""
        return self._graph.plan.script()

    def report(self, arch: str | None = None, **sizes: int) -> list[KernelReport]:
        """Tell what a GPU would make of each kernel, as `Module.report` does.

        Args:
            arch: an architecture such as "sm_90"; by default the target's.
            sizes: the value of each symbolic size, as in `n=1024`.
        """
        return self.module.report(arch, **sizes)

    def __call__(self, *args: Any, out: Any = None) -> Any:
        """Compute the outputs, and return the one or a tuple of several.

        Args:
            args: an array or a number for each input.
            out: an array to fill, or one for each output, in place of new ones.
        """
        if self._takes_numpy and len(args) == len(self.inputs) and _are_plain(args):
            if out is None:
                fresh = [*map(numpy_empty, self._shapes(tuple([x.shape for x in args])), self._dtypes)]
                self.module(*args, *fresh)
                return fresh[0] if len(fresh) == 1 else tuple(fresh)
            if type(out) is np.ndarray and len(self.outputs) == 1:
                self._fill(args, [out])
                return out
        elif self._on_cuda and len(args) == len(self.inputs) and (returned := self._queued(args, out)) is not None:
            return returned
        return self._call_with_any(args, out)

    def _queued(self, args: Sequence[Any], out: Any) -> Any:
        """Make a call whose arrays are ready on a GPU, or else return None."""
        given: Sequence[Any] = () if out is None else out if type(out) in (list, tuple) else (out,)
        if (out is not None and len(given) != len(self.outputs)) or not (found := quickly_placed((*args, *given))):
            return None
        records, launcher = found
        if out is None:
            key = (
                self._output_sizes.given_by(args)
                if self._has_scalars
                else tuple([getattr(x, "shape", ()) for x in args])
            )
            given = [layout.new_array(launcher) for layout in self._layouts(key, launcher.device.device_id)]
            records += b"".join([x._record for x in given])
        self.module.entry_func.run_packed(records, (*args, *given), launcher)
        return given[0] if len(given) == 1 else tuple(given)

    def _call_with_any(self, args: tuple[Any, ...], out: Any) -> Any:
        given = [] if out is None else as_list(out)
        if len(args) != len(self.inputs) or (out is not None and len(given) != len(self.outputs)):
            wanted, actual = (self.inputs, args) if len(args) != len(self.inputs) else (self.outputs, given)
            what = f"{', '.join(x.name for x in wanted)} take {len(wanted)} value(s), but {len(actual)} were given"
            raise ArgumentError(
                what,
                fix="pass one for each, in that order; outputs are returned, or go in out=",
                kind="argument-mismatch",
            )
        values = [
            self._taken(x) if isinstance(declared, Tensor) else x for declared, x in zip(self.inputs, args, strict=True)
        ]
        stays = any(isinstance(x, NDArray) or (hasattr(x, "shape") and not _is_on_host(x)) for x in args)
        if self._on_cuda and stays and out is None and (returned := self._queued(values, None)) is not None:
            return returned
        arrays = [x for x in values if isinstance(x, NDArray)]
        place = arrays[0].device if arrays else device(self.target.kind.device)
        if given:
            results = [self._taken(x, is_output=True) for x in given]
        else:
            key = self._output_sizes.given_by(values)
            results = [empty(shape, x.dtype, place) for x, shape in zip(self.outputs, self._shapes(key), strict=True)]
        copied = [(x, y) for x, y in zip(given, results, strict=False) if y is not x and _is_on_host(x)]
        with awaited() if copied or not (given or stays) else nullcontext():  # as the copy to the host waits anyway
            self._fill(values, results)
        for theirs, ours in copied:
            from_dlpack(theirs).copyfrom(ours)
        returned = given or (results if stays else [np.asarray(x) for x in results])
        return returned[0] if len(returned) == 1 else tuple(returned)

    def _fill(self, values: Sequence[Any], results: Sequence[Any]) -> None:
        """Run the function, on copies of the inputs if the schedule, which the user did not choose, forbids overlap."""
        try:
            self.module(*values, *results)
        except AliasingError:
            if not any(isinstance(x, np.ndarray) for x in values):
                raise
            self.module(*(x.copy() if isinstance(x, np.ndarray) else x for x in values), *results)

    def _taken(self, x: Any, is_output: bool = False) -> Any:
        """Bring an array to the right device, and make it contiguous if it is only read."""
        if isinstance(x, np.generic):
            x = np.asarray(x)
        elif library_of(x) == "torch" and not is_output:
            x = x.resolve_neg()
        if not self._on_cpu and not isinstance(x, NDArray) and hasattr(x, "shape"):
            x = array(from_dlpack(x), device(self.target.kind.device)) if _is_on_host(x) else from_dlpack(x)
        if is_output:
            return x
        if isinstance(x, NDArray):
            return contiguous(x)
        if not hasattr(x, "__dlpack__") or not _is_on_host(x):
            return x
        on_host = x if isinstance(x, np.ndarray) else np.asarray(from_dlpack(x))
        return on_host if on_host.flags.c_contiguous else on_host.copy()

    def _output_shapes(self, key: tuple[Any, ...]) -> list[list[int]]:
        """Work out the outputs' shapes from the inputs' shapes and scalars. If those are wrong, the call says how."""
        return [[n if isinstance(n, int) else 0 for n in shape] for shape in self._output_sizes.of_outputs(key)]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(x.name for x in group) for group in (self.inputs, self.outputs))
        return f"jit({inputs} -> {outputs}, target={self.target})"

    _repr_html_ = notebook_hook("code:jit_html")


def _are_plain(args: tuple[Any, ...]) -> bool:
    return all(type(x) is np.ndarray and x.flags.c_contiguous for x in args)


def _is_on_host(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) or (
        hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in ON_HOST
    )

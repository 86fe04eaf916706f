"""From groups to a model: build their kernels, compute their weights, and write down the program that calls them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, takewhile
from typing import NamedTuple

from tex.arith.hints import guess_size
from tex.autoschedule.common.graph import work
from tex.base import cpuinfo
from tex.graph.compile import Arguments, Options, compile_graph
from tex.graph.model.constants import Constants
from tex.graph.model.fusion import Group
from tex.graph.model.memory import share_storage
from tex.graph.model.patterns import ConstantFolder, Pattern
from tex.graph.model.sizes import ModelSizes, sizes_in
from tex.runtime.call.function import CompiledFunction
from tex.runtime.deploy.model import Model, empty_weights
from tex.runtime.deploy.model_interface import c_name
from tex.runtime.deploy.program import KernelCall, ModelProgram, Value, fingerprint
from tex.runtime.module import Module
from tex.runtime.ndarray import NDArray
from tex.target.target import Target
from tex.te.declare import placeholder
from tex.te.fingerprint import identity
from tex.te.tensor import ComputeOp, Operation, Tensor
from tex.tir.expr import Var
from tex.tir.node import find
from tex.tir.text import distinct_names
from tex.tune.keys import digest

_LONGEST_LABEL = 60


class _Kernel(NamedTuple):
    arguments: Arguments
    function: Future[CompiledFunction]
    prepare: Future[CompiledFunction] | None


class _Packed(NamedTuple):
    """The weights of a kernel, and stand-ins for the forms that `prepare` makes of them."""

    prepare: CompiledFunction
    sources: list[Tensor]
    results: list[Tensor]


def assemble(
    groups: Sequence[Group],
    inputs: Sequence[Tensor],
    sizes: ModelSizes,
    outputs: Sequence[tuple[str, Tensor]],
    constants: Constants,
    target: Target,
    name: str,
    winograd: bool,
) -> Model:
    fixed = fixed_inputs(groups, constants)
    table = _Values([*inputs, *constants.arrays], outputs, sizes)
    steps, kernels = [], _build_kernels(groups, fixed, target, name, winograd)
    packed = []
    for group, flags, kernel, label in zip(groups, fixed, kernels, distinct_names(map(_label, groups)), strict=True):
        own = [x for x, is_fixed in zip(group.inputs, flags, strict=True) if is_fixed]
        prepared = [placeholder(shape, dtype) for shape, dtype in kernel.arguments.prepared]
        scalars = scalars_of(group.inputs, group.ops)
        read = (group.inputs[n - len(scalars)] for n in kernel.arguments.inputs[len(scalars) :])
        args = [table.parameter(x) if x in own else table.number(x) for x in read]
        args += [*map(table.parameter, prepared), *map(table.number, group.outputs)]
        packed += [_Packed(kernel.prepare.result(), own, prepared)] if kernel.prepare else []
        function, names = kernel.function.result().entry.name, tuple(sizes.names[x] for x in scalars)
        steps.append(KernelCall(function, tuple(args), names, label))

    ports = [*map(table.number, inputs)], list(table.weights.values()), [table.number(x) for _, x in outputs]
    values = share_storage(table.values, table.typical_bytes, steps, {n for numbers in ports for n in numbers})
    folded = {x.name: fingerprint(array, array.dtype.name) for x, array in constants.arrays.items()}
    program = ModelProgram(name, target.kind.device, values, *ports, steps, folded, sizes.requirements)
    model = Model(program, Module(dict.fromkeys(x.function.result() for x in kernels)), empty_weights(program))
    parameters = {x: model.params[values[number].name] for x, number in table.weights.items()}
    _fill(parameters, packed, ConstantFolder(constants.arrays))
    return model


def fixed_inputs(groups: Sequence[Group], constants: Constants) -> list[list[bool]]:
    """Tell, for each input of each group, whether it is a weight: a constant that no other group computes."""
    made = {x for group in groups for x in group.outputs}
    return [[x not in made and constants.has(x) for x in group.inputs] for group in groups]


def scalars_of(inputs: Sequence[Tensor], ops: Sequence[Operation]) -> list[Var]:
    """List the sizes that a kernel takes first, as scalars. It might not be able to solve them from its arrays."""
    return [*dict.fromkeys([*sizes_in(ops), *(var for x in inputs for extent in x.shape for var in find(extent, Var))])]


def _label(group: Group) -> str:
    """Name a step after the stages that compute something, as in "fused_dense_relu"."""
    working = [op for op in group.ops if not isinstance(op, ComputeOp) or op.reduction is not None or work(op.body)]
    families: dict[str, list[list[str]]] = {}  # the stages of one operator, such as softmax_exp and softmax_norm
    for parts in (c_name(op.name.removeprefix("T_")).strip("_").split("_") for op in working or group.ops):
        families.setdefault(parts[0], []).append(parts)
    words = (word for names in families.values() for word in _shared_start(names))
    return "_".join(["fused", *words])[:_LONGEST_LABEL].rstrip("_")


def _shared_start(names: Sequence[Sequence[str]]) -> list[str]:
    return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False))]


def _fill(parameters: dict[Tensor, NDArray], packed: Sequence[_Packed], evaluate: ConstantFolder) -> None:
    """Write each parameter in its place. Only one kernel's weights are on their way at a time."""
    for prepare, sources, results in packed:
        prepare(*evaluate(sources), *map(parameters.pop, results))
    for x, array in parameters.items():
        array.copyfrom(*evaluate([x]))


def _build_kernels(
    groups: Sequence[Group], fixed: Sequence[Sequence[bool]], target: Target, name: str, winograd: bool
) -> list[_Kernel]:
    """Compile each group. While the C compiler has one, Python works on the next."""
    patterns = [Pattern.for_kernel(group, target) for group in groups]
    keys = [(identity(*pattern), *flags) for pattern, flags in zip(patterns, fixed, strict=True)]
    first: dict[Hashable, int] = {key: n for n, key in reversed(list(enumerate(keys)))}
    unique = digest(str(target), repr([x for x in keys if isinstance(x[0], str)]))[:8]  # models may be linked together
    stem = f"{c_name(name)[:24]}_{unique}".lstrip("_0123456789")

    kernels: dict[int, _Kernel] = {}
    with ThreadPoolExecutor(cpuinfo.cores()) as pool:
        try:
            for n in sorted(first.values()):
                constants = [x for x, is_fixed in zip(patterns[n].inputs, fixed[n], strict=True) if is_fixed]
                inputs: list[Tensor | Var] = [*scalars_of(groups[n].inputs, groups[n].ops), *patterns[n].inputs]
                options = Options(f"kernel{n}_{stem}", winograd=winograd, is_compact=True, is_kernel=True)
                graph = compile_graph(inputs, patterns[n].outputs, target, options, constants)
                function = pool.submit(graph.code.load)
                prepare = pool.submit(graph.preparation.load) if graph.arguments.prepared else None
                kernels[n] = _Kernel(graph.arguments, function, prepare)
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise
    return [kernels[first[key]] for key in keys]


class _Values:
    def __init__(self, named: Sequence[Tensor], outputs: Sequence[tuple[str, Tensor]], sizes: ModelSizes) -> None:
        self.values: list[Value] = []
        self.typical_bytes: list[int] = []
        self._sizes = sizes
        self.weights: dict[Tensor, int] = {}
        self._numbers: dict[Tensor, int] = {}
        self._names, taken = {x: name for name, x in outputs}, {x.name for x in named}
        self._free_names = (f"p{n}" for n in count() if f"p{n}" not in taken)

    def _add(self, x: Tensor, name: str) -> None:
        self._numbers[x] = len(self.values)
        self.values.append(Value(name, self._sizes.shape(x), str(x.dtype)))
        self.typical_bytes.append(guess_size(x.shape) * x.dtype.itemsize)

    def number(self, x: Tensor) -> int:
        if x not in self._numbers:
            self._add(x, self._names.get(x, x.name))
        return self._numbers[x]

    def parameter(self, x: Tensor) -> int:
        if x not in self._numbers:
            self._add(x, next(self._free_names))
            self.weights[x] = self._numbers[x]
        return self._numbers[x]

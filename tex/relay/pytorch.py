"""A module of PyTorch as a graph, by way of PyTorch's own exporter to ONNX."""

from __future__ import annotations

import copy
import importlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from tex.base.extras import need
from tex.base.forks import temporary_folder
from tex.errors import ArgumentError, TexError
from tex.frontend.onnx.model import from_onnx
from tex.frontend.onnx.protos import Proto, load, onnx, tensor_of
from tex.frontend.onnx.values import array_in
from tex.graph.model.graph import Graph
from tex.relay.aliases import check_script
from tex.relay.tracing import watch

_OPSET = 18
_HARMLESS = "no signature found|Constant folding|.*batch_size other than 1|.*operator .dropout"  # of the warnings
_TVMS_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class Imported(NamedTuple):
    graph: Graph  # whose inputs have the names that `port` gives. One that is not read is left out
    inputs: list[Input]
    weights: set[str]  # the names of the module's parameters and buffers


def port(number: int) -> str:
    """Name an input for the exporter, which may have given a user's name, such as "0", to a value of its own."""
    return f"tex::input{number}"


def import_module(module: Any, input_infos: Any, default_dtype: str) -> Imported:
    torch = need("torch", "torch", "importing a model of PyTorch")
    onnx()  # which the exporter needs too
    if not isinstance(module, torch.nn.Module | torch.jit.ScriptFunction):
        what = f"expected a module of PyTorch, not {type(module).__name__}"
        raise ArgumentError(what, fix="pass an nn.Module, or what torch.jit.trace or torch.jit.script returns")
    inputs = _inputs(torch, input_infos, _traced_dtypes(torch, module), default_dtype)
    with temporary_folder() as folder:  # a large model's weights go to files beside it
        _export(torch, module, inputs, path := Path(folder, "model.onnx"))
        proto = load(path)
    for node in (x for x in proto.graph.node if x.op_type == "Dropout"):  # which a trace may have caught training
        del node.input[1:]
    if isinstance(module, torch.jit.ScriptFunction):
        return Imported(from_onnx(proto), inputs, set())
    parameters, buffers = (dict(x(remove_duplicate=False)) for x in (module.named_parameters, module.named_buffers))
    return Imported(_keeping_whole(proto, parameters), inputs, {*parameters, *buffers})


def _keeping_whole(proto: Proto, names: Collection[str]) -> Graph:
    """Import a model whose graph has these weights as they are, where the importer would keep a small one's transpose.

    They are inputs while it is translated, unless some operator needs the value of one.
    """
    weights = {x.name: array_in(tensor_of(x)) for x in proto.graph.initializer if x.name in names}
    others = [x for x in proto.graph.initializer if x.name not in names]
    bare = onnx().ModelProto(opset_import=proto.opset_import, functions=proto.functions, ir_version=proto.ir_version)
    bare.graph.CopyFrom(
        onnx().GraphProto(node=proto.graph.node, input=proto.graph.input, output=proto.graph.output, initializer=others)
    )
    try:
        graph = from_onnx(bare)
    except TexError:
        return from_onnx(proto)
    arrays = {x: weights[x.name] for x in graph.inputs if x.name in weights}
    return Graph([x for x in graph.inputs if x not in arrays], graph.outputs, arrays | graph.constants)


def _traced_dtypes(torch: Any, module: Any) -> list[Any]:
    """List the dtype that a trace noted for each input."""
    values = module.graph.inputs() if isinstance(module, torch.jit.ScriptFunction | torch.jit.TracedModule) else ()
    return [x.type().dtype() for x in values if isinstance(x.type(), torch.TensorType)]


def _inputs(torch: Any, infos: Any, traced: Sequence[Any], default_dtype: str) -> list[Input]:
    fix = 'list each input as ("name", shape) or ("name", (shape, dtype)), with a tensor for each argument'
    if not isinstance(infos, list | tuple):
        raise ArgumentError(f"input_infos must be a list, not {type(infos).__name__}", fix=fix)
    inputs = []
    for number, info in enumerate(infos):
        match info:
            case str(name), [[*shape], str() | torch.dtype() as dtype]:
                pass
            case str(name), [*shape]:
                dtype = (number < len(traced) and traced[number]) or default_dtype
            case _:
                raise ArgumentError(f"{info!r} does not describe an input", fix=fix)
        if not all(isinstance(x, Integral) and int(x) >= 0 for x in shape):
            raise ArgumentError(f"the shape of {name!r} must be whole numbers, not {shape}", fix=fix, kind="bad-shape")
        dtype = _TVMS_DTYPES.get(own := str(dtype).removeprefix("torch."), own)
        if not isinstance(getattr(torch, dtype, None), torch.dtype):
            raise ArgumentError(f"PyTorch has no dtype {dtype!r}", fix='give one such as "float32" or "int64"')
        inputs.append(Input(name, tuple(map(int, shape)), dtype))
    if len({x.name for x in inputs}) < len(inputs):
        raise ArgumentError("two inputs have one name", fix="give each its own in input_infos")
    return inputs


def _export(torch: Any, module: Any, inputs: Sequence[Input], path: Path) -> None:
    """Export a copy, as the exporter runs the module and changes its mode. Its weights keep their names."""
    examples = tuple(torch.zeros(x.shape, dtype=getattr(torch, x.dtype)) for x in inputs)
    is_plain = not isinstance(module, torch.jit.ScriptModule | torch.jit.ScriptFunction)
    try:
        own = module if isinstance(module, torch.jit.ScriptFunction) else _copy_of(torch, module).cpu().eval()
        if is_plain:
            watch(torch, own)
        else:
            check_script(torch, own)
        with (
            warnings.catch_warnings(),
            torch.random.fork_rng(devices=[]),
            nullcontext() if is_plain else _unflattening_plainly(torch),
        ):
            for category in (DeprecationWarning, torch.jit.TracerWarning):  # sizes are fixed, and data is watched
                warnings.simplefilter("ignore", category)
            warnings.filterwarnings("ignore", _HARMLESS)
            torch.onnx.export(
                own,
                examples,
                str(path),
                input_names=[port(n) for n in range(len(inputs))],
                opset_version=_OPSET,
                do_constant_folding=False,
                keep_initializers_as_inputs=True,  # or weights with equal values would become one
                **({"dynamo": False} if torch.__version__ >= "2.5" else {}),
            )
    except TexError:
        raise
    except Exception as error:  # the module is the user's code, which may fail in any way
        lines = [line for line in str(error).partition("[Caused by")[0].splitlines() if line.strip()] or [""]
        raise TexError(
            f"PyTorch cannot export {getattr(module, 'original_name', type(module).__name__)} to ONNX",
            why=f"{type(error).__name__}: {lines[-1] if 'TorchScript' in lines[0] else lines[0]}"[:500],
            fix="check that input_infos has the shape and the dtype of each argument, and replace any operator that "
            "the exporter lacks",
            kind="not-supported",
        ) from error


def _copy_of(torch: Any, module: Any) -> Any:
    """Copy a module, also if it keeps a result that autograd knows of, as `weight_norm` does."""
    kept = (x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor))
    with torch.no_grad():
        return copy.deepcopy(module, {id(x): x.detach().clone() for x in kept if not x.is_leaf})


@contextmanager
def _unflattening_plainly(torch: Any) -> Iterator[None]:
    """Export `unflatten`, which PyTorch's attention has, so that the exporter does not lose the shape of its result."""
    helper, usual = (importlib.import_module(f"torch.onnx.symbolic_{name}") for name in ("helper", "opset13"))

    def unflatten(g: Any, x: Any, dim: Any, sizes: Any) -> Any:
        if not (shape := x.type().sizes()):
            return usual.unflatten(g, x, dim, sizes)
        dim = helper._parse_arg(dim, "i") % len(shape)
        head, tail = (
            g.op("Constant", value_t=torch.tensor(n, dtype=torch.int64)) for n in (shape[:dim], shape[dim + 1 :])
        )
        return g.op("Reshape", x, g.op("Concat", head, sizes, tail, axis_i=0))

    torch.onnx.register_custom_op_symbolic("aten::unflatten", unflatten, _OPSET)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::unflatten", _OPSET)

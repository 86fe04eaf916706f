"""Reading ONNX's messages: models and the files beside them, arrays, element types and attributes."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

from tex.base.extras import need
from tex.dtype import BFLOAT16, SCALAR_TYPES, DType
from tex.errors import ArgumentError, TexError
from tex.frontend.onnx.values import known, shape_of, unsupported
from tex.runtime.devices.conversion import from_bits
from tex.te.tensor import Tensor

Proto: TypeAlias = Any  # one of ONNX's messages

_TYPE_NAMES = {x: {"float32": "FLOAT", "float64": "DOUBLE"}.get(x, x.upper()) for x in SCALAR_TYPES}
_DTYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}


def onnx(module: str = "") -> Any:
    return need(f"onnx.{module}" if module else "onnx", "onnx", "reading an ONNX model")


def damaged(why: object) -> TexError:
    return TexError(
        "the ONNX model is damaged",
        why=str(why),
        fix="export it again, and test it with onnx.checker.check_model",
        kind="bad-file",
    )


def load(model: Any) -> Proto:
    """Read a ModelProto. If it comes from a file, it holds the data that was stored beside that."""
    if not isinstance(model, onnx().ModelProto | bytes | bytearray | memoryview | str | os.PathLike):
        raise ArgumentError(
            f"a model must be a path, bytes or a ModelProto, not {type(model).__name__}",
            fix="pass the path of the .onnx file",
        )
    decoding = need("google.protobuf.message", "onnx", "reading an ONNX model").DecodeError
    try:
        if isinstance(model, str | os.PathLike):
            path, model = Path(model), onnx().load_model(model, "protobuf", load_external_data=False)
            _load_external_data(model, path.parent)
        elif not isinstance(model, onnx().ModelProto):
            model = onnx().load_model_from_string(bytes(model))
    except OSError as error:
        raise TexError(
            f"cannot read {error.filename or model}",
            why=str(error.strerror),
            fix="check the path, and keep any files of weights beside the model",
            kind="bad-file",
        ) from None
    except (decoding, ValueError) as error:
        raise damaged(error) from None
    if not model.graph.output:
        raise damaged("it has no outputs")
    return model


def domain_of(proto: Proto) -> str:
    """The domain of a node or a function. That of the standard operators has two spellings, and is empty here."""
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def opsets_of(proto: Proto) -> dict[str, int]:
    """The version of each domain that a model or a function uses."""
    return {domain_of(opset): opset.version for opset in proto.opset_import}


def dtype_of(code: int, owner: str) -> DType:
    types = onnx().TensorProto.DataType
    if not code or code not in types.values():
        raise damaged(f"{owner} has the element type {code}, which this version of onnx does not know")
    if (name := types.Name(code)) not in _DTYPES:
        raise unsupported(f"{owner} has the element type {name}, which tex lacks")
    return _DTYPES[name]


def tensor_of(proto: Proto) -> Tensor:
    owner = f"the tensor {proto.name!r}"
    dtype = dtype_of(proto.data_type, owner)
    if proto.data_location == proto.EXTERNAL:
        raise ArgumentError(f"the data of {owner} is in a file of its own", fix="give from_onnx the model's path")
    if dtype is BFLOAT16:  # as its bits, since versions of onnx disagree on its type in NumPy
        proto = copy.copy(proto)
        proto.data_type = proto.UINT16
    try:
        array = onnx().numpy_helper.to_array(proto)
    except ValueError as error:
        raise damaged(f"{owner} does not have the elements of its shape: {error}") from None
    return known(from_bits(array) if dtype is BFLOAT16 else array, proto.name or "constant", dtype)


def attribute_value(attribute: Proto) -> Any:
    """Read an attribute. Numbers and their lists are Python's, text is a str and a tensor is a known one."""
    if attribute.type == attribute.TENSOR:
        return tensor_of(attribute.t)
    value = onnx().helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [x.decode(errors="replace") for x in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def type_of(tensor: Tensor | None) -> Proto:
    """Make a tensor's TypeProto, which is blank for an operand that is left out."""
    if tensor is None:
        return onnx().TypeProto()
    code = onnx().TensorProto.DataType.Value(_TYPE_NAMES[tensor.dtype])
    return onnx().helper.make_tensor_type_proto(code, [x if isinstance(x, int) else str(x) for x in shape_of(tensor)])


def _load_external_data(model: Proto, folder: Path) -> None:
    """Bring the data in files beside a model into its ModelProto. What is wrong with the model is a ValueError.

    A model may name only files in its own folder. Those may be symbolic links, as in Hugging Face's cache, which onnx's
    own loader refuses.
    """
    for tensor in (x for x in _tensors_in(model) if x.data_location == x.EXTERNAL):
        fields, owner = {x.key: x.value for x in tensor.external_data}, f"the data of the tensor {tensor.name!r}"
        location = fields.get("location", "")
        if (parts := PureWindowsPath(location)).anchor or ".." in parts.parts:  # which knows both kinds of slash
            raise ValueError(f"{owner} is at {location!r}, outside the model's folder")
        if not (path := folder / location).is_file():
            raise ValueError(f"{owner} is in {path}, which is no file")
        size, offset = path.stat().st_size, int(fields.get("offset", 0))
        length = int(fields.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(f"{owner} is bytes {offset} to {offset + length} of {path}, which has {size}")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data, tensor.data_location = file.read(length), tensor.DEFAULT


def _tensors_in(message: Proto) -> Iterator[Proto]:
    """Yield the tensors at any depth: initializers and attributes, in graphs, branches and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        for part in ([value] if hasattr(value, "ListFields") else value) if field.message_type else ():
            yield from _tensors_in(part)

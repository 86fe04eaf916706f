"""Reading ONNX's messages: models, arrays, element types and attributes."""

from __future__ import annotations

import os
from typing import Any, TypeAlias

from tex.dtype import SCALAR_TYPES, DType, as_dtype
from tex.errors import ArgumentError, TexError
from tex.extras import need
from tex.frontend.onnx.values import Array, shape_of, unsupported
from tex.te.tensor import Tensor

Proto: TypeAlias = Any  # one of ONNX's messages


def onnx(module: str = "") -> Any:
    return need(f"onnx.{module}" if module else "onnx", "onnx", "reading an ONNX model")


def damaged(why: object) -> TexError:
    return TexError("the ONNX model is damaged", why=str(why), kind="bad-file")


def load(model: Any) -> Proto:
    """The ModelProto. If it comes from a file, it holds the data that was stored beside that."""
    if not isinstance(model, onnx().ModelProto | bytes | bytearray | memoryview | str | os.PathLike):
        raise ArgumentError(f"a model must be a path, bytes or a ModelProto, not {type(model).__name__}")
    decoding = need("google.protobuf.message", "onnx", "reading an ONNX model").DecodeError
    try:
        if isinstance(model, str | os.PathLike):
            model = onnx().load_model(model, "protobuf")
        elif not isinstance(model, onnx().ModelProto):
            model = onnx().load_model_from_string(bytes(model))
    except OSError as error:
        raise TexError(f"cannot read {error.filename or model}", why=str(error.strerror), kind="bad-file") from None
    except (decoding, onnx().checker.ValidationError, ValueError) as error:
        raise damaged(error) from None
    if not model.graph.output:
        raise damaged("it has no outputs")
    return model


def domain_of(proto: Proto) -> str:
    """The standard operators' domain has two spellings."""
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def opsets_of(proto: Proto) -> dict[str, int]:
    """The version of each domain that a model or a function uses."""
    return {domain_of(opset): opset.version for opset in proto.opset_import}


def dtype_of(code: int, owner: str) -> DType:
    types = onnx().TensorProto.DataType
    if not code or code not in types.values():
        raise damaged(f"{owner} has the element type {code}, which this version of onnx does not know")
    if (name := onnx().helper.tensor_dtype_to_np_dtype(code).name) not in SCALAR_TYPES:
        raise unsupported(f"{owner} has the element type {types.Name(code)}, which tex lacks")
    return as_dtype(name)


def array_of(tensor: Proto) -> Array:
    owner = f"the tensor {tensor.name!r}"
    dtype_of(tensor.data_type, owner)
    if tensor.data_location == tensor.EXTERNAL:
        raise ArgumentError(f"the data of {owner} is in a file of its own", fix="give from_onnx the model's path")
    try:
        array: Array = onnx().numpy_helper.to_array(tensor)
    except ValueError as error:
        raise damaged(f"{owner} does not have the elements of its shape: {error}") from None
    return array


def attribute_value(attribute: Proto) -> Any:
    """Numbers and their lists are Python's, text is a str and a tensor is an array."""
    if attribute.type == attribute.TENSOR:
        return array_of(attribute.t)
    value = onnx().helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def type_of(tensor: Tensor | None) -> Proto:
    """The TypeProto, which is blank for an operand that is left out."""
    if tensor is None:
        return onnx().TypeProto()
    name = {"float32": "FLOAT", "float64": "DOUBLE"}.get(tensor.dtype, tensor.dtype.upper())
    return onnx().helper.make_tensor_type_proto(onnx().TensorProto.DataType.Value(name), shape_of(tensor))

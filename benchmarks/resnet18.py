"""A pretrained ResNet-18 as an ONNX file of fixed sizes, with its batch norms, for timing builds."""

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper, save_model
from safetensors.numpy import load_file

from tex.runtime.toolchain.cache import cached


def resnet18():
    """On a 224 × 224 image. Only the weights are published, so the graph is written here."""
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    path = cached(["resnet18", weights], ".onnx", lambda path: save_model(_resnet(load_file(weights)), path))
    return str(path), {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), "float32")}


def _resnet(weights):
    nodes = []

    def node(operator, *operands, **attributes):
        name = f"{operator.lower()}{len(nodes)}"
        nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
        return name

    def layer(x, conv, norm, stride=1):
        size = weights[f"{conv}.weight"].shape[-1]
        x = node("Conv", x, f"{conv}.weight", kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        parts = "weight", "bias", "running_mean", "running_var"
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", layer("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{n}" for stage in range(1, 5) for n in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = node("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = layer(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = x if stride == 1 else layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", node("Add", y, shortcut))
    features = node("Flatten", node("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [features, "fc.weight", "fc.bias"], ["logits"], "fc", transB=1))

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000])
    used = {name for x in nodes for name in x.input}
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used]
    graph = helper.make_graph(nodes, "resnet18", [image], [logits], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

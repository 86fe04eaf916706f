"""Pretrained models, each as the path of an ONNX file and example inputs at batch 1. They are made once, and cached.

Where only the weights are published, PyTorch's exporter makes the file. The batch and the length are symbolic in it.
"""

import numpy as np
from huggingface_hub import hf_hub_download

from tex.runtime.toolchain.cache import cached

TOKENS = 128


def _random(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def _tokens(length):
    return np.random.default_rng(0).integers(1000, 30000, (1, length))


def _exported(name, load, inputs, symbols):
    """Export `forward(model, *inputs)`, where `load` returns those two. `symbols` name each input's open dimensions."""

    def write(path):
        import torch

        model, forward = load()

        class Wrapped(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, arrays):
                return forward(self.model, *arrays)

        examples = [torch.from_numpy(np.repeat(x, 2, 0)) for x in inputs.values()]  # a size of 1 would be fixed
        options = {"input_names": list(inputs), "dynamic_shapes": (symbols,), "verbose": False}
        torch.onnx.export(Wrapped().eval(), (examples,), **options).save(path, external_data=False)

    return str(cached(["model", name], ".onnx", write)), inputs


def _classifier(name):
    def load():
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification.from_pretrained(name), lambda model, image: model(image).logits

    return _exported(name, load, {"image": _random(1, 3, 224, 224)}, [{0: "batch"}])


def resnet50():
    return _classifier("microsoft/resnet-50")


def vit():
    return _classifier("google/vit-base-patch16-224")


def _distilgpt2(length, past):
    """It returns the logits of the next token, and each layer's keys and values with those of the new tokens."""

    def forward(model, tokens, *cache):
        from transformers import DynamicCache

        earlier = DynamicCache(list(zip(cache[::2], cache[1::2], strict=True)) or None, config=model.config)
        result = model(tokens, past_key_values=earlier, use_cache=True, logits_to_keep=1)
        return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))

    def load():
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), forward

    cache = {f"{part}{n}": _random(1, 12, past, 64) for n in range(6 if past else 0) for part in ("keys", "values")}
    symbols = [{0: "batch"} if past else {0: "batch", 1: "length"}, *({0: "batch", 2: "past"} for _ in cache)]
    return _exported(f"distilgpt2 {bool(past)}", load, {"tokens": _tokens(length), **cache}, symbols)


def distilgpt2_prompt():
    return _distilgpt2(TOKENS, past=0)


def distilgpt2_step():
    return _distilgpt2(1, past=TOKENS)


def minilm(file="model"):
    """The last 8 tokens are padding."""
    mask = (np.arange(TOKENS) < TOKENS - 8).astype("int64")[None]
    inputs = {"input_ids": _tokens(TOKENS) * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), inputs


def minilm_quantized():
    return minilm("model_quantized")


def lstm():
    """Two layers of 256 units and a linear one, with random weights, over a sequence of vectors."""

    def write(path):
        import torch

        class Tagger(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, self.tags = torch.nn.LSTM(256, 256, 2, batch_first=True), torch.nn.Linear(256, 64)

            def forward(self, x):
                return self.tags(self.layers(x)[0])

        torch.manual_seed(0)
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}, "dynamo": False}
        torch.onnx.export(Tagger().eval(), (torch.zeros(1, TOKENS, 256),), str(path), **options)

    return str(cached(["model", "lstm"], ".onnx", write)), {"x": _random(1, TOKENS, 256)}


MODELS = resnet50, vit, distilgpt2_prompt, distilgpt2_step, minilm, minilm_quantized, lstm

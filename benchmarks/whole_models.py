"""Whole models at batch 1, beside ONNX Runtime with all its optimizations. MODELS="vit lstm" picks some.

Each is compiled twice: for just these sizes, and for any batch and length with these as the typical ones.
"""

import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np
import onnx
import onnxruntime
from measuring import in_processes, interleaved
from models import MODELS, minilm_quantized

import tex


def compiled(path, **options):
    with tempfile.TemporaryDirectory() as os.environ["TEX_CACHE_DIR"]:
        start = time.perf_counter()
        model = tex.from_onnx(path, **options).compile()
    del os.environ["TEX_CACHE_DIR"]
    return model, time.perf_counter() - start


def sizes_of(path, inputs):
    """The value of each symbolic dimension."""
    declared = {x.name: x.type.tensor_type.shape.dim for x in onnx.load(path).graph.input}
    pairs = (pair for name, x in inputs.items() for pair in zip(declared[name], x.shape, strict=True))
    return {dimension.dim_param: size for dimension, size in pairs if dimension.dim_param}


def difference(ours, theirs):
    """The largest over all outputs, as a share of that output's largest element."""
    pairs = zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True)
    return max(np.abs(x - y).max() / np.abs(y).max() for x, y in pairs)


def main(threads):
    options, ratios = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    print(f"{threads} thread(s), ms{'tex':>11}{'symbolic':>10}{'ORT':>8}{'ratio':>7}{'difference':>12}  compiled in, s")
    for load in (x for x in MODELS if x.__name__ in os.environ.get("MODELS", x.__name__).split()):
        path, inputs = load()
        sizes = sizes_of(path, inputs)
        (static, seconds), (symbolic, more_seconds) = compiled(path, shapes=sizes), compiled(path, hints=sizes)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        runs = {"static": partial(static, **inputs), "symbolic": partial(symbolic, **inputs)}
        error = max(difference(run(), session.run(None, inputs)) for run in runs.values())
        assert error < (0.2 if load is minilm_quantized else 1e-4), error  # where one rounding moves a whole step
        runs["peer"] = partial(session.run, None, inputs)
        ours, varying, theirs = (x * 1e3 for x in interleaved(runs, rounds=7, calls=5, rest=0.1, warm=0.05).values())
        ratios.append(theirs / ours)
        times = f"{ours:9.2f}{varying:10.2f}{theirs:8.2f}{ratios[-1]:7.2f}"
        print(f"{load.__name__:17}{times}{error:12.1e}  {seconds:.0f} and {more_seconds:.0f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    in_processes(main)

"""Pretrained models at batch 1, beside ONNX Runtime with all its optimizations."""

import os
import tempfile
import time
from functools import partial

import numpy as np
import onnxruntime
from measuring import in_processes, interleaved
from models import minilm, resnet18

import tex


def main(threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    for load in (resnet18, minilm):
        path, inputs = load()
        with tempfile.TemporaryDirectory() as os.environ["TEX_CACHE_DIR"]:
            start = time.perf_counter()
            model = tex.from_onnx(path, {name: x.shape for name, x in inputs.items()}).compile()
            compiling = time.perf_counter() - start
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        runs = {"tex": partial(model, **inputs), "ONNX Runtime": partial(session.run, None, inputs)}
        error = np.abs(runs["tex"]() - runs["ONNX Runtime"]()[0]).max()
        assert error < 1e-3, error
        ours, theirs = interleaved(runs, rounds=12, calls=10, rest=0.25).values()
        times = f"tex {ours * 1e3:.2f} ms, ONNX Runtime {theirs * 1e3:.2f} ms, ratio {theirs / ours:.2f}"
        print(
            f"{load.__name__}, {threads} thread(s): {times}; compiled in {compiling:.0f} s; error {error:.1e}",
            flush=True,
        )


if __name__ == "__main__":
    in_processes(main)

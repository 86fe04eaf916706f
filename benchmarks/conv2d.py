"""The conv2d baseline on the CPU beside PyTorch's oneDNN: float32, NCHW in and out, batch 1. It needs `torch`."""

from functools import partial

import numpy as np
import torch
from layers import LAYERS, declare
from measuring import in_processes, interleaved

import tex
from tex import topi


def main(threads):
    assert torch.get_num_threads() == tex.runtime.num_threads() == threads
    print(f"\n{threads} thread(s); PyTorch {torch.__version__}")
    print(f"{'layer':>32} {'tex GFLOP/s':>12} {'PyTorch':>8} {'ratio':>6}")
    for *sizes, kernel, stride, groups in LAYERS:
        name, args, operations = declare(1, *sizes, kernel, stride, groups)
        func = tex.build(topi.x86.schedule_conv2d_nchw(args[-1]), args, "c")
        x, w, y = (torch.rand(topi.utils.get_const_tuple(tensor.shape)) for tensor in args)
        peer = partial(torch.nn.functional.conv2d, x, w, None, stride, kernel // 2, 1, groups)
        func(x, w, y)
        np.testing.assert_allclose(y, peer(), rtol=1e-4)
        seconds = interleaved({"tex": partial(func, *map(tex.nd.from_dlpack, (x, w, y))), "torch": peer}, 5, rest=0.03)
        ours, theirs = (1e-9 * operations / seconds[who] for who in ("tex", "torch"))
        print(f"{name:>32} {ours:12.1f} {theirs:8.1f} {ours / theirs:6.2f}")


if __name__ == "__main__":
    in_processes(main)

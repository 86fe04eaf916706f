"""The CUDA baselines beside cuBLAS and cuDNN, through PyTorch: float32 with TF32 off, on the same tensors."""

import statistics
from functools import partial

import torch
from layers import LAYERS, declare

import tex
from tex import te, topi

BATCH = 32


def seconds_of(run, calls=20):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def compare(name, schedule, args, operations, peer):
    func = tex.build(schedule(args[-1]), args, "cuda")
    *inputs, output = (torch.rand(topi.utils.get_const_tuple(tensor.shape), device="cuda") for tensor in args)
    func(*inputs, output)
    torch.testing.assert_close(output, peer(*inputs), rtol=1e-3, atol=1e-3)
    runs = partial(func, *map(tex.nd.from_dlpack, (*inputs, output))), partial(peer, *inputs)
    rounds = [[seconds_of(run) for run in runs] for _ in range(5)]
    ours, theirs = (1e-12 * operations / statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{name:>40} {ours:12.2f} {theirs:8.2f} {ours / theirs:6.2f}", flush=True)


def main():
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; convolutions at batch {BATCH}")
    print(f"{'':>40} {'tex TFLOP/s':>12} {'PyTorch':>8} {'ratio':>6}")
    for m, n, k in [(1024, 1024, 1024), (1000, 1001, 999), (4096, 4096, 4096)]:
        A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
        args = [A, B, topi.matmul(A, B)]
        compare(f"matmul {m} × {n} × {k}", topi.cuda.schedule_matmul, args, 2 * m * n * k, torch.matmul)
    for *sizes, kernel, stride, groups in LAYERS:
        name, args, operations = declare(BATCH, *sizes, kernel, stride, groups)
        peer = partial(torch.nn.functional.conv2d, stride=stride, padding=kernel // 2, groups=groups)
        compare(f"conv2d {name}", topi.cuda.schedule_conv2d_nchw, args, operations, peer)


if __name__ == "__main__":
    main()

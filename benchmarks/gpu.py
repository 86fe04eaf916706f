"""The CUDA schedules beside cuBLAS and cuDNN, through PyTorch: with TF32 off, on the same tensors."""

import math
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


def compare(name, schedule, args, work, peer):
    """`work` is the operations, or the bytes moved."""
    func = tex.build(schedule(args[-1]), args, "cuda")
    *inputs, output = (
        torch.rand(topi.utils.get_const_tuple(x.shape), dtype=getattr(torch, str(x.dtype)), device="cuda") for x in args
    )
    func(*inputs, output)
    tolerance = 1e-2 if args[0].dtype == "float16" else 1e-3
    torch.testing.assert_close(output, peer(*inputs), rtol=tolerance, atol=tolerance)
    runs = partial(func, *map(tex.nd.from_dlpack, (*inputs, output))), partial(peer, *inputs)
    rounds = [[seconds_of(run) for run in runs] for _ in range(5)]
    ours, theirs = (1e-12 * work / statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{name:>50} {ours:8.2f} {theirs:8.2f} {ours / theirs:6.2f}", flush=True)


def heading(unit):
    print(f"{unit:>50} {'tex':>8} {'PyTorch':>8} {'ratio':>6}")


def products():
    for m, n, k in [(1024, 1024, 1024), (1000, 1001, 999), (4096, 4096, 4096)]:
        A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
        args = [A, B, topi.matmul(A, B)]
        compare(f"matmul {m} × {n} × {k}", topi.cuda.schedule_matmul, args, 2 * m * n * k, torch.matmul)
    for n in (1024, 4096):
        A, B = (te.placeholder((n, n), "float16", name) for name in "AB")
        args = [A, B, topi.cast(topi.nn.matmul(A, B, out_dtype="float32"), "float16")]
        compare(f"float16 matmul {n}³", topi.cuda.schedule_matmul_tensorcore, args, 2 * n**3, torch.matmul)


def convolutions():
    for *sizes, kernel, stride, groups in LAYERS:
        name, args, operations = declare(BATCH, *sizes, kernel, stride, groups)
        peer = partial(torch.nn.functional.conv2d, stride=stride, padding=kernel // 2, groups=groups)
        compare(f"direct {name}", topi.cuda.schedule_conv2d_nchw, args, operations, peer)
        if groups == 1:
            compare(f"implicit GEMM {name}", topi.cuda.schedule_conv2d_nchw_implicit_gemm, args, operations, peer)


def memory_bound():
    """A copy shows the bandwidth that is to be had."""
    A = te.placeholder((1 << 15, 1 << 11), name="A")
    for name, B, peer in [
        ("copy", topi.identity(A), torch.clone),
        ("relu", topi.nn.relu(A), torch.relu),
        ("transpose", topi.transpose(A), lambda a: a.T.contiguous()),
        ("softmax", topi.nn.softmax(A), partial(torch.softmax, dim=1)),
        ("sum of each row", topi.sum(A, 1), partial(torch.sum, dim=1)),
    ]:
        moved = 4 * sum(math.prod(topi.utils.get_const_tuple(x.shape)) for x in (A, B))
        compare(name, topi.cuda.schedule_injective, [A, B], moved, peer)


def main():
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; convolutions at batch {BATCH}")
    heading("TFLOP/s")
    products()
    convolutions()
    heading("TB/s")
    memory_bound()


if __name__ == "__main__":
    main()

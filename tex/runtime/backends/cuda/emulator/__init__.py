"""A CUDA device without a GPU: the very text that a GPU would get is compiled as C++, and runs on the CPU.

The headers supply CUDA's vocabulary to each program, whose inline PTX becomes calls. The C files are the machine that
those call. It is compiled once, runs the blocks, and carries out the instructions. A block's threads are fibers that
yield at each barrier, and blocks run in parallel. A module gets the `__CUDA_ARCH__`, the shared memory and the
instructions of its architecture, out of these:

- `cp.async` of 4, 8 or 16 bytes, with its zero fill, groups and waits;
- `ldmatrix`, and `mma.sync` of float16, bfloat16 and TF32 into float32, and of 8-bit integers into int32;
- `wgmma` of those types, with the 128-byte swizzle; its fence, groups and waits; and `fence.proxy.async`;
- `cp.async.bulk.tensor` into shared memory, in swizzled rows of 128 bytes; and `mbarrier`'s `init`, `inval`, `arrive`,
  `arrive.expect_tx` and `try_wait.parity`;
- `bar.sync`, `bra`, `setp` and `selp` of 32-bit integers, `ex2.approx`, and `cvt` from float32 to tensor cores' types.

Products are exact, and each instruction's sum is truncated once towards zero. That gives the bias of tensor cores, and
not their very bits. A copy fills its destination with NaN as it starts. Copies and products complete only at the wait
that covers them, so a missing wait gives wrong numbers. These raise a DeviceError when a thread reaches them:

- an address that is misaligned, or past the end of shared memory if all of that is dynamic;
- a tensor map that the driver would refuse;
- a `wgmma` whose factors or sums change before its wait, that has no `wgmma.fence` since the last wait that left no
  product in flight, or that reads what threads wrote with no `fence.proxy.async` since;
- an `mbarrier` that is used with no fence or barrier after its `init`, or that gets too many arrivals or is invalidated
  within a phase; and a deadlock.

Under TEX_CUDA_RACES=1, kernels are compiled without optimization, and every access of shared memory by a thread, a copy
or a product is recorded. Only a barrier, `__syncwarp`, a wait or an `mbarrier` puts two of them in order, and only then
is each plain store checked for its own `fence.proxy.async`.
"""

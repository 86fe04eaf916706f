# %% [markdown]
# # A convolution on every target
#
# Declare a convolution with the operator library, take its baseline schedule, build it, check it against NumPy and
# time it. `make demo` runs this file.

# %%
import numpy as np

import tex
from tex import te, topi

stride, padding = 1, 1
X = te.placeholder((1, 64, 56, 56), name="X")  # batch, channels, height, width
W = te.placeholder((64, 64, 3, 3), name="W")  # filters, channels, rows, columns
Y = topi.conv2d_nchw(X, W, stride, padding)

rng = np.random.default_rng(0)
x, w = (rng.random(topi.utils.get_const_tuple(tensor.shape), dtype="float32") for tensor in (X, W))
expected = topi.testing.conv2d_nchw_python(x, w, stride, padding)
operations = 2 * expected.size * w[0].size
print(f"conv2d of {X.shape} by {W.shape}")

# %% [markdown]
# The schedule follows the current target. `tex/topi/x86.py` and `tex/topi/cuda.py` have the two: copy one to start
# your own. Without a GPU, the CUDA source runs in an emulator.

# %%
for target in ["c", "opencl", "cuda"]:
    device = tex.device(target)
    try:
        name = device.device_name
    except tex.TexError as missing:
        print(f"{target:>6}: left out, as {missing}")
        continue
    with tex.target.Target(target):
        conv = tex.build(topi.generic.schedule_conv2d_nchw([Y]), [X, W, Y], name="conv2d")

    arrays = tex.nd.array(x, device), tex.nd.array(w, device), tex.nd.empty(Y.shape, Y.dtype, device)
    conv(*arrays)
    np.testing.assert_allclose(arrays[2].numpy(), expected, rtol=1e-5)

    timing = conv.time_evaluator(conv.entry_name, device, number=1, repeat=3, min_repeat_ms=100)(*arrays)
    speed = "emulated, so not a GPU's time" if timing.emulated else f"{operations / timing.median / 1e9:.0f} GFLOP/s"
    print(f"{target:>6}: matches NumPy, {timing.median * 1e3:.3f} ms ({speed}) on {name}")

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 17. A tuned convolution inside PyTorch
#
# The last lesson puts the others together. A trained network spends its time in blocks of a convolution, a bias and a
# ReLU. We declare one such block, tune it for this machine, and put it in the place of PyTorch's two layers.
#
# This lesson needs PyTorch, as lesson 16 does. It keeps what it tunes in a file of its own, and leaves yours alone.

# %%
import os
import tempfile

import torch
from torch import nn

import tex
from tex import te, topi

os.environ["TEX_RECORDS"] = os.path.join(tempfile.mkdtemp(), "records.jsonl")
torch.manual_seed(0)
network = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
network.requires_grad_(False)
images = torch.randn(1, 16, 28, 28)
operands = images, network[0].weight, network[0].bias

# %% [markdown]
# ## Declare the block
#
# It is lesson 10's convolution, and one more stage. An operator names its inputs after the function's parameters. We do
# the same, as knobs refer to tensors by name.


# %%
def block(image, weights, bias):
    (batch, channels, height, width), filters = image.shape, weights.shape[0]
    padded = topi.nn.pad(image, (0, 0, 1, 1), name="Padded")
    c, dy, dx = te.reduce_axis((0, channels), "c"), te.reduce_axis((0, 3), "dy"), te.reduce_axis((0, 3), "dx")
    sums = te.compute(
        (batch, filters, height, width),
        lambda n, f, y, x: te.sum(padded[n, c, y + dy, x + dx] * weights[f, c, dy, dx], axis=[c, dy, dx]),
        name="Sums",
    )
    return te.compute(sums.shape, lambda n, f, y, x: te.max(sums[n, f, y, x] + bias[f], 0), name="Out")


inputs = [te.placeholder(x.shape, name=name) for x, name in zip(operands, ["image", "weights", "bias"], strict=True)]
Out = block(*inputs)
tex.show(Out.op.input_tensors[0].op, Out.op)

# %% [markdown]
# ## The scheduler's first guess
#
# Find lesson 9 in it: a tile of sums in registers, packed copies of what the tile reads, and a parallel loop outside.
# The bias and the ReLU are applied as a tile is stored, so they cost no pass over memory. `winograd=False` keeps to the
# products that we declared; without it, tex may choose an algorithm that needs fewer.

# %%
untuned = tex.jit(inputs, Out, winograd=False, config={})
tex.show(untuned.schedule)

# %% [markdown]
# ## Tune it
#
# An operator's `tune` searches for the shapes of one call, as in lesson 12, and commits the winner. Six trials keep the
# lesson short, and may well find nothing better. Give it 200 for real work.

# %%
fused = tex.torch.op(block, winograd=False)
(result,) = fused.tune(6, *operands)
tex.show(result)

# %% [markdown]
# ## Compare
#
# All three must agree before they are timed. PyTorch's time includes its calls from Python and its allocations.

# %%
contenders = {
    "PyTorch": lambda image, weights, bias: torch.relu(torch.conv2d(image, weights, bias, padding=1)),
    "untuned": untuned,
    "tuned": tex.jit(inputs, Out, winograd=False, config=result.config),
}
tex.show(tex.compare(contenders, *operands, repeat=3))

# %% [markdown]
# ## Put it in the network
#
# The layer shares the parameters of the one that it replaces. It could go on training too, as in lesson 16.


# %%
class FusedBlock(nn.Module):
    def __init__(self, convolution):
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, image):
        return fused(image, self.weight, self.bias)


ours = nn.Sequential(FusedBlock(network[0]), *network[2:])
torch.testing.assert_close(ours(images), network(images))
print(ours)

# %% [markdown]
# **Try it:** tune for 200 trials, with and without `winograd`. Then make the block a *depthwise* convolution, in which
# each filter reads one channel. Where does it stand under the roofline, and why?

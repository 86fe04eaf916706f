# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 16. Training a new kind of convolution
#
# An ordinary convolution multiplies each window by a filter. This one measures how *far* the window is from the
# filter: it sums absolute differences, and needs no multiplication. PyTorch has no such layer, and to build one from
# its operators you would store every difference. In TE it is one rule, and tex derives its gradients.
#
# This lesson needs PyTorch: `.venv/bin/pip install -e ".[torch]"`, at the top of the repository.

# %%
import torch
from torch import nn

import tex
from tex import te, topi


def distance_conv(image, filters, stride):
    batch, channels, height, width = image.shape
    count, _, size, _ = filters.shape
    padded = topi.nn.pad(image, (0, 0, size // 2, size // 2))
    c, dy, dx = te.reduce_axis((0, channels), "c"), te.reduce_axis((0, size), "dy"), te.reduce_axis((0, size), "dx")

    def distance(n, f, y, x):
        return te.sum(te.abs(padded[n, c, y * stride + dy, x * stride + dx] - filters[f, c, dy, dx]), axis=[c, dy, dx])

    return te.compute((batch, count, (height - 1) // stride + 1, (width - 1) // stride + 1), distance, name="Distance")


Image, Filters = te.placeholder((32, 1, 12, 12), name="Image"), te.placeholder((8, 1, 3, 3), name="Filters")
Distance = distance_conv(Image, Filters, 2)
tex.show(Distance.op)

# %% [markdown]
# ## Its gradient is a tensor expression too
#
# `te.gradient` takes the gradient of the result, its *head*, to those of the inputs. A filter's tap was read at every
# position of every image, so its gradient is a sum over those. Each term is minus the head, times the slope of
# `abs`: 1 where the pixel is above the tap, and -1 where it is below. You could schedule this like any other stage.

# %%
(Grad,) = te.gradient(Distance, Filters, head=te.placeholder(Distance.shape, name="Head"))
tex.show(Grad.op)

# %% [markdown]
# ## An operator of PyTorch
#
# `tex.torch.op` calls the function on placeholders whenever it meets new shapes, dtypes or constants, and builds what
# it returns with `tex.jit`. Check a new operator before you train with it: `gradcheck` compares its gradients with
# finite differences.

# %%
torch.manual_seed(0)
convolve = tex.torch.op(distance_conv)

image, filters = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 5, 5), (2, 2, 3, 3)])
assert torch.autograd.gradcheck(lambda image, filters: convolve(image, filters, stride=2), (image, filters))

# %% [markdown]
# ## A layer, and a network
#
# The filters are an ordinary parameter. Distances are never negative, so a batch norm centres them.


# %%
class DistanceConv(nn.Module):
    def __init__(self, channels, count, stride):
        super().__init__()
        self.filters, self.stride = nn.Parameter(torch.randn(count, channels, 3, 3)), stride

    def forward(self, image):
        return convolve(image, self.filters, self.stride)


def new_network():
    return nn.Sequential(
        *(DistanceConv(1, 8, stride=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(DistanceConv(8, 16, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
    )


# %% [markdown]
# ## Training
#
# Each image has noisy stripes in one of four directions, and the network must say which. Only the last layer and the
# norms are PyTorch's own. The first step builds four kernels; the images need no gradient, so none is built for them.


# %%
def stripes(count):
    labels, (y, x) = torch.randint(4, (count,)), torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    waves = torch.sin(1.5 * torch.stack([y, x, y + x, y - x])[labels] + 6.3 * torch.rand(count, 1, 1))
    return (waves + 0.3 * torch.randn(count, 12, 12)).unsqueeze(1), labels


torch.manual_seed(0)
network = new_network()
optimizer, losses = torch.optim.Adam(network.parameters(), lr=0.03), []
untrained = network[0].filters.detach().clone()
for step in range(80):
    images, labels = stripes(32)
    loss = nn.functional.cross_entropy(network(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 20 == 0:
        print(f"step {step}: loss {losses[-1]:.3f}")

images, labels = stripes(32)
print(f"accuracy on new images: {(network.eval()(images).argmax(1) == labels).float().mean():.0%}")
assert losses[-1] < losses[0] / 2
assert not torch.equal(network[0].filters, untrained)  # the gradient reached the first layer, through the second

# %% [markdown]
# **Try it:** take the largest difference in a window in place of their sum, with `te.max`. Does the network still
# learn?

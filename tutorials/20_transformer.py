# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 20. A transformer with an attention of your own
#
# Suppose that you want to try this attention. Its scores level off at a *cap*, and each head adds a learnt *bias* for
# the distance between the two tokens. PyTorch's fused kernel can do neither, so you would fall back on storing the
# score of every pair. In this lesson you write the formula instead, and train with it as you would with any operator:
# on batches of varying length, in mixed precision, and under `torch.compile`.
#
# This lesson needs PyTorch and Matplotlib: `.venv/bin/pip install -e ".[torch,tune]"`, at the top of the repository.

# %%
import math
import time

import torch
from matplotlib import pyplot
from torch import nn

import tex
from tex import te, topi


def capped_attention(q, k, v, bias, cap):
    """`q`, `k` and `v` are [batch, heads, tokens, depth]. The last `bias` of a head serves all longer distances."""
    batch, heads, tokens, depth = q.shape
    d, t = te.reduce_axis((0, depth), "d"), te.reduce_axis((0, tokens), "t")

    def product(b, h, i, j):
        return te.sum(q[b, h, i, d].astype("float32") * k[b, h, j, d].astype("float32"), axis=d)

    def score(b, h, i, j):
        capped = cap * te.tanh(Products[b, h, i, j] / (cap * math.sqrt(depth)))
        return te.if_then_else(j <= i, capped + bias[h, te.min(i - j, bias.shape[1] - 1)], -math.inf)

    def mixture(b, h, i, c):
        return te.sum(Weights[b, h, i, t] * v[b, h, t, c].astype("float32"), axis=t)

    Products = te.compute((batch, heads, tokens, tokens), product, "Products")
    Weights = topi.nn.softmax(te.compute(Products.shape, score, "Scores"))
    return te.compute(v.shape, mixture, "Mixed").astype(v.dtype)


attend = tex.torch.op(capped_attention, dynamic={"q": 2, "k": 2, "v": 2})

# %% [markdown]
# `dynamic=` says that the number of tokens will vary, so that one build serves every length. Without it tex would
# find that out by itself, at the price of one more build. `cap` is a float, so it may change freely too.
#
# Here is the same in plain PyTorch.


# %%
def plain_attention(q, k, v, bias, cap):
    places = torch.arange(q.shape[2])
    distances = places[:, None] - places
    scores = cap * torch.tanh(q @ k.mT / (cap * math.sqrt(q.shape[3]))) + bias[:, distances.clamp(0, bias.shape[1] - 1)]
    return scores.masked_fill(distances < 0, -math.inf).softmax(3).to(v.dtype) @ v


# %% [markdown]
# ## The model
#
# It has one block, and nothing but the bias tells it where a token is.

# %%
WORDS, WIDTH, HEADS = 16, 64, 2


class Transformer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.bias = attention, nn.Parameter(torch.zeros(HEADS, 8))
        self.embedding, self.qkv = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WORDS))

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.attention(q, k, v, self.bias, cap=3.0)
        return self.mlp(x + mixed.transpose(1, 2).flatten(2))


# %% [markdown]
# ## Training
#
# The task is to repeat each word three places later, which only attention can do. Every batch has another length.
# Under autocast the operator takes its tensors in `bfloat16`, as PyTorch's own attention does, and sums in `float32`.


# %%
def loss_of(model, length, batch=4):
    tokens = torch.randint(WORDS, (batch, length))
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(tokens)
    return nn.functional.cross_entropy(logits[:, 3:].float().mT, tokens[:, :-3])


def train(model, steps=80):
    torch.manual_seed(1)
    rates = [{"params": x, "lr": 0.2 if x is model.bias else 0.005} for x in model.parameters()]
    optimizer, losses = torch.optim.Adam(rates), []
    for length in torch.randint(40, 100, (steps,)).tolist():
        loss = loss_of(model, length)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def new_model(attention):
    torch.manual_seed(0)
    return Transformer(attention)


ours, plain, before = new_model(attend), new_model(plain_attention), attend.builds
losses = train(torch.compile(ours, dynamic=True, fullgraph=True))
print(f"{attend.builds - before} builds for 80 batches")
assert attend.builds - before <= 3
assert losses[-1] < losses[0] / 10

pyplot.semilogy(losses, label="tex, compiled")
pyplot.semilogy(train(plain), "--", label="plain PyTorch")
pyplot.gca().set(xlabel="step", ylabel="loss")
pyplot.legend()
pyplot.show()

# %% [markdown]
# Each head has learnt to look three places back, so its largest bias is the one for that distance.

# %%
print(ours.bias.argmax(1))

# %% [markdown]
# ## Time and memory
#
# The difference grows with the length. Here is one step on longer sequences, with the bytes that autograd keeps
# between the forward and the backward pass. The plain version keeps several numbers for each pair of tokens.


# %%
def measure(model, length):
    kept = {}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss_of(model, length).backward()
    start = time.perf_counter()
    loss_of(model, length).backward()
    return time.perf_counter() - start, sum(kept.values())


for length in (100, 300, 900):
    (seconds, nbytes), (plain_seconds, plain_bytes) = measure(ours, length), measure(plain, length)
    print(
        f"{length} tokens: tex takes {seconds * 1e3:.1f} ms and keeps {nbytes / 1e6:.1f} MB;",
        f"plain PyTorch takes {plain_seconds * 1e3:.1f} ms and keeps {plain_bytes / 1e6:.1f} MB",
    )
assert nbytes < plain_bytes / 5

# %% [markdown]
# ## Can you trust it?
#
# `check` compares the result and the gradients with the formula as you wrote it, unscheduled and in float64. `explain`
# shows what tex has made of it: the kernels, their schedules, and what the forward pass saves.

# %%
q, k, v = (torch.randn(1, HEADS, 200, 32, requires_grad=True) for _ in range(3))
print(attend.check(q, k, v, ours.bias, cap=3.0))
attend.explain(q, k, v, ours.bias, cap=3.0)

# %% [markdown]
# **Try it:** let a token see only the last 32, by adding `i - j < 32` to the condition with `te.all`. How does the
# time now grow with the length?

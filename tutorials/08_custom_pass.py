# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 8. A custom pass
#
# The loops that `tex.lower` prints are a tree of Python objects. A *pass* is a function from one such tree to another,
# and most of the compiler is a list of passes. In this lesson you add one.
#
# The program gives the energy of moving bodies. Someone wrote it with `te.power`, a general function for any exponent,
# where a multiplication or two would do.

# %%
import numpy as np

import tex
from tex import te, tir
from tex.testing import refused
from tex.tir.stmt_functor import ir_transform, post_order_visit

n = 4096
Mass, Speed = te.placeholder((n,), name="Mass"), te.placeholder((n,), name="Speed")
Energy = te.compute(
    (n,), lambda i: Mass[i] * (0.5 * te.power(Speed[i], 2.0) + 0.375 * te.power(Speed[i], 4.0)), name="Energy"
)
s, args = te.create_schedule(Energy.op), [Mass, Speed, Energy]
lowered = tex.lower(s, args)
tex.show(lowered)

# %% [markdown]
# ## Look at the tree
#
# Each node has a class and named fields. The function's body is a `For`, whose body is a store, whose value is a
# product.

# %%
loop = lowered["main"].body
for node in (loop, loop.body, loop.body.value):
    print(type(node).__name__)
print(f"{loop.loop_var} takes {loop.extent} values; the product's left side is {loop.body.value.a}")

# %% [markdown]
# ## Search it
#
# `post_order_visit` calls your function on every node, children before their parents.


# %%
def is_power(node):
    return isinstance(node, tir.Call) and node.op.name == "tir.pow"


def powers_in(module):
    found = []
    post_order_visit(module["main"].body, lambda node: found.append(node) if is_power(node) else None)
    return found


print(powers_in(lowered))
assert len(powers_in(lowered)) == 2

# %% [markdown]
# ## Rewrite it
#
# Nodes cannot be changed. `ir_transform` builds a new tree instead: your function returns a node's replacement, or
# `None` to keep it. Ours multiplies out small whole exponents, and must leave every other call alone.


# %%
def multiplied_out(call):
    if not is_power(call):
        return None
    base, exponent = call.args
    if not isinstance(exponent, tir.FloatImm) or exponent.value not in (2, 3, 4):
        return None
    square = base * base
    return {2: square, 3: square * base, 4: square * square}[exponent.value]


@tir.transform.prim_func_pass(opt_level=0)
def expand_powers(func, module, context):
    return func.with_body(ir_transform(func.body, None, multiplied_out, ["tir.Call"]))


tex.show(tex.diff(lowered, expand_powers(lowered)))
assert not powers_in(expand_powers(lowered))

# %% [markdown]
# ## Put it in the compiler
#
# Inside a `PassContext`, every `lower` and `build` runs your pass too. The number is its *phase*: passes with a lower
# one run earlier.
#
# tex does not make this change by itself, because each multiplication rounds and so the last digit may differ. With a
# pass of your own that is your decision, and the numbers are your responsibility. Check them.

# %%
plain = tex.build(s, args, target="c")
with tex.transform.PassContext(config={"tir.add_lower_pass": [(1, expand_powers)]}):
    assert not powers_in(tex.lower(s, args))
    expanded = tex.build(s, args, target="c")

mass, speed = np.random.default_rng(0).random((2, n), "float32")
contenders = {"with te.power": plain, "multiplied out": expanded, "NumPy": lambda m, v: m * (0.5 * v**2 + 0.375 * v**4)}
print(tex.compare(contenders, mass, speed, repeat=3))

# %% [markdown]
# `tex.compare` refuses contenders that disagree, and then times them in turns.
#
# ## The compiler's own passes
#
# `tex.trace_passes` keeps the program after each pass on the way to a target. In a notebook, click one to see what it
# changed.

# %%
in_vectors = te.create_schedule(Energy.op)
in_vectors[Energy].vectorize(in_vectors[Energy].split(Energy.op.axis[0], 24)[1])
tex.show(tex.trace_passes(in_vectors, args, "c"))

# %% [markdown]
# ## A broken pass
#
# tex does check that a pass leaves a well-formed program. This one replaces each loop with its body, which still uses
# the loop's variable.


# %%
@tir.transform.prim_func_pass(opt_level=0)
def drop_loops(func, module, context):
    return func.with_body(ir_transform(func.body, None, lambda loop: loop.body, ["tir.For"]))


with refused("undefined-name"), tex.transform.PassContext(config={"tir.add_lower_pass": [(1, drop_loops)]}):
    tex.build(s, args, target="c")

# %% [markdown]
# **Try it:** make `expand_powers` turn an exponent of 0.5 into `te.sqrt`.

"""The selective scan of Mamba: a linear recurrence whose coefficients depend on the input.

Each channel has a small state. At each step the state decays by exp(Δ × A), takes in Δ × B × X, and is read out
through C. The states of all steps together are many times larger than the input, and none is needed for long.

`X` and `Delta` are [batch, steps, channels], `A` is [channels, states], and `B` and `C` are [batch, steps, states].
"""

from tex import te


def selective_scan(X, Delta, A, B, C):
    (batch, steps, channels), (_, states) = X.shape, A.shape
    State, k = te.placeholder((steps + 1, batch, channels, states), name="State"), te.reduce_axis((0, states), "k")

    def step(t, b, c, n):
        """Row `t` is the state after `t` steps."""
        delta = Delta[b, t - 1, c]
        return te.exp(delta * A[c, n]) * State[t - 1, b, c, n] + delta * X[b, t - 1, c] * B[b, t - 1, n]

    First = te.compute((1, batch, channels, states), lambda t, b, c, n: 0.0, "First")
    States = te.scan(First, te.compute(State.shape, step, "Next"), State, name="States")
    return te.compute(X.shape, lambda b, t, c: te.sum(States[t + 1, b, c, k] * C[b, t, k], axis=k), "Y")

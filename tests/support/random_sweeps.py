"""Random graphs with a large intermediate that is only reduced, each with the same in NumPy's float64."""

import os
import random

import numpy as np
import pytest

from tex import te

MASKS = {
    "none": None,
    "causal": lambda i, j: j <= i,
    "strict": lambda i, j: j < i - 2,  # which masks whole rows
    "window": lambda i, j: abs(i - j) < 9,
    "later": lambda i, j: j >= 2 * i,
}


def seeds(quick, thorough):
    if given := os.environ.get("TEX_TEST_SEEDS"):
        return range(*map(int, given.split(":")))
    return [*range(quick), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(quick, quick + thorough))]


class RandomSweep:
    """Scores of two sets of vectors, which are masked, weighted and reduced in one of many ways."""

    def __init__(self, seed, sizes=(40, 64, 75, 130)):
        self.choose = choose = random.Random(seed).choice
        self.rng, self.inputs, self.arrays, self.described = np.random.default_rng(seed), [], [], []
        self.extents = {"i": choose(sizes), "j": choose(sizes), "g": choose([1, 2]), "d": choose([1, 3, 8])}
        self.extents |= {"c": choose([1, 3, 8]), "h": self.extents["g"] * (group := choose([1, 1, 3]))}
        self.extents["r"] = 2 * max(sizes)  # the distances
        self.sizes = self.extents | ({x: te.var(x) for x in "ij"} if self.pick([False] * 3 + [True]) else {})
        (Q, q), (K, k), (V, v) = self.operand("hid"), self.operand("gjd"), self.operand("gjc")
        k, v = k.repeat(group, 0), v.repeat(group, 0)
        if self.pick(["product", "product", "distance"]) == "product":
            S, s = self.reduced(te.sum, "hij", "d", lambda h, i, j, d: Q(h, i, d) * K(h // group, j, d)), q @ k.mT
        else:
            S = self.reduced(te.sum, "hij", "d", lambda h, i, j, d: -te.abs(Q(h, i, d) - K(h // group, j, d)))
            s = -abs(q[:, :, None] - k[:, None]).sum(3)
        self.outputs, self.wanted = self.reductions(*self.changed(S, s), lambda h, j, c: V(h // group, j, c), v)

    def pick(self, options):
        self.described.append(chosen := self.choose(options))
        return chosen

    def operand(self, letters, values=None):
        """Declare an input in a random layout, and return a function that reads it, with its values."""
        order = self.pick([letters, letters, letters[::-1], letters[1:] + letters[0]])
        X = te.placeholder([self.sizes[x] for x in order], name=f"X{len(self.inputs)}")
        x = self.rng.standard_normal([self.extents[x] for x in letters]) if values is None else values
        self.inputs.append(X)
        self.arrays.append(np.einsum(f"{letters}->{order}", x).astype("float32", order="C"))
        return lambda *at: X(*(at[letters.index(x)] for x in order)), x.astype("float32").astype(float)

    def computed(self, letters, rule):
        return te.compute([self.sizes[x] for x in letters], lambda *at: rule(*at), f"T{len(self.described)}")

    def reduced(self, reducer, letters, over, term, where=None):
        axes = [te.reduce_axis((0, self.sizes[x]), x) for x in over]
        return self.computed(letters, lambda *at: reducer(term(*at, *axes), axes, where and where(*at, *axes)))

    def changed(self, S, s):
        match self.pick(["plain", "capped", "bias", "slopes", "infinite bias", "relative", "decay"]):
            case "relative":
                (R, r), middle = self.operand("hr"), self.extents["r"] // 2
                sign, most = self.pick([1, -1]), self.pick([5, middle - 1])

                def place(i, j):
                    far = sign * (i - j)
                    return middle + (
                        far if most > 5 and self.sizes == self.extents else te.max(te.min(far, most), -most)
                    )

                places = middle + (sign * np.subtract(*np.indices(s.shape[1:]))).clip(-most, most)
                return self.computed("hij", lambda h, i, j: S(h, i, j) + R(h, place(i, j))), s + r[:, places]
            case "decay":
                (A, a), (B, b) = self.operand("i"), self.operand("j")
                decayed = self.computed("hij", lambda h, i, j: S(h, i, j) * te.sigmoid(A(i) - B(j)))
                return decayed, s / (1 + np.exp(b - a[:, None]))
            case "capped":
                return self.computed("hij", lambda *at: 3 * te.tanh(S(*at) / 3)), 3 * np.tanh(s / 3)
            case "slopes":
                A, a = self.operand("h")
                distance = np.subtract.outer(*(np.arange(self.extents[x]) for x in "ij"))
                return self.computed("hij", lambda h, i, j: S(h, i, j) + A(h) * (i - j) / 8), s + a[
                    :, None, None
                ] * distance / 8
            case ("bias" | "infinite bias") as kind if self.extents["h"] > 2:
                values = self.rng.standard_normal(s.shape[1:])
                if kind != "bias":
                    values[self.rng.random(values.shape) < 0.3] = values[1] = values[2, :-1] = -np.inf
                B, b = self.operand("ij", values)
                return self.computed("hij", lambda h, i, j: S(h, i, j) + B(i, j)), s + b
        return S, s

    def reductions(self, S, s, V, v):
        mask, by_where = MASKS[self.pick(list(MASKS))], self.pick([False, False, True])
        kept = np.broadcast_to(mask(*np.indices(s.shape[1:])) if mask else True, s.shape)
        s, where = np.where(kept, s, -np.inf), mask if by_where else None
        A = (
            self.computed("hij", lambda h, i, j: te.if_then_else(mask(i, j), S(h, i, j), -np.inf))
            if mask and not by_where
            else S
        )

        def over_columns(reducer, letters, term):
            return self.reduced(reducer, letters, "j", term, where and (lambda h, i, *rest: where(i, rest[-1])))

        def terms(x):
            return np.where(kept, x, 0) if by_where else x

        kind = self.pick(["attention", "attention", "logsumexp", "kernel", "both ways", "entropy", "total"])
        if kind in ("kernel", "both ways", "total"):
            E, e = self.computed("hij", lambda *at: te.sigmoid(A(*at))), 1 / (1 + np.exp(-s))
            if kind == "total":
                return [self.reduced(te.sum, "h", "ij", E, where and (lambda h, i, j: where(i, j)))], [e.sum((1, 2))]
            Y = over_columns(te.sum, "hic", lambda h, i, c, j: E(h, i, j) * V(h, j, c))
            Z = self.reduced(te.max, "hj", "i", lambda h, j, i: E(h, i, j))
            return ([Y], [e @ v]) if kind == "kernel" or by_where else ([Y, Z], [e @ v, e.max(1)])
        M, m = over_columns(te.max, "hi", A), s.max(2)
        E, e = self.computed("hij", lambda h, i, j: te.exp(A(h, i, j) - M(h, i))), terms(np.exp(s - m[..., None]))
        L, total = over_columns(te.sum, "hi", E), e.sum(2)
        if kind == "logsumexp":
            return [self.computed("hi", lambda *at: M(*at) + te.log(L(*at)))], [m + np.log(total)]
        P, p = self.computed("hij", lambda h, i, j: E(h, i, j) / L(h, i)), terms(e / total[..., None])
        if kind == "entropy":
            return [over_columns(te.sum, "hi", lambda *at: P(*at) * te.log(P(*at) + 1))], [(p * np.log(p + 1)).sum(2)]
        if not by_where and self.pick([False, True]):  # the heads lie side by side
            width, self.sizes["f"] = self.extents["c"], self.extents["h"] * self.extents["c"]
            Y = self.reduced(te.sum, "if", "j", lambda i, f, j: P(f // width, i, j) * V(f // width, j, f % width))
            return [Y], [np.concatenate(p @ v, 1)]
        return [over_columns(te.sum, "hic", lambda h, i, c, j: P(h, i, j) * V(h, j, c))], [p @ v]

    def with_gradients(self):
        """Add a head for the first output, and return the gradients of all the inputs."""
        head = te.placeholder(self.outputs[0].shape, name="Head")
        gradients = te.gradient(self.outputs[0], self.inputs, head)
        self.inputs.append(head)
        self.arrays.append(self.rng.standard_normal(self.wanted[0].shape).astype("float32"))
        return gradients

"""The values that each kind of knob offers. Their order is TVM's, so that an index means the same config in both."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import combinations, permutations, product
from typing import Any

from tex.errors import ScheduleError, suggest


def factors_of(length: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    return sorted({*small, *(length // n for n in small)})


def _check_policy(policy: str, known: Collection[str]) -> None:
    if policy not in known:
        raise ScheduleError(f"there is no policy {policy!r}", fix=suggest(policy, known), kind="unknown-name")


def splits(length: int, count: int, policy: str, max_factor: int, no_tail: bool | None) -> Iterator[list[int]]:
    _check_policy(policy, ("factors", "power2", "verbose", "candidate"))
    divisors, powers = factors_of(length), [1 << n for n in range(length.bit_length())]
    sizes = {"factors": divisors, "power2": powers}.get(policy, sorted({*divisors, *powers}))
    is_exact = policy == "factors" if no_tail is None else no_tail

    def around(inner: list[int]) -> Iterator[list[int]]:
        covered = math.prod(inner)
        if covered <= length and not (is_exact and length % covered):
            if len(inner) == count - 1:
                yield [-1, *inner]
            else:
                yield from (whole for size in sizes if size <= max_factor for whole in around([size, *inner]))

    return around([])


def orders(axes: Sequence[Any], policy: str, option: Callable[[str], Any]) -> list[Sequence[int]]:
    _check_policy(policy, ("identity", "all", "interval_all", "candidate", "interleave", "interleave_cuda"))
    places = range(len(axes))

    def numbered(chains: Sequence[Sequence[Any]]) -> list[list[int]]:
        if any(x not in axes for chain in chains for x in chain):
            raise ScheduleError(
                "an order names a loop that is not among the knob's axes",
                fix="add that loop to the axes of define_reorder",
                kind="foreign-axis",
            )
        return [[axes.index(x) for x in chain] for chain in chains]

    if policy == "candidate":
        return [*numbered(option("candidate"))]
    if policy.startswith("interleave"):
        spatial, reduce = numbered(option("spatial")), numbered(option("reduce"))
        outer, last = _merged([chain[:-1] for chain in spatial]), [chain[-1:] for chain in spatial]
        return [outer + (_merged(last + reduce) if policy == "interleave" else _merged(reduce) + _merged(last))]
    begin, end = option("interval") if policy == "interval_all" else (0, len(axes) if policy == "all" else 0)
    return [[*places[:begin], *middle, *places[end:]] for middle in permutations(places[begin:end])]


def _merged(chains: list[list[int]]) -> list[int]:
    """Interleave chains of loops level by level, aligned at their innermost loops."""
    depth = max(map(len, chains), default=0)
    return [chain[-level] for level in range(depth, 0, -1) for chain in chains if len(chain) >= level]


def markings(count: int, policy: str, option: Callable[[str], Any]) -> list[Sequence[Any]]:
    if policy == "locate_cache":
        return [*combinations(range(count), option("num_anchor"))]
    if policy in ("bind_gpu", "bind_gpu_virtual"):
        levels = ["blockIdx.{}", "threadIdx.{}"] if policy == "bind_gpu" else ["blockIdx.{}", "vthread", "threadIdx.{}"]
        if not (rank := min(count // len(levels), 3)):
            raise ScheduleError(
                f"the policy {policy} needs at least {len(levels)} axes", fix="give more axes, or choose another policy"
            )
        tags = [level.format(axis) for level in levels for axis in "zyx"[-rank:]]
        return [["fuse"] * (count - len(tags)) + tags]
    words = ["none" if word == "try" else word for word in str(policy).split("_")]
    if not {*words} <= {"none", "unroll", "vec"}:
        _check_policy(policy, ("try_unroll", "try_vec", "try_unroll_vec", "bind_gpu", "locate_cache"))
    return [choice for choice in product(words, repeat=count) if choice.count("vec") <= 1]

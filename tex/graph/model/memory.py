"""Which of a model's passing values share memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tex.runtime.deploy.program import KernelCall, Value


def share_storage(
    values: Sequence[Value], nbytes: Sequence[int], steps: Sequence[KernelCall], kept: Collection[int]
) -> list[Value]:
    """Give each value but the `kept` ones, at its first step, the free storage that fits it best.

    `nbytes` are the values' typical sizes. The plan holds for any, as a run makes each storage as large as its values.
    """
    last = {n: place for place, step in enumerate(steps) for n in step.args}
    sizes, free, homes = list[int](), list[int](), dict[int, int]()
    for place, step in enumerate(steps):
        for n in (n for n in step.args if n not in kept and n not in homes):
            needed = nbytes[n]
            if not free:
                free, sizes = [len(sizes)], [*sizes, 0]
            homes[n] = min(reversed(free), key=lambda x: (sizes[x] < needed, abs(sizes[x] - needed)))
            free.remove(homes[n])
            sizes[homes[n]] = max(sizes[homes[n]], needed)
        free += [homes[n] for n in dict.fromkeys(step.args) if n in homes and last[n] == place]
    return [value._replace(storage=homes.get(n)) for n, value in enumerate(values)]

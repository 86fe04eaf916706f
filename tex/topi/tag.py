"""The tags by which schedules tell operators apart. A tag may go on after a comma, as in "injective,pad"."""

ELEMWISE = "elemwise"  # reads its inputs at its own indices
BROADCAST = "broadcast"  # or at some of them
INJECTIVE = "injective"  # or anywhere, but without a reduction
COMM_REDUCE = "comm_reduce"
COMM_REDUCE_IDX = "comm_reduce_idx"


def is_broadcast(tag: str) -> bool:
    return tag.startswith((ELEMWISE, BROADCAST))


def is_injective(tag: str) -> bool:
    return tag.startswith((ELEMWISE, BROADCAST, INJECTIVE))

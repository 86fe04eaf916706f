"""The loops of `sorting.py` and `scattering.py` that `te.compute` cannot express."""

# The kernel language has names of its own, which no import defines.
# ruff: noqa: F821
# mypy: ignore-errors

from tex.te.hybrid.decorator import script

RUN = 32  # words that are sorted by counting. A piece of a merge has twice as many
_STEPS = RUN.bit_length()  # of a search, at the first level


@script
def _limits(level, piece, run, length):
    """Where the two runs that a piece merges start and end, and the sum of its places in them at its own middle."""
    width = int64(run) << level
    start = int64(piece >> level) * 2 * width
    middle = min(start + width, length)
    return start, middle, min(middle + width, length), middle + (2 * piece + 1) * run


@script
def _is_wanted(level, piece, run, wanted):
    """The first words of a merge come from the first words of its runs, so the later pieces can be left out."""
    return (piece - (piece >> level << level)) * 2 * run < wanted


@script
def _word(words, level, row, i):
    return words[level % 2, row, min(max(i, 0), words.shape[2] - 1)]  # which needs no test


@script
def merge_runs(words, ranks, levels, wanted):
    """Sort rows of runs, given each word's rank in its run. The first `wanted` end up in `out[levels % 2]`.

    Level after level, pairs of sorted runs go from one half of the output to the other, as runs of twice the width.
    Each read here decides the next. So that a processor can overlap several such chains, the pieces take each step
    of their searches together, and each then works outwards from its middle in both directions.
    """
    rows, count, run = words.shape
    out = output_tensor((2, rows, count * run), "int64")
    splits = allocate((rows, count // 2), "int64")  # the place in the first run, at each piece's middle
    for row in range(rows):
        for i in range(count):
            for j in range(run):
                out[0, row, i * run + ranks[row, i, j] % run] = words[row, i, j]
    for level in range(levels):
        for row in range(rows):
            for step in range(level + _STEPS):
                for piece in range(count // 2):
                    if _is_wanted(level, piece, run, wanted):
                        start, middle, end, both = _limits(level, piece, run, count * run)
                        stride = (int64(run) << level) >> step
                        a = splits[row, piece] if step else max(start, both - end)
                        c = a + stride - 1
                        d = both - c - 1
                        is_before = _word(out, level, row, c) < _word(out, level, row, d)
                        splits[row, piece] = a + int64((c < middle) & (d >= middle) & is_before) * stride
        for row in range(rows):
            for piece in range(count // 2):
                if _is_wanted(level, piece, run, wanted):
                    start, middle, end, both = _limits(level, piece, run, count * run)
                    a = splits[row, piece]
                    c = a - 1
                    for j in range(run):
                        b = both + j - a
                        x = _word(out, level, row, a) if a < middle else inf("int64")
                        y = _word(out, level, row, b) if b < end else inf("int64")
                        out[1 - level % 2, row, (2 * piece + 1) * run + j] = min(x, y)
                        a += int64(x < y)
                        d = both - j - 2 - c
                        u = _word(out, level, row, c) if c >= start else ninf("int64")
                        v = _word(out, level, row, d) if d >= middle else ninf("int64")
                        out[1 - level % 2, row, (2 * piece + 1) * run - 1 - j] = max(u, v)
                        c -= int64(u > v)
    return out


@script
def combine_rows(old, targets, new, mode):
    """Copy `old`, and combine each row of `new` with the row that `targets` names."""
    out = output_tensor(old.shape, old.dtype)
    for i in range(old.shape[0]):
        for c in range(old.shape[1]):
            out[i, c] = old[i, c]
    for u in range(new.shape[0]):
        for c in range(new.shape[1]):
            if mode == "add":
                out[targets[u], c] += new[u, c]
            elif mode == "mul":
                out[targets[u], c] *= new[u, c]
            elif mode == "min":
                out[targets[u], c] = min(out[targets[u], c], new[u, c])
            else:
                out[targets[u], c] = max(out[targets[u], c], new[u, c])
    return out

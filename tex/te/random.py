"""Random numbers that are functions of a seed and of an element's indices.

They have no state, so they are ordinary expressions: any schedule gives the same numbers, and a gradient draws those
of the forward pass again without storing them. The function is Threefry-2x32 with 20 rounds, from Salmon and others,
"Parallel random numbers: as easy as 1, 2, 3". It needs only additions, rotations and exclusive ors, which every
target has in vectors.
"""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

from tex.dtype import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType, as_dtype
from tex.errors import ExpressionError
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import cos, log, sqrt
from tex.tir.expr import Expr, ExprLike, Index, Var, cast, const
from tex.tir.indices import as_index

__all__ = ["bits", "normal", "uniform"]

_Pair = tuple[Expr, Expr]  # of uint32: the high word, and the low one

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_DIGITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def _word(value: int) -> Expr:
    return const(value, UINT32)


def _threefry(key: _Pair, counter: _Pair) -> _Pair:
    keys = [*key, key[0] ^ key[1] ^ _word(_PARITY)]
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for n in range(1, 6):
        for places in _ROTATIONS[(n - 1) % 2]:
            x = x + y
            y = (y << _word(places) | y >> _word(32 - places)) ^ x
        x, y = x + keys[n % 3], y + (keys[(n + 1) % 3] + _word(n))
    return x, y


def _halves(value: Any, what: str) -> _Pair:
    """Cut an integer in two. Arithmetic on indices stays exact, as it does in a subscript."""
    if isinstance(value, Integral):
        return _word(int(value) >> 32 & 0xFFFFFFFF), _word(int(value) & 0xFFFFFFFF)
    if isinstance(value, Tensor):
        if any(x.variables or int(x) != 1 for x in value.shape):
            fix = f"give one element, as in {value.name}[0]"
            raise ExpressionError(
                f"{what} is one integer, but {value.name} is {value.shape}", fix=fix, kind="wrong-type"
            )
        value = value(*[0] * value.ndim)
    index = as_index(value, what)
    if not index.reads and not isinstance(index, Var):
        return cast(Index(INT64, index) >> 32, UINT32), cast(index, UINT32)
    return cast(index >> min(32, index.dtype.bits - 1), UINT32), cast(index, UINT32)


def _drawn(seed: Any, indices: tuple[ExprLike, ...]) -> _Pair:
    """Encrypt the indices, two at a time. Each result is the key for the next two."""
    key, parts = _halves(seed, "a seed"), [_halves(x, "an index of a random number") for x in indices or [0]]
    words = [*(parts[0][:1] if len(parts) % 2 else ()), *(low for _, low in parts)]
    for counter in zip(words[::2], words[1::2], strict=True):
        key = _threefry(key, counter)
    return key


def _float_type(dtype: object) -> DType:
    if str(result := as_dtype(dtype)) not in _DIGITS:
        fix = "for integers, take te.random.bits(...) % n"
        raise ExpressionError(f"random numbers are floats, not {result}", fix=fix, kind="wrong-type")
    return result


def _joined(pair: _Pair) -> Expr:
    return cast(pair[0], UINT64) << const(32, UINT64) | cast(pair[1], UINT64)


def _fraction(word: Expr, digits: int) -> Expr:
    """Read the first digits of a word as a number from 0 up to 1, which is exact."""
    signed, real = (INT64, FLOAT64) if digits > _DIGITS["float32"] else (INT32, FLOAT32)
    return cast(cast(word >> const(word.dtype.bits - digits, word.dtype), signed), real) * const(2.0**-digits, real)


def bits(seed: Any, *indices: ExprLike) -> Expr:
    """Draw a uint64, of which each value is as likely as any other.

    Args:
        seed: an integer of up to 64 bits: a number, a `te.var`, or an element of a tensor.
        indices: integers that tell this number from the seed's others. Of several, each counts by its low 32 bits.
    """
    return _joined(_drawn(seed, indices))


def uniform(seed: Any, *indices: ExprLike, dtype: object = "float32") -> Expr:
    """Draw a number from 0 up to but not including 1.

    Args:
        seed: as for `bits`.
        indices: as for `bits`.
        dtype: a type of floats.
    """
    result, pair = _float_type(dtype), _drawn(seed, indices)
    return cast(_fraction(_joined(pair) if result is FLOAT64 else pair[0], _DIGITS[str(result)]), result)


def normal(seed: Any, *indices: ExprLike, dtype: object = "float32") -> Expr:
    """Draw a number from the standard normal distribution, by the method of Box and Muller.

    Args:
        seed: as for `bits`.
        indices: as for `bits`.
        dtype: a type of floats.
    """
    result = _float_type(dtype)
    radius, angle = (_fraction(word, 32 if result is FLOAT64 else 24) for word in _drawn(seed, indices))
    return cast(sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle), result)

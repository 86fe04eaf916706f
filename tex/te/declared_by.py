"""Which call declared a tensor, for those of tex's operators whose formulas depend on whether sizes are constants.

`cumsum` needs no blocks for a row that it knows to be short. So the stages for a variable are unlike those for its
number, and it is the two calls that show that both give the same.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from tex.te.tensor import Tensor
from tex.tir.indices import as_list

P = ParamSpec("P")
T = TypeVar("T")

declared_by: WeakKeyDictionary[Tensor, list[Any]] = WeakKeyDictionary()  # the function, its arguments, and which result


def adapts_to_sizes(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function whose results depend only on its arguments, and on the values of the sizes in those."""

    @wraps(function)
    def noting(*args: P.args, **named: P.kwargs) -> T:
        results = function(*args, **named)
        for place, x in enumerate(as_list(results)):
            if not any(x is y for y in (*args, *named.values())):
                declared_by[x] = [function, args, named, place]
        return results

    return noting

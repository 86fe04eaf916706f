"""Which functions have a recipe for each type."""

from __future__ import annotations

from functools import cache
from textwrap import dedent

from tex.dtype import INT32, DType
from tex.target.cpu.vector_math.exact import exact
from tex.target.cpu.vector_math.exponentials import exponentials
from tex.target.cpu.vector_math.formats import FORMATS
from tex.target.cpu.vector_math.hyperbolic import hyperbolic
from tex.target.cpu.vector_math.integers import dot_products, for_integers
from tex.target.cpu.vector_math.inverse_trigonometry import inverse_trigonometry
from tex.target.cpu.vector_math.logarithms import logarithms
from tex.target.cpu.vector_math.pairs import pair_products
from tex.target.cpu.vector_math.powers import powers
from tex.target.cpu.vector_math.sigmoids import erf_by_table, sigmoids
from tex.target.cpu.vector_math.trigonometry import trigonometry
from tex.target.cpu.vector_math.widening import through_float64


def recipe(name: str, dtype: DType, register_bits: int) -> str | None:
    """Give the body of the C function that computes `name`, if there is a better one than a loop over the lanes."""
    body = _recipes(dtype, register_bits).get(name)
    return body and dedent(body).strip()


@cache
def _recipes(dtype: DType, register_bits: int) -> dict[str, str]:
    if dtype.is_integer:
        return for_integers() | (dot_products(dtype.lanes) if dtype.element is INT32 else {})
    if (form := FORMATS.get(dtype.element)) is None:
        return {}
    return {
        **exact(form, dtype.lanes, register_bits),
        **exponentials(form),
        **logarithms(form),
        **powers(form),
        **sigmoids(form),
        **(erf_by_table(form) if (form.bits, dtype.lanes, register_bits) == (32, 16, 512) else {}),
        **hyperbolic(form),
        **trigonometry(form, dtype.lanes),
        **inverse_trigonometry(form),
        **(through_float64(dtype.lanes, register_bits) if form.bits == 32 else {}),
        **(pair_products(dtype.lanes) if form.bits == 32 else {}),
    }

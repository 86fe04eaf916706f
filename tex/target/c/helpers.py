"""A source file's helper functions: small definitions that are written out only if the code uses them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from textwrap import dedent

from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, HANDLE, UINT32, UINT64, DType, as_dtype
from tex.target.c.dialects import Dialect
from tex.tir.api.rules import MATH

# Bodies by operation and kind of type; unsigned types fall back on "int". None traps or is undefined.
# {T} is the type, {U} its unsigned twin, and {W} an unsigned type that C does not promote to int.
_BODIES = {
    ("add", "int"): "return ({T})(({W})a + ({W})b);",
    ("sub", "int"): "return ({T})(({W})a - ({W})b);",
    ("mul", "int"): "return ({T})(({W})a * ({W})b);",
    # GCC takes minutes for nested calls if these make their two choices one after the other.
    ("min", "float"): "return b < a || b != b ? b : a;",
    ("max", "float"): "return b > a || b != b ? b : a;",
    ("min", "int"): "return b < a ? b : a;",
    ("max", "int"): "return b > a ? b : a;",
    ("div", "int"): "return b == 0 ? 0 : b == -1 ? ({T})(0 - ({U})a) : a / b;",
    ("mod", "int"): "return b == 0 || b == -1 ? 0 : a % b;",
    ("floordiv", "int"): (
        "if (b == 0 || b == -1) return b ? ({T})(0 - ({U})a) : 0;\nreturn a / b - (a % b != 0 && (a < 0) != (b < 0));"
    ),
    # From the quotient: LLVM 15 vectorizes a remainder wrongly if that is then narrowed.
    ("floormod", "int"): (
        "if (b == 0 || b == -1) return 0;\n"
        "return ({T})(({W})a - ({W})(a / b - (a % b != 0 && (a < 0) != (b < 0))) * ({W})b);"
    ),
    ("shl", "int"): "return ({U})b < {bits} ? ({T})(({U})a << b) : 0;",
    ("shr", "int"): "return a >> (({U})b < {bits} ? b : {bits} - 1);",
    ("div", "uint"): "return b == 0 ? 0 : a / b;",
    ("mod", "uint"): "return b == 0 ? 0 : a % b;",
    ("shr", "uint"): "return b < {bits} ? a >> b : 0;",
}
_SAME_BITS = "union {{ {} from; {} to; }} x = {{a}}; return x.to;"  # which may not hold CUDA's half, a class
_FROM_BFLOAT = "union { BITS bits; float value; } x = {(BITS)a << 16}; return x.value;"
_TO_BFLOAT = (  # to the nearest, and from a tie to the even; a NaN stays one
    "union { float value; BITS bits; } x = {a};\n"
    "return (a != a ? x.bits | 0x400000 : x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;"
)


def short_name(dtype: DType) -> str:
    """Abbreviate a type, as in f32 or i8x16."""
    element = "bool" if dtype.kind == "bool" else f"{'bf' if dtype.kind == 'bfloat' else dtype.kind[0]}{dtype.bits}"
    return element if dtype.lanes == 1 else f"{element}x{dtype.lanes}"


class Helpers:
    """What a source file starts with. `imported` is the user's own code, which the file includes as it is."""

    def __init__(self, dialect: Dialect, imported: Sequence[str] = ()) -> None:
        self.dialect, self._imported = dialect, [dedent(text).strip() for text in imported]
        self._directives = {dialect.prelude: None}
        self._definitions: dict[str, str] = {}

    def lines(self) -> list[str]:
        return [*filter(None, self._directives), *self._imported, *self._definitions.values()]

    def require(self, directive: str) -> None:
        self._directives[directive] = None

    def define(self, name: str, text: str) -> str:
        self._definitions.setdefault(name, text)
        return name

    def function(self, result: str, name: str, params: str, body: str) -> str:
        head = f"{self.dialect.inline} {result} {name}({params})"
        is_short = len(head) + len(body) < 112 and "\n" not in body
        indented = body.replace("\n", "\n  ")
        return self.define(name, f"{head} {{ {body} }}" if is_short else f"{head} {{\n  {indented}\n}}")

    def type(self, dtype: DType) -> str:
        if dtype in self.dialect.needs:
            self.require(self.dialect.needs[dtype])
        return "void *" if dtype is HANDLE else self.dialect.types[dtype]

    def binary(self, operation: str, dtype: DType) -> str:
        if dtype.kind == "uint":
            operation = operation.removeprefix("floor")
        body = _BODIES.get((operation, dtype.kind)) or _BODIES[operation, "int"]
        own, unsigned = self.type(dtype), self.type(as_dtype(f"uint{dtype.bits}"))
        body = body.format(T=own, U=unsigned, W=unsigned if dtype.bits >= 32 else self.type(UINT32), bits=dtype.bits)
        return self.function(own, f"{operation}_{short_name(dtype)}", f"{own} a, {own} b", body)

    def call(self, name: str, dtype: DType, operand: DType) -> str:
        """Name the function that computes a Call, whose first argument is an `operand`."""
        if name == "reinterpret":
            source, result = self.type(operand), self.type(dtype)
            body = f"return *({result} *)&a;" if FLOAT16 in (operand, dtype) else _SAME_BITS.format(source, result)
            return self.function(result, f"{short_name(operand)}_as_{short_name(dtype)}", f"{source} a", body)
        if name in ("fma", "mul") and dtype.is_float:
            return self._float_product(name, dtype)
        if (name, "int") in _BODIES:
            return self.binary(name, dtype)
        if name == "sigmoid":
            body = f"return 1 / (1 + {self.call('exp', dtype, operand)}(-a));"
            return self.function(self.type(dtype), f"sigmoid_{short_name(dtype)}", f"{self.type(dtype)} a", body)
        if name != "popcount":
            self.require(self.dialect.math_header)
            return name + self.dialect.float_suffix if dtype is FLOAT32 else name
        own, unsigned = self.type(dtype), self.type(as_dtype(f"uint{dtype.bits}"))
        body = f"{self.type(UINT64)} a = ({unsigned})x; return {self.dialect.popcount};"
        return self.function(own, f"popcount_{short_name(dtype)}", f"{own} x", body)

    def _float_product(self, name: str, dtype: DType) -> str:
        own, form = self.type(dtype), self.dialect.multiply_add if name == "fma" else self.dialect.rounded_product
        text = form.format(T=own, t=own[0], f=self.dialect.float_suffix if dtype is FLOAT32 else "")
        params = ", ".join(f"{own} {x}" for x in ("abc" if name == "fma" else "ab"))
        return text if text.isidentifier() else self.function(own, f"{name}_{short_name(dtype)}", params, text)

    def extern(self, name: str, result: str, params: Sequence[str]) -> None:
        """Declare a C function by the types of its first call, unless a header, the compiler or imported code does."""
        if name in MATH or name.removesuffix("f") in MATH:
            self.require(self.dialect.math_header)
        elif self.dialect.declares_externs and not name.startswith("__builtin_"):
            if name in ("printf", "puts", "putchar"):
                self.require("#include <stdio.h>")
            elif not any(re.search(rf"\b{name}\b", text) for text in self._imported):
                self.define(f"extern {name}", f"{result} {name}({', '.join(params) or 'void'});")

    def saturating_conversion(self, source: DType, result: DType) -> str:
        """Define the conversion from a float to an integer, which C leaves undefined unless the value fits."""
        own, (low, high, largest) = self.type(result), self.saturation_limits(source, result)
        body = f"return a >= {high} ? {largest} : a == a ? ({own})(a < {low} ? {low} : a) : 0;"
        if result.bits < source.bits:  # the largest is a float too, and clamping before converting vectorizes better
            body = f"a = a == a ? a : 0; a = a > {low} ? a : {low}; return ({own})(a < {largest} ? a : {largest});"
        return self.function(own, f"{short_name(source)}_to_{short_name(result)}", f"{self.type(source)} a", body)

    def saturation_limits(self, source: DType, result: DType) -> tuple[str, str, str]:
        """Spell the least float that fits, the first that is too large (both exact), and the largest integer."""
        (low, high), suffix = result.limits, "f" if source is FLOAT32 else ""
        largest = (
            f"({self.type(result)}){high}{'' if low else 'u'}{self.dialect.long_suffix if result.bits == 64 else ''}"
        )
        return f"{low}.0{suffix}", f"{high + 1}.0{suffix}", largest

    def half_conversion(self, source: DType, result: DType) -> str:
        body = self.dialect.float_to_half if result is FLOAT16 else self.dialect.half_to_float
        if BFLOAT16 in (source, result):
            body = self.dialect.float_to_bfloat.format(_TO_BFLOAT) if result is BFLOAT16 else _FROM_BFLOAT
            body = body.replace("BITS", self.type(UINT32))
        name = f"{short_name(source)}_to_{short_name(result)}"
        return self.function(self.type(result), name, f"{self.type(source)} a", body)

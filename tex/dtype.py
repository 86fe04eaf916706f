"""Element types, and the rule by which two of them meet."""

from __future__ import annotations

import math
import struct
from functools import cache
from typing import Any, Literal

from tex.errors import ExpressionError, suggest

Kind = Literal["bool", "int", "uint", "float", "bfloat", "handle"]

# DLPack's numbers, which the C interface uses too.
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "handle": 3, "bfloat": 4, "bool": 6}
DEVICE_CODES = {"cpu": 1, "cuda": 2, "opencl": 4, "rocm": 10, "hlsl": 12}
UNTESTABLE_DEVICES = ("graphcore", "ipu", "c-ipu", "c-gc", "ascend", "c-ascend")
# Devices and targets that only TVM or Antares has.
FOREIGN_DEVICES = (
    "metal",
    "vulkan",
    "nvptx",
    "opengl",
    "webgpu",
    "hexagon",
    "sdaccel",
    "vpi",
    "ext_dev",
    *UNTESTABLE_DEVICES,
)


class DType(str):
    """A type's name, such as "float32" or the vector "float32x8", that also knows its parts.

    There is one object per type, so `is` compares them.
    """

    kind: Kind
    bits: int
    lanes: int
    is_float: bool
    is_integer: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, (self.kind, self.bits, self.lanes)

    def with_lanes(self, lanes: int) -> DType:
        return _make(self.kind, self.bits, lanes)

    @property
    def element(self) -> DType:
        return self.with_lanes(1)

    @property
    def lane_shape(self) -> tuple[int, ...]:
        """The dimensions that the type adds to an array: memory holds a vector's lanes as one more."""
        return (self.lanes,) if self.lanes > 1 else ()

    @property
    def itemsize(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def code(self) -> int:
        return _KIND_CODES[self.kind] << 8 | self.bits

    type_code = property(lambda self: _KIND_CODES[self.kind])

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or boolean type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    def holds(self, value: float) -> bool:
        low, high = self.limits
        return low <= value <= high

    def saturate(self, value: float) -> int:
        """Convert a float to this integer type: its whole part, or else the nearest limit. NaN gives 0."""
        return int(max(self.limits[0], min(value, self.limits[1]))) if value == value else 0

    def wrap(self, value: int) -> int:
        """Return `value` as this integer type stores it."""
        if self.kind == "bool":
            return int(value != 0)
        low, _ = self.limits
        return (value - low) % (1 << self.bits) + low

    def nearest(self, value: float) -> float:
        """Return `value` as this float type stores it."""
        if self is BFLOAT16 and 0 < abs(value) < 2**128:
            last = max(math.frexp(value)[1], -125) - 8  # the exponent of its last bit
            value = math.copysign(math.ldexp(round(math.ldexp(value, -last)), last), value)
        layout = _FLOAT_LAYOUTS[32 if self is BFLOAT16 else self.bits]
        try:
            return layout.unpack(layout.pack(float(value)))[0]  # type: ignore[no-any-return]
        except OverflowError:
            return math.inf if value > 0 else -math.inf


_made: dict[str, DType] = {}
_FLOAT_LAYOUTS = {16: struct.Struct("<e"), 32: struct.Struct("<f"), 64: struct.Struct("<d")}


@cache
def _make(kind: Kind, bits: int, lanes: int) -> DType:
    dtype = DType((kind if kind in ("bool", "handle") else f"{kind}{bits}") + (f"x{lanes}" if lanes > 1 else ""))
    dtype.kind, dtype.bits, dtype.lanes = kind, bits, lanes
    dtype.is_float, dtype.is_integer = kind in ("float", "bfloat"), kind in ("int", "uint")
    return _made.setdefault(dtype, dtype)  # the cache alone would let two threads make two


BOOL = _make("bool", 8, 1)
INT8, INT16, INT32, INT64 = (_make("int", bits, 1) for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (_make("uint", bits, 1) for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (_make("float", bits, 1) for bits in (16, 32, 64))
BFLOAT16 = _make("bfloat", 16, 1)  # the upper half of a float32
HANDLE = _make("handle", 64, 1)  # a pointer, which only external code can follow

SCALAR_TYPES = (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16)
HALVES = (FLOAT16, BFLOAT16)  # which are only stored: arithmetic on them is done in float32
_BY_NAME: dict[str, DType] = {str(dtype): dtype for dtype in SCALAR_TYPES}
_BY_NAME |= {"int": INT32, "uint": UINT32, "float": FLOAT32, "uint1": BOOL}


PAIRS = "floats with a last dimension of 2, for the real and the imaginary part"
COMPLEX_FIX = f"use {PAIRS}: torch.view_as_real(z), or in NumPy z[..., None].view(z.real.dtype)"


def as_dtype(spelling: object) -> DType:
    """Return the type meant by a name, a NumPy dtype, or a Python or NumPy scalar class."""
    if isinstance(spelling, DType):
        return spelling
    name = spelling.__name__.rstrip("_") if isinstance(spelling, type) else str(spelling)
    if name.rpartition("x")[0] in _BY_NAME:
        raise no_vector_here(name)
    if "complex" in name:
        raise ExpressionError(f"tex has no dtype {name}", fix=COMPLEX_FIX, kind="not-supported")
    if name not in _BY_NAME:
        raise ExpressionError(f"unknown dtype {name!r}", fix=suggest(name, map(str, SCALAR_TYPES)), kind="unknown-name")
    return _BY_NAME[name]


def no_vector_here(name: str) -> ExpressionError:
    fix = "use its element, with one more dimension for the lanes"
    return ExpressionError(f"the vector {name} cannot be used here", fix=fix, kind="not-supported")


def as_vector_dtype(spelling: object) -> DType:
    """Return the type that a spelling means, which may be a vector such as "float32x4"."""
    if isinstance(spelling, DType):
        return spelling
    element, _, lanes = str(spelling).rpartition("x")
    is_vector = element and "complex" not in str(spelling) and lanes.isdecimal() and int(lanes) > 0
    return as_dtype(element).with_lanes(int(lanes)) if is_vector else as_dtype(spelling)


def promote(a: DType, b: DType) -> DType:
    """Return the type in which `a` and `b` meet: float beats integer, wider beats narrower, unsigned wins a tie."""
    if a is HANDLE or b is HANDLE:
        fix = "to reach another element, write buffer.access_ptr(mode, offset=...)"
        raise ExpressionError("a pointer or a text is no number", fix=fix, kind="wrong-type")
    element = max(a, b, key=lambda dtype: (dtype.is_float, dtype.is_integer, dtype.bits, dtype.kind == "uint"))
    element = FLOAT32 if {a.element, b.element} == set(HALVES) else element
    return element if a.lanes == b.lanes else element.with_lanes(max(a.lanes, b.lanes))

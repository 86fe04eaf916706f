"""The emulator's tensor maps, which are held to the limits of cuTensorMapEncodeTiled."""

from __future__ import annotations

import struct

from tex.errors import DeviceError

TENSOR_MAP = struct.Struct("=Q2i5q5q5i12x")  # that of copy_engine.c


def check_tensor_map(content: bytes, kernel: str) -> None:
    address, itemsize, rank, *rest = TENSOR_MAP.unpack(content)
    shape, strides, box = rest[0:5][:rank], rest[5:10][:rank], rest[10:15][:rank]
    rules = {
        f"it has {rank} dimensions, and not 1 to 5": 1 <= rank <= 5,
        f"its elements have {itemsize} bytes, and not 1, 2, 4 or 8": itemsize in (1, 2, 4, 8),
        "its address is not a multiple of 16": address % 16 == 0,
        f"its shape is {shape}, and each extent must be from 1 to 2**32": all(1 <= x <= 1 << 32 for x in shape),
        f"its strides are {strides}, and all but the first must be multiples of 16 below 2**40": all(
            0 <= x < 1 << 40 and x % 16 == 0 for x in strides[1:]
        ),
        f"its strides are {strides}, and the first must be the size of an element": strides[:1] == [itemsize],
        f"its box is {box}, and each extent must be from 1 to 256": all(1 <= x <= 256 for x in box),
        f"its box is {box}, whose rows must have the 128 bytes of the swizzle": rest[10] * itemsize == 128,
    }
    for complaint, holds in rules.items():
        if not holds:
            raise DeviceError(
                f"{kernel} is given a tensor map that the copy engine cannot use",
                why=complaint,
                fix='mend the map, or build for "cuda -copy_engine=0"',
            )

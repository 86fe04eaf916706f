"""What the header of an object or a library tells, in the two formats: ELF, and the Mach-O of macOS."""

from __future__ import annotations

import struct

from tex.runtime.system import system

_ELF, _MACH_O = b"\x7fELF\x02", b"\xcf\xfa\xed\xfe"  # of 64 bits
_ELF_HEADER = struct.Struct("=16sHHIQQQIHHHHHH")
_MACH_O_HEADER = struct.Struct("<8I")
_SEGMENT = 0x19  # a load command
_OBJECT = 1  # a type of file, in both formats


def is_truncated(content: bytes) -> bool:
    """The system's loader would crash on such a library."""
    try:
        if content.startswith(_ELF):  # linkers write the table of sections last
            *_, table, _, _, _, _, entry_size, entries, _ = _ELF_HEADER.unpack_from(content)
            return bool(table + entry_size * entries > len(content))
        return content.startswith(_MACH_O) and _end_of_segments(content) > len(content)
    except struct.error:
        return True


def _end_of_segments(content: bytes) -> int:
    _, _, _, _, _, length, _, _ = _MACH_O_HEADER.unpack_from(content)
    place, end = _MACH_O_HEADER.size, 0
    while place < _MACH_O_HEADER.size + length:
        command, size = struct.unpack_from("<2I", content, place)
        if command == _SEGMENT:
            end = max(end, sum(struct.unpack_from("<40x2Q", content, place)))  # its offset and its size in the file
        place += max(size, 8)
    return end


def is_object(content: bytes) -> bool:
    """Of a file that is whole."""
    if content.startswith(_ELF):
        return bool(_ELF_HEADER.unpack_from(content)[1] == _OBJECT)
    return content.startswith(_MACH_O) and _MACH_O_HEADER.unpack_from(content)[3] == _OBJECT


def is_for_another_system(content: bytes) -> bool:
    return content.startswith(_MACH_O if system().is_elf else _ELF)

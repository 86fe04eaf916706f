"""What the choice of tiles depends on."""

from __future__ import annotations

from typing import NamedTuple

from tex.base import cpuinfo
from tex.runtime.call.library import num_threads
from tex.target.target import Target


class Machine(NamedTuple):
    vector_bits: int
    registers: int
    cache_bytes: int  # one core's second level
    threads: int
    multiplies_bytes: bool = False  # four pairs of them in each lane, by one instruction
    multiplies_bfloat16: bool = False  # likewise two pairs

    @staticmethod
    def of(target: Target) -> Machine:
        instructions = target.instruction_set
        threads = target.attrs.get("num-cores") or num_threads()
        products = instructions.multiplies_bytes, instructions.multiplies_bfloat16
        return Machine(instructions.vector_bits, instructions.registers, cpuinfo.cache_bytes(2), threads, *products)

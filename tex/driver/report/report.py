"""The report of each kernel that a function launches."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from tex.base.chips import WARP, Chip
from tex.driver.report.accesses import AccessReport, report_accesses, roughly
from tex.driver.report.costs import SECTOR
from tex.driver.report.requests import Values, evaluate, requests_of
from tex.driver.report.scheduled import Scheduled
from tex.errors import ArgumentError, suggest, user_line
from tex.runtime.backends.cuda import compiler
from tex.runtime.devices.device_module import DeviceModule
from tex.tir.expr import Var
from tex.tir.function import PrimFunc
from tex.tir.node import find
from tex.tir.queries.memory import buffers_allocated, volatile_arrays
from tex.tir.stmt import Allocate, For, Launch, LetStmt, Stmt, statements

_FEW_REQUESTS = 100  # which take less time than the launch
_FOR_DOUBLING = (
    "attach it first in a serial loop that writes no global memory, with the scope shared and a constant size, "
    "of which two copies fit"
)


@dataclass(frozen=True)
class KernelReport:
    """What one launch costs. The figures from `arch` to `limited_by` are None without a CUDA target and compiler."""

    name: str
    stage: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    accesses: list[AccessReport]
    arch: str | None = None
    registers: int | None = None  # of a thread
    spill_bytes: int | None = None  # that a thread stores for want of registers
    stack_bytes: int | None = None  # of a thread's arrays that should be in registers and are not, spills included
    occupancy: float | None = None
    limited_by: str | None = None
    single_buffers: tuple[str, ...] = ()  # on which `double_buffer` had no effect
    launches: int = 1  # by the host's loops. The figures are those of the first

    @property
    def global_bytes(self) -> int:
        """The bytes of all the sectors that it asks for. Where addresses depend on data, they count as neighbours."""
        return round(sum(x.traffic for x in self.accesses if x.scope != "shared") * SECTOR)

    @property
    def shared_turns(self) -> int:
        return round(sum(x.traffic for x in self.accesses if x.scope == "shared"))

    def __str__(self) -> str:
        grid, block = (" × ".join(map(str, sizes)) for sizes in (self.grid, self.block))
        lines = [f"grid {grid}, block {block}, {self.shared_bytes} bytes of shared memory"]
        threads = math.prod(self.block)
        if 0 < threads <= WARP // 2 and sum(x.requests for x in self.accesses) > _FEW_REQUESTS:
            what = f"a block of {threads} thread{'s' * (threads > 1)} uses {threads}/{WARP} of a warp"
            lines.append(f"  fix: {what}: bind longer loops to threadIdx, for 64 to 256 threads")
        if self.occupancy is not None:
            use = f"{self.registers} registers, {self.spill_bytes} bytes spilled, {self.stack_bytes} on the stack"
            lines.append(f"{self.arch}: {use}; occupancy {self.occupancy:.0%}, limited by {self.limited_by}")
        if self.stack_bytes:
            fix = "make a thread's tile smaller" if self.spill_bytes else "unroll the loops that index its local stages"
            lines.append(f"  fix: {fix}")
        if self.single_buffers:
            lines += [f"double_buffer has no effect on {', '.join(self.single_buffers)}", f"  fix: {_FOR_DOUBLING}"]
        whole = "in all" if self.launches == 1 else f"in the first of {self.launches:,} launches"
        bound = "at least " * any(x.sectors is x.conflicts is None for x in self.accesses)
        totals = f"{roughly(self.global_bytes)} bytes through global memory"
        lines += [
            *map(str, self.accesses),
            f"{whole}: {bound}{totals}, {roughly(self.shared_turns)} turns of shared memory",
        ]
        return f"{self.name} (stage {self.stage})\n" + indent("\n".join(lines), "  ")


class Report(list[KernelReport]):
    def __repr__(self) -> str:
        return "\n\n".join(map(str, self))


def report_kernels(
    lowered: Stmt,
    host: PrimFunc,
    kernels: Sequence[PrimFunc],
    code: DeviceModule,
    arch: str,
    sizes: Mapping[str, object],
) -> Report:
    """Report on the `kernels` that the passes made of the `lowered` body, and that the `host` launches."""
    bodies, infos = {x.name: x.body for x in kernels}, {x.name: x for x in code.kernels}
    has_figures = code.type_key == "cuda" and kernels and compiler.available()
    usage = compiler.resource_usage(code.get_source(), arch) if has_figures else {}
    report = Report()
    for launch, values, count in _launches(host.body, _values(host, kernels, sizes), 1):
        info, body = infos[launch.function], bodies[launch.function]
        assert isinstance(body, For)
        *extents, dynamic = (int(evaluate(size, values)) for size in launch.sizes)
        grid, block, shared = tuple(extents[:3]), tuple(extents[3:]), info.static_shared_bytes + dynamic
        accesses = report_accesses(requests_of(body, values), values, math.prod(block), Scheduled(lowered, info.stage))
        head = info.name, info.stage, grid, block, shared, accesses
        single = tuple(dict.fromkeys(x.name for x in buffers_allocated(body) if x.slots > 1))
        if (own := usage.get(info.name)) is None:
            report.append(KernelReport(*head, single_buffers=single, launches=count))
        else:
            cold = sum(sum(volatile_arrays(x).values()) for x in statements(body) if isinstance(x, Allocate))
            own = own._replace(stack_bytes=max(own.stack_bytes - cold, 0))
            resident = Chip.of(compiler.arch_number(arch)).occupancy(max(math.prod(block), 1), own.registers, shared)
            report.append(KernelReport(*head, f"sm_{arch}", *own, *resident, single, count))
    return report


def _values(host: PrimFunc, kernels: Sequence[PrimFunc], sizes: Mapping[str, object]) -> Values:
    used = {var for function in (host, *kernels) for var in find(function.body, Var)}
    variables = [x for x in host.params if isinstance(x, Var) and x.dtype.is_integer]
    names = list(dict.fromkeys(x.name for x in variables))
    for name, value in sizes.items():
        if name not in names:
            raise ArgumentError(f"the function has no size {name!r}", fix=suggest(name, names), kind="unknown-name")
        if not isinstance(value, numbers.Integral):
            raise ArgumentError(
                f"{name} must be a whole number, not {value!r}",
                at=user_line(),
                fix=f"give the size itself, as in {name}=1024",
            )
    if missing := list(dict.fromkeys(x.name for x in variables if x in used and x.name not in sizes)):
        fix = f"call report({', '.join(f'{name}=...' for name in missing)})"
        raise ArgumentError(f"the report depends on {', '.join(missing)}", at=user_line(), fix=fix)
    return {x: sizes[x.name] for x in variables if x.name in sizes}


def _launches(stmt: Stmt, values: Values, count: int) -> Iterator[tuple[Launch, Values, int]]:
    """List the launches with the values of the host's variables in the first step, and how often each is made."""
    if isinstance(stmt, Launch):
        yield stmt, values, count
    elif isinstance(stmt, For):
        count *= max(int(evaluate(stmt.extent, values) or 1), 1)
        values = {**values, stmt.loop_var: evaluate(stmt.min, values)}
    elif isinstance(stmt, LetStmt):
        values = {**values, stmt.var: evaluate(stmt.value, values)}
    for child in (x for x in stmt.children if isinstance(x, Stmt)):
        yield from _launches(child, values, count)

"""What `tex.compare` found, as a table and as a plot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tex.base.cached_property import cached_property
from tex.display.markup import frame, note, table
from tex.display.svg import Picture
from tex.display.timings import EMULATED
from tex.display.units import duration, figure, size
from tex.dtype import DType
from tex.errors import ArgumentError
from tex.runtime.call.timing import BenchmarkResult
from tex.runtime.devices.device import Device
from tex.timing.chart import draw_roofline
from tex.timing.roofline import Roofline, measure_roofline


class Entry(NamedTuple):
    timing: BenchmarkResult
    device: Device
    is_checked: bool  # against another contender
    flops: float  # 0 if they are not known
    bytes: int

    @property
    def seconds(self) -> float:
        return max(self.timing.median, 1e-12)

    @property
    def has_a_roof(self) -> bool:
        return bool(self.flops and self.bytes) and not self.timing.emulated


class Comparison(Mapping[str, BenchmarkResult]):
    """The timing of each contender, by its name. `flops` and `bytes` are the operations and the data of one call."""

    def __init__(self, entries: Mapping[str, Entry], dtype: DType) -> None:
        self._entries, self._dtype = entries, dtype
        main = next((x for x in entries.values() if x.flops), next(iter(entries.values())))
        self.flops, self.bytes = main.flops, main.bytes

    def __getitem__(self, name: str) -> BenchmarkResult:
        return self._entries[name].timing

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def _no_roofline(self) -> str:
        """The reason why there is no roofline, which is empty if there is one."""
        if any(x.has_a_roof for x in self._entries.values()):
            return ""
        if not self.flops:
            return "no operations were counted, so give flops="
        return "an emulator has no limits worth knowing" if self.bytes else "no contender takes or returns an array"

    @cached_property
    def rooflines(self) -> dict[Device, Roofline]:
        """The roofline of each real device that ran a contender. Measuring one takes a second or two."""
        devices = dict.fromkeys(x.device for x in self._entries.values() if x.has_a_roof)
        return {device: measure_roofline(device, self._dtype, self.bytes) for device in devices}

    def plot(self) -> Picture:
        """Draw the contenders under the roofline of each device."""
        if self._no_roofline:
            raise ArgumentError(
                "there is no roofline to plot", why=self._no_roofline, fix="print the comparison, which has the times"
            )
        panels = []
        for device, roofline in self.rooflines.items():
            own = {name: x for name, x in self._entries.items() if x.has_a_roof and x.device == device}
            panels.append(
                draw_roofline(roofline, {name: (x.flops / x.bytes, x.flops / x.seconds) for name, x in own.items()})
            )
        return Picture(panels)

    def _columns(self) -> dict[str, list[str]]:
        first, *_ = entries = list(self._entries.values())
        columns = {
            "": [f"{name} *" if x.emulated else name for name, x in self.items()],
            "median": [duration(x.seconds) for x in entries],
            "min – max": [f"{duration(x.min)} – {duration(x.max)}" for x in self.values()],
            "speed-up": [f"{figure(first.seconds / x.seconds)}×" for x in entries],
            "GFLOP/s": [figure(x.flops / x.seconds / 1e9) if x.flops else "" for x in entries],
            "GB/s": [figure(x.bytes / x.seconds / 1e9) if x.bytes else "" for x in entries],
        }
        return {title: cells for title, cells in columns.items() if any(cells) or not title}

    def _share_of_roof(self, x: Entry) -> str:
        if not x.has_a_roof:
            return ""
        return f"{x.flops / x.seconds / self.rooflines[x.device].attainable(x.flops / x.bytes):.0%}"

    def _remarks(self) -> list[str]:
        unchecked = [name for name, x in self._entries.items() if not x.is_checked]
        remarks = ["The results agree."] if len(unchecked) < len(self) else []
        if unchecked and len(self) > 1:
            remarks.append(f"Not checked: {', '.join(unchecked)}.")
        if uneven := [name for name, x in self.items() if x.max > 2 * x.min]:
            remarks.append(f"Uneven, as when other programs are busy: {', '.join(uneven)}.")
        return [*remarks, f"* {EMULATED}"] if any(x.emulated for x in self.values()) else remarks

    def __repr__(self) -> str:
        columns = [[title, *cells] for title, cells in self._columns().items()]
        names, *figures = (
            [x.ljust(max(map(len, y))) if y is columns[0] else x.rjust(max(map(len, y))) for x in y] for y in columns
        )
        return "\n".join([*map("   ".join, zip(names, *figures, strict=True)), *self._remarks()])

    def _repr_html_(self) -> str:
        columns, remarks = self._columns(), self._remarks()
        if self._no_roofline:
            picture, remarks = "", [*remarks, f"There is no roofline: {self._no_roofline}."]
        else:
            columns["of the roof"] = [*map(self._share_of_roof, self._entries.values())]
            picture = self.plot().html()
            remarks.insert(0, f"A call does {self.flops:,.0f} operations on {size(self.bytes)}.")
        return frame(table([*columns], zip(*columns.values(), strict=True)), note(" ".join(remarks)), picture)

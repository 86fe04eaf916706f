"""What `tex.compare` found, as a table and as a plot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from tex.display.markup import frame, note, table
from tex.display.svg import Picture
from tex.display.units import duration, figure, size
from tex.dtype import DType
from tex.errors import ArgumentError
from tex.runtime.devices import Device
from tex.runtime.timing import BenchmarkResult
from tex.shown import show
from tex.timing.chart import draw_roofline
from tex.timing.roofline import Roofline, measure_roofline


class Entry(NamedTuple):
    timing: BenchmarkResult
    device: Device
    is_checked: bool  # against another contender


class Comparison(Mapping[str, BenchmarkResult]):
    """The timing of each contender, by its name. `flops` and `bytes` are the operations and the data of one call."""

    def __init__(self, entries: Mapping[str, Entry], flops: float, nbytes: int, dtype: DType) -> None:
        self._entries, self.flops, self.bytes, self._dtype = entries, flops, nbytes, dtype

    def __getitem__(self, name: str) -> BenchmarkResult:
        return self._entries[name].timing

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _seconds(self, name: str) -> float:
        return max(self[name].median, 1e-12)

    @property
    def _no_roofline(self) -> str:
        """Why there is none, if so."""
        if not self.flops:
            return "no operations were counted, so give flops="
        if not self.bytes:
            return "no contender takes or returns an array"
        return "an emulator has no limits worth knowing" * all(x.emulated for x in self.values())

    @cached_property
    def rooflines(self) -> dict[Device, Roofline]:
        """Of each real device that ran a contender. Measuring one takes a second or two."""
        devices = (x.device for x in self._entries.values() if not x.timing.emulated and not self._no_roofline)
        return {x: measure_roofline(x, self._dtype, self.bytes) for x in dict.fromkeys(devices)}

    def plot(self) -> Picture:
        """The contenders under the roofline of each device."""
        if self._no_roofline:
            raise ArgumentError("there is no roofline to plot", why=self._no_roofline)
        panels = []
        for device, roofline in self.rooflines.items():
            rates = {name: self.flops / self._seconds(name) for name, x in self._entries.items() if x.device == device}
            panels.append(draw_roofline(roofline, self.flops / self.bytes, rates))
        return Picture(panels)

    def _columns(self) -> dict[str, list[str]]:
        first, *_ = seconds = [*map(self._seconds, self)]
        columns = {"": [name + " *" * x.emulated for name, x in self.items()], "median": [*map(duration, seconds)]}
        columns["min – max"] = [f"{duration(x.min)} – {duration(x.max)}" for x in self.values()]
        columns["speed-up"] = [f"{figure(first / x)}×" for x in seconds]
        if self.flops:
            columns["GFLOP/s"] = [figure(self.flops / x / 1e9) for x in seconds]
        if self.bytes:
            columns["GB/s"] = [figure(self.bytes / x / 1e9) for x in seconds]
        return columns

    def _remarks(self) -> list[str]:
        unchecked = [name for name, x in self._entries.items() if not x.is_checked]
        remarks = ["The results agree."] * (len(unchecked) < len(self))
        if unchecked and len(self) > 1:
            remarks.append(f"Not checked: {', '.join(unchecked)}.")
        if uneven := [name for name, x in self.items() if x.max > 2 * x.min]:
            remarks.append(f"Uneven, as when other programs are busy: {', '.join(uneven)}.")
        return remarks + ["* Emulated on the CPU: this says nothing of a GPU."] * any(x.emulated for x in self.values())

    def __repr__(self) -> str:
        columns = [[title, *cells] for title, cells in self._columns().items()]
        names, *figures = (
            [x.ljust(max(map(len, y))) if y is columns[0] else x.rjust(max(map(len, y))) for x in y] for y in columns
        )
        return "\n".join([*map("   ".join, zip(names, *figures, strict=True)), *self._remarks()])

    def show(self) -> None:
        show(self)

    def _repr_html_(self) -> str:
        columns, remarks = self._columns(), self._remarks()
        if self._no_roofline:
            picture, remarks = "", [*remarks, f"There is no roofline: {self._no_roofline}."]
        else:
            roofs = {device: x.attainable(self.flops / self.bytes) for device, x in self.rooflines.items()}
            shares = ((self.flops / self._seconds(name), roofs.get(x.device)) for name, x in self._entries.items())
            columns["of the roof"] = [f"{rate / roof:.0%}" if roof else "" for rate, roof in shares]
            picture = self.plot().html()
            remarks.insert(0, f"A call does {self.flops:,.0f} operations on {size(self.bytes)}.")
        return frame(table([*columns], zip(*columns.values(), strict=True)), note(" ".join(remarks)), picture)

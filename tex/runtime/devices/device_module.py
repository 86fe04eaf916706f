"""The kernels of one function, and the files that they are saved in."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tex.base.notebook_hooks import notebook_hook
from tex.dtype import as_dtype
from tex.errors import ArgumentError, warn
from tex.runtime.backends.cuda import compiler
from tex.runtime.backends.cuda.architectures import default_arch, fitting_arch
from tex.runtime.devices.backend import SECOND_BUILD, Backend, DeviceProgram, KernelInfo, Limits
from tex.runtime.files import AnyPath, as_path, write
from tex.runtime.toolchain.manifest import bad_file, digest, seal

_ARGUMENT_SIZES = {"pointer": 8, "tensor_map": 128}
_SUFFIXES = {"cuda": ("ptx", "cu"), "opencl": ("cl",), "rocm": ("hip",), "hlsl": ("hlsl",)}
_TRAILER = "\n// "  # starts the manifest, which comes last so that a truncated file has none


class DeviceModule:
    """A module's kernels, its `imported_modules[0]`. They are compiled for a device when they first run there.

    Its `id` ties it to the host code that launches it. Exported CUDA has `ptx` too, for a machine with no compiler.
    """

    def __init__(
        self, kind: str, source: str, kernels: Sequence[KernelInfo], arch: str, id: str = "", ptx: str = ""
    ) -> None:
        self.type_key, self._source, self.kernels, self._arch = kind, source, tuple(kernels), arch
        self.id, self._ptx = id or digest(kind + source)[:16], ptx
        self.argument_sizes = [[_ARGUMENT_SIZES.get(x) or as_dtype(x).itemsize for x in k.params] for k in kernels]
        self._programs: dict[tuple[Backend, bool], DeviceProgram] = {}
        self._limits: dict[Backend, Limits] = {}
        self.tables: dict[Backend, tuple[Any, Any]] = {}  # what a launcher in C knows of the kernels, and its address
        self.reporter: Callable[[str, Mapping[str, object]], list[Any]] | None = None  # a copy leaves it behind

    def get_source(self, fmt: str = "") -> str:
        """Give the kernels as they were generated.

        Args:
            fmt: for CUDA, "ptx" compiles them for the target's architecture; or else for sm_80, if that has
                their instructions.
        """
        if fmt == "ptx" and self.type_key == "cuda":
            return self._ptx or compiler.ptx(self._source, self._arch_for(self._arch))
        if fmt not in ("", "cu", "cl", "cuda", "opencl", "hip", "hlsl"):
            raise ArgumentError(
                f"{self.type_key} code has no source format {fmt!r}",
                fix='call get_source() with no format; CUDA also has "ptx"',
                kind="unknown-name",
            )
        return self._source

    def report(self, arch: str | None = None, **sizes: int) -> list[Any]:
        """Report on these kernels as `Module.report` does.

        Args:
            arch: the GPU's architecture, such as "sm_80"; by default the target's.
            sizes: a value for each symbolic size.
        """
        if self.reporter is None:
            raise ArgumentError("these kernels were loaded or copied", fix="ask the module that tex.build returned")
        return self.reporter(self._arch_for(self._arch if arch is None else arch), sizes)

    def _arch_for(self, arch: str) -> str:
        """Choose what to compile for, given an architecture such as "sm_90" or none."""
        return fitting_arch(self.kernels, _short(arch) or default_arch(self.kernels))

    def limits_on(self, backend: Backend) -> Limits:
        if backend not in self._limits:
            self._limits[backend] = backend.limits_for(self._arch_for(self._arch))
        return self._limits[backend]

    def program_for(self, backend: Backend, is_aligned: bool = True) -> DeviceProgram:
        """Load the kernels on a device. Arrays that start just anywhere take a second build, without wide copies."""
        if (key := (backend, is_aligned)) not in self._programs:
            source, ptx = (self._source, self._ptx) if is_aligned else (SECOND_BUILD + self._source, "")
            self._programs[key] = backend.load_either(source, ptx, self.kernels, self._arch_for(self._arch))
        return self._programs[key]

    def save(self, file_name: AnyPath, fmt: str = "") -> None:
        """Write the kernels to a file, with a last line that describes them for `load_module`.

        Args:
            file_name: the file's path.
            fmt: "ptx", or the suffix of the kernels' language; by default the file's suffix.
        """
        path, formats = as_path(file_name), _SUFFIXES[self.type_key]
        if (fmt := fmt or path.suffix[1:]) not in formats:
            what = f"cannot save {self.type_key} code in the format {fmt!r}"
            raise ArgumentError(what, fix=f"use .{' or .'.join(formats)}", kind="unknown-name")
        if fmt == "ptx":
            if not (text := self._ptx_if_possible()):
                warn(f"there is no CUDA compiler, so {path.name} holds the kernels' source and no PTX")
            description = {**self._description(), "ptx_digest": digest(text)}
        else:
            text, description = self._source, {**self._description(), "source": None}
        write(path, f"{text}{_TRAILER}{seal(description)}\n")

    @staticmethod
    def from_file(content: bytes, description: dict[str, Any], path: Path) -> DeviceModule:
        """Read saved kernels.

        Source may have been edited, but not PTX, as what runs is usually made from the source.
        """
        text = content.decode().rpartition(_TRAILER + "tex-manifest ")[0]
        if description["source"] is None:
            return DeviceModule.from_description({**description, "source": text})
        if description["ptx_digest"] != digest(text):
            raise bad_file(path, "its PTX has changed since it was saved", "to edit kernels, save them as .cu")
        return DeviceModule.from_description({**description, "ptx": text})

    def description(self, with_ptx: bool = True) -> dict[str, Any]:
        """Describe the kernels in full, for the manifest of a library."""
        return {**self._description(), "ptx": self._ptx_if_possible() if with_ptx else ""}

    @staticmethod
    def from_description(x: dict[str, Any]) -> DeviceModule:
        lists = ("params", "shared_buffers", "alignments", "instructions")
        kernels = [KernelInfo(**y | {key: tuple(y[key]) for key in lists if key in y}) for y in x["kernels"]]
        return DeviceModule(x["kind"], x["source"], kernels, x["arch"], x["id"], x.get("ptx", ""))

    def _description(self) -> dict[str, Any]:
        kernels = [asdict(kernel) for kernel in self.kernels]
        return {"kind": self.type_key, "source": self._source, "kernels": kernels, "arch": self._arch, "id": self.id}

    def _ptx_if_possible(self) -> str:
        is_possible = self.type_key == "cuda" and self.kernels and (self._ptx or compiler.available())
        return self.get_source("ptx") if is_possible else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceModule, (self.type_key, self._source, self.kernels, self._arch, self.id, self._ptx)

    def __repr__(self) -> str:
        return f"Module({self.type_key}, kernels={[kernel.name for kernel in self.kernels]})"

    _repr_html_ = notebook_hook("code:source_html")


def _short(arch: str) -> str:
    """Check an architecture, and write "sm_90a" as "90a"."""
    if not (found := re.fullmatch(r"(?:sm_(\d{2,3}[af]?))?", str(arch))):
        raise ArgumentError(
            f"an architecture must look like sm_80, not {arch!r}", fix='write, for example, arch="sm_90"'
        )
    return found[1] or ""

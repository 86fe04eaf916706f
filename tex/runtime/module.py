"""Modules: compiled functions by name, which can be called, read, timed and written to files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tex.base.lazy_imports import lend_names
from tex.base.notebook_hooks import notebook_hook
from tex.errors import ArgumentError, suggest, warn
from tex.runtime.call.function import CompiledFunction
from tex.runtime.call.interludes import Interlude
from tex.runtime.call.timing import BenchmarkResult, check_amounts, check_counts
from tex.runtime.deploy.export import generated_code, header, object_file, write_library
from tex.runtime.devices.device import Device, device
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.files import AnyPath, as_path, write
from tex.runtime.toolchain.linking import find_compiler

if TYPE_CHECKING:
    from tex.driver.report.report import KernelReport

lend_names("tex.runtime", to=__name__)

_MAIN = "__tvm_main__"  # TVM's name for whichever function a call of the module runs


class Module:
    """Compiled functions by name, as `tex.build` and `load_module` return them.

    Call it with the inputs and the outputs, in the order of `args`. That runs its only function, or the one named
    "main". `module["name"]` is one of several functions.
    """

    type_key = "c"

    def __init__(self, functions: Iterable[CompiledFunction]) -> None:
        self._functions = _by_name(functions)
        self._imports: list[Module] = []
        only, *others = self._functions.values()
        self._main = self._functions.get("main", self._functions.get("default_function")) if others else only

    def __call__(self, *args: Any) -> None:
        (self._main or self.entry_func).run(args)

    @property
    def entry_name(self) -> str:
        """The name of the function that a call of the module runs."""
        return self._main.entry.name if self._main else _MAIN

    @property
    def entry_func(self) -> CompiledFunction:
        """The function that a call of the module runs."""
        if self._main is None:
            raise ArgumentError(
                f"the module has several functions: {', '.join(self._functions)}",
                fix=f"choose one, as in module[{next(iter(self._functions))!r}]",
            )
        return self._main

    @property
    def functions(self) -> list[CompiledFunction]:
        """The module's own functions, without those of the modules that it imports."""
        return list(self._functions.values())

    def _all_functions(self) -> dict[str, CompiledFunction]:
        imported = (function for module in self._imports for function in module._all_functions().values())
        return _by_name(dict.fromkeys([*self._functions.values(), *imported]))

    def implements_function(self, name: str, query_imports: bool = False) -> bool:
        """Tell whether the module has a function.

        Args:
            name: the function's name.
            query_imports: whether to look in the imported modules too.
        """
        return name in (self._all_functions() if query_imports else self._functions)

    def get_function(self, name: str, query_imports: bool = False) -> CompiledFunction:
        """Look up a function by its name.

        Args:
            name: the function's name.
            query_imports: whether to look in the imported modules too.
        """
        functions = self._all_functions() if query_imports else self._functions
        if name == _MAIN:
            return self.entry_func
        if not isinstance(name, str) or name not in functions:
            raise ArgumentError(
                f"the module has no function {name!r}", fix=suggest(name, functions), kind="unknown-name"
            )
        return functions[name]

    def __getitem__(self, name: str) -> CompiledFunction:
        return self.get_function(name)

    @property
    def imported_modules(self) -> list[Module | DeviceModule]:
        """The device code of each function that has any, and then the modules given to `import_module`."""
        return [*(x.device_code for x in self._functions.values() if x.device_code), *self._imports]

    def import_module(self, module: Module | DeviceModule) -> None:
        """Give a function the kernels that were saved apart from it, or take another module along in exports.

        Args:
            module: the kernels or the module, as `load_module` returns them.
        """
        if isinstance(module, DeviceModule):
            if not (owners := [x for x in self._functions.values() if x.entry.device_code_id == module.id]):
                raise ArgumentError(
                    f"these {module.type_key} kernels were not built with {', '.join(self._functions)}",
                    why="the host's code decides the arguments and the sizes of each launch",
                    fix="save the module and its imported_modules[0] from the same build",
                )
            for function in owners:
                function.device_code = module
        elif not isinstance(module, Module):
            raise ArgumentError(f"cannot import {module!r}: it is not a module", fix="load it with load_module")
        elif not set(self._functions.values()).isdisjoint(module._all_functions().values()):
            raise ArgumentError(
                "a module cannot import itself, or one that imports it",
                fix="import each module once, into the one that you export",
            )
        else:
            _by_name(dict.fromkeys([*self._all_functions().values(), *module._all_functions().values()]))
            self._imports.append(module)

    def get_source(self, fmt: str = "") -> str:
        """Return the code that runs on the CPU, with a translation unit for each function.

        A GPU's kernels are in `imported_modules`, which have `get_source` too.

        Args:
            fmt: "c", the default, or "asm" for its assembly.
        """
        if fmt == "ll":
            warn("tex makes no LLVM IR: this is the C that it compiles")
            return self.get_source()
        if fmt not in ("", "c", "asm", "s"):
            raise ArgumentError(
                f"there is no source format {fmt!r}", why="CPU code is C", fix='use "c" or "asm"', kind="unknown-name"
            )
        codes = map(generated_code, self._functions.values())
        return "\n".join(x.source if fmt in ("", "c") else find_compiler().assembly(x.source, x.flags) for x in codes)

    def report(self, arch: str | None = None, **sizes: int) -> list[KernelReport]:
        """Tell what a GPU would make of each kernel: its launch, registers, occupancy and use of memory.

        It needs no GPU.

        Args:
            arch: an architecture such as "sm_90"; by default the target's.
            sizes: the value of each symbolic size, as in `n=1024`.
        """
        if (kernels := self.entry_func.device_code) is None:
            raise ArgumentError("a report is of GPU kernels, and this function runs on the CPU", fix='build for "cuda"')
        return kernels.report(arch, **sizes)

    def save(self, file_name: AnyPath, fmt: str = "", *, instruction_sets: Sequence[str] | None = None) -> None:
        """Write the host's code, without the device's, to a file.

        Args:
            file_name: the path of an object (.o), its header (.h), or its source (.c, .s).
            fmt: the format, if the suffix does not tell it.
            instruction_sets: for an object, as in `export_library`.
        """
        path, functions = as_path(file_name), self.functions
        match fmt or path.suffix[1:]:
            case "o" | "obj":
                write(path, object_file(functions, instruction_sets, with_kernels=False))
            case "h":
                write(path, header(functions))
            case "c" | "s" | "asm" if len(functions) > 1:
                raise ArgumentError("the source of several functions is not one file", fix="save an object, with .o")
            case "c" | "s" | "asm" as chosen:
                write(path, self.get_source(chosen))
            case other:
                fix = "use .o, .h, .c or .s; export_library writes .so and .tar, and imported_modules[0] saves kernels"
                raise ArgumentError(f"cannot save a module in the format {other!r}", fix=fix, kind="unknown-name")

    def export_library(
        self,
        file_name: AnyPath,
        fcompile: Callable[..., object] | None = None,
        addons: Sequence[AnyPath] | None = None,
        *,
        instruction_sets: Sequence[str] | None = None,
        workspace_dir: AnyPath | None = None,
        **kwargs: Any,
    ) -> None:
        """Write all code as one shared library with a C header beside it, or as a .tar that holds the object.

        Args:
            file_name: the path of the library or of the archive.
            fcompile: a linker of your own, called as `fcompile(output, files, **kwargs)`, such as `cc.create_shared`.
            addons: more files to link.
            instruction_sets: any of "sse", "avx2" and "avx512". The best that a processor has is picked at load.
            workspace_dir: accepted as in TVM, with no effect.
            kwargs: `options`, `cc` and `cwd` for the linker, or anything for `fcompile`.
        """
        functions = list(self._all_functions().values())
        write_library(as_path(file_name), functions, instruction_sets, fcompile, addons or (), kwargs)

    def time_evaluator(
        self,
        func_name: str,
        dev: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        cache_flush_bytes: int = 0,
        f_preproc: str = "",
        *,
        ctx: Device | None = None,
    ) -> Callable[..., BenchmarkResult]:
        """Make a function that takes the same arguments as the named one, and times it.

        It makes one call to warm up. The CPU's loop is in C, and a GPU is timed by its own events.

        Args:
            func_name: the function to time, such as `module.entry_name`.
            dev: the device that it runs on.
            number: the calls in one measurement.
            repeat: the number of measurements.
            min_repeat_ms: the least length of a measurement. `number` grows until it fills that.
            limit_zero_time_iterations: accepted as in TVM, with no effect.
            cooldown_interval_ms: the wait before a measurement.
            repeats_to_cooldown: the measurements from one such wait to the next.
            cache_flush_bytes: how much other memory is copied before each measurement, to empty the caches.
            f_preproc: the name of a registered function, which gets the arguments before each measurement.
            ctx: TVM's older name for `dev`.
        """
        function = self.get_function(func_name, query_imports=True)
        dev, kind = dev or ctx, function.entry.device
        if not isinstance(dev, Device) or (dev.kind != kind and dev.kind != "cpu"):
            raise ArgumentError(
                f"a function built for {kind} cannot be timed on {dev!r}", fix="pass the device of its arrays"
            )
        check_counts(number=number, repeat=repeat)
        check_amounts(min_repeat_ms=min_repeat_ms)
        interlude = Interlude(
            limit_zero_time_iterations, cooldown_interval_ms, repeats_to_cooldown, cache_flush_bytes, f_preproc
        )
        counts, place = (int(number), int(repeat), min_repeat_ms / 1e3), dev if dev.kind == kind else device(kind)
        return lambda *args: function.time(args, *counts, interlude.on(place, *args))

    def __repr__(self) -> str:
        return f"Module({', '.join(function.entry.signature for function in self._functions.values())})"

    _repr_html_ = notebook_hook("code:module_html")


def _by_name(functions: Iterable[CompiledFunction]) -> dict[str, CompiledFunction]:
    named: dict[str, CompiledFunction] = {}
    for function in functions:
        if named.setdefault(function.entry.name, function) is not function:
            raise ArgumentError(
                f"two functions are named {function.entry.name!r}",
                fix='give each its own, as in lower(..., name="add")',
            )
    return named

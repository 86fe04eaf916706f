"""From loops to source: the passes of a target, then its printers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import proxy

from tex.arith.facts import Facts
from tex.base import cpuinfo
from tex.base.gc_pause import gc_paused
from tex.driver.launch_limits import (
    describe_kernels,
    has_background_copies,
    launch_limits,
    sure_shared_bytes,
    warp_size,
)
from tex.driver.report.report import report_kernels
from tex.dtype import INT64
from tex.errors import ArgumentError, limited_depth
from tex.passes import pipeline
from tex.passes.common.lower_indices import with_index_width
from tex.passes.common.outline import outline_launches
from tex.passes.common.stage_marks import HAS_LISTENER, mark_stages
from tex.runtime.call.host_code import HostSource
from tex.runtime.call.library import abi_source
from tex.runtime.call.packed import get_global_func
from tex.runtime.devices.device_module import DeviceModule
from tex.target.c import dialects
from tex.target.c.helpers import Helpers
from tex.target.c.names import function_stem, identifier
from tex.target.cpu.entry import EntryPrinter
from tex.target.cpu.gcc_workarounds import gcc_workarounds
from tex.target.cpu.host import host_functions
from tex.target.cpu.units import paragraphs, split_into_units
from tex.target.gpu.hlsl import check_fits_hlsl, shader_source
from tex.target.gpu.opencl import OpenCLPrinter
from tex.target.gpu.printer import KernelPrinter, Standalone, kernel_source
from tex.target.target import Target
from tex.tir.buffer import Buffer
from tex.tir.expr import Var
from tex.tir.function import PrimFunc
from tex.tir.queries.memory import buffers_exposed, move_buffers

# Integers wrap, and only `fma` fuses. Nothing else may change a result, so there is no -ffast-math.
C_FLAGS = (
    "-O3 -std=gnu11 -w -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math "
    "-fno-strict-aliasing -flax-vector-conversions"
)


class _Version(NamedTuple):
    """A function after its last pass: what remains for the host, and the functions that it launches."""

    main: PrimFunc
    launched: list[PrimFunc]


class Generated(NamedTuple):
    host_source: HostSource
    flags: tuple[str, ...]  # for the C compiler
    device_code: DeviceModule | None


def entry_symbol(function: PrimFunc) -> str:
    return f"tex_call_{identifier(function.name)}"


@limited_depth()
@gc_paused()
def generate(function: PrimFunc, target: Target) -> Generated:
    """Run the target's passes, and print what they leave."""
    facts, is_cpu = Facts(function.assumptions), target.kind.device == "cpu"
    function = function.with_body(pipeline.run(pipeline.for_target(target), function.body))
    sized = replace(function, params=(*function.params, *function.sizes))
    compact, strided = _version(sized, _last_passes(facts, target), ""), None
    if is_cpu and not function.is_compact and (general := _with_strides(sized)) is not None:
        strided = _version(general, pipeline.for_strided_arguments(facts), "_strided")
    source = _host_source(function, compact, strided, target)
    flags = *C_FLAGS.split(), *processor_of(target).instruction_set.flags
    return Generated(source, flags, None if is_cpu else _device_module(function, compact, target))


def processor_of(target: Target) -> Target:
    """Find the CPU that runs a target's program, or launches its kernels."""
    return target if target.kind.device == "cpu" else target.host or Target("c")


def all_passes(function: PrimFunc, target: Target) -> list[pipeline.Pass]:
    """List the passes from what `lower` gives to where the launches are outlined, for contiguous arguments."""
    return [*pipeline.for_target(target), *_last_passes(Facts(function.assumptions), target)]


def _last_passes(facts: Facts, target: Target) -> list[pipeline.Pass]:
    if target.kind.device == "cpu":
        return pipeline.for_cpu(facts, target.instruction_set)
    dialect, threads = dialects.BY_DEVICE[target.kind.device], launch_limits(target).threads
    passes = pipeline.for_gpu(
        facts, dialect, threads, warp_size(target), sure_shared_bytes(target), has_background_copies(target)
    )
    return [check_fits_hlsl, *passes] if dialect is dialects.HLSL else passes


def _version(function: PrimFunc, passes: Sequence[pipeline.Pass], suffix: str) -> _Version:
    name = function_stem(function.name) + suffix
    body = pipeline.run(passes, function.body)
    body = mark_stages(body, function.marked) if function.marked else body
    main, launched = outline_launches(replace(function, name=name, body=body))
    return _Version(replace(main, name=f"{name}_compute"), launched)


def _host_source(function: PrimFunc, compact: _Version, strided: _Version | None, target: Target) -> HostSource:
    device, instructions = target.kind.device, processor_of(target).instruction_set
    helpers = Helpers(dialects.C, function.included) if device == "cpu" else Helpers(dialects.LAUNCHER)
    if function.marked:
        helpers.define("extern tex_has_listener", HAS_LISTENER)
    versions = [compact] if strided is None else [compact, strided]
    hot = host_functions(*compact, helpers, instructions, device, is_cold=False)
    cold = [] if strided is None else host_functions(*strided, helpers, instructions, device, is_cold=True)
    printer = EntryPrinter(helpers, function, device, partial(with_index_width, dtype=INT64))
    entry = "\n".join(printer.entry(entry_symbol(function), compact.main, None if strided is None else strided.main))
    bodies = [x.body for main, launched in versions for x in (main, *launched) if device == "cpu"]
    prelude = paragraphs(gcc_workarounds(bodies), abi_source().rstrip(), "\n".join(helpers.lines()))
    most_units = 1 if function.included else cpuinfo.cores()  # the user's own definitions must stand only once
    loops, checks = paragraphs(*map(str, hot)), paragraphs(*map(str, cold), entry)
    return HostSource(prelude, loops, checks, split_into_units(prelude, [*hot, *cold], entry, most_units))


def _device_module(lowered: PrimFunc, version: _Version, target: Target) -> DeviceModule:
    host, kernels = version
    source = _edited(device_source(kernels, target, host.included, {}), target)
    module = DeviceModule(target.kind.device, source, describe_kernels(host, kernels, target), target.arch)
    module.reporter = partial(report_kernels, lowered.body, host, kernels, proxy(module))
    return module


def device_source(
    kernels: Sequence[PrimFunc], target: Target, included: Sequence[str], standalone: Mapping[str, Standalone]
) -> str:
    """Print the kernels. `standalone` describes, by name, the launches of those that have no host code."""
    dialect = dialects.BY_DEVICE[target.kind.device]
    if dialect is dialects.HLSL:
        return shader_source(kernels, included, standalone)
    printer = OpenCLPrinter if dialect is dialects.OPENCL else KernelPrinter
    return kernel_source(kernels, dialect, included, standalone, printer)


def kernel_editor(target: Target) -> Callable[..., object] | None:
    """Find the registered function that may read the kernels before they are compiled, and change them."""
    return get_global_func(f"tvm_callback_{target.kind.device}_postproc", allow_missing=True)


def _edited(source: str, target: Target) -> str:
    if (edit := kernel_editor(target)) is None:
        return source
    edited = edit(*(source, target)[: len(inspect.signature(edit).parameters)])
    if not isinstance(edited, str):
        what = f"tvm_callback_{target.kind.device}_postproc returned {type(edited).__name__}"
        raise ArgumentError(what, fix="return the source, changed or not")
    return edited


def _with_strides(function: PrimFunc) -> PrimFunc | None:
    """Let each argument that has a variable for an extent have any strides, unless external code sees it."""
    exposed = buffers_exposed(function.body)
    strided = {
        x: replace(x, strides=tuple(Var(f"{x.name}.stride{n}", INT64) for n in range(len(x.shape))))
        for x in function.params
        if isinstance(x, Buffer)
        and x.strides is None
        and x not in exposed
        and any(isinstance(extent, Var) for extent in x.shape)
    }
    if not strided:
        return None
    strides = [stride for buffer in strided.values() for stride in buffer.strides or () if isinstance(stride, Var)]
    return replace(
        function,
        params=(*(strided.get(x, x) if isinstance(x, Buffer) else x for x in function.params), *strides),
        body=move_buffers(function.body, strided),
        in_place={strided.get(x, x): strided.get(y, y) for x, y in function.in_place.items()},
    )

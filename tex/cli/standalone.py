"""Source that needs nothing of tex's to run.

A built module launches its kernels from host code. Here the same kernels get the names and the order of parameters
that Antares' clients expect, and comments take the place of that host.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tex.autoschedule.common.choices import Config
from tex.cli.backends import NamedTarget
from tex.cli.listing import RULE, Array, ListedKernel, Listing
from tex.driver.build import check_can_build, with_fault_log
from tex.driver.generate import C_FLAGS, all_passes, device_source
from tex.driver.launch_limits import describe_kernels
from tex.driver.lower import lower_schedule
from tex.errors import TargetError, limited_depth
from tex.frontend.einstein.program import EinsteinProgram
from tex.graph.compile import CompiledGraph, Options
from tex.passes import pipeline
from tex.passes.common.outline import outline_launches
from tex.runtime.call.library import abi_source
from tex.target.c import dialects
from tex.target.c.helpers import Helpers
from tex.target.c.names import Names, function_stem, identifier
from tex.target.c.printer import Printer, indented, listed
from tex.target.cpu.gcc_workarounds import gcc_workarounds
from tex.target.cpu.host import can_fail, host_functions
from tex.target.gpu.printer import Standalone
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tir.buffer import Buffer
from tex.tir.faults import silenced
from tex.tir.function import PrimFunc
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import Allocate, Launch, SeqStmt, statements
from tex.tir.text import distinct_names

BAD_INDEX = 2  # what a function for the CPU then returns

_STEM = "template_op"
_CUDA_STATIC_BYTES = 48 << 10  # of shared memory, beyond which a launch must ask for it

_SERVICES = """\
#include <stdlib.h>
#ifdef _WIN32
#include <malloc.h>
#define aligned_alloc(alignment, bytes) _aligned_malloc(bytes, alignment)
#define free _aligned_free
#endif
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

static int tex_parallel_for(tex_task task, const void *closure, int64_t extent) {
  int failed = 0;
#pragma omp parallel reduction(| : failed)
  {
    const int64_t own = omp_get_thread_num(), all = omp_get_num_threads();
    const int64_t begin = extent * own / all, end = extent * (own + 1) / all;
    if (begin < end) failed |= task(closure, begin, end);
  }
  return failed;
}

static void *tex_allocate(const char *name, int64_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

static const tex_runtime tex_services = {
    .parallel_for = tex_parallel_for, .allocate = tex_allocate, .release = free};"""


def c_flags(target: Target) -> list[str]:
    return [*C_FLAGS.split(), *target.instruction_set.flags]


def listed_outputs(program: EinsteinProgram) -> dict[str, Tensor]:
    """Name the outputs as the comments do. A scatter's result is a copy, so it cannot keep its input's name."""
    inputs = [x.name for x in program.inputs]
    names = distinct_names([*inputs, *(f"{x.name}_out" if x.name in inputs else x.name for x in program.outputs)])
    return dict(zip(names[len(inputs) :], program.outputs, strict=True))


@limited_depth()
def make_listing(
    program: EinsteinProgram, backend: NamedTarget, config: Config | None, is_strict: bool = False
) -> Listing:
    """Generate the source of a program with its comments. With `is_strict`, each knob must take effect."""
    target = backend.target
    if target.allows_copy_engine:  # no client makes tensor maps
        target = Target(f"{target} -copy_engine=0")
    graph = CompiledGraph([*program.inputs], [*program.outputs], target, Options(_STEM, config=config), [])
    if is_strict:
        graph.plan.choices.check_all_were_taken()
    sides = [sorted(side.items()) for side in ({x.name: x for x in program.inputs}, listed_outputs(program))]
    inputs, outputs = (tuple(Array(name, str(x.dtype), (*map(int, x.shape),)) for name, x in side) for side in sides)
    function = lower_schedule(graph.plan.schedule, [x for side in sides for _, x in side], _STEM, None)
    check_can_build(function, target)
    # A bad index touches nothing. On the CPU it is noted in one more parameter; a GPU's client has no way to hear.
    is_cpu = target.kind.device == "cpu"
    function = with_fault_log(function, target) if is_cpu else function.with_body(silenced(function.body))
    main, launched = outline_launches(function.with_body(pipeline.run(all_passes(function, target), function.body)))
    if is_cpu:
        kernels = [ListedKernel(_kernel_names(program, 1)[0], inputs, outputs)]
        paragraphs = _for_cpu(main, launched, kernels[0], target)
    else:
        kernels, functions = _arranged(main, launched, _kernel_names(program, len(launched)), inputs + outputs)
        kernels, paragraphs = _for_gpu(main, launched, kernels, functions, target)
    listing = Listing(program.wrapper, backend.name, config or None, inputs, outputs, tuple(kernels), "")
    return replace(listing, source="\n\n".join([listing.heading(), *paragraphs, RULE]) + "\n")


def _kernel_names(program: EinsteinProgram, count: int) -> list[str]:
    if program.name is None:
        return [f"{_STEM}_kernel{n}" for n in range(count)]
    names = Names()
    names.reserve(_STEM, "main")
    stem = function_stem(program.name)
    return [names.declare(n, f"{stem}_{n}" if count > 1 else stem) for n in range(count)]


def _for_cpu(main: PrimFunc, launched: Sequence[PrimFunc], kernel: ListedKernel, target: Target) -> list[str]:
    """Print one function of plain pointers, which returns 0 unless memory runs out or an index is bad."""
    helpers = Helpers(dialects.C, main.included)
    functions = host_functions(main, launched, helpers, target.instruction_set, "cpu", is_cold=False)
    printer, fails = Printer(helpers), can_fail(main)
    printer.names.reserve(main.name, kernel.name)
    logs = [x for x in main.params[len(kernel.params) :] if isinstance(x, Buffer)]
    params = printer.parameters(main, [x for x in main.params[len(kernel.inputs) :] if isinstance(x, Buffer)])
    args = [printer.names[x] for x in main.params]
    if fails:
        body = listed(f"if ({main.name}(", ["&tex_services", *args], ")) return 1;")
    else:
        body = listed(f"{main.name}(", args, ");")
    for log in logs:
        name, size = printer.names[log], 2 * len(main.fault_sites)
        test = f"for (int tex_n = 0; tex_n < {size}; tex_n += 2) if ({name}[tex_n]) return {BAD_INDEX};"
        body = [f"int64_t {name}[{size}] = {{0}};", *body, test]
    params, body = params[: len(kernel.params)], [*body, "return 0;"]
    entry = [kernel.heading(), *listed(f"int {kernel.name}(", params, ") {"), *indented(body), "}"]
    prelude = [abi_source().rstrip(), _SERVICES] if fails else ["#include <stdint.h>"]
    prelude.insert(0, gcc_workarounds([x.body for x in (main, *launched)]))
    flags = f"// Compile with {' '.join(c_flags(target))}, and with -fopenmp for threads."
    return [*filter(None, [flags, *prelude, "\n".join(helpers.lines()), *map(str, functions), "\n".join(entry)])]


def _arranged(
    main: PrimFunc, launched: Sequence[PrimFunc], names: Sequence[str], params: Sequence[Array]
) -> tuple[list[ListedKernel], list[PrimFunc]]:
    """Give each kernel what it only reads, and then what it writes. A lone one takes the unused inputs too."""
    host = statements(main.body)
    if not all(isinstance(x, Allocate | SeqStmt | Launch) for x in host):
        raise TargetError(
            "comments cannot describe this program, whose host has loops",
            fix="build it from Python, with tex.jit",
            kind="not-supported",
        )
    temporaries = {
        x: int(n) for own in host if isinstance(own, Allocate) for x, n in zip(own.buffers, own.sizes, strict=True)
    }
    labels = distinct_names([*(x.name for x in params), *(identifier(x.name) for x in temporaries)])[len(params) :]
    arrays: dict[object, Array] = dict(zip(main.params, params, strict=True))
    arrays |= {x: Array(label, str(x.dtype), (n,)) for label, (x, n) in zip(labels, temporaries.items(), strict=True)}
    launches = {x.function: x for x in host if isinstance(x, Launch)}
    kernels, functions = [], []
    for name, function in zip(names, launched, strict=True):
        written, sizes = buffers_written(function.body), (*map(int, launches[function.name].sizes),)
        taken = dict.fromkeys([*function.params, *(main.params if len(launched) == 1 else ())])
        ordered = sorted(taken, key=lambda x: (x in written, arrays[x].name))
        inputs, outputs = (tuple(arrays[x] for x in ordered if (x in written) == side) for side in (False, True))
        kernels.append(ListedKernel(name, inputs, outputs, sizes[:3], sizes[3:6], sizes[6]))
        functions.append(replace(function, name=name, params=tuple(ordered)))
    return kernels, functions


def _for_gpu(
    main: PrimFunc,
    launched: Sequence[PrimFunc],
    kernels: Iterable[ListedKernel],
    functions: Sequence[PrimFunc],
    target: Target,
) -> tuple[list[ListedKernel], list[str]]:
    """Print the kernels. Clients know of no dynamic shared memory, so it gets its size where the language allows."""
    described, standalone = [], {}
    for kernel, info in zip(kernels, describe_kernels(main, launched, target), strict=True):
        is_static = target.kind.device != "cuda" or kernel.shared_bytes + info.static_shared_bytes <= _CUDA_STATIC_BYTES
        declared_bytes = kernel.shared_bytes if is_static else 0
        kernel = replace(kernel, shared_bytes=kernel.shared_bytes - declared_bytes)
        described.append(kernel)
        standalone[kernel.name] = Standalone([kernel.heading()], [*kernel.launch_comments()], declared_bytes)
    return described, [device_source(functions, target, main.included, standalone).rstrip()]

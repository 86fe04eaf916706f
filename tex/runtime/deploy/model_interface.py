"""A model for C programmers: its header, and its program as the tables that native/model.c runs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tex.dtype import INT64, as_dtype
from tex.errors import ArgumentError
from tex.runtime.call.library import abi_source, native_file, runtime_source
from tex.runtime.deploy.c_interface import BANNER, c_comment, c_literal, c_type
from tex.runtime.deploy.extents import in_c
from tex.runtime.deploy.program import ModelProgram, SizeRequirement

_HEADER = """{banner}. The library holds the model's weights, and needs no Python and nothing else of tex's. */
#include <stdbool.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif

/* The arrays are contiguous, in C order:
{parameters}
 * It returns 0, or else -1 with the reason in tex_last_error(). Any thread may call it. */
{run};
{shapes}
const char *tex_last_error(void);
/* The size of the thread pool, before the first call. The default is TEX_NUM_THREADS, or one for each processor. */
void tex_set_threads(int threads);

#ifdef __cplusplus
}}
#endif
"""
_SHAPES = """
/* Writes the extents that each output has for these sizes, unless its pointer is null. It returns 0 or -1, as above. */
{};
"""


def c_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _ports(program: ModelProgram) -> dict[int, str]:
    """Name the C parameter of each input and output."""
    inputs = {n: f"in{place}" for place, n in enumerate(program.inputs)}
    return inputs | {n: f"out{place}" for place, n in enumerate(program.outputs)}


def _sizes(program: ModelProgram) -> dict[str, str]:
    return {name: f"size{place}" for place, name in enumerate(program.sizes)}


def _run_head(program: ModelProgram) -> str:
    def declared(number: int, name: str) -> str:
        kind = c_type(as_dtype(program.values[number].dtype), "void")
        return f"const {kind} *{name}" if number in program.inputs else f"{kind} *{name}"

    name = f"tex_run_{c_name(program.name)}"
    if re.search(rf"\b{name}\b", runtime_source() + native_file("library.c")):
        raise ArgumentError(f"the runtime has a function {name} of its own", fix="give the model another name")
    arrays = (declared(*port) for port in _ports(program).items())
    return f"int {name}({', '.join([*arrays, *(f'int64_t {x}' for x in _sizes(program).values())])})"


def _shapes_head(program: ModelProgram) -> str:
    sizes = (f"int64_t {x}" for x in _sizes(program).values())
    shapes = (f"int64_t *out{place}_shape" for place in range(len(program.outputs)))
    return f"int tex_shapes_{c_name(program.name)}({', '.join([*sizes, *shapes])})"


def header(program: ModelProgram) -> str:
    meanings = {name: str(program.values[n]) for n, name in _ports(program).items()}
    meanings |= {own: name for name, own in _sizes(program).items()}
    parameters = "\n".join(f" *   {name} is {c_comment(meaning)}" for name, meaning in meanings.items())
    shapes = _SHAPES.format(_shapes_head(program)) if program.sizes else ""
    return _HEADER.format(banner=BANNER, parameters=parameters, run=_run_head(program), shapes=shapes)


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items)) or 0}}}"


def _refusal(requirement: SizeRequirement) -> str:
    message = f"the model needs {requirement.text}: {requirement.why}"
    return f'tex_cpu_runtime()->fail("%s", {c_literal(message)})'


def definitions(program: ModelProgram) -> Iterator[str]:
    """Write the functions that the header declares. `tex_weights` precedes them."""
    sizes, ports = _sizes(program), _ports(program)
    extents = {x: n for n, x in enumerate(dict.fromkeys(x for value in program.values for x in value.shape))}
    homes = {n: f"TEX_PASSING, {x.storage}" for n, x in enumerate(program.values)}
    homes |= {n: f"TEX_WEIGHT, {offset}" for n, offset in program.weight_offsets.items()}
    homes |= {n: f"TEX_PORT, {place}" for place, n in enumerate(ports)}

    yield from ("#include <stdbool.h>", abi_source(), native_file("model.c"), "static const tex_value values[] = {")
    for n, x in enumerate(program.values):
        shape = _braces(map(extents.get, x.shape))
        yield f"  {_braces([c_literal(x.name), homes[n], as_dtype(x.dtype).code, len(x.shape), shape])},"
    yield from (f"  {_braces([c_literal(x), 'TEX_SIZE', extents[x], INT64.code, -1])}," for x in sizes)
    yield "};"
    for function in dict.fromkeys(step.function for step in program.steps):
        yield f"int tex_call_{function}(const tex_arg *args, int count);"
    yield "static const tex_step steps[] = {"
    for step in program.steps:
        args = [*(len(program.values) + list(sizes).index(x) for x in step.sizes), *step.args]
        yield f"  {{tex_call_{step.function}, {len(args)}, (const int[]){_braces(args)}}},"
    yield "};"
    storages = max((x.storage + 1 for x in program.values if x.storage is not None), default=0)
    counts = len(program.values), len(program.steps), storages
    yield f"static const tex_model model = {_braces(['values', 'steps', *counts, 'tex_weights'])};"

    solving = (
        "  int overflow[1] = {0};",
        f"  const int64_t extents[] = {_braces(in_c(x, sizes) for x in extents)};",
        *(f"  if (!{in_c(x.condition, sizes)}) return {_refusal(x)};" for x in program.requirements),
        "  if (check_extents(&model, extents, *overflow)) return -1;",
    )
    yield from (f"{_run_head(program)} {{", *solving)
    yield from (f"  return run_model(&model, extents, (const void *[]){_braces(ports.values())});", "}")
    if sizes:
        yield from (f"{_shapes_head(program)} {{", *solving)
        for place, n in enumerate(program.outputs):
            for dimension, extent in enumerate(program.values[n].shape):
                yield f"  if (out{place}_shape) out{place}_shape[{dimension}] = extents[{extents[extent]}];"
        yield from ("  return 0;", "}")

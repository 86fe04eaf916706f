"""Write docs/api.md from the docstrings: `python -m tests.api_page`.

`OUTLINE` has the page's own text. In it, `@ names` stands for the entry of one thing, or of several that share a
docstring, and `- names` for just its summary. What follows ` | ` is added to the entry. Each heading names, after `|`,
the package or the class that has the names below it.
"""

import inspect
import pkgutil
import re

from tests.support import ROOT

PAGE = ROOT / "docs" / "api.md"

OUTLINE = """\
# API

The public surface is what a package lists in `__all__`, and TVM's [other spellings](compatibility.md) of it. This page
is made from the docstrings, so `help(x)` says the same.

Packages: [`tex`](#tex), [`te`](#texte) with [a schedule](#a-schedule) and [a stage](#a-stage), [`nd`](#texnd),
[`runtime`](#texruntime) with [a module](#a-module), [`target`](#textarget) and [`tune`](#textune).

## `tex` | tex

| Package | What it has |
|---|---|
| `te`, `nd`, `runtime`, `target`, `tune` | the names below |
| `topi` | [operators](operators.md) and their schedules |
| `tir`, `ir`, `transform`, `arith` | [statements, intrinsics and passes of your own](extending.md); the simplifier |
| `autotvm`, `auto_scheduler` | [TVM's tuners](tuning.md#autotvm) |
| `relay`, `contrib`, `compat`, `testing` | [the rest of TVM's surface](compatibility.md), and the `tvm` alias |

In a lesson or a test, `with tex.testing.refused(kind):` prints the refusal that its block must meet.

### Building | tex

@ lower
@ build | See [a module](#a-module).
@ jit | See [automatic schedules](jit.md).
- IRModule
- TexError TVMError | See [errors](errors.md).
- TexWarning

### Devices | tex

[Targets](targets.md) says what each needs.

@ device
@ cpu
@ cuda
@ opencl cl
@ rocm
@ hlsl

### Showing and timing | tex

@ show | See [notebooks](notebooks.md).
@ draw
@ diff | See [diffs and passes](notebooks.md#diffs-and-passes).
@ trace_passes
@ compare | See [comparing](notebooks.md#comparing).

### Other ways in | tex

**`tex.torch.op(definition, args=None, *, target=None, name=None, checked=None, winograd=True, dynamic=None, \
autocast="auto")`** makes an [operator](frameworks.md) that you can [check and explain](inspecting.md), or with \
options alone a decorator. `tex.tensorflow.op` has no `autocast`.

@ einstein | See [index notation](einstein.md).
@ Custom | See [custom operators](custom-operators.md).
@ kernel ms_kernel ms_hybrid
@ CustomRegOp
@ custom_info_register
@ DataType
@ Graph | See [models](models.md).
@ from_onnx
@ register_func | See [deployment](deployment.md).
@ get_global_func

## `tex.te` | tex.te

[The guide](guide.md) explains these.

### Tensors | tex.te

@ placeholder
@ compute
@ var
@ size_var
@ scan
@ extern | See [statements](extending.md).
@ hybrid.script | See [loops in Python](hybrid.md).
@ gradient | See [gradients](frameworks.md#gradients).
@ stop_gradient | See [gradients](frameworks.md#gradients).
@ tag_scope
- Tensor
- TensorSlice
- Operation
- PlaceholderOp
- ComputeOp
- ScanOp
- ExternOp
- HybridOp

### Reductions | tex.te

@ reduce_axis
@ sum min max
@ comm_reducer

### Expressions | tex.te

@ const
@ if_then_else
@ all
@ any
@ exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
@ atan2 hypot fmod copysign
@ power
@ floor ceil trunc round nearbyint
@ abs
@ floordiv indexdiv
@ floormod indexmod
@ truncdiv div
@ truncmod
@ ceildiv
@ isnan
@ isinf
@ isfinite
@ popcount
@ min_value
@ max_value
@ random.uniform | See [random numbers](operators.md#random-numbers).
@ random.normal
@ random.bits

### Scheduling | tex.te

@ create_schedule
@ thread_axis
@ decl_tensor_intrin
- Schedule
- Stage
- TensorIntrin

`schedule` is the package with `AutoInlineInjective` and its kin. `AXIS_SEPARATOR` is a mark in a layout, which has no
effect.

### A schedule | tex.te:Schedule

`s[T]` is the stage of a tensor. These add stages, or group them.

@ cache_read
@ cache_write
@ rfactor
@ reindex
@ chain | See [chains](fusion.md#chains).
@ recompute
@ checkpoint
@ in_chunks | See [chunks](scans.md#chunks).
@ winograd | See [how it tests its data](accuracy.md#fast-paths).
@ create_group

### A stage | tex.te:Stage

Which loops there are, and in which order:

@ split
@ fuse
@ tile
@ reorder
@ follow
- leaf_iter_vars
- all_iter_vars

How a loop runs:

@ parallel
@ vectorize
@ unroll
@ bind
@ tensorize
@ pragma
@ prefetch
@ alternate
@ skip_masked

Where the stage runs:

@ compute_at
@ compute_with
@ carry_along | See [scans](scans.md).
@ compute_inline
@ compute_root
@ env_threads

How its result is summed and stored:

@ set_scope
@ transform_layout
@ storage_align
@ set_store_predicate
@ double_buffer
@ sum_in_blocks | See [sums](accuracy.md#sums).

## `tex.nd` | tex.nd

`cpu`, `cuda`, `opencl`, `cl` and `device` are as in `tex`.

@ array
@ empty
@ from_dlpack
- NDArray

### An array | tex.nd:NDArray

- shape
- dtype
- device
@ numpy
@ copyfrom
@ copyto

## `tex.runtime` | tex.runtime

It loads without the compiler. `cpu`, `cuda`, `opencl` and `device` are as in `tex`, and `NDArray` as in `tex.nd`.

@ load_module | See [deployment](deployment.md).
@ save_param_dict
@ load_param_dict
@ num_threads
- Module
- Model
- Device
- BenchmarkResult | It has `results`, `mean`, `median`, `min`, `max` and `std`, and `emulated`.

### A module | tex.runtime:Module

Call it with the inputs and the outputs, in the order of `args`. `module["name"]` is one of several functions.

- entry_name
- imported_modules
@ time_evaluator
@ get_function
@ get_source
@ report | See [a report that needs no GPU](gpu.md#a-report-that-needs-no-gpu).
@ export_library | See [deployment](deployment.md).
@ save
@ import_module

## `tex.target` | tex.target

@ Target | See [targets](targets.md).
@ cuda
@ register_target | See [a target of your own](extending.md).

## `tex.tune` | tex.tune

[Tuning](tuning.md) explains these.

@ Task
@ search
@ Timing
@ read_records
- Result
- Record
- Strategy
- Learned
- Genetic
- Random
- Grid
- Space
"""


def docstring(thing):
    """Return a thing's docstring. An object such as `te.sum` may have its own on `__call__`."""
    is_object = callable(thing) and not inspect.isroutine(thing) and not inspect.isclass(thing)
    return inspect.getdoc(thing.__call__ if is_object and thing.__call__.__doc__ else thing) or ""


def parameters(thing):
    """List a function's public parameters, but for TVM's `span`, which docs/compatibility.md describes for all."""
    every = inspect.signature(thing).parameters.values()
    return [x for x in every if x.name not in ("self", "span") and not x.name.startswith("_")]


def described(thing):
    """Return the paragraphs of a docstring, and what that says of each parameter."""
    prose, _, listed = docstring(thing).partition("\n\nArgs:\n")
    pairs = re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", listed, re.MULTILINE)
    return prose.split("\n\n"), {name: " ".join(text.split()) for name, text in pairs}


def signature(thing):
    """Write the parameters without their types, and with the quotes that the manual uses."""
    bare = [x.replace(annotation=x.empty) for x in parameters(thing)]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare))).replace("'", '"')


def entries():
    """Yield each line of the outline, with the things that it names, by name."""
    owner = ""
    for line in OUTLINE.splitlines():
        if line.startswith("##"):
            line, owner = line.split(" | ")
        names = line.partition(" | ")[0].split()[1:] if line.startswith(("@ ", "- ")) else []
        yield line, {name: pkgutil.resolve_name(f"{owner}{'.' if ':' in owner else ':'}{name}") for name in names}


def entry(line, things):
    (first, thing), *others = things.items()
    paragraphs, meanings = described(thing)
    is_whole = line.startswith("@")
    assert all(docstring(other) == docstring(thing) for _, other in others), line
    heading = ", ".join([f"`{first}{signature(thing) if is_whole else ''}`", *(f"`{name}`" for name, _ in others)])
    words = " ".join([*(paragraphs if is_whole else paragraphs[:1]), line.partition(" | ")[2]]).split()
    listed = [f"  - `{name}`: {text}" for name, text in meanings.items()] if is_whole else []
    return "\n".join([f"- **{heading}**: {' '.join(words)}", *listed])


def page():
    return "".join(f"{entry(line, things) if things else line}\n" for line, things in entries())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

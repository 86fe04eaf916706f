"""A model as one library: its kernels, and one more object with its weights and a C function that runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tex.base.forks import temporary_folder
from tex.runtime.deploy.c_interface import c_literal
from tex.runtime.deploy.export import write_library
from tex.runtime.deploy.graph_json import as_json
from tex.runtime.deploy.model_interface import definitions, header
from tex.runtime.deploy.program import ALIGNMENT, ModelProgram
from tex.runtime.files import AnyPath
from tex.runtime.module import Module
from tex.runtime.toolchain.linking import find_compiler
from tex.runtime.toolchain.manifest import bad_file, digest, seal

_WEIGHTS = r"""
#ifdef __APPLE__
#define TEX_CONSTANTS ".const\n"
#else
#define TEX_CONSTANTS ".section .rodata\n"
#endif
__asm__(TEX_CONSTANTS ".balign 64\n.ascii \"MARK\"\ntex_weights:\n.incbin \"weights.bin\"\n.text");
extern const char tex_weights[] __asm__("tex_weights") __attribute__((visibility("hidden")));
"""


def export_model(
    path: Path,
    program: ModelProgram,
    module: Module,
    weights: np.ndarray,
    fcompile: Callable[..., object] | None,
    addons: Sequence[AnyPath],
    options: dict[str, Any],
) -> None:
    checksum = digest(content := weights.data)
    manifest = seal({"model": as_json(program), "weights": checksum, "bytes": len(content)})
    lines = [f"const char tex_model_{digest(manifest)[:16]}[] = {c_literal(manifest)};"]
    lines += [_WEIGHTS.replace("MARK", _mark(checksum)), *(definitions(program) if program.device == "cpu" else ())]
    with temporary_folder() as folder:
        Path(folder, "weights.bin").write_bytes(content)
        Path(folder, "model.c").write_text("\n".join(lines) + "\n", "utf-8")
        find_compiler().invoke(["model.c", "-o", "model.o", "-c", "-fPIC", "-O1", "-w"], folder)
        functions = [module[name] for name in dict.fromkeys(step.function for step in program.steps)]
        instruction_sets, parts = options.pop("instruction_sets", None), [Path(folder, "model.o"), *addons]
        options.pop("workspace_dir", None)
        declarations = header(program) if program.device == "cpu" else ""
        write_library(path, functions, instruction_sets, fcompile, parts, options, declarations)


def find_weights(content: bytes, description: Mapping[str, Any], path: Path) -> np.ndarray:
    """Find a model's weights in the library that `description` describes."""
    start = content.find(_mark(description["weights"]).encode()) + ALIGNMENT
    if digest(found := content[start : start + description["bytes"]]) != description["weights"]:
        raise bad_file(path, "its weights are damaged")
    return np.frombuffer(found, "uint8")


def _mark(checksum: str) -> str:
    return f"tex-weights {checksum}"[:ALIGNMENT]

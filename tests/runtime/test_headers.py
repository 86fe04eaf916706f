"""A build notices a change in any file that its compiler reads."""

import os
import shutil

import numpy as np
import pytest

import tex
from tex import te
from tex.contrib import clang
from tex.runtime.backends.cuda import compiler
from tex.runtime.backends.cuda.emulator.device import Emulator
from tex.runtime.backends.cuda.emulator.source import as_cpp, file_text, machine_source
from tex.runtime.call.library import runtime_source
from tex.runtime.toolchain import compilers
from tex.runtime.toolchain.headers import may_read_users_files
from tex.runtime.toolchain.linking import find_compiler

OPERATOR = """
#include <stdint.h>
int Step(int count, void **params, int *ndims, int64_t **shapes, const char **dtypes, void *stream, void *extra) {
  return *(float *)params[1] = STEP, 0;
}"""


def blended(text, target="c"):
    """The value of STEP after `text`."""
    blend = f"{text}\n{'__device__' * (target == 'cuda')} static float f(float a) {{ return a + STEP; }}"
    program = tex.einstein("y[I] = x[I].call(`f`)", {"x": "float32[1]"}, blend=blend)
    return tex.jit(program.inputs, program.outputs, target)(np.zeros(1, "float32"))[0]


def imported(pragma, text):
    B = te.compute((1,), lambda i: tex.tir.call_pure_extern("float32", "f"))
    s, b = te.create_schedule(B.op), np.zeros(1, "float32")
    s[B].pragma(B.op.axis[0], pragma, text)
    tex.build(s, [B])(b)
    return b[0]


def custom(text, folder):
    (folder / "step.c").write_text(text + OPERATOR)
    return tex.Custom(f"{folder}/step.c:Step", lambda x: x, lambda x: x)(np.zeros(1, "float32"))[0]


ROUTES = {
    "blend": lambda text, folder: blended(text),
    "cuda": lambda text, folder: blended(text, "cuda"),
    "opencl": lambda text, folder: blended(text, "opencl"),
    "linked": lambda text, folder: imported(
        "import_llvm", clang.create_llvm(f'{text}\nextern "C" float f() {{ return STEP; }}')
    ),
    "custom": custom,
}


@pytest.mark.parametrize(
    "route", [x if x in ("blend", "custom") else pytest.param(x, marks=pytest.mark.thorough) for x in ROUTES]
)
def test_an_edited_header_is_compiled_again(route, tmp_path):
    """It is reached through another and a macro, and keeps its size and its time."""
    (tmp_path / "outer.h").write_text(f'#define INNER "{tmp_path}/inner.h"\n#include INNER\n')
    for step in (1, 2):
        (tmp_path / "inner.h").write_text(f"#define STEP {step}\n")
        os.utime(tmp_path / "inner.h", (0, 0))
        assert ROUTES[route](f'#include "{tmp_path}/outer.h"', tmp_path) == step


KERNEL = "__global__ void kernel(int *x) { *x = STEP; }"


def test_nvrtc_reads_an_edited_header_again(tmp_path):
    for step in (12345, 54321):
        (tmp_path / "step.h").write_text(f"#define STEP {step}")
        assert str(step) in compiler.ptx(f'#include "{tmp_path}/step.h"\n{KERNEL}', 80)


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_nvcc_compiles_again_only_if_a_header_has_changed(tmp_path):
    source, libraries = f'#ifdef __CUDA_ARCH__\n#include "a step.h"\n#else\n#define STEP 0\n#endif\n{KERNEL}', []
    for step in (1, 2, 1):
        (tmp_path / "a step.h").write_text(f"#define STEP {step}")
        libraries.append(compiler.find_nvcc().shared_library(source, tmp_path, "80"))
    assert libraries[0] == libraries[2] != libraries[1]


def compiled(source):
    return find_compiler().object_file(f'{source}\nconst char text[] = "step " STEP;', []).read_bytes()


def test_a_header_that_appears_earlier_on_the_path_takes_over(tmp_path, monkeypatch):
    monkeypatch.setenv("CPATH", f"{tmp_path}/first:{tmp_path}/second")
    for name in ("second", "first"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "math.h").write_text(f'#define STEP "{name}"')
        assert f"step {name}".encode() in compiled("#include <math.h>")


def test_what_the_assembler_reads_is_noticed(tmp_path):
    for content in ("first content", "other content"):
        (tmp_path / "table").write_text(content)
        assert content.encode() in compiled(f'#define STEP ""\n__asm__(".incbin \\"{tmp_path}/table\\"");')


@pytest.mark.parametrize("kind", ["program", "option"])
def test_a_changed_compiler_is_noticed(kind, tmp_path, monkeypatch):
    file, real = tmp_path / "file", shutil.which("cc")
    monkeypatch.setenv("TEX_CC", str(file) if kind == "program" else f"{real} -include {file}")
    for step in ("one", "three"):
        script = f"""#!/bin/sh\nexec {real} '-DSTEP="{step}"' "$@"\n"""
        file.write_text(script if kind == "program" else f'#define STEP "{step}"')
        file.chmod(0o755)
        assert f"step {step}".encode() in compiled("")


def test_a_header_that_is_edited_during_a_compilation_spoils_no_entry(tmp_path, monkeypatch):
    def edit_and_run(command, *rest, run=compilers.run):
        if "-E" not in command:
            header.write_text('#define STEP "new"')
        return run(command, *rest)

    (header := tmp_path / "step.h").write_text('#define STEP "old"')
    with monkeypatch.context() as patch:
        patch.setattr(compilers, "run", edit_and_run)
        assert b"step new" in compiled(f'#include "{header}"')
    header.write_text('#define STEP "old"')
    assert b"step old" in compiled(f'#include "{header}"')


def test_an_unchanged_header_is_not_compiled_again(tmp_path):
    (header := tmp_path / "step.h").write_text("int step;")
    files = []
    for _ in range(2):
        header.touch()
        files.append(find_compiler().object_file(f'#include "{header}"', []).stat().st_ino)
    assert files[0] == files[1]


def test_the_preprocessor_is_not_run_for_texs_own_code():
    A = te.placeholder((4,), "float16", name="count_include_pad")
    B = te.compute((4,), lambda i: te.exp(A[i]))
    kernels = tex.jit([A], B, "cuda").module.imported_modules[0]
    emulated = as_cpp(kernels.get_source(), kernels.kernels, Emulator.limits, 80)
    sources = [runtime_source(), tex.jit([A], B).module.get_source(), kernels.get_source(), emulated]
    assert not any(map(may_read_users_files, [*sources, machine_source(), file_text("ptx.h")]))

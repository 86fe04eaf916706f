"""The machine code of CUDA kernels, from NVIDIA's disassembler."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tex.runtime.backends.cuda import compiler


def disassembled(func, arch):
    in_wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    if not (program := next(in_wheels, None) or shutil.which("nvdisasm")) or not compiler.available():
        pytest.skip("there is no CUDA compiler, or no nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiler.cubin(func.imported_modules[0].get_source(), arch))
        return subprocess.check_output([program, "--print-code", file.name], text=True)


def inner_loop(text, marker):
    """Count the instructions of each kind in the shortest loop that has a `marker`, such as HGMMA."""
    lines, loops = text.splitlines(), []
    labels = {line[:-1]: n for n, line in enumerate(lines) if line.endswith(":")}
    for end, line in enumerate(lines):
        if (jump := re.search(r"BRA.*`\((\S+)\)", line)) and labels[jump[1]] < end:
            body = "\n".join(x for x in lines[labels[jump[1]] : end + 1] if "@!PT" not in x)  # which never runs
            loops.append(Counter(re.findall(r"\*/\s+(?:@\S+\s+)?(\w+(?:\.DEPBAR)?)", body)))
    return min((x for x in loops if x[marker]), key=Counter.total)

"""Each lesson runs in a real Jupyter kernel, every cell twice. The lessons check their own numbers and refusals."""

import re
import subprocess
import sys

import jupytext
import pytest

import tex
from tests.support import ROOT
from tests.support.notebooks import execute, text_of

TUTORIALS = ROOT / "tutorials"
LESSONS = sorted(TUTORIALS.glob("[0-9]*.py"))


def marked(lesson):
    needs_torch = "import torch" in lesson.read_text("utf-8")
    return pytest.param(lesson, id=lesson.stem, marks=pytest.mark.frameworks if needs_torch else pytest.mark.thorough)


@pytest.mark.parametrize("lesson", [*map(marked, LESSONS)])
def test_a_lesson_runs_as_a_notebook(lesson, tmp_path):
    notebook = jupytext.read(lesson)
    assert notebook.cells[0].source.startswith(f"# {int(lesson.name[:2])}. ")
    assert notebook.cells[-1].source.count("**Try it:**") == 1
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for each in execute([x for cell in cells for x in (cell, cell)], tmp_path) for output in each]
    assert not [x for x in outputs if x.output_type == "error"]  # a display that fails does not stop its cell
    assert "Warning" not in text_of(x for x in outputs if x.get("name") == "stderr")
    if "gpu" in lesson.name:
        assert text_of(outputs).count("conv_kernel (stage Out)") == 8
        assert text_of(outputs).count("GFLOP/s") == (0 if tex.cuda().emulated else 8)


def test_a_lesson_runs_as_a_script(tmp_path):
    done = subprocess.run([sys.executable, LESSONS[0]], cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)
    assert "C[i] = A[i] + B[i]" in done.stdout
    assert re.findall(r"errors.md#(\S+)", done.stdout) == ["argument-mismatch", "read-out-of-bounds"]


def test_the_index_lists_every_lesson_in_order():
    listed = re.findall(r"\]\((\d\d_\w+\.py)\)", (TUTORIALS / "README.md").read_text("utf-8"))
    assert listed == [path.name for path in LESSONS]

"""Each lesson runs as a student runs it. The lessons check their own numbers, and fail if a refusal does not come."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tex

pytestmark = pytest.mark.thorough
TUTORIALS = Path(__file__).parent.parent / "tutorials"

# The refusals that each lesson's prose explains. A lesson catches any TexError, so another would pass unnoticed there.
REFUSALS = {
    "01_first_steps.py": ["argument-mismatch", "read-out-of-bounds"],
    "02_schedule_primitives.py": ["axis-replaced"],
    "03_reductions.py": ["nested-reduction", "reduction-race"],
    "04_scan.py": ["bad-scan", "bad-scan"],
    "05_tuple_inputs.py": ["bad-reduction"],
    "06_extern_and_intrinsics.py": ["bad-target"],
    "07_tensorize.py": ["intrinsic-mismatch", "intrinsic-mismatch"],
    "08_custom_pass.py": ["undefined-name"],
    "09_gemm_on_the_cpu.py": [],
    "10_convolution_on_the_gpu.py": [
        "unbound-stage",
        "launch-limit",
        "reduction-race",
        "reduction-moved",
        "wrong-scope",
    ],
    "11_einstein.py": ["read-out-of-bounds"],
    "12_tuning.py": [],
    "13_templates.py": [],
    "14_command_line.py": [],
    "15_custom_operators.py": ["no-gradient", "argument-mismatch"],
}


@pytest.mark.parametrize("lesson", REFUSALS)
def test_a_lesson_runs_without_warnings_and_shows_its_refusals(lesson, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TUTORIALS.parent), *sys.path])}
    done = subprocess.run(
        [sys.executable, TUTORIALS / lesson], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert re.findall(r"see: docs/errors.md#(\S+)", done.stdout) == REFUSALS[lesson]
    if "gpu" in lesson:
        timings = re.findall(r" ms \((.*)\)", done.stdout)
        assert ["emulated" in note for note in timings] == [tex.cuda().emulated] * 3


def test_the_index_lists_every_lesson():
    listed = re.findall(r"\]\((\d\d_\w+\.py)\)", (TUTORIALS / "README.md").read_text("utf-8"))
    tested = [*REFUSALS, "16_training.py"]  # which test_torch.py runs
    assert listed == sorted(path.name for path in TUTORIALS.glob("[0-9]*.py")) == tested

"""The tutorials, and the Python in the README and the guide, run as they are written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = "guide jit gpu operators extending hybrid deployment einstein models onnx custom-operators"


def test_the_demo_checks_and_times_every_target(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "conv2d_baseline.py"))
    printed = capsys.readouterr().out
    assert re.search(r" c: matches NumPy, [\d.]+ ms", printed)
    assert "cuda: matches NumPy" in printed
    assert re.search("opencl: (matches NumPy|left out)", printed)


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{x}.md" for x in PAGES.split()), pytest.param("docs/tuning.md", marks=pytest.mark.thorough)],
)
def test_examples_run_and_print_what_is_shown(page, tmp_path, capsys, monkeypatch):
    """A page's Python blocks make one script, and its `text` blocks are what that prints."""
    text = (ROOT / page).read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), "utf-8")
    assert "tex" in runpy.run_path(str(script))
    printed = capsys.readouterr().out
    for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        assert re.search(".*".join(map(re.escape, shown.split("…"))), printed), printed

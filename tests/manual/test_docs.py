"""Every code block of the README and the manual runs as it is written, and the pages' links and names are real."""

import json
import linecache
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu_chart
from tests.support import ROOT
from tests.support.running import refused

FILES = ROOT / "README.md", ROOT / "tutorials" / "README.md", *(ROOT / "docs").glob("*.md")
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in FILES}
MARKS = {
    "docs/tuning.md": pytest.mark.thorough,
    "docs/frameworks.md": pytest.mark.frameworks,
    "docs/inspecting.md": pytest.mark.frameworks,
    "docs/transforms.md": pytest.mark.frameworks,
    "docs/compiling.md": pytest.mark.frameworks,
}

# For each page, how many blocks in other languages the tests below, or those in another file, take care of.
OTHER_BLOCKS = {
    "README.md": {"sh": 1},  # CI itself runs `make test`
    "docs/architecture.md": {"": 1},  # a diagram
    "docs/command-line.md": {"sh": 2, "c": 1},
    "docs/compiling.md": {"toml": 1},
    "docs/custom-operators.md": {"julia": 1},
    "docs/deployment.md": {"c": 2},  # test_deployment.py
    "docs/errors.md": {"diff": PAGES["docs/errors.md"].count("\n### ") - 1},  # test_errors.py
    "docs/install.md": {"sh": 1},  # test_install.py
    "docs/models.md": {"c": 2},
    "tutorials/README.md": {"sh": 1},  # test_tutorials.py
}


def all_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for own, text in all_blocks(page) if own == language]


def assert_shown(shown, printed, flags=0):
    assert re.search(".*".join(map(re.escape, shown.split("…"))), printed, flags), printed


def run_script(text, name="example.py"):
    linecache.cache.pop(name, None)  # which may hold another page's script
    Path(name).write_text(text, "utf-8")
    return runpy.run_path(name)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_block_is_left_out():
    for page in PAGES:
        others = [language for language, _ in all_blocks(page) if language not in ("python", "text")]
        assert {x: others.count(x) for x in others} == OTHER_BLOCKS.get(page, {}), page
        assert blocks(page, "python") or not blocks(page, "text"), page


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=MARKS.get(page, ()))
        for page in sorted(PAGES)
        if blocks(page, "python") and page not in ("README.md", "docs/errors.md")
    ],
)
def test_examples_run_and_print_what_is_shown(page, capsys):
    """A page's Python blocks make one script, and its `text` blocks are what that prints."""
    assert "tex" in run_script("\n".join(blocks(page, "python")))
    printed = capsys.readouterr().out
    for shown in blocks(page, "text"):
        assert_shown(shown, printed)
    for declaration in blocks(page, "c") if page == "docs/models.md" else ():
        assert set(declaration.splitlines()) <= {
            x for path in Path().glob("*.h") for x in path.read_text().splitlines()
        }


def test_the_readmes_example_and_its_diagnostic(capsys):
    (_, example), (diagnostic,) = blocks("README.md", "python"), blocks("README.md", "text")
    run_script(example)
    assert example.endswith(f"# {capsys.readouterr().out}")
    with refused("reduction-race") as caught:
        run_script(example.replace("parallel(Sums.op.axis[0])", "parallel(k)"), "sums.py")
    assert f"{caught.value}\n" == diagnostic


@pytest.mark.frameworks
def test_the_readmes_operator_learns():
    names = run_script(blocks("README.md", "python")[0])
    assert names["loss"] < 0.8 * names["x"][:, 0].sin().square().mean()  # which it starts from


def test_the_first_diagnostic_of_the_errors_page_is_real():
    with refused("reduction-race") as caught:
        run_script(blocks("docs/errors.md", "python")[0] + "s[C].parallel(k)\ntex.build(s, [A, C])", "rows.py")
    assert re.sub(r":\d+:", ":12:", f"{caught.value}\n") == blocks("docs/errors.md", "text")[0]


@pytest.mark.thorough
def test_the_demo_checks_and_times_every_target(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "conv2d_baseline.py"))
    printed = capsys.readouterr().out
    assert re.search(r" c: matches NumPy, [\d.]+ ms", printed)
    assert "cuda: matches NumPy" in printed
    assert re.search("opencl: (matches NumPy|left out)", printed)


def test_the_example_in_julia():
    Path("products.jl").write_text(*blocks("docs/custom-operators.md", "julia"))
    call = re.search(r"That is `(tex.Custom\(.*?)`", PAGES["docs/custom-operators.md"])[1]
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    np.testing.assert_array_equal(run_script(f"import tex\nop = {call}")["op"](a, b), a @ b)


@pytest.mark.thorough
def test_the_commands_of_the_shell():
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = "".join(blocks("docs/command-line.md", "sh")).replace("8880", str(free.getsockname()[1]))
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": programs, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}
    command = ["bash", "-ec", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    for shown in ["[Check]", "[Best Config]", *blocks("docs/command-line.md", "c"), 'c:float32[256, 256]…"kernels":']:
        assert_shown(shown, done.stdout, re.DOTALL)


def test_the_picture_of_a_schedule_is_current():
    run_script(blocks("docs/notebooks.md", "python")[0])
    assert Path("schedule.svg").read_text("utf-8") == (ROOT / "docs" / "schedule.svg").read_text("utf-8")


def test_the_chart_of_the_gpu_shows_its_table():
    ratios = gpu_chart.read_ratios()
    assert ratios
    assert json.dumps(ratios).encode() in gpu_chart.CHART.read_bytes(), "run `python -m benchmarks.gpu_chart`"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles], (page, anchor)
        assert page == "README.md" or f"]({page})" in PAGES["README.md"]

"""The tree stays easy to take in, and every module path that is a string, which no linter follows, leads somewhere."""

import ast
import importlib
import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT
from tex.base.lazy_imports import fetch

SOURCES = {path.relative_to(ROOT): path.read_text("utf-8") for path in (ROOT / "tex").rglob("*.py")}
MOST_FILES = 20


def test_no_folder_is_crowded():
    files = [x for top in ("tex", "tests") for x in (ROOT / top).rglob("*") if x.suffix in (".py", ".c", ".h")]
    counts = Counter(x.parent.relative_to(ROOT) for x in files if x.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def exporting_modules():
    paths = [path for path, text in SOURCES.items() if re.search(r"^export\(__name__", text, re.MULTILINE)]
    names = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths]
    needs_a_framework = ("tex.torch", "tex.tensorflow")
    return [pytest.param(x, marks=pytest.mark.frameworks) if x in needs_a_framework else x for x in sorted(names)]


@pytest.mark.parametrize("name", exporting_modules())
def test_every_public_name_can_be_imported(name):
    module = importlib.import_module(name)
    for public in getattr(module, "__all__", ()):
        assert public in dir(module)
        getattr(module, public)


def test_every_path_in_a_string_can_be_imported():
    """The tables of `tex.compat` are walked beside their page, in `test_compatibility_page.py`."""
    paths = set()
    for text in SOURCES.values():
        paths.update(re.findall(r'"(tex[\w.]*:\w+)"', text), re.findall(r'\bfetch\("(tex[\w.:]*)"', text))
        paths.update(f"tex.display.{x}" for x in re.findall(r'\bnotebook_hook\("(.*?)"', text))
    assert len(paths) > 40
    for path in (x for x in paths if not x.startswith("tex.torch.")):  # which the frameworks' tests follow
        fetch(path)


def test_importing_tex_imports_no_part_of_it():
    code = "import sys, tex; print([x for x in sys.modules if x.startswith(('tex.', 'numpy'))])"
    imported = ast.literal_eval(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True))
    assert set(imported) <= {"tex.errors", "tex.base", "tex.base.lazy_imports", "tex.base.forks"}


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    for path in re.findall(r"`([\w/]+\.(?:py|c|h))`", page):
        assert any((ROOT / "tex").rglob(path)), path

"""tex installs from a wheel, an sdist or a git URL into a clean environment, and works there.

In each it builds, calls, exports and loads functions. It also tries each missing extra, a machine with no compiler,
both extras for CUDA against the stand-in for the driver, and cross-compiling for other systems. It needs python3.11,
python3.12 and python3.13 on the PATH, and Debian's qemu-user and libc6-arm64-cross.

Each source and each Python is tried once. `TEX_TEST_WHOLE_MATRIX=1` tries all nine pairs, each with pip, and adds the
Intel Mac and the link for Windows.
"""

import json
import platform
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.installing import IS_WHOLE, program, run, uv

pytestmark = pytest.mark.install

SOURCES, PYTHONS = ("wheel", "sdist", "git"), ("3.11", "3.12", "3.13")
BY_PIP, BY_UV = ("wheel", "3.11", "pip"), ("git", "3.13", "uv")
ROUTES = [BY_PIP, ("sdist", "3.12", "uv"), BY_UV]
if IS_WHOLE:
    ROUTES = [(source, python, "pip") for source in SOURCES for python in PYTHONS]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The working tree as a repository of its own, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("project")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=tex", "-c", "user.email=tex@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(project):
    run(uv(), "build", "--python", sys.executable, cwd=project)  # the wheel is made from the sdist
    (wheel,), (sdist,) = project.glob("dist/*.whl"), project.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{project.as_uri()}"}


class Environment:
    def __init__(self, folder, source, version, installer):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        base = program(f"python{version}", f"conda-forge has python={version}")
        if installer == "pip":
            run(base, "-m", "venv", folder / "venv")
            run(self.python, "-m", "pip", "install", "--no-compile", source, cwd=folder)
        else:
            run(uv(), "venv", "--python", base, folder / "venv", cwd=folder)
            run(uv(), "pip", "install", "--python", self.python, source, cwd=folder)

    def job(self, name, **settings):
        script = shutil.copy(ROOT / "tests" / "support" / "installed_jobs.py", self.folder)
        folders = {"XDG_CACHE_HOME": self.folder / "cache", "XDG_DATA_HOME": self.folder / "data"}
        return run(self.python, script, name, cwd=self.folder, **folders, **settings)

    def follow(self, message, extra):
        """Type the line that a message gives."""
        line = re.search(rf'(uv |[^\s`]+ -m )?pip install "tex-compiler\[{extra}\]"( --python [^\s`]+)?', message)[0]
        run("/bin/sh", "-c", line, cwd=self.folder, PATH=Path(uv()).parent)


@pytest.fixture(scope="module")
def environment(sources, tmp_path_factory):
    made = {}

    def get(source, version, installer):
        if (key := (source, version, installer)) not in made:
            made[key] = Environment(tmp_path_factory.mktemp("-".join(key)), sources[source], version, installer)
        return made[key]

    return get


def test_the_archives_hold_the_whole_package_and_nothing_else(project, sources):
    package, pages = (set(run("git", "ls-files", x, cwd=project).split()) for x in ("tex", "docs"))
    assert {"tex/py.typed", "tex/runtime/native/pool.c", "tex/runtime/native/abi.h"} < package
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        assert {x for x in wheel.namelist() if ".dist-info/" not in x} == package
    with tarfile.open(sources["sdist"]) as sdist:
        names = {x.name.partition("/")[2] for x in sdist if x.isfile() and ".egg-info/" not in x.name}
    assert names == package | pages | {"MANIFEST.in", "PKG-INFO", "README.md", "pyproject.toml", "setup.cfg"}


@pytest.mark.parametrize("route", ROUTES, ids="-".join)
def test_the_main_job_runs(environment, route):
    (installed := environment(*route)).job("main_job")
    assert (installed.folder / "twice.h").is_file()


def test_the_manuals_commands(environment, project):
    (commands,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "install.md").read_text("utf-8"), re.DOTALL)
    programs = f"{environment(*BY_PIP).python.parent}:{Path(shutil.which('cc')).parent}"
    assert "tex-compiler[onnx]" in run("/bin/sh", "-ec", commands, cwd=project, PATH=programs)


def test_a_type_checker_sees_the_types(environment):
    installed = environment(*BY_PIP)
    (installed.folder / "typed.py").write_text(
        "import tex\nreveal_type(tex.te.placeholder((4,)))\nreveal_type(tex.cpu())"
    )
    printed = run(
        sys.executable, "-m", "mypy", "--python-executable", installed.python, "typed.py", cwd=installed.folder
    )
    assert re.findall('Revealed type is "(.*)"', printed) == [
        "tex.te.tensor.Tensor",
        "tex.runtime.devices.device.Device",
    ]


def test_each_missing_extra_gives_a_line_that_installs_it(environment):
    installed = environment(*BY_PIP)
    said = json.loads(installed.job("without_extras"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert said.keys() == extras.keys() - {"bench", "test", "lint", "cuda12"}  # which is named only where it fits
    for extra, messages in said.items():
        for message in messages:
            python = re.escape(str(installed.python))  # the script `tex` may run it as python3.11
            assert re.search(rf'{python}[\d.]* -m pip install "tex-compiler\[{extra}\]"', message)
    installed.follow(said["opencl"][0], "opencl")
    run(installed.python, "-c", "import pyopencl")


@pytest.mark.parametrize("route", [BY_UV, *[("sdist", "3.12", "pip")] * IS_WHOLE], ids="-".join)
def test_without_a_compiler_the_line_brings_one_that_does_everything(environment, route):
    installed = environment(*route)
    bare = {"PATH": installed.folder / "nothing"}
    message = installed.job("without_a_compiler", **bare)
    assert "no C compiler was found" in message
    installed.follow(message, "cc")
    installed.job("all_that_compiles", **bare)

    def compiler(**settings):
        doctor = run(installed.python, "-m", "tex", "doctor", "--json", cwd=installed.folder, **settings)
        return json.loads(doctor)["compilers"][0]["detail"]

    assert compiler().startswith(shutil.which("cc"))
    assert "-m ziglang cc" in compiler(TEX_CC=f"{installed.python} -m ziglang cc")


@pytest.mark.parametrize(("torch", "extra"), [("2.4.1", "cuda12"), ("2.10.0", "cuda12"), ("2.11.0", "cuda")])
def test_an_extra_for_cuda_resolves_beside_pytorchs_own_wheels(project, tmp_path, torch, extra):
    """Only metadata is fetched."""
    (wanted := tmp_path / "wanted.txt").write_text(f"torch=={torch}\n")
    command = uv(), "pip", "compile", "--python", sys.executable, "--python-platform", "x86_64-manylinux_2_28"
    pins = run(*command, "--extra", extra, project / "pyproject.toml", wanted, cwd=tmp_path)
    majors = re.findall(r"^nvidia-cuda-(?:nvrtc|runtime)\S*==(\d+)", pins, re.MULTILINE)
    assert majors == ["12" if extra == "cuda12" else "13"] * 2


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the stand-in is for x86 Linux")
@pytest.mark.parametrize("extra", ["cuda", "cuda12"])
def test_an_extra_for_cuda_drives_the_stand_in(sources, tmp_path, extra):
    installed = Environment(tmp_path, f"{sources['wheel']}[{extra}]", "3.11", "uv")
    run(uv(), "pip", "install", "--python", installed.python, "pytest", cwd=tmp_path)

    shutil.copytree(ROOT / "tests", tmp_path / "tests")  # away from the checkout, whose tex must not be found

    def play(module, *args):
        settings = {"XDG_CACHE_HOME": tmp_path / "cache"}
        return run(installed.python, "-m", f"tests.runtime.cuda.{module}", *args, cwd=tmp_path, **settings)

    play("test_launch_path")
    play("test_cuda_graphs")
    driver = 13000 if extra == "cuda" else 12040
    play("test_cuda_versions", driver, 75, "works")

    # Of the wheels that PyTorch brings, only Triton's has these headers.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (crt,), triton = packages.glob("nvidia/*/include/crt"), packages / "triton/backends/nvidia/include"
    triton.mkdir(parents=True)
    crt.rename(triton / "crt")
    play("test_cuda_versions", driver, 80, "works")

    if extra == "cuda":  # the line that is given for an older driver leaves both kinds of wheel, and works
        installed.follow(play("test_cuda_versions", 12040, 75, "too old"), "cuda12")
        for driver, arch in (12040, 75), (13000, 70):
            play("test_cuda_versions", driver, arch, "works")

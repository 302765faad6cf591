import json
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def contents(folder, pattern="**/*"):
    files = (path for path in folder.glob(pattern) if path.is_file())
    return {
        path.relative_to(folder): path.read_bytes()
        for path in files
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }


def requirement_lines(path):
    lines = (line.partition("#")[0].strip() for line in path.read_text().splitlines())
    return [line for line in lines if line]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, unpacked. It is built from the sdist, so whatever it has is in both."""
    folder = tmp_path_factory.mktemp("dist")

    def build(target, source):
        command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder]
        subprocess.run(command, cwd=source, check=True)

    build("sdist", ROOT)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        # Early 3.11 releases have no filters, and later Pythons warn when none is chosen.
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall(folder / "source")
    build("wheel", next((folder / "source").iterdir()))
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_has_the_source_its_type_marker_and_the_licence(installed):
    package, metadata = sorted(installed.iterdir())
    assert contents(package, "**/*.py") == contents(ROOT / "nbtensor", "**/*.py")
    assert (package / "py.typed").is_file()
    assert (metadata / "licenses/LICENSE").read_text().startswith("MIT License")


def test_the_wheel_has_the_widgets(installed):
    assert contents(installed / "nbtensor/_static") == contents(ROOT / "widgets") != {}


def test_the_installed_command_copies_out_the_wheels_tutorials(installed, tmp_path):
    program = (
        "from nbtensor import cli; print(cli.tutorials_folder()); "
        "cli.start_jupyterlab = print; cli.main(['lab', 'mine'])"
    )
    env = os.environ | {"PYTHONPATH": str(installed), "PYTHONDONTWRITEBYTECODE": "1"}
    said = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=env, text=True
    )
    assert Path(said.splitlines()[0]) == installed / "nbtensor/_tutorials"
    assert contents(tmp_path / "mine") == contents(ROOT / "notebooks", "*.ipynb") != {}


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
@pytest.mark.parametrize("platform", ["linux x86_64", "darwin x86_64", "win32 ARM64"])
def test_the_lock_satisfies_pyproject(python, platform):
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    environment["sys_platform"], environment["platform_machine"] = platform.split()

    def that_apply(lines):
        found = map(Requirement, lines)
        return [x for x in found if x.marker is None or x.marker.evaluate(environment)]

    locked = {
        canonicalize_name(pin.name): next(iter(pin.specifier)).version
        for pin in that_apply(requirement_lines(ROOT / "requirements.txt"))
    }
    extras = PROJECT["optional-dependencies"]
    optional = [x for name, xs in extras.items() if "cuda" not in name for x in xs]
    for wanted in that_apply(PROJECT["dependencies"] + optional):
        if wanted.name == "nbtensor":
            continue
        version = locked.get(canonicalize_name(wanted.name))
        assert version and version in wanted.specifier, f"{wanted} is not locked: run `make lock`"


@pytest.mark.parametrize("name", [f"{d}/requirements.txt" for d in (".", "benchmarks", "binder")])
def test_requirements_are_exact_pins_with_no_address(name):
    assert "://" not in (ROOT / name).read_text()
    for line in requirement_lines(ROOT / name):
        assert re.fullmatch(r"[\w.-]+==[\w.]+( ; .+)?", line)


def test_binder_pins_the_tested_versions_and_leaves_the_project_to_post_build():
    # Binder installs binder/requirements.txt before the source is there.
    tested = {line.partition(" ;")[0] for line in requirement_lines(ROOT / "requirements.txt")}
    pins = requirement_lines(ROOT / "binder/requirements.txt")
    assert {line.partition(" ;")[0] for line in pins} <= tested, "run `make lock`"
    assert {"jupyterlab", "ipykernel", "anywidget", "dask"} <= {Requirement(x).name for x in pins}
    commands = requirement_lines(ROOT / "binder/postBuild")
    assert any(re.search(r"pip install .*--no-deps.* \.$", command) for command in commands)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_is_small_and_holds_no_widget_state_or_times(path):
    assert path.stat().st_size < 500_000
    notebook = json.loads(path.read_bytes())
    assert "widgets" not in notebook["metadata"], "run `make notebooks`"
    for cell in notebook["cells"]:
        assert "execution" not in cell["metadata"], "run `make notebooks`"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux confines processes")
def test_importing_the_benchmarks_models_leaves_the_cores_alone():
    program = "import os, benchmarks; print(len(os.sched_getaffinity(0)))"
    said = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)
    assert int(said) == len(os.sched_getaffinity(0))

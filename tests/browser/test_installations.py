"""The project as a stranger gets it: in a new environment, outside the checkout."""

import os
import re
import shutil
import sys

import pytest
from environments import ROOT, UV, Environment, run, visiting
from lab_driver import PATIENCE
from playwright.sync_api import expect

pytestmark = pytest.mark.install

FIRST = "01-first-look.ipynb"


def wait_for_notebook(page, name):
    page.wait_for_function(
        """name => {
            const panel = window.jupyterapp?.shell.currentWidget;
            const ready = panel?.sessionContext?.session?.kernel?.status === "idle";
            return ready && panel.context.isReady && panel.context.path.endsWith(name);
        }""",
        arg=name,
    )


def command(page, name, **arguments):
    page.evaluate(
        "([name, args]) => { jupyterapp.commands.execute(name, args); }", [name, arguments]
    )


def assert_the_first_notebook_works(page):
    """It runs to its end, the explorer steps, and a button reaches a cell that is training."""
    wait_for_notebook(page, FIRST)
    command(page, "notebook:clear-all-cell-outputs")
    shown = page.locator(".jp-Notebook:visible")
    expect(shown.locator(".jp-OutputArea-output")).to_have_count(0)
    command(page, "notebook:run-all-cells")
    dashboard = shown.locator(".nbt-dashboard").first
    dashboard.get_by_role("button", name="Pause").click()
    dashboard.get_by_role("button", name="Resume").click()
    expect(shown.locator(".jp-OutputArea-output").last).to_contain_text(
        "at least 96%: True", timeout=2 * PATIENCE * 1000
    )
    expect(shown.get_by_text("ran on: llvm")).to_have_count(2)
    explorer = shown.locator(".nbt-explorer")
    explorer.get_by_role("button", name="Backward").click()
    explorer.get_by_role("button", name="Step").click()
    expect(explorer.locator(".nbt-count")).to_have_text("step 1 of 11")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_nbtensor_lab_opens_the_index_and_the_first_notebook(source, clone, browser, tmp_path):
    address = f"git+{clone.as_uri()}"
    if source == "wheel":
        run(*UV, "build", "--out-dir", tmp_path / "dist", clone)
        address = next(tmp_path.glob("dist/*.whl")).as_uri()
    environment = Environment(tmp_path / "env")
    environment.install(f"nbtensor[lab] @ {address}")
    assert "FAIL" not in run(environment.bin / "nbtensor", "doctor", env=environment.variables)

    server = environment.server(tmp_path / "home", "nbtensor", "lab", "notebooks")
    with visiting(browser, server) as page:
        wait_for_notebook(page, "00-index.ipynb")
        page.locator(f'.jp-Notebook a[href*="{FIRST}"]').first.click()
        assert_the_first_notebook_works(page)


def test_the_first_notebook_works_in_notebook_7(clone, browser, tmp_path):
    environment = Environment(tmp_path / "env")
    environment.install(f"{clone}[lab]", "notebook")
    server = environment.server(tmp_path / "home", "jupyter-notebook")
    shutil.copy(clone / "notebooks" / FIRST, server.root)
    with visiting(browser, server, f"notebooks/{FIRST}") as page:
        assert_the_first_notebook_works(page)


@pytest.mark.parametrize("python", ["3.12", "3.13", "3.14"])
@pytest.mark.parametrize("platform", ["x86_64-apple-darwin", "aarch64-pc-windows-msvc"])
def test_the_lock_needs_no_compiler_on_an_intel_mac_or_windows_on_arm(platform, python):
    there = ("--python-platform", platform, "--python-version", python, "--only-binary", ":all:")
    variables = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "15.0"}
    run(*UV, "pip", "compile", *there, ROOT / "requirements.txt", env=variables)


def test_repo2docker_installs_the_pins_and_then_the_project(clone):
    user = ("--user-id", "1000", "--user-name", "jovyan")
    dockerfile = run(sys.executable, "-m", "repo2docker", "--no-build", *user, clone)
    # The first is part of an escaped file name: the packages for Python 3.12.
    steps = ("py-2d3-2e12", r"pip install .*binder/requirements\.txt", "src/ ", "binder/postBuild")
    places = [list(re.finditer(step, dockerfile))[-1].start() for step in steps]
    assert places == sorted(places)


def test_binders_steps_open_the_index_with_the_extension_loaded(clone, browser, tmp_path):
    environment = Environment(tmp_path / "env")
    server = environment.server(tmp_path / "home", "jupyter-lab")
    shutil.copytree(clone, server.root, dirs_exist_ok=True)
    environment.install("--requirements", server.root / "binder/requirements.txt")
    there = {"cwd": server.root, "env": server.variables()}
    run("binder/postBuild", **there)

    with visiting(browser, server, "lab") as page:
        wait_for_notebook(page, "notebooks/00-index.ipynb")
        shown = page.evaluate(
            """async () => {
                const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
                const code = `import mxnet, numpy, threadpoolctl
assert all(pool["num_threads"] == 1 for pool in threadpoolctl.threadpool_info())
numpy.ones(3)`;
                const future = kernel.requestExecute({ code }), contents = [];
                future.onIOPub = message => contents.push(message.content.data?.["text/html"]);
                await future.done;
                return contents.join("");
            }"""
        )
        assert "nbt-card" in shown
    # This one needs an extra, and would fail if Binder had only the library.
    (notebook,) = server.root.glob("notebooks/*-onnx.ipynb")
    run(environment.bin / "jupyter", "execute", notebook, **there)

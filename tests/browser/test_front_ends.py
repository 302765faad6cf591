"""The same cells in front ends other than JupyterLab with Chromium. Every view must be live."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import nbformat
import pytest
from environments import Environment, run, visiting
from firefox_driver import firefox_tab
from lab_driver import PATIENCE, Server
from playwright.sync_api import expect

pytestmark = pytest.mark.install

HERE = Path(__file__).parent
WIDGET = "application/vnd.jupyter.widget-view+json"
WINDOW = {"width": 1300, "height": 7000}

CELLS = [
    """import numpy as np
import nbtensor as nbt

x = np.linspace(-1, 1, 64, dtype="float32")[:, None]

def train(**options):
    model = nbt.nn.Linear(1, 1)
    optimizer = nbt.optim.SGD(model.parameters(), lr=0.01)
    return nbt.fit(model, (x, 2 * x), loss=nbt.nn.mse_loss, optimizer=optimizer, **options)

weights = nbt.ones((2, 3))
weights""",
    "nbt.show(np.arange(60.0).reshape(3, 4, 5) + 1000)",
    "w = nbt.tensor(2.0)\nw.attach_grad()\nwith nbt.record():\n    y = w * w\nnbt.show_graph(y)",
    "short = train(steps=300)",
    "nbt.compare({'short': short})",
    "nbt.playground()",
    "nbt.sweep(lambda rate: {'loss': 1 / rate}, {'rate': [1, 4, 2]})",
    "train(steps=100_000, pace=900, background=True)",
]
CARD, INSPECTOR, EXPLORER, FIT, COMPARISON, PLAYGROUND, SWEEP, BACKGROUND = range(len(CELLS))


def press(output, name):
    output.get_by_role("button", name=name, exact=True).click()


def assert_every_view_is_live(output):
    """`output(cell)` finds what a cell shows. Each step needs an answer from the kernel."""
    expect(output(CARD).locator(".nbt-card")).to_contain_text("weights")

    inspector = output(INSPECTOR).locator(".nbt-inspector:not(.nbt-unready)")
    inspector.locator("canvas").first.click()
    inspector.locator(":focus").press("]")
    expect(inspector.locator(".nbt-readout")).to_contain_text(
        re.compile(r"10[23]\d")
    )  # a value of the second slice

    press(output(EXPLORER), "Backward")
    press(output(EXPLORER), "Step")
    expect(output(EXPLORER).locator(".nbt-count")).to_contain_text("step 1 of")

    expect(output(FIT).locator(".nbt-live")).to_contain_text("Finished")
    expect(output(COMPARISON).locator(".nbt-live")).to_contain_text("short")

    press(output(PLAYGROUND), "Step")
    expect(output(PLAYGROUND).locator(".nbt-progress b")).to_have_text("1")

    press(output(SWEEP), "Sort by rate")
    trials = output(SWEEP).locator(".nbt-trial > span:first-child")
    expect(trials).to_have_text(["0", "2", "1"])

    # Frames go on arriving while the rate is typed, and must not overwrite it.
    dashboard = output(BACKGROUND).locator(".nbt-live")
    box, steps = dashboard.locator(".nbt-box"), dashboard.locator(".nbt-progress b").first
    box.fill("0.005")
    for _ in range(2):
        expect(steps).not_to_have_text(steps.inner_text())
    expect(box).to_have_value("0.005")
    for name in ("Pause", "Resume", "Stop"):
        press(dashboard, name)
    expect(dashboard).to_contain_text("Stopped")


def assert_it_outlives_its_cell(run_as, output):
    """`run_as(source)` runs the last cell with that source, and `output` is what the cell shows."""
    run_as("again = train(steps=100_000, pace=900, background=True)")
    expect(output.get_by_role("button", name="Stop", exact=True)).to_be_enabled()
    run_as("pass")
    expect(output).to_contain_text("earlier run")
    press(output, "Stop")
    expect(output).to_contain_text("Stopped after")


def write_notebook(path, sources=CELLS):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), path)


# Firefox


def test_jupyterlab_in_firefox(tmp_path):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("No Firefox on PATH.")
    server = Server(tmp_path)
    write_notebook(server.root / "views.ipynb", [*CELLS[:-1], "train(steps=100_000, pace=900)"])

    def find(cell, selector):
        output = f"document.querySelectorAll('.jp-Cell')[{cell}]"
        return f"[...{output}.querySelectorAll('.jp-OutputArea {selector}')]"

    def wait_for_text(cell, selector, pattern):
        tab.wait_for(f"{find(cell, selector)}.some(x => /{pattern}/.test(x.textContent))")

    def click(cell, name):
        tab.click(f"{find(cell, 'button:enabled')}.find(x => x.textContent.trim() === '{name}')")

    with server.running(), firefox_tab(program, tmp_path / "profile") as tab:
        tab.visit(f"{server.url}lab/tree/views.ipynb?token={server.token}", WINDOW)
        tab.wait_for(
            "jupyterapp.shell.currentWidget.sessionContext.session.kernel.status == 'idle'"
        )
        tab.wait_for("!document.getElementById('jupyterlab-splash')")
        tab.wait_for("!!jupyterapp.commands.execute('notebook:run-all-cells')")

        # The last cell is still running, so these go by a subshell.
        for name in ("Pause", "Resume", "Stop"):
            click(BACKGROUND, name)
        wait_for_text(BACKGROUND, "pre", "stopped, steps=")

        tab.click(f"{find(INSPECTOR, '.nbt-inspector:not(.nbt-unready) canvas')}[0]")
        tab.press("]")
        wait_for_text(INSPECTOR, ".nbt-readout", "10[23][0-9]")
        click(EXPLORER, "Backward")
        click(EXPLORER, "Step")
        wait_for_text(EXPLORER, ".nbt-count", "step 1 of")
        click(PLAYGROUND, "Step")
        wait_for_text(PLAYGROUND, ".nbt-progress b", "^1$")
        tab.wait_for(f"{find(FIT, '.nbt-live .nbt-loss img')}[0].naturalWidth > 0")


# marimo and Voilà


@pytest.fixture(scope="module")
def apps(clone, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("apps") / "env")
    environment.install(f"{clone}[sklearn]", "ipykernel", "marimo==0.26.1", "voila==0.5.13")
    return environment


@contextmanager
def serving(environment, home, command):
    """Start `command(port, token)` on loopback, and give its address and token."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = secrets.token_hex(16)
    program, *arguments = command(port, token)
    variables = environment.server(home / "jupyter", "").variables() | {"HOME": str(home)}
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            [environment.bin / program, *arguments], env=variables, cwd=home, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            assert process.poll() is None and time.monotonic() < deadline, Path(
                log.name
            ).read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/", token
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()


def test_voila(apps, browser, tmp_path):
    write_notebook(tmp_path / "views.ipynb")

    def command(port, token):
        where = ("--Voila.ip=127.0.0.1", f"--port={port}", f"--token={token}")
        return "voila", "views.ipynb", "--no-browser", *where

    with (
        serving(apps, tmp_path, command) as (url, token),
        browser.new_page(viewport=WINDOW) as page,
    ):
        page.goto(f"{url}?token={token}", timeout=2 * PATIENCE * 1000)
        assert_every_view_is_live(page.locator(".jp-CodeCell").nth)


def test_marimo(apps, browser, tmp_path):
    cells = "".join(f"@app.cell\ndef _():\n{textwrap.indent(cell, '    ')}\n\n" for cell in CELLS)
    (tmp_path / "views.py").write_text(f"import marimo\napp = marimo.App()\n\n{cells}")
    (tmp_path / ".marimo.toml").write_text("[runtime]\nauto_instantiate = true\n")

    def command(port, token):
        where = ("--host", "127.0.0.1", "--port", str(port), "--token-password", token)
        return "marimo", "edit", "views.py", "--headless", "--skip-update-check", *where

    with (
        serving(apps, tmp_path, command) as (url, token),
        browser.new_page(viewport=WINDOW) as page,
    ):
        page.goto(f"{url}?access_token={token}")
        cell = page.locator(".marimo-cell").nth
        expect(cell(BACKGROUND).locator(".nbt-live")).to_be_visible(timeout=2 * PATIENCE * 1000)
        assert_every_view_is_live(cell)

        def run_as(source):
            editor = cell(BACKGROUND).locator(".cm-content")
            editor.fill(source)
            editor.press("Control+Enter")

        # A background run ends when marimo drops its cell's variables.
        run_as("np.kept = train(steps=100_000, pace=900, background=True)")
        expect(cell(BACKGROUND).get_by_role("button", name="Stop", exact=True)).to_be_enabled()
        run_as("print('It was', np.kept.wait().status)")
        expect(cell(BACKGROUND)).to_contain_text("It was stopped")

        # A cell that is still running shows its curve, also when it is run again.
        run_as("slow = train(steps=100_000, pace=900)")
        expect(cell(BACKGROUND)).to_contain_text("Pass background=True to steer the run.")
        steps = cell(BACKGROUND).locator(".nbt-progress b").first
        expect(steps).not_to_have_text(steps.inner_text())


# Colab's packages, with ipykernel 6 and ipywidgets 7


@pytest.fixture(scope="module")
def colab(clone, tmp_path_factory):
    """`before` and `after` are the packages, either side of a plain `pip install` of nbtensor."""
    environment = Environment(tmp_path_factory.mktemp("colab") / "env")
    environment.install("--requirements", HERE / "colab-pins.txt", locked=False)
    pip = (environment.bin / "python", "-m", "pip")
    environment.before = set(run(*pip, "freeze", env=environment.variables).splitlines())
    run(*pip, "install", "--no-compile", clone, env=environment.variables)
    environment.after = set(run(*pip, "freeze", env=environment.variables).splitlines())
    return environment


def test_it_installs_and_compiles_beside_colabs_numba(colab):
    assert "llvmlite==0.44.0" in colab.before and colab.before < colab.after
    numba = "assert numba.njit(lambda x: x.sum())(np.ones(3)) == 3"
    ours = (
        "run = train(steps=500, compile=True)\nprint(run.backend, run.history['loss'][-1] < 0.01)"
    )
    program = "\n".join(["import numba", CELLS[0], numba, ours, numba])
    said = run(colab.bin / "python", "-c", program, env=colab.variables, cwd=colab.bin)
    assert said.split() == ["llvm", "True"]


def test_the_classic_notebook_with_ipykernel_6_and_ipywidgets_7(colab, browser, tmp_path):
    server = colab.server(tmp_path / "home", "jupyter-nbclassic")
    write_notebook(server.root / "views.ipynb")
    with visiting(browser, server, "notebooks/views.ipynb") as page:
        page.wait_for_function("window.Jupyter?.notebook?.kernel?.widget_manager")
        page.evaluate("Jupyter.notebook.execute_all_cells()")
        output = page.locator(".code_cell .output").nth
        expect(output(BACKGROUND).locator(".nbt-live")).to_be_visible(timeout=2 * PATIENCE * 1000)
        assert_every_view_is_live(output)
        run_as = """source => {
            const cell = Jupyter.notebook.get_cells().at(-1);
            cell.set_text(source);
            cell.execute();
        }"""
        assert_it_outlives_its_cell(partial(page.evaluate, run_as), output(BACKGROUND))


# What nbtensor and anywidget know Colab by.
AS_COLAB = """import sys, types
shell = get_ipython()
shell.__class__ = type("Shell", (type(shell),), {"__module__": "google.colab._shell"})
sys.modules["google.colab.output"] = types.SimpleNamespace(
    enable_custom_widget_manager=lambda: None,
    _widgets=types.SimpleNamespace(_installed_url="manager.js"),
)
"""
CROWDING = """from nbtensor.jupyter import inspector, live_output
from nbtensor.jupyter.explorer import view
inspector.KEPT_OPEN = view.KEPT_OPEN = live_output.KEPT_LIVE = 1
display(nbt.show(x), nbt.show_graph(y), nbt.compare([short]))"""


@pytest.mark.parametrize("like", ["Colab", "VS Code"])
def test_outputs_in_frames_of_their_own(like, colab, browser, tmp_path):
    cells = [AS_COLAB * (like == "Colab") + CELLS[0], *CELLS[1:], CROWDING]
    server = colab.server(tmp_path / "home", "jupyter-server")
    with server.running(), browser.new_page(viewport={"width": 1100, "height": 12_000}) as page:
        page.goto(f"{server.url}?token={server.token}")
        options = {"token": server.token, "cells": cells, "asColab": like == "Colab"}
        page.evaluate((HERE / "framed_outputs.js").read_text(), options)
        page.evaluate("count => { for (let i = 0; i < count; i++) runCell(i); }", len(CELLS))

        def output(cell):
            frame = page.locator("section").nth(cell).locator("iframe").first
            return frame.content_frame.locator("body")

        expect(output(BACKGROUND).locator(".nbt-live")).to_be_visible(timeout=2 * PATIENCE * 1000)
        assert_every_view_is_live(output)

        # A saved file has the last picture beside each widget.
        saved = "cell => outputs.find(output => output.cell === cell).data"
        page.wait_for_function(f"({saved})({BACKGROUND})['text/html'].includes('Stopped')")
        for cell in range(INSPECTOR, len(CELLS)):
            data = page.evaluate(saved, cell)
            assert WIDGET in data and len(data["text/html"]) > 1000

        run_as = f"source => runCell({BACKGROUND}, source)"
        assert_it_outlives_its_cell(partial(page.evaluate, run_as), output(BACKGROUND))

        # Views that newer ones have pushed out become pictures, and do not vanish.
        page.evaluate("cell => runCell(cell)", len(CELLS))
        views = {INSPECTOR: ".nbt-inspector", EXPLORER: ".nbt-explorer", FIT: ".nbt-live"}
        for cell, live in views.items():
            expect(output(cell).locator(live)).to_have_count(0)
            expect(output(cell).locator(".nbt-card").first).to_be_visible()

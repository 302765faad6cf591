"""Real JupyterLab in real Chromium. Every test in this folder has the marker `browser`.

    def test_a_sum_is_shown(lab):
        notebook = lab.notebook("x = 1", "x + 1")
        notebook.run()
        expect(notebook.output(1)).to_contain_text("2")
        expect(notebook.reopen(trusted=False).output(1)).to_contain_text("2")

Chromium is looked for in NBTENSOR_CHROMIUM, then on PATH.
"""

import os
import shutil
from pathlib import Path

import pytest
from environments import make_clone
from lab_driver import PATIENCE, Lab, Server
from playwright.sync_api import expect, sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
)
WINDOW = {"width": 1100, "height": 1000}


def pytest_configure(config):
    config.addinivalue_line("markers", "browser: drives real JupyterLab in Chromium")


def pytest_itemcollected(item):
    if Path(__file__).parent in item.path.parents:
        item.add_marker(pytest.mark.browser)


@pytest.fixture(scope="session")
def chromium():
    chosen = os.environ.get("NBTENSOR_CHROMIUM")
    for name in [chosen] if chosen else BROWSERS:
        if path := shutil.which(name):
            return path
    if chosen:
        pytest.fail(f"NBTENSOR_CHROMIUM is {chosen!r}, which is not a program.", pytrace=False)
    reason = "No Chromium on PATH. Install it, or set NBTENSOR_CHROMIUM to its path."
    if os.environ.get("CI"):
        pytest.fail(f"{reason} Browser tests may not skip in CI.", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def browser(chromium):
    expect.set_options(timeout=PATIENCE * 1000 / 2)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    return make_clone(tmp_path_factory.mktemp("clone"))


@pytest.fixture(scope="session")
def shared_lab(browser, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("lab"))
    with server.running(), browser.new_page(viewport=WINDOW) as page:
        yield Lab(server, page)


@pytest.fixture
def lab(shared_lab):
    """JupyterLab in the light theme, with no notebook open. One tab serves all tests."""
    shared_lab.errors.clear()
    yield shared_lab
    shared_lab.clear()
    shared_lab.theme("light")
    shared_lab.resize(**WINDOW)

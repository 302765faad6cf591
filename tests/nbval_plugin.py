"""How nbval checks the notebooks, and how tests are shared among processes.

This is a plugin, named in pyproject.toml, so that notebooks/ holds nothing but tutorials.
"""

from pathlib import Path

import pytest

# The tests in each of these share servers that are slow to start. Begun last, they would end last.
SHARING = ("browser", "cluster")


def pytest_configure(config):
    config.option.nbval_sanitize_with = str(Path(__file__).with_name("nbval_sanitize.cfg"))


def pytest_collectstart(collector):
    # nbval compares a live view's first picture with its saved last one, so they never match.
    # Pictures have tests of their own.
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """A notebook's cells must stay in one process, and so had better a file's tests."""
    items.sort(key=lambda item: item.path.parent.name not in SHARING)
    for item in items:
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(folder if folder in SHARING else item.path.stem))

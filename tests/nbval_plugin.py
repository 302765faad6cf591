"""How nbval checks the notebooks: text must match exactly, timings apart.

This is a plugin, named in pyproject.toml, so that notebooks/ holds nothing but tutorials.
"""

from pathlib import Path


def pytest_configure(config):
    config.option.nbval_sanitize_with = str(Path(__file__).with_name("nbval_sanitize.cfg"))


def pytest_collectstart(collector):
    # nbval compares a live view's first picture with its saved last one, so they never match.
    # Pictures have tests of their own.
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml")

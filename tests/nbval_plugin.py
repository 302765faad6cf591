"""How nbval checks the notebooks, which tests need PyTorch, and how tests are shared out.

This is a plugin, named in pyproject.toml, so that notebooks/ holds nothing but tutorials.
"""

import ast
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from nbval.plugin import IPyNbCell
from public_features import cells, imports_pytorch, mentions, named_before

# The tests in each of these share servers that are slow to start. Begun last, they would end last.
SHARING = ("browser", "cluster")

# `pace=5` slows a run down for someone to watch. Here it is still paced, but only just.
WATCHING_PACE = re.compile(r"\bpace=[1-9](?![\w.])")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail each test that is skipped")


def pytest_configure(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports its use over the network
    if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are busy; this reaches the kernels
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    config.option.nbval_sanitize_with = str(Path(__file__).with_name("nbval_sanitize.cfg"))


@cache
def needs_pytorch(path):
    """All of tests/pytorch/ does, and each notebook that imports it. Other tests carry the mark."""
    if path.suffix == ".ipynb":
        return any(map(imports_pytorch, cells(path, "code")))
    return path.is_relative_to(Path(__file__).with_name("pytorch"))


def pytest_ignore_collect(collection_path, config):
    """Without PyTorch these cannot even be imported. Under --no-skips, that is to be an error."""
    if needs_pytorch(collection_path) and not (find_spec("torch") or config.option.no_skips):
        return True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("pytorch") and not find_spec("torch"):
        pytest.skip("needs PyTorch: run `make test-pytorch`")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.option.no_skips and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"It may not skip. {report.longrepr[2]}"
    return report


def pytest_collectstart(collector):
    # nbval compares a live view's first picture with its saved last one, so they never match.
    # Pictures have tests of their own.
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """A notebook's cells must stay in one process, and so had better a file's tests."""
    notebooks = {item.parent: place for place, item in enumerate(items) if is_cell(item)}
    for notebook, last in reversed(notebooks.items()):
        items.insert(last + 1, Features.from_parent(notebook, name="Features"))
    items.sort(key=lambda item: item.path.parent.name not in SHARING)
    for item in items:
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(folder if folder in SHARING else item.path.stem))
        if needs_pytorch(item.path):
            item.add_marker(pytest.mark.pytorch)


def is_cell(item):
    return isinstance(item, IPyNbCell)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """Before a cell runs, tell the kernel's witness which features are new in the course."""
    if not is_cell(item):
        return
    notebook, cell = item.parent, item.cell
    cell.source = WATCHING_PACE.sub("pace=0.2", cell.source)
    if "differs-on-a-gpu" in cell.metadata.get("tags", ()) and has_gpu():
        item.options["check"] = False  # the saved text is a CPU's
    if not notebook.kernel.is_alive():
        return  # nbval reports it
    number_as_saved(notebook, cell)
    # The earlier cells have the imports.
    so_far = notebook.nb.cells[: notebook.nb.cells.index(cell) + 1]
    named = mentions(other.source for other in so_far if other.cell_type == "code")
    new = {name: named[name] for name in named.keys() - named_before(notebook.path)}
    ask_witness(notebook, f"expect({new!r})")


def has_gpu():
    import nbtensor  # late, so that NumPy sees the settings above

    return bool(nbtensor.gpus())


def number_as_saved(notebook, cell):
    """nbval gives all cells one number, so each result would replace the last in `Out`."""
    if cell.execution_count:
        shell = "get_ipython()"
        # Some versions of IPython count a cell before it runs, and others after.
        change = f"{cell.execution_count} - {shell}.displayhook.prompt_count"
        notebook.kernel.kc.execute(f"{shell}.execution_count += {change}", silent=True, reply=True)


class Features(pytest.Item):
    """Follows a notebook's last cell: what it is the first to name must also have been executed."""

    def runtest(self):
        if missing := ask_witness(self.parent, "missing()"):
            pytest.fail(f"{self.path.name} names {', '.join(missing)}, but never executes that.")

    def reportinfo(self):
        return self.path, 0, f"{self.path.name}::{self.name}"


def ask_witness(notebook, call):
    """Call a method of the kernel's `Witness`, leaving no trace in the notebook's namespace."""
    folder = str(Path(__file__).parent)
    code = f"import sys; sys.path.append({folder!r}); import public_features; sys.path.pop()"
    reply = notebook.kernel.kc.execute(
        f"exec({code!r}, {{}})",
        silent=True,
        user_expressions={"answer": f"repr(__import__('public_features').witness().{call})"},
        reply=True,
        timeout=notebook.config.option.nbval_cell_timeout,
    )["content"]
    answer = reply.get("user_expressions", {}).get("answer", reply)
    assert answer["status"] == "ok", answer
    return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

import gc
import re
import sys
import warnings

import pytest
from IPython.core.error import UsageError
from notebook_shell import opened

from nbtensor.core import shape_warnings
from nbtensor.display.options import options
from nbtensor.jupyter import live_arrays

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")


@pytest.fixture
def notebook(tmp_path):
    sys.last_traceback = None  # that of an earlier test
    with opened(tmp_path) as notebook:
        yield notebook


def rows(notebook, arguments=""):
    lines = notebook.text(f"%tensors {arguments}").splitlines()[2:]
    cells = [re.split(r"\s{2,}", line) for line in lines]
    return {name: rest for name, *rest in cells if rest}


def test_arrays_are_listed_largest_first_and_views_count_once(notebook):
    notebook.run("b = np.zeros(8)\nrow = (w := ones((16, 64)))[0]\ntext = np.array(['a'])")
    assert list(rows(notebook).items()) == [
        ("w", ["(16, 64)", "float32", "cpu", "nbtensor", "4 KiB"]),
        ("b", ["(8,)", "float64", "cpu", "numpy", "64 B"]),
        ("row", ["(64,)", "float32", "cpu", "nbtensor", "–", "shares memory with w"]),
    ]
    assert notebook.text("%tensors").startswith("3 arrays: 4.06 KiB on cpu")
    notebook.run("del w")
    assert rows(notebook)["row"][-2:] == ["4 KiB", "a view that keeps a larger array"]


def test_what_only_out_keeps_is_pointed_out_and_the_advice_frees_it(notebook):
    notebook.run("kept = ones(256)\nkept")
    notebook.run("kept[:2]")
    notebook.run("import weakref\nlost = [ones(512)]\nwatch = weakref.ref(lost[0])\nlost")
    notebook.run("del lost")
    only = [name for name, row in rows(notebook).items() if "kept only by Out" in row]
    assert only == ["Out[4][0]"]
    assert "2 KiB is kept only by Out: %tensors --free" in notebook.text("%tensors")
    assert list(rows(notebook, "--free")) == ["kept"]
    gc.collect()
    assert notebook.shell.user_ns["watch"]() is None


def test_models_gradients_graphs_and_tracebacks_are_looked_into(notebook):
    notebook.run(
        "net = nn.Sequential(nn.Linear(64, 64), nn.Tanh())\n"
        "with nbt.record():\n    loss = net(ones((4, 64))).sum()"
    )
    assert rows(notebook)["graph of loss"][-2:] == ["2 KiB", "saved for backward()"]
    notebook.run("loss.backward()\ndef f():\n    big = ones(1024)\n    1 / 0\nf()")
    found = rows(notebook)
    assert "graph of loss" not in found
    assert found["net[0].weight.grad"][-1] == "16 KiB"
    assert found["f: big"][-1] == "kept only by the last error"


def test_many_arrays_share_a_row_until_asked_for(notebook):
    notebook.run("many = [np.zeros(2) for _ in range(100)]\nmany.append(many)\nother = ones(1)")
    assert rows(notebook)["many"] == ["100 × (2,)", "float64", "cpu", "numpy", "1.56 KiB"]
    assert len(rows(notebook, "--all")) == 101
    assert list(rows(notebook, "o*")) == ["other"]
    assert "Left out: 70 rows" in notebook.text("%tensors many")


def test_a_huge_container_is_cut_short_and_says_so(notebook, monkeypatch):
    monkeypatch.setattr(live_arrays, "MOST_OBJECTS", 10)
    assert "look through them all: long" in notebook.text("long = list(range(11))\n%tensors")


def test_listing_wakes_no_object_and_escapes_names(notebook):
    notebook.run(
        "class Proxy:\n    def __getattribute__(self, name): raise SystemError\n"
        "d = {'<i>': ones(1), 'proxy': Proxy()}"
    )
    assert list(rows(notebook)) == ["d['<i>']"]
    assert "<i>" not in notebook.shown[0]["text/html"]


def test_options_are_set_shown_and_reset(notebook):
    notebook.run("%nbtensor digits = 50 images=off errors=off warnings=off")
    assert (options.digits, options.images, shape_warnings.enabled) == (50, False, False)
    assert re.search(r"digits +50 ", notebook.text("%nbtensor"))
    assert notebook.run("ones(2) + ones(3)") and not notebook.shown
    notebook.run("%nbtensor reset")
    assert (options.digits, options.images, shape_warnings.enabled) == (200, True, True)
    assert notebook.run("ones(2) + ones(3)") and notebook.shown


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("%nbtensor digits=5 colour=red", "no option 'colour'. Choose from .*warnings"),
        ("%nbtensor digits=5 errors=maybe", "on or off, not 'maybe'"),
        ("%nbtensor digits many", "whole number"),
        ("%nbtensor digits", "as in %nbtensor digits=200"),
        ("%tensors --big", "no flag --big"),
    ],
)
def test_a_bad_line_says_why_and_changes_nothing(notebook, line, said):
    error = notebook.run(line)
    assert isinstance(error, UsageError) and re.search(said, str(error))
    assert options.digits == 200


def test_unloading_restores_everything(notebook):
    shell = notebook.shell

    def state():
        formatters = shell.display_formatter.formatters.values()
        return (
            {kind: dict(table) for kind, table in shell.magics_manager.magics.items()},
            {event: list(calls) for event, calls in shell.events.callbacks.items()},
            [(dict(f.type_printers), dict(f.deferred_printers)) for f in formatters],
            warnings.showwarning,
            options.describe(),
            shape_warnings.enabled,
        )

    notebook.run("%unload_ext nbtensor")
    shell.register_magic_function(lambda line: None, "line", "tensors")
    before = state()
    shell.extension_manager.load_extension("nbtensor")
    shell.run_line_magic("nbtensor", "digits=3 warnings=off")
    assert all(now != old for now, old in zip(state(), before, strict=True))
    sys.modules["nbtensor"].load_ipython_extension(shell)
    shell.extension_manager.unload_extension("nbtensor")
    assert state() == before

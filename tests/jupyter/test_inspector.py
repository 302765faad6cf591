"""`nbt.show` without a browser: its arguments, its messages, and what it keeps alive."""

import weakref
from unittest import mock

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.display.guard import DisplayWarning
from nbtensor.jupyter import inspector


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch):
    monkeypatch.setattr(inspector, "KEPT_BYTES", 1000)
    monkeypatch.setattr(inspector, "_small", [])
    monkeypatch.setattr(inspector, "_large", [])


def ask(view, question="values", index=(0,)):
    with mock.patch.object(view.widget, "send") as send:
        view.widget._handle_custom_msg({"ask": question, "index": list(index), "id": 7}, [])
    reply = send.call_args.args[0]
    assert reply.pop("id") == 7
    return reply


def test_the_text_and_the_static_picture_need_no_kernel():
    bundle = nbt.show([[1, np.nan], [3, 4]])._repr_mimebundle_()
    assert bundle["text/plain"] == "Inspector of ndarray (2, 2) float64 cpu, from 1 to 4, 1 NaN"
    assert "nbt-card" in bundle["text/html"] and "<script" not in bundle["text/html"]


@pytest.mark.parametrize(
    ("arguments", "names", "error", "message"),
    [
        ([np.array(["a"])], None, TypeError, "type ndarray of <U1"),
        ([{"a": 1}], None, TypeError, "type dict"),
        ([[[1], [1, 2]]], None, TypeError, "type list"),
        ([nbt.nn.Tanh()], None, TypeError, "show_graph"),
        ([np.ones((3, 1)), np.ones(3)], None, nbt.ShapeError, r"\(3, 1\) and \(3,\)"),
        ([np.ones((3, 2))], "batch", ValueError, r"1 name, \['batch'\], .* shape \(3, 2\)"),
    ],
)
def test_bad_arguments_are_explained(arguments, names, error, message):
    with pytest.raises(error, match=message):
        nbt.show(*arguments, names=names)


def test_names_go_to_the_browser_and_come_back():
    view = nbt.show(nbt.ones((2, 3)), names="row, column")
    assert view.widget.names == ["row", "column"]
    view.widget.set_state({"names": ["y", "x"]})
    assert view.names == ("y", "x")


def test_refresh_reads_what_was_written():
    x = nbt.zeros(3)
    view = nbt.show(x)
    x[0] = nbt.nan
    assert ask(view) == {"texts": ["NaN"]}
    assert not view.widget.metadata["bad"]
    ask(view, "refresh")
    assert view.widget.metadata["bad"]


def test_the_latest_small_arrays_are_kept_and_older_ones_let_go():
    views = [nbt.show(np.full(50, float(i))) for i in range(3)]  # 400 bytes each
    assert "gone" in ask(views[0])["error"]
    assert [ask(view) for view in views[1:]] == [{"texts": ["1.0"]}, {"texts": ["2.0"]}]


def test_one_large_temporary_is_kept_and_a_view_counts_as_its_buffer():
    small, first, second = (nbt.show(np.ones(size)[:1]) for size in (1, 500, 500))
    assert ["error" in ask(view) for view in (small, first, second)] == [False, True, False]


def test_deleting_a_large_variable_frees_it():
    namespace = {"big": np.ones(500)}
    with mock.patch("nbtensor.jupyter.shell.user_namespace", lambda: namespace):
        view = nbt.show(namespace["big"])
    assert ask(view) == {"texts": ["1.0"]}
    watcher = weakref.ref(namespace.pop("big"))
    assert watcher() is None
    assert "gone" in ask(view)["error"]


def test_close_frees_the_array():
    array = np.ones(3)
    watcher, view = weakref.ref(array), nbt.show(array)
    del array
    assert watcher() is not None
    view.close()
    assert watcher() is None


def test_a_kept_result_does_not_keep_its_graph():
    w = nbt.ones(1000)
    w.attach_grad()
    with nbt.record():
        hidden = nbt.exp(w)
        view = nbt.show((hidden * hidden).sum().reshape(1))
    watcher = weakref.ref(hidden._data)
    del hidden
    assert watcher() is None
    assert "texts" in ask(view)


def test_old_inspectors_are_closed(monkeypatch):
    monkeypatch.setattr(inspector, "in_notebook", lambda: True)
    monkeypatch.setattr(inspector, "KEPT_OPEN", 2)
    views = [nbt.show([i]) for i in range(3)]
    widgets = []
    for view in views:
        view._repr_mimebundle_()
        widgets.append(view._hidden)
    assert [widget.comm is None for widget in widgets] == [True, False, False]
    assert [widget.layout.comm is None for widget in widgets] == [True, False, False]


def test_closing_leaves_no_widget_open():
    view = nbt.show([1.0])
    widget = view.widget
    view.close()
    assert (widget.comm, widget.layout.comm) == (None, None)


def test_a_fault_leaves_text_or_an_answer(monkeypatch):
    assert "IndexError" in ask(nbt.show([1.0]), index=[5])["error"]
    monkeypatch.setattr(inspector, "inspect_arrays", lambda *_: 1 / 0)
    with pytest.warns(DisplayWarning, match="ZeroDivisionError"):
        assert repr(nbt.show([1.0])) == "Inspector of ndarray (1,)"


def test_labels_go_to_the_axes_that_they_fit_or_name():
    def labels(view):
        return view._inspection.metadata["labels"]

    array, words = np.arange(12.0).reshape(3, 2, 2), ("<a>", "b")
    view = nbt.show(array, labels=words)
    assert labels(view) == [None, words, words]
    assert view._repr_mimebundle_()["text/html"].count("&lt;a&gt;") == 2
    assert labels(nbt.show(array, names="n q k", labels={"k": words})) == [None, None, words]
    with pytest.raises(ValueError, match=r"2 labels for axis 0 of an array of shape \(3, 2, 2\)"):
        nbt.show(array, labels={0: words})
    with pytest.raises(ValueError, match="labels for the axis 'time'"):
        nbt.show(array, labels={"time": words})

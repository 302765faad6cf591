"""Which output a view gives in each front end. tests/browser/test_front_ends.py uses them."""

import pytest
from notebook_shell import opened

from nbtensor.jupyter import channel, live_output

WIDGET = "application/vnd.jupyter.widget-view+json"
VIEWS = [
    "nbt.show(ones(3))",
    "nbt.show_graph(nn.Linear(2, 1), ones((1, 2)))",
    "nbt.probe(nn.Linear(2, 1), ones((1, 2)))",
    "nbt.playground()",
]


@pytest.mark.parametrize("view", VIEWS)
def test_vs_code_gets_a_widget_beside_the_picture_and_jupyterlab_the_picture(view, tmp_path):
    with opened(tmp_path) as notebook:
        assert notebook.run(f"display({view})") is None
        assert notebook.shown[-1].keys() == {"text/plain", "text/html"}
        assert notebook.run(f"__vsc_ipynb_file__ = 'a.ipynb'\ndisplay({view})") is None
        assert notebook.shown[-1].keys() == {"text/plain", "text/html", WIDGET}
        assert "nbt-card" in notebook.shown[-1]["text/html"]


def test_a_background_runs_widget_comes_back_once_it_is_cleared(monkeypatch, tmp_path):
    start = """__vsc_ipynb_file__ = "a.ipynb"
model = nn.Linear(1, 1)
run = nbt.fit(model, (ones((2, 1)), ones((2, 1))), loss=nn.mse_loss, steps=10**6, pace=10**6,
              optimizer=nbt.optim.SGD(model.parameters(), lr=0.1), compile=False, background=True)
"""
    with opened(tmp_path) as notebook:
        publish = notebook.shell.display_pub.publish
        notebook.shell.display_pub.publish = lambda data, update=False, **_: update or publish(data)

        def shows_it(cell, source="pass"):
            monkeypatch.setattr(channel, "running_cell", lambda: cell)
            assert notebook.run(source) is None
            return ["earlier run" in one["text/html"] for one in notebook.shown]

        assert shows_it("a", start) == [False]
        try:
            (output,) = live_output._lasting
            output.receive({"do": "shown"})
            assert [shows_it(cell) for cell in "bab"] == [[], [True], []]
            output.receive({"do": "gone"})
            assert [shows_it(cell) for cell in "cac"] == [[True], [], [True]]
        finally:
            notebook.shell.user_ns["run"].stop(wait=True)
        assert shows_it("c") == []

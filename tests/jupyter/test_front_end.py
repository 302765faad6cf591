"""Which output a view gives in each front end. tests/browser/test_front_ends.py uses them."""

import pytest
from notebook_shell import opened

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

import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

import nbtensor as nbt


@pytest.fixture
def shell(shell):
    shell.run_cell("%load_ext nbtensor\nimport nbtensor as nbt", store_history=True)
    shell.run_cell("x = nbt.tensor([3.0] * 20); x.attach_grad()", store_history=True)
    return shell


def shown(shell, cell):
    outcome = shell.run_cell(cell, store_history=True)
    outcome.raise_error()
    return outcome.result


def test_the_cell_runs_with_its_values_kept_and_its_end_is_shown(shell):
    view = shown(shell, "%%graph\nh = x * 2\ny = (h * h).sum()\ny.backward()")
    assert repr(view).startswith("Graph of y = sum(x × 2 × (x × 2))")
    assert "freed" not in repr(view) and "all 36" in repr(view)
    assert shell.user_ns["x"].grad.tolist() == [24] * 20
    card = view._explorer.answer({"card": shell.user_ns["h"]._node().number})["html"]
    assert "cell 3, line 2" in card and "x * 2" in card
    assert not nbt.is_recording()


@pytest.mark.parametrize(
    ("cell", "heading"),
    [
        ("%%graph\na = x + 1\nnbt.exp(a)", "Graph of exp(x + 1)"),
        ("%%graph a\na = x + 1\nb = a * 2", "Graph of a = x + 1"),
        ("%%graph\na = x + 1\nb = x * 2\nprint('done')", "Graph of b = x × 2 (2 operations)"),
    ],
)
def test_the_result_is_the_one_named_or_the_last_or_all_the_ends(shell, cell, heading):
    assert repr(shown(shell, cell)).startswith(heading)


def test_training_mode_is_on_only_if_asked_for(shell):
    assert "dropout" not in repr(shown(shell, "%%graph\nnbt.nn.dropout(x * 1, 0.5)"))
    assert "dropout" in repr(shown(shell, "%%graph --train\nnbt.nn.dropout(x * 1, 0.5)"))


def test_a_failure_is_drawn_and_then_raised(shell):
    with capture_output() as captured, pytest.raises(nbt.ShapeError):
        shell.run_cell_magic("graph", "", "h = nbt.tanh(x)\nh @ nbt.ones(3)")
    assert "The forward pass failed at matmul" in captured.outputs[0].data["text/html"]


@pytest.mark.parametrize(
    ("line", "cell", "message"),
    [
        ("--deep", "x * 2", "but got '--deep'"),
        ("z", "y = x * 2", "z is not a tensor"),
        ("", "n = 1", "computed no tensor"),
    ],
)
def test_misuse_is_explained(shell, line, cell, message):
    with pytest.raises(UsageError, match=message):
        shell.run_cell_magic("graph", line, cell)


def test_unloading_the_extension_removes_the_magic(shell):
    assert shell.find_cell_magic("graph")
    shell.run_line_magic("unload_ext", "nbtensor")
    assert not shell.find_cell_magic("graph")

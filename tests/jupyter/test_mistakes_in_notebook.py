import pickle
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from notebook_shell import opened

import nbtensor as nbt
from nbtensor import nn
from nbtensor.display.guard import DisplayWarning
from nbtensor.display.mistakes import explain_error, explaining, mistake_html, mistake_text

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")


@pytest.fixture
def notebook(tmp_path):
    with opened(tmp_path) as notebook:
        yield notebook


def ab(a, b, line):
    return f"a = ones({a})\nb = ones({b})\n{line}"


def layer(made, shape):
    return f"x = ones({shape})\nf = nn.{made}\nf(x)"


# A cell; the axes that are marked on each operand; the first fix.
MISTAKES = [
    (ab((3, 4), 3, "a - b"), [[1], [0]], "a - b[:, None]"),
    (ab((3, 4), (4, 3), "a + b"), [[0, 1], [0, 1]], "a + b.T"),
    (ab((3, 4), 3, "a += b"), [[1], [0]], "a += b[:, None]"),
    (ab((3, 4), 3, "a < b"), [[1], [0]], "a < b[:, None]"),
    (ab((3, 4), 3, "nbt.maximum(a, -b)"), [[1], [0]], "nbt.maximum(a, (-b)[:, None])"),
    (ab((3, 4), 3, "a / (b + 1)"), [[1], [0]], "a / (b + 1)[:, None]"),
    (ab((3, 4), 3, "a.numpy() * b"), [[1], [0]], "a.numpy() * b[:, None]"),
    (ab((8, 3, 5, 5), 3, "a - b"), [[3], [0]], "a - b[:, None, None]"),
    (ab((3, 4), (5,), "a + b"), [[1], [0]], "b = ones((4,))"),
    (ab((3, 4), (4, 2), "a * b"), [[0, 1], [0, 1]], "a @ b"),
    (ab((32, 112), (30, 20), "a @ b"), [[1], [0]], "b = ones((112, 20))"),
    (ab((5, 3), (4, 3), "é = a @ b"), [[1], [0]], "é = a @ b.T"),
    (ab((5, 3), (3, 4), "a @ b.T"), [[1], [0]], "a @ b"),
    (ab((2, 5, 3), (2, 4, 3), "nbt.matmul(a, b)"), [[2], [1]], "nbt.matmul(a, b.mT)"),
    (ab((8, 4, 4), (16, 2), "a @ b"), [[2], [0]], "a.reshape(-1, 16) @ b"),
    (ab(8, (1, 2), "a @ b"), [[0], [0]], "a[:, None] @ b"),
    ("a, b = np.ones((5, 3)), np.ones((4, 3))\na @ b", [[1], [0]], "a @ b.T"),
    ("a, b = np.ones((5, 3)), np.ones(5)\na + b", [[1], [0]], "a + b[:, None]"),
    (ab((3, 4), (3, 2), "nbt.concat([a, b])"), [[1], [1]], "nbt.concat([a, b], axis=1)"),
    (ab((3, 4), (2, 4), "nbt.concat((a, b), 1)"), [[0], [0]], "nbt.concat((a, b), 0)"),
    (ab((3, 4), 3, "nbt.concat([a, b], 1)"), [[], [0]], "nbt.concat([a, b[:, None]], 1)"),
    (ab((3, 4), (2, 4), "nbt.stack([a, b])"), [[0], [0]], "nbt.concat([a, b], axis=0)"),
    ("x = ones((8, 6, 4, 4))\nx.reshape(-1, 400)", [[], [1]], "x.reshape(-1, 96)"),
    ("x = ones(12)\nnbt.reshape(x, (5, 3))", [[], [0, 1]], "nbt.reshape(x, (-1, 3))"),
    (ab((3, 4), (3, 1), "a[:, 0] = b"), [[], [0]], "a[:, 0] = b[:, 0]"),
    ("x = ones((3, 4))\nx.sum(axis=2)", [[]], "x.sum(axis=-1)"),
    (layer("Linear(30, 2)", (8, 112)), [[1], [0]], "f = nn.Linear(112, 2)"),
    (layer("Linear(1, 2)", 8), [[0], [0]], "f(x[:, None])"),
    (layer("Linear(16, 2)", (8, 4, 4)), [[2], [0]], "f(x.reshape(-1, 16))"),
    (layer("Conv2d(3, 4, 3)", (2, 8, 8, 3)), [[1], [1]], "f(x.transpose(0, 3, 1, 2))"),
    (layer("Conv3d(3, 4, 3)", (2, 8, 8, 8, 3)), [[1], [1]], "f(x.transpose(0, 4, 1, 2, 3))"),
    (
        layer("InstanceNorm2d(3, affine=True)", (2, 4, 8, 8)),
        [[1], [0]],
        "f = nn.InstanceNorm2d(4, affine=True)",
    ),
    (layer("Conv2d(1, 4, 3)", (5, 8, 8)), [[0], [0]], "f(x[:, None])"),
    (layer("Conv2d(3, 4, 3)", (2, 6, 8, 8)), [[1], [1]], "f = nn.Conv2d(6, 4, 3)"),
    (layer("Conv1d(3, 4, 3)", (2, 9, 3)), [[1], [1]], "f(x.transpose(0, 2, 1))"),
    (ab((8, 1), 8, "nn.mse_loss(a, b)"), [[1], []], "nn.mse_loss(a, b[:, None])"),
    (ab(8, (8, 1), "nn.MSELoss()(a, b)"), [[], [1]], "nn.MSELoss()(a, b[:, 0])"),
    (ab((8, 3), (8, 1), "nn.nll_loss(a, b)"), [[], [1]], "nn.nll_loss(a, b[:, 0])"),
    (ab((3, 8), 8, "nn.cross_entropy(a, b)"), [[0], [0]], "nn.cross_entropy(a.T, b)"),
]


@pytest.mark.parametrize(("cell", "marked", "fixed"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_the_axes_are_marked_and_the_fix_works(notebook, cell, marked, fixed):
    mistake = explain_error(notebook.run(cell))
    assert [sorted(x.marked) for x in mistake.operands] == marked
    assert mistake.quote.text == cell.splitlines()[-1]
    assert mistake.fixes[0].code.text == fixed
    assert fixed in notebook.shown[0]["text/plain"]
    for fix in mistake.fixes:
        if fix.code is not None:
            lines = cell.splitlines()
            lines[fix.code.line - 1] = fix.code.text
            assert notebook.run("\n".join(lines)) is None, fix


shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)
CALLS = {
    "add": lambda a, b: a + b,
    "where": lambda a, b: nbt.where(a > 0, b, 1),
    "matmul": lambda a, b: a @ b,
    "dot": lambda a, b: nbt.dot(a, b),
    "tensordot": lambda a, b: nbt.tensordot(a, b),
    "concat": lambda a, b: nbt.concat([a, a, a, a, b], axis=-1),
    "concat2": lambda a, b: nbt.concat([a, b], axis=-1),
    "stack": lambda a, b: nbt.stack([a, b]),
    "reshape": lambda a, b: a.reshape(b.shape),
    "open": lambda a, b: a.reshape(-1, *b.shape),
    "stretch": lambda a, b: nbt.broadcast_to(a, b.shape),
    "write": lambda a, b: a.fill(b),
    "mse": lambda a, b: nn.mse_loss(a, b),
    "nll": lambda a, b: nn.nll_loss(a, b * 0),
    "linear": lambda a, b: nn.linear(a, b),
    "Linear": lambda a, b: nn.Linear(3, 2)(a),
    "Conv1d": lambda a, b: nn.Conv1d(2, 2, 3)(a),
    "Conv2d": lambda a, b: nn.Conv2d(2, 2, 3)(a),
    "LayerNorm": lambda a, b: nn.LayerNorm(3)(a),
    "BatchNorm": lambda a, b: nn.BatchNorm1d(3)(a),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the mean of no samples
@pytest.mark.parametrize("name", CALLS)
def test_any_shape_error_can_be_drawn(name):
    drawn = []

    @given(shapes, shapes)
    def check(first, second):
        try:
            CALLS[name](nbt.ones(first), nbt.ones(second))
        except nbt.ShapeError as error:
            mistake = explain_error(error)
            assert all(0 <= axis < len(x.shape) for x in mistake.operands for axis in x.marked)
            assert f'"{name}": lambda' in mistake_text(mistake)
            drawn.append(mistake_html(mistake))
        except (IndexError, nbt.DataError):
            pass  # a label of 0, with no classes

    check()
    assert drawn


def test_the_traceback_and_the_message_stay(notebook):
    cell = ab((3, 4), (5, 2), "a @ b")
    error = notebook.run(cell)
    assert "the left has 4 columns but the right has 5 rows" in str(error)
    notebook.run("%unload_ext nbtensor")
    notebook.run(cell)
    with_card, without = notebook.tracebacks
    assert not notebook.shown
    assert with_card.replace("In[2]", "In[4]") == without


def test_the_card_comes_once_and_before_the_traceback(notebook, monkeypatch):
    cards = []
    monkeypatch.setattr(
        notebook.shell, "_showtraceback", lambda *_: cards.append(notebook.shown[:])
    )
    notebook.run(ab((3, 4), (5, 2), "a @ b"))
    assert cards == [notebook.shown] and len(notebook.shown) == 1


@pytest.mark.parametrize(
    ("body", "path"), [("self.fc(x)", "blocks.1.fc"), ("x @ self.fc.weight.T", "blocks.1")]
)
def test_a_layer_is_named_by_its_state_dict_prefix(notebook, body, path):
    text = notebook.text(
        "class Block(nn.Module):\n"
        "    def __init__(self): self.fc = nn.Linear(4, 2)\n"
        f"    def forward(self, x): return {body}\n"
        "class Net(nn.Module):\n"
        "    def __init__(self): self.blocks = nn.ModuleList([Block(), Block()])\n"
        "    def forward(self, x): return self.blocks[1](self.blocks[0](x))\n"
        "model = Net()\n"
        "model(ones((3, 4)))"
    )
    assert f"At line 3, inside layer `{path}` of `model`:" in text


def test_a_layer_is_found_in_its_model_and_in_the_cell_that_built_it(notebook):
    notebook.run("net = nn.Sequential(\n    nn.Flatten(),\n    nn.Linear(4 * 5, 2),\n)")
    assert notebook.text("net(ones((8, 4, 4)))").splitlines() == [
        "ShapeError: input (8, 16) @ Linear (20, 2)",
        "The last axis of `input` must match the layer's inputs.",
        "At line 1, inside layer `1` of `net`:",
        "    net(ones((8, 4, 4)))",
        "Try giving the layer 16 inputs, in cell 2:",
        "    nn.Linear(16, 2),  # was 20",
    ]


@pytest.mark.parametrize("compile", [True, False])
def test_an_error_under_fit_does_not_take_the_arguments_of_fit_for_operands(notebook, compile):
    text = notebook.text(
        "net = nn.Linear(2, 1)\nsgd = nbt.optim.SGD(net.parameters(), lr=0.1)\n"
        "nbt.fit(net, (ones((8, 2)), ones((8, 3))), loss=nn.mse_loss, optimizer=sgd, steps=1, "
        f"live=False, compile={compile})"
    )
    assert "prediction (8, 1) ≠ target (8, 3)" in text
    assert "giving the model 3 outputs" in text


def test_the_innermost_line_of_the_user_is_quoted_whole(notebook):
    notebook.run("def f(p, q):\n    return 1 + (p\n        @ q)")
    text = notebook.text("f(ones((2, 3)), ones((2, 3)))")
    assert "At cell 2, line 2:\n    return 1 + (p\n        @ q)\n" in text


def test_explaining_runs_none_of_the_users_code(notebook):
    notebook.run(
        "class Box:\n    reads = 0\n    @property\n    def w(self):\n"
        "        Box.reads += 1\n        return ones((2, 3))\nbox = Box()"
    )
    assert "box.w (2, 3) @ box.w (2, 3)" in notebook.text("box.w @ box.w")
    assert notebook.shell.user_ns["Box"].reads == 2


def test_the_users_text_stays_text(notebook):
    notebook.run("d = {'<i>': ones(2)}\nd['<i>'] + ones(3)  # <script>alert(1)</script>")
    markup = notebook.shown[0]["text/html"]
    assert "<i>" not in markup and "<script" not in markup
    assert "&lt;script&gt;" in markup and "&lt;i&gt;" in markup


def test_a_huge_mistake_gets_a_small_card(notebook):
    notebook.run(f"nbt.concat([ones((1, 2))] * 5000 + [ones((1, 3))])  # {'x' * 100_000}")
    assert "part 0 (1, 2) and part 5000 (1, 3)" in notebook.shown[0]["text/plain"]
    assert len(notebook.shown[0]["text/html"]) < 10_000


def test_code_with_no_source_is_still_explained(notebook):
    assert "left (2,) and right (3,)" in notebook.text("eval('ones(2) + ones(3)')")


@pytest.mark.parametrize(
    "cell", ["1 / 0", "int('x')", "a = np.ones(2)\na + 'x'", "a, b = np.ones(2), np.ones(2)\na & b"]
)
def test_other_errors_get_no_card(notebook, cell):
    assert notebook.run(cell) is not None
    assert not notebook.shown


def test_a_fault_in_drawing_leaves_the_error(notebook, monkeypatch):
    monkeypatch.setitem(explaining.RULES, "broadcast", lambda case: 1 / 0)
    with pytest.warns(DisplayWarning, match="shape mistake"):
        assert isinstance(notebook.run("ones(2) + ones(3)"), nbt.ShapeError)


def test_an_error_survives_pickling():
    with pytest.raises(nbt.ShapeError) as caught:
        nbt.ones(2) @ nbt.ones(3)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.mismatch.shapes) == (str(caught.value), ((2,), (3,)))


@pytest.fixture
def warning_notebook(tmp_path):
    # pytest installs its own `showwarning` for each phase of a test, so open this inside the test.
    return lambda: opened(tmp_path)


def test_warnings_are_cards_and_their_fixes_silence_them(warning_notebook):
    with warnings.catch_warnings(), warning_notebook() as notebook:
        warnings.simplefilter("always")
        notebook.run("p, y, z = ones((4, 1)), np.ones(4), ones((4, 3))\nz.attach_grad()")
        for line, fixed in [
            ("p - y", "p - y[:, None]"),
            ("nn.nll_loss(nn.log_softmax(z, 0), y)", "nn.nll_loss(nn.log_softmax(z, -1), y)"),
        ]:
            text = notebook.text(f"with nbt.record():\n    for _ in range(3):\n        {line}")
            assert text.startswith("ShapeWarning: ") and f"    {fixed}  # " in text
            assert notebook.run(f"with nbt.record():\n    {fixed}") is None
            assert not notebook.shown


def test_a_warning_is_drawn_under_the_compiled_fit(warning_notebook):
    with warnings.catch_warnings(), warning_notebook() as notebook:
        warnings.simplefilter("always")
        notebook.run("net = nn.Sequential(nn.Linear(2, 3), nn.LogSoftmax(dim=0))")
        text = notebook.text(
            "run = nbt.fit(net, (ones((8, 2)), np.zeros(8, int)), loss=nn.nll_loss, steps=3, "
            "optimizer=nbt.optim.SGD(net.parameters(), lr=0.1), live=False)"
        )
        assert "nn.LogSoftmax(dim=-1))  # was 0" in text
        assert notebook.shell.user_ns["run"].backend == "llvm"


def test_fixes_tell_apart_two_operands_of_one_name():
    a = nbt.ones((4, 3))
    with pytest.raises(nbt.ShapeError) as caught:
        a @ a
    text = mistake_text(explain_error(caught.value, [__file__]), None)
    assert "transposing the right `a`" in text and "transposing the left `a`" in text


def test_a_window_that_is_too_deep_is_marked():
    with pytest.raises(nbt.ShapeError) as caught:
        nn.Conv3d(3, 4, 3)(nbt.ones((2, 3, 2, 8, 8)))
    assert [x.marked for x in explain_error(caught.value).operands] == [{0: "deep"}] * 2

"""The usual PyTorch mistakes get a card, whose first fix is right."""

import pytest
from notebook_shell import opened

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("ipython")) as notebook:
        notebook.run("import torch\nfrom torch import nn, ones\nimport torch.nn.functional as F")
        yield notebook


def layer(made, x):
    return f"x = {x}\nf = nn.{made}\nf(x)"


def loss(call, out, y):
    return f"out = {out}\ny = {y}\n{call}(out, y)"


CE, LABELS = "F.cross_entropy", "torch.tensor([1, 2, 3, 1])"

# A cell, and its line that is at fault as the first fix has it.
MISTAKES = [
    (layer("Linear(30, 2)", "ones(4, 20)"), "f = nn.Linear(20, 2)"),
    (layer("Linear(48, 2)", "ones(4, 3, 4, 4)"), "f(x.reshape(-1, 48))"),
    (layer("Linear(3, 2)", "torch.from_numpy(np.ones((4, 3)))"), "f(x.float())"),
    (layer("Linear(3, 2)", "ones(4, 3).long()"), "f(x.float())"),
    (layer("Conv2d(3, 8, 3)", "ones(4, 1, 9, 9)"), "f = nn.Conv2d(1, 8, 3)"),
    (layer("Conv2d(3, 8, 3)", "ones(4, 9, 9, 3)"), "f(x.permute(0, 3, 1, 2))"),
    (layer("Conv2d(1, 8, 3)", "ones(4, 9, 9)"), "f(x[:, None])"),
    (layer("Conv2d(1, 8, 3)", "ones(4, 81)"), "f(x.reshape(-1, 1, 9, 9))"),
    (layer("Conv2d(1, 8, 3)", "ones(4, 1, 9, 9).byte()"), "f(x.float())"),
    (layer("Conv1d(5, 8, 3)", "ones(4, 9, 5)"), "f(x.permute(0, 2, 1))"),
    (layer("ConvTranspose2d(3, 8, 3)", "ones(4, 2, 9, 9)"), "f = nn.ConvTranspose2d(2, 8, 3)"),
    (layer("BatchNorm2d(3)", "ones(4, 2, 9, 9)"), "f = nn.BatchNorm2d(2)"),
    (layer("LayerNorm(3)", "ones(4, 2)"), "f = nn.LayerNorm(2)"),
    (layer("Embedding(3, 2)", LABELS), "f = nn.Embedding(4, 2)"),
    (layer("Embedding(3, 2)", "ones(4)"), "f(x.long())"),
    (layer("LSTM(3, 2)", "ones(4, 1, 3).double()"), "f(x.float())"),
    (loss(CE, "ones(4, 5)", "ones(4)"), f"{CE}(out, y.long())"),
    (loss(CE, "ones(4, 5)", "ones(4, 1).long()"), f"{CE}(out, y[:, 0])"),
    (loss(CE, "ones(4, 5)", "ones(4, 5).long()"), f"{CE}(out, y.argmax(1))"),
    (loss(CE, "ones(4, 3)", LABELS), f"{CE}(out, y - 1)"),
    (loss(CE, "ones(4, 7, 5)", "ones(4, 7).long()"), f"{CE}(out.movedim(-1, 1), y)"),
    (loss("nn.NLLLoss()", "ones(4, 5)", "ones(4).int()"), "nn.NLLLoss()(out, y.long())"),
    (loss("f = nn.BCELoss()\nf", "ones(4, 1)", "ones(4)"), "f(out, y[:, None])"),
    (loss("f = nn.BCEWithLogitsLoss()\nf", "ones(4)", "ones(4).long()"), "f(out, y.float())"),
    ("a, b = ones(2, 3), ones(3, 2).double()\na @ b", "a @ b.float()"),
    ("a, b = ones(2, 3), ones(2, 3)\ntorch.mm(a, b)", "torch.mm(a, b.T)"),
    ("x = ones(4, 2, 3, 3)\nx.view(-1, 50)", "x.view(-1, 18)"),
]


@pytest.mark.parametrize(("cell", "fixed"), MISTAKES)
def test_the_first_fix_mends_the_cell(notebook, cell, fixed):
    text = notebook.text(cell)
    assert fixed in text.partition("\nOr ")[0].partition("\nTry ")[2]
    lines = cell.split("\n")
    lines[-2 if fixed.startswith("f = ") else -1] = fixed
    assert notebook.run("\n".join(lines) + ";") is None


def test_a_layer_inside_a_model_is_named_with_the_line_that_built_it(notebook):
    text = notebook.text(
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.head = nn.Sequential(nn.Flatten(), nn.Linear(16 * 5, 10))\n"
        "    def forward(self, x):\n"
        "        return self.head(x)\n"
        "net = Net()\n"
        "net(ones(2, 16, 4))"
    )
    assert "layer `head.1` of `net`" in text and "nn.Linear(64, 10)" in text


@pytest.mark.filterwarnings("always:Using a target size")
def test_a_loss_that_broadcasts_is_drawn_in_place_of_its_warning(notebook):
    notebook.run("%unload_ext nbtensor\n%load_ext nbtensor")  # pytest has its own showwarning
    text = notebook.text(loss("f = nn.MSELoss()\nz = f", "ones(4, 1)", "ones(4)"))
    assert "broadcasts" in text and "f(out, y[:, None])" in text


@pytest.mark.parametrize(
    "cell",
    ["[][0]", "ones(2)[5]", "ones(2).backward()", layer("BatchNorm1d(3)", "ones(1, 3)")],
)
def test_other_errors_get_no_card(notebook, cell):
    assert notebook.run(cell) is not None and not notebook.shown

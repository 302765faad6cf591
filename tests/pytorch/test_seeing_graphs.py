"""The graph of PyTorch code has PyTorch's values and gradients, and leaves no trace."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from IPython.core.error import UsageError
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nbtensor as nbt
from nbtensor.display.explorer.model.view import ModelView

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return torch.from_numpy(x.detach().numpy() ** 3)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return None, ctx.factor * g * x**2  # not the true slope, so that its use shows


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g.neg_()


def writes(x):
    h = x * 2
    row = h[0]
    h[:, 1] += x[:, 0].exp()
    h[1].mul_(3)
    h[2, 2] = 0
    return F.relu(h, inplace=True) * row


def into_zeros(x):
    out = torch.zeros(4, 5)
    for i in range(4):
        out[i].copy_(x[i] * i)
    return out


def through_data(x):
    h = x * 2
    h.data = h.data.sign()
    return h * x


def hooked(x):
    h = x * 2
    h.register_hook(lambda g: g * 10)
    return h.sin()


def in_bfloat16(x):
    with torch.autocast("cpu"):
        return (x @ x.T).float()


PROGRAMS = {
    "operators": lambda x: (1 - x) / (2 + x.abs()) + 2**x - torch.add(x, x, alpha=3) * x,
    "branch": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "indexing": lambda x: x[[0, 0, 2]].sum() + x[x > 0].sum() + x[..., None, 1::2].T.T.sum(),
    "several results": lambda x: x.max(1).values[:, None] * x.split([2, 3], 1)[1],
    "unknown op": lambda x: torch.special.i0e(x) + torch.fft.fft(x).abs(),
    "dropout": lambda x: F.dropout(x, 0.5) * torch.rand_like(x),
    "writes": writes,
    "into zeros": into_zeros,
    "through data": through_data,
    "function": lambda x: Cube.apply(7, Reverse.apply(x * 2)) + x,
    "hook": hooked,
    "autocast": in_bfloat16,
    "checkpoint": lambda x: checkpoint(lambda h: h.sin().exp(), x, use_reentrant=False),
    "sparse": lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x),
    "batch norm": lambda x: F.batch_norm(x, torch.zeros(5), torch.ones(5), training=True) * x,
}


def items(view):
    snapshot = view._explorer.snapshot
    return {x.name.text: x for x in (*snapshot.leaves, *snapshot.operations) if x.name}


def ops(view):
    return [item.op for item in view._explorer.snapshot.operations]


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_are_pytorchs_even_after_a_step(name, keep):
    x = torch.randn(4, 5, requires_grad=True)
    before, state = x.detach().clone(), torch.get_rng_state()
    expected = PROGRAMS[name](x).square().sum()
    torch.set_rng_state(state)
    with nbt.record(keep=keep):
        loss = PROGRAMS[name](x).square().sum()
    loss.backward()
    gradient, state = x.grad.clone(), torch.get_rng_state()
    torch.optim.SGD([x], lr=1).step()

    view = nbt.show_graph(loss)
    found = items(view)
    assert found["loss"].value.array == expected.item()
    np.testing.assert_array_equal(found["x"].value.array, before)
    np.testing.assert_allclose(found["x"].gradient.array, gradient, rtol=1e-4, atol=1e-4)
    assert "<svg" in view.svg() and "Back through" in str(_steps(view))
    assert torch.equal(x.grad, gradient) and torch.equal(torch.get_rng_state(), state)
    assert not torch.overrides.has_torch_function((x,))


def _steps(view):
    from nbtensor.display.explorer import archive

    return archive(view._explorer)


def test_it_reads_as_the_same_formula_of_ours_does():
    def formula(x):
        return 3 * x**2 + (1 - x).tanh() / 2

    theirs, ours = nbt.show_graph(formula, torch.tensor(2.0)), nbt.show_graph(formula, 2.0)
    assert (
        repr(theirs).replace("multiply(%1, 3)", "multiply(3, %1)").split()[-40:]
        == (repr(ours).split()[-40:])
    )
    assert "1 − tanh²" in str(_steps(theirs))


def test_a_function_is_one_box_in_the_layer_that_called_it():
    class Layer(nn.Module):
        def forward(self, x):
            return Cube.apply(3, x)

    view = nbt.show_graph(nn.Sequential(Layer(), Layer(), nn.Tanh()), torch.ones(2))
    boxes = view._explorer.snapshot.operations
    assert [(x.op, x.scope.layer_path) for x in boxes] == [
        ("Cube", "0"),
        ("Cube", "1"),
        ("tanh", "2"),
    ]
    assert boxes[0].site.source.text == "return Cube.apply(3, x)"


def test_a_function_at_the_very_end_survives_backward():
    x = torch.full((30,), 2.0, requires_grad=True)
    with nbt.record():
        y = Cube.apply(3, x)
    y.sum().backward()
    np.testing.assert_array_equal(items(nbt.show_graph(y))["x"].gradient.array, x.grad)


def test_what_was_not_recorded_has_its_structure_but_no_values():
    x = torch.ones(30, requires_grad=True)
    y = (x * x).sum()
    view = nbt.show_graph(y)
    assert ops(view) == ["Mul", "Sum"] and items(view)["x"].value is None
    assert items(view)["x"].gradient.array.tolist() == [2] * 30


def test_a_reentrant_checkpoint_adds_to_no_gradient():
    layer = nn.Linear(3, 3)
    nbt.show_graph(lambda x: checkpoint(layer, x, use_reentrant=True), torch.ones(2, 3))
    assert layer.weight.grad is None


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, max_norm=0.1)
        self.norm, self.fc = nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.calls, self.seen = 0, []

    def forward(self, ids):
        self.calls += 1
        self.seen.append(ids)
        self.fc.weight.data.clamp_(-0.01, 0.01)
        self.fc.bias.data = self.fc.bias.data + 1
        return self.fc(F.dropout(self.norm(self.table(ids))))


@pytest.mark.parametrize("look", [nbt.show_graph, nbt.probe, "through a function"])
def test_looking_leaves_the_model_as_it_was(look):
    model, ids = Stateful(), torch.tensor([0, 1, 4])
    model.fc.weight.grad = gradient = torch.ones(2, 4)
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        shown = look(model, ids) if callable(look) else nbt.show_graph(lambda: model(ids))
        assert "text/html" in shown._repr_mimebundle_()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.calls, model.seen, model.training) == (0, [], True)
    assert model.fc.weight.grad is gradient and model.fc.bias.grad is None
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_lazy_layer_keeps_its_new_weights():
    model = nn.Sequential(nn.LazyLinear(3))
    assert nbt.probe(model, torch.ones(2, 5))["0"].value.shape == model(torch.ones(2, 5)).shape


def test_a_compiled_model_is_seen_eagerly():
    model = torch.compile(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), backend="eager")
    assert ops(nbt.show_graph(model, torch.ones(1, 3))) == ["linear", "relu"]


def test_code_under_vmap_still_runs():
    x = torch.ones(3, 2, requires_grad=True)
    view = nbt.show_graph(lambda x: torch.vmap(lambda row: (row * 2).add_(1).sum())(x), x)
    np.testing.assert_allclose(items(view)["x"].gradient.array, 2)


def test_a_graph_goes_with_its_result():
    layer = nn.Linear(30, 30)
    with nbt.record():
        y = Cube.apply(3, layer(torch.ones(1, 30))).sum()
    from nbtensor.pytorch.seeing.nodes import RECORDED

    weight = weakref.ref(RECORDED.known(layer.weight))
    del y
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_model_view_has_the_heads_of_the_chosen_sample(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
    model = nn.Sequential(nn.Embedding(7, 8), layer, nn.Linear(8, 7))
    ids = torch.randint(7, (3, 3))
    view = nbt.show_graph(model, ids, labels=list("abcdefg"))
    layers = ModelView(view._explorer.snapshot, "abcdefg")
    view._explorer.snapshot.replay.cool()
    reply = layers.answer(layers.opening["state"] | {"sample": 2})
    weights = nbt.probe(model, ids)["1.self_attn"].attention[2, 0]
    assert all(f">{100 * w:.0f}<" in reply["panes"]["details"] for w in weights[weights > 0.1])
    assert "1.self_attn" in reply["panes"]["details"] and reply["batch"] == 3


def test_an_error_is_drawn_up_to_the_call_that_failed():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(5, 2))
    view = nbt.show_graph(model, np.ones((2, 3)))
    assert ops(view) == ["linear", "relu", "linear"] and "cannot be multiplied" in repr(view)


def test_find_nan_names_the_op_the_layer_and_the_line():
    class Log(nn.Module):
        def forward(self, x):
            return x.log()

    model = nn.Sequential(nn.Identity(), Log(), nn.Linear(2, 1))
    x = torch.tensor([[1.0, -1.0]], requires_grad=True)
    with nbt.record():
        loss = model(x).sum()
    fault = nbt.find_nan(loss)
    assert (fault.op, fault.place, fault.example) == ("log", "1 (Log)", "log(-1) = NaN")
    assert fault.source.text == "return x.log()"


def test_find_nan_in_the_backward_pass():
    x = torch.zeros(3, 3, requires_grad=True)
    with nbt.record():
        loss = x.sqrt().sum()
    loss.backward()
    assert (nbt.find_nan(loss).phase, nbt.find_nan(loss).op) == ("backward", "sqrt")


@pytest.mark.parametrize(
    "masked",
    [
        lambda x: x.masked_fill(torch.eye(3) > 0, -torch.inf),
        lambda x: x.masked_fill(torch.eye(3) > 0, value=-torch.inf),
        lambda x: x + torch.full((3, 3), -torch.inf).triu(1),
        lambda x: x + torch.ones(3, 3).tril().log(),
        lambda x: x.clone().fill_diagonal_(-torch.inf),
    ],
)
def test_a_mask_is_no_fault(masked):
    with nbt.record(keep=True):
        loss = masked(torch.zeros(3, 3, requires_grad=True)).softmax(1).sum()
    assert nbt.find_nan(loss) is None


def test_the_graph_magic(shell):
    def shown(cell):
        outcome = shell.run_cell(cell, store_history=True)
        outcome.raise_error()
        return outcome.result

    shown("%load_ext nbtensor\nimport torch\nw = torch.tensor(3., requires_grad=True); old = w * 5")
    view = shown("%%graph\nh = w * w\ny = h + 1\ny.backward()")
    assert repr(view).startswith("Graph of y = w × w + 1") and "gradient 6" in repr(view)
    assert ops(shown("%%graph\ntorch.arange(3.).exp()")) == ["exp"]
    with pytest.raises(UsageError, match="computed no tensor"):
        shown("%%graph\nz = 1")


def test_our_own_steps_still_compile_while_pytorch_is_loaded():
    layer = nbt.nn.Linear(2, 1)
    optimizer = nbt.optim.SGD(layer.parameters(), lr=0.1)

    @nbt.jit
    def step(x):
        with nbt.record():
            loss = layer(x).sum()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(3):
        step(nbt.ones((3, 2)))
    assert step.backend != "eager"

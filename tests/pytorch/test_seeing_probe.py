"""`probe` of a PyTorch model agrees with what hooks and PyTorch's own weights say."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import nbtensor as nbt

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")


def network(inplace=False):
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Linear(4, 6), nn.ReLU(inplace), nn.Dropout(0.3), nn.Linear(6, 6), nn.Identity(),
        nn.ELU(inplace=inplace), nn.Flatten(), nn.Linear(18, 2),
    )  # fmt: skip


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_each_layer_has_its_value_and_gradient(inplace, frozen):
    x, y = torch.randn(5, 3, 4), torch.tensor([0, 1, 1, 0, 1])
    plain, model = network(), network(inplace).requires_grad_(not frozen)
    inside = nbt.probe(model, x, loss=lambda out: F.cross_entropy(out, y))
    results = []
    for layer in plain:  # with the random numbers that the probe has put back
        results.append(x := layer(x))
    loss = F.cross_entropy(x, y)
    assert list(inside) == ["", *map(str, range(8))]
    for n, gradient in enumerate(torch.autograd.grad(loss, results)):
        assert_close((inside[str(n)].value, inside[str(n)].grad), (results[n], gradient))
    assert_close((inside.output, inside.loss), (x, loss))
    assert "Linear    (5, 3, 6)" in repr(inside)
    assert "text/html" in inside._repr_mimebundle_()  # although the random numbers have moved on


def test_replace_changes_what_follows():
    model, x = network().eval(), torch.randn(5, 3, 4)
    other = nbt.probe(model, -x)
    patched = nbt.probe(model, x, replace={"1": lambda h: other["1"].value.numpy()})
    assert_close(patched.output, other.output)
    assert patched["0"].grad is None and "text/html" in patched._repr_mimebundle_()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"replace": {"9": abs}}, ValueError, "has no layer '9'"),
        ({"replace": {"1": lambda h: h[0]}}, nbt.ShapeError, r"returned shape \(3, 6\)"),
        ({"loss": lambda out: out.argmax()}, nbt.GradientError, "has no gradient"),
        ({"loss": lambda out: out.sum().item()}, TypeError, "returned a float"),
        ({"labels": torch.ones(2)}, TypeError, "labels is a tensor"),
    ],
)
def test_bad_options_leave_no_hook(options, kind, words):
    model = network()
    with pytest.raises(kind, match=words):
        nbt.probe(model, torch.ones(5, 3, 4), **options)
    assert not any(layer._forward_hooks for layer in model.modules())
    assert not torch.overrides.has_torch_function((torch.ones(1),))


class Attention(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.qkv = way, nn.Linear(4, 12)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        later = torch.ones(5, 5).triu(1) > 0
        if self.way == "causal":
            return F.scaled_dot_product_attention(q, k, v, is_causal=True), v
        if self.way == "mask":
            return F.scaled_dot_product_attention(q, k, v, ~later, scale=0.1), v
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) if self.way == "einsum" else q @ k.mT
        return (scores / 2).masked_fill(later, -math.inf).softmax(-1) @ v, v


@pytest.mark.parametrize("way", ["causal", "mask", "einsum", "by hand"])
def test_the_attention_weights_give_the_result(way):
    inside = nbt.probe(nn.Sequential(Attention(way)), torch.randn(2, 3, 5, 4))
    (out, values), weights = inside["0"].value, inside["0"].attention
    assert weights.shape == (2, 3, 5, 5) and inside["0.qkv"].attention is None
    assert_close(weights @ values, out)


def test_the_heads_of_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x, padding = torch.randn(3, 5, 8), torch.arange(5).expand(3, 5) > 3
    weights = nbt.probe(layer, x, src_key_padding_mask=padding)["self_attn"].attention
    assert_close(weights, layer.self_attn(x, x, x, padding, average_attn_weights=False)[1])


def test_a_layer_that_runs_twice_and_one_that_returns_a_tuple():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.act = nn.LSTM(2, 3), nn.Tanh()

        def encode(self, x):
            return {"code": self.act(self.act(self.rnn(x)[0]))}

    inside = nbt.probe(Net().encode, torch.randn(4, 1, 2))
    first, second = inside["act"].calls
    assert_close(second.value, first.value.tanh())
    assert inside["rnn"].grad[0].shape == (4, 1, 3) and inside["rnn"].value[1][1].shape == (1, 1, 3)


def test_state_that_lies_deep_in_a_model_is_put_back():
    class Memory:
        def __init__(self):
            self.calls, self.total, self.counts = 0, torch.zeros(2), np.zeros(2)
            self.seen = {"rows": []}

    class Remembering(nn.Linear):
        def forward(self, x):
            self.memory.calls += 1
            self.memory.total += 1
            self.memory.counts += 1
            self.memory.seen["rows"].append(len(x))
            return super().forward(x)

    model, collected = Remembering(2, 2), []
    memory = model.memory = Memory()
    model.register_forward_hook(lambda *_: collected.append(1))
    nbt.probe(model, torch.ones(3, 2))
    assert (memory.calls, memory.seen) == (0, {"rows": []}) and collected == [1]
    assert not memory.total.any() and not memory.counts.any()

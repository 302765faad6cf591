"""A flat list of steps as a tree of layers."""

import copy
import operator
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.graph.scopes import Scope
from nbtensor.nn.graph_module import GraphModule, Step

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def model():
    """x + act(fc(x)) in a block, and then the same `act` and a head."""
    block = Scope("blocks.0", None, "Block")
    steps = [
        Step(nn.linear, ("x", "blocks.0.fc.weight"), "a", Scope("fc", block, "Linear")),
        Step(nbt.tanh, ("a",), "b", Scope("act", block, "Tanh")),
        Step(operator.add, ("x", "b"), "c", block),
        Step(nbt.sin, ("c",), "d", Scope("act", block, "Tanh")),
        Step(nn.linear, ("d", "head.weight"), "y", Scope("head", None, "Linear")),
    ]
    nbt.random.seed(0)
    shapes = {"blocks.0.fc.weight": (3, 3), "head.weight": (2, 3)}
    weights = {name: nn.Parameter(nbt.random.normal(shape=s)) for name, s in shapes.items()}
    return GraphModule(steps, {"x": "x"}, "y", weights)


def features(model):
    return np.sin(X + np.tanh(X @ model.blocks[0].fc.weight.numpy().T))


def test_it_computes_the_steps(model):
    right = features(model) @ model.head.weight.numpy().T
    for out in (model(X), model(x=X), model({"x": X}), pickle.loads(pickle.dumps(model))(X)):
        np.testing.assert_allclose(out.numpy(), right, atol=1e-6)
    assert list(model.state_dict()) == ["blocks.0.fc.weight", "head.weight"]
    with pytest.raises(TypeError, match=r"inputs are \['x'\], but it got 'z'"):
        model(z=X)


def test_its_layers_are_called(model):
    inside = nbt.probe(model, X)
    assert list(inside) == ["", "blocks.0", "blocks.0.fc", "blocks.0.act", "head"]
    assert inside["blocks.0"].kind == "Block" and len(inside["blocks.0.act"].calls) == 2
    np.testing.assert_allclose(inside["blocks.0"].value.numpy(), features(model), atol=1e-6)
    np.testing.assert_allclose(model.blocks[0](nbt.tensor(X)).numpy(), features(model), atol=1e-6)


def test_a_new_head_takes_the_old_ones_place_and_is_trained(model):
    before = copy.deepcopy(model)
    model.head = nn.Linear(3, 5)
    assert model(X).shape == (4, 5) and before(X).shape == (4, 2)
    data, optimizer = (X, np.arange(4)), optim.Adam(model.parameters(), lr=0.1)
    nbt.fit(model, data, loss=nn.cross_entropy, optimizer=optimizer, epochs=60, compile=True)
    assert model(X).argmax(1).tolist() == [0, 1, 2, 3]
    assert not nbt.allclose(model.blocks[0].fc.weight, before.blocks[0].fc.weight)


def test_a_weight_from_outside_a_layer_is_tied_and_a_methods_name_is_left_alone():
    steps = [Step(operator.mul, ("x", "train.w"), "y", Scope("to", None))]
    model = GraphModule(steps, {"x": "x"}, {"y": "y"}, {"train.w": nn.Parameter([2.0])})
    assert model.to_1.w is model.train_1.w and len(model.train().parameters()) == 1
    assert model(nbt.ones(1))["y"].tolist() == [2]

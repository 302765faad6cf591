"""What a module holds, and how it is saved, moved, frozen and pinned."""

import copy
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.graph.errors import FailedModule

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def net():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 2))


def values(module):
    return {name: x.tolist() for name, x in module.state_dict().items()}


def step(model, optimizer):
    with nbt.record():
        loss = (model(X) ** 2).mean()
    loss.backward()
    optimizer.step()


def test_a_parameter_is_a_copy_with_no_past():
    source = nbt.ones(2)
    source.attach_grad()
    with nbt.record():
        p = nn.Parameter(source * 2)
        (p * p).sum().backward()
    assert (p.grad.tolist(), source.grad) == ([4, 4], None)


def test_members_are_found_in_attributes_lists_and_dicts():
    model = nn.Module()
    model.scale, model.constant = nn.Parameter([1.0]), nbt.ones(1)
    model.blocks = [nn.Linear(1, 1, bias=False), {"gate": (nn.PReLU(),)}]
    model.blocks[0].owner = model
    names = ["scale", "blocks.0.weight", "blocks.1.gate.0.weight"]
    assert [name for name, _ in model.named_parameters()] == list(model.state_dict()) == names
    assert len(model.modules()) == 3


def test_a_module_without_forward_says_so():
    with pytest.raises(NotImplementedError, match="ModuleList must define forward"):
        nn.ModuleList()(X)


def test_a_shared_weight_is_listed_once_and_stepped_once():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    second.weight = nn.init.constant_(first.weight, 3)
    model = nn.Sequential(first, second)
    assert len(model.parameters()) == 1
    assert list(model.state_dict()) == ["0.weight", "1.weight"]
    optimizer = optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
    with nbt.record():
        model([1.0]).backward()
    optimizer.step()
    assert (first.weight.grad.item(), first.weight.item()) == (6, pytest.approx(2.4))


def test_sequential_indexes_slices_and_takes_functions():
    model = nn.Sequential(nn.Linear(3, 2), nbt.tanh).append(nn.Identity())
    assert (len(model), model[1], len(model[:2])) == (3, nbt.tanh, 2)
    model[-1] = nn.ReLU()
    expected = np.tanh(X @ model[0].weight.numpy().T + model[0].bias.numpy()).clip(0)
    np.testing.assert_allclose(model(X).numpy(), expected, atol=1e-6)
    with pytest.raises(IndexError, match="no layer 7"):
        model[7] = nn.ReLU()


@pytest.mark.parametrize("layer", [nn.ReLU, [nn.ReLU()], 3])
def test_sequential_refuses_what_is_not_a_layer(layer):
    with pytest.raises(TypeError, match="brackets"):
        nn.Sequential(layer)


def test_module_list_and_dict_give_pytorchs_keys():
    model = nn.ModuleDict({"body": nn.ModuleList(nn.PReLU() for _ in range(2))})
    model["head"] = nn.PReLU()
    assert list(model.state_dict()) == ["body.0.weight", "body.1.weight", "head.weight"]
    assert "head" in model
    assert model["body"][1:][0] is model["body"][-1]
    del model["body"]
    assert (list(model), len(model), model.values()) == (["head"], 1, [model["head"]])
    for name in ("train", "a.b", 0):
        with pytest.raises(KeyError, match="cannot name"):
            model[name] = nn.ReLU()


def test_state_dict_is_a_snapshot_that_loads_in_place():
    model, other = net(), net()
    state, before, weight = model.state_dict(), values(model), other[0].weight
    step(model, optim.SGD(model.parameters(), lr=1))
    other.load_state_dict(state)
    assert values(other) == before != values(model)
    assert other[0].weight is weight


def test_a_state_that_does_not_fit_changes_nothing():
    model = net()
    before, state = values(model), net().state_dict()
    state |= {"3.weight": np.zeros((2, 4)), "extra": 1.0}
    del state["0.bias"]
    with pytest.raises(nbt.ShapeError, match=r"0.bias is missing; extra is not.*\(2, 4\)"):
        model.load_state_dict(state)
    assert values(model) == before
    del state["3.weight"]
    model.load_state_dict(state, strict=False)
    assert values(model)["0.weight"] == state["0.weight"].tolist()
    assert values(model)["0.bias"] == before["0.bias"]


def test_buffers_are_state_but_not_parameters():
    model = nn.Module()
    model.register_buffer("count", nbt.zeros(1))
    model.register_buffer("table", [1.0], persistent=False)
    model.count = model.count + 1
    assert (values(model), model.parameters(), len(model.buffers())) == ({"count": [1]}, [], 2)
    assert model.to(nbt.float64).table.dtype == nbt.float64


def test_to_converts_in_place_and_the_optimiser_carries_on():
    models = [net()]
    models.append(copy.deepcopy(models[0]))
    for model, dtype in zip(models, ["float32", "float64"], strict=True):
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        step(model, optimizer)
        assert model.to(nbt.cpu(), dtype) is model
        step(model, optimizer)
        assert {str(x.dtype) for x in model.state_dict().values()} == {dtype, "int64"}
        assert optimizer.state_dict()["state.0.0"].dtype == dtype
    np.testing.assert_allclose(*(model[0].weight.numpy() for model in models), 1e-4)


def test_to_refuses_integers_and_names_of_devices():
    with pytest.raises(nbt.DTypeError, match="int32"):
        net().to(nbt.int32)
    with pytest.raises(nbt.DeviceError, match=r"nbt.gpu\(0\)"):
        net().to("cuda")


def test_frozen_parameters_stay_still_until_they_are_thawed():
    model = net()
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    step(model, optimizer)
    model[0].requires_grad_(False)
    frozen, live = values(model[0]), values(model[3])
    step(model, optimizer)
    assert values(model[0]) == frozen
    assert values(model[3]) != live
    assert (model[0].weight.grad, model[0].weight.requires_grad) == (None, False)
    assert not copy.deepcopy(model).to("float64")[0].weight.requires_grad
    model[0].weight.requires_grad = True
    step(model, optimizer)
    assert values(model[0])["weight"] != frozen["weight"]
    assert values(model[0])["bias"] == frozen["bias"]


def test_apply_visits_children_first_and_each_once():
    inner, seen = nn.ReLU(), []
    model = nn.Sequential(inner, nn.Sequential(inner))
    assert model.apply(seen.append) is model
    assert seen == [inner, model[1], model]


def test_a_pickled_model_is_the_same_model():
    model = nn.Sequential(net(), nn.GRU(2, 2)).eval()
    twin = pickle.loads(pickle.dumps(model))
    assert twin(X)[0].tolist() == model(X)[0].tolist()
    assert all(p.requires_grad for p in twin.parameters())


def drops(module):
    return bool((module(nbt.ones(100)) == 0).any())


def test_training_mode_follows_record_unless_pinned():
    model = nn.Sequential(nn.Dropout())
    assert not drops(model)
    with nbt.record():
        assert drops(model)
        assert not drops(model.eval())
        assert nbt.is_training()
        assert drops(model.train(None))
    with nbt.record(train=False):
        assert not drops(model)
    assert drops(model.train())
    assert model[0].training
    model[0].eval()
    assert not drops(model)


def test_a_model_prints_its_layers_and_unusual_settings():
    model = nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2),
        nn.MaxPool2d(2),
        nn.Sequential(nn.LSTM(3, 4, bias=False, batch_first=True), nn.LayerNorm(4)),
        nn.CrossEntropyLoss([1.0, 2.0], label_smoothing=0.1),
    )
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): Conv2d(1, 6, 5, padding=2)",
        "  (1): MaxPool2d(2)",
        "  (2): Sequential(",
        "    (0): LSTM(3, 4, bias=False, batch_first=True)",
        "    (1): LayerNorm(4)",
        "  )",
        "  (3): CrossEntropyLoss(label_smoothing=0.1)",
        ")",
    ]


def test_an_error_carries_the_modules_that_it_came_out_of_but_is_pickled_without():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(2, 3))), nbt.zeros((1, 4))
    with pytest.raises(nbt.ShapeError) as caught:
        model(x)
    calls = FailedModule.of(caught.value)
    assert [call.module for call in calls] == model.modules()
    assert all(call.input is x for call in calls)
    assert FailedModule.of(pickle.loads(pickle.dumps(caught.value))) == []


def test_sequential_calls_a_subclass_of_a_built_in_layer_as_usual():
    class Doubled(nn.Identity):
        def __call__(self, x):
            return 2 * super().__call__(x)

    assert nn.Sequential(Doubled())(1) == 2

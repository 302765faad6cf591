"""Hooks, `get_submodule`, `retain_grad`, and the one path that each layer has."""

import copy

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.graph.scopes import SCOPE
from nbtensor.graph.source import user_calls


def network():
    nbt.random.seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


X = nbt.tensor([[1.0, 2.0], [-1.0, 0.5]])


def test_hooks_run_in_order_and_may_replace_what_they_see():
    net, order = network(), []
    expected = net[2](2 * nbt.tanh(-net[0](X)) + 1)
    before = dict(vars(net[1]))
    handles = [
        net[1].register_forward_hook(lambda layer, args, out: out + 1),
        net[1].register_forward_hook(lambda layer, args, out: out * 2, prepend=True),
        net[1].register_forward_pre_hook(lambda layer, args: -args[0]),
        net.register_forward_hook(lambda layer, args, out: order.append((layer, args[0]))),
    ]
    assert np.array_equal(net(X), expected)
    assert order[0][0] is net and order[0][1] is X
    for handle in handles * 2:
        handle.remove()
    assert np.array_equal(net(X), network()(X)) and vars(net[1]) == before


def test_hooks_see_and_change_keywords():
    class Scale(nn.Module):
        def forward(self, x, by=1):
            return x * by

    layer, seen = Scale(), []
    layer.register_forward_hook(lambda m, args, kw, out: seen.append(kw), with_kwargs=True)
    with layer.register_forward_pre_hook(lambda m, a, kw: (a, {"by": 3}), with_kwargs=True):
        assert layer(2, by=5) == 6
    assert layer(2, by=5) == 10 and seen == [{"by": 3}, {"by": 5}]
    layer.register_forward_pre_hook(lambda m, a, kw: a, with_kwargs=True)
    with pytest.raises(TypeError, match=r"return \(args, kwargs\)"):
        layer(2)
    with pytest.raises(TypeError, match="Pass a function"):
        layer.register_forward_hook(3)


def test_a_hook_may_remove_itself_and_a_copy_has_its_own():
    net, seen = network(), []
    net.handle = net[0].register_forward_hook(lambda *_: seen.append(net.handle.remove()))
    twin = copy.deepcopy(net)
    twin.handle.remove()
    twin(X)
    assert not seen
    net(X), net(X)
    assert len(seen) == 1


def test_compiled_code_follows_hooks_as_they_come_and_go():
    net, seen, scale = network(), [], [2.0]
    compiled = nbt.jit(net)

    def check():
        for _ in range(3):
            assert np.allclose(compiled(X), net(X), atol=1e-6)

    check()
    with net[1].register_forward_hook(lambda layer, args, out: out * scale[0]):
        check()
        scale[0] = -1.0
        check()
    check()
    with net[1].register_forward_hook(lambda layer, args, out: seen.append(out)):
        check()
    assert len(seen) == 6 and all(out.numpy().shape == (2, 3) for out in seen)


@pytest.mark.parametrize("keeps", ["a count", "the latest"])
def test_fit_calls_a_hook_at_every_step(keeps):
    net, seen = network(), {"calls": 0}

    def hook(layer, args, out):
        if keeps == "the latest":
            seen["out"] = out
        else:
            seen["calls"] += layer.training

    net[0].register_forward_hook(hook)
    data = X.numpy(), np.ones((2, 1), np.float32)
    nbt.fit(net, data, loss=nn.mse_loss, optimizer=optim.SGD(net.parameters(), 0.1), epochs=40)
    assert seen["out"].numpy().shape == (2, 3) if keeps == "the latest" else seen["calls"] == 40


def test_an_op_in_a_hook_has_the_line_of_the_hook():
    net = network()
    net[2].register_forward_hook(lambda layer, args, out: nbt.exp(out))
    with nbt.record():
        assert user_calls(net(X)._node().calls)[0].code.co_name == "<lambda>"


def test_retain_grad_fills_in_a_results_gradient():
    net = network()
    with nbt.record():
        hidden = net[:2](X)
        out = net[2](hidden)
        hidden.retain_grad()
    out.backward()
    assert np.allclose(hidden.grad, np.tile(net[2].weight.numpy(), (2, 1)))
    assert net[0].weight.grad is not None
    with pytest.raises(nbt.GradientError, match="attach_grad"):
        net(X).retain_grad()


@pytest.mark.parametrize("wrap", [lambda f: f, nbt.jit], ids=["eager", "jit"])
def test_after_a_write_a_retained_gradient_is_that_of_the_new_value(wrap):
    x = nbt.tensor([1.0, 2.0])
    x.attach_grad()

    def gradient():
        with nbt.record():
            hidden = x * 2
            hidden.retain_grad()
            hidden *= 3
            hidden[0] = 1
            loss = (hidden**2).sum()
        loss.backward()
        return hidden.grad

    assert wrap(gradient)().tolist() == [2, 24] and x.grad.tolist() == [0, 144]


def test_a_retained_view_is_written_to_only_if_no_other_tensor_would_miss_it():
    x = nbt.tensor([1.0, 2.0])
    x.attach_grad()
    with nbt.record():
        whole = x * 2
        part, alone = whole[:1], (x * 2).reshape(2, 1)
        part.retain_grad(), alone.retain_grad()
        alone *= 3
        with pytest.raises(nbt.GradientError, match="cannot be written to"):
            part *= 3
    alone.backward()
    assert alone.grad.tolist() == [[1], [1]] and x.grad.tolist() == [6, 6]


def test_a_retained_gradient_may_be_nan():
    with nbt.record():
        hidden = network()(X)
        hidden.retain_grad()
        loss = (hidden * np.nan).sum()
    loss.backward()
    assert np.isnan(hidden.grad).all()


class Spy(nn.Module):
    def forward(self, seen):
        seen.append((self, SCOPE.get().layer_path, SCOPE.get().layer[0]))
        return seen


class Calls(nn.Module):
    def forward(self, seen, other):
        with nbt.scope("named"):
            return other(seen)


class Maze(nn.Module):
    def __init__(self):
        self.blocks = nn.ModuleList([nn.ModuleList([Spy(), nn.Sequential(Spy(), Spy())])])
        self.heads = nn.ModuleDict({"a": nn.ModuleDict({"b": Spy()})})
        self.plain = {"x": [Spy()]}
        self.chain = nn.Sequential(Spy(), Spy())
        self.calls, self.last = Calls(), Spy()

    def forward(self, seen):
        self.blocks[0][0](seen), self.blocks[0][1](seen), self.blocks[0][1][1](seen)
        self.heads["a"]["b"](seen), self.plain["x"][0](seen), self.chain[1:](seen)
        return self.calls(seen, self.last)


def test_a_layers_path_is_its_state_dict_prefix_however_it_is_reached():
    model = Maze()
    seen = model([])
    paths = ["blocks.0.0", "blocks.0.1.0", "blocks.0.1.1", "blocks.0.1.1", "heads.a.b"]
    assert [path for _, path, _ in seen] == [*paths, "plain.x.0", "chain.1", "last"]
    assert all(model.get_submodule(path) is layer and path == at for layer, path, at in seen)


def test_a_layer_that_the_model_does_not_hold_has_no_path():
    class Makes(nn.Module):
        def forward(self, seen):
            return nn.Sequential(Spy())(seen)

    assert nn.Sequential(Makes())([])[0][1:] == (None, "0")


def test_get_submodule_suggests_a_path():
    model = Maze()
    assert model.get_submodule("") is model
    with pytest.raises(AttributeError, match=r"no layer 'head\.a'.*'heads\.a'"):
        model.get_submodule("head.a")

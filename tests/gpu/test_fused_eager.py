"""Eager ops as generated kernels. On hardware, every other test runs them too."""

import numpy as np
import pytest
from on_both import assert_as_on_cpu, assert_close
from test_gpu_networks import X, Y, small_model, weights

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compiler import eager

RNG = np.random.default_rng(0)
on_the_stand_in = pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)


def with_gradients(function):
    def both(*tensors):
        floats = [x for x in tensors if x.dtype.kind == "f"]
        for x in floats:
            x.attach_grad()
        with nbt.record():
            y = function(*tensors)
        y.backward(y.detach())
        return y, *(x.grad for x in floats)

    return both


def test_operands_are_read_where_they_lie(fused):
    def function(x):
        views = (x.mT, x[::-1, ::2], nbt.broadcast_to(x[0], (2, 4, 5)))
        return [nn.gelu(view) for view in views] + [nn.linear(x.swapaxes(0, 1), x[0])]

    assert_as_on_cpu(fused, function, RNG.normal(size=(3, 4, 5)), tolerance=1e-9)


def test_gradients_that_are_handed_on_stay_apart(fused):
    function = with_gradients(lambda x, y, bias: x * 2.5 + (x + bias) + (y + bias))
    assert_as_on_cpu(fused, function, *RNG.normal(size=(2, 30, 4)), RNG.normal(size=4))


def test_a_padded_convolution_and_its_gradients(fused):
    function = with_gradients(lambda x, w: nn.conv2d(x, w, padding=(2, 1), stride=(1, 2)))
    assert_as_on_cpu(fused, function, RNG.normal(size=(2, 3, 5, 6)), RNG.normal(size=(4, 3, 3, 3)))


def test_batch_norm_and_its_running_statistics(fused):
    def function(x, mean, variance):
        return nn.batch_norm(x, mean, variance, training=True, momentum=0.3)

    assert_as_on_cpu(fused, function, RNG.normal(size=(6, 3)), np.zeros(3), np.ones(3))


def test_a_scan_with_one_result_still_gives_a_tuple(fused):
    def second_derivative(xs):
        last = nbt.jit(lambda xs: nbt.scan(lambda h, x: (nbt.tanh(h + x), None), xs[0], xs)[0])
        return nbt.grad(lambda xs: nbt.grad(lambda xs: last(xs).sum())(xs).sum())(xs)

    assert_as_on_cpu(fused, second_derivative, RNG.normal(size=(3, 2)))


def steps(device, count=2, **settings):
    model = small_model(device)
    optimizer = optim.AdamW(model.parameters(), 0.05, **settings)
    x, y = (nbt.tensor(array, device=device) for array in (X, Y))
    for _ in range(count):
        with nbt.record():
            loss = nn.cross_entropy(model(x), y)
        loss.backward()
        yield model, optimizer


def test_training_follows_a_changing_rate(fused):
    def trained(device):
        for model, optimizer in steps(device, 3, clip_norm=0.1, schedule=optim.CosineDecay(4)):  # noqa: B007
            optimizer.step()
        return weights(model)

    assert_close(trained(fused), trained(nbt.cpu()), 1e-4)


def test_a_gradient_may_be_the_memory_of_a_parameter(fused):
    def step(x):
        x.attach_grad()
        x.grad = x.T
        optim.SGD([x], 0.5).step()
        return x

    assert_as_on_cpu(fused, step, RNG.normal(size=(3, 3)))


@on_the_stand_in
def test_all_the_parameters_are_updated_in_a_few_launches(fused, stand_in):
    for _, optimizer in steps(fused):
        before = stand_in.launches
        optimizer.step()
        assert stand_in.launches - before <= 4


@on_the_stand_in
def test_several_checks_take_one_wait(fused, stand_in):
    table, ids = nn.Embedding(5, 5).to(fused), nbt.tensor([1, 4, 2], device=fused)
    before = stand_in.waits
    with nbt.record():
        loss = nn.cross_entropy(table(ids), ids)
    loss.backward()
    assert stand_in.waits - before == 1


@pytest.mark.parametrize("then", ["nothing", "item", "backward", "write"])
def test_a_wrong_id_is_raised_before_anything_sees_the_result(fused, then):
    table, ids = nn.Embedding(5, 5).to(fused), nbt.tensor([1, 5, 2], device=fused)
    kept, seen = nbt.zeros((), device=fused), []
    uses = {"item": nbt.Tensor.item, "backward": nbt.Tensor.backward}
    uses["write"] = lambda y: kept.__setitem__(..., y)
    with pytest.raises(IndexError, match="the id 5 is not one"), nbt.record():
        y = table(ids).sum()
        if then in uses:
            seen.append(uses[then](y))
    assert not seen and table.weight.grad is None and kept.item() == 0
    with pytest.raises(IndexError, match="the id 5 is not one"):
        table(ids)


def test_a_wrong_id_is_raised_before_a_jitted_function_writes(fused):
    table, ids = nn.Embedding(5, 5).to(fused), nbt.tensor([1, 5, 2], device=fused)
    total = nbt.zeros((), device=fused)
    add = nbt.jit(lambda y: total.__iadd__(y.sum()) + 0, strict=True)
    with nbt.record():
        add(nbt.zeros((3, 5), device=fused))
    with pytest.raises(IndexError, match="the id 5 is not one"), nbt.record():
        add(table(ids).detach())
    assert total.item() == 0


@on_the_stand_in
def test_shapes_that_keep_changing_are_left_to_cupy(fused, monkeypatch):
    monkeypatch.setattr(eager, "_made", type(eager._made)())
    monkeypatch.setattr(eager, "_AT_ONCE", 2)
    for length in (3, 4, 5, 6):
        nn.silu(nbt.ones(length, device=fused))
    assert eager._made.total() == 2
    for _ in range(eager._PATIENCE):
        nn.silu(nbt.ones(6, device=fused))
    assert eager._made.total() == 3

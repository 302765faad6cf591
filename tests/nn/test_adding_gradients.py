"""Backward passes add up after `zero_grad()`, and a loop that loses them is refused."""

import gc
import weakref

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim


def pass_back(params, factor, **options):
    with nbt.record():
        loss = sum(p.sum() for p in params) * factor
    loss.backward(**options)


def eagerly(function):
    return function


def compiled(function):
    return nbt.jit(function, strict=True)


@pytest.fixture(params=[eagerly, compiled])
def run(request):
    return request.param


@pytest.fixture
def layer():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight[...] = 0
    return layer


@pytest.mark.parametrize("who", ["optimiser", "module", "tensor"])
@pytest.mark.parametrize("whole", [False, True], ids=["each pass", "whole step"])
def test_passes_add_up_from_zero_grad_to_the_step(run, whole, who, layer):
    p = layer.weight
    optimizer = optim.SGD([p], lr=1.0)
    one_pass = (eagerly if whole else run)(lambda x: pass_back([p], x))

    def step():
        if who == "tensor":
            p.grad = None
        else:
            (layer if who == "module" else optimizer).zero_grad()
        for x in (1.0, 10.0, 100.0):
            one_pass(nbt.tensor(x))
        optimizer.step()

    step = run(step) if whole else step
    for _ in range(4):
        step()
    assert p.item() == -444
    one_pass(nbt.tensor(5.0))
    one_pass(nbt.tensor(7.0))
    assert p.grad.item() == 7


def test_compiled_code_notices_zero_grad_on_an_argument():
    p, one_pass = nn.Parameter(0.0), compiled(lambda p: pass_back([p], 2))
    one_pass(p), one_pass(p)
    assert p.grad.item() == 2
    p.grad = None
    one_pass(p), one_pass(p), one_pass(p)
    assert p.grad.item() == 6


def test_a_step_ends_the_sum_of_a_parameter_that_got_no_gradient(run):
    a, b = nn.Parameter(0.0), nn.Parameter(0.0)
    optimizer = optim.SGD([a, b], lr=1.0)
    optimizer.zero_grad()
    pass_back([a], 1)
    run(optimizer.step)()
    pass_back([b], 2), pass_back([b], 3)
    assert (a.item(), b.grad.item()) == (-1, 3)


def test_the_sum_outlasts_clipping_freezing_and_converting(layer):
    layer.zero_grad()
    layer.requires_grad_(False).requires_grad_(True)
    pass_back([layer.weight], 5)
    optim.clip_grad_value_(layer.parameters(), 2)
    layer.to("float64")
    pass_back([layer.weight], 10)
    assert (layer.weight.grad.item(), layer.weight.grad.dtype) == (12, nbt.float64)


@pytest.mark.parametrize("style", ["eager", "passes", "arguments", "update", "whole"])
def test_losing_a_gradient_at_step_after_step_is_refused(style):
    p = nn.Parameter(0.0)
    optimizer = optim.SGD([p], lr=1.0)
    captured = (compiled if style == "passes" else eagerly)(lambda: pass_back([p], 1))
    given = compiled(lambda p: pass_back([p], 1))
    update = (compiled if style == "update" else eagerly)(optimizer.step)

    def step():
        for _ in range(2):
            given(p) if style == "arguments" else captured()
        update()

    step = nbt.jit(step) if style == "whole" else step
    step(), step()
    with pytest.raises(nbt.GradientError, match=r"accumulate=True"):
        step()
    assert (p.item(), optimizer.steps) == (-2, 2)
    for _ in range(4):  # once the loop is mended, it runs
        captured()
        update()
    assert p.item() == -6


@pytest.mark.parametrize("whole", [False, True], ids=["each half", "whole step"])
def test_a_gan_may_overwrite_what_the_other_loss_left(run, whole):
    g, d = nn.Parameter(0.0), nn.Parameter(0.0)

    def half(own, factor):
        optimizer = optim.SGD([own], lr=1.0)
        return (eagerly if whole else run)(lambda: (pass_back([g, d], factor), optimizer.step()))

    halves = half(d, 1), half(g, 10)
    step = (run if whole else eagerly)(lambda: [each() for each in halves])
    for _ in range(5):
        step()
    assert (d.item(), g.item()) == (-5, -50)


@pytest.mark.parametrize("between", ["read", "read the input's", "zero_grad"])
def test_a_pass_that_is_read_or_cleared_is_not_lost(run, between):
    p, x = nn.Parameter(0.0), nn.Parameter(0.0)
    optimizer = optim.SGD([p], lr=1.0)

    @run
    def step():
        pass_back([p, x], 10)
        seen = optimizer.zero_grad() if between == "zero_grad" else None
        seen = {"read": p, "read the input's": x}[between].grad + 0 if "read" in between else seen
        pass_back([p], 1)
        optimizer.step()
        return seen

    for _ in range(5):
        step()
    assert p.item() == -5


def test_a_stray_pass_now_and_then_is_allowed(run):
    p = nn.Parameter(0.0)
    optimizer = optim.SGD([p], lr=1.0)
    step = run(lambda: (pass_back([p], 1), optimizer.step()))
    for _ in range(4):
        pass_back([p], 10)
        step(), step()
    assert p.item() == -8


def test_an_unused_gradient_keeps_no_tensor_alive():
    p = nn.Parameter(0.0)
    pass_back([p], 1), pass_back([p], 1)
    cell = weakref.ref(p._storage)
    del p
    gc.collect()
    assert cell() is None


@pytest.mark.parametrize("compile", [False, "auto"])
def test_fit_follows_the_same_rules(compile, layer):
    data = np.ones((4, 1), np.float32), np.ones((4, 1), np.float32)
    optimizer = optim.SGD(layer.parameters(), lr=1.0)

    def fit(clears):
        def loss(output, _):
            if clears:
                layer.zero_grad()
            pass_back([layer.weight], 10)
            return output.sum()

        options = {"batch_size": 1, "epochs": 1, "compile": compile}
        return nbt.fit(layer, data, loss=loss, optimizer=optimizer, **options)

    optimizer.zero_grad()
    assert (fit(True).backend == "eager") is (compile is False)
    assert layer.weight.item() == -44
    with pytest.raises(nbt.GradientError, match="accumulate=True"):
        fit(False)

"""The corners of L-BFGS. tests/nn compares its steps with PyTorch's."""

import math

import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn, optim


def valley(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def start(dtype="float64", **settings):
    x = nn.Parameter(nbt.tensor([-1.2, 1, 0.5], dtype))
    return x, optim.LBFGS([x], **settings)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("style", ["plain", "pytorch", "compiled"])
def test_it_finds_the_bottom_of_rosenbrocks_valley(style, dtype):
    x, optimizer = start(dtype)

    def with_backward():
        optimizer.zero_grad()
        loss = valley(x)
        loss.backward()
        return loss

    def plain():
        return valley(x)

    closure = {"plain": plain, "pytorch": with_backward, "compiled": nbt.jit(plain)}[style]
    losses = [optimizer.step(closure).item() for _ in range(5)]
    assert losses[0] == pytest.approx(49.2) and losses == sorted(losses, reverse=True)
    assert_allclose(x, 1, 1e-3)
    assert optimizer.steps == 5 and x.dtype == dtype


def test_the_search_backs_away_from_a_loss_that_is_not_finite():
    x = nn.Parameter([3.0])
    optim.LBFGS([x], lr=1000).step(lambda: (x - x.log()).sum())
    assert x.item() == pytest.approx(1, 1e-3)


def test_a_gradient_that_is_not_finite_shows_in_the_parameters():
    x = nn.Parameter([0.0])
    optim.LBFGS([x]).step(lambda: x.sqrt().sum())
    assert math.isnan(x.item())


def test_it_goes_on_from_a_saved_state_exactly(tmp_path):
    (x, first), (y, second) = start(max_iter=4, history_size=3), start()
    first.step(lambda: valley(x))
    nbt.save(first.state_dict(), tmp_path / "state.safetensors")
    y[...] = x
    second.load_state_dict(nbt.load(tmp_path / "state.safetensors"))
    first.step(lambda: valley(x))
    second.step(lambda: valley(y))
    assert x.tolist() == y.tolist() and (second.steps, second.history_size) == (2, 3)


def test_an_error_in_a_try_leaves_the_last_accepted_point():
    (x, optimizer), (y, twin) = start(), start(max_iter=1)
    calls = []
    twin.step(lambda: calls.append(0) or valley(y))

    def closure():
        if not calls:
            raise KeyboardInterrupt
        calls.pop()
        return valley(x)

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure)
    assert x.tolist() == y.tolist()


def test_each_call_in_a_step_draws_the_same_numbers():
    x, optimizer = start()
    draws = []

    def closure():
        draws.append(nbt.random.normal().item())
        return ((x - draws[-1]) ** 2).sum()

    for count in (1, 2):
        optimizer.step(closure)
        assert len(set(draws)) == count < len(draws)
        assert_allclose(x, draws[-1])


def test_frozen_and_unused_parameters_stay():
    x, frozen, unused = (nn.Parameter([2.0, 3.0]) for _ in range(3))
    optimizer = optim.LBFGS([frozen, x, unused], max_iter=3)
    optimizer.step(lambda: valley(x * frozen))
    before = frozen.requires_grad_(False).tolist()
    optimizer.step(lambda: valley(x * frozen))
    assert frozen.tolist() == before != unused.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: optim.LBFGS([x]).step(x), TypeError, r"step\(lambda: "),
        (lambda x: optim.LBFGS([x]).step(lambda: 1.0), TypeError, "returned 1.0"),
        (lambda x: optim.LBFGS([x]).step(lambda: x * x), nbt.ShapeError, r"shape \(2,\)"),
        (lambda x: optim.LBFGS([x], history_size=0), ValueError, "history_size is 0"),
        (lambda x: optim.LBFGS([x], line_search_fn="armijo"), ValueError, "'armijo'"),
        (lambda x: optim.LBFGS([{"params": x}, {"params": []}]), ValueError, "one group"),
        (lambda x: optim.LBFGS([x, start()[0]]), ValueError, "float32 on cpu and float64"),
        (lambda x: optim.LBFGS([x]).minimize(x), TypeError, "static graph"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(nn.Parameter([1.0, 2.0]))


def test_a_whole_step_is_not_compiled():
    x, optimizer = start()
    with pytest.raises(nbt.CompileError, match="compile its closure"):
        nbt.jit(lambda: optimizer.step(lambda: valley(x)), strict=True)()

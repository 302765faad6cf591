"""The corners of PlateauDecay. tests/nn compares its rates with PyTorch's."""

import pytest

import nbtensor as nbt
from nbtensor import nn, optim


def made(schedule):
    return optim.SGD([nn.Parameter([1.0])], lr=1, schedule=schedule)


def rates(optimizer, scores):
    return [optimizer.observe(score) or optimizer.lr for score in scores]


def test_each_optimiser_remembers_for_itself_and_saves_it():
    schedule = optim.PlateauDecay(2, 0.5)
    first, second, third = made(schedule), made(schedule), made(None)
    fresh = first.state_dict()
    assert rates(first, [1, 2, nbt.tensor(2.0)]) == [1, 1, 1]
    third.load_state_dict(first.state_dict())
    assert rates(first, [2]) == rates(third, [2]) == [0.5] and rates(second, [2]) == [1]
    first.load_state_dict(fresh)
    assert rates(first, [5, 4, 3, 2]) == [1] * 4


def test_a_negative_score_has_to_improve_too():
    assert rates(made(optim.PlateauDecay(0, 0.5, threshold=0.1)), [-10, -10.5, -12]) == [
        1,
        0.5,
        0.5,
    ]


def test_it_follows_a_warm_up_and_compiled_code_follows_it():
    optimizer = made(optim.Warmup(2, then=optim.PlateauDecay(0, 0.5)))
    (x,) = optimizer.params

    @nbt.jit(strict=True)
    def step():
        with nbt.record():
            loss = x.sum()
        loss.backward()
        optimizer.step()

    variants = set()
    for _ in range(4):
        step()
        optimizer.observe(1.0)
        variants.add(id(step._latest))
    assert x.item() == 1 - 0.5 - 1 - 0.5 - 0.25 and len(variants) == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: made(None).observe(1), ValueError, "schedule=optim.PlateauDecay"),
        (lambda: optim.PlateauDecay(made(None)), TypeError, "schedule=optim.PlateauDecay"),
        (lambda: optim.PlateauDecay(-1), ValueError, "patience is -1"),
        (lambda: optim.PlateauDecay(gamma=2), ValueError, "gamma is 2"),
        (lambda: optim.PlateauDecay(mode="best"), ValueError, "'best'"),
        (lambda: made(optim.PlateauDecay()).observe(nbt.ones(2)), nbt.ShapeError, "one element"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()

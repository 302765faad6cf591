"""`restoring` puts back tensors, gradients, random states and state in Python."""

import random
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.capture.undo import back_up, global_generators, restoring, tensors_and_generators


@dataclass(frozen=True)
class Frozen:
    k: int


@pytest.mark.parametrize(
    ("thing", "change"),
    [
        ([1], "x.append(2)"),
        (deque([1], 1), "x.append(2)"),
        (Counter(a=1), "x.update('ab')"),
        ({"a": 1, "b": 2}, "x['a'] = x.pop('a')"),
        (np.zeros(4)[::2], "x[1] = -0.0"),
        (Frozen(1), "vars(x).update(k=2, new=3)"),
        (nbt.asarray([1, np.nan, 3])[1:], "x[1] = 5"),
        (nbt.asarray(np.ones(2)), "x._data[0] = 5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_is_noticed_and_undone(thing, change):
    before, backup = repr(thing), back_up(thing)
    assert not backup.has_changed()
    with restoring([backup]):
        exec(change, {"x": thing})
        assert backup.has_changed()
    assert repr(thing) == before and not backup.has_changed()


def test_only_on_error():
    items = []
    with restoring([items], only_on_error=True):
        items.append(1)
    with pytest.raises(KeyboardInterrupt), restoring([items], only_on_error=True):
        items.append(2)
        raise KeyboardInterrupt
    assert items == [1]


def test_a_training_pass_can_be_repeated_exactly():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
    rng, results = np.random.default_rng(0), []

    def step():
        x = nbt.asarray(rng.normal(size=(8, 2)) + random.random() + np.random.rand(), nbt.float32)
        with nbt.record():
            loss = (model(x) ** 3).sum()
        loss.backward()
        return model[0].weight.grad.tolist(), model[1].running_mean.tolist()

    for _ in range(2):
        with restoring([*tensors_and_generators(step), *global_generators()]):
            results.append(step())
    assert results[0] == results[1] == step() != step()


def test_a_gradient_and_a_conversion_are_undone():
    layer = nn.Linear(2, 2)
    with restoring(layer.parameters()):
        with nbt.record():
            loss = layer.to(nbt.float64)(nbt.ones((1, 2))).sum()
        loss.backward()
    assert (layer.weight.dtype, layer.weight.grad) == (nbt.float32, None)

"""The quick ways of taking an eager step give what the rule gives on tensors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor import nn, optim

RULES = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "schedule": optim.ExponentialDecay(0.5)}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.AdamW, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.Adagrad, {}),
    (optim.Adadelta, {}),
]


def trained(kind, settings, dtype):
    params = [nn.Parameter(nbt.tensor(x, dtype)) for x in ([1.0, -2.0], 3.0)]
    optimizer = kind(params, lr=0.1, **settings)
    for _ in range(4):
        for param in params:
            param.grad = param.detach() / 2
        given = [param.grad.numpy() for param in params]
        optimizer.step()
        for param, grad in zip(params, given, strict=True):
            assert_array_equal(param.grad, grad)
    return np.hstack([param.numpy() for param in params])


@pytest.mark.parametrize("dtype", [nbt.float16, nbt.float32, nbt.float64])
@pytest.mark.parametrize(("kind", "settings"), RULES)
def test_a_subclass_gets_tensors_and_the_same_result(kind, settings, dtype):
    calls = []

    class OnTensors(kind):
        def update(self, param, grad, state):
            calls.append({type(x) for x in (grad, *state)})
            return super().update(param, grad, state)

    assert_allclose(trained(kind, settings, dtype), trained(OnTensors, settings, dtype), rtol=1e-6)
    assert calls == [{nbt.Tensor}] * 8


@pytest.mark.parametrize(("kind", "settings"), RULES)
def test_a_rule_leaves_tensors_as_they_are(kind, settings):
    param = nn.Parameter(nbt.ones(2))
    optimizer = kind([param], **settings)
    state = tuple(part + 1 for part in optimizer.initial_state(param))
    optimizer.update(param, nbt.ones(2), state)
    assert all((x == 1).all() for x in (param, *state))

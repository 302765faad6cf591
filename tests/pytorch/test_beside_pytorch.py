"""Loading PyTorch changes nothing for a program that does not use it."""

import sys

import nbtensor as nbt
from nbtensor import nn, optim


def test_a_step_that_records_is_compiled():
    assert "torch" in sys.modules
    model = nn.Linear(2, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        with nbt.record():
            loss = (model(x) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    compiled = nbt.jit(step)
    compiled(nbt.ones((4, 2)))
    run = nbt.fit(model, nbt.ones((4, 2)), step=step, optimizer=optimizer, steps=2, compile=True)
    assert "eager" not in (compiled.backend, run.backend)

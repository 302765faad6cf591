"""A run with every kind of state. As a script, it kills itself at a chosen moment.

Usage: python resumable.py FILE DATA eager|compiled FUNCTION CALL
"""

import os
import random
import signal
import sys

import numpy as np
import safetensors.numpy

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.training.stepping import Stepper

# Exact in binary, so the same on every machine.
X = (np.arange(250).reshape(50, 5) * 37 % 64 - 32) / 16
y = X[:, :3].argmax(1)


class OwnShuffler:
    """Its state is its own, so no checkpoint holds it."""

    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __iter__(self):
        for rows in self.rng.permutation(50).reshape(5, 10):
            yield X[rows], y[rows]


class Curriculum:
    """It counts its epochs, and each of them starts with the same batch."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        for i in range(5):
            yield X[i::5] * (1 + i * self.epoch / 8), y[i::5]


class GlobalNoise:
    def __iter__(self):
        for _ in range(5):
            rows = np.random.choice(50, 10)
            yield nbt.random.normal(shape=(10, 5)) * random.random() + X[rows], y[rows]


def noisy(batch):
    return batch + nbt.data.rng().normal(size=batch.shape)


DATA = {
    "arrays": lambda: {"data": (X, y), "batch_size": 12},
    "replacement": lambda: {"data": (X, y), "batch_size": 10, "replacement": True},
    "in order": lambda: {"data": nbt.batches((X, y), 10, shuffle=False)},
    "list": lambda: {"data": [(X[i::5], y[i::5]) for i in range(5)]},
    "loader": lambda: {"data": nbt.data.Loader((X, y), 10, transform=noisy, workers=1)},
    "uneven loader": lambda: {"data": nbt.data.Loader((X, y), 12, transform=noisy, workers=2)},
    "own shuffler": lambda: {"data": OwnShuffler()},
    "global noise": lambda: {"data": GlobalNoise()},
    "generator": lambda: {"data": (b for _ in range(9) for b in GlobalNoise()), "steps": 20},
}


def network():
    return nn.Sequential(
        nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 3)
    )


def train(path, kind="arrays", *, seed=0, make=network, rule=optim.Adam, lr=0.05, **options):
    """20 steps, in 4 epochs."""
    for set_seed in (random.seed, np.random.seed, nbt.random.seed):
        set_seed(seed)
    model = make()
    options = {
        "loss": nn.cross_entropy,
        "optimizer": rule(model.parameters(), lr, schedule=optim.CosineDecay(40)),
        "validation": (X[::2], y[::2]),
        "metrics": "accuracy",
        "live": False,
        **DATA[kind](),
        **options,
    }
    if "steps" not in options:
        options.setdefault("epochs", 4)
    return nbt.fit(model, checkpoint=path, **options), model


def kill_at(function, call):
    owner = {"take": Stepper, "save_file": safetensors.numpy}.get(function, os)
    real, calls = getattr(owner, function), []

    def deadly(*arguments):
        result = real(*arguments)
        calls.append(None)
        if len(calls) == call:
            if function == "save_file":
                os.truncate(arguments[1], 1000)  # half written
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, function, deadly)


if __name__ == "__main__":
    path, kind, how, function, call = sys.argv[1:]
    kill_at(function, int(call))
    train(path, kind, compile=how == "compiled", checkpoint_every=3)

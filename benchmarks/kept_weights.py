"""What it costs an eager step to copy its weights, so that the explorer can show them afterwards.

Usage: python -m benchmarks.kept_weights

Steps with no copies, with a script's and with a notebook's take turns. Times are process times.
"""

import builtins
import time
from contextlib import nullcontext
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import numpy as np

import nbtensor as nbt
from benchmarks.real_models import REAL_MODELS
from nbtensor import nn, optim
from nbtensor.core import retention

_WARM_UP = 2  # steps


def dense(batch: int, *sizes: int) -> tuple[nn.Module, Any, Any]:
    layers = [x for pair in pairwise(sizes) for x in (nn.Linear(*pair), nn.ReLU())]
    data = nbt.random.normal(shape=(batch, sizes[0])), nbt.arange(batch) % sizes[-1]
    return nn.Sequential(*layers[:-1]), nn.cross_entropy, data


def real(name: str) -> tuple[nn.Module, Any, Any]:
    workload = REAL_MODELS[name]
    data = tuple(map(nbt.tensor, workload.data(workload.batch)))
    return workload.model(nbt), workload.loss(nbt), data


def measure(name: str, problem: tuple[Any, ...], rule: Any, steps: int, rounds: int) -> None:
    model, loss_of, (x, y) = problem
    optimizer = rule(model.parameters(), lr=1e-3)

    def seconds(setting: Any) -> float:
        marks = []
        with setting:
            for _ in range(_WARM_UP + steps):
                marks.append(time.process_time())
                with nbt.record():
                    loss = loss_of(model(x), y)
                loss.backward()
                optimizer.step()
        return (time.process_time() - marks[_WARM_UP]) / steps

    no_copies = patch.object(retention, "_LARGE_TOTAL", 0)
    ipython = patch.object(builtins, "get_ipython", lambda: None, create=True)
    settings = no_copies, nullcontext(), ipython
    times = np.array([[seconds(setting) for setting in settings] for _ in range(rounds)])
    _, script, notebook = np.median(times / times[:, :1], axis=0) - 1
    step = 1000 * np.median(times[:, 0])
    print(f"{name:28}{step:8.1f} ms   in a script {script:+6.1%}   in a notebook {notebook:+6.1%}")


if __name__ == "__main__":
    measure("W4", dense(128, 784, 256, 128, 10), optim.Adam, 20, 25)
    measure("R5", real("R5"), optim.AdamW, 2, 8)
    measure("48 MiB dense, batch 32, SGD", dense(32, 2048, 2048, 4096, 10), optim.SGD, 2, 5)

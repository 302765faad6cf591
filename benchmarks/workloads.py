"""The training workloads, as plain data that each contender builds its own model from.

All are float32. A step is forward, loss, backward and update, and a loss is a mean over the batch.
Batches are cut beforehand, so shuffling and gathering are not timed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Batches = tuple[NDArray[Any], NDArray[Any]]


@dataclass(frozen=True)
class SGD:
    """v = momentum * v + gradient; parameter -= lr * v."""

    lr: float
    momentum: float = 0.0


@dataclass(frozen=True)
class Adam:
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # above 0 it is AdamW: the decay is apart from the gradient


@dataclass(frozen=True)
class Convolutions:
    """Stages of convolution, relu and 2x2 max-pooling on square images, then a flattening."""

    side: int
    channels: tuple[int, ...]  # from the image's to the last stage's
    kernel: int
    paddings: tuple[int, ...]


@dataclass(frozen=True)
class LSTM:
    """Reads one-hot tokens from a zero state. A batch is (batch, length, tokens)."""

    tokens: int
    hidden: int
    length: int


@dataclass(frozen=True)
class Transformer:
    """Token and position embeddings, causal pre-norm blocks with GELU, and a last layer norm."""

    tokens: int
    width: int
    heads: int
    hidden: int  # of each block's dense part
    blocks: int
    length: int


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, ...]  # of the dense layers, from the input's width to the output's
    activations: tuple[Literal["relu", "sigmoid", "tanh"], ...]  # after each layer but the last
    dropout: float  # after the first activation
    batch: int
    loss: Literal["cross_entropy", "mse_loss"]
    optimizer: SGD | Adam
    steps: int  # in one pass
    draw: Callable[["Workload", np.random.Generator], Batches]
    front: Convolutions | LSTM | Transformer | None = None  # comes before the dense layers

    def batches(self) -> Batches:
        """Inputs and targets, both shaped (steps, batch, ...), and the same at every call."""
        return self.draw(self, np.random.default_rng(0))


def sides_of_a_plane(workload: Workload, rng: np.random.Generator) -> Batches:
    width = workload.sizes[0]
    x = rng.uniform(-2, 2, (workload.steps, workload.batch, width)).astype(np.float32)
    return x, (x @ rng.normal(size=width) > 0).astype(np.int64)


def points_on_a_curve(workload: Workload, rng: np.random.Generator) -> Batches:
    points = rng.random((100, 1)).astype(np.float32)
    x = points[rng.integers(0, len(points), (workload.steps, workload.batch))]
    u = 10 * x - 5
    return x, u * np.sin(u)


def classes_of_a_linear_map(workload: Workload, rng: np.random.Generator) -> Batches:
    width, classes = workload.sizes[0], workload.sizes[-1]
    x = rng.normal(size=(workload.steps, workload.batch, width)).astype(np.float32)
    return x, (x @ rng.normal(size=(width, classes))).argmax(-1)


def images_of_noise(workload: Workload, rng: np.random.Generator) -> Batches:
    front = workload.front
    assert isinstance(front, Convolutions)
    shape = (front.channels[0], front.side, front.side)
    flat = replace(workload, sizes=(int(np.prod(shape)), workload.sizes[-1]))
    x, y = classes_of_a_linear_map(flat, rng)
    return x.reshape(*y.shape, *shape), y


def next_tokens(workload: Workload, rng: np.random.Generator) -> Batches:
    front = workload.front
    assert isinstance(front, LSTM | Transformer)
    text = rng.integers(0, front.tokens, (workload.steps, workload.batch, front.length + 1))
    x, y = text[..., :-1].copy(), text[..., 1:].copy()
    return np.eye(front.tokens, dtype=np.float32)[x] if isinstance(front, LSTM) else x, y


W1 = Workload(
    name="W1",
    sizes=(112, 30, 20, 15, 10, 5, 3, 2),
    activations=("tanh",) * 6,
    dropout=0.2,
    batch=1,
    loss="cross_entropy",
    optimizer=SGD(lr=0.01, momentum=0.5),
    steps=2000,
    draw=sides_of_a_plane,
)
W2 = replace(W1, name="W2", batch=256, steps=390)
W3 = Workload(
    name="W3",
    sizes=(1, 20, 20, 20, 1),
    activations=("relu", "sigmoid", "sigmoid"),
    dropout=0.0,
    batch=60,
    loss="mse_loss",
    optimizer=SGD(lr=0.05),
    steps=2000,
    draw=points_on_a_curve,
)
W4 = Workload(
    name="W4",
    sizes=(784, 256, 128, 10),
    activations=("relu", "relu"),
    dropout=0.0,
    batch=128,
    loss="cross_entropy",
    optimizer=Adam(),
    steps=100,
    draw=classes_of_a_linear_map,
)
W5 = Workload(  # LeNet-5
    name="W5",
    front=Convolutions(side=28, channels=(1, 6, 16), kernel=5, paddings=(2, 0)),
    sizes=(400, 120, 84, 10),
    activations=("relu", "relu"),
    dropout=0.0,
    batch=64,
    loss="cross_entropy",
    optimizer=SGD(lr=0.01, momentum=0.9),
    steps=20,
    draw=images_of_noise,
)
W6 = Workload(
    name="W6",
    front=LSTM(tokens=65, hidden=128, length=35),
    sizes=(128, 65),
    activations=(),
    dropout=0.0,
    batch=32,
    loss="cross_entropy",
    optimizer=Adam(),
    steps=20,
    draw=next_tokens,
)
W7 = Workload(
    name="W7",
    front=Transformer(tokens=65, width=64, heads=4, hidden=256, blocks=2, length=64),
    sizes=(64, 65),
    activations=(),
    dropout=0.0,
    batch=16,
    loss="cross_entropy",
    optimizer=Adam(weight_decay=0.01),
    steps=20,
    draw=next_tokens,
)

WORKLOADS = {workload.name: workload for workload in (W1, W2, W3, W4, W5, W6, W7)}

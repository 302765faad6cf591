"""Random models of 1 to 50 GFLOP a step, each written once for PyTorch and for nbtensor."""

import math
import random
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

from benchmarks.real_models import Array, Layer, RealModel

LEAST, MOST = 1e9, 50e9


class Design(NamedTuple):
    name: str
    model: Callable[[ModuleType], Layer]
    shape: tuple[int, ...]  # of one row
    products: int  # multiplications in the forward pass of one row
    batches: tuple[int, int]  # the least and the most rows


def size(choice: random.Random, low: float, high: float) -> int:
    return round(math.exp(choice.uniform(math.log(low), math.log(high))))


def _layer(library: ModuleType, function: Callable[[Array], Array]) -> Layer:
    return type("Function", (library.nn.Module,), {"forward": lambda _, x: function(x)})()


def dense(choice: random.Random) -> Design:
    widths = [size(choice, 100, 2000) for _ in range(choice.randint(3, 6))]
    bend, normalises = choice.choice(["ReLU", "GELU", "SiLU", "Tanh"]), choice.random() < 0.5

    def model(library: ModuleType) -> Layer:
        nn, layers = library.nn, []
        for a, b in pairwise(widths):
            layers += [nn.Linear(a, b), *[nn.LayerNorm(b)] * normalises, getattr(nn, bend)()]
        return nn.Sequential(*layers, nn.Linear(widths[-1], 10))

    name = f"dense {'-'.join(map(str, widths))}, {bend}{', norm' * normalises}"
    return Design(name, model, (widths[0],), sum(a * b for a, b in pairwise(widths)), (64, 2048))


def convolutional(axes: int, choice: random.Random) -> Design:
    side = size(choice, 200, 2000) if axes == 1 else size(choice, 20, 72)
    channels = [3, *sorted(size(choice, 12, 160) for _ in range(choice.randint(3, 6)))]
    kernel, bend = choice.choice([3, 3, 5, 7][: 5 - axes]), choice.choice(["ReLU", "SiLU", "GELU"])
    stages, products, length = [], 0, side
    for a, b in pairwise(channels):
        stride, dilation = choice.choice([(1, 1), (1, 1), (1, 2), (2 if length > 8 else 1, 1)])
        stages.append((a, b, kernel, stride, kernel // 2 * dilation, dilation))
        length = -(-length // stride)
        products += a * b * (kernel * length) ** axes
    normalises = choice.random() < 0.7

    def model(library: ModuleType) -> Layer:
        nn, layers = library.nn, []
        conv, norm = getattr(nn, f"Conv{axes}d"), getattr(nn, f"BatchNorm{axes}d")
        for stage in stages:
            layers += [conv(*stage), *[norm(stage[1])] * normalises, getattr(nn, bend)()]
        pool = _layer(library, lambda x: x.mean(tuple(range(2, 2 + axes))))
        return nn.Sequential(*layers, pool, nn.Linear(channels[-1], 10))

    name = f"conv{axes}d {'-'.join(map(str, channels))}, kernel {kernel}, on {side}"
    return Design(name + ", norm" * normalises, model, (3, *[side] * axes), products, (8, 128))


def recurrent(choice: random.Random) -> Design:
    kind, gates = choice.choice([("LSTM", 4), ("LSTM", 4), ("GRU", 3)])
    inputs, hidden, length = size(choice, 16, 256), size(choice, 64, 512), size(choice, 20, 200)
    depth, ways = choice.randint(1, 3), choice.choice([1, 1, 2])

    def model(library: ModuleType) -> Layer:
        nn, settings = library.nn, {"batch_first": True, "bidirectional": ways == 2}
        layers = getattr(nn, kind)(inputs, hidden, depth, **settings)
        pool = _layer(library, lambda result: result[0].mean(1))
        return nn.Sequential(layers, pool, nn.Linear(ways * hidden, 10))

    reads = inputs + (depth - 1) * ways * hidden + depth * hidden
    name = f"{'bi' * (ways - 1)}{kind} {depth} x {hidden}, {length} steps"
    return Design(name, model, (length, inputs), ways * length * gates * hidden * reads, (8, 128))


def transformer(choice: random.Random) -> Design:
    heads, depth, length = choice.choice([2, 4, 6, 8]), choice.randint(2, 4), size(choice, 24, 300)
    width = heads * choice.choice([16, 24, 32, 48, 64])
    settings = {"activation": choice.choice(["relu", "gelu"]), "norm_first": choice.random() < 0.5}
    settings |= {"dropout": choice.choice([0.0, 0.1]), "batch_first": True}

    def model(library: ModuleType) -> Layer:
        nn = library.nn
        block = partial(nn.TransformerEncoderLayer, width, heads, 4 * width, **settings)
        pool = _layer(library, lambda x: x.mean(1))
        return nn.Sequential(*(block() for _ in range(depth)), pool, nn.Linear(width, 10))

    name = f"transformer {depth} x {width}, {length} tokens, dropout {settings['dropout']}"
    products = depth * length * width * (12 * width + 2 * length)
    return Design(name, model, (length, width), products, (2, 64))


KINDS = {
    "conv2d": partial(convolutional, 2),
    "transformer": transformer,
    "recurrent": recurrent,
    "conv1d": partial(convolutional, 1),
    "dense": dense,
}


def draw(kind: str, choice: random.Random) -> tuple[str, RealModel, float]:
    """A model's name, the model, and about how many operations the products of a step take."""
    while True:
        design = KINDS[kind](choice)
        batch = size(choice, *design.batches)
        # A multiplication and an addition, once forward and twice backward.
        if LEAST <= (operations := 6.0 * design.products * batch) <= MOST:
            return design.name, RealModel(design.model, batch, design.shape, 4), operations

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


class Stage(NamedTuple):
    """One convolution."""

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def padding(self) -> int:
        return (self.kernel - 1) * self.dilation // 2

    def length_after(self, length: int) -> int:
        lost = (self.kernel - 1) * self.dilation - 2 * self.padding
        if self.transposed:
            return (length - 1) * self.stride + lost + 1
        return (length - lost - 1) // self.stride + 1

    def __str__(self) -> str:
        """Such as 64k3s2: outputs, kernel, stride (or t if transposed), dilation and groups."""
        marks = {"st"[self.transposed]: self.stride, "d": self.dilation, "g": self.groups}
        unusual = "".join(f"{mark}{value}" for mark, value in marks.items() if value > 1)
        return f"{self.outputs}k{self.kernel}{unusual}"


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


def _stack(title: str, stages: list[Stage], side: int, axes: int, choice: random.Random) -> Design:
    """Convolutions one after another, on inputs of this `side`, and each channel's mean."""
    bend, normalises = choice.choice(["ReLU", "SiLU", "GELU"]), choice.random() < 0.7
    products, length = 0, side
    for stage in stages:
        stops = length if stage.transposed else stage.length_after(length)
        products += stage.inputs * stage.outputs // stage.groups * (stage.kernel * stops) ** axes
        length = stage.length_after(length)

    def model(library: ModuleType) -> Layer:
        nn, layers = library.nn, []
        for stage in stages:
            kind = getattr(nn, f"Conv{'Transpose' * stage.transposed}{axes}d")
            settings = {"dilation": stage.dilation, "groups": stage.groups}
            layers.append(kind(*stage[:4], stage.padding, **settings))
            layers += [getattr(nn, f"BatchNorm{axes}d")(stage.outputs)] * normalises
            layers.append(getattr(nn, bend)())
        pool = _layer(library, lambda x: x.mean(tuple(range(2, 2 + axes))))
        return nn.Sequential(*layers, pool, nn.Linear(stages[-1].outputs, 10))

    name = f"{title} on {side}: {' '.join(map(str, stages))}, {bend}{', norm' * normalises}"
    return Design(name, model, (stages[0].inputs, *[side] * axes), products, (8, 128))


def convolutional(axes: int, choice: random.Random) -> Design:
    side = size(choice, 200, 2000) if axes == 1 else size(choice, 20, 72)
    channels = [3, *sorted(size(choice, 12, 160) for _ in range(choice.randint(3, 6)))]
    kernel = choice.choice([3, 4, 5, 7, 9] if axes == 1 else [3, 3, 4, 5])
    stages, length = [], side
    for a, b in pairwise(channels):
        stride, dilation = choice.choice([(1, 1), (1, 1), (1, 2), (2, 1)]) if length > 8 else (1, 1)
        stages.append(Stage(a, b, kernel, stride, dilation))
        length = stages[-1].length_after(length)
    return _stack(f"conv{axes}d", stages, side, axes, choice)


def grouped(choice: random.Random) -> Design:
    """A convolution in groups between two of 1 x 1, as in ResNeXt. It may be depthwise."""
    stages, each = [Stage(3, size(choice, 16, 48), 3)], choice.choice([1, 4, 8, 16, 32])
    kernel = choice.choice([3, 5, 7] if each == 1 else [3])
    for outputs in sorted(size(choice, 24, 160) for _ in range(choice.randint(2, 3))):
        groups = max(size(choice, 48, 256) // each, 2)
        wide, stride = groups * each, choice.choice([1, 1, 2])
        stages.append(Stage(stages[-1].outputs, wide, 1))
        stages += [Stage(wide, wide, kernel, stride, groups=groups), Stage(wide, outputs, 1)]
    return _stack("grouped", stages, size(choice, 20, 56), 2, choice)


def transposed(choice: random.Random) -> Design:
    """An autoencoder, which halves an image a few times and then doubles it again."""
    channels = [3, *sorted(size(choice, 16, 200) for _ in range(choice.randint(2, 4)))]
    kernel, pairs = choice.choice([3, 4, 4, 5]), list(pairwise(channels))
    stages = [Stage(a, b, kernel, 2) for a, b in pairs]
    stages += [Stage(b, a, kernel, 2, transposed=True) for a, b in reversed(pairs)]
    return _stack("autoencoder", stages, size(choice, 32, 96), 2, choice)


def recurrent(stacked: bool, choice: random.Random) -> Design:
    kind, gates = choice.choice([("LSTM", 4), ("LSTM", 4), ("GRU", 3)][: 3 - stacked])
    inputs, hidden, length = size(choice, 16, 256), size(choice, 64, 512), size(choice, 20, 200)
    depth, ways = choice.randint(2, 4) if stacked else 1, choice.choice([1, 1, 2])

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
    "stacked": partial(recurrent, True),
    "conv1d": partial(convolutional, 1),
    "grouped": grouped,
    "recurrent": partial(recurrent, False),
    "transposed": transposed,
    "dense": dense,
}


def draw(seed: int, number: int) -> tuple[str, RealModel, float]:
    """A model's name, the model, and about how many operations the products of a step take.

    The kinds take turns. A model is drawn again only if its size is out of range.
    """
    kind, choice = list(KINDS)[number % len(KINDS)], random.Random(f"{seed} {number}")
    while True:
        design = KINDS[kind](choice)
        batch = size(choice, *design.batches)
        # A multiplication and an addition, once forward and twice backward.
        if LEAST <= (operations := 6.0 * design.products * batch) <= MOST:
            return design.name, RealModel(design.model, batch, design.shape, 4), operations

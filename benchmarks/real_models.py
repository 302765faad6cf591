"""R1 to R8: models that people really train, each written once for PyTorch and for nbtensor.

A function here takes the library, `torch` or `nbtensor`, so importing this needs only NumPy:

    workload = REAL_MODELS["R2"]
    model, loss, (X, y) = workload.model(torch), workload.loss(torch), workload.data()

All train with AdamW at its defaults. Both libraries' models have the same `state_dict` keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Layer = Any  # a module of either library
Array = Any  # a tensor of either library


def _functions(library: ModuleType) -> ModuleType:
    return getattr(library.nn, "functional", library.nn)


def _conv_norm(
    nn: ModuleType, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> list[Layer]:
    settings = {"stride": stride, "padding": kernel // 2, "groups": groups, "bias": False}
    return [nn.Conv2d(inputs, outputs, kernel, **settings), nn.BatchNorm2d(outputs)]


def _residual(nn: ModuleType, body: Layer, skip: Layer, after: Layer) -> Layer:
    class Residual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.skip, self.after = body, skip, after

        def forward(self, x: Array) -> Array:
            return self.after(self.body(x) + self.skip(x))

    return Residual()


def _head(nn: ModuleType, width: int) -> list[Layer]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


def digits_cnn(library: ModuleType) -> Layer:
    """The usual MNIST network."""
    nn = library.nn
    return nn.Sequential(
        *[nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Dropout(0.25), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU()],
        *[nn.Dropout(0.5), nn.Linear(128, 10)],
    )


def resnet20(library: ModuleType) -> Layer:
    nn = library.nn
    layers, a = [*_conv_norm(nn, 3, 16), nn.ReLU()], 16
    for b in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = b // a
        skip = nn.Sequential(*_conv_norm(nn, a, b, 1, stride)) if stride > 1 else nn.Identity()
        body = nn.Sequential(*_conv_norm(nn, a, b, 3, stride), nn.ReLU(), *_conv_norm(nn, b, b))
        layers.append(_residual(nn, body, skip, nn.ReLU()))
        a = b
    return nn.Sequential(*layers, *_head(nn, 64))


def mobile(library: ModuleType) -> Layer:
    """Six inverted residual blocks with depthwise convolutions."""
    nn = library.nn
    layers, a = [*_conv_norm(nn, 3, 16), nn.ReLU6()], 16
    for b, stride in ((24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1)):
        wide = 4 * a
        body = nn.Sequential(
            *[*_conv_norm(nn, a, wide, 1), nn.ReLU6()],
            *[*_conv_norm(nn, wide, wide, 3, stride, groups=wide), nn.ReLU6()],
            *_conv_norm(nn, wide, b, 1),
        )
        layers.append(_residual(nn, body, nn.Identity(), nn.Identity()) if a == b else body)
        a = b
    return nn.Sequential(*layers, *_head(nn, 64))


def unet(library: ModuleType) -> Layer:
    """A small U-Net with group norm, as for diffusion."""
    nn = library.nn

    def block(a: int, b: int) -> Layer:
        return nn.Sequential(
            *[nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(8, b), nn.SiLU()],
            *[nn.Conv2d(b, b, 3, padding=1), nn.GroupNorm(8, b), nn.SiLU()],
        )

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down, self.pool, self.middle = block(1, 32), nn.MaxPool2d(2), block(32, 64)
            self.grow = nn.ConvTranspose2d(64, 32, 2, stride=2)
            self.up, self.out = block(64, 32), nn.Conv2d(32, 1, 1)

        def forward(self, x: Array) -> Array:
            h = self.down(x)
            return self.out(self.up(library.concat([h, self.grow(self.middle(self.pool(h)))], 1)))

    return UNet()


def gpt(library: ModuleType, tokens: int, length: int, width: int) -> Layer:
    """Four pre-norm blocks with four heads each."""
    nn, attend = library.nn, _functions(library).scaled_dot_product_attention

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm = nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.dense = nn.Sequential(
                *[nn.LayerNorm(width), nn.Linear(width, 4 * width)],
                *[nn.GELU(), nn.Linear(4 * width, width)],
            )

        def forward(self, x: Array) -> Array:
            n, t, _ = x.shape
            qkv = self.qkv(self.norm(x)).reshape((n, t, 3, 4, -1))
            q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
            x = x + self.out(attend(q, k, v, is_causal=True).swapaxes(1, 2).reshape((n, t, width)))
            return x + self.dense(x)

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.places = nn.Embedding(tokens, width), nn.Embedding(length, width)
            blocks = [Block() for _ in range(4)]
            self.body = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, tokens))

        def forward(self, x: Array) -> Array:
            return self.body(self.tokens(x) + self.places.weight)

    return GPT()


def reviews(library: ModuleType) -> Layer:
    """A bidirectional GRU over embedded tokens."""
    nn = library.nn

    class Reviews(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.out = nn.Embedding(10_000, 64), nn.Linear(128, 10)
            self.gru = nn.GRU(64, 64, batch_first=True, bidirectional=True)

        def forward(self, x: Array) -> Array:
            return self.out(self.gru(self.words(x))[0].mean(1))

    return Reviews()


def ratings(library: ModuleType) -> Layer:
    """Two large embeddings and a small dense head."""
    nn = library.nn

    class Ratings(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.users, self.items = nn.Embedding(50_000, 32), nn.Embedding(50_000, 32)
            self.dense = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

        def forward(self, x: Array) -> Array:
            return self.dense(library.concat([self.users(x[:, 0]), self.items(x[:, 1])], 1))

    return Ratings()


@dataclass(frozen=True)
class RealModel:
    model: Callable[[ModuleType], Layer]  # builds a new one in this library's layers
    batch: int
    shape: tuple[int, ...]  # of one row
    steps: int  # in an epoch
    tokens: int | None = None  # how many, if the inputs are tokens
    target: Literal["class", "image", "next token"] = "class"

    def data(self, rows: int | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
        """Inputs and targets, the same at every call. By default there is an epoch of rows."""
        rng, shape = np.random.default_rng(0), (rows or self.batch * self.steps, *self.shape)
        if self.tokens:
            X = rng.integers(0, self.tokens, shape)
        else:
            X = rng.standard_normal(shape, np.float32)
        if self.target == "class":
            return X, rng.integers(0, 10, len(X))
        return X, X[::-1].copy() if self.target == "image" else np.roll(X, -1, 1)

    def loss(self, library: ModuleType) -> Callable[[Array, Array], Array]:
        functions = _functions(library)
        if self.target == "image":
            return functions.mse_loss
        cross_entropy = functions.cross_entropy
        return lambda scores, y: cross_entropy(scores.reshape((-1, scores.shape[-1])), y.ravel())


REAL_MODELS = {
    "R1": RealModel(digits_cnn, 64, (1, 28, 28), 12),
    "R2": RealModel(resnet20, 64, (3, 32, 32), 5),
    "R3": RealModel(mobile, 32, (3, 32, 32), 16),
    "R4": RealModel(unet, 32, (1, 28, 28), 10, target="image"),
    "R5": RealModel(lambda lib: gpt(lib, 65, 64, 128), 12, (64,), 12, 65, "next token"),
    "R6": RealModel(lambda lib: gpt(lib, 4096, 256, 256), 4, (256,), 2, 4096, "next token"),
    "R7": RealModel(reviews, 32, (200,), 10, tokens=10_000),
    "R8": RealModel(ratings, 512, (2,), 150, tokens=50_000),
}

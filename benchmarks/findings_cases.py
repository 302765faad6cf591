"""Small runs with one known fault each, and sound ones, for measuring the findings.

The labels are model-labelled: each is the fault that was put in. The thresholds were tuned on
TUNED with seed 0. HELD_OUT has other models and data, and was not used for tuning.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice, pairwise, repeat
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor import nn, optim

Data = tuple[Any, Any]


@cache
def dataset(name: str) -> Data:
    """As it comes, unscaled."""
    from sklearn import datasets

    rng = np.random.default_rng(0)
    if name == "moons":
        X, y = datasets.make_moons(600, noise=0.15, random_state=0)
    elif name == "friedman":
        X, y = datasets.make_friedman1(800, noise=0.5, random_state=0)
    elif name == "wave":
        X = rng.uniform(-3, 3, (500, 1))
        y = np.sin(2 * X[:, 0]) + rng.normal(0, 0.1, 500)
    elif name == "tokens":  # which of four tokens is the commonest
        X = rng.integers(0, 4, (800, 8))
        y = (X[..., None] == np.arange(4)).sum(1).argmax(1)
    elif name == "rare":
        X, y = rng.normal(size=(800, 6)), (rng.random(800) < 0.07).astype(int)
    else:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return X, y[:, None] if y.dtype.kind == "f" else y


def standard(x: Any) -> Any:
    return x if x.dtype.kind != "f" else (x - x.mean(0)) / (x.std(0) + (x.std(0) == 0))


def mlp(
    inputs: int,
    outputs: int,
    act: Any = nn.ReLU,
    depth: int = 2,
    width: int = 32,
    extra: Any = None,
) -> Any:
    layers: list[Any] = []
    for n, m in pairwise([inputs, *[width] * depth]):
        layers += [nn.Linear(n, m), *([extra(m)] if extra else []), act()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def cnn(inputs: int, outputs: int, act: Any = nn.ReLU, norm: bool = False) -> Any:
    first = [nn.Conv2d(1, 6, 3), *([nn.BatchNorm2d(6)] if norm else []), act()]
    return nn.Sequential(*first, nn.Conv2d(6, 8, 3), act(), nn.Flatten(), nn.Linear(128, outputs))


def linear(inputs: int, outputs: int) -> Any:
    return nn.Sequential(nn.Linear(inputs, outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, fault: str = "") -> None:
        super().__init__()
        self.stem, self.head, self.fault = nn.Linear(inputs, 24), nn.Linear(24, outputs), fault
        self.blocks = nn.ModuleList([mlp(24, 24, nn.GELU, 1, 24, nn.LayerNorm) for _ in range(2)])

    def forward(self, x: Any) -> Any:
        x = self.stem(x).detach() if self.fault == "detach" else self.stem(x)
        for block in list(self.blocks)[: 1 if self.fault == "skip" else 2]:
            x = x + block(x)
        return self.head(x)


class Reader(nn.Module):
    def __init__(self, inputs: int, outputs: int, cell: Any = None, detach: bool = False) -> None:
        super().__init__()
        self.embed, self.head, self.detach = nn.Embedding(4, 12), nn.Linear(12, outputs), detach
        self.cell = cell(12, 12, batch_first=True) if cell else None

    def forward(self, x: Any) -> Any:
        x = self.embed(x).detach() if self.detach else self.embed(x)
        return self.head((self.cell(x)[0] if self.cell else x).mean(axis=1))


@dataclass(frozen=True)
class Case:
    fault: str | None  # the kind of the right first finding
    data: str
    model: Callable[..., Any] = mlp
    shape: dict[str, Any] = field(default_factory=dict)
    rule: Any = optim.Adam
    lr: float = 0.01
    steps: int = 150
    std: float | None = None  # of the first weights
    bias: float | None = None  # of the first layer
    last: Any = None  # a layer to put at the end
    times: float | None = None  # leave the inputs unscaled, and multiply them by this
    rows: int | None = None  # to train on
    noise: float = 0.0  # the share of the training labels that are shuffled
    leak: float = 0.0  # the share of the validation rows that are trained on
    binary: bool = False  # one logit

    def __str__(self) -> str:
        plain = Case(None, "")
        changed = {k: v for k, v in vars(self).items() if v != getattr(plain, k) and k != "fault"}
        changed |= changed.pop("shape", {})
        return " ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in changed.items())

    def run(self, seed: int, *, as_loop: bool = False, **options: Any) -> Any:
        nbt.random.seed(seed)
        rng, (X, y) = np.random.default_rng(seed), dataset(self.data)
        scaled = X / 16 if self.data == "digits" else standard(X)
        X = X * self.times if self.times else scaled
        y = standard(y)
        outputs, loss = (1, nn.mse_loss) if y.ndim > 1 else (y.max() + 1, nn.cross_entropy)
        if self.binary:
            y, outputs, loss = y[:, None] * 1.0, 1, nn.binary_cross_entropy_with_logits
        model = self.model(X.shape[1], int(outputs), **self.shape)
        X = X.reshape(-1, 1, 8, 8) if self.model is cnn else X
        order, held = rng.permutation(len(X)), min(len(X) // 4, 200)
        test, train = order[:held], order[held - int(self.leak * held) :][: self.rows]
        labels, wrong = y[train], int(self.noise * len(train))
        labels[:wrong] = rng.permutation(labels[:wrong])
        for weight in model.parameters():
            if self.std is not None and weight.ndim > 1:
                nn.init.normal_(weight, std=self.std)
            elif self.std is not None:
                nn.init.zeros_(weight)
        if self.bias is not None:
            nn.init.constant_(model[0].bias, self.bias)
        model = nn.Sequential(model, self.last()) if self.last else model
        options = {"live": False, "compile": False, "validation": (X[test], y[test])} | options
        optimizer = self.rule(model.parameters(), self.lr)
        data = X[train], labels
        if as_loop:
            return own_loop(model, data, options["validation"], loss, optimizer, self.steps)
        return nbt.fit(model, data, loss=loss, optimizer=optimizer, steps=self.steps, **options)


def own_loop(
    model: Any, data: Data, validation: Data, loss: Any, optimizer: Any, steps: int
) -> Any:
    """The same training by hand, which logs only plain numbers."""
    batches = islice(chain.from_iterable(repeat(nbt.batches(data))), steps)
    ((inputs, targets),) = nbt.batches(validation, None, shuffle=False)
    given = {"model": model, "optimizer": optimizer, "data": data, "validation": validation}
    with nbt.live(steps=steps, **given) as plot, np.errstate(all="ignore"):
        for step, (x, y) in enumerate(batches, 1):
            with nbt.record():
                value = loss(model(x), y)
            value.backward()
            optimizer.step()
            plot.log(loss=value.item())
            if step % (steps // 25) == 0:
                plot.log(val_loss=loss(model(inputs), targets).item())
    return plot


def Momentum(params: Any, lr: float) -> optim.Optimizer:
    return optim.SGD(params, lr, momentum=0.9)


SGD, TANH, SIGMOID = optim.SGD, {"act": nn.Tanh}, {"act": nn.Sigmoid}
softmax = partial(nn.Softmax, -1)
softmax.__name__ = "Softmax"  # type: ignore[attr-defined]
sound = partial(Case, None)

TUNED = [
    Case("saturation", "digits", shape=TANH | {"depth": 6, "width": 64}, std=1, rule=SGD, lr=0.05),
    Case("saturation", "wine", shape=SIGMOID, std=5, rule=SGD, lr=0.05),
    Case("saturation", "digits", cnn, TANH, std=2, rule=SGD),
    Case("dead_units", "digits", bias=-3, rule=SGD),
    Case("dead_units", "moons", bias=-4, lr=0.001),
    Case("dead_units", "digits", cnn, bias=-2),
    Case("vanishing_gradients", "digits", shape=SIGMOID | {"depth": 8}, rule=SGD, lr=0.1),
    Case("vanishing_gradients", "wine", shape={"depth": 6}, std=0.01, rule=SGD, lr=0.1),
    Case("vanishing_gradients", "wave", shape=SIGMOID | {"depth": 7}, rule=SGD, lr=0.05),
    Case("exploding_gradients", "digits", shape={"depth": 8}, std=1, rule=SGD),
    Case("exploding_gradients", "wave", shape={"depth": 6}, std=1, rule=SGD),
    Case("rate_too_high", "digits", lr=1),
    Case("rate_too_high", "wave", rule=SGD, lr=2),
    Case("rate_too_high", "digits", cnn, rule=SGD, lr=20),
    Case("rate_too_high", "moons", shape=TANH, rule=SGD, lr=30),
    Case("rate_too_low", "digits", lr=1e-6),
    Case("rate_too_low", "moons", shape=TANH, rule=SGD, lr=1e-4),
    Case("rate_too_low", "digits", cnn, rule=SGD, lr=1e-4),
    Case("unscaled_inputs", "wine", times=1),
    Case("unscaled_inputs", "wine", shape=TANH, times=1, rule=SGD),
    Case("unscaled_inputs", "digits", cnn, times=16, rule=SGD),
    Case("one_class", "rare", linear),
    Case("one_class", "rare", shape={"width": 8}, rule=SGD, lr=0.1, binary=True),
    Case("double_softmax", "digits", last=softmax),
    Case("double_softmax", "moons", last=nn.Sigmoid, binary=True),
    Case("high_first_loss", "digits", shape={"depth": 1}, std=1),
    Case("high_first_loss", "wine", linear, std=5),
    Case("overfitting", "digits", shape={"width": 64}, rows=100, noise=0.4, steps=300),
    Case("overfitting", "moons", shape={"width": 64}, rows=40, noise=0.6, steps=400),
    Case("no_gradient", "digits", Residual, {"fault": "detach"}),
    Case("no_gradient", "wine", Residual, {"fault": "skip"}),
    Case("validation_leak", "digits", leak=0.3),
    Case("validation_leak", "wave", leak=1),
    sound("digits"),
    sound("digits", shape=TANH, rule=SGD, lr=0.2),
    sound("digits", shape=SIGMOID | {"depth": 1}),
    sound("digits", shape={"depth": 5}, lr=0.003, steps=300),
    sound("digits", shape={"extra": nn.BatchNorm1d}, rule=Momentum, lr=0.05),
    sound("digits", shape={"extra": lambda _: nn.Dropout(0.3)}),
    sound("digits", lr=0.001),
    sound("digits", times=1, lr=0.003),
    sound("digits", linear, rule=SGD, lr=0.5),
    sound("digits", cnn),
    sound("digits", cnn, TANH, rule=Momentum, lr=0.05),
    sound("digits", Residual),
    sound("wine", lr=0.003),
    sound("wine", linear),
    sound("wine", shape=TANH, rule=SGD, lr=0.1),
    sound("wine", Residual, lr=0.001),
    sound("moons"),
    sound("moons", shape=TANH, lr=0.03, steps=300),
    sound("moons", shape={"width": 8, "depth": 3}, steps=300),
    sound("moons", binary=True),
    sound("moons", linear, rule=SGD, lr=0.1),
    sound("wave", steps=300),
    sound("wave", shape=TANH, steps=300),
    sound("wave", shape={"act": nn.GELU}, rule=Momentum, lr=0.02, steps=300),
]

HELD_OUT = [
    Case("saturation", "breast_cancer", shape=TANH | {"depth": 3}, std=1.5, rule=Momentum),
    Case("saturation", "friedman", shape=SIGMOID | {"depth": 3}, std=4),
    Case("dead_units", "iris", bias=-5, rule=SGD),
    Case("dead_units", "friedman", shape={"depth": 3}, bias=-3, rule=Momentum),
    Case("vanishing_gradients", "iris", shape=SIGMOID | {"depth": 6}, rule=Momentum),
    Case("vanishing_gradients", "friedman", shape=TANH | {"depth": 7}, std=0.02, rule=SGD),
    Case("exploding_gradients", "breast_cancer", shape={"depth": 10}, std=0.7, rule=SGD),
    Case("exploding_gradients", "friedman", shape={"act": nn.GELU, "depth": 7}, std=1),
    Case("rate_too_high", "friedman", Residual, rule=Momentum, lr=0.5),
    Case("rate_too_high", "tokens", Reader, {"cell": nn.GRU}, lr=5),
    Case("rate_too_high", "diabetes", rule=optim.RMSprop, lr=0.5),
    Case("rate_too_low", "tokens", Reader, {"cell": nn.LSTM}, lr=1e-6, steps=80),
    Case("rate_too_low", "iris", Residual, rule=SGD, lr=1e-5),
    Case("unscaled_inputs", "breast_cancer", times=1, binary=True),
    Case("unscaled_inputs", "friedman", Residual, times=1000),
    Case("one_class", "rare", Residual, rule=SGD),
    Case("double_softmax", "tokens", Reader, last=softmax),
    Case("double_softmax", "iris", Residual, last=softmax),
    Case("high_first_loss", "iris", shape={"act": nn.ELU}, std=1),
    Case("high_first_loss", "breast_cancer", shape={"depth": 1, "width": 128}, std=1),
    Case("overfitting", "diabetes", shape={"width": 64}, rows=80, steps=300),
    Case("overfitting", "breast_cancer", Residual, rows=80, noise=0.5, steps=250),
    Case("no_gradient", "tokens", Reader, {"detach": True}),
    Case("validation_leak", "breast_cancer", Residual, leak=0.2),
    sound("iris"),
    sound("iris", shape=TANH, rule=Momentum),
    sound("iris", linear, lr=0.05),
    sound("iris", Residual, lr=0.001),
    sound("breast_cancer", lr=0.001),
    sound("breast_cancer", shape=SIGMOID | {"depth": 1}, binary=True),
    sound("breast_cancer", linear, rule=SGD, lr=0.1),
    sound("breast_cancer", shape={"extra": nn.LayerNorm}, rule=optim.AdamW, lr=0.001),
    sound("diabetes", linear),
    sound("diabetes", shape={"depth": 1, "width": 8}, lr=0.003),
    sound("friedman"),
    sound("friedman", Residual, lr=0.003),
    sound("friedman", shape={"act": nn.ELU}, rule=optim.RMSprop, lr=0.003),
    sound("tokens", Reader, lr=0.03),
    sound("tokens", Reader, {"cell": nn.GRU}, steps=100),
    sound("tokens", Reader, {"cell": nn.LSTM}, steps=100),
]

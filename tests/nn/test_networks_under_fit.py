"""Whole networks train the same under a compiled `fit` as under an eager one."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim

RNG = np.random.default_rng(0)
IMAGES, TOKENS = RNG.normal(size=(10, 1, 5, 5)), RNG.integers(0, 5, (10, 3))
LABELS = RNG.integers(0, 3, 10)


def convolutional():
    layers = [nn.Conv2d(1, 2, 2, bias=False), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(8, 3)), IMAGES


def recurrent(kind):
    layer = kind(2, 2, batch_first=True, bidirectional=True)
    model = nn.Sequential(nn.Embedding(5, 2, 0), layer, lambda out: out[0][:, 1], nn.Linear(4, 3))
    return model, TOKENS


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 6, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(5, 4), layer, nn.Flatten(), nn.Linear(12, 3)), TOKENS


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(25, 6), nn.GLU(), nn.SiLU(), nn.ELU()), IMAGES


def trained(build, kind, compile):
    nbt.random.seed(1)
    model, x = build()
    first, *rest = model.parameters()
    optimizer = kind(
        [{"params": [first], "lr": 0.02}, {"params": rest}],
        lr=0.05,
        schedule=optim.Warmup(2, optim.CosineDecay(8)),
        clip_norm=0.5,
    )
    loss = nn.CrossEntropyLoss([1.0, 2.0, 1.0], ignore_index=2, label_smoothing=0.1)
    settings = {"epochs": 3, "batch_size": 5, "compile": compile, "live": False}
    run = nbt.fit(model, (x, LABELS), loss=loss, optimizer=optimizer, **settings)
    assert (optimizer.steps, run.backend == "eager") == (6, not compile)
    return np.concatenate(
        [run.history["loss"], *(v.numpy().ravel() for v in model.state_dict().values())]
    )


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (convolutional, optim.AdamW),
        (lambda: recurrent(nn.RNN), optim.Adagrad),
        (lambda: recurrent(nn.GRU), optim.RMSprop),
        (lambda: recurrent(nn.LSTM), optim.Adam),
        (transformer, optim.SGD),
        (dense, optim.Adadelta),
    ],
    ids=["convolutional", "rnn", "gru", "lstm", "transformer", "dense"],
)
def test_compiled_equals_eager(build, kind):
    np.testing.assert_allclose(trained(build, kind, True), trained(build, kind, False), 1e-3, 1e-4)

"""The workloads in nbtensor."""

from collections.abc import Callable
from itertools import pairwise

import nbtensor as nbt
from benchmarks.workloads import LSTM, SGD, Adam, Convolutions, Transformer, Workload
from nbtensor import nn, optim

Loss = Callable[[nbt.Tensor, nbt.Tensor], nbt.Tensor]


class Reader(nn.Module):
    """An LSTM that gives only its outputs."""

    def __init__(self, tokens: int, hidden: int) -> None:
        self.lstm = nn.LSTM(tokens, hidden, batch_first=True)

    def forward(self, x: nbt.Tensor) -> nbt.Tensor:
        return self.lstm(x)[0]


class Blocks(nn.Module):
    def __init__(self, front: Transformer) -> None:
        self.tokens = nn.Embedding(front.tokens, front.width)
        self.places = nn.Parameter(nbt.random.normal(shape=(front.length, front.width)))
        settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = [
            nn.TransformerEncoderLayer(front.width, front.heads, front.hidden, **settings)
            for _ in range(front.blocks)
        ]
        self.norm = nn.LayerNorm(front.width)

    def forward(self, ids: nbt.Tensor) -> nbt.Tensor:
        x = self.tokens(ids) + self.places
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.norm(x)


def build(workload: Workload) -> tuple[nn.Module, Loss, optim.Optimizer]:
    """The model, the loss and the optimiser, with the same starting weights at every call."""
    nbt.random.seed(0)
    kinds = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
    model = nn.Sequential()
    match workload.front:
        case Convolutions(_, channels, kernel, paddings):
            for (inputs, outputs), padding in zip(pairwise(channels), paddings, strict=True):
                conv = nn.Conv2d(inputs, outputs, kernel, padding=padding)
                model.extend([conv, nn.ReLU(), nn.MaxPool2d(2)])
            model.append(nn.Flatten())
        case LSTM(tokens, hidden):
            model.append(Reader(tokens, hidden))
        case Transformer():
            model.append(Blocks(workload.front))
    for i, (inputs, outputs) in enumerate(pairwise(workload.sizes)):
        model.append(nn.Linear(inputs, outputs))
        if i < len(workload.activations):
            model.append(kinds[workload.activations[i]]())
        if i == 0 and workload.dropout:
            model.append(nn.Dropout(workload.dropout))

    optimizer: optim.Optimizer
    match workload.optimizer:
        case SGD(lr, momentum):
            optimizer = optim.SGD(model.parameters(), lr, momentum)
        case Adam(lr, betas, eps, decay):
            rule = optim.AdamW if decay else optim.Adam
            optimizer = rule(model.parameters(), lr, betas, eps, decay)
    return model, getattr(nn, workload.loss), optimizer

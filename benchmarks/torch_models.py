"""The workloads in PyTorch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import LSTM, SGD, Adam, Batches, Convolutions, Transformer, Workload

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Reader(nn.Module):
    """An LSTM that gives its outputs as rows."""

    def __init__(self, tokens: int, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(tokens, hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0].flatten(0, 1)


class Blocks(nn.Module):
    """A transformer that gives its outputs as rows."""

    def __init__(self, front: Transformer) -> None:
        super().__init__()
        self.tokens = nn.Embedding(front.tokens, front.width)
        self.places = nn.Parameter(torch.randn(front.length, front.width))
        settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(front.width, front.heads, front.hidden, **settings)
            for _ in range(front.blocks)
        )
        self.norm = nn.LayerNorm(front.width)
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(front.length))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.places
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)  # the hint selects its fused attention
        return self.norm(x).flatten(0, 1)


def batches_for_peers(workload: Workload) -> Batches:
    """The batches, but with time first in a sequence: the layout that both peers run fastest."""
    x, y = workload.batches()
    if isinstance(workload.front, LSTM):
        return x.swapaxes(1, 2).copy(), y.swapaxes(1, 2).reshape(len(y), -1)
    return x, y.reshape(len(y), -1) if isinstance(workload.front, Transformer) else y


def build(
    workload: Workload, device: str = "cpu", **adam: Any
) -> tuple[nn.Module, Loss, torch.optim.Optimizer]:
    """The model, the loss and the optimiser. `adam` has more settings, if that is Adam."""
    torch.manual_seed(0)
    kinds = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
    model = nn.Sequential()
    match workload.front:
        case Convolutions(_, channels, kernel, paddings):
            for (inputs, outputs), padding in zip(pairwise(channels), paddings, strict=True):
                conv = nn.Conv2d(inputs, outputs, kernel, padding=padding)
                model.extend([conv, nn.ReLU(), nn.MaxPool2d(2)])
            model.append(nn.Flatten()).to(memory_format=torch.channels_last)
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
    model.to(device)

    optimizer: torch.optim.Optimizer
    match workload.optimizer:  # fused=True is not the default, but it is faster
        case SGD(lr, momentum):
            optimizer = torch.optim.SGD(model.parameters(), lr, momentum, fused=True)
        case Adam(lr, betas, eps, decay):
            rule = torch.optim.AdamW if decay else torch.optim.Adam
            optimizer = rule(model.parameters(), lr, betas, eps, decay, fused=True, **adam)
    return model, getattr(nn.functional, workload.loss), optimizer

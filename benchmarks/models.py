"""The workloads in nbtensor."""

from collections.abc import Callable
from itertools import pairwise

import nbtensor as nbt
from benchmarks.workloads import SGD, Adam, Workload
from nbtensor import nn, optim

Loss = Callable[[nbt.Tensor, nbt.Tensor], nbt.Tensor]


def build(workload: Workload) -> tuple[nn.Module, Loss, optim.Optimizer]:
    """The model, the loss and the optimiser, with the same starting weights at every call."""
    nbt.random.seed(0)
    kinds = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
    model = nn.Sequential()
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
        case Adam(lr, betas, eps):
            optimizer = optim.Adam(model.parameters(), lr, betas, eps)
    return model, getattr(nn, workload.loss), optimizer

"""Optimisers."""

from nbtensor.optim.optimizer import Optimizer
from nbtensor.optim.rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]

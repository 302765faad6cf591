"""Evaluating a model that `model.train()` has pinned to training mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nbtensor.nn.module import Module


@contextmanager
def none_pinned_to_training(modules: Iterable[Module]) -> Iterator[None]:
    """Inside the block, those that are pinned to training mode are pinned out of it."""
    pinned = [module for module in modules if module._pinned]
    try:
        for module in pinned:
            module._pinned = False
        yield
    finally:
        for module in pinned:
            module._pinned = True

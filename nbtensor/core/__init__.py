"""The engine: `Tensor`, calling an op on it, recording that call, and the backward pass."""

# `Tensor`'s methods and the modules that implement them need each other, so the class comes first.
from nbtensor.core.tensor import Tensor

# isort: split
from nbtensor.core import shortcuts

shortcuts.install()

__all__ = ["Tensor"]

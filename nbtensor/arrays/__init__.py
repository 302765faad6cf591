"""`Tensor`, the functions on it, and the recording of what they do."""

# `Tensor`'s methods and the modules that implement them need each other, so the class comes first.
from nbtensor.arrays.tensor import Tensor

# isort: split
from nbtensor.arrays import shortcuts

shortcuts.install()

__all__ = ["Tensor"]

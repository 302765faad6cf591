"""What the built-in layers share."""

from typing import Any

from nbtensor.mx.gluon.block import Described, HybridBlock
from nbtensor.mx.gluon.parameter import Parameter


class Layer(Described, HybridBlock):
    def _add(self, name: str, shape: tuple[int, ...], init: Any, **options: Any) -> Parameter:
        return self.params.get(name, shape=shape, init=init, allow_deferred_init=True, **options)

    def _size_of(self, x: Any, axis: int, rank: int | None = None) -> int:
        """One of the sizes of the first input, from which parameters get their shapes."""
        if not -x.ndim <= axis < x.ndim or rank not in (None, x.ndim):
            raise ValueError(
                f"Deferred initialization of {self.name} failed: its input has shape {x.shape}, "
                f"but needs {rank or f'an axis {axis}, so more'} axes. Is the batch axis missing?"
            )
        return x.shape[axis]


class Unsaid(Layer):
    """A layer that Gluon prints without its settings, as a block with no children."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n\n)"

"""Modules that are made of other modules."""

from collections.abc import Callable, Iterator
from typing import Any

from nbtensor.nn.module import Module


class Sequential(Module):
    """Calls its layers in turn, each on the result of the last. A layer may be a plain function."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for layer in layers:
            self.append(layer)

    def append(self, layer: Callable[[Any], Any]) -> "Sequential":
        """Add a layer at the end."""
        self[len(self)] = layer
        return self

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    # The layers are attributes named "0", "1", ..., which gives their parameters PyTorch's names.
    def __iter__(self) -> Iterator[Any]:
        return iter([layer for name, layer in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(name.isdigit() for name in vars(self))

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        return Sequential(*chosen) if isinstance(index, slice) else chosen

    def __setitem__(self, index: int, layer: Callable[[Any], Any]) -> None:
        if isinstance(layer, type) or not callable(layer):
            raise TypeError(
                f"Sequential: layer {index} is {layer!r}. Pass each layer as an argument of its "
                "own, with its brackets: nn.Sequential(nn.Linear(2, 8), nn.ReLU()), or *layers."
            )
        if not -len(self) <= index <= len(self):
            raise IndexError(f"Sequential: there is no layer {index} among {len(self)}.")
        setattr(self, str(index + len(self) if index < 0 else index), layer)

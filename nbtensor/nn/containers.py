"""Modules that are made of other modules."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from nbtensor.core.modes import MODE
from nbtensor.graph.scopes import call_path
from nbtensor.nn import activations
from nbtensor.nn.layers import (
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    Embedding,
    Flatten,
    Identity,
    Linear,
    Unflatten,
)
from nbtensor.nn.module import Module

# These take microseconds, so `Sequential` tells them their name and the calls that led to them,
# where `Module.__call__` and each op would search for those. That is right only for a layer that
# runs no user's code, so a subclass is called as usual. Leaving a class out costs only time.
_LEAF_LAYERS = frozenset({
    Linear, Embedding, Flatten, Unflatten, Identity, Dropout, Dropout1d, Dropout2d, Dropout3d,
    activations.ReLU, activations.ReLU6, activations.LeakyReLU, activations.PReLU, activations.ELU,
    activations.SELU, activations.GELU, activations.SiLU, activations.Mish, activations.Sigmoid,
    activations.LogSigmoid, activations.Tanh, activations.Hardtanh, activations.Softplus,
    activations.Softmax, activations.LogSoftmax, activations.GLU,
})  # fmt: skip


class _Numbered(Module):
    """The layers are attributes named "0", "1", ..., so their parameters get PyTorch's names."""

    _is_container = True

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for name, layer in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(name.isdigit() for name in vars(self))

    def __setitem__(self, index: int, layer: Callable[[Any], Any]) -> None:
        if isinstance(layer, list | tuple):
            raise TypeError(
                f"{type(self).__name__}: layer {index} is a {type(layer).__name__}. "
                "Leave out its brackets, or unpack it, as in nn.Sequential(*layers)."
            )
        if isinstance(layer, type) or not callable(layer):
            raise TypeError(
                f"{type(self).__name__}: layer {index} is {layer!r}. Give each layer its brackets, "
                "as in nn.Sequential(nn.Linear(2, 8), nn.ReLU()) or nn.ModuleList([nn.ReLU()])."
            )
        if not -len(self) <= index <= len(self):
            raise IndexError(f"{type(self).__name__}: there is no layer {index} among {len(self)}.")
        setattr(self, str(index + len(self) if index < 0 else index), layer)

    def append(self, layer: Callable[[Any], Any]) -> Self:
        """Add a layer at the end."""
        self[len(self)] = layer
        return self

    def extend(self, layers: Iterable[Callable[[Any], Any]]) -> Self:
        """Add layers at the end."""
        for layer in layers:
            self.append(layer)
        return self


class Sequential(_Numbered):
    """Calls its layers in turn, each on the result of the last. A layer may be a plain function."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self.extend(layers)

    def forward(self, x: Any) -> Any:
        mode = MODE.get()
        calls = call_path(mode.frame, 0) if mode.recording else None
        for name, layer in vars(self).items():
            if name.isdigit():
                is_leaf = type(layer) in _LEAF_LAYERS
                x = layer._forward_in_scope(name, (x,), {}, calls) if is_leaf else layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        return Sequential(*chosen) if isinstance(index, slice) else chosen


class ModuleList(_Numbered):
    """A list of modules, for your own `forward` to call."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        return ModuleList(chosen) if isinstance(index, slice) else chosen


class ModuleDict(Module):
    """Modules by name, for your own `forward` to call."""

    _is_container = True

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        self.update(modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add these modules, in place of any with the same names."""
        for name, module in dict(modules).items():
            self[name] = module

    def __setitem__(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"ModuleDict: {name!r} is {module!r}. Pass a module, as nn.ReLU().")
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise KeyError(
                f"ModuleDict: {name!r} cannot name a module. Choose a string with no dot that is "
                "not the name of a method."
            )
        setattr(self, name, module)

    def __getitem__(self, name: str) -> Module:
        return dict(self.items())[name]

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.items())

    def keys(self) -> list[str]:
        """The names, in order."""
        return [name for name, _ in self.items()]

    def values(self) -> list[Module]:
        """The modules, in order."""
        return self.children()

    def items(self) -> list[tuple[str, Module]]:
        """(name, module) pairs, in order."""
        return self.named_children()

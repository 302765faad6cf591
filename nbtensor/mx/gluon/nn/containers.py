"""Blocks that are made of other blocks, or of a function."""

from collections.abc import Callable, Iterator
from typing import Any

from nbtensor.mx import nd
from nbtensor.mx.base import require
from nbtensor.mx.gluon.block import Block, Described, HybridBlock


class _Chain(Block):
    def add(self, *blocks: Block) -> None:
        """Put blocks at the end."""
        for block in blocks:
            self.register_child(block)

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._children.values())

    def __getitem__(self, key: int | slice) -> Any:
        if not isinstance(key, slice):
            return list(self)[key]
        part = type(self)(prefix=self._prefix)
        part.add(*list(self)[key])
        return part

    def _pass_through(self, x: Any) -> Any:
        for block in self._children.values():
            x = block(x)
        return x


class Sequential(_Chain):
    """Calls its blocks in turn, each on the result of the last."""

    def forward(self, x: Any) -> Any:
        return self._pass_through(x)


class HybridSequential(_Chain, HybridBlock):
    """A `Sequential` of hybrid blocks, which `hybridize()` compiles as a whole."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self._pass_through(x)


def _checked(function: Any) -> Any:
    if isinstance(function, str):
        require(hasattr(nd, function), f"nd has no function called {function!r}.")
    elif not callable(function):
        raise ValueError(f"Pass a function or the name of one in nd, not {function!r}.")
    return function


class _OfFunction(Described):
    def __init__(self, function: str | Callable[..., Any], prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._function = _checked(function)

    def extra_repr(self) -> str:
        return str(getattr(self._function, "__name__", self._function))


class Lambda(_OfFunction):
    """A function of arrays as a block. It may be the name of one in `nd`."""

    def forward(self, *args: Any) -> Any:
        function = self._function
        return (getattr(nd, function) if isinstance(function, str) else function)(*args)


class HybridLambda(_OfFunction, HybridBlock):
    """A function of `F` and arrays as a hybrid block. It may be the name of one in `nd`."""

    def hybrid_forward(self, F: Any, *args: Any) -> Any:
        function = self._function
        return getattr(F, function)(*args) if isinstance(function, str) else function(F, *args)

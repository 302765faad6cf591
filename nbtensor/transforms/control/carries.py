"""Holding a carry, or the results of two branches, to one structure, shape and dtype."""

from collections.abc import Iterable, Sequence
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.tensor import Number, Tensor
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.dtypes import DType, default_for
from nbtensor.graph.errors import DTypeError, ShapeError

# Like Python's numbers, these have no dtype until they meet a tensor.
_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class Nest:
    """The leaves of a nest, each with its path, such as `[0]['h']`. None is no leaf."""

    def __init__(self, name: str, nest: Any) -> None:
        self._name = name
        self._outline = map_leaves(lambda leaf: None if leaf is None else ..., nest)
        self.at = dict(zip(_paths(self._outline), _present(nest), strict=True))
        self.paths, self.leaves = list(self.at), list(self.at.values())
        for path, leaf in self.at.items():
            if isinstance(leaf, str) or callable(leaf):
                raise TypeError(
                    f"{name}{path} is a {type(leaf).__name__}, but only tensors and numbers go "
                    "through a loop or a branch. Let the function use it from outside."
                )

    def filled(self, leaves: Iterable[Any]) -> Any:
        """The same structure with other leaves."""
        supply = iter(leaves)
        return map_leaves(lambda leaf: leaf and next(supply), self._outline)

    def leaves_in(self, other: "Nest", rule: str) -> list[Any]:
        """The leaves of a nest that must have this structure, in the order of our own."""
        if other.at.keys() != self.at.keys():
            raise TypeError(f"{self._name} is {self}, but {other._name} is {other}. {rule}")
        return [other.at[path] for path in self.paths]

    def check(
        self, ours: Sequence[Tensor], other: str, theirs: Sequence[Tensor], rule: str
    ) -> None:
        """Raise unless the two have the same shapes and dtypes."""
        for path, a, b in zip(self.paths, ours, theirs, strict=True):
            where = f", at {path}," if path else ""
            if a.shape != b.shape:
                raise ShapeError(
                    f"{self._name}{where} has shape {a.shape}, but {other} has shape {b.shape}. "
                    f"{rule} Use nbt.broadcast_to or pad to give both one shape."
                )
            if a.dtype != b.dtype:
                raise DTypeError(
                    f"{self._name}{where} is {a.dtype}, but {other} is {b.dtype}. {rule} Convert "
                    "one with .astype(dtype)."
                )

    def __str__(self) -> str:
        return repr(self._outline).replace("Ellipsis", "tensor")


def _present(nest: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(nest) if leaf is not None]


def _paths(outline: Any, path: str = "") -> list[str]:
    if outline is None or outline is ...:
        return [path] if outline else []
    items = outline.items() if isinstance(outline, dict) else enumerate(outline)
    return [found for key, item in items for found in _paths(item, f"{path}[{key!r}]")]


def is_weak(leaf: Any) -> bool:
    return type(leaf) in _KINDS or (type(leaf) is Number and leaf.dtype.kind == "f")


def device_among(leaves: Iterable[Any]) -> Device:
    devices = (x.device for x in leaves if isinstance(x, Tensor))
    return next((device for device in devices if device is not CPU), CPU)


def as_tensor(leaf: Any, device: Device, like: DType | None = None) -> Tensor:
    """A number takes the dtype `like`, if that can hold its kind."""
    if not is_weak(leaf):
        return asarray(leaf) if isinstance(leaf, Tensor) else asarray(leaf, device=device)
    kind = _KINDS.get(type(leaf), "f")
    dtype = like if like is not None and _RANKS[kind] <= _RANKS[like.kind] else default_for(kind)
    return asarray(leaf, dtype, device=device)

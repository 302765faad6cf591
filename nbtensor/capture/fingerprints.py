"""Keys that tell two traces, or two values, apart."""

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from nbtensor.graph.subgraph import Subgraph

_LABELS = ("name", "owner")  # attributes that change no result


def fingerprint(graph: Subgraph) -> Hashable:
    """Equal for graphs with the same structure, shapes, dtypes and constants."""
    rows, wiring = graph.flattened()
    nodes = ((node.op, sources, node.device, frozen_attrs(node.attrs)) for node, sources in rows)
    return tuple(nodes), wiring


def frozen_attrs(attrs: dict[str, Any]) -> Hashable:
    return tuple((name, frozen(value)) for name, value in attrs.items() if name not in _LABELS)


def frozen(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(frozen, value))
    if isinstance(value, dict):
        return tuple((key, frozen(item)) for key, item in value.items())
    if isinstance(value, bool):  # or True would be 1
        return bool, value
    if isinstance(value, slice):
        return slice, value.start, value.stop, value.step
    if isinstance(value, np.generic | float):  # by their bits: NaN is itself, and -0.0 is not 0.0
        return type(value).__name__, np.asarray(value).tobytes()
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, np.dtype):  # a dtype compares equal to too much, None included
        return np.dtype, value.str
    if type(value) is Subgraph:
        return Subgraph, fingerprint(value)
    return value if isinstance(value, Hashable) else IdentityKey(value)


class IdentityKey:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.value is self.value

"""Checking what a run is fed, and reading the sizes of the free axes from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Array, move, using
from nbtensor.graph.errors import DTypeError, GraphError, ShapeError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.graph.sizes import Shape, Symbol, evaluate, symbol, symbols_in
from nbtensor.static.contents import Contents, sentence
from nbtensor.static.plans import Plan


def as_feed(node: Node, value: Any) -> Array:
    """`value` as an array of the node's dtype, on its device. No whole number may change."""
    if isinstance(value, Tensor) and value._data is None:
        raise GraphError(
            f"{sentence(label(node))} was fed a symbolic tensor. Feed values, made outside "
            "`with graph:`."
        )
    try:
        with Switch(trace=None, recording=False):
            # Python's floats must not be rounded to float32 on their way to another dtype.
            plain = isinstance(value, float | complex | list | tuple)
            exact = plain and node.dtype.kind in "fc"
            array: Array = asarray(value, node.dtype if exact else None)._data
            if plain and not exact and array.dtype.kind == "f":
                array = asarray(value, np.float64)._data
    except (ValueError, TypeError) as error:
        kind = ShapeError if isinstance(error, ShapeError) else DTypeError
        raise kind(f"{sentence(label(node))} cannot be fed {value!r:.60}. {error}") from None
    array = move(array, node.device)
    if array.dtype == node.dtype:
        return array
    if array.dtype.kind == "c" and node.dtype.kind != "c":
        raise DTypeError(f"{sentence(label(node))} is {node.dtype}, but was fed {array.dtype}.")
    with using(node.device), np.errstate(all="ignore"):
        converted = array.astype(node.dtype)
        if node.dtype.kind in "biu" and not bool((converted == array).all()):
            raise DTypeError(
                f"{sentence(label(node))} is {node.dtype}, which cannot hold the {array.dtype} "
                "values that it was fed. Round them first, or give it another dtype."
            )
    return converted


def free_sizes(
    contents: Contents, plan: Plan, fed: Sequence[Node], shapes: Sequence[Shape]
) -> dict[str, int]:
    """The size of each free axis. A feed that the run does not need may differ from the others."""
    sizes: dict[str, int] = {}
    setters: dict[str, Node] = {}
    needed = set(plan.fed)
    pairs = sorted(zip(fed, shapes, strict=True), key=lambda pair: pair[0] not in needed)
    for node, shape in pairs:
        fits = len(shape) == node.ndim and all(
            isinstance(want, Symbol) or want == size
            for want, size in zip(node.shape, shape, strict=True)
        )
        if not fits:
            raise _misfit(node, shape, _advice(node.shape, shape))
        for want, size in zip(node.shape, shape, strict=True):
            if isinstance(want, Symbol) and want == symbol(name := repr(want)):
                first = setters.setdefault(name, node)
                if sizes.setdefault(name, size) != size and node in needed:
                    raise _misfit(
                        node,
                        shape,
                        f"{name} is {sizes[name]} in {label(first)}. If they may differ, name "
                        "the axes apart, as in graph.placeholder('x', ('rows', 3)).",
                    )
    for name in sorted(plan.symbols - sizes.keys()):
        owners = [label(n) for n in contents.placeholders if symbol(name) in n.shape]
        user = next(n for n in plan.nodes if name in symbols_in([n.shape, *n.attrs.values()]))
        raise GraphError(
            f"{sentence(label(user))} needs the size of the free axis {name!r}. Feed "
            f"{' or '.join(owners) or 'a placeholder that has it'}."
        )
    for node, shape in pairs:
        if node in needed and (wanted := evaluate(node.shape, sizes)) != shape:
            raise _misfit(node, shape, f"With the other feeds, it must be {wanted}.")
    return sizes


def _misfit(node: Node, shape: Shape, advice: str) -> ShapeError:
    return ShapeError(
        f"{sentence(label(node))} has shape {node.shape}, but was fed shape {shape}. {advice}"
    )


def _advice(wanted: Shape, given: Shape) -> str:
    if wanted[1:] == given and isinstance(wanted[0], Symbol):
        return "For one sample, feed x[None]."
    if len(wanted) == len(given) + 1 and wanted[-1] == 1:
        return "For a column, feed x[..., None]."
    return "Reshape the feed, or leave that axis free with None."

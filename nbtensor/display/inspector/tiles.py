"""The kernel's answers to widgets/inspector/tiles.js: squares of a slice, at any zoom."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtensor.display import numbers
from nbtensor.display.card.blocks import Extremes, Means, Pair
from nbtensor.display.card.reading import real, slabs
from nbtensor.display.card.sources import Array, ArraySource, Index
from nbtensor.display.card.summary import SAMPLE_SIZE, sampled_index, values_to_read
from nbtensor.display.options import options

SIDE = 128  # blocks along each side of a tile

BAD, EMPTY = 1, 2  # flags: the block holds a NaN or an infinity; it holds no good value

Message = dict[str, Any]


@dataclass(frozen=True)
class Tile:
    """Layers of float64 and one of flags, each with a number for every block.

    `values` alone describes single real values. Complex ones add `real` and `imag`, and blocks
    read by their extremes add `lows` and `highs`.
    """

    layers: dict[str, Array]
    flags: Array
    sampled: bool = False


def read_tile(
    source: ArraySource,
    axes: tuple[int | None, int],
    index: Index,
    block: Pair,
    place: Pair,
    *,
    extremes: bool,
) -> Tile:
    """The tile at `place` of the slice through `index` whose `axes` run down and across.

    A block's value is the mean of its good values, or with `extremes` the one farthest from 0.
    The sides of a block are powers of two.
    """
    shown = [axis for axis in axes if axis is not None]
    is_huge = math.prod(source.shape[axis] for axis in shown) > options.read_limit
    steps = _steps(source, axes, block) if is_huge else [1, 1]
    key: list[int | slice] = list(index)
    for axis, length, step, i in zip(axes, block, steps, place, strict=True):
        if axis is not None:
            key[axis] = slice(i * SIDE * length, (i + 1) * SIDE * length, step)
    is_turned = shown != sorted(shown)  # it is read as it lies, and turned afterwards
    tall, wide = (length // step for length, step in zip(block, steps, strict=True))
    with source.working():
        part = source[tuple(key)]
        if block == (1, 1):
            tile = _values(part)
        else:
            tile = _blocks(part, (wide, tall) if is_turned else (tall, wide), extremes)
    layers = {name: layer.T if is_turned else layer for name, layer in tile.layers.items()}
    return Tile(layers, tile.flags.T if is_turned else tile.flags, max(steps) > 1)


def _steps(source: ArraySource, axes: tuple[int | None, int], block: Pair) -> list[int]:
    """Steps that keep a tile within a sample's size, and still land in every block."""
    sizes = [
        1 if axis is None else min(source.shape[axis], SIDE * length)
        for axis, length in zip(axes, block, strict=True)
    ]
    steps = [1, 1]
    limit = min(SAMPLE_SIZE, options.read_limit)
    while sizes[0] / steps[0] * sizes[1] / steps[1] > limit and steps != list(block):
        steps[int(block[1] // steps[1] > block[0] // steps[0])] *= 2
    return steps


def _values(part: ArraySource) -> Tile:
    fetched = part.fetch().reshape(-1, part.shape[-1])
    masked, values = np.ma.getmaskarray(fetched), np.asarray(fetched)
    layers = {"values": real(values)}
    if values.dtype.kind == "c":
        layers |= {"real": real(values.real), "imag": real(values.imag)}
    flags = np.where(masked, EMPTY, np.where(np.isfinite(layers["values"]), 0, BAD | EMPTY))
    return Tile(layers, flags)


def _blocks(part: ArraySource, block: Pair, extremes: bool) -> Tile:
    shape = part.size // part.shape[-1], part.shape[-1]
    reader = Extremes(shape, block) if extremes else Means(shape, block)
    for slab in slabs(part):
        reader.add(slab)
    if isinstance(reader, Means):
        layers = {"values": reader.means()}
    else:
        lows, highs = reader.ends()
        layers = {"values": np.where(-lows > highs, lows, highs), "lows": lows, "highs": highs}
    return Tile(layers, BAD * reader.bad + EMPTY * reader.empty)


def answer(panes: Sequence[ArraySource], question: Message) -> tuple[Message, list[bytes]]:
    """Strict JSON and its buffers. Values travel as bytes or as text, for JSON has no NaN."""
    index = tuple(question["index"])
    match question["ask"]:
        case "tile":
            tile = read_tile(
                panes[question["pane"]],
                (question["down"], question["across"]),
                index,
                (question["block"][0], question["block"][1]),
                (question["place"][0], question["place"][1]),
                extremes=question["extremes"],
            )
            layers = [layer.astype("<f8").tobytes() for layer in tile.layers.values()]
            facts = {"shape": tile.flags.shape, "layers": [*tile.layers], "sampled": tile.sampled}
            return facts, [tile.flags.astype(np.uint8).tobytes(), *layers]
        case "values":
            return {"texts": [_exact_text(pane, index) for pane in panes]}, []
        case "bad":
            found = [next_bad(pane, index) for pane in panes]
            # Those after `index` come first, and then the search wraps round.
            places = sorted((place <= index, place) for place in found if place is not None)
            return {"index": places[0][1] if places else None}, []
    raise ValueError(f"The inspector asked for {question['ask']!r}, which has no answer.")


def next_bad(source: ArraySource, after: Index) -> Index | None:
    """The index of the next NaN or infinity in C order, wrapping round at the end."""
    with source.working():
        read, steps = values_to_read(source)
        start = 0
        for i, step, size in zip(after, steps, read.shape, strict=True):
            start = start * size + i // step
        for first in (start + 1, 0):
            for slab in slabs(read, first):
                if slab.good is not None:
                    skipped = max(0, first - slab.start)
                    bad = slab.bad()[skipped:]
                    if bool(bad.any()):
                        position = slab.start + skipped + slab.first(bad)
                        return sampled_index(position, source.shape, steps)
    return None


def _exact_text(source: ArraySource, index: Index) -> str:
    with source.working():
        value = source[index].fetch()[()]
    if not isinstance(value, np.generic):
        return "masked"
    return str(value).strip("()").replace("nan", "NaN").replace("-", numbers.MINUS)

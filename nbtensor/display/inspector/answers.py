"""The kernel's answers to the questions of widgets/inspector-kernel.js."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.display import numbers
from nbtensor.display.card.reading import pieces
from nbtensor.display.card.sources import Index, Source
from nbtensor.display.card.summary import sampled_index, values_to_read
from nbtensor.display.inspector.tiles import read_tile

Message = dict[str, Any]


def answer(panes: Sequence[Source], question: Message) -> tuple[Message, list[bytes]]:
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


def next_bad(source: Source, after: Index) -> Index | None:
    """The index of the next NaN or infinity in C order, wrapping round at the end."""
    with source.working():
        read, steps = values_to_read(source)
        start = 0
        for i, step, size in zip(after, steps, read.shape, strict=True):
            start = start * size + i // step
        for first in (start + 1, 0):
            for piece in pieces(read, first):
                if piece.good is not None:
                    skipped = max(0, first - piece.start)
                    bad = piece.bad()[skipped:]
                    if bool(bad.any()):
                        position = piece.start + skipped + piece.first(bad)
                        return sampled_index(position, source.shape, steps)
    return None


def _exact_text(source: Source, index: Index) -> str:
    with source.working():
        value = source[index].fetch()[()]
    if not isinstance(value, np.generic):
        return "masked"
    return str(value).strip("()").replace("nan", "NaN").replace("-", numbers.MINUS)

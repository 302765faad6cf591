"""The plain text of an array on a device, for which only the values that it prints are copied."""

import itertools
from typing import Any

import numpy as np

from nbtensor.display.card.sources import Source


def values_text(source: Source, **style: Any) -> str:
    """As `np.array2string` writes the array, given the same `style`."""
    settings = np.get_printoptions()
    edge = settings["edgeitems"]
    with source.working():
        if source.size <= settings["threshold"]:
            return np.array2string(source.fetch(), **style)
        # One more value than is printed stays in the middle of a long axis, to become the "...".
        cuts = [
            [slice(0, edge + 1), slice(size - edge, size)] if size > 2 * edge else [slice(None)]
            for size in source.shape
        ]
        corners = np.empty([len(cut) for cut in cuts], object)
        for place in itertools.product(*map(range, corners.shape)):
            corners[place] = source[
                tuple(cut[i] for cut, i in zip(cuts, place, strict=True))
            ].fetch()
    return np.array2string(np.block(corners.tolist()), threshold=0, **style)

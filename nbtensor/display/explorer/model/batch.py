"""Which axis of each value counts the samples. Sizes cannot tell, as two axes may be as long."""

import math

from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.model.layers import Layers


def batch_axes(layers: Layers) -> dict[Item, int]:
    """The input's first axis, or its second if a recurrence or an attention takes steps first."""
    if not layers.inputs or len(layers.inputs[0].shape) < 2:
        return {}
    second = _followed(layers, 1)
    takes_steps_first = any(second.get(x.inputs[0]) == 1 for x in layers.whole.items if x.steps)
    takes_steps_first |= any(second.get(x) == 0 for x in layers.whole.attention)
    return second if takes_steps_first else _followed(layers, 0)


def _followed(layers: Layers, axis: int) -> dict[Item, int]:
    """Where an axis of the first input lies in each value that still has it."""
    found, size = {layers.inputs[0]: axis}, layers.inputs[0].shape[axis]
    for item in layers.whole.items:
        for place in (_moved(item, x, found[x]) for x in item.inputs if x in found):
            if place is not None and (item.several or item.shape[place : place + 1] == (size,)):
                found[item] = place
                break
    return found


def _moved(item: Item, source: Item, axis: int) -> int | None:
    if item.op == "transpose":
        return int(item.attrs["axes"].index(axis))
    if item.op == "index":
        key = item.attrs["key"]
        at = [i for i, part in enumerate(key) if part is not None][axis]
        kept = sum(part is None or isinstance(part, slice) for part in key[:at])
        return kept if isinstance(key[at], slice) else None
    if item.op == "reshape":
        wanted = math.prod(source.shape[:axis]), source.shape[axis]
        places = (i for i, n in enumerate(item.shape) if (math.prod(item.shape[:i]), n) == wanted)
        return next(places, None)
    if item.op == "embedding" or item.several or source.several:
        return axis
    if len(item.shape) >= len(source.shape):  # as in broadcasting
        return axis + len(item.shape) - len(source.shape)
    reduced = item.attrs.get("axes", ())
    return None if axis in reduced else axis - sum(other < axis for other in reduced)

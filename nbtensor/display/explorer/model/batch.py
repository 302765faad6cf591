"""What the axes of a model's values mean, as far as its graph shows: samples, steps and classes."""

from collections.abc import Sequence
from functools import cached_property

from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.model.following import Place, Trail, follow

_OF_MAPS = ("conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d")
_MOVES = ("transpose", "reshape")


class Axes:
    """`head` is the last product with a weight on the way to `output`."""

    def __init__(
        self, inputs: Sequence[Item], items: Sequence[Item], output: Item, head: Item | None
    ) -> None:
        self._inputs, self._items, self._output, self._head = inputs, items, output, head
        self._steps: dict[Item, Trail] = {}

    @cached_property
    def batch(self) -> Trail:
        """An axis of the first input along which nothing is mixed, best one that lasts to the end.

        It has no places if there is no such axis, as for one sequence or one graph.
        """
        first = next((x for x in self._inputs if len(x.shape) > 1), None)
        if first is None:
            return Trail({})
        end = self._output if self._output.shape else self._head or self._output
        trails = [follow(self._items, {first: axis}) for axis in (0, 1)]
        trails = [t for t in trails if all(x.place > end.place for x in t.mixing)]
        trail = min(trails, key=lambda t: end not in t.places, default=Trail({}))
        for other in self._inputs:
            if trail.places and other is not first:
                trail.places = self._meeting(other, trail, first) | trail.places
        return trail

    @property
    def samples(self) -> int:
        return next((place.size for place in self.batch.places.values()), 0)

    def _meeting(self, other: Item, batch: Trail, first: Item) -> dict[Item, Place]:
        """The samples of another input lie along the axis that meets those of the first."""
        for axis, size in enumerate(other.shape[:2]):
            if size == batch.places[first].size:
                places = follow(self._items, {other: axis}).places
                shared = [places[x] == batch.places[x] for x in places if x in batch.places]
                if shared and all(shared):
                    return places
        return {}

    @cached_property
    def classes(self) -> int | None:
        """The axis of the output that the last weights have made."""
        if (head := self._head) is None or not head.shape:
            return None
        axis = 1 if head.op.startswith("conv") else len(head.shape) - 1
        return follow(self._items, {head: axis}).whole_axis(self._output)

    def is_map(self, item: Item) -> bool:
        """Whether it is (batch, channels, height, width), as a convolution gives or takes."""
        has_area = len(item.shape) == 4 and 1 not in item.shape[2:]
        return has_area and self._channels.whole_axis(item) == 1

    @cached_property
    def _channels(self) -> Trail:
        makers = [x for x in self._items if x.op in _OF_MAPS]
        maps = {x: 1 for maker in makers for x in (maker, *maker.inputs[:1]) if len(x.shape) == 4}
        for item in reversed(self._items):  # what is only scaled or padded on its way in
            for source in item.inputs if item in maps and item.op not in _MOVES else ():
                if len(source.shape) == 4 and source.shape[:2] == item.shape[:2]:
                    maps[source] = 1
        return follow(self._items, maps)

    def steps(self, embedding: Item) -> Trail:
        """Along the text that an embedding reads. It has no places if that is no row of tokens."""
        if embedding not in self._steps:
            ids = embedding.inputs[1]
            axes = [n for n in range(len(ids.shape)) if n != self.batch.whole_axis(ids)]
            self._steps[embedding] = follow(self._items, {ids: axes[0]} if len(axes) == 1 else {})
        return self._steps[embedding]

"""An op with its weights hung beneath it, so that the data flows along one straight line."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nbtensor.display.graph.outline import Box, Link
from nbtensor.display.graph.scene import Rect, text_width

DROP = 46  # from the op to the leaves beneath it

_MOST_HUNG = 3
_GAP = 10


@dataclass(frozen=True)
class Stack:
    """What Graphviz places as one node."""

    top: Box
    hung: tuple[Link, ...] = ()

    @property
    def size(self) -> tuple[int, int]:
        width, height = self.top.size
        if not self.hung:
            return width, height
        lowest = max(link.source.size[1] for link in self.hung)
        return max(width, self._span), height + DROP + lowest

    def places(self, area: Rect) -> dict[Box, Rect]:
        """Where each box lies if the stack fills `area`. The top one comes last."""
        width, height = self.top.size
        places, x = {}, area.x + (area.width - self._span) / 2
        for link in self.hung:
            size, slot = link.source.size, _slot(link)
            places[link.source] = Rect(x + (slot - size[0]) / 2, area.y + height + DROP, *size)
            x += slot + _GAP
        return {**places, self.top: Rect(area.x + (area.width - width) / 2, area.y, width, height)}

    @property
    def _span(self) -> int:
        return sum(_slot(link) + _GAP for link in self.hung) - _GAP


def find_stacks(boxes: Sequence[Box], links: Sequence[Link]) -> list[Stack]:
    """Hang each leaf that one op alone reads under that op, if one other link leads into it."""
    readers = Counter(link.source for link in links)
    into = defaultdict(list)
    for link in links:
        into[link.target].append(link)
    stacks = {}
    for box in boxes:
        hung = [
            link
            for link in into[box]
            if link.source.is_source
            and not into[link.source]
            and not link.orders_only
            and readers[link.source] == 1
            and link.source.frame is box.frame
        ]
        if len(hung) == len(into[box]):
            hung = hung[1:]
        suits = len(into[box]) - len(hung) == 1 and len(hung) <= _MOST_HUNG
        stacks[box] = Stack(box, tuple(hung) if suits else ())
    beneath = {link.source for stack in stacks.values() for link in stack.hung}
    return [stack for box, stack in stacks.items() if box not in beneath]


def label_width(link: Link) -> int:
    return text_width(link.label, 11)


def _slot(link: Link) -> int:
    width = max(link.source.size[0], label_width(link) + 4)
    return width + width % 2

"""In a static graph that is split: where each part runs, and what passes between places."""

import math
from collections.abc import Iterable

from nbtensor.display import numbers, palette
from nbtensor.display.graph import wording
from nbtensor.display.graph.folding import Folding
from nbtensor.display.graph.items import Item
from nbtensor.display.graph.outline import Place
from nbtensor.display.graph.parts import Part
from nbtensor.display.graph.survey import Survey
from nbtensor.graph.sizes import Symbol

CLIENT = "client"


class Placement:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        names = {item.worker for item in (*survey.leaves, *survey.operations)} - {""}
        workers = sorted(names - {CLIENT}, key=lambda name: (len(name), name))
        self.places = {
            name: Place(wording.tidy(name), palette.WORKERS[number % len(palette.WORKERS)])
            for number, name in enumerate(workers)
        }
        if workers and CLIENT in names:
            self.places[CLIENT] = Place(CLIENT, palette.GREY)
        self._known: dict[Part, tuple[Place, ...]] = {}

    def of(self, part: Part) -> tuple[Place, ...]:
        """Every place that has something of `part`."""
        if self.places and part not in self._known:
            names = {item.worker for inner in part.walk() for item in inner.items.values()}
            self._known[part] = tuple(p for name, p in self.places.items() if name in names)
        return self._known.get(part, ())

    def transfers(self, folding: Folding) -> dict[tuple[Part, Part], str]:
        """For each link on which values change place, their size. Each goes to a place once."""
        moved: dict[tuple[Part, Part], list[Item]] = {}
        arrived: set[tuple[Item, str]] = set()
        for reader in self._survey.operations if self.places else ():
            for position, source in enumerate(reader.inputs):
                crosses = source.worker and reader.worker and source.worker != reader.worker
                if crosses and (source, reader.worker) not in arrived:
                    arrived.add((source, reader.worker))
                    part = self._survey.tree.source_of(reader, position)
                    ends = folding.unit_of[part], folding.unit_of[reader.part]
                    moved.setdefault(ends, []).append(source)
        return {ends: _size(items) for ends, items in moved.items()}


def _size(items: Iterable[Item]) -> str:
    """`1.5 KiB`, or with a free axis `128 B × batch`."""
    total = sum(math.prod(item.shape) * item.dtype.itemsize for item in items)
    if not isinstance(total, Symbol):
        return numbers.byte_size(total)
    terms = sorted(total.terms, key=lambda term: (-len(term[0]), str(term[0])))
    words = [
        ("− " if n < 0 else "+ ") + " × ".join([numbers.byte_size(abs(n)), *map(str, axes)])
        for axes, n in terms
    ]
    return " ".join(words).removeprefix("+ ")

"""A graph as a listing, one line a box. The same graph always gives the same text."""

import itertools
from collections import Counter
from collections.abc import Sequence

from nbtensor.display.graph.outline import Box, Outline


def heading(outline: Outline) -> str:
    if outline.whole:
        return "a static graph"
    return " = ".join(part for part in (outline.name, outline.formula) if part) or "a result"


def graph_text(outline: Outline, findings: Sequence[str] = ()) -> str:
    counter = itertools.count(1)
    names = [box.face.name or f"%{next(counter)}" for box in outline.boxes]
    seen: Counter[str] = Counter()
    for place, name in enumerate(names):  # a tensor that was written to has had several values
        names[place] += "′" * seen[name]
        seen[name] += 1
    rows = [_row(box, name, names) for box, name in zip(outline.boxes, names, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            text.ljust(min(width, 44)) for text, width in zip(row, widths, strict=True) if width
        )
        for row in rows
    ]
    for link in outline.links:
        if link.orders and link.target.function != "group":
            place = outline.boxes.index(link.target)
            lines[place] = (
                f"{lines[place].rstrip()}  after {names[outline.boxes.index(link.source)]}"
            )
    name_of = dict(zip(outline.boxes, names, strict=True))
    lines += [
        f"transfer from {name_of[link.source]} to {name_of[link.target]}: {link.label}"
        for link in outline.links
        if link.transfer
    ]
    first = "Static graph" if outline.whole else f"Graph of {heading(outline)}"
    first += f" ({outline.count})"
    return "\n".join([first, *(f"  {line}".rstrip() for line in lines), *findings, *outline.notes])


def _row(box: Box, name: str, names: list[str]) -> tuple[str, ...]:
    face = box.face
    if box.is_source or not box.function:
        words = " ".join((face.title, *face.remarks))
        definition = name if face.name else f"{name} = {words}"
        definition += f" = {face.look}" if face.name and face.look else ""
    else:
        arguments = (names[each] if isinstance(each, int) else each for each in box.arguments)
        definition = f"{name} = {box.function}({', '.join(arguments)})"
    return (
        definition,
        box.shape,
        f"in {'/'.join(frame.face.heading for frame in box.frame.lineage)}" if box.frame else "",
        f"on {', '.join(place.name for place in face.places)}" if face.places else "",
        f"value {face.value.text}" if face.value else "",
        f"gradient {face.gradient.text}" if face.gradient else "",
    )

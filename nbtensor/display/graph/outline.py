"""What a picture of a graph says. It refers to no node or array, so it keeps none alive."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Role(Enum):
    LEAF = "leaf"
    OPERATION = "operation"
    BLOCK = "block"  # a folded scope
    EARLIER = "earlier"  # all that was cut off


@dataclass(frozen=True)
class Cell:
    text: str
    fill: str
    muted: bool = False
    alarm: bool = False


@dataclass(frozen=True)
class Panel:
    """A value or a gradient: as rows of cells, and as one line of text."""

    rows: tuple[tuple[Cell, ...], ...]
    text: str

    @property
    def alarm(self) -> bool:
        return any(cell.alarm for row in self.rows for cell in row)


@dataclass(frozen=True, eq=False)
class Frame:
    """An open scope, drawn round its boxes."""

    name: str
    remark: str
    parent: Frame | None

    @property
    def lineage(self) -> tuple[Frame, ...]:
        """The frames from the outermost to this one. Their number is bounded."""
        return (*self.parent.lineage, self) if self.parent else (self,)


@dataclass(frozen=True, eq=False)
class Box:
    role: Role
    title: str
    frame: Frame | None = None
    name: str = ""  # the user's name for a leaf or a result, in full
    function: str = ""  # with `arguments`, the box as a call
    arguments: tuple[int | str, ...] = ()  # places in `Outline.boxes`, and literals
    shape: str = ""
    remarks: tuple[str, ...] = ()
    device: str = ""  # given only where devices differ
    hint: str = ""
    value: Panel | None = None
    gradient: Panel | None = None


@dataclass(frozen=True, eq=False)
class Link:
    source: Box
    target: Box
    label: str


@dataclass(frozen=True)
class Outline:
    name: str
    formula: str
    shape: str
    dtype: str
    device: str
    count: str
    alarms: tuple[str, ...]
    boxes: tuple[Box, ...]  # each after its sources; the last is the result
    links: tuple[Link, ...]
    notes: tuple[str, ...]  # what was folded, cut or freed

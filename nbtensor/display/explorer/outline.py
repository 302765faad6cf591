"""What a picture of a graph says. Boxes, frames and links are fixed; their content changes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from nbtensor.display.explorer.hierarchy import Role


class StepStatus(Enum):
    """Where a box or a link stands in the pass that is being stepped through."""

    PLAIN = "plain"
    DONE = "done"
    NOW = "now"


class PanelCell(NamedTuple):
    text: str
    fill: str
    muted: bool = False
    alarm: bool = False


class Panel(NamedTuple):
    """A value or a gradient: as rows of cells, and as one line of text."""

    rows: tuple[tuple[PanelCell, ...], ...]
    text: str

    @property
    def alarm(self) -> bool:
        return any(cell.alarm for row in self.rows for cell in row)


class WorkerTag(NamedTuple):
    """A worker of a split graph, or the client."""

    name: str
    colour: str


class BoxContent(NamedTuple):
    """What a box or a frame shows at one step."""

    title: str
    name: str = ""  # the user's name for a leaf or a result, in full
    remarks: tuple[str, ...] = ()
    device: str = ""  # given only where devices differ
    hint: str = ""
    value: Panel | None = None
    gradient: Panel | None = None
    bar: float | None = None  # a folded group's gradient size, from 0 to 1
    turns: int = 0  # of a loop
    heat: str = ""  # a fill behind the title
    footnote: str = ""
    alarm: str = ""  # words, if the first NaN or the error is here
    state: StepStatus = StepStatus.PLAIN
    colour: str = ""  # of the state
    kind: str = ""  # in a static graph: "placeholder", "variable" or "update"
    item: int = -1  # the number of the node whose card it opens
    places: tuple[WorkerTag, ...] = ()  # where it runs, in a split graph
    tags: tuple[WorkerTag, ...] = ()  # those that it names: none that its frame already does

    @property
    def heading(self) -> str:
        return f"{self.title} × {self.turns}" if self.turns else self.title


class Flow(NamedTuple):
    """What a link shows at one step."""

    label: str
    state: StepStatus = StepStatus.PLAIN
    backward: bool = False
    amount: str = ""  # of the gradient that it hands back


@dataclass(frozen=True, eq=False)
class Frame:
    """An open group, drawn round its boxes."""

    number: int  # of its part
    content: BoxContent
    width: int  # of its heading
    parent: Frame | None

    @property
    def lineage(self) -> tuple[Frame, ...]:
        """The frames from the outermost to this one. Their number is bounded."""
        return (*self.parent.lineage, self) if self.parent else (self,)


@dataclass(frozen=True, eq=False)
class Box:
    number: int  # of its part
    role: Role
    content: BoxContent  # in the first view
    size: tuple[int, int]  # enough for every step
    beside: bool  # the gradient is beside the value, and not beneath it
    frame: Frame | None = None
    is_result: bool = False
    function: str = ""  # with `arguments`, the box as a call
    arguments: tuple[int | str, ...] = ()  # places in `Outline.boxes`, and literals
    shape: str = ""

    @property
    def is_source(self) -> bool:
        return self.role in (Role.LEAF, Role.CARRIED)

    @property
    def is_captioned(self) -> bool:
        """Whether something is written or drawn just above it."""
        return bool(
            self.content.turns or self.content.alarm or (self.content.name and self.function)
        )


@dataclass(frozen=True, eq=False)
class Link:
    source: Box
    target: Box
    label: str
    orders_only: bool = False  # the target runs later, but reads nothing
    orders: bool = False  # it must run later, whether or not it reads something too
    transfer: bool = False  # values go from one place to another; the label gives their size


@dataclass(frozen=True)
class Outline:
    name: str
    formula: str
    shape: str
    dtype: str
    device: str
    count: str
    alarms: tuple[str, ...]
    boxes: tuple[Box, ...]  # each after its sources
    links: tuple[Link, ...]
    notes: tuple[str, ...]  # what was folded, left out or freed
    whole: bool = False  # it is of a whole static graph, and not of one result

"""One way to fold a graph: its outline, and its scene at any step."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from nbtensor.display import numbers, palette
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.boxes import heading_width, measure_box
from nbtensor.display.explorer.content import Describer, amount_text
from nbtensor.display.explorer.drawing import Drawing
from nbtensor.display.explorer.folding import MOST_BOXES, MOST_LINKS, Folding
from nbtensor.display.explorer.heat import COLOURS, Heat, written
from nbtensor.display.explorer.hierarchy import Edge, Part, Role
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.outline import (
    Box,
    BoxContent,
    Flow,
    Frame,
    Link,
    Outline,
    StepStatus,
)
from nbtensor.display.explorer.scene import Scene
from nbtensor.display.explorer.steps import Cursor, Passes, ViewMode, add_up, item_at
from nbtensor.graph.node import TINY

_MOST_ARGUMENTS = 8
_LONGEST_FORMULA = 60
_SAMPLED_TURNS = 7
_ORDINALS = ("1st", "2nd", "3rd")


class Picture:
    """`start` is the cursor that the outline shows."""

    def __init__(self, describer: Describer, opened: Sequence[Part], start: Cursor) -> None:
        self.describer, self.snapshot, self.start = describer, describer.snapshot, start
        self.folding = Folding(self.snapshot.hierarchy, opened)
        self.passes = Passes(self.folding)
        self.loops = [
            part for part in (*self.folding.opened, *self.folding.units) if part.role is Role.LOOP
        ]
        self._samples = [start, *self._sampled_turns()]
        self.heat = Heat(self.snapshot, self.folding.units, self._samples)
        self._places = {unit: place for place, unit in enumerate(self.folding.units)}
        self._frames: dict[Part, Frame] = {}
        self._boxes = {unit: self._box(unit) for unit in self.folding.units}
        shapes = {edge.source.shape for edge in self.folding.links.values()}
        shapes |= {self.snapshot.root.shape}
        # Values that all have the same shape of one element need that said only once.
        self._all_single = len(shapes) == 1 and all(size == 1 for size in shapes.pop())
        self._transfers = describer.placement.transfers(self.folding)
        self._links = {
            self._link(a, b, edge): (a, b) for (a, b), edge in self.folding.links.items()
        }

    @cached_property
    def outline(self) -> Outline:
        snapshot, root = self.snapshot, self.snapshot.root
        count = numbers.count(len(snapshot.operations) - bool(snapshot.error), "operation")
        if snapshot.defined:
            parameters = sum(leaf.size for leaf in snapshot.leaves if leaf.is_weight)
        else:
            outermost = snapshot.hierarchy.whole.children.values()
            parameters = sum(part.parameters for part in outermost if part.is_group)
        count += f" · {numbers.count(parameters, 'parameter')}" if parameters else ""
        whole = root.inputs and not any(unit.is_group for unit in self._boxes) and not self.loops
        alarms = (
            [f"{snapshot.fault.kind} in the {snapshot.fault.phase} pass"] if snapshot.fault else []
        )
        if snapshot.defined == "graph":
            boxes, links, notes = tuple(self._boxes.values()), tuple(self._links), self._notes()
            return Outline("", "", "", "", "", count, (), boxes, links, tuple(notes), whole=True)
        return Outline(
            name=wording.name(root) or wording.tidy(root.path),
            formula=wording.term(root, _LONGEST_FORMULA, expand=True) if whole else "",
            shape="" if snapshot.error else numbers.shape(root.shape),
            dtype="" if snapshot.error else str(root.dtype),
            device=str(root.device),
            count=count,
            alarms=("failed",) if snapshot.error else tuple(alarms),
            boxes=tuple(self._boxes.values()),
            links=tuple(self._links),
            notes=tuple(self._notes()),
        )

    @cached_property
    def drawing(self) -> Drawing:
        return Drawing(self.outline)

    def scene(self, cursor: Cursor, measure: str = "") -> Scene:
        """`measure`, if given, colours the boxes."""
        contents: dict[Box | Frame, BoxContent] = {}
        for unit, box in self._boxes.items():
            content = self.describer.box(unit, cursor, self.heat)
            if measure and (amount := self.heat.amount(measure, unit, cursor)) is not None:
                fill = palette.translucent(
                    COLOURS[measure], 0.55 * self.heat.share(measure, amount)
                )
                content = content._replace(
                    heat=fill, footnote=content.footnote or written(measure, amount)
                )
            contents[box] = content
        contents |= {
            frame: self.describer.frame(group, cursor) for group, frame in self._frames.items()
        }
        flows = {link: self._flow(link, *ends, cursor) for link, ends in self._links.items()}
        return self.drawing.scene(contents, flows)

    def _sampled_turns(self) -> Iterator[Cursor]:
        longest = {loop: max(span.turns for span in loop.spans.values()) for loop in self.loops}
        for i in range(_SAMPLED_TURNS if longest else 0):
            turns = {loop: i * (n - 1) // (_SAMPLED_TURNS - 1) for loop, n in longest.items()}
            yield Cursor(turn_of=turns)

    def _box(self, unit: Part) -> Box:
        item = item_at(unit, self.start, self.snapshot.operations)
        content = self.describer.box(unit, self.start, self.heat)
        cursors = self._samples if unit.loops else [self.start]
        fullest = [self.describer.box(unit, cursor, self.heat, full=True) for cursor in cursors]
        size, beside = measure_box(unit.role, [content, *fullest])
        function, arguments = self._call(unit, content)
        failed = self.snapshot.error and item is self.snapshot.culprit
        failed = failed or (item is not None and item.op == "group")  # which has no shape either
        return Box(
            number=unit.number,
            role=unit.role,
            content=content,
            size=size,
            beside=beside,
            frame=self._frame(unit.parent),
            is_result=any(unit is root.part for root in self.snapshot.roots),
            function=function,
            arguments=tuple(arguments),
            shape=numbers.shape(item.shape) if item and not (item.several or failed) else "",
        )

    def _call(self, unit: Part, content: BoxContent) -> tuple[str, list[int | str]]:
        sources: list[int | str] = [self._places[a] for a, b in self.folding.links if b is unit]
        if unit.role is Role.OPERATION:
            item = unit.items.get(self.start.turns(unit)) or next(reversed(unit.items.values()))
            hierarchy, unit_of = self.snapshot.hierarchy, self.folding.unit_of
            sources = [
                source.literal or self._places[unit_of[hierarchy.source_of(item, position)]]
                for position, source in enumerate(item.inputs)
            ]
            function = wording.word(item)
            more = [wording.key_text(item.attrs["key"])] if "key" in item.attrs else content.remarks
            if item.op == "group":
                sources, more = [self._places[a] for a, b in self.folding.links if b is unit], ()
        elif unit.spans:
            span = next(iter(unit.spans.values()))
            kind = wording.tidy(span.scope.kind) if span.scope else "operations"
            function = content.title if content.title.isidentifier() else f"{kind}[{content.title}]"
            function, more = function + (f" × {content.turns}" if content.turns else ""), ()
        else:
            return "", []
        if len(sources) > _MOST_ARGUMENTS:
            sources[_MOST_ARGUMENTS - 1 : -1] = ["…"]
        return function, [*sources, *more]

    def _frame(self, group: Part | None) -> Frame | None:
        if group is None or group.parent is None:
            return None
        if group not in self._frames:
            contents = [self.describer.frame(group, cursor) for cursor in self._samples]
            width, parent = max(map(heading_width, contents)), self._frame(group.parent)
            self._frames[group] = Frame(group.number, contents[0], width, parent)
        return self._frames[group]

    def _link(self, source: Part, reader: Part, edge: Edge) -> Link:
        ends, label = (self._boxes[source], self._boxes[reader]), self._label(source, reader, edge)
        moves = (source, reader) in self._transfers
        orders = (source, reader) in self.folding.ordered
        return Link(*ends, label, edge.position < 0 and not moves, orders, moves)

    def _label(self, source: Part, reader: Part, edge: Edge, cursor: Cursor | None = None) -> str:
        if size := self._transfers.get((source, reader)):
            return size
        if edge.position < 0:
            return "" if edge.reader.op == "group" else "after"
        item = edge.source
        if not source.is_group:
            item = source.items.get((cursor or self.start).turns(source), item)
        label = numbers.shape(item.shape) if item.shape and not self._all_single else ""
        if reader.role is Role.OPERATION and wording.order_is_unclear(edge.reader):
            return f"{_ORDINALS[edge.position]} {label}".rstrip()
        return label

    def _flow(self, link: Link, source: Part, reader: Part, cursor: Cursor) -> Flow:
        edge = self.folding.links[source, reader]
        label = self._label(source, reader, edge, cursor) if source.loops else link.label
        carried = reader.role is Role.CARRIED
        span = cursor.span(reader.parent if carried and reader.parent else reader)
        if cursor.mode is ViewMode.OVERVIEW or span is None:
            return Flow(label)
        backward = cursor.mode is ViewMode.BACKWARD
        done = cursor.has_done(span.start, span.start + 1 if carried else span.stop)
        if not done or (backward and not (edge.source.flows and edge.reader.flows)):
            return Flow(label)
        now = cursor.step is not None and cursor.step.unit is reader
        amount = ""
        if backward and reader.role is Role.OPERATION and edge.source.size == 1:
            item = self.snapshot.operations[span.start]
            if now or len(edge.source.readers) > 1:
                amount = self._amount(item, source)
        return Flow(label, StepStatus.NOW if now else StepStatus.DONE, backward, amount)

    def _amount(self, reader: Item, source: Part) -> str:
        """All that `reader` hands back to the single number in the box `source`."""
        hierarchy, unit_of = self.snapshot.hierarchy, self.folding.unit_of
        positions = [
            position
            for position, item in enumerate(reader.inputs)
            if item.flows and unit_of[hierarchy.source_of(reader, position)] is source
        ]
        if len({reader.inputs[position] for position in positions}) != 1:
            return ""
        total = add_up(reader.inputs[positions[0]], [reader.share(at) for at in positions])
        return amount_text(total) if total else ""

    def _notes(self) -> Iterator[str]:
        snapshot, folding = self.snapshot, self.folding
        if folding.closed:
            yield (
                f"A picture holds {MOST_BOXES} boxes, so "
                f"{numbers.count(folding.closed, 'group')} had to be folded."
            )
        if folding.left_out:
            yield (
                f"A picture holds {MOST_LINKS} arrows, so the longest "
                f"{numbers.count(folding.left_out)} are left out."
            )
        if any(unit.role is Role.RUN and not unit.label for unit in self._boxes):
            yield "Too many to draw one by one: they are folded into runs, in the order they ran."
        if any(source is reader for source, reader in self._transfers):
            yield "Open a scope that has several places to see the transfers inside it."
        if snapshot.has_freed:
            yield f"Values of more than {TINY} elements were freed; record(keep=True) keeps them."
        if snapshot.has_changed:
            yield "What is “not kept” has changed since. Call show_graph before the step to see it."
        if snapshot.root.gradient and snapshot.root.size > 1 and not snapshot.ran_backward:
            result = wording.name(snapshot.root) or "the result"
            yield f"Gradients are those of the sum of {result}."
        if not snapshot.operations and not snapshot.defined:
            yield "No operation was recorded. Compute the tensor inside `with nbt.record():`."
        elif snapshot.operations and self._all_single and snapshot.root.shape:
            yield f"Every value has shape {numbers.shape(snapshot.root.shape)}."

"""One way to fold a graph: its outline, and its scene at any moment."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from nbtensor.display import numbers, palette
from nbtensor.display.explorer import panels, wording
from nbtensor.display.explorer.boxes import heading_width, measure_box
from nbtensor.display.explorer.content import Faces
from nbtensor.display.explorer.drawing import Drawing
from nbtensor.display.explorer.folding import MOST_BOXES, MOST_LINKS, Folding
from nbtensor.display.explorer.heat import COLOURS, Heat, written
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.outline import Box, Face, Flow, Frame, Link, Outline, State
from nbtensor.display.explorer.parts import Edge, Part, Role
from nbtensor.display.explorer.scene import Scene
from nbtensor.display.explorer.steps import Mode, Moment, Passes, add_up, item_at
from nbtensor.graph.node import TINY

_MOST_ARGUMENTS = 8
_LONGEST_FORMULA = 60
_SAMPLED_TURNS = 7
_ORDINALS = ("1st", "2nd", "3rd")


class Picture:
    """`start` is the moment that the outline shows."""

    def __init__(self, faces: Faces, opened: Sequence[Part], start: Moment) -> None:
        self.faces, self.survey, self.start = faces, faces.survey, start
        self.folding = Folding(self.survey.tree, opened)
        self.passes = Passes(self.folding)
        self.loops = [
            part for part in (*self.folding.opened, *self.folding.units) if part.role is Role.LOOP
        ]
        self._samples = [start, *self._sampled_turns()]
        self.heat = Heat(self.survey, self.folding.units, self._samples)
        self._places = {unit: place for place, unit in enumerate(self.folding.units)}
        self._frames: dict[Part, Frame] = {}
        self._boxes = {unit: self._box(unit) for unit in self.folding.units}
        shapes = {edge.source.shape for edge in self.folding.links.values()}
        shapes |= {self.survey.root.shape}
        # Values that all have the same shape of one element need that said only once.
        self._all_single = len(shapes) == 1 and all(size == 1 for size in shapes.pop())
        self._transfers = faces.placement.transfers(self.folding)
        self._links = {
            self._link(a, b, edge): (a, b) for (a, b), edge in self.folding.links.items()
        }

    @cached_property
    def outline(self) -> Outline:
        survey, root = self.survey, self.survey.root
        count = numbers.count(len(survey.operations) - bool(survey.error), "operation")
        if survey.defined:
            parameters = sum(leaf.size for leaf in survey.leaves if leaf.is_weight)
        else:
            outermost = survey.tree.whole.children.values()
            parameters = sum(part.parameters for part in outermost if part.is_group)
        count += f" · {numbers.count(parameters, 'parameter')}" if parameters else ""
        whole = root.inputs and not any(unit.is_group for unit in self._boxes) and not self.loops
        alarms = [f"{survey.fault.kind} in the {survey.fault.phase} pass"] if survey.fault else []
        if survey.defined == "graph":
            boxes, links, notes = tuple(self._boxes.values()), tuple(self._links), self._notes()
            return Outline("", "", "", "", "", count, (), boxes, links, tuple(notes), whole=True)
        return Outline(
            name=wording.name(root) or wording.tidy(root.path),
            formula=wording.term(root, _LONGEST_FORMULA, expand=True) if whole else "",
            shape="" if survey.error else numbers.shape(root.shape),
            dtype="" if survey.error else str(root.dtype),
            device=str(root.device),
            count=count,
            alarms=("failed",) if survey.error else tuple(alarms),
            boxes=tuple(self._boxes.values()),
            links=tuple(self._links),
            notes=tuple(self._notes()),
        )

    @cached_property
    def drawing(self) -> Drawing:
        return Drawing(self.outline)

    def scene(self, moment: Moment, measure: str = "") -> Scene:
        """`measure`, if given, colours the boxes."""
        faces: dict[Box | Frame, Face] = {}
        for unit, box in self._boxes.items():
            face = self.faces.box(unit, moment, self.heat)
            if measure and (amount := self.heat.amount(measure, unit, moment)) is not None:
                fill = palette.translucent(
                    COLOURS[measure], 0.55 * self.heat.share(measure, amount)
                )
                face = face._replace(heat=fill, footnote=face.footnote or written(measure, amount))
            faces[box] = face
        faces |= {frame: self.faces.frame(group, moment) for group, frame in self._frames.items()}
        flows = {link: self._flow(link, *ends, moment) for link, ends in self._links.items()}
        return self.drawing.scene(faces, flows)

    def _sampled_turns(self) -> Iterator[Moment]:
        longest = {loop: max(span.turns for span in loop.spans.values()) for loop in self.loops}
        for i in range(_SAMPLED_TURNS if longest else 0):
            turns = {loop: i * (n - 1) // (_SAMPLED_TURNS - 1) for loop, n in longest.items()}
            yield Moment(turn_of=turns)

    def _box(self, unit: Part) -> Box:
        item = item_at(unit, self.start, self.survey.operations)
        face = self.faces.box(unit, self.start, self.heat)
        moments = self._samples if unit.loops else [self.start]
        fullest = [self.faces.box(unit, moment, self.heat, full=True) for moment in moments]
        size, beside = measure_box(unit.role, [face, *fullest])
        function, arguments = self._call(unit, face)
        failed = self.survey.error and item is self.survey.culprit
        failed = failed or (item is not None and item.op == "group")  # which has no shape either
        return Box(
            number=unit.number,
            role=unit.role,
            face=face,
            size=size,
            beside=beside,
            frame=self._frame(unit.parent),
            is_result=any(unit is root.part for root in self.survey.roots),
            function=function,
            arguments=tuple(arguments),
            shape=numbers.shape(item.shape) if item and not (item.several or failed) else "",
        )

    def _call(self, unit: Part, face: Face) -> tuple[str, list[int | str]]:
        sources: list[int | str] = [self._places[a] for a, b in self.folding.links if b is unit]
        if unit.role is Role.OPERATION:
            item = unit.items.get(self.start.turns(unit)) or next(reversed(unit.items.values()))
            tree, unit_of = self.survey.tree, self.folding.unit_of
            sources = [
                source.literal or self._places[unit_of[tree.source_of(item, position)]]
                for position, source in enumerate(item.inputs)
            ]
            function = wording.word(item)
            more = [wording.key_text(item.attrs["key"])] if "key" in item.attrs else face.remarks
            if item.op == "group":
                sources, more = [self._places[a] for a, b in self.folding.links if b is unit], ()
        elif unit.spans:
            span = next(iter(unit.spans.values()))
            kind = wording.tidy(span.scope.kind) if span.scope else "operations"
            function = face.title if face.title.isidentifier() else f"{kind}[{face.title}]"
            function, more = function + (f" × {face.turns}" if face.turns else ""), ()
        else:
            return "", []
        if len(sources) > _MOST_ARGUMENTS:
            sources[_MOST_ARGUMENTS - 1 : -1] = ["…"]
        return function, [*sources, *more]

    def _frame(self, group: Part | None) -> Frame | None:
        if group is None or group.parent is None:
            return None
        if group not in self._frames:
            faces = [self.faces.frame(group, moment) for moment in self._samples]
            width, parent = max(map(heading_width, faces)), self._frame(group.parent)
            self._frames[group] = Frame(group.number, faces[0], width, parent)
        return self._frames[group]

    def _link(self, source: Part, reader: Part, edge: Edge) -> Link:
        ends, label = (self._boxes[source], self._boxes[reader]), self._label(source, reader, edge)
        moves = (source, reader) in self._transfers
        orders = (source, reader) in self.folding.ordered
        return Link(*ends, label, edge.position < 0 and not moves, orders, moves)

    def _label(self, source: Part, reader: Part, edge: Edge, moment: Moment | None = None) -> str:
        if size := self._transfers.get((source, reader)):
            return size
        if edge.position < 0:
            return "" if edge.reader.op == "group" else "after"
        item = edge.source
        if not source.is_group:
            item = source.items.get((moment or self.start).turns(source), item)
        label = numbers.shape(item.shape) if item.shape and not self._all_single else ""
        if reader.role is Role.OPERATION and wording.order_is_unclear(edge.reader):
            return f"{_ORDINALS[edge.position]} {label}".rstrip()
        return label

    def _flow(self, link: Link, source: Part, reader: Part, moment: Moment) -> Flow:
        edge = self.folding.links[source, reader]
        label = self._label(source, reader, edge, moment) if source.loops else link.label
        carried = reader.role is Role.CARRIED
        span = moment.span(reader.parent if carried and reader.parent else reader)
        if moment.mode is Mode.OVERVIEW or span is None:
            return Flow(label)
        backward = moment.mode is Mode.BACKWARD
        done = moment.has_done(span.start, span.start + 1 if carried else span.stop)
        if not done or (backward and not (edge.source.flows and edge.reader.flows)):
            return Flow(label)
        now = moment.step is not None and moment.step.unit is reader
        amount = ""
        if backward and reader.role is Role.OPERATION and edge.source.size == 1:
            item = self.survey.operations[span.start]
            if now or len(edge.source.readers) > 1:
                amount = self._amount(item, source)
        return Flow(label, State.NOW if now else State.DONE, backward, amount)

    def _amount(self, reader: Item, source: Part) -> str:
        """All that `reader` hands back to the single number in the box `source`."""
        tree, unit_of = self.survey.tree, self.folding.unit_of
        positions = [
            position
            for position, item in enumerate(reader.inputs)
            if item.flows and unit_of[tree.source_of(reader, position)] is source
        ]
        if len({reader.inputs[position] for position in positions}) != 1:
            return ""
        total = add_up(reader.inputs[positions[0]], [reader.share(at) for at in positions])
        return panels.amount_text(total) if total else ""

    def _notes(self) -> Iterator[str]:
        survey, folding = self.survey, self.folding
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
        if survey.has_freed:
            yield f"Values of more than {TINY} elements were freed; record(keep=True) keeps them."
        if survey.has_changed:
            yield "What is “not kept” has changed since, and could not be computed again."
        if survey.root.gradient and survey.root.size > 1 and not survey.ran_backward:
            yield f"Gradients are those of the sum of {wording.name(survey.root) or 'the result'}."
        if not survey.operations and not survey.defined:
            yield "No operation was recorded. Compute the tensor inside `with nbt.record():`."
        elif survey.operations and self._all_single and survey.root.shape:
            yield f"Every value has shape {numbers.shape(survey.root.shape)}."

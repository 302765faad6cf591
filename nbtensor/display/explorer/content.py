"""What each box and frame says at a given step: its title, its numbers and its worker.

A box shows every number of a tiny array, and a few words about a larger one.
"""

import cmath
import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from nbtensor.display import numbers, palette
from nbtensor.display.card.digits import DigitWriter
from nbtensor.display.card.overview import alarm_text
from nbtensor.display.card.sources import Array
from nbtensor.display.card.statistics import measure
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.bodies import LoopScope
from nbtensor.display.explorer.folding import Folding
from nbtensor.display.explorer.heat import Heat
from nbtensor.display.explorer.hierarchy import Part, Role, Span
from nbtensor.display.explorer.items import Item, Quantity
from nbtensor.display.explorer.outline import BoxContent, Panel, PanelCell, StepStatus, WorkerTag
from nbtensor.display.explorer.snapshot import GraphSnapshot
from nbtensor.display.explorer.steps import Cursor, Sums, ViewMode, item_at
from nbtensor.graph.node import TINY
from nbtensor.graph.sizes import Symbol
from nbtensor.ops.control import scan

_LONGEST_SIDE = 6
_WRAP = 4
_DEPTH = 0.22  # of the tint behind a number that has no neighbours to be compared with

FAILED = Panel(((PanelCell("error", palette.ALARM_FILL, alarm=True),),), "error")

_FEW = 4
_MOST_TAGS = 4
_LAGS = {1: "one step back", 2: "two steps back", 3: "from earlier"}

CLIENT = "client"


def word_panel(text: str) -> Panel:
    return Panel(((PanelCell(text, palette.ZERO, muted=True),),), text)


FREED = word_panel("freed")
NOT_KEPT = word_panel("not kept")
NO_GRADIENT = word_panel(numbers.MISSING)


def alarm_panel(of: Panel) -> Panel:
    """One word for what is wrong in a panel."""
    word = "NaN" if "NaN" in of.text else "inf" if "inf" in of.text else of.text
    return Panel(((PanelCell(word, palette.ALARM_FILL, alarm=True),),), word)


def blank_panel(like: Panel) -> Panel:
    """A panel of the same layout that does not know its numbers yet."""
    dash = NO_GRADIENT.rows[0][0]
    return Panel(tuple((dash,) * len(row) for row in like.rows), dash.text)


def number_panel(
    quantity: Quantity, most_digits: int = TINY, *, is_gradient: bool, calm: bool = False
) -> Panel:
    """With `calm` an infinity is meant, as in a mask, and is not red."""
    colour = palette.GRADIENT if is_gradient else None
    if quantity.size == 0:
        return word_panel("empty")
    with np.errstate(all="ignore"):
        if quantity.size <= most_digits and quantity.array is not None:
            return _digits(quantity.array, colour, calm)
        return _summary_panel(quantity, colour, calm)


def amount_text(quantity: Quantity) -> str:
    """A contribution to a gradient: `+28`, or the norm of several numbers."""
    if quantity.size != 1 or quantity.array is None:
        return f"norm {numbers.number(quantity.norm)}"
    value = quantity.array.item()
    return ("+" if value >= 0 else "") + numbers.number(value)


def _digits(values: Array, colour: str | None, calm: bool) -> Panel:
    largest = measure(values).largest
    writer = DigitWriter(values, colour, largest)

    def cell(value: complex) -> PanelCell:
        text = writer.text(value)
        if not cmath.isfinite(value):
            return PanelCell(text, palette.ZERO if calm else palette.ALARM_FILL, alarm=not calm)
        size = abs(value) if isinstance(value, complex) else value
        if values.size > 1 or size == 0:
            return PanelCell(text, palette.tint(size, largest, colour), muted=size == 0)
        hue = colour or (palette.POSITIVE if size > 0 else palette.NEGATIVE)
        return PanelCell(text, palette.translucent(hue, _DEPTH))

    cells = [cell(value) for value in values.reshape(-1).tolist()]
    columns = values.shape[-1] if values.ndim else 1
    text = cells[0].text if len(cells) == 1 else _nested([c.text for c in cells], values.shape)
    if max(columns, len(cells) // columns) > _LONGEST_SIDE:
        columns = _WRAP
    return Panel(tuple(tuple(cells[i : i + columns]) for i in range(0, len(cells), columns)), text)


def _nested(texts: list[str], shape: tuple[int, ...]) -> str:
    for size in reversed(shape):
        texts = [f"[{' '.join(texts[i : i + size])}]" for i in range(0, len(texts), size)]
    return texts[0]


def _summary_panel(quantity: Quantity, colour: str | None, calm: bool) -> Panel:
    is_finite = colour and math.isfinite(quantity.norm)  # which spares computing it again
    if not is_finite and (bad := alarm_text(quantity.statistics)):
        cell = PanelCell(bad, palette.ZERO if calm else palette.ALARM_FILL, alarm=not calm)
    elif colour:
        norm = numbers.number(quantity.norm)
        cell = PanelCell(f"norm {norm}", palette.translucent(colour, _DEPTH))
    else:
        found = quantity.statistics
        low, high = numbers.number(found.low), numbers.number(found.high)
        span = f"all {low}" if found.low == found.high else f"{low} … {high}"
        cell = PanelCell(span, palette.translucent(palette.POSITIVE, _DEPTH))
    return Panel(((cell,),), cell.text)


class Describer:
    def __init__(self, snapshot: GraphSnapshot) -> None:
        self.snapshot, self.sums = snapshot, Sums()
        everything = (*snapshot.leaves, *snapshot.operations)
        # In a real model, a table of one layer's biases would be the largest thing in sight.
        self._most_digits = TINY if all(item.size <= TINY for item in everything) else _FEW
        self._devices_differ = len({item.device for item in everything}) > 1
        self._panel = lru_cache(4096)(number_panel)
        self._kinds: dict[Part, str] = {}
        self.placement = WorkerTags(snapshot)

    def box(
        self, unit: Part, cursor: Cursor, heat: Heat | None, *, full: bool = False
    ) -> BoxContent:
        """With `full`, as if the backward pass had ended."""
        item = item_at(unit, cursor, self.snapshot.operations)
        content = self._words(unit, item, cursor)
        if self.snapshot.defined:
            content = self._placed(_as_declared(content, unit, item), unit)
        if item is None:
            return content if unit.is_group else content._replace(value=word_panel("not run"))
        content = content._replace(
            item=item.number, hint=_hint(item, content.name or content.title)
        )
        if self._devices_differ:
            content = content._replace(device=str(item.device))
        value = self.value(item, cursor)
        gradient, footnote = self.gradient(item, cursor, full=full)
        if unit.is_group and item.size != 1:
            value = next((p for p in (value, gradient) if p and p.alarm), None)
            value, gradient, footnote = value and alarm_panel(value), None, ""
            content = content._replace(bar=heat.bar(unit, cursor, full=full) if heat else None)
        elif item.size > self._most_digits and _says_little(unit, item):
            value, gradient = (p if p and p.alarm else None for p in (value, gradient))
            footnote = ""
        content = content._replace(value=value, gradient=gradient, footnote=footnote)
        if cursor.step and cursor.step.unit is unit:
            colour = palette.GRADIENT if cursor.mode is ViewMode.BACKWARD else palette.LOSS
            content = content._replace(state=StepStatus.NOW, colour=colour)
        return self._with_alarm(content, unit, item, cursor)

    def frame(self, group: Part, cursor: Cursor) -> BoxContent:
        span = cursor.span(group)
        title = "loop" if group.role is Role.LOOP else self.title(group, span)
        remarks = [wording.tidy(span.scope.kind)] if span and span.scope else []
        if group.role is Role.LOOP:
            remarks = [f"t = {cursor.turn(group, cursor.turns(group))}"]
        elif group.parameters:
            remarks.append(numbers.count(group.parameters, "param"))
        shown = tuple(remark for remark in remarks if remark not in ("", title))
        content = self._placed(BoxContent(title, remarks=shown, turns=_turns(span)), group)
        return content if len(content.places) == 1 else content._replace(places=(), tags=())

    def _placed(self, content: BoxContent, part: Part) -> BoxContent:
        tags = places = self.placement.of(part)
        frame = part.parent
        if frame and frame.parent and len(self.placement.of(frame)) == 1:
            tags = ()
        elif len(tags) > _MOST_TAGS:
            rest = WorkerTag(f"{len(tags) - _MOST_TAGS + 1:,} more", palette.GREY)
            tags = (*tags[: _MOST_TAGS - 1], rest)
        return content._replace(places=places, tags=tags)

    def title(self, group: Part, span: Span | None) -> str:
        span = span or next(iter(group.spans.values()), None)
        if span is None:
            return wording.tidy(group.label) or numbers.count(
                len(group.contents[Role.LEAF]), "input"
            )
        if span.scope:
            return wording.tidy(self.snapshot.models.get(span.scope, span.scope.name))
        if group.role is Role.RUN:
            return f"{span.start + 1:,} to {span.stop:,}"
        scopes = [part for part in group.children.values() if part.role is Role.SCOPE]
        if len(scopes) != 1:
            return "loop"
        first, last = (
            self.title(scopes[0], next(end(scopes[0].spans.values()))) for end in (iter, reversed)
        )
        return first if first == last else "loop"

    def value(self, item: Item, cursor: Cursor) -> Panel | None:
        if item is self.snapshot.culprit and self.snapshot.error:
            return FAILED
        if item.value is None:
            if item.size <= TINY or not self.snapshot.has_values:
                return None
            # A leaf's tensor may well have values still, so "freed" would mislead.
            return FREED if item.inputs else NOT_KEPT if item.is_weight else None
        panel = self.panel(item.value, is_gradient=False)
        waiting = cursor.mode is ViewMode.FORWARD and item.place >= cursor.frontier
        return blank_panel(panel) if waiting else panel

    def gradient(self, item: Item, cursor: Cursor, *, full: bool) -> tuple[Panel | None, str]:
        """The panel, and a footnote if more shares are to come."""
        if item.gradient is None:
            if item.is_weight and item.flows and self.snapshot.ran_backward:
                return NOT_KEPT, ""
            tiny = 0 < item.size <= TINY and item.value and not self.snapshot.error
            return NO_GRADIENT if item.is_weight and tiny else None, ""
        panel = self.panel(item.gradient, is_gradient=True)
        if full or (cursor.mode is ViewMode.OVERVIEW and self.snapshot.shows_gradients):
            return panel, ""
        if cursor.mode is not ViewMode.BACKWARD:
            return blank_panel(panel), ""
        paths = item.paths
        done = sum(reader.place >= cursor.frontier for reader, _ in paths)
        if done == len(paths):
            return panel, ""
        if done == 0:
            return blank_panel(panel), ""
        total = self.sums.so_far(item, done)
        partial = self.panel(total, is_gradient=True) if total else word_panel("adding up")
        return partial, "so far"

    def panel(self, quantity: Quantity, *, is_gradient: bool) -> Panel:
        calm = not self.snapshot.fault
        return self._panel(quantity, self._most_digits, is_gradient=is_gradient, calm=calm)

    def _words(self, unit: Part, item: Item | None, cursor: Cursor) -> BoxContent:
        if unit.is_group:
            span = cursor.span(unit)
            title = self.title(unit, span)
            remarks = tuple(r for r in self._describe(unit, span) if r and r != title)
            name = wording.name(item) if item else ""
            return BoxContent(title, name, remarks, turns=_turns(span) or _steps_inside(unit))
        last = next(reversed(unit.items.values()))
        shown = item or last
        if unit.role is Role.CARRIED:
            made = next(reversed(unit.origin.items.values()))
            if shown.part is unit.origin:
                return BoxContent(
                    wording.name(made) or wording.word(made), remarks=(_LAGS[unit.lag],)
                )
            title = wording.name(shown) or wording.name(made) or wording.word(made)
            return BoxContent(title, remarks=("at the start",))
        if unit.role is Role.LEAF:
            name = wording.name(shown)
            return BoxContent(self._within(name, unit) or wording.word(shown), name)
        # A variable that a loop assigns to holds only the last turn's value.
        name = wording.name(shown) or wording.name(last)
        steps = shown.attrs["length"] if shown.rule is scan else shown.steps
        turns = steps if isinstance(steps, int) and steps > 1 else 0
        return BoxContent(wording.title(shown), name, tuple(wording.settings(shown)), turns=turns)

    def _describe(self, group: Part, span: Span | None) -> list[str]:
        if span is None:
            return [numbers.count(group.parameters, "param")] if group.parameters else []
        if group not in self._kinds:
            inner = (next(iter(part.items.values())) for part in group.contents[Role.OPERATION])
            kinds = [wording.word(item) for item in {item.op: item for item in inner}.values()]
            kinds = [kind for kind in kinds if kind not in wording.PLUMBING] or kinds
            self._kinds[group] = ", ".join(kinds[:2] if len(kinds) > 3 else kinds)
            self._kinds[group] += ", …" if len(kinds) > 3 else ""
        what = span.scope.kind if span.scope and span.scope.kind else self._kinds[group]
        size = numbers.count(span.stop - span.start, "operation")
        return [
            wording.tidy(what),
            numbers.count(group.parameters, "param") if group.parameters else size,
        ]

    def _within(self, name: str, leaf: Part) -> str:
        """`layer1.weight` is just `weight` inside the frame of `layer1`."""
        scopes = [
            next(iter(g.spans.values())).scope for g in leaf.lineage() if g.role is Role.SCOPE
        ]
        path, _, last = name.rpartition(".")
        scope = scopes[-1] if scopes else None
        return last if scope and (scope.kind or path.rpartition(".")[2] == scope.name) else name

    def _with_alarm(
        self, content: BoxContent, unit: Part, item: Item, cursor: Cursor
    ) -> BoxContent:
        culprit, fault = self.snapshot.culprit, self.snapshot.fault
        if culprit is None:
            return content
        span = cursor.span(unit)
        inside = unit in culprit.part.lineage() and (
            culprit.place < 0 or (span is not None and span.start <= culprit.place < span.stop)
        )
        if not (inside if unit.is_group else item is culprit and unit is culprit.part):
            return content
        words = "failed here" if self.snapshot.error or not fault else f"first {fault.kind}"
        if fault and not fault.certain and not self.snapshot.error:
            words = f"{fault.kind} seen here"
        return content._replace(alarm=words)


def _as_declared(content: BoxContent, unit: Part, item: Item | None) -> BoxContent:
    """In a static graph, a source says what kind it is, and a folded scope that it updates."""
    if not unit.is_group:
        kind = item.declared.removeprefix("layer ") if item else ""
        remarks = (kind,) if kind in ("placeholder", "variable") else content.remarks
        if item and item.op == "group" and content.name:
            return content._replace(title=content.name, remarks=("group",))
        if item and unit.role is Role.LEAF and not item.readers:  # no link gives its shape
            remarks += (numbers.shape(item.shape),)
        return content._replace(kind="" if kind == "constant" else kind, remarks=remarks)
    inside = (*unit.contents[Role.LEAF], *unit.contents[Role.OPERATION])
    kinds = [x.declared.removeprefix("layer ") for part in inside for x in part.items.values()]
    if updates := kinds.count("update"):
        remarks = (*content.remarks[:-1], numbers.count(updates, "update"))
        return content._replace(kind="update", remarks=remarks)
    if len(set(kinds)) == 1 and kinds[0] in ("placeholder", "variable"):
        remarks = (numbers.count(len(kinds), kinds[0]), *content.remarks)
        return content._replace(kind=kinds[0], remarks=remarks)
    return content


def _says_little(unit: Part, item: Item) -> bool:
    """The range of the data is in its card, and that of a view is that of its input again."""
    return bool(item.rule and item.rule.is_view) or (unit.role is Role.LEAF and not item.is_weight)


def _turns(span: Span | None) -> int:
    if span is None:
        return 0
    return span.scope.turns if isinstance(span.scope, LoopScope) else span.turns


def _steps_inside(group: Part) -> int:
    """Of a layer such as LSTM, whose loop is inside one op."""
    own = (part for part in group.children.values() if part.role is Role.OPERATION)
    steps = max((next(iter(part.items.values())).steps for part in own), default=0)
    return steps if steps > 1 else 0


def _hint(item: Item, what: str) -> str:
    """What the pointer reveals: the full name, shape, dtype, device and the line of code."""
    what = wording.tidy(item.path) or what
    hint = (
        what
        if item.several
        else f"{what}: {numbers.shape(item.shape)} {item.dtype} on {item.device}"
    )
    source = item.site and item.site.source
    if source and source.text.isprintable():
        hint += f"\nline {source.line}{': ' if source.text else ''}{source.text[:100]}"
    return hint


class WorkerTags:
    def __init__(self, snapshot: GraphSnapshot) -> None:
        self._snapshot = snapshot
        names = {item.worker for item in (*snapshot.leaves, *snapshot.operations)} - {""}
        workers = sorted(names - {CLIENT}, key=lambda name: (len(name), name))
        self.places = {
            name: WorkerTag(wording.tidy(name), palette.WORKERS[number % len(palette.WORKERS)])
            for number, name in enumerate(workers)
        }
        if workers and CLIENT in names:
            self.places[CLIENT] = WorkerTag(CLIENT, palette.GREY)
        self._known: dict[Part, tuple[WorkerTag, ...]] = {}

    def of(self, part: Part) -> tuple[WorkerTag, ...]:
        """Every place that has something of `part`."""
        if self.places and part not in self._known:
            names = {item.worker for inner in part.walk() for item in inner.items.values()}
            self._known[part] = tuple(p for name, p in self.places.items() if name in names)
        return self._known.get(part, ())

    def transfers(self, folding: Folding) -> dict[tuple[Part, Part], str]:
        """For each link on which values change place, their size. Each goes to a place once."""
        moved: dict[tuple[Part, Part], list[Item]] = {}
        arrived: set[tuple[Item, str]] = set()
        for reader in self._snapshot.operations if self.places else ():
            for position, source in enumerate(reader.inputs):
                crosses = source.worker and reader.worker and source.worker != reader.worker
                if crosses and (source, reader.worker) not in arrived:
                    arrived.add((source, reader.worker))
                    part = self._snapshot.hierarchy.source_of(reader, position)
                    ends = folding.unit_of[part], folding.unit_of[reader.part]
                    moved.setdefault(ends, []).append(source)
        return {ends: _transfer_size(items) for ends, items in moved.items()}


def _transfer_size(items: Iterable[Item]) -> str:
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

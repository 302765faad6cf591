"""What each box and frame says at a given moment."""

from functools import lru_cache

from nbtensor.display import numbers, palette
from nbtensor.display.graph import panels, wording
from nbtensor.display.graph.heat import Heat
from nbtensor.display.graph.items import Item
from nbtensor.display.graph.moments import Mode, Moment, Sums, item_at
from nbtensor.display.graph.outline import Face, Panel, Place, State
from nbtensor.display.graph.parts import Part, Role, Span
from nbtensor.display.graph.placement import Placement
from nbtensor.display.graph.quantities import Quantity
from nbtensor.display.graph.survey import Survey
from nbtensor.graph.node import TINY

_FEW = 4
_MOST_TAGS = 4
_LAGS = {1: "one step back", 2: "two steps back", 3: "from earlier"}


class Faces:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.sums = survey, Sums()
        everything = (*survey.leaves, *survey.operations)
        # In a real model, a table of one layer's biases would be the largest thing in sight.
        self._most_digits = TINY if all(item.size <= TINY for item in everything) else _FEW
        self._devices_differ = len({item.device for item in everything}) > 1
        self._panel = lru_cache(4096)(panels.panel)
        self._kinds: dict[Part, str] = {}
        self.placement = Placement(survey)

    def box(self, unit: Part, moment: Moment, heat: Heat | None, *, full: bool = False) -> Face:
        """With `full`, as if the backward pass had ended."""
        item = item_at(unit, moment, self.survey.operations)
        face = self._words(unit, item, moment)
        if self.survey.defined:
            face = self._placed(_as_declared(face, unit, item), unit)
        if item is None:
            return face if unit.is_group else face._replace(value=panels.words("not run"))
        face = face._replace(item=item.number, hint=_hint(item, face.name or face.title))
        if self._devices_differ:
            face = face._replace(device=str(item.device))
        value = self.value(item, moment)
        gradient, footnote = self.gradient(item, moment, full=full)
        if unit.is_group and item.size != 1:
            value = next((p for p in (value, gradient) if p and p.alarm), None)
            value, gradient, footnote = value and panels.alarm(value), None, ""
            face = face._replace(bar=heat.bar(unit, moment, full=full) if heat else None)
        elif item.size > self._most_digits and _says_little(unit, item):
            value, gradient = (p if p and p.alarm else None for p in (value, gradient))
            footnote = ""
        face = face._replace(value=value, gradient=gradient, footnote=footnote)
        if moment.step and moment.step.unit is unit:
            colour = palette.GRADIENT if moment.mode is Mode.BACKWARD else palette.LOSS
            face = face._replace(state=State.NOW, colour=colour)
        return self._with_alarm(face, unit, item, moment)

    def frame(self, group: Part, moment: Moment) -> Face:
        span = moment.span(group)
        title = "loop" if group.role is Role.LOOP else self.title(group, span)
        remarks = [wording.tidy(span.scope.kind)] if span and span.scope else []
        if group.role is Role.LOOP:
            remarks = [f"t = {moment.turn(group, moment.turns(group))}"]
        elif group.parameters:
            remarks.append(numbers.count(group.parameters, "param"))
        shown = tuple(remark for remark in remarks if remark not in ("", title))
        face = self._placed(Face(title, remarks=shown, turns=span.turns if span else 0), group)
        return face if len(face.places) == 1 else face._replace(places=(), tags=())

    def _placed(self, face: Face, part: Part) -> Face:
        tags = places = self.placement.of(part)
        frame = part.parent
        if frame and frame.parent and len(self.placement.of(frame)) == 1:
            tags = ()
        elif len(tags) > _MOST_TAGS:
            rest = Place(f"{len(tags) - _MOST_TAGS + 1:,} more", palette.GREY)
            tags = (*tags[: _MOST_TAGS - 1], rest)
        return face._replace(places=places, tags=tags)

    def title(self, group: Part, span: Span | None) -> str:
        span = span or next(iter(group.spans.values()), None)
        if span is None:
            return wording.tidy(group.label) or numbers.count(
                len(group.contents[Role.LEAF]), "input"
            )
        if span.scope:
            return wording.tidy(self.survey.models.get(span.scope, span.scope.name))
        if group.role is Role.RUN:
            return f"{span.start + 1:,} to {span.stop:,}"
        scopes = [part for part in group.children.values() if part.role is Role.SCOPE]
        if len(scopes) != 1:
            return "loop"
        first, last = (
            self.title(scopes[0], next(end(scopes[0].spans.values()))) for end in (iter, reversed)
        )
        return first if first == last else "loop"

    def value(self, item: Item, moment: Moment) -> Panel | None:
        if item is self.survey.culprit and self.survey.error:
            return panels.FAILED
        if item.value is None:
            if item.size <= TINY or not self.survey.has_values:
                return None
            # A leaf's tensor may well have values still, so "freed" would mislead.
            return panels.FREED if item.inputs else panels.NOT_KEPT if item.is_weight else None
        panel = self.panel(item.value, is_gradient=False)
        waiting = moment.mode is Mode.FORWARD and item.place >= moment.frontier
        return panels.blank(panel) if waiting else panel

    def gradient(self, item: Item, moment: Moment, *, full: bool) -> tuple[Panel | None, str]:
        """The panel, and a footnote if more shares are to come."""
        if item.gradient is None:
            if item.is_weight and item.flows and self.survey.ran_backward:
                return panels.NOT_KEPT, ""
            tiny = 0 < item.size <= TINY and item.value and not self.survey.error
            return panels.NO_GRADIENT if item.is_weight and tiny else None, ""
        panel = self.panel(item.gradient, is_gradient=True)
        if full or (moment.mode is Mode.OVERVIEW and self.survey.shows_gradients):
            return panel, ""
        if moment.mode is not Mode.BACKWARD:
            return panels.blank(panel), ""
        paths = item.paths
        done = sum(reader.place >= moment.frontier for reader, _ in paths)
        if done == len(paths):
            return panel, ""
        if done == 0:
            return panels.blank(panel), ""
        total = self.sums.so_far(item, done)
        partial = self.panel(total, is_gradient=True) if total else panels.words("adding up")
        return partial, "so far"

    def panel(self, quantity: Quantity, *, is_gradient: bool) -> Panel:
        calm = not self.survey.fault
        return self._panel(quantity, self._most_digits, is_gradient=is_gradient, calm=calm)

    def _words(self, unit: Part, item: Item | None, moment: Moment) -> Face:
        if unit.is_group:
            span = moment.span(unit)
            title = self.title(unit, span)
            remarks = tuple(r for r in self._describe(unit, span) if r and r != title)
            name = wording.name(item) if item else ""
            return Face(title, name, remarks, turns=(span and span.turns) or _steps_inside(unit))
        last = next(reversed(unit.items.values()))
        shown = item or last
        if unit.role is Role.CARRIED:
            made = next(reversed(unit.origin.items.values()))
            if shown.part is unit.origin:
                return Face(wording.name(made) or wording.word(made), remarks=(_LAGS[unit.lag],))
            title = wording.name(shown) or wording.name(made) or wording.word(made)
            return Face(title, remarks=("at the start",))
        if unit.role is Role.LEAF:
            name = wording.name(shown)
            return Face(self._within(name, unit) or wording.word(shown), name)
        # A variable that a loop assigns to holds only the last turn's value.
        name = wording.name(shown) or wording.name(last)
        turns = shown.steps if shown.steps > 1 else 0
        return Face(wording.title(shown), name, tuple(wording.settings(shown)), turns=turns)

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

    def _with_alarm(self, face: Face, unit: Part, item: Item, moment: Moment) -> Face:
        culprit, fault = self.survey.culprit, self.survey.fault
        if culprit is None:
            return face
        span = moment.span(unit)
        inside = unit in culprit.part.lineage() and (
            culprit.place < 0 or (span is not None and span.start <= culprit.place < span.stop)
        )
        if not (inside if unit.is_group else item is culprit and unit is culprit.part):
            return face
        words = "failed here" if self.survey.error or not fault else f"first {fault.kind}"
        if fault and not fault.certain and not self.survey.error:
            words = f"{fault.kind} seen here"
        return face._replace(alarm=words)


def _as_declared(face: Face, unit: Part, item: Item | None) -> Face:
    """In a static graph, a source says what kind it is, and a folded scope that it updates."""
    if not unit.is_group:
        kind = item.declared.removeprefix("layer ") if item else ""
        remarks = (kind,) if kind in ("placeholder", "variable") else face.remarks
        if item and item.op == "group" and face.name:
            return face._replace(title=face.name, remarks=("group",))
        if item and unit.role is Role.LEAF and not item.readers:  # no link gives its shape
            remarks += (numbers.shape(item.shape),)
        return face._replace(look="" if kind == "constant" else kind, remarks=remarks)
    inside = (*unit.contents[Role.LEAF], *unit.contents[Role.OPERATION])
    kinds = [x.declared.removeprefix("layer ") for part in inside for x in part.items.values()]
    if updates := kinds.count("update"):
        remarks = (*face.remarks[:-1], numbers.count(updates, "update"))
        return face._replace(look="update", remarks=remarks)
    if len(set(kinds)) == 1 and kinds[0] in ("placeholder", "variable"):
        remarks = (numbers.count(len(kinds), kinds[0]), *face.remarks)
        return face._replace(look=kinds[0], remarks=remarks)
    return face


def _says_little(unit: Part, item: Item) -> bool:
    """The range of the data is in its card, and that of a view is that of its input again."""
    return bool(item.rule and item.rule.is_view) or (unit.role is Role.LEAF and not item.is_weight)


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

"""The explorer's side of its conversation with widgets/explorer/index.js.

The browser holds the state of its view, and sends it with each request. So two views of one graph
do not disturb each other, and a saved file can hold the answers without any Python.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from nbtensor.display import guard
from nbtensor.display.explorer import page, wording
from nbtensor.display.explorer.chain_rule import step_html
from nbtensor.display.explorer.content import Describer
from nbtensor.display.explorer.folding import first_views, to_depth
from nbtensor.display.explorer.heat import COLOURS
from nbtensor.display.explorer.hierarchy import Part, Role
from nbtensor.display.explorer.items import Item, Turns
from nbtensor.display.explorer.layout import WIDTH
from nbtensor.display.explorer.model import ModelView, export, frame_html
from nbtensor.display.explorer.page import details_html, legend_html
from nbtensor.display.explorer.picture import Picture
from nbtensor.display.explorer.replay import WARM_BYTES
from nbtensor.display.explorer.scene import Scene
from nbtensor.display.explorer.snapshot import GraphSnapshot
from nbtensor.display.explorer.steps import Cursor, ViewMode, item_at
from nbtensor.display.explorer.text import graph_dot, graph_text
from nbtensor.display.explorer.trend import AREA, Trend, trend_of

Json = dict[str, Any]

_TALLEST = 480  # pixels, of a first view
_MOST_TRIES = 3
_MOST_PICTURES = 8
_MOST_TABS = 6

MOST_STEPS = 1200  # of each pass; a longer one keeps its beginning and its end
MOST_TURNS = 200  # of each loop, evenly spread
MOST_CARDS = 120
MOST_LAYERS = 120

_IMAGE = re.compile("(<img [^>]*>)")


class Explorer:
    """`depth` is how many levels of scopes the first view opens; by default, as many as fit."""

    def __init__(
        self, snapshot: GraphSnapshot, depth: int | None = None, labels: Sequence[str] = ()
    ) -> None:
        by_layers = snapshot.is_model and (depth is None or labels)
        self.model = ModelView(snapshot, labels) if by_layers else None
        self.snapshot, self._depth, self._describer = snapshot, depth, Describer(snapshot)
        self._pictures: dict[frozenset[Part], Picture] = {}
        self._trends: dict[tuple[Part, Turns], Trend | None] = {}
        self.start = Cursor(turn_of=_turns_of(snapshot.culprit) if snapshot.culprit else {})

    @cached_property
    def first(self) -> Picture:
        """The first view: as open as fits the cell, and open round any fault."""
        hierarchy, culprit = self.snapshot.hierarchy, self.snapshot.culprit
        if self._depth is not None:
            return self.picture(to_depth(hierarchy, self._depth))
        views, around = first_views(hierarchy), culprit.part.lineage()[:-1] if culprit else []
        for opened in views[:-1][: 0 if self.model else _MOST_TRIES]:
            picture = self.picture([*opened, *around])
            if picture.drawing.width <= WIDTH + 50 and picture.drawing.height <= _TALLEST:
                return picture
        return self.picture([*views[-1], *around])

    def picture(self, opened: Sequence[Part]) -> Picture:
        key = frozenset(opened)
        if key not in self._pictures:
            if len(self._pictures) >= _MOST_PICTURES:
                del self._pictures[next(iter(self._pictures))]
            self._pictures[key] = Picture(self._describer, opened, self.start)
        return self._pictures[key]

    def text(self) -> str:
        trend, _ = self._first_trend()
        verdict = [trend.verdict] if trend and self.snapshot.has_values else []
        return graph_text(self.first.outline, [*page.findings_text(self.snapshot), *verdict])

    def settle(self) -> None:
        """Draw the first view while the recorded values are at hand, and then let go of them."""
        if self.model and not guard.attempt(
            "a model's layers", partial(getattr, self.model, "opening")
        ):
            self.model = None
        if self.snapshot.replay:
            self.snapshot.replay.cool()

    def html(self) -> str:
        if self.model:
            return self.model.html()
        return page.graph_html(self.first, *self._first_trend())

    def scenes(self) -> list[Scene]:
        """The first view, and beneath it the plot of its loop."""
        if self.model:
            return [export.scene_of(self.model)]
        trend, turn = self._first_trend()
        return [self.first.drawing.scene(), *([trend.scene(turn)] if trend else [])]

    def dot(self) -> str:
        return export.dot_of(self.model) if self.model else graph_dot(self.first.outline)

    def opening(self) -> Json:
        """What a view needs before it has asked for anything."""
        model = self.model
        return {
            "header": model.header_html() if model else page.header_html(self.first.outline),
            "layers": model and model.opening | {"frame": frame_html({})},
            "findings": page.findings_html(self.snapshot),
            "folds": any(part.is_group for part in self.snapshot.hierarchy.whole.children.values()),
            "name": self.first.outline.name or "graph",
            # A model's operations are laid out only if they are asked for.
            "reply": {"state": _state(self.first, self.start)}
            if model
            else self.reply(self.first, self.start),
        }

    def answer(self, request: Mapping[str, Any]) -> Json:
        """The card of an item, or else the view in the state asked for, after any `action`."""
        try:
            if self.model and "layers" in request:
                return self.model.answer(request["layers"])
            return self._answer(request)
        finally:
            if self.snapshot.replay:
                self.snapshot.replay.cool(WARM_BYTES)

    def _answer(self, request: Mapping[str, Any]) -> Json:
        if "card" in request:
            return {"html": details_html(self.snapshot, self._items[request["card"]])}
        parts = self.snapshot.hierarchy.parts
        picture = self.picture([parts[number] for number in request["open"]])
        mode, measure = ViewMode(request["mode"]), request["colour"]
        focus = None if request["loop"] is None else parts[request["loop"]]
        turn_of = {parts[int(number)]: turn for number, turn in request["turns"].items()}
        step = picture.passes.cursor(mode, request["step"]).step
        place = step.start if step else None
        extra: Json = {}
        action, argument = request.get("action") or ("", 0)
        if action in ("open", "close", "open all", "close all"):
            picture = self.picture(self._opened(picture, action, argument))
        elif action == "seek" and focus is not None:
            turn_of[focus] = argument
            place = self.place_of_turn(focus, Cursor(turn_of=turn_of), mode)
        elif action in ("find", "fault"):
            item, extra = self._fault() if action == "fault" else self._find(*request["action"][1])
            if item is not None:
                opened = [*picture.folding.opened, *extra.pop("reveal")]
                picture, place = self.picture(opened), item.place if item.inputs else None
                turn_of |= _turns_of(item)
                mode = extra.pop("mode", ViewMode.OVERVIEW)
                extra["selected"] = picture.folding.unit_of.get(item.part, item.part).number
        cursor = Cursor(turn_of=turn_of)
        if mode is not ViewMode.OVERVIEW:
            number = 0 if place is None else picture.passes.number_of(mode, place)
            cursor = picture.passes.cursor(mode, number)
        return self.reply(picture, cursor, measure if measure in COLOURS else "", focus) | extra

    def reply(
        self, picture: Picture, cursor: Cursor, measure: str = "", focus: Part | None = None
    ) -> Json:
        overview = cursor.mode is ViewMode.OVERVIEW
        scene = picture.scene(cursor, measure if overview else "")
        loops = self.loops(picture)
        around = [loop for loop in cursor.step.unit.loops if loop in loops] if cursor.step else []
        if focus not in (around or loops):
            focus = next(iter(around or loops), None)
        return {
            "state": _state(picture, cursor, measure, focus),
            "steps": len(picture.passes.steps(cursor.mode)),
            "size": [scene.width, scene.height],
            "svg": [graphic.live_svg for graphic in scene.graphics],
            "side": "" if overview else step_html(picture, cursor),
            "legend": legend_html(picture, cursor.mode, measure if overview else ""),
            "strip": focus and self._strip(picture, focus, cursor),
        }

    def loops(self, picture: Picture) -> list[Part]:
        """Those that have a plot, the longest first."""
        recurrences = (part for part in self._recurrences if self.snapshot.has_values)
        return sorted((*picture.loops, *recurrences), key=_length, reverse=True)[:_MOST_TABS]

    def place_of_turn(self, loop: Part, cursor: Cursor, mode: ViewMode) -> int | None:
        """The operation with which a pass begins the cursor's turn of `loop`."""
        spans = [span for part in loop.children.values() if (span := cursor.span(part))]
        spans = spans or [span for span in [cursor.span(loop)] if span]
        if not spans:
            return None
        return (
            max(s.stop for s in spans) - 1
            if mode is ViewMode.BACKWARD
            else min(s.start for s in spans)
        )

    def trend(self, loop: Part, cursor: Cursor) -> tuple[Trend | None, int]:
        """The plot of `loop`, and the turn that is marked on it."""
        outer = cursor.turns(loop)
        if (loop, outer) not in self._trends:
            self._trends[loop, outer] = trend_of(loop, cursor, self._describer)
        if (trend := self._trends[loop, outer]) is None:
            return None, 0
        last = len(trend.norms) - 1
        if loop.role is Role.LOOP:
            return trend, cursor.turn(loop, outer)
        return trend, min(cursor.turn_of.get(loop, last), last)

    def _first_trend(self) -> tuple[Trend | None, int]:
        loops = self.loops(self.first)
        return self.trend(loops[0], self.start) if loops else (None, 0)

    def _strip(self, picture: Picture, loop: Part, cursor: Cursor) -> Json | None:
        trend, turn = self.trend(loop, cursor)
        if trend is None:
            return None
        scene = trend.scene(turn)
        others = ((part, self.trend(part, cursor)[0]) for part in self.loops(picture))
        steps = loop in picture.folding.opened or cursor.mode is ViewMode.OVERVIEW
        return {
            "size": [scene.width, scene.height],
            "track": [AREA.x, AREA.width],
            "svg": [graphic.live_svg for graphic in scene.graphics],
            "facts": trend.facts(turn),
            "turn": turn,
            "turns": len(trend.norms),
            "slides": steps,  # a pass goes through a folded loop in one step
            "tabs": [[p.number, f"{t.name} × {len(t.norms):,}"] for p, t in others if t],
        }

    def _opened(self, picture: Picture, action: str, number: int) -> list[Part]:
        hierarchy = self.snapshot.hierarchy
        if action == "open all":
            return to_depth(hierarchy, len(hierarchy.parts))
        if action == "close all":
            return []
        others = [part for part in picture.folding.opened if part.number != number]
        return [*others, hierarchy.parts[number]] if action == "open" else others

    def _find(self, text: str, nth: int) -> tuple[Item | None, Json]:
        wanted, found = text.strip().casefold(), []
        for part in self.snapshot.hierarchy.whole.walk() if wanted else ():
            if part.role is Role.SCOPE:
                for span in part.spans.values():
                    names = f"{self._describer.title(part, span)}\n{span.scope and span.scope.kind}"
                    if wanted in names.casefold():
                        found.append((part, self.snapshot.operations[span.stop - 1]))
                        break
            elif part.role in (Role.LEAF, Role.OPERATION):
                first = next(iter(part.items.values()))
                named = (
                    x
                    for x in part.items.values()
                    if wanted in f"{x.name.text if x.name else ''}\n{x.path}".casefold()
                )
                words = f"{wording.word(first)}\n{wording.title(first) if first.inputs else ''}"
                if item := next(named, None) or (first if wanted in words.casefold() else None):
                    found.append((part, item))
        if not found:
            return None, {"found": [0, 0]}
        part, item = found[nth % len(found)]
        return item, {"found": [nth % len(found) + 1, len(found)], "reveal": part.lineage()[:-1]}

    def _fault(self) -> tuple[Item | None, Json]:
        culprit, fault = self.snapshot.culprit, self.snapshot.fault
        if culprit is None:
            return None, {}
        mode = ViewMode(fault.phase) if fault and not self.snapshot.error else ViewMode.FORWARD
        reveal = culprit.part.lineage()[:-1]
        return culprit, {"reveal": reveal, "mode": mode if culprit.inputs else ViewMode.OVERVIEW}

    @cached_property
    def _items(self) -> dict[int, Item]:
        return {item.number: item for item in (*self.snapshot.leaves, *self.snapshot.operations)}

    @cached_property
    def _recurrences(self) -> list[Part]:
        return list(
            dict.fromkeys(x.part for x in self.snapshot.operations if x.several and x.steps > 1)
        )


def _state(picture: Picture, cursor: Cursor, measure: str = "", focus: Part | None = None) -> Json:
    return {
        "open": [part.number for part in picture.folding.opened],
        "mode": cursor.mode.value,
        "step": cursor.number,
        "colour": measure,
        "loop": focus and focus.number,
        "turns": {str(loop.number): turn for loop, turn in cursor.turn_of.items()},
    }


def _turns_of(item: Item) -> dict[Part, int]:
    return dict(zip(item.part.loops, item.turns, strict=False))


def _length(loop: Part) -> int:
    if loop.role is Role.LOOP:
        return max(span.turns for span in loop.spans.values())
    return next(iter(loop.items.values())).steps


def archive(explorer: Explorer) -> Json:
    """Tables of [step or turn, reply]. Replies name their texts by number, as most recur."""
    picture, texts = explorer.first, dict[str, int]()

    def packed(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k in ("state", "tabs") else packed(v) for k, v in value.items()}
        if isinstance(value, list):
            return [packed(each) for each in value]
        return str(texts.setdefault(value, len(texts))) if isinstance(value, str) else value

    tables: dict[str, list[Any]] = {}
    for mode in (ViewMode.FORWARD, ViewMode.BACKWARD):
        numbers = list(range(len(picture.passes.steps(mode)) + 1))
        numbers[MOST_STEPS // 2 : -MOST_STEPS // 2] = []
        cursors = (picture.passes.cursor(mode, number) for number in numbers)
        tables[mode.value] = [[m.number, packed(explorer.reply(picture, m))] for m in cursors]
    overviews = [explorer.start]
    loops: list[Part | None] = [*explorer.loops(picture)] or [None]
    for loop in loops:
        trend = loop and explorer.trend(loop, explorer.start)[0]
        last = len(trend.norms) - 1 if trend else 0
        turns = sorted({round(i * last / (MOST_TURNS - 1)) for i in range(MOST_TURNS)})
        at = {
            t: Cursor(turn_of={**explorer.start.turn_of, **({loop: t} if loop else {})})
            for t in turns
        }
        overviews += at.values()
        key = loop.number if loop else "null"
        for measure in ("", *COLOURS):
            tables[f"overview {key} {measure}"] = [
                [t, packed(explorer.reply(picture, m, measure, loop))] for t, m in at.items()
            ]
        for mode in (ViewMode.FORWARD, ViewMode.BACKWARD) if loop else ():
            places = {t: loop and explorer.place_of_turn(loop, m, mode) for t, m in at.items()}
            tables[f"seek {key} {mode.value}"] = [
                [t, picture.passes.number_of(mode, place or 0)] for t, place in places.items()
            ]
    operations = explorer.snapshot.operations
    shown = (item_at(unit, m, operations) for m in overviews for unit in picture.folding.units)
    items = list(dict.fromkeys(item for item in shown if item))[:MOST_CARDS]
    cards = {item.number: explorer.answer({"card": item.number}) for item in items}
    layers = []
    if model := explorer.model:
        for reply in model.replies(MOST_LAYERS):
            layer = model.layers.numbered[reply["state"]["selected"]]
            panes = {name: _IMAGE.split(pane) for name, pane in reply["panes"].items()}
            layers.append(packed(reply | {"panes": panes, "name": layer.path or layer.name}))
    return {
        "opening": explorer.opening(),
        "layers": layers,
        "tables": tables,
        "texts": list(texts),
        "cards": cards,
    }

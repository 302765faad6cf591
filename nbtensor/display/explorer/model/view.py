"""The model view's panes, for a state that the browser holds (widgets/explorer/layers.js)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.model import canvas
from nbtensor.display.explorer.model.canvas import Canvas, first_block
from nbtensor.display.explorer.model.details import Details
from nbtensor.display.explorer.model.layers import Layer, Layers
from nbtensor.display.explorer.model.outcome import Outcome
from nbtensor.display.explorer.model.pictures import choice, line, sets, words
from nbtensor.display.explorer.model.reading import RESULT, Reading
from nbtensor.display.explorer.page import findings_html
from nbtensor.display.explorer.snapshot import GraphSnapshot

HEIGHT = 570  # of the panes, in pixels

_MOST_MATCHES = 100


@dataclass
class State:
    selected: int
    opened: int | None = None
    sample: int = 0
    chosen: int | None = None  # the output whose gradients are shown; see `Reading`
    shows: str = "values"
    search: str = ""
    wanted: str = ""  # among the outputs
    page: int = 0
    head: int = 0
    row: int | None = None
    here: bool = False
    position: int | None = None  # the step or the pixel whose scores are shown


class ModelView:
    def __init__(self, snapshot: GraphSnapshot, labels: Sequence[str] = ()) -> None:
        self.snapshot, self.labels = snapshot, labels
        self.layers = Layers(snapshot, len(labels))

    @cached_property
    def opening(self) -> dict[str, Any]:
        """The first view: on the first attention if there is any, and else in the first block."""
        top = self.layers.whole.children
        inner = [x for x in self.layers.numbered if x.is_module and x.is_attention]
        blocks = [x for x in top if any(c.is_module or c.children for c in x.children)]
        block = max(blocks, key=lambda x: x.is_stack, default=None)
        rest = first_block(block).children if block else [x for x in top if x.kind != "input"]
        state = State(0)
        self._reveal(state, (inner or rest)[0])
        if state.opened is None:  # such as a recurrence, or its pane would stay empty
            state.opened = next((x.number for x in top if x.children), None)
        return self._reply(state)

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """The panes for a state, after any `key`: up, down, in, out, find or next."""
        request = dict(request)
        key = request.pop("key", "")
        state = State(**request)
        selected = self.layers.numbered[state.selected]
        rows = self._rows(state)
        if key in ("up", "down", "next", "find") and rows:
            place = rows.index(selected) if selected in rows and key != "find" else -1
            place += -1 if key == "up" else 1
            place = place % len(rows) if key == "next" else max(0, min(place, len(rows) - 1))
            if key != "find" or state.search.strip():
                state.selected = rows[place].number
                if state.search.strip() or rows[place].parent is not self.layers.whole:
                    self._reveal(state, rows[place])
        elif key == "in" and selected.children:
            self._reveal(state, first_block(selected).children[0])
        elif key == "out" and selected.parent and selected.parent.parent:
            self._reveal(state, selected.parent)
        return self._reply(state)

    def replies(self, most: int) -> Iterator[dict[str, Any]]:
        """For a file: the first view, and that of each layer from the outermost on."""
        yield self.opening
        for layer in sorted(self.layers.numbered[1:], key=lambda x: len(x.lineage()))[:most]:
            yield self._reply(State(layer.number, self._block_of(layer)))
            if layer.children:
                yield self._reply(State(layer.number, first_block(layer).number))

    def columns(self) -> list[Layer]:
        """The groups that the first view has open."""
        opened = self.opening["state"]["opened"]
        return [self.layers.whole, *([self.layers.numbered[opened]] if opened else [])]

    def canvas(self) -> Canvas:
        return Canvas(
            Reading(self.snapshot, self.layers, self.labels), self.layers.whole, None, "values"
        )

    def header_html(self) -> str:
        layers = self.layers
        shapes = [numbers.shape(x.shape) for x in (*layers.inputs[:1], layers.output)]
        modules = {x.path or x.name for x in layers.numbered if x.is_module}
        size = numbers.count(layers.whole.parameters, "parameter")
        return html.header(
            html.title(wording.tidy(layers.name)),
            html.badge(" → ".join(shapes)),
            html.badge(str(layers.output.dtype)),
            html.device_badge(layers.output.device),
            aside=html.note(f"{numbers.count(len(modules), 'layer')} · {size}"),
        )

    def html(self) -> str:
        """The first view, without scripts. An outline would push the details out of the cell."""
        reply = self.opening
        body = html.note(f"Gradients of {reply['aim']}.")
        body += frame_html(reply["panes"], outline=False)
        return html.card(self.header_html(), findings_html(self.snapshot) + body, wide=True)

    def _reveal(self, state: State, layer: Layer) -> None:
        """Select `layer`, and open the block that has its box."""
        state.selected, state.opened = layer.number, self._block_of(layer)

    def _block_of(self, layer: Layer) -> int | None:
        block = layer.parent
        if block and layer.kind == "parameter":
            return self._block_of(block)
        if block and block.is_stack and layer.children:
            return layer.number
        return block.number if block and block.parent else None

    def _reply(self, state: State) -> dict[str, Any]:
        numbered = self.layers.numbered
        selected, opened = numbered[state.selected], state.opened and numbered[state.opened]
        with np.errstate(all="ignore"):
            reading = Reading(
                self.snapshot, self.layers, self.labels, state.sample, state.chosen, state.position
            )
            state.sample = reading.sample
            boxes = Canvas(reading, selected, opened or None, state.shows)
            details = Details(reading, selected, state.shows, state.page, state.head, state.row)
            panes = {
                "outline": self._outline(state),
                "model": boxes.model_html(),
                "block": boxes.block_html(),
                "details": details.html(),
                "outcome": Outcome(reading, selected.output, state.here, state.wanted).html(),
            }
        kinds = (choice(x.title(), x == state.shows, shows=x) for x in ("values", "gradients"))
        controls = [
            *kinds,
            html.note("Gradients of"),
            words(
                reading.aim.removeprefix("the score for " * bool(self.labels)), "max-width:180px"
            ),
        ]
        if reading.chosen != RESULT:
            controls.append(choice("×", False, chosen=RESULT))
        return {
            "state": asdict(state),
            "panes": panes,
            "controls": line(*controls),
            "aim": reading.aim,
            "batch": reading.batch,
            "scores": reading.has_scores and len(reading.scores) > 1,
        }

    def _rows(self, state: State) -> list[Layer]:
        """The matches of the search, or else the tree as far as it is open."""
        numbered = self.layers.numbered
        if text := state.search.strip().casefold():
            found = [x for x in numbered[1:] if text in f"{x.path}\n{x.name}\n{x.kind}".casefold()]
            return sorted(found, key=lambda x: x.path.casefold() != text)
        unfolded = {
            *numbered[state.opened or 0].lineage(),
            *numbered[state.selected].lineage()[:-1],
        }

        def rows(group: Layer) -> Iterator[Layer]:
            for child in group.children:
                yield child
                yield from rows(child) if child in unfolded else ()

        return list(rows(self.layers.whole))

    def _outline(self, state: State) -> str:
        rows, searching = self._rows(state), bool(state.search.strip())
        count = f"{len(rows):,} found" if searching else "layer"
        parts = [line(html.note(count), html.note("params"), style="justify-content:space-between")]
        for layer, following in list(zip(rows, [*rows[1:], None], strict=False))[
            : _MOST_MATCHES if searching else None
        ]:
            is_open = following is not None and following.parent is layer and not searching
            opens = layer.children and not is_open
            opened = first_block(layer).number if opens else self._block_of(layer)
            mark = "▾" if is_open else "▸" if layer.children else ""
            indent = 0 if searching else 10 * (len(layer.lineage()) - 2)
            name = canvas.title(layer) if searching else wording.tidy(layer.name)
            name += f" {wording.tidy(layer.kind)}" * name.isdecimal()
            is_selected = layer.number == state.selected
            parts.append(
                line(
                    f'<span style="flex:none;width:8px">{mark}</span>',
                    words(name, f"flex:1;{html.MONO};font-size:11px"),
                    html.note(_short(layer.parameters)),
                    style=f"gap:3px;padding:2px 2px 2px {2 + indent}px;border-radius:4px;"
                    + f"font-weight:bold;background:{palette.BADGE}" * is_selected,
                    attributes=sets(selected=layer.number, opened=opened)
                    + ' class="nbt-current"' * is_selected,
                )
            )
        return "".join(parts)


def frame_html(panes: Mapping[str, str], *, outline: bool = True) -> str:
    """The panes side by side. Each scrolls by itself, so the whole stays on one screen."""
    rule = f"1px solid {palette.DIVIDER}"

    def pane(name: str, style: str) -> str:
        return (
            f'<div class="nbt-pane-{name}" style="box-sizing:border-box;overflow-y:auto;'
            f'overflow-x:hidden;{style}">{panes.get(name, "")}</div>'
        )

    column = f"flex:none;width:{canvas.WIDTH + 8}px;padding:8px 0 8px 8px"
    return (
        f'<div style="display:flex;height:{HEIGHT}px;overflow-x:auto">'
        + pane("outline", f"flex:0 1 190px;min-width:130px;padding:8px;border-right:{rule}")
        * outline
        + pane("model", column)
        + pane("block", f"{column};background:{palette.ZERO}")
        + f'<div style="display:flex;flex-direction:column;flex:1 0 380px;min-width:0;'
        f'border-left:{rule}">{pane("details", "flex:1")}'
        + pane("outcome", f"flex:none;border-top:{rule}")
        + "</div></div>"
    )


def _short(count: int) -> str:
    unit, scale = ("M", 1e6) if count >= 999_500 else ("k", 1e3) if count >= 1000 else ("", 1)
    return f"{count / scale:.3g}{unit}" if count else ""

"""What is said of the selected layer. It follows the layer's kind."""

import math
from dataclasses import dataclass

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.items import Item, length
from nbtensor.display.explorer.model import pictures
from nbtensor.display.explorer.model.canvas import channel_order, title
from nbtensor.display.explorer.model.embedding import embedding_html
from nbtensor.display.explorer.model.layers import Layer
from nbtensor.display.explorer.model.pictures import WRAPS, caption, choice, line, sets, words
from nbtensor.display.explorer.model.reading import Array, Reading
from nbtensor.display.explorer.page import source_html
from nbtensor.display.explorer.scene import text_width

_WIDTH = 340
_MAPS = 12  # on a page
_MOST_ROWS, _MOST_COLUMNS = 12, 16  # of an attention's table, which fits without scrolling
_MOST_WORDS = 128
_MOST_VALUES = 2**20  # of a grid that is drawn whole


@dataclass
class Details:
    reading: Reading
    layer: Layer
    shows: str
    page: int  # of the channels or the tokens
    head: int
    row: int | None  # of an embedding

    def html(self) -> str:
        item = self.layer.output
        if item.several or not item.size or item.dtype.kind == "c":
            return self._heading(item) + _section("No picture", "it holds no real numbers", "")
        value, gradient = self.reading.value(item), self.reading.gradient(item)
        is_tall = (self.layer.is_attention or self._is_embedding) and self.shows == "values"
        spread = _figures(value, gradient) if is_tall else _spread(value, gradient)
        return self._heading(item) + self._own(item, value, gradient) + spread

    @property
    def _is_embedding(self) -> bool:
        return [item.op for item in self.layer.items] == ["embedding"]

    def _heading(self, item: Item) -> str:
        layer = self.layer
        facts = [wording.tidy(layer.kind)]
        facts += [numbers.count(layer.parameters, "param")] * bool(layer.parameters)
        facts += ["all samples"] * self.reading.has_all_samples(item)
        facts += [f"one of {layer.results} results"] * (layer.results > 1)
        sources = (source for step in layer.items[:2] for source in step.inputs)
        given = [x for x in sources if x in self.reading.layers.from_data][:1]
        shapes = " → ".join(numbers.shape(x.shape) for x in (*given, item) if not x.several)
        source = item.site.source if item.site and not layer.children else None
        weights = [choice(w.name, False, selected=w.number) for w in layer.weights[:8]]
        return (
            '<div style="padding:8px 12px">'
            + line(html.title(title(layer)), html.note(" · ".join(facts)), style=WRAPS)
            + (source_html(source, palette.GREY, 24) if source else "")
            + line(
                html.code(shapes), html.badge(str(item.dtype)), *weights,
                style=f"{WRAPS};margin-top:4px",
            )
            + "</div>"
        )  # fmt: skip

    def _own(self, item: Item, value: Array, gradient: Array | None) -> str:
        layer, reading = self.layer, self.reading
        if layer.is_attention and self.shows == "values":
            return self._heads(layer.attention[0])
        if self._is_embedding and self.shows == "values":
            return _section("Embedding", *embedding_html(reading, item, self.row))
        if reading.text and item is reading.text.inputs[1] and reading.tokens:
            badges = map(html.badge, reading.tokens[:_MOST_WORDS])
            return _section(
                "Tokens", _part(len(reading.tokens), _MOST_WORDS), line(*badges, style=WRAPS)
            )
        shown = value if self.shows == "values" or gradient is None else gradient
        colour = "" if shown is value else palette.GRADIENT
        if reading.is_map(item) and value.ndim == 3:
            return self._maps(shown, channel_order(value, gradient), colour, gradient is not None)
        is_weight = layer.kind == "parameter" and shown.ndim > 2  # a row for each filter
        grid = shown.reshape(len(shown), -1) if is_weight else pictures.as_grid(shown)
        name = "Gradients" if colour else "Values"
        if grid.size <= _MAPS:
            digits = (html.badge(numbers.number(x)) for x in grid.reshape(-1).tolist())
            return _section(name, "", line(*digits, style=WRAPS))
        rows, columns = grid.shape if grid.size <= _MOST_VALUES else (120, _WIDTH)
        part = grid[:rows, :columns]
        depth = pictures.depth_of(part)
        note = f"{_part(len(grid), rows)} × {_part(grid.shape[1], columns)}"
        note += f", ±{numbers.number(depth)}"
        tall = min(120, max(24, 10 * len(part)))
        return _section(name, note, pictures.heat(part, depth, _WIDTH, tall, colour))

    def _maps(self, maps: Array, order: Array, colour: str, by_effect: bool) -> str:
        places, pager = self._pager(len(order), _MAPS)
        shown = order[places].tolist()
        depth = pictures.depth_of(maps[shown])
        tall = max(8, min(80, round(53 * maps.shape[1] / maps.shape[2])))
        tiles = (
            f'<div style="text-align:center">{pictures.heat(maps[c], depth, 53, tall, colour)}'
            f"{html.note(str(c))}</div>"
            for c in shown
        )
        note = f"by {'effect' if by_effect else 'size'}, ±{numbers.number(depth)}"
        return _section(
            "Feature maps", note, line(*tiles, style=f"{WRAPS};width:{_WIDTH}px"), pager
        )

    def _heads(self, item: Item) -> str:
        weights = self.reading.value(item)
        weights = weights.reshape(-1, *weights.shape[-2:])
        head = min(self.head, len(weights) - 1)
        tiles = (
            f'<div style="border-radius:4px;border:1px solid{"" if i == head else " transparent"}"'
            f' title="head {i}"{sets(head=i)}>{pictures.heat(np.sqrt(each), 1, 24, 24)}</div>'
            for i, each in enumerate(weights[:64])
        )
        queries, keys = weights.shape[1:]
        # It opens on the step that is explained, and the last page is filled up from before.
        texts = self.reading.attending(item)
        is_told = self.reading.scores_steps and texts[0] == self.reading.tokens
        rows, pager = self._pager(queries, _MOST_ROWS, self.reading.position * is_told, True)
        # Of a long text, the columns are the tokens that these rows attend to most.
        most = weights[head, rows].max(0)
        strongest = np.argsort(-most, kind="stable")[:_MOST_COLUMNS].tolist()
        columns = sorted(x for x in strongest if most[x] or keys <= _MOST_COLUMNS) or [0]
        note = "rows look at columns, in %"
        if len(columns) < keys:
            note = "strongest columns, in %"
        table = _attention_table(weights[head], rows, columns, texts)
        heads = line(*tiles, style="flex-wrap:wrap;gap:2px") if len(weights) > 1 else ""
        name = f"Head {head} of {_part(len(weights), 64)}" if heads else "Attention"
        if self.reading.has_all_samples(item):
            name = f"Map {head} of {_part(len(weights), 64)}"
        return _section(name, note, heads + table, pager)

    def _pager(self, count: int, size: int, home: int = 0, fill: bool = False) -> tuple[range, str]:
        """The places on the page, and the buttons. Pages count from the one that holds `home`."""
        if count <= size:
            return range(count), ""
        start = (home // size + self.page) % -(-count // size) * size
        places = range(min(start, count - size) if fill else start, min(count, start + size))
        back, on = (choice(mark, False, page=self.page + by) for mark, by in (("‹", -1), ("›", 1)))
        return places, back + html.note(f"{places.start + 1}–{places.stop} of {count:,}") + on


def _attention_table(
    weights: Array, rows: range, columns: list[int], texts: tuple[list[str], list[str]]
) -> str:
    queries, keys = (
        tokens if len(tokens) == n else list(map(str, range(n)))
        for tokens, n in zip(texts, weights.shape, strict=True)
    )
    side, left = 17, 72
    # Words take several lines in turn, since an untrusted notebook cannot turn text on its side.
    lines = min(4, int(max(text_width(keys[column], 11) for column in columns) // side) + 1)
    top = 13 * lines + 2
    picture = np.sqrt(weights[np.ix_(rows, columns)])
    parts = [
        f'<div style="position:absolute;left:{left}px;top:{top}px">'
        f"{pictures.heat(picture, 1.4, side * len(columns), side * len(rows))}</div>"
    ]
    parts += [
        f'<span style="position:absolute;left:{left + side * x}px;top:{top}px;bottom:0;'
        f'border-left:1px dashed {palette.GREY}" title="tokens are left out here"></span>'
        for x in range(1, len(columns))
        if columns[x] > columns[x - 1] + 1
    ]
    for y, row in enumerate(rows):
        place = f"position:absolute;top:{top + side * y}px"
        parts.append(words(queries[row], f"{place};left:0;width:{left - 4}px;text-align:right"))
        parts += [
            f'<span style="{place};left:{left + side * x}px;width:{side}px;text-align:center;'
            f'font-size:9px">{100 * weights[row, column]:.0f}</span>'
            for x, column in enumerate(columns)
            if weights[row, column] >= 0.1
        ]
    parts += [
        words(
            keys[column],
            f"position:absolute;top:{13 * (x % lines)}px;"
            f"left:{left + side * (x + (1 - lines) / 2):g}px;"
            f"width:{lines * side}px;line-height:13px;text-align:center",
        )
        for x, column in enumerate(columns)
    ]
    frame = f"position:relative;font-size:11px;height:{top + side * len(rows)}px"
    return f'<div style="{frame}">{"".join(parts)}</div>'


def _mean(value: Array) -> str:
    mean = float(value.mean(dtype=np.float64))
    parts = np.array_split(value.reshape(-1), 1 + value.size // 2**18)  # to widen a part at a time
    squares = sum(float(np.square(part.astype(np.float64) - mean).sum()) for part in parts)
    return f"{numbers.number(mean)} ± {numbers.number(math.sqrt(squares / value.size))}"


def _rms(gradient: Array) -> str:
    return f"rms {numbers.number(length(gradient) / math.sqrt(gradient.size))}"


def _figures(value: Array, gradient: Array | None) -> str:
    """Where there is no room for histograms."""
    size = "none reaches it" if gradient is None else _rms(gradient)
    return line(
        f"<b>Value</b> {html.note(_mean(value))}",
        f'<b style="margin-left:12px">Gradient</b> {html.note(size)}',
        style=f"padding:4px 12px;border-top:1px solid {palette.DIVIDER}",
    )


def _spread(value: Array, gradient: Array | None) -> str:
    halves = [caption("Value", _mean(value)) + pictures.histogram(value)]
    if gradient is None:
        halves.append(caption("Gradient", "") + html.note("None reaches it."))
    else:
        halves.append(
            caption("Gradient", _rms(gradient)) + pictures.histogram(gradient, palette.GRADIENT)
        )
    return line(
        *(f'<div style="width:160px">{half}</div>' for half in halves),
        style="flex-wrap:wrap;gap:20px;align-items:flex-start;padding:8px 12px;"
        f"border-top:1px solid {palette.DIVIDER}",
    )


def _part(count: int, most: int) -> str:
    return f"{count:,}" if count <= most else f"first {most} of {count:,}"


def _section(name: str, text: str, body: str, controls: str = "") -> str:
    return (
        f'<div style="padding:8px 12px;border-top:1px solid {palette.DIVIDER}">'
        f"{caption(name, text, controls)}{body}</div>"
    )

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
from nbtensor.display.explorer.model.pictures import aside, choice, line, sets, words
from nbtensor.display.explorer.model.reading import RESULT, Array, Reading
from nbtensor.display.explorer.page import source_html
from nbtensor.display.explorer.scene import text_width

_WIDTH = 340
_MAPS = 12  # on a page
_TOP = 5
_MOST_TOKENS = 16  # that have labels at once
_MOST_WORDS = 128
_WRAPS = "flex-wrap:wrap;gap:4px"


@dataclass
class Details:
    reading: Reading
    layer: Layer
    shows: str
    page: int  # of the channels or the tokens
    head: int
    row: int | None  # of an embedding
    here: bool  # Grad-CAM is taken at this layer, and not at the last feature map

    def html(self) -> str:
        item = self.layer.output
        if item.several or not item.size or item.dtype.kind == "c":
            return self._heading(item) + _section("No picture", "it holds no real numbers", "")
        value, gradient = self.reading.value(item), self.reading.gradient(item)
        return self._heading(item) + self._own(item, value, gradient) + _spread(value, gradient)

    def _heading(self, item: Item) -> str:
        layer = self.layer
        facts = [wording.tidy(layer.kind)]
        facts += [numbers.count(layer.parameters, "param")] * bool(layer.parameters)
        given = [x for x in layer.items[0].inputs if x in self.reading.layers.from_data][:1]
        shapes = " → ".join(numbers.shape(x.shape) for x in (*given, item) if not x.several)
        source = item.site.source if item.site and not layer.children else None
        weights = [choice(w.name, False, selected=w.number) for w in layer.weights[:8]]
        return (
            '<div style="padding:8px 12px">'
            + line(html.title(title(layer)), html.note(" · ".join(facts)), style=_WRAPS)
            + (source_html(source, palette.GREY, 24) if source else "")
            + line(
                html.code(shapes), html.badge(str(item.dtype)), *weights,
                style=f"{_WRAPS};margin-top:4px",
            )
            + "</div>"
        )  # fmt: skip

    def _own(self, item: Item, value: Array, gradient: Array | None) -> str:
        layer, reading = self.layer, self.reading
        if layer.is_attention and self.shows == "values":
            return self._heads(layer.attention[0])
        if layer.items[0].op == "embedding" and len(layer.items) == 1 and self.shows == "values":
            return _section("Embedding", *embedding_html(reading, item, self.row))
        if reading.embedding and item is reading.embedding.inputs[1] and reading.tokens:
            badges = map(html.badge, reading.tokens[:_MOST_WORDS])
            return _section(
                "Tokens", _part(len(reading.tokens), _MOST_WORDS), line(*badges, style=_WRAPS)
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
            return _section(name, "", line(*digits, style=_WRAPS))
        part = grid[:120, :_WIDTH]
        depth = pictures.depth_of(part)
        caption = (
            f"{_part(len(grid), 120)} × {_part(grid.shape[1], _WIDTH)}, ±{numbers.number(depth)}"
        )
        tall = min(120, max(24, 10 * len(part)))
        return _section(name, caption, pictures.heat(part, depth, _WIDTH, tall, colour))

    def _maps(self, maps: Array, order: Array, colour: str, by_effect: bool) -> str:
        start, pager = self._pager(len(order), _MAPS)
        shown = order[start : start + _MAPS].tolist()
        depth = pictures.depth_of(maps[shown])
        tall = max(8, min(80, round(53 * maps.shape[1] / maps.shape[2])))
        tiles = (
            f'<div style="text-align:center">{pictures.heat(maps[c], depth, 53, tall, colour)}'
            f"{html.note(str(c))}</div>"
            for c in shown
        )
        caption = f"by {'effect' if by_effect else 'size'}, ±{numbers.number(depth)}"
        return _section(
            "Feature maps", caption, line(*tiles, style=f"{_WRAPS};width:{_WIDTH}px"), pager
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
        start, pager = self._pager(queries, _MOST_TOKENS)
        rows = range(start, min(queries, start + _MOST_TOKENS))
        # Of a long text, the columns are the tokens that these rows attend to most.
        strongest = np.argsort(-weights[head, rows].max(0), kind="stable")[:_MOST_TOKENS]
        columns = sorted(strongest.tolist())
        caption = "rows look at columns, in %"
        if len(columns) < keys:
            caption = f"the {len(columns)} strongest columns, in %"
        table = _attention_table(weights[head], rows, columns, self.reading.tokens)
        return _section(
            "Heads", f"{_part(len(weights), 64)}, on a square-root scale",
            line(*tiles, style="flex-wrap:wrap;gap:2px"),
        ) + _section(f"Head {head}", caption, table, pager)  # fmt: skip

    def _pager(self, count: int, size: int) -> tuple[int, str]:
        page = self.page % -(-count // size)
        start = page * size
        if count <= size:
            return 0, ""
        text = html.note(f"{start + 1}–{min(count, start + size)} of {count:,}")
        return start, choice("‹", False, page=page - 1) + text + choice("›", False, page=page + 1)

    def outcome_html(self, wanted: str) -> str:
        """The top outputs, beside what in the input the chosen one depends on."""
        reading = self.reading
        panes = [self._saliency(), _top_outputs(reading, wanted) if reading.has_scores else ""]
        return line(
            *(f'<div style="flex:1;min-width:0">{pane}</div>' for pane in panes if pane),
            style="gap:12px;align-items:flex-start;padding:8px 12px",
        )

    def _saliency(self) -> str:
        reading, item = self.reading, self.layer.output
        if reading.image is not None and reading.last_map is not None:
            here = self.here and reading.is_map(item)
            at = item if here else reading.last_map
            if (gradient := reading.gradient(at)) is None or gradient.ndim != 3:
                return ""
            picture = pictures.photo(reading.image, 112, grad_cam(reading.value(at), gradient))
            options = [choice("last", not here, here=False)]
            options += [choice("here", here, here=True)] * reading.is_map(item)
            picks = line(*options, style="flex-direction:column;align-items:stretch;gap:4px")
            return _caption("Saliency", "Grad-CAM") + line(
                picture, picks, style="align-items:flex-start"
            )
        source = reading.embedding if reading.tokens else next(iter(reading.layers.inputs), None)
        if source is None or not source.size or (gradient := reading.gradient(source)) is None:
            return ""
        effect = reading.value(source) * gradient
        if not reading.tokens:
            grid = pictures.as_grid(effect)
            body = pictures.heat(grid, pictures.depth_of(grid), 160, 60, palette.GRADIENT)
            return _caption("Saliency", "gradient × input") + body
        sizes = np.linalg.norm(effect.reshape(len(effect), -1), axis=1).tolist()
        marked = (
            words(
                token,
                f"padding:0 2px;background:{palette.tint(size, max(sizes), palette.GRADIENT)}",
            )
            for token, size in list(zip(reading.tokens, sizes, strict=True))[-_MOST_WORDS:]
        )
        body = line(*marked, style="flex-wrap:wrap;gap:2px;max-height:106px;overflow-y:auto")
        return _caption("Saliency", "gradient × input") + body


def grad_cam(value: Array, gradient: Array) -> Array:
    """The channels, each weighted by its mean gradient; only what speaks for the output."""
    found: Array = np.maximum(np.tensordot(gradient.mean((1, 2)), value, 1), 0)
    return found


def _top_outputs(reading: Reading, wanted: str) -> str:
    scores, shares = reading.scores, reading.probabilities
    order = np.argsort(-scores, kind="stable").tolist()
    if wanted := wanted.strip().casefold():
        names = reading.labels if len(reading.labels) == len(scores) else range(len(scores))
        order = [i for i in order if wanted in str(names[i]).casefold()]
    rows = []
    for i in order[:_TOP]:
        figure = numbers.number(float(scores[i])) if shares is None else numbers.percent(shares[i])
        bar = 0 if shares is None else 100 * shares[i]
        is_chosen = i == reading.chosen
        rows.append(
            f'<div style="padding:1px 4px 2px;border-radius:4px;'
            f'{f"font-weight:bold;background:{palette.BADGE}" * is_chosen}"'
            f"{sets(chosen=RESULT if is_chosen else i)}>"
            + line(
                words(reading.label(i, len(scores)), "flex:1"),
                f'<span style="{html.MONO};font-size:11px">{html.escape(figure)}</span>',
            )
            + f'<div style="height:3px;width:{bar:.1f}%;background:{palette.POSITIVE}"></div></div>'
        )
    what = "Outputs" if shares is None else "Next token" if reading.predicts_tokens else "Classes"
    if reading.scores_last_step and not reading.predicts_tokens:
        what = "Last step"
    return _caption(what, f"top {len(rows)} of {len(order):,}" if rows else "no match") + "".join(
        rows
    )


def _attention_table(weights: Array, rows: range, columns: list[int], tokens: list[str]) -> str:
    queries, keys = (
        tokens if len(tokens) == n else list(map(str, range(n))) for n in weights.shape
    )
    side, left = 17, 64
    # Words take three lines in turn, since an untrusted notebook cannot turn text on its side.
    lines = 1 if all(text_width(keys[column], 11) < side for column in columns) else 3
    top = 15 * lines + 2
    picture = np.sqrt(weights[np.ix_(rows, columns)])
    parts = [
        f'<div style="position:absolute;left:{left}px;top:{top}px">'
        f"{pictures.heat(picture, 1.4, side * len(columns), side * len(rows))}</div>"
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
    # Above the table, whose end may be scrolled out of sight.
    parts += [
        words(
            keys[column],
            f"position:absolute;top:{15 * (x % lines)}px;"
            f"left:{left + side * (x - lines // 2)}px;"
            f"width:{lines * side}px;line-height:15px;text-align:center",
        )
        for x, column in enumerate(columns)
    ]
    frame = f"position:relative;font-size:11px;height:{top + side * len(rows)}px"
    return f'<div style="{frame}">{"".join(parts)}</div>'


def _spread(value: Array, gradient: Array | None) -> str:
    some = pictures.thinned(value)
    facts = f"{numbers.number(float(some.mean()))} ± {numbers.number(float(some.std()))}"
    halves = [_caption("Value", facts) + pictures.histogram(value)]
    if gradient is None:
        halves.append(_caption("Gradient", "") + html.note("None reaches it."))
    else:
        size = numbers.number(length(gradient) / math.sqrt(gradient.size))
        halves.append(
            _caption("Gradient", f"rms {size}") + pictures.histogram(gradient, palette.GRADIENT)
        )
    return line(
        *(f'<div style="width:160px">{half}</div>' for half in halves),
        style="flex-wrap:wrap;gap:20px;align-items:flex-start;padding:8px 12px;"
        f"border-top:1px solid {palette.DIVIDER}",
    )


def _part(count: int, most: int) -> str:
    return f"{count:,}" if count <= most else f"first {most} of {count:,}"


def _caption(name: str, text: str, controls: str = "") -> str:
    bold = f'<b style="white-space:nowrap">{html.escape(name)}</b>'
    buttons = line(controls, style="flex:none;gap:4px") if controls else ""
    return line(bold, aside(text), buttons, style="margin-bottom:4px")


def _section(name: str, text: str, body: str, controls: str = "") -> str:
    return (
        f'<div style="padding:8px 12px;border-top:1px solid {palette.DIVIDER}">'
        f"{_caption(name, text, controls)}{body}</div>"
    )

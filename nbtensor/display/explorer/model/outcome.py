"""The model's answer for the sample, beside what in the input the chosen score depends on."""

from dataclasses import dataclass

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.model import pictures
from nbtensor.display.explorer.model.pictures import caption, choice, line, sets, words
from nbtensor.display.explorer.model.reading import BEST, RESULT, Array, Reading
from nbtensor.display.explorer.scene import text_width

_TOP = 5
_SIDE = 104  # of a picture
_WORDS_WIDTH, _WIDEST_WORD = 200, 96
_WORDS_HEIGHT = 88


@dataclass
class Outcome:
    reading: Reading
    selected: Item
    here: bool  # the saliency is taken at the selected layer, and not at the last feature map
    wanted: str  # a search among the outputs

    def html(self) -> str:
        reading = self.reading
        if reading.scores_pixels:
            panes = [(self._pixel_saliency(), f"0 0 {_SIDE}"), (self._pixels(), f"0 0 {_SIDE}")]
        else:
            panes = [(self._saliency() + self._pager(), f"1 0 {_WORDS_WIDTH}")]
        panes += [(self._top(), "1 1 130")] if reading.has_scores else []
        return line(
            *(f'<div style="flex:{flex}px;min-width:0">{x}</div>' for x, flex in panes if x),
            style="gap:12px;align-items:flex-start;padding:8px 12px",
        )

    def _saliency(self) -> str:
        reading = self.reading
        if reading.image is not None and reading.last_map is not None:
            return self._image_saliency(reading.image, reading.last_map)
        source = reading.text if reading.tokens else next(iter(reading.layers.inputs), None)
        if source is None or not source.size:
            return ""
        gradient = reading.gradient(source)
        if gradient is None and not reading.tokens:
            return ""
        effect = reading.value(source) * (0 if gradient is None else gradient)
        heading = caption(
            "Saliency", "none: no gradient" if gradient is None else "gradient × input"
        )
        if reading.tokens:
            sizes = np.linalg.norm(effect.reshape(len(effect), -1), axis=1)
            return heading + self._words(sizes.tolist())
        grid = pictures.as_grid(effect)
        return heading + pictures.heat(grid, pictures.depth_of(grid), 160, 60, palette.GRADIENT)

    def _image_saliency(self, image: Array, last: Item) -> str:
        reading = self.reading
        here = self.here and reading.is_map(self.selected)
        at = self.selected if here else last
        if (gradient := reading.gradient(at)) is None or gradient.ndim != 3:
            return ""
        # Grad-CAM averages the gradient over the image. A head that does not pool weighs each
        # place differently, and that average would cancel what it looks for.
        if _is_same_everywhere(reading.gradient(last)):
            method, effect = "Grad-CAM", grad_cam(reading.value(at), gradient)
        else:
            method, effect = "gradient × value", (gradient * reading.value(at)).sum(0).clip(0)
        picture = pictures.photo(image, 112, effect)
        options = [choice("last map", not here, here=False)]
        options += [choice("this layer", here, here=True)] * reading.is_map(self.selected)
        picks = line(*options, style="flex-direction:column;align-items:stretch;gap:4px")
        return caption("Saliency", method) + line(picture, picks, style="align-items:flex-start")

    # A model that scores every step

    def _words(self, sizes: list[float]) -> str:
        """As many as fit, around the step. Each has its top class under it, if that is a tag."""
        reading, tokens = self.reading, self.reading.tokens
        has_tags = reading.scores_steps and not reading.predicts_tokens
        now = reading.position if reading.scores_steps else len(tokens) - 1
        lines: list[list[tuple[int, str]]] = [[]]
        room = _WORDS_WIDTH
        for step, token in enumerate(tokens):
            tag = self._tag(step) if has_tags else ""
            width = min(max(text_width(token, 11), text_width(tag, 10)) + 8, _WIDEST_WORD + 2)
            if width > room:
                lines.append([])
                room = _WORDS_WIDTH
            lines[-1].append((step, tag))
            room -= width
        count = _WORDS_HEIGHT // (29 if has_tags else 17)
        at = next(n for n, row in enumerate(lines) if row[-1][0] >= now)
        first = max(0, min(at - count // 2, len(lines) - count))
        rows = []
        for row in lines[first : first + count]:
            cells = (self._word(step, tag, sizes[step] / (max(sizes) or 1)) for step, tag in row)
            rows.append(line(*cells, style="gap:2px;margin-bottom:1px"))
        shown = lines[first][0][0], lines[first : first + count][-1][-1][0]
        if shown[1] - shown[0] + 1 < len(tokens) and not reading.scores_steps:
            rows.append(html.note(f"the last {shown[1] - shown[0] + 1:,} of {len(tokens):,}"))
        return "".join(rows)

    def _tag(self, step: int) -> str:
        scores = self.reading.scores_at(step)
        if len(scores) == 1:
            return numbers.number(float(scores[0]))
        return self.reading.label(int(scores.argmax()), len(scores))

    def _word(self, step: int, tag: str, share: float) -> str:
        reading = self.reading
        is_now = reading.scores_steps and step == reading.position
        block = "display:block;text-align:center"
        under = words(tag, f"{block};font-size:10px;line-height:12px;opacity:{palette.MUTED}")
        return (
            f'<div style="max-width:{_WIDEST_WORD - 6}px;padding:0 2px;border-radius:3px;'
            f"{html.MONO};border:1px solid{'' if is_now else ' transparent'};"
            f'background:{palette.tint(share, 1, palette.GRADIENT)}"'
            f"{sets(position=step, chosen=BEST) * reading.scores_steps}>"
            f"{words(reading.tokens[step], f'{block};font-size:11px;line-height:14px')}"
            f"{under if tag else ''}</div>"
        )

    def _pager(self) -> str:
        reading = self.reading
        if reading.positions is None or (count := reading.positions.size) == 1:
            return ""
        back, on = (
            choice(mark, False, position=(reading.position + by) % count, chosen=BEST)
            for mark, by in (("‹", -1), ("›", 1))
        )
        where = f"{reading.where.removeprefix(' at ')}, among {count:,}"
        return line(back, on, html.note(where), style="gap:4px;margin-top:3px")

    # A model that scores every pixel

    def _pixel_saliency(self) -> str:
        """Grad-CAM averages over the image, which says nothing of one pixel's score."""
        reading = self.reading
        maps = (x for x in (*reading.layers.inputs, *reading.snapshot.operations) if x.flows)
        first = next((x for x in maps if reading.is_map(x)), None)
        if first is None or (gradient := reading.gradient(first)) is None or gradient.ndim != 3:
            return ""
        sizes = np.sqrt(np.square(gradient.astype(np.float64)).sum(0))
        image = reading.value(first)[:1] if reading.image is None else reading.image
        return caption("Saliency", "") + pictures.photo(image, _SIDE, sizes**0.25)

    def _pixels(self) -> str:
        reading = self.reading
        scores = reading.value(reading.layers.output)
        rows, columns = scores.shape[1:]
        height, width = (max(1, round(_SIDE * n / max(rows, columns))) for n in (rows, columns))
        if self._has_hues:
            picture = pictures.classes(scores.argmax(0), width, height)
        else:
            plane = scores[max(reading.chosen, 0)]
            picture = pictures.heat(plane, pictures.depth_of(plane), width, height)
        y, x = divmod(reading.position, columns)
        left, top = (x + 0.5) * width / columns - 4.5, (y + 0.5) * height / rows - 4.5
        ring = (
            f'<span style="position:absolute;left:{left:.0f}px;top:{top:.0f}px;width:5px;'
            'height:5px;border:2px solid;border-radius:5px"></span>'
        )
        return caption("Output", f"{y}, {x}") + (
            f'<div style="position:relative;width:{width}px" title="Click a pixel" '
            f'data-grid="[{rows}, {columns}]"{sets(chosen=BEST)}>{picture}{ring}</div>'
        )

    @property
    def _has_hues(self) -> bool:
        return (
            self.reading.scores_pixels
            and self.reading.link is not None
            and len(self.reading.scores) > 1
        )

    def _top(self) -> str:
        reading = self.reading
        scores, shares = reading.scores, reading.probabilities
        order = np.argsort(-scores, kind="stable").tolist()
        if wanted := self.wanted.strip().casefold():
            names = reading.labels if len(reading.labels) == len(scores) else range(len(scores))
            order = [i for i in order if wanted in str(names[i]).casefold()]
        rows, padding = [], "3px 4px 0" if shares is None else "1px 4px 2px"  # over an empty bar
        for i in order[:_TOP]:
            figure = (
                numbers.number(float(scores[i])) if shares is None else numbers.percent(shares[i])
            )
            bar = 0 if shares is None else 100 * shares[i]
            colour = pictures.hue_of(i) if self._has_hues else palette.POSITIVE
            is_chosen = i == reading.chosen
            rows.append(
                f'<div style="padding:{padding};border-radius:4px;'
                f'{f"font-weight:bold;background:{palette.BADGE}" * is_chosen}"'
                f"{sets(chosen=RESULT if is_chosen else i)}>"
                + line(
                    words(reading.label(i, len(scores)), "flex:1"),
                    f'<span style="{html.MONO};font-size:11px">{html.escape(figure)}</span>',
                )
                + f'<div style="height:3px;width:{bar:.1f}%;min-width:{3 * self._has_hues}px;'
                f'background:{colour}"></div></div>'
            )
        what = "Outputs" if shares is None else "Classes"
        if shares is not None and reading.predicts_tokens:
            what = "Next token" if reading.predicts_next_token else "Tokens"
        note = f"{len(rows)} of {len(order):,}" if len(rows) < len(order) else ""
        if reading.link in ("softmax", "sigmoid") and not note:
            note = reading.link
        return caption(what, note if rows else "no match") + "".join(rows)


def _is_same_everywhere(gradient: Array | None) -> bool:
    """At each place of a channel, as under a mean over the image."""
    return gradient is None or np.allclose(gradient, gradient[:, :1, :1], rtol=1e-3, atol=0)


def grad_cam(value: Array, gradient: Array) -> Array:
    """The channels, each weighted by its mean gradient; only what speaks for the output."""
    found: Array = np.maximum(np.tensordot(gradient.mean((1, 2)), value, 1), 0)
    return found

"""Shapes and words at their places, as an SVG file or as HTML.

An untrusted notebook shows SVG only as an image, which cannot see the theme. So the HTML puts the
translucent shapes in an image and lays the words over it as ordinary text.
"""

import math
import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

from nbtensor.display import html, palette

_INK = "#1F2328"


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def bottom(self) -> float:
        return self.y + self.height

    @property
    def middle(self) -> float:
        return self.y + self.height / 2


@dataclass(frozen=True)
class Words:
    """One line of text within `area`."""

    text: str
    area: Rect
    size: int = 12
    align: str = "center"  # or "left" or "right"
    bold: bool = False
    muted: bool = False
    sans: bool = False
    hint: str = ""


def text_width(text: str, size: int = 12, *, sans: bool = False) -> int:
    """Room enough for `text`, without asking any font."""
    columns = sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
    return math.ceil(size * (0.55 * columns + 0.7 if sans else 0.61 * columns))


@dataclass
class Scene:
    width: float
    height: float
    shapes: list[str] = field(default_factory=list)  # SVG elements, back to front
    words: list[Words] = field(default_factory=list)

    def rect(self, area: Rect, radius: float = 0, **look: object) -> None:
        x, y, width, height = (f"{round(n, 1):g}" for n in area)
        self._add("rect", x=x, y=y, width=width, height=height, rx=radius or None, **look)

    def path(self, d: str, **look: object) -> None:
        self._add("path", d=d, **look)

    def _add(self, tag: str, **attributes: object) -> None:
        for paint in ("fill", "stroke"):
            colour = str(attributes.get(paint))
            if len(colour) == len("#RRGGBBAA"):  # which many SVG programs cannot read
                attributes[paint] = colour[:7]
                attributes[f"{paint}_opacity"] = round(int(colour[7:], 16) / 255, 2)
        pairs = (f'{k.replace("_", "-")}="{v}"' for k, v in attributes.items() if v is not None)
        self.shapes.append(f"<{tag} {' '.join(pairs)}/>")

    def svg(self, title_text: str) -> str:
        """A file that stands alone: dark words on white."""
        return self._document(
            f"<title>{html.escape(title_text)}</title>"
            f'<rect width="100%" height="100%" fill="#fff"/>{"".join(self.shapes)}'
            f'<g fill="{_INK}" style="{html.MONO}">{"".join(map(_svg_words, self.words))}</g>'
        )

    def html(self, alt_text: str) -> str:
        shapes = self._document("".join(self.shapes))
        image = html.svg_image(shapes, self.width, self.height, alt_text, "max-width:none")
        return (
            f'<div class="nbt-graph" style="position:relative;width:{self.width:g}px;'
            f'height:{self.height:g}px;{html.MONO};text-align:center;white-space:nowrap">'
            f"{image}{''.join(map(_html_words, self.words))}</div>"
        )

    def _document(self, body: str) -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self.width:g}" '
            f'height="{self.height:g}" viewBox="0 0 {self.width:g} {self.height:g}" fill="none">'
            f"{body}</svg>"
        )


def _svg_words(words: Words) -> str:
    area = words.area
    x, anchor = {
        "left": (area.x, "start"),
        "center": (area.x + area.width / 2, "middle"),
        "right": (area.right, "end"),
    }[words.align]
    return (
        f'<text x="{x:.1f}" y="{area.middle + 0.35 * words.size:.1f}" text-anchor="{anchor}" '
        f'style="font-size:{words.size}px{_emphasis(words)}">{html.escape(words.text)}</text>'
    )


def _html_words(words: Words) -> str:
    area = words.area
    style = (
        f"position:absolute;left:{area.x:.0f}px;top:{area.middle - 8:.0f}px;"
        f"width:{area.width:.0f}px{_emphasis(words)}"
    )
    style += "" if words.size == 12 else f";font-size:{words.size}px"
    style += "" if words.align == "center" else f";text-align:{words.align}"
    hint = f' title="{html.escape(words.hint)}"' if words.hint else ""
    return f'<span style="{style}"{hint}>{html.escape(words.text)}</span>'


def _emphasis(words: Words) -> str:
    return (
        (";font-weight:bold" if words.bold else "")
        + (f";opacity:{palette.MUTED}" if words.muted else "")
        + (f";{html.SANS}" if words.sans else "")
    )

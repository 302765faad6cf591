"""Shapes and text at their places, as HTML, an SVG file or a PNG file.

An untrusted notebook shows SVG only as an image, which cannot see the theme. So the HTML puts the
translucent shapes in an image and lays the words over it as ordinary text.
"""

import io
import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from nbtensor.display import html, palette

INK = "#1F2328"

_SCALE = 2
_MOST_PIXELS = 40_000_000
_COMMAND = re.compile(r"([MLHVCQZ])([^MLHVCQZ]*)", re.IGNORECASE)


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
class Text:
    """One line of text within `area`."""

    text: str
    area: Rect
    size: int = 12
    align: str = "center"  # or "left" or "right"
    bold: bool = False
    muted: bool = False
    sans: bool = False
    hint: str = ""
    colour: str = ""  # by default that of the text around

    @property
    def anchor(self) -> tuple[float, float]:
        """The point on the baseline by which it is aligned."""
        across = {"left": 0, "center": 0.5, "right": 1}[self.align]
        return self.area.x + across * self.area.width, self.area.middle + 0.35 * self.size


def text_width(text: str, size: int = 12, *, sans: bool = False) -> int:
    """Room enough for `text`, without asking any font."""
    columns = sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
    return math.ceil(size * (0.55 * columns + 0.7 if sans else 0.61 * columns))


class SvgPath(NamedTuple):
    """An SVG path of the commands M, L, H, V, C, Q and Z. Colours may end in an alpha."""

    d: str
    fill: str = ""
    stroke: str = ""
    width: float = 1
    dashed: bool = False

    def svg(self) -> str:
        look = f' stroke-width="{self.width:g}"' if self.width != 1 else ""
        look += ' stroke-dasharray="4 3"' if self.dashed else ""
        for paint, colour in (("fill", self.fill), ("stroke", self.stroke)):
            look += f' {paint}="{colour[:7]}"' if colour else ""
            if colour[7:]:  # many SVG programs cannot read #RRGGBBAA
                look += f' {paint}-opacity="{int(colour[7:], 16) / 255:.2f}"'
        return f'<path d="{self.d}"{look}/>'


@dataclass
class Graphic:
    """What is drawn as one: a box, a link or a frame. It is not changed once it is in a scene."""

    shapes: list[SvgPath] = field(default_factory=list)  # back to front
    words: list[Text] = field(default_factory=list)
    targets: list[tuple[Rect, dict[str, object], str]] = field(default_factory=list)

    def path(self, d: str, fill: str = "", stroke: str = "", width: float = 1) -> None:
        self.shapes.append(SvgPath(d, fill, stroke, width))

    def rect(
        self, area: Rect, r: float, fill: str = "", stroke: str = "", width: float = 1
    ) -> None:
        self.path(rounded(area, r, r, r, r), fill, stroke, width)

    def circle(self, x: float, y: float, r: float, fill: str, stroke: str = "") -> None:
        k = round(4 * r / 3, 1)  # two cubics with handles this long are round enough
        d = f"M{x - r:.1f} {y:.1f}c0 {-k} {2 * r} {-k} {2 * r} 0c0 {k} {-2 * r} {k} {-2 * r} 0z"
        self.path(d, fill, stroke, 1.6)

    def target(self, area: Rect, hint_text: str, **data: object) -> None:
        """A place that the explorer lets one click. `data` becomes its data attributes."""
        self.targets.append((area, data, hint_text))

    @cached_property
    def svg(self) -> str:
        return "".join([*(shape.svg() for shape in self.shapes), *map(_svg_words, self.words)])

    @cached_property
    def live_svg(self) -> str:
        targets = "".join(
            f'<rect x="{area.x:g}" y="{area.y:g}" width="{area.width:g}" height="{area.height:g}" '
            'rx="6"'
            + "".join(f' data-{name}="{html.escape(value)}"' for name, value in data.items())
            + f"><title>{html.escape(hint)}</title></rect>"
            for area, data, hint in self.targets
        )
        return f"<g>{self.svg}{targets}</g>"


@dataclass
class Scene:
    width: float
    height: float
    graphics: list[Graphic]

    @property
    def words(self) -> list[Text]:
        return [words for graphic in self.graphics for words in graphic.words]

    def html(self, alt_text: str) -> str:
        shapes = "".join(shape.svg() for graphic in self.graphics for shape in graphic.shapes)
        document = _document(self.width, self.height, shapes)
        image = html.svg_image(document, self.width, self.height, alt_text, "max-width:none")
        return (
            f'<div class="nbt-graph" style="position:relative;width:{self.width:g}px;'
            f'height:{self.height:g}px;{html.MONO};text-align:center;white-space:nowrap">'
            f"{image}{''.join(map(_html_words, self.words))}</div>"
        )


def svg_file(scenes: Sequence[Scene], title_text: str) -> str:
    """The scenes, one beneath the other, as a file that stands alone: dark words on white."""
    body, top = [], 0.0
    for scene in scenes:
        graphics = "".join(graphic.svg for graphic in scene.graphics)
        body.append(f'<g transform="translate(0 {top:g})">{graphics}</g>')
        top += scene.height
    return _document(
        max(scene.width for scene in scenes),
        top,
        f'<title>{html.escape(title_text)}</title><rect width="100%" height="100%" fill="#fff"/>'
        f'<g color="{INK}" style="{html.MONO}">{"".join(body)}</g>',
    )


def rounded(area: Rect, *radii: float) -> str:
    """A rectangle with these radii, clockwise from the top left."""
    a, b, c, d = radii
    x, y, right, bottom = (round(n, 1) for n in (area.x, area.y, area.right, area.bottom))
    return (
        f"M{x + a:g} {y:g}H{right - b:g}"
        + (f"q{b:g} 0 {b:g} {b:g}" if b else "")
        + f"V{bottom - c:g}"
        + (f"q0 {c:g} {-c:g} {c:g}" if c else "")
        + f"H{x + d:g}"
        + (f"q{-d:g} 0 {-d:g} {-d:g}" if d else "")
        + (f"V{y + a:g}q0 {-a:g} {a:g} {-a:g}" if a else "")
        + "z"
    )


def _document(width: float, height: float, body: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}" '
        f'viewBox="0 0 {width:g} {height:g}" fill="none">{body}</svg>'
    )


def _svg_words(words: Text) -> str:
    x, y = words.anchor
    anchor = {"left": "start", "center": "middle", "right": "end"}[words.align]
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" '
        f'fill="{words.colour or "currentColor"}" '
        f'style="font-size:{words.size}px{_emphasis(words)}">{html.escape(words.text)}</text>'
    )


def _html_words(words: Text) -> str:
    area = words.area
    style = (
        f"position:absolute;left:{area.x:.0f}px;top:{area.middle - 8:.0f}px;"
        f"width:{area.width:.0f}px{_emphasis(words)}"
    )
    style += "" if words.size == 12 else f";font-size:{words.size}px"
    style += "" if words.align == "center" else f";text-align:{words.align}"
    style += f";color:{words.colour}" if words.colour else ""
    hint = f' title="{html.escape(words.hint)}"' if words.hint else ""
    return f'<span style="{style}"{hint}>{html.escape(words.text)}</span>'


def _emphasis(words: Text) -> str:
    return (
        (";font-weight:bold" if words.bold else "")
        + (f";opacity:{palette.MUTED}" if words.muted else "")
        + (f";{html.SANS}" if words.sans else "")
    )


def png_file(scenes: Sequence[Scene]) -> bytes:
    """The scenes, one beneath the other, with two pixels to the point."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.patches import PathPatch
    from matplotlib.transforms import Affine2D

    width, height = max(scene.width for scene in scenes), sum(scene.height for scene in scenes)
    scale = min(_SCALE, (_MOST_PIXELS / (width * height)) ** 0.5)
    figure = Figure((width / 72, height / 72), dpi=72 * scale, facecolor="white")
    top = height
    for scene in scenes:
        place = Affine2D().scale(1, -1).translate(0, top).scale(scale)
        top -= scene.height
        for shape in (shape for graphic in scene.graphics for shape in graphic.shapes):
            look: dict[str, Any] = {"fc": shape.fill or "none", "ec": shape.stroke or "none"}
            look |= {"lw": shape.width, "ls": (0, (4, 3)) if shape.dashed else "-"}
            figure.add_artist(PathPatch(_path(shape.d), transform=place, **look))
        for words in scene.words:
            figure.text(
                *words.anchor,
                words.text,
                transform=place,
                ha=words.align,
                size=words.size * (0.9 if words.sans else 1),  # this sans is a wide one
                family="DejaVu Sans" if words.sans else "DejaVu Sans Mono",
                weight="bold" if words.bold else "normal",
                color=words.colour or INK,
                alpha=palette.MUTED if words.muted else 1,
                parse_math=False,
                usetex=False,
            )
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        FigureCanvasAgg(figure).print_png(file)  # type: ignore[no-untyped-call]
    return file.getvalue()


def _path(d: str) -> Any:
    from matplotlib.path import Path

    codes_of = {"M": Path.MOVETO, "C": Path.CURVE4, "Q": Path.CURVE3, "Z": Path.CLOSEPOLY}
    points, codes = [(0.0, 0.0)], []
    for letter, rest in _COMMAND.findall(d):
        command, given, (x, y) = letter.upper(), list(map(float, rest.split())), points[-1]
        dx, dy = (x, y) if letter.islower() else (0, 0)
        if command in "HV":
            new = [(given[0] + dx, y) if command == "H" else (x, given[0] + dy)]
        else:
            new = [(a + dx, b + dy) for a, b in zip(given[::2], given[1::2], strict=True)]
        points += new or [(x, y)]
        codes += [codes_of.get(command, Path.LINETO)] * max(1, len(new))
    return Path(points[1:], codes)

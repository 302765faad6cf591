"""Scenes as a PNG file. Matplotlib draws it, and brings fonts that have every sign we use."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

from nbtensor.display import palette
from nbtensor.display.graph.scene import INK, Scene

_SCALE = 2
_MOST_PIXELS = 40_000_000
_COMMAND = re.compile(r"([MLHVCQZ])([^MLHVCQZ]*)", re.IGNORECASE)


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
        for shape in (shape for piece in scene.pieces for shape in piece.shapes):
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

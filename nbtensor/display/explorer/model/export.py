"""The first view of a model's layers as a scene, for SVG and PNG, and in the DOT language."""

from dataclasses import replace

import numpy as np

from nbtensor.display import numbers, palette
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.model.canvas import (
    BOX,
    GAP,
    TALL,
    THUMB,
    WIDTH,
    Canvas,
    arrows_of,
    kind_of,
    title,
)
from nbtensor.display.explorer.model.layers import Layer
from nbtensor.display.explorer.model.pictures import peaks
from nbtensor.display.explorer.model.view import ModelView
from nbtensor.display.explorer.scene import Graphic, Rect, Scene, Text, text_width
from nbtensor.display.explorer.text import dot_label

_MARGIN, _HEADING = 12, 24
_CELLS, _SHADES = 18, 5  # of a thumbnail, along a side and for each sign


def scene_of(view: ModelView) -> Scene:
    """The model, and beside it the open block."""
    groups, canvas = view.columns(), view.canvas()
    with np.errstate(all="ignore"):
        graphics = [
            _column(canvas, group, _MARGIN + n * (WIDTH + 8)) for n, group in enumerate(groups)
        ]
    height = max(_top(group) + len(group.children) * (TALL + GAP) for group in groups)
    return Scene(len(groups) * (WIDTH + 8) + _MARGIN, height + _MARGIN, graphics)


def _top(group: Layer) -> int:
    return _MARGIN + _HEADING + GAP * bool(group.parent)


def _column(canvas: Canvas, group: Layer, left: int) -> Graphic:
    drawn, top = Graphic(), _top(group)
    drawn.words.append(_text(title(group), Rect(left, _MARGIN, BOX, 16), 13, bold=True))
    drawn.shapes += arrows_of(canvas.reading.layers.links(group), top, left)
    for n, (layer, bar) in enumerate(zip(group.children, canvas.bars(group), strict=True)):
        y, thumb = top + n * (TALL + GAP), left + BOX - THUMB - 14
        drawn.rect(Rect(left, y, BOX, TALL), 6, stroke=palette.GREY)
        if layer.is_stack:
            drawn.path(f"M{left + BOX + 3} {y + 5}V{y + TALL - 5}", stroke=palette.GREY)
        room = thumb - left - 10
        drawn.words += [
            _text(wording.tidy(layer.name), Rect(left + 6, y + 5, room, 16), 11, bold=True),
            _text(kind_of(layer), Rect(left + 6, y + 21, room, 16), 10),
            _text(_shape(layer), Rect(left + 28, y + TALL + 2, BOX - 28, 14), 10),
        ]
        _thumbnail(drawn, canvas, layer, thumb, y + 3)
        if tall := round(THUMB * bar):
            drawn.rect(Rect(left + BOX - 10, y + 3 + THUMB - tall, 4, tall), 1, palette.GRADIENT)
    return drawn


def _text(text: str, area: Rect, size: int, *, bold: bool = False) -> Text:
    words = Text(text, area, size, "left", bold, muted=not bold)
    while text_width(words.text, size) > area.width:
        words = replace(words, text=words.text.removesuffix("…")[:-1] + "…")
    return words


def _shape(layer: Layer) -> str:
    return "" if layer.output.several else numbers.shape(layer.output.shape)


def _thumbnail(drawn: Graphic, canvas: Canvas, layer: Layer, left: int, top: int) -> None:
    if layer.output.size < 2 or layer.output.dtype.kind not in "fb":
        return
    grid, depth = canvas.glimpse(layer, canvas.reading.value(layer.output))
    grid = peaks(grid, _CELLS, _CELLS)
    shades = np.rint(np.nan_to_num(np.clip(grid / depth, -1, 1)) * _SHADES)
    high, wide = (THUMB / count for count in grid.shape)
    for shade in np.unique(shades).tolist():
        cells = (
            f"M{left + x * wide:.1f} {top + y * high:.1f}h{wide:.1f}v{high:.1f}h-{wide:.1f}z"
            for y, x in np.argwhere(shades == shade).tolist()
        )
        colour = palette.POSITIVE if shade > 0 else palette.NEGATIVE if shade else palette.GREY
        drawn.path("".join(cells), palette.translucent(colour, 0.08 + 0.8 * abs(shade) / _SHADES))


def dot_of(view: ModelView) -> str:
    """The same two columns, each as a cluster."""
    import graphviz

    font = {"fontname": "monospace", "fontsize": "11", "color": palette.GREY}
    graph = graphviz.Digraph(
        graph_attr={"labeljust": "l", "style": "rounded", **font},
        node_attr={"shape": "box", "style": "rounded", **font},
        edge_attr={"arrowsize": "0.7", **font},
    )
    for group in view.columns():
        label = dot_label(title(group))
        cluster = graphviz.Digraph(f"cluster{group.number}", graph_attr={"label": label})
        names = [f"n{layer.number}" for layer in group.children]
        for name, layer in zip(names, group.children, strict=True):
            cluster.node(name, dot_label(wording.tidy(layer.name), kind_of(layer), _shape(layer)))
        cluster.edges((names[a], names[b]) for a, b in view.layers.links(group) if a >= 0)
        graph.subgraph(cluster)
    return str(graph.source)

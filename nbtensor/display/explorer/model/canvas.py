"""The model as a column of boxes, and beside it the block that is open."""

import math
from dataclasses import dataclass

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.items import length
from nbtensor.display.explorer.model import pictures
from nbtensor.display.explorer.model.layers import Layer
from nbtensor.display.explorer.model.pictures import aside, choice, line, sets, words
from nbtensor.display.explorer.model.reading import Array, Reading
from nbtensor.display.explorer.scene import SvgPath

WIDTH = 216  # of a column, with the lanes of its skip connections

BOX, TALL, GAP = 180, 42, 18
THUMB = 36

_ARROW = "#909090"
_LANES = 5
_DECADES = 4  # that a gradient's bar spans
_MOST_TABS = 12


@dataclass
class Canvas:
    reading: Reading
    selected: Layer
    opened: Layer | None
    shows: str  # "values" or "gradients"

    def model_html(self) -> str:
        return self._column(self.reading.layers.whole)

    def block_html(self) -> str:
        block = self.opened
        if block is None or block.parent is None:
            opens = any(layer.children for layer in self.reading.layers.whole.children)
            return html.note("Click a box with › to open it here." * opens)
        outer = block.parent.parent if block.parent.is_stack else block.parent
        back = outer.number if outer and outer.parent else None
        head = line(
            choice("‹", False, opened=back, selected=block.number),
            words(title(block), f"{html.MONO};font-weight:bold"),
            words(kind_of(block), f"font-size:11px;opacity:{palette.MUTED}"),
            style="margin-bottom:4px;padding-right:8px",
        )
        if block.parent.is_stack:
            head += line(*self._tabs(block), style="flex-wrap:wrap;gap:2px;margin-bottom:4px")
        return head + self._column(block)

    def _tabs(self, block: Layer) -> list[str]:
        """Another block of the stack opens with the same layer selected."""
        assert block.parent is not None
        blocks = block.parent.children
        start = max(0, min(blocks.index(block) - _MOST_TABS // 2, len(blocks) - _MOST_TABS))
        tabs = []
        for i, other in list(enumerate(blocks))[start : start + _MOST_TABS]:
            twins = (x for x in other.children if x.name == self.selected.name)
            twin = next(twins, other) if self.selected.parent is block else other
            last = other.name.rpartition(".")[2]
            text = last if last.isdecimal() else str(i)
            tabs.append(choice(text, other is block, opened=other.number, selected=twin.number))
        more = html.note("…")
        return [more] * (start > 0) + tabs + [more] * (start + _MOST_TABS < len(blocks))

    def _column(self, group: Layer) -> str:
        layers, links = group.children, self.reading.layers.links(group)
        top = GAP if group.parent else 0
        parts = []
        for i, (layer, bar) in enumerate(zip(layers, self.bars(group), strict=True)):
            y = top + i * (TALL + GAP)
            parts.append(self._box(layer, y, bar))
            shape = "" if layer.output.several else numbers.shape(layer.output.shape)
            place = f"position:absolute;left:28px;top:{y + TALL + 1}px;max-width:{BOX - 28}px"
            parts.append(words(shape, f"{place};{html.MONO};font-size:10px;opacity:0.65"))
        height = top + len(layers) * (TALL + GAP)
        shapes = "".join(shape.svg() for shape in arrows_of(links, top))
        arrows = pictures.drawing(f'<g fill="none">{shapes}</g>', WIDTH - 8, height, "connections")
        return f'<div style="position:relative">{arrows}{"".join(parts)}</div>'

    def bars(self, group: Layer) -> list[float]:
        """The size of each child's gradient, from 0 to 1 on a log scale."""
        sizes = [self._gradient_size(layer) for layer in group.children]
        largest = max(sizes, default=0)
        return [max(0.05, 1 + math.log10(s / largest) / _DECADES) if s > 0 else 0 for s in sizes]

    def _gradient_size(self, layer: Layer) -> float:
        gradient = self.reading.gradient(layer.output)
        size = 0 if gradient is None else length(gradient) / math.sqrt(gradient.size or 1)
        return size if math.isfinite(size) else 0

    def _box(self, layer: Layer, y: int, bar: float) -> str:
        is_open = self.opened is not None and layer in self.opened.lineage()
        border = f"1px solid {palette.translucent(palette.GREY, 0.55)}"
        look = f"border:{'2px solid' if layer is self.selected else border}"
        look += f";padding:0 {5 if layer is self.selected else 6}px"
        look += f";background:{palette.BADGE}" if is_open else ""
        if layer.is_stack:
            look += f";border-right:5px double {palette.GREY}"
        changes = {"selected": layer.number}
        opener = ""
        if layer.children:
            inner = {"opened": first_block(layer).number}
            opener = f'<span style="padding:0 3px"{sets(**changes | inner)}>›</span>'
            if not is_open and layer.parent and not layer.parent.parent:
                changes |= inner
        small = ";font-size:10px" * (len(layer.name) > 12)
        name = words(wording.tidy(layer.name), f"{html.MONO};font-weight:bold{small}")
        text = line(opener, name, style="gap:1px") + line(
            words(kind_of(layer), f"font-size:11px;opacity:{palette.MUTED}")
        )
        gauge = (
            f'<span style="flex:none;width:4px;height:{round(THUMB * bar)}px;border-radius:2px;'
            f'margin-top:{THUMB - round(THUMB * bar)}px;background:{palette.GRADIENT}"></span>'
        )
        return line(
            f'<div style="flex:1;min-width:0">{text}</div>',
            self._thumbnail(layer),
            gauge,
            style=f"gap:4px;position:absolute;left:0;top:{y}px;width:{BOX}px;height:{TALL}px;"
            f"box-sizing:border-box;border-radius:6px;{look}",
            attributes=sets(**changes)
            + (' class="nbt-current"' * (layer is self.selected or is_open)),
        )

    def _thumbnail(self, layer: Layer) -> str:
        reading, item = self.reading, layer.output
        if not item.size or item.dtype.kind not in "fb":
            return ""
        array = reading.value(item) if self.shows == "values" else reading.gradient(item)
        if array is None:
            return html.note(numbers.MISSING)
        if array.size == 1:
            return aside(numbers.number(array.item()))
        colour = "" if self.shows == "values" else palette.GRADIENT
        if item is reading.picture and reading.image is not None and not colour:
            return pictures.photo(reading.image, THUMB)
        return pictures.heat(*self.glimpse(layer, array), THUMB, THUMB, colour)

    def glimpse(self, layer: Layer, array: Array) -> tuple[Array, float]:
        """The grid that stands for its value or its gradient, and the size of a full colour."""
        reading, item = self.reading, layer.output
        if self.shows == "values" and layer.is_attention and layer.is_module:
            heads = reading.value(layer.attention[0])
            return np.sqrt(heads.reshape(-1, *heads.shape[-2:]).mean(0)), 1
        if reading.is_map(item) and array.ndim == 3:
            grid = array[channel_order(reading.value(item), reading.gradient(item))[0]]
        else:
            grid = pictures.as_grid(array)[:, : THUMB // 2]
        return grid, pictures.depth_of(grid)


def title(layer: Layer) -> str:
    return wording.tidy(layer.path or layer.name)


def kind_of(layer: Layer) -> str:
    if layer.is_stack or layer.kind == "group":
        return numbers.count(len(layer.children), "block" if layer.is_stack else "layer")
    is_repeated = layer.kind == layer.name and not layer.is_module and layer.kind != "input"
    return "operation" if is_repeated else wording.tidy(layer.kind)


def first_block(layer: Layer) -> Layer:
    """What opens in place of `layer`: of a stack, its first block."""
    return layer.children[0] if layer.is_stack and layer.children[0].children else layer


def channel_order(value: Array, gradient: Array | None) -> Array:
    """First those that move the chosen output most, by |Σ value × gradient|; or the largest."""
    effect = 0 if gradient is None else np.abs((value * gradient).sum((1, 2)))
    return np.argsort(-(effect if np.any(effect) else np.abs(value).sum((1, 2))), kind="stable")


def arrows_of(links: list[tuple[int, int]], top: int, left: int = 0) -> list[SvgPath]:
    """Straight down to the next box, and along a lane at the right to any other."""
    lines, heads, pitch = [], [], TALL + GAP
    stem, edge = left + 18, left + BOX
    lanes: list[list[tuple[int, int]]] = [[] for _ in range(_LANES)]
    for a, b in sorted(links, key=lambda link: link[1] - link[0]):
        end = top + b * pitch
        if b == a + 1:
            lines.append(f"M{stem} {end - GAP}V{end - 4}")
            heads.append(f"M{stem} {end}l-3.5 -6h7z")
            continue
        free = (lane for lane in lanes if all(d <= a or c >= b or c == a for c, d in lane))
        lane = next(free, lanes[-1])
        lane.append((a, b))
        x = edge + 10 + 4 * next(i for i, each in enumerate(lanes) if each is lane)
        start = f"M{stem} {top - 13}" if a < 0 else f"M{edge} {top + a * pitch + TALL - 14}"
        lines.append(f"{start}H{x}V{end + 14}H{edge + 4}")
        heads.append(f"M{edge} {end + 14}l6 -3.5v7z")
    return [SvgPath("".join(lines), stroke=_ARROW), SvgPath("".join(heads), fill=_ARROW)]

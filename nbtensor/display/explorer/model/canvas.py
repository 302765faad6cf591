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

WIDTH = 216  # of a column, with the lanes of its skip connections

_BOX, _TALL, _GAP = 180, 46, 20
_THUMB = 36
_LANES = 5
_DECADES = 4  # that a gradient's bar spans
_MOST_TABS = 6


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
            return html.note("Click a box with › to open it here.")
        outer = block.parent.parent if block.parent.is_stack else block.parent
        back = outer.number if outer and outer.parent else None
        head = line(
            choice("‹", False, opened=back, selected=block.number),
            words(title(block), f"{html.MONO};font-weight:bold"),
            style="margin-bottom:4px",
        )
        if block.parent.is_stack:
            head += line(html.note("block"), *self._tabs(block), style="gap:2px")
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
        return tabs

    def _column(self, group: Layer) -> str:
        layers, links = group.children, self.reading.layers.links(group)
        top = _GAP if group.parent else 0
        sizes = [self._gradient_size(layer) for layer in layers]
        largest = max(sizes, default=0)
        parts = []
        for i, (layer, size) in enumerate(zip(layers, sizes, strict=True)):
            y = top + i * (_TALL + _GAP)
            bar = max(0.05, 1 + math.log10(size / largest) / _DECADES) if size > 0 else 0
            parts.append(self._box(layer, y, bar))
            shape = "" if layer.output.several else numbers.shape(layer.output.shape)
            place = f"position:absolute;left:28px;top:{y + _TALL + 3}px;max-width:{_BOX - 28}px"
            parts.append(words(shape, f"{place};{html.MONO};font-size:10px;opacity:0.65"))
        height = top + len(layers) * (_TALL + _GAP)
        arrows = pictures.drawing(_arrows(links, top), WIDTH - 8, height, "connections")
        return f'<div style="position:relative">{arrows}{"".join(parts)}</div>'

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
        kind = layer.kind
        if layer.is_stack or kind == "group":
            kind = numbers.count(len(layer.children), "block" if layer.is_stack else "layer")
        small = ";font-size:10px" * (len(layer.name) > 12)
        name = words(wording.tidy(layer.name), f"{html.MONO};font-weight:bold{small}")
        text = line(opener, name, style="gap:1px") + line(
            words(wording.tidy(kind), f"font-size:11px;opacity:{palette.MUTED}")
        )
        gauge = (
            f'<span style="flex:none;width:4px;height:{round(_THUMB * bar)}px;border-radius:2px;'
            f'margin-top:{_THUMB - round(_THUMB * bar)}px;background:{palette.GRADIENT}"></span>'
        )
        return line(
            f'<div style="flex:1;min-width:0">{text}</div>',
            self._thumbnail(layer),
            gauge,
            style=f"gap:4px;position:absolute;left:0;top:{y}px;width:{_BOX}px;height:{_TALL}px;"
            f"box-sizing:border-box;border-radius:6px;{look}",
            attributes=sets(**changes)
            + (' class="nbt-current"' * (layer is self.selected or is_open)),
        )

    def _thumbnail(self, layer: Layer) -> str:
        reading, item = self.reading, layer.output
        if not item.size or item.dtype.kind not in "fb":
            return ""
        if self.shows == "values" and layer.is_attention and layer.is_module:
            heads = reading.value(layer.attention[0])
            mean = heads.reshape(-1, *heads.shape[-2:]).mean(0)
            return pictures.heat(np.sqrt(mean), 1, _THUMB, _THUMB)
        array = reading.value(item) if self.shows == "values" else reading.gradient(item)
        if array is None:
            return html.note(numbers.MISSING)
        if array.size == 1:
            return aside(numbers.number(array.item()))
        colour = "" if self.shows == "values" else palette.GRADIENT
        if reading.is_map(item) and array.ndim == 3:
            if layer.kind == "input" and not colour and len(array) in (1, 3):
                return pictures.photo(array, _THUMB)
            grid = array[channel_order(reading.value(item), reading.gradient(item))[0]]
        else:
            grid = pictures.as_grid(array)[:_THUMB, : _THUMB // 2]
        return pictures.heat(grid, pictures.depth_of(grid), _THUMB, _THUMB, colour)


def title(layer: Layer) -> str:
    return wording.tidy(layer.path or layer.name)


def first_block(layer: Layer) -> Layer:
    """What opens in place of `layer`: of a stack, its first block."""
    return layer.children[0] if layer.is_stack and layer.children[0].children else layer


def channel_order(value: Array, gradient: Array | None) -> Array:
    """First those that move the chosen output most, by |Σ value × gradient|; or the largest."""
    effect = 0 if gradient is None else np.abs((value * gradient).sum((1, 2)))
    return np.argsort(-(effect if np.any(effect) else np.abs(value).sum((1, 2))), kind="stable")


def _arrows(links: list[tuple[int, int]], top: int) -> str:
    """Straight down to the next box, and along a lane at the right to any other."""
    lines, heads, pitch = [], [], _TALL + _GAP
    lanes: list[list[tuple[int, int]]] = [[] for _ in range(_LANES)]
    for a, b in sorted(links, key=lambda link: link[1] - link[0]):
        end = top + b * pitch
        if b == a + 1:
            lines.append(f"M18 {end - _GAP}V{end - 4}")
            heads.append(f"M18 {end}l-3.5 -6h7z")
            continue
        free = (lane for lane in lanes if all(d <= a or c >= b or c == a for c, d in lane))
        lane = next(free, lanes[-1])
        lane.append((a, b))
        x = _BOX + 10 + 4 * next(i for i, each in enumerate(lanes) if each is lane)
        start = f"M18 {top - 13}" if a < 0 else f"M{_BOX} {top + a * pitch + _TALL - 14}"
        lines.append(f"{start}H{x}V{end + 14}H{_BOX + 4}")
        heads.append(f"M{_BOX} {end + 14}l6 -3.5v7z")
    return (
        f'<path d="{"".join(lines)}" fill="none" stroke="#909090" stroke-linejoin="round"/>'
        f'<path d="{"".join(heads)}" fill="#909090"/>'
    )

"""The geometry of ONNX's sliding windows, over any number of axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nbtensor.graph.sizes import Shape, Size, Symbol
from nbtensor.io.onnx.importing.rules import Ints, chosen, rounds
from nbtensor.io.onnx.importing.sizes import Undecided


class Slide(NamedTuple):
    """How a window slides along one axis."""

    kernel: int = 1
    stride: int = 1
    padding: tuple[Size, Size] = (0, 0)
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def stops(self, size: Size) -> Size:
        return (size + sum(self.padding) - self.span) // self.stride + 1

    def seen_by(self, place: int, stops: Size) -> slice:
        """The elements of the padded axis that one place in the window passes over."""
        first = place * self.dilation
        return slice(first, first + (stops - 1) * self.stride + 1, self.stride)

    def rounded_up(self) -> "Slide":
        """With room at the end for a last stop that hangs over, unless it sees only padding."""
        before, after = self.padding
        return self._replace(padding=(before, max(after, min(after + self.stride, self.span) - 1)))


def halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """Padding shared between the ends of an axis."""
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def slides(
    size: Shape,
    kernel: Sequence[int],
    *,
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
    auto_pad: str = "NOTSET",
) -> list[Slide]:
    """One `Slide` for each axis of an image of `size`."""
    chosen("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank = len(size)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    if not rank or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(
            f"kernel {list(kernel)}, strides {strides}, dilations {dilations} and pads {pads} do "
            f"not fit an image of size {size}"
        )
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("kernel, strides and dilations start at 1, and pads at 0")
    found = list(map(Slide, kernel, strides, zip(pads, pads[rank:], strict=False), dilations))
    if auto_pad.startswith("SAME"):
        return [_same(slide, n, auto_pad) for slide, n in zip(found, size, strict=True)]
    return found


def _same(slide: Slide, size: Size, auto_pad: str) -> Slide:
    total = (size - 1) // slide.stride * slide.stride + slide.span - size
    if slide.span == 1:
        return slide
    if isinstance(total, Symbol) and slide.span < slide.stride:
        raise Undecided(f"its padding depends on the size {size}")
    total = total if isinstance(total, Symbol) else max(total, 0)
    return slide._replace(padding=halves(total, auto_pad))


def settings(two: Sequence[Slide], *names: str) -> dict[str, Any]:
    """The settings of our own 2-D ops."""
    return {name: tuple(getattr(slide, name) for slide in two) for name in names or Slide._fields}


def places(window: Sequence[Slide]) -> Iterator[tuple[int, ...]]:
    """Every place in the window."""
    rounds(math.prod(slide.kernel for slide in window), "places in its window")
    return itertools.product(*(range(slide.kernel) for slide in window))

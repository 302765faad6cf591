"""Predictions over a plane of two inputs: decision regions for classes, a map for values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import numbers, palette
from nbtensor.display.dashboard import axes, panel, pictures
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import INK, Chart

SIDE = 40  # of the grid on which the model is asked
_ENLARGED = 160
_MOST_DOTS = 500


class Plane(NamedTuple):
    x: ChartAxis
    y: ChartAxis

    @classmethod
    def around(cls, inputs: NDArray[Any]) -> "Plane":
        known = inputs[np.isfinite(inputs).all(axis=1)].astype(np.float64)
        lows, highs = known.min(axis=0, initial=np.inf), known.max(axis=0, initial=-np.inf)
        x, y = (axes.linear(*ends, 6, margin=0.06) for ends in zip(lows, highs, strict=True))
        return cls(x, y)

    def grid(self, side: int = SIDE) -> NDArray[Any]:
        """The middle of each pixel, row by row from the top, with shape (side * side, 2)."""
        shares = (np.arange(side) + 0.5) / side
        across, up = (axis.low + shares * (axis.high - axis.low) for axis in (self.x, self.y))
        return np.column_stack([np.tile(across, side), up[::-1].repeat(side)])

    def chart(self, height: int) -> Chart:
        chart = Chart(self.x.named("x₁ = "), self.y, height, left=20)
        chart.frame(grid=False)
        return chart


def class_png(chances: NDArray[Any], *, enlarge: bool) -> bytes:
    """From probabilities on the grid: the likeliest class, deeper where the model is surer."""
    layers = [layer.reshape(SIDE, SIDE) for layer in chances.T.astype(np.float32)]
    stack = np.stack([enlarged(layer) for layer in layers] if enlarge else layers)
    top, chance = stack.max(axis=0), 1 / len(layers)
    hues = np.zeros(top.shape, np.uint8)
    for number in range(len(layers) - 1, 0, -1):
        hues[stack[number] == top] = number
    return pictures.shaded_png(hues, 0.5 * (top - chance) / (1 - chance), least=0.08)


def enlarged(layer: NDArray[Any]) -> NDArray[Any]:
    """Interpolated before it is coloured, so that a boundary stays a clean line."""
    from PIL import Image

    image = Image.fromarray(layer.astype(np.float32))
    return np.asarray(image.resize((_ENLARGED, _ENLARGED), Image.Resampling.BILINEAR))


def class_dots(chart: Chart, inputs: NDArray[Any], actual: NDArray[Any], wrong: Any = None) -> None:
    """A colour for each class, and round and square by turns. Mistakes have a ring."""
    drawn = _spread(len(inputs))
    inputs, actual = inputs[drawn], actual[drawn]
    size = 5.5 if len(drawn) <= 300 else 4.5
    for number in np.unique(actual).tolist():
        square, mine, (x, y) = number % 2 == 1, actual == number, inputs.T
        own = size - square
        if wrong is not None:
            ringed = mine & wrong[drawn]
            chart.dots(x[ringed], y[ringed], INK, own + 2.5, square=square)
        chart.dots(x[mine], y[mine], pictures.HUES[number], own, square=square)


def value_dots(chart: Chart, inputs: NDArray[Any], signed: NDArray[Any]) -> None:
    """Targets from -1 to 1, in the colours of the map."""
    drawn = _spread(len(inputs))
    inputs, levels = inputs[drawn], np.rint(4 * signed[drawn].clip(-1, 1))
    for level in np.unique(levels[~np.isnan(levels)]).tolist():
        hue = palette.POSITIVE if level > 0 else palette.NEGATIVE if level else palette.GREY
        colour = palette.translucent(hue, 0.3 + 0.175 * abs(level))
        x, y = inputs[levels == level].T
        chart.dots(x, y, colour, 4.5, square=level > 0)


def class_panel(
    plane: Plane,
    chances: NDArray[Any],
    inputs: NDArray[Any],
    actual: NDArray[Any],
    wrong: NDArray[Any],
    source: str,
    aside: str,
    names: Sequence[str] = (),
) -> str:
    chart = plane.chart(panel.CHART_HEIGHT - 16 * bool(names))
    chart.backdrop(class_png(chances, enlarge=True), "The class predicted at each point")
    class_dots(chart, inputs, actual, wrong)
    picture = chart.markup("The samples, with a ring round each mistake")
    if names:
        pairs = zip(pictures.HUES, names, strict=False)
        keys = " ".join(panel.key(panel.dot_mark(hue), f"{name:.20}") for hue, name in pairs)
        picture += f'<div style="height:16px;text-align:center;{panel.CLIPPED}">{keys}</div>'
    return panel.heading("Decision regions", source, aside) + picture


@dataclass(frozen=True)
class Scale:
    """Colours for values: blue below the middle of the targets' range, and orange above it."""

    middle: float
    reach: float

    @classmethod
    def of(cls, targets: NDArray[Any]) -> "Scale":
        known = targets[np.isfinite(targets)].astype(np.float64)
        low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
        return cls(low / 2 + high / 2, high / 2 - low / 2 or 1.0)

    def signed(self, values: NDArray[Any]) -> NDArray[Any]:
        return ((values.ravel().astype(np.float64) - self.middle) / self.reach).clip(-9, 9)

    def png(self, values: NDArray[Any], *, enlarge: bool) -> bytes:
        layer = self.signed(values).reshape(SIDE, SIDE)
        return pictures.signed_png(enlarged(layer) if enlarge else layer, 1.2)

    def key(self) -> str:
        ends = ((palette.NEGATIVE, -self.reach), (palette.POSITIVE, self.reach))
        keys = [panel.key(panel.dot_mark(c), numbers.number(self.middle + end)) for c, end in ends]
        return f"<span>{' '.join(keys)}</span>"


def value_panel(
    plane: Plane,
    values: NDArray[Any],
    inputs: NDArray[Any],
    targets: NDArray[Any],
    source: str,
    aside: str,
) -> str:
    chart, scale = plane.chart(panel.CHART_HEIGHT), Scale.of(targets)
    chart.backdrop(scale.png(values, enlarge=True), "The value predicted at each point")
    value_dots(chart, inputs, scale.signed(targets))
    picture = chart.markup("The samples, coloured by their targets")
    return panel.heading("Prediction", source, scale.key(), aside) + picture


def _spread(n: int) -> NDArray[Any]:
    """The last rows are always among them, as the playground adds its points there."""
    if n <= _MOST_DOTS:
        return np.arange(n)
    # Not evenly spaced: that could pick one class of several that take turns.
    earlier = np.random.default_rng(0).choice(n - 50, _MOST_DOTS - 50, replace=False)
    return np.concatenate([earlier, np.arange(n - 50, n)])

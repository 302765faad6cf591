"""How each layer is learning: a row of its activations and gradients, over time and at one step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import controls, panel
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import INK, Chart
from nbtensor.display.dashboard.state import DashboardState, ViewOptions
from nbtensor.training.monitor.readings import (
    BINS,
    Distribution,
    LayerHealth,
    Reading,
    by_layer,
)

_MOST_LAYERS, _USUAL_LAYERS = 8, 3
_ROW, _LINE, _LEAST_HEIGHT = 46, 16, 130
_WIDTHS = 15, 20, 10, 13, 20, 10, 12  # per cent: the name, then history, histogram and figure twice
_SMALL = f"{html.MONO};font-size:10px"
_OF_GRADIENTS = ("vanishing_gradients", "exploding_gradients", "no_gradient", "rate_too_high")


def slots_for(layers: int) -> int:
    """How many layers get room, also if their number is not known yet."""
    return min(layers or _USUAL_LAYERS, _MOST_LAYERS)


def height_of(state: DashboardState) -> int:
    """Under the heading. It is fixed for the whole run."""
    return max(state.layer_slots * _ROW + 3 * _LINE, _LEAST_HEIGHT)


def number_badge(number: int) -> str:
    return (
        '<b style="display:inline-block;box-sizing:border-box;min-width:16px;border-radius:8px;'
        f"background:#4C515A;color:#FFFFFF;text-align:center;{html.SANS};font-size:10px;"
        f'line-height:16px">{number}</b>'
    )


def health_panel(state: DashboardState, view: ViewOptions) -> str:
    height, items = height_of(state), state.health.items
    if not items:
        words = "Not measured." if state.ended else "Waiting for a gradient."
        return panel.heading("Layers") + panel.message(words, height)
    index = state.health.index(view.replay)
    step, reading = items[index]
    shown = _chosen(reading, state.layer_slots)
    histories = by_layer([one for _, one in items])
    tried = {x.name: x for x in state.trial.nearest(step).layers} if state.trial else {}
    x = ChartAxis(items[0][0], max(items[-1][0], items[0][0] + 1))
    sizes = [one.gradient for layer in shown for one in histories[layer.name]]
    sizes = [math.log10(size) for size in sizes if 0 < size < math.inf] or [0]
    low, high = max(math.floor(min(sizes)) - 2, -30), math.ceil(max(sizes))
    y = ChartAxis(10.0**low, 10.0 ** max(high, low + 1), log=True)

    rows = []
    for layer in shown:
        history, twin = histories[layer.name], tried.get(layer.name)
        marks = [(n, f) for n, f in enumerate(reading.findings, 1) if f.layer == layer.name]
        left, right = (
            "".join(number_badge(n) for n, f in marks if (f.kind in _OF_GRADIENTS) == side)
            for side in (False, True)
        )
        cells = [
            _name(layer),
            _activations(history, x, step),
            _histogram(
                layer.activations, twin.activations if twin else None, palette.POSITIVE, layer
            ),
            _idle(layer, left),
            _gradients(history, x, y, step),
            _histogram(layer.gradients, twin.gradients if twin else None, palette.GRADIENT),
            _size(layer, right),
        ]
        rows.append(_row(cells, f"height:{_ROW - 1}px;border-top:1px solid {palette.DIVIDER}"))

    span = html.note(f"steps {items[0][0]:,} to {items[-1][0]:,}")
    at = html.note(f"at {step:,}")
    head = _row(["", "<b>Activations</b>", "", "", "<b>Gradients</b>", "", ""])
    head += _row(["", span, at, "", span, at, html.note("rms")])
    scale = f"{numbers.setting(y.low)} to {numbers.setting(y.high)}"
    foot = _row(["", "", "", "", html.note(scale), "", ""])
    note = f"{len(shown)} of {len(reading.layers):,} layers; " * (len(shown) < len(reading.layers))
    note += "bands: the middle 50% and 80%"
    if any(layer.stuck for layer in shown):
        note += "; blue, orange: stuck low, high"
    slider = ""
    if view.live and view.heard and state.ended and len(items) > len(state.predictions.items):
        slider = controls.slider(
            "layers", "Step of the layers", index, 0, len(items) - 1, 1, width=90
        )
    return (
        panel.heading("Layers", note, tools=slider)
        + f'<div style="height:{height}px;overflow:hidden">{head}{"".join(rows)}{foot}</div>'
    )


def _row(cells: Sequence[str], style: str = f"height:{_LINE}px") -> str:
    boxes = "".join(
        f'<div style="width:{width}%;box-sizing:border-box;padding-right:6px;{panel.CLIPPED}'
        f'{";text-align:right" * (place in (3, 6))}">{cell}</div>'
        for place, (width, cell) in enumerate(zip(_WIDTHS, cells, strict=True))
    )
    return f'<div style="display:flex;align-items:center;{style}">{boxes}</div>'


def _chosen(reading: Reading, slots: int) -> list[LayerHealth]:
    """Layers from end to end. One that has a finding takes the place of its neighbours."""
    layers, named = reading.layers, {finding.layer for finding in reading.findings}
    if not layers:
        return []
    groups = np.array_split(np.arange(len(layers)), min(slots, len(layers)))
    groups[-1] = groups[-1][::-1]
    return [max((layers[i] for i in group), key=lambda x: x.name in named) for group in groups]


def _name(layer: LayerHealth) -> str:
    kind = layer.kind + (f", {layer.activation}" if layer.activation else "")
    whole = html.escape(f"{layer.name}: {kind}, {numbers.shape(layer.shape)}")
    return (
        f'<div title="{whole}" style="{html.MONO};font-size:11px;{panel.CLIPPED}">'
        f"<b>{html.escape(layer.name)}</b></div> "
        f'<div style="{panel.CLIPPED}">{html.note(kind)}</div>'
    )


def _idle(layer: LayerHealth, badges: str) -> str:
    if layer.idle is not None:
        return _figure(badges, f"{layer.idle:.0%}", str(layer.idle_kind))
    if layer.activations:
        return _figure(badges, numbers.number(layer.activations.std), "std")
    return badges


def _size(layer: LayerHealth, badges: str) -> str:
    size = numbers.number(layer.gradient)
    if not math.isfinite(layer.gradient):
        return html.alarm_badge(size)
    if layer.update is None:
        return _figure(badges, size, "")
    update = numbers.setting(float(f"{layer.update:.1g}"))
    meaning = "The size of an update over that of the weights"
    return f'<div title="{meaning}">{_figure(badges, size, f"Δ {update}")}</div>'


def _figure(badges: str, value: str, unit: str) -> str:
    value = f'<span style="{_SMALL};font-size:11px">{html.escape(value)}</span>'
    return f"<div>{f'{badges} <b>{value}</b>' if badges else value}</div> {html.note(unit)}"


def _quantiles(
    history: list[LayerHealth], pick: Callable[[LayerHealth], Distribution | None]
) -> NDArray[Any]:
    return np.array([d.quantiles if (d := pick(x)) else [np.nan] * 5 for x in history]).T


def _banded(chart: Chart, steps: list[int], levels: NDArray[Any], colour: str) -> None:
    chart.band(steps, levels[0], levels[4], palette.translucent(colour, 0.14))
    chart.band(steps, levels[1], levels[3], palette.translucent(colour, 0.24))


def _over_time(x: ChartAxis, y: ChartAxis) -> Chart:
    chart = Chart(x, y, _ROW - 1, left=0)
    chart.boxes(x.low, y.low, x.high, y.high, palette.ZERO)
    return chart


def _activations(history: list[LayerHealth], x: ChartAxis, step: int) -> str:
    steps, levels = [one.step for one in history], _quantiles(history, lambda x: x.activations)
    if np.isnan(levels).all():
        return html.note("not seen")
    if history[-1].stuck:
        low, high = np.array([one.stuck or (np.nan, np.nan) for one in history]).T
        chart = _over_time(x, ChartAxis(0, 1))
        chart.band(steps, 0 * low, low, palette.translucent(palette.NEGATIVE, 0.45))
        chart.band(steps, 1 - high, 0 * high + 1, palette.translucent(palette.POSITIVE, 0.45))
    else:
        least, most = float(np.nanmin(levels)), float(np.nanmax(levels))
        chart = _over_time(x, ChartAxis(least, most if most > least else least + abs(least) + 1))
        _banded(chart, steps, levels, palette.POSITIVE)
        chart.line(steps, levels[2], palette.LOSS, 1.25)
    chart.dashes(step)
    return chart.markup(f"The activations of layer {history[0].name}")


def _gradients(history: list[LayerHealth], x: ChartAxis, y: ChartAxis, step: int) -> str:
    chart, steps = _over_time(x, y), [one.step for one in history]
    levels = _quantiles(history, lambda x: x.gradients).clip(y.low, y.high)
    _banded(chart, steps, levels, palette.GRADIENT)
    sizes = np.clip([one.gradient for one in history], y.low, y.high)
    chart.line(steps, sizes, palette.GRADIENT, 1.5)
    chart.dashes(step)
    return chart.markup(f"The gradient size of layer {history[0].name}")


def _histogram(
    values: Distribution | None,
    trial: Distribution | None,
    colour: str,
    layer: LayerHealth | None = None,
) -> str:
    """With a `layer` it is of activations, which have a sign."""
    if values is None:
        return ""
    # The square root keeps the rest visible beside the spike that a ReLU has at 0.
    heights, left = np.sqrt(values.shares), np.arange(BINS)
    chart = Chart(ChartAxis(0, BINS), ChartAxis(0, max(heights.max(), 0.5)), _ROW - 1, left=0)
    middle = 0.5 if layer and layer.activation == "sigmoid" else 0
    is_low = np.array(values.edges[1:]) <= middle + 1e-9 if layer else left < 0
    for fill, part in ((palette.NEGATIVE, is_low), (colour, ~is_low)):
        if (part := part & (heights > 0)).any():
            chart.boxes(left[part] + 0.1, 0, left[part] + 0.9, heights[part], fill)
    chart.line([0, BINS], [0, 0], palette.BORDER, 1)
    if trial:  # in this one's bins
        below = np.interp(values.edges, trial.edges, np.cumsum([0, *trial.shares]))
        chart.line(left + 0.5, np.sqrt(np.diff(below).clip(0)), INK, 1.25, "1 3")
    ends = f"From {numbers.number(values.edges[0])} to {numbers.number(values.edges[-1])}"
    return f'<div title="{ends}">{chart.markup(ends)}</div>'

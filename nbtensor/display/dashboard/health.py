"""How each layer is learning: a row of its activations and gradients, over time and at one step."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import controls, panel
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import INK
from nbtensor.display.dashboard.spark import Spark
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
_WIDTHS = 15, 19, 10, 14, 20, 10, 12  # per cent: the name, then history, histogram and figure twice
_BIN_MIDDLES = [(place + 0.5) / BINS for place in range(BINS)]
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
    reading = items[index][1]
    shown = _chosen(reading, state.layer_slots)
    # The live view and the saved picture share the table, which is most of the work.
    key = state.health.version, index, state.trial
    if state.drawn.get("table", (None,))[0] != key:
        state.drawn["table"] = key, _table(state, index, shown)
    table = state.drawn["table"][1]
    note = f"{len(shown)} of {len(reading.layers):,} layers; " * (len(shown) < len(reading.layers))
    note += "bands: the middle 50% and 80%"
    if any(layer.stuck for layer in shown):
        note += "; blue, orange: stuck low, high"
    slider = ""
    is_still = state.ended or view.in_file
    if view.live and view.heard and is_still and len(items) > len(state.predictions.items):
        slider = controls.slider(
            "layers", "Step of the layers", index, 0, len(items) - 1, 1, width=90
        )
    return (
        panel.heading("Layers", note, tools=slider)
        + f'<div style="height:{height}px;overflow:hidden">{table}</div>'
    )


def _table(state: DashboardState, index: int, shown: list[LayerHealth]) -> str:
    items = state.health.items
    step, reading = items[index]
    histories = by_layer([one for _, one in items])
    tried = {x.name: x for x in state.trial.nearest(step).layers} if state.trial else {}
    x = ChartAxis(items[0][0], max(items[-1][0], items[0][0] + 1))
    cursor = (step - x.low) / (x.high - x.low)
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
            _activations(history, x, cursor),
            _histogram(
                layer.activations, twin.activations if twin else None, palette.POSITIVE, layer
            ),
            _idle(layer, left),
            _gradients(history, x, y, cursor),
            _histogram(layer.gradients, twin.gradients if twin else None, palette.GRADIENT),
            _size(layer, right),
        ]
        rows.append(_row(cells, f"height:{_ROW - 1}px;border-top:1px solid {palette.DIVIDER}"))

    span = html.note(f"steps {items[0][0]:,} to {items[-1][0]:,}")
    at = html.note(f"at {step:,}")
    head = _row(["", "<b>Activations</b>", "", "", "<b>Gradients</b>", "", ""])
    wider = (*_WIDTHS[:2], _WIDTHS[2] + _WIDTHS[3], 0, _WIDTHS[4], _WIDTHS[5] + 5, _WIDTHS[6] - 5)
    head += _row(["", span, at, "", span, at, html.note("rms")], widths=wider)
    scale = f"{numbers.setting(y.low)} to {numbers.setting(y.high)}"
    foot = _row(["", "", "", "", html.note(scale), "", ""])
    return head + "".join(rows) + foot


def _row(
    cells: Sequence[str], style: str = f"height:{_LINE}px", widths: Sequence[int] = _WIDTHS
) -> str:
    boxes = "".join(
        f'<div style="width:{width}%;box-sizing:border-box;padding-right:6px;{panel.CLIPPED}'
        f'{";text-align:right" * (place in (3, 6))}{";padding-right:10px" * (place == 3)}">'
        f"{cell}</div>"
        for place, (width, cell) in enumerate(zip(widths, cells, strict=True))
        if width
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
        # Right to left, so that a long path loses its start, which its neighbours share.
        f'<div title="{whole}" style="{html.MONO};font-size:11px;{panel.CLIPPED};'
        f'direction:rtl;text-align:left"><b dir="ltr">{html.escape(layer.name)}</b></div> '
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


def _quantiles(spreads: Iterable[Distribution | None]) -> list[tuple[float, ...]]:
    return [spread.quantiles if spread else (math.nan,) * 5 for spread in spreads]


def _over_time(history: list[LayerHealth], x: ChartAxis) -> Spark:
    chart = Spark([(one.step - x.low) / (x.high - x.low) for one in history], _ROW - 1)
    chart.ground()
    return chart


def _banded(chart: Spark, levels: list[list[float]], colour: str) -> None:
    chart.band(levels[0], levels[4], palette.translucent(colour, 0.14))
    chart.band(levels[1], levels[3], palette.translucent(colour, 0.24))


def _activations(history: list[LayerHealth], x: ChartAxis, cursor: float) -> str:
    if not any(one.activations for one in history):
        return html.note("not seen")
    chart = _over_time(history, x)
    if history[-1].stuck:
        low, high = zip(*(one.stuck or (math.nan, math.nan) for one in history), strict=True)
        chart.band([0 * s for s in low], low, palette.translucent(palette.NEGATIVE, 0.45))
        tops = [1 - s for s in high], [1 + 0 * s for s in high]
        chart.band(*tops, palette.translucent(palette.POSITIVE, 0.45))
    else:
        levels = np.array(_quantiles(one.activations for one in history)).T
        least, most = float(np.nanmin(levels)), float(np.nanmax(levels))
        y = ChartAxis(least, most if most > least else least + abs(least) + 1)
        _banded(chart, places := y.place(levels).tolist(), palette.POSITIVE)
        chart.line(places[2], palette.LOSS, 1.25)
    chart.cursor(cursor)
    return chart.markup(f"The activations of layer {history[0].name}")


def _gradients(history: list[LayerHealth], x: ChartAxis, y: ChartAxis, cursor: float) -> str:
    chart, levels = _over_time(history, x), _quantiles(one.gradients for one in history)
    figures = [(*five, one.gradient) for five, one in zip(levels, history, strict=True)]
    places = y.place(figures).T.tolist()
    _banded(chart, places, palette.GRADIENT)
    chart.line(places[5], palette.GRADIENT, 1.5)
    chart.cursor(cursor)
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
    most, chart = max(*values.shares, 0.25), Spark(_BIN_MIDDLES, _ROW - 1)
    heights = [math.sqrt(share / most) for share in values.shares]
    middle = 0.5 if layer and layer.activation == "sigmoid" else 0
    low = sum(edge <= middle + 1e-9 for edge in values.edges[1:]) if layer else 0
    chart.bars(heights[:low] + [0.0] * (BINS - low), palette.NEGATIVE)
    chart.bars([0.0] * low + heights[low:], colour)
    chart.baseline()
    if trial:  # in this one's bins
        below = np.interp(values.edges, trial.edges, np.cumsum([0, *trial.shares]))
        chart.line(np.sqrt((np.diff(below) / most).clip(0, 1)).tolist(), INK, 1.25, "1 3")
    ends = f"From {numbers.number(values.edges[0])} to {numbers.number(values.edges[-1])}"
    return f'<div title="{ends}">{chart.markup(ends)}</div>'

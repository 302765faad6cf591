"""How each layer is learning: its gradient over time, its updates, and its idle units."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import axes, curves, panel
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import Chart
from nbtensor.display.dashboard.state import DashboardState, ViewOptions
from nbtensor.training.monitor.watcher import LayerHealth

_IN_A_ROW = 5
_CHART_HEIGHT = 46
_TILE_HEIGHT = _CHART_HEIGHT + 34
_GAP = 8
_FILL = palette.translucent(palette.GRADIENT, 0.13)


def slots_for(layers: int) -> int:
    """How many layers get room: one row if their number is not known yet, and two at most."""
    return min(layers or _IN_A_ROW, 2 * _IN_A_ROW)


def health_panel(state: DashboardState, view: ViewOptions) -> str:
    lines = -(-state.layer_slots // _IN_A_ROW)
    height = lines * (_TILE_HEIGHT + _GAP) - _GAP
    if not state.health.items:
        words = "Not measured." if state.ended else "Waiting for a gradient."
        return panel.heading("Layers") + panel.message(words, height) + _hints([])
    step, layers = state.health.items[state.health.index(view.replay)]
    shown = _chosen(layers, state.layer_slots)
    steps = [step for step, _ in state.health.items]
    readings = [{layer.name: layer.gradient for layer in all_} for _, all_ in state.health.items]
    sizes = np.array([[one.get(layer.name, np.nan) for one in readings] for layer in shown])
    sizes[np.isinf(sizes)] = np.nan
    positive = sizes[sizes > 0]
    y = axes.logarithmic(positive.min(), positive.max(), 3) if positive.size else ChartAxis(0, 1)
    x = ChartAxis(steps[0], max(steps[-1], steps[0] + 1))

    columns = -(-len(shown) // lines)
    tiles = "".join(
        f'<div style="width:{(100 - 2.5 * (columns - 1)) / columns - 0.01:.2f}%">'
        f"{_title(layer)}{_chart(state, view, x, y, steps, row, step, layer)}{_facts(layer)}</div>"
        for layer, row in zip(shown, sizes, strict=True)
    )
    note = f"gradient size (rms) on one log scale, steps {steps[0]:,} to {steps[-1]:,}"
    if len(shown) < len(layers):
        note += f"; {len(shown)} of {len(layers):,} layers"
    return (
        f'{panel.heading("Layers", note)}<div style="display:flex;flex-wrap:wrap;'
        f'gap:{_GAP}px 2.5%;height:{height}px;overflow:hidden">{tiles}</div>{_hints(layers)}'
    )


def _chosen(layers: list[LayerHealth], slots: int) -> list[LayerHealth]:
    """Layers from end to end. One that has a hint takes the place of its neighbours."""
    groups = np.array_split(np.arange(len(layers)), min(slots, len(layers)))
    groups[-1] = groups[-1][::-1]
    return [max((layers[i] for i in group), key=lambda one: bool(one.hint)) for group in groups]


def _title(layer: LayerHealth) -> str:
    size = numbers.number(layer.gradient)
    finite = math.isfinite(layer.gradient)
    return (
        f'<div style="display:flex;justify-content:space-between;gap:6px;height:18px;{html.MONO};'
        f'font-size:11px"><span style="{panel.CLIPPED}" '
        f'title="{html.escape(layer.hint or layer.name)}">{"⚠ " * bool(layer.hint)}'
        f"{html.escape(layer.name)} {html.note(layer.kind)}</span>"
        f"{panel.figure(size) if finite else html.alarm_badge(size)}</div>"
    )


def _chart(
    state: DashboardState,
    view: ViewOptions,
    x: ChartAxis,
    y: ChartAxis,
    steps: list[int],
    sizes: NDArray[Any],
    step: int,
    layer: LayerHealth,
) -> str:
    chart = Chart(x, y, _CHART_HEIGHT, left=20)
    chart.frame()
    chart.band(steps, np.full(len(steps), y.low), sizes, _FILL)
    chart.line(steps, sizes, palette.GRADIENT, 1.5)
    chart.dots(step, sizes[steps.index(step)], palette.GRADIENT, 5)
    curves.mark_changes(chart, state, view, labelled=False)
    return chart.markup(f"The gradient size of layer {layer.name}")


def _facts(layer: LayerHealth) -> str:
    facts = []
    if layer.update is not None:
        facts.append(f"update {numbers.setting(float(f'{layer.update:.2g}'))}")
    if layer.idle is not None:
        facts.append(f"{100 * layer.idle:.0f}% {layer.idle_kind}")
    meaning = "The size of an update over that of the weights, and the share of idle units"
    return (
        f'<div style="height:16px;{panel.CLIPPED}" title="{meaning}">'
        f"{html.note(' · '.join(facts))}</div>"
    )


def _hints(layers: list[LayerHealth]) -> str:
    """One line: the first hint, with the layers that share it. The rest show under the pointer."""
    by_hint: dict[str, list[str]] = {}
    for layer in layers:
        if layer.hint:
            by_hint.setdefault(layer.hint, []).append(layer.name)
    texts = [
        f"Layer{'s' * (len(names) > 1)} {', '.join(names[:5])}{', …' * (len(names) > 5)}: {hint}"
        for hint, names in by_hint.items()
    ]
    words = html.note("Nothing looks off.") if layers else ""
    if texts:
        more = html.note(f" and {len(texts) - 1} more") if len(texts) > 1 else ""
        words = f"<b>⚠</b> {html.escape(texts[0])}{more}"
    whole = html.escape("\n".join(texts[:10]))
    return f'<div style="height:16px;margin-top:4px;{panel.CLIPPED}" title="{whole}">{words}</div>'

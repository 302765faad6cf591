"""The large picture: the model's output over the data, or one neuron's."""

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import knobs, panel, pictures, regions
from nbtensor.display.dashboard.chart import INK, Chart
from nbtensor.display.sandbox.network import HEIGHT, neuron_name, reach
from nbtensor.display.sandbox.sight import Choices, Sight
from nbtensor.training.evaluation import class_predictions
from nbtensor.training.evaluation.comparison import Comparison

_FOOTER = 24
_DOT = palette.translucent(palette.GREY, 0.6)


def output_panel(sight: Sight, choices: Choices, usable: bool) -> str:
    neuron, layers = choices.neuron, sight.layers
    if neuron and not (
        0 <= neuron[0] < len(layers) and 0 <= neuron[1] < layers[neuron[0]].values.shape[1]
    ):
        neuron = None
    if sight.summary and not neuron:
        return (
            f'<div style="height:{HEIGHT + panel.HEADING_HEIGHT}px;overflow:hidden">'
            f"{sight.summary.panel}"
            f'<div style="margin-top:4px">{sight.summary.mistakes or ""}</div></div>'
        )
    chart = _on_line(sight, neuron) if sight.on_line else _on_plane(sight, neuron)
    if neuron:
        values = layers[neuron[0]].values[:, neuron[1]]
        span = " to ".join(numbers.number(float(end)) for end in (values.min(), values.max()))
        back = knobs.toggle("show output", "neuron", None, on=False) if usable else ""
        heading = panel.heading(neuron_name(sight, *neuron), span, back)
    else:
        heading = panel.heading("Output", numbers.count(len(sight.points), "point"), _score(sight))
    footer, data = "", {}
    if sight.summary:
        footer = html.note("on the plane of the data's two principal components")
    elif usable:
        footer, data = _brushes(sight, choices), {"click": "add"}
    elif sight.labels:
        footer = "".join(map(panel.key, map(panel.dot_mark, pictures.HUES), sight.labels))
    return (
        heading
        + chart.markup("The data, over what the model makes of it", **data)
        + f'<div style="display:flex;align-items:flex-end;gap:6px;height:{_FOOTER}px;'
        f'white-space:nowrap;overflow-x:auto;scrollbar-width:none">{footer}</div>'
    )


def _on_plane(sight: Sight, neuron: tuple[int, int] | None) -> Chart:
    chart, outputs = sight.plane.chart(HEIGHT - _FOOTER), sight.layers[-1].values
    scale = regions.Scale.of(sight.targets)
    if neuron:
        values = sight.layers[neuron[0]].values[:, neuron[1]]
        larger = regions.enlarged(values.reshape(regions.SIDE, regions.SIDE))
        png = pictures.signed_png(larger, 1.3 * reach(values))
    elif sight.labels:
        png = regions.class_png(
            class_predictions.probabilities(outputs, _threshold(sight)), enlarge=True
        )
    else:
        png = scale.png(outputs, enlarge=True)
    chart.backdrop(png, "The response at each point")
    if sight.labels:
        regions.class_dots(chart, sight.points, sight.targets)
    else:
        regions.value_dots(chart, sight.points, scale.signed(sight.targets))
    if sight.added:
        x, y = sight.points[-sight.added :].T
        chart.dots(x, y, INK, 2)
    return chart


def _on_line(sight: Sight, neuron: tuple[int, int] | None) -> Chart:
    x, y = sight.plane
    chart = Chart(x.named("x = "), y, HEIGHT - _FOOTER, left=20)
    chart.frame()
    outputs, points = sight.layers[-1].values, sight.points[:, 0]
    along = np.linspace(x.low, x.high, len(outputs))
    if sight.labels:
        regions.class_dots(chart, np.column_stack([points, sight.targets]), sight.targets)
        chances = class_predictions.probabilities(outputs, _threshold(sight))
        outputs = chances @ np.arange(chances.shape[1])  # the class to expect
    else:
        chart.dots(points, sight.targets.ravel(), _DOT, 4)
    if sight.added:
        chart.dots(points[-sight.added :], sight.targets.ravel()[-sight.added :], INK, 6)
    chart.line(along, outputs.ravel(), _DOT if neuron else INK, 2)
    if neuron:  # it has no units, so it is stretched to fill the chart
        values = sight.layers[neuron[0]].values[:, neuron[1]]
        chart.line(
            along, y.low + (y.high - y.low) * (0.5 + 0.48 * values / reach(values)), palette.LOSS, 2
        )
    return chart


def _threshold(sight: Sight) -> float | None:
    return 0.0 if sight.outputs.shape[1] == 1 else None


def _score(sight: Sight) -> str:
    if bad := int((~np.isfinite(sight.outputs)).any(axis=1).sum()):
        return html.alarm_badge(f"{bad:,} NaN or inf")
    if sight.labels:
        right = class_predictions.judge(
            Comparison(sight.outputs, sight.targets), _threshold(sight)
        ).right
        return panel.figure(numbers.percent(right), "right")
    error = float(np.abs(sight.outputs - sight.targets).mean())
    return panel.figure(numbers.number(error), "mean error")


def _brushes(sight: Sight, choices: Choices) -> str:
    names = sight.labels or ([] if sight.on_line else ["low", "high"])
    invitation = html.note("Click to add a point" + ":" * bool(names))
    yielding = "flex-shrink:1000;overflow:hidden;text-overflow:ellipsis"  # to the classes' names
    parts = [f'<span style="{yielding}">{invitation}</span>']
    for number, name in enumerate(names):
        mark = panel.dot_mark(pictures.HUES[number])
        parts.append(knobs.toggle(name, "brush", number, on=number == choices.brush, mark=mark))
    undo = knobs.button("Undo", "undo", kind="nbt-small", enabled=sight.added > 0)
    return "".join(parts) + f'<span style="margin-left:auto">{undo}</span>'

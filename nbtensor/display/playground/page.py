"""The whole playground: its controls, the network, the output, the loss and the code."""

from collections.abc import Iterable

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import (
    DashboardState,
    ViewOptions,
    controls,
    curves,
    panel,
    pictures,
    regions,
)
from nbtensor.display.dashboard.chart import INK, Chart
from nbtensor.display.dashboard.header import top_row
from nbtensor.display.playground.network import HEIGHT, network_panel, neuron_name, reach
from nbtensor.display.playground.state import Choices, PlaygroundState
from nbtensor.training.evaluation import class_predictions
from nbtensor.training.evaluation.comparison import Comparison

SPEEDS = {30: "slow", 300: "normal", 3000: "fast"}  # steps a second, at most
BATCHES = (1, 8, 32, 128, None)
NOISES = (0, 0.05, 0.1, 0.2, 0.4)
_LOW_HEIGHT = 150

_FOOTER = 24
_DOT = palette.translucent(palette.GREY, 0.6)


def pieces(
    state: PlaygroundState, choices: Choices, progress: DashboardState, view: ViewOptions
) -> list[str]:
    usable = view.live and view.heard
    middle = panel.row(
        panel.cell(network_panel(state, choices, usable), "3 1 420px", "network"),
        panel.cell(output_panel(state, choices, usable), "2 1 320px", "output"),
    )
    opening, code = panel.row("\0", panel.cell(_code(state, view), "2 1 320px", "code")).split("\0")
    loss = panel.cell(curves.main_panel(progress, view, "loss", _LOW_HEIGHT), "3 1 420px", "loss")
    rule = f'<div style="border-top:1px solid {palette.DIVIDER}"></div>'
    bars = rule + _playing(progress, choices, view) + rule + _settings(state, choices, view)
    return panel.card(
        [_header(state, progress), bars, middle, opening + loss, code], alarm=progress.ended
    )


def _header(state: PlaygroundState, progress: DashboardState) -> str:
    sizes = " → ".join(str(layer.values.shape[1]) for layer in state.layers)
    badges = [html.alarm_badge("diverged")] if progress.fault else []
    words = state.problem, sizes, numbers.count(progress.parameters or 0, "parameter")
    figures = [
        panel.figure(numbers.count(progress.steps), "step" if progress.steps == 1 else "steps")
    ]
    return top_row("Playground", badges + [html.badge(word) for word in words], figures)


def _playing(progress: DashboardState, choices: Choices, view: ViewOptions) -> str:
    lr, on = progress.lr or 0.0, view.heard
    fault = controls.words(progress.fault, alarm=True) if progress.fault else ""
    if not view.live:
        hint = "Run the cell to play."
        return controls.bar(fault or controls.words(hint))
    word, do = ("Pause", "pause") if progress.status == "running" else ("Play", "resume")
    buttons = controls.group(
        controls.button(word, do, kind="nbt-main", enabled=on and not fault),
        controls.button("Step", "step", enabled=on and not fault),
        controls.button("Reset", "reset", enabled=on),
    )
    speed = controls.menu("speed", "Speed", SPEEDS, choices.speed, enabled=on)
    last = fault or controls.group("<span>Speed</span>", speed)
    return controls.bar(buttons, controls.learning_rate(lr, 0.01, on), last)


def _settings(state: PlaygroundState, choices: Choices, view: ViewOptions) -> str:
    editable, built_in = state.hidden is not None, state.problem != "your data"
    batches = sorted({*BATCHES, state.batch_size}, key=lambda size: size or float("inf"))
    menus: list[tuple[str, str, Iterable[object], object, bool]] = [
        ("Data", "problem", choices.problems or [state.problem], state.problem, True),
        ("Noise", "noise", sorted({*NOISES, choices.noise}), choices.noise, built_in),
        ("Activation", "activation", choices.activations, state.activation, editable),
        ("Optimiser", "optimizer", choices.optimizers, state.optimizer, True),
        ("Batch", "batch", batches, state.batch_size, True),
    ]
    parts = []
    for name, do, options, chosen, applies in menus:
        texts = {option: "all" if option is None else str(option) for option in options}
        shown = html.badge(texts[chosen])
        if view.live:
            shown = controls.menu(do, name, texts, chosen, enabled=view.heard)
        if applies:
            parts.append(controls.group(f"<span>{name}</span>", shown))
    return controls.bar(*parts)


def _code(state: PlaygroundState, view: ViewOptions) -> str:
    copy = controls.toggle("Copy", "copy", None, on=False).replace("<button", "<button data-copy")
    return (
        panel.heading("Code", "this set-up, for nbt.fit", copy if view.live else "")
        + f'<pre style="height:{_LOW_HEIGHT}px;box-sizing:border-box;margin:0;padding:6px 8px;'
        f"overflow:auto;border-radius:6px;background:{palette.ZERO};white-space:pre;{html.MONO};"
        f'font-size:10px;line-height:13px">{html.escape(state.code)}</pre>'
    )


def output_panel(state: PlaygroundState, choices: Choices, usable: bool) -> str:
    neuron, layers = choices.neuron, state.layers
    if neuron and not (
        0 <= neuron[0] < len(layers) and 0 <= neuron[1] < layers[neuron[0]].values.shape[1]
    ):
        neuron = None
    if state.summary and not neuron:
        return (
            f'<div style="height:{HEIGHT + panel.HEADING_HEIGHT}px;overflow:hidden">'
            f"{state.summary.panel}"
            f'<div style="margin-top:4px">{state.summary.mistakes or ""}</div></div>'
        )
    chart = _on_line(state, neuron) if state.on_line else _on_plane(state, neuron)
    if neuron:
        values = layers[neuron[0]].values[:, neuron[1]]
        span = " to ".join(numbers.number(float(end)) for end in (values.min(), values.max()))
        back = controls.toggle("show output", "neuron", None, on=False) if usable else ""
        heading = panel.heading(neuron_name(state, *neuron), span, back)
    else:
        heading = panel.heading("Output", numbers.count(len(state.points), "point"), _score(state))
    footer, data = "", {}
    if state.summary:
        footer = html.note("on the plane of the data's two principal components")
    elif usable:
        footer, data = _brushes(state, choices), {"click": "add"}
    elif state.labels:
        footer = "".join(map(panel.key, map(panel.dot_mark, pictures.HUES), state.labels))
    return (
        heading
        + chart.markup("The data, over what the model makes of it", **data)
        + f'<div style="display:flex;align-items:flex-end;gap:6px;height:{_FOOTER}px;'
        f'white-space:nowrap;overflow-x:auto;scrollbar-width:none">{footer}</div>'
    )


def _on_plane(state: PlaygroundState, neuron: tuple[int, int] | None) -> Chart:
    chart, outputs = state.plane.chart(HEIGHT - _FOOTER), state.layers[-1].values
    scale = regions.Scale.of(state.targets)
    if neuron:
        values = state.layers[neuron[0]].values[:, neuron[1]]
        larger = regions.enlarged(values.reshape(regions.SIDE, regions.SIDE))
        png = pictures.signed_png(larger, 1.3 * reach(values))
    elif state.labels:
        png = regions.class_png(
            class_predictions.probabilities(outputs, _threshold(state)), enlarge=True
        )
    else:
        png = scale.png(outputs, enlarge=True)
    chart.backdrop(png, "The response at each point")
    if state.labels:
        regions.class_dots(chart, state.points, state.targets)
    else:
        regions.value_dots(chart, state.points, scale.signed(state.targets))
    if state.added:
        x, y = state.points[-state.added :].T
        chart.dots(x, y, INK, 2)
    return chart


def _on_line(state: PlaygroundState, neuron: tuple[int, int] | None) -> Chart:
    x, y = state.plane
    chart = Chart(x.named("x = "), y, HEIGHT - _FOOTER, left=20)
    chart.frame()
    outputs, points = state.layers[-1].values, state.points[:, 0]
    along = np.linspace(x.low, x.high, len(outputs))
    if state.labels:
        regions.class_dots(chart, np.column_stack([points, state.targets]), state.targets)
        chances = class_predictions.probabilities(outputs, _threshold(state))
        outputs = chances @ np.arange(chances.shape[1])  # the class to expect
    else:
        chart.dots(points, state.targets.ravel(), _DOT, 4)
    if state.added:
        chart.dots(points[-state.added :], state.targets.ravel()[-state.added :], INK, 6)
    chart.line(along, outputs.ravel(), _DOT if neuron else INK, 2)
    if neuron:  # it has no units, so it is stretched to fill the chart
        values = state.layers[neuron[0]].values[:, neuron[1]]
        chart.line(
            along, y.low + (y.high - y.low) * (0.5 + 0.48 * values / reach(values)), palette.LOSS, 2
        )
    return chart


def _threshold(state: PlaygroundState) -> float | None:
    return 0.0 if state.outputs.shape[1] == 1 else None


def _score(state: PlaygroundState) -> str:
    if bad := int((~np.isfinite(state.outputs)).any(axis=1).sum()):
        return html.alarm_badge(f"{bad:,} NaN or inf")
    if state.labels:
        right = class_predictions.classify(
            Comparison(state.outputs, state.targets), _threshold(state)
        ).right
        return panel.figure(numbers.percent(right), "right")
    error = float(np.abs(state.outputs - state.targets).mean())
    return panel.figure(numbers.number(error), "mean error")


def _brushes(state: PlaygroundState, choices: Choices) -> str:
    names = state.labels or ([] if state.on_line else ["low", "high"])
    words = "Click to add a point" if len(names) <= 2 else "Add"  # the classes need the room
    invitation = html.note(words + ":" * bool(names))
    yielding = "flex-shrink:1000;overflow:hidden;text-overflow:ellipsis"  # to the classes' names
    parts = [f'<span style="{yielding}">{invitation}</span>']
    for number, name in enumerate(names):
        mark = panel.dot_mark(pictures.HUES[number])
        parts.append(controls.toggle(name, "brush", number, on=number == choices.brush, mark=mark))
    undo = controls.button("Undo", "undo", kind="nbt-small", enabled=state.added > 0)
    return "".join(parts) + f'<span style="margin-left:auto">{undo}</span>'

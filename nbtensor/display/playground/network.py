"""The network: a small picture of what each neuron responds to, and a line for each weight."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import controls, panel, pictures
from nbtensor.display.dashboard.regions import SIDE
from nbtensor.display.playground.state import Choices, LayerValues, PlaygroundState

HEIGHT = 320
MOST_LAYERS = 6  # hidden ones
_MOST_NEURONS = 8  # of a layer, drawn
_TILE, _PITCH, _TOP = 30, 35, 24
_LEVELS = 6  # of thickness
_WIDTH = 1000  # of the drawing, which is stretched to fit


def network_panel(state: PlaygroundState, choices: Choices, usable: bool) -> str:
    layers, hidden = state.layers, state.hidden
    shown = [*range(min(len(layers) - 1, MOST_LAYERS + 1)), len(layers) - 1]
    editable = usable and hidden is not None
    parts = []
    for column, number in enumerate(shown):
        left, values = _across(column, len(shown)) / 10, layers[number].values
        count = values.shape[1]
        label = html.note({0: "in", len(layers) - 1: "out"}.get(number, str(count)))
        if editable and 0 < number < len(layers) - 1:
            label = _stepper(
                label, "units", number - 1, f"neurons in layer {number}", count > 1, True
            )
        parts.append(_centred(label, left, 0))
        for place, top in enumerate(_tops(count)):
            chosen = choices.neuron == (number, place)
            sends = controls.sends("neuron", [number, place]) if usable else ""
            name = neuron_name(state, number, place)
            parts.append(
                f'<div class="nbt-neuron" title="{html.escape(name)}" {sends} style="'
                f"position:absolute;left:{left:.1f}%;top:{top:.0f}px;"
                f"margin-left:-{_TILE // 2 + 1}px;"
                f"border:1px solid {'' if chosen else palette.BORDER};border-radius:4px;"
                f'overflow:hidden">{_tile(values[:, place], state.on_line, name)}</div>'
            )
        if count > _MOST_NEURONS:
            parts.append(_centred(html.note(f"+{count - _MOST_NEURONS:,}"), left, HEIGHT - 18))

    depth = len(layers) - 2
    note, tools = numbers.count(depth, "hidden layer"), ""
    if len(shown) < len(layers):
        note += f", the first {MOST_LAYERS} drawn"
    if editable:
        tools = _stepper(html.note(note), "layers", None, "layers", depth > 0, depth < MOST_LAYERS)
    keys = [
        panel.key(panel.line_mark(palette.POSITIVE), "positive"),
        panel.key(panel.line_mark(palette.NEGATIVE, "dashed"), "negative"),
    ]
    return (
        panel.heading("Network", "" if editable else note, *keys, tools=tools)
        + f'<div style="position:relative;height:{HEIGHT}px">'
        f"{_weights(layers, shown)}{''.join(parts)}</div>"
    )


def neuron_name(state: PlaygroundState, layer: int, place: int) -> str:
    if layer == 0:
        return f"Input {place + 1}"
    if layer < len(state.layers) - 1:
        return f"Neuron {place + 1} of layer {layer}"
    several = state.layers[-1].values.shape[1] > 1
    return f"Score of class {state.labels[place]}" if several else "Output"


def reach(values: NDArray[Any]) -> float:
    """The size at which a neuron's colour is deepest. A faint neuron stays faint."""
    return max(float(np.abs(values[np.isfinite(values)]).max(initial=0)), 0.25)


def _tile(values: NDArray[Any], on_line: bool, name: str) -> str:
    style = f"width:{_TILE}px;height:{_TILE}px;max-width:none"
    if not on_line:
        png = pictures.signed_png(values.reshape(SIDE, SIDE), reach(values))
        return html.png_image(png, _TILE, _TILE, name, style)
    heights = 15 - 13 * np.nan_to_num(values[::8] / reach(values), posinf=0, neginf=0)
    lefts = np.linspace(0, 30, len(heights))
    curve = " ".join(f"{x:.1f} {y:.1f}" for x, y in zip(lefts, heights, strict=True))
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 30 30" fill="none">'
        f'<path d="M0 15h30" stroke="{palette.BORDER}"/>'
        f'<path d="M{curve}" stroke="{palette.LOSS}" stroke-width="1.5"/></svg>'
    )
    return html.svg_image(svg, _TILE, _TILE, name, style)


def _weights(layers: list[LayerValues], shown: list[int]) -> str:
    """One image for each gap, so that its lines end at the tiles however wide the cell is."""
    images = []
    for column, number in enumerate(shown[1:], 1):
        weights, before = layers[number].weights, layers[shown[column - 1]].values.shape[1]
        if weights is None or shown[column - 1] != number - 1:
            continue
        starts, ends = (_tops(count) + _TILE / 2 + 1 for count in (before, len(weights)))
        seen = np.nan_to_num(weights[: len(ends), : len(starts)]).clip(-1e3, 1e3)
        levels = np.ceil(_LEVELS * np.tanh(np.abs(seen) / 2.5)) * np.sign(seen)
        paths: dict[float, str] = {}
        for end, row in zip(ends.tolist(), levels.tolist(), strict=False):
            for start, level in zip(starts.tolist(), row, strict=False):
                curve = f"M0 {start:.0f}C50 {start:.0f} 50 {end:.0f} 100 {end:.0f}"
                paths[level] = paths.get(level, "") + curve
        lines = "".join(
            f'<path d="{path}" stroke="{palette.POSITIVE if level > 0 else palette.NEGATIVE}" '
            f'stroke-width="{0.45 * abs(level):.2f}" opacity="{0.3 + 0.1 * abs(level):.1f}" '
            f'stroke-dasharray="{"none" if level > 0 else "7 2"}" '
            'vector-effect="non-scaling-stroke"/>'
            for level, path in sorted(paths.items(), key=lambda entry: abs(entry[0]))
        )
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 {HEIGHT}" fill="none" '
            f'preserveAspectRatio="none">{lines}</svg>'
        )
        left, right = (_across(at, len(shown)) / 10 for at in (column - 1, column))
        style = (
            f"position:absolute;top:0;left:{left:.1f}%;margin-left:{_TILE // 2 + 1}px;"
            f"width:calc({right - left:.1f}% - {_TILE + 2}px);height:{HEIGHT}px"
        )
        images.append(html.svg_image(svg, 100, HEIGHT, f"The weights into layer {number}", style))
    return "".join(images)


def _across(column: int, columns: int) -> float:
    return _WIDTH * (0.05 + 0.9 * column / (columns - 1))


def _tops(count: int) -> NDArray[Any]:
    drawn = min(count, _MOST_NEURONS)
    return _TOP + _PITCH * (np.arange(drawn) + (_MOST_NEURONS - drawn) / 2)


def _centred(content: str, left: float, top: int) -> str:
    return (
        f'<div style="position:absolute;left:{left:.1f}%;top:{top}px;width:60px;margin-left:-30px;'
        f'display:flex;justify-content:center">{content}</div>'
    )


def _stepper(label: str, do: str, layer: int | None, what: str, fewer: bool, more: bool) -> str:
    buttons = [
        controls.button(
            sign,
            do,
            change if layer is None else [layer, change],
            kind="nbt-small",
            enabled=enabled,
            hint=f"{word} {what}",
        )
        for sign, change, word, enabled in (("−", -1, "Fewer", fewer), ("+", 1, "More", more))
    ]
    return controls.group(buttons[0], label, buttons[1], gap=3)

"""The controls of a live view. Using one sends `{do, value}` to the kernel.

The saved picture has none of them, so they work by widgets/dashboard/controls.js and style.css.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from nbtensor.display import html, numbers, palette

_ICONS = {
    "pause": "M2 1h2.4v8H2zM5.6 1H8v8H5.6z",
    "resume": "M2 1l7 4-7 4z",
    "step": "M1 1l6 4-6 4zM7.4 1H9v8H7.4z",
    "stop": "M1.5 1.5h7v7h-7z",
    "reset": "M9 1L3 5l6 4zM1 1h1.6v8H1z",
}


def sends(do: str, value: object = None) -> str:
    """The attributes that make any element send a message when it is clicked."""
    return f'data-do="{do}" data-value="{html.escape(json.dumps(value))}"'


def button(
    text: str,
    do: str,
    value: object = None,
    *,
    kind: str = "",
    enabled: bool = True,
    hint: str = "",
    mark: str = "",
) -> str:
    icon = f'<svg viewBox="0 0 10 10"><path d="{_ICONS[do]}"/></svg>' if do in _ICONS else mark
    named = f' title="{html.escape(hint)}" aria-label="{html.escape(hint)}"' if hint else ""
    return (
        f'<button type="button" class="nbt-button {kind}" {sends(do, value)}{named}'
        f"{_off(enabled)}>{icon}{html.escape(text)}</button>"
    )


def toggle(text: str, do: str, value: object, *, on: bool, hint: str = "", mark: str = "") -> str:
    """A small button that shows whether it is in force."""
    markup = button(text, do, value, kind="nbt-small", hint=hint, mark=mark)
    return markup.replace("<button", f'<button aria-pressed="{str(on).lower()}"', 1)


def slider(
    do: str,
    name: str,
    value: float,
    low: float,
    high: float,
    step: float,
    *,
    width: int | None,
    word: str = "",
    enabled: bool = True,
    power: bool = False,
) -> str:
    """It sends as it moves. With `power` it sends ten to its value, once it is let go."""
    return (
        f'{html.note(word) if word else ""}<input type="range" aria-label="{name}" '
        f'data-do="{do}"{" data-power" * power} min="{low:g}" max="{high:g}" step="{step:g}" '
        f'value="{value:g}" style="width:{f"{width}px" if width else "100%"}"{_off(enabled)}>'
    )


def number_box(do: str, name: str, value: float, *, enabled: bool = True) -> str:
    return (
        f'<input type="text" inputmode="decimal" class="nbt-box" aria-label="{name}" '
        f'data-do="{do}" value="{value:.3g}"{_off(enabled)}>'
    )


def menu(
    do: str, name: str, options: Mapping[Any, str], chosen: object, *, enabled: bool = True
) -> str:
    entries = "".join(
        f'<option value="{html.escape(json.dumps(value))}"{" selected" * (value == chosen)}>'
        f"{html.escape(text)}</option>"
        for value, text in options.items()
    )
    return f'<select aria-label="{name}" data-do="{do}"{_off(enabled)}>{entries}</select>'


def group(*parts: str, gap: int = 6) -> str:
    return (
        f'<span style="display:flex;flex:none;align-items:center;gap:{gap}px;white-space:nowrap">'
        f"{''.join(parts)}</span>"
    )


def bar(*parts: str) -> str:
    """One line of controls. In a narrow cell it scrolls, as wrapping would change the height."""
    return (
        '<div class="nbt-controls" style="display:flex;align-items:center;gap:20px;height:40px;'
        f'padding:0 12px;overflow-x:auto;overflow-y:hidden">{"".join(parts)}</div>'
    )


def learning_rate(lr: float, first: float | None, enabled: bool) -> str:
    """A slider over two decades either side of the first rate, and a box for any other."""
    middle = round(math.log10(first or 1e-3))
    low, high = middle - 2, middle + 2
    at = min(max(math.log10(lr) if lr > 0 else low, low), high)
    ends = [html.note(numbers.setting(10.0**power)) for power in (low, high)]
    track = slider(
        "lr", "Learning rate slider", at, low, high, 0.05, width=110, enabled=enabled, power=True
    )
    box = number_box("lr", "Learning rate", lr, enabled=enabled)
    return group("<span>Learning rate</span>", ends[0], track, ends[1], box)


def words(text: str, *, alarm: bool = False) -> str:
    """Up to two lines, for a place in the `bar`."""
    style = f"color:{palette.ALARM}" if alarm else f"font-size:11px;opacity:{palette.MUTED}"
    return (
        f'<div title="{html.escape(text)}" style="max-height:32px;overflow-y:auto;{style}">'
        f"{html.escape(text)}</div>"
    )


def _off(enabled: bool) -> str:
    return "" if enabled else " disabled"

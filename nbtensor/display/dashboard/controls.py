"""The row that steers a run. Once it has ended, and in a picture, the row holds words instead."""

import math

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import knobs, marks
from nbtensor.display.dashboard.board import Board, View

_PACES: dict[float, str] = {0: "full speed", 5: "5 s", 15: "15 s", 60: "1 min", 300: "5 min"}


def control_row(board: Board, view: View) -> str:
    if board.ended:
        parts = [_ending(board)]
    elif view.silent or not view.live:
        parts = [_buttons(board, False) if view.live else "", words(_advice(board, view))]
    else:
        parts = [_buttons(board, view.heard)]
        if board.lr is not None:
            parts.append(learning_rate(board.lr, board.first_lr, view.heard))
        if board.total_steps:
            parts.append(_pace(board.pace or 0, view.heard))
        if board.steps and not _bad_values(board):
            parts.append(f'<span class="nbt-aside">{html.note("no NaN or inf so far")}</span>')
    return bar(*parts)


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
    ends = [html.note(marks.setting(10.0**power)) for power in (low, high)]
    slider = knobs.slider(
        "lr", "Learning rate slider", at, low, high, 0.05, width=110, enabled=enabled, power=True
    )
    box = knobs.number_box("lr", "Learning rate", lr, enabled=enabled)
    return knobs.group("<span>Learning rate</span>", ends[0], slider, ends[1], box)


def _buttons(board: Board, enabled: bool) -> str:
    first = "resume" if board.status == "paused" else "pause"
    return knobs.group(
        knobs.button(first.title(), first, kind="nbt-main", enabled=enabled),
        knobs.button("Step", "step", enabled=enabled),
        knobs.button("Stop", "stop", enabled=enabled),
    )


def _pace(pace: float, enabled: bool) -> str:
    paces: dict[float, str] = {pace: f"{pace:g} s", **_PACES}
    options = dict(sorted(paces.items()))
    label = '<span title="The least time that the whole run takes">Pace</span>'
    return knobs.group(label, knobs.menu("pace", "Pace", options, pace, enabled=enabled))


def _advice(board: Board, view: View) -> str:
    if not view.silent:
        return _rate(board)
    if board.background:
        return "This front end has no buttons. Use run.pause(), step(), resume(), stop() and set()."
    way = "Interrupt it to stop." if board.by_hand else "Pass background=True to steer the run."
    return f"This front end cannot reach a running cell. {way}"


def _ending(board: Board) -> str:
    if board.fault:
        return words(board.fault, alarm=True)
    facts = [f"{board.status.title()} after {numbers.count(board.steps, 'step')}", _rate(board)]
    if board.steps and not _bad_values(board):
        facts.append("no NaN or inf")
    return words(" · ".join(filter(None, facts)))


def _rate(board: Board) -> str:
    return "" if board.lr is None else f"learning rate {marks.setting(board.lr)}"


def _bad_values(board: Board) -> bool:
    return any(series.first_bad for series in board.series.values())


def words(text: str, *, alarm: bool = False) -> str:
    """Up to two lines, for a place in the `bar`."""
    style = f"color:{palette.ALARM}" if alarm else f"font-size:11px;opacity:{palette.MUTED}"
    return (
        f'<div title="{html.escape(text)}" style="max-height:32px;overflow-y:auto;{style}">'
        f"{html.escape(text)}</div>"
    )

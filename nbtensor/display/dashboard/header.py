"""The top of the dashboard: what is being trained, how far it is, and the row that steers it."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import controls, panel
from nbtensor.display.dashboard.state import Board, View

_PACES: dict[float, str] = {0: "full speed", 5: "5 s", 15: "15 s", 60: "1 min", 300: "5 min"}


def header(board: Board) -> str:
    return top_row("Training", _badges(board), _figures(board)) + _progress(board)


def top_row(title: str, badges: list[str], figures: list[str]) -> str:
    badges = [f'<b style="font-size:13px;margin-right:4px">{title}</b>', *badges]
    # The halves wrap by their fixed bases, never by their content, so the height holds still.
    half = "display:flex;flex-wrap:wrap;align-items:center;height:18px;overflow:hidden;min-width:0"
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:4px 12px;padding:8px 12px;white-space:nowrap">'
        f'<div style="{half};gap:6px;flex:1 1 380px">{"".join(badges)}</div>'
        f'<div class="nbt-progress" style="{half};column-gap:18px;flex:0 1 370px;'
        f'justify-content:flex-end">{"".join(figures)}</div></div>'
    )


def duration(seconds: float, *, rough: bool = False) -> tuple[str, str]:
    """A time and its unit."""
    for size, unit in ((3600, "h"), (60, "min")):
        if seconds >= 1.65 * size:
            return f"{seconds / size:,.1f}", unit
    if rough:
        return f"{max(seconds, 1):.0f}", "s"
    return (f"{seconds:.3g}", "s") if seconds >= 0.1 else (f"{1000 * seconds:.0f}", "ms")


def _badges(board: Board) -> list[str]:
    badges = []
    if board.status in ("failed", "diverged"):
        badges.append(html.alarm_badge(board.status))
    if board.status in ("paused", "stopped", "interrupted"):
        badges.append(html.badge(board.status, palette.GREY))
    if nans := sum(series.nans for series in board.series.values()):
        badges.append(html.alarm_badge(f"{nans:,} NaN"))
    if infinities := sum(series.infinities for series in board.series.values()):
        badges.append(html.alarm_badge(f"{infinities:,} inf"))
    if board.optimizer:
        name = html.badge(board.optimizer.partition("(")[0])  # its settings would fill the row
        badges.append(
            f'<span style="display:flex" title="{html.escape(board.optimizer)}">{name}</span>'
        )
    if board.device:
        badges.append(html.device_badge(board.device))
    if board.backend:
        badges.append(html.badge(board.backend))
    if board.parameters is not None:
        badges.append(html.badge(numbers.count(board.parameters, "parameter")))
    return badges


def _figures(board: Board) -> list[str]:
    total, speed = board.total_steps, board.speed
    unit = "step" if board.steps == 1 else "steps"
    if total is not None and board.steps < total:
        unit = f"of {numbers.count(total, 'step')}"
    figures = [panel.figure(numbers.count(board.steps), unit)]
    if speed and board.status != "paused":
        rate = f"{float(f'{speed:.3g}'):,.0f}" if speed >= 100 else numbers.number(speed)
        figures.append(panel.figure(rate, "steps/s"))
    if board.status == "running" and speed and total is not None and board.steps < total:
        time, unit = duration((total - board.steps) / speed, rough=True)
        figures.append(panel.figure(time, f"{unit} left"))
    elif board.steps:
        figures.append(panel.figure(*duration(board.seconds, rough=board.status == "running")))
    return figures


def _progress(board: Board) -> str:
    if board.total_steps:
        done = min(board.steps / board.total_steps, 1)
    else:
        done = board.status == "finished"
    return progress_bar(done, ended=board.ended)


def progress_bar(done: float, *, ended: bool) -> str:
    # A border with no colour takes that of the text, in either theme.
    opacity = 0.3 if ended else 0.8
    return (
        f'<div style="height:3px;background:{palette.DIVIDER}"><div class="nbt-bar" '
        f'style="width:{100 * done:.1f}%;border-top:3px solid;opacity:{opacity}"></div></div>'
    )


def control_row(board: Board, view: View) -> str:
    if board.ended:
        parts = [_ending(board)]
    elif view.silent or not view.live:
        parts = [_buttons(board, False) if view.live else "", controls.words(_advice(board, view))]
    else:
        parts = [_buttons(board, view.heard)]
        if board.lr is not None:
            parts.append(controls.learning_rate(board.lr, board.first_lr, view.heard))
        if board.total_steps:
            parts.append(_pace(board.pace or 0, view.heard))
        if board.steps and not _bad_values(board):
            parts.append(f'<span class="nbt-aside">{html.note("no NaN or inf so far")}</span>')
    return controls.bar(*parts)


def _buttons(board: Board, enabled: bool) -> str:
    first = "resume" if board.status == "paused" else "pause"
    return controls.group(
        controls.button(first.title(), first, kind="nbt-main", enabled=enabled),
        controls.button("Step", "step", enabled=enabled),
        controls.button("Stop", "stop", enabled=enabled),
    )


def _pace(pace: float, enabled: bool) -> str:
    paces: dict[float, str] = {pace: f"{pace:g} s", **_PACES}
    options = dict(sorted(paces.items()))
    label = '<span title="The least time that the whole run takes">Pace</span>'
    return controls.group(label, controls.menu("pace", "Pace", options, pace, enabled=enabled))


def _advice(board: Board, view: View) -> str:
    if not view.silent:
        return _rate(board)
    if board.background:
        return "This front end has no buttons. Use run.pause(), step(), resume(), stop() and set()."
    way = "Interrupt it to stop." if board.by_hand else "Pass background=True to steer the run."
    return f"This front end cannot reach a running cell. {way}"


def _ending(board: Board) -> str:
    if board.fault:
        return controls.words(board.fault, alarm=True)
    facts = [f"{board.status.title()} after {numbers.count(board.steps, 'step')}", _rate(board)]
    if board.steps and not _bad_values(board):
        facts.append("no NaN or inf")
    return controls.words(" · ".join(filter(None, facts)))


def _rate(board: Board) -> str:
    return "" if board.lr is None else f"learning rate {numbers.setting(board.lr)}"


def _bad_values(board: Board) -> bool:
    return any(series.first_bad for series in board.series.values())

"""The top of the dashboard: what is being trained, how far it is, and how fast."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import panel
from nbtensor.display.dashboard.board import Board


def header(board: Board) -> str:
    return top_row("Training", _badges(board), _figures(board)) + _bar(board)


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


def _bar(board: Board) -> str:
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

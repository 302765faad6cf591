"""Several runs on the same charts, and a table of how each ended."""

from collections.abc import Mapping

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import axes, curves, hover, panel
from nbtensor.display.dashboard.board import VALIDATION, Board, View, reading
from nbtensor.display.dashboard.chart import Chart
from nbtensor.display.dashboard.header import duration, top_row
from nbtensor.display.dashboard.pictures import HUES

MOST_RUNS = len(HUES)
_MOST_CHARTS = 6
# A stroke in the chart, and the border that stands for it in the table.
_STROKES = (("", "solid"), ("6 4", "dashed"), ("0.1 4", "dotted"))


def pieces(boards: Mapping[str, Board], view: View) -> list[str]:
    names = list(dict.fromkeys(name for board in boards.values() for name in board.series))
    names.sort(key=lambda name: (name.removeprefix(VALIDATION) != "loss", name != "loss"))
    shown, rest = names[:_MOST_CHARTS], names[_MOST_CHARTS:]
    badges = ['<b style="font-size:13px;margin-right:4px">Comparison</b>']
    badges.append(html.badge(numbers.count(len(boards), "run")))
    left_out = [html.note(f"not drawn: {', '.join(rest[:20])}")] if rest else []
    with np.errstate(all="ignore"):
        cells = [panel.cell(_chart(boards, view, n, n == shown[0]), "1 1 380px") for n in shown]
    table = panel.row(panel.cell(_table(boards, shown)))
    return panel.card([top_row(badges, left_out), panel.row(*cells), table])


def _chart(boards: Mapping[str, Board], view: View, name: str, main: bool) -> str:
    runs = [
        (number, label, series)
        for number, (label, board) in enumerate(boards.items())
        if (series := board.within(name, view.zoom))
    ]
    every = [series for _, _, series in runs]
    first, last = view.zoom or (0, max(board.steps for board in boards.values()))
    is_loss = main or name.removeprefix(VALIDATION) == "loss"
    y = curves.value_axis(name, every, 6, view.log if is_loss else None)
    chart = Chart(axes.steps(last, 5, first), y, panel.CHART_HEIGHT, left=34, right=16)
    chart.frame()
    notes = [hover.Curve(label, HUES[n], series, series.points()) for n, label, series in runs]
    for _, colour, series, points in notes:
        if series.thinned:
            chart.band(points.step, points.low, points.high, palette.translucent(colour, 0.12))
    for (number, _, _), (_, colour, _, points) in zip(runs, notes, strict=True):
        dash = _STROKES[number % len(_STROKES)][0]
        chart.line(points.step, points.smoothed(view.smoothing, log=y.log), colour, 2, dash)
    curves.mark_bad_values(chart, every)
    if main:
        heading = curves.view_heading(view, name, every, y, [])
    else:
        heading = panel.heading(curves.title(name), curves.scale_note(every, y))
    data = hover.data(name, notes) if view.live else {}
    return heading + chart.markup(f"{name} of {numbers.count(len(runs), 'run')}", **data)


def _table(boards: Mapping[str, Board], names: list[str]) -> str:
    lines = [_line("", [html.note(word) for word in ("steps", "time", *names)])]
    for number, (label, board) in enumerate(boards.items()):
        name = panel.line_mark(HUES[number], _STROKES[number % len(_STROKES)][1])
        name += f" <b>{html.escape(label)}</b> "
        if board.status in ("diverged", "failed"):
            name += html.alarm_badge(board.status)
        elif board.status != "finished":
            name += html.badge(board.status)
        values = [
            reading(n, board.series[n]) if n in board.series else numbers.MISSING for n in names
        ]
        facts = [numbers.count(board.steps), " ".join(duration(board.seconds)), *values]
        lines.append(_line(name, [html.code(fact) for fact in facts]))
    return "".join(lines)


def _line(name: str, values: list[str]) -> str:
    cells = "".join(
        f'<span style="flex:0 1 92px;text-align:right;{panel.CLIPPED}">{value}</span>'
        for value in values
    )
    return (
        '<div style="display:flex;gap:8px;height:22px;line-height:22px">'
        f'<span style="flex:1 1 160px;{panel.CLIPPED}">{name}</span>{cells}</div>'
    )

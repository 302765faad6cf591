"""Several runs on the same charts, and a table of how each ended."""

from collections.abc import Mapping

import numpy as np

from nbtensor.display import html, numbers
from nbtensor.display.dashboard import overlay, panel
from nbtensor.display.dashboard.board import VALIDATION, Board, View, reading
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
    badges = [html.badge(numbers.count(len(boards), "run"))]
    left_out = [html.note(f"not drawn: {', '.join(rest[:20])}")] if rest else []
    lines = [
        overlay.Line(label, board, HUES[number], _STROKES[number % len(_STROKES)][0])
        for number, (label, board) in enumerate(boards.items())
    ]
    last = max(board.steps for board in boards.values())
    with np.errstate(all="ignore"):
        charts = [overlay.chart(n, lines, view, last_step=last, main=n == shown[0]) for n in shown]
    cells = [panel.cell(chart, "1 1 380px") for chart in charts]
    table = panel.row(panel.cell(_table(boards, shown)))
    return panel.card([top_row("Comparison", badges, left_out), panel.row(*cells), table])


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

"""Where the panels go. The height depends on the cell's width, and not on the run's progress."""

import numpy as np

from nbtensor.display import html, palette
from nbtensor.display.dashboard import curves, panel
from nbtensor.display.dashboard.board import Board
from nbtensor.display.dashboard.header import header
from nbtensor.display.dashboard.predictions import prediction_panel

MOST_METRICS = 6
_STRIP_HEIGHT = 84
_GAP = 6


def render(board: Board) -> str:
    """The whole dashboard, as HTML that needs no script and survives the sanitizer."""
    main, *metrics = board.quantities()
    with np.errstate(all="ignore"):
        loss = curves.main_panel(board, main)
        if board.predictions:
            cells = [
                _cell(loss, "3 1 400px"),
                _cell(prediction_panel(board.predictions), "2 1 300px"),
            ]
            rows = _row(cells) + _strip(board, metrics)
        else:
            # A hand-written loop may log a new name at any time, so its metrics take no height.
            side = [_cell(_stack(board, metrics), "2 1 0px")] if metrics else []
            rows = _row([_cell(loss, "3 1 0px"), *side])
    border = palette.ALARM if board.status == "failed" else palette.BORDER
    # The two `ignore` classes keep MathJax from typesetting a name such as `$x$`.
    return (
        '<div class="nbt-card nbt-dashboard mathjax_ignore tex2jax_ignore" style="'
        f"box-sizing:border-box;width:100%;max-width:1100px;overflow:hidden;border-radius:8px;"
        f'border:1px solid {border};{html.SANS};font-size:12px;line-height:16px">'
        f"{header(board)}{rows}</div>"
    )


def _strip(board: Board, metrics: list[str]) -> str:
    """Metrics in a row of their own."""
    if not metrics:
        return ""
    shown, rest = _first_few(metrics)
    panels = [
        curves.small_panel(board, name, _STRIP_HEIGHT, 6 if len(shown) == 1 else 3)
        for name in shown
    ]
    return _row([_cell(content, "1 1 240px") for content in panels + rest])


def _stack(board: Board, metrics: list[str]) -> str:
    """Metrics in a grid as high as the large chart."""
    shown, rest = _first_few(metrics)
    columns = 1 if len(metrics) <= 2 else 2
    rows = -(-(len(shown) + len(rest)) // columns)
    whole = panel.HEADING_HEIGHT + panel.CHART_HEIGHT
    height = (whole + _GAP) // rows - _GAP - panel.HEADING_HEIGHT
    if columns == 1:
        width, panels = "100%", [curves.small_panel(board, name, height, 3) for name in shown]
    else:
        width, panels = "47%", [curves.spark_panel(board, name, height) for name in shown]
    return (
        f'<div style="display:flex;flex-wrap:wrap;justify-content:space-between;row-gap:{_GAP}px;'
        f'height:{whole}px">'
        + "".join(f'<div style="width:{width}">{content}</div>' for content in panels + rest)
        + "</div>"
    )


def _first_few(metrics: list[str]) -> tuple[list[str], list[str]]:
    """The metrics to draw and, if some are left out, a panel that says which."""
    if len(metrics) <= MOST_METRICS:
        return metrics, []
    shown, rest = metrics[: MOST_METRICS - 1], metrics[MOST_METRICS - 1 :]
    names = ", ".join(rest[:20]) + (", …" if len(rest) > 20 else "")
    listing = f'<div style="max-height:48px;overflow:hidden">{html.note(names)}</div>'
    return shown, [panel.heading(f"{len(rest):,} more", "not drawn") + listing]


def _row(cells: list[str]) -> str:
    # Each cell has a rule above and to its left; those on the row's edge slide out of sight.
    return f'<div style="display:flex;flex-wrap:wrap;margin-left:-1px">{"".join(cells)}</div>'


def _cell(content: str, flex: str) -> str:
    rule = f"1px solid {palette.DIVIDER}"
    return (
        f'<div style="flex:{flex};min-width:0;box-sizing:border-box;padding:10px 12px 8px;'
        f'overflow:hidden;border-top:{rule};border-left:{rule}">{content}</div>'
    )

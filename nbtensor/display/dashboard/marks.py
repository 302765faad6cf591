"""What was done to a run, marked on its curves."""

from nbtensor.display import numbers, palette
from nbtensor.display.dashboard.board import Board, View
from nbtensor.display.dashboard.chart import Chart
from nbtensor.training.run import Change

_LINES = 4  # of labels, under one another
_LABEL_WIDTH = 0.36  # of the chart, at the most
_MOST_LABELS = 40
_ORDER = {"lr": 0, "early_stop": 1, "stop": 1, "pace": 2}  # which get a label first


def draw(chart: Chart, board: Board, view: View, *, labelled: bool) -> None:
    """A dashed line at each change, and a solid one at the step that is being replayed."""
    x = chart.x
    shown = [change for change in board.changes if x.low <= change.step <= x.high]
    if shown:
        places = {round(400 * (c.step - x.low) / (x.high - x.low)): c.step for c in shown}
        chart.dashes(list(places.values()))
    if view.replay is not None and x.low <= view.replay <= x.high:
        chart.rules(view.replay, palette.NEGATIVE)
    if labelled and shown:
        _label(chart, board)


def words(change: Change, before: float | None = None) -> str:
    name, value = change.name, change.value
    if name == "lr" and value is not None:
        return "lr " + " → ".join(setting(rate) for rate in (before, value) if rate is not None)
    if name == "pace":
        return f"pace {value:g} s" if value else "full speed"
    if name == "early_stop":
        return "early stop" if value is None else f"early stop, best at {value:,.0f}"
    return name if value in (None, 1) else f"{name} {value:g}"


def setting(value: float) -> str:
    """A number as someone would type it."""
    return f"{value:.3g}" if 1e-3 <= value < 1e3 else numbers.number(value)


def _label(chart: Chart, board: Board) -> None:
    """Label as many as fit. The rest are named under the pointer."""
    rate, labels = board.first_lr, []
    for change in board.changes:
        if chart.x.low <= change.step <= chart.x.high:
            labels.append((change, words(change, rate)))
        rate = change.value if change.name == "lr" else rate
    labels.sort(key=lambda label: (_ORDER.get(label[0].name, 3), -label[0].step))
    taken: list[list[tuple[float, float]]] = [[] for _ in range(_LINES)]
    for change, text in labels[:_MOST_LABELS]:
        at, width = float(chart.x.place(change.step)), min(0.03 + 0.018 * len(text), _LABEL_WIDTH)
        after = at + width <= 1.1
        low, high = (at, at + width) if after else (at - width, at)
        for line, spans in enumerate(taken):
            if all(high <= start or end <= low for start, end in spans):
                spans.append((low, high))
                chart.label(text, change.step, 10 + 12 * line, "after" if after else "before")
                break

"""The table of a sweep's trials, a page at a time. In a live view its headers and rows answer."""

from nbtensor.cluster.sweeps.results import Trial
from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import controls, panel
from nbtensor.display.dashboard.header import duration
from nbtensor.display.dashboard.state import metric_text
from nbtensor.display.sweep.state import PAGE, SweepState, TableColumn, TableOptions

_MOST_COLUMNS = 12  # of settings, and again of metrics
_MOST_LISTED = 300  # rows, in the saved picture
_LETTER = 7.3  # pixels
_ROW = "display:flex;gap:8px;height:22px;line-height:22px;padding:0 4px;border-radius:3px"
_RULE = f"border-bottom:1px solid {palette.DIVIDER}"


def table(
    state: SweepState,
    rows: list[Trial],
    colours: dict[int, str],
    options: TableOptions,
    *,
    live: bool,
) -> str:
    columns, left_out = _columns(state)
    sorting, best = state.sorting(options), next(iter(state.results.ranked()), None)
    styles = [_style(state, column) for column in columns]
    heads = [_head(column, sorting, live) for column in columns]
    lines = [_line(heads, styles, f'class="nbt-heads" style="{_ROW};{_RULE}"')]
    goal = TableColumn("metric", state.results.goal()[0])
    for trial in rows[options.page * PAGE :][:PAGE]:
        cells = [html.escape(_text(state, trial, column)) for column in columns]
        colour = colours.get(trial.number, palette.translucent(palette.GREY, 0.45))
        cells[0] = f"{panel.line_mark(colour)} {cells[0]}"
        cells[-1] = _status(trial, trial is best)
        if trial is best and goal in columns:
            cells[columns.index(goal)] = f"<b>{cells[columns.index(goal)]}</b>"
        look = f"{_ROW};{html.MONO}" + f";opacity:{palette.MUTED}" * (trial.status == "waiting")
        look += f";background:{palette.BADGE}" * (trial.number == options.picked)
        sends = controls.sends("pick", trial.number) if live else ""
        lines.append(_line(cells, styles, f'class="nbt-trial" style="{look}" {sends}'))
    if len(rows) > PAGE:  # a short last page keeps the buttons in their place
        lines += ['<div style="height:22px"></div>'] * (PAGE + 1 - len(lines))
    width = sum(_width(state, column) + 8 for column in columns)
    body = f'<div style="overflow-x:auto"><div style="min-width:{width}px">{"".join(lines)}</div>'
    foot = _pager(len(rows), options.page) if live else _the_rest(state, rows, columns)
    return f"{body}</div>{foot}{html.note(left_out) if left_out else ''}"


def _columns(state: SweepState) -> tuple[list[TableColumn], str]:
    columns = state.columns()
    extra = [
        column
        for kind in ("setting", "metric")
        for column in [one for one in columns if one.kind == kind][_MOST_COLUMNS:]
    ]
    words = f"{numbers.count(len(extra), 'more column')} in to_dataframe()" if extra else ""
    return [column for column in columns if column not in extra], words


def _width(state: SweepState, column: TableColumn) -> int:
    if column.kind == "fact":
        return {"trial": 56, "status": 150}.get(column.name, 64)
    letters = max(len(column.name) + 1, 8)
    if column.kind == "setting":
        letters = max(len(column.name) + 1, *(len(w.get(column.name, "")) for w in state.words))
    return round(_LETTER * min(max(letters, 4), 24)) + 6


def _style(state: SweepState, column: TableColumn) -> str:
    width = _width(state, column)
    if column == ("fact", "status"):
        return f"flex:14 0 {width}px;padding-left:16px;{panel.CLIPPED}"
    if column == ("fact", "trial"):
        return f"flex:0 0 {width}px;{panel.CLIPPED}"
    return f"flex:1 0 {width}px;text-align:right;{panel.CLIPPED}"


def _line(cells: list[str], styles: list[str], attributes: str) -> str:
    spans = (f'<span style="{s}">{cell}</span>' for cell, s in zip(cells, styles, strict=True))
    return f"<div {attributes}>{''.join(spans)}</div>"


def _head(column: TableColumn, sorting: tuple[TableColumn, bool], live: bool) -> str:
    name = html.escape(column.name)
    if column == sorting[0]:
        words = f'<b style="font-size:11px">{name} {"↓" if sorting[1] else "↑"}</b>'
    elif column.kind == "setting":
        words = f'<span style="font-size:11px">{name}</span>'
    else:
        words = html.note(column.name)
    if not live:
        return words
    return (
        f'<button type="button" class="nbt-head" title="Sort by {name}" '
        f'aria-label="Sort by {name}" {controls.sends("sort", column)}>{words}</button>'
    )


def _text(state: SweepState, trial: Trial, column: TableColumn) -> str:
    kind, name = column
    if kind == "setting":
        return state.words[trial.number].get(name, numbers.MISSING)
    if name == "trial" and kind == "fact":
        return str(trial.number)
    if trial.status == "waiting" and column != ("fact", "status"):
        return ""
    if kind == "metric":
        return metric_text(name, trial.metrics.get(name))
    if name == "steps":
        return numbers.count(trial.steps) if trial.steps else numbers.MISSING
    return " ".join(duration(trial.seconds)) if name == "time" else trial.status


def _status(trial: Trial, is_best: bool) -> str:
    if trial.error:
        # There is no room for the words here. They are under the table.
        error = html.escape(trial.error[:600])
        return f'<span title="{error}">{html.alarm_badge(trial.status)}</span>'
    notes: list[str] = [trial.status]
    if trial.status == "running" and trial.worker is not None:
        notes = [f"on worker {trial.worker}"]
    if trial.attempts > 1:
        notes.append(f"attempt {trial.attempts}")
    words = f'<span style="{html.SANS}">{html.note(", ".join(notes))}</span>'
    if trial.status == "running":
        done = min(trial.steps / trial._total_steps, 1) if trial._total_steps else 0
        return (
            '<span style="display:inline-block;vertical-align:middle;width:56px;height:4px;'
            f'margin-right:8px;background:{palette.BORDER}"><span style="display:block;'
            f'width:{100 * done:.0f}%;border-top:4px solid"></span></span>{words}'
        )
    return html.badge("★ best", palette.GREY) if is_best else words


def _pager(count: int, page: int) -> str:
    hint = html.note("Click a header to sort, and a row to pick out its curve.")
    first, last = page * PAGE, min((page + 1) * PAGE, count)
    pages = controls.group(
        html.note(f"{first + 1:,} to {last:,} of {count:,}"),
        controls.button(
            "←", "page", page - 1, kind="nbt-small", enabled=page > 0, hint="Page back"
        ),
        controls.button(
            "→", "page", page + 1, kind="nbt-small", enabled=last < count, hint="Page on"
        ),
    )
    return (
        '<div style="display:flex;justify-content:space-between;gap:12px;margin:6px 4px 0">'
        f'<span style="{panel.CLIPPED}">{hint}</span>{pages if count > PAGE else ""}</div>'
    )


def _the_rest(state: SweepState, rows: list[Trial], columns: list[TableColumn]) -> str:
    """With no script to turn the pages, the other rows are plain text, folded away."""
    if len(rows) <= PAGE:
        return ""
    words = numbers.count(len(rows) - PAGE, "more trial")
    if state.results.status == "running":
        return f'<div style="margin:6px 4px 0">{html.note(words)}</div>'
    texts = [[column.name for column in columns]]
    texts += [[_text(state, t, column) for column in columns] for t in rows[PAGE:_MOST_LISTED]]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    lines = ["   ".join(map(str.rjust, line, widths)) for line in texts]
    if len(rows) > _MOST_LISTED:
        lines.append(f"and {len(rows) - _MOST_LISTED:,} more in to_dataframe()")
    return (
        f'<details style="margin:6px 4px 0"><summary style="cursor:pointer">{html.note(words)}'
        f"</summary>{listing(chr(10).join(lines))}</details>"
    )


def listing(text: str) -> str:
    return (
        f'<div style="{html.MONO};font-size:11px;white-space:pre;max-height:240px;overflow:auto;'
        f'margin-top:6px">{html.escape(text)}</div>'
    )

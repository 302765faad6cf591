"""Where the panels go. The height depends on the cell's width, and not on the run's progress."""

import numpy as np

from nbtensor.display import html, palette
from nbtensor.display.dashboard import classification, controls, curves, panel
from nbtensor.display.dashboard.findings import findings_panel
from nbtensor.display.dashboard.header import control_row, header
from nbtensor.display.dashboard.health import health_panel
from nbtensor.display.dashboard.pictures import THUMBNAIL_HEIGHT
from nbtensor.display.dashboard.samples import logged_panel
from nbtensor.display.dashboard.state import DashboardState, ViewOptions
from nbtensor.display.dashboard.workers import workers_panel

MOST_METRICS = 6
_GAP = 6
_ROW = panel.row().removesuffix("</div>")  # a row may span two pieces

_THUMBNAILS = 9


def pieces(state: DashboardState, view: ViewOptions) -> list[str]:
    """The dashboard in a fixed number of pieces, of which most stay the same for many frames.

    Unless the view is live, it needs no script and survives the sanitizer.
    """
    main, *metrics = state.quantities()
    with np.errstate(all="ignore"):
        prediction = (
            state.predictions.items[state.predictions.index(view.replay)][1]
            if state.predictions.items
            else None
        )
        # A late name must take no height.
        stacked = bool(metrics and (state.own_loop or not prediction))
        loss = curves.main_panel(state, view, main, narrow=stacked)
        if stacked:
            stack = panel.cell(_stack(state, view, metrics), "2 1 0px")
            charts = (
                '<div style="display:flex;flex:5 1 400px;min-width:0">'
                f"{panel.cell(loss, '3 1 0px', 'loss')}{stack}</div>"
            )
            metrics = []
        else:
            charts = panel.cell(loss, "3 1 400px", "loss")
        side = panel.cell(prediction.panel, "2 1 300px", "prediction") if prediction else ""
        worst = (
            panel.cell(prediction.mistakes, "2 1 300px", "mistakes")
            if prediction and prediction.mistakes
            else ""
        )
        rows = [
            header(state, view) + control_row(state, view) + _ROW + charts,
            f"{side}</div>",
            _ROW + _strip(state, view, metrics),
            f"{worst}</div>",
            _workers(state) + _logged(state, view),
            *_slow_rows(state, view),
        ]
    return panel.card(rows, alarm=state.status in ("failed", "diverged"))


def _workers(state: DashboardState) -> str:
    if not state.workers:
        return ""
    return panel.row(panel.cell(workers_panel(state.workers, state.status), name="workers"))


def _logged(state: DashboardState, view: ViewOptions) -> str:
    cells = []
    slides = view.live and view.heard and (state.ended or view.in_file)
    for number, (name, snapshots) in enumerate(state.logged.items()):
        index, last, slider = snapshots.index(view.replay), len(snapshots.items) - 1, ""
        if slides and last:
            label = f"Step of {html.escape(name)}"
            slider = controls.slider(f"logged {number}", label, index, 0, last, 1, width=90)
        content = logged_panel(name, *snapshots.items[index], slider)
        cells.append(panel.cell(content, "1 1 400px", "logged"))
    return panel.row(*cells) if cells else ""


def _layers_row(state: DashboardState, view: ViewOptions) -> str:
    return panel.row(
        panel.cell(health_panel(state, view), "2 1 500px", "layers"),
        panel.cell(findings_panel(state, view), "1 1 250px", "findings"),
    )


def _replay_row(state: DashboardState, view: ViewOptions) -> str:
    return panel.row(panel.cell(replay_panel(state, view), name="replay"))


def _slow_rows(state: DashboardState, view: ViewOptions) -> tuple[str, str]:
    """The layers and the replay, drawn again only if they would differ."""
    rows = []
    trial = state.may_try, state.trying, state.trial, state.trial_fault
    for name, draw, snapshots, wanted in (
        ("layers", _layers_row, state.health, state.layer_slots),
        ("replay", _replay_row, state.predictions, state.predictions.items),
    ):
        key = snapshots.version, view, len(state.changes), state.ended, trial
        if wanted and state.drawn.get(name, (None,))[0] != key:
            state.drawn[name] = key, draw(state, view)
        rows.append(state.drawn[name][1] if wanted else "")
    return rows[0], rows[1]


def _strip(state: DashboardState, view: ViewOptions, metrics: list[str]) -> str:
    """Metrics in a row of their own."""
    shown, rest = _first_few(metrics)
    alone = len(shown) == 1
    panels = [
        curves.small_panel(state, view, name, classification.STRIP_HEIGHT, 6 if alone else 3)
        for name in shown
    ]
    return "".join(panel.cell(one, "3 1 400px" if alone else "1 1 240px") for one in panels + rest)


def _stack(state: DashboardState, view: ViewOptions, metrics: list[str]) -> str:
    """Metrics in a grid as high as the large chart."""
    shown, rest = _first_few(metrics)
    columns = 1 if len(metrics) <= 2 else 2
    rows = -(-(len(shown) + len(rest)) // columns)
    whole = panel.HEADING_HEIGHT + panel.CHART_HEIGHT
    height = (whole + _GAP) // rows - _GAP - panel.HEADING_HEIGHT
    if columns == 1:
        width, panels = "100%", [curves.small_panel(state, view, name, height, 3) for name in shown]
    else:
        width, panels = "47%", [curves.spark_panel(state, view, name, height) for name in shown]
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


def replay_panel(state: DashboardState, view: ViewOptions) -> str:
    items, usable = state.predictions.items, view.live and view.heard
    current = state.predictions.index(view.replay)
    chosen = (
        np.linspace(0, len(items) - 1, min(len(items), _THUMBNAILS)).round().astype(int).tolist()
    )
    nearest = min(chosen, key=lambda index: abs(index - current))
    thumbnails, labels = [], []
    for index in chosen:
        step, prediction = items[index]
        sends = f" {controls.sends('replay', index)}" if usable else ""
        # A border with no colour takes that of the text.
        border = "1px solid" if index == nearest else f"1px solid {palette.DIVIDER}"
        thumbnails.append(
            f'<div class="nbt-thumbnail"{sends} style="height:{THUMBNAIL_HEIGHT}px;padding:2px;'
            f"margin:0 4px;border:{border};border-radius:6px;background:{palette.ZERO};"
            f'overflow:hidden">{prediction.thumbnail}</div>'
        )
        weight = "font-weight:bold" if index == current else f"opacity:{palette.MUTED}"
        labels.append(f'<span style="{weight}">{"step " * (index == 0)}{step:,}</span>')

    note, aside = "the model at earlier steps", ""
    track = f'<div style="flex:1;margin:0 7px;border-top:2px solid {palette.DIVIDER}"></div>'
    if usable:
        note = "drag to see the model at an earlier step"
        if view.replay is not None:
            note = f"the model at step {items[current][0]:,}"
        word = "Latest" if state.ended or view.in_file else "Live"
        aside = controls.toggle(word, "replay", None, on=view.replay is None)
        track = controls.slider("replay", "Replay", current, 0, len(items) - 1, 1, width=None)
    return (
        panel.heading("Replay", note, aside)
        + _slots(thumbnails, "")
        + f'<div style="display:flex;align-items:center;height:18px;'
        f"margin-left:calc({50 / _THUMBNAILS:.2f}% - 11px);"
        f'width:calc({100 * (len(chosen) - 1) / _THUMBNAILS:.2f}% + 22px)">{track}</div>'
        + _slots(labels, f"height:16px;text-align:center;{html.MONO};font-size:10px")
    )


def _slots(parts: list[str], style: str) -> str:
    boxes = "".join(f'<div style="width:{100 / _THUMBNAILS:.2f}%">{part}</div>' for part in parts)
    return f'<div style="display:flex;margin:0 -4px;white-space:nowrap;{style}">{boxes}</div>'

"""Where the parts of a sweep's view go."""

import numpy as np

from nbtensor.cluster.sweeps.results import SweepResults, Trial
from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import ViewOptions, comparison, controls, panel
from nbtensor.display.dashboard.axes import room_for
from nbtensor.display.dashboard.header import duration, progress_bar, top_row
from nbtensor.display.dashboard.state import metric_text
from nbtensor.display.sweep import effects, table
from nbtensor.display.sweep.state import PAGE, SweepState, TableOptions

_MOST_CURVES = 250
_MOST_ERRORS, _MOST_FOLDED = 3, 30
_EFFECTS_FROM = 10  # trials; with fewer, the table says it all


def pieces(state: SweepState, options: TableOptions, view: ViewOptions) -> list[str]:
    results = state.results
    live = view.live and view.heard
    with results.lock, np.errstate(all="ignore"):
        rows, ranked = state.rows(options), results.ranked()
        colours = state.colours(rows[options.page * PAGE :][:PAGE], options.picked, live=view.live)
        scored = ranked or results.scored()
        many = len(rows) >= _EFFECTS_FROM and results.varied and (scored or not _ended(results))
        grid = table.table(state, rows, colours, options, live=live)
        parts = [
            _header(results) + _control_row(state, ranked, view),
            _charts(state, rows, colours, options, view),
            panel.row(*effects.panels(state, scored, colours)) if many else "",
            panel.row(panel.cell(grid, name="trials")),
            _errors(state, options),
        ]
    return panel.card(parts, alarm=results.status == "failed")


def _ended(results: SweepResults) -> bool:
    return results.status != "running"


def _header(results: SweepResults) -> str:
    counts, total = results.counts(), len(results.trials)
    done = counts["finished"] + counts["diverged"] + counts["failed"]
    badges = []
    if results.status in ("stopped", "interrupted"):
        badges.append(html.badge(results.status, palette.GREY))
    badges += [html.alarm_badge(f"{counts[s]:,} {s}") for s in ("failed", "diverged") if counts[s]]
    place = "this process" if results.workers is None else numbers.count(results.workers, "worker")
    badges.append(html.badge(place))
    unit = f"of {numbers.count(total, 'trial')}" if done < total else "trial" + "s" * (total > 1)
    figures = [panel.figure(numbers.count(done), unit)]
    if counts["running"]:
        figures.append(panel.figure(numbers.count(counts["running"]), "running"))
    figures.append(panel.figure(*duration(results.seconds, rough=not _ended(results))))
    running = (t for t in results.trials if t.status == "running")
    share = done + sum(min(t.steps / t._total_steps, 1) for t in running if t._total_steps)
    bar = progress_bar(share / total, ended=_ended(results))
    return top_row("Sweep", badges, figures) + bar


def _control_row(state: SweepState, ranked: list[Trial], view: ViewOptions) -> str:
    results, parts = state.results, []
    if view.live and not _ended(results):
        parts.append(controls.button("Stop", "stop", enabled=view.heard and not results.stopping))
    if results.status in ("interrupted", "failed"):
        advice = "nbt.Sweep.recover() gives these results, and its resume() runs the rest."
        words = f"{results.fault or 'Interrupted.'} {advice}"
        parts.append(controls.words(words, alarm=results.fault is not None))
    elif ranked:
        best, (metric, maximize) = ranked[0], results.goal()
        word = ("Highest " if maximize else "Lowest ") + metric + " so far" * (not _ended(results))
        value = panel.figure(metric_text(metric, best.metrics[metric]))
        parts.append(
            f'<span style="{panel.CLIPPED}">{html.escape(word)} '
            f'<span style="margin:0 12px 0 4px">{value}'
            f"</span>{html.note(f'trial {best.number}')}"
            f'<span style="margin-left:12px">{html.code(state.label(best))}</span></span>'
        )
    elif _ended(results) or results.counts()["finished"]:
        parts.append(controls.words(results.why_no_best()[:500]))
    else:
        idle = results.workers == 0
        parts.append(controls.words("Waiting for a worker" if idle else "No trial has ended yet"))
    if not (view.live or _ended(results)):
        parts.append(controls.words("Running when this picture was drawn"))
    if view.silent:
        parts.append(controls.words("This front end has no buttons. Interrupt the cell to stop."))
    return controls.bar(*parts)


def _charts(
    state: SweepState,
    rows: list[Trial],
    colours: dict[int, str],
    options: TableOptions,
    view: ViewOptions,
) -> str:
    results = state.results
    drawn = [trial for trial in rows if trial._curves]
    recorded = dict.fromkeys(name for trial in drawn for name in trial._curves)
    if not recorded and (_ended(results) or results.counts()["finished"]):
        return ""
    wanted = ["loss", options.column.name if options.column else "", results.goal()[0], "val_loss"]
    names = list(dict.fromkeys([*filter(recorded.__contains__, wanted), *recorded]))[:2] or ["loss"]

    lines = []
    for trial in sorted(drawn, key=lambda trial: trial.number != options.picked):
        if colour := colours.get(trial.number):
            width = 3 if trial.number == options.picked else 1.75
            if options.picked not in (None, trial.number):
                colour = palette.translucent(colour, 0.35)
            label = f"{trial.number}: {state.label(trial)}"[:60]
            lines.append(comparison.RunLine(label, state.progress(trial), colour, width=width))
    rest = [trial for trial in results.trials if trial._curves and trial.number not in colours]
    crowd = [state.progress(trial) for trial in rest[:: -(-len(rest) // _MOST_CURVES) or 1]]
    some = f"{len(crowd):,} of " * (len(crowd) < len(rest))
    grey = panel.line_mark(palette.translucent(palette.GREY, 0.45))
    keys = [panel.key(grey, some + numbers.count(len(rest), "other"))] if rest else []

    last = max((trial.steps for trial in drawn), default=0)
    for trial in drawn:
        if trial.status == "running":  # the planned end, unless that would squash the curves
            total = trial._total_steps or 0
            near = trial.steps <= total <= 300 * max(last, 1)
            last = max(last, total if near else room_for(trial.steps))
    cells = [
        comparison.overlay_chart(
            name, lines, view, last_step=last, main=main, crowd=crowd, keys=keys * main
        )
        for name, main in zip(names, (True, False), strict=False)
    ]
    return panel.row(*(panel.cell(cell, "1 1 380px", "curves") for cell in cells))


def _errors(state: SweepState, options: TableOptions) -> str:
    """That of the trial that is picked; or else all, failures first, those alike together."""
    trials, groups = state.results.trials, dict[str, list[Trial]]()
    picked = None if options.picked is None else trials[options.picked]
    failures_first = sorted(trials, key=lambda trial: trial.status != "failed")
    for trial in [picked] if picked and picked.error else failures_first:
        if trial.error:
            groups.setdefault(trial.error, []).append(trial)
    lines: list[str] = []
    for error, alike in list(groups.items())[:_MOST_FOLDED]:
        who = numbers.listed([str(trial.number) for trial in alike], 6)
        text = error[:600] + "…" * (len(error) > 600)
        words = (
            f'<b style="color:{palette.ALARM}">Trial{"s" * (len(alike) > 1)} {who}</b>'
            f'<span style="margin-left:10px">{html.escape(text)}</span>'
        )
        if len(lines) < _MOST_ERRORS and (trace := alike[0].traceback):
            words = (
                f'<details{" open" * (alike[0] is picked)}><summary style="cursor:pointer">{words}'
                f"</summary>{table.listing(trace[-4000:])}</details>"
            )
        lines.append(f'<div style="margin:0 4px 4px">{words}</div>')
    if len(groups) > _MOST_FOLDED:
        lines.append(html.note(f"and {len(groups) - _MOST_FOLDED:,} more in to_dataframe()"))
    if len(groups) > _MOST_ERRORS:
        more = html.note(numbers.count(len(groups) - _MOST_ERRORS, "other error"))
        lines[_MOST_ERRORS:] = [
            f'<details style="margin:0 4px"><summary style="cursor:pointer">{more}</summary>'
            f"{''.join(lines[_MOST_ERRORS:])}</details>"
        ]
    return panel.row(panel.cell("".join(lines), name="errors")) if lines else ""

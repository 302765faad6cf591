"""The numbered findings of a run, and the trial of one of them on a copy."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import controls, panel
from nbtensor.display.dashboard.health import height_of, number_badge
from nbtensor.display.dashboard.state import DashboardState, Trial, ViewOptions
from nbtensor.training.monitor.readings import Finding, Reading

_ROOM, _CRAMPED = 340, 200


def _height(state: DashboardState) -> int:
    return max(height_of(state), _ROOM * state.began_with_findings)


def findings_panel(state: DashboardState, view: ViewOptions) -> str:
    height = _height(state)
    if not state.health.items:
        return panel.heading("Findings") + panel.message("Nothing was checked.", height)
    step, reading = state.health.items[state.health.index(view.replay)]
    rows = reading.rows or 0  # a step that takes no data is given one row
    note = f"at step {step:,}" + f", on {rows:,} rows" * (rows > 1)
    if not reading.findings:
        words = "None of the checks found a fault" + ("." if state.ended else " so far.")
        if state.ended and not any(one.findings for _, one in state.health.items):
            # No finding will need the room. Beside the layers it is still as high as they are.
            return panel.heading("Findings", note) + panel.message(words, None)
        return panel.heading("Findings", note) + panel.message(words, height)
    if len(reading.findings) > 1:
        note = f"{len(reading.findings)} {note.partition(',')[0]}; scroll for more"
    parts = [
        _finding(number, finding, reading, state, view)
        for number, finding in enumerate(reading.findings, 1)
    ]
    return (
        panel.heading("Findings", note)
        + f'<div style="height:{height}px;overflow-y:auto;line-height:17px">{"".join(parts)}</div>'
    )


def _finding(
    number: int, finding: Finding, reading: Reading, state: DashboardState, view: ViewOptions
) -> str:
    parts = [
        f"{number_badge(number)} <b>{html.escape(finding.title)}</b>",
        html.escape(finding.evidence),
        html.escape(finding.advice),
    ]
    is_repeated = any(f.code == finding.code for f in reading.findings[: number - 1])
    buttons = []
    may_try = view.live and state.may_try and not view.in_file
    if may_try and finding.remedy and not is_repeated:
        enabled = view.heard and state.trying is None
        buttons.append(controls.button("Try on a copy", "try", finding.kind, enabled=enabled))
    if view.live and finding.code and not is_repeated:
        buttons.append(controls.button("Copy code", "copy").replace(" ", " data-copy ", 1))
    if state.trying == finding.kind and not view.in_file:
        buttons.append(html.note("training…"))
    if buttons:
        # In a low panel they come first, or they would be out of sight.
        parts.insert(1 if _height(state) < _CRAMPED else len(parts), controls.group(*buttons))
    if state.trial_fault and state.trial_fault[0] == finding.kind:
        parts.append(html.note(state.trial_fault[1]))
    if state.trial and state.trial.kind == finding.kind:
        parts.append(_comparison(state.trial))
    if finding.code and not is_repeated:
        parts.append(
            f'<div class="nbt-snippet" style="padding:6px 8px;border-radius:6px;'
            f"background:{palette.BADGE};{html.MONO};font-size:10px;line-height:14px;"
            f'white-space:pre-wrap">{html.escape(finding.code)}</div>'
        )
    rule = f";padding-top:8px;border-top:1px solid {palette.DIVIDER}" * (number > 1)
    blocks = "".join(f'<div style="margin-bottom:6px">{part}</div>' for part in parts)
    return f'<div class="nbt-finding" style="margin-bottom:8px{rule}">{blocks}</div>'


def _comparison(trial: Trial) -> str:
    def line(name: str, *cells: str) -> str:
        boxes = "".join(f'<div style="width:27%;text-align:right">{cell}</div>' for cell in cells)
        return (
            f'<div style="display:flex;border-bottom:1px solid {palette.DIVIDER}">'
            f'<div style="width:46%;{panel.CLIPPED}">{name}</div>{boxes}</div>'
        )

    lines = [html.note(f"The trial with {trial.words} is drawn dotted.")]
    lines += [
        line(
            html.note(f"at step {trial.loss.last_step:,}"),
            html.note("this run"),
            html.note("trial"),
        )
    ]
    for name, *values in trial.figures:
        text = numbers.percent if name.endswith("accuracy") else numbers.number
        lines.append(line(html.escape(name), *(html.code(text(value)) for value in values)))
    return f'<div class="nbt-trial-figures">{"".join(lines)}</div>'

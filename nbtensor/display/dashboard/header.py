"""The top of the dashboard: what is being trained, how far it is, and the row that steers it."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import controls, panel
from nbtensor.display.dashboard.state import DashboardState, ViewOptions

_PACES: dict[float, str] = {0: "full speed", 5: "5 s", 15: "15 s", 60: "1 min", 300: "5 min"}


def header(state: DashboardState, view: ViewOptions) -> str:
    badges = [html.badge("earlier run", palette.GREY)] * view.moved + _badges(state)
    return top_row("Training", badges, _figures(state, view)) + _progress(state)


def top_row(title: str, badges: list[str], figures: list[str]) -> str:
    badges = [f'<b style="font-size:13px;margin-right:4px">{title}</b>', *badges]
    # The halves wrap by their fixed bases, never by their content, so the height holds still.
    half = "display:flex;flex-wrap:wrap;align-items:center;height:18px;overflow:hidden;min-width:0"
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:4px 12px;padding:8px 12px;white-space:nowrap">'
        f'<div style="{half};gap:6px;flex:1 1 380px">{"".join(badges)}</div>'
        f'<div class="nbt-progress" style="{half};column-gap:18px;flex:0 1 370px;'
        f'margin-left:auto;justify-content:flex-end">{"".join(figures)}</div></div>'
    )


def duration(seconds: float, *, rough: bool = False) -> tuple[str, str]:
    """A time and its unit."""
    for size, unit in ((3600, "h"), (60, "min")):
        if seconds >= 1.65 * size:
            return f"{seconds / size:,.1f}", unit
    if rough:
        return f"{max(seconds, 1):.0f}", "s"
    return (f"{seconds:.3g}", "s") if seconds >= 0.1 else (f"{1000 * seconds:.0f}", "ms")


def _badges(state: DashboardState) -> list[str]:
    badges = []
    if state.status in ("failed", "diverged"):
        badges.append(html.alarm_badge(state.status))
    if state.status in ("paused", "stopped", "interrupted"):
        badges.append(html.badge(state.status, palette.GREY))
    if state.compiling:
        badges.append(html.badge("compiling…", palette.GREY))
    if nans := sum(series.nans for series in state.series.values()):
        badges.append(html.alarm_badge(f"{nans:,} NaN"))
    if infinities := sum(series.infinities for series in state.series.values()):
        badges.append(html.alarm_badge(f"{infinities:,} inf"))
    if state.optimizer:
        name = html.badge(state.optimizer.partition("(")[0])  # its settings would fill the row
        badges.append(
            f'<span style="display:flex" title="{html.escape(state.optimizer)}">{name}</span>'
        )
    if state.device:
        badges.append(html.device_badge(state.device))
    if state.backend:
        badges.append(html.badge(state.backend))
    if state.parameters is not None:
        badges.append(html.badge(numbers.count(state.parameters, "parameter")))
    return badges


def _figures(state: DashboardState, view: ViewOptions) -> list[str]:
    total, speed = state.total_steps, state.speed
    unit = "step" if state.steps == 1 else "steps"
    if total is not None and state.steps < total:
        unit = f"of {numbers.count(total, 'step')}"
    figures = [panel.figure(numbers.count(state.steps), unit)]
    if speed and state.status != "paused":
        rate = f"{float(f'{speed:.3g}'):,.0f}" if speed >= 100 else numbers.number(speed)
        figures.append(panel.figure(rate, "steps/s"))
    # A picture or a file may outlive its run.
    is_moving = view.live and not view.in_file and state.status == "running"
    if is_moving and speed and total is not None and state.steps < total:
        time, unit = duration((total - state.steps) / speed, rough=True)
        figures.append(f'<span class="nbt-left">{panel.figure(time, f"{unit} left")}</span>')
    elif state.steps:
        figures.append(panel.figure(*duration(state.seconds, rough=state.status == "running")))
    return figures


def _progress(state: DashboardState) -> str:
    if state.total_steps:
        done = min(state.steps / state.total_steps, 1)
    else:
        done = state.status == "finished"
    return progress_bar(done, ended=state.ended)


def progress_bar(done: float, *, ended: bool) -> str:
    # A border with no colour takes that of the text, in either theme.
    opacity = 0.3 if ended else 0.8
    return (
        f'<div style="height:3px;background:{palette.DIVIDER}"><div class="nbt-bar" '
        f'style="width:{100 * done:.1f}%;border-top:3px solid;opacity:{opacity}"></div></div>'
    )


def control_row(state: DashboardState, view: ViewOptions) -> str:
    if state.ended:
        parts = [_ending(state)]
    elif view.in_file or not view.live:
        facts = [f"{state.status.title()} when this picture was drawn", _rate(state)]
        facts += [_advice(state)] * view.silent
        parts = [controls.words(" · ".join(filter(None, facts)))]
    elif view.silent:
        parts = [_buttons(state, False), controls.words(_advice(state))]
    else:
        parts = [_buttons(state, view.heard)]
        if state.lr is not None:
            parts.append(controls.learning_rate(state.lr, state.first_lr, view.heard))
        if state.total_steps:
            parts.append(_pace(state.pace or 0, view.heard))
        if state.steps and not _bad_values(state):
            parts.append(f'<span class="nbt-aside">{html.note("no NaN or inf so far")}</span>')
    return controls.bar(*parts)


def _buttons(state: DashboardState, enabled: bool) -> str:
    first = "resume" if state.status == "paused" else "pause"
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


def _advice(state: DashboardState) -> str:
    if state.background:
        return "This front end has no buttons. Use run.pause(), step(), resume(), stop() and set()."
    way = "Interrupt it to stop." if state.own_loop else "Pass background=True to steer the run."
    return f"This front end cannot reach a running cell. {way}"


def _ending(state: DashboardState) -> str:
    if state.fault:
        return controls.words(state.fault, alarm=True)
    facts = [f"{state.status.title()} after {numbers.count(state.steps, 'step')}", _rate(state)]
    if state.steps and not _bad_values(state):
        facts.append("no NaN or inf")
    return controls.words(" · ".join(filter(None, facts)))


def _rate(state: DashboardState) -> str:
    return "" if state.lr is None else f"learning rate {numbers.setting(state.lr)}"


def _bad_values(state: DashboardState) -> bool:
    return any(series.first_bad for series in state.series.values())

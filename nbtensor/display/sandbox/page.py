"""The whole playground: its controls, the network, the output, the loss and the code."""

from collections.abc import Iterable

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import Board, View, controls, curves, knobs, panel
from nbtensor.display.dashboard.header import top_row
from nbtensor.display.sandbox.network import network_panel
from nbtensor.display.sandbox.output import output_panel
from nbtensor.display.sandbox.sight import Choices, Sight

SPEEDS = {30: "slow", 300: "normal", 3000: "fast"}  # steps a second, at most
BATCHES = (1, 8, 32, 128, None)
NOISES = (0, 0.05, 0.1, 0.2, 0.4)
_LOW_HEIGHT = 150


def pieces(sight: Sight, choices: Choices, board: Board, view: View) -> list[str]:
    usable = view.live and view.heard
    middle = panel.row(
        panel.cell(network_panel(sight, choices, usable), "3 1 420px", "network"),
        panel.cell(output_panel(sight, choices, usable), "2 1 320px", "output"),
    )
    opening, code = panel.row("\0", panel.cell(_code(sight, view), "2 1 320px", "code")).split("\0")
    loss = panel.cell(curves.main_panel(board, view, "loss", _LOW_HEIGHT), "3 1 420px", "loss")
    rule = f'<div style="border-top:1px solid {palette.DIVIDER}"></div>'
    bars = rule + _playing(board, choices, view) + rule + _settings(sight, choices, view)
    return panel.card(
        [_header(sight, board), bars, middle, opening + loss, code], alarm=board.ended
    )


def _header(sight: Sight, board: Board) -> str:
    sizes = " → ".join(str(layer.values.shape[1]) for layer in sight.layers)
    badges = [html.alarm_badge("diverged")] if board.fault else []
    words = sight.problem, sizes, numbers.count(board.parameters or 0, "parameter")
    figures = [panel.figure(numbers.count(board.steps), "step" if board.steps == 1 else "steps")]
    return top_row("Playground", badges + [html.badge(word) for word in words], figures)


def _playing(board: Board, choices: Choices, view: View) -> str:
    lr, on = board.lr or 0.0, view.heard
    fault = controls.words(board.fault, alarm=True) if board.fault else ""
    if not view.live:
        hint = "Run the cell in JupyterLab to play. Elsewhere, display its .widget."
        return controls.bar(fault or controls.words(hint))
    word, do = ("Pause", "pause") if board.status == "running" else ("Play", "resume")
    buttons = knobs.group(
        knobs.button(word, do, kind="nbt-main", enabled=on and not fault),
        knobs.button("Step", "step", enabled=on and not fault),
        knobs.button("Reset", "reset", enabled=on),
    )
    speed = knobs.menu("speed", "Speed", SPEEDS, choices.speed, enabled=on)
    last = fault or knobs.group("<span>Speed</span>", speed)
    return controls.bar(buttons, controls.learning_rate(lr, 0.01, on), last)


def _settings(sight: Sight, choices: Choices, view: View) -> str:
    editable, built_in = sight.hidden is not None, sight.problem != "your data"
    batches = sorted({*BATCHES, sight.batch_size}, key=lambda size: size or float("inf"))
    menus: list[tuple[str, str, Iterable[object], object, bool]] = [
        ("Data", "problem", choices.problems or [sight.problem], sight.problem, True),
        ("Noise", "noise", sorted({*NOISES, choices.noise}), choices.noise, built_in),
        ("Activation", "activation", choices.activations, sight.activation, editable),
        ("Optimiser", "optimizer", choices.optimizers, sight.optimizer, True),
        ("Batch", "batch", batches, sight.batch_size, True),
    ]
    parts = []
    for name, do, options, chosen, applies in menus:
        texts = {option: "all" if option is None else str(option) for option in options}
        shown = html.badge(texts[chosen])
        if view.live:
            shown = knobs.menu(do, name, texts, chosen, enabled=view.heard)
        if applies:
            parts.append(knobs.group(f"<span>{name}</span>", shown))
    return controls.bar(*parts)


def _code(sight: Sight, view: View) -> str:
    copy = knobs.toggle("Copy", "copy", None, on=False).replace("<button", "<button data-copy")
    return (
        panel.heading("Code", "this set-up, for nbt.fit", copy if view.live else "")
        + f'<pre style="height:{_LOW_HEIGHT}px;box-sizing:border-box;margin:0;padding:6px 8px;'
        f"overflow:auto;border-radius:6px;background:{palette.ZERO};white-space:pre;{html.MONO};"
        f'font-size:10px;line-height:13px">{html.escape(sight.code)}</pre>'
    )

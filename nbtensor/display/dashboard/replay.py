"""The strip of earlier predictions, and the slider that moves through them."""

import numpy as np

from nbtensor.display import html, palette
from nbtensor.display.dashboard import knobs, panel
from nbtensor.display.dashboard.board import Board, View
from nbtensor.display.dashboard.pictures import THUMBNAIL_HEIGHT

_SLOTS = 9


def replay_panel(board: Board, view: View) -> str:
    items, usable = board.shots.items, view.live and view.heard
    current = board.shots.index(view.replay)
    chosen = np.linspace(0, len(items) - 1, min(len(items), _SLOTS)).round().astype(int).tolist()
    nearest = min(chosen, key=lambda index: abs(index - current))
    thumbnails, labels = [], []
    for index in chosen:
        step, shot = items[index]
        sends = f" {knobs.sends('replay', index)}" if usable else ""
        # A border with no colour takes that of the text.
        border = "1px solid" if index == nearest else f"1px solid {palette.DIVIDER}"
        thumbnails.append(
            f'<div class="nbt-thumbnail"{sends} style="height:{THUMBNAIL_HEIGHT}px;padding:2px;'
            f"margin:0 4px;border:{border};border-radius:6px;background:{palette.ZERO};"
            f'overflow:hidden">{shot.thumbnail}</div>'
        )
        weight = "font-weight:bold" if index == current else f"opacity:{palette.MUTED}"
        labels.append(f'<span style="{weight}">{"step " * (index == 0)}{step:,}</span>')

    note, aside = "the model at earlier steps", ""
    track = f'<div style="flex:1;margin:0 7px;border-top:2px solid {palette.DIVIDER}"></div>'
    if usable:
        note = "drag to see the model at an earlier step"
        if view.replay is not None:
            note = f"the model at step {items[current][0]:,}"
        word = "Latest" if board.ended else "Live"
        aside = knobs.toggle(word, "replay", None, on=view.replay is None)
        track = knobs.slider("replay", "Replay", current, 0, len(items) - 1, 1, width=None)
    return (
        panel.heading("Replay", note, aside)
        + _slots(thumbnails, "")
        + f'<div style="display:flex;align-items:center;height:18px;'
        f"margin-left:calc({50 / _SLOTS:.2f}% - 11px);"
        f'width:calc({100 * (len(chosen) - 1) / _SLOTS:.2f}% + 22px)">{track}</div>'
        + _slots(labels, f"height:16px;text-align:center;{html.MONO};font-size:10px")
    )


def _slots(parts: list[str], style: str) -> str:
    boxes = "".join(f'<div style="width:{100 / _SLOTS:.2f}%">{part}</div>' for part in parts)
    return f'<div style="display:flex;margin:0 -4px;white-space:nowrap;{style}">{boxes}</div>'

"""All that a saved HTML file needs to replay and zoom a run: see widgets/dashboard/file.js."""

import base64
import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nbtensor.display.dashboard.page import pieces
from nbtensor.display.dashboard.state import DashboardState, ViewOptions

_SEAM = re.compile(r"(?=<div|<img| data-curves)")  # most parts are the same in every frame


def archive(state: DashboardState, view: ViewOptions) -> dict[str, Any]:
    """A frame for each place of the sliders, as numbers of `texts`, and the curves in full."""
    view = replace(view, live=True, heard=True, in_file=True)
    texts: dict[str, int] = {}

    def frame(step: int | None) -> list[int]:
        parts = _SEAM.split("".join(pieces(state, replace(view, replay=step))))
        return [texts.setdefault(part, len(texts)) for part in parts]

    sliders = {
        name: [step for step, _ in snapshots.items[:-1]]  # the last place is the latest frame
        for name, snapshots in state.sliders().items()
    }
    steps = dict.fromkeys([None, *(step for places in sliders.values() for step in places)])
    frames = [[step, frame(step)] for step in steps]
    curves = []
    for name, (at, values) in state.records.items():
        count = state.series[name].count
        curves.append([name, _packed(np.diff(at[:count], prepend=0)), _packed(values[:count])])
    if state.trial and "trial" not in state.records:
        points = state.trial.loss.points()
        curves.append(["trial", _packed(np.diff(points.step, prepend=0)), _packed(points.mean)])
    return {"texts": list(texts), "frames": frames, "sliders": sliders, "curves": curves}


def _packed(values: ArrayLike) -> str:
    return base64.b64encode(np.asarray(values, "<f8").tobytes()).decode()

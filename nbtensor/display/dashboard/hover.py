"""The numbers behind a chart, for the script that shows them under the pointer."""

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor.display.dashboard import marks
from nbtensor.display.dashboard.board import is_share
from nbtensor.display.dashboard.series import Points, Series
from nbtensor.training.run import Change

_MOST_CHANGES = 50


class Curve(NamedTuple):
    label: str
    colour: str
    series: Series
    points: Points


def data(name: str, curves: list[Curve], changes: Sequence[Change] = ()) -> dict[str, str]:
    """Rows of (step, mean, low, high, bad) travel as bytes: JSON is slow, and has no NaN."""
    entries = []
    for label, colour, series, points in curves:
        table = np.column_stack([points.step, points.mean, points.low, points.high, points.bad])
        rows = base64.b64encode(table.astype("<f8").tobytes()).decode()
        entries.append([label, colour, is_share(name, series.low, series.high), rows])
    notes = [[change.step, marks.words(change)] for change in changes[-_MOST_CHANGES:]]
    return {"curves": json.dumps(entries), "notes": json.dumps(notes)}

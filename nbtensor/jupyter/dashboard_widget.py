"""The Python side of widgets/dashboard.js."""

from typing import Any

import traitlets

from nbtensor.jupyter import assets
from nbtensor.jupyter.view_widget import ViewWidget

PIECES = 9


class DashboardWidget(ViewWidget):
    """Shows the frames that a `Stage` draws.

    The frame is state and not a message, so a view that comes late still gets the latest one.
    Each piece of it is a trait, so only those that change are sent.
    """

    _esm = assets.module("dashboard.js")
    _css = assets.read("dashboard.css")

    route = traitlets.Dict().tag(sync=True)  # how to reach the kernel; when it changes, say hello
    rescue = traitlets.Dict().tag(sync=True)  # the picture, for a page that has lost the output
    piece0, piece1, piece2, piece3, piece4, piece5, piece6, piece7, piece8 = (
        traitlets.Unicode().tag(sync=True) for _ in range(PIECES)
    )

    def __init__(self, pieces: list[str], **traits: Any) -> None:
        super().__init__(**_named(pieces), **traits)

    @property
    def markup(self) -> str:
        return "".join(getattr(self, name) for name in _named([]))

    def show(self, pieces: list[str]) -> None:
        with self.hold_sync():
            for name, piece in _named(pieces).items():
                setattr(self, name, piece)


def _named(pieces: list[str]) -> dict[str, str]:
    padded = pieces + [""] * (PIECES - len(pieces))
    return dict(zip((f"piece{number}" for number in range(PIECES)), padded, strict=True))

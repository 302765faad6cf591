"""The model's predictions at one step, drawn when they are first wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from nbtensor.display.dashboard import panel, pictures


@dataclass(eq=False)
class Shot:
    """Its functions hold a small summary, and never the model or all of its outputs."""

    draw_panel: Callable[[], str]
    draw_thumbnail: Callable[[], str] = str
    draw_mistakes: Callable[[], str] | None = None

    @cached_property
    def panel(self) -> str:
        return self.draw_panel()

    @cached_property
    def thumbnail(self) -> str:
        return self.draw_thumbnail()

    @cached_property
    def mistakes(self) -> str | None:
        return self.draw_mistakes() if self.draw_mistakes else None


def excuse(text: str) -> Shot:
    """Words in place of predictions."""
    return Shot(lambda: panel.heading("Prediction") + panel.message(text))


def of_picture(png: bytes) -> Shot:
    """The user's own drawing."""
    return Shot(
        lambda: panel.heading("Prediction") + pictures.fitted(png, panel.CHART_HEIGHT),
        lambda: pictures.fitted(pictures.shrunk(png), pictures.THUMBNAIL_HEIGHT),
    )

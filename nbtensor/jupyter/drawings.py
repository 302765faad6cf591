"""The user's own matplotlib drawing, as the prediction panel."""

import inspect
import io
import sys
from collections.abc import Callable
from typing import Any

from nbtensor.display.dashboard import pictures, shots

_INCHES = 4.4, 2.6
_PIXELS_HIGH = 424  # twice the panel's, for fine screens


def figure_of(value: object) -> Any:
    """The matplotlib figure that `value` is, or that holds it as axes; otherwise None."""
    module = sys.modules.get("matplotlib.figure")
    figure = getattr(value, "figure", None)
    return figure if module and isinstance(figure, module.Figure) else None


def release(figure: Any) -> None:
    """Take a figure from pyplot, which would otherwise show it again under the cell."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)


def shot(drawing: Any) -> shots.Shot:
    """From a figure, a function of axes to draw on, or a function that returns a figure."""
    figure = figure_of(drawing) or _call(drawing)
    release(figure)
    file = io.BytesIO()
    dpi = _PIXELS_HIGH / figure.get_figheight()
    figure.savefig(file, format="png", dpi=dpi, pil_kwargs={"compress_level": 0})
    return shots.of_picture(pictures.compact(file.getvalue()))


def _call(draw: Callable[..., Any]) -> Any:
    from matplotlib.figure import Figure

    if not inspect.signature(draw).parameters:
        if (figure := figure_of(result := draw())) is None:
            raise TypeError(
                f"The function for the predictions returned {result!r:.60}. Return a matplotlib "
                "figure, or take one argument: the axes to draw on."
            )
        return figure
    own = Figure(_INCHES, layout="constrained")
    return figure_of(draw(own.add_subplot())) or own

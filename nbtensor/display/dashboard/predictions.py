"""What the model says about a sample of the data, in the panel that suits that data."""

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from nbtensor.display import numbers
from nbtensor.display.dashboard import confusion, panel, regression

Kind = Literal["curve", "confusion", "scatter"]


@dataclass(frozen=True, eq=False)
class Predictions:
    """`outputs` is None if the model could not be run this time."""

    kind: Kind
    inputs: NDArray[Any]
    targets: NDArray[Any]
    outputs: NDArray[Any] | None
    held_out: bool
    total: int  # rows in the data that the sample was drawn from


def choose_kind(inputs: NDArray[Any], targets: NDArray[Any], outputs: NDArray[Any]) -> Kind | None:
    """None if the outputs cannot be set against the targets."""
    if not targets.size or not outputs.ndim or targets.dtype.kind not in "biuf":
        return None
    if confusion.suits(targets, outputs):
        return "confusion"
    if outputs.size != targets.size:
        return None
    return "curve" if inputs.size == targets.size == len(targets) else "scatter"


def prediction_panel(predictions: Predictions) -> str:
    inputs, targets, outputs = predictions.inputs, predictions.targets, predictions.outputs
    if outputs is None:
        return panel.heading("Prediction") + panel.message("The model could not be run.")
    source = _source(predictions)
    if predictions.kind == "confusion":
        return confusion.matrix_panel(targets, outputs, source)
    if predictions.kind == "curve":
        return regression.curve_panel(inputs, targets, outputs, source)
    return regression.scatter_panel(targets, outputs, source)


def _source(predictions: Predictions) -> str:
    noun = "validation row" if predictions.held_out else "training row"
    rows, whole = len(predictions.targets), numbers.count(predictions.total, noun)
    return whole if rows == predictions.total else f"{rows:,} of {whole}"

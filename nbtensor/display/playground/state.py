"""All that the playground shows, apart from the loss."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nbtensor.display.dashboard.predictions import Prediction
from nbtensor.display.dashboard.regions import Plane


class LayerValues(NamedTuple):
    values: NDArray[Any]  # (points of the grid, neurons)
    weights: NDArray[Any] | None  # (neurons, neurons of the layer before), if they are known


@dataclass
class Choices:
    """What the menus offer, and the settings that are not the model's."""

    problems: list[str]
    activations: list[str]
    optimizers: list[str]
    noise: float
    speed: int = 300  # steps a second
    brush: int = 0  # the class of the next point that is added
    neuron: tuple[int, int] | None = None  # its layer and its place, if one is shown large


@dataclass(frozen=True, eq=False)
class PlaygroundState:
    problem: str
    labels: list[str]  # of the classes; empty for values
    plane: Plane
    points: NDArray[Any]  # the training samples on the plane, or on the line
    targets: NDArray[Any]
    outputs: NDArray[Any]
    added: int  # how many of the last points were added by hand
    layers: list[LayerValues]  # from the inputs to the outputs
    summary: Prediction | None  # in place of the plane, for more than two features
    hidden: tuple[int, ...] | None  # None if the layers cannot be edited
    activation: str
    optimizer: str
    batch_size: int | None
    code: str

    @property
    def on_line(self) -> bool:
        return bool(self.points.shape[1] == 1)

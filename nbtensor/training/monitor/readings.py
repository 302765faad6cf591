"""What is known of a model at one step, and what is concluded from it, as plain records."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

BINS = 20
GRADIENT_RANGE = 1e-8, 1e2  # of the bins, which are even on a log scale
_LEVELS = 0.1, 0.25, 0.5, 0.75, 0.9
_STEPS = np.arange(BINS + 1) / BINS
_MOST_VALUES = 4096


@dataclass(frozen=True)
class Distribution:
    """Of the finite ones among up to 4,096 evenly spaced values.

    Attributes:
        quantiles: At 10%, 25%, 50%, 75% and 90%.
        shares: The share of the values in each bin. The outer bins take in what lies beyond.
        edges: Of the bins.
    """

    mean: float
    std: float
    quantiles: tuple[float, ...]
    shares: tuple[float, ...] = field(repr=False)
    edges: tuple[float, ...] = field(repr=False)


def spaced(values: Any) -> Any:
    """Some values of an array of any library. The stride favours no unit or channel."""
    flat = values.reshape(-1)
    stride = -(-len(flat) // _MOST_VALUES) or 1
    while math.gcd(stride, len(flat) or 1) > 1:
        stride += 1
    return flat[::stride]


def distribution(
    values: NDArray[Any], ends: tuple[float, float] | None = None, *, log: bool = False
) -> Distribution | None:
    values = np.sort(spaced(values).real).astype(np.float64)
    if len(values) and not math.isfinite(values[0] - values[-1]):  # NaN is sorted last
        values = values[np.isfinite(values)]
    if not (count := len(values)):
        return None
    low, high = ends or (values[0], values[-1])
    edges = low * (high / low) ** _STEPS if log else low + ((high - low) or 1) * _STEPS
    below = [0, *values.searchsorted(edges[1:-1]).tolist(), count]
    mean = float(values.sum()) / count
    deviations = values - mean
    return Distribution(
        mean,
        math.sqrt(deviations @ deviations / count),
        tuple(float(values[round(level * (count - 1))]) for level in _LEVELS),
        tuple((stop - start) / count for start, stop in pairwise(below)),
        tuple(edges.tolist()),
    )


@dataclass(frozen=True)
class LayerHealth:
    """How one layer with weights is learning at one step. A number may be NaN or infinite."""

    name: str  # its path in the model, such as "0" or "encoder.conv1"
    kind: str  # such as "Linear"
    gradient: float  # the root mean square of its gradient
    update: float | None  # the size of the next update over that of the weights; None if they are 0
    idle: float | None = None  # the share of its units that are dead, or of its values saturated
    idle_kind: Literal["dead", "saturated"] | None = None
    activation: str | None = None  # the function that follows it, such as "tanh"
    activations: Distribution | None = None  # after that function, or else of its own output
    gradients: Distribution | None = None  # of the sizes of its gradient's elements
    stuck: tuple[float, float] | None = None  # the shares at the low and the high end
    shape: tuple[int, ...] = ()  # of its largest parameter
    weight_std: float = math.nan  # of that parameter
    step: int = 0


class Guess(NamedTuple):
    """The class that is predicted most often."""

    label: int
    predicted: float  # the share of the rows
    actual: float
    rows: int = 0  # if they are not those of its reading


@dataclass(frozen=True)
class Remedy:
    """A change that needs no judgement, and so can be tried on a copy."""

    action: Literal["rate", "weights", "inputs", "softmax"]
    words: str  # such as "lr=0.01"
    value: Any = None  # the factor on the rate, or the activation that the weights are to suit


@dataclass(frozen=True)
class Finding:
    """One reason why a run learns badly.

    Attributes:
        kind: Such as "saturation" or "rate_too_high".
        layer: The path of the layer where it shows most, or None if it is of the whole run.
        step: Where it was first seen.
        title, evidence, advice: The three parts of `message`.
        code: The change as Python, or "".
    """

    kind: str
    layer: str | None
    step: int
    title: str
    evidence: str
    advice: str
    code: str = ""
    remedy: Remedy | None = None

    @property
    def message(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"

    def __repr__(self) -> str:
        return f"Finding({self.kind!r}, layer={self.layer!r}, step={self.step}: {self.title})"


@dataclass(frozen=True)
class Reading:
    """The model at one step. What could not be seen is None."""

    layers: tuple[LayerHealth, ...]
    step: int = 0
    rows: int | None = None
    loss: float | None = None
    constant_loss: float | None = None  # of the best answer that ignores the inputs
    chance: float | None = None  # for classes, the loss of giving all the same probability
    guess: Guess | None = None
    twice: str | None = None  # "softmax" or "sigmoid", if it is applied to its own result
    ends_in_softmax: bool = False
    unreached: tuple[str, ...] = ()  # parameters that are to be trained, and got no gradient
    largest_input: float | None = None  # that the first layer gets
    findings: tuple[Finding, ...] = ()  # as of this step, if it was shown


def by_layer(readings: list[Reading]) -> dict[str, list[LayerHealth]]:
    found: dict[str, list[LayerHealth]] = {}
    for reading in readings:
        for layer in reading.layers:
            found.setdefault(layer.name, []).append(layer)
    return found

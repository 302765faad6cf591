"""What the model says about a sample of the data, in the panel that suits that data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import numbers
from nbtensor.display.dashboard import classification, panel, pictures, regions, regression, samples
from nbtensor.training.evaluation import class_predictions
from nbtensor.training.evaluation.comparison import Compare, Comparison

PanelKind = Literal["curve", "regions", "map", "confusion", "scatter", "reconstruction"]
Predict = Callable[[NDArray[Any]], NDArray[Any]]

_MOST_ROWS, _LEAST_ROWS = 1000, 100
_ELEMENTS = 200_000  # of input, in one snapshot


@dataclass(eq=False)
class Prediction:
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


def placeholder(text: str) -> Prediction:
    """Words in place of predictions."""
    return Prediction(lambda: panel.heading("Prediction") + panel.message(text))


def of_picture(png: bytes) -> Prediction:
    """The user's own drawing."""
    return Prediction(
        lambda: panel.heading("Prediction") + pictures.fitted(png, panel.CHART_HEIGHT),
        lambda: pictures.fitted(pictures.shrunk(png), pictures.THUMBNAIL_HEIGHT),
    )


def sample_rows(count: int, row_size: int) -> NDArray[Any]:
    """Which of `count` rows to show. Large rows cost more, so fewer are taken."""
    most = min(max(_ELEMENTS // max(row_size, 1), _LEAST_ROWS), _MOST_ROWS)
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def _classified(comparison: Comparison | None) -> class_predictions.ClassPredictions | None:
    """None unless the targets are classes. Fractions are that only under a loss for classes."""
    if comparison is None or not (ways := class_predictions.thresholds(comparison)):
        return None
    if not comparison.of_classes and (comparison.targets % 1).any():
        return None
    return class_predictions.classify(comparison, ways[0])


def choose_kind(
    inputs: NDArray[Any],
    targets: NDArray[Any],
    outputs: NDArray[Any],
    compare: Compare = Comparison,
    *,
    anywhere: bool = False,
) -> PanelKind | None:
    """None if the outputs cannot be set against the targets.

    `anywhere` says that the model can also be asked about points that are not in the data.
    """
    if not targets.size or not outputs.ndim or targets.dtype.kind not in "biuf":
        return None
    if samples.is_reconstruction(inputs, targets, outputs):
        return "reconstruction"
    plane = anywhere and inputs.shape[1:] == (2,) and inputs.dtype.kind == "f"
    plane = plane and outputs.ndim <= 2
    if classified := _classified(compare(outputs, targets)):
        one_a_row = len(classified.all_scores) == len(classified.actual) == len(inputs)
        few = classified.classes <= len(pictures.HUES)
        return "regions" if plane and one_a_row and few else "confusion"
    if outputs.size != targets.size:
        return None
    if targets.size == len(targets) and (plane or inputs.size == len(targets)):
        return "map" if plane else "curve"
    return "scatter"


class PredictionPlotter:
    """A sample of the data. `rows` are its numbers among `total` rows, which `noun` names."""

    def __init__(
        self,
        inputs: NDArray[Any],
        targets: NDArray[Any],
        *,
        rows: NDArray[Any] | None = None,
        total: int | None = None,
        noun: str = "row",
        compare: Compare = Comparison,
        classes: Sequence[str] = (),
    ) -> None:
        self._names = classes
        self.inputs, self.targets, self._compare = inputs, targets, compare
        self._rows = np.arange(len(targets)) if rows is None else rows
        whole = numbers.count(total or len(targets), noun)
        self._source = whole if total in (None, len(targets)) else f"{len(targets):,} of {whole}"
        self._kind: PanelKind | None = None

    def plot(self, model: Predict | NDArray[Any]) -> Prediction | None:
        """Ask the model, or take its outputs for these inputs. None if no panel suits them."""
        inputs, targets, source = self.inputs, self.targets, self._source
        with np.errstate(all="ignore"):  # the panel marks a NaN; a warning would move it down
            outputs = np.asarray(model(inputs)) if callable(model) else model
            kind = self._kind or choose_kind(
                inputs, targets, outputs, self._compare, anywhere=callable(model)
            )
            self._kind = kind
            if kind == "curve":
                return Prediction(
                    partial(regression.curve_panel, inputs, targets, outputs, source),
                    partial(regression.curve_thumbnail, inputs, targets, outputs),
                )
            if kind == "scatter":
                found = self._compare(outputs, targets)
                counted = targets != (
                    np.nan if not found or found.padding is None else found.padding
                )
                pairs = regression.pair_up(
                    targets[counted], outputs.reshape(targets.shape)[counted]
                )
                return Prediction(
                    partial(regression.scatter_panel, pairs, source),
                    partial(regression.scatter_thumbnail, pairs),
                )
            if kind == "reconstruction":
                return self._reconstructions(outputs)
            if kind == "confusion":
                return self._classes(self._classified(outputs))
            if kind is None or not callable(model):
                return None
            everywhere = np.asarray(model(self._grid))
            return (self._map if kind == "map" else self._regions)(outputs, everywhere)

    def _reconstructions(self, outputs: NDArray[Any]) -> Prediction:
        if (found := self._compare(outputs, self.targets)) and found.form == "logits":
            outputs = 0.5 + 0.5 * np.tanh(outputs / 2)
        rows = samples.reconstructions(self.inputs, self.targets, outputs)
        error = np.abs(outputs.reshape(self.targets.shape) - self.targets).mean()
        score = panel.figure(numbers.number(float(error)), "mean error")
        return Prediction(
            partial(samples.reconstruction_panel, rows, self._source, score),
            partial(samples.reconstruction_thumbnail, rows),
        )

    def _classified(self, outputs: NDArray[Any]) -> class_predictions.ClassPredictions:
        classified = _classified(self._compare(outputs, self.targets))
        assert classified  # as the targets have not changed
        return classified

    def _classes(self, classified: class_predictions.ClassPredictions) -> Prediction:
        counts, draw_mistakes = classification.tally(classified), None
        if len(classified.all_scores) == len(self.inputs):  # one class a sample, and not a sequence
            found, count = classification.worst_mistakes(classified)
            data = self._rows, self._images, self._names
            draw_mistakes = partial(
                classification.mistakes_panel, found, count, *data, counts.undecided
            )
        return Prediction(
            partial(classification.matrix_panel, counts, self._source, self._names),
            partial(classification.matrix_thumbnail, counts),
            draw_mistakes,
        )

    def _regions(self, outputs: NDArray[Any], everywhere: NDArray[Any]) -> Prediction:
        classified = self._classified(outputs)
        on_grid = self._compare(everywhere, self.targets[:1].repeat(len(everywhere), axis=0))
        assert on_grid
        chances = class_predictions.probabilities(on_grid.scores, classified.threshold).astype(
            np.float32
        )
        aside = classification.tally(classified).score()
        points = self.inputs, classified.actual, classified.predicted != classified.actual
        return Prediction(
            partial(
                regions.class_panel, self._plane, chances, *points, self._source, aside, self._names
            ),
            lambda: pictures.thumbnail(regions.class_png(chances, enlarge=False), "The regions"),
        )

    def _map(self, outputs: NDArray[Any], everywhere: NDArray[Any]) -> Prediction:
        aside = regression.pair_up(self.targets, outputs).score()
        points, scale = (self.inputs, self.targets), regions.Scale.of(self.targets)
        return Prediction(
            partial(regions.value_panel, self._plane, everywhere, *points, self._source, aside),
            lambda: pictures.thumbnail(scale.png(everywhere, enlarge=False), "The map"),
        )

    @cached_property
    def _plane(self) -> regions.Plane:
        return regions.Plane.around(self.inputs)

    @cached_property
    def _grid(self) -> NDArray[Any]:
        return self._plane.grid().astype(self.inputs.dtype)

    @cached_property
    def _images(self) -> NDArray[Any] | None:
        return classification.as_images(self.inputs)

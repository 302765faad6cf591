"""The metrics that `fit` knows by name. They keep running totals, so batching cannot sway them."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import DataError, ShapeError
from nbtensor.training.evaluation.class_predictions import (
    ClassPredictions,
    Threshold,
    classify,
    thresholds,
)
from nbtensor.training.evaluation.comparison import Comparison, Loss, compare

Metric = Callable[[Any, Tensor], Any]

MOST_BYTES = 256 << 20  # that are kept for a metric which needs all the outputs at once

_OF_CLASSES = ("accuracy", "auc", "f1", "precision", "recall")
_OF_VALUES = ("mae", "mse", "r2", "rmse")
_HIGHER = (*_OF_CLASSES, "r2")
_LOWER = ("loss", "mae", "mse", "rmse")


def higher_is_better(name: str) -> bool | None:
    """For "loss" or a built-in metric, with or without "val_". None for any other name."""
    name = name.removeprefix("val_")
    return True if name in _HIGHER else False if name in _LOWER else None


def named_metrics(metrics: Any) -> dict[str, Metric | str]:
    """From names and functions, or from a dict of them."""
    given = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ()
    found: dict[str, Metric | str] = {}
    for name, metric in given.items() if isinstance(given, dict) else ((None, m) for m in given):
        if not callable(metric) and metric not in (known := [*_OF_CLASSES, *_OF_VALUES]):
            raise ValueError(
                f"There is no metric {metric!r}. Choose from {known}, or pass a function of "
                "(prediction, target)."
            )
        if name is None and callable(metric):
            name = getattr(metric, "__name__", type(metric).__name__)
        elif name is None:
            name = metric
        if name in (*found, "loss", "step", "lr") or str(name).startswith("val_"):
            raise ValueError(
                f"The name {name!r} is taken, so a metric cannot have it. Name the metrics "
                "yourself, as in metrics={'error': function}."
            )
        found[str(name)] = metric
    return found


class BuiltInMetrics:
    """Some of them, on the batches of one evaluation."""

    def __init__(self, names: Collection[str], loss: Loss) -> None:
        self._loss, self._ranks = loss, "auc" in names
        self._of_classes = next((name for name in names if name in _OF_CLASSES), None)
        self._of_values = next((name for name in names if name in _OF_VALUES), None)
        # Only all the targets can tell, say, one label from many. Until then each way is counted.
        self._counts: dict[Threshold, _Counts] | None = None
        self._errors = _Errors()

    def add(self, output: Any, target: Tensor) -> None:
        if not (name := self._of_classes or self._of_values):
            return
        comparison = compare(self._loss, output, target)
        if comparison is None or (self._of_values and not isinstance(output, Tensor)):
            raise DataError(
                f"{self._of_values or name}: the model returns a {type(output).__name__}, and it "
                "is unclear which part to measure. Pass a function of (prediction, target)."
            )
        if self._of_classes:
            self._add_classes(comparison)
        if self._of_values:
            values, targets = output.numpy(), target.numpy()
            if values.squeeze().shape != targets.squeeze().shape:
                raise ShapeError(
                    f"{self._of_values}: the prediction has shape {values.shape} but the target "
                    f"has shape {targets.shape}. It needs one prediction for each target."
                )
            self._errors.add(values.reshape(targets.shape), targets, comparison.padding)

    def _add_classes(self, comparison: Comparison) -> None:
        allowed = thresholds(comparison)
        if self._counts is None:
            self._counts = {threshold: _Counts(self._ranks) for threshold in allowed}
        self._counts = {way: counts for way, counts in self._counts.items() if way in allowed}
        if not self._counts:
            scores, targets = comparison.scores, comparison.targets
            error = DataError if scores.size % max(targets.size, 1) == 0 else ShapeError
            raise error(
                f"{self._of_classes}: the scores have shape {scores.shape}, and the targets have "
                f"shape {targets.shape} and run from {targets.min()} to {targets.max()}. It needs "
                "a class number for each row of scores, or a 0 or 1 for each score. For "
                "quantities, use 'mae', 'rmse' or 'r2'."
            )
        for threshold, counts in self._counts.items():
            counts.add(classify(comparison, threshold))

    def value(self, name: str) -> float:
        if name in _OF_VALUES:
            return self._errors.value(name)
        assert self._counts
        return next(iter(self._counts.values())).value(name)


class _Counts:
    """For each class: how often it was there, was predicted, and both."""

    def __init__(self, ranks: bool) -> None:
        self._table = np.zeros((3, 0), np.int64)
        self._ranked: list[tuple[NDArray[Any], NDArray[Any]]] | None = [] if ranks else None
        self._bytes = 0

    def add(self, predictions: ClassPredictions) -> None:
        actual, predicted, classes = predictions.actual, predictions.predicted, predictions.classes
        rows = actual, predicted[predicted >= 0], actual[actual == predicted]
        table = np.stack([np.bincount(row, minlength=classes) for row in rows])
        width = max(classes, self._table.shape[1])
        self._table = _widened(self._table, width) + _widened(table, width)
        if self._ranked is None:
            return
        if classes > 2:
            scores = predictions.probabilities
        else:  # as probabilities, the surest answers would tie
            scores = predictions.all_scores[predictions.places].astype(np.float64)
            scores = np.diff(scores) if predictions.threshold is None else scores
        self._ranked.append((scores, actual))
        self._bytes += scores.nbytes
        if self._bytes > MOST_BYTES:
            raise DataError(
                f"auc must rank all the scores, and they take more than {MOST_BYTES >> 20} MB. "
                "Validate on fewer rows, or use 'f1' or 'accuracy'."
            )

    def value(self, name: str) -> float:
        actual, predicted, hits = self._table
        if not actual.sum():
            return math.nan
        if name == "accuracy":
            return float(hits.sum() / actual.sum())
        if name == "auc":
            assert self._ranked
            scores, labels = map(np.concatenate, zip(*self._ranked, strict=True))
            if len(actual) == 2:
                return _area(scores[:, 0], labels == 1)
            return float(np.mean([_area(scores[:, c], labels == c) for c in actual.nonzero()[0]]))
        cases = {"precision": predicted, "recall": actual, "f1": (actual + predicted) / 2}[name]
        each = hits / np.where(cases, cases, 1)
        return float(each[1] if len(each) == 2 else each[actual + predicted > 0].mean())


def _area(scores: NDArray[Any], positive: NDArray[Any]) -> float:
    """The share of pairs in which the positive outscores the negative. A tie is half a pair."""
    yes, no = np.sort(scores[positive]), np.sort(scores[~positive])
    if not len(yes) or not len(no) or np.isnan(scores).any():
        return math.nan
    halves = np.searchsorted(no, yes, "left").sum() + np.searchsorted(no, yes, "right").sum()
    return float(halves / (2 * len(yes) * len(no)))


class _Errors:
    """For each column of the targets: sums of the errors, and of the targets less one of them."""

    def __init__(self) -> None:
        self._sums = np.zeros((5, 0))
        self._origins = np.zeros(0)  # the squares of years or prices would drown their variance
        self._ragged = self._gaps = False  # rows differ in length; padding is not only at the end

    def add(self, values: NDArray[Any], targets: NDArray[Any], padding: float | None) -> None:
        shape = -1, targets.shape[-1] if targets.ndim > 1 else 1
        counted = targets.reshape(shape) != (np.nan if padding is None else padding)
        values, targets = (x.reshape(shape).astype(np.float64) for x in (values, targets))
        here = targets.shape[1]
        width = max(here, len(self._origins))
        self._ragged |= len(self._origins) not in (0, here)
        self._gaps |= bool((counted[:, 1:] > counted[:, :-1]).any())
        self._sums, self._origins = _widened(self._sums, width), _widened(self._origins, width)
        firsts = targets[counted.argmax(axis=0), np.arange(here)]
        np.copyto(self._origins[:here], firsts, where=self._sums[0, :here] == 0)
        errors = np.where(counted, values - targets, 0)
        offsets = np.where(counted, targets - self._origins[:here], 0)
        terms = counted, np.abs(errors), errors**2, offsets, offsets**2
        self._sums[:, :here] += [term.sum(axis=0) for term in terms]

    def value(self, name: str) -> float:
        used = self._sums[0] > 0
        count, absolute, squared, offset, squared_offset = self._sums[:, used]
        if not used.any():
            return math.nan
        if name != "r2":
            mean = float((absolute if name == "mae" else squared).sum() / count.sum())
            return math.sqrt(mean) if name == "rmse" else mean
        spread = squared_offset - offset**2 / count
        if self._ragged or (count.min() < count.max() and not self._gaps):
            # The columns are the steps of sequences, not quantities of their own.
            means = self._origins[used] + offset / count
            between = count * (means - np.average(means, weights=count)) ** 2
            spread, squared = (spread + between).sum(keepdims=True), squared.sum(keepdims=True)
        unexplained = np.where(
            spread > 0, squared / np.where(spread > 0, spread, 1), np.sign(squared)
        )
        return float(1 - unexplained.mean())


def _widened(x: NDArray[Any], width: int) -> NDArray[Any]:
    extra = width - x.shape[-1]
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x

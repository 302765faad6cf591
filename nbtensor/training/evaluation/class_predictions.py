"""Reading a model's scores as classes. Metrics and views alike go by this."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.training.evaluation.comparison import Comparison

Threshold = float | None  # over which a score means yes; None if the highest score wins


@dataclass(frozen=True, eq=False)
class Verdicts:
    """One entry for each decision that counts. `predicted` is -1 where its scores hold a NaN."""

    actual: NDArray[Any]
    predicted: NDArray[Any]
    places: NDArray[Any]  # among all the decisions, with those on padding
    all_scores: NDArray[Any]  # a row for each of those
    threshold: Threshold

    @property
    def classes(self) -> int:
        return max(int(self.all_scores.shape[1]), 2)

    @property
    def right(self) -> float:
        return float((self.actual == self.predicted).mean()) if len(self.actual) else np.nan

    @cached_property
    def chances(self) -> NDArray[Any]:
        return probabilities(self.all_scores[self.places], self.threshold)


def thresholds(comparison: Comparison) -> list[Threshold]:
    """The ways to read the scores that these targets allow, the best first. None if no classes."""
    scores, targets, form = comparison.scores, comparison.targets, comparison.form
    if targets.dtype.kind not in "biuf" or not scores.ndim:
        return []
    counted, width = _counted(comparison), _width(scores)
    labels = targets[counted]
    if _is_numbered(comparison):
        return [None] if ((labels < width) & (labels % 1 == 0)).all() else []
    if form == "softmax":
        return [None]
    if targets.size != scores.size:
        return []
    if not ((labels >= 0) & (labels <= 1)).all():
        return [0.0] if np.isin(labels, (-1, 1)).all() else []
    found: list[Threshold] = []
    if width > 1 and targets.shape == scores.shape:
        rows = counted.any(axis=-1)
        if counted[rows].all() and (np.abs(targets[rows].sum(axis=-1) - 1) < 1e-3).all():
            found.append(None)
    logits = form == "logits" or (form is None and bool(((scores < 0) | (scores > 1)).any()))
    return [*found, 0.0] if logits else [*found, 0.5, 0.0]


def judge(comparison: Comparison, threshold: Threshold) -> Verdicts:
    scores, targets, counted = comparison.scores, comparison.targets, _counted(comparison)
    if threshold is not None:
        scores, actual = scores.reshape(-1, 1), targets > 0.5
        predicted, best = scores[:, 0] > threshold, scores[:, 0]
    else:
        scores, actual = scores.reshape(-1, _width(scores)), targets
        predicted = scores.argmax(axis=1)  # it takes a NaN for the highest
        best = scores[np.arange(len(scores)), predicted]
        if not _is_numbered(comparison):
            actual, counted = targets.argmax(axis=-1), (counted & (targets != 0)).any(axis=-1)
    places = np.flatnonzero(counted)
    predicted = np.where(np.isnan(best), -1, predicted)[places]
    actual = actual.reshape(-1)[places].astype(np.int64)
    return Verdicts(actual, predicted, places, scores, threshold)


def probabilities(scores: NDArray[Any], threshold: Threshold) -> NDArray[Any]:
    """A row for each decision and a column for each class."""
    scores = scores.reshape(-1, _width(scores) if threshold is None else 1).astype(np.float64)
    if threshold is not None:
        yes = scores.clip(0, 1) if threshold else 0.5 + 0.5 * np.tanh(scores / 2)
        return np.hstack([1 - yes, yes])
    if (scores >= 0).all() and (np.abs(scores.sum(axis=1) - 1) < 1e-3).all():
        return scores
    scores = np.ascontiguousarray(scores.T).clip(-1e300, 1e300)  # short rows reduce slowly
    powers = np.exp(scores - scores.max(axis=0))
    return (powers / powers.sum(axis=0)).T


def _width(scores: NDArray[Any]) -> int:
    return int(scores.shape[-1]) if scores.ndim > 1 else 1


def _is_numbered(comparison: Comparison) -> bool:
    """Whether there is one target, a class number, for each row of several scores."""
    width = _width(comparison.scores)
    return width > 1 and comparison.targets.size * width == comparison.scores.size


def _counted(comparison: Comparison) -> NDArray[Any]:
    targets, counted = comparison.targets, comparison.counted
    counted = np.ones(targets.shape, bool) if counted is None else counted
    return counted & (targets >= 0) if _is_numbered(comparison) else counted

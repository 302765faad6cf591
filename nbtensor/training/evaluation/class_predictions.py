"""Reading a model's scores as classes and probabilities, for metrics, views and predictors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.training.evaluation.comparison import Comparison

Threshold = float | None  # over which a score means yes; None if the highest score wins

LinkName = Literal["identity", "sigmoid", "softmax"]


@dataclass(frozen=True, eq=False)
class ClassPredictions:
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
    def probabilities(self) -> NDArray[Any]:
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


def classify(comparison: Comparison, threshold: Threshold) -> ClassPredictions:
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
    return ClassPredictions(actual, predicted, places, scores, threshold)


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


class LinkFunction(NamedTuple):
    """How outputs become probabilities and classes, as the loss has trained them to.

    It is settled once, so that the answer for a row never depends on the rows beside it.

    Attributes:
        function: What turns outputs into probabilities.
        task: "multiclass" has a score for each class on the last axis, "binary" has one score a
            row, and "multilabel" has several that each say yes or no.
        no: The target that stood for no: 0, or -1 as with a hinge loss.
    """

    function: LinkName
    task: Literal["multiclass", "binary", "multilabel"]
    no: int = 0

    def probabilities(self, outputs: NDArray[Any]) -> NDArray[np.float64]:
        chances = _applied(self.function, outputs)
        if self.task == "binary":
            return np.column_stack([1 - chances.ravel(), chances.ravel()])
        return chances

    def classes(self, outputs: NDArray[Any]) -> NDArray[np.int64]:
        if self.task == "multiclass":
            return outputs.argmax(axis=-1)
        yes = outputs > (0.5 if self.function == "identity" else 0)
        return np.where(yes.ravel() if self.task == "binary" else yes, 1, self.no)


def find_link(outputs: NDArray[Any], comparison: Comparison) -> LinkFunction | None:
    """From some outputs and what the loss made of them. None if they are not scores of classes."""
    readings, targets = thresholds(comparison), comparison.targets
    if not readings or comparison.scores.size != outputs.size:
        return None
    if not comparison.of_classes and (targets % 1 != 0).any():
        return None
    threshold = readings[0]
    # The loss may have applied a sigmoid or a softmax itself, so go by the result.
    wanted = probabilities(comparison.scores, threshold)
    links = [LinkFunction("softmax", "multiclass"), LinkFunction("identity", "multiclass")]
    if threshold is not None:
        wanted, no = wanted[:, 1], -1 if (targets == -1).any() and not comparison.of_classes else 0
        task: Any = "binary" if outputs.size == len(outputs) else "multilabel"
        links = [LinkFunction("sigmoid", task, no), LinkFunction("identity", task, no)]
    errors = {
        link: np.abs(_applied(link.function, outputs).ravel() - wanted.ravel()).max()
        for link in links
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < 2e-3 else None


def _applied(function: LinkName, outputs: NDArray[Any]) -> NDArray[np.float64]:
    scores = outputs.astype(np.float64)
    if function == "identity":
        return scores.clip(0, 1)
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -scores))
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)

"""Reading a model's scores as classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Verdicts:
    """One entry for each row of scores. `predicted` is -1 where they hold a NaN."""

    actual: NDArray[Any]
    predicted: NDArray[Any]
    confidence: NDArray[Any]  # the probability given to the predicted class
    doubt: NDArray[Any]  # 1 less the probability given to the actual class
    classes: int
    threshold: float | None  # for a model with one output

    @property
    def right(self) -> float:
        return float((self.actual == self.predicted).mean())


def suits(targets: NDArray[Any], outputs: NDArray[Any]) -> bool:
    """Whether the targets are class numbers, one-hot rows or yes and no for these outputs."""
    classes = _scores_per_sample(outputs)
    if classes > 1 and targets.shape == outputs.shape:
        return bool(np.isin(targets, (0, 1)).all() and (targets.sum(axis=-1) == 1).all())
    if targets.size * classes != outputs.size:
        return False
    return bool(np.isin(targets, np.arange(max(classes, 2))).all())


def judge(targets: NDArray[Any], outputs: NDArray[Any], loss: str = "") -> Verdicts:
    """The name of the `loss` may tell whether a lone output is a logit."""
    threshold = None
    if _scores_per_sample(outputs) == 1:
        # Failing that, scores that never leave 0 to 1 are taken for probabilities.
        outside = bool(((outputs < 0) | (outputs > 1)).any())
        plain = loss.lower().startswith(("mse", "l1", "huber"))
        threshold = 0.0 if "logit" in loss.lower() or (outside and not plain) else 0.5
    chances = probabilities(outputs, threshold)
    one_hot = threshold is None and targets.shape == outputs.shape
    actual = (targets.argmax(axis=-1) if one_hot else targets).ravel().astype(np.int64)
    rows, best = np.arange(len(actual)), chances.argmax(axis=1)
    confidence = chances[rows, best]
    predicted = np.where(np.isnan(confidence), -1, best)
    doubt = 1 - chances[rows, actual]
    return Verdicts(actual, predicted, confidence, doubt, chances.shape[1], threshold)


def probabilities(outputs: NDArray[Any], threshold: float | None) -> NDArray[Any]:
    """A row for each sample and a column for each class."""
    scores = outputs.reshape(-1, _scores_per_sample(outputs)).astype(np.float64)
    if threshold is not None:
        yes = scores.clip(0, 1) if threshold else 0.5 + 0.5 * np.tanh(scores / 2)
        return np.hstack([1 - yes, yes])
    if scores.min() >= 0 and np.abs(scores.sum(axis=1) - 1).max() < 1e-3:
        return scores
    scores = np.ascontiguousarray(scores.T).clip(-1e300, 1e300)  # short rows reduce slowly
    powers = np.exp(scores - scores.max(axis=0))
    return (powers / powers.sum(axis=0)).T


def _scores_per_sample(outputs: NDArray[Any]) -> int:
    return int(outputs.shape[-1]) if outputs.ndim > 1 else 1

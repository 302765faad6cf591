"""How a model's outputs become probabilities and classes, as its loss has trained them to."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.training.evaluation.class_predictions import probabilities, thresholds
from nbtensor.training.evaluation.comparison import Comparison

Function = Literal["identity", "sigmoid", "softmax"]


class Link(NamedTuple):
    """It is settled once, so that the answer for a row never depends on the rows beside it.

    Attributes:
        function: What turns outputs into probabilities.
        task: "multiclass" has a score for each class on the last axis, "binary" has one score a
            row, and "multilabel" has several that each say yes or no.
        no: The target that stood for no: 0, or -1 as with a hinge loss.
    """

    function: Function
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


def find_link(outputs: NDArray[Any], comparison: Comparison) -> Link | None:
    """From some outputs and what the loss made of them. None if they are not scores of classes."""
    readings, targets = thresholds(comparison), comparison.targets
    if not readings or comparison.scores.size != outputs.size:
        return None
    if not comparison.of_classes and (targets % 1 != 0).any():
        return None
    threshold = readings[0]
    # The loss may have applied a sigmoid or a softmax itself, so go by the result.
    wanted = probabilities(comparison.scores, threshold)
    links = [Link("softmax", "multiclass"), Link("identity", "multiclass")]
    if threshold is not None:
        wanted, no = wanted[:, 1], -1 if (targets == -1).any() and not comparison.of_classes else 0
        task: Any = "binary" if outputs.size == len(outputs) else "multilabel"
        links = [Link("sigmoid", task, no), Link("identity", task, no)]
    errors = {
        link: np.abs(_applied(link.function, outputs).ravel() - wanted.ravel()).max()
        for link in links
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < 2e-3 else None


def _applied(function: Function, outputs: NDArray[Any]) -> NDArray[np.float64]:
    scores = outputs.astype(np.float64)
    if function == "identity":
        return scores.clip(0, 1)
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -scores))
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)

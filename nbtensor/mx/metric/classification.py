"""Metrics of predicted classes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.mx.metric.base import BuiltIn, Names, alias, check_label_shapes, pairs, register

Counts = NDArray[np.float64]  # how often each class (row) was taken for each class (column)


def _classes(label: NDArray[Any], pred: NDArray[Any], axis: int) -> tuple[Any, Any]:
    """True and predicted class numbers. Predictions not shaped like the labels are scores."""
    chosen = pred if pred.shape == label.shape else pred.argmax(axis)
    return check_label_shapes(label.astype(np.int32).ravel(), chosen.astype(np.int32).ravel())


@register
@alias("acc")
class Accuracy(BuiltIn):
    """The share of right predictions, which are class numbers or else scores along `axis`."""

    def __init__(
        self,
        axis: int = 1,
        name: str = "accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, axis=axis)
        self.axis = axis

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in pairs(labels, preds):
            truth, chosen = _classes(label, pred, self.axis)
            self._add((truth == chosen).sum(), len(truth))


@register
@alias("top_k_accuracy", "top_k_acc")
class TopKAccuracy(BuiltIn):
    """The share of samples whose class is among the `top_k` best scores."""

    def __init__(
        self,
        top_k: int = 1,
        name: str = "top_k_accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        if top_k <= 1:
            raise AssertionError(f"top_k is {top_k}. Give 2 or more, or use Accuracy.")
        super().__init__(f"{name}_{top_k}", output_names, label_names, top_k=top_k)
        self.top_k = top_k

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in pairs(labels, preds):
            if pred.ndim != 2:
                raise AssertionError(f"The scores have shape {pred.shape}, not (batch, classes).")
            truth, _ = check_label_shapes(label.astype(np.int32).reshape(-1, 1), pred)
            best = np.argsort(pred, kind="stable")[:, -self.top_k :]
            self._add((best == truth).sum(), len(truth))


class _FromCounts(BuiltIn):
    """A score of the confusion matrix: of each batch's ("macro"), or of their sum ("micro")."""

    _local: Counts
    _global: Counts

    def __init__(self, name: str, output_names: Names, label_names: Names, average: str) -> None:
        self.average = average
        super().__init__(name, output_names, label_names)

    def _score(self, counts: Counts) -> float:
        raise NotImplementedError

    def _classes(self, label: NDArray[Any], pred: NDArray[Any]) -> tuple[Any, Any]:
        truth, chosen = check_label_shapes(label.astype(np.int32).ravel(), pred.argmax(1))
        if len(found := np.unique(truth)) > 2:
            raise ValueError(
                f"{type(self).__name__} is for two classes, but the labels have {len(found)}. PCC "
                "takes any number."
            )
        return (truth == 1).astype(np.intp), (chosen == 1).astype(np.intp)

    def _weight(self, counts: Counts, batches: int) -> int:
        return int(counts.sum())

    def update(self, labels: Any, preds: Any) -> None:
        counts = np.zeros((2, 2))
        for label, pred in pairs(labels, preds):
            truth, chosen = self._classes(label, pred)
            size = max(truth.max(initial=0), chosen.max(initial=0)) + 1
            counts = _summed(counts, np.zeros((size, size)))
            np.add.at(counts, (truth, chosen), 1)
        if self.average == "macro":
            self._add(self._score(counts), 1)
            return
        self._local, self._global = _summed(self._local, counts), _summed(self._global, counts)
        self.num_inst = self._weight(self._local, self.num_inst)
        self.global_num_inst = self._weight(self._global, self.global_num_inst)
        self.sum_metric = self._score(self._local) * self.num_inst
        self.global_sum_metric = self._score(self._global) * self.global_num_inst

    def reset(self) -> None:
        super().reset()
        self._local, self._global = np.zeros((2, 2, 2))

    def reset_local(self) -> None:
        super().reset_local()
        self._local = np.zeros((2, 2))


def _summed(a: Counts, b: Counts) -> Counts:
    size = max(len(a), len(b))
    return np.pad(a, (0, size - len(a))) + np.pad(b, (0, size - len(b)))


@register
class F1(_FromCounts):
    """The harmonic mean of precision and recall, from scores of shape (batch, 2).

    Args:
        average: "macro" averages the batches' scores; "micro" scores all samples together.
    """

    def __init__(
        self,
        name: str = "f1",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names, average)

    def _score(self, counts: Counts) -> float:
        (_, false_alarms), (misses, hits) = counts.tolist()
        return 2 * hits / (2 * hits + false_alarms + misses) if hits else 0.0


def _correlation(counts: Counts) -> float:
    total, truths, choices = counts.sum(), counts.sum(1), counts.sum(0)
    spread = (total**2 - truths @ truths) * (total**2 - choices @ choices)
    return float((total * counts.trace() - truths @ choices) / spread**0.5) if spread else math.nan


@register
class MCC(_FromCounts):
    """Matthews' correlation for two classes, from scores of shape (batch, 2). See `F1`."""

    def __init__(
        self,
        name: str = "mcc",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names, average)

    def _score(self, counts: Counts) -> float:
        return 0.0 if math.isnan(score := _correlation(counts)) else score


@register
class PCC(_FromCounts):
    """Matthews' correlation for any number of classes, over all samples together."""

    def __init__(
        self,
        name: str = "pcc",
        output_names: Names = None,
        label_names: Names = None,
        has_global_stats: bool = True,
    ) -> None:
        super().__init__(name, output_names, label_names, "micro")
        self._has_global_stats = has_global_stats

    def _classes(self, label: NDArray[Any], pred: NDArray[Any]) -> tuple[Any, Any]:
        return _classes(label, pred, axis=1)

    def _weight(self, counts: Counts, batches: int) -> int:
        return batches + 1

    def _score(self, counts: Counts) -> float:
        return _correlation(counts)

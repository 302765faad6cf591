"""Metrics of predicted numbers and probabilities, and of losses."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.mx.metric.base import (
    BuiltIn,
    Names,
    alias,
    as_arrays,
    check_label_shapes,
    pairs,
    register,
)


class _Error(BuiltIn):
    """Every batch counts the same, whatever its size."""

    def _of(self, difference: NDArray[Any]) -> Any:
        raise NotImplementedError

    def update(self, labels: Any, preds: Any) -> None:
        for pair in pairs(labels, preds):
            label, pred = (part[:, None] if part.ndim == 1 else part for part in pair)
            self._add(self._of(label - pred), 1)


@register
class MAE(_Error):
    """The mean absolute error, averaged over batches."""

    def __init__(
        self, name: str = "mae", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _of(self, difference: NDArray[Any]) -> Any:
        return np.abs(difference).mean()


@register
class MSE(_Error):
    """The mean squared error, averaged over batches."""

    def __init__(
        self, name: str = "mse", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _of(self, difference: NDArray[Any]) -> Any:
        return np.mean(difference**2.0)


@register
class RMSE(_Error):
    """The root of each batch's mean squared error, averaged over batches."""

    def __init__(
        self, name: str = "rmse", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _of(self, difference: NDArray[Any]) -> Any:
        return np.mean(difference**2.0) ** 0.5


class _Surprise(BuiltIn):
    def __init__(self, eps: float, name: str, output_names: Names, label_names: Names) -> None:
        super().__init__(name, output_names, label_names, eps=eps)
        self.eps = eps

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in pairs(labels, preds):
            if label.size != len(pred):
                raise AssertionError(_mismatch(label, pred))
            given = pred[np.arange(len(pred)), label.ravel().astype(np.int64)]
            self._add(-np.log(given + self.eps).sum(), len(pred))


def _mismatch(label: NDArray[Any], pred: NDArray[Any]) -> str:
    return (
        f"The labels have shape {label.shape} but the probabilities have shape {pred.shape}. Give "
        "one class number for each row of probabilities."
    )


@register
@alias("ce")
class CrossEntropy(_Surprise):
    """The mean of -log(p + eps), where p is the probability given to the true class."""

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "cross-entropy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(eps, name, output_names, label_names)


@register
@alias("nll_loss")
class NegativeLogLikelihood(_Surprise):
    """`CrossEntropy` under another name."""

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "nll-loss",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(eps, name, output_names, label_names)


@register
class Perplexity(BuiltIn):
    """exp of the cross-entropy.

    Args:
        ignore_label: A class that is left out, such as padding, or None.
        axis: The axis of the classes in the probabilities.
    """

    def __init__(
        self,
        ignore_label: int | None,
        axis: int = -1,
        name: str = "perplexity",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, ignore_label=ignore_label)
        self.ignore_label, self.axis = ignore_label, axis

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in pairs(labels, preds):
            rows = np.moveaxis(pred, self.axis, -1).reshape(-1, pred.shape[self.axis])
            if label.size != len(rows):
                raise AssertionError(_mismatch(label, pred))
            truth = label.ravel().astype(np.int64)
            given = rows[np.arange(len(rows)), truth.clip(0, rows.shape[1] - 1)]
            if self.ignore_label is not None:
                given = given[truth != self.ignore_label]
            self._add(-np.log(np.maximum(given, 1e-10, dtype=np.float64)).sum(), len(given))

    def _average(self, total: Any, count: Any) -> Any:
        return math.exp(super()._average(total, count))


@register
@alias("pearsonr")
class PearsonCorrelation(BuiltIn):
    """The linear correlation of labels and predictions.

    Args:
        average: "macro" averages the batches' correlations; "micro" takes all samples together.
    """

    def __init__(
        self,
        name: str = "pearsonr",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        self.average = average
        super().__init__(name, output_names, label_names)

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in pairs(labels, preds):
            check_label_shapes(label, pred, shape=True)
            both = np.array([label.ravel(), pred.ravel()], np.float64)
            if self.average == "macro":
                self._add(_Moments().add(both), 1)
                continue
            self.sum_metric = self._local.add(both) * (self.num_inst + 1)
            self.global_sum_metric = self._global.add(both) * (self.global_num_inst + 1)
            self._add(0.0, 1)

    def reset(self) -> None:
        super().reset()
        self._local, self._global = _Moments(), _Moments()

    def reset_local(self) -> None:
        super().reset_local()
        self._local = _Moments()


class _Moments:
    """Running means and co-moments of two series, which stay exact far from zero."""

    def __init__(self) -> None:
        self._count, self._means, self._products = 0, np.zeros((2, 1)), np.zeros((2, 2))

    def add(self, both: NDArray[np.float64]) -> float:
        """Take in more pairs, and give the correlation of all so far."""
        self._count += both.shape[1]
        before = both - self._means
        self._means += before.sum(1, keepdims=True) / self._count
        self._products += before @ (both - self._means).T
        spread = self._products.diagonal().prod()
        return float(self._products[0, 1] / spread**0.5) if spread > 0 else math.nan


@register
class Loss(BuiltIn):
    """The mean of the values given as predictions. The labels are ignored."""

    def __init__(
        self, name: str = "loss", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def update(self, _: Any, preds: Any) -> None:
        for pred in as_arrays(preds):
            self._add(pred.asnumpy().sum(dtype=np.float64), pred.size)


@register
class Torch(Loss):
    """`Loss` under another name."""

    def __init__(
        self, name: str = "torch", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)


@register
class Caffe(Loss):
    """`Loss` under another name."""

    def __init__(
        self, name: str = "caffe", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

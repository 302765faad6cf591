"""Measuring a model on held-out data, without disturbing its training."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays import generator
from nbtensor.arrays.modes import Switch
from nbtensor.arrays.tensor import Tensor
from nbtensor.data.batching import as_tensors, is_columns
from nbtensor.data.checks import Columns
from nbtensor.graph.errors import DataError, ShapeError
from nbtensor.nn.losses import l1_loss, mse_loss
from nbtensor.nn.module import Module
from nbtensor.training.feeds import checked_columns
from nbtensor.training.run import Preview

Metric = Callable[[Tensor, Tensor], Any]

_ELEMENTS = 1 << 18  # of input, evaluated at a time
_PREVIEW_ROWS = 1000


def accuracy(scores: Tensor, target: Tensor) -> Tensor:
    """The share of samples whose highest score is their class. One score counts as a logit."""
    if scores.ndim == 1 or scores.shape[-1] == 1:
        guess, truth = scores.reshape(-1) > 0, target.reshape(-1) > 0.5
    else:
        guess = scores.argmax(-1)
        truth = target.argmax(-1) if target.shape == scores.shape else target
    if guess.shape != truth.shape:
        raise ShapeError(
            f"accuracy: the scores have shape {scores.shape} but the target has shape "
            f"{target.shape}. Pass one class number, or one one-hot row, for each row of scores."
        )
    return (guess == truth).astype("float64").mean()


_METRICS: dict[str, Metric] = {"accuracy": accuracy, "mae": l1_loss, "mse": mse_loss}


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """From names and functions, or from a dict of functions."""
    if isinstance(metrics, dict):
        return dict(metrics)
    found = {}
    for metric in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ():
        if callable(metric):
            found[getattr(metric, "__name__", type(metric).__name__)] = metric
        elif metric in _METRICS:
            found[metric] = _METRICS[metric]
        else:
            raise ValueError(
                f"There is no metric {metric!r}. Choose from {list(_METRICS)}, or pass a function "
                "of (prediction, target)."
            )
    return found


class Evaluator:
    def __init__(self, model: Callable[..., Any], like: Tensor, data: Any) -> None:
        self._model, self._dtype, self._device = model, like.dtype, like.device
        self.columns: Columns | None = None
        self._batches: Iterable[Any] = ()
        if is_columns(data) or hasattr(data, "shape"):
            self.columns = checked_columns(data, "The validation data", like.dtype)
            self._batches = _slices(self.columns)
        elif data is not None:
            self._batches = list(data) if isinstance(data, Iterator) else data

    def measure(self, metrics: dict[str, Metric]) -> dict[str, float]:
        """Each metric's mean over the batches, weighted by their sizes."""
        totals, count = dict.fromkeys(metrics, 0.0), 0
        with self._inference():
            for batch in self._batches:
                if self.columns is None:
                    batch = checked_columns(batch, "A validation batch", self._dtype)
                *inputs, target = self._tensors(batch)
                output = self._model(*inputs)
                for name, metric in metrics.items():
                    totals[name] += float(metric(output, target)) * len(target)
                count += len(target)
        if not count:
            raise DataError("The validation data gave no batches. Check how it was made.")
        return {name: total / count for name, total in totals.items()}

    def preview(self, training: Columns | None) -> Preview | None:
        """Evenly spaced rows, held out if there are any."""
        columns = self.columns or training
        if columns is None or len(columns) != 2:
            return None
        total = len(columns[0])
        rows = np.linspace(0, total - 1, min(total, _PREVIEW_ROWS)).astype(np.int64)
        inputs, targets = (np.asarray(column[rows]) for column in columns)
        return Preview(inputs, targets, self.columns is not None, total, self._predict)

    def _predict(self, inputs: NDArray[Any]) -> NDArray[Any]:
        with self._inference():
            parts = [self._model(*self._tensors(batch)).numpy() for batch in _slices([inputs])]
        return np.concatenate(parts)

    def _tensors(self, columns: Columns) -> tuple[Tensor, ...]:
        return as_tensors([np.array(column) for column in columns], self._dtype, self._device)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Out of training mode, even where that is pinned, and with no random number used up."""
        modules = self._model.modules() if isinstance(self._model, Module) else []
        pinned = [module for module in modules if module._pinned]
        with (
            Switch(recording=False, training=False),
            generator.preserved(),
            np.errstate(all="ignore"),
        ):
            try:
                for module in pinned:
                    module._pinned = False
                yield
            finally:
                for module in pinned:
                    module._pinned = True


def _slices(columns: Columns) -> list[Columns]:
    count = len(columns[0])
    rows = min(max(_ELEMENTS * count // max(columns[0].size, 1), 1), 1024)
    return [[column[start : start + rows] for column in columns] for start in range(0, count, rows)]

"""Measuring a model, without disturbing its training."""

import time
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
from nbtensor.data.copying import copy_data
from nbtensor.data.datasets import Dataset
from nbtensor.data.loader import Loader
from nbtensor.graph.errors import DataError, ShapeError
from nbtensor.nn.losses import l1_loss, mse_loss
from nbtensor.training.feeds import Feed, checked_columns, spaced_rows
from nbtensor.training.state import Learner
from nbtensor.training.watching import Preview

Metric = Callable[[Tensor, Tensor], Any]

_ELEMENTS = 1 << 18  # of input, evaluated at a time
_PREVIEW_ROWS, _PREVIEW_ELEMENTS = 1000, 1 << 22
_HEALTH_ROWS, _HEALTH_ELEMENTS = 256, 1 << 16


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
    """From names and functions, or from a dict of them."""
    given = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ()
    found: dict[str, Metric] = {}
    for name, metric in given.items() if isinstance(given, dict) else ((None, m) for m in given):
        if not callable(metric) and metric not in _METRICS:
            raise ValueError(
                f"There is no metric {metric!r}. Choose from {list(_METRICS)}, or pass a function "
                "of (prediction, target)."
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
        found[str(name)] = metric if callable(metric) else _METRICS[metric]
    return found


class Evaluator:
    """Measures on the validation data, and on a sample of the training data."""

    def __init__(
        self, learner: Learner, feed: Feed, validation: Any, metrics: dict[str, Metric]
    ) -> None:
        like = learner.optimizer.params[0]
        self._learner, self._feed = learner, feed
        self._dtype, self._device = like.dtype, like.device
        self.columns: Columns | None = None
        if isinstance(validation, Dataset):
            validation = Loader(validation, 256, shuffle=False, dtype=like.dtype)
        elif is_columns(validation) or hasattr(validation, "shape"):
            self.columns = checked_columns(validation, "The validation data", like.dtype)
        elif isinstance(validation, Iterator):  # it may fill the same arrays again for each batch
            validation = [*map(copy_data, validation)]
        self._validation = validation
        self._on_training, self._on_validation = metrics, {}
        if validation is not None:
            every = {"loss": learner.loss, **metrics}
            self._on_validation = {f"val_{name}": metric for name, metric in every.items()}
        self.names = [*self._on_training, *self._on_validation]

    def evaluate(self, seconds: float) -> Iterator[dict[str, float] | None]:
        """None after each spell of so many seconds, and at last the value for each of `names`."""
        found: dict[str, float] = {}
        work, random = self._work(found), generator.get_state()
        while True:
            deadline = time.perf_counter() + seconds
            with self._inference():
                generator.set_state(random)  # so that no result depends on where a spell ends
                unfinished = any(time.perf_counter() > deadline for _ in work)
                random = generator.get_state()
            yield None if unfinished else found

    def _work(self, found: dict[str, float]) -> Iterator[None]:
        """Each metric's mean over the batches, weighted by their sizes. It yields after each."""
        sample = (batch for columns in self._feed.sample() for batch in _slices(columns))
        for metrics, batches in (
            (self._on_training, sample),
            (self._on_validation, self._held_out()),
        ):
            totals, count = dict.fromkeys(metrics, 0.0), 0
            for batch in batches if metrics else ():
                *inputs, target = self._tensors(batch)
                output = self._learner.model(*inputs)
                for name, metric in metrics.items():
                    totals[name] += float(metric(output, target)) * len(target)
                count += len(target)
                yield
            if metrics and not count:
                raise DataError("The validation data gave no batches. Check how it was made.")
            found.update({name: total / count for name, total in totals.items()})

    def _held_out(self) -> Iterable[Columns]:
        if self.columns is not None:
            yield from _slices(self.columns)
        else:
            for batch in self._validation:
                yield checked_columns(batch, "A validation batch", self._dtype)

    def small_batch(self) -> tuple[Tensor, ...]:
        """Rows of the training data for a recorded pass; none before an iterable's first batch."""
        if not (sample := self._feed.sample()):
            return ()
        shapes = [[column.shape[1:] for column in batch] for batch in sample]
        alike = [batch for batch, shape in zip(sample, shapes, strict=True) if shape == shapes[0]]
        columns = alike[0] if len(alike) == 1 else [*map(np.concatenate, zip(*alike, strict=True))]
        return self._tensors(spaced_rows(columns, _HEALTH_ROWS, _HEALTH_ELEMENTS))

    def preview(self) -> Preview | None:
        """Evenly spaced rows, held out if there are any."""
        columns = self.columns or self._feed.columns
        if columns is None or len(columns) != 2:
            return None
        inputs, targets = spaced_rows(columns, _PREVIEW_ROWS, _PREVIEW_ELEMENTS)
        return Preview(inputs, targets, self.columns is not None, len(columns[0]), self._predict)

    def _predict(self, inputs: NDArray[Any]) -> NDArray[Any]:
        with self._inference():
            model = self._learner.model
            parts = [model(*self._tensors(batch)).numpy() for batch in _slices([inputs])]
        return np.concatenate(parts)

    def _tensors(self, columns: Columns) -> tuple[Tensor, ...]:
        return as_tensors([np.array(column) for column in columns], self._dtype, self._device)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Out of training mode, even where that is pinned, and with no random number used up."""
        with (
            Switch(recording=False, training=False, evaluating=True),
            generator.preserved(),
            np.errstate(all="ignore"),
        ):
            yield


def rows_at_a_time(inputs: Any) -> int:
    """How many rows of this array are evaluated as one batch."""
    return min(max(_ELEMENTS * len(inputs) // max(inputs.size, 1), 1), 1024)


def _slices(columns: Columns) -> Iterator[Columns]:
    rows = rows_at_a_time(columns[0])
    for start in range(0, len(columns[0]), rows):
        yield [column[start : start + rows] for column in columns]

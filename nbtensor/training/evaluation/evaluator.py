"""Measuring a model, without disturbing its training."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.core import generator
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.data.batching import as_tensors
from nbtensor.data.checks import Columns
from nbtensor.data.copying import copy_data
from nbtensor.data.datasets import Dataset
from nbtensor.data.loader import Loader
from nbtensor.debug.probe.structures import leaves_in, tensors_in
from nbtensor.graph.errors import DataError
from nbtensor.training.evaluation.comparison import Comparison, compare
from nbtensor.training.evaluation.measuring import Measurement
from nbtensor.training.evaluation.metrics import Metric
from nbtensor.training.evaluation.outputs import TRIAL_ROWS, OutputLayout, joins_badly, probe_layout
from nbtensor.training.feeds import Feed, checked_columns, is_arrays, random_rows, taken
from nbtensor.training.learner import Learner
from nbtensor.training.monitor.watcher import Preview
from nbtensor.training.named_losses import VALIDATION, as_float, numbers_in
from nbtensor.training.rehearsal import is_pure, rehearsing

_ELEMENTS = 1 << 18  # of input, evaluated at a time
_OUTPUT_ELEMENTS = 1 << 22  # the same of output, which for a language model is far larger
_PREVIEW_ROWS, _PREVIEW_ELEMENTS = 1000, 1 << 22


class Slices:
    """The base of batches that are mere slices of long arrays, and so may be cut further."""


class Evaluator:
    """Measures on the validation data, and on a sample of the training data.

    Attributes:
        names: Of what it measures, as far as that is known before the model has run.
    """

    def __init__(
        self,
        learner: Learner,
        feed: Feed,
        validation: Any,
        metrics: dict[str, Metric | str],
        batch_size: int | None = None,
    ) -> None:
        """`batch_size` is that of training, which a loss of the model's own may depend on."""
        like = learner.optimizer.params[0]
        self._learner, self._feed = learner, feed
        self._dtype, self._device = like.dtype, like.device
        self.columns: Columns | None = None
        self._may_cut = isinstance(validation, Dataset | Slices)
        self._most_rows: dict[tuple[Any, ...], int] = {}  # at a time, by the shapes of a row
        self._target, self._batch_size = learner.loss is not None, batch_size
        if isinstance(validation, Dataset):
            size = 256 if self._target else batch_size
            validation = Loader(validation, size, shuffle=False, dtype=like.dtype)
        elif is_arrays(validation, target=self._target):
            self.columns = self._checked(validation, "The validation data")
        elif isinstance(validation, Iterator):  # it may fill the same arrays again for each batch
            validation = [*map(copy_data, validation)]
        elif isinstance(validation, Real):
            raise TypeError(
                f"fit: validation is {validation!r}, but must be data. Hold some rows out first, "
                "as in validation=(X[-200:], y[-200:]), or with a dataset's split(0.8, 0.2)."
            )
        self._validation = validation
        self._on_training, self._on_validation = metrics, {}
        if validation is not None and self._target:
            every = {"loss": learner.loss, **metrics}
            self._on_validation = {f"val_{name}": metric for name, metric in every.items()}
        self.names = [*self._on_training, *self._on_validation]
        self.has_work = bool(self.names) or validation is not None

    def evaluate(self, seconds: float, curves: Sequence[str]) -> Iterator[dict[str, float] | None]:
        """None after every so many seconds, and at last the values. A step gives `curves`."""
        found: dict[str, float] = {}
        work, random = self._work(found, curves), generator.get_state()
        while True:
            deadline = time.perf_counter() + seconds
            with inference():
                generator.set_state(random)  # so that no result depends on where it pauses
                unfinished = any(time.perf_counter() > deadline for _ in work)
                random = generator.get_state()
            yield None if unfinished else found

    def _work(self, found: dict[str, float], curves: Sequence[str]) -> Iterator[None]:
        """It yields after each batch."""
        if self._on_training:
            sample = (batch for columns in self._feed.sample() for batch in _slices(columns))
            found |= yield from self._measured(self._on_training, self._cut(sample))
        if self._on_validation:
            batches = self.held_out()
            batches = self._cut(batches) if self.columns or self._may_cut else batches
            found |= yield from self._measured(self._on_validation, batches)
        elif self._validation is not None:
            found |= yield from self._own_losses(curves)

    def _own_losses(self, curves: Sequence[str]) -> Generator[None, None, dict[str, float]]:
        """Each is the mean over the batches, which count by their rows."""
        totals: dict[str, list[tuple[float, int]]] = {}
        batches = self.held_out()
        if self.columns:
            batches = _slices(self.columns, self._batch_size or len(self.columns[0]))
        for number, batch in enumerate(batches):
            for name, value in self._losses_on(self._tensors(batch), number, curves).items():
                totals.setdefault(VALIDATION + name, []).append((value, len(batch[0])))
            yield
        if not totals:
            raise DataError("The validation data gave no batches. Check how it was made.")
        return {
            name: sum(value * rows for value, rows in pairs) / sum(rows for _, rows in pairs)
            for name, pairs in totals.items()
        }

    def _losses_on(
        self, batch: Sequence[Tensor], number: int, curves: Sequence[str]
    ) -> dict[str, float]:
        """Recording is on, as a loss may hold derivatives. A step turns it on itself."""
        learner = self._learner
        with ExitStack() as stack:
            if learner.step is None:
                stack.enter_context(Switch(recording=True, rehearsal=lambda optimizer: None))
            else:
                stack.enter_context(rehearsing(learner, pure=is_pure(learner, batch)))
            # The same noise at each evaluation, so that two of them differ only by the weights.
            generator.set_state(generator.seeded_by([number]))
            found = numbers_in(learner.call(batch), curves, len(batch[0]))
            return {name: as_float(found[name]) for name in curves if name in found}

    def _measured(
        self, metrics: dict[str, Metric | str], batches: Iterable[Columns]
    ) -> Generator[None, None, dict[str, float]]:
        measurement = None
        for batch in batches:
            *inputs, target = self._tensors(batch)
            output = self._learner.model(*inputs)
            if measurement is None:
                layout = partial(self._layout, [np.array(column) for column in batch], output)
                measurement = Measurement(metrics, self._learner.loss, layout)
            measurement.add(output, target)
            yield
        if measurement is None:
            raise DataError("The validation data gave no batches. Check how it was made.")
        return measurement.values()

    def _layout(self, batch: Columns, output: Any) -> OutputLayout:
        """Where the rows are in the output for this batch. If in doubt, the model is tried."""
        model, rows, tensors = self._learner.model, len(batch[0]), tensors_in(output)
        for part in leaves_in(output):
            if not isinstance(part, Tensor | Real | str | None):
                raise DataError(
                    f"The model returns a {type(part).__name__}, and those of two batches cannot "
                    "be joined for an evaluation. Return tensors: alone, or in a tuple, a dict or "
                    "a dataclass."
                )
        if all(x.shape[:1] == (rows,) != x.shape[1:2] for x in tensors):
            return OutputLayout(output, [0] * len(tensors))
        trial = self._tensors(taken(batch, np.arange(TRIAL_ROWS) % rows))
        with self._learner.dry_run():
            layout, parts = probe_layout(model, trial)
            whole_batch = any(isinstance(axis, str) for axis in layout.axes)
            inexact = whole_batch and joins_badly(model, trial, layout, parts)
        if inexact:
            raise DataError(
                "The model returns a figure of its whole batch that is neither a mean nor a sum "
                "over the rows, so an evaluation would depend on the batching. Return one value "
                "for each row, and combine them in the loss."
            )
        return layout

    def _cut(self, batches: Iterable[Columns]) -> Iterator[Columns]:
        for batch in batches:
            yield from _slices(batch, self._rows_for(batch[:-1]))

    def _rows_for(self, inputs: Columns) -> int:
        """How many such rows give an output of bounded size."""
        shapes = tuple(column.shape[1:] for column in inputs)
        if shapes not in self._most_rows:
            with inference(), self._learner.undoing_draws(), self._learner.dry_run():
                output = self._learner.model(*self._tensors(taken(inputs, np.zeros(2, int))))
            size = sum(x.size for x in tensors_in(output))
            self._most_rows[shapes] = max(2 * _OUTPUT_ELEMENTS // max(size, 1), 2)
        return self._most_rows[shapes]

    def held_out(self) -> Iterable[Columns]:
        if self.columns is not None:
            yield from _slices(self.columns)
        elif self._validation is not None:
            for batch in self._validation:
                yield self._checked(batch, "A validation batch")

    def _checked(self, arrays: Any, what: str) -> Columns:
        return checked_columns(arrays, what, self._dtype, target=self._target)

    def preview(self, classes: Sequence[str] = ()) -> Preview | None:
        """Random rows, held out if there are any."""
        columns = self.columns or self._feed.columns
        if columns is None or len(columns) != 2 or not self._target:
            return None
        most = _PREVIEW_ROWS
        with suppress(Exception):  # a model that cannot run is for the first step to explain
            most = min(most, self._rows_for(columns[:1]))
        rows = random_rows(columns[0], most, _PREVIEW_ELEMENTS)
        inputs, targets = taken(columns, rows)
        held_out, total = self.columns is not None, len(columns[0])
        return Preview(
            inputs, targets, rows, held_out, total, self._predict, self._compare, classes
        )

    def _compare(self, outputs: NDArray[Any], targets: NDArray[Any]) -> Comparison | None:
        with inference():
            return compare(self._learner.loss, *self._tensors([outputs, targets]))

    def _predict(self, inputs: NDArray[Any]) -> NDArray[Any]:
        with inference(), self._learner.undoing_draws():
            model = self._learner.model
            parts = [model(*self._tensors(batch)).numpy() for batch in _slices([inputs])]
        return np.concatenate(parts)

    def _tensors(self, columns: Columns) -> tuple[Tensor, ...]:
        return as_tensors([np.array(column) for column in columns], self._dtype, self._device)


@contextmanager
def inference() -> Iterator[None]:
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


def _slices(columns: Columns, rows: int | None = None) -> Iterator[Columns]:
    rows = rows or rows_at_a_time(columns[0])
    for start in range(0, len(columns[0]), rows):
        yield [column[start : start + rows] for column in columns]

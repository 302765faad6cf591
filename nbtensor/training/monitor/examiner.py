"""The readings and findings of one call to `fit`.

A dashboard has the model measured as it trains. Otherwise the weights are only copied at a few
steps, and the passes that measure them wait until someone asks.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtensor.capture.undo import overwrite, restoring
from nbtensor.core import generator
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.data.batching import RowOrder, as_tensors
from nbtensor.data.checks import Columns
from nbtensor.data.copying import mapped_file
from nbtensor.data.loader import Loader
from nbtensor.graph.devices import CPU, copied, move
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training import background
from nbtensor.training.feeds import ArrayFeed, Feed, spaced_rows, taken
from nbtensor.training.learner import Learner
from nbtensor.training.monitor import data_checks, health
from nbtensor.training.monitor.data_checks import DataFacts
from nbtensor.training.monitor.findings import diagnose
from nbtensor.training.monitor.kept_data import KeptData
from nbtensor.training.monitor.probes import Snapshots, next_frame, work_time
from nbtensor.training.monitor.readings import Finding, Reading
from nbtensor.training.monitor.step_watch import StepWatch
from nbtensor.training.rehearsal import is_pure
from nbtensor.training.run import Run

_ROWS, _ELEMENTS = 256, 1 << 16  # of the sample
_FRAMES = (1 << 18, 12), (1 << 21, 4)  # copies in a run, for weights of up to so many bytes
_FILLING_SECONDS = 0.4
_MOST_DATA = 1 << 22  # bytes that are kept, to outlive the run


@dataclass(frozen=True)
class Kept:
    """The weights at one step, and the optimiser too unless the model is large."""

    weights: list[tuple[Tensor, Any]]
    optimizer: Optimizer | None


class Examiner:
    """It holds no run, as a run holds it."""

    def __init__(
        self,
        learner: Learner,
        feed: Feed,
        validation: Any,
        columns: Sequence[Any] | None,
        classes: Sequence[str],
        given: tuple[Any, Any],
    ) -> None:
        """`validation` is what the run reads. `given` is the data and that, as they were passed."""
        self.learner, self._feed = learner, feed  # the feed is let go at the end
        self._names, self._classes = columns, classes
        self.shown: Snapshots[Reading] | None = None  # set by a dashboard, which then fills it
        self.start: Kept | None = None
        self._ended = False
        self._kept: dict[int, Kept] = {}
        self._readings: dict[int, Reading] = {}
        self._sample: Columns = []
        self._facts: DataFacts | None = None
        self._watch: StepWatch | None = None
        size = sum(x._data.nbytes for x in learner.changing() if x._data is not None)
        self._frames = next((frames for most, frames in _FRAMES if size <= most), 1)
        self._next = math.inf
        self.batch_size = feed._order.sizes[0] if isinstance(feed, ArrayFeed) else None
        # For a trial: the same rows, in the same order.
        self.training = KeptData(feed.columns or getattr(feed, "_source", None), given[0])
        self.validation = KeptData(validation, given[1])
        self.is_resumed = False
        self.order: RowOrder | None = None
        self.random = generator.get_state()

    # On the thread that trains

    def begin(self, run: Run) -> None:
        self.start = self._kept[run.steps] = self._keep()
        self.random = generator.get_state()
        self.is_resumed = bool(run.steps)
        if isinstance(self._feed, ArrayFeed):
            self.order = copy.copy(self._feed._order)
        self._plan(run)

    def read_from(self, snapshots: Snapshots[Reading]) -> None:
        self.shown = snapshots

    def limit(self, run: Run) -> Iterator[int]:
        """The most steps that the next chunk may have."""
        if self.shown is None and run.steps < self._next < math.inf:
            yield int(self._next) - run.steps
        if self._watch:
            yield self._watch.limit(run)

    def around_chunk(self, run: Run) -> AbstractContextManager[None]:
        learner = self.learner
        is_unknown = learner.step is not None and not (self._watch or learner.step_is_pure)
        if is_unknown and run.backend == "eager" and not is_pure(learner, self._batch()):
            self._watch = StepWatch(learner)
        return self._watch.around_chunk(run) if self._watch else nullcontext()

    def update(self, run: Run) -> None:
        if run.steps >= self._next:
            self._kept[run.steps] = self._keep()
            self._plan(run)

    def end(self, run: Run) -> None:
        if self.shown is None and run.status != "failed":
            self._kept[run.steps] = self._keep()

    def release(self, run: Run) -> None:
        """Keep nothing of the user's data alive, unless a finding may be tried on it."""
        if run.status != "failed":
            self._batch()
        self._ended = True
        if self.shown and self.shown.items:
            self._kept.clear()
        rows = (self._feed.per_epoch or math.inf) * (self.batch_size or 1)
        del self._feed
        parts = self.training, self.validation
        size: float = sum(column.nbytes for part in parts for column in part.columns or ())
        if not self.training.are_arrays:
            size += rows * sum(column[:1].nbytes for column in self._sample)
        if size <= _MOST_DATA:
            for part in parts:
                part.own()
            return
        self._data_facts()
        shown = self.shown.items[-1][1].findings if self.shown and self.shown.items else ()
        if not any(finding.remedy for finding in shown):
            for part in parts:
                part.let_go()

    def read(self, run: Run) -> Reading | None:
        """Measure the model as it is, and say what the run has shown so far."""
        if not (batch := self._batch()):
            return None
        reading = self._measure(batch, self.learner.optimizer, run.steps, run.backend == "eager")
        if self._watch and self._watch.readings:
            reading = self._watch.readings[-1]
        if reading is None:
            return None
        earlier = [one for one in self._measured() if one.step < reading.step]
        found = diagnose(run, [*earlier, reading], self._data_facts())
        if found and run.ended and self.shown:
            self._fill_in(run, self.shown, batch, found)
        return replace(reading, findings=tuple(found))

    def _fill_in(
        self, run: Run, shown: Snapshots[Reading], batch: Sequence[Tensor], found: list[Finding]
    ) -> None:
        """A run with a fault is worth the readings that its time did not allow for."""
        deadline, items = work_time() + _FILLING_SECONDS, dict(shown.items)
        gap = run.steps / self._frames / 2
        while self._kept and work_time() < deadline:
            away = {a: min(abs(a - b) for b in (*items, run.steps)) for a in self._kept}
            if away[step := max(away, key=away.__getitem__)] <= gap:
                break
            with self._as_it_was(kept := self._kept.pop(step)):
                reading = self._measure(batch, kept.optimizer, step)
            if reading is not None:
                items[step] = replace(reading, findings=tuple(f for f in found if f.step <= step))
        shown.items = sorted(items.items())

    # For whoever asks

    def readings(self, run: Run) -> list[Reading]:
        if self._ended and self._kept and (batch := self._batch()):
            self.check_unchanged(self._kept[min(self._kept)])
            background.claim(run, self.learner.params)
            try:
                for step in sorted(self._kept):
                    with self._as_it_was(kept := self._kept[step]):
                        found = self._measure(batch, kept.optimizer, step)
                    self._readings |= {} if found is None else {step: found}
                    del self._kept[step]
            finally:
                background.release(run)
        return self._measured()

    def findings(self, run: Run) -> list[Finding]:
        readings = self.readings(run)
        if self._watch or (self._ended and not (self.shown and self.shown.items)):
            return diagnose(run, readings, self._data_facts())
        return list(readings[-1].findings) if readings else diagnose(run, [], DataFacts())

    def check_unchanged(self, kept: Kept) -> None:
        learner = self.learner
        now = Learner(
            learner.models, learner.loss, learner.optimizers, learner.step
        ).tensors.values()
        pairs = kept.weights
        fits = all((x.shape, x.dtype) == (old.shape, old.dtype) for x, old in pairs)
        if not fits or set(learner.params) & set(learner.weights.values()) - set(now):
            raise RuntimeError(
                "The model's layers or dtype have changed since this run, so it cannot be "
                "examined as it was. Read run.findings before changing the model."
            )

    def record(self, run: Run) -> tuple[list[Reading], list[Finding]] | None:
        """What a copy of the run can keep without running the model."""
        is_measured = self._ended and not self._kept
        return (self.readings(run), self.findings(run)) if is_measured else None

    # The parts

    def _measure(
        self, batch: Sequence[Tensor], optimizer: Optimizer | None, step: int, eager: bool = True
    ) -> Reading | None:
        if self.learner.step is not None:
            return health.measure_step(self.learner, batch, step)
        size = self.batch_size
        return health.measure(self.learner, batch, optimizer, step, eager=eager, batch_size=size)

    def _measured(self) -> list[Reading]:
        if self._watch:
            return list(self._watch.readings)
        readings = self._readings | dict(self.shown.items if self.shown else ())
        return [readings[step] for step in sorted(readings)]

    def _plan(self, run: Run) -> None:
        if total := run.total_steps:
            step = next_frame(run.steps, total, self._frames)
            self._next = step if step < total else math.inf
        else:
            self._next = max(4 * run.steps, 4) if self._frames > 1 else math.inf

    def _keep(self) -> Kept:
        learner = self.learner
        tensors = [*learner.changing(), learner.optimizer._steps]  # the model may read the count
        if learner.step is not None:  # it calls these very optimisers, so no twin would do
            tensors += [x for each in learner.optimizers for x in each._named_tensors().values()]
        weights = [(x, x._data) for x in tensors if x._data is not None]
        weights = [(x, copied(a) if x.device is CPU else move(a, CPU)) for x, a in weights]
        if learner.step is not None or (self._frames == 1 and learner.optimizer._states):
            return Kept(weights, None)
        return Kept(weights, twin_of(self.learner.optimizer))

    @contextmanager
    def _as_it_was(self, kept: Kept) -> Iterator[None]:
        trained = set(self.learner.params)
        with Switch(recording=False), restoring(x for x, _ in kept.weights):
            for tensor, values in kept.weights:
                overwrite(tensor, values)
                if tensor in trained and not tensor._storage.attached:
                    tensor.attach_grad()  # it has been frozen since
            yield

    @property
    def sample(self) -> Columns:
        return self._sample

    def _batch(self) -> tuple[Tensor, ...]:
        """Rows of the training data for a recorded pass; none before an iterable's first batch."""
        is_settled = self._ended or (self._sample and self._feed.columns)
        if not is_settled and (sample := self._feed.sample()):
            columns = max(sample, key=lambda batch: len(batch[0]))
            self._sample = spaced_rows(columns, _ROWS, _ELEMENTS)
            if self.learner.loss is None or self.learner.step:  # it may count on a batch's size
                size = self.batch_size or _ROWS
                self._sample = taken(columns, np.linspace(0, len(columns[0]) - 1, size).astype(int))
        like = self.learner.optimizer.params[0]
        return as_tensors([np.array(column) for column in self._sample], like.dtype, like.device)

    def _data_facts(self) -> DataFacts:
        if self._facts is None:
            if not (self._sample and self.learner.has_data):
                return DataFacts()
            overlap = None
            if (held_out := _rows_of(self.validation)) and (training := _rows_of(self.training)):
                end = None if self.learner.loss is None else -1  # of the inputs
                overlap = data_checks.overlap_of(training, held_out, end)
            scales = data_checks.scales_of(self._sample[0], self._names)
            self._facts = DataFacts(scales, overlap, self._classes)
        return self._facts


def twin_of(optimizer: Optimizer) -> Optimizer:
    """For the same parameters, with settings and state of its own."""

    def own(x: Tensor) -> Tensor:
        return wrap(copied(x._data))

    twin = copy.copy(optimizer)
    twin._states = {param: tuple(map(own, state)) for param, state in optimizer._states.items()}
    twin._steps, twin._plateau = own(optimizer._steps), own(optimizer._plateau)
    twin.param_groups = [type(group)(twin, **group) for group in optimizer.param_groups]
    return twin


def _rows_of(data: KeptData) -> Columns | None:
    """All of them, if they are in memory and are read as they lie there."""
    if columns := data.columns:
        return columns if all(mapped_file(column) is None for column in columns) else None
    source = data.get()
    return data_checks.columns_in(source.dataset if isinstance(source, Loader) else source)

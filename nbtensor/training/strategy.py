"""Where a run reads its data and takes its steps."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nbtensor.data.batching import Batches, RowOrder
from nbtensor.data.datasets import Dataset
from nbtensor.data.loader import Loader
from nbtensor.graph.dtypes import DType
from nbtensor.training.feeds import ArrayFeed, Feed, IterableFeed, checked_columns, is_arrays
from nbtensor.training.learner import Learner
from nbtensor.training.optimizers import needs_closure
from nbtensor.training.run import Run
from nbtensor.training.stepping import ClosureStepper, OwnStepper, Stepper


class Batching(NamedTuple):
    size: int | None
    shuffle: bool
    replacement: bool


class Strategy:
    """All in this process. The subclass for a cluster lies above, behind a hook."""

    def feed(
        self, data: Any, dtype: DType, batching: Batching, *, resumable: bool, target: bool = True
    ) -> Feed:
        if isinstance(data, Batches):
            columns = checked_columns(data.columns, "The data", dtype, target=target)
            return ArrayFeed(columns, data.new_order(), dtype)
        if isinstance(data, Dataset):
            size, shuffle, replacement = batching
            data = Loader(data, size, shuffle=shuffle, replacement=replacement, dtype=dtype)
        if isinstance(data, Iterable) and not is_arrays(data, target=target):
            return IterableFeed(data, dtype, resumable=resumable, target=target)
        columns = checked_columns(data, "The data", dtype, target=target)
        return ArrayFeed(columns, RowOrder(len(columns[0]), *batching, False), dtype)

    def validation(self, data: Any, dtype: DType) -> Any:
        """Held-out data as the evaluator can read it."""
        return data

    def stepper(
        self,
        learner: Learner,
        feed: Feed,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None,
    ) -> Stepper:
        """From here on, `close` must be called."""
        kind: Callable[..., Stepper] = Stepper if learner.step is None else OwnStepper
        if learner.step is None and needs_closure(learner.optimizer):
            kind = ClosureStepper
        return kind(learner, compile, run, labels, threads)

    def close(self) -> None:
        """Leave nothing running or held."""

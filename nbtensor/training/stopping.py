"""Ending a run when it has stopped getting better."""

import math
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from nbtensor.capture.undo import overwrite
from nbtensor.data.batching import positive
from nbtensor.graph.devices import Array, copied
from nbtensor.training.evaluation.metrics import higher_is_better
from nbtensor.training.learner import Learner
from nbtensor.training.run import Run

_MODES = {True: "max", False: "min", None: None}


@dataclass(frozen=True)
class EarlyStopping:
    """When `fit` is to give up: after `patience` evaluations in a row that beat no earlier one.

    Args:
        patience: How many such evaluations end the run. None never ends it.
        monitor: The name in the history to go by, such as "val_loss" or "val_accuracy".
        mode: Whether "min" or "max" is best. Needed only for a metric of your own.
        min_delta: By how much a value must beat the best to count as better.
        restore_best: End with the weights of the best evaluation, not the last ones.
    """

    patience: int | None = 5
    _: KW_ONLY
    monitor: str = "val_loss"
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0
    restore_best: bool = True

    def __post_init__(self) -> None:
        if self.patience is not None:
            positive("patience", self.patience)
        if not 0 <= self.min_delta < math.inf:
            raise ValueError(f"EarlyStopping: min_delta is {self.min_delta}. Give 0 or more.")
        if self._mode not in ("min", "max"):
            raise ValueError(
                f"EarlyStopping: mode is {self.mode!r}. Say whether mode='min' or mode='max' is "
                f"best for {self.monitor!r}."
            )

    @property
    def _mode(self) -> str | None:
        return self.mode or _MODES[higher_is_better(self.monitor)]


class BestWeights:
    """The best evaluation of one run, and the weights that it had."""

    def __init__(
        self, rule: EarlyStopping, measured: Collection[str] | None, learner: Learner, run: Run
    ) -> None:
        """`measured` is None if only an evaluation can tell the names."""
        self._rule, self._learner, self._run = rule, learner, run
        if measured is not None:
            self._check(measured)
        self.criterion = [rule.monitor, rule._mode, rule.restore_best]
        self.weights: dict[str, Array] = {}

    def consider(self) -> None:
        """Take note of the evaluation that has just been made."""
        rule, run = self._rule, self._run
        self._check([name for name in run._evaluated() if run.steps in run.steps_of(name)[-1:]])
        values, sign = run.history[rule.monitor], 1 if rule._mode == "min" else -1
        best = math.inf if run.best_step is None else sign * values[-1 - self._waited()]
        if sign * values[-1] < best - rule.min_delta:
            run.best_step = run.steps
            if rule.restore_best:
                self._learner.refresh()
                arrays: dict[str, Array] = {n: x._data for n, x in self._learner.tensors.items()}
                self.weights = {name: copied(array) for name, array in arrays.items()}

    def is_out_of_patience(self) -> bool:
        return self._rule.patience is not None and self._waited() >= self._rule.patience

    def restore(self) -> bool:
        """Whether there were weights to go back to."""
        self._learner.refresh()
        for name, value in self.weights.items():
            tensor = self._learner.tensors[name]
            overwrite(tensor, value)
        return bool(self.weights)

    def _check(self, measured: Collection[str]) -> None:
        if self._rule.monitor not in measured:
            others = f", or monitor one of {list(measured)}" if measured else ""
            raise ValueError(
                f"Early stopping goes by {self._rule.monitor!r}, which is not evaluated. Pass "
                f"validation=(X_val, y_val) and any metric that it needs{others}."
            )

    def _waited(self) -> int:
        """The number of evaluations since the best one. With no best yet, nothing is lost."""
        run = self._run
        if run.best_step is None:
            return 0
        return len(run.evaluated_at) - bisect_right(run.evaluated_at, run.best_step)

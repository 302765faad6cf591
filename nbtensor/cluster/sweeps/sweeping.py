"""`sweep`: it checks its arguments, and runs the trials here or on a cluster."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

import numpy as np

from nbtensor import hooks
from nbtensor.cluster import connection
from nbtensor.cluster.sweeps.grid import Config, configurations, same, word
from nbtensor.cluster.sweeps.remote import ClusterSweep
from nbtensor.cluster.sweeps.results import SweepResults, SweepStatus, Trial
from nbtensor.cluster.sweeps.trial import Attempt
from nbtensor.cluster.sweeps.weights import weights_in
from nbtensor.core import generator
from nbtensor.graph.errors import ClusterError
from nbtensor.training.monitor.watcher import RECORDER
from nbtensor.training.run import log

Live = bool | Literal["auto"]


def sweep(
    train: Callable[..., Any],
    grid: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    *,
    cluster: Any = None,
    metric: str | None = None,
    maximize: bool | None = None,
    seed: int | None = None,
    live: Live = "auto",
) -> "Sweep":
    """Call `train(**config)` for each configuration, with all their curves live in one plot.

        results = nbt.sweep(train, {"lr": [0.1, 0.01], "width": [16, 64]}, cluster=client)
        results.best.config

    A trial that fails keeps its error, and the others go on. After an interrupt or a
    `ClusterError`, `nbt.Sweep.recover()` gives what had finished.

    Args:
        train: Whatever `fit` or `live` records in it is plotted. It may return anything; a number,
            or the numbers in a dict, become metrics too. Weights that were made outside it are put
            back after each trial.
        grid: A dict of lists, for every combination of them, or a list of dicts.
        cluster: A `dask.distributed.Client`. Without one, the trials take turns in this process.
        metric: What ranks the trials. By default the first number that `train` returns, or else
            "val_loss", or else "loss".
        maximize: Whether more of it is better. It is needed for all but the loss and the metrics
            that `fit` knows by name, and can be given afterwards to `rank_by`.
        seed: Every trial starts from it, so that only the settings differ. By default it follows
            from `nbt.random.seed`. A setting called "seed" takes its place.
        live: "auto" shows the plot in a notebook and a progress bar in a terminal. True shows the
            bar anywhere else too, and False nothing.
    """
    if not callable(train):
        raise TypeError(f"sweep: train is {train!r:.60}. Pass the function itself, uncalled.")
    configs = configurations(grid)
    _check_signature(train, configs)
    if seed is None:
        # Not the caller's own seed: a trial would draw again the numbers that made its data.
        seed = int(np.random.SeedSequence(generator.get_state()[0]).generate_state(1)[0])
    elif not _is_seed(seed):
        raise ValueError(f"sweep: seed is {seed!r:.60}. Give a whole number from 0 to 2**32 - 1.")
    trials = [
        Trial(number, config, int(config["seed"] if _is_seed(config.get("seed")) else seed))
        for number, config in enumerate(configs)
    ]
    return Sweep(train, SweepResults(trials, metric, maximize)).resume(cluster=cluster, live=live)


class Sweep:
    """What `sweep` returns: its trials, in the order of the grid. It shows itself in a notebook.

    `results[3]` is a trial by its number, and `results[{"lr": 0.1}]` the one with those settings.
    """

    _interrupted: ClassVar["Sweep | None"] = None

    def __init__(self, train: Callable[..., Any] | None, results: SweepResults) -> None:
        self._train, self._results = train, results
        self._view: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Sweep, (None, self._results)  # a copy is only the record

    @property
    def status(self) -> SweepStatus:
        """One of "finished", "stopped" (by the button), "interrupted" and "failed"."""
        return self._results.status

    @property
    def seconds(self) -> float:
        """How long it ran."""
        return self._results.seconds

    @property
    def metric(self) -> str:
        """The name of what ranks the trials."""
        return self._results.goal()[0]

    @property
    def best(self) -> Trial:
        """The finished trial with the best `metric`."""
        if ranked := self._results.ranked():
            return ranked[0]
        raise ValueError(f"The sweep has no best trial. {self._results.why_no_best()}")

    def ranked(self) -> list[Trial]:
        """The finished trials that have a finite `metric`, best first."""
        if self._results.goal()[1] is None and self._results.scored():
            raise ValueError(f"The trials cannot be ranked yet. {self._results.why_no_best()}")
        return self._results.ranked()

    def rank_by(self, metric: str | None = None, *, maximize: bool | None = None) -> Self:
        """Change how the trials are ranked, as in `results.rank_by(maximize=True).best`.

        Args:
            metric: As for `sweep`. By default it stays as it is.
            maximize: As for `sweep`.
        """
        self._results.rank_by(self.metric if metric is None else metric, maximize)
        self._view = None  # so that it is shown afresh, even in the cell that ran it
        return self

    def where(self, /, **settings: Any) -> list[Trial]:
        """The trials with these settings, as in `results.where(lr=0.1)`."""
        known = self._results.settings
        for name in settings:
            if name not in known:
                raise KeyError(f"The sweep has no setting {name!r}. It has: {', '.join(known)}.")
        return [
            trial
            for trial in self
            if all(n in trial.config and same(trial.config[n], v) for n, v in settings.items())
        ]

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each trial: its settings, metrics and how it ended.

        A column whose name is taken gets an underscore after it.
        """
        results, columns = self._results, dict[str, list[Any]]()
        facts = "status", "steps", "seconds", "worker", "error"
        named: list[tuple[str, list[Any]]] = [
            *((n, [trial.config.get(n) for trial in self]) for n in results.settings),
            *((n, [trial.metrics.get(n, np.nan) for trial in self]) for n in results.names()),
            *((n, [getattr(trial, n) for trial in self]) for n in facts),
        ]
        for name, values in named:
            while name in columns:
                name += "_"
            columns[name] = values
        return import_module("pandas").DataFrame(columns).rename_axis("trial")

    @property
    def widget(self) -> Any:
        """The same view as an ordinary ipywidget."""
        return hooks.find("sweep_view")(self._results).widget()

    @classmethod
    def recover(cls) -> "Sweep":
        """The last sweep that an interrupt or an error kept from returning."""
        if cls._interrupted is None:
            raise LookupError("No sweep has been cut off in this process.")
        return cls._interrupted

    def resume(self, *, cluster: Any = None, live: Live = "auto") -> Self:
        """Run the trials that were stopped, from their start, and those that never began.

        Args:
            cluster: As for `sweep`. It need not be the one that the sweep began on.
            live: As for `sweep`.
        """
        if not (isinstance(live, bool) or live == "auto"):
            raise ValueError(f"sweep: live is {live!r:.60}. Choose 'auto', True or False.")
        if (train := self._train) is None:
            raise RuntimeError("A copy of a sweep has no train function. Call nbt.sweep again.")
        results, remote = self._results, None
        left = [trial for trial in self if trial.status in ("waiting", "stopped")]
        if cluster is not None and left:
            remote = ClusterSweep(connection.checked_client(cluster, "sweep"), train, results, left)
        for trial in left:
            trial.status = "waiting"
        results.status, results.stopping, results.fault, results.workers = (
            "running",
            False,
            None,
            None,
        )
        began, shown = time.monotonic() - results.seconds, False
        self._view = hooks.find("sweep_view")(results) if live and not RECORDER.get() else None
        try:
            shown = self._view is not None and self._view.start(insist=live is True)
            remote.run() if remote else _run_here(train, results, left)
            results.status = "stopped" if any(map(_is_unfinished, left)) else "finished"
        except BaseException as error:
            self._keep(error)
            raise
        finally:
            with results.lock:
                results.seconds = time.monotonic() - began
                for trial in left:
                    trial.status = "stopped" if trial.status == "running" else trial.status
            if self._view is not None:
                self._view.finish()
        if not shown and (failed := [trial for trial in left if trial.status == "failed"]):
            message = "nbtensor: %s of %s trials failed. The first is %r: %s"
            log.warning(message, len(failed), len(left), failed[0], failed[0].error)
        return self

    def _keep(self, error: BaseException) -> None:
        results, Sweep._interrupted = self._results, self
        interrupted = isinstance(error, KeyboardInterrupt)
        results.status = "interrupted" if interrupted else "failed"
        results.fault = None if interrupted else str(error)
        done = sum(not _is_unfinished(trial) for trial in self)
        advice = (
            f"{done:,} of {len(self):,} trials had ended. nbt.Sweep.recover() gives them, and its "
            "resume() runs the rest."
        )
        if isinstance(error, ClusterError):
            error.args = (f"{error} {advice}",)
        else:
            error.add_note(advice)

    def __len__(self) -> int:
        return len(self._results.trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._results.trials)

    def __getitem__(self, key: int | Mapping[str, Any]) -> Trial:
        if isinstance(key, str):
            raise TypeError(f"A sweep is indexed by number or by settings, not by {key!r:.60}.")
        if not isinstance(key, Mapping):
            return self._results.trials[key]
        if len(found := self.where(**key)) != 1:
            settings = ", ".join(f"{name}={word(value)}" for name, value in key.items())
            raise KeyError(f"{len(found)} trials have {settings}. where(...) gives any number.")
        return found[0]

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self._results.counts().items())
        return f"Sweep({counts})"

    def _ipython_display_(self) -> None:
        if self._view is None or not self._view.is_in_this_cell():
            self._view = hooks.find("sweep_view")(self._results)
            self._view.display(repr(self))

    def _display_(self) -> Any:  # marimo's hook
        return self.widget


def _run_here(train: Callable[..., Any], results: SweepResults, trials: list[Trial]) -> None:
    older = weights_in(train, [trial.config for trial in trials])
    for trial in trials:
        if results.stopping:
            return
        attempt = Attempt(
            trial.number,
            results.record_progress,
            lambda: results.stopping,
            checkpoints=results.checkpoints,
        )
        try:
            attempt.run(train, trial.config, trial.seed, older)
        finally:
            results.record_outcome(trial.number, attempt.outcome)
        if outer := RECORDER.get():  # a sweep inside a trial
            outer.check()


def _is_unfinished(trial: Trial) -> bool:
    return trial.status in ("waiting", "running", "stopped")


def _is_seed(value: Any) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) < 2**32


def _check_signature(train: Callable[..., Any], configs: list[Config]) -> None:
    """Refuse at once what would fail every trial."""
    try:
        signature = inspect.signature(train, follow_wrapped=False)
    except (TypeError, ValueError):  # it does not tell
        return
    for config in configs:
        try:
            signature.bind(**config)
            return
        except TypeError as error:
            reason = error
    raise TypeError(
        f"sweep: train({', '.join(signature.parameters)}) cannot be called with the grid's names "
        f"({', '.join(config)}): {reason}. Give it an argument for each name."
    )

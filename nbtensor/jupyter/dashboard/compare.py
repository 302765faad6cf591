"""`nbt.compare`: several runs on the same charts."""

from collections.abc import Iterable, Mapping
from typing import Any

from nbtensor.display.dashboard import DashboardState, ViewOptions, comparison
from nbtensor.jupyter.dashboard.live import LivePlot
from nbtensor.jupyter.live_output import LiveOutput
from nbtensor.jupyter.shell import first_name, in_notebook
from nbtensor.training.run import Run

Compared = Run | LivePlot


def compare(
    runs: Mapping[Any, Compared] | Iterable[Compared], *, log: bool | None = None
) -> "RunComparison":
    """Overlay the curves of some runs as they stand now, over a table of their last values.

    Args:
        runs: What `fit` or `live` returned: a dict by label, or a list, which is labelled with the
            names of the variables that hold them.
        log: Whether the loss has a log scale. By default its values decide.
    """
    if not isinstance(runs, Iterable) or isinstance(runs, str):
        raise TypeError(f"compare got {runs!r:.60}. Pass a list or a dict, as in compare([a, b]).")
    pairs = list(runs.items()) if isinstance(runs, Mapping) else _labelled(list(runs))
    if not 1 <= len(pairs) <= comparison.MOST_RUNS:
        raise ValueError(f"compare got {len(pairs):,} runs. Pass 1 to {comparison.MOST_RUNS}.")
    states: dict[str, DashboardState] = {}
    for key, run in pairs:
        label = str(key)
        if not isinstance(run, Compared):
            raise TypeError(f"compare: {label} is {run!r:.60}. Pass what fit or live returned.")
        states[f"{label} ({len(states) + 1})" if label in states else label] = _state(run)
    return RunComparison(states, ViewOptions(log=log))


class RunComparison:
    """What `compare` returns. It shows itself at the end of a cell."""

    def __init__(self, states: dict[str, DashboardState], view: ViewOptions) -> None:
        self._states, self._view = states, view

    @property
    def widget(self) -> Any:
        """The same view as an ordinary ipywidget."""
        return self._output().widget(instead=False)

    def __repr__(self) -> str:
        return f"Comparison({', '.join(self._states)})"

    def _ipython_display_(self) -> None:
        if not in_notebook():
            return print(self)
        output = self._output()
        output.open()
        output.set_idle()

    def _display_(self) -> Any:  # marimo's hook
        return self.widget

    def _output(self) -> LiveOutput:
        states = self._states
        return LiveOutput(repr(self), lambda view: comparison.pieces(states, view), view=self._view)


def _labelled(runs: list[Any]) -> list[tuple[Any, Any]]:
    labels = [first_name(run) for run in runs]
    if None in labels:  # a lone name is only that of the loop's variable
        labels = [f"run {number}" for number in range(1, len(runs) + 1)]
    return list(zip(labels, runs, strict=True))


def _state(run: Compared) -> DashboardState:
    state = DashboardState()
    state.read(run if isinstance(run, Run) else run._shown_run())
    return state

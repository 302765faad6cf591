"""The dashboard's Try on a copy: it trains on a thread, so that the controls still answer."""

import threading
from bisect import bisect_right
from statistics import fmean

from nbtensor.display.dashboard.series import Series
from nbtensor.display.dashboard.state import DashboardState, Trial
from nbtensor.jupyter.live_output import LiveOutput
from nbtensor.training.monitor.readings import Finding
from nbtensor.training.run import Run


def start(run: Run, kind: object, state: DashboardState, output: LiveOutput) -> None:
    with output.lock:
        reading = state.health.items[state.health.index(output.view.replay)][1]
        finding = next((f for f in reading.findings if f.kind == kind and f.remedy), None)
        if finding is None or state.trying:
            return
        state.trying, state.trial_fault = finding.kind, None

    def work() -> None:
        trial, fault = None, None
        try:
            trial = _tried(run, finding)
        except Exception as error:
            fault = finding.kind, f"The trial failed. {error}"
        with output.lock:
            state.trying, state.trial, state.trial_fault = None, trial, fault
        output.show()
        output.changed()

    threading.Thread(target=work, name="nbtensor-trial", daemon=True).start()


def _tried(run: Run, finding: Finding) -> Trial:
    copy = run.try_on_copy(finding)
    assert finding.remedy and copy._examiner
    figures = [
        (name, _last(run, name, copy.steps), _last(copy, name, copy.steps))
        for name, values in copy.history.items()
        if values and run.history.get(name) and run.steps_of(name)[0] <= copy.steps
    ]
    loss = Series.planned(copy.steps).extended(copy.steps_of("loss"), copy.history["loss"])
    return Trial(finding.kind, finding.remedy.words, loss, copy._examiner.readings(copy), figures)


def _last(run: Run, name: str, step: int) -> float:
    """Up to `step`, which a run may have passed. One batch's loss is noisy, so a few are taken."""
    values = run.history[name]
    values = values[: bisect_right(run.steps_of(name), step)] if run.steps > step else values
    count = min(max(len(values) // 10, 1), 200) if name == "loss" else 1
    return fmean(values[-count:]) if run.status != "diverged" else values[-1]

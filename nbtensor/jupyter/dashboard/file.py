"""`run.save`: a run's dashboard as one HTML file."""

from contextlib import suppress
from dataclasses import replace

from nbtensor.display.dashboard import DashboardState, ViewOptions, pieces
from nbtensor.display.dashboard.archive import archive
from nbtensor.display.dashboard.health import slots_for
from nbtensor.io.files import PathLike, as_path, replacing
from nbtensor.jupyter import assets
from nbtensor.jupyter.dashboard.screens import summaries
from nbtensor.training.run import Run


def save(run: Run, path: PathLike) -> None:
    target = as_path(path, "run.save")
    if target.suffix.lower() != ".html":
        raise ValueError(
            f"run.save writes a web page, but {target.name!r} does not end in .html. To keep the "
            "model, use run.predictor.save(path)."
        )
    if run in summaries:
        state, view, lock = summaries[run]
        with lock:
            state.read(run, state.speed)
            page = _page(state, ViewOptions(log=view.log, smoothing=view.smoothing))
    else:
        page = _page(_summary(run), ViewOptions())
    with replacing(target) as draft:
        draft.write_bytes(page.encode(errors="replace"))


def _page(state: DashboardState, view: ViewOptions) -> str:
    return assets.page(
        state.text(), "dashboard", "".join(pieces(state, view)), archive(state, view)
    )


def _summary(run: Run) -> DashboardState:
    """Of a run that had no dashboard, and so has no predictions to replay."""
    state = DashboardState()
    state.read(run)
    # A copy of a run may not know its layers, and nor does a run whose model has been altered.
    with suppress(ValueError, RuntimeError):
        if readings := run._readings():
            last = replace(readings[-1], findings=tuple(run.findings))
            state.health.items = [(one.step, one) for one in (*readings[:-1], last)]
            state.layer_slots = slots_for(len(last.layers))
            state.began_with_findings = bool(last.findings)
    return state

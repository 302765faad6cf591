"""Giving each evaluation's score to the optimisers whose schedule is a `PlateauDecay`."""

from collections.abc import Iterable

from nbtensor.optim.optimizer import Optimizer
from nbtensor.optim.schedules import PlateauDecay, plateau_in
from nbtensor.training.evaluation.metrics import higher_is_better
from nbtensor.training.named_losses import VALIDATION
from nbtensor.training.run import Run


def watching(optimizers: Iterable[Optimizer]) -> list[tuple[Optimizer, PlateauDecay]]:
    """Those that have such a schedule, each with it."""
    return [(each, found) for each in optimizers if (found := plateau_in(each.schedule))]


def observe(optimizers: Iterable[Optimizer], run: Run) -> None:
    """After an evaluation. If any score cannot be had, no optimiser is told."""
    scores = [(each, _score(schedule, run)) for each, schedule in watching(optimizers)]
    for optimizer, score in scores:
        optimizer.observe(score)


def _score(schedule: PlateauDecay, run: Run) -> float:
    known = [name for name in run.history if run.steps in run.steps_of(name)[-1:]]
    is_validated = any(name.startswith(VALIDATION) for name in known)
    name = schedule.monitor or (f"{VALIDATION}loss" if is_validated else "loss")
    if name not in known:
        raise ValueError(
            f"PlateauDecay goes by {name!r}, which is not evaluated. Pass validation= and any "
            f"metric that it needs, or give it one of {known} as monitor=."
        )
    if (higher := higher_is_better(name)) not in (None, schedule.mode == "max"):
        raise ValueError(
            f"PlateauDecay has mode={schedule.mode!r}, but a {'higher' if higher else 'lower'} "
            f"{name!r} is better. Pass mode={'max' if higher else 'min'!r}."
        )
    if name not in run._per_step:
        return run.history[name][-1]
    values = run.history[name][[0, *run.evaluated_at][-2] :]  # since the evaluation before
    return sum(values) / len(values)

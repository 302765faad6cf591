"""Calling `on_evaluation`, and taking in what it returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nbtensor.core import generator
from nbtensor.core.modes import Switch
from nbtensor.training.named_losses import as_float, check_names, is_number
from nbtensor.training.run import Run


@contextmanager
def aside() -> Iterator[None]:
    """For code that looks at the model in the middle of a run, such as to draw samples.

    It is out of training mode, and has random numbers of its own. Those are the same each time, so
    that two pictures differ only by what the model has learnt.
    """
    seed, _, _ = generator.get_state()
    with Switch(recording=False, training=False, evaluating=True), generator.preserved():
        generator.set_state(generator.seeded_by([seed]))
        yield


def call_back(function: Callable[[Run], Any], run: Run) -> None:
    """Numbers go into the history. Images and text wait for the dashboard."""
    with aside():
        result = function(run)
    if result is None:
        return
    if not isinstance(result, Mapping):
        raise TypeError(
            f"on_evaluation returned a {type(result).__name__}. Return None, or a dict such as "
            "{'error': error}."
        )
    measured = [name for name in run.history if run.steps in run.steps_of(name)[-1:]]
    check_names(list(result), measured, "on_evaluation")
    numbers = {name: as_float(value) for name, value in result.items() if is_number(value)}
    shown = {name: value for name, value in result.items() if name not in numbers}
    for name, value in shown.items():
        shape = tuple(getattr(value, "shape", ()))
        texts = value if isinstance(value, list | tuple) else [value]
        if len(shape) not in (3, 4) and not all(isinstance(text, str) for text in texts):
            what = f"has shape {shape}" if shape else f"is a {type(value).__name__}"
            raise TypeError(
                f"on_evaluation returned {name!r}, which {what}. Return a number, a text, or a "
                "batch of images with 3 or 4 axes."
            )
    run._add_values(numbers)
    run._shown |= {name: (run.steps, value) for name, value in shown.items()}

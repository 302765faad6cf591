"""The result of `probe` in a notebook: the model view of the same run."""

from typing import Any

from nbtensor.core.modes import Switch
from nbtensor.debug.probe.listening import Replacer
from nbtensor.debug.probe.probing import loss_of, signature_of, unchanged
from nbtensor.debug.probe.results import Experiment, Probe
from nbtensor.display import guard
from nbtensor.jupyter.explorer.show import Request, _view_of_call
from nbtensor.jupyter.shell import user_namespace


class _Rerun:
    """The model with its replacements and its loss. To `show_graph` it is a method of the model."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self.__self__ = experiment, experiment.model
        self.__signature__ = signature_of(experiment.function)
        self.__name__ = "forward" if experiment.loss is None else "loss"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        experiment = self._experiment
        with Switch(probe=Replacer(experiment.model, experiment.replace)):
            output = experiment.function(*args, **kwargs)
        return output if experiment.loss is None else loss_of(output, experiment.loss)


def probe_bundle(probe: Probe) -> dict[str, str]:
    experiment = probe._experiment

    def draw() -> dict[str, str]:
        is_plain = experiment.loss is None and not experiment.replace
        subject = experiment.function if is_plain else _Rerun(experiment)
        request = Request(labels=experiment.labels)
        with unchanged(experiment.model):
            view = _view_of_call(
                subject, experiment.inputs, experiment.keywords, user_namespace(), request
            )
        return view._repr_mimebundle_()

    return guard.attempt("a probe", draw) or {"text/plain": repr(probe)}

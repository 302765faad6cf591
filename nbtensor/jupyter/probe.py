"""The result of `probe` in a notebook: the model view of the same run."""

from typing import Any

import numpy as np

from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor
from nbtensor.debug.foreign import as_ours
from nbtensor.debug.probe.probing import prober_of, signature_of
from nbtensor.debug.probe.results import Experiment, Probe
from nbtensor.debug.probe.structures import tensors_in
from nbtensor.display import guard
from nbtensor.jupyter.explorer.show import Request, _view_of_call
from nbtensor.jupyter.front_end import Bundle
from nbtensor.jupyter.shell import user_namespace

_CHANGED = (
    "No picture: the model now gives other results, so its weights, its mode or its random numbers "
    "have changed. This probe keeps its values. Call probe again to see the model as it is."
)


class _Rerun:
    """The model with its replacements and its loss. To `show_graph` it is a method of the model."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self.__self__ = experiment, experiment.model
        self.__signature__ = signature_of(experiment.function)
        name = getattr(experiment.function, "__name__", "forward")
        self.__name__ = name if experiment.loss is None else "loss"
        self.results: list[Tensor] = []  # the tensors of the output, and then any loss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        experiment, prober = self._experiment, prober_of(self.__self__)
        with prober.replacing(experiment):
            output = experiment.function(*args, **kwargs)
        with pause():
            self.results = [x.detach() for x in tensors_in(as_ours(output))]
        if experiment.loss is None or (loss := prober.loss_of(output, experiment.loss)) is None:
            return output
        self.results.append(as_ours(loss))
        return loss

    def agrees_with(self, probe: Probe) -> bool:
        loss = None if self._experiment.loss is None else probe.loss
        wanted = tensors_in(as_ours([probe.output, loss]))
        return len(wanted) == len(self.results) and all(map(_are_alike, wanted, self.results))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """But for rounding: a probe takes apart what is otherwise fused."""
    a, b = first.numpy(), second.numpy()
    if a.shape != b.shape or a.dtype.kind not in "fc":
        return bool(np.array_equal(a, b))
    slack = 100 * np.finfo(a.dtype).eps * np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=0, atol=slack, equal_nan=True))


def probe_bundle(probe: Probe) -> Bundle:
    experiment = probe._experiment

    def draw() -> Bundle:
        subject, request = _Rerun(experiment), Request(labels=experiment.labels)
        with prober_of(experiment.model).unchanged(experiment.model):
            view = _view_of_call(
                subject, experiment.inputs, experiment.keywords, user_namespace(), request
            )
            if not subject.agrees_with(probe):
                return {"text/plain": f"{probe!r}\n{_CHANGED}"}
        return view._repr_mimebundle_()

    return guard.attempt("a probe", draw) or {"text/plain": repr(probe)}

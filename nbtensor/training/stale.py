"""Refusing an optimiser that is left over from an earlier model or an earlier run."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import GradientError
from nbtensor.graph.walk import ancestry
from nbtensor.nn.module import Module
from nbtensor.ops.sources import variable
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.learner import Learner

_NEGLIGIBLE = 1e-5  # of a schedule's peak; OneCycle ends below it
_MOST_LISTED = 4


def check_parameters(learner: Learner, loss: Tensor) -> None:
    """Raise if the optimiser holds parameters that have left the model, and lacks some of it.

    Either alone is fine: an optimiser may serve several models, or train a part of one.
    """
    params = learner.optimizer.params
    loose = [x for name, x in learner.others.items() if name.startswith("parameter.")]
    if not loose:
        return
    used = _variables_behind(loss)
    # A frozen tensor is no variable, so only a module can tell that it does not use one.
    can_tell = isinstance(learner.model, Module)
    old = [x for x in loose if x._storage not in used and (can_tell or x._storage.attached)]
    untrained = used - {param._storage for param in params}
    if can_tell:  # the loss may have weights that are not meant to learn
        untrained &= {x._storage for x in learner.weights.values()}
    if old and untrained:
        names = {x._storage: name for name, x in learner.tensors.items()}
        buffers: dict[Storage, Any] = {storage: storage.buffer for storage in untrained}
        new = (names.get(storage, f"a tensor of shape {x.shape}") for storage, x in buffers.items())
        raise GradientError(
            f"fit: the optimiser holds parameters that the model does not use, of shape "
            f"{_listed(str(x.shape) for x in old)}, but not {_listed(sorted(new))}, which would "
            "go untrained. After replacing a layer, make a new optimiser from model.parameters(). "
            "If those are meant to stay as they are, freeze them with requires_grad_(False)."
        )


def _variables_behind(loss: Tensor) -> set[Storage]:
    """The storages that `loss.backward()` would leave a gradient in."""
    trace, storages = MODE.get().trace, set[Storage]()
    for node in ancestry([traced_or_self(loss)._node()], lambda node: node.tracked):
        if node.op is variable and node.tracked:
            if trace:
                storage = trace.captured.get(node.inputs[0]) if node.inputs else None
            else:
                storage = node.attrs["owner"] and node.attrs["owner"]()
            if storage is not None:
                storages.add(storage)
    return storages


def _listed(words: Iterable[str]) -> str:
    listed = list(words)
    more = len(listed) - _MOST_LISTED
    return ", ".join(listed[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def check_schedule(optimizer: Optimizer) -> None:
    """Raise if the schedule has come down to 0, or next to it, and stays there."""
    schedule, taken = optimizer.schedule, optimizer.steps
    if schedule is None or not taken:
        return

    def factor(step: Any) -> float:
        return float(asarray(schedule(asarray(step, float64)), float64).reshape(()).item())

    if (now := factor(taken)) > _NEGLIGIBLE:
        return
    peak = max(map(factor, np.unique(np.linspace(0, taken, 32).round())))
    has_settled = now <= _NEGLIGIBLE * peak and factor(taken - 1) == now
    if peak <= 0 or not (now <= 0 or has_settled):
        return
    for ahead in np.unique(np.geomspace(1, 100 * taken, 64).round()):  # it may start again
        try:
            if factor(taken + ahead) > max(now, 0):
                return
        except LookupError:  # it reads from a table, which ends here
            break
    raise ValueError(
        f"fit: the optimiser has taken {taken:,} steps, and its schedule, {schedule!r}, has run "
        f"down to {now:g}, so the model would learn nothing. Make a new optimiser, or give this "
        "one a longer schedule, or set optimizer.schedule = None."
    )

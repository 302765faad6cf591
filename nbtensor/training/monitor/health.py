"""How each layer is learning, measured on a sample with one pass that leaves no trace."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.core.modes import pause, record
from nbtensor.core.nests import leaves_of
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry
from nbtensor.optim import clipping
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.monitor.watcher import LayerHealth
from nbtensor.training.state import Learner, no_trace

Idle = tuple[float, Literal["dead", "saturated"]]
Layer = tuple[str, str]  # its name and its kind

_RANGES = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}
_EDGE = 0.01  # of the range, at each end; the slope there is under 4% of its peak
_MOSTLY = 0.9  # of the sample
_FEWEST_VALUES = 8  # from which to call a unit idle
_TOO_IDLE = 0.6  # a sound ReLU layer has up to half of its units off on a narrow input
_TOO_FAST, _TOO_SLOW, _VANISHING = 0.3, 1e-7, 1e-4
_CHANNELS_FIRST = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm")


def measure(learner: Learner, batch: Sequence[Tensor], *, eager: bool) -> list[LayerHealth]:
    """A report for each layer with weights that are being trained, in the model's order."""
    layers = _layers(learner)
    with interrupts_deferred(), no_trace(learner, eager), np.errstate(all="ignore"):
        with record(keep=True):
            output = learner.model(*batch[:-1])
            loss = learner.loss(output, batch[-1])
        idle = _idle_units(output, layers)
        loss.backward()
        grads = {p: p.grad for ps in layers.values() for p in ps if p.grad is not None}
        with pause():
            updates = _updates(learner.optimizer, grads)
        found = {}
        for layer, params in layers.items():
            size, weight = sum(p.size for p in params), _norm(params)
            gradient = _norm([grads[p] for p in params if p in grads]) / math.sqrt(size)
            moves = [updates[p] for p in params if p in updates]
            found[layer] = gradient, _norm(moves) / weight if weight and updates else None
    largest = max((gradient for gradient, _ in found.values() if gradient < math.inf), default=0)
    reports = []
    for layer, (gradient, update) in found.items():
        share, kind = idle.get(layer, (None, None))
        hint = _hint(gradient, largest, update, idle.get(layer), learner.optimizer)
        reports.append(LayerHealth(*layer, gradient, update, share, kind, hint))
    return reports


def _layers(learner: Learner) -> dict[Layer, list[Tensor]]:
    left = {param for param in learner.optimizer.params if param._storage.attached and param.size}
    layers: dict[Layer, list[Tensor]] = {}
    for name, tensor in learner.tensors.items():
        if tensor in left:
            left.remove(tensor)
            path = name if name in learner.others else name.rpartition(".")[0]
            while path and path not in learner.modules and name in learner.weights:
                path = path.rpartition(".")[0]  # it is in a list of parameters
            kind = type(learner.modules.get(path, tensor)).__name__
            layers.setdefault((path or kind, kind), []).append(tensor)
    return layers


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.sqrt(sum(float(np.square(x.numpy(), dtype=np.float64).sum()) for x in tensors))


def _updates(optimizer: Optimizer, grads: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """How far the optimiser would move each parameter. Its rule is pure, so nothing moves."""
    grads = clipping.limited(grads, optimizer.clip_value, optimizer.clip_norm)
    with suppress(NotImplementedError):  # it has its own `step`, and no rule
        return {
            param: rule.update(param, grads[param], rule._state_of(param))[0] - param
            for rule, params in list(optimizer._rules(optimizer._factor()))
            for param in params
            if param in grads
        }
    return {}


def _idle_units(output: Any, layers: dict[Layer, list[Tensor]]) -> dict[Layer, Idle]:
    """For each layer, the first activation that follows it."""
    owners = {param._storage.node: layer for layer, params in layers.items() for param in params}
    ends = [x._node() for x in leaves_of(output) if isinstance(x, Tensor)]
    latest: dict[Node, tuple[int, Layer]] = {}  # the last layer on the way to each node, and when
    found: dict[Layer, Idle] = {}
    for node in ancestry(ends):
        marks = [(node.number, owners[x]) if x in owners else latest.get(x) for x in node.inputs]
        if not (known := [mark for mark in marks if mark]):
            continue
        _, layer = latest[node] = max(known)
        # A last sigmoid saturates when the model is sure, which is no fault.
        if node.op.name in ("relu", *_RANGES) and node not in ends and layer not in found:
            values = np.asarray(move(node.value, CPU))
            axis = 1 if layer[1].startswith(_CHANNELS_FIRST) else -1
            if values.ndim > 1 and values.size >= _FEWEST_VALUES * values.shape[axis] > 0:
                units = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
                found[layer] = _idle(node.op.name, units)
    return found


def _idle(op: str, units: NDArray[Any]) -> Idle:
    if op == "relu":
        return float((units == 0).all(0).mean()), "dead"
    low, high = _RANGES[op]
    edge = _EDGE * (high - low)
    flat = (units < low + edge) | (units > high - edge)
    return float((flat.mean(0) >= _MOSTLY).mean()), "saturated"


def _hint(
    gradient: float, largest: float, update: float | None, idle: Idle | None, optimizer: Optimizer
) -> str | None:
    if not math.isfinite(gradient):
        return "Its gradient is not finite. Lower the learning rate, or scale the data."
    if idle and idle[0] >= _TOO_IDLE:
        way_out = {
            "dead": "Lower the learning rate, or try LeakyReLU.",
            "saturated": "Scale the inputs, or start from smaller weights.",
        }
        return f"{idle[0]:.0%} of its units are {idle[1]}. {way_out[idle[1]]}"
    if update is not None and update > _TOO_FAST:
        return f"One step changes its weights by {update:.0%}. Lower the learning rate."
    if not gradient and largest:
        return "No gradient reaches it. Look for dead units or a detach() after it."
    if gradient < _VANISHING * largest:
        return "Its gradient is vanishing. Try ReLU, normalisation or fewer layers."
    if gradient and update is not None and update < _TOO_SLOW and optimizer.current_lr:
        return "Its weights hardly move. If the loss is still high, raise the learning rate."
    return None

"""How each layer is learning: two ways to measure that, and one set of thresholds and hints.

`fit` has the model, the loss and a sample, so `measure` makes an extra pass that leaves no trace.
Of a loop of the user's own only the weights and gradients can be seen, which `LoopHealth` reads.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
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
from nbtensor.training.learner import Learner
from nbtensor.training.monitor.watcher import LayerHealth

Idle = tuple[float, Literal["dead", "saturated"]]
Layer = tuple[str, str]  # its name and its kind

# What gets a hint
_TOO_IDLE = 0.6  # a sound ReLU layer has up to half of its units off on a narrow input
_TOO_FAST, _TOO_SLOW = 0.3, 1e-7  # an update, over the weights
_VANISHING = 1e-4  # a gradient, over the largest layer's

# What counts as an idle unit
_RANGES = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}
_EDGE = 0.01  # of the range, at each end; the slope there is under 4% of its peak
_MOSTLY = 0.9  # of the sample
_FEWEST_VALUES = 8
_CHANNELS_FIRST = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm")


def _with_hints(layers: list[LayerHealth], lr: float | None) -> list[LayerHealth]:
    largest = max((layer.gradient for layer in layers if layer.gradient < math.inf), default=0)
    return [replace(layer, hint=_hint(layer, largest, lr)) for layer in layers]


def _hint(layer: LayerHealth, largest: float, lr: float | None) -> str | None:
    """`largest` is the largest layer's gradient, and `lr` the learning rate if it is known."""
    gradient, update = layer.gradient, layer.update
    if not math.isfinite(gradient):
        return "Its gradient is not finite. Lower the learning rate, or scale the data."
    if layer.idle_kind and (layer.idle or 0) >= _TOO_IDLE:
        way_out = {
            "dead": "Lower the learning rate, or try LeakyReLU.",
            "saturated": "Scale the inputs, or start from smaller weights.",
        }
        return f"{layer.idle:.0%} of its units are {layer.idle_kind}. {way_out[layer.idle_kind]}"
    if update is not None and update > _TOO_FAST:
        return f"One step changes its weights by {update:.0%}. Lower the learning rate."
    if not gradient and largest:
        return "No gradient reaches it. Look for dead units or a detach() after it."
    if gradient < _VANISHING * largest:
        return "Its gradient is vanishing. Try ReLU, normalisation or fewer layers."
    if gradient and update is not None and update < _TOO_SLOW and lr != 0:
        return "Its weights hardly move. If the loss is still high, raise the learning rate."
    return None


def _norm(tensors: Sequence[Any]) -> float:
    return math.sqrt(sum((x * x).sum().item() for x in map(_upcast, tensors)))


def _upcast(x: Any) -> Any:
    """In float16 the square of 300 is infinite, and that of 1e-4 is 0."""
    if isinstance(x, Tensor):
        return x.detach().astype("float64")
    # PyTorch has no float64 on some devices.
    return x.float() if str(x.dtype).endswith("float16") else x


# With an extra pass


def measure(learner: Learner, batch: Sequence[Tensor], *, eager: bool) -> list[LayerHealth]:
    """A report for each layer with weights that are being trained, in the model's order."""
    layers = _layers(learner)
    draws = learner.undoing_draws() if eager else nullcontext()
    with interrupts_deferred(), draws, learner.dry_run(eager=eager), np.errstate(all="ignore"):
        with record(keep=True):
            output = learner.model(*batch[:-1])
            loss = learner.loss(output, batch[-1])
        idle = _idle_units(output, layers)
        loss.backward()
        grads = {p: p.grad for ps in layers.values() for p in ps if p.grad is not None}
        with pause():
            updates = _updates(learner.optimizer, grads)
        found = []
        for layer, params in layers.items():
            size, weight = sum(p.size for p in params), _norm(params)
            gradient = _norm([grads[p] for p in params if p in grads]) / math.sqrt(size)
            moves = [updates[p] for p in params if p in updates]
            update = _norm(moves) / weight if weight and updates else None
            found.append(LayerHealth(*layer, gradient, update, *idle.get(layer, (None, None))))
    return _with_hints(found, learner.optimizer.current_lr)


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


# From outside a loop


class LoopHealth:
    """Reads a module of ours or of PyTorch: `begin` at one step, and `end` at a later one.

    An update is the change in between, and a unit is dead if none of its weights has a gradient.
    """

    def __init__(self, model: Any) -> None:
        self.layers: dict[str, list[Any]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.layers.setdefault(name.rpartition(".")[0], []).append(parameter)
        self._kinds = {name: type(module).__name__ for name, module in model.named_modules()}
        self._before: dict[str, list[Any]] = {}

    def begin(self) -> None:
        # PyTorch's `detach` shares the values, and the product copies them.
        self._before = {name: [p.detach() * 1 for p in ps] for name, ps in self.layers.items()}

    def end(self, steps: int, lr: float | None = None) -> list[LayerHealth]:
        """A report for each layer that has a gradient now, `steps` steps after `begin`."""
        before, self._before = self._before, {}
        found = []
        for name, params in self.layers.items():
            if not (grads := [p.grad.detach() for p in params if p.grad is not None]):
                continue
            kind, weight = self._kinds.get(name, ""), _norm(before[name])
            gradient = _norm(grads) / math.sqrt(sum(math.prod(grad.shape) for grad in grads) or 1)
            moves = [p.detach() - old for p, old in zip(params, before[name], strict=True)]
            update = _norm(moves) / weight / steps if weight else None
            idle = _without_gradient(grads[0], kind) or (None, None)
            found.append(LayerHealth(name or "model", kind, gradient, update, *idle))
        return _with_hints(found, lr)


def _without_gradient(grad: Any, kind: str) -> Idle | None:
    if not kind.startswith(("Linear", "Conv")) or "Transpose" in kind or grad.ndim < 2:
        return None
    units = grad.shape[0]
    return int((abs(grad).reshape(units, -1).sum(1) == 0).sum()) / units, "dead"

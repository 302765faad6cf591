"""Measuring how each layer is learning, with an extra pass on a sample that leaves no trace."""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.core.modes import Switch, pause, record
from nbtensor.core.tensor import Tensor
from nbtensor.debug.probe.structures import map_tensors, tensors_in
from nbtensor.graph.devices import CPU, move, using
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry
from nbtensor.optim import clipping
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.evaluation import class_predictions
from nbtensor.training.evaluation.comparison import Comparison, Loss, compare
from nbtensor.training.learner import Learner
from nbtensor.training.monitor.class_targets import optimism
from nbtensor.training.monitor.readings import (
    GRADIENT_RANGE,
    Guess,
    LayerHealth,
    Reading,
    distribution,
    spaced,
)
from nbtensor.training.rehearsal import is_pure, rehearsing

Layer = tuple[str, str]  # its name and its kind

RANGES = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}
ACTIVATIONS = ("relu", "leaky_relu", "elu", "silu", "mish", "gelu", "gelu_tanh", *RANGES)
_EDGE = 0.01  # of the range, at each end; the slope there is under 4% of its peak
_FEWEST_VALUES = 8  # of a unit, to call it dead
_CHANNELS_FIRST = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm")
_GATED = ("LSTM", "GRU")  # a gate that is shut or wide open is doing its job
_MOVES = ("reshape", "transpose", "index", "copy", "astype")
_INCLUDES = {
    "cross_entropy": "softmax",
    "log_softmax": "softmax",
    "softmax": "softmax",
    "binary_cross_entropy_with_logits": "sigmoid",
}


def as_numpy(x: Any) -> NDArray[Any]:
    """Of a tensor of ours or of PyTorch, which has dtypes that NumPy lacks."""
    return x.numpy() if isinstance(x, Tensor) else x.detach().cpu().float().numpy()


def norm(tensors: Sequence[Any]) -> float:
    return math.sqrt(sum(map(_sum_of_squares, tensors)))


def _sum_of_squares(x: Any) -> float:
    """In float16 the square of 300 is infinite, and that of 1e-4 is 0."""
    if isinstance(x, Tensor):
        with using(x.device):
            data: Any = x._data
            flat = data.reshape(-1).astype(np.float64)
            return float(flat @ flat)
    wide = x.float() if str(x.dtype).endswith("float16") else x  # some devices have no float64
    return float((wide * wide).sum().item())


def weight_figures(params: Sequence[Any], grads: Sequence[Any]) -> dict[str, Any]:
    """The fields of a `LayerHealth` that its parameters and their gradients give."""

    def some(x: Any) -> NDArray[Any]:
        return move(spaced(x._data), CPU) if isinstance(x, Tensor) else as_numpy(spaced(x.detach()))

    def largest(tensors: Sequence[Any]) -> Any:
        return max(tensors, key=lambda x: math.prod(x.shape))

    sizes = np.abs(some(largest(grads))) if grads else np.zeros(1)
    return {
        "gradients": distribution(sizes, GRADIENT_RANGE, log=True),
        "shape": tuple(largest(params).shape),
        "weight_std": float(some(largest(params)).std(dtype=np.float64)),
    }


def output_figures(values: NDArray[Any], op: str | None, kind: str, hidden: bool) -> dict[str, Any]:
    """Those that its output gives, after the activation `op`.

    Only a `hidden` layer can be idle: a last sigmoid saturates when the model is sure.
    """
    found = {"activation": op, "activations": distribution(values, RANGES.get(op or ""))}
    if not hidden or not values.size or values.ndim < 2 or kind.startswith(_GATED):
        return found
    if op in RANGES:
        (low, high), some = RANGES[op], spaced(values)
        edge = _EDGE * (high - low)
        stuck = float((some < low + edge).mean()), float((some > high - edge).mean())
        return found | {"stuck": stuck, "idle": sum(stuck), "idle_kind": "saturated"}
    axis = 1 if kind.startswith(_CHANNELS_FIRST) else values.ndim - 1
    if op == "relu" and values.size >= _FEWEST_VALUES * values.shape[axis]:
        alive = values.any(axis=tuple(n for n in range(values.ndim) if n != axis))
        return found | {"idle": float((~alive).mean()), "idle_kind": "dead"}
    return found


def measure(
    learner: Learner,
    batch: Sequence[Tensor],
    optimizer: Optimizer | None,
    step: int,
    *,
    eager: bool,
    batch_size: int | None = None,
) -> Reading:
    """Of each layer with weights that are being trained, in the model's order.

    A loss that is a sum over the rows is scaled to `batch_size`, so that it is that of a step.
    """
    layers = _layers(learner)
    draws = learner.undoing_draws() if eager else nullcontext()
    with interrupts_deferred(), draws, learner.dry_run(eager=eager), np.errstate(all="ignore"):
        with record(keep=True):
            output, loss = learner.forward(batch)
            scale, has_target = 1.0, learner.loss is not None
            if batch_size and has_target and _is_sum(learner, output, batch[-1], loss.item()):
                loss = loss * (scale := batch_size / len(batch[-1]))
        ends = [x._node() for x in tensors_in(output)]
        outputs, largest_input = layer_outputs(ends, _owners(layers))
        twice = applied_twice(loss._node())
        loss.backward()
        grads = {p: p.grad for ps in layers.values() for p in ps if p.grad is not None}
        with pause():
            updates = _updates(optimizer, grads) if optimizer else {}
            baselines = _baselines(learner, output, batch[-1], scale) if has_target else {}
        return Reading(
            _layer_healths(layers, grads, updates, outputs, step),
            step,
            len(batch[0]),
            loss.item(),
            twice=twice,
            ends_in_softmax=isinstance(output, Tensor) and ends[0].op.name == "softmax",
            unreached=_unreached(learner, layers, grads),
            largest_input=largest_input,
            **baselines,
        )


def measure_step(learner: Learner, batch: Sequence[Tensor], step: int) -> Reading | None:
    """The same for a step of the user's own. None if it has effects that cannot be undone."""
    if not is_pure(learner, batch):
        return None
    layers = _layers(learner)
    with interrupts_deferred(), rehearsing(learner, pure=True) as seen, np.errstate(all="ignore"):
        with Switch(keep=True):
            ends = [x._node() for x in tensors_in(learner.call(batch))]
        grads, updates = dict[Tensor, Tensor](), dict[Tensor, Tensor]()
        with pause():
            for optimizer, own in seen.items():
                grads |= own
                updates |= _updates(optimizer, own)
        return Reading(
            _layer_healths(layers, grads, updates, layer_outputs(ends, _owners(layers))[0], step),
            step,
            len(batch[0]),
            twice=next(filter(None, map(applied_twice, ends)), None),
            unreached=_unreached(learner, layers, grads),
        )


def _layer_healths(
    layers: dict[Layer, list[Tensor]],
    grads: dict[Tensor, Tensor],
    updates: dict[Tensor, Tensor],
    outputs: dict[Layer, dict[str, Any]],
    step: int,
) -> tuple[LayerHealth, ...]:
    found = []
    for layer, params in layers.items():
        size, weight = sum(p.size for p in params), norm(params)
        own = [grads[p] for p in params if p in grads]
        moves = [updates[p] for p in params if p in updates]
        update = norm(moves) / weight if weight and updates else None
        figures = weight_figures(params, own) | outputs.get(layer, {})
        gradient = norm(own) / math.sqrt(size)
        found.append(LayerHealth(*layer, gradient, update, step=step, **figures))
    return tuple(found)


def _unreached(
    learner: Learner, layers: dict[Layer, list[Tensor]], grads: dict[Tensor, Tensor]
) -> tuple[str, ...]:
    left_out = {p for params in layers.values() for p in params} - grads.keys()
    return tuple(name for name, x in learner.weights.items() if x in left_out)


def _layers(learner: Learner) -> dict[Layer, list[Tensor]]:
    left = {param for param in learner.params if param._storage.attached and param.size}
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


def _owners(layers: dict[Layer, list[Tensor]]) -> dict[Any, Layer]:
    return {param._storage.node: layer for layer, params in layers.items() for param in params}


def layer_outputs(
    ends: list[Node], owners: dict[Node, Layer]
) -> tuple[dict[Layer, dict[str, Any]], float | None]:
    """For each layer, the figures of its first activation. And the first layer's largest input.

    `owners` has the layer of each parameter's node.
    """
    owners = dict(owners)
    latest: dict[Node, tuple[int, Layer]] = {}  # the last layer on the way to each node, and when
    own: dict[Layer, Node] = {}
    after: dict[Layer, Node] = {}
    picked: dict[Node, Node] = {}  # of a node with several results, the first that is used
    largest, last_use = None, 0
    for node in ancestry(ends):
        if read := getattr(getattr(node.op, "original", None), "layer_figures", None):
            by_path, largest = read()  # one node stands for a whole model of PyTorch's
            return {x: by_path[x[0]] for x in owners.values() if x[0] in by_path}, largest
        if node.op.name == "pick" and (not node.attrs["part"] or node.inputs[0] not in picked):
            picked[node.inputs[0]] = node
        if node.op.name in _MOVES and node.inputs[0] in owners:  # such as weight.T
            owners[node] = owners[node.inputs[0]]
            continue
        marks = [(node.number, owners[x]) if x in owners else latest.get(x) for x in node.inputs]
        if not (known := [mark for mark in marks if mark]):
            continue
        number, layer = latest[node] = max(known)
        if number == node.number:
            given = [x for x in node.inputs if x not in owners and x.dtype.kind == "f"]
            if not own and given and given[0].value is not None and given[0].value.size:
                largest = float(abs(given[0].value).max())
            own |= {owners[x]: node for x in node.inputs if x in owners}
            last_use = max(last_use, number)
        elif node.op.name in ACTIVATIONS:
            after.setdefault(layer, node)
    found = {}
    for layer, node in (own | after).items():
        value = node.value[0] if node.parts and node.value else picked.get(node, node).value
        if value is not None:
            op = node.op.name if layer in after else None
            values = np.asarray(move(value, CPU))
            found[layer] = output_figures(values, op, layer[1], node.number < last_use)
    return found, largest


def _is_sum(learner: Learner, output: Any, target: Tensor, loss: float) -> bool:
    """Whether the same rows twice give twice the loss."""

    def doubled(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(doubled, x))
        return x[np.tile(np.arange(len(target)), 2)] if x.shape[:1] == target.shape[:1] else x

    with suppress(Exception), pause():  # as for the baselines
        return 1.9 < learner.loss(doubled(output), doubled(target)).item() / loss < 2.1
    return False


def applied_twice(loss: Node) -> str | None:
    for node in ancestry([loss]):
        if included := _INCLUDES.get(node.op.name):
            source = node.inputs[0]
            while source.op.name in _MOVES and source.inputs:
                source = source.inputs[0]
            if source.op.name == included and source.tracked:
                return included
    return None


def _baselines(learner: Learner, output: Any, target: Tensor, scale: float) -> dict[str, Any]:
    """What a model that ignores its inputs would score, and the class that this one favours."""
    with suppress(Exception):  # a loss of the user's own may not take other scores
        found = compare(learner.loss, output, target)
        if found and found.of_classes and (ways := class_predictions.thresholds(found)):
            classified = class_predictions.classify(found, ways[0])
            counts = np.bincount(classified.actual, minlength=classified.classes)
            shares = counts / counts.sum()
            favourite = int(np.bincount(classified.predicted.clip(0)).argmax())
            predicted = float((classified.predicted == favourite).mean())
            guess = Guess(favourite, predicted, float(shares[favourite]))
            chance, constant = _blind_losses(learner.loss, output, target, found, ways[0], counts)
            if not 0 < chance < math.inf:
                return {"guess": guess}
            best = scale * constant if constant > 0 and shares.max() < 1 else None
            return {"guess": guess, "chance": scale * chance, "constant_loss": best}
        if isinstance(output, Tensor) and output.size == target.size and target.dtype.kind == "f":
            mean = (target * 0 + target.mean(axis=0)).reshape(output.shape)
            constant = scale * float(learner.loss(mean, target))
            return {"constant_loss": constant if 0 < constant < math.inf else None}
    return {}


def _blind_losses(
    loss: Loss,
    output: Any,
    target: Tensor,
    found: Comparison,
    threshold: float | None,
    counts: NDArray[Any],
) -> tuple[float, float]:
    """That of an even guess, and the least that is found for an answer that ignores the inputs.

    The loss may be a sum, or have weights or smoothing, so it is asked itself.
    """
    classes, shares = len(counts), (counts / counts.sum()).clip(1e-6, 1 - 1e-6)
    floats = [x for x in tensors_in(output) if x.dtype.kind == "f" and x.ndim]
    wide = [x for x in floats if threshold is None and x.shape[-1] == classes]
    scores = next((x for x in (*floats, *wide) if x.size == found.scores.size), None)
    if scores is None and not wide:
        return math.nan, math.nan
    scores = wide[0] if scores is None else scores

    def answer(row: Any) -> float:
        """With `row` for all the scores, and the mean of the batch for anything else."""

        def same(x: Tensor) -> Tensor:
            if x is scores and row is not None:
                return x * 0 + asarray(row, x.dtype, device=x.device)
            return x * 0 + x.mean(axis=0) if x.dtype.kind == "f" and x.ndim else x

        return float(loss(map_tensors(same, output), target))

    even, usual = -math.log(classes) * (threshold is None), np.log(shares)
    if found.form != "softmax":
        usual -= np.log1p(-shares)
    if found.form == "probabilities":
        even, usual = 0.5, shares
    if threshold is not None:
        usual = usual[1]
    elif scores.shape[-1] != classes:  # an image has its classes second
        usual = usual.reshape(-1, *[1] * (scores.ndim - 2))
    chance = answer(even)
    by_shares = answer(usual) + chance / math.log(classes) * optimism(counts)
    # A model that has learnt nothing ends at the best constant, whatever the weights.
    return chance, min(chance, by_shares, answer(None))

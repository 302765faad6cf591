"""The health of the layers in a loop of the user's own, which is watched and not run again."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import numpy as np

from nbtensor.core.modes import MODE, pause
from nbtensor.core.nests import unwrapped
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.debug.probe.structures import leaves_in
from nbtensor.training.monitor.health import as_numpy, norm, output_figures, weight_figures
from nbtensor.training.monitor.loop_loss import LoopLoss, Scores
from nbtensor.training.monitor.readings import LayerHealth, Reading

_ACTIVATIONS = {"LeakyReLU": "leaky_relu"} | {
    kind: kind.lower() for kind in ("ReLU", "Tanh", "Sigmoid", "ELU", "SiLU", "Mish", "GELU")
}
_MOST_ELEMENTS = 1 << 18  # of one layer's output


class LoopHealth:
    """Reads a module of ours or of PyTorch: `begin` at one step, and `end` at a later one.

    An update is the change in between, and forward hooks see the first recorded pass in between.
    """

    def __init__(self, model: Any) -> None:
        self.layers: dict[str, list[Any]] = {}
        self._names: dict[int, str] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.layers.setdefault(name.rpartition(".")[0], []).append(parameter)
                self._names[id(parameter)] = name
        self._modules = dict(model.named_modules())
        self._kinds = {name: type(module).__name__ for name, module in self._modules.items()}
        self._before: dict[str, list[Any]] = {}
        self._pass = _Pass()
        self._hooks: list[Any] = []
        self._may_hook = True
        self._loss = LoopLoss()

    def begin(self) -> None:
        self.close()
        self._copy_weights()
        self._pass = seen = _Pass()
        for name, module in self._modules.items() if self._may_hook else ():
            if name in self.layers:
                hook = partial(seen.layer, name)
            elif self._kinds[name] in _ACTIVATIONS:
                hook = partial(seen.activation, _ACTIVATIONS[self._kinds[name]])
            else:
                continue
            if hasattr(module, "register_forward_hook"):
                self._hooks.append(module.register_forward_hook(hook))
        model: Any = self._modules.get("")
        if self._hooks and hasattr(model, "register_forward_hook"):
            self._hooks.append(model.register_forward_hook(seen.model))

    def is_ready(self) -> bool:
        """Whether the steps since `begin` are enough for `end`."""
        return True

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._pass.close()

    def end(self, steps: int, step: int = 0, loss: float | None = None) -> Reading | None:
        """Of each layer that has a gradient at `step`, which is `steps` steps after `begin`.

        `loss` is the first that the loop has logged since `begin`.
        """
        self.close()
        before, self._before, seen, self._pass = self._before, {}, self._pass, _Pass()
        steps = min(steps, seen.count or steps)  # a loop may begin to count at any step
        last = next(reversed(seen.outputs or self.layers), None)
        found = []
        for name, params in self.layers.items():
            if not (grads := [g.detach() for g in map(self._gradient, params) if g is not None]):
                continue
            kind, weight = self._kinds.get(name, ""), norm(before[name])
            gradient = norm(grads) / math.sqrt(sum(math.prod(grad.shape) for grad in grads) or 1)
            update = self._move(name, before[name], steps) / weight if weight else None
            with np.errstate(all="ignore"):
                figures = weight_figures(before[name], grads)
                figures |= self._output(name, seen, name != last)
            if name != last and not figures.get("activation"):
                figures |= _without_gradient(grads[0], kind)
            found.append(LayerHealth(name or "model", kind, gradient, update, step=step, **figures))
        unreached = [p for ps in self.layers.values() for p in ps if self._gradient(p) is None]
        names = tuple(self._names[id(p)] for p in unreached)
        if not found:
            return None
        # A step that shows the hooks no values is compiled, and they would have it compiled again.
        self._may_hook = bool(seen.outputs)
        figures = self._loss.figures(seen.scores(), loss)
        return Reading(
            tuple(found), step, unreached=names, largest_input=seen.largest_input, **figures
        )

    def _copy_weights(self) -> None:
        # PyTorch's `detach` shares the values, and the product copies them.
        self._before = {name: [p.detach() * 1 for p in ps] for name, ps in self.layers.items()}

    def _gradient(self, parameter: Any) -> Any:
        return parameter.grad

    def _move(self, name: str, before: list[Any], steps: int) -> float:
        """How far a layer's weights go in one step."""
        pairs = zip(self.layers[name], before, strict=True)
        return norm([p.detach() - old for p, old in pairs]) / steps

    def _output(self, name: str, seen: "_Pass", hidden: bool) -> dict[str, Any]:
        found = seen.outputs.get(name)
        return output_figures(*found, self._kinds.get(name, ""), hidden) if found else {}


class _Pass:
    """Each layer's first output, or that of the activation module which follows it."""

    def __init__(self) -> None:
        self.outputs: dict[str, tuple[Any, str | None]] = {}
        self.largest_input: float | None = None
        self.count = 0  # of the recorded passes through the first layer
        self.scale = 1.0  # of all gradients, as under mixed precision
        self._latest: str | None = None
        self._ends: dict[str, _Watched] = {}  # the output of the last "layer", and of the "model"

    def layer(self, name: str, module: Any, inputs: Any, output: Any) -> None:
        if _is_traced():
            return
        self._latest = None
        if (output := _recorded(output)) is None:
            return
        self.count += name == next(iter(self.outputs), name)
        if name not in self.outputs and (values := _values(output)) is not None:
            is_first = (
                not self.outputs and inputs and "float" in str(getattr(inputs[0], "dtype", ""))
            )
            if is_first and (given := _values(inputs[0])) is not None:
                self.largest_input = float(np.abs(given).max())
            self.outputs[name], self._latest = (values, None), name
            if "layer" in self._ends:
                self._ends["layer"].stop()
            self._ends["layer"] = _Watched(output, values)

    def model(self, module: Any, inputs: Any, output: Any) -> None:
        if _is_traced() or "model" in self._ends:
            return
        if (values := _values(output := _recorded(output))) is not None:
            self._ends["model"] = _Watched(output, values)

    def scores(self) -> list[Scores]:
        found = filter(None, (end.scores() for end in self._ends.values()))
        return [Scores(values, gradient / self.scale) for values, gradient in found]

    def close(self) -> None:
        for end in self._ends.values():
            end.stop()

    def activation(self, op: str, module: Any, inputs: Any, output: Any) -> None:
        if not _is_traced() and self._latest is not None:
            if (values := _values(output)) is not None:
                self.outputs[self._latest] = values, op
            self._latest = None


class _Watched:
    """The gradient that arrives at a recorded result. The tensor itself gets no `.grad`."""

    def __init__(self, x: Any, values: Any) -> None:
        self._values = values
        self._holder = holder = Storage(None)
        self.stop: Callable[[], object] = lambda: None
        if isinstance(x, Tensor):
            if (node := x._node()).retainer is None and node.inputs:
                holder.attached, node.retainer = True, ref(holder)
                self.stop = partial(_release, node, node.retainer)
            elif node.retainer is not None:
                self._holder = node.retainer() or holder
        elif hasattr(x, "register_hook"):  # PyTorch may go on to write to the gradient
            self.stop = x.register_hook(lambda g: setattr(holder, "grad", g.clone())).remove

    def scores(self) -> Scores | None:
        gradient = _values(self._holder.grad)
        return None if gradient is None else Scores(self._values, gradient)


def _release(node: Any, retainer: Any) -> None:
    if node.retainer is retainer:
        node.retainer = None


def _recorded(output: Any) -> Any:
    """The first tensor in it that has axes and a gradient. An evaluation has none."""
    leaves = (x for x in leaves_in(output) if getattr(x, "requires_grad", False) and x.ndim)
    return next(leaves, None)


def _is_traced() -> bool:
    return MODE.get().trace is not None


def _values(x: Any) -> Any:
    """A copy of the first rows, or None if it is no tensor."""
    x = unwrapped(x[0] if isinstance(x, tuple) and x else x)
    if not hasattr(x, "detach") or not x.ndim or not math.prod(x.shape):
        return None
    with pause():
        return np.array(as_numpy(first_rows(x)))


def first_rows(x: Any) -> Any:
    return x.detach()[: max(_MOST_ELEMENTS * x.shape[0] // math.prod(x.shape), 1)]


def _without_gradient(grad: Any, kind: str) -> dict[str, Any]:
    """Where the activation is not seen, a unit is dead if none of its weights has a gradient."""
    if not kind.startswith(("Linear", "Conv")) or "Transpose" in kind or grad.ndim < 2:
        return {}
    units = grad.shape[0]
    dead = int((abs(grad).reshape(units, -1).sum(1) == 0).sum())
    return {"idle": dead / units, "idle_kind": "dead"}

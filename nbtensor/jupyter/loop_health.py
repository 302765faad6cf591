"""The health of the layers in a loop of the user's own, read from nbtensor's or PyTorch's weights.

Only gradients and weights can be seen from outside the loop. So an update is the change from one
step to the next, and a unit is dead if no weight that leads to it has any gradient.
"""

import math
from typing import Any

from nbtensor.training.monitor.watcher import LayerHealth

_TOO_LARGE, _TOO_SMALL, _MOSTLY, _VANISHING = 0.1, 1e-7, 0.5, 1e-4


class LayerProbe:
    """`begin` at one step, and `measure` at a later one."""

    def __init__(self, model: Any) -> None:
        self.layers: dict[str, list[Any]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.layers.setdefault(name.rpartition(".")[0], []).append(parameter)
        self._kinds = {name: type(module).__name__ for name, module in model.named_modules()}
        self._before: dict[str, list[Any]] = {}
        self.began_at: int | None = None

    def begin(self, step: int) -> None:
        # PyTorch's `detach` shares the values, and the product copies them.
        self._before = {name: [p.detach() * 1 for p in ps] for name, ps in self.layers.items()}
        self.began_at = step

    def measure(self, step: int) -> list[LayerHealth]:
        """The layers that have a gradient now."""
        steps = step - (self.began_at or 0)
        before, self._before, self.began_at = self._before, {}, None
        found = []
        for name, parameters in self.layers.items():
            grads = [p.grad.detach() for p in parameters if p.grad is not None]
            if not grads:
                continue
            size = _norm(grads) / math.sqrt(sum(math.prod(grad.shape) for grad in grads) or 1)
            moves = [p.detach() - old for p, old in zip(parameters, before[name], strict=True)]
            weight = _norm(before[name])
            update = _norm(moves) / weight / steps if weight else None
            found.append((name, size, update, _dead(grads[0], self._kinds.get(name, ""))))
        largest = max((size for _, size, _, _ in found if size < math.inf), default=0.0)
        return [
            LayerHealth(
                name or "model",
                self._kinds.get(name, ""),
                size,
                update,
                dead,
                None if dead is None else "dead",
                _hint(size, largest, update, dead),
            )
            for name, size, update, dead in found
        ]


def _norm(tensors: list[Any]) -> float:
    return math.sqrt(sum((x * x).sum().item() for x in map(_roomy, tensors)))


def _roomy(x: Any) -> Any:
    """In float16 the square of 300 is infinite, and that of 1e-4 is 0."""
    if not str(x.dtype).endswith("float16"):
        return x
    return x.float() if hasattr(x, "float") else x.astype("float32")  # the first is PyTorch's


def _dead(grad: Any, kind: str) -> float | None:
    if not kind.startswith(("Linear", "Conv")) or "Transpose" in kind or grad.ndim < 2:
        return None
    units = grad.shape[0]
    return int((abs(grad).reshape(units, -1).sum(1) == 0).sum()) / units


def _hint(size: float, largest: float, update: float | None, dead: float | None) -> str | None:
    if not math.isfinite(size):
        return "The gradient is not finite. Lower the learning rate, or clip the gradients."
    if dead is not None and dead > _MOSTLY:
        return "Most units get no gradient. Lower the learning rate, or try LeakyReLU."
    if size < _VANISHING * largest:
        return "The gradient vanishes on its way here. Try ReLU, normalisation or fewer layers."
    if update is not None and update > _TOO_LARGE:
        return "One step changes the weights by over 10%. Lower the learning rate."
    if update is not None and update < _TOO_SMALL:
        return "The weights hardly move. Raise the learning rate."
    return None

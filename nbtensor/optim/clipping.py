"""Limits on gradients, so that one bad batch cannot throw the weights far."""

import math
from collections.abc import Iterable
from typing import Any

from nbtensor.arrays.elementwise import maximum, minimum, sqrt
from nbtensor.arrays.fusing import fused
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, pause
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import GradientError
from nbtensor.optim.updates import upcast


def fresh_gradients(who: str, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """The gradients that no optimiser has used yet, by parameter. There must be some."""
    traced = MODE.get().trace is not None
    fresh, count = {}, 0
    for param in params:
        storage = (traced_or_self(param) if traced else param)._storage
        if storage.fresh and (grad := storage.grad) is not None:
            fresh[param] = grad
        count += 1
    if not fresh:
        raise GradientError(
            f"{who}: none of its {count} parameters has a fresh gradient. Call "
            "loss.backward() before each step, and check that these are the parameters of the "
            "model in use, and not all frozen."
        )
    return fresh


def by_norm(
    grads: dict[Tensor, Tensor], limit: Any, order: float = 2
) -> tuple[dict[Tensor, Tensor], Tensor]:
    """The gradients, scaled as one vector to a norm of at most `limit`, and their norm before."""
    operands = [*grads.values(), float(limit) if type(limit) is int else limit]
    *scaled, norm = fused(_scaled, operands, order=order) or _scaled(*operands, order=order)
    return dict(zip(grads, scaled, strict=True)), norm


def _scaled(*operands: Any, order: float) -> list[Tensor]:
    *grads, limit = operands
    wide = list(map(upcast, grads))
    device = wide[0].device
    total: Any = 0
    for g in wide:
        if order == math.inf:
            total = maximum(total, abs(g).max().to(device)) if g.size else total
        else:
            total = total + (g * g if order == 2 else abs(g) ** order).sum().to(device)
    norm = total if order == math.inf else sqrt(total) if order == 2 else total ** (1 / order)
    scale = minimum(limit / (norm + 1e-6), 1)
    return [*((g * scale.to(g.device)).astype(g.dtype, copy=False) for g in wide), norm]


def by_value(grads: dict[Tensor, Tensor], limit: Any) -> dict[Tensor, Tensor]:
    return {param: minimum(maximum(upcast(g), -limit), limit) for param, g in grads.items()}


def limited(grads: dict[Tensor, Tensor], value: Any, norm: Any) -> dict[Tensor, Tensor]:
    """The gradients under an optimiser's `clip_value` and then its `clip_norm`, if it has them."""
    if value is None and norm is None:
        return grads
    with pause():
        if value is not None:
            grads = by_value(grads, value)
        if norm is not None and grads:
            grads, _ = by_norm(grads, norm)
    return grads


def _gradients_to_clip(who: str, params: Any, limit: float) -> dict[Tensor, Tensor]:
    if not isinstance(limit, Tensor) and not limit > 0:
        raise ValueError(f"{who}: the limit is {limit}. It must be above 0.")
    return fresh_gradients(who, [params] if isinstance(params, Tensor) else params)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients down, all by one factor, until their joint norm is at most `max_norm`.

    Call it between `backward()` and `step()`. Returns the norm that they had.
    """
    if not float(norm_type) > 0:
        raise ValueError(f"clip_grad_norm_: norm_type is {norm_type}. Pass 1, 2 or inf.")
    with pause():
        grads = _gradients_to_clip("clip_grad_norm_", parameters, max_norm)
        grads, norm = by_norm(grads, max_norm, float(norm_type))
        for param, grad in grads.items():
            param.grad = grad
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Hold each element of each gradient within ±`clip_value`."""
    with pause():
        grads = _gradients_to_clip("clip_grad_value_", parameters, clip_value)
        for param, grad in by_value(grads, clip_value).items():
            param.grad = grad

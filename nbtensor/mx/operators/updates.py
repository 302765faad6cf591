"""One step of an optimiser as an operator: it gives the new weight, and changes the state."""

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.operators.table import operator


def _clipped(grad: Tensor, limit: float) -> Tensor:
    return nbt.clip(grad, -limit, limit) if limit >= 0 else grad


@operator()
def sgd_update(
    weight: Tensor,
    grad: Tensor,
    lr: float,
    wd: float = 0,
    rescale_grad: float = 1,
    clip_gradient: float = -1,
    lazy_update: bool = True,
) -> Tensor:
    """weight - lr * (grad + wd * weight). Pass `out=weight` to take the step."""
    return weight - lr * (_clipped(rescale_grad * grad, clip_gradient) + wd * weight)


@operator()
def sgd_mom_update(
    weight: Tensor,
    grad: Tensor,
    mom: Tensor,
    lr: float,
    momentum: float = 0,
    wd: float = 0,
    rescale_grad: float = 1,
    clip_gradient: float = -1,
    lazy_update: bool = True,
) -> Tensor:
    """`sgd_update` with the velocity `mom`."""
    mom[...] = momentum * mom - lr * (_clipped(rescale_grad * grad, clip_gradient) + wd * weight)
    return weight + mom


@operator()
def adam_update(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    var: Tensor,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    wd: float = 0,
    rescale_grad: float = 1,
    clip_gradient: float = -1,
    lazy_update: bool = True,
) -> Tensor:
    """A step of Adam. The bias correction is the caller's, in `lr`."""
    grad = _clipped(rescale_grad * grad + wd * weight, clip_gradient)
    mean[...] = beta1 * mean + (1 - beta1) * grad
    var[...] = beta2 * var + (1 - beta2) * grad * grad
    return weight - lr * mean / (nbt.sqrt(var) + epsilon)

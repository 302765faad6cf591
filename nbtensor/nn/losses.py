"""Losses. `reduction` is "mean", "sum", or "none" for one value an element or sample."""

from typing import Any

from nbtensor.arrays.dispatch import apply
from nbtensor.arrays.tensor import Tensor
from nbtensor.graph.op import Op
from nbtensor.ops import losses


def reduce_loss(each: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return each.mean()
    if reduction == "sum":
        return each.sum()
    if reduction != "none":
        raise ValueError(f"reduction is {reduction!r}. Choose 'mean', 'sum' or 'none'.")
    return each


def _loss(op: Op, prediction: Any, target: Any, reduction: str) -> Tensor:
    return reduce_loss(apply(op, (prediction, target), {}), reduction)


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared error. Both must have the same shape."""
    return _loss(losses.mse_loss, prediction, target, reduction)


def l1_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute error. Both must have the same shape."""
    return _loss(losses.l1_loss, prediction, target, reduction)


def binary_cross_entropy_with_logits(
    scores: Any, target: Any, *, reduction: str = "mean"
) -> Tensor:
    """Minus the log of the probability that sigmoid(scores) gives to targets of 0 or 1."""
    return _loss(losses.binary_cross_entropy, scores, target, reduction)


def nll_loss(log_probabilities: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """Minus the log-probability of the target. Shapes are as for `cross_entropy`."""
    return _loss(losses.nll_loss, log_probabilities, target, reduction)


def cross_entropy(scores: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """Minus the log of the probability that softmax(scores) gives to the target.

    Classes are on the last axis. The target is class numbers, with one axis fewer than the scores,
    or one-hot rows or probabilities, with their shape.
    """
    return _loss(losses.cross_entropy, scores, target, reduction)

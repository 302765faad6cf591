"""Distributions over yes and no, and over classes. A probability may be exactly 0 or 1."""

import math
from typing import Any

from nbtensor.arrays import random
from nbtensor.arrays.creation import asarray
from nbtensor.arrays.elementwise import isinf, isnan, log, log1p, where
from nbtensor.arrays.selecting import take_along_axis
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor
from nbtensor.distributions.distribution import Distribution
from nbtensor.graph.errors import LabelError, ShapeError
from nbtensor.graph.shapes import broadcast
from nbtensor.ops.activations import log_softmax, sigmoid, softmax, softplus
from nbtensor.ops.indexing import labels

FORWARDS_OPERANDS = True  # see core/shape_warnings.py


class Bernoulli(Distribution):
    """1 with probability `probs`, otherwise 0. Or give `logits`, whose sigmoid is that."""

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        name, given = self._take_one(probs=probs, logits=logits)
        (x,) = self._take(**{name: given})
        self.batch_shape = x.shape
        if name == "probs":
            self._require(name, (x < 0) | (x > 1), "Pass 0 to 1, or pass scores as logits=.")

    @property
    def probs(self) -> Tensor:
        """The probability of a 1."""
        return self._like if "probs" in self._given else sigmoid(self._like)

    @property
    def logits(self) -> Tensor:
        """log(probs / (1 - probs))"""
        if "logits" in self._given:
            return self._like
        log_no, log_yes = self._logs()
        return log_yes - log_no

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        no, yes = self._chances()
        return no * yes

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with pause():
            probs = self.probs
            ones = random.unit(self._shape_of(sample_shape), probs.dtype, probs.device) < probs
            return where(isnan(probs), probs, ones)

    def log_prob(self, value: Any) -> Tensor:
        """The logarithm of the probability of each 0 or 1. A value between weighs the two."""
        own, value = self._meeting(value)
        value = self._checked("the value", value, (value < 0) | (value > 1), "Pass 0s and 1s.")
        log_no, log_yes = own._logs()
        return (1 - value) * _counted(log_no, 1 - value) + value * _counted(log_yes, value)

    def entropy(self) -> Tensor:
        no, yes = (p * _counted(x, p) for p, x in zip(self._chances(), self._logs(), strict=True))
        return -(no + yes)

    def _divergence(self, other: Distribution) -> Tensor | None:
        if not isinstance(other, Bernoulli):
            return None
        no, yes = map(_surprise, self._chances(), self._logs(), other._logs())
        return no + yes

    def _chances(self) -> tuple[Tensor, Tensor]:
        """Of a 0 and of a 1."""
        x = self._like
        return (1 - x, x) if "probs" in self._given else (sigmoid(-x), sigmoid(x))

    def _logs(self) -> tuple[Tensor, Tensor]:
        """The logarithms of the `_chances`, without rounding small ones to 0 on the way."""
        x = self._like
        if "logits" in self._given:
            return -softplus(x), -softplus(-x)
        return where(x == 1, -math.inf, log1p(-where(x == 1, 0, x))), _log(x)


class Categorical(Distribution):
    """A class number, drawn in proportion to `probs`, (..., classes), or to exp(`logits`)."""

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        name, given = self._take_one(probs=probs, logits=logits)
        (x,) = self._take(**{name: given})
        if not x.ndim or x.shape[-1] == 0:
            raise ShapeError(f"Categorical: {name} has shape {x.shape}. Pass (..., classes).")
        self.batch_shape = x.shape[:-1]
        with pause():
            top = x.max(-1, keepdims=True)
        if name == "probs":
            invalid = (x < 0) | (top == 0) | isinf(x)
            rule = "Pass weights of 0 or more, not all 0, or pass scores as logits=."
        else:
            invalid = isinf(top) & (x == top)
            rule = "The largest logit of each line must be finite."
        self._require(name, invalid, rule)

    @property
    def probs(self) -> Tensor:
        """The probability of each class. They add up to 1."""
        x = self._like
        return (
            x / x.sum(-1, keepdims=True) if "probs" in self._given else softmax(x, axis=x.ndim - 1)
        )

    @property
    def logits(self) -> Tensor:
        """The logarithms of `probs`."""
        x = self._like
        return _log(self.probs) if "probs" in self._given else log_softmax(x, axis=x.ndim - 1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with pause():
            logits, rule = self.logits, "A class cannot be drawn from that. See nbt.find_nan."
            logits = self._checked("logits", logits, isnan(logits), rule)
            shape = (*self._shape_of(sample_shape), logits.shape[-1])
            # The largest of the logits, each with Gumbel's noise, is a sample.
            noise = random.gumbel(shape=shape, dtype=logits.dtype, device=logits.device)
            return (logits + noise).argmax(-1)

    def log_prob(self, value: Any) -> Tensor:
        """The logarithm of the probability of each class number."""
        logits = self.logits
        value = value if isinstance(value, Tensor) else asarray(value, device=logits.device)
        name, classes = "Categorical.log_prob, of the values and the batch", logits.shape[-1]
        rank = len(broadcast(name, value.shape, self.batch_shape)) + 1
        try:
            places = labels(value, classes=classes)[..., None]
        except LabelError:
            raise LabelError(
                f"Categorical.log_prob: the values run from {value.min().item()} to "
                f"{value.max().item()}. Pass whole class numbers, from 0 to {classes - 1}."
            ) from None
        logits, places = (x[(None,) * (rank - x.ndim)] for x in (logits, places))
        return take_along_axis(logits, places, -1)[..., 0]

    def entropy(self) -> Tensor:
        probs = self.probs
        return -(probs * _counted(self.logits, probs)).sum(-1)

    def _divergence(self, other: Distribution) -> Tensor | None:
        if not isinstance(other, Categorical):
            return None
        own, others = self._like.shape[-1], other._like.shape[-1]
        if own != others:
            raise ShapeError(f"kl_divergence: p has {own} classes and q {others}. They must match.")
        return _surprise(self.probs, self.logits, other.logits).sum(-1)


def _log(p: Tensor) -> Tensor:
    """log(p), with no warning and no NaN in the gradient where p is 0."""
    return where(p == 0, -math.inf, log(where(p == 0, 1, p)))


def _counted(logarithm: Tensor, weight: Tensor) -> Tensor:
    """The logarithm, ready to be multiplied by the weight: 0 * log(0) counts as 0."""
    return where((weight == 0) & isinf(logarithm), 0, logarithm)


def _surprise(p: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """p * log(p / q)"""
    return p * (_counted(log_p, p) - _counted(log_q, p))

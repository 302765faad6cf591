"""Distributions over real numbers and vectors. Their samples can carry gradients."""

import math
from typing import Any

from nbtensor.arrays import linalg, random
from nbtensor.arrays.elementwise import erf, isnan, log, where
from nbtensor.arrays.matrices import tril, triu
from nbtensor.arrays.rearranging import flip
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor
from nbtensor.distributions.distribution import Distribution, spread
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import broadcast
from nbtensor.ops.linalg import offsets

FORWARDS_OPERANDS = True  # see core/shape_warnings.py
_LOG_ROOT_TAU = math.log(math.tau) / 2  # -log of the standard normal's density at 0
_ASYMMETRY = 1e-3  # of a matrix's largest element: more than rounding explains


class Normal(Distribution):
    """The bell curve with mean `loc` and standard deviation `scale`."""

    has_rsample = True

    def __init__(self, loc: Any, scale: Any) -> None:
        loc, scale = self._take(loc=loc, scale=scale)
        self.batch_shape = broadcast("Normal", loc.shape, scale.shape)
        self._require("scale", scale <= 0, "It must be above 0: learn its logarithm, and pass exp.")

    @property
    def loc(self) -> Tensor:
        """The mean, as it was given."""
        return self._given["loc"]

    @property
    def scale(self) -> Tensor:
        """The standard deviation, as it was given."""
        return self._given["scale"]

    @property
    def mean(self) -> Tensor:
        return spread(self.loc, self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return spread(self.scale * self.scale, self.batch_shape)

    @property
    def stddev(self) -> Tensor:
        return spread(self.scale, self.batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return random.normal(self.loc, self.scale, self._shape_of(sample_shape), self.loc.dtype)

    def log_prob(self, value: Any) -> Tensor:
        own, value = self._meeting(value)
        z = (value - own.loc) / own.scale
        return -z * z / 2 - log(own.scale) - _LOG_ROOT_TAU

    def cdf(self, value: Any) -> Tensor:
        """The probability of a sample below each value."""
        own, value = self._meeting(value)
        return (1 + erf((value - own.loc) / (own.scale * math.sqrt(2)))) / 2

    def entropy(self) -> Tensor:
        return spread(log(self.scale) + (_LOG_ROOT_TAU + 0.5), self.batch_shape)

    def _divergence(self, other: Distribution) -> Tensor | None:
        if isinstance(other, Uniform):  # which leaves out the tails
            return 0 * (self.scale + other.high) + math.inf
        if not isinstance(other, Normal):
            return None
        ratio, z = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return (ratio * ratio + z * z - 1) / 2 - log(ratio)


class Uniform(Distribution):
    """Every number from `low` to `high` is as likely."""

    has_rsample = True

    def __init__(self, low: Any, high: Any) -> None:
        low, high = self._take(low=low, high=high)
        self.batch_shape = broadcast("Uniform", low.shape, high.shape)
        self._require("high", high <= low, "It must be above low.")

    @property
    def low(self) -> Tensor:
        """The lower end, as it was given."""
        return self._given["low"]

    @property
    def high(self) -> Tensor:
        """The upper end, as it was given."""
        return self._given["high"]

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return random.uniform(self.low, self.high, self._shape_of(sample_shape), self.low.dtype)

    def log_prob(self, value: Any) -> Tensor:
        own, value = self._meeting(value)
        outside = (value < own.low) | (value > own.high)  # a sample may be rounded up to `high`
        return where(outside, -math.inf, where(isnan(value), math.nan, 0)) - own.entropy()

    def cdf(self, value: Any) -> Tensor:
        """The probability of a sample below each value."""
        own, value = self._meeting(value)
        return ((value - own.low) / (own.high - own.low)).clip(0, 1)

    def entropy(self) -> Tensor:
        return log(self.high - self.low)

    def _divergence(self, other: Distribution) -> Tensor | None:
        if isinstance(other, Normal):
            spreading = self.variance / (2 * other.scale * other.scale)
            return spreading - other.log_prob(self.mean) - self.entropy()
        if not isinstance(other, Uniform):
            return None
        sticks_out = (self.low < other.low) | (self.high > other.high)
        return where(sticks_out, math.inf, other.entropy() - self.entropy())


class MultivariateNormal(Distribution):
    """Normal vectors with mean `loc`, (..., n). Give one of the three matrices, (..., n, n).

    Args:
        covariance_matrix: Symmetric and positive definite.
        precision_matrix: Its inverse.
        scale_tril: The lower triangle L, with a positive diagonal, for which L @ L.T is the
            covariance. This is the form to learn.
    """

    has_rsample = True

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
    ) -> None:
        name, matrix = self._take_one(
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        loc, matrix = self._take(loc=loc, **{name: matrix})
        if not loc.ndim or matrix.shape[-2:] != loc.shape[-1:] * 2 or loc.shape[-1] == 0:
            raise ShapeError(
                f"MultivariateNormal: loc has shape {loc.shape} and {name} {matrix.shape}. Pass "
                "(..., n) and (..., n, n). For independent elements, use Normal."
            )
        self.event_shape = loc.shape[-1:]
        self.batch_shape = broadcast(
            "MultivariateNormal, in the leading axes", loc.shape[:-1], matrix.shape[:-2]
        )
        with pause():
            if name == "scale_tril":
                diagonal = offsets(matrix, loc.shape[-1]) == 0
                invalid = (triu(matrix, 1) != 0) | (diagonal & (matrix <= 0))
                rule = "It must be 0 above its diagonal, and above 0 on it."
            else:
                slack = _ASYMMETRY * abs(matrix).max((-2, -1), keepdims=True)
                invalid = abs(matrix - matrix.mT) > slack
                rule = "That differs from its mirror image, but the matrix must be symmetric."
        self._require(name, invalid, rule)

    @property
    def loc(self) -> Tensor:
        """The mean, as it was given."""
        return self._given["loc"]

    @property
    def scale_tril(self) -> Tensor:
        """The lower triangle L for which L @ L.T is the covariance."""
        given = self._given
        if "scale_tril" in given:
            # No gradient goes above the diagonal, so learning keeps it 0. A NaN there still shows.
            return tril(given["scale_tril"]) + 0 * given["scale_tril"]
        if "covariance_matrix" in given:
            return linalg.cholesky(given["covariance_matrix"])
        return tril(linalg.inv(self._whitening()))

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of each pair of elements."""
        if "covariance_matrix" in self._given:
            return self._given["covariance_matrix"]
        root = self.scale_tril
        return root @ root.mT

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        if "precision_matrix" in self._given:
            return self._given["precision_matrix"]
        whitening = self._whitening()
        return whitening.mT @ whitening

    @property
    def mean(self) -> Tensor:
        return spread(self.loc, self._shape_of(()))

    @property
    def variance(self) -> Tensor:
        return spread((self.scale_tril**2).sum(-1), self._shape_of(()))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        loc = self.loc
        noise = random.normal(0, 1, self._shape_of(sample_shape), loc.dtype, device=loc.device)
        return loc + _times(self.scale_tril, noise)

    def log_prob(self, value: Any) -> Tensor:
        _, value = self._meeting(value)
        whitening = self._whitening()
        z = _times(whitening, value - self.loc)
        return (-z * z / 2 - _LOG_ROOT_TAU).sum(-1) + _log_determinant(whitening)

    def entropy(self) -> Tensor:
        each = log(linalg.diagonal(self.scale_tril)) + (_LOG_ROOT_TAU + 0.5)
        return spread(each.sum(-1), self.batch_shape)

    def _divergence(self, other: Distribution) -> Tensor | None:
        if not isinstance(other, MultivariateNormal):
            return None
        if other.event_shape != self.event_shape:
            raise ShapeError(
                f"kl_divergence: the vectors have shapes {self.event_shape} and "
                f"{other.event_shape}. They must be equal."
            )
        whitening = other._whitening()
        ratio, z = whitening @ self.scale_tril, _times(whitening, self.loc - other.loc)
        return ((ratio * ratio).sum(-1) + z * z - 1).sum(-1) / 2 - _log_determinant(ratio)

    def _whitening(self) -> Tensor:
        """The inverse of `scale_tril`. It turns a sample, less the mean, into plain noise."""
        if "precision_matrix" not in self._given:
            return linalg.inv(self.scale_tril)
        # With its rows and columns reversed, the precision has that triangle as its own factor.
        reversed_ = flip(self._given["precision_matrix"], (-2, -1))
        return flip(linalg.cholesky(reversed_), (-2, -1)).mT


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """matrix @ v for each vector. A single matrix takes one product for them all."""
    return vectors @ matrix.T if matrix.ndim == 2 else (matrix @ vectors[..., None])[..., 0]


def _log_determinant(triangle: Tensor) -> Tensor:
    return log(linalg.diagonal(triangle)).sum(-1)

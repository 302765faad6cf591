"""What all distributions share.

A distribution holds the tensors that it was given, and works everything else out at each call. So
one that was made of parameters follows them as they learn, and compiled code has no cache to watch.
"""

import copy
import math
from typing import Any, ClassVar, Self

import numpy as np

from nbtensor.arrays.creation import asarray, promote_operands
from nbtensor.arrays.elementwise import sqrt, where
from nbtensor.arrays.shaping import broadcast_to
from nbtensor.arrays.statistics import floats
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Number, Tensor
from nbtensor.graph.dtypes import float16, float32
from nbtensor.graph.errors import DTypeError, GradientError, ShapeError
from nbtensor.graph.shapes import as_shape, broadcast
from nbtensor.graph.sizes import Shape
from nbtensor.ops.indexing import refuse

FORWARDS_OPERANDS = True  # see core/shape_warnings.py


class Distribution:
    """A batch of independent distributions, each over values of shape `event_shape`.

    A subclass sets `batch_shape`, and gives `log_prob`, and `rsample` or `sample`.

    Attributes:
        batch_shape: The shape that the parameters broadcast to.
        event_shape: The shape of one value: (), but for `MultivariateNormal`.
        has_rsample: Whether a sample can carry a gradient.
    """

    batch_shape: Shape = ()
    event_shape: Shape = ()
    has_rsample: ClassVar[bool] = False
    _given: dict[str, Any]  # the parameters, as tensors
    _numbers: dict[str, Any] | None = None  # the same, if all were Python's numbers

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Random values, in shape (*sample_shape, *batch_shape, *event_shape), with no gradient."""
        with pause():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """As `sample`, but a function of the parameters and of noise, so it has a gradient."""
        raise GradientError(
            f"{type(self).__name__} has no rsample: its values do not move smoothly with its "
            "parameters. Use sample(), and learn through log_prob(sample) * reward."
        )

    def log_prob(self, value: Any) -> Tensor:
        """The logarithm of the density, or of the probability, of each value."""
        raise NotImplementedError(f"{type(self).__name__} must define log_prob(value).")

    def entropy(self) -> Tensor:
        """The expected -log_prob, in nats and in shape `batch_shape`."""
        raise NotImplementedError(f"{type(self).__name__} has no entropy().")

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise NotImplementedError(f"{type(self).__name__} has no mean.")

    @property
    def variance(self) -> Tensor:
        """The expected squared distance from the mean, for each element."""
        raise NotImplementedError(f"{type(self).__name__} has no variance.")

    @property
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return sqrt(self.variance)

    def __repr__(self) -> str:
        shown = (
            f"{name}={x.item():g}" if not x.ndim and x._data is not None else f"{name}: {x.shape}"
            for name, x in getattr(self, "_given", {}).items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def _divergence(self, other: "Distribution") -> Tensor | None:
        """KL(self ‖ other), if there is a formula for it."""
        return None

    def _take(self, **parameters: Any) -> list[Any]:
        """Keep the parameters as real floats of one dtype and device, and give them to check."""
        name, values = type(self).__name__, list(parameters.values())
        if all(type(x) in (int, float, Number) for x in values):
            self._numbers = parameters
            self._given = {key: asarray(x, float32) for key, x in parameters.items()}
            return [x if type(x) is Number else np.float64(x) for x in values]
        tensors = [real_floats(name, x) for x in promote_operands(name, *values)]
        self._given = dict(zip(parameters, tensors, strict=True))
        return tensors

    def _take_one(self, **choices: Any) -> tuple[str, Any]:
        """The one of these parameters that was given, and its name."""
        given = [(name, x) for name, x in choices.items() if x is not None]
        if len(given) != 1:
            raise ValueError(
                f"{type(self).__name__} got {' and '.join(dict(given)) or 'none'} of "
                f"{', '.join(choices)}. Pass exactly one of them."
            )
        return given[0]

    def _require(self, name: str, invalid: Any, rule: str) -> None:
        """Refuse a parameter where it is `invalid`."""
        if isinstance(invalid, Tensor):
            for kept in filter(None, (self._given, self._numbers)):
                kept[name] = self._checked(name, kept[name], invalid, rule)
        elif invalid and self._numbers:
            raise ValueError(f"{type(self).__name__}: {name} is {self._numbers[name]}. {rule}")

    def _checked(self, name: str, x: Tensor, invalid: Tensor, rule: str) -> Tensor:
        """`x`, unless any of it is invalid. Traced code looks when it runs, and uses `x`."""
        if invalid._data is None:
            message = f"{type(self).__name__}: {name} holds an invalid value. {rule}"
            return where(refuse(invalid, message=message), math.nan, x)
        if invalid.any():
            with pause():
                everywhere = broadcast(name, x.shape, invalid.shape)
                bad = broadcast_to(x, everywhere)[broadcast_to(invalid, everywhere)][0].item()
            raise ValueError(f"{type(self).__name__}: {name} holds {bad:g}. {rule}")
        return x

    def _beside(self, like: Tensor) -> Self:
        """Plain numbers, as in Normal(0, 1), take the dtype and device of what they meet."""
        if self._numbers is None or like.dtype.kind != "f":
            return self
        twin = copy.copy(self)
        twin._given = {
            name: asarray(x, like.dtype, device=like.device) for name, x in self._numbers.items()
        }
        return twin

    def _meeting(self, value: Any) -> tuple[Self, Tensor]:
        """This distribution and a value for its `log_prob`, ready to be used together."""
        name, like = f"{type(self).__name__}.log_prob", self._like
        if not isinstance(value, Tensor):
            value, _ = promote_operands(name, value, like)
        value = real_floats(name, value) if value.dtype.kind in "fc" else value.astype(like.dtype)
        split = value.ndim - len(self.event_shape)
        if split < 0 or value.shape[split:] != self.event_shape:
            raise ShapeError(
                f"{name}: each value has shape {self.event_shape}, but got shape {value.shape}. "
                "Put the values on the last axis."
            )
        broadcast(f"{name}, of the values and the batch", value.shape[:split], self.batch_shape)
        return self._beside(value), value

    @property
    def _like(self) -> Tensor:
        return next(iter(self._given.values()))

    def _shape_of(self, sample_shape: Any) -> Shape:
        return (*as_shape(sample_shape), *self.batch_shape, *self.event_shape)


def real_floats(name: str, x: Tensor) -> Tensor:
    """`x` in floats that can hold squares and small probabilities."""
    if x.dtype.kind == "c":
        raise DTypeError(f"{name} takes real numbers, but got {x.dtype}. Pass x.real or abs(x).")
    return x.astype(float32) if x.dtype == float16 else floats(x)


def spread(x: Tensor, shape: Shape) -> Tensor:
    """`x` with a value of its own for each place in `shape`."""
    return x if x.shape == shape else broadcast_to(x, shape).copy()


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p ‖ q): the mean of p.log_prob(x) - q.log_prob(x), for x drawn from `p`.

    It is exact, for two distributions of one kind, or a `Uniform` and a `Normal`. The result has
    the shape that their batches broadcast to.
    """
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError(
            f"kl_divergence takes two distributions, but got a {type(p).__name__} and a "
            f"{type(q).__name__}. For tensors of log-probabilities, use nn.kl_div."
        )
    shape = broadcast("kl_divergence, of the batches", p.batch_shape, q.batch_shape)
    if hasattr(p, "_given") and hasattr(q, "_given"):
        p, q = p._beside(q._like), q._beside(p._like)
    if (divergence := p._divergence(q)) is None:
        raise NotImplementedError(
            f"kl_divergence has no formula for a {type(p).__name__} and a {type(q).__name__}. "
            "Estimate it: (p.log_prob(x) - q.log_prob(x)).mean(0), with x = p.rsample(count)."
        )
    return spread(divergence, shape)
